"""A dataflow analysis that proves that the members of a plate do not depend on each other.

The fact of a value is an integer array of the same shape. For each element it holds the index of
the one member that the element depends on, its *owner*. It holds `NOBODY` if there is no such
member, and `MIXED` if there may be several. For x with one element for each of three members:

    x               [0, 1, 2]
    exp(x)[::-1]    [2, 1, 0]
    x + x[::-1]     [MIXED, 1, MIXED]
    x.sum()         MIXED

The analysis is conservative. If an operation has no rule, every element of its result is taken to
depend on every element of its inputs.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.analysis import Analysis
from scanflow._ir.concrete import constant_value, move
from scanflow._ir.graph import Graph, Node, Var
from scanflow._ir.traits import Trait
from scanflow._types import Shape

NOBODY, MIXED = -1, -2
_BEYOND = np.iinfo("int32").max
Owners = np.ndarray


def members(shape: Shape) -> Owners:
    """The owners of an array with one element for each member."""
    return np.arange(np.prod(shape, dtype=int), dtype="int32").reshape(shape)


def agrees(owners: Owners | None, expected: Owners) -> bool:
    """Whether every element depends on its `expected` member only, or on none."""
    return owners is None or bool(np.all((owners == NOBODY) | (owners == expected)))


def _join(first: Owners, second: Owners) -> Owners:
    """The owners of an element-wise combination of two arrays."""
    is_one = (second == NOBODY) | (first == second)
    return np.where(first == NOBODY, second, np.where(is_one, first, MIXED)).astype("int32")


def _from_extremes(low: Owners, high: Owners) -> Owners:
    """The owner of each group of elements, from the least and the greatest owner in the group."""
    return np.where(low == _BEYOND, NOBODY, np.where(low == high, low, MIXED)).astype("int32")


def along(owners: Owners, axes: Iterable[int]) -> Owners:
    """The owners of sums over `axes`, which stay with size 1."""
    axes = tuple(axes)
    low = np.where(owners == NOBODY, _BEYOND, owners).min(axes, keepdims=True, initial=_BEYOND)
    return _from_extremes(low, owners.max(axes, keepdims=True, initial=NOBODY))


def _spread(owners: Owners, axes: Iterable[int]) -> Owners:
    """The owners if every element may read all the others along `axes`."""
    return np.broadcast_to(along(owners, axes), owners.shape)


def _overall(owners: Owners) -> Owners:
    return along(owners.ravel(), [0])[0]


class Independence(Analysis[Owners]):
    """The analysis whose fact is the owner of each element."""

    def __init__(self) -> None:
        self.culprit: Node | None = None  # the first node that mixed members

    def join(self, first: Owners, second: Owners) -> Owners:
        return _join(first, second)

    def steered(self, node: Node, predicate: Owners, output: Var) -> Owners:
        # A `while` under `vmap` has a predicate for each lane, along the leading axes.
        lanes = predicate.reshape(predicate.shape + (1,) * (len(output.shape) - predicate.ndim))
        return np.broadcast_to(lanes, output.shape)

    def over_steps(self, fact: Owners) -> Owners:
        return along(fact, [0])[0]

    def at_every_step(self, fact: Owners, stacked: Var) -> Owners:
        return np.broadcast_to(fact, stacked.shape)

    def transfer(self, graph: Graph, node: Node, facts: list[Owners | None]) -> list[Owners | None]:
        inputs = [
            np.broadcast_to(np.int32(NOBODY), var.shape) if fact is None else fact
            for var, fact in zip(node.inputs, facts, strict=True)
        ]
        found = _follow(graph, node, inputs)
        if found is None:
            found = [reduce(_join, map(_overall, inputs))] * len(node.outputs)
        if self.culprit is None and any((x == MIXED).any() for x in found):
            self.culprit = node
        return [np.broadcast_to(x, v.shape) for x, v in zip(found, node.outputs, strict=True)]


def _follow(graph: Graph, node: Node, inputs: list[Owners]) -> Sequence[Owners] | None:
    """The owners of a node's outputs, up to broadcasting, or None if no rule covers the node."""
    params, count = node.eqn.params, len(node.outputs)
    if node.has(Trait.ELEMENTWISE):
        return [reduce(_join, inputs)] * count
    if node.has(Trait.REDUCES):
        return [along(inputs[0], params["axes"]).squeeze(tuple(params["axes"]))]
    if node.has(Trait.SWEEPS):
        axis = params["axis" if "axis" in params else "dimension"]
        return [_spread(reduce(_join, inputs), [axis])] * count
    if node.has(Trait.MATRIX):
        shape = inputs[0].shape[:-2]
        batch = reduce(_join, (along(x, range(len(shape), x.ndim)).reshape(shape) for x in inputs))
        return [
            batch.reshape(batch.shape + (1,) * (len(v.shape) - batch.ndim)) for v in node.outputs
        ]
    if node.name == "dot_general":
        return [_product(inputs, params["dimension_numbers"])]
    if node.name == "gather":
        return [_gather(graph, node, inputs[0], inputs[1])]
    indices = {var: constant_value(graph, var) for var in node.index_operands}
    known = {var: index for var, index in indices.items() if index is not None}
    if node.has(Trait.MOVES) and len(known) == len(indices):
        return move(node, known, dict(zip(node.inputs, inputs, strict=True)))
    if node.name.startswith("scatter"):
        return [_scatter(graph, node, *inputs)]
    if node.name in ("dynamic_slice", "dynamic_update_slice"):
        return [_window(node, inputs)]
    return None


