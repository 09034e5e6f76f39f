"""A loop over many members, written with a plate or inside `sf.map`, seen in one way."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.compiled import compiled
from scanflow._ir.graph import Var
from scanflow._ir.narrowing import Demand
from scanflow._ir.trees import map_leaves
from scanflow._loop import Loop, Nested
from scanflow._passes.constants import (
    run_part,
    traced_inputs,
    unknown_values,
    with_constant_sources,
)
from scanflow._predication.evaluate import Evaluation, Program
from scanflow._sites.record import Site
from scanflow._strategies.block import Block
from scanflow._tracing.frame import real_handler
from scanflow._tuning import tuning
from scanflow._types import Array, Tensor, Traced


class Source(NamedTuple):
    """An array, and which of its axes run over the steps and over the members."""

    array: Tensor
    time: int | None
    member: int | None


class Panel(ABC):
    """Its series are in the order of `xs`."""

    loop: Loop
    reverse: bool
    count: int
    unknown: set[Var]  # the values that are not known while tracing

    @abstractmethod
    def axis(self, rank: int) -> int | None:
        """The members' axis in an array that lines up with a mask as a site's batch does."""

    @abstractmethod
    def leading(self, var: Var) -> Demand:
        """A member's share of a leaf or an output."""

    @abstractmethod
    def source(self, demand: Demand) -> Source:
        """An input of the step."""

    @abstractmethod
    def over_time(self, array: Tensor, demand: Demand) -> Source:
        """An array laid out like a site of the loop, which holds a value at every step."""

    @abstractmethod
    def _stack(self, rows: Sequence[Var]) -> list[Array]: ...

    def known(self, rows: Sequence[Var]) -> dict[Var, np.ndarray]:
        """Values that follow from the data, each laid out like a site."""
        with jax_internals.right_now():
            found = jax.device_get(compiled(lambda: self._stack(rows))) if rows else []
        return dict(zip(rows, found, strict=True))

    def _run(self, loop: Loop, rows: Sequence[Var]) -> list[Array]:
        part = loop.part(rows)
        results = run_part(part.reversed() if self.reverse else part, rows)
        return [results.series(var)[:: -1 if self.reverse else 1] for var in rows]

    def _unknown(self, inputs: set[Var]) -> set[Var]:
        cuts = {cut.value for cut in self.loop.cuts.values()}
        return unknown_values(self.loop, inputs | cuts, tuning().largest_panel // self.loop.length)


class PlatePanel(Panel):
    def __init__(self, loop: Loop, reverse: bool, mask_shape: tuple[int, ...]) -> None:
        limit = tuning().largest_panel
        self.loop = with_constant_sources(loop, loop.masks.values(), limit)
        self.reverse, self.count = reverse, max(mask_shape)
        self._first, self._rank = mask_shape.index(self.count), len(mask_shape)
        self.unknown = self._unknown(traced_inputs(self.loop, limit))

    def axis(self, rank: int) -> int | None:
        return rank - self._rank + self._first

    def leading(self, var: Var) -> Demand:
        has_axis = var.shape[self._first : self._first + 1] == (self.count,)
        return Demand(var, self._first if has_axis else None)

    def source(self, demand: Demand) -> Source:
        array = self.loop.inputs[demand.var]
        if demand.var in self.loop.series:
            return self.over_time(array, demand)
        return Source(array, None, demand.axis)

    def over_time(self, array: Tensor, demand: Demand) -> Source:
        return Source(array, 0, None if demand.axis is None else demand.axis + 1)

    def _stack(self, rows: Sequence[Var]) -> list[Array]:
        return self._run(self.loop, rows)


class MapPanel(Panel):
    def __init__(self, outer: Loop, nested: Nested) -> None:
        self.loop, self.reverse, self.count = nested.loop, nested.reverse, outer.length
        self._inputs = dict(zip(self.loop.inputs, nested.inputs, strict=True))
        limit, deciding = tuning().largest_panel, self.loop.sources(self.loop.masks.values())
        traced = {own: var for own, var in self._inputs.items() if isinstance(var, Var)}
        self._outer = with_constant_sources(
            outer, [var for own, var in traced.items() if own in deciding], limit
        )
        cuts = {cut.value for cut in outer.cuts.values()}
        self.reads_hidden = not outer.graph.descendants(cuts).isdisjoint(traced.values())
        unknown = unknown_values(self._outer, traced_inputs(self._outer, limit) | cuts, 0)
        self.unknown = self._unknown({own for own, var in traced.items() if var in unknown})

    def axis(self, rank: int) -> int | None:
        return None

    def leading(self, var: Var) -> Demand:
        return Demand(var, None)

    def source(self, demand: Demand) -> Source:
        own, shared = self._all_values
        is_own, is_series = demand.var in own, demand.var in self.loop.series
        array = own[demand.var] if is_own else shared[demand.var]
        return Source(array, int(is_own) if is_series else None, 0 if is_own else None)

    def over_time(self, array: Tensor, demand: Demand) -> Source:
        return Source(array, 1, 0)

    @cached_property
    def _all_values(self) -> tuple[dict[Var, Array], dict[Var, Tensor]]:
        return self._values(list(self._inputs))

    def _values(self, inputs: Sequence[Var]) -> tuple[dict[Var, Array], dict[Var, Tensor]]:
        """The inputs that differ between members, stacked, and the others."""
        outer, given = self._outer, {var: self._inputs[var] for var in inputs}
        traced = {own: var for own, var in given.items() if isinstance(var, Var)}
        each = {own: var for own, var in traced.items() if var in outer.varying}
        fixed = [var for own, var in traced.items() if own not in each]
        # Data that pass straight through must stay concrete.
        values = {var: outer.inputs[var] for var in fixed if var in outer.inputs}
        rest = [var for var in fixed if var not in values]
        values |= zip(
            rest, Evaluation(outer.graph, outer.fixed, rest, in_loop=True)(rest), strict=True
        )
        rows = list(each.values())
        stacked = Block(outer, dict(outer.series), outer.length, rows).series(rows)
        shared = {
            own: values[x] if own in traced else x for own, x in given.items() if own not in each
        }
        return dict(zip(each, stacked, strict=True)), shared

    def _stack(self, rows: Sequence[Var]) -> list[Array]:
        loop, read = self.loop, self.loop.sources(rows)
        own, shared = self._values([var for var in self._inputs if var in read])

        def of_member(arrays: list[Array]) -> list[Array]:
            values = shared | dict(zip(own, arrays, strict=True))
            init = {var: x for var, x in values.items() if var not in loop.series}
            series = {var: x for var, x in values.items() if var in loop.series}
            return self._run(replace(loop, init=init, series=series), rows)

        return jax.vmap(of_member, axis_size=self.count)(list(map(jnp.asarray, own.values())))


def without_tracers(loop: Loop) -> tuple[Loop, list[Traced]]:
    """A loop that may outlive the trace it was made in, and the values of its `inputs`."""
    graph = copy.copy(loop.graph)
    graph.constants = {v: x for v, x in graph.constants.items() if not isinstance(x, jax.Array)}
    init = {v: x for v, x in loop.graph.constants.items() if v not in graph.constants}
    sites = list(map(bare_site, loop.outputs.sites))
    whole = replace(
        loop,
        program=Program(graph, {}),
        init=init | dict(loop.init),
        outputs=loop.outputs._replace(sites=sites),
    )
    blank = replace(whole, init=dict.fromkeys(whole.init), series=dict.fromkeys(whole.series))  # type: ignore[arg-type]
    return blank, list(whole.inputs.values())


def bare_site(site: Site) -> Site:
    """As much of a site as its density needs."""
    real = tuple(map(real_handler, site.info.observers))
    info = replace(site.info, observers=real, guide=None, dead_key=None)
    message = map_leaves(lambda _: None, site.message, Var)
    fn = map_leaves(lambda _: None, site.fn, Var)
    return Site(info, message, site.value, site.live, fn, site.log_prob, answers=site.answers)
