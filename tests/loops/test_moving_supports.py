"""Latents whose support depends on the carry, or on a latent outside the loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import init_to_value
from numpyro.infer.util import constrain_fn, initialize_model, unconstrain_fn
from scipy.special import expit
from support.agreement import assert_means_python
from support.runs import assert_close, each_strategy
from support.toy_models import PANEL, XS, T, chain

import scanflow as sf


def unit_step_up(previous):
    return dist.Uniform(previous, previous + 1)


def any_step_up(previous):
    return dist.TruncatedNormal(previous, low=previous)


def reported_draw(model, **unconstrained):
    """What `MCMC.get_samples()` reports for one position of the sampler."""
    return jax.jit(initialize_model(jax.random.key(0), model).postprocess_fn)(unconstrained)


@pytest.mark.slow_after(2)
@each_strategy
@pytest.mark.parametrize("transition", [unit_step_up, any_step_up])
def test_potential(transition, strategy):
    assert_means_python(partial(chain, transition=transition, strategy=strategy))


def test_potential_when_the_series_stops():
    program = partial(chain, transition=any_step_up, length=8, until=lambda x: x > 1.5)
    assert not assert_means_python(program).live["x"][-1]


@pytest.mark.parametrize(
    ("transition", "init", "z", "rises"),
    [
        pytest.param(unit_step_up, 0.0, XS, expit(XS), id="interval"),
        pytest.param(any_step_up, 0.0, XS, np.exp(XS), id="lower bound"),
        pytest.param(
            lambda x: unit_step_up(x).to_event(1), np.zeros(T), PANEL, expit(PANEL), id="event"
        ),
    ],
)
def test_reported_draws_follow_the_carry(transition, init, z, rises):
    draw = reported_draw(partial(chain, sf, transition, init=init), x=z)
    assert_close(draw["x"], rises.cumsum(0))


def test_reported_draws_follow_a_bound_from_outside_the_loop():
    def model():
        ceiling = sample("ceiling", dist.LogNormal())
        chain(sf, lambda _: dist.Uniform(jnp.zeros(2), ceiling).to_event(1), init=jnp.zeros(2))

    draw = reported_draw(model, ceiling=np.log(7.0), x=PANEL[:, :2])
    assert_close(draw["x"], 7 * expit(PANEL[:, :2]))


def test_reported_draws_of_a_stopped_series():
    model = partial(chain, sf, unit_step_up, until=lambda x: x > 0.7)
    draw = reported_draw(model, x=XS)["x"]
    assert_close(draw[:2], expit(XS[:2]).cumsum())
    assert np.all(np.isfinite(draw))


def test_constrain_and_unconstrain_are_inverses():
    model, xs = partial(chain, sf, unit_step_up), expit(XS).cumsum()
    assert_close(constrain_fn(model, (), {}, {"x": XS})["x"], xs)
    assert_close(unconstrain_fn(model, (), {}, {"x": xs})["x"], XS)


def test_init_to_value_inverts_each_steps_own_transform():
    start = init_to_value(values={"x": expit(XS).cumsum()})
    info = initialize_model(
        jax.random.key(0), partial(chain, sf, unit_step_up), init_strategy=start
    )
    assert_close(info.param_info.z["x"], XS)


def test_an_improper_prior_leaves_only_the_jacobian():
    flat = dist.ImproperUniform(dist.constraints.positive, (), ())
    info = initialize_model(jax.random.key(0), partial(chain, sf, lambda _: flat))
    assert_close(info.potential_fn({"x": XS}), -XS.sum())
