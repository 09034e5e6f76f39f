"""`update` and `backtest`, against the exact posterior of a refit, on a grid."""

import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers, plate, sample
from scipy import stats
from scipy.special import softmax
from support.dense_gaussian import Dense, Normals
from support.grid_filter import held_at, scalar_filter

import scanflow as sf

KEY = jax.random.key(0)
GRID, SCALES = np.linspace(-3, 9, 500), np.geomspace(0.03, 2.5, 45)
PRIOR = stats.norm.logpdf(np.log(SCALES), -1.5, 0.6)
RANDOM = np.random.default_rng(3)
PATH = 2.5 + 0.15 * RANDOM.normal(size=60).cumsum()
DATA = {
    "counts": RANDOM.poisson(np.exp(PATH)).astype("float32"),
    "normal": (PATH + 0.3 * RANDOM.normal(size=60)).astype("float32"),
}
for _y in DATA.values():
    _y[[7, 52]] = np.nan
DATA["outlier"] = np.where(np.arange(60) == 54, 7.5, DATA["normal"])


def level(y, kind):
    scale = sample("scale", dist.LogNormal(-1.5, 0.6))

    def step(x, y):
        x = sample("x", dist.Normal(x, scale))
        sf.observe("y", dist.Poisson(jnp.exp(x)) if kind == "counts" else dist.Normal(x, 0.3), y)
        return x, None

    sf.scan(step, 2.5, y)


class Truth:
    """The posterior given the first n steps, for any n."""

    def __init__(self, kind):
        emits = (
            (lambda x: stats.poisson(np.exp(x)))
            if kind == "counts"
            else lambda x: stats.norm(x, 0.3)
        )
        self.runs = [
            scalar_filter(GRID, 2.5, lambda x, s=s: stats.norm(x, s), emits, DATA[kind])
            for s in SCALES
        ]
        self.terms, self.law = np.array([x.terms for x in self.runs]), emits(GRID)

    def weights(self, n):
        return softmax(PRIOR + self.terms[:, :n].sum(1))

    def log_score(self, n):
        return np.log(self.weights(n) @ np.exp(self.terms[:, n]))

    def forecast(self, n, ahead):
        """The mean and the sd of step n + ahead - 1."""
        masses = 0
        for weight, scale, run in zip(self.weights(n), SCALES, self.runs, strict=True):
            kernel = stats.norm.pdf(GRID[:, None], GRID, scale * np.sqrt(ahead))
            masses += weight * (kernel / kernel.sum(0)) @ run.filtered[n - 1]
        mean = masses @ self.law.mean()
        return mean, np.sqrt(masses @ (self.law.var() + self.law.mean() ** 2) - mean**2)

    def check(self, posterior, n):
        found, weights = posterior.sample(KEY), self.weights(n)
        last = weights @ np.array([x.filtered[n - 1] for x in self.runs])
        for draws, masses, values in [
            (np.log(found["scale"]), weights, np.log(SCALES)),
            (found["x"][:, -1], last, GRID),
        ]:
            mean = masses @ values
            sd = np.sqrt(masses @ (values - mean) ** 2)
            assert abs(draws.mean() - mean) < 0.25 * sd and 0.8 < draws.std() / sd < 1.2


truth = cache(Truth)


@cache
def fitted(kind, n):
    return sf.fit(0, level, DATA[kind][:n], kind, ess=1000, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["normal", "counts"])
def test_appended_steps_are_taken_in_without_mcmc(kind, optimised):
    old = fitted(kind, 50)
    for n in (55, 60):
        old = pickle.loads(pickle.dumps(old.update(KEY, DATA[kind][:n], kind)))
        assert old.diagnostics.refitted is False and old.diagnostics.gradients == 0
        truth(kind).check(old, n)
    ahead = old.forecast(KEY, np.r_[DATA[kind], np.nan], kind)["y"][:, -1]
    mean, sd = truth(kind).forecast(60, 1)
    assert abs(ahead.mean() - mean) < 0.15 * sd
    again = sf.Posterior(level, old.to_arviz(KEY, given=None), DATA[kind], kind)
    assert again.summary() == old.summary()


