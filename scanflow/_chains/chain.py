"""The protocol between a loop and the latent series in it that are not sampled step by step.

Such a series is a *chain*. The value of each of its sites is an input of the step's graph, a
*latent input*, and its *state* is the part of the carry that those inputs feed. A loop

1. finds its chains from the graph alone (`Chain.find`),
2. has each take its state out of the carry (`Chain.detach`),
3. runs what is left as an ordinary loop (`run_around`), and
4. gives each chain the inputs of all steps, from which it corrects the results (`Chain.finish`).

A loop has at most one chain of each kind, so unrelated series in one loop share a state. A site's
*label* is its name in the plan, which a `scope` around the model does not change. A chain is
structure, like a `Loop`: it keeps no array of a run and no handler.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple, Protocol, Self, TypeVar

import jax

from scanflow._ir.carried import downstream
from scanflow._ir.flat import Flat
from scanflow._ir.graph import Var
from scanflow._ir.trees import leaves_of
from scanflow._log import Log, Refusal
from scanflow._loop.loop import Leaf, Loop, LoopArgs
from scanflow._loop.plan import Strategy, plan_loop
from scanflow._loop.run import Evaluated, run_loop
from scanflow._sites.record import Site
from scanflow._trace.frame import Context, Exit
from scanflow._types import Array, PyTree, Shaped, Tensor

T = TypeVar("T")
Row = Mapping[Var, Tensor]  # the inputs of one step


class Stacks(NamedTuple):
    """A loop's results, in the order of `xs`. A site that is left out of the trace is None."""

    ys: Flat
    active: Array
    code: Array
    sites: list[Site | None]
    returns: list[Exit]
    finals: dict[Var, Array]


class Inputs(NamedTuple):
    """Everything that the steps read, other than a chain's state and latent inputs."""

    fixed: dict[Var, Tensor]
    rows: dict[Var, Array]  # with time first, in the order in which the steps run
    args: LoopArgs


class LongTable(Protocol):
    """The live entries of a compacted panel, as the steps of one loop."""

    loop: Loop

    def rows(self, array: Tensor, var: Var) -> Array: ...

    def starts_alike(self, leaf: Leaf) -> bool: ...


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


