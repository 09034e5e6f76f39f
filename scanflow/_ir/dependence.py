"""Dataflow analyses that find which sources a value depends on, and whether it is affine in them.

The fact of a value is the set of names of the sources that it reads. `Affinity` also checks every
operation on the way. With the sources x and y, and a constant c:

    c * x + y    reads {x, y}, and is affine in both
    exp(x) + y   reads {x, y}; `exp` is the culprit for x
    x * y        reads {x, y}; `mul` is the culprit for y, and the value is affine in x given y

Both analyses are conservative. They treat an array as a whole, and do not notice cancellation.
"""

from scanflow._compat import jax_internals
from scanflow._ir.analysis import Analysis
from scanflow._ir.graph import Graph, Node, Var
from scanflow._ir.traits import Trait, index_positions
from scanflow._ir.trees import is_float

Sources = frozenset[str]
Facts = list[Sources | None]  # one for each input, or each output, of a node


def keeps_precision(node: Node) -> bool:
    return all(is_float(var) and var.dtype.itemsize >= 4 for var in node.outputs)


class Dependence(Analysis[Sources]):
    """The fact of a value is the names of the sources that it reads."""

    def join(self, first: Sources, second: Sources) -> Sources:
        return first | second

    def steered(self, node: Node, predicate: Sources, output: Var) -> Sources:
        return predicate

    def transfer(self, graph: Graph, node: Node, facts: Facts) -> Facts:
        return [frozenset().union(*filter(None, facts))] * len(node.outputs)


class Affinity(Dependence):
    """Also records in `culprits`, for each source, the first operation that is not affine in it.

    A cast to an integer, or to a float of fewer than 32 bits, counts as not affine.
    """

    def __init__(self) -> None:
        self.culprits: dict[str, Node] = {}

    def _blame(self, sources: Sources | None, node: Node) -> None:
        for name in sorted(sources or ()):
            self.culprits.setdefault(name, node)

    def enters(self, node: Node) -> bool:
        # The coefficients are later found by differentiation. A custom rule may not be the true
        # derivative and a `while` has no reverse mode, so both count as not affine.
        is_opaque = node.name in jax_internals.CUSTOM_DERIVATIVE or node.name == "while"
        return super().enters(node) and not is_opaque

    def steered(self, node: Node, predicate: Sources, output: Var) -> Sources:
        self._blame(predicate, node)
        return predicate

    def transfer(self, graph: Graph, node: Node, facts: Facts) -> Facts:
        if not keeps_precision(node):
            nonlinear = facts
        elif node.has(Trait.LINEAR):
            nonlinear = facts[index_positions(node.name)]
        elif node.name == "div":
            nonlinear = facts[1:]
        elif node.name == "triangular_solve":
            nonlinear = facts[:1]
        elif node.has(Trait.BILINEAR):
            # Of two series that multiply each other, one can be integrated out given the other.
            first, second = facts
            nonlinear = [(first & second) or second] if first and second else []
        else:
            is_identity = node.name == "integer_pow" and node.eqn.params["y"] == 1
            nonlinear = [] if is_identity else facts
        for sources in nonlinear:
            self._blame(sources, node)
        return super().transfer(graph, node, facts)
