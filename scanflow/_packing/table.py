"""The live entries of a panel, member after member, as the steps of one long loop."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.graph import Node, Var, new_input, stage
from scanflow._ir.narrowing import Demand, Entangled, Narrowing, Rule
from scanflow._ir.trees import extend_to, is_key, map_leaves
from scanflow._loop import Leaf, Loop, Outputs, Term
from scanflow._marginal.accelerator import Sparse
from scanflow._packing.panel import Panel, Source, bare_site
from scanflow._predication.evaluate import Program
from scanflow._predication.guards import group_of, guard_like
from scanflow._sites.record import Site
from scanflow._tracing.frame import Cut
from scanflow._tuning import tuning
from scanflow._types import Array, Tensor


class _OneMember(Narrowing):
    """Each guard gets the member's own mask, and goes if that holds at every entry."""

    def __init__(self, panel: Panel, targets: Iterable[Demand], stops: set[Var]) -> None:
        self._panel = panel
        super().__init__(panel.loop.graph, targets, stops)

    def rule(self, node: Node, demand: Demand) -> Rule:
        if group_of(node) is None:
            return super().rule(node, demand)

        def apply(_: Array, value: Tensor, mask: Tensor) -> Tensor:
            is_certain = isinstance(mask, np.ndarray) and mask.all()
            return value if is_certain else guard_like(node, value, mask)

        mask = node.inputs[-1]
        own = Demand.of(mask, self._panel.axis(len(mask.shape)))
        return Rule([Demand(node.inputs[0], demand.axis), own], apply)


