"""What every kind of hidden chain does to a loop.

A chain's sites are cut: their values are inputs of the step's graph. The *state* is the part of
the carry that they feed. `detach` takes the state out, so that the rest runs as an ordinary loop,
and `finish` then uses that run's rows to put in the chain's densities, answers and last state.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, Self, TypeVar

import jax

from scanflow._ir.carried import downstream
from scanflow._ir.flat import Flat
from scanflow._ir.graph import Var
from scanflow._ir.trees import leaves_of
from scanflow._loop import Leaf, Loop
from scanflow._sites.record import Site
from scanflow._strategies.run import Results
from scanflow._tracing.frame import Context, Exit
from scanflow._types import Array, PyTree, Shaped, Tensor

T = TypeVar("T")


class Stacks(NamedTuple):
    """A loop's results, in the order of `xs`. Sites keep their places; None is one left out."""

    ys: Flat
    active: Array
    code: Array
    sites: list[Site | None]
    returns: list[Exit]
    finals: dict[Var, Array]


class Inputs(NamedTuple):
    """All that a step reads, besides a chain's state and sites. Rows are in the order of steps."""

    fixed: dict[Var, Tensor]
    rows: dict[Var, Array]


class LongTable(Protocol):
    """The live entries of a panel, as the steps of one loop."""

    loop: Loop

    def rows(self, array: Tensor, var: Var) -> Array: ...

    def starts_alike(self, leaf: Leaf) -> bool: ...


Packer = Callable[[Context, LongTable], "Chain | None"]


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


class Chain(ABC):
    def __init__(self, context: Context, loop: Loop, names: Sequence[str]) -> None:
        self.context, self.loop, self.names = context, loop, list(names)
        values = [loop.cuts[name].value for name in names]
        # A leaf that depends on the state only by freezing at an exit can run on instead, as no
        # live step sees the difference. Its last value is then lost.
        updates = [(x.old, x.unfrozen or x.new) for x in loop.leaves]
        self.dependent = downstream(loop.graph, updates, values)
        self.state = [x for x in loop.leaves if (x.unfrozen or x.new) in self.dependent]
        self.lost = [x for x in loop.leaves if x.new in self.dependent and x not in self.state]

    @classmethod
    @abstractmethod
    def find(cls, context: Context, loop: Loop) -> Self | None:
        """The loop's chain of this kind, if it has one. This looks at the graph alone."""

    @abstractmethod
    def finish(self, results: Results, stacks: Stacks) -> Stacks:
        """Correct the results of the loop that `detach` gave."""

    @abstractmethod
    def describe(self) -> str: ...

    def packer(self) -> Packer | None:
        """How to make the same chain in a long table, if it can be. It must hold no tracer."""
        return None

    def totals(self, results: Results) -> dict[str, Array]:
        """With a `packer`, in place of `finish`: the whole density of each site that it changes."""
        raise NotImplementedError

    def detach(self, loop: Loop) -> Loop:
        leaves = tuple(
            Leaf(x.path, x.old, x.unfrozen or x.new) if x in self.lost else x
            for x in loop.leaves
            if x not in self.state
        )
        self._rows = [*loop.series, *(leaf.old for leaf in leaves)]
        self._fixed = {var: x for var, x in loop.init.items() if var not in self._rows}
        is_running = any(leaf.old is loop.running for leaf in leaves)
        return replace(
            loop,
            leaves=leaves,
            rows=(*loop.rows, *self._rows),
            running=loop.running if is_running else None,
        )

    def inputs(self, results: Results) -> Inputs:
        return Inputs(self._fixed, {var: results.series(var) for var in self._rows})

    def depends(self, tree: PyTree) -> bool:
        return not self.dependent.isdisjoint(leaves_of(tree, Var))

    def in_order_of_xs(self, tree: T) -> T:
        """Series in the order of the steps, turned to that of `xs`; or back."""
        return jax.tree.map(lambda x: x[::-1], tree) if self.context.reverse else tree

    @abstractmethod
    def absent(self, what: str, like: Shaped, is_last: bool = False) -> Array:
        """What stands for a result that depends on the chain, and so has no value."""

    def without_values(self, stacks: Stacks, last: Sequence[Array | None]) -> Stacks:
        """`stacks` with the state's `last` values, and without what else depends on the chain."""
        outputs = self.loop.outputs

        def or_absent(var: Var, value: Array, what: str) -> Array:
            return self.absent(what, value) if var in self.dependent else value

        finals = dict(stacks.finals)
        for leaf, value in zip(
            [*self.state, *self.lost], [*last, *[None] * len(self.lost)], strict=True
        ):
            what = f"the final {leaf.path}"
            finals[leaf.old] = self.absent(what, leaf.old, is_last=True) if value is None else value
        ys = map(or_absent, outputs.ys.leaves, stacks.ys.leaves, outputs.ys.layout.paths)
        pairs = zip(outputs.sites, stacks.sites, strict=False)
        return stacks._replace(
            ys=stacks.ys._replace(leaves=list(ys)),
            active=or_absent(outputs.active, stacks.active, "the status"),
            code=or_absent(outputs.code, stacks.code, "the status"),
            sites=[
                x if site.info.is_sample or not self.depends(site) else None for site, x in pairs
            ],
            finals=finals,
        )
