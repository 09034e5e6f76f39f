"""A marginalised chain in float32, at any level and noise, against a Kalman filter in float64."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from numpyro.infer import NUTS
from numpyro.infer.util import log_density
from scipy import special, stats
from support.posteriors import assert_moments
from support.runs import fit

import scanflow as sf
from scanflow._tuning import tuned, tuning

LENGTH = 200


class Chain(NamedTuple):
    """`x = moves @ x + drift`, with a shock to `x[0]`; `y = loadings @ x + offset`."""

    moves: np.ndarray
    loadings: np.ndarray
    start: np.ndarray  # like the next two, in units of the level
    drift: float = 0
    offset: float = 0


def f4(*rows):
    return np.array(rows, "f4")


CHAINS = {
    "walk": Chain(f4([1]), f4([1]), f4(1)),
    "reverting": Chain(f4([0.9]), f4([1]), f4(1), drift=0.1),
    "offset": Chain(f4([0.9]), f4([1]), f4(0), offset=1),
    "two gauges": Chain(f4([1]), f4([1], [0.7]), f4(1)),
    "trend": Chain(f4([1, 0], [1, 1]), f4([0, 1]), f4(0, 1)),
    "lags": Chain(f4([0.7, 0.3], [1, 0]), f4([1, 0]), f4(1, 1)),
}


def at_level(chain, level):
    first = np.eye(len(chain.start), dtype="f4")[0]
    return chain._replace(
        start=level * chain.start, drift=level * chain.drift * first, offset=level * chain.offset
    )


def simulate(chain, q, r):
    rng, x, rows = np.random.default_rng(0), chain.start.astype(float), []
    for _ in range(LENGTH):
        x = chain.moves @ x + chain.drift + q * rng.normal() * np.eye(len(x))[0]
        rows.append(chain.loadings @ x + chain.offset + r * rng.normal(size=len(chain.loadings)))
    return np.where(np.isin(np.arange(LENGTH), [0, 7, 8, 150])[:, None], np.nan, rows).astype("f4")


def kalman(chain, y, q, r):
    """Each step's log density, and the filtered mean of the first coordinate."""
    moves, loadings, mean = (np.asarray(x, float) for x in chain[:3])
    variance, terms, means = np.zeros_like(moves), [], []
    for row in y.astype(float):
        mean, variance = moves @ mean + chain.drift, moves @ variance @ moves.T
        variance[0, 0] += q**2
        terms.append(0.0)
        for h, value in zip(loadings, row, strict=True) if not np.isnan(row).any() else ():
            total, miss = h @ variance @ h + r**2, value - h @ mean - chain.offset
            terms[-1] += stats.norm.logpdf(miss, 0, total**0.5)
            gain = variance @ h / total
            rest = np.eye(len(h)) - np.outer(gain, h)
            mean, variance = (
                mean + gain * miss,
                rest @ variance @ rest.T + np.outer(gain, gain) * r**2,
            )
        means.append(mean[0])
    return np.array(terms), np.array(means)


def model_of(chain, y):
    def model(q, r):
        def step(x, y_t):
            mean = chain.moves @ x + chain.drift
            x = mean.at[0].set(sample("x", dist.Normal(mean[0], q)))
            sf.observe("y", dist.Normal(chain.loadings @ x + chain.offset, r).to_event(1), y_t)
            return x, None

        sf.scan(step, chain.start, y)

    return model


def assert_density_and_gradient(chain, q, r):
    y = simulate(chain, q, r)
    fast = sf.accelerate(model_of(chain, y), q, r)

    def exact(logs):
        return kalman(chain, y, *np.exp(logs))[0].sum()

    logs = np.log([q, r])
    density = jax.value_and_grad(lambda logs: log_density(fast, tuple(jnp.exp(logs)), {}, {})[0])
    value, gradient = jax.jit(density)(logs)
    slopes = [(exact(logs + h) - exact(logs - h)) / 2e-4 for h in 1e-4 * np.eye(2)]
    assert_allclose(value, exact(logs), atol=0.05)
    assert_allclose(gradient, slopes, rtol=0.01, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("by_depth", [False, True], ids=["in_order", "by_depth"])
@pytest.mark.parametrize("name", ["walk", "trend", "reverting", "offset", "two gauges", "lags"])
def test_a_level_of_a_million(name, by_depth):
    with tuned(favour_depth=by_depth):
        assert_density_and_gradient(at_level(CHAINS[name], 1e6), 1.0, 1.5)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("factor", [0.4, 2])
def test_on_both_sides_of_the_level_at_which_it_recentres(factor):
    level = factor * tuning().largest_rounding / np.finfo("f4").eps / 2
    assert_density_and_gradient(at_level(CHAINS["walk"], level), 1.0, 1.0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("q", "r"), [(40.0, 1e-4), (1e-4, 40.0), (1.0, 1e-4)])
@pytest.mark.parametrize("name", ["walk", "reverting", "lags"])
def test_a_noise_that_vanishes(name, q, r):
    assert_density_and_gradient(at_level(CHAINS[name], 1e3), q, r)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["walk", "lags"])
def test_questions_at_a_high_level(name):
    chain = at_level(CHAINS[name], 1e6)
    y = simulate(chain, 1.0, 1.5)
    fast, (terms, means) = sf.accelerate(model_of(chain, y), 1.0, 1.5), kalman(chain, y, 1, 1.5)
    found = sf.Posterior(fast, {}, 1.0, 1.5).log_likelihood()["y"][0]
    assert_allclose(found.filled(0), terms, atol=2e-3)
    assert_allclose(sf.filter(fast, {}, 1.0, 1.5)["x"].mean, means, rtol=0, atol=0.13)
    assert_allclose(sf.smooth(fast, {}, 1.0, 1.5)["x"].mean[-1], means[-1], rtol=0, atol=0.13)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["walk", "lags"])
