"""`summary`, `diagnostics`, and keeping a fit through ArviZ or a pickle."""

import pickle
from functools import partial

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from fit_models import (
    COUNTS,
    REGIMES,
    WALK,
    counts,
    draws_of,
    fit,
    level,
    mean_only,
    rates,
    regimes,
)
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers, sample
from numpyro.infer import NUTS
from support import runs

import scanflow as sf
from scanflow._posterior.convergence import bulk_ess, r_hat

az = pytest.importorskip("arviz")
KEY = jax.random.key(0)


@pytest.mark.parametrize("count", [9, 100, 501])
@pytest.mark.parametrize("persistence", [-0.7, 0.0, 0.9])
@pytest.mark.parametrize("form", ["plain", "tied", "shifted", "wider"])
def test_the_statistics_are_those_of_arviz(count, persistence, form):
    x = np.random.default_rng(count).normal(size=(4, count))
    for t in range(1, count):
        x[:, t] += persistence * x[:, t - 1]
    first = np.arange(4)[:, None] == 0
    x = {"plain": x, "tied": x.round(), "shifted": x + first, "wider": x * (1 + 2 * first)}[form]
    assert_allclose(r_hat(x), az.rhat(x), rtol=1e-6)
    assert_allclose(bulk_ess(x), az.ess(x), rtol=1e-6 if count > 9 else 0.2)


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.parametrize("ess", [50, 1500])
def test_the_stopping_rule_by_arviz(ess):
    posterior = fit(0, counts, COUNTS, ess=ess)
    by_chain = {n: x.reshape(4, -1, *x.shape[1:]) for n, x in draws_of(posterior).items()}
    assert az.ess(by_chain["sd"]) >= ess and az.rhat(by_chain["sd"]) <= 1.01
    assert max(az.rhat(by_chain["x"][..., t]) for t in range(30)) <= 1.05
    assert by_chain["sd"].size < 2500 + 3 * ess
    kept = posterior._contents.statistics["num_steps"].sum()
    assert kept < posterior.diagnostics.gradients < kept + 10_000


@pytest.mark.slow
def test_summaries_of_each_source():
    mcmc = runs.fit(NUTS(mean_only), WALK, draws=3000)
    draws = np.asarray(mcmc.get_samples()["mean"], float)
    of_mcmc, of_dict = (sf.Posterior(mean_only, x, WALK) for x in (mcmc, {"mean": draws}))
    expected = draws.mean(), draws.std(ddof=1), *np.quantile(draws, [0.05, 0.95])
    assert_allclose(of_mcmc.summary()["mean"][:5], [*expected, az.ess(draws[None])])
    assert of_mcmc.diagnostics == (True, 0, None, None)
    assert_allclose(of_dict.summary()["mean"][:4], expected)
    assert of_dict.summary()["mean"][4:] == (None, None) and of_dict.diagnostics == (None,) * 4
    short = sf.Posterior(mean_only, runs.fit(NUTS(mean_only), WALK, draws=50), WALK)
    assert short.diagnostics.converged is False


def test_the_table_has_live_entries_outside_loops():
    def model():
        signs = sample("a<b", dist.Normal().expand([2]))
        sf.cond(signs[0] > 0, lambda: sample("rare", dist.Normal()), lambda: 0.0)
        sf.scan(lambda *_: (None, sample("inner", dist.Normal())), None, length=2)

    signs = np.array([[1.0, 0], [-1, 0], [1, 0]])
    table = sf.Posterior(model, {"a<b": signs, "rare": [2.0, 99, 4], "inner": signs}).summary()
    assert list(table) == ["a<b[0]", "a<b[1]", "rare"] and table["rare"].mean == 3
    assert str(table).splitlines()[0].split() == ["mean", "sd", "5%", "95%", "ess", "r_hat"]
    assert "<td>a&lt;b[1]</td>" in table._repr_html_()


def switched():
    branches = [partial(sample, name, dist.Normal(mean)) for name, mean in [("a", 0), ("b", 1)]]
    sample("y", dist.Normal(sf.switch(sample("z", dist.Bernoulli(0.5)), branches)), obs=0.3)


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert_array_equal(first[name].mask, second[name].mask)
        assert_allclose(first[name].filled(0), second[name].filled(0), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (level, (WALK,)),
        (regimes, (REGIMES,)),
        (rates, (np.array([3, 0, np.nan]),)),
        (switched, ()),
        (level, (WALK, True)),
        (handlers.scope(counts, "a"), (COUNTS,)),
        (handlers.substitute(regimes, {"high": 2.0}), (REGIMES,)),
    ],
    ids=[
        "integrated",
        "summed",
        "dead entries",
        "dead by a hidden state",
        "last state",
        "whitened in a scope",
        "no draws",
    ],
)
@pytest.mark.every_version
@pytest.mark.slow
def test_a_fit_comes_back_from_netcdf_and_from_a_pickle(model, arguments, tmp_path):
    posterior = fit(0, model, *arguments, ess=50)
    stored = posterior.to_arviz(KEY)
    stored.to_netcdf(str(tmp_path / "fit.nc"))
    loaded = sf.Posterior(model, az.from_netcdf(tmp_path / "fit.nc"), *arguments)
    for again in loaded, pickle.loads(pickle.dumps(posterior)):
        assert again.diagnostics == posterior.diagnostics and again.summary() == posterior.summary()
    assert_same(loaded.sample(KEY), posterior.sample(KEY))
    assert_same(loaded.replicate(KEY), posterior.replicate(KEY))
    assert_same(loaded.log_likelihood(), posterior.log_likelihood())
    runs.assert_trees_close(loaded._contents.statistics, posterior._contents.statistics, 0)


def test_a_stored_fit_is_refused_for_other_data():
    stored = sf.Posterior(mean_only, {"mean": np.ones(8)}, WALK).to_arviz(KEY)
    assert sf.Posterior(mean_only, stored, y=WALK).diagnostics.converged is None
    with runs.refused("`y` differs"):
        sf.Posterior(mean_only, stored, WALK + 1)


def test_a_selection_of_stored_draws_is_diagnosed_afresh():
    stored = fit(0, mean_only, WALK).to_arviz(KEY)
    few = sf.Posterior(mean_only, stored.isel(draw=slice(5)), WALK)
    assert few.diagnostics == (False, 0, None, None)
    with runs.refused("`chain` and `draw`"):
        sf.Posterior(mean_only, stored.isel(chain=0), WALK)


def test_a_posterior_outlasts_its_float64_block():
    y = WALK.copy()
    with jax.enable_x64():
        posterior = sf.Posterior(mean_only, {"mean": np.ones(3)}, y)
        terms = posterior.log_likelihood()["y"]
    assert_allclose(posterior.log_likelihood()["y"], terms, rtol=1e-5)
