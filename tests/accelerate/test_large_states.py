"""A large linear-Gaussian state is sampled, and still filtered exactly after the fit."""

import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from scipy import stats
from support.dense_gaussian import Dense, Normals

import scanflow as sf
from scanflow._tuning import tuned

Y = np.array([1.2, -0.4, -0.9, 1.5, np.nan, -1.1, 0.8, 0.1], "float32")
SMALL = {"large_state": 4, "most_filtering_work": 8 * 4**2 - 1}  # which this model just passes


def seasons(flow, scale):
    def step(lags, y):
        effect = flow.sample("x", flow.Normal(0.5 * lags[0] - 0.7 * lags[2], scale))
        flow.observe("y", flow.Normal(effect, 0.5), y)
        return (effect, *lags[:2]), None

    flow.scan(step, (0.0, 0.0, 0.0), Y)


def model():
    seasons(Normals(), sample("scale", dist.LogNormal(-1, 0.3)))


@pytest.fixture(scope="module")
def fast():
    with tuned(**SMALL):
        return pickle.loads(pickle.dumps(sf.accelerate(model)))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("threshold", SMALL)
def test_a_state_below_either_threshold_is_integrated_out(threshold):
    with tuned(**SMALL | {threshold: SMALL[threshold] + 1}):
        assert "x: marginalize" in str(sf.explain(sf.accelerate(model)))


@pytest.mark.slow
def test_a_sampled_state_is_still_smoothed_and_scored_exactly(fast):
    text, dense = str(sf.explain(fast)), Dense(seasons, 0.4)
    assert "x: whiten" in text and "its state has size 3" in text and "would take longer" in text
    for draws in {"scale": np.array([0.4])}, {"scale": np.array([0.4]), "x": np.ones((1, 8))}:
        smoothed = sf.smooth(fast, {name: x[0] for name, x in draws.items()})["x"]
        expected = np.hstack(list(dense.moments(False)["x"].values()))
        assert_allclose(smoothed, expected, atol=1e-4)
        terms = sf.Posterior(fast, draws).log_likelihood(given="past")["y"]
        assert_allclose(np.nansum(terms), dense.log_density(), rtol=1e-4)


@pytest.mark.slow
def test_a_fit_of_it_matches_quadrature_and_can_be_stored():
    pytest.importorskip("arviz")
    scales = np.exp(np.linspace(-2.5, 0.8, 60))
    weights = [np.exp(Dense(seasons, x).log_density()) for x in scales]
    weights *= stats.norm.pdf(np.log(scales), -1, 0.3)
    with tuned(**SMALL):
        posterior = sf.fit(0, model, progress=False)
        stored = sf.Posterior(model, posterior.to_arviz(jax.random.key(0)))
    for each in posterior, stored:
        draws = each.sample(jax.random.key(1))
        assert draws["x"].shape[1:] == (8,)
        assert_allclose(draws["scale"].mean(), np.average(scales, weights=weights), atol=0.02)
