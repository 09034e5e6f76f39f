"""Following one axis of some results back through a graph.

A demand `(var, axis)` says that index `i` of the results reads `var` only at index `i` of `axis`.
With the axis None, it may read all of `var`. If all the demands on a value name one axis, then what
the value holds at one index provably reaches the results at no other.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scanflow._compat import jax_internals
from scanflow._ir.analysis import value_inputs
from scanflow._ir.graph import Graph, Node, Var
from scanflow._ir.narrowing import Demand, operand_demands
from scanflow._ir.traits import Trait

Axes = set[int | None]


class Followed(NamedTuple):
    """The result of `follow`. `demands` holds all the axes that are demanded of each value."""

    demands: dict[Var, Axes]
    # For each node whose results are read index by index, the axis of each operand, if it has one.
    operands: dict[Node, list[int | None]]


def follow(graph: Graph, targets: Iterable[Demand]) -> Followed:
    """Propagate the demands `targets` backwards, to every value that they read."""
    found = Followed(defaultdict(set), {})
    for var, axis in targets:
        found.demands[var].add(axis)
    for node in reversed(graph.nodes):
        wanted = [found.demands[var] for var in node.outputs]
        asked = _of_operands(node, wanted)
        for var, axes in zip(node.inputs, asked, strict=True):
            found.demands[var] |= axes
        if all(len(axes) <= 1 and None not in axes for axes in wanted):
            found.operands[node] = [next(iter(axes)) if len(axes) == 1 else None for axes in asked]
    return found


def _of_operands(node: Node, wanted: list[Axes]) -> list[Axes]:
    """The axes demanded of each input of a node, given those `wanted` of each output."""
    if node.has(Trait.CALLS) and any(wanted):
        return _through_bodies(node, wanted)
    asked: list[Axes] = [set() for _ in node.inputs]
    for var, axes in zip(node.outputs, wanted, strict=True):
        for axis in axes:
            if node.has(Trait.PASSES_ON) or node.has(Trait.BOOKKEEPING):
                for operand in value_inputs(node):
                    asked[node.inputs.index(operand)].add(axis)
            else:
                for own, demand in zip(asked, operand_demands(node, var, axis), strict=True):
                    own.add(demand.axis)
    return asked


def _of_inputs(body: Graph, wanted: Sequence[Axes]) -> list[Axes]:
    """The axes demanded of each input of a graph, given those `wanted` of each output."""
    pairs = zip(body.outputs, wanted, strict=True)
    demands = follow(body, (Demand.of(var, axis) for var, axes in pairs for axis in axes)).demands
    return [demands[var] for var in body.inputs]


def _settled(body: Graph, held: int, carry: list[Axes], emitted: list[Axes]) -> list[Axes]:
    """The demands on the inputs of a loop's body, after any number of steps."""
    # A pass can only add demands, and a value has few axes.
    while True:
        asked = _of_inputs(body, carry + emitted)
        grown = [old | new for old, new in zip(carry, asked[held:], strict=False)]
        if grown == carry:
            return asked[:held] + carry + asked[held + len(carry) :]
        carry = grown


def _through_bodies(node: Node, wanted: list[Axes]) -> list[Axes]:
    params = node.eqn.params
    if node.name == "cond":
        branches = [_of_inputs(Graph(branch), wanted) for branch in params["branches"]]
        return [{None}, *(set().union(*axes) for axes in zip(*branches, strict=True))]
    if node.name == "scan":
        held, carried = jax_internals.scan_layout(node.eqn)
        rows = [{axis - 1 if axis else None for axis in axes} for axes in wanted[carried:]]
        asked = _settled(Graph(params["jaxpr"]), held, wanted[:carried], rows)
        stacked = [{x if x is None else x + 1 for x in axes} for axes in asked[held + carried :]]
        return asked[: held + carried] + stacked
    if node.name == "while":
        # Under `vmap` it has a predicate for each lane, along the leading axes.
        test, tests = Graph(params["cond_jaxpr"]), params["cond_nconsts"]
        rank = len(test.outputs[0].shape)
        lanes = {x if x is not None and x < rank else None for axes in wanted for x in axes}
        tested = _of_inputs(test, [lanes])
        carry = [own | axes for own, axes in zip(wanted, tested[tests:], strict=True)]
        body = Graph(params["body_jaxpr"])
        return tested[:tests] + _settled(body, params["body_nconsts"], carry, [])
    return _of_inputs(Graph(jax_internals.called_body(node.eqn)), wanted)
