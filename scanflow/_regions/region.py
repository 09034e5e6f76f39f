"""Tracing a body in a frame, and passing its sites and exits on to whatever surrounds it."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro

from scanflow._compat import jax_internals, numpyro_internals
from scanflow._regions import masks
from scanflow._regions.boundary import Boundary, Floor, ask_outside
from scanflow._regions.exits import leave
from scanflow._regions.frame import FRAMES, Context, Exit, Frame, Observed, both
from scanflow._regions.proxies import SITE_REMEDY, Collector, stand_ins
from scanflow._sites.layers import Reached
from scanflow._sites.publish import publish
from scanflow._sites.record import (
    Site,
    full_shape,
    site_from_message,
    stackable,
    with_enumerated_axes,
)
from scanflow._staging.evaluate import Evaluation, Program
from scanflow._staging.graph import Graph, Var, stage
from scanflow._staging.guards import Reach, drop_needless_guards
from scanflow._staging.trees import (
    Template,
    extend_to,
    fits,
    leaves_of,
    map_leaves,
    zero_unless,
    zeros_of,
)


class Staged(NamedTuple):
    """A traced body. `result` has a `Var` in the place of each array."""

    program: Program
    result: Any
    inputs: dict[Var, Any]  # each with its value at the first step
    series: dict[Var, Any]


class _InvalidInDeadCode(Exception):
    pass


def stage_body(
    context: Context, body: Callable[[Frame], Any], label: str = "", mask: Any = None
) -> Staged:
    """Trace `body`, which is live where `mask` holds, under the handlers in force."""
    validates = True
    # Each pass turns validation off for good or answers a question for good, and those are finite.
    while True:
        try:
            with nullcontext() if validates else numpyro.validation_enabled(False):
                staged, postponed = _stage_once(context, body, label, mask)
        except _InvalidInDeadCode as signal:
            if not validates:  # the distribution asks for validation itself
                raise signal.args[0] from None
            validates = False
            continue
        if not postponed:
            return staged
        for question, request in postponed:
            if question not in context.answers:
                ask_outside(context, question, _at_first_step(staged, request, context.reverse))


def _stage_once(context: Context, body: Callable[[Frame], Any], label: str, mask: Any) -> Any:
    frames: list[Frame] = []

    def traced() -> Any:
        frame = Frame(context, label, Reach(mask, 0))
        frames.append(frame)
        entry = None if mask is None else mask.any()
        result = _run_in(frame, body)
        inputs = [tracer for tracer, _ in frame.inputs], [row for row, _ in frame.series.values()]
        entry = frame.entered if frame.is_loop else entry
        return result, inputs, entry, frame.masks, [request for _, request in frame.postponed]

    graph, result = stage(traced)
    result, (inputs, rows), entry, exit_masks, requests = drop_needless_guards(graph, result)
    (frame,) = frames
    staged = Staged(
        Program.of(graph, entry, exit_masks),
        result,
        {var: value for var, (_, value) in zip(inputs, frame.inputs, strict=True)},
        {var: series for var, (_, series) in zip(rows, frame.series.values(), strict=True)},
    )
    return staged, [(q, r) for (q, _), r in zip(frame.postponed, requests, strict=True)]


def _run_in(frame: Frame, body: Callable[[Frame], Any]) -> Any:
    outer = [h for h in frame.context.handlers if not isinstance(h, (Floor, Boundary))]
    # NumPyro's primitives behave differently when the stack is empty, so it must stay so.
    stack = [Floor(), *stand_ins(outer, frame), Boundary(frame)] if outer else []
    FRAMES.append(frame)
    try:
        with numpyro_internals.using_stack(stack):
            result = body(frame)
    except ValueError as error:
        if frame.may_be_dead and numpyro_internals.is_validation_error(error):
            raise _InvalidInDeadCode(error) from None
        raise
    finally:
        del FRAMES[FRAMES.index(frame) :]
    for check in frame.checks:
        check()
    return result


def _at_first_step(staged: Staged, tree: Any, reverse: bool) -> Any:
    graph: Graph = staged.program.graph
    known = staged.inputs | {
        var: series[-1 if reverse else 0] if len(series) else zeros_of(var)
        for var, series in staged.series.items()
    }
    template, targets = Template.split(tree, Var)
    return template.fill(Evaluation(graph, known, targets, in_loop=True)(targets))


class Closing:
    """The end of a frame's trace, when it is known under which mask each result counts."""

    def __init__(self, frame: Frame, running: Any = None) -> None:
        self._frame, self._running = frame, running
        self._reaches: dict[int, Reach] = {}

    def reach(self, local: Reach | None = None) -> Reach:
        """A point of the frame, by default its end, among the elements that are still running."""
        local = local or self._frame.reach
        if local.depth not in self._reaches:
            self._reaches[local.depth] = Reach(both(self._running, local.mask), local.depth)
        return self._reaches[local.depth]

    def sites(self) -> list[Site]:
        sites = [self._site(observed) for observed in self._frame.sites]
        seen: set[tuple[str, int]] = set()
        for site in sites:
            keys = {(site.info.name, id(observer)) for observer in site.info.observers}
            if keys & seen:
                raise ValueError(
                    f"site '{site.info.name}' appears twice in one step or branch of "
                    f"{self._frame.context.primitive}. Give each site its own name."
                )
            seen |= keys
        return sites

    def exits(self, kinds: Iterable[str]) -> list[Exit]:
        closed = []
        for exit in self._frame.exits:
            if exit.kind in kinds:
                taken = both(self._running, exit.taken)
                value = Reach(taken, exit.depth, falls_through=False).guard(exit.value)
                closed.append(exit._replace(taken=taken, value=value))
        return closed

    def _site(self, observed: Observed) -> Site:
        source, observers, local = observed
        reach = self.reach(local)
        if not isinstance(source, Site):
            source = _new_site(source, observers, reach)
        site = source.with_info(observers=tuple(observers))
        if reach.mask is not None:
            site = (_restrict_sample if site.info.is_sample else _restrict_deterministic)(
                site, reach
            )
        return stackable(site)


