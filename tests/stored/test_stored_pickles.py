"""What users pickled with commit 14f6b63 opens and means the same today.

Each file in format_2 holds four draws of a model in `models.py`, made with jax 0.10.2 and
numpyro 0.22.0. Expected values come from the plain programs, in SciPy.
"""

import io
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
from scanflow import _stored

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


@pytest.mark.every_case
@pytest.mark.slow_after(2)
@pytest.mark.parametrize("kind", FITS)
def test_an_mcmc_keeps_its_draws_and_its_model_its_coordinates(kind):
    mcmc, (args, shapes) = load(f"{kind}_mcmc"), FITS[kind]
    draws = mcmc.get_samples()
    assert {name: x.shape[1:] for name, x in draws.items()} == shapes
    again = constrain_fn(mcmc.sampler.model, args, {}, mcmc.last_state.z, True)
    for name, values in draws.items():
        assert_allclose(again[name], values[-1], rtol=1e-4, atol=1e-5)


@pytest.mark.every_case
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", FITS)
@pytest.mark.parametrize("stored", ["posterior", "mcmc"])
def test_a_stored_fit_scores_and_forecasts(kind, stored):
    mcmc, args = load(f"{kind}_mcmc"), FITS[kind][0]
    draws = mcmc.get_samples()
    if stored == "mcmc":
        posterior = sf.Posterior(mcmc.sampler.model, mcmc, *args)
    else:
        posterior = load(f"{kind}_posterior")

    if kind in ("marginalised", "last_state"):
        terms = posterior.log_likelihood()["y"]
        walk = np.minimum.outer(*[np.flatnonzero(SEEN) + 1] * 2)
        laws = [stats.multivariate_normal(cov=x**2 * walk + np.eye(5) / 4) for x in draws["scale"]]
        assert_allclose(terms.sum(1), [law.logpdf(Y[SEEN]) for law in laws], rtol=1e-4)
    else:
        terms = posterior.log_likelihood(given="others")["y"]
        rates = np.exp(draws["x"]) if kind == "whitened" else draws["x"]
        live = SEEN if kind == "whitened" else SEEN.cumprod() > 0
        assert (terms.mask == ~live).all()
        assert_allclose(terms[:, live], stats.poisson.logpmf(Y, rates)[:, live], rtol=1e-4)
    forecast = posterior.forecast(KEY, *args)
    assert (forecast["y"][:, :3] == Y[:3]).all() and (forecast["scale"] == draws["scale"]).all()


def test_a_posterior_that_holds_coordinates_alone():
    expected = load("whitened_mcmc").get_samples()["x"]
    assert_allclose(load("coordinates_posterior").sample(KEY)["x"], expected, atol=1e-4)


class Naming(pickle.Unpickler):
    """Notes the modules of scanflow that a pickle names."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules |= {module} if module.startswith("scanflow") else set()
        return super().find_class(module, name)


def stored_again(fit):
    reader = Naming(pickle.dumps(fit))
    again = reader.load()
    assert reader.modules <= {"scanflow._stored"}
    return again


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("kind", FITS)
def test_a_new_pickle_names_one_module_and_means_the_same(kind):
    old, args = load(f"{kind}_mcmc"), FITS[kind][0]
    mcmc = stored_again(old)
    again = constrain_fn(mcmc.sampler.model, args, {}, mcmc.last_state.z, True)
    for name, values in old.get_samples().items():
        assert_allclose(again[name], values[-1], rtol=1e-4, atol=1e-5)
    posterior = sf.Posterior(mcmc.sampler.model, mcmc, *args)
    expected = load(f"{kind}_posterior").log_likelihood()["y"].filled(0)
    assert_allclose(stored_again(posterior).log_likelihood()["y"].filled(0), expected, rtol=1e-5)


class Labelled(sf.Posterior):
    pass


def test_subclasses_and_added_attributes_are_kept():
    fast = sf.accelerate(models.level, Y)
    posterior = Labelled(fast, {"scale": np.ones(2)}, Y)
    fast.label, posterior.label = "model", "fit"
    again = stored_again(posterior)
    assert (type(again), again.label, stored_again(fast).label) == (Labelled, "fit", "model")


def test_the_records_that_draws_may_hold_are_stored_likewise():
    status = sf.scan(lambda x, _: (x, None), 0, length=2, with_status=True)[2]
    records = sf.Buffer.empty(2, 0).append(7), status, sf.early_return(lambda: 3)()
    buffer, status, result = stored_again(records)
    assert (buffer.to_list(), status.steps, result.value, result.ok) == ([7], 2, 3, True)


def test_a_pickle_of_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="Upgrade scanflow"):
        _stored.restore(_stored.FORMAT + 1, "Posterior", {})
