"""A traced loop: its structure, `Loop`, apart from its arrays, `LoopArgs`.

A `Loop` is to its arguments what a jaxpr is to its inputs. It holds no tracer, and it compares and
hashes by identity, so it can outlive its trace and be a static argument of `jax.jit`. A pass takes
the pair and gives a new pair, and a strategy runs it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from scanflow._ir.carried import Updates, downstream, upstream
from scanflow._ir.flat import Flat, flatten
from scanflow._ir.graph import Graph, Node, Var, ancestry
from scanflow._ir.trees import leaves_of, type_name
from scanflow._predication.evaluate import Program
from scanflow._predication.guards import group_of
from scanflow._sites.normal import NormalForm
from scanflow._sites.record import Outside, Site
from scanflow._trace.frame import Exit, LatentInput
from scanflow._trace.writes import Writes
from scanflow._types import Array, Tensor, Traced

T = TypeVar("T")


class Leaf(NamedTuple):
    """One array that a step hands to the next."""

    path: str
    old: Traced
    new: Traced
    # Whether `new` selects between a value and `old`, and keeps to `old` once it has chosen it.
    freezes: bool = False
    writes: Writes | None = None  # if these alone make `new` from `old`
    unfrozen: Traced = None  # in a loop with chains, `new` as if no element had left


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


class Exits(NamedTuple):
    """What is left of a step's exits, once they have become masks."""

    running: Traced = None  # the elements that have not left, if a step can change that
    # Where the code is live, by the number of exits before it, and which of those are `continue`.
    masks: Mapping[int, Traced] = {}  # noqa: RUF012  (never changed in place)
    skips: frozenset[int] = frozenset()
    # The returned arrays that the carry holds too, by the return's number and the leaf's.
    returned: Mapping[tuple[int, int], FromCarry] = {}  # noqa: RUF012
    live_steps: int | None = None  # how many steps have any work, if the data alone decide that


class Nested(NamedTuple):
    """A loop directly inside `sf.map`, which the map may compact."""

    loop: "Loop"
    chains: Sequence[Any]
    inputs: dict[Var, Traced]  # for each input of the loop, a constant or a value of the map's step
    results: list[Traced]  # the values of the map's step that hold its outputs and its last carry


class LoopArgs(NamedTuple):
    """The arrays that a `Loop` runs on. Series are in the order of `xs`, also in a reverse loop."""

    init: Mapping[Var, Tensor]  # the first value of each leaf, and of each input that stays fixed
    series: Mapping[Var, Tensor]  # the values that are given for every step
    finals: Mapping[Var, Tensor] = {}  # noqa: RUF012  (the last values of leaves that are solved)
    outside: Sequence[Outside] = ()  # for each site
    start: Array | None = None  # the values 0, 1, ... of `Loop.starts`, along funsor's axis


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """The step is a graph without exits: their masks freeze its carry and guard its results."""

    length: int
    program: Program
    carry: tuple[Leaf, ...]  # the user's; each ends as the last value of its `old`
    leaves: tuple[Leaf, ...]  # those that a strategy must advance
    outputs: Outputs
    reverse: bool = False
    exits: Exits = Exits()
    # The keys of `LoopArgs.init` and `LoopArgs.series`, which `bind` sets.
    inputs: frozenset[Var] = frozenset()
    series: frozenset[Var] = frozenset()
    # For chains: the inputs that hold their sites' values, and each site's term of the density.
    latent_inputs: Mapping[str, LatentInput] = field(default_factory=dict)
    terms: tuple[Term | None, ...] = ()
    starts: tuple[Var, ...] = ()  # leaves whose first value funsor enumerates outside the loop
    rows: tuple[Var, ...] = ()  # values to stack over time, besides the outputs
    nested: Sequence[Nested] = ()

    def step(self, inputs: Mapping[Var, Tensor], wanted: T) -> tuple[dict[Var, Array], T]:
        """One step, as a pure function that needs no handler and can be transformed at will.

        Args:
            inputs: A value for each fixed input, each leaf's `old` and one row of each series.
            wanted: Any tree of this graph's `Var`s, such as `outputs`.

        Returns:
            The next value of each leaf's `old`, and `wanted` with arrays for its `Var`s.
        """
        carry: dict[Var, Traced] = dict(self.updates)
        return self.program.run(inputs, (carry, wanted))

    def bind(self, args: LoopArgs, **changes: Any) -> tuple["Loop", LoopArgs]:
        """This loop, with `changes`, as one that takes `args`."""
        inputs, series = frozenset(args.init), frozenset(args.series)
        return replace(self, inputs=inputs, series=series, **changes), args

    def given(
        self,
        args: LoopArgs,
        series: Mapping[Var, Tensor],
        finals: Mapping[Var, Tensor],
        **changes: Any,
    ) -> tuple["Loop", LoopArgs]:
        """This loop, with some values computed for every step already, and some leaves' last."""
        args = args._replace(series={**args.series, **series}, finals={**args.finals, **finals})
        return self.bind(args, **changes)

    def part(self, args: LoopArgs, rows: Sequence[Var]) -> tuple["Loop", LoopArgs]:
        """As much of the loop as it takes to compute `rows` at every step."""
        read = self.sources(rows)
        leaves = tuple(leaf for leaf in self.leaves if leaf.old in read)
        part = Loop(self.length, Program(self.graph, {}), (), leaves, Outputs.of(), self.reverse)
        init, series = ({var: x for var, x in own.items() if var in read} for own in args[:2])
        return part.bind(LoopArgs(init, series), rows=tuple(rows))

    def fixed_values(self, args: LoopArgs) -> dict[Var, Tensor]:
        return {var: value for var, value in args.init.items() if var in self.fixed}

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @property
    def updates(self) -> Updates:
        return [(leaf.old, leaf.new) for leaf in self.leaves]

    def sources(self, targets: Iterable[Var]) -> set[Var]:
        """The inputs, at this step or any earlier one, on which `targets` depend."""
        return upstream(self.updates, targets, self.series | self.fixed)

    def reached_by(self, names: Iterable[str]) -> set[Var]:
        """The values that these latent inputs enter, at their own step or any later one."""
        return downstream(self.graph, self.updates, [self.latent_inputs[x].value for x in names])

    @cached_property
    def hidden(self) -> set[Var]:
        """The values that depend on any chain."""
        return self.reached_by(self.latent_inputs)

    @cached_property
    def fixed(self) -> frozenset[Var]:
        """The inputs that are the same at every step."""
        return self.inputs - self.series - {leaf.old for leaf in self.leaves}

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
        return ancestry(targets, self.series | self.fixed)[0]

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
            f"  series: {', '.join(map(type_name, sorted(self.series))) or 'none'}\n"
            f"  sites: {', '.join(site.spec.name for site in self.outputs.sites) or 'none'}"
        )
