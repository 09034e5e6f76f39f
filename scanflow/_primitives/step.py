"""Tracing the user's step into a `Loop`, whose graph has masks in place of exits.

Tracing runs straight past every exit. Afterwards a step with `break_if(stop)` is completed to

    live = running & ~stop
    carry = where(live, new_carry, carry)
    y = where(live, y, 0)
    running = live

where `running` is an extra leaf of the carry that starts as true. `continue_if` narrows `live` in
the same manner, but leaves `running` alone.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._chains.discrete.starts import enumerated_start
from scanflow._chains.terms import prepare_sites
from scanflow._ir.flat import Flat, cast, common_type, describe, flatten
from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import (
    is_explicitly_sharded,
    is_float,
    leaves_of,
    map_leaves,
    shape_of,
    where,
)
from scanflow._loop.loop import Exits, FromCarry, Leaf, Loop, LoopArgs, Outputs
from scanflow._loop.shared_solves import shorten_shared_solves
from scanflow._predication.gates import any_live
from scanflow._predication.guards import PathCondition
from scanflow._primitives import hazards
from scanflow._primitives.buffer import refuse_elementwise
from scanflow._primitives.errors import call_user
from scanflow._primitives.promotion import Carry
from scanflow._sites.placeholder import Placeholder
from scanflow._sites.record import Outside
from scanflow._trace import masks
from scanflow._trace.exits import leave
from scanflow._trace.frame import Context, Frame, both
from scanflow._trace.proxies import tail_needs_key
from scanflow._trace.region import Closing, stage_once, zero_if_dead
from scanflow._trace.writes import peel_writes
from scanflow._types import Array, Mask, PyTree, Traced

Step = Callable[[Any, Any], tuple[Any, Any]]
Until = Callable[[Any], object]


class Body(NamedTuple):
    """A loop as the user wrote it."""

    step: Step
    init: Flat
    xs: Flat
    until: Until | None = None


def trace_loop(context: Context, body: Body) -> tuple[Loop, LoopArgs, Placeholder | None]:
    """Trace the step once. This raises `Retrace` if an assumption about it proves false.

    The last result is a placeholder that the step has used, if any. No site may follow such a use.
    """
    init, places, start = enumerated_start(context, body.init)
    carry = Carry(init, [init.layout.types, *context.assumptions.promotions][-1])
    # Over many steps a product with a vector is one of matrices, which a GPU would round to TF32.
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    with jax.default_matmul_precision(chosen or "highest"):
        staged = stage_once(context, lambda frame: _trace_step(frame, carry, body))
    fields, bookkeeping, undrawn, draws_and_skips = staged.result
    # Every tracer from outside the step goes into the arguments.
    graph, constants = staged.program.graph.without_tracers()
    outputs = fields.pop("outputs")
    outside = [site.outside for site in outputs.sites]
    outputs = outputs._replace(sites=[site._replace(outside=Outside()) for site in outputs.sites])
    args = LoopArgs(constants | staged.inputs, staged.series, {}, outside, start)
    program = staged.program._replace(graph=graph)
    loop = Loop(context.length or 0, program, leaves=(), outputs=outputs, **fields)
    leaves = [leaf for leaf in loop.carry if leaf.new is not leaf.old] + bookkeeping[:1]
    if loop.must_follow_exits and not loop.latent_inputs:
        leaves += bookkeeping[1:]
    _check_undrawn_tails(loop, undrawn)
    hazards.warn_of_dropped_states(loop, args, *draws_and_skips)
    starts = tuple(loop.carry[i].old for i in places)
    loop, args = loop.bind(args, leaves=tuple(leaves), starts=starts, reverse=context.reverse)
    shorten_shared_solves(loop)
    return loop, args, staged.used_placeholder


def _trace_step(
    frame: Frame, carry: Carry, body: Body
) -> tuple[dict[str, Any], list[Leaf], list[tuple[str, Any]], tuple]:
    """Call the step in `frame`, and apply the masks of its exits to its results.

    Returns:
        The fields of a `Loop`; the extra leaves that track which elements, and whether any, are
        still running; the inputs for `_check_undrawn_tails`; and those for `hazards`.
    """
    old, new, ys = _call_step(frame, carry, body)
    running = _new_running(frame, body.until, new)
    closing = Closing(frame, running)
    end = closing.condition()
    changed = [leaf is not was for leaf, was in zip(new.leaves, old.leaves, strict=True)]
    if end.mask is not None and end.mask.size > 1:
        refuse_elementwise(new.tree(), changed, frame.context.primitive)
    skips = frozenset(exit.depth for exit in frame.exits if exit.kind == "continue")
    freezes = running is not None and not skips
    carried = [
        _freeze(frame, end, Leaf(path, was, leaf, freezes)) if is_changed else Leaf(path, was, was)
        for was, leaf, path, is_changed in zip(
            old.leaves, new.leaves, new.layout.paths, changed, strict=True
        )
    ]

    if is_explicitly_sharded(end.mask):  # freezing spreads a leaf over the mask's devices
        frozen = [leaf.new for leaf in carried]
        carry.conform(frozen, list(map(jax.typeof, frozen)), frame)

    stops = [(x.taken, x.code * (x.kind == "break")) for x in frame.exits if x.kind != "continue"]
    if body.until is not None:
        # `until` may read across elements, so it must see the frozen values of those that have
        # exited. With a scalar mask its result counts only in a live step, where nothing is frozen.
        seen = [leaf.new for leaf in carried] if math.prod(shape_of(end.mask)) > 1 else new.leaves
        code = _as_code(body.until, new._replace(leaves=seen).tree())
        masks.line_up(frame, end.mask, code, None)
        code = end.guard(frame.context.decision(code, "exit"))
        stops.append((both(frame.condition.mask, code != 0), code))
    shape = jnp.broadcast_shapes(shape_of(end.mask), *(np.shape(taken) for taken, _ in stops))
    codes = (where(both(running, taken), code, 0) for taken, code in stops)
    masks.line_up_all(frame, end.mask, ys)
    sites, terms = prepare_sites(frame, closing.sites())
    outputs = Outputs(
        map_leaves(lambda leaf: zero_if_dead(end.mask, leaf), end.guard(ys)),
        jnp.broadcast_to(True if end.mask is None else end.mask, shape),
        sum(codes, start=jnp.zeros(shape, "int32")),
        sites,
        closing.exits(["return"]),
        {},
    )
    bookkeeping = []
    if running is not None:
        stopped = reduce(jnp.logical_or, (taken for taken, _ in stops))
        still_running = where(stopped, False, running)
        bookkeeping = [
            Leaf("the exit", running, still_running),
            Leaf("the exit", frame.entered, any_live(still_running)),
        ]
    returned = _returned_from_carry(frame, closing, carried)
    fields = {
        "carry": tuple(carried),
        "outputs": outputs,
        "exits": Exits(running, closing.masks, skips, returned),
        "latent_inputs": frame.latent_inputs,
        "terms": terms,
        "nested": frame.nested,
    }
    carry.check_site_shapes(frame)
    return fields, bookkeeping, frame.undrawn, hazards.draws_and_skips(frame)


def _call_step(frame: Frame, carry: Carry, body: Body) -> tuple[Flat, Flat, Flat]:
    """Call the user's step, and return the old carry, the new carry and the output."""
    primitive = frame.context.primitive
    old = carry.inputs(frame)
    row = body.xs._replace(leaves=list(map(frame.step_of, body.xs.leaves)))
    if frame.context.assumptions.cut is not None:
        leave("break", frame.count >= frame.context.assumptions.cut)
    result = call_user(body.step, old.tree(), row.tree())
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            f"{primitive}: the step must return a pair (carry, output), but returned "
            f"{describe(jax.tree.structure(result))}. With no output, write `return carry, None`."
        )
    new, ys = flatten(result[0], "carry"), flatten(result[1], "output")
    carry.check_structure(new, frame)
    leaves, types = new.leaves, new.layout.types
    if masks.is_enumerated(frame.condition.mask):  # the carry needs the enumerated axis too
        leaves = [
            x if x is was else _spread(frame.condition.mask, x)
            for x, was in zip(leaves, old.leaves, strict=True)
        ]
        types = list(map(jax.typeof, leaves))
    return old, new._replace(leaves=carry.conform(leaves, types, frame)), ys


