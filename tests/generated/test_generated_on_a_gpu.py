"""A GPU's programs in float32, on random series with NaN, infinities, gaps and high levels."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.infer.util import log_density
from support.exact_filter import exact_filter

import scanflow as sf

pytestmark = pytest.mark.usefixtures("accelerator")

EXTRA = int(os.environ.get("SCANFLOW_EXTRA_SEEDS", 0))
UPDATES = {
    "affine": lambda where, old, a, b, resets: a * old + b,
    "reset": lambda where, old, a, b, resets: where(resets, b, a * old + b),
    "paused": lambda where, old, a, b, resets: where(resets, old, b - old * a),
    "sum": lambda where, old, a, b, resets: where(resets, old, old + b),
}


def hard_series(seed, length=400):
    rng = np.random.default_rng(seed)
    a = np.full(length, rng.choice([0.5, 0.99, 1, 1.01, 1.5, -2])) + (seed % 3 == 0) * rng.normal(
        0, 0.1, length
    )
    b = rng.normal(size=length) * rng.choice([1, 1e6])
    start, stop = np.sort(rng.integers(length, size=2))
    init = rng.choice([0, 1e6])
    match seed % 5:
        case 0:
            b[start] = rng.choice([np.nan, np.inf, -np.inf])
        case 1:
            a[start] = rng.choice([np.nan, np.inf, 0])
        case 2:
            init, b[: length - 20] = 0, 0
        case 3:  # the loop stays exactly at an unstable fixed point
            init, a[:], b[:] = 2**20, 2, -(2**20)
    return np.float32(init), (
        np.float32(a),
        np.float32(b),
        np.arange(length) == stop + length * (seed % 5 == 3),
    )


@pytest.mark.parametrize("name", UPDATES)
def test_affine_recurrences(name):
    @jax.jit
    def path(init, rows):
        return sf.scan(lambda old, row: (UPDATES[name](jnp.where, old, *row),) * 2, init, rows)[1]

    for seed in range(60 + EXTRA):
        (old, rows), expected = hard_series(seed), []
        found = np.asarray(path(old, rows))
        with np.errstate(all="ignore"):
            for row in zip(*rows, strict=True):
                expected.append(old := UPDATES[name](np.where, old, *row))
        sizes = np.maximum.accumulate(np.abs(np.where(np.isfinite(expected), expected, 0))) + 1
        assert_allclose(found / sizes, expected / sizes, atol=1e-4, err_msg=f"seed {seed}")


@pytest.mark.parametrize("growth", [60, 70])
def test_the_gradient_on_both_sides_of_the_most_growth(growth):
    rate, xs = growth ** (1 / 50), np.random.default_rng(0).random(50, "float32")

    def last(rate):
        return sf.scan(lambda old, x: (rate * old + x, None), 1.0, xs)[0]

    polynomial = np.poly1d([1, *xs])
    expected = polynomial(rate), polynomial.deriv()(rate)
    assert_allclose(jax.jit(jax.value_and_grad(last))(rate), expected, rtol=1e-5)


@pytest.mark.slow
def test_kalman_filters_across_long_gaps():
    def model(moves, shock, noise, y):
        def step(state, y_t):
            mean = moves @ state
            state = mean.at[0].set(sample("x", dist.Normal(mean[0], shock)))
            sf.observe("y", dist.Normal(state[1], noise), y_t)
            return state, None

        sf.scan(step, np.zeros(2), y)

    fast = sf.accelerate(model, np.eye(2), 1.0, 1.0, np.ones(512, "float32"))
    density = jax.jit(jax.value_and_grad(lambda *x: log_density(fast, x, {}, {})[0], (0, 1)))
    kinds = [[1, 0], [1, 1]], [[2, -1], [1, 0]], [[1.9, -0.9], [1, 0]], [[1.02, 0], [1, 0.5]]
    for seed in range(16 + EXTRA):
        rng, moves = np.random.default_rng(seed), np.float32(kinds[seed % 4]).astype(float)
        shock, noise = rng.choice([2**-7, 2**-3, 1], 2)
        y = np.float32(rng.normal(size=512).cumsum() + rng.choice([0, 1e4]))
        y[(start := rng.choice([0, 60, 112])) : start + rng.choice([5, 400])] = np.nan
        value, (by_moves, by_shock) = density(moves, shock, noise, y)
        tiny = 2.0**-40
        points = (moves, shock), (moves + np.diag([tiny, 0]), shock), (moves, shock + tiny)
        here, *there = (exact_filter(y, a, [b, 0], [0, 1], noise)[0] for a, b in points)
        assert_allclose(value, float(here.sum()), rtol=1e-4, err_msg=f"seed {seed}")
        slopes = [float((x - here).sum()) / tiny for x in there]
        assert_allclose([by_moves[0, 0], by_shock], slopes, rtol=0.01, err_msg=f"seed {seed}")