@pytest.mark.slow
def test_a_filled_gap_is_taken_in_and_an_outlier_or_a_revision_is_fitted(optimised):
    with_gap = np.where(np.arange(50) == 49, np.nan, DATA["normal"][:50])
    old = sf.fit(0, level, with_gap, "normal", ess=1000, progress=False)
    new = old.update(KEY, DATA["normal"][:50], "normal")
    assert new.diagnostics.refitted is False
    truth("normal").check(new, 50)
    new = new.update(KEY, DATA["outlier"], "normal")
    assert new.diagnostics.refitted
    truth("outlier").check(new, 60)
    new = new.update(KEY, DATA["normal"], "normal")
    assert new.diagnostics.refitted
    truth("normal").check(new, 60)


def test_a_new_subject_has_an_effect_that_follows_its_history():
    def model(y):
        mean = sample("mean", dist.Normal())
        with plate("person", y.shape[1]):
            own = sample("own", dist.Normal(mean))
            sf.scan(lambda _, y: (None, sf.observe("y", dist.Normal(own), y)), None, y)

    def exact(y):
        counts, n = np.isfinite(y).sum(0), y.shape[1]
        precision = np.diag(np.r_[1 + n, 1 + counts]).astype(float)
        precision[0, 1:] = precision[1:, 0] = -1
        cov = np.linalg.inv(precision)
        return cov @ np.r_[0, np.nansum(y, 0)], cov

    y = np.array([[0.1, -0.5, 1.9], [0.4, 0.2, 1.4], [0.0, -0.1, np.nan]])
    draws = np.random.default_rng(0).multivariate_normal(*exact(y[:, :2]), 2000).astype("float32")
    new = sf.Posterior(model, {"mean": draws[:, 0], "own": draws[:, 1:]}, y[:, :2]).update(KEY, y)
    found, (mean, cov) = new.sample(KEY), exact(y)
    found = np.c_[found["mean"], found["own"]]
    assert new.diagnostics.refitted is False
    assert_allclose(found.mean(0), mean, atol=0.06)
    assert_allclose(found.std(0), np.sqrt(np.diag(cov)), rtol=0.1)


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("kind", ["normal", "counts", "outlier"])
def test_a_backtest_is_the_forecast_of_a_fit_at_each_origin(kind, optimised):
    found, exact = fitted(kind, 60).backtest(KEY, start=45, horizon=3), truth(kind)
    assert found.refits == ([54] if kind == "outlier" else [])
    scores = np.array([exact.log_score(n) for n in range(45, 60)])
    is_usual = scores > -10  # an outlier's own score rests on the far tail of the parameter
    assert_allclose(found.log_score.filled(0)[is_usual], scores[is_usual], atol=0.1)
    assert_array_equal(found.log_score.mask, np.isnan(DATA[kind][45:]))
    for n, ahead in [(45, 1), (45, 3), (53, 2), (55, 1), (59, 1)]:
        draws, (mean, sd) = found.draws["y"][:, n - 45, ahead - 1], exact.forecast(n, ahead)
        assert abs(draws.mean() - mean) < 0.15 * sd and 0.85 < draws.std() / sd < 1.15
    padded = np.r_[DATA[kind], np.nan, np.nan]
    assert_array_equal(found.actual["y"].filled(np.nan), [padded[n : n + 3] for n in range(45, 60)])
    assert found.draws["y"].mask[:, -1, 1:].all()


def walks(y, carries_data=False):
    drift = sample("drift", dist.Normal(0.5, 1e-4))

    def step(last, y):
        sf.break_if(y < -100)
        drawn = sf.observe("y", dist.Normal(last + drift), y)
        return y if carries_data else drawn, None

    sf.map(lambda y: sf.scan(step, 0.0, y), y)


WALKS = np.array([[1, 1, 3, 2, 6, 6], [0, -1, 0, 4, -999, -999]], "float32")


