"""Tracing a body in a frame, and passing its sites and exits on to whatever surrounds it.

A *body* is the step of a loop, a branch, or a function with early returns. Every primitive handles
its bodies in the same three stages:

1. `stage_body` traces a body into a graph, with a proxy in the place of each handler.
2. At the end of that trace, `Closing` guards each site and exit with the mask under which it is
   reached.
3. `conclude` evaluates the primitive. It publishes each site to the `trace` handlers that wait for
   it, or records it in the enclosing frame, and takes the exits that lead further out.

Take this body, traced under a mask `m`:

    a = numpyro.sample("a", ...)     # depth 0, live where m
    sf.break_if(p)                   # taken where m & p
    b = numpyro.sample("b", ...)     # depth 1, live where m & ~p

Both sites are traced whatever `p` is. Each leaves with its `live` mask, and with a log density that
is 0 where it is dead. The masks are scalars unless a predicate is an array; `masks` has the rules
for lining those up. The arrays have one step's shapes here, and a loop adds the time axis later.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import numpyro

from scanflow._compat import jax_internals, numpyro_internals
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._goal import InferenceMode
from scanflow._ir.compiled import compiled
from scanflow._ir.graph import Var, stage
from scanflow._ir.marks import bracketed
from scanflow._ir.trees import (
    extend_to,
    fits,
    leaves_of,
    map_leaves,
    with_rank,
    zero_unless,
    zeros_of,
)
from scanflow._predication.evaluate import Evaluation, Program
from scanflow._predication.gates import any_live
from scanflow._predication.guards import PathCondition, drop_needless_guards
from scanflow._sites.layers import Reached, with_event_axes
from scanflow._sites.placeholder import Placeholder
from scanflow._sites.publish import finish, publish
from scanflow._sites.record import (
    Site,
    full_shape,
    notes_of,
    site_from_message,
    stackable,
    with_enumerated_axes,
)
from scanflow._sites.supports import with_plain_bounds
from scanflow._trace import masks, nans
from scanflow._trace.assumptions import Retrace, retracing
from scanflow._trace.boundary import Backstop, Boundary, ask_outside
from scanflow._trace.elements import check_square_leaves, locate_elements
from scanflow._trace.exits import leave
from scanflow._trace.flags import emit
from scanflow._trace.frame import (
    FRAMES,
    Context,
    Exit,
    Frame,
    Recorded,
    both,
    note_placeholder_use,
    real_handler,
)
from scanflow._trace.guides import check_guide
from scanflow._trace.proxies import SITE_REMEDY, Collector, proxy_for
from scanflow._types import Array, Mask, Tensor

T = TypeVar("T")


class Staged(NamedTuple, Generic[T]):
    """A traced body.

    Attributes:
        result: What the body returned, with a `Var` in the place of each array.
        inputs: The inputs of the graph, each with its value at the first step.
        series: The scanned inputs, each with its whole series.
        used_placeholder: A placeholder that the body used as an array, if there is one.
    """

    program: Program
    result: T
    inputs: dict[Var, Tensor]
    series: dict[Var, Tensor]
    used_placeholder: Placeholder | None


def stage_body(
    context: Context, body: Callable[[Frame], T], label: str = "", mask: Mask | None = None
) -> Staged[T]:
    """Trace `body`, which is live where `mask` holds, under the handlers in force."""
    return retracing(context.assumptions, lambda: stage_once(context, body, label, mask))


def stage_once(
    context: Context, body: Callable[[Frame], T], label: str = "", mask: Mask | None = None
) -> Staged[T]:
    """Make one attempt at `stage_body`, which may raise `Retrace`.

    If the body computes a param's initial value, that is evaluated at the first step and sent to
    the outer handlers. The body must then be traced again with their reply.
    """
    # Carries the frame's untraced contents out, since the frame must not outlive its trace.
    outside: list[Any] = []

    def traced() -> Any:
        frame = Frame(context, label, PathCondition(mask, 0))
        entry = None if mask is None else any_live(mask)
        result = _run_in(frame, body)
        lists = frame.inputs, list(frame.series.values())
        outside.extend([value for _, value in pairs] for pairs in lists)
        outside.extend([[request_id for request_id, _ in frame.postponed], frame.used_placeholder])
        inputs = [[tracer for tracer, _ in pairs] for pairs in lists]
        entry = frame.entered if frame.is_loop else entry
        requests = [request for _, request in frame.postponed]
        return result, inputs, entry, frame.masks, requests, frame.lined_up

    with nullcontext() if context.assumptions.validates else numpyro.validation_enabled(False):
        graph, result = stage(traced)
    result = drop_needless_guards(graph, result)
    result, (inputs, rows), entry, exit_masks, requests, lined_up = result
    check_square_leaves(graph, lined_up, context.primitive)
    locate_elements(graph, lined_up)
    first_values, series, request_ids, used_placeholder = outside
    result = map_leaves(
        lambda site: site._replace(support=site.support and with_plain_bounds(site.support, graph)),
        result,
        Site,
    )
    staged = Staged(
        Program.of(graph, entry, exit_masks),
        result,
        dict(zip(inputs, first_values, strict=True)),
        dict(zip(rows, series, strict=True)),
        used_placeholder,
    )
    for request_id, request in zip(request_ids, requests, strict=True):
        if request_id not in context.replies:
            ask_outside(context, request_id, _at_first_step(staged, request, context.reverse))
    if requests:
        raise Retrace
    return staged


def _run_in(frame: Frame, body: Callable[[Frame], Any]) -> Any:
    """Run `body` in `frame`, under proxies of the outer handlers.

    If a distribution rejects its arguments in code that may be dead, the body is traced again
    without validation.
    """
    outer = [h for h in frame.context.handlers if not isinstance(h, (Backstop, Boundary))]
    # NumPyro's primitives behave differently when the stack is empty, so it must stay so.
    stack = [Backstop(), *(proxy_for(h, frame) for h in outer), Boundary(frame)] if outer else []
    FRAMES.append(frame)
    try:
        with numpyro_internals.using_stack(stack):
            result = body(frame)
    except ValueError as error:
        assumptions = frame.context.assumptions
        is_invalid = numpyro_internals.is_validation_error(error)
        if frame.may_be_dead and is_invalid and assumptions.validates:
            assumptions.validates = False
            raise Retrace from None
        raise
    finally:
        del FRAMES[FRAMES.index(frame) :]
    for check in frame.checks:
        check()
    return result


def _at_first_step(staged: Staged, tree: Any, reverse: bool) -> Any:
    """Evaluate the `Var`s of `tree` with the inputs of the first step."""

    known = staged.inputs | {
        var: series[-1 if reverse else 0] if len(series) else zeros_of(var)
        for var, series in staged.series.items()
    }
    return Evaluation.of(staged.program.graph, known, tree)


class Closing:
    """Guards and masks the sites and exits of a frame, once its body has run.

    In a loop, `running` is the mask of the elements that have not exited at an earlier step.
    Whether it is needed is known only at the end of the body, so it is combined with each path
    condition here.
    """

    def __init__(self, frame: Frame, running: Any = None) -> None:
        self._frame, self._running = frame, running
        self._conditions: dict[int, PathCondition] = {}

    def condition(self, local: PathCondition | None = None) -> PathCondition:
        """Restrict a path condition, by default the frame's last, to the elements still running.

        There is one result for each depth, so the guards at one depth form one group.
        """
        local = local or self._frame.condition
        if local.depth not in self._conditions:
            self._conditions[local.depth] = PathCondition(
                both(self._running, local.mask), local.depth
            )
        return self._conditions[local.depth]

    @property
    def masks(self) -> dict[int, Mask]:
        """The masks that results have been guarded with, by the number of exits before them."""
        return {depth: x.mask for depth, x in self._conditions.items() if x.mask is not None}

    def sites(self) -> list[Site]:
        """Return the frame's sites, each restricted to the entries that reach it."""
        sites = [self._site(recorded) for recorded in self._frame.sites]
        seen: set[tuple[str, int]] = set()
        for site in sites:
            keys = {(site.spec.name, id(observer)) for observer in site.outside.observers}
            if keys & seen:
                raise ValueError(
                    f"site '{site.spec.name}' appears twice in one step or branch of "
                    f"{self._frame.context.primitive}. Give each site its own name."
                )
            seen |= keys
        return sites

    def taking(self, exit: Exit) -> PathCondition:
        """Return the path condition under which `exit` is taken."""
        return PathCondition(both(self._running, exit.taken), exit.depth, falls_through=False)

    def exits(self, kinds: Iterable[str]) -> list[Exit]:
        """Return the exits of these kinds, with the value of each guarded by where it is taken."""
        closed = []
        for exit in self._frame.exits:
            if exit.kind in kinds:
                taken, value = both(self._running, exit.taken), self.taking(exit).guard(exit.value)
                if exit.value is not None:
                    masks.line_up_all(self._frame, taken, exit.value)
                closed.append(exit._replace(taken=taken, value=value, predicate=None))
        return closed

    def _site(self, recorded: Recorded) -> Site:
        source, observers, local = recorded
        condition = self.condition(local)
        reached = condition
        if not isinstance(source, Site):
            source, condition = _new_site(
                source, bool(observers), condition, self._frame.context.mode
            )
        traces = frozenset(id(real_handler(observer)) for observer in observers)
        site = source._replace(outside=replace(source.outside, observers=tuple(observers)))
        site = site.with_spec(traces=traces, depth=local.depth)
        masks.line_up_site(self._frame, reached.mask, site)
        if condition is not reached:
            masks.line_up_site(self._frame, condition.mask, site, condition.identity)
        if condition.mask is not None:
            restrict = _restrict_sample if site.spec.is_sample else _restrict_deterministic
            site = restrict(site, condition)
        return stackable(site)


