"""Elements that do not read each other are as safe under an element-wise exit as in `sf.map`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.infer.util import log_density
from support.runs import assert_close, each_strategy

import scanflow as sf

LEVELS = np.array([-1.0, 0.0, 0.5, 40.0], "f4")
DRAINS = {
    "sqrt": jnp.sqrt,
    "log": lambda x: jnp.log(x) ** 2 + 0.4,
    "power": lambda x: x**0.3,
    "quotient": lambda x: 1 / x,
    "norm": lambda x: jnp.linalg.norm(x[..., None] * np.ones(2), axis=-1) ** 0.5,
    "cholesky": lambda x: jnp.linalg.cholesky(x[..., None, None] * np.eye(2))[..., 1, 1],
    "constructor": lambda x: dist.Gamma(jnp.sqrt(x), 1.0).mean,
}


@pytest.mark.slow_after(1)
@each_strategy
@pytest.mark.parametrize("drain", DRAINS.values(), ids=DRAINS)
def test_whatever_a_stopped_element_computes(drain, strategy):
    def total(rate):
        def step(level, _):
            sf.break_if(level <= 0)
            return level - rate * drain(rate * level), None

        return sf.scan(step, LEVELS, length=2, strategy=strategy)[0].sum()

    def plain(rate):
        levels = list(LEVELS)
        for i in [2, 3, 3]:  # 0.5 is used up in one step
            levels[i] -= rate * drain(rate * levels[i])
        return sum(levels)

    for derivative in jax.grad, lambda f: jax.jacfwd(jax.grad(f)):
        assert_close(jax.jit(derivative(total))(1.1), jax.jit(derivative(plain))(1.1))


def test_a_root_at_zero_in_the_branch_that_an_element_does_not_take():
    def total(scale):
        return sf.cond(LEVELS > 0, jnp.sqrt, jnp.negative, scale * LEVELS).sum()

    assert_close(jax.grad(total)(1.0), 1 + np.sqrt(LEVELS[2:]).sum() / 2)


def test_a_root_at_zero_in_the_law_of_a_gap():
    def model(scale):
        def step(_, row):
            return None, sf.observe("y", dist.Normal(jnp.sqrt(scale * row[0])), row[1])

        sf.scan(step, None, (np.array([[0.0, 4]]), np.array([[np.nan, 3]])))

    assert_close(jax.grad(lambda scale: log_density(model, (scale,), {}, {})[0])(1.0), 1.0)


STOPPED = np.array([True, False])


def test_a_square_leaf_whose_plates_put_the_elements_last():
    def step(table, _):
        sf.break_if(STOPPED)
        with plate("gauges", 2, dim=-2), plate("people", 2, dim=-1):
            return sample("x", dist.Normal(table)), None

    with pytest.raises(ValueError, match="carry.*axis"), handlers.seed(rng_seed=0):
        sf.scan(step, np.zeros((2, 2)), length=3)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_square_leaf_from_which_the_exit_is_computed(axis):
    def step(table, _):
        sf.break_if(table.sum(axis) > 3)
        return table + 1, None

    start = np.array([[0, 0], [9, 0]])
    if axis == 0:
        with pytest.raises(ValueError, match="carry.*axis"):
            sf.scan(step, start, length=3)
    else:
        assert sf.scan(step, start, length=3)[0].tolist() == [[2, 2], [9, 0]]