def test_draws_are_fed_forward_in_a_ragged_panel_and_summarised():
    found = held_at(walks, {"drift": 0.5}, WALKS, draws=4000).backtest(KEY, start=2, horizon=2)
    assert found.draws["y"].shape == (4000, 4, 2, 2) and found.origins.tolist() == [2, 3, 4, 5]
    table, steps = found.summary(), np.diff(np.where(WALKS < -100, np.nan, WALKS))[:, 1:]
    assert_allclose(found.log_score, np.nansum(stats.norm.logpdf(steps, 0.5), 0), rtol=1e-5)
    for ahead, changes in [(1, steps), (2, steps[:, 1:] + steps[:, :-1])]:
        sd = np.sqrt(ahead)
        z = (changes[np.isfinite(changes)] - 0.5 * ahead) / sd
        crps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - 1 / np.sqrt(np.pi))
        assert_allclose(
            table["y", ahead], (crps.mean(), np.mean(abs(z) < 1.645), len(z)), rtol=0.03
        )
    assert "CRPS" in str(table) and "<table>" in table._repr_html_()
    assert_array_equal(pickle.loads(pickle.dumps(found)).log_score, found.log_score)


@pytest.mark.slow
def test_a_summed_out_state_is_drawn_given_the_past_alone():
    def model(y):
        def step(state, y):
            state = sample("state", dist.Bernoulli(0.05 + 0.9 * state))
            return state, sample("y", dist.Normal(5.0 * state, 0.5), obs=y)

        sf.scan(step, 0, y)

    posterior = sf.Posterior(model, {"none": np.zeros(3000)}, np.array([0.0, 0, 5, 5]))
    found = posterior.backtest(KEY, start=1, horizon=2).draws["y"].mean(0)
    assert_allclose(found.filled(0), [[0.25, 0.475], [0.25, 0.475], [4.75, 0]], atol=0.1)


def two_loops(y):
    for name in "ab":
        sf.scan(lambda _, y, name=name: (None, sample(name, dist.Normal(), obs=y)), None, y[0])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (two_loops, {"start": 2}, "one top-level loop, but 'b'"),
        (lambda y: sample("y", dist.Normal(), obs=y), {"start": 2}, "inside sf.scan"),
        (walks, {"start": 6}, "from 1 to 5"),
        (walks, {"start": 0}, "from 1 to 5"),
        (walks, {"start": 2, "horizon": 0}, "`horizon`"),
        (
            lambda y: walks(y, True),
            {"start": 2, "horizon": 2},
            "'y' reads the data.*meant to predict",
        ),
    ],
)
def test_a_backtest_that_makes_no_sense_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        held_at(model, {"drift": 0.5}, WALKS).backtest(KEY, **options)


NOISE = RANDOM.normal(size=(12, 2)).astype("float32")


def lagged(y):
    sf.scan(
        lambda _, row: (None, sample("y", dist.Normal(row[0]), obs=row[1])), None, (y[:-1], y[1:])
    )


def smoothing(y, carried):
    def step(level, y_t):
        seen = sample("y", dist.Normal(level), obs=y_t)
        return jnp.tanh(level) + {"site": seen, "data": y_t}[carried], None

    sf.scan(step, y[0], y)


def same_step(y):
    def step(_, y_t):
        sample("u", dist.Normal(), obs=y_t[0])
        return None, sample("y", dist.Normal(y_t[0]), obs=y_t[1])

    sf.scan(step, None, y)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("model", "args", "safe"),
    [
        (lagged, (NOISE[:, 0],), 1),
        (same_step, (NOISE,), 0),
        (smoothing, (jnp.array(NOISE[:, 0]), "data"), 1),
        (smoothing, (jnp.array(NOISE[:, 0]), "site"), 2),
    ],
)
def test_a_forecast_never_reads_what_it_predicts(model, args, safe):
    posterior = sf.Posterior(model, {"none": np.zeros(1000)}, *args)
    if safe:
        found = posterior.backtest(KEY, start=5, horizon=safe).draws["y"]
        assert_allclose(found[:, 0].std(0), np.sqrt(1 + np.arange(safe)), rtol=0.1)
    if safe < 2:
        with pytest.raises(ValueError, match="'y' reads the data themselves"):
            posterior.backtest(KEY, start=5, horizon=safe + 1)


