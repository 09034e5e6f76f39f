"""Running a whole loop, in blocks that are skipped once every element has exited."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanflow._loops.block import Block
from scanflow._loops.plan import Plan
from scanflow._loops.step import Step
from scanflow._staging.evaluate import Evaluation, run_if
from scanflow._staging.graph import Var, ancestry
from scanflow._staging.guards import group_of
from scanflow._staging.trees import zeros_of


class Results(NamedTuple):
    """A loop's final carry and its outputs. An output that never varies is held once."""

    carry: dict[Var, Any]
    stacked: dict[Var, Any]
    fixed: dict[Var, Any]
    length: int

    def series(self, var: Var) -> Any:
        if var in self.fixed:
            return jnp.broadcast_to(self.fixed[var], (self.length, *var.shape))
        return self.stacked[var]


def run_loop(step: Step, plan: Plan) -> Results:
    outputs = list(dict.fromkeys(step.outputs))
    # A guard's result varies with its mask alone if what it guards does not vary.
    masks = {
        var: var.node.inputs[1]
        for var in outputs
        if var.node and group_of(var.node) and var.node.inputs[0] not in step.varying
    }
    fixed = [var for var in outputs if var not in step.varying or var in masks]
    varying = list(dict.fromkeys([*(v for v in outputs if v not in fixed), *masks.values()]))
    carry, stacked = _run_steps(step, plan, varying)

    known = {leaf.old: leaf.init for leaf in step.leaves if leaf not in step.changing}
    known |= {mask: stacked[mask].any() for mask in masks.values()}
    values = dict(
        zip(fixed, Evaluation(step.graph, known, fixed, in_loop=True)(fixed), strict=True)
    )
    finals = dict(zip(step.changing, carry, strict=True))
    last = {leaf.old: jnp.asarray(finals.get(leaf, leaf.init)) for leaf in step.leaves}
    return Results(last, stacked, values, step.length)


def _run_steps(step: Step, plan: Plan, outputs: list[Var]) -> tuple[list[Any], dict[Var, Any]]:
    with jax.ensure_compile_time_eval():
        carry = [jnp.asarray(leaf.init) for leaf in step.changing]
    if step.length == 0:
        return carry, {var: zeros_of(var, (0,)) for var in outputs}

    # Data that passes straight through keeps its values after an exit.
    direct = [var for var in outputs if _follows_from_series(step, var)]
    values = Block(step, step.series, step.length, direct).series(direct)
    stacked = dict(zip(direct, values, strict=True))
    rest = [var for var in outputs if var not in stacked]

    pieces = []
    for start, stop in plan.blocks:
        carry, piece = _run_block(step, plan, carry, rest, start, stop)
        pieces.append(piece)
    return carry, stacked | dict(
        zip(rest, map(jnp.concatenate, zip(*pieces, strict=True)), strict=True)
    )


def _follows_from_series(step: Step, var: Var) -> bool:
    nodes, sources = ancestry([var])
    is_plain = not any(n.has_effects or n.is_costly or group_of(n) for n in nodes)
    is_plain &= not any("pure_callback" in node.primitives for node in nodes)
    return is_plain and all(v in step.series or v not in step.varying for v in sources)


def _run_block(
    step: Step, plan: Plan, carry: list[Any], outputs: list[Var], start: int, stop: int
) -> tuple[list[Any], list[Any]]:
    def run(carry: list[Any]) -> tuple[list[Any], list[Any]]:
        with jax.ensure_compile_time_eval() if start == 0 else nullcontext():
            series = {var: values[start:stop] for var, values in step.series.items()}
        return Block(step, series, stop - start, outputs).run(plan, carry)

    def skip() -> tuple[list[Any], list[Any]]:
        return carry, [zeros_of(var, (stop - start,)) for var in outputs]

    if start == 0 or step.running is None:
        return run(carry)
    # A skipped branch would still fill its whole share of the backward pass's storage with zeros.
    lean = run if step.program.effects else jax.checkpoint(run, prevent_cse=False)
    return run_if(carry[step.changing.index(step.running)].any(), lambda: lean(carry), skip)