def _product(inputs: list[Owners], dimensions: tuple) -> Owners:
    """The owners of the result of a `dot_general`."""
    sides = []
    for owners, contracted, batch in zip(inputs, *dimensions, strict=True):
        free = [axis for axis in range(owners.ndim) if axis not in (*contracted, *batch)]
        summed = along(owners, contracted).transpose(*batch, *free, *contracted)
        sides.append(summed.reshape(summed.shape[: len(batch) + len(free)]))
    (left, right), rank = sides, len(dimensions[1][0])
    right = np.expand_dims(right, tuple(range(rank, left.ndim)))
    return _join(left.reshape(left.shape + (1,) * (right.ndim - left.ndim)), right)


def _window(node: Node, inputs: list[Owners]) -> Owners:
    """The owners of the result of a dynamic slice or update whose start is unknown.

    The window may lie anywhere along the axes on which it is shorter than the array.
    """
    is_read = node.name == "dynamic_slice"
    shape = node.outputs[0].shape if is_read else inputs[1].shape
    cut = [axis for axis, size in enumerate(shape) if size != inputs[0].shape[axis]]
    data = along(inputs[0], cut) if is_read else _join(inputs[0], along(inputs[1], cut))
    return reduce(_join, inputs[1 if is_read else 2 :], data)


def _known_columns(graph: Graph, index: Var) -> tuple[np.ndarray, list[int]]:
    """The known part of an index array, and the positions of its unknown columns.

    Unknown columns are filled with zeros. In `x[arange(n), z]`, column 0 is known and column 1 is
    not.
    """
    node, parts = index.node, [index]
    if node and node.name == "concatenate" and node.eqn.params["dimension"] == len(index.shape) - 1:
        parts = node.inputs
    columns, unknown = [], []
    for part in parts:
        value = constant_value(graph, part)
        unknown += [value is None] * part.shape[-1]
        columns.append(np.zeros(part.shape, part.dtype) if value is None else value)
    return np.concatenate(columns, -1), [i for i, is_unknown in enumerate(unknown) if is_unknown]


def _by_index(owners: Owners, window_axes: Sequence[int]) -> Owners:
    """The owner of each index vector of a gather or a scatter, with size 1 on `window_axes`."""
    return np.expand_dims(along(owners, [-1])[..., 0], tuple(window_axes))


def _gather(graph: Graph, node: Node, table: Owners, index: Owners) -> Owners:
    """The owners of a gather's result. An unknown index may read anywhere along its axis."""
    numbers = node.eqn.params["dimension_numbers"]
    chooser = _by_index(index, numbers.offset_dims)
    if (table == NOBODY).all():
        return chooser
    indices, unknown = _known_columns(graph, node.inputs[1])
    table = _spread(table, [numbers.start_index_map[column] for column in unknown])
    with jax_internals.right_now():
        read = lax.gather(table, indices, numbers, node.eqn.params["slice_sizes"], mode="clip")
    return _join(np.asarray(read), chooser)


def _scatter(graph: Graph, node: Node, target: Owners, index: Owners, updates: Owners) -> Owners:
    """The owners of a scatter's result. An unknown index may write anywhere along its axis."""
    numbers = node.eqn.params["dimension_numbers"]
    updates = _join(updates, _by_index(index, numbers.update_window_dims))
    indices, unknown = _known_columns(graph, node.inputs[1])
    blank = np.full(target.shape, _BEYOND, "int32")
    with jax_internals.right_now():
        owned, mode = np.where(updates == NOBODY, _BEYOND, updates), node.eqn.params["mode"]
        low = lax.scatter_min(blank, indices, owned, numbers, mode=mode)
        high = lax.scatter_max(-blank, indices, updates, numbers, mode=mode)
    written = _from_extremes(np.asarray(low), np.asarray(high))
    return _join(
        target, _spread(written, [numbers.scatter_dims_to_operand_dims[i] for i in unknown])
    )
