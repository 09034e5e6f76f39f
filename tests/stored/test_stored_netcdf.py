"""What `to_arviz` gave with commit 14f6b63 goes back into `Posterior`.

Each netCDF file in format_2 holds two chains of two draws of a model in `models.py`.
"""

from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from stored import models

import scanflow as sf

az = pytest.importorskip("arviz")
Y = models.Y
SEEN = ~np.isnan(Y)


def opened(name, model, *args):
    stored = az.from_netcdf(Path(__file__).parent / "format_2" / f"{name}.nc")
    posterior = sf.Posterior(sf.accelerate(model, *args), stored, *args)
    draws = {name: np.concatenate(x.values) for name, x in stored.posterior.data_vars.items()}
    assert posterior.diagnostics.divergences == stored.sample_stats["diverging"].sum()
    assert_allclose(posterior.summary()["scale"].mean, draws["scale"].mean(), rtol=1e-6)
    return posterior, draws


def test_a_marginalised_series_is_integrated_out_again():
    posterior, draws = opened("marginalised", models.level, Y)
    walk = np.minimum.outer(*[np.flatnonzero(SEEN) + 1] * 2)
    laws = [stats.multivariate_normal(cov=x**2 * walk + np.eye(5) / 4) for x in draws["scale"]]
    assert_allclose(posterior.log_likelihood()["y"].sum(1), [x.logpdf(Y[SEEN]) for x in laws], 1e-4)


def test_discrete_states_are_summed_out_again():
    posterior, draws = opened("summed", models.regimes, Y)
    low, high = (stats.norm.pdf(Y[SEEN], mean, draws["scale"][:, None]) for mean in (0, 3))
    assert_allclose(posterior.log_likelihood()["y"][:, SEEN], np.log(0.7 * low + 0.3 * high), 1e-4)


@pytest.mark.parametrize(
    ("name", "model", "args"),
    [("packed", models.rates, (Y,)), ("last_state", models.level, (Y, 3.5))],
)
def test_the_stored_path_is_kept(name, model, args):
    posterior, draws = opened(name, model, *args)
    assert_allclose(posterior.sample(jax.random.key(0))["x"].data, draws["x"], rtol=1e-6)
