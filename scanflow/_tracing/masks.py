"""How an element-wise mask lines up with sites, carries and outputs."""

import jax.numpy as jnp
import numpy as np

from scanflow._compat.numpyro_internals import funsor_axis_name
from scanflow._ir.trees import extend_to, fits, without_trailing_ones
from scanflow._tracing.frame import current_mode
from scanflow._types import Mask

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
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"{what} must be boolean or integer, but has dtype {array.dtype}. Write a comparison, "
            "such as `x > 0`."
        )
    return array.astype(bool)


def is_enumerated(mask: Mask | None) -> bool:
    """Whether `mask` has axes along which NumPyro enumerates a variable."""
    if mask is None or mask.size == 1 or (mode := current_mode()).enum is None:
        return False
    dims = range(-mask.ndim, -mode.plate_rank)
    return any(mask.shape[dim] > 1 and funsor_axis_name(dim) for dim in dims)


def common_shape(first: tuple, second: tuple, what: str) -> tuple:
    """The shape of two predicates taken together."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    agree = all(1 in pair or pair[0] == pair[1] for pair in pairs)
    if agree and (not first or not second or len(first) == len(second) or current_mode().enum):
        return jnp.broadcast_shapes(first, second)
    raise ValueError(
        f"{what} has shape {second}, which does not fit the shape {first} of the predicates before "
        "it. Element-wise predicates need the same axes; reshape one of them."
    )


def for_site(mask: Mask, batch_shape: tuple, plate_dims: frozenset[int], name: str) -> Mask:
    """`mask`, checked to line up with a site's batch axes as `handlers.mask` would."""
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
    return mask.reshape(without_trailing_ones(mask.shape))


def for_leaf(mask: Mask, shape: tuple) -> Mask | None:
    """`mask`, lined up with the leading axes of an array; None if the array lacks them."""
    if is_enumerated(mask):
        return extend_to(mask, mask.ndim + _event_rank(mask, shape))
    mask = leading_part(mask)
    if mask.ndim > len(shape) or not fits(mask.shape, shape[: mask.ndim]):
        return None
    return extend_to(mask, len(shape)) if mask.ndim else mask


def _event_rank(mask: Mask, shape: tuple) -> int:
    """Enumerated axes are counted from the right, so find the fewest axes that are not batch."""
    for rank in range(len(shape)):
        pairs = zip(reversed(shape[: len(shape) - rank]), reversed(np.shape(mask)), strict=False)
        if all(1 in pair or pair[0] == pair[1] for pair in pairs):
            return rank
    return len(shape)