def _spread(mask: Traced, leaf: Array) -> Array:
    """Broadcast `leaf` against `mask`, so that it can differ wherever the mask does."""
    shape = jnp.broadcast_shapes(shape_of(masks.for_leaf(mask, leaf.shape)), leaf.shape)
    return jnp.broadcast_to(leaf, shape)


def _as_code(until: Until, carry: PyTree) -> Array:
    result = call_user(until, carry)
    masks.as_predicate(result, "the result of `until`")
    return jnp.asarray(result, "int32")


def _new_running(frame: Frame, until: Until | None, carry: Flat) -> Mask | None:
    """Make the input that marks the elements still running, or return None if none can exit."""
    kinds = [jax.typeof(exit.taken) for exit in frame.exits if exit.kind != "continue"]
    if until is not None:
        frame.closed_by = "`until`"
        (code,) = jax.make_jaxpr(lambda tree: _as_code(until, tree) != 0)(carry.tree()).out_avals
        frame.closed_by = None
        shape = masks.common_shape(
            shape_of(frame.condition.mask), code.shape, "the result of `until`"
        )
        kinds += [code, jax.typeof(np.ones(shape, bool))]
    if not kinds:
        return None
    frame.enter()
    kind = reduce(lambda first, second: common_type(first, second) or first, kinds)
    with frame.context.outside():
        everything = cast(np.ones(kind.shape, bool), kind)  # type: ignore[arg-type]
    return frame.new_input(kind, everything)


