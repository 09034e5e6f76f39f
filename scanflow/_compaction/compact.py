"""Paying only for the live entries of a ragged panel.

A panel of N members and up to T steps is traced as a padded loop, which evaluates all T * N
entries. If the data alone decide which are live, and the members provably do not read each other,
the live entries can be joined end to end and run as one *long loop*. For lengths 3, 1 and 2:

    padded loop, step by step    [a0 b0 c0] [a1 -- c1] [a2 -- --]
    long loop                    a0 a1 a2 b0 c0 c1, with the carry reset at a0, b0 and c0

1. A `Panel` presents a plate of members, or an `sf.map` over them, in one way.
2. A `Table` builds the long loop from one member's share of the step.
3. The long loop runs like any other, around the same kinds of chain.

This is tried under `jit`, for the strategy "auto". A loop inside a map first runs padded, and then
`offer`s itself to the map, which compacts it once its own step has been traced.

That gives the total density of each site, the outputs, and the last carry. The padded loop is still
traced, since NumPyro's trace must show each site with its full shape. But the outputs and the carry
are replaced, and a caller who wants only the sum of a density gets the total, from
`total_log_prob` or from `SiteDistribution.log_prob`. XLA then drops the padded loop, as nothing
reads it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scanflow._chains.accelerator import Accelerator
from scanflow._chains.chain import Chain, run_around
from scanflow._compaction.panel import MapPanel, Panel, PlatePanel
from scanflow._compaction.table import Table
from scanflow._compat import jax_internals
from scanflow._ir.graph import Node
from scanflow._log import Log, Refusal
from scanflow._loop.loop import Loop, LoopArgs, Nested
from scanflow._loop.plan import plan_loop
from scanflow._sites.record import Site
from scanflow._trace.frame import FRAMES, Context
from scanflow._tuning import tuning
from scanflow._types import Array

_WHAT = "evaluate only the live entries"


class Shortcut(NamedTuple):
    """What the long loop has found about one site of the padded loop."""

    total: Array | None = None
    live: np.ndarray | None = None  # of an accelerated site, which checks its mask against the plan

    def applied(self, site: Site) -> Site:
        if self.live is not None:
            site = site._replace(live=self.live.reshape(site.live.shape))
        return site._replace(live_total=self.total) if site.spec.is_sample else site


def compact(
    context: Context, loop: Loop, args: LoopArgs, chains: Sequence[Chain]
) -> tuple[Loop, LoopArgs, dict[str, Shortcut]]:
    """The padded loop, given what long loops have computed for it, and its sites' shortcuts."""
    shortcuts: dict[str, Shortcut] = {}
    for nested in loop.nested:
        with context.log.attempting(_WHAT):
            _require_outermost(context, loop)
            if loop.exits.masks or loop.program.effects:
                raise Refusal("the mapped function has an exit or a side effect outside its loop")
            found = _run(context, MapPanel(loop, args, nested), nested.chains, shortcuts)
            loop, args = loop.given(args, {nested.results[i]: x for i, x in found.items()}, {})
    if context.kind == "loop" and any(mask.size > 1 for mask in loop.exits.masks.values()):
        with context.log.attempting(_WHAT):
            _require_outermost(context, loop)
            panel = PlatePanel(loop, args)
            _require_compactable(context, loop, chains, 1)
            found, ys = _run(context, panel, chains, shortcuts), loop.outputs.ys.leaves
            series = {ys[i]: x for i, x in found.items() if i < len(ys)}
            finals = {loop.carry[i - len(ys)].old: x for i, x in found.items() if i >= len(ys)}
            loop, args = loop.given(args, series, finals)
    return loop, args, shortcuts


def offer(
    context: Context, loop: Loop, args: LoopArgs, chains: Sequence[Chain], results: list[Array]
) -> None:
    """Offer a loop to the `sf.map` around it for compaction, since only the map sees all members.

    `results` are the loop's outputs and then its last carry.
    """
    if not loop.exits.masks or all(frame.context.kind != "map" for frame in FRAMES):
        return
    with context.log.attempting(_WHAT):
        frame = FRAMES[0]
        is_direct = len(FRAMES) == 1 and frame.trace is jax_internals.current_trace()
        if not is_direct or context.find(Accelerator) is not frame.context.find(Accelerator):
            raise Refusal("it does not stand directly in an outermost sf.map")
        if any(mask.size > 1 for mask in loop.exits.masks.values()):
            raise Refusal("its exits are element-wise, inside an sf.map")
        _require_compactable(context, loop, chains, frame.context.length or 0)
        frame.nested.append(Nested(loop, chains, {**args.init, **args.series}, results))


def _require_outermost(context: Context, loop: Loop) -> None:
    names = [site.spec.name for site in loop.outputs.sites]
    if FRAMES:
        raise Refusal("it is inside another loop or branch")
    if not context.mode.goal.wants_total:
        raise Refusal("the caller wants more than the total density")
    if len(set(names)) < len(names):
        raise Refusal("two of its sites, or two bounds that may run out, cannot be told apart")


