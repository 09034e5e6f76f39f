"""Partial evaluation: running, while tracing, the part of a loop that concrete data decide.

`unknown_values` divides a step's values into those that depend on a tracer or a latent and those
that do not, and `evaluate_now` computes some of the latter for all steps. `solve_static` keeps the
result in the loop, where compaction, the chains and the plan find what is live.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.carried import downstream
from scanflow._ir.compiled import compiled
from scanflow._ir.concrete import as_constants
from scanflow._ir.graph import Var
from scanflow._ir.trees import is_key
from scanflow._log import Log
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._loop.run import run_loop
from scanflow._predication.guards import group_of
from scanflow._tuning import tuning
from scanflow._types import Array, PyTree


def solve_static(loop: Loop, args: LoopArgs, log: Log) -> tuple[Loop, LoopArgs]:
    """Turn the leaves that follow from concrete data into series, so that no gradient repeats them.

    If the exits are among them, it is known which steps have any work, and no mask needs a loop.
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
            f"they depend on a latent or a traced value, or on more than {limit} numbers"
        )
    solved = [leaf for leaf in loop.leaves if leaf.old not in unknown]
    if not solved:
        return loop, args
    # Whether any element is live is known too. If one always is, no step needs its inputs replaced.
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


def evaluate_now(fn: Callable[[], PyTree]) -> Any:
    """`fn()` as NumPy arrays, even while tracing. It may read no tracer."""
    with jax_internals.right_now():
        return jax.device_get(compiled(fn))


def series_of(loop: Loop, args: LoopArgs, rows: Sequence[Var]) -> dict[Var, Array]:
    """Some values of the step at every step, from no more of the loop than they need."""
    evaluated = run_loop(*loop.part(args, rows))
    return {var: evaluated.series(var) for var in rows}


def with_constant_sources(
    loop: Loop, args: LoopArgs, targets: Iterable[Var], limit: int
) -> LoopArgs:
    """`args`, with arrays for the tracers behind `targets` if all those come from constants.

    Under `jit` even `jnp.arange(T)` and `y.T` are tracers.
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
    inputs = {**loop.graph.constants, **args.init, **args.series}
    return {var for var, value in inputs.items() if not is_at_hand(value, limit)}


def unknown_values(loop: Loop, inputs: Iterable[Var], largest_leaf: int) -> set[Var]:
    """The values that cannot be computed while tracing, if `inputs` cannot."""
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
