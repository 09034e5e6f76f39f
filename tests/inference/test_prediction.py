"""`Predictive`, `log_likelihood`, and forecasts that extend a fitted prefix."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.infer import Predictive, log_likelihood
from scipy.stats import norm
from support.posteriors import assert_frequencies, assert_moments
from support.runs import assert_close, each_strategy
from support.toy_models import INNOVATION, NOISE, PANEL, PERSISTENCE, YS, T, ar1, chain

import scanflow as sf

each_batching = pytest.mark.parametrize("parallel", [False, True], ids=["one by one", "parallel"])


def predict(model, draws=None, **options):
    return jax.jit(Predictive(model, draws, **options))(jax.random.key(0))


def step_up(previous):
    return dist.Normal(previous + 1, 1e-6)


@each_batching
def test_prior_predictive_of_a_geometric_lifetime(parallel):
    def step(*_):
        sf.break_if(sample("fails", dist.Bernoulli(0.3)) == 1)
        return None, None

    model = partial(sf.scan, step, None, length=4, name="life")
    steps = predict(model, num_samples=4000, parallel=parallel)["life_steps"]
    assert_frequencies(steps, 0.7 ** np.arange(5) * [0.3, 0.3, 0.3, 0.3, 1])


@each_batching
def test_posterior_predictive_follows_each_draw(parallel):
    model = partial(ar1, sf, None, length=T, noise=1e-6)
    predictions = predict(model, {"x": PANEL}, parallel=parallel)
    assert set(predictions) == {"y"}
    assert_close(predictions["y"], PANEL)


def test_posterior_predictive_with_a_chain_axis():
    draws = PANEL[:4].reshape(2, 2, T)
    model = partial(ar1, sf, None, length=T, noise=1e-6)
    assert_close(predict(model, {"x": draws}, batch_ndims=2)["y"], draws)


@each_batching
@pytest.mark.parametrize("stop_at", [None, 3])
def test_log_likelihood_is_pointwise_and_zero_where_dead(stop_at, parallel):
    terms = log_likelihood(partial(ar1, sf, stop_at=stop_at), {"x": PANEL}, parallel=parallel)
    assert set(terms) == {"y"}
    assert_close(terms["y"], norm.logpdf(YS, PANEL, NOISE) * (np.arange(T) < (stop_at or T)))


@each_strategy
def test_a_forecast_keeps_the_prefix_and_has_the_right_law(strategy):
    fitted = {"x": np.tile(YS[:2], (2000, 1))}
    model = partial(ar1, sf, None, length=T, strategy=strategy)
    xs = predict(model, fitted, return_sites=["x"], parallel=True)["x"]
    assert_close(xs[:, :2], fitted["x"])
    decay = PERSISTENCE ** np.arange(T - 1)
    assert_moments(xs[:, 2:], YS[1] * decay[1:], INNOVATION * np.sqrt(np.cumsum(decay[:-1] ** 2)))


@each_batching
def test_a_forecast_stops_inside_the_prefix_or_after_it(parallel):
    def model():
        deterministic("path", chain(sf, step_up, until=lambda x: x > 3, name="life")[1])

    fitted = {"x": np.array([[0.5, 1.5], [4.0, 0.2], [-9.0, -8.0]])}
    forecast = predict(model, fitted, parallel=parallel)
    assert forecast["life_steps"].tolist() == [4, 1, T]
    expected = [[0.5, 1.5, 2.5, 3.5, 0], [4, 0, 0, 0, 0], [-9, -8, -7, -6, -5]]
    assert_close(forecast["path"], expected)


def test_a_forecast_recomputes_deterministic_sites_of_the_fit():
    def step(previous, _):
        x = sample("x", step_up(previous))
        return x, deterministic("doubled", 2 * x)

    fitted = {"x": np.array([[5.0, 1.0]]), "doubled": np.array([[10.0, 2.0]])}
    forecast = predict(partial(sf.scan, step, 0.0, length=4), fitted)
    assert_close(forecast["doubled"], [[10, 2, 4, 6]])


def test_a_forecast_of_a_panel_whose_members_stop_separately():
    def model():
        with plate("series", 2):
            deterministic("path", chain(sf, step_up, 4, jnp.zeros(2), until=lambda x: x > 3)[1])

    fitted = {"x": np.array([[[0.0, 2.0], [0.5, 2.5]]])}
    assert_close(predict(model, fitted)["path"], [[[0, 2], [0.5, 2.5], [1.5, 3.5], [2.5, 0]]])


@pytest.mark.parametrize(
    ("fitted", "expected"),
    [
        pytest.param([[5, 3, 9]], [[5, 3, 9], [10, 11, 12]], id="more outer steps"),
        pytest.param([[5, 3], [0, 7]], [[5, 3, 4], [0, 7, 8]], id="more inner steps"),
        pytest.param([[5, 3]], [[5, 3, 4], [5, 6, 7]], id="more of both"),
    ],
)
def test_a_forecast_of_nested_loops(fitted, expected):
    model = partial(sf.scan, lambda level, _: chain(sf, step_up, 3, level), 0.0, length=2)
    forecast = predict(model, {"x": np.array([fitted], float)}, return_sites=["x"])
    assert_close(forecast["x"][0], expected)


def test_a_forecast_of_each_subject_in_a_map():
    def model():
        sf.map(lambda start: chain(sf, step_up, 3, start), jnp.zeros(2))

    forecast = predict(model, {"x": np.array([[[5.0], [-2.0]]])}, return_sites=["x"])
    assert_close(forecast["x"][0], [[5, 6, 7], [-2, -1, 0]])


def test_a_forecast_from_conditioned_observations():
    def model():
        slope = sample("slope", dist.Normal())
        with handlers.condition(data={"x": YS[:2]}):
            chain(sf, lambda x: dist.Normal(x + slope, 1e-6), 4)

    forecast = predict(model, {"slope": np.array([1.0, -3.0])})["x"]
    assert_close(forecast, np.array([YS[[0, 1, 1, 1]]]) + [[0, 0, 1, 2], [0, 0, -3, -6]])