class Chain(ABC):
    """The latent inputs `names` of a loop, and what depends on them.

    Attributes:
        dependent: The values of the step that depend on the chain.
        state: The leaves of the carry that do.
        lost: The leaves, such as a counter, that depend on it only because it decides when the
            loop exits. They stay out of the state by running on past the exit. Live steps see the
            same values, but the final value is unavailable.
    """

    def __init__(self, loop: Loop, names: Sequence[str]) -> None:
        self.loop, self.names = loop, list(names)
        self.latent_inputs = [loop.latent_inputs[name].value for name in names]
        updates = [(x.old, x.unfrozen or x.new) for x in loop.leaves]
        self.dependent = downstream(loop.graph, updates, self.latent_inputs)
        self.state = [x for x in loop.leaves if (x.unfrozen or x.new) in self.dependent]
        self.lost = [x for x in loop.leaves if x.new in self.dependent and x not in self.state]

    @classmethod
    @abstractmethod
    def find(cls, context: Context, loop: Loop) -> Self | None:
        """The loop's chain of this kind, if it has one. It may raise `Retrace`."""

    def detach(self, context: Context, loop: Loop, args: LoopArgs) -> tuple[Loop, LoopArgs]:
        """The loop without the state. It also stacks the `Inputs` that the chain will need."""
        leaves = tuple(
            Leaf(x.path, x.old, x.unfrozen or x.new) if x in self.lost else x
            for x in loop.leaves
            if x not in self.state
        )
        is_running = any(leaf.old is loop.exits.running for leaf in leaves)
        exits = loop.exits if is_running else loop.exits._replace(running=None)
        rows = (*loop.rows, *_varying_inputs(leaves, args))
        return loop.bind(args, leaves=leaves, exits=exits, rows=rows)

    @abstractmethod
    def finish(self, context: Context, inputs: Inputs, stacks: Stacks) -> Stacks:
        """Add the chain's densities, its last state and its query results to `stacks`."""

    @abstractmethod
    def absent(self, context: Context, what: str, like: Shaped, is_last: bool) -> Array:
        """A stand-in for an output or a final leaf that depends on the chain, so has no value."""

    def require_compactable(self, context: Context) -> None:
        """Raise a `Refusal` unless `compacted` is worth trying."""
        raise Refusal(f"the series of {quoted(self.names)} needs the padded loop")

    def compacted(self, table: LongTable) -> "Chain":
        """The same chain in the long loop of a compacted panel. It may raise a `Refusal`."""
        raise NotImplementedError

    def log_evidence(self, context: Context, inputs: Inputs) -> dict[str, Array]:
        """In that long loop, the total log density of each site that the chain enters."""
        raise NotImplementedError

    def depends(self, tree: PyTree) -> bool:
        return not self.dependent.isdisjoint(leaves_of(tree, Var))

    def in_order_of_xs(self, tree: T) -> T:
        """Convert series between the order in which the steps run and the order of `xs`."""
        return jax.tree.map(lambda x: x[::-1], tree) if self.loop.reverse else tree

    def without_values(
        self, context: Context, stacks: Stacks, last: Sequence[Array | None]
    ) -> Stacks:
        """`stacks` with the state's `last` values, and without what else depends on the chain."""
        outputs, finals = self.loop.outputs, dict(stacks.finals)

        def or_absent(var: Var, value: Array, what: str) -> Array:
            return self.absent(context, what, value, False) if var in self.dependent else value

        for leaf, value in zip_longest([*self.state, *self.lost], last):
            what = f"the final {leaf.path}"
            finals[leaf.old] = (
                self.absent(context, what, leaf.old, True) if value is None else value
            )
        ys = map(or_absent, outputs.ys.leaves, stacks.ys.leaves, outputs.ys.layout.paths)
        gone = [i for i, x in enumerate(outputs.sites) if not x.spec.is_sample and self.depends(x)]
        return stacks._replace(
            ys=stacks.ys._replace(leaves=list(ys)),
            active=or_absent(outputs.active, stacks.active, "the status"),
            code=or_absent(outputs.code, stacks.code, "the status"),
            sites=[None if i in gone else site for i, site in enumerate(stacks.sites)],
            finals=finals,
        )


def run_around(
    context: Context,
    loop: Loop,
    args: LoopArgs,
    chains: Sequence[Chain],
    strategy: Strategy,
    log: Log,
) -> tuple[Loop, Evaluated, list[Inputs]]:
    """Run a loop without its chains. This gives the loop that ran, and each chain's inputs."""
    detached = []
    for chain in chains:
        loop, args = chain.detach(context, loop, args)
        detached.append((loop, args))
    evaluated = run_loop(loop, args, plan_loop(loop, strategy, log))
    return loop, evaluated, [inputs_of(*pair, evaluated) for pair in detached]


def inputs_of(loop: Loop, args: LoopArgs, evaluated: Evaluated) -> Inputs:
    """The inputs of a chain whose `detach` gave this loop, from a run of it."""
    varying = [var for var in _varying_inputs(loop.leaves, args) if var in loop.rows]
    rows = {var: evaluated.series(var) for var in varying}
    fixed = {var: x for var, x in loop.fixed_values(args).items() if var.node is None}
    return Inputs(fixed, {var: x[::-1] if loop.reverse else x for var, x in rows.items()}, args)


def _varying_inputs(leaves: Sequence[Leaf], args: LoopArgs) -> list[Var]:
    """The leaves, and the series that are inputs of the graph.

    A pass may also have given a series for a value inside the graph, such as a mask. Those are left
    out, since a chain must see how they follow from the inputs.
    """
    return [*(var for var in args.series if var.node is None), *(leaf.old for leaf in leaves)]