def weighted(y, init):
    mean = sample("mean", dist.Normal())

    def step(_, row):
        with handlers.scale(scale=row[1]):
            return None, sample("y", dist.Normal(mean), obs=row[0])

    sf.scan(step, None, (y, init))  # the weights have the name of an option of `fit`


def enrolled(y, is_in):
    def person(row):
        sf.cond(
            row[1],
            lambda: sample("y", dist.Normal(sample("mean", dist.Normal(2))), obs=row[0]),
            lambda: 0.0,
        )

    sf.map(person, (y, is_in))


@pytest.mark.slow
def test_weights_count_and_a_change_in_them_or_in_who_is_live_is_fitted(optimised):
    y, normal = np.array([0.0, 1.0, 2.0]), stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    old = sf.Posterior(weighted, {"mean": 1 / 3 + normal / np.sqrt(3)}, y[:2], np.ones(2))
    for weights, is_refitted in [([1, 1, 2.0], False), ([1, 3, 2.0], True)]:
        new = old.update(KEY, y, init=np.array(weights))
        assert new.diagnostics.refitted is is_refitted
        assert_allclose(new.summary()["mean"].mean, y @ weights / (1 + sum(weights)), atol=0.07)
    draws = {"mean": np.c_[1 + normal / np.sqrt(2), normal[::-1]]}
    new = sf.Posterior(enrolled, draws, y[:2], np.array([True, False])).update(
        KEY, y[:2], np.ones(2, bool)
    )
    assert_allclose(new.sample(KEY)["mean"].mean(0), [1, 1.5], atol=0.12)


def test_an_empty_series_has_no_terms():
    posterior = held_at(level, {"scale": 0.2}, np.zeros(0), "counts", x=(0,))
    assert posterior.log_likelihood()["y"].shape == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("in_logs", [False, True])
def test_a_backtest_of_trends_and_seasons_is_the_gaussian_conditional(in_logs):
    """The state has coordinates without noise, and each of two members has its own."""
    y = RANDOM.normal(size=(9, 2)).astype("float32")
    y[3, 0] = np.nan

    def model(m, scale):
        def step(carry, y_t):
            level, slope, seasons = carry
            slope = m.sample("slope", m.Normal(slope, scale))
            season = m.sample("season", m.Normal(-seasons[0] - seasons[1], 0.5))
            if in_logs and isinstance(m, Normals):
                m.observe("y", dist.LogNormal(level + season, 0.3), jnp.exp(y_t))
            else:
                m.observe("y", m.Normal(level + season, 0.3), y_t)
            return (level + slope, slope, (season, seasons[0])), None

        m.scan(step, (np.zeros(2), np.ones(2), (np.zeros(2), np.zeros(2))), y)

    fast, dense = sf.accelerate(lambda: model(Normals(), 0.2)), Dense(model, 0.2)
    found = (
        sf.Posterior(fast, {"none": np.zeros(4000)}).backtest(KEY, start=1, horizon=3).draws["y"]
    )
    rows = {x.position: x.rows for x in dense.entries if x.is_observed}
    for origin in (1, 4, 6):
        before, after = (
            np.concatenate([np.ravel(x) for place, x in rows.items() if place[0] in steps])
            for steps in (range(origin), range(origin, origin + 3))
        )
        mean, cov = dense.given(after, np.intersect1d(before, dense.observed))
        draws = found[:, origin - 1].data.reshape(4000, -1)
        white = np.linalg.solve(
            np.linalg.cholesky(cov), ((np.log(draws) if in_logs else draws) - mean).T
        )
        assert_allclose(white.mean(1), 0, atol=0.07)
        assert_allclose(np.cov(white), np.eye(6), atol=0.09)