def _new_site(
    message: Message, is_traced: bool, condition: PathCondition, mode: InferenceMode
) -> tuple[Site, PathCondition]:
    """Return the record of a message, and `condition` narrowed to exclude the site's gaps."""
    mask, present = condition.mask, notes_of(message).present
    if message["type"] != "sample" or (mask is None and present is None):
        return site_from_message(message, is_traced, mask, condition, mode), condition
    shape = full_shape(message)
    batch_shape = shape[: len(shape) - message["fn"].event_dim]
    if mask is not None:
        plate_dims = frozenset(frame.dim for frame in message["cond_indep_stack"])
        mask = masks.for_site(mask, batch_shape, plate_dims, message["name"])
        if masks.is_enumerated(mask):
            enlarged = message["fn"].expand(jnp.broadcast_shapes(mask.shape, batch_shape))
            message = {**message, "fn": enlarged}
    if present is None:
        return site_from_message(message, is_traced, mask, condition, mode), condition
    gaps = with_rank(both(mask, ~present), len(batch_shape))
    narrower = with_rank(both(mask, present), len(batch_shape))
    condition = PathCondition(narrower, condition.depth, falls_through=False)
    mask = narrower.reshape(()) if narrower.size == 1 else narrower
    site = site_from_message(message, is_traced, mask, condition, mode)
    return site._replace(gaps=gaps if site.spec.is_data else None), condition


