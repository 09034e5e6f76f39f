"""Running a whole loop, in blocks that are skipped once every element has exited.

Reverse mode cannot differentiate a `lax.while_loop`, and a `lax.scan` pays for every step up to the
bound. So the steps are divided into a few blocks of growing length, and run as

    carry, outputs[0] = run(blocks[0], carry)
    for i in 1, 2, ...:
        carry, outputs[i] = run(blocks[i], carry) if running.any() else (carry, zeros)

The `for` is unrolled, and the `if` is a branch at run time. The arithmetic is then within a
constant factor of that of the live steps, or of the first block if that is longer.

For T steps, an output of shape S is stacked to `(T, *S)`, in the order of `xs`. A reverse loop is
run by flipping its series before the run and its outputs after it.
"""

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
    """A loop's final carry and its outputs. An output that never varies is stored unstacked."""

    carry: dict[Var, Array]
    stacked: dict[Var, Array]
    fixed: dict[Var, Array]
    length: int

    def series(self, var: Var) -> Array:
        """The value of `var` at every step, with time first."""
        if var in self.fixed:
            return jnp.broadcast_to(self.fixed[var], (self.length, *var.shape))
        return self.stacked[var]


def run_loop(loop: Loop, args: LoopArgs, plan: Plan | None = None) -> Evaluated:
    """Run every step, by the fastest plan unless another is given."""
    # A guarded value that is the same at every step is computed once, after the loop, under the
    # mask of the elements that were live at any step. Only its masks have to be stacked.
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
    """Return the final carry and the stacked `outputs`, with time in the order the steps run."""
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
    """Whether `var` is a cheap, unguarded function of the series and the fixed values alone."""
    nodes, sources = ancestry([var], loop.series | loop.fixed)
    is_plain = all(n.runs_dead and not n.is_costly and not group_of(n) for n in nodes)
    return is_plain and all(v in loop.series or v not in loop.varying for v in sources)


def _run_block(
    loop: Loop, args: LoopArgs, plan: Plan, carry: Values, outputs: list[Var], start: int, stop: int
) -> tuple[Values, list[Array]]:
    """Run one block, or skip it if no element is still running. The first block always runs."""

    def run(carry: Values) -> tuple[Values, list[Array]]:
        return Block(loop, args, start, stop, outputs).run(plan, carry)

    if start == 0:
        return run(carry)
    # Even when it is skipped, a block fills its residuals for the backward pass with zeros. A large
    # block is checkpointed, so that it has none to fill.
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
    """Return the outputs of steps that no element reaches.

    Most are zeros. But a trace shows a site's support, scale and data at dead entries too, so
    those, and `loop.rows`, are computed from the frozen carry unless the step has side effects.
    """
    samples = [site for site in loop.outputs.sites if site.spec.is_sample]
    fields = [(x.support, x.scale, x.given, x.is_given, x.unconstrained) for x in samples]
    data = [site.value for site in samples if not site.spec.is_latent]
    shown = set(leaves_of((fields, data, loop.rows), Var))
    kept = [var for var in outputs if var in shown and not loop.program.effects]
    frozen = loop.bind(args._replace(init={**args.init, **carry}), leaves=())
    found = dict(zip(kept, Block(*frozen, start, stop, kept).series(kept), strict=True))
    return [found[var] if var in found else zeros_of(var, (stop - start,)) for var in outputs]