def _freeze(frame: Frame, end: PathCondition, leaf: Leaf) -> Leaf:
    """Change the update of `leaf` to keep the old value wherever the step did not reach its end.

    This also records the leaf's row writes and, in a loop with latent inputs, its `unfrozen`
    update.
    """
    path, old, new = leaf[:3]
    origin, writes = peel_writes(frame, new, end)
    leaf = leaf._replace(writes=writes if origin is old else None)
    if end.mask is None:
        return leaf
    mask = masks.for_leaf(end.mask, new.shape)
    if mask is None:
        raise ValueError(
            f"{frame.context.primitive}: the step changes {path}, of shape {new.shape}, whose "
            f"leading axes are not those of the element-wise predicate, of shape {end.mask.shape}, "
            f"so it is ambiguous when it stops. {masks.AMBIGUOUS_REMEDY}"
        )
    masks.line_up(frame, end.mask, new, path, old)
    guarded = end.guard(new)
    leaf = leaf._replace(new=where(mask, guarded, old))
    if not frame.latent_inputs:
        return leaf
    if frame.unskipped is None:
        return leaf._replace(unfrozen=new)
    guarded = PathCondition(frame.unskipped, 0, falls_through=False).guard(new)
    unskipped: Traced = masks.for_leaf(frame.unskipped, new.shape)
    return leaf._replace(unfrozen=where(unskipped, guarded, old))


def _returned_from_carry(
    frame: Frame, closing: Closing, carried: list[Leaf]
) -> dict[tuple[int, int], FromCarry]:
    """Find the values of `return_if` that are a leaf of the carry, apart from row writes."""
    positions = {id(leaf.old): i for i, leaf in enumerate(carried) if leaf.writes}
    found = {}
    for number, exit in enumerate(x for x in frame.exits if x.kind == "return"):
        for i, leaf in enumerate(exit.value.leaves if exit.value and positions else []):
            origin, writes = peel_writes(frame, leaf, closing.taking(exit))
            if id(origin) in positions:
                found[number, i] = FromCarry(positions[id(origin)], writes)
    return found


def _check_undrawn_tails(loop: Loop, undrawn: list[tuple[str, Var]]) -> None:
    """Raise if the loop uses a value that had to be drawn, but for which there was no key.

    That happens when a handler gives a site a series shorter than the loop, and there is no `seed`
    to draw the remaining steps, its *tail*.
    """
    for name, tail in undrawn:
        sites = [site for site in loop.outputs.sites if site.spec.name != name]
        # In a float output the tail shows as NaN; anywhere else it would pass unnoticed.
        visible = [] if is_float(tail) else [loop.outputs.ys, [site.value for site in sites]]
        dependents = (
            [leaf.new for leaf in loop.carry],
            loop.outputs.code,
            [site.log_prob for site in sites],
            visible,
        )
        if tail in ancestry(leaves_of(dependents, Var))[1]:
            raise tail_needs_key(name)
