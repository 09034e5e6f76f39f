"""Evaluating nodes on concrete arrays while a function is being traced.

Common primitives run in NumPy, since JAX would compile each one separately. A *move* is a node that
only copies elements of its data, such as a slice or a transpose (`Trait.MOVES`).
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.graph import Graph, Node, Var, ancestry, interpret
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_complex, is_key
from scanflow._types import Tensor

_MOST_OPERATIONS = 64


def _broadcast(x: np.ndarray, *, shape: tuple, broadcast_dimensions: tuple, **_: object) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: np.ndarray, *, start_indices: tuple, limit_indices: tuple, strides: tuple) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dynamic_slice(x: np.ndarray, *starts: np.ndarray, slice_sizes: tuple) -> Tensor:
    first = np.clip(np.array(starts, int), 0, np.subtract(x.shape, slice_sizes))
    return x[tuple(map(slice, first, first + slice_sizes))]


def _ignoring_parameters(fn: Callable) -> Callable:
    return lambda *operands, **_: fn(*operands)


# Only operations on which NumPy and XLA agree to the last bit.
_IN_NUMPY: dict[str, Callable] = {
    name: _ignoring_parameters(getattr(operator, f"__{name}__"))
    for name in "add sub mul neg and or xor eq ne lt le gt ge".split()
} | {
    "not": np.invert,
    "add_any": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "reduce_or": lambda x, axes, **_: np.bitwise_or.reduce(x, axes),
    "reduce_and": lambda x, axes, **_: np.bitwise_and.reduce(x, axes),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "any_live": np.asarray,
}


def runs_in_numpy(node: Node) -> bool:
    """Whether `bind_now` can evaluate the node without JAX."""
    if any(map(is_complex, node.inputs)) or node.eqn.params.get("out_dtype"):
        return False
    if node.name == "convert_element_type":
        return node.inputs[0].dtype.kind in "bi" or is_relabelling(node)
    is_identity = node.name in ("copy", "stop_gradient", "device_put", "stage")
    return node.name in _IN_NUMPY or is_identity


def bind_now(node: Node, inputs: Sequence[Tensor]) -> list[np.ndarray]:
    """Evaluate a node on concrete inputs. A move keeps the dtype of the data that it is given."""
    arrays = list(map(np.asarray, inputs))
    if runs_in_numpy(node):
        with np.errstate(all="ignore"):
            rule = _IN_NUMPY.get(node.name, lambda x, **_: x)
            result = rule(*arrays, **node.eqn.params)
        return [np.asarray(result, None if node.has(Trait.MOVES) else node.outputs[0].dtype)]
    with jax_internals.right_now():
        return [np.asarray(result) for result in node.bind(arrays)]


def is_relabelling(node: Node) -> bool:
    """Whether the node changes nothing, except perhaps the weakness of a type."""
    is_permuted = node.name == "reshape" and node.eqn.params["dimensions"] is not None
    if node.name not in ("convert_element_type", "copy", "reshape") or is_permuted:
        return False
    (before,), (after,) = node.inputs, node.outputs
    return (before.shape, before.dtype) == (after.shape, after.dtype)


def constant_value(
    graph: Graph, var: Var, assumed: Mapping[Var, np.ndarray] | None = None
) -> np.ndarray | None:
    """The value of `var` if it follows cheaply from concrete constants and `assumed`, or None."""
    assumed = assumed or {}
    nodes, roots = ancestry([var], assumed, _operands)
    values = [assumed[root] if root in assumed else graph.constants.get(root) for root in roots]
    if any(value is None or jax_internals.is_tracer(value) for value in values):
        return None
    everything = [*roots, *(output for node in nodes for output in node.outputs)]
    if any(is_key(v) for v in everything):
        return None
    if any(node.has_effects or node.is_costly for node in nodes):
        return None

    def rule(node: Node, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return inputs if node.has(Trait.PASSES_ON) else bind_now(node, inputs)

    known = {root: np.asarray(x, root.dtype) for root, x in zip(roots, values, strict=True)}
    return np.asarray(interpret(nodes, known, rule, _operands)[var], var.dtype)


def _operands(node: Node) -> list[Var]:
    return node.inputs[:1] if node.has(Trait.PASSES_ON) else node.inputs


def as_constants(
    tracers: Sequence[Tensor], is_at_hand: Callable[[object], bool], limit: int
) -> list[np.ndarray] | None:
    """The concrete values of some tracers of `jit`, or None unless all can be computed cheaply.

    Each tracer is followed back through the operations that produced it, to arrays that
    `is_at_hand` accepts. The number of operations is bounded, and no result may have more than
    `limit` elements.
    """
    budget = iter(range(_MOST_OPERATIONS))

    def recipe(value: object) -> Callable[[], np.ndarray] | None:
        if not jax_internals.is_tracer(value):
            return partial(np.asarray, value) if is_at_hand(value) else None
        origin, var = jax_internals.producer_of(value), Var(jax.typeof(value))
        if not isinstance(origin, jax_internals.Producer):
            constant = None if origin is None else recipe(origin)
            return constant and (lambda: constant().astype(var.dtype))
        operands = [Var(jax.typeof(x)) for x in origin.inputs]
        node = Node(origin.eqn, 0, operands, [Var(x.aval) for x in origin.eqn.outvars])
        is_input = not operands and node.name != "iota"
        if node.is_costly or not node.runs_dead or is_input or is_key(var) or var.size > limit:
            return None
        parts = [
            part for x in origin.inputs if next(budget, None) is not None and (part := recipe(x))
        ]
        if len(parts) < len(operands):
            return None
        return lambda: bind_now(node, [part() for part in parts])[origin.position]

    recipes = [made for tracer in tracers if (made := recipe(tracer))]
    return [made() for made in recipes] if len(recipes) == len(tracers) else None


def move(
    node: Node, indices: Mapping[Var, np.ndarray], data: Mapping[Var, np.ndarray]
) -> list[np.ndarray]:
    """Apply a move to NumPy arrays of any dtype, which replace its data operands.

    The node is run on the positions of the elements, and `data` is then read at those positions. So
    an analysis can send its own labels through a slice or a transpose.
    """
    inputs = []
    pool: list[np.ndarray] = []
    for var in node.inputs:
        if var in indices:
            inputs.append(indices[var])
        else:
            start = sum(part.size for part in pool)
            inputs.append(np.arange(start, start + var.size, dtype="int32").reshape(var.shape))
            pool.append(np.ravel(data[var]))
    origins = inputs if is_relabelling(node) else bind_now(node, inputs)
    return [np.concatenate(pool)[origin] for origin in origins]
