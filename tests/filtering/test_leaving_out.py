"""Leaving out an entry or a person, and pairing the terms with the data in ArviZ."""

from contextlib import nullcontext

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from scipy import stats
from scipy.special import logsumexp
from support.grid_filter import held_at, scalar_filter

import scanflow as sf

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
LIVE = np.arange(25)[:, None] < RANDOM.integers(4, 26, 12)
EFFECTS = RANDOM.normal(1.5, 0.8, 12)
COUNTS = np.where(LIVE, RANDOM.poisson(np.exp(EFFECTS), LIVE.shape), np.nan).astype("float32")
NODES = np.linspace(-3, 6, 1500)
LOG_MASSES = stats.norm.logpdf(NODES, 1.5, 0.8) + np.log(NODES[1] - NODES[0])


def counted(own, y):
    def step(_, y):
        sf.break_if(jnp.isnan(y))
        return None, sf.observe("y", dist.Poisson(jnp.exp(own)), y)

    sf.scan(step, None, y)


def in_a_map(y):
    mean = sample("mean", dist.Normal())
    sf.map(lambda y: counted(sample("own", dist.Normal(mean, 0.8)), y), y.T, name="person")


def in_a_plate(y):
    mean = sample("mean", dist.Normal())
    with plate("person", 12):
        counted(sample("own", dist.Normal(mean, 0.8)), y)


def as_one_event(y):
    own = sample("mean", dist.Normal()) + 0.8 * sample(
        "own", dist.Normal().expand([12]).to_event(1)
    )
    sf.map(lambda row: counted(*row), (own, y.T), name="person")


def as_a_long_table(y):
    mean = sample("mean", dist.Normal())
    with plate("person", 12):
        own = sample("own", dist.Normal(mean, 0.8))
    sample("y", dist.Poisson(jnp.exp(own[LIVE.nonzero()[1]])), obs=y[LIVE])


