"""Chains with Student t shocks or noise. Expected values are from dense Gaussians and grids."""

from functools import partial

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, infer, plate, sample
from numpyro.infer.util import log_density
from scipy import stats
from support.posteriors import assert_moments

import scanflow as sf

Y = np.array([0.3, 0.1, np.nan, 2.9, 3.2, 3.0])
SEEN = ~np.isnan(Y)
SHOCKS, NOISE = np.array([0.5, 1.5, 0.9, 0.1, 2.0, 1.1]), np.array([1.2, 0.4, 1, 0.8, 1.9, 0.3])
HEAVY = partial(dist.StudentT, 4)
WEIGHT = stats.gamma(2, scale=1 / 2)


def walk(shock=HEAVY, noise=dist.Normal, y=Y, **options):
    def step(level, y_t):
        level = sample("x", shock(level, 0.3), **options)
        sf.observe("y", noise(level, 0.5), y_t)
        return level, None

    sf.scan(step, 0.0, y)


def evidence(shocks, noise, y=Y):
    sums, seen = np.tri(len(y)), ~np.isnan(y)
    covariance = sums * 0.3**2 / shocks @ sums.T + np.diag(0.5**2 / noise * np.ones(len(y)))
    return stats.multivariate_normal(cov=covariance[seen][:, seen]).logpdf(y[seen])


def test_given_their_weights_shocks_are_integrated_out():
    fast = sf.accelerate(walk)
    assert "given the weights of 'x'" in str(sf.explain(fast))
    expected = evidence(SHOCKS, 1) + WEIGHT.logpdf(SHOCKS).sum()
    assert_allclose(log_density(fast, (), {}, {"x_weight": SHOCKS})[0], expected, rtol=1e-5)
    scoped = handlers.scope(fast, "a")
    assert_allclose(log_density(scoped, (), {}, {"a/x_weight": SHOCKS})[0], expected, rtol=1e-5)


@pytest.mark.parametrize("shock", [HEAVY, dist.Normal], ids=["both", "noise alone"])
def test_noise_is_normal_given_its_weights_too(shock):
    fast = sf.accelerate(partial(walk, shock, HEAVY, infer={"accelerate": "marginalize"}))
    point = {"y_weight": NOISE}
    expected = WEIGHT.logpdf(NOISE).sum() + evidence(SHOCKS if shock is HEAVY else 1, NOISE)
    if shock is HEAVY:
        point, expected = point | {"x_weight": SHOCKS}, expected + WEIGHT.logpdf(SHOCKS).sum()
    assert_allclose(log_density(fast, (), {}, point)[0], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_ragged_panel_has_weights_for_its_live_entries():
    def model():
        def step(level, row):
            sf.break_if(row[0] >= np.array([2, 6]))
            level = sample("x", HEAVY(level, 0.3))
            sf.observe("y", dist.Normal(level, 0.5), row[1])
            return level, None

        with plate("members", 2):
            sf.scan(step, np.zeros(2), (np.arange(6), np.c_[Y, Y]))

    weights = np.c_[NOISE, SHOCKS][np.arange(6)[:, None] < [2, 6]]
    found = log_density(sf.accelerate(model), (), {}, {"x_weight_packed": np.log(weights)})[0]
    expected = evidence(NOISE[:2], 1, Y[:2]) + evidence(SHOCKS, 1)
    assert_allclose(found, expected + (WEIGHT.logpdf(weights) + np.log(weights)).sum(), rtol=1e-5)


def test_a_sample_shape_and_a_gap_in_part_of_an_event():
    def model():
        def step(levels, y):
            levels += sample("x", HEAVY(0, 0.3), sample_shape=(2,))
            sf.observe("y", HEAVY(levels, 0.5).to_event(), y)
            return levels, None

        sf.scan(step, np.zeros(2), np.c_[Y, Y[::-1]])

    weights = np.c_[SHOCKS, NOISE]
    point = {"x_weight": weights, "y_weight": weights[:, ::-1]}
    expected = evidence(SHOCKS, NOISE) + evidence(NOISE, SHOCKS, Y[::-1])
    expected += 2 * WEIGHT.logpdf(weights).sum()
    assert_allclose(log_density(sf.accelerate(model), (), {}, point)[0], expected, rtol=1e-5)


def test_a_fitted_weight_does_not_foretell_its_outlier():
    model = partial(walk, noise=HEAVY, y=np.array([0.0, 6.0]))
    fast = sf.accelerate(model)
    draws = {"x_weight": np.full((1, 2), 1e6), "y_weight": np.array([[1, 0.01]])}  # so x is 0
    terms = sf.Posterior(fast, draws).log_likelihood(given="others")["y"]
    assert_allclose(terms[0], stats.t.logpdf([0, 6], 4, 0, 0.5), atol=2e-3)
    with pytest.raises(ValueError, match="weights of 'x'.*sf.Posterior"):
        infer.Predictive(fast, draws)(jax.random.key(0))
    with pytest.raises(ValueError, match="'x' is scaled"):
        log_density(handlers.scale(fast, 2.0), (), {}, {n: x[0] for n, x in draws.items()})


def test_a_site_whose_weights_name_is_taken_is_not_marginalised():
    text = str(sf.explain(sf.accelerate(lambda: (sample("x_weight", dist.Beta(2, 2)), walk()))))
    assert "x: whiten" in text


def test_draws_of_the_series_itself_need_no_weights():
    path = np.linspace(0, 3, 6)
    terms = sf.Posterior(sf.accelerate(walk), {"x": path[None]}).log_likelihood(given="others")["y"]
    assert_allclose(terms[0][SEEN], stats.norm.logpdf(Y, path, 0.5)[SEEN], rtol=1e-5)


@pytest.mark.slow
def test_a_fit_matches_a_grid_filter_and_is_stored_with_its_weights():
    pytest.importorskip("arviz")
    grid = np.linspace(-6, 10, 1601)
    moves, weights = stats.t.pdf(grid, 4, grid[:, None], 0.3), 1.0 * (np.abs(grid) < 1e-9)
    for y in Y:
        weights = weights @ moves * (1 if np.isnan(y) else stats.norm.pdf(y, grid, 0.5))
    mean = np.average(grid, weights=weights)
    sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5

    def padded():
        def step(level, row):
            sf.continue_if(row[0] == 0)  # so the weights are packed
            level = sample("x", HEAVY(level, 0.3))
            return level, sf.observe("y", dist.Normal(level, 0.5), row[1])

        sf.scan(step, 0.0, (np.arange(7), np.r_[0, Y]))

    posterior = sf.fit(0, padded, progress=False)
    for each in posterior, sf.Posterior(padded, posterior.to_arviz(jax.random.key(0))):
        assert_moments(np.asarray(each.sample(jax.random.key(1))["x"][:, -1]), mean, sd)
