"""A traced loop as one value, which passes rewrite and strategies run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from scanflow._ir.carried import Updates, downstream, upstream
from scanflow._ir.flat import Flat, flatten
from scanflow._ir.graph import Graph, Node, Var, ancestry
from scanflow._ir.trees import leaves_of, type_name
from scanflow._predication.evaluate import Program
from scanflow._predication.guards import group_of
from scanflow._sites.normal import NormalForm
from scanflow._sites.record import Site
from scanflow._tracing.frame import Cut, Exit
from scanflow._tracing.writes import Writes
from scanflow._types import Array, Tensor, Traced


class Leaf(NamedTuple):
    """One array that a step hands to the next."""

    path: str
    old: Traced
    new: Traced
    # Whether `new` selects between a value and `old`, and keeps to `old` once it has chosen it.
    freezes: bool = False
    writes: Writes | None = None  # if these alone make `new` from `old`
    unfrozen: Traced = None  # `new` as if no element had left, where that can be of use
    record: "Leaf | None" = None  # a second leaf, to hold the value at the exit


class FromCarry(NamedTuple):
    """An array that a return gives: a leaf as the exit freezes it, with that step's writes."""

    position: int
    writes: Writes | None


class Outputs(NamedTuple):
    """What a loop stacks over time: as one step's `Var`s, and after the run as arrays."""

    ys: Flat
    active: Traced
    code: Traced
    sites: list[Site]
    returns: list[Exit]
    writes: dict[int, Writes]  # by the position in the carry of the array that they go to

    @classmethod
    def of(cls, sites: Sequence[Site] = ()) -> "Outputs":
        return cls(flatten(None, "output"), None, None, list(sites), [], {})


class Term(NamedTuple):
    """What a sample site adds to one step's log density, with inner loops summed."""

    whole: Traced
    live_part: Traced  # without the pseudo-prior of dead entries
    normal: NormalForm | None


class Starts(NamedTuple):
    """Leaves whose first value is a variable that funsor enumerates outside the loop."""

    leaves: tuple[Var, ...]
    value: Array  # 0, 1, ..., along the variable's own axis


class Nested(NamedTuple):
    """A loop directly inside `sf.map`, with its ties to the map's graph."""

    loop: "Loop"  # without the values of its inputs
    inputs: list[Traced]
    reverse: bool
    packers: Sequence[Callable]
    results: list[Traced]


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """The step is a graph without exits: their masks freeze its carry and guard its results."""

    length: int
    program: Program
    carry: tuple[Leaf, ...]  # the user's; each ends as the last value of its `old`
    leaves: tuple[Leaf, ...]  # those that a strategy must advance
    init: Mapping[Var, Tensor]  # the first value of each leaf, and of each input that stays put
    series: Mapping[Var, Tensor]  # inputs that are given for every step
    outputs: Outputs
    running: Var | None = None  # the elements that have not left, if a step can change that
    # Where the code is live, by the number of exits before it, and which of those are `continue`.
    masks: Mapping[int, Var] = field(default_factory=dict)
    skips: frozenset[int] = frozenset()
    # Another way to a returned array, by the return's number and the leaf's.
    returned: Mapping[tuple[int, int], FromCarry] = field(default_factory=dict)
    # For hidden chains: their sites' values, each site's term, and other values wanted over time.
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    terms: tuple[Term | None, ...] = ()
    starts: Starts | None = None
    rows: tuple[Var, ...] = ()
    nested: Sequence[Nested] = ()
    # From passes that have solved leaves: their last values, and how many steps have any work.
    finals: Mapping[Var, Tensor] = field(default_factory=dict)
    live_steps: int | None = None

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @cached_property
    def inputs(self) -> dict[Var, Tensor]:
        return {**self.graph.constants, **self.init, **self.series}

    @property
    def updates(self) -> Updates:
        return [(leaf.old, leaf.new) for leaf in self.leaves]

    def sources(self, targets: Iterable[Var]) -> set[Var]:
        """The inputs, at this step or any earlier one, on which `targets` depend."""
        return upstream(self.updates, targets, self.series.keys() | self.fixed.keys())

    def reached_by(self, names: Iterable[str]) -> set[Var]:
        """The values that these cut sites enter, at their own step or any later one."""
        return downstream(self.graph, self.updates, [self.cuts[name].value for name in names])

    def part(self, rows: Sequence[Var]) -> "Loop":
        """As much of the loop as it takes to compute `rows` at every step."""
        read = self.sources(rows)
        return Loop(
            self.length,
            Program(self.graph, {}),
            (),
            tuple(leaf for leaf in self.leaves if leaf.old in read),
            {var: value for var, value in self.init.items() if var in read},
            {var: values for var, values in self.series.items() if var in read},
            Outputs.of(),
            rows=tuple(rows),
        )

    def reversed(self) -> "Loop":
        return replace(self, series={var: values[::-1] for var, values in self.series.items()})

    @cached_property
    def fixed(self) -> dict[Var, Tensor]:
        """The inputs that are the same at every step."""
        changing = {leaf.old for leaf in self.leaves} | set(self.series)
        return {var: value for var, value in self.init.items() if var not in changing}

    @cached_property
    def wanted(self) -> list[Var]:
        return leaves_of((self.outputs, self.rows), Var)

    @cached_property
    def varying(self) -> set[Var]:
        """The values that may differ between steps."""
        effects = [var for node in self.program.effects for var in node.outputs]
        olds = (leaf.old for leaf in self.leaves)
        sources = [*self.series, *effects, *self.graph.custom_backward, *olds]
        return self.graph.descendants(sources, self.fixed)

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that a result depends on."""
        targets = [*self.wanted, *(leaf.new for leaf in self.leaves)]
        return ancestry(targets, self.series.keys() | self.fixed.keys())[0]

    @cached_property
    def is_guarded(self) -> bool:
        return any(group_of(node) for node in self.nodes)

    @cached_property
    def must_follow_exits(self) -> bool:
        """Whether the step holds code that may not run on the values left after an exit."""
        return not all(node.runs_dead for node in self.graph.nodes)

    def __repr__(self) -> str:
        def listing(items: Mapping[str, Var]) -> str:
            return ", ".join(f"{name}: {type_name(var)}" for name, var in items.items()) or "none"

        return (
            f"Loop of {self.length} steps of {len(self.nodes)} operations\n"
            f"  leaves: {listing({leaf.path: leaf.old for leaf in self.leaves})}\n"
            f"  series: {', '.join(map(type_name, self.series)) or 'none'}\n"
            f"  sites: {', '.join(site.info.name for site in self.outputs.sites) or 'none'}\n"
            f"  cuts: {listing({name: cut.value for name, cut in self.cuts.items()})}"
        )
