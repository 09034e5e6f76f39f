"""Paying only for the live entries of a ragged panel.

Where the data alone decide what is live, and members provably do not read each other, their live
entries are joined end to end and run as one long loop. That gives each site's total density, and
the outputs and last carry. The padded loop is still there for whatever else is asked of the trace,
and XLA drops it when nothing is.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.graph import Var
from scanflow._ir.narrowing import Demand, Entangled
from scanflow._ir.trees import leaves_of
from scanflow._loop import Leaf, Loop, Nested
from scanflow._marginal.accelerator import current_accelerator
from scanflow._marginal.chain import Chain, Packer, Stacks
from scanflow._packing.panel import MapPanel, Panel, PlatePanel, without_tracers
from scanflow._packing.table import Table, work_of
from scanflow._sites.record import Site
from scanflow._strategies.plan import plan_loop
from scanflow._strategies.run import run_loop
from scanflow._tracing.frame import FRAMES, Context
from scanflow._tuning import tuning
from scanflow._types import Array


class Packed(NamedTuple):
    """What the long loops have found, by the names of the sites."""

    totals: dict[str, Array]
    lives: dict[str, np.ndarray]
    descriptions: list[str]

    @classmethod
    def none(cls) -> "Packed":
        return cls({}, {}, [])

    def applied(self, site: Site) -> Site:
        name = site.info.name
        if name in self.lives:
            site = site._replace(live=self.lives[name].reshape(site.live.shape))
        return site._replace(live_total=self.totals.get(name)) if site.info.is_sample else site


def pack(context: Context, loop: Loop, chains: Sequence[Chain]) -> tuple[Loop, Packed]:
    """`loop`, whose series are in the order of `xs`, with what long loops can give it."""
    packed = Packed.none()
    names = [site.info.name for site in loop.outputs.sites]
    if FRAMES or not context.mode.only_adds_up or len(set(names)) < len(names):
        return loop, packed
    if context.kind == "map":
        for nested in () if loop.masks or loop.program.effects else loop.nested:
            panel = MapPanel(loop, nested)
            if not panel.reads_hidden:
                found = _run(context, panel, nested.packers, packed)
                own = dict(zip(_results(nested.loop), nested.results, strict=True))
                series = {own[key]: x for key, x in found.items()}
                loop = replace(loop, series={**loop.series, **series})
        return loop, packed

    shapes = {var.shape for var in loop.masks.values()}
    shape = shapes.pop() if len(shapes) == 1 else ()
    count, packers = max(shape, default=1), _packers(context, loop, chains)
    if count == 1 or math.prod(shape) > count or packers is None or not _is_large(loop, count):
        return loop, packed
    if any(site.info.time_rank for site in loop.outputs.sites):
        return loop, packed
    found = _run(context, PlatePanel(loop, context.reverse, shape), packers, packed)
    series = {key: x for key, x in found.items() if isinstance(key, Var)}
    finals = {key.old: x for key, x in found.items() if isinstance(key, Leaf)}
    return replace(loop, series={**loop.series, **series}, finals=finals), packed


def offer(context: Context, loop: Loop, chains: Sequence[Chain], stacks: Stacks) -> None:
    """Tell the `sf.map` around a loop that it may pack it, since only the map sees all members."""
    frame = FRAMES[0] if len(FRAMES) == 1 else None
    if (
        frame is None
        or frame.context.kind != "map"
        or frame.trace is not jax_internals.current_trace()
    ):
        return
    if not loop.masks or any(var.size > 1 for var in loop.masks.values()):
        return
    packers = _packers(context, loop, chains)
    if packers is not None and _is_large(loop, frame.context.length or 0):
        ys = dict(zip(loop.outputs.ys.leaves, stacks.ys.leaves, strict=True))
        results = [stacks.finals[x.old] if isinstance(x, Leaf) else ys[x] for x in _results(loop)]
        frame.nested.append(Nested(*without_tracers(loop), context.reverse, packers, results))


def _is_large(loop: Loop, members: int) -> bool:
    return loop.length * members >= max(tuning().worth_packing, 1)


def _packers(context: Context, loop: Loop, chains: Sequence[Chain]) -> list[Packer] | None:
    """How to make each chain of the long loop; None if the loop has something that it cannot."""
    if loop.program.effects or loop.must_follow_exits or loop.outputs.returns or loop.starts:
        return None
    if any(leaf.writes for leaf in loop.leaves) or loop.graph.custom_backward:
        return None
    hidden = loop.reached_by(loop.cuts)
    for site in loop.outputs.sites:
        if site.log_prob is not None:
            shape = site.log_prob.shape[site.info.time_rank :]
            outside = shape[: max(len(shape) - context.mode.plate_rank, 0)]
            if context.mode.enum is not None and math.prod(outside) > 1:
                return None
            if site.scale is not None or site.info.depth not in loop.masks or site.live in hidden:
                return None
    packers = [packer for chain in chains if (packer := chain.packer())]
    return packers if len(packers) == len(chains) else None


def _results(loop: Loop) -> list[Var | Leaf]:
    """The outputs and the leaves that no chain enters."""
    hidden = loop.reached_by(loop.cuts)
    leaves = [x for x in loop.carry if x.new is not x.old and x.new not in hidden]
    return [*dict.fromkeys(var for var in loop.outputs.ys.leaves if var not in hidden), *leaves]


def _run(
    context: Context, panel: Panel, packers: Sequence[Packer], packed: Packed
) -> Mapping[Var | Leaf, Array]:
    """Add the totals to `packed`, and give the results; or do neither, if that is faster."""
    entries = _entries(panel)
    if entries is None or not entries.any() or entries.mean() * tuning().packing_cost > 1:
        return {}
    results = {
        x: var
        for x in _results(panel.loop)
        if (var := x.new if isinstance(x, Leaf) else x) in panel.unknown
        and (panel.axis(0) is None or panel.leading(var).axis is not None)
    }
    accelerator = current_accelerator()
    try:
        table = Table(
            panel, entries, list(results.values()), accelerator.sparse if accelerator else {}
        )
    except Entangled:
        return {}
    loop = table.loop
    chains = [chain for packer in packers if (chain := packer(context, table))]
    if len(chains) < len(packers) or not _is_faster(panel, table):
        return {}
    for chain in chains:
        loop = chain.detach(loop)
    found = run_loop(loop, plan_loop(loop, "auto"))
    totals = {x.info.name: found.series(x.log_prob).sum() for x in loop.outputs.sites}
    for chain in reversed(chains):
        totals |= chain.totals(found)
    packed.totals.update(totals)
    sites = panel.loop.outputs.sites
    packed.lives.update(
        {x.info.name: table.known[x.live] for x in sites if x.info.method and x.live in table.known}
    )
    packed.descriptions.append(
        f"only the {entries.sum()} live entries of {entries.size} are evaluated"
    )
    series = {var: found.series(var) for var in leaves_of(table.loop.rows, Var)}
    return {
        x: table.last(x, series) if isinstance(x, Leaf) else table.stacked(x, series)
        for x in results
    }


def _entries(panel: Panel) -> np.ndarray | None:
    """Where anything is live, by member and step."""
    masks = list(dict.fromkeys(panel.loop.masks.values()))
    if not panel.unknown.isdisjoint(masks):
        return None
    entries = np.zeros((panel.count, panel.loop.length), bool)
    for var, values in panel.known(masks).items():
        _, time, member = panel.over_time(values, Demand(var, panel.axis(len(var.shape))))
        entries |= np.moveaxis(values, (member, time), (0, 1)).reshape(entries.shape)  # type: ignore[arg-type]
    return entries


def _is_faster(panel: Panel, table: Table) -> bool:
    """A recurrence takes one entry at a time, where the padded loop takes all members at once."""
    stages = plan_loop(table.loop, "auto").stages
    recurs = bool(table.loop.cuts and table.loop.leaves) or any(
        x.closed_form is None for x in stages
    )
    if recurs and tuning().prefers_depth:
        return False
    cost = tuning().packed_recurrence_cost if recurs else tuning().packing_cost
    return cost * table.work <= work_of(panel.loop) * (panel.count if panel.axis(0) is None else 1)
