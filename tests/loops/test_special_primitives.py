"""Operations whose parameters, keys or backward rules forbid what their names would allow."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import deterministic, handlers, sample
from support.brute_force import BruteForce, on_scanflow, summed_log_density
from support.runs import assert_close, each_strategy

import scanflow as sf


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def used_twice(w, last, x):
    new = clip_gradient(w * x)
    return new, 5 * last + 5 * new


STEPS = {
    "the same at each step": lambda w, last, x: (last, clip_gradient(w) * x),
    "carried and put out": used_twice,
    "in a recurrence": lambda w, last, x: (clip_gradient(last * w + x), 3 * last),
}


@each_strategy
@pytest.mark.parametrize("end", [None, 4])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_backward_rule_gets_each_steps_whole_cotangent_once(step, end, strategy):
    xs = np.arange(1.0, 7)

    def ours(w):
        def with_exit(last, x):
            sf.break_if(end is not None and x > end)
            return step(w, last, x)

        return sf.scan(with_exit, 0.0, xs, strategy=strategy)[1].sum()

    def plain(w):
        last, total = 0.0, 0.0
        for x in xs[:end]:
            last, y = step(w, last, x)
            total += y
        return total

    assert_close(jax.jit(jax.grad(ours))(0.5), jax.grad(plain)(0.5))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
@pytest.mark.parametrize("in_map", [False, True])
def test_a_site_shows_the_value_that_was_carried_under_any_key(impl, in_map):
    def walk(_):
        def step(last, _):
            return sample("x", dist.Normal(deterministic("last", last))), None

        sf.scan(step, 1.0, length=5, until=lambda x: x > 99)

    model = (lambda _: sf.map(walk, np.arange(2))) if in_map else walk
    trace = handlers.trace(handlers.seed(model, jax.random.key(0, impl=impl))).get_trace(0)
    assert_close(trace["x"]["value"][..., :-1], trace["last"]["value"][..., 1:])


DEAD_SVDS = """
import jax.numpy as jnp, numpy as np, scanflow as sf

good = 2 * np.eye(4, dtype="float32")
both = np.stack([good, good])
both[1, 0, 1] = both[1, 1, 0] = np.inf
is_good = lambda x: jnp.isfinite(x).all((-2, -1))
size = lambda x: jnp.linalg.svd(x, full_matrices=False)[1].sum(-1) + jnp.linalg.pinv(x)[..., 0, 0]
branch = lambda x: sf.cond(is_good(x), size, lambda x: 0 * is_good(x), x)

def step(total, x):
    sf.break_if(~is_good(x))
    return total + size(x), None

for result in (
    sf.scan(step, 0.0, both)[0],
    sf.scan(step, np.zeros(2), both[None])[0],
    sf.scan(lambda _, x: (None, branch(x)), None, both)[1],
    sf.map(branch, both),
    branch(both),
):
    print(result.sum())
"""


@pytest.mark.slow
def test_a_dead_svd_is_not_run_on_an_infinity():
    """LAPACK would never return, so this runs in a process that can be stopped."""
    found = subprocess.check_output([sys.executable, "-c", DEAD_SVDS], timeout=120)
    assert_close(np.array(found.split(), float), np.full(5, 8.5))


GRID = np.arange(6.0).reshape(2, 3) / 5
MEANS = {
    "Fortran order": lambda z: jnp.array(GRID).at[0, 1].set(z).reshape(3, 2, order="F")[2, 0],
    "a clipped scatter": lambda z: jnp.zeros(3).at[7].set(z, mode="clip")[2],
    "a bitwise or": lambda z: lax.reduce_or(jnp.array([1, 2]).at[1].mul(z), (0,)),
}


@pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)
def test_a_summed_state_read_through_an_operation_with_parameters(mean):
    y = np.array([0.2, 1.4, 2.6])

    def model(m):
        def step(z, y_t):
            z = m.sample("z", m.Bernoulli(0.3 + 0.4 * z))
            m.sample("y", m.Normal(mean(z)), obs=y_t)
            return z, None

        m.scan(step, 0, y)

    assert_close(summed_log_density(on_scanflow(model)), BruteForce(model, {}).log_density)
