"""A `Loop` is structure alone, and its step is a pure function."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from scipy import stats

import scanflow as sf
from scanflow._ir.flat import flatten
from scanflow._loop.loop import Loop
from scanflow._primitives.step import Body, trace_loop
from scanflow._trace.frame import Context

Y = np.array([0.5, 1.0, 9.0], "float32")


def traced(weight, key, noise=None):
    """A loop that reads a param, a key and a given series, all of which may be traced."""

    def step(level, y):
        sf.break_if(level > 2)
        level = jnp.tanh(weight * level) + sample("noise", dist.Normal())
        sample("y", dist.Normal(level), obs=y)
        return level, None

    given = handlers.substitute(data={} if noise is None else {"noise": noise})
    with handlers.trace(), handlers.seed(rng_seed=key), given:
        body = Body(step, flatten(np.float32(0), "carry"), flatten(Y, "xs"))
        return trace_loop(Context("sf.scan", "loop", len(Y)), body)[:2]


def reachable(root):
    """The objects that `root` holds, short of classes, functions and modules."""
    found, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) not in found and not (callable(item) or isinstance(item, type(gc))):
            found[id(item)] = item
            pending += gc.get_referents(item)
    return found.values()


def test_it_holds_no_tracer_and_so_may_outlive_its_trace(checking_leaks):
    kept = []

    def trace(weight, key):
        loop, args = traced(weight, key)
        assert any(isinstance(x, jax.core.Tracer) for x in args.init.values())
        kept.append(loop)

    jax.make_jaxpr(trace)(0.5, jax.random.key(0))
    assert not any(isinstance(x, jax.core.Tracer) for x in reachable(kept[0]))
    assert "3 steps" in repr(kept[0]) and "carry: float32[], the exit: bool[]" in repr(kept[0])


def test_its_step_runs_on_particles_with_no_handler_and_compiles_once():
    loop, args = traced(0.5, jax.random.key(0), np.float32([0.1, 0.2, 0.3]))
    level, density = loop.carry[0].old, loop.outputs.sites[1].log_prob
    particles, traces = np.float32([-1, 0.4, 3]), []

    def advance(loop: Loop, inputs):
        traces.append(loop)
        return jax.vmap(lambda x: loop.step(inputs | {level: x}, density))(particles)

    for t, noise in enumerate([0.1, 0.2, 0.3]):
        row = {var: series[t] for var, series in args.series.items()}
        carry, weights = jax.jit(advance, static_argnums=0)(loop, {**args.init, **row})
        moved = np.tanh(0.5 * particles[:2]) + noise
        assert_allclose(carry[level], [*moved, 3], rtol=1e-5)
        assert_allclose(weights, [*stats.norm.logpdf(Y[t], moved), 0], rtol=1e-5)
        assert carry[loop.exits.running].tolist() == [True, True, False]
    assert traces == [loop]