def _restrict_sample(site: Site, condition: PathCondition) -> Site:
    """Guard a sample site with `condition`, and zero its log density and results where it is dead.

    Its data, supplied value, support and scale are guarded with `keep`, since a trace shows them at
    dead entries too.
    """
    spec = site.spec
    assert condition.mask is not None
    live = masks.for_site(
        condition.mask, site.fn.batch_shape[spec.time_rank :], spec.plate_dims, spec.name
    )
    if site.log_prob is not None and not fits(live.shape, site.fn.batch_shape[spec.time_rank :]):
        site = with_enumerated_axes(site, live.shape)
    fields = ["given", "is_given", "support", "scale"]
    fields += [] if spec.is_latent else ["value"]
    blank: dict[str, Any] = dict.fromkeys(fields)
    kept = condition.guard({name: getattr(site, name) for name in fields}, keep=True)
    gaps = site.gaps
    if gaps is not None and site.live is not None:  # otherwise `_new_site` has masked them
        gaps = gaps & live
    # A dead entry's coordinates come from outside, and its pseudo-prior needs their derivatives.
    guarded = condition.guard(site._replace(**blank, gaps=None, unconstrained=None))
    site = guarded._replace(**kept, gaps=gaps, unconstrained=site.unconstrained)
    return site._replace(
        results=map_leaves(lambda x: zero_unless(with_event_axes(live, 1), x), site.results),
        live=both(live, site.live),
        fn=Reached(site.fn, live),
        log_prob=map_leaves(lambda log_prob: zero_unless(live, log_prob), site.log_prob),
    )


