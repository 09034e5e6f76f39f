"""What users pickled with commit 14f6b63 opens and means the same today.

Each file in format_2 holds four draws of a model in `models.py`, made with jax 0.10.2 and
numpyro 0.22.0. Expected values come from the plain programs, in SciPy.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import constrain_fn
from scipy import stats
from stored import models

import scanflow as sf

KEY, Y = jax.random.key(0), models.Y
SEEN = ~np.isnan(Y)
FITS = {
    "marginalised": ((Y,), {"scale": ()}),
    "whitened": ((Y,), {"scale": (), "x": (6,), "x_white": (6,)}),
    "packed": ((Y,), {"scale": (), "x": (6,), "x_packed": (3,)}),
    "last_state": ((Y, 3.5), {"scale": (), "x_last": (1, 1)}),
}


def load(name):
    return pickle.loads((Path(__file__).parent / "format_2" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("kind", FITS)
def test_an_mcmc_keeps_its_draws_and_its_model_its_coordinates(kind):
    mcmc, (args, shapes) = load(f"{kind}_mcmc"), FITS[kind]
    draws = mcmc.get_samples()
    assert {name: x.shape[1:] for name, x in draws.items()} == shapes
    again = constrain_fn(mcmc.sampler.model, args, {}, mcmc.last_state.z, True)
    for name, values in draws.items():
        assert_allclose(again[name], values[-1], rtol=1e-4, atol=1e-5)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("kind", FITS)
@pytest.mark.parametrize("stored", ["posterior", "mcmc"])
def test_a_stored_fit_scores_and_forecasts(kind, stored):
    mcmc, args = load(f"{kind}_mcmc"), FITS[kind][0]
    draws = mcmc.get_samples()
    if stored == "mcmc":
        posterior = sf.Posterior(mcmc.sampler.model, mcmc, *args)
    else:
        posterior = load(f"{kind}_posterior")

    terms = posterior.log_likelihood()["y"]
    if kind in ("marginalised", "last_state"):
        walk = np.minimum.outer(*[np.flatnonzero(SEEN) + 1] * 2)
        laws = [stats.multivariate_normal(cov=x**2 * walk + np.eye(5) / 4) for x in draws["scale"]]
        assert_allclose(terms.sum(1), [law.logpdf(Y[SEEN]) for law in laws], rtol=1e-4)
    else:
        rates = np.exp(draws["x"]) if kind == "whitened" else draws["x"]
        live = SEEN if kind == "whitened" else SEEN.cumprod() > 0
        assert (terms.mask == ~live).all()
        assert_allclose(terms[:, live], stats.poisson.logpmf(Y, rates)[:, live], rtol=1e-4)
    forecast = posterior.forecast(KEY, *args)
    assert (forecast["y"][:, :3] == Y[:3]).all() and (forecast["scale"] == draws["scale"]).all()


def test_a_posterior_that_holds_coordinates_alone():
    expected = load("whitened_mcmc").get_samples()["x"]
    assert_allclose(load("coordinates_posterior").sample(KEY)["x"], expected, atol=1e-4)
