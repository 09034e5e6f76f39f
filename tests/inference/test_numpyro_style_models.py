"""The kinds of model that NumPyro's manual writes with its scan need only the import changed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, sample
from numpyro.contrib.control_flow import scan as numpyro_scan
from numpyro.infer import Predictive
from support.runs import assert_trees_close, potential_and_gradient, simulate

from scanflow import scan

PERIOD, HORIZON = 4, 6
TIMES = np.arange(24)
TRUTH = 2 + 0.1 * TIMES + np.array([0.5, -0.2, 0.3, -0.6])[TIMES % PERIOD]
SERIES = jnp.asarray(TRUTH + np.random.default_rng(0).normal(0, 0.05, 24))


def autoregression(scan, future=0):
    weights = sample("weights", dist.Normal().expand([2]).to_event(1))
    noise = sample("noise", dist.HalfNormal())

    def transition(lags, _):
        mean = deterministic("mean", weights[0] * lags[0] + weights[1] * lags[1])
        return (sample("y", dist.Normal(mean, noise)), lags[0]), None

    with handlers.condition(data={"y": SERIES[2:]}):
        scan(transition, (SERIES[1], SERIES[0]), jnp.arange(len(SERIES) - 2 + future))


def holt_winters(scan, future=0):
    gains = sample("gains", dist.Beta(1.0, 3.0).expand([3]).to_event(1))
    noise = sample("noise", dist.HalfNormal())
    start = (
        sample("level", dist.Normal(2.0)),
        sample("trend", dist.Normal()),
        sample("seasons", dist.ZeroSumNormal(1.0, (PERIOD,))),
    )

    def transition(state, t):
        level, trend, seasons = state
        mean = deterministic("mean", level + trend + seasons[0])
        y = sample("y", dist.Normal(mean, noise))
        surprise = gains * jnp.where(t < len(SERIES), y - mean, 0)
        seasons = jnp.roll(seasons.at[0].add(surprise[2]), -1)
        return (level + trend + surprise[0], trend + surprise[0] * gains[1], seasons), y

    with handlers.condition(data={"y": SERIES}):
        _, ys = scan(transition, start, jnp.arange(len(SERIES) + future))
    if future:
        deterministic("forecast", ys[-future:])


def state_space(scan):
    def transition(previous, y):
        x = sample("x", dist.Normal(previous))
        return x, (x, sample("y", dist.Normal(x), obs=y))

    scan(transition, sample("start", dist.Normal()), SERIES, length=len(SERIES))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model", [autoregression, holt_winters, state_space])
def test_same_potential_as_with_numpyros_scan(model):
    rng = np.random.default_rng(1)
    shapes = simulate(partial(model, scan)).unconstrained_shapes
    z = {name: 0.3 * rng.normal(size=shape) for name, shape in shapes.items()}
    ours, numpyros = (potential_and_gradient(partial(model, s), **z) for s in (scan, numpyro_scan))
    assert_trees_close(ours, numpyros)


def test_holt_winters_forecasts_as_with_numpyros_scan():
    draws = {
        "gains": np.array([[0.3, 0.1, 0.2], [0.8, 0.5, 0.1]]),
        "noise": np.full(2, 1e-6),
        "level": np.array([2.0, 1.5]),
        "trend": np.array([0.1, 0.0]),
        "seasons": np.array([[0.5, -0.2, 0.3, -0.6], [0.0, 0.0, 0.0, 0.0]]),
    }

    def forecast(scan):
        predictive = Predictive(partial(holt_winters, scan, future=HORIZON), draws)
        return jax.jit(predictive)(jax.random.key(0))

    assert_trees_close(forecast(scan), forecast(numpyro_scan))
