"""Forward dataflow analysis of a graph, including the bodies of its calls, branches and loops.

An analysis attaches a *fact* to each value, which describes how it depends on some chosen sources.
A subclass defines `transfer`, which gives the facts of an operation's outputs from those of its
inputs, and `join`, which merges two facts. This module handles the control flow:

    cond           the join over all branches
    scan, while    for the carry, the fixed point of fact = join(fact, body(fact))

The outputs of a `cond` or a `while` also depend on its predicate, as `steered` describes.

For example, let a fact be the set of sources that a value reads, and let a loop update `(a, b)` to
`(b, b + x)`. The first pass finds that b reads x, the second that a does too, and the third finds
nothing new.

Source: Kildall, A Unified Approach to Global Program Optimization (1973).
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.concrete import constant_value
from scanflow._ir.graph import Graph, Node, Var, ancestry, interpret
from scanflow._ir.traits import Trait

Fact = TypeVar("Fact")


class Analysis(ABC, Generic[Fact]):
    """A fact says how a value depends on some sources; None means that it does not."""

    @abstractmethod
    def transfer(self, graph: Graph, node: Node, facts: list[Fact | None]) -> list[Fact | None]:
        """The facts of the outputs of a node without bodies, some of whose inputs have one."""

    @abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """The fact of a value that may be either of two."""

    @abstractmethod
    def steered(self, node: Node, predicate: Fact, output: Var) -> Fact | None:
        """What an output of a `cond` or a `while` inherits from the fact of its predicate."""

    def over_steps(self, fact: Fact) -> Fact:
        """The fact of one step's row of a scanned input, from that of the whole input."""
        return fact

    def at_every_step(self, fact: Fact, stacked: Var) -> Fact:
        """The fact of a scan's stacked output, from that of one step's row."""
        return fact

    def either(self, first: Fact | None, second: Fact | None) -> Fact | None:
        """`join`, for facts that may be None."""
        if first is None or second is None:
            return second if first is None else first
        return self.join(first, second)

    def run(
        self, graph: Graph, sources: Mapping[Var, Fact | None], targets: Sequence[Var]
    ) -> list[Fact | None]:
        """The facts of `targets`, given those of `sources`. Other inputs have none."""

        def rule(node: Node, facts: list[Fact | None]) -> list[Fact | None]:
            if all(fact is None for fact in facts):
                return [None] * len(node.outputs)
            if node.has(Trait.PASSES_ON):
                return facts
            transfer = self._through_bodies if self.enters(node) else self.transfer
            return transfer(graph, node, facts)

        nodes, roots = ancestry(targets, sources, value_inputs)
        env = interpret(nodes, {var: sources.get(var) for var in roots}, rule, value_inputs)
        return [env[var] for var in targets]

    def enters(self, node: Node) -> bool:
        """Whether to analyse the node's bodies. If not, `transfer` handles it as one operation."""
        return node.has(Trait.CALLS)

    def settle(
        self,
        graph: Graph,
        sources: Mapping[Var, Fact | None],
        updates: Sequence[tuple[Var, Var]],
    ) -> dict[Var, Fact | None]:
        """`sources`, with the facts of a loop's carry iterated to a fixed point.

        `updates` pairs each leaf's value before a step with its value after it.
        """
        facts = dict(sources)
        # This ends, because a pass can only enlarge a fact and there are finitely many facts.
        while True:
            results = self.run(graph, facts, [new for _, new in updates])
            pairs = zip(updates, results, strict=True)
            grown = {old: self.either(facts.get(old), fact) for (old, _), fact in pairs}
            if all(np.array_equal(x, facts.get(old)) for old, x in grown.items()):  # type: ignore[arg-type]
                return facts | grown
            facts |= grown

    def _through_bodies(
        self, graph: Graph, node: Node, facts: list[Fact | None]
    ) -> list[Fact | None]:
        params, operands = node.eqn.params, list(zip(node.inputs, facts, strict=True))
        if node.name == "scan":
            return self._through_scan(graph, node, operands)
        results: list[Fact | None] = [None] * len(node.outputs)
        if node.name == "cond":
            predicate = facts[0]
            for branch in params["branches"]:
                body, sources = _entered(graph, branch, operands[1:])
                results = list(map(self.either, results, self.run(body, sources, body.outputs)))
        elif node.name == "while":
            tests, held = params["cond_nconsts"], params["body_nconsts"]
            body, sources = _entered(graph, params["body_jaxpr"], operands[tests:], held)
            carry = body.inputs[held:]
            settled = self.settle(body, sources, list(zip(carry, body.outputs, strict=True)))
            results = [settled[var] for var in carry]
            last = [*operands[:tests], *zip(carry, results, strict=True)]
            test, sources = _entered(graph, params["cond_jaxpr"], last, tests)
            (predicate,) = self.run(test, sources, test.outputs)
        else:
            body, sources = _entered(graph, jax_internals.called_body(node.eqn), operands)
            return self.run(body, sources, body.outputs)
        if predicate is None:
            return results
        steered = (self.steered(node, predicate, var) for var in node.outputs)
        return list(map(self.either, results, steered))

    def _through_scan(
        self, graph: Graph, node: Node, operands: list[tuple[Var, Fact | None]]
    ) -> list[Fact | None]:
        held, carried = jax_internals.scan_layout(node.eqn)
        rows = [(v, x if x is None else self.over_steps(x)) for v, x in operands[held + carried :]]
        arguments = operands[: held + carried] + rows
        body, sources = _entered(graph, node.eqn.params["jaxpr"], arguments, held)
        carry = body.inputs[held : held + carried]
        settled = self.settle(body, sources, list(zip(carry, body.outputs, strict=False)))
        emitted = self.run(body, settled, body.outputs[carried:])
        pairs = zip(emitted, node.outputs[carried:], strict=True)
        stacked = [x if x is None else self.at_every_step(x, var) for x, var in pairs]
        return [settled[var] for var in carry] + stacked


def _entered(
    outer: Graph,
    jaxpr: jax_internals.Jaxpr,
    operands: Sequence[tuple[Var, Fact | None]],
    held: int | None = None,
) -> tuple[Graph, dict[Var, Fact | None]]:
    """The graph of a node's body, and the facts of its inputs.

    The first `held` inputs, or all if that is None, do not change between steps. Those that are
    known integers become constants of the body, so that an analysis can follow indexing by them.
    """
    body = Graph(jaxpr)
    for inner, (var, fact) in list(zip(body.inputs, operands, strict=True))[:held]:
        is_index = fact is None and jax_internals.is_integer(var.aval)
        if is_index and (value := constant_value(outer, var)) is not None:
            body.constants[inner] = value
    return body, {var: fact for var, (_, fact) in zip(body.inputs, operands, strict=True)}


def value_inputs(node: Node) -> list[Var]:
    """The inputs that a node's live values depend on: not the mask of a guard or a gate."""
    if node.has(Trait.BOOKKEEPING):
        return []
    if node.has(Trait.PASSES_ON):
        return node.inputs[1:] if node.name == "reuse" else node.inputs[:1]
    return node.inputs
