"""Marking, in a graph being staged, the values that are needed only while a mask holds.

Traced code runs straight past its exits. A guard on a result says under which mask the Python
program would have computed it. `evaluate` then runs everything upstream of the guard behind
gates, or skips it, so a value that only dead code uses is dead too, wherever it was written.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from scanflow._compat import jax_internals
from scanflow._staging.graph import Graph, Node, Var, ancestry
from scanflow._staging.moves import MOVES
from scanflow._staging.trees import map_leaves

_guard_p = jax_internals.define_primitive("scanflow_guard", lambda value, _, **params: value)

# Cheap, and with derivatives that do not depend on the operands.
_HARMLESS = MOVES | frozenset(
    "add sub neg select_n and or xor not eq ne lt le gt ge is_finite reduce_or reduce_and "
    "stop_gradient gather convert_element_type iota".split()
)
_MOST_HARMLESS_NODES = 32


@dataclass(frozen=True, eq=False)
class Reach:
    """A point in a function: where the code is live, and how many exits precede it."""

    mask: Any  # None when certainly live
    depth: int
    # False for the path that an exit takes: later code is not live only where this one is.
    falls_through: bool = True
    identity: int = field(default_factory=itertools.count().__next__)

    def guard(self, tree: Any, keep: bool = False) -> Any:
        """`tree`, with unspecified values where no element is live.

        With `keep`, dead values are the ones written, if they are cheap to compute.
        """
        if self.mask is None:
            return tree
        group = Group(self.identity, self.depth, self.falls_through, jnp.size(self.mask) > 1)
        live = jnp.any(self.mask)
        return map_leaves(lambda x: _guard_p.bind(x, live, group=group, keep=keep), tree)


@dataclass(frozen=True)
class Group:
    """The guards of one `Reach`, which are evaluated together."""

    identity: int
    depth: int
    falls_through: bool
    elementwise: bool


def group_of(node: Node | None) -> Group | None:
    return node.eqn.params["group"] if node is not None and node.name == _guard_p.name else None


def is_kept(node: Node) -> bool:
    return node.eqn.params["keep"]


class GuardOutputs:
    """The container of all values that come out of a guard."""

    def __contains__(self, var: Any) -> bool:
        return group_of(var.node) is not None


def drop_needless_guards(graph: Graph, result: Any) -> Any:
    """Remove the guards on harmless code from `graph`, and return `result` without them.

    A guard makes its value depend on the mask, which can hide that a carry needs no loop.
    """
    aliases: dict[Var, Var] = {}
    for node in graph.nodes:
        node.inputs = [aliases.get(var, var) for var in node.inputs]
        if group_of(node) is not None:
            value = node.inputs[0]
            upstream, _ = ancestry([value], GuardOutputs())
            harmless = all(other.name in _HARMLESS for other in upstream)
            if harmless and len(upstream) <= _MOST_HARMLESS_NODES:
                aliases[node.outputs[0]] = value
    graph.nodes = [node for node in graph.nodes if aliases.keys().isdisjoint(node.outputs)]
    return map_leaves(lambda var: aliases.get(var, var), result, Var)


def value_inputs(node: Node) -> list[Var]:
    """The inputs that a node's live values depend on: not the mask of a guard or a gate."""
    if node.name == "reuse":
        return node.inputs[1:]
    return node.inputs[:1] if node.name in (_guard_p.name, "gate") else node.inputs


def passes_value_on(node: Node) -> bool:
    return node.name in (_guard_p.name, "gate", "reuse", "stop_gradient")
