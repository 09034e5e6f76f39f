"""Marking, in a graph being staged, the values that are needed only while a mask holds.

Traced code runs straight past its exits. A guard on a result says under which mask the Python
program would have computed it. `evaluate` then runs everything upstream of the guard behind
gates, or skips it, so a value that only dead code uses is dead too, wherever it was written.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax.numpy as jnp

from scanflow._compat import jax_internals
from scanflow._ir.graph import Graph, Node, Var, ancestry
from scanflow._ir.traits import Trait
from scanflow._ir.trees import map_leaves
from scanflow._predication.gates import any_live
from scanflow._tuning import tuning
from scanflow._types import Array, Mask, Tensor

T = TypeVar("T")

_guard_p = jax_internals.define_primitive("scanflow_guard", lambda value, *_, **params: value)


@dataclass(frozen=True, eq=False)
class PathCondition:
    """A point in a function: where the code is live, and how many exits precede it."""

    mask: Mask | None  # None when certainly live
    depth: int
    # False for the path that an exit takes: later code is not live only where this one is.
    falls_through: bool = True
    identity: int = field(default_factory=itertools.count().__next__)

    def as_a_whole(self) -> "PathCondition":
        """The same point, for code whose dead elements need no care of their own."""
        mask = None if self.mask is None else any_live(self.mask)
        return PathCondition(mask, self.depth, self.falls_through)

    def guard(self, tree: T, keep: bool = False) -> T:
        """`tree`, with unspecified values where no element is live.

        With `keep`, dead values are the ones written if they are cheap to compute, and else zeros.
        """
        if self.mask is None:
            return tree
        group = Group(self.identity, self.depth, self.falls_through, jnp.size(self.mask) > 1)
        masks = any_live(self.mask), *[self.mask] * group.elementwise
        return map_leaves(lambda x: _guard_p.bind(x, *masks, group=group, keep=keep), tree)


@dataclass(frozen=True)
class Group:
    """The guards of one `PathCondition`, which are evaluated together."""

    identity: int
    depth: int
    falls_through: bool
    elementwise: bool


def group_of(node: Node | None) -> Group | None:
    return node.eqn.params["group"] if node is not None and node.name == _guard_p.name else None


def guard_like(node: Node, value: Tensor, mask: Tensor) -> Array:
    """`value` under the guard `node` of another graph, with this mask."""
    group = node.eqn.params["group"]
    condition = PathCondition(jnp.asarray(mask), group.depth, group.falls_through, group.identity)
    return condition.guard(jnp.asarray(value), is_kept(node))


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
            is_short = len(upstream) <= tuning().most_harmless_nodes
            if is_short and all(other.has(Trait.STEADY | Trait.FUSES) for other in upstream):
                aliases[node.outputs[0]] = value
    graph.nodes = [node for node in graph.nodes if aliases.keys().isdisjoint(node.outputs)]
    return map_leaves(lambda var: aliases.get(var, var), result, Var)
