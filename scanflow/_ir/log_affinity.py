"""A dataflow analysis that proves that a function is affine, once some values are taken in logs.

A value is *affine* in its sources, or *exponential*: each element is the exp of an affine value,
times a factor that reads no source and may have any sign. With an affine source x, an exponential
source n, and a constant c:

    c * n ** c / exp(x)    is exponential in {n, x}
    log(c * n) + x         is affine in {n, x}
    n + c                  is neither, and `add` is the culprit for n
"""

from functools import reduce
from typing import NamedTuple

from scanflow._ir.analysis import Analysis
from scanflow._ir.dependence import Affinity, Sources, keeps_precision
from scanflow._ir.graph import Graph, Node, Var
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_complex

# Besides the moves, these give an exponential value from exponential and constant ones.
_MULTIPLICATIVE = frozenset(
    "mul div neg abs pow integer_pow square sqrt rsqrt cbrt reduce_prod select_n gather "
    "convert_element_type device_put sharding_constraint reshard name stage".split()
)


class Reads(NamedTuple):
    """The sources that a value is affine in, and those that it is exponential in.

    A value that has both, as it may after a `cond`, is neither affine nor exponential.
    """

    affine: Sources = frozenset()
    exponential: Sources = frozenset()


class LogAffinity(Analysis[Reads]):
    """`Affinity`, with a second kind of value.

    Attributes:
        culprits: For each source, the first operation whose result is of neither kind.
        exps: For each source, the first `exp` of it. That is the culprit if no `log` undoes it.
    """

    def __init__(self) -> None:
        self._affinity = Affinity()
        self.culprits = self._affinity.culprits
        self.exps: dict[str, Node] = {}

    def enters(self, node: Node) -> bool:
        return self._affinity.enters(node)

    def join(self, first: Reads, second: Reads) -> Reads:
        return Reads(first.affine | second.affine, first.exponential | second.exponential)

    def steered(self, node: Node, predicate: Reads, output: Var) -> Reads:
        return Reads(self._affinity.steered(node, self._as_affine(predicate, node), output))

    def transfer(self, graph: Graph, node: Node, facts: list[Reads | None]) -> list[Reads | None]:
        affine, exponential = reduce(self.join, filter(None, facts))
        if keeps_precision(node) and not any(map(is_complex, node.outputs)):
            if node.name in ("exp", "exp2") and not exponential:
                self.exps = dict.fromkeys(affine, node) | self.exps
                return [Reads(exponential=affine)]
            if node.name in ("log", "log2") and not affine:
                return [Reads(affine=exponential)]
            is_exponent = node.name == "pow" and facts[1] is not None
            is_product = node.has(Trait.MOVES) or node.name in _MULTIPLICATIVE
            if is_product and not affine and not is_exponent:
                return [Reads(exponential=exponential)] * len(node.outputs)
        sources = [fact and self._as_affine(fact, node) for fact in facts]
        return [Reads(x or frozenset()) for x in self._affinity.transfer(graph, node, sources)]

    def _as_affine(self, fact: Reads, node: Node) -> Sources:
        """Blame an exponential operand. An exponential source then counts as a constant."""
        for name in sorted(fact.exponential):
            self.culprits.setdefault(name, self.exps.get(name, node))
        return fact.affine | fact.exponential.intersection(self.exps)