class Table:
    """
    Attributes:
        loop: The long loop. Its carry starts afresh at each member's first entry.
        known: Values that follow from the data, over all steps and members.
    """

    def __init__(
        self,
        panel: Panel,
        entries: np.ndarray,
        outputs: Sequence[Var],
        sparse: Mapping[int, Sparse],
    ) -> None:
        """`entries` is a mask of `(members, steps)`. `outputs` are wanted besides the densities."""
        self._panel, self._sparse, self._shape = panel, sparse, entries.shape
        loop = panel.loop
        self.members, steps = np.nonzero(entries[:, ::-1] if panel.reverse else entries)
        self.steps = loop.length - 1 - steps if panel.reverse else steps
        self._is_first = np.diff(self.members, prepend=-1) != 0

        self._leaves = [leaf for leaf in loop.leaves if leaf.old in panel.unknown]
        self._own = {leaf.old: panel.leading(leaf.old) for leaf in self._leaves}
        self._wanted = (
            [panel.leading(leaf.new) for leaf in self._leaves],
            list(
                map(
                    self._of_site,
                    loop.outputs.sites,
                    loop.terms or [None] * len(loop.outputs.sites),
                )
            ),
            list(map(panel.leading, outputs)),
        )
        limit = tuning().largest_panel // (
            loop.length * (panel.count if panel.axis(0) is None else 1)
        )
        # A leaf or a mask must be among them, but other values can be computed in the step.
        stops = {var for var in loop.varying - panel.unknown if var.size <= limit}
        targets = jax.tree.leaves(self._wanted, lambda x: isinstance(x, Demand))
        self._narrowing = _OneMember(panel, [x for x in targets if isinstance(x, Demand)], stops)
        sources = self._narrowing.sources
        if any(self._own.get(x.var, x) != x for x in sources):
            raise Entangled

        olds = {leaf.old for leaf in loop.leaves}
        rows = [x.var for x in sources if x.var.node or x.var in olds - panel.unknown]
        lives = [x.live for x in loop.outputs.sites if x.info.method and x.live in stops]
        self.known = panel.known(list(dict.fromkeys([*rows, *lives])))
        self.loop, self._outputs = self._long_loop(outputs)

    def _of_site(self, site: Site, term: Term | None) -> tuple[Site | None, Term | None]:
        """The site and its term, with a demand in the place of each value that is needed."""
        if site.log_prob is None:
            return None, None
        axis = self._panel.axis(site.batch_rank)
        site = bare_site(site)
        if not self._panel.loop.cuts:
            site = site._replace(value=None, live=None, answers={})
        elif site.info.label in self._panel.loop.cuts or site.info.is_summed_out:
            name = site.info.label if site.info.method else site.info.name
            cut = self._panel.loop.cuts[name].value
            self._own[cut] = Demand.of(cut, self._panel.axis(len(cut.shape) - site.fn.event_dim))
        return map_leaves(
            lambda var: Demand.of(var, axis if var.shape else None), (site, term), Var
        )

    def _long_loop(self, outputs: Sequence[Var]) -> tuple[Loop, dict[Var, Var]]:
        loop, length = self._panel.loop, len(self.members)
        values = {x: self._at_entries(x) for x in self._narrowing.sources if x.var not in self._own}
        starts = [self._at_entries(self._own[leaf.old]) for leaf in self._leaves]
        series: list[Tensor] = []

        def step() -> tuple:
            rows = []

            def read(value: Tensor, is_series: bool) -> Tensor:
                if not is_series:
                    return value
                series.append(value)
                rows.append(new_input(jax.ShapeDtypeStruct(value.shape[1:], value.dtype)))
                return rows[-1]

            given = {demand: read(*value) for demand, value in values.items()}
            inputs = {
                var: new_input(jax.ShapeDtypeStruct(own.shape, var.dtype))
                for var, own in self._own.items()
            }
            given |= {self._own[var]: x for var, x in inputs.items()}
            is_first = read(self._is_first, True)
            for leaf, start in zip(self._leaves, starts, strict=True):
                given[self._own[leaf.old]] = jnp.where(is_first, read(*start), inputs[leaf.old])
            found = self._narrowing.run(given, read(self.members.astype("int32"), True))  # type: ignore[arg-type]
            wanted = map_leaves(lambda x: jnp.asarray(found[x], x.var.dtype), self._wanted, Demand)
            return wanted, list(inputs.values()), rows

        graph, ((news, sites, results), inputs, rows) = stage(step)
        own = dict(zip(self._own, inputs, strict=True))
        leaves = tuple(
            Leaf(x.path, own[x.old], new) for x, new in zip(self._leaves, news, strict=True)
        )
        cuts = {name: Cut(own[cut.value], cut.choices) for name, cut in loop.cuts.items()}
        init: dict[Var, Tensor] = {
            x.value: np.full(x.value.shape, 0 if x.choices is None else x.choices[0], x.value.dtype)
            for x in cuts.values()
        }
        for leaf, (start, is_series) in zip(leaves, starts, strict=True):
            init[leaf.old] = np.zeros(leaf.old.shape, leaf.old.dtype) if is_series else start
        self._alike = {x.old for x, (_, differs) in zip(leaves, starts, strict=True) if not differs}
        kept = [pair for pair in sites if pair[0] is not None]
        long = Loop(
            length,
            Program(graph, {}),
            leaves,
            leaves,
            init,
            dict(zip(rows, series, strict=True)),
            Outputs.of([site for site, _ in kept]),
            cuts=cuts,
            terms=tuple(term for _, term in kept),
            rows=tuple(results),
        )
        return long, dict(zip(outputs, results, strict=True))

    def _at_entries(self, demand: Demand) -> tuple[Tensor, bool]:
        """An input of the step, and whether it differs between entries."""
        var, panel = demand.var, self._panel
        is_known = var in self.known and var not in self._own
        source = panel.over_time(self.known[var], demand) if is_known else panel.source(demand)
        if not jax_internals.is_tracer(source.array) and not is_key(var):
            source = source._replace(array=np.asarray(source.array, var.dtype))
        if source.time is None and source.member is None:
            return source.array, False
        rows = self._take(source, self.steps, self.members).reshape(-1, *demand.shape)
        if isinstance(rows, np.ndarray) and (rows == rows[0]).all():
            return rows[0, ...], False
        return rows, True

    def _take(self, source: Source, steps: np.ndarray | None, members: np.ndarray) -> Tensor:
        array, pairs = source.array, [(source.time, steps), (source.member, members)]
        axes, indices = zip(*(pair for pair in pairs if pair[0] is not None), strict=True)
        if id(array) in self._sparse:
            values, places = self._sparse[id(array)]
            own = self._take(source._replace(array=places), steps, members)
            return _read(values.ravel(), np.asarray(own))
        if isinstance(array, np.ndarray):
            return np.moveaxis(array, axes, range(len(axes)))[indices]
        table = jnp.moveaxis(array, axes, range(len(axes)))
        flat = np.asarray(np.ravel_multi_index(indices, table.shape[: len(axes)]))
        return _read(table.reshape(-1, *table.shape[len(axes) :]), flat)

    def rows(self, array: Tensor, var: Var) -> Array:
        """The entries of a series of a leaf or a cut, which is in the order of `xs`."""
        own = self._own[var]
        rows = self._take(self._panel.over_time(array, own), self.steps, self.members)
        return jnp.asarray(rows).reshape(-1, *own.shape)

    def starts_alike(self, leaf: Leaf) -> bool:
        """Whether a leaf of the long loop has one first value for all members."""
        return leaf.old in self._alike

    def stacked(self, var: Var, series: Mapping[Var, Array]) -> Array:
        """An output over all members and steps, with zeros at dead entries."""
        places = np.full(self._shape, -1)
        places[self.members, self.steps] = np.arange(len(self.members))
        values, axis = _read(series[self._outputs[var]], places), self._panel.leading(var).axis
        return values if axis is None else jnp.moveaxis(values, 0, axis + 1)

    def last(self, leaf: Leaf, series: Mapping[Var, Array]) -> Array:
        """A leaf of every member, after the last step."""
        count, own = self._panel.count, self._own[leaf.old]
        places = np.full(count, -1)
        np.maximum.at(places, self.members, np.arange(len(self.members)))
        source = self._panel.source(own)
        start = (
            source.array if source.member is None else self._take(source, None, np.arange(count))
        )
        start = jnp.reshape(start, (-1, *own.shape))
        values = _read(series[self._outputs[leaf.new]], places)
        values = jnp.where(extend_to(places >= 0, values.ndim), values, start)
        return values if own.axis is None else jnp.moveaxis(values, 0, own.axis)

    @cached_property
    def work(self) -> int:
        """A rough count of the operations of the long loop, reading its inputs included."""
        return work_of(self.loop) + self.loop.length * sum(var.size for var in self.loop.series)


def work_of(loop: Loop) -> int:
    varying = (node for node in loop.nodes if not loop.varying.isdisjoint(node.outputs))
    return loop.length * sum(node.cost for node in varying)


def _read(table: Array, places: np.ndarray) -> Array:
    """Rows of a table, and zeros for the place -1."""
    if places.size == len(table) and (places.ravel() == np.arange(len(table))).all():
        return table.reshape(*places.shape, *table.shape[1:])
    rows = table.at[np.maximum(places, 0).astype("int32")].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    return (
        rows
        if places.min() >= 0
        else jnp.where(extend_to(places >= 0, rows.ndim), rows, 0).astype(table.dtype)
    )