def by_person(model, y, **shapes):
    found = held_at(model, {"mean": 1.5}, y, **shapes).to_arviz(KEY, unit="person")
    return found["log_likelihood"]["y"].values[0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("model", [in_a_map, in_a_plate, as_one_event, as_a_long_table])
def test_a_person_is_left_out_with_their_effect(model):
    terms = np.nansum(stats.poisson.logpmf(COUNTS[..., None], np.exp(NODES)), 0)
    assert_allclose(by_person(model, COUNTS, own=(12,)), logsumexp(terms + LOG_MASSES, 1), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["normal", "counts"])
def test_and_with_their_series(noise):
    def model(y):
        def step(x, y):
            x = sample("x", dist.Normal(x, 0.1))
            return x, sf.observe(
                "y", dist.Normal(x) if noise == "normal" else dist.Poisson(jnp.exp(x)), y
            )

        mean = sample("mean", dist.Normal())
        sf.map(
            lambda y: sf.scan(step, sample("own", dist.Normal(mean, 0.8)), y), y.T, name="person"
        )

    def moves(x):
        return stats.norm(x, 0.1 if np.ndim(x) else np.hypot(0.8, 0.1))

    y = COUNTS[:8, :4] if noise == "counts" else np.log1p(COUNTS[:8, :4])
    emits = stats.norm if noise == "normal" else lambda x: stats.poisson(np.exp(x))
    expected = [scalar_filter(NODES[::3], 1.5, moves, emits, x).terms.sum() for x in y.T]
    assert_allclose(by_person(model, y, own=(4,), x=(4, 8)), expected, atol=0.2)


@pytest.mark.slow
def test_and_with_their_regimes():
    def model(y):
        def person(y):
            own = sample("own", dist.Normal(mean, 0.8))

            def step(_, y):
                rate = jnp.exp(own + sample("high", dist.Bernoulli(0.3)))
                return None, sf.observe("y", dist.Poisson(rate), y)

            sf.scan(step, None, y)

        mean = sample("mean", dist.Normal())
        sf.map(person, y.T, name="person")

    y = COUNTS[:8, :4]
    low, high = (stats.poisson.pmf(y[..., None], np.exp(NODES + x)) for x in (0, 1))
    expected = logsumexp(np.nansum(np.log(0.7 * low + 0.3 * high + 1e-300), 0) + LOG_MASSES, 1)
    assert_allclose(by_person(model, y, own=(4,)), expected, atol=0.1)


def panel(y, law):
    def step(last, y):
        trend = sample("trend", dist.Normal(last[0])) if law == "trend" else 0.0
        mean = {"trend": trend, "own past": last[1], "neighbour": last[1][::-1]}[law]
        with plate("person", 2):
            return (trend, sample("y", dist.Normal(mean), obs=y)), None

    sf.scan(step, (0.0, jnp.zeros(2)), y)


@pytest.mark.parametrize(
    ("law", "message"),
    [("trend", "every person reads the hidden site 'trend'"), ("neighbour", "another person")],
)
def test_people_who_share_a_series_or_read_each_other_are_refused(law, message):
    with pytest.raises(ValueError, match=message):
        held_at(panel, {}, np.ones((3, 2)), law, trend=(3,)).to_arviz(KEY, unit="person")


def test_people_may_read_their_own_past():
    y = np.arange(6.0).reshape(3, 2)
    found = sf.Posterior(panel, {}, y, "own past").to_arviz(KEY, unit="person")
    expected = stats.norm.logpdf(np.diff(y, axis=0, prepend=0)).sum(0)
    assert_allclose(found["log_likelihood"]["y"][0, 0], expected, rtol=1e-5)


def regression(table, carried):
    def step(last, row):
        sf.break_if(row[0] < -100)
        y = sf.observe("y", dist.Normal(last), row[0])
        sf.break_if((y > 100) & (carried == "an exit") if carried == "an exit" else False)
        return {"the site": y, "the data": row[0], "a test": 1.0 * (row[0] > 0)}.get(
            carried, row[1]
        ), None

    sf.scan(step, 0.0, table)


TABLE = np.array([[0.5, 1.0], [1.5, 2.0], [2.5, 0.0], [-999, 0.0]], "float32")


@pytest.mark.parametrize("carried", ["the site", "the data", "a test", "an exit"])
def test_an_entry_that_later_ones_read_is_not_left_out(carried):
    with pytest.raises(ValueError, match="'y' reads observed data.*given=\"past\""):
        sf.Posterior(regression, {}, TABLE, carried).log_likelihood(given="others")


@pytest.mark.parametrize(("length", "is_recognised"), [(8, False), (60, True)])
def test_a_lagged_copy_is_data_unless_the_match_could_be_an_accident(length, is_recognised):
    y = (np.random.default_rng(0).random(length) < 0.5).astype("float32")
    posterior = sf.Posterior(regression, {}, np.c_[y, np.r_[0, 0, y[:-2]]], "a covariate")
    with pytest.raises(ValueError, match="reads observed") if is_recognised else nullcontext():
        assert posterior.log_likelihood(given="others")["y"].count() == length


def test_a_covariate_beside_the_data_and_an_exit_at_padding_are_no_feedback():
    found = sf.Posterior(regression, {}, TABLE, "a covariate").log_likelihood(given="others")
    assert_allclose(found["y"].compressed(), stats.norm.logpdf([0.5, 0.5, 0.5]), rtol=1e-5)


def local_level(y):
    def step(x, y):
        return (x := sample("x", dist.Normal(x + drift, 0.3))), sf.observe(
            "y", dist.Normal(x, 0.4), y
        )

    drift = sample("drift", dist.Normal(0, 0.2))
    sf.scan(step, 0.0, y, name="week")


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_gap", [True, False])
def test_loo_pit_and_loo_expectations_are_those_of_exact_leave_one_out(has_gap):
    y = np.array([0.1, 0.9, np.nan if has_gap else 0.4, -0.2, 0.6, 0.5])
    times, seen = 1.0 + np.flatnonzero(y == y), y[y == y]
    given_drift = 0.09 * np.minimum.outer(times, times) + 0.16 * np.eye(len(times))
    precision = np.linalg.inv(given_drift + 0.04 * np.outer(times, times))
    sd = np.sqrt(0.04 - 0.0016 * times @ precision @ times)
    draws = {"drift": 0.04 * times @ precision @ seen + sd * RANDOM.normal(size=3000)}
    data = sf.Posterior(sf.accelerate(local_level, y), draws, y).to_arviz(KEY, given="others")
    assert set(data["posterior"].data_vars) == {"drift", "x"}  # a loop without exits has no status
    assert data["log_likelihood"]["y"].dims == ("chain", "draw", "week")
    assert data["observed_data"]["week"].values.tolist() == np.flatnonzero(y == y).tolist()
    mean = seen - precision @ seen / np.diag(precision)
    is_old = az.__version__[0] == "0"
    found = np.ravel(az.loo_pit(data, y="y") if is_old else az.loo_pit(data)["y"])
    assert_allclose(found, stats.norm.cdf(seen, mean, np.diag(precision) ** -0.5), atol=0.04)
    if not is_old:
        assert_allclose(az.loo_expectations(data)[0], mean, atol=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_ragged_panel_pairs_its_past_terms_with_one_step_draws():
    def model(y):
        def step(x, y):
            with plate("person", 12):
                return (x := sample("x", dist.Normal(x, 0.3))), sf.observe(
                    "y", dist.Poisson(jnp.exp(x)), y
                )

        sf.scan(step, jnp.full(12, sample("start", dist.Normal())), y)

    y = COUNTS[:6]
    posterior = sf.Posterior(
        model, {"start": RANDOM.normal(1.5, 1e-3, 400), "x": np.ones((400, 6, 12))}, y
    )
    data = posterior.to_arviz(KEY)
    assert_allclose(
        data["log_likelihood"]["y"][0], posterior.log_likelihood()["y"][:, LIVE[:6]], 1e-4
    )
    assert_allclose(data["observed_data"]["y"], y[LIVE[:6]])
    assert data["posterior_predictive"]["y"].dims == ("chain", "draw", "y_entry")
    first = data["posterior_predictive"]["y"].values[0][:, :12]
    assert_allclose(first.mean(), np.exp(1.5 + 0.3**2 / 2), rtol=0.04)
    found = az.loo_pit(data, y="y") if az.__version__[0] == "0" else az.loo_pit(data)["y"]
    assert np.shape(found) == (LIVE[:6].sum(),)
