"""Row writes that a loop or a branch can postpone, so that they cost a row, not an array."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from scanflow._regions.frame import FRAMES, Frame
from scanflow._staging.guards import Reach


class Writes(NamedTuple):
    """Rows and where they go. No two go to one place, and one out of range goes nowhere."""

    indices: Any
    rows: Any

    def only_if(self, mask: Any) -> "Writes":
        if mask is None:
            return self
        return self._replace(indices=jnp.where(mask.any(), self.indices, jnp.iinfo("int32").max))


def write_rows(array: Any, writes: Writes) -> Any:
    if not len(array):
        return array
    indices = writes.indices.ravel()
    rows = writes.rows.reshape(indices.shape + array.shape[1:])
    result = array.at[indices].set(
        rows, mode="drop", unique_indices=True, wrap_negative_indices=False
    )
    if FRAMES:
        FRAMES[-1].writes[id(result)] = result, array, indices, rows
    return result


def peel_writes(frame: Frame, array: Any, reach: Reach) -> tuple[Any, Writes | None]:
    """The array from which `array` was made in `frame` by writing rows alone, and those writes."""
    chain = []
    while id(array) in frame.writes and np.size(reach.mask) == 1:
        _, array, *write = frame.writes[id(array)]
        chain.append(write)
    if not chain:
        return array, None
    writes = Writes(*map(jnp.concatenate, zip(*chain, strict=True)))
    return array, reach.guard(writes).only_if(reach.mask)
