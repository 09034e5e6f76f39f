"""Solving, once and while tracing, the part of a loop that follows from concrete data alone."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.carried import downstream
from scanflow._ir.compiled import compiled
from scanflow._ir.concrete import as_constants
from scanflow._ir.graph import Var
from scanflow._ir.trees import is_key
from scanflow._loop import Loop
from scanflow._predication.guards import group_of
from scanflow._strategies.plan import plan_loop
from scanflow._strategies.run import Results, run_loop
from scanflow._tuning import tuning


def solve_constants(loop: Loop) -> Loop:
    """Such leaves become series, so that no gradient repeats their work.

    If the exits are among them, it is known which steps have any work, and no mask needs a loop.
    """
    limit = tuning().largest_constant
    loop = with_constant_sources(loop, loop.masks.values(), limit)
    series = {v: np.asarray(x) if is_at_hand(x, limit) else x for v, x in loop.series.items()}
    loop = replace(loop, series=series)
    unknown = unknown_values(loop, traced_inputs(loop, limit), limit // max(loop.length, 1))
    solved = tuple(leaf for leaf in loop.leaves if leaf.old not in unknown)
    if not solved or not loop.length:
        return loop

    # Whether any element is live is known too. If one always is, no step needs its inputs replaced.
    any_live = (node.inputs[1] for node in loop.nodes if group_of(node))
    masks = [var for var in [*loop.masks.values(), *any_live] if var not in unknown]
    rows = tuple(dict.fromkeys([*(leaf.old for leaf in solved), *masks]))

    def solve() -> tuple[list[jax.Array], list[jax.Array]]:
        results = run_part(loop, rows)
        return list(map(results.series, rows)), [results.carry[leaf.old] for leaf in solved]

    with jax_internals.right_now():
        stacked, finals = jax.device_get(compiled(solve))
    found: dict[Var, np.ndarray] = dict(zip(rows, stacked, strict=True))
    # A mask that always holds guards nothing.
    steady = {v: x[0, ...] for v, x in found.items() if v.dtype == bool and (x == x[0]).all()}
    live_steps = loop.live_steps
    if loop.running in found:
        live_steps = int(found[loop.running].reshape(loop.length, -1).any(1).sum())
    return replace(
        loop,
        leaves=tuple(leaf for leaf in loop.leaves if leaf not in solved),
        init={**loop.init, **steady},
        series=series | {var: values for var, values in found.items() if var not in steady},
        finals={**loop.finals, **{x.old: last for x, last in zip(solved, finals, strict=True)}},
        running=None if loop.running in found else loop.running,
        live_steps=live_steps,
    )


def run_part(loop: Loop, rows: Sequence[Var]) -> Results:
    """Run no more of a loop than `rows` need."""
    part = loop.part(rows)
    return run_loop(part, plan_loop(part, "auto"))


def with_constant_sources(loop: Loop, targets: Iterable[Var], limit: int) -> Loop:
    """`loop`, with arrays for the tracers behind `targets` if all those come from constants.

    Under `jit` even `jnp.arange(T)` and `y.T` are tracers.
    """
    sources = loop.sources(targets)
    if not sources.isdisjoint(cut.value for cut in loop.cuts.values()):
        return loop
    traced = {v: x for v, x in loop.inputs.items() if v in sources and jax_internals.is_tracer(x)}
    arrays = as_constants(list(traced.values()), lambda x: is_at_hand(x, limit), limit)
    if not arrays:
        return loop
    found = dict(zip(traced, arrays, strict=True))
    return replace(
        loop,
        init={**loop.init, **{var: x for var, x in found.items() if var not in loop.series}},
        series={var: found.get(var, x) for var, x in loop.series.items()},
    )


def traced_inputs(loop: Loop, limit: int) -> set[Var]:
    return {var for var, value in loop.inputs.items() if not is_at_hand(value, limit)}


def unknown_values(loop: Loop, inputs: Iterable[Var], largest_leaf: int) -> set[Var]:
    """The values that cannot be computed while tracing, if `inputs` cannot."""
    unknown = {*inputs, *(v for n in loop.graph.nodes if not n.runs_dead for v in n.outputs)}
    unknown |= {leaf.old for leaf in loop.leaves if leaf.old.size > largest_leaf}
    return downstream(loop.graph, loop.updates, unknown, loop.series.keys() - unknown)


def is_at_hand(value: object, limit: int) -> bool:
    """Whether a value is concrete, and can be held as a NumPy array at little cost."""
    if not isinstance(value, jax.Array):
        return isinstance(value, (np.ndarray, np.generic, int, float)) and np.size(value) <= limit
    if jax_internals.is_tracer(value) or is_key(value):
        return False
    return value.size <= limit and len(value.devices()) == 1
