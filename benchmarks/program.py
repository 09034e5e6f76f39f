"""Call a function many times inside one compiled loop, as NUTS calls a gradient.

That leaves Python's dispatch out of the timings. What the function closes over is constant, as a
model's data are, so XLA may hoist work on it. Work on the inputs can be neither hoisted nor
dropped: each pass adds a zero, known only at run time, to one element of every input, and stores
the whole output in the loop's carry.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Compiled(NamedTuple):
    executable: jax.stages.Compiled
    seconds: float  # to trace, lower and compile
    inner_loops: int  # in the lowered program, the timing loop aside


def _touch(leaf, zero):
    return leaf.at[(0,) * leaf.ndim].add(zero.astype(leaf.dtype))


@functools.lru_cache(maxsize=32)
def _compile(function, structure, leaf_types):
    def repeat(inputs, count, zero):
        traced_once, output_types = _trace(function, inputs)

        def body(_, state):
            inputs = jax.tree.map(lambda leaf: _touch(leaf, zero), state[0])
            return inputs, traced_once(inputs)

        blank = jax.tree.map(jnp.zeros_like, output_types)
        return lax.fori_loop(0, count, body, (inputs, blank))[1]

    jax.clear_caches()  # Otherwise a contender would inherit the tracing done for the one before.
    start = time.perf_counter()
    lowered = jax.jit(repeat).lower(structure.unflatten(leaf_types), 1, 0)
    executable = lowered.compile()
    seconds = time.perf_counter() - start
    return Compiled(executable, seconds, lowered.as_text().count("stablehlo.while") - 1)


def _trace(function, inputs):
    """Return `function` as a replay of one trace, and the types of its output."""
    closed, output_types = jax.make_jaxpr(function, return_shape=True)(inputs)

    def replay(inputs):
        leaves = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(inputs))
        return jax.tree.structure(output_types).unflatten(leaves)

    return replay, output_types


@dataclass(frozen=True)
class Program:
    """`function(inputs)`. Programs that differ only in their inputs' values compile once."""

    function: Callable
    inputs: Any

    def at(self, inputs):
        return replace(self, inputs=inputs)

    @functools.cached_property
    def _arrays(self):
        return jax.tree.map(jnp.asarray, self.inputs)

    @property
    def compiled(self) -> Compiled:
        leaves, structure = jax.tree.flatten(self._arrays)
        leaf_types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        return _compile(self.function, structure, leaf_types)

    def output(self):
        return jax.device_get(self.compiled.executable(self._arrays, 1, 0))

    def seconds_per_call(self, count):
        executable = self.compiled.executable
        start = time.perf_counter()
        jax.block_until_ready(executable(self._arrays, count, 0))
        return (time.perf_counter() - start) / count
