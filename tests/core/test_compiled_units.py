"""Outside `jit` a primitive is one program, which is reused and is never stale."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from scipy import stats
from support.compilations import counting

import scanflow as sf
from scanflow._ir import compiled

XS = np.array([0.5, 1.5, np.nan], "float32")


def total(transform, xs=XS):
    def step(carry, x):
        sf.break_if(jnp.isnan(x))
        return carry + transform(x), None

    return sf.scan(step, np.float32(0), xs)[0]


def test_one_program_serves_other_data_and_other_closures():
    total(jnp.negative)
    with counting() as programs:
        found = [
            total(lambda x, w=w: jnp.cos(w * x).sum(), XS + w[0])
            for w in np.float32([[1, 2], [3, 4]])
        ]
    assert len(programs) == 1
    assert_allclose(
        found, [np.cos(np.outer(w, XS[:2] + w[0])).sum() for w in ([1, 2], [3, 4])], rtol=1e-5
    )


def test_other_numbers_code_and_derivatives_are_other_programs():
    def with_slope(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return identity

    assert [total(lambda x, k=k: k * x) for k in (2.0, 3.0)] == [4, 6]
    assert [total(lambda x, k=k: x**k) for k in (2, 3)] == [2.5, 3.5]
    assert [
        total(lambda x, k=k: jax.lax.fori_loop(0, 2, lambda _, v: k * v, x)) for k in (2.0, 3.0)
    ] == [8, 18]
    assert [jax.grad(lambda xs, k=k: total(with_slope(k), xs))(XS)[0] for k in (2.0, 3.0)] == [2, 3]


def test_other_handlers_give_other_traces():
    def densities(handler):
        with handlers.trace() as trace, handler:
            sf.scan(lambda _, x: (None, sample("x", dist.Normal(x))), None, XS[:2])
        return trace["x"]["fn"].log_prob(trace["x"]["value"])

    for values in np.float32([[0, 0], [1, 2]]):
        assert_allclose(
            densities(handlers.condition(data={"x": values})),
            stats.norm.logpdf(values, XS[:2]),
            rtol=1e-5,
        )
    assert (densities(handlers.seed(rng_seed=0)) != densities(handlers.seed(rng_seed=1))).all()


def test_the_cache_is_bounded_and_holds_no_arrays_or_tracers(monkeypatch, checking_leaks):
    monkeypatch.setattr(compiled, "MOST_PROGRAMS", 2)
    monkeypatch.setattr(compiled, "_programs", type(compiled._programs)())
    weights = jnp.ones(2)
    for power in 1, 2, 3:
        jax.grad(lambda a, w=weights, k=power: total(lambda x: (a * w * x**k).sum()))(1.0)
    alive = weakref.ref(weights)
    del weights
    gc.collect()
    assert len(compiled._programs) == 2 and alive() is None


@pytest.mark.parametrize("bound", [10**8, 2**30])
def test_a_loose_bound_costs_no_memory(bound):
    def doubled(x):
        return sf.while_loop(lambda x: x < 100, lambda x: 2 * x, x, max_steps=bound)

    assert doubled(1.0) == 128
    assert jax.jit(doubled).lower(1.0).compile().memory_analysis().temp_size_in_bytes < 10_000
