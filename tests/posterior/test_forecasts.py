"""Forecasts and replicates against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import deterministic, plate, sample
from scipy import stats

import scanflow as sf
from scanflow._tuning import tuned

KEY, NAN, DRAWS = jax.random.key(0), np.nan, 6000
Y = np.array([3.0, 5.0, 4.0, 6.0], "float32")


def repeated(**values):
    return {
        name: np.broadcast_to(value, (DRAWS, *np.shape(value))) for name, value in values.items()
    }


def autoregression(y, length=None, carries_data=False, **options):
    a = sample("a", dist.Normal().expand([2]).to_event(1))

    def step(lags, y_t):
        value = sf.observe("y", dist.Normal(a @ lags), y_t, **options)
        return jnp.stack([y_t if carries_data else value, lags[0]]), None

    sf.scan(step, jnp.zeros(2), y, length=length)


def test_an_autoregression_goes_on_from_its_data():
    posterior = sf.Posterior(autoregression, repeated(a=[0.5, 0.3]), Y)
    y = posterior.forecast(KEY, None, 6)["y"]
    assert (y[:, :4] == Y).all()
    assert_allclose([y.mean(0)[4:], y.var(0)[4:]], [[4.2, 3.9], [1, 1.25]], atol=0.07)
    with tuned(batch_bytes=50_000):
        assert_allclose(posterior.forecast(KEY, np.r_[Y, NAN, NAN])["y"], y, atol=1e-5)


def test_an_imputed_entry_is_kept_under_the_name_of_its_series():
    y = np.array([3.0, NAN, 4.0, NAN], "float32")
    draws = repeated(a=[0.5, 0.3], y_imputed=[9.0, 5.0, 9.0, 6.0])
    posterior = sf.Posterior(autoregression, draws, y, impute=True)
    found = posterior.forecast(KEY, np.r_[y, NAN], impute=True)
    assert set(found) == {"a", "y"}
    assert_allclose(found["y"].mean(0), [*Y, 4.2], atol=0.05)
    replicates = posterior.replicate(KEY)["y"]
    assert (replicates.mask == np.isnan(y)).all() and abs(replicates.mean()) < 0.05


def test_garch():
    def model(y, length=None):
        def step(variance, y_t):
            y_t = sample("y", dist.Normal(0, jnp.sqrt(variance)), obs=y_t)
            return deterministic("variance", 0.1 + 0.2 * y_t**2 + 0.7 * variance), None

        sf.scan(step, 1.0, y, length=length)

    variances = [1.0]
    for y in Y:
        variances.append(0.1 + 0.2 * y**2 + 0.7 * variances[-1])
    found = sf.Posterior(model, repeated(unused=0.0), Y).forecast(KEY, None, 6)
    assert_allclose(found["variance"][0, :4], variances[1:], rtol=1e-5)
    assert_allclose(found["y"].var(0)[4:], [variances[-1], 0.1 + 0.9 * variances[-1]], rtol=0.07)


@pytest.mark.slow
def test_a_hidden_markov_model_goes_on_from_its_filtered_state():
    moves, means = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([3.0, 6.0])

    def model(y, length=None):
        def step(state, y_t):
            state = sample("state", dist.Categorical(jnp.asarray(moves)[state]))
            sf.observe("y", dist.Normal(jnp.asarray(means)[state], 1.5), y_t)
            return state, None

        sf.scan(step, 0, y, length=length)

    shares = np.array([1.0, 0.0])
    for y in Y:
        shares = shares @ moves * stats.norm.pdf(y, means, 1.5)
    ahead = np.array([shares @ np.linalg.matrix_power(moves, k) / shares.sum() for k in range(3)])
    found = sf.Posterior(model, repeated(unused=0.0), Y).forecast(KEY, None, 6)
    assert_allclose(found["state"].mean(0)[3:], ahead[:, 1], atol=0.025)
    assert_allclose(found["y"].mean(0)[4:], ahead[1:] @ means, atol=0.1)


def panel(y, lengths, through):
    def step(level, row):
        sf.break_if(row[0] >= row[2])
        level = sample("level", dist.Normal(level + 1))
        sf.observe("y", dist.Normal(level, 2.0), row[1])
        return level, None

    rows = np.broadcast_arrays(np.arange(len(y))[:, None], y, lengths)
    if through == "map":
        sf.map(lambda rows: sf.scan(step, 0.0, rows), [x.T for x in rows])
    else:
        with plate("subjects", len(lengths)):
            sf.scan(step, jnp.zeros(len(lengths)), rows)


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.parametrize("through", ["plate", "map"])
def test_one_series_resumes_one_has_a_gap_and_one_is_new(through):
    y, turn = (
        np.array([[1, 50], [NAN, NAN], [3, NAN]]),
        (lambda x: x.T) if through == "map" else (lambda x: x),
    )
    level = turn(np.array([[1.0, 50], [7, 0.1], [3, 0]]))
    posterior = sf.Posterior(panel, repeated(level=level), y, np.array([3, 1]), through)
    assert posterior.sample(KEY)["level"][0].count() == 4
    found = posterior.forecast(
        KEY, np.pad(y, (0, 1), constant_values=NAN), np.array([4, 3, 2]), through
    )
    means = np.array([[1, 50, 1], [7, 51, 2], [3, 52, NAN], [4, NAN, NAN]])
    assert_allclose(turn(found["y"].mean(0).filled(NAN)), means, atol=0.12)
    assert_allclose(
        turn(found["level"].var(0).filled(NAN)),
        [[0, 0, 1], [0, 1, 2], [0, 2, NAN], [1, NAN, NAN]],
        atol=0.15,
    )


def test_the_missing_part_of_an_event_is_drawn_given_the_rest():
    def model(y):
        law = dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1, 0.8], [0.8, 1]]))
        sf.scan(lambda _, y_t: (None, sf.observe("y", law, y_t)), None, y)

    y = np.array([[2.0, NAN]], "float32")
    found = sf.Posterior(model, repeated(unused=0.0), y).forecast(KEY, np.r_[y, y * NAN])["y"]
    assert_allclose(
        [found.mean(0), found.var(0)], [[[2, 1.6], [0, 0]], [[0, 0.36], [1, 1]]], atol=0.06
    )


def test_exits_move_with_the_replicates():
    def model(failed):
        def step(_, failed):
            sf.break_if(sample("failed", dist.Bernoulli(0.25), obs=failed) == 1)
            return None, None

        sf.scan(step, None, failed, reverse=True)

    found = sf.Posterior(model, repeated(unused=0.0), np.array([NAN, NAN, 1, 0])).replicate(KEY)[
        "failed"
    ]
    assert_allclose((~found.mask).mean(0), 0.75 ** np.arange(4)[::-1], atol=0.025)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({}, "lack the latent 'a'"),
        ({"a": np.ones((2, 5, 2))}, "'a'.*group_by_chain"),
        ({"a": np.ones(2)}, "'a'.*leading axis"),
        ({"a": np.ones((5, 3))}, "'a'.*fitted to"),
    ],
)
def test_draws_of_something_else(draws, message):
    with pytest.raises(ValueError, match=message):
        sf.Posterior(autoregression, draws, Y)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y[:3], "'y'.*at least as long"),
        (np.r_[Y + 1, 0], "'y'.*holds a new value"),
        (np.r_[Y, NAN, NAN], "'y'.*reads? padding"),
    ],
)
def test_a_forecast_that_is_no_extension_of_the_fit(y, message):
    posterior = sf.Posterior(autoregression, {"a": np.ones((2, 2))}, Y, carries_data=True)
    with pytest.raises(ValueError, match=message):
        posterior.forecast(KEY, y, carries_data=True)


def test_a_step_may_index_a_draw_by_its_state():
    def model(y):
        means = sample("means", dist.Normal().expand([2]))

        def step(_, y_t):
            state = sample("state", dist.Bernoulli(0.5))
            return None, sf.observe("y", dist.Normal(means[state], 1e-3), y_t)

        sf.scan(step, None, y)

    posterior = sf.Posterior(model, {"means": np.array([[-5.0, 5.0]])}, np.array([5.0, -5.0]))
    assert posterior.sample(KEY)["state"].tolist() == [[1, 0]]


def test_a_param_that_the_draws_lack_is_not_assumed_in_silence():
    def model():
        numpyro.deterministic(
            "sum", numpyro.param("shift", 0.0) + numpyro.sample("x", dist.Normal())
        )

    with pytest.warns(UserWarning, match="'shift' keeps its initial value"):
        sf.Posterior(model, {"x": np.ones(2)})
    fitted = sf.Posterior(numpyro.handlers.substitute(model, {"shift": 2.0}), {"x": np.ones(2)})
    assert fitted.sample(jax.random.key(0))["sum"].tolist() == [3, 3]
