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
    """The condition under which a point in a traced function is reached.

    Attributes:
        mask: Where the code is live, or None if it certainly is everywhere.
        depth: How many exits precede the point.
        falls_through: Whether all later code is live only where this point is, so that it may reuse
            the values computed here. It is false for the path that an exit takes.
        identity: Tells the guards of this condition from those of any other.
    """

    mask: Mask | None
    depth: int
    falls_through: bool = True
    identity: int = field(default_factory=itertools.count().__next__)

    def as_a_whole(self) -> "PathCondition":
        """Return this condition with its mask reduced to a scalar.

        This suits code that is already safe at dead elements, and needs no element-wise protection.
        """
        mask = None if self.mask is None else any_live(self.mask)
        return PathCondition(mask, self.depth, self.falls_through)

    def guard(self, tree: T, keep: bool = False) -> T:
        """Mark the arrays of `tree` as needed only where the mask holds.

        If no element is live, their values are unspecified. With `keep`, they are instead what the
        code computes if that is cheap, and zeros otherwise.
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
    """Return the group of a guard node, or None for any other node."""
    return node.eqn.params["group"] if node is not None and node.name == _guard_p.name else None


def guard_like(node: Node, value: Tensor, mask: Tensor) -> Array:
    """Guard `value` with `mask`, in the same group as the guard `node` of another graph."""
    group = node.eqn.params["group"]
    condition = PathCondition(jnp.asarray(mask), group.depth, group.falls_through, group.identity)
    return condition.guard(jnp.asarray(value), is_kept(node))


def is_kept(node: Node) -> bool:
    """Whether a guard node was made with `keep=True`."""
    return node.eqn.params["keep"]


def inputs_unless_guard(node: Node) -> list[Var]:
    """The `inputs_of` for an `ancestry` that finds guards, but does not search behind them."""
    return [] if group_of(node) else node.inputs


def drop_needless_guards(graph: Graph, result: Any) -> Any:
    """Remove the guards on harmless code from `graph` in place, and return `result` without them.

    Code is harmless if it is a few cheap operations whose derivatives cannot be NaN. A guard makes
    its value depend on the mask, which can hide the fact that a carry needs no loop.
    """
    aliases: dict[Var, Var] = {}
    for node in graph.nodes:
        node.inputs = [aliases.get(var, var) for var in node.inputs]
        if group_of(node) is not None:
            value = node.inputs[0]
            upstream = [x for x in ancestry([value], (), inputs_unless_guard)[0] if not group_of(x)]
            is_short = len(upstream) <= tuning().most_harmless_nodes
            if is_short and all(other.has(Trait.STEADY | Trait.FUSES) for other in upstream):
                aliases[node.outputs[0]] = value
    graph.nodes = [node for node in graph.nodes if aliases.keys().isdisjoint(node.outputs)]
    return map_leaves(lambda var: aliases.get(var, var), result, Var)
