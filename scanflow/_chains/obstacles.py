"""Collecting, for each site of a chain, the first reason why its method cannot apply to it."""

from collections.abc import Iterable

from scanflow._chains.chain import Chain
from scanflow._ir.dependence import Dependence
from scanflow._ir.graph import Var
from scanflow._ir.trees import leaves_of
from scanflow._types import PyTree


class Obstacles:
    def __init__(self, chain: Chain) -> None:
        self._graph = chain.loop.graph
        pairs = zip(chain.latent_inputs, chain.names, strict=True)
        sources = {var: frozenset([name]) for var, name in pairs}
        updates = [(leaf.old, leaf.new) for leaf in chain.state]
        self._facts = Dependence().settle(self._graph, sources, updates)
        self.reasons: dict[str, str] = {}

    def add(self, names: Iterable[str], reason: str) -> None:
        for name in sorted(names):
            self.reasons.setdefault(name, reason)

    def forbid(self, tree: PyTree, reason: str) -> None:
        """Rule out each of the chain's sites that `tree` reads, at this step or an earlier one."""
        found = Dependence().run(self._graph, self._facts, leaves_of(tree, Var))
        self.add(frozenset().union(*filter(None, found)), reason)
