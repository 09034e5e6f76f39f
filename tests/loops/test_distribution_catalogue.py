"""Every distribution stacks over time, also when the length equals one of its widths."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from support.catalogue import CATALOGUE, STAND_INS
from support.runs import assert_close, log_prob_of, trace_of
from support.toy_models import XS

import scanflow as sf

CLASS_NAMES = [
    name
    for name, member in inspect.getmembers(dist, inspect.isclass)
    if issubclass(member, dist.Distribution) and member is not dist.Distribution
]


def stacked_site(make, length, key=None, given=None, stop_at=None):
    def step(_, row):
        t, v, observed = row
        if stop_at is not None:
            sf.break_if(t == stop_at)
        return None, sample("x", make(v), obs=observed)

    with handlers.trace() as trace, handlers.seed(rng_seed=key):
        sf.scan(step, None, (np.arange(length), XS[:length], given))
    return trace["x"]


def value_in_support(fn, v):
    """A value that differs between steps and between elements, wherever the support allows."""
    waves = jnp.sin(v + np.arange(np.prod(fn.shape()), dtype="f").reshape(fn.shape()))
    if isinstance(fn, dist.Delta):
        return fn.v
    if fn.support.is_discrete:
        lowest = fn.support.feasible_like(jnp.zeros(fn.shape(), int))
        return lowest if fn.event_shape else lowest + (waves > 0)
    if fn.support is dist.constraints.sphere:
        return waves / jnp.linalg.norm(waves)
    transform = dist.biject_to(fn.support)
    return transform(jnp.resize(waves, transform.inverse_shape(fn.shape())))


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("name", CLASS_NAMES)
def test_stacked_terms_are_those_of_each_step(name):
    make = CATALOGUE[name]
    if name == "GaussianCopulaBeta" or name.endswith("TruncatedGamma"):
        pytest.importorskip("tensorflow_probability", reason="NumPyro's sampler needs it")

    def one_step(v):
        value = jnp.asarray(STAND_INS[name]) if name in STAND_INS else value_in_support(make(v), v)
        return value, make(v).log_prob(value)

    @jax.jit
    def run(key):
        values, expected = jax.lax.map(one_step, XS[:3])
        observed = stacked_site(make, 3, given=values)
        assert observed["fn"].batch_shape == expected.shape
        if name not in STAND_INS:  # only traced, as compiling every sampler would take minutes
            assert stacked_site(make, 3, key)["value"].shape == values.shape

        padding = jnp.full_like(values[:1], jnp.nan if values.dtype.kind == "f" else -1)
        padded = stacked_site(make, 4, given=jnp.concatenate([values, padding]), stop_at=3)
        return log_prob_of(observed), log_prob_of(padded), expected

    observed, padded, expected = run(jax.random.key(0))
    assert np.all(np.isfinite(expected))
    assert_close(observed, expected)
    assert_close(padded, np.concatenate([expected, np.zeros_like(expected[:1])]))


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("length", [2, 3])
@pytest.mark.parametrize(
    "name", ["Normal", "Dirichlet", "TransformedDistribution", "ZeroSumNormal"]
)
def test_a_stacked_distribution_draws_and_scores_whole_series(name, length):
    make = CATALOGUE[name]

    @jax.jit
    def run(key):
        site = stacked_site(make, length, key)
        values = jnp.concatenate([site["value"][None], site["fn"].sample(key, (2,))])
        expected = [make(XS[t]).log_prob(values[:, t]) for t in range(length)]
        return values, log_prob_of(site), site["fn"].log_prob(values), jnp.stack(expected, 1)

    values, own_terms, terms, expected = run(jax.random.key(0))
    assert values.shape == (3, length, 3)
    assert_close(own_terms, expected[0])
    assert_close(terms, expected)


@pytest.mark.parametrize("stop_at", [None, 2])
def test_a_parameter_that_does_not_vary_is_stored_once(stop_at):
    width, length = 30, 100

    def model(scale_tril):
        def step(previous, t):
            if stop_at is not None:
                sf.break_if(t == stop_at)
            return sample("x", dist.MultivariateNormal(previous, scale_tril=scale_tril)), None

        sf.scan(step, jnp.zeros(width), np.arange(length))

    def stored(scale_tril):
        return jax.tree.leaves(trace_of(partial(model, scale_tril))["x"]["fn"])

    size = sum(leaf.size for leaf in jax.eval_shape(stored, jnp.eye(width)))
    assert width**2 <= size < length * width**2 / 4
