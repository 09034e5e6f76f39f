"""Dynamic taint tracking: running a graph while following which elements depend on marked ones.

A *taint* is a boolean mask with the shape of its value, or None if no element is tainted. Taints
are computed at run time beside the values, so they follow the actual indices and predicates. A
`select` or a `cond` passes on only the taints of its predicate and of the case that it takes. If x
has the taint `[0, 1, 0]`:

    2 * x                                  [0, 1, 0]
    cumsum(x)                              [0, 1, 1]
    where([True, False, True], x, 0)       [0, 0, 0]
    x.sum()                                1

An operation with no precise rule taints all the elements that might read a tainted one.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.graph import Graph, Node, Var, ancestry, interpret
from scanflow._ir.marks import role_of
from scanflow._ir.narrowing import operand_demands
from scanflow._ir.traits import Trait, index_positions
from scanflow._ir.trees import extend_to, is_float, is_key
from scanflow._types import Mask

# To find the taint of these, as of a move, run the operation on the taint in place of the data.
_MONOTONE = ("gather", "scatter-add", "cumsum", "cummax")


class Tainted(NamedTuple):
    """A value and its taint."""

    value: Any
    taint: Any = None

    def filled(self) -> "Tainted":
        """A copy whose taint is a full array, as the results of a scan or a `cond` must be."""
        taint = False if self.taint is None else self.taint
        return Tainted(self.value, jnp.broadcast_to(taint, jnp.shape(self.value)))


class Tracking:
    """Runs a graph with taints. A subclass can override `kept` to clear some of them."""

    def kept(self, node: Node, result: Tainted) -> Mask | None:
        """The taint to keep for one output of a node."""
        return result.taint

    def run(self, graph: Graph, given: Mapping[Var, Tainted], targets: Sequence[Var]) -> list:
        """The `Tainted` value of each target, from those of the graph's inputs."""

        def rule(node: Node, inputs: list[Tainted]) -> list[Tainted]:
            results = self.apply(node, inputs)
            return [x if x.taint is None else Tainted(x.value, self.kept(node, x)) for x in results]

        known = {var: Tainted(value) for var, value in graph.constants.items()} | dict(given)
        env = interpret(ancestry(targets, given)[0], known, rule)
        return [env[var] for var in targets]

    def apply(self, node: Node, inputs: list[Tainted]) -> Sequence[Tainted]:
        values = [x.value for x in inputs]
        if all(x.taint is None for x in inputs) or node.has(Trait.BOOKKEEPING):
            return list(map(Tainted, node.bind(values)))
        if node.has(Trait.PASSES_ON) or role_of(node):
            return inputs[:1]
        if node.name == "scan":
            return self._scan(node, inputs)
        if node.name == "cond":
            branches = [partial(self._call, x) for x in node.eqn.params["branches"]]
            results = lax.switch(values[0], branches, inputs[1:])
            return [Tainted(x.value, x.taint | inputs[0].filled().taint) for x in results]
        if node.has(Trait.CALLS) and node.name != "while":
            return self._call(jax_internals.called_body(node.eqn), inputs)
        return list(map(Tainted, node.bind(values), _taints(node, inputs)))

    def _call(self, body: jax_internals.Jaxpr, inputs: Sequence[Tainted]) -> list[Tainted]:
        graph = Graph(body)
        results = self.run(graph, dict(zip(graph.inputs, inputs, strict=True)), graph.outputs)
        pairs = zip(results, graph.outputs, strict=True)
        return [x._replace(value=jnp.asarray(x.value, var.dtype)).filled() for x, var in pairs]

    def _scan(self, node: Node, inputs: list[Tainted]) -> list[Tainted]:
        params, (held, carried) = node.eqn.params, jax_internals.scan_layout(node.eqn)

        def step(carry: list[Tainted], rows: list[Tainted]) -> tuple[list, list]:
            results = self._call(params["jaxpr"], [*inputs[:held], *carry, *rows])
            return results[:carried], results[carried:]

        start = [x.filled() for x in inputs[held : held + carried]]
        rows = inputs[held + carried :]
        last, stacked = lax.scan(step, start, rows, params["length"], params["reverse"])
        return [*last, *stacked]


def still_nan(result: Tainted) -> Mask | None:
    """The elements that are both tainted and NaN, or None if the value is not a float."""
    return jnp.isnan(result.value) & result.filled().taint if is_float(result.value) else None


def _taints(node: Node, inputs: list[Tainted]) -> list[Mask]:
    """The taints of the outputs of a node without bodies."""
    steering = range(len(inputs))[index_positions(node.name)]
    if node.name == "select_n":
        moved = [lax.select_n(inputs[0].value, *(x.filled().taint for x in inputs[1:]))]
    elif (node.has(Trait.MOVES) or node.name in _MONOTONE) and not is_key(node.outputs[0]):
        operands = [
            x.value if i in steering else jnp.asarray(x.filled().taint, var.dtype)
            for i, (x, var) in enumerate(zip(inputs, node.inputs, strict=True))
        ]
        moved = [jnp.real(x) > 0 for x in node.bind(operands)]
    else:
        steering, moved = range(len(inputs)), [jnp.zeros(var.shape, bool) for var in node.outputs]
    tainted = {i: taint for i in steering if (taint := inputs[i].taint) is not None}
    return [
        reduce(jnp.logical_or, (_spread(node, var, i, x) for i, x in tainted.items()), own)
        for var, own in zip(node.outputs, moved, strict=True)
    ]


def _spread(node: Node, output: Var, position: int, taint: Mask) -> Mask:
    """The taint that the operand at `position` gives to an output, up to broadcasting.

    It stays in place along the axes that the node treats index by index. Along the other axes, one
    tainted element taints them all.
    """
    rank = len(output.shape)
    origins = {operand_demands(node, output, axis)[position].axis: axis for axis in range(rank)}
    places = {own: axis for own, axis in origins.items() if own is not None}
    kept = taint.any([own for own in range(taint.ndim) if own not in places])
    return jnp.moveaxis(
        extend_to(kept, rank), range(len(places)), [places[i] for i in sorted(places)]
    )