def _require_compactable(
    context: Context, loop: Loop, chains: Sequence[Chain], copies: int
) -> None:
    """The checks that need no look at the data, for a panel that runs `loop` `copies` times."""
    if _work_of(loop) * copies < max(tuning().worth_compacting, 1):
        raise Refusal(f"the padded panel has fewer than {tuning().worth_compacting} operations")
    if loop.program.effects or loop.must_follow_exits or loop.graph.custom_backward:
        raise Refusal("the step has a side effect, a while loop or a `custom_vjp`")
    if loop.outputs.returns or any(leaf.writes for leaf in loop.carry):
        raise Refusal("the step has a `return_if` or appends to a buffer")
    if loop.starts:
        raise Refusal("its first state is enumerated outside the loop")
    for site in (site for site in loop.outputs.sites if site.log_prob is not None):
        shape, name = site.log_prob.shape[site.spec.time_rank :], site.spec.name
        enumerated = shape[: max(len(shape) - context.mode.plate_rank, 0)]
        if context.mode.enum is not None and math.prod(enumerated) > 1:
            raise Refusal(f"'{name}' depends on a latent that is enumerated outside the loop")
        if site.scale is not None:
            raise Refusal(f"'{name}' is scaled or subsampled")
        if site.spec.depth not in loop.exits.masks:
            raise Refusal(f"'{name}' is reached at every step")
        if site.live in loop.hidden:
            raise Refusal(f"a hidden state decides whether '{name}' is reached")
    for chain in chains:
        chain.require_compactable(context)


def _run(
    context: Context, panel: Panel, chains: Sequence[Chain], shortcuts: dict[str, Shortcut]
) -> dict[int, Array]:
    """Run the long loop, and add to `shortcuts`.

    The result holds some of the panel's outputs and last leaves, by their positions in those two.
    """
    padded, entries = panel.loop, panel.live_entries()
    overhead = entries.sum() * len(_varying_nodes(padded)) * tuning().compaction_overhead
    if not entries.any() or overhead > (1 - entries.mean()) * _work_of(padded) * panel.copies:
        raise Refusal(f"{entries.mean():.0%} of the entries are live")
    ys = padded.outputs.ys.leaves
    changed = [None if leaf.new is leaf.old else leaf.new for leaf in padded.carry]
    # The padded loop keeps what the data alone give, and what is not one value for each member.
    wanted = {
        i: var
        for i, var in enumerate([*ys, *changed])
        if var in panel.unknown and var not in padded.hidden
        if isinstance(panel, MapPanel) or panel.leading(var).axis is not None
    }
    accelerator = context.find(Accelerator)
    table = Table(panel, entries, list(wanted.values()), accelerator.sparse if accelerator else {})
    chains = [chain.compacted(table) for chain in chains]
    _require_faster(panel, table)
    loop, evaluated, inputs = run_around(context, table.loop, table.args, chains, "auto", Log())
    totals = {x.spec.name: evaluated.series(x.log_prob).sum() for x in loop.outputs.sites}
    for chain, own in zip(chains[::-1], inputs[::-1], strict=True):
        totals |= chain.log_evidence(context, own)
    for site in padded.outputs.sites:
        live = table.known.get(site.live) if site.spec.method else None
        shortcuts[site.spec.name] = Shortcut(totals.get(site.spec.name), live)
    done = f"only the {entries.sum()} live entries of {entries.size} are evaluated"
    context.log.applied.append(done)
    return {
        i: table.stacked(var, evaluated)
        if i < len(ys)
        else table.last(padded.carry[i - len(ys)], evaluated)
        for i, var in wanted.items()
    }


def _require_faster(panel: Panel, table: Table) -> None:
    """Raise a `Refusal` unless the long loop is expected to be faster than the padded one.

    A recurrence in the long loop takes one entry at a time, whereas the padded loop takes all
    members at once.
    """
    loop, limits = table.loop, tuning()
    recurs = bool(loop.latent_inputs and loop.leaves)
    recurs |= any(x.closed_form is None for x in plan_loop(loop, "auto", Log()).stages)
    if recurs and limits.prefers_depth:
        raise Refusal("on this device a recurrence is faster with the members side by side")
    gathered = sum(var.size for var in loop.series)
    overhead = limits.compaction_overhead * (1 + recurs) * (len(_varying_nodes(loop)) + gathered)
    if _work_of(loop) + loop.length * overhead > _work_of(panel.loop) * panel.copies:
        raise Refusal("gathering them would cost more than the dead entries do")


def _varying_nodes(loop: Loop) -> list[Node]:
    return [node for node in loop.nodes if not loop.varying.isdisjoint(node.outputs)]


def _work_of(loop: Loop) -> int:
    """A rough count of the operations of all steps."""
    return loop.length * sum(node.cost for node in _varying_nodes(loop))
