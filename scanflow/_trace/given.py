"""Taking one step's row of a value, mask or scale that a handler outside a loop supplies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._ir.trees import can_broadcast, fits, padded
from scanflow._trace.frame import Frame, both
from scanflow._types import Array, Tensor


class StepValue(NamedTuple):
    """One step of a supplied value.

    `applies` says whether a series that is shorter than its loop reaches this step. It is None if
    the value covers every step.
    """

    value: Any
    applies: Any = None


def step_value(value: Tensor, step_shape: tuple, loops: Sequence[Frame], name: str) -> StepValue:
    """Return this step's part of a value that a handler supplies for the site `name`.

    Leading axes beyond `step_shape` are time axes, and belong to the innermost of `loops`. A value
    without them is used at every step. A series may be shorter than its loop, but not longer.
    """
    if isinstance(value, (list, tuple)):
        value = np.asarray(value)
    shape = np.shape(value)
    time_rank = min(max(len(shape) - len(step_shape), 0), len(loops))
    loops = loops[len(loops) - time_rank :]
    lengths = tuple(loop.context.length or 0 for loop in loops)
    if any(given > length for given, length in zip(shape, lengths, strict=False)):
        raise ValueError(
            f"site '{name}': a given series can be as long as its loop or shorter, but this one "
            f"has shape {shape} and {loops[0].context.primitive} has length "
            f"{' by '.join(map(str, lengths))}. Shorten the series or run a longer loop; if it "
            "holds many draws, pick one or use sf.Posterior."
        )
    if not can_broadcast(shape[time_rank:], step_shape):
        raise ValueError(
            f"site '{name}': a given value is a series with time first, or one step's value, but "
            f"this one has shape {shape} and one step of the site has shape {step_shape}. "
            "Transpose or reshape it."
        )
    applies = None
    for loop, given, length in zip(loops, shape, lengths, strict=False):
        if given < length:
            applies = both(applies, loop.index < given)
    return StepValue(_row(value, loops, lengths), applies)


def _row(series: Any, loops: Sequence[Frame], lengths: tuple[int, ...]) -> Any:
    """Pad `series` with zeros to `lengths`, and return its row for the current step of `loops`.

    A series from outside becomes a scanned input, since indexing it would cost O(T) per step in the
    gradient.
    """
    if not loops:
        return series
    shape = lengths + series.shape[len(lengths) :]
    if loops[0].owns(series):  # the handler computed it in this very step
        row = padded(series, shape)
        for loop in loops:
            row = lax.dynamic_index_in_dim(row, loop.index, keepdims=False)
        return row
    with loops[0].context.outside():
        # `step_of` recognises a series by its identity, so one of full length is left as it is.
        row = series if series.shape == shape else padded(series, shape)
    for loop in loops:
        row = loop.step_of(row if isinstance(row, jax.Array) else np.asarray(row))
    return row


def step_weight(
    weight: Array, batch_shape: tuple, loops: Sequence[Frame], name: str, what: str
) -> Any:
    """Return this step's part of an outer mask or scale.

    It may have time axes, but may not enlarge the site's batch shape.
    """
    shape = np.shape(weight)
    time_rank = max(len(shape) - len(batch_shape), 0)
    along = loops[max(len(loops) - time_rank, 0) :] if time_rank else ()
    lengths = tuple(loop.context.length or 0 for loop in along)
    if len(along) < time_rank or not fits(shape, lengths + batch_shape):
        whole = tuple(loop.context.length for loop in loops) + batch_shape
        raise ValueError(
            f"site '{name}': a {what} outside {loops[0].context.primitive} must fit one step's "
            f"batch shape {batch_shape}, or run along time with shape {whole}, but it has shape "
            f"{shape} and would enlarge the site. Reshape the {what}, or move it into the step."
        )
    if shape[:time_rank] != lengths:
        with along[0].context.outside():
            weight = jnp.broadcast_to(weight, lengths + shape[time_rank:])
    return _row(weight, along, lengths)