def _new_site(message: Any, observers: list[Any], reach: Reach) -> Site:
    mask = reach.mask
    if message["type"] == "sample" and mask is not None:
        shape = full_shape(message)
        batch_shape = shape[: len(shape) - message["fn"].event_dim]
        plate_dims = frozenset(frame.dim for frame in message["cond_indep_stack"])
        mask = masks.for_site(mask, batch_shape, plate_dims, message["name"])
        if masks.is_enumerated(mask):
            enlarged = message["fn"].expand(jnp.broadcast_shapes(mask.shape, batch_shape))
            message = {**message, "fn": enlarged}
    return site_from_message(message, observers, mask, reach)


def _restrict_sample(site: Site, reach: Reach) -> Site:
    info = site.info
    live = masks.for_site(
        reach.mask, site.fn.batch_shape[info.time_rank :], info.plate_dims, info.name
    )
    if site.log_prob is not None and not fits(live.shape, site.fn.batch_shape[info.time_rank :]):
        site = with_enumerated_axes(site, live.shape)
    fields = ["given", "is_given", "unconstrained", "support", "scale"]
    fields += [] if info.is_latent else ["value"]
    blank: dict[str, Any] = dict.fromkeys(fields)
    kept = reach.guard({name: getattr(site, name) for name in fields}, keep=True)
    site = reach.guard(site._replace(**blank))._replace(**kept)
    return site._replace(
        live=both(live, site.live),
        fn=Reached(site.fn, live),
        log_prob=map_leaves(lambda log_prob: zero_unless(live, log_prob), site.log_prob),
    )


def _restrict_deterministic(site: Site, reach: Reach) -> Site:
    site, time_rank = reach.guard(site), site.info.time_rank
    shapes = [leaf.shape[time_rank:] for leaf in leaves_of(site.value)]
    elementwise = all(masks.for_leaf(reach.mask, shape) is not None for shape in shapes)
    live = masks.leading_part(reach.mask) if elementwise else reach.mask.any()
    live = live.reshape((1,) * time_rank + live.shape)
    if site.live is not None:
        rank = max(live.ndim, site.live.ndim)
        live = extend_to(live, rank) & extend_to(site.live, rank)
    value = map_leaves(lambda leaf: zero_if_dead(reach.mask, leaf, time_rank), site.value)
    return site._replace(value=value, live=live)


def zero_if_dead(mask: Any, value: Any, time_rank: int = 0) -> Any:
    """An output under a mask. One without the mask's axes is kept while any element is live."""
    if mask is None:
        return value
    aligned = masks.for_leaf(mask, np.shape(value)[time_rank:])
    return zero_unless(mask.any() if aligned is None else aligned, value)


def deliver(sites: Iterable[Site], exits: Iterable[Exit] = ()) -> None:
    """Pass a finished primitive's sites to their traces, and take the exits that lead further."""
    for site in sites:
        waiting = [o for o in site.info.observers if isinstance(o, Collector)]
        traces = [o for o in site.info.observers if not isinstance(o, Collector)]
        if traces:
            publish(site, traces)
        if waiting:
            FRAMES[-1].require_current(f"site '{site.info.name}'", SITE_REMEDY)
        if FRAMES and FRAMES[-1].trace is jax_internals.current_trace():
            FRAMES[-1].sites.append(Observed(site, [o.handler for o in waiting], FRAMES[-1].reach))
    for exit in exits:
        leave(exit.kind, exit.taken, exit.code, exit.value)
