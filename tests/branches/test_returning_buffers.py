"""A buffer that a return gives holds what Python's list does, at one item for an append."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import NUTS
from scipy import special, stats
from support.flows import PythonFlow, ScanflowFlow
from support.runs import fit

import scanflow as sf

pytestmark = pytest.mark.slow_after(1)

XS = np.array([0.5, -0.4, 0.9, 1.4, -0.2, 0.7], "float32")


def before_the_append(m, kept, x, limit):
    m.return_if(x > limit, kept)
    return m.append(kept, x, x > 0)


def between_appends(m, kept, x, limit):
    kept = m.append(kept, x, True)
    m.continue_if(x < -0.3)
    m.return_if(x > limit, m.append(kept, 2 * x, True))
    return m.append(kept, -x, x > 0)


def from_a_branch(m, kept, x, limit):
    m.cond(x > 0, lambda: m.return_if(x > limit, kept), lambda: None)
    return m.append(kept, x, True)


def from_an_inner_loop(m, kept, x, limit):
    def step(kept, factor):
        return between_appends(m, kept, factor * x, limit), None

    return m.scan(step, kept, np.array([0.5, 1.0], "float32"), reverse=True)[0]


def from_a_helper(m, kept, x, limit):
    @m.early_return
    def push(kept):
        m.return_if(x < 0, kept)
        kept = m.append(kept, x, True)
        m.return_if(x > limit, m.append(kept, 2 * x, True))
        return m.append(kept, -x, True)

    return push(kept).value


def weighted_items(m, body, capacity, xs, limit):
    @m.early_return
    def collect():
        return m.scan(lambda kept, x: (body(m, kept, x, limit), None), m.buffer(capacity), xs)[0]

    return (m.items(collect().value, capacity) ** 2 * np.arange(1, capacity + 1)).sum()


BODIES = [before_the_append, between_appends, from_a_branch, from_an_inner_loop, from_a_helper]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("capacity", [40, 5])
def test_values_and_gradients_are_pythons(body, capacity):
    ours, plain = (
        jax.value_and_grad(partial(weighted_items, m, body, capacity))
        for m in (ScanflowFlow(), PythonFlow())
    )
    limits = jnp.array([0.0, 1.0, 9.0])
    batched = jax.jit(jax.vmap(ours, (None, 0)))(XS, limits)
    for limit, *found in zip(limits, *batched, strict=True):
        expected = np.hstack(plain(XS, limit))
        assert_allclose(np.hstack(found), expected, rtol=1e-5)
        assert_allclose(np.hstack(jax.jit(ours)(XS, limit)), expected, rtol=1e-5)


@pytest.mark.parametrize("body", BODIES)
def test_no_step_holds_the_buffer(body):
    total = partial(weighted_items, ScanflowFlow(), body, 4321)
    program = jax.jit(jax.grad(total)).lower(XS, 1.0).as_text()
    loops = [line for line in program.splitlines() if "stablehlo.while" in line]
    assert "6x4321" not in program and not any("4321" in line for line in loops)


def test_an_array_that_every_step_would_return_is_held_once():
    m = ScanflowFlow()

    @m.early_return
    def first(table, limit):
        m.scan(lambda _, x: (m.return_if(x > limit, table), None), None, XS)
        return -table

    gradient = jax.jit(jax.grad(lambda *arguments: first(*arguments).value.sum()))
    assert "6x4321" not in gradient.lower(np.ones(4321), 1.0).as_text()
    assert [gradient(np.ones(2), limit).tolist() for limit in (1.0, 9.0)] == [[1, 1], [-1, -1]]


@pytest.mark.slow
def test_nuts_with_a_returned_buffer_a_summed_state_and_a_site_in_both_branches():
    ys = np.random.default_rng(0).normal(0.5, 1, 500).astype("float32")
    stop = 400  # past the first block of steps

    def model():
        mean = numpyro.sample("mean", dist.Normal())

        def step(kept, row):
            sf.return_if(row[0] >= stop + 0 * mean, kept)
            high = numpyro.sample("high", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            laws = dist.Normal(mean + 1), dist.Normal(mean)
            sf.cond(row[0] % 2 == 0, *(partial(numpyro.sample, "x", x, obs=row[1]) for x in laws))
            numpyro.sample("y", dist.Normal(mean + high), obs=row[1])
            return kept.append(mean * row[1], row[1] > 0), None

        loop = partial(sf.scan, step, sf.Buffer.empty(500, 0.0), (np.arange(500), ys))
        numpyro.factor("kept", sf.early_return(lambda: loop()[0])().value.data.sum())

    grid, y = np.linspace(-2, 2, 2001)[:, None], ys[:stop]
    terms = np.log(0.7 * stats.norm.pdf(y, grid) + 0.3 * stats.norm.pdf(y, grid + 1))
    terms += stats.norm.logpdf(y, grid + (np.arange(stop) % 2 == 0)) + grid * y * (y > 0)
    weights = special.softmax(terms.sum(1) + stats.norm.logpdf(grid[:, 0]))
    mean = weights @ grid[:, 0]
    sd = np.sqrt(weights @ (grid[:, 0] - mean) ** 2)
    draws = fit(NUTS(model), draws=2000).get_samples()["mean"]
    assert_allclose([draws.mean(), draws.std()], [mean, sd], atol=0.2 * sd)
