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


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_stacked_terms_are_those_of_each_step(name):
    make = CATALOGUE[name]
    stand_in = np.stack([STAND_INS[name]] * 3) if name in STAND_INS else None

    @jax.jit
    def run(key):
        drawn = stacked_site(make, 3, key, stand_in)
        values = drawn["value"]
        one_step = make(XS[0])
        assert drawn["fn"].batch_shape == (3, *one_step.batch_shape)
        assert drawn["fn"].event_shape == one_step.event_shape

        padding = jnp.full_like(values[:1], jnp.nan if values.dtype.kind == "f" else -1)
        padded = stacked_site(make, 4, given=jnp.concatenate([values, padding]), stop_at=3)
        expected = jax.lax.map(lambda row: make(row[0]).log_prob(row[1]), (XS[:3], values))
        return log_prob_of(drawn), log_prob_of(padded), expected

    drawn, padded, expected = run(jax.random.key(0))
    assert np.all(np.isfinite(expected))
    assert_close(drawn, expected)
    assert_close(padded, np.concatenate([expected, np.zeros_like(expected[:1])]))


@pytest.mark.parametrize("length", [2, 3])
@pytest.mark.parametrize(
    "name", ["Normal", "Dirichlet", "TransformedDistribution", "ZeroSumNormal"]
)
def test_a_stacked_distribution_draws_and_scores_whole_series(name, length):
    make = CATALOGUE[name]

    @jax.jit
    def run(key):
        series = stacked_site(make, length, key)["fn"]
        values = series.sample(key, (3,))
        expected = [make(XS[t]).log_prob(values[:, t]) for t in range(length)]
        return values, series.log_prob(values), jnp.stack(expected, 1)

    values, terms, expected = run(jax.random.key(0))
    assert values.shape == (3, length, 3)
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
