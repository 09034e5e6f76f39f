"""Row writes that a loop or a branch can postpone, so that they cost a row, not an array."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from scanflow._predication.guards import PathCondition
from scanflow._trace.frame import FRAMES, Frame
from scanflow._types import Array, Mask


class Writes(NamedTuple):
    """Rows and where they go. No two go to one place, and one out of range goes nowhere."""

    indices: Array
    rows: Array
    # Zeros must mean no write, since they are what a step or a block that is skipped gives.
    is_made: Mask


def write_rows(array: Array, writes: Writes) -> Array:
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
    """The array from which `array` was made in `frame` by writing rows alone, and those writes."""
    chain = []
    while id(array) in frame.writes and (condition.mask is None or condition.mask.size == 1):
        _, array, *write = frame.writes[id(array)]
        chain.append(write)
    if not chain:
        return array, None
    indices, rows = condition.guard(list(map(jnp.concatenate, zip(*chain, strict=True))))
    is_made = True if condition.mask is None else condition.mask.reshape(())
    return array, Writes(indices, rows, jnp.broadcast_to(is_made, indices.shape))
