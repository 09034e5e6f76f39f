"""A loop over many members, written with a plate or inside `sf.map`, presented in one way.

With a plate, the step handles all the members at once, and each of its arrays may have an axis for
them. Inside a map, the step handles one member, and the members' axis exists only in the map's own
graph. A `Panel` hides that: for each input of the step it gives one array, with the positions of
its time and member axes. All series are in the order of `xs`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._ir.compiled import evaluate_now
from scanflow._ir.graph import Var
from scanflow._ir.narrowing import Demand
from scanflow._ir.trees import map_leaves
from scanflow._log import Refusal
from scanflow._loop.block import Block
from scanflow._loop.loop import Loop, LoopArgs, Nested
from scanflow._loop.static import series_of, traced_inputs, unknown_values, with_constant_sources
from scanflow._predication.evaluate import Evaluation
from scanflow._tuning import tuning
from scanflow._types import Array, Tensor


class Source(NamedTuple):
    """An array, and which of its axes run over the steps and over the members, if any do."""

    array: Tensor
    time: int | None
    member: int | None


class Panel(ABC):
    """A padded loop, with access to its inputs for all steps and members.

    Attributes:
        loop: The padded loop.
        count: The number of members.
        copies: How often that loop runs: once for a plate, and once for each member of a map.
        unknown: The values of its step that cannot be computed while tracing.
    """

    loop: Loop
    count: int
    copies: int
    unknown: set[Var]

    @abstractmethod
    def axis(self, rank: int) -> int | None:
        """The members' axis in an array of the step that is shaped like a site's batch."""

    @abstractmethod
    def leading(self, var: Var) -> Demand:
        """One member's share of a leaf or an output, whose leading axes are those of the mask."""

    @abstractmethod
    def source(self, demand: Demand) -> Source:
        """An input of the step, for all steps and members."""

    @abstractmethod
    def over_time(self, array: Tensor, demand: Demand) -> Source:
        """The same for an array that is laid out as the trace would show a value of the step."""

    @abstractmethod
    def known(self, rows: Sequence[Var]) -> dict[Var, np.ndarray]:
        """Values that are not `unknown`, each laid out as the trace would show it."""

    def live_entries(self) -> np.ndarray:
        """Where any part of the step is live, of shape `(members, steps)`."""
        masks = list(dict.fromkeys(self.loop.exits.masks.values()))
        if not self.unknown.isdisjoint(masks):
            raise Refusal("the exits depend on a latent or a traced value, not on the data alone")
        entries = np.zeros((self.count, self.loop.length), bool)
        for var, values in self.known(masks).items():
            _, time, member = self.over_time(values, Demand(var, self.axis(len(var.shape))))
            entries |= np.moveaxis(values, (member, time), (0, 1)).reshape(entries.shape)  # type: ignore[arg-type]
        return entries