def _restrict_deterministic(site: Site, condition: PathCondition) -> Site:
    """Guard a deterministic site with `condition`, and zero its value where it is dead."""
    assert condition.mask is not None
    site, time_rank = condition.guard(site), site.spec.time_rank
    shapes = [leaf.shape[time_rank:] for leaf in leaves_of(site.value)]
    elementwise = all(masks.for_leaf(condition.mask, shape) is not None for shape in shapes)
    live = masks.leading_part(condition.mask) if elementwise else condition.mask.any()
    live = live.reshape((1,) * time_rank + live.shape)
    if site.live is not None:
        rank = max(live.ndim, site.live.ndim)
        live = extend_to(live, rank) & extend_to(site.live, rank)
    value = map_leaves(lambda leaf: zero_if_dead(condition.mask, leaf, time_rank), site.value)
    return site._replace(value=value, live=live)


def zero_if_dead(mask: Mask | None, value: Array, time_rank: int = 0) -> Array:
    """Zero an output where `mask` is false.

    An output that lacks the mask's axes is kept whole while any element is live.
    """
    if mask is None:
        return value
    aligned = masks.for_leaf(mask, np.shape(value)[time_rank:])
    return zero_unless(mask.any() if aligned is None else aligned, value)


class Outcome(NamedTuple, Generic[T]):
    """What a primitive returns, and what it passes to its surroundings."""

    result: T
    sites: list[Site]
    exits: list[Exit]


def conclude(
    context: Context,
    compute: Callable[[], Outcome[T]],
    used_placeholder: Iterable[Placeholder | None] = (),
) -> T:
    """Evaluate a primitive, pass on its sites and exits, and return its result.

    Outside `jit`, `compute` and the finishing of the sites are compiled as one program. Each site
    is then published to the real `trace` handlers that wait for it, and recorded in the enclosing
    frame if there is one. Any exits that lead out of the primitive are taken in that frame.
    """

    mode = context.mode
    is_outermost = not FRAMES

    def with_finished_sites() -> tuple[Outcome[T], list[Site | None], Mask | None]:
        result, sites, exits = compute()
        finished = [finish(site, mode) if _traces_of(site) else None for site in sites]
        has_nan = nans.has_nan_density(sites, mode) if is_outermost and context.is_eager else None
        if is_outermost:  # a site that goes no further need not be a result of the program
            sites = [
                x if x.spec.output else Site(x.spec, {}, None, outside=x.outside) for x in sites
            ]
        return Outcome(result, sites, exits), finished, has_nan

    with bracketed() if mode.goal.marks_decisions and is_outermost else nullcontext():
        (result, sites, exits), finished, has_nan = compiled(with_finished_sites)
    if is_outermost:
        nans.check_data(context, sites, has_nan, lambda: compute().sites)
        check_guide(context, [site for site in finished if site is not None])
    for site, shown in zip(sites, finished, strict=True):
        if site.spec.output and is_outermost:
            emit(site.spec.output, site.value)
        if shown is not None:
            publish(shown, _traces_of(site), mode)
        waiting = [o.handler for o in site.outside.observers if isinstance(o, Collector)]
        if waiting:
            FRAMES[-1].require_current(f"site '{site.spec.name}'", SITE_REMEDY)
        if FRAMES and FRAMES[-1].trace is jax_internals.current_trace():
            FRAMES[-1].record(site, waiting)
    for value in used_placeholder:
        if value is not None:
            note_placeholder_use(value)
    for exit in exits:
        leave(exit.kind, exit.taken, exit.code, exit.value)
    return result


def _traces_of(site: Site) -> list[Handler]:
    """Return the real `trace` handlers that wait for a site, leaving out any proxies."""
    return [o for o in site.outside.observers if not isinstance(o, Collector)]
