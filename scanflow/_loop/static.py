"""Partial evaluation: running, while tracing, the part of a loop that concrete data decide.

In a step with `break_if(isnan(y_t))` and concrete `y`, for example, the mask of live steps can be
computed once, as a NumPy array, and not again in every gradient.

`unknown_values` finds the values of a step that depend on a tracer or a latent input, and
`evaluate_now` computes some of the others for all steps. `solve_static` stores the results in the
loop as series, from which compaction, the chains and the plan learn what is live.
"""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.carried import downstream
from scanflow._ir.compiled import evaluate_now
from scanflow._ir.concrete import as_constants
from scanflow._ir.graph import Var
from scanflow._ir.trees import is_key
from scanflow._log import Log
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._loop.run import run_loop
from scanflow._predication.guards import group_of
from scanflow._tuning import tuning
from scanflow._types import Array


def solve_static(loop: Loop, args: LoopArgs, log: Log) -> tuple[Loop, LoopArgs]:
    """Precompute the leaves that concrete data decide, and turn them into series.

    If the exit's mask is among them, the loop also learns how many of its steps are live.
    """
    if not loop.length:
        return loop, args
    limit, exits = tuning().largest_constant, loop.exits
    args = with_constant_sources(loop, args, exits.masks.values(), limit)
    series = {v: np.asarray(x) if is_at_hand(x, limit) else x for v, x in args.series.items()}
    args = args._replace(series=series)
    unknown = unknown_values(loop, traced_inputs(loop, args, limit), limit // loop.length)
    if exits.running in unknown:
        log.declined["find the exits while tracing"] = (
            "they depend on a latent or another traced value, such as a row of an outer loop, or "
            "on very large data"
        )
    solved = [leaf for leaf in loop.leaves if leaf.old not in unknown]
    if not solved:
        return loop, args
    # Also precompute each guard's "is any element live?". If that always holds, it needs no gates.
    any_live = (node.inputs[1] for node in loop.nodes if group_of(node))
    masks = [var for var in [*exits.masks.values(), *any_live] if var not in unknown]
    rows = list(dict.fromkeys([*(leaf.old for leaf in solved), *masks]))

    def solve() -> tuple[dict, dict]:
        evaluated = run_loop(*loop.part(args, rows))
        finals = {leaf.old: evaluated.carry[leaf.old] for leaf in solved}
        return {var: evaluated.series(var) for var in rows}, finals

    found, finals = evaluate_now(solve)
    if exits.running in found:
        live_steps = int(found[exits.running].reshape(loop.length, -1).any(1).sum())
        exits = exits._replace(running=None, live_steps=live_steps)
    # A mask that is the same at every step becomes a fixed input. If it holds, it guards nothing.
    steady = {v: x[0, ...] for v, x in found.items() if v.dtype == bool and (x == x[0]).all()}
    return loop.given(
        args._replace(init={**args.init, **steady}),
        {var: values for var, values in found.items() if var not in steady},
        finals,
        leaves=tuple(leaf for leaf in loop.leaves if leaf not in solved),
        exits=exits,
    )


def series_of(loop: Loop, args: LoopArgs, rows: Sequence[Var]) -> dict[Var, Array]:
    """Compute `rows` at every step, running only the part of the loop that they depend on."""
    evaluated = run_loop(*loop.part(args, rows))
    return {var: evaluated.series(var) for var in rows}


def with_constant_sources(
    loop: Loop, args: LoopArgs, targets: Iterable[Var], limit: int
) -> LoopArgs:
    """Make the traced inputs behind `targets` concrete, if they all derive from constants.

    This is needed because under `jit` even `jnp.arange(T)` and `y.T` are tracers.
    """
    sources = loop.sources(targets)
    if not sources.isdisjoint(latent.value for latent in loop.latent_inputs.values()):
        return args
    inputs = {**args.init, **args.series}
    traced = {v: x for v, x in inputs.items() if v in sources and jax_internals.is_tracer(x)}
    arrays = as_constants(list(traced.values()), lambda x: is_at_hand(x, limit), limit)
    found = dict(zip(traced, arrays or (), strict=False))
    return args._replace(
        init={**args.init, **{var: x for var, x in found.items() if var not in args.series}},
        series={var: found.get(var, x) for var, x in args.series.items()},
    )


def traced_inputs(loop: Loop, args: LoopArgs, limit: int) -> set[Var]:
    """The inputs and constants that are tracers, or otherwise fail `is_at_hand`."""
    inputs = {**loop.graph.constants, **args.init, **args.series}
    return {var for var, value in inputs.items() if not is_at_hand(value, limit)}


def unknown_values(loop: Loop, inputs: Iterable[Var], largest_leaf: int) -> set[Var]:
    """The values that cannot be computed while tracing, given that `inputs` cannot.

    They are those that depend on `inputs`, on a latent input, on code that is unsafe in a dead
    step, or on a leaf of more than `largest_leaf` elements.
    """
    unknown = {*inputs, *(latent.value for latent in loop.latent_inputs.values())}
    unknown |= {var for node in loop.graph.nodes if not node.runs_dead for var in node.outputs}
    unknown |= {leaf.old for leaf in loop.leaves if leaf.old.size > largest_leaf}
    return downstream(loop.graph, loop.updates, unknown, loop.series - unknown)


def is_at_hand(value: object, limit: int) -> bool:
    """Whether a value is concrete, and can be held as a NumPy array at little cost."""
    if not isinstance(value, jax.Array):
        return isinstance(value, (np.ndarray, np.generic, int, float)) and np.size(value) <= limit
    if jax_internals.is_tracer(value) or is_key(value):
        return False
    return value.size <= limit and len(value.devices()) == 1
