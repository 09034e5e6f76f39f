"""Tracking writes to the rows of an array, so that a loop or a branch can postpone them.

Masking a write as `where(live, new, old)` touches the whole array. If `new` is known to be `old`
with a few rows written, it is enough to mask those writes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from scanflow._predication.guards import PathCondition
from scanflow._trace.frame import FRAMES, Frame
from scanflow._types import Array, Mask


class Writes(NamedTuple):
    """Rows and where to write them. The indices are unique, and any out of range is ignored."""

    indices: Array
    rows: Array
    # Which writes take place. A skipped step or block returns zeros, so those must mean no write.
    is_made: Mask


def write_rows(array: Array, writes: Writes) -> Array:
    """Apply `writes` to `array`, and note them in the current frame for `peel_writes`."""
    if not len(array):
        return array
    indices = jnp.where(writes.is_made, writes.indices, len(array)).ravel()
    rows = writes.rows.reshape(indices.shape + array.shape[1:])
    result = array.at[indices].set(
        rows, mode="drop", unique_indices=True, wrap_negative_indices=False
    )
    if FRAMES:
        FRAMES[-1].writes[id(result)] = result, array, indices, rows
    return result


def peel_writes(frame: Frame, array: Array, condition: PathCondition) -> tuple[Any, Writes | None]:
    """Split `array` into the array that it was made from and the row writes made in `frame`.

    The writes are guarded by `condition`. The result is `(array, None)` if `array` did not come
    from `write_rows`, or if the mask is element-wise.
    """
    made = []
    while id(array) in frame.writes and (condition.mask is None or condition.mask.size == 1):
        _, array, *write = frame.writes[id(array)]
        made.append(write)
    if not made:
        return array, None
    indices, rows = condition.guard(list(map(jnp.concatenate, zip(*made, strict=True))))
    is_made = True if condition.mask is None else condition.mask.reshape(())
    return array, Writes(indices, rows, jnp.broadcast_to(is_made, indices.shape))
