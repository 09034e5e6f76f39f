"""A `Posterior` belongs to one model and one data set, and says so when it is given others."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose
from numpyro import deterministic, handlers, sample
from numpyro.infer import MCMC, NUTS
from scipy import stats
from support.compilations import counting

import scanflow as sf

KEY, Y, X = jax.random.key(0), np.array([3.0, 5, 4, 6]), np.array([1.0, 0, 0, 1])


def regression(y, x, effect=1.0):
    wobble = sample("wobble", dist.HalfNormal(1))

    def step(level, row):
        level = sample("level", dist.Normal(level, wobble))
        sf.observe("y", dist.Normal(level + effect * row[1], 0.5), row[0])
        return level, None

    sf.scan(step, 0.0, (y, x))


def sampler(model, **options):
    return MCMC(NUTS(model), num_warmup=3, num_samples=3, progress_bar=False, **options)


@pytest.fixture(scope="module")
def fitted():
    fast = sf.accelerate(regression, Y, X)
    mcmc = sampler(fast)
    mcmc.run(KEY, Y, X)
    return fast, mcmc


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("args", "kwargs", "name"),
    [
        ((Y, 2 * X), {}, "x"),
        ((X, Y), {}, "y"),
        ((np.r_[Y, nan], np.r_[X, 1]), {}, "y"),
        ((Y, X), {"effect": 2.0}, "effect"),
    ],
)
def test_an_mcmc_that_ran_on_other_arguments_is_refused(fitted, args, kwargs, name):
    with pytest.raises(ValueError, match=f"`{name}` differs"):
        sf.Posterior(*fitted, *args, **kwargs)


def test_the_same_data_may_come_in_other_containers(fitted):
    found = sf.Posterior(*fitted, pd.Series(Y), effect=1.0, x=jnp.asarray(X)).log_likelihood()
    assert_allclose(found["y"], sf.Posterior(*fitted, Y, X).log_likelihood()["y"])


@dataclass
class Study:
    frame: pd.DataFrame


def test_other_data_are_found_inside_any_object():
    def model(study):
        sample("y", dist.Normal(sample("mean", dist.Normal())), obs=study.frame["y"].to_numpy())

    frame, mcmc = pd.DataFrame({"y": Y, "place": "a"}), sampler(model)
    mcmc.run(KEY, Study(frame))
    assert sf.Posterior(model, mcmc, Study(frame.copy())).sample(KEY)["mean"].shape == (3,)
    with pytest.raises(ValueError, match="`study` differs"):
        sf.Posterior(model, mcmc, Study(frame.assign(y=X)))


@pytest.mark.slow
@pytest.mark.parametrize("collect_warmup", [False, True])
def test_an_mcmc_that_has_only_warmed_up_is_refused(fitted, collect_warmup):
    mcmc = sampler(fitted[0])
    mcmc.warmup(KEY, Y, X, collect_warmup=collect_warmup)
    with pytest.raises(ValueError, match="finished MCMC"):
        sf.Posterior(fitted[0], mcmc, Y, X)
    mcmc.run(KEY, Y, X)
    assert sf.Posterior(fitted[0], mcmc, Y, X).sample(KEY)["level"].shape == (3, 4)


CALLS = {
    "sample": lambda posterior: posterior.sample(KEY),
    "replicate": lambda posterior: posterior.replicate(KEY),
    "one step": lambda posterior: posterior.replicate(KEY, one_step=True),
    "forecast": lambda posterior: posterior.forecast(KEY, np.r_[Y, nan], np.r_[X, 1]),
    "log_likelihood": lambda posterior: posterior.log_likelihood(),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize("kind", ["do", "condition", "substitute"])
def test_a_handler_around_a_call_is_refused(fitted, call, kind):
    posterior = sf.Posterior(*fitted, Y, X)
    with pytest.raises(ValueError, match=f"the {kind} handler"):
        with getattr(handlers, kind)(data={"wobble": 0.1}):
            call(posterior)


@pytest.mark.slow_after(1)
@each_call
def test_a_second_call_compiles_nothing(fitted, call):
    first = call(sf.Posterior(*fitted, Y, X))
    with counting() as programs:
        second = call(sf.Posterior(*fitted, Y, X))
    assert programs == []
    jax.tree.map(assert_allclose, first, second)


@pytest.mark.slow
def test_a_forecast_leaks_no_tracer(fitted, checking_leaks):
    assert CALLS["forecast"](sf.Posterior(*fitted, Y, X))["y"].shape == (3, 5)


def test_a_kept_program_serves_other_data_and_other_closures():
    def found(y, shift):
        def model(y):
            sf.scan(lambda _, y_t: (None, sf.observe("y", dist.Normal(shift), y_t)), None, y)

        return sf.Posterior(model, {}, y).log_likelihood()["y"][0]

    for y, shift in (Y, 0.0), (X, 0.0), (X, 2.0):
        assert_allclose(found(y, shift), -((y - shift) ** 2 + np.log(2 * np.pi)) / 2, rtol=1e-5)


def test_numpy_finds_nan_under_the_mask():
    def model():
        def step(_, t):
            sf.break_if(t >= 2)
            return None, deterministic("twice", 2 * sample("x", dist.Normal()))

        sf.scan(step, None, np.arange(3))

    found = sf.Posterior(model, {"x": np.ones((1, 3))}).sample(KEY)
    assert_allclose(np.asarray(found["x"]), [[1, 1, nan]])
    assert_allclose(np.asarray(found["twice"]), [[2, 2, nan]])


@pytest.mark.slow_after(1)
@each_call
def test_a_nan_covariate_at_a_live_entry_is_named(fitted, call):
    with pytest.raises(ValueError, match="'(y|level)'.*entry"):
        call(sf.Posterior(regression, {"wobble": [1], "level": [Y]}, Y, np.r_[1, nan, 0, 1]))


def test_paths_under_two_scopes_are_independent(fitted):
    def model():
        for scope in "ab":
            handlers.scope(fitted[0], scope)(Y, X)

    found = sf.Posterior(model, {"a/wobble": np.ones(500), "b/wobble": np.ones(500)}).sample(KEY)
    assert abs(np.corrcoef(found["a/level"][:, 1], found["b/level"][:, 1])[0, 1]) < 0.15


def unknown_mean(data):
    y = data["y"] if isinstance(data, dict) else data
    mean = sample("mean", dist.Normal())
    sf.scan(lambda _, y_t: (None, sf.observe("y", dist.Normal(mean), y_t)), None, y)


@pytest.mark.parametrize("kind", [np.array, np.ma.array, pd.Series, dict])
def test_data_that_are_changed_in_place_stay_as_they_were_given(kind):
    y = np.array([1.0, nan]) if kind is dict else kind([1.0, nan])
    posterior = sf.Posterior(unknown_mean, {"mean": np.zeros(1)}, {"y": y} if kind is dict else y)
    y[0], y[1] = 5.0, 6.0
    terms = posterior.log_likelihood()["y"].filled(nan)
    assert_allclose(terms, [[stats.norm.logpdf(1.0), nan]], rtol=1e-5)


@pytest.mark.slow
def test_update_sees_each_gap_that_is_filled_in_place():
    y = np.array([0.0, nan, nan])
    posterior = sf.fit(0, unknown_mean, y, ess=2000, progress=False)
    for count in 2, 3:
        y[count - 1] = 1.5
        posterior = posterior.update(count, y)
        assert_allclose(posterior.summary()["mean"].mean, np.nansum(y) / (count + 1), atol=0.1)


def test_periods_label_a_saved_fit_and_a_model_may_hold_a_dataset(tmp_path):
    az, months = pytest.importorskip("arviz"), pd.period_range("2020-01", periods=4, freq="M")
    kept = sf.Posterior(unknown_mean, {"mean": np.zeros(2)}, Y).to_arviz(0, coords={"time": months})
    kept.to_netcdf(tmp_path / "fit.nc")
    times = az.from_netcdf(tmp_path / "fit.nc").observed_data["time"].to_numpy()
    assert list(times) == list(months.to_timestamp())

    def model():
        regression(kept.observed_data["y"].to_numpy(), X)

    assert "level: marginalize" in str(sf.explain(sf.accelerate(model)))


def test_a_masked_draw_from_sample_goes_into_the_decoders():
    def model():
        means = sample("means", dist.Normal().expand([2]).to_event(1))

        def step(_, y):
            sf.break_if(jnp.isnan(y))
            sample("unread", dist.LogNormal())
            high = sample("high", dist.Bernoulli(0.5))
            return None, sample("y", dist.Normal(means[high]), obs=y)

        sf.scan(step, None, np.array([3.0, nan]))

    draws = sf.Posterior(model, {"means": [[0.0, 2]], "unread": np.ones((1, 2))}).sample(0)
    found = sf.smooth(model, {name: draws[name][0] for name in ("means", "unread")})["high"]
    likelihoods = stats.norm.pdf(3, [0, 2])
    assert_allclose(found[0], likelihoods / likelihoods.sum(), rtol=1e-4)
