"""What the loop engine is given."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from scanflow._staging.evaluate import Program
from scanflow._staging.graph import Graph, Node, Var, ancestry
from scanflow._staging.guards import group_of


@dataclass(eq=False)
class Leaf:
    """One array of the carry."""

    path: str
    old: Var
    new: Var
    init: Any
    # Whether `new` selects between a value and `old`, and keeps to `old` once it has chosen it.
    freezes: bool = False


@dataclass
class Step:
    """A staged step. Series are in the order in which the steps run."""

    program: Program
    length: int
    leaves: list[Leaf]
    series: dict[Var, Any]
    outputs: list[Var]
    running: Leaf | None = None  # the elements that have not exited, if any can

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @cached_property
    def changing(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.new is not leaf.old]

    @cached_property
    def varying(self) -> set[Var]:
        """The values that may differ between steps."""
        effects = [var for node in self.program.effects for var in node.outputs]
        return self.graph.descendants([*self.series, *effects, *(x.old for x in self.changing)])

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that a result depends on."""
        return ancestry([*self.outputs, *(leaf.new for leaf in self.leaves)])[0]

    @cached_property
    def is_guarded(self) -> bool:
        return any(group_of(node) for node in self.nodes)
