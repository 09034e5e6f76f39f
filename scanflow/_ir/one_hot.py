"""Reading and writing one place of a small array by a one-hot mask, in the place of an index.

Under `vmap`, `q[i]` is a gather and `q.at[i].add(x)` a scatter. XLA runs those one element at a
time, and fuses nothing into a scatter or into the gradient of a gather. With `hot = arange(n) == i`
they are `where(hot, q, 0).sum()` and `where(hot, q + x, q)`, which it vectorises. The other places
are masked and never multiplied, so a NaN among them stays where it is. A zero that is read loses
its sign.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._ir.graph import Node
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_explicitly_sharded, zero_unless
from scanflow._tuning import tuning
from scanflow._types import Array, Mask, Shape

_WRITES = {
    "dynamic_update_slice": lambda _, new: new,
    "scatter": lambda _, new: new,
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
}


class _Place(NamedTuple):
    """The part of an array that a node reads or writes."""

    starts: dict[int, Array]  # by axis
    window: Shape
    drops: bool  # whether an index out of bounds is dropped, rather than clipped
    update: Array | None


def by_one_hot(node: Node, inputs: Sequence[Array]) -> list[Array] | None:
    """The node's result, or None unless it indexes a single place among a few."""
    if not node.index_operands or node.name == "select_n" or not node.has(Trait.LINEAR):
        return None
    operand, result = node.inputs[0], node.outputs[0]
    is_number = jnp.issubdtype(operand.dtype, jnp.number) and operand.size
    is_sharded = any(is_explicitly_sharded(var.aval) for var in node.inputs)
    if not is_number or is_sharded or (place := _place(node, inputs)) is None:
        return None
    axes = [i for i, size in enumerate(operand.shape) if place.window[i] != size]
    is_single = all(place.window[i] == 1 and i in place.starts for i in axes)
    if not is_single or not 1 < math.prod(operand.shape[i] for i in axes) <= tuning().small_array:
        return None
    hot, array = _hot(operand.shape, place), jnp.asarray(inputs[0], operand.dtype)
    if place.update is not None:
        new = jnp.broadcast_to(jnp.reshape(place.update, place.window), operand.shape)
        return [jnp.where(hot, _WRITES[node.name](array, new.astype(array.dtype)), array)]
    value = zero_unless(hot, array).sum(axes, dtype=array.dtype).reshape(result.shape)
    if place.drops:
        value = jnp.where(hot.any(), value, np.array(node.eqn.params["fill_value"], value.dtype))
    return [value]


def _place(node: Node, inputs: Sequence[Array]) -> _Place | None:
    """Return the place that the node indexes, or None if a gather or a scatter has several."""
    params, modes = node.eqn.params, lax.GatherScatterMode
    if node.name == "dynamic_slice":
        return _Place(dict(enumerate(inputs[1:])), params["slice_sizes"], False, None)
    if node.name == "dynamic_update_slice":
        return _Place(dict(enumerate(inputs[2:])), node.inputs[1].shape, False, inputs[1])
    numbers, is_read = params["dimension_numbers"], node.name == "gather"
    axes = numbers.start_index_map if is_read else numbers.scatter_dims_to_operand_dims
    if not axes or node.inputs[1].size != len(axes):
        return None
    starts = dict(zip(axes, jnp.ravel(inputs[1]), strict=True))
    if is_read:
        return _Place(starts, params["slice_sizes"], params["mode"] == modes.FILL_OR_DROP, None)
    sizes = iter(node.inputs[2].shape[i] for i in numbers.update_window_dims)
    single = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    window = tuple(1 if i in single else next(sizes) for i in range(len(node.inputs[0].shape)))
    return _Place(starts, window, params["mode"] != modes.CLIP, inputs[2])


def _hot(shape: Shape, place: _Place) -> Mask:
    masks = []
    for axis, start in place.starts.items():
        last = shape[axis] - place.window[axis]
        indices = np.arange(last + 1).reshape(-1, *[1] * (len(shape) - axis - 1))
        if place.drops or last:
            masks.append(indices == (start if place.drops else jnp.clip(start, 0, last)))
    return reduce(jnp.logical_and, masks)
