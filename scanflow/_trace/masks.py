"""How an element-wise mask lines up with sites, carries and outputs.

A mask lines up with the last batch axes of a sample site, as in `handlers.mask`, and with the
leading axes of any other array. So a mask of shape `(N,)` suits a site in a plate of size N, and a
carry of shape `(N, D)`.
"""

from typing import Any

import jax.numpy as jnp

from scanflow._compat.numpyro_internals import funsor_axis_name
from scanflow._ir.flat import Flat, as_array
from scanflow._ir.trees import (
    can_broadcast,
    extend_to,
    fits,
    leaves_of,
    with_rank,
    without_trailing_ones,
)
from scanflow._sites.record import Site
from scanflow._trace.elements import LinedUp
from scanflow._trace.frame import Frame, current_mode
from scanflow._types import Array, Mask

AMBIGUOUS_REMEDY = (
    "Broadcast or transpose it to have those axes, move it outside, or write the model for one "
    "element and use sf.map."
)


def as_predicate(value: object, what: str) -> Mask:
    if callable(value) or value is None or isinstance(value, (str, tuple, dict)):
        raise TypeError(
            f"{what} must be a boolean or an array of booleans, but got {type(value).__name__}. "
            "Pass the result of a comparison."
        )
    array = as_array(value, what)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"{what} must be boolean or integer, but has dtype {array.dtype}. Write a comparison, "
            "such as `x > 0`, and fill in any gaps."
        )
    return array.astype(bool)


def is_enumerated(mask: Mask | None) -> bool:
    """Whether `mask` has axes along which NumPyro enumerates a variable."""
    if mask is None or mask.size == 1 or (mode := current_mode()).enum is None:
        return False
    dims = range(-mask.ndim, -mode.plate_rank)
    return any(mask.shape[dim] > 1 and funsor_axis_name(dim) for dim in dims)


def common_shape(first: tuple, second: tuple, what: str) -> tuple:
    """Return the broadcast shape of two predicates, or raise if their axes do not correspond."""
    ranks_agree = not first or not second or len(first) == len(second) or current_mode().enum
    if ranks_agree and can_broadcast(first, second):
        return jnp.broadcast_shapes(first, second)
    raise ValueError(
        f"{what} has shape {second}, which does not fit the shape {first} of the predicates before "
        "it. Element-wise predicates need the same axes; reshape one of them."
    )


def for_site(mask: Mask, batch_shape: tuple, plate_dims: frozenset[int], name: str) -> Mask:
    """Return `mask`, after checking that it lines up unambiguously with a site's batch axes."""
    if mask.size == 1:
        return mask.reshape(())
    if is_enumerated(mask):
        return mask
    undeclared = [
        d for d in range(-len(batch_shape), 0) if d not in plate_dims and batch_shape[d] > 1
    ]
    if not fits(mask.shape, batch_shape) and mask.shape == batch_shape[: mask.ndim]:
        padded = mask.shape + (1,) * (len(batch_shape) - mask.ndim)
        raise ValueError(
            f"site '{name}' has batch shape {batch_shape}, and an element-wise predicate lines up "
            f"with its last axes, but has shape {mask.shape}. Reshape the predicate to {padded}, "
            "or make the other axes an event with `.to_event()`, or use sf.map."
        )
    if not fits(mask.shape, batch_shape):
        raise ValueError(
            f"site '{name}' has batch shape {batch_shape}, without the axes of the element-wise "
            f"predicate of shape {mask.shape}, so it is ambiguous which elements reach it. "
            + AMBIGUOUS_REMEDY
        )
    if undeclared and -undeclared[0] > mask.ndim and current_mode().enum is None:
        raise ValueError(
            f"site '{name}' has batch shape {batch_shape}, but the element-wise predicate has "
            f"shape {mask.shape}. It needs one axis for each batch axis that no plate declares, as "
            "(N, 1) has for (N, D). Add axes to the predicate, or use plates, `.to_event()` or "
            "sf.map."
        )
    return mask


def leading_part(mask: Mask) -> Mask:
    """Drop the trailing axes of size 1 from `mask`."""
    return mask.reshape(without_trailing_ones(mask.shape))


def for_leaf(mask: Mask, shape: tuple) -> Mask | None:
    """Reshape `mask` to match the leading axes of an array, or return None if it lacks them."""
    if is_enumerated(mask):
        return extend_to(mask, mask.ndim + _event_rank(mask, shape))
    mask = leading_part(mask)
    if mask.ndim > len(shape) or not fits(mask.shape, shape[: mask.ndim]):
        return None
    return extend_to(mask, len(shape)) if mask.ndim else mask


def line_up(
    frame: Frame, mask: Mask | None, leaf: Array, path: str | None, old: Any = None, skip: int = 0
) -> None:
    """Record where the axes of an element-wise mask lie in `leaf`: after its first `skip` axes."""
    if mask is not None and mask.size > 1:
        has_axes = not is_enumerated(mask) and for_leaf(mask, leaf.shape[skip:]) is not None
        frame.lined_up.append(LinedUp(leaf, skip if has_axes else None, mask.shape, path, old))


def line_up_all(frame: Frame, mask: Mask | None, tree: Flat) -> None:
    for leaf, path in zip(tree.leaves, tree.layout.paths, strict=True):
        line_up(frame, mask, leaf, path)


def line_up_site(frame: Frame, mask: Mask | None, site: Site, gaps: int | None = None) -> None:
    """Like `line_up`, for the arrays of a site.

    A sample site's parameters need no record of their own, since they are upstream of its density.
    """
    if not site.spec.is_sample:
        for leaf in leaves_of(site.value):
            line_up(frame, mask, leaf, f"site '{site.spec.name}'", skip=site.spec.time_rank)
    elif mask is not None and mask.size > 1:
        offset = None if is_enumerated(mask) else site.batch_rank - mask.ndim
        scales = [with_rank(scale, site.batch_rank) for scale in leaves_of(site.scale)]
        for array in leaves_of((site.value, site.log_prob, scales)):
            frame.lined_up.append(LinedUp(array, offset, mask.shape, gaps=gaps))


def _event_rank(mask: Mask, shape: tuple) -> int:
    """Return the fewest trailing axes to drop from `shape` so that it broadcasts with `mask`.

    Enumerated axes are counted from the right, so such a mask cannot line up with the leading axes.
    """
    for rank in range(len(shape)):
        if can_broadcast(shape[: len(shape) - rank], mask.shape):
            return rank
    return len(shape)
