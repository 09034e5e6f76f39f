"""NumPyro's other primitives, and neural network modules, inside the step."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, factor, handlers, param, prng_key, sample
from numpyro.contrib import module
from numpyro.infer.util import log_density
from numpyro.primitives import mutable
from scipy.stats import norm
from support import unrolled
from support.agreement import assert_means_python
from support.runs import (
    assert_close,
    assert_trees_close,
    density,
    each_strategy,
    simulate,
    trace_of,
)
from support.toy_models import PANEL, XS, YS, T

import scanflow as sf


def for_each(loops, body, xs, **options):
    return loops.scan(lambda _, x: (None, body(x)), None, xs, **options)[1]


def test_a_param_has_no_time_axis_and_keeps_its_constraint():
    def body(y):
        spread = param("spread", 2.0, constraint=dist.constraints.positive)
        sample("y", dist.Normal(0.0, spread), obs=y)

    site = trace_of(partial(for_each, sf, body, YS))["spread"]
    assert (site["type"], site["value"]) == ("param", 2.0)
    assert site["kwargs"]["constraint"] is dist.constraints.positive


def test_a_param_as_long_as_the_loop_is_not_a_series():
    def body(row):
        sample("y", dist.Normal(param("loc", jnp.zeros(T))), obs=row)

    assert_close(density(partial(for_each, sf, body, PANEL), loc=XS), norm.logpdf(PANEL, XS).sum())


def test_a_randomly_initialised_param_is_drawn_once():
    run = simulate(partial(for_each, sf, lambda _: param("weight", jax.random.normal), XS))
    assert_close(run.output, np.full(T, run.values["weight"]))


def test_a_mutable_has_no_time_axis_and_can_be_substituted():
    def body(y):
        sample("y", dist.Normal(mutable("state", {"mean": 1.0})["mean"]), obs=y)

    model = partial(for_each, sf, body, YS)
    assert_trees_close(trace_of(model)["state"]["value"], {"mean": 1.0})
    assert_close(density(model, state={"mean": -2.0}), norm.logpdf(YS, -2).sum())


@each_strategy
def test_factor_and_deterministic(strategy):
    def program(loops):
        def step(total, x):
            factor("penalty", -jnp.abs(total) * jnp.ones(T))
            return deterministic("total", total + x * sample("gain", dist.Normal())), None

        return loops.scan(step, 1.0, XS, strategy=strategy)

    assert_means_python(program)


def test_prng_key_is_new_in_every_call_and_ignores_the_strategy():
    def body(_):
        return [jax.random.normal(prng_key()), jax.random.normal(prng_key())]

    auto, sequential = (
        simulate(partial(for_each, sf, body, XS, strategy=strategy)).output
        for strategy in ("auto", "sequential")
    )
    assert len(np.unique(auto)) == 2 * T
    assert_close(auto, sequential)


@pytest.mark.parametrize("stop_at", [3, T])
def test_obs_mask_imputes_nan_data(stop_at):
    seen = np.array([True, False, True, False, True])

    def program(loops):
        def step(previous, row):
            t, y, is_seen = row
            loops.break_if(t == stop_at)
            y = sample("y", dist.Normal(previous), obs=y, obs_mask=is_seen)
            return y, y

        return loops.scan(step, 0.0, (np.arange(T), np.where(seen, YS, np.nan), seen))

    assert_means_python(program)


@pytest.mark.parametrize("width", [2, T])
def test_values_wider_than_their_distribution(width):
    def body(row):
        loc, ys = row
        sample("y", dist.Normal(loc), obs=ys)
        return sample("x", dist.LogNormal(loc), sample_shape=(width,))

    model = partial(for_each, sf, body, (XS, PANEL[:, :width]))
    run = simulate(model)
    assert run.values["x"].shape == run.values["y"].shape == (T, width)
    logs = np.log(run.values["x"])
    assert_close(run.log_probs["y"], norm.logpdf(PANEL[:, :width], XS[:, None]))
    assert_close(run.log_probs["x"], norm.logpdf(logs, XS[:, None]) - logs)
    assert_close(density(model, x=run.values["x"]), np.sum(list(run.log_probs.values())))


def test_one_observation_under_a_wide_distribution():
    def body(y):
        sample("y", dist.Normal(XS), obs=y)

    assert_close(density(partial(for_each, sf, body, YS)), norm.logpdf(YS[:, None], XS).sum())


def equinox_layer():
    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    return lambda h: module.eqx_module("layer", layer)(h)


def linen_layer():
    return lambda h: module.flax_module("layer", nn.Dense(2), input_shape=(2,))(h)


def nnx_layer():
    # Flax's NNX lags behind the newest JAX, where it fails to import.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    return lambda h: module.nnx_module("layer", layer)(h)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("make_layer", [equinox_layer, linen_layer, nnx_layer])
def test_a_module_declared_in_the_step_is_shared_and_differentiable(make_layer):
    layer = make_layer()

    def network(loops):
        def step(hidden, y):
            hidden = jnp.tanh(layer(hidden))
            sample("y", dist.Normal(hidden), obs=y)
            return hidden, None

        loops.scan(step, jnp.ones(2), PANEL[:3, :2])

    def log_joint(loops, weights):
        model = handlers.seed(partial(network, loops), 0)
        return log_density(model, (), {}, {"layer$params": weights})[0]

    weights = trace_of(partial(network, sf))["layer$params"]["value"]
    assert sorted(leaf.shape for leaf in jax.tree.leaves(weights)) == [(2,), (2, 2)]
    assert_trees_close(
        jax.jit(jax.value_and_grad(partial(log_joint, sf)))(weights),
        jax.value_and_grad(partial(log_joint, unrolled))(weights),
    )
