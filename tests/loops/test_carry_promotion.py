"""`init` is broadcast and cast to the least type that the step preserves."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy.stats import norm
from support.runs import assert_close, assert_trees_close, density, refused, simulate
from support.toy_models import PANEL, XS, YS, T, ar1, ar1_joint, ar1_step

import scanflow as sf

ROWS = PANEL[:, :3]


@pytest.mark.parametrize("length", [0, 1, T])
def test_zero_becomes_a_float_vector_at_every_length(length):
    total, before = sf.scan(lambda total, row: (total + row, total), 0, ROWS[:length])
    assert total.dtype == before.dtype == jnp.float32
    assert_close(total, ROWS[:length].sum(0))
    assert_close(before, (ROWS.cumsum(0) - ROWS)[:length])


@pytest.mark.parametrize(
    ("init", "update", "expected"),
    [
        pytest.param(np.int32(1), lambda c: c / 2, np.float32(0.25), id="int to float"),
        pytest.param(False, lambda c: c + 2, np.int32(4), id="bool to int"),
        pytest.param(0, lambda c: c + 1, np.int32(2), id="int stays int"),
        pytest.param(np.float32(0.5), lambda c: jnp.int32(3), np.float32(3), id="float stays"),
        pytest.param(np.float16(1), lambda c: c * np.float32(3), np.float32(9), id="half widens"),
        pytest.param(1.0, lambda c: c * np.float16(3), np.float16(9), id="python float adapts"),
        pytest.param(1.0, lambda c: c * 1j, np.complex64(-1), id="float to complex"),
        pytest.param(np.zeros(3), lambda c: c.sum() + 1, np.full(3, 4, "f"), id="never shrinks"),
        pytest.param(
            np.ones((2, 1)), lambda c: c + np.ones(3), np.full((2, 3), 3, "f"), id="both axes"
        ),
    ],
)
def test_least_type(init, update, expected):
    carry, _ = sf.scan(lambda c, _: (update(c), None), init, length=2)
    np.testing.assert_array_equal(carry, expected, strict=True)


def test_promotion_travels_along_a_shift_register():
    register, _ = sf.scan(lambda lags, row: ((row, *lags[:-1]), None), (0,) * 6, ROWS[:2])
    assert_trees_close(register, (ROWS[1], ROWS[0], *np.zeros((4, 3))))


def test_the_first_step_sees_the_promoted_carry():
    _, sums = sf.scan(lambda c, row: (row, jnp.sum(c)), 1, ROWS)
    assert_close(sums, [3, *ROWS[:-1].sum(1)])


def test_an_exit_in_the_first_step_returns_the_promoted_init():
    def step(total, row):
        sf.break_if(row[0] > 0)
        return total + row, None

    np.testing.assert_array_equal(sf.scan(step, 2, ROWS)[0], np.full(3, 2, "f"), strict=True)


def test_the_gradient_sums_over_the_broadcast():
    def total(init):
        return sf.scan(lambda c, row: (c * row, None), init, ROWS)[0].sum()

    assert_close(jax.grad(total)(1.0), ROWS.prod(0).sum())


@pytest.mark.parametrize("init", [0, np.zeros((), np.int32)], ids=["python", "array"])
def test_an_integer_init_does_not_round_a_latent(init):
    assert_close(density(partial(ar1, sf, init=init), x=XS), ar1_joint(XS, YS))


def test_a_scalar_init_grows_to_the_width_of_the_observations():
    def step(previous, row):
        return sample("y", dist.Normal(previous).expand([3]), obs=row), None

    expected = norm.logpdf(np.diff(ROWS, axis=0, prepend=0)).sum()
    assert_close(density(lambda: sf.scan(step, 0.0, ROWS)), expected)


def test_a_scalar_init_grows_to_the_size_of_a_plate():
    def model():
        return sf.scan(plate_step, 0, ROWS)

    def plate_step(previous, row):
        with plate("series", 3):
            return ar1_step(previous, row)

    assert_close(density(model, x=-ROWS), ar1_joint(-ROWS, ROWS))


@pytest.mark.parametrize(
    "update",
    [
        pytest.param(lambda level: (level, level), id="structure changes"),
        pytest.param(lambda level: None, id="leaf disappears"),
        pytest.param(lambda level: jnp.ones(3), id="shapes do not broadcast"),
        pytest.param(lambda level: jnp.append(level, 1.0), id="length keeps growing"),
        pytest.param(lambda level: level[None], id="rank keeps growing"),
    ],
)
def test_a_carry_with_no_stable_type_is_refused(update):
    def step(carry, _):
        return {"count": carry["count"] + 1, "level": update(carry["level"])}, None

    with refused("level"):
        sf.scan(step, {"count": 0, "level": jnp.zeros(2)}, length=3)


def test_a_promotion_that_would_enlarge_a_site_is_refused():
    def step(level, row):
        return sample("shock", dist.Normal(level)) + row, None

    with refused("shock"):
        simulate(lambda: sf.scan(step, 0.0, ROWS))
