"""Tracing the user's step into a `Loop`: a graph without exits, whose carry they freeze."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._buffer import refuse_elementwise
from scanflow._control import hazards
from scanflow._control.errors import call_user
from scanflow._control.promotion import Carry, stage_promoted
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
from scanflow._loop import FromCarry, Leaf, Loop, Outputs
from scanflow._marginal.discrete.starts import enumerated_start
from scanflow._marginal.terms import prepare_sites
from scanflow._predication.gates import any_live
from scanflow._predication.guards import PathCondition
from scanflow._sites.no_value import NoValue
from scanflow._tracing import masks
from scanflow._tracing.frame import Context, Frame, both
from scanflow._tracing.proxies import tail_needs_key
from scanflow._tracing.region import Closing, zero_if_dead
from scanflow._tracing.writes import peel_writes
from scanflow._tuning import tuning
from scanflow._types import Array, Mask, PyTree, Traced

Step = Callable[[Any, Any], tuple[Any, Any]]
Until = Callable[[Any], object]


class Body(NamedTuple):
    """A loop as the user wrote it."""

    step: Step
    init: Flat
    xs: Flat
    until: Until | None = None


def trace_loop(context: Context, body: Body) -> tuple[Loop, NoValue | None]:
    """The loop, and the value after which the model may hold no more sites, if there is one."""
    context.note_data(zip(body.xs.layout.paths, body.xs.leaves, strict=True))
    init, start = enumerated_start(context, body.init)
    staged = stage_promoted(context, init, lambda frame, carry: _trace_step(frame, carry, body))
    fields, bookkeeping, undrawn, draws_and_skips = staged.result
    loop = Loop(
        context.length or 0,
        staged.program,
        leaves=(),
        init=staged.inputs,
        series=staged.series,
        **fields,
    )
    leaves = [leaf for leaf in loop.carry if leaf.new is not leaf.old] + bookkeeping[:1]
    if loop.must_follow_exits and not loop.cuts:
        leaves += bookkeeping[1:]
    _check_undrawn_tails(loop, undrawn)
    hazards.warn_of_dropped_states(loop, *draws_and_skips)
    return replace(loop, leaves=tuple(leaves), starts=start and start(loop.carry)), staged.spent


def _trace_step(
    frame: Frame, carry: Carry, body: Body
) -> tuple[dict[str, Any], list[Leaf], list[tuple[str, Any]], tuple]:
    """The fields of a `Loop`, the leaves that follow its exits, and the tails that had no key."""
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
        # Elements read each other's frozen values; a scalar needs no freezing to be right.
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
    fields = {
        "carry": tuple(carried),
        "outputs": outputs,
        "running": running,
        "masks": closing.masks,
        "skips": skips,
        "returned": _returned_from_carry(frame, closing, carried),
        "cuts": frame.cuts,
        "terms": terms,
        "nested": frame.nested,
    }
    return fields, bookkeeping, frame.undrawn, hazards.draws_and_skips(frame)


def _call_step(frame: Frame, carry: Carry, body: Body) -> tuple[Flat, Flat, Flat]:
    """The carry before and after the user's function, and its output."""
    primitive = frame.context.primitive
    old = carry.inputs(frame)
    row = body.xs._replace(leaves=list(map(frame.step_of, body.xs.leaves)))
    result = call_user(body.step, old.tree(), row.tree())
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            f"{primitive}: the step must return a pair (carry, output), but returned "
            f"{describe(jax.tree.structure(result))}. With no output, write `return carry, None`."
        )
    new, ys = flatten(result[0], "carry"), flatten(result[1], "output")
    carry.check_structure(new, frame)
    leaves, types = new.leaves, new.layout.types
    if masks.is_enumerated(frame.condition.mask):  # each value of the variable leaves its own carry
        leaves = [
            x if x is was else _spread(frame.condition.mask, x)
            for x, was in zip(leaves, old.leaves, strict=True)
        ]
        types = list(map(jax.typeof, leaves))
    return old, new._replace(leaves=carry.conform(leaves, types, frame)), ys


def _spread(mask: Traced, leaf: Array) -> Array:
    shape = jnp.broadcast_shapes(shape_of(masks.for_leaf(mask, leaf.shape)), leaf.shape)
    return jnp.broadcast_to(leaf, shape)


def _as_code(until: Until, carry: PyTree) -> Array:
    result = call_user(until, carry)
    masks.as_predicate(result, "the result of `until`")
    return jnp.asarray(result, "int32")


def _new_running(frame: Frame, until: Until | None, carry: Flat) -> Mask | None:
    """An input for the mask of the elements that have not left; None if none can leave."""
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
    """`leaf`, which holds tracers, with an update that keeps the old value where the step ended."""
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
    if frame.cuts and frame.unskipped is None:
        return leaf._replace(unfrozen=new)
    if frame.cuts:
        guarded = PathCondition(frame.unskipped, 0, falls_through=False).guard(new)
        unskipped: Traced = masks.for_leaf(frame.unskipped, new.shape)
        return leaf._replace(unfrozen=where(unskipped, guarded, old))
    if mask.ndim or frame.unskipped is not None or leaf.writes:
        return leaf
    if new.size > tuning().largest_unfrozen:
        return leaf
    held = frame.new_input(old, next(init for var, init in frame.inputs if var is old))
    record = leaf._replace(old=held, new=where(mask, guarded, held))
    return leaf._replace(unfrozen=guarded, record=record)


def _returned_from_carry(
    frame: Frame, closing: Closing, carried: list[Leaf]
) -> dict[tuple[int, int], FromCarry]:
    positions = {id(leaf.old): i for i, leaf in enumerate(carried) if leaf.writes}
    found = {}
    for number, exit in enumerate(x for x in frame.exits if x.kind == "return"):
        for i, leaf in enumerate(exit.value.leaves if exit.value and positions else []):
            origin, writes = peel_writes(frame, leaf, closing.taking(exit))
            if id(origin) in positions:
                found[number, i] = FromCarry(positions[id(origin)], writes)
    return found


def _check_undrawn_tails(loop: Loop, undrawn: list[tuple[str, Var]]) -> None:
    for name, tail in undrawn:
        sites = [site for site in loop.outputs.sites if site.info.name != name]
        # In a float output the tail shows as NaN; anywhere else it would pass unnoticed.
        visible = [] if is_float(tail) else [loop.outputs.ys, [site.value for site in sites]]
        readers = (
            [leaf.new for leaf in loop.carry],
            loop.outputs.code,
            [site.log_prob for site in sites],
            visible,
        )
        if tail in ancestry(leaves_of(readers, Var))[1]:
            raise tail_needs_key(name)
