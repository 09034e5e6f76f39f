"""A traced loop: its structure (`Loop`), kept apart from its arrays (`LoopArgs`).

A `Loop` is to its arguments what a jaxpr is to its inputs. It holds no tracer, and it compares and
hashes by identity, so it can outlive its trace and be a static argument of `jax.jit`. A pass takes
the pair and returns a new pair, and `run_loop` evaluates it.

The graph of one step has three kinds of input. For a loop of T steps, `LoopArgs` supplies:

    a leaf of the carry    its first value          shape S
    a fixed input          its only value           shape S
    a series               one row for each step    shape (T, *S)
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
    """One array of the carry: `old` is its value before a step, and `new` its value after."""

    path: str
    old: Traced
    new: Traced
    # Whether `new` is `where(live, value, old)` with a mask that stays false once it is false.
    freezes: bool = False
    writes: Writes | None = None  # set if `new` is `old` with only these rows overwritten
    unfrozen: Traced = None  # in a loop with chains, `new` as if no element had exited


class FromCarry(NamedTuple):
    """A value of `return_if` that can be rebuilt from the final carry, so it need not be stacked.

    The exit freezes the leaf at `position`. The returned array is that frozen leaf, with the
    `writes` that the last step made before it returned.
    """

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
    """The masks that replace a step's calls of `break_if`, `continue_if` and `return_if`."""

    running: Traced = None  # the leaf that marks the elements that have not exited, if any
    # `masks[k]` says where the code after k exits is live. `skips` holds the depths of the exits
    # that are `continue_if`.
    masks: Mapping[int, Traced] = {}  # noqa: RUF012  (never changed in place)
    skips: frozenset[int] = frozenset()
    # The returned arrays that can be rebuilt from the carry, by (return index, leaf index).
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
    # The values that are given for every step: inputs, and any others that a pass has computed.
    series: Mapping[Var, Tensor]
    finals: Mapping[Var, Tensor] = {}  # noqa: RUF012  (the last values of leaves that are solved)
    outside: Sequence[Outside] = ()  # for each site
    start: Array | None = None  # the values 0, 1, ... of `Loop.starts`, along funsor's axis


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """The graph of one step, and the role of each of its inputs and results.

    The graph has no exits. They have become masks, which freeze the carry and guard the results.
    """

    length: int
    program: Program
    carry: tuple[Leaf, ...]  # the user's leaves; their final values are keyed by `old`
    leaves: tuple[Leaf, ...]  # the leaves still to be computed, including the exit's mask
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
        """Apply `changes`, make the keys of `args` the loop's inputs, and return the new pair."""
        inputs, series = frozenset(args.init), frozenset(args.series)
        return replace(self, inputs=inputs, series=series, **changes), args

    def given(
        self,
        args: LoopArgs,
        series: Mapping[Var, Tensor],
        finals: Mapping[Var, Tensor],
        **changes: Any,
    ) -> tuple["Loop", LoopArgs]:
        """Like `bind`, but first add precomputed series and final values of leaves to `args`."""
        args = args._replace(series={**args.series, **series}, finals={**args.finals, **finals})
        return self.bind(args, **changes)

    def part(self, args: LoopArgs, rows: Sequence[Var]) -> tuple["Loop", LoopArgs]:
        """Return the smallest part of the loop that computes `rows` at every step."""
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
        """The values that depend on these latent inputs, at the same step or any later one."""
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
        """The values that a run must return for every step."""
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
        """Whether any result depends on code that must be evaluated under a mask."""
        return any(group_of(node) for node in self.nodes)

    @cached_property
    def must_follow_exits(self) -> bool:
        """Whether the step holds code that is unsafe to run after an exit, as a while loop is."""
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
