"""Unrolling the short axes of array code, so that XLA sees only operations on long arrays.

This is scalar replacement with constant folding. A chain has small matrices for every step and
member, which are mostly zeros and ones, and are often sliced, concatenated and transposed. XLA runs
that some twenty times slower than the same arithmetic on separate entries.

An axis is *short* if it has at most `longest` entries. An array is split into *cells*, one for each
index along its short axes. So x of shape `(2, T)` becomes two cells of shape `(T,)`, and

    (A[:, :, None] * x).sum(1)    with the known matrix A = [[1, 1], [0, 1]]

becomes the cells `x0 + x1` and `x1`. Slicing, concatenating or transposing along short axes only
rearranges cells. Repeated element-wise operations are computed once. For a node with no rule, the
cells are stacked into whole arrays, and its results are split again.

A product with a known zero is folded to zero, even if the other factor is infinite or NaN.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.concrete import bind_now, runs_in_numpy
from scanflow._ir.graph import Graph, Node, Var, ancestry, interpret, stage
from scanflow._ir.traits import Trait
from scanflow._ir.trees import Template
from scanflow._types import Array, Shape, Tensor

T = TypeVar("T")
_is_unrolling = ContextVar("is_unrolling", default=False)


class _Cells(NamedTuple):
    """An array of shape `shape`, split along its short axes.

    Each cell has only the long axes, at full size or with size 1 to broadcast. A cell that is
    constant along all of them may be a scalar, and it counts as known if it is a NumPy scalar.
    """

    cells: np.ndarray  # of objects, with size 1 along the long axes
    shape: Shape

    @property
    def long(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size != self.cells.shape[axis]]

    def full(self, cell: Tensor) -> Array:
        """A cell, broadcast to the full size of the long axes."""
        return jnp.broadcast_to(cell, [self.shape[axis] for axis in self.long])

    def whole(self) -> Array:
        """Stack the cells into an ordinary array."""
        if self.cells.size == 1 and len(self.long) == len(self.shape):
            return self.full(self.cells.flat[0])
        short = [size for axis, size in enumerate(self.shape) if axis not in self.long]
        array = jnp.stack(list(map(self.full, self.cells.flat)))
        array = array.reshape(*short, *array.shape[1:])
        return jnp.moveaxis(array, range(len(short), array.ndim), self.long)


def _each(fn: Callable[..., object], *cells: np.ndarray) -> np.ndarray:
    """Apply `fn` cell by cell to object arrays, which are broadcast together."""
    cells = np.broadcast_arrays(*cells)
    result = np.empty(cells[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = fn(*(x[index] for x in cells))
    return result


def _is(cell: Tensor, number: int) -> bool:
    return isinstance(cell, np.generic) and cell == number


def is_unrolling() -> bool:
    """Whether the code being traced will be unrolled.

    Such code should write a matrix product as a sum of products, since `dot_general` is not
    unrolled.
    """
    return _is_unrolling.get()


def unrolled(fn: Callable[[], T], longest: int) -> T:
    """`fn()`, with every axis of up to `longest` entries unrolled."""
    token = _is_unrolling.set(True)
    try:
        graph, result = stage(fn)
    finally:
        _is_unrolling.reset(token)
    template, targets = Template.split(result, Var)
    return template.fill([x.whole() for x in _Unrolling(longest).run(graph, {}, targets)])


class _Unrolling:
    """Interprets a graph on `_Cells`."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._done: dict[tuple, tuple[Sequence[Tensor], Tensor]] = {}

    def _grid(self, shape: Shape) -> Shape:
        """The shape of the array of cells for a value of this shape."""
        return tuple(size if 0 < size <= self._longest else 1 for size in shape)

    def _split(self, value: Any, var: Var) -> _Cells:
        grid = self._grid(var.shape)
        value = value if isinstance(value, jax.Array) else np.asarray(value, var.dtype)
        cells = np.empty(grid, object)
        for index in np.ndindex(grid):
            place = [
                i if n == size else slice(None)
                for i, n, size in zip(index, grid, var.shape, strict=True)
            ]
            cells[index] = value[tuple(place)] if place or isinstance(value, np.ndarray) else value
        return _Cells(cells, var.shape)

    def run(self, graph: Graph, given: dict[Var, _Cells], targets: Sequence[Var]) -> list[_Cells]:
        def rule(node: Node, inputs: list[_Cells]) -> list[_Cells]:
            if results := self._apply(node, inputs):
                return results
            return list(map(self._split, node.bind([x.whole() for x in inputs]), node.outputs))

        nodes, sources = ancestry(targets, given)
        known = {var: self._split(graph.constants[var], var) for var in sources if var not in given}
        env = interpret(nodes, given | known, rule)
        return [env[var] for var in targets]

    def _apply(self, node: Node, inputs: list[_Cells]) -> list[_Cells] | None:
        """A node's outputs as cells, or None if it must be run on whole arrays."""
        params, shape = node.eqn.params, node.outputs[0].shape
        if node.name == "scan":
            return self._scan(node, inputs)
        if len(node.outputs) > 1 or not inputs or 0 in shape or params.get("out_dtype"):
            return None
        first, cells = inputs[0], None
        if node.has(Trait.ELEMENTWISE) or node.has(Trait.PASSES_ON):
            # An operand of size 1 along a long axis does not have that axis yet.
            parts = (self._moved(x, dict(enumerate(range(len(x.shape)))), shape) for x in inputs)
            cells = _each(lambda *operands: self._number(node, operands), *parts)
        elif node.name == "broadcast_in_dim":
            cells = self._moved(first, dict(enumerate(params["broadcast_dimensions"])), shape)
        elif node.name == "transpose":
            places = {old: new for new, old in enumerate(params["permutation"])}
            cells = self._moved(first, places, shape)
        elif node.name == "squeeze" or (node.name == "reshape" and not params["dimensions"]):
            before, after = (
                [i for i, size in enumerate(x) if size != 1] for x in (first.shape, shape)
            )
            if [first.shape[i] for i in before] == [shape[i] for i in after]:
                cells = self._moved(first, dict(zip(before, after, strict=True)), shape)
        elif node.name == "concatenate" and 0 < shape[params["dimension"]] <= self._longest:
            cells = np.concatenate(
                [x.cells for x in inputs if 0 not in x.shape], params["dimension"]
            )
        elif node.name == "stack" and len(inputs) <= self._longest:
            cells = np.stack([x.cells for x in inputs], params["axis"])
        elif node.name == "pad" and self._grid(shape) != first.cells.shape:
            cells = _padded(first, inputs[1].cells[()], params["padding_config"], self._grid(shape))
        elif node.name == "slice" and not params["strides"]:
            cells = self._sliced(first, params["start_indices"], params["limit_indices"], shape)
        elif node.name == "reduce_sum":
            cells = _summed(first, params["axes"])
        return None if cells is None else [_Cells(np.broadcast_to(cells, self._grid(shape)), shape)]

    def _number(self, node: Node, operands: Sequence[Tensor]) -> Tensor:
        """Apply an element-wise node to one cell of each operand, folding known numbers."""
        name, (first, *rest) = node.name, operands
        if runs_in_numpy(node) and all(isinstance(x, np.generic) for x in operands):
            return bind_now(node, operands)[0][()]
        if name == "select_n" and isinstance(first, np.generic):
            return rest[int(first)]
        if name == "select_n" and (all(x is rest[0] for x in rest) or all(_is(x, 0) for x in rest)):
            return rest[0]
        if name in ("add", "add_any", "mul") and isinstance(first, np.generic):
            first, rest = rest[0], [first]
        if name == "mul" and _is(rest[0], 0):
            return rest[0]
        is_unchanged = _is(rest[0], int(name in ("mul", "div"))) if rest else False
        if name in ("add", "add_any", "sub", "mul", "div") and is_unchanged:
            return first
        if (name == "div" and _is(first, 0)) or (name == "gate" and isinstance(first, np.generic)):
            return first
        key = (
            name,
            node.outputs[0].dtype,
            str(node.eqn.params),
            *(x if isinstance(x, np.generic) else id(x) for x in operands),
        )
        if key not in self._done:
            arrays = operands if name == "gate" else jnp.broadcast_arrays(*operands)
            self._done[key] = operands, node.bind(arrays)[0]
        return self._done[key][1]

    def _moved(self, value: _Cells, places: dict[int, int], shape: Shape) -> np.ndarray:
        """The cells of `value` after each axis i has moved to the axis `places[i]` of `shape`.

        An axis that is missing from `places` must have size 1, and is dropped.
        """
        order = sorted(places, key=places.__getitem__)
        sizes = {places[axis]: value.cells.shape[axis] for axis in order}
        rest = [axis for axis in range(len(value.shape)) if axis not in places]
        cells = value.cells.transpose(*order, *rest) if value.shape else value.cells
        long = [axis for axis, size in enumerate(shape) if size != self._grid(shape)[axis]]
        targets = [long.index(places[axis]) for axis in value.long]

        def transposed(cell: Tensor) -> Tensor:
            if not np.ndim(cell) or targets == list(range(len(long))):
                return cell
            expanded = jnp.expand_dims(cell, range(len(targets), len(long)))
            return jnp.moveaxis(expanded, range(len(targets)), targets)

        return _each(transposed, cells.reshape([sizes.get(axis, 1) for axis in range(len(shape))]))

    def _sliced(
        self, value: _Cells, starts: Shape, stops: Shape, shape: Shape
    ) -> np.ndarray | None:
        """The cells of a slice, or None if the slice would make a long axis short."""
        if any(shape[axis] <= self._longest for axis in value.long):
            return None
        parts = list(map(slice, starts, stops))
        cells = value.cells[
            tuple(slice(None) if i in value.long else x for i, x in enumerate(parts))
        ]

        def cut(cell: Tensor) -> Tensor:
            own = zip(value.long, np.shape(cell), strict=False)
            index = tuple(parts[axis] if size > 1 else slice(None) for axis, size in own)
            return cell[index] if np.ndim(cell) else cell

        is_whole = all(shape[axis] == value.shape[axis] for axis in value.long)
        return cells if is_whole else _each(cut, cells)

    def _scan(self, node: Node, inputs: list[_Cells]) -> list[_Cells] | None:
        """Run a long scan with an unrolled body, and with each cell as an array of its own."""
        params, (held, carried) = node.eqn.params, jax_internals.scan_layout(node.eqn)
        if params["length"] <= self._longest:
            return None
        body, series = Graph(params["jaxpr"]), inputs[held + carried :]

        def varies(cell: Tensor) -> bool:
            return np.shape(cell)[:1] > (1,)

        def like(value: _Cells, cells: Sequence[Tensor]) -> _Cells:
            parts = iter(cells)
            return value._replace(cells=_each(lambda _: next(parts), value.cells))

        def step(carry: list[list[Array]], rows: list[Array]) -> tuple[list, list]:
            parts = iter(rows)

            def row_of(cell: Tensor) -> Tensor:
                return next(parts) if varies(cell) else cell[0] if np.ndim(cell) else cell

            given = [*inputs[:held], *map(like, inputs[held:], carry)]
            given += [_Cells(_each(row_of, x.cells)[0, ...], x.shape[1:]) for x in series]
            results = _Unrolling(self._longest).run(
                body, dict(zip(body.inputs, given, strict=True)), body.outputs
            )
            arrays = [list(map(x.full, x.cells.flat)) for x in results]
            return arrays[:carried], arrays[carried:]

        start = [list(map(x.full, x.cells.flat)) for x in inputs[held : held + carried]]
        rows = [jnp.asarray(cell) for x in series for cell in x.cells.flat if varies(cell)]
        last, stacks = lax.scan(step, start, rows, params["length"], params["reverse"])
        blanks = [
            _Cells(np.empty(self._grid(var.shape), object), var.shape) for var in node.outputs
        ]
        return list(map(like, blanks, [*last, *stacks]))


