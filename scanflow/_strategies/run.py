"""Running a whole loop, in blocks that are skipped once every element has exited."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import leaves_of, zeros_of
from scanflow._loop import Loop
from scanflow._predication.evaluate import Evaluation, run_if
from scanflow._predication.guards import group_of
from scanflow._strategies.block import Block
from scanflow._strategies.plan import Plan
from scanflow._tuning import tuning
from scanflow._types import Array


class Results(NamedTuple):
    """A loop's final carry and its outputs. An output that never varies is held once."""

    carry: dict[Var, Array]
    stacked: dict[Var, Array]
    fixed: dict[Var, Array]
    length: int
    concrete: dict[Var, np.ndarray]  # the series that are known while tracing

    def series(self, var: Var) -> Array:
        if var in self.fixed:
            return jnp.broadcast_to(self.fixed[var], (self.length, *var.shape))
        return self.stacked[var]


def run_loop(loop: Loop, plan: Plan) -> Results:
    # A guard's result varies with its mask alone if what it guards does not vary.
    masks = {
        var: var.node.inputs[1:]
        for var in loop.wanted
        if var.node and group_of(var.node) and var.node.inputs[0] not in loop.varying
    }
    fixed = [var for var in loop.wanted if var not in loop.varying or var in masks]
    moving = [mask for own in masks.values() for mask in own if mask in loop.varying]
    varying = list(dict.fromkeys([*(v for v in loop.wanted if v not in fixed), *moving]))
    carry, stacked = _run_steps(loop, plan, varying)

    known = loop.fixed | {mask: stacked[mask].any(0) for mask in moving}
    values = Evaluation(loop.graph, known, fixed, in_loop=True)(fixed)
    ends = {leaf.old: value for leaf, value in zip(loop.leaves, carry, strict=True)}
    last = {var: jnp.asarray(x) for var, x in {**loop.init, **ends, **loop.finals}.items()}
    concrete = {var: x for var, x in loop.series.items() if isinstance(x, np.ndarray)}
    return Results(last, stacked, dict(zip(fixed, values, strict=True)), loop.length, concrete)


def _run_steps(loop: Loop, plan: Plan, outputs: list[Var]) -> tuple[list[Array], dict[Var, Array]]:
    carry = [jnp.asarray(loop.init[leaf.old]) for leaf in loop.leaves]
    if loop.length == 0:
        return carry, {var: zeros_of(var, (0,)) for var in outputs}

    # Data that passes straight through keeps its values after an exit.
    direct = [var for var in outputs if _follows_from_series(loop, var)]
    values = Block(loop, dict(loop.series), loop.length, direct).series(direct)
    stacked = dict(zip(direct, map(jnp.asarray, values), strict=True))
    rest = [var for var in outputs if var not in stacked]

    pieces = []
    for start, stop in plan.blocks:
        carry, piece = _run_block(loop, plan, carry, rest, start, stop)
        pieces.append(piece)
    if stop < loop.length:
        pieces.append(_dead_steps(loop, carry, rest, stop, loop.length))
    joined = map(jnp.concatenate, zip(*pieces, strict=True))
    return carry, stacked | dict(zip(rest, joined, strict=True))


def _follows_from_series(loop: Loop, var: Var) -> bool:
    nodes, sources = ancestry([var], loop.series.keys() | loop.fixed.keys())
    is_plain = all(n.runs_dead and not n.is_costly and not group_of(n) for n in nodes)
    return is_plain and all(v in loop.series or v not in loop.varying for v in sources)


def _run_block(
    loop: Loop, plan: Plan, carry: list[Array], outputs: list[Var], start: int, stop: int
) -> tuple[list[Array], list[Array]]:
    def run(carry: list[Array]) -> tuple[list[Array], list[Array]]:
        series = {var: values[start:stop] for var, values in loop.series.items()}
        return Block(loop, series, stop - start, outputs).run(plan, carry)

    if start == 0:
        return run(carry)
    # A skipped branch would still fill its whole share of the backward pass's storage with zeros.
    values = (var for node in loop.nodes for var in node.outputs if var in loop.varying)
    width = max((var.size for var in values), default=1)
    is_stored = loop.program.effects or width * (stop - start) <= tuning().largest_stored_block
    lean = run if is_stored else jax.checkpoint(run, prevent_cse=False)
    running = next(
        x for leaf, x in zip(loop.leaves, carry, strict=True) if leaf.old is loop.running
    )
    return run_if(
        running.any(),
        lambda: lean(carry),
        lambda: (carry, _dead_steps(loop, carry, outputs, start, stop)),
    )


def _dead_steps(
    loop: Loop, carry: list[Array], outputs: list[Var], start: int, stop: int
) -> list[Array]:
    """The outputs of steps that no element reaches: zeros, but for what dead entries show."""
    fields = [
        (
            s.support,
            s.scale,
            s.given,
            s.is_given,
            s.unconstrained,
            None if s.info.is_latent else s.value,
        )
        for s in loop.outputs.sites
        if s.info.is_sample
    ]
    shown = set(leaves_of((fields, loop.rows), Var))
    kept = [var for var in outputs if var in shown and not loop.program.effects]
    frozen = {leaf.old: value for leaf, value in zip(loop.leaves, carry, strict=True)}
    series = {var: values[start:stop] for var, values in loop.series.items()}
    still = replace(loop, leaves=(), init={**loop.init, **frozen})
    found = dict(zip(kept, Block(still, series, stop - start, kept).series(kept), strict=True))
    return [found[var] if var in found else zeros_of(var, (stop - start,)) for var in outputs]
