"""Nodes that only move data about, and where each element of their results comes from."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._staging.graph import Graph, Node, Var, ancestry

# The operands of each move that say where the data goes. All others are data.
_INDEX_OPERANDS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "scatter": slice(1, 2),
} | dict.fromkeys(
    "slice squeeze reshape broadcast_in_dim transpose concatenate rev pad split stack unstack "
    "copy".split(),
    slice(0),
)
MOVES = frozenset(_INDEX_OPERANDS)


def is_relabelling(node: Node) -> bool:
    """Whether the node changes nothing, except perhaps the weakness of a type."""
    if node.name not in ("convert_element_type", "copy", "reshape"):
        return False
    (before,), (after,) = node.inputs, node.outputs
    return (before.shape, before.dtype) == (after.shape, after.dtype)


def index_operands(node: Node) -> list[Var]:
    return node.inputs[_INDEX_OPERANDS.get(node.name, slice(0))]


def bind_now(node: Node, inputs: Sequence[Any]) -> list[np.ndarray]:
    """Run a node on concrete inputs, even while something is being traced."""
    with jax.core.eval_context():
        return [np.asarray(result) for result in node.bind(inputs)]


def constant_value(graph: Graph, var: Var) -> np.ndarray | None:
    """The value of `var`, if it follows from concrete numbers alone."""
    nodes, roots = ancestry([var])
    env = {root: graph.constants.get(root) for root in roots}
    if any(value is None or jax_internals.is_tracer(value) for value in env.values()):
        return None
    everything = [*roots, *(output for node in nodes for output in node.outputs)]
    if any(jax.dtypes.issubdtype(v.dtype, jax.dtypes.extended) for v in everything):
        return None
    for node in nodes:
        if node.has_effects or node.is_costly:
            return None
        env.update(zip(node.outputs, bind_now(node, [env[v] for v in node.inputs]), strict=True))
    return np.asarray(env[var], var.dtype)


def move(
    node: Node, indices: Mapping[Var, Any], data: Mapping[Var, np.ndarray]
) -> list[np.ndarray]:
    """What a move makes of NumPy arrays of any dtype, put in the place of its data."""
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