def _padded(
    value: _Cells, filler: Tensor, widths: Sequence[tuple], grid: Shape
) -> np.ndarray | None:
    """The cells of a `pad`, or None unless it only adds entries at the ends of short axes."""
    only_extends = all(low >= 0 and high >= 0 and not interior for low, high, interior in widths)
    if not only_extends or any(any(widths[axis]) for axis in value.long):
        return None
    axes = list(zip(value.cells.shape, widths, strict=True))
    if tuple(low + size + high for size, (low, high, _) in axes) != grid:
        return None
    cells = _each(lambda _: filler, np.empty(grid, object))
    cells[tuple(slice(low, low + size) for size, (low, _, _) in axes)] = value.cells
    return cells


def _summed(value: _Cells, axes: Sequence[int]) -> np.ndarray:
    """The cells of a sum over `axes`. Cells that are known to be zero are skipped."""
    long = [i for i, axis in enumerate(value.long) if axis in axes]
    kept = [axis for axis in range(len(value.shape)) if axis not in axes]
    groups = value.cells.transpose(*kept, *axes).reshape(*(value.cells.shape[i] for i in kept), -1)
    cells = np.empty(groups.shape[:-1], object)
    for index in np.ndindex(cells.shape):
        terms = [x for x in groups[index] if not _is(x, 0)] or [groups[index][0]]
        total = reduce(lambda a, b: a + b, terms)
        cells[index] = value.full(total).sum(long) if long and not _is(total, 0) else total
    return cells
