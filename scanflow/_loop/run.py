"""Running a whole loop, in blocks that are skipped once every element has exited."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import leaves_of, zeros_of
from scanflow._log import Log
from scanflow._loop.block import Block, Values
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._loop.plan import Plan, plan_loop
from scanflow._predication.evaluate import Evaluation, run_if
from scanflow._predication.guards import group_of
from scanflow._tuning import tuning
from scanflow._types import Array


class Evaluated(NamedTuple):
    """A loop's final carry and its outputs. An output that never varies is held once."""

    carry: dict[Var, Array]
    stacked: dict[Var, Array]
    fixed: dict[Var, Array]
    length: int

    def series(self, var: Var) -> Array:
        if var in self.fixed:
            return jnp.broadcast_to(self.fixed[var], (self.length, *var.shape))
        return self.stacked[var]


def run_loop(loop: Loop, args: LoopArgs, plan: Plan | None = None) -> Evaluated:
    """Run every step, by the fastest plan unless another is given."""
    # A guard's result varies with its mask alone if what it guards does not vary.
    masks = {
        var: var.node.inputs[1:]
        for var in loop.wanted
        if var.node and group_of(var.node) and var.node.inputs[0] not in loop.varying
    }
    fixed = [var for var in loop.wanted if var not in loop.varying or var in masks]
    moving = [mask for own in masks.values() for mask in own if mask in loop.varying]
    varying = list(dict.fromkeys([*(v for v in loop.wanted if v not in fixed), *moving]))

    def in_order(series: Mapping[Var, Any]) -> dict[Var, Any]:
        return {var: values[::-1] if loop.reverse else values for var, values in series.items()}

    steps = args._replace(series=in_order(args.series))
    carry, stacked = _run_steps(loop, steps, plan or plan_loop(loop, "auto", Log()), varying)
    known = loop.fixed_values(args) | {mask: stacked[mask].any(0) for mask in moving}
    values = dict(zip(fixed, Evaluation(loop.graph, known, fixed)(fixed), strict=True))
    last = {leaf.old: args.init[leaf.old] for leaf in loop.carry} | carry | dict(args.finals)
    return Evaluated(jax.tree.map(jnp.asarray, last), in_order(stacked), values, loop.length)


def _run_steps(loop: Loop, args: LoopArgs, plan: Plan, outputs: list[Var]) -> tuple[Values, Values]:
    """The last carry and the stacked `outputs`. All series are in the order of the steps."""
    carry = {leaf.old: jnp.asarray(args.init[leaf.old]) for leaf in loop.leaves}
    if loop.length == 0:
        return carry, {var: zeros_of(var, (0,)) for var in outputs}
    # Data that pass straight through keep their values after an exit.
    direct = [var for var in outputs if _follows_from_series(loop, var)]
    values = Block(loop, args, 0, loop.length, direct).series(direct)
    stacked = dict(zip(direct, map(jnp.asarray, values), strict=True))
    rest = [var for var in outputs if var not in stacked]
    pieces = []
    for start, stop in plan.blocks:
        carry, piece = _run_block(loop, args, plan, carry, rest, start, stop)
        pieces.append(piece)
    if stop < loop.length:
        pieces.append(_dead_steps(loop, args, carry, rest, stop, loop.length))
    joined = map(jnp.concatenate, zip(*pieces, strict=True))
    return carry, stacked | dict(zip(rest, joined, strict=True))


def _follows_from_series(loop: Loop, var: Var) -> bool:
    nodes, sources = ancestry([var], loop.series | loop.fixed)
    is_plain = all(n.runs_dead and not n.is_costly and not group_of(n) for n in nodes)
    return is_plain and all(v in loop.series or v not in loop.varying for v in sources)


def _run_block(
    loop: Loop, args: LoopArgs, plan: Plan, carry: Values, outputs: list[Var], start: int, stop: int
) -> tuple[Values, list[Array]]:
    def run(carry: Values) -> tuple[Values, list[Array]]:
        return Block(loop, args, start, stop, outputs).run(plan, carry)

    if start == 0:
        return run(carry)
    # A skipped branch would still fill its whole share of the backward pass's storage with zeros.
    values = (var for node in loop.nodes for var in node.outputs if var in loop.varying)
    width = max((var.size for var in values), default=1)
    is_stored = loop.program.effects or width * (stop - start) <= tuning().largest_stored_block
    lean = run if is_stored else jax.checkpoint(run, prevent_cse=False)
    assert loop.exits.running is not None
    return run_if(
        carry[loop.exits.running].any(),
        lambda: lean(carry),
        lambda: (carry, _dead_steps(loop, args, carry, outputs, start, stop)),
    )


def _dead_steps(
    loop: Loop, args: LoopArgs, carry: Values, outputs: list[Var], start: int, stop: int
) -> list[Array]:
    """The outputs of steps that no element reaches: zeros, but for what dead entries show."""
    samples = [site for site in loop.outputs.sites if site.spec.is_sample]
    fields = [(x.support, x.scale, x.given, x.is_given, x.unconstrained) for x in samples]
    data = [site.value for site in samples if not site.spec.is_latent]
    shown = set(leaves_of((fields, data, loop.rows), Var))
    kept = [var for var in outputs if var in shown and not loop.program.effects]
    frozen = loop.bind(args._replace(init={**args.init, **carry}), leaves=())
    found = dict(zip(kept, Block(*frozen, start, stop, kept).series(kept), strict=True))
    return [found[var] if var in found else zeros_of(var, (stop - start,)) for var in outputs]