def test_nuts_at_a_high_level(name, optimised):
    chain = at_level(CHAINS[name], 1e5)
    y, grid = simulate(chain, 1.0, 1.5), np.linspace(0.4, 2, 33)
    fast = sf.accelerate(lambda: model_of(chain, y)(sample("q", dist.Uniform(0.4, 2)), 1.5))
    weights = special.softmax([kalman(chain, y, q, 1.5)[0].sum() for q in grid])
    mean = weights @ grid
    draws = fit(NUTS(fast)).get_samples()
    assert set(draws) == {"q"}
    assert_moments(draws["q"], mean, np.sqrt(weights @ (grid - mean) ** 2))


def test_members_of_a_plate_at_different_levels():
    chains = [at_level(CHAINS["walk"], level) for level in (0, 1e6, -1e5)]
    y = np.hstack([simulate(chain, 1, 1) for chain in chains])

    def model():
        def step(level, y_t):
            level = sample("level", dist.Normal(level))
            return level, sf.observe("y", dist.Normal(level), y_t)

        with plate("towns", 3):
            sf.scan(step, np.hstack([chain.start for chain in chains]), y)

    expected = sum(kalman(x, y[:, i, None], 1, 1)[0].sum() for i, x in enumerate(chains))
    assert_allclose(log_density(sf.accelerate(model), (), {}, {})[0], expected, atol=0.05)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("scales", [(-1.0, 1.0), (1.0, -1.0), (1.0, np.nan)])
def test_an_invalid_scale_has_no_density(scales):
    chain = at_level(CHAINS["walk"], 0)
    fast = sf.accelerate(model_of(chain, simulate(chain, 1, 1)), 1.0, 1.0)
    assert not np.isfinite(jax.jit(lambda *x: log_density(fast, x, {}, {})[0])(*scales))


@pytest.mark.slow
@pytest.mark.parametrize("wide", [1, 100, 3000])
def test_a_last_state_keeps_a_narrow_direction_beside_a_wide_one(wide):
    """Only the sum of two walks is observed, so their difference stays as wide as its prior."""
    y = np.array([0.3, 0.1, 0.4, 0.2, 0.5])

    def model():
        noise = sample("noise", dist.Exponential())

        def step(x, row):
            x = sample("x", dist.Normal(x, row[0]).to_event(1))
            return x, sample("y", dist.Normal(x.sum(), noise), obs=row[1])

        x, _ = sf.scan(step, np.zeros(2), (np.r_[wide, [0.1] * 4], y))
        sample("total", dist.Laplace(x.sum()), obs=9.0)

    def expected(noise, z):
        prior = 2 * (wide**2 + 0.01 * np.minimum.outer(*[np.arange(5)] * 2))
        weights = np.linalg.solve(prior + noise**2 * np.eye(5), prior[-1])
        of_sum, of_difference = prior[-1, -1] - weights @ prior[-1], prior[-1, -1]
        covariance = (of_sum + of_difference * np.array([[1, -1], [-1, 1]])) / 4
        total = weights @ y + (np.linalg.cholesky(covariance) @ z).sum()
        root = np.linalg.cholesky(prior + noise**2 * np.eye(5))
        evidence = stats.norm.logpdf(np.linalg.solve(root, y)).sum() - np.log(np.diag(root)).sum()
        rest = stats.norm.logpdf(z).sum() + stats.laplace.logpdf(9, total) - noise
        return evidence + rest

    fast, z = sf.accelerate(model), np.array([0.2, -1.5])
    value, (by_noise, by_z) = jax.jit(
        jax.value_and_grad(
            lambda noise, z: log_density(fast, (), {}, {"noise": noise, "x_last": z[:, None]})[0],
            (0, 1),
        )
    )(0.1, z)
    assert_allclose(value, expected(0.1, z), atol=2e-3)
    assert_allclose(
        by_z[1], (expected(0.1, z + [0, 0.01]) - expected(0.1, z - [0, 0.01])) / 0.02, atol=2e-3
    )
    assert_allclose(by_noise, (expected(0.101, z) - expected(0.099, z)) / 0.002, rtol=1e-2)


@pytest.mark.slow
def test_nuts_beside_a_direction_that_no_data_narrow(optimised):
    y, grid = np.random.default_rng(0).normal(0, 0.3, 30), np.linspace(0.05, 1, 96)

    def model():
        noise = sample("noise", dist.Uniform(0.05, 1))

        def step(x, row):
            x = sample("x", dist.Normal(x, row[0]).to_event(1))
            return x, sample("y", dist.Normal(x.sum(), noise), obs=row[1])

        sf.scan(step, np.zeros(2), (np.r_[3000, [0.1] * 29], y))

    # The first level is all but flat, so only the differences of the data tell of the noise.
    differences = np.diff(np.eye(30), axis=0)
    covariances = (0.02 * np.eye(29) + x**2 * differences @ differences.T for x in grid)
    weights = special.softmax(
        [stats.multivariate_normal.logpdf(np.diff(y), cov=x) for x in covariances]
    )
    mean = weights @ grid
    draws = fit(NUTS(sf.accelerate(model))).get_samples()
    assert set(draws) == {"noise"}
    assert_moments(draws["noise"], mean, np.sqrt(weights @ (grid - mean) ** 2))
