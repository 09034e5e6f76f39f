"""Tracing the user's step into one without exits, whose carry is frozen where they are taken."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._buffer import refuse_elementwise
from scanflow._compat.numpyro_internals import is_in_enum_elbo
from scanflow._control.promotion import Carry
from scanflow._discrete.factors import Reducer
from scanflow._regions import masks
from scanflow._regions.enumeration import enum_handler
from scanflow._regions.frame import Choice, Exit, Frame, both
from scanflow._regions.region import Closing, zero_if_dead
from scanflow._regions.values import Flat, describe, flatten
from scanflow._regions.writes import Writes, peel_writes
from scanflow._sites.publish import with_dead_entries
from scanflow._sites.record import Site
from scanflow._staging.guards import Reach
from scanflow._staging.trees import map_leaves

# A leaf that runs on past an exit is stored for every step, so only a small one may.
_LARGEST_UNFROZEN = 256


class Carried(NamedTuple):
    """A value that one step hands to the next."""

    old: Any
    new: Any
    writes: Writes | None = None  # if these alone make `new` from `old`
    unfrozen: Any = None  # `new` as if no element had left, where that can be of use
    record: "Carried | None" = None  # a second leaf, to hold the value at the exit


class Outputs(NamedTuple):
    """What a loop stacks over time."""

    ys: Flat
    active: Any
    code: Any
    sites: list[Site]
    returns: list[Exit]


class TracedStep(NamedTuple):
    carry: list[Carried]
    outputs: Outputs
    running: Carried | None  # the elements that have not left, if any can
    entered: Carried | None  # whether there are any
    skips: bool
    choices: dict[str, Choice]
    log_densities: list[Any]  # of each site, if any are summed out
    undrawn: list[tuple[str, Any]]


def trace_step(
    frame: Frame, carry: Carry, f: Callable, xs: Flat, until: Callable | None
) -> TracedStep:
    primitive = frame.context.primitive
    old = carry.inputs(frame)
    result = f(old.tree(), xs._replace(leaves=list(map(frame.step_of, xs.leaves))).tree())
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            f"{primitive}: the step must return a pair (carry, output), but returned "
            f"{describe(jax.tree.structure(result))}. With no output, write `return carry, None`."
        )
    new, ys = flatten(result[0], "carry"), flatten(result[1], "output")
    carry.check_structure(new, primitive)
    leaves, types = new.leaves, new.layout.types
    if masks.is_enumerated(frame.reach.mask):  # each value of the variable leaves its own carry
        leaves = [
            x if x is was else _spread(frame.reach.mask, x)
            for x, was in zip(leaves, old.leaves, strict=True)
        ]
        types = list(map(jax.typeof, leaves))
    changed = [leaf is not was for leaf, was in zip(leaves, old.leaves, strict=True)]
    new = new._replace(leaves=carry.conform(leaves, types, frame))

    running = _new_running(frame, until, new)
    closing = Closing(frame, running)
    end = closing.reach()
    if end.mask is not None and end.mask.size > 1:
        refuse_elementwise(new.tree(), changed, primitive)
    carried = [
        _freeze(frame, closing, was, leaf, path) if is_changed else Carried(was, was)
        for was, leaf, path, is_changed in zip(
            old.leaves, new.leaves, new.layout.paths, changed, strict=True
        )
    ]

    stops = [
        (exit.taken, exit.code * (exit.kind == "break"))
        for exit in frame.exits
        if exit.kind != "continue"
    ]
    if until is not None:
        # Elements read each other's frozen values; a scalar needs no freezing to be right.
        seen = [leaf.new for leaf in carried] if np.size(end.mask) > 1 else new.leaves
        code = end.guard(_as_code(until(new._replace(leaves=seen).tree())))
        stops.append((both(frame.reach.mask, code != 0), code))
    shape = jnp.broadcast_shapes(np.shape(end.mask), *(np.shape(taken) for taken, _ in stops))
    codes = (jnp.where(both(running, taken), code, 0) for taken, code in stops)
    outputs = Outputs(
        map_leaves(lambda leaf: zero_if_dead(end.mask, leaf), end.guard(ys)),
        jnp.broadcast_to(True if end.mask is None else end.mask, shape),
        sum(codes, start=jnp.zeros(shape, "int32")),
        closing.sites(),
        closing.exits(["return"]),
    )
    still_running = entered = None
    if running is not None:
        stopped = reduce(jnp.logical_or, (taken for taken, _ in stops))
        still_running = Carried(running, jnp.where(stopped, False, running))
        entered = Carried(frame.entered, still_running.new.any())
    skips = any(exit.kind == "continue" for exit in frame.exits)
    densities = [_log_density(site) for site in outputs.sites] if frame.choices else []
    return TracedStep(
        carried, outputs, still_running, entered, skips, frame.choices, densities, frame.undrawn
    )


def _spread(mask: Any, leaf: Any) -> Any:
    return jnp.broadcast_to(
        leaf, jnp.broadcast_shapes(masks.for_leaf(mask, leaf.shape).shape, leaf.shape)
    )


def _as_code(result: Any) -> Any:
    masks.as_predicate(result, "the result of `until`")
    return jnp.asarray(result, "int32")


def _new_running(frame: Frame, until: Callable | None, carry: Flat) -> Any:
    """An input for the mask of the elements that have not left; None if none can leave."""
    shapes = [exit.taken.shape for exit in frame.exits if exit.kind != "continue"]
    if until is not None:
        shape = jax.eval_shape(lambda tree: _as_code(until(tree)), carry.tree()).shape
        shapes.append(
            masks.common_shape(np.shape(frame.reach.mask), shape, "the result of `until`")
        )
    if not shapes:
        return None
    frame.enter()
    everything = np.ones(jnp.broadcast_shapes(*shapes), bool)
    return frame.new_input(everything, everything)


def _freeze(frame: Frame, closing: Closing, old: Any, new: Any, path: str) -> Carried:
    end = closing.reach()
    origin, writes = peel_writes(frame, new, end)
    writes = writes if origin is old and not frame.choices else None
    if end.mask is None:
        return Carried(old, new, writes)
    mask = masks.for_leaf(end.mask, new.shape)
    if mask is None:
        raise ValueError(
            f"{frame.context.primitive}: the step changes {path}, of shape {new.shape}, whose "
            f"leading axes are not those of the element-wise predicate, of shape {end.mask.shape}, "
            f"so it is ambiguous when it stops. {masks.AMBIGUOUS_REMEDY}"
        )
    guarded = end.guard(new)
    frozen = jnp.where(mask, guarded, old)
    if not frame.choices:
        if mask.ndim or frame.unskipped is not None or writes or new.size > _LARGEST_UNFROZEN:
            return Carried(old, frozen, writes)
        record = frame.new_input(old, next(init for var, init in frame.inputs if var is old))
        return Carried(
            old, frozen, None, guarded, Carried(record, jnp.where(mask, guarded, record))
        )
    if frame.unskipped is None:
        return Carried(old, frozen, None, new)
    guarded = Reach(frame.unskipped, 0, falls_through=False).guard(new)
    return Carried(
        old, frozen, None, jnp.where(masks.for_leaf(frame.unskipped, new.shape), guarded, old)
    )


def _log_density(site: Site) -> Any:
    """All that a site adds in one step, as a term of the sum over discrete states."""
    if site.log_prob is None:
        return None
    settled, _ = with_dead_entries(site)
    reducer = getattr(enum_handler(), "reducer", Reducer())
    density = (
        site if site.info.is_summed_out and not reducer.shares_when_dead else settled
    ).log_prob
    if settled.scale is not None and not is_in_enum_elbo():
        # The values of a dead site must sum to 1, whatever the scale.
        unscaled = site.info.is_summed_out and site.live is not None
        density = density * (jnp.where(site.live, settled.scale, 1) if unscaled else settled.scale)
    return density.sum(tuple(range(site.info.time_rank)))