class PlatePanel(Panel):
    def __init__(self, loop: Loop, args: LoopArgs) -> None:
        shape, *others = {mask.shape for mask in loop.exits.masks.values()}
        if others or math.prod(shape) > max(shape):
            raise Refusal("its exits do not all run along one axis of members")
        if any(site.spec.time_rank for site in loop.outputs.sites):
            raise Refusal("its step holds another loop with sites")
        limit = tuning().largest_panel
        self._args = with_constant_sources(loop, args, loop.exits.masks.values(), limit)
        self.loop, self.count, self.copies = loop, max(shape), 1
        # The members' axis in a mask, counted from the left, and the mask's rank.
        self._axis, self._rank = shape.index(self.count), len(shape)
        traced = traced_inputs(loop, self._args, limit)
        self.unknown = unknown_values(loop, traced, limit // max(loop.length, 1))

    def axis(self, rank: int) -> int | None:
        return rank - self._rank + self._axis

    def leading(self, var: Var) -> Demand:
        has_axis = var.shape[self._axis : self._axis + 1] == (self.count,)
        return Demand(var, self._axis if has_axis else None)

    def source(self, demand: Demand) -> Source:
        if demand.var in self._args.series:
            return self.over_time(self._args.series[demand.var], demand)
        fixed = {**self.loop.graph.constants, **self._args.init}
        return Source(fixed[demand.var], None, demand.axis)

    def over_time(self, array: Tensor, demand: Demand) -> Source:
        return Source(array, 0, None if demand.axis is None else demand.axis + 1)

    def known(self, rows: Sequence[Var]) -> dict[Var, np.ndarray]:
        # `solve_static` has usually found the masks already.
        found = {var: np.asarray(self._args.series[var]) for var in rows if var in self.loop.series}
        rest = [var for var in rows if var not in found]
        if not rest:
            return found
        return found | evaluate_now(lambda: series_of(self.loop, self._args, rest))


class MapPanel(Panel):
    def __init__(self, outer: Loop, args: LoopArgs, nested: Nested) -> None:
        self.loop, self.count, self.copies = nested.loop, outer.length, outer.length
        self._outer, self._inputs = outer, nested.inputs
        ties = {own: var for own, var in nested.inputs.items() if isinstance(var, Var)}
        if not outer.hidden.isdisjoint(ties.values()):
            raise Refusal("its loop reads a hidden state from outside itself")
        limit, deciding = tuning().largest_panel, self.loop.sources(self.loop.exits.masks.values())
        targets = [var for own, var in ties.items() if own in deciding]
        self._args = with_constant_sources(outer, args, targets, limit)
        unknown = unknown_values(outer, traced_inputs(outer, self._args, limit), 0)
        traced = traced_inputs(self.loop, LoopArgs({}, {}), limit)
        traced |= {own for own, var in ties.items() if var in unknown}
        self.unknown = unknown_values(self.loop, traced, limit // self.loop.length)

    def axis(self, rank: int) -> int | None:
        return None

    def leading(self, var: Var) -> Demand:
        return Demand(var, None)

    def source(self, demand: Demand) -> Source:
        own, shared = self._all_values
        is_own, is_series = demand.var in own, demand.var in self.loop.series
        array = own[demand.var] if is_own else (self.loop.graph.constants | shared)[demand.var]
        return Source(array, int(is_own) if is_series else None, 0 if is_own else None)

    def over_time(self, array: Tensor, demand: Demand) -> Source:
        return Source(array, 1, 0)

    @cached_property
    def _all_values(self) -> tuple[dict[Var, Array], dict[Var, Tensor]]:
        return self._values(self._inputs)

    def _values(self, inputs: Iterable[Var]) -> tuple[dict[Var, Array], dict[Var, Tensor]]:
        """Some inputs of the loop: those that differ between members, stacked, and the others."""
        outer, given = self._outer, {var: self._inputs[var] for var in inputs}
        each = {own: x for own, x in given.items() if isinstance(x, Var) and x in outer.varying}
        rows = list(each.values())
        stacked = Block(outer, self._args, 0, outer.length, rows).series(rows)
        # Data that pass straight through the map's graph must stay concrete.
        fixed = outer.graph.constants | outer.fixed_values(self._args)
        shared = {own: x for own, x in given.items() if own not in each}
        shared = map_leaves(lambda var: fixed.get(var, var), shared, Var)
        return dict(zip(each, stacked, strict=True)), Evaluation.of(outer.graph, fixed, shared)

    def known(self, rows: Sequence[Var]) -> dict[Var, np.ndarray]:
        loop, read = self.loop, self.loop.sources(rows)

        def of_all_members() -> dict[Var, Array]:
            own, shared = self._values(var for var in self._inputs if var in read)

            def of_member(arrays: dict[Var, Array]) -> dict[Var, Array]:
                values = shared | arrays
                series = {var: values.pop(var) for var in list(values) if var in loop.series}
                return series_of(loop, LoopArgs(values, series), rows)

            return jax.vmap(of_member, axis_size=self.count)(jax.tree.map(jnp.asarray, own))

        return evaluate_now(of_all_members) if rows else {}
