"""Reading and writing one place of a small array by a one-hot mask, in the place of an index.

Under `vmap`, `q[i]` is a gather and `q.at[i].add(x)` a scatter. XLA runs those one element at a
time, and fuses nothing into a scatter or into the gradient of a gather. With `hot = arange(n) == i`
they are `where(hot, q, 0).sum()` and `where(hot, q + x, q)`, which it vectorises. The other places
are masked and never multiplied, so a NaN among them stays where it is.
"""

import math
from collections.abc import Sequence
from functools import reduce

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


def by_one_hot(node: Node, inputs: Sequence[Array]) -> list[Array] | None:
    """The node's result, or None unless it indexes a single place among a few."""
    if not node.index_operands or node.name == "select_n" or not node.has(Trait.LINEAR):
        return None
    (operand, *_), (result,), params = node.inputs, node.outputs, node.eqn.params
    if not jnp.issubdtype(operand.dtype, jnp.number):
        return None
    if any(is_explicitly_sharded(var.aval) for var in node.inputs) or not operand.size:
        return None
    if node.name.startswith("dynamic"):
        is_read = node.name == "dynamic_slice"
        window, update = result.shape if is_read else node.inputs[1].shape, 1
        starts = dict(enumerate(inputs[2 - is_read :]))
    else:
        (axes, window), update = _window(node), 2
        if not axes or node.inputs[1].size != len(axes):
            return None
        starts = dict(zip(axes, jnp.ravel(inputs[1]), strict=True))
    axes = [i for i, size in enumerate(operand.shape) if window[i] != size]
    places = math.prod(operand.shape[i] for i in axes)
    if any(window[i] != 1 or i not in starts for i in axes):
        return None
    if not 1 < places <= tuning().small_array:
        return None
    drops = params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    if node.name.startswith("scatter"):  # XLA drops what is out of bounds, unless it is clipped
        drops = params["mode"] != lax.GatherScatterMode.CLIP
    hot = _hot(operand.shape, window, starts, drops)
    array = jnp.asarray(inputs[0], operand.dtype)
    if node.name in _WRITES:
        new = jnp.broadcast_to(jnp.reshape(inputs[update], window), operand.shape)
        return [jnp.where(hot, _WRITES[node.name](array, new.astype(array.dtype)), array)]
    value = zero_unless(hot, array).sum(axes, dtype=array.dtype).reshape(result.shape)
    return [jnp.where(hot.any(), value, params["fill_value"]) if drops else value]


def _window(node: Node) -> tuple[Sequence[int], Shape]:
    """The axes that a gather or a scatter indexes, and the shape of the part that it touches."""
    numbers = node.eqn.params["dimension_numbers"]
    if node.name == "gather":
        return numbers.start_index_map, node.eqn.params["slice_sizes"]
    sizes = iter(node.inputs[2].shape[i] for i in numbers.update_window_dims)
    single = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    window = tuple(1 if i in single else next(sizes) for i in range(len(node.inputs[0].shape)))
    return numbers.scatter_dims_to_operand_dims, window


def _hot(shape: Shape, window: Shape, starts: dict[int, Array], drops: bool) -> Mask:
    """Where the window lies. If out of bounds, it is dropped with `drops`, and else clipped."""
    masks = []
    for axis, start in starts.items():
        last = shape[axis] - window[axis]
        places = np.arange(last + 1).reshape(-1, *[1] * (len(shape) - axis - 1))
        if drops or last:
            masks.append(places == (start if drops else jnp.clip(start, 0, last)))
    return reduce(jnp.logical_and, masks)
