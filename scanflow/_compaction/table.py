"""The live entries of a panel, member after member, as the steps of one long loop.

The long loop's step is the padded step, narrowed to one member by `_ir.narrowing`. A `Demand` names
a value of the padded step and the axis along which that member's share is taken. The narrowing
starts from the demands for the densities, the new carry and the outputs, and ends at the inputs of
the step and at the values that the data alone give. Those are gathered at the live entries, and
become the series of the long loop. If a demand comes to ask for the whole of a leaf, the members
read each other, and the panel is refused.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._chains.accelerator import Sparse
from scanflow._compaction.panel import Panel, Source
from scanflow._compat import jax_internals
from scanflow._ir.graph import Node, Var, new_input, stage
from scanflow._ir.narrowing import Demand, Entangled, Narrowing, Rule
from scanflow._ir.trees import extend_to, is_key, leaves_of, map_leaves
from scanflow._log import Refusal
from scanflow._loop.loop import Leaf, Loop, LoopArgs, Outputs, Term
from scanflow._loop.run import Evaluated
from scanflow._predication.evaluate import Program
from scanflow._predication.guards import group_of, guard_like
from scanflow._sites.record import Site
from scanflow._trace.frame import LatentInput
from scanflow._tuning import tuning
from scanflow._types import Array, Tensor


class _OneMember(Narrowing):
    """Gives each guard the member's own mask, and drops it if that holds at every live entry."""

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
    """The long loop of a panel, and the conversions between its rows and the padded arrays.

    Args:
        entries: The live entries, of shape `(members, steps)`.
        outputs: The values of the padded step that are wanted besides the densities.
        sparse: As in `Accelerator`.

    Attributes:
        loop, args: The long loop. Its carry starts afresh at each member's first entry.
        members, steps: For each step of the long loop, the entry of the panel that it stands for.
        known: Values of the padded step that the data alone give, for all steps and members.
    """

    def __init__(
        self,
        panel: Panel,
        entries: np.ndarray,
        outputs: Sequence[Var],
        sparse: Mapping[int, Sparse],
    ) -> None:
        self._panel, self._sparse, self._shape = panel, sparse, entries.shape
        loop = panel.loop
        self.members, steps = np.nonzero(entries[:, ::-1] if loop.reverse else entries)
        self.steps = loop.length - 1 - steps if loop.reverse else steps
        self._leaves = [leaf for leaf in loop.leaves if leaf.old in panel.unknown]
        # The inputs that stay inputs in the long loop: those leaves, and the latent inputs.
        self._inputs = {leaf.old: panel.leading(leaf.old) for leaf in self._leaves}
        pairs = zip_longest(loop.outputs.sites, loop.terms)
        self._wanted = (
            [panel.leading(leaf.new) for leaf in self._leaves],
            [self._of_site(site, term) for site, term in pairs if site.log_prob is not None],
            {var: panel.leading(var) for var in outputs},
        )
        # What the data alone give is computed now, unless that would take too much memory.
        limit = tuning().largest_panel // (loop.length * panel.copies)
        stops = {var for var in loop.varying - panel.unknown if var.size <= limit}
        try:
            self._narrowing = _OneMember(panel, leaves_of(self._wanted, Demand), stops)
            sources = self._narrowing.sources
            if any(self._inputs.get(x.var, x) != x for x in sources):
                raise Entangled
        except Entangled:
            raise Refusal(
                "the members may read each other, or cannot be taken one by one"
            ) from None
        known_leaves = {leaf.old for leaf in loop.leaves} - panel.unknown
        rows = [x.var for x in sources if x.var.node or x.var in known_leaves]
        lives = [x.live for x in loop.outputs.sites if x.spec.method and x.live in stops]
        self.known = panel.known(list(dict.fromkeys([*rows, *lives])))
        self._build()

    def _of_site(self, site: Site, term: Term | None) -> tuple[Site, Term | None]:
        """As much of a site and its term as is needed, with a demand in the place of each value."""
        latent_inputs, spec = self._panel.loop.latent_inputs, site.spec
        message, fn = map_leaves(lambda _: None, (site.message, site.fn), Var)
        needed = Site(spec, message, None, fn=fn, log_prob=site.log_prob)
        if latent_inputs:
            needed = needed._replace(value=site.value, live=site.live, results=site.results)
        if spec.label in latent_inputs or spec.is_summed_out:
            var = latent_inputs[spec.label if spec.method else spec.name].value
            self._inputs[var] = Demand.of(var, self._panel.axis(len(var.shape) - fn.event_dim))
        axis = self._panel.axis(site.batch_rank)
        return map_leaves(lambda x: Demand.of(x, axis if x.shape else None), (needed, term), Var)

    def _build(self) -> None:
        """Trace the long loop's step, and set `loop` and `args`."""
        sources = self._narrowing.sources
        values = {x: self._at_entries(x) for x in sources if x.var not in self._inputs}
        starts = {x.old: self._at_entries(self._inputs[x.old]) for x in self._leaves}
        series: list[Tensor] = []

        def step() -> tuple:
            rows = []

            def read(value: Tensor, is_series: bool = True) -> Tensor:
                if not is_series:
                    return value
                series.append(value)
                rows.append(new_input(jax.ShapeDtypeStruct(value.shape[1:], value.dtype)))
                return rows[-1]

            given = {demand: read(*value) for demand, value in values.items()}
            inputs = {
                var: new_input(jax.ShapeDtypeStruct(share.shape, var.dtype))
                for var, share in self._inputs.items()
            }
            given |= {self._inputs[var]: x for var, x in inputs.items()}
            is_first = read(np.diff(self.members, prepend=-1) != 0)
            for old, start in starts.items():
                given[self._inputs[old]] = jnp.where(is_first, read(*start), inputs[old])
            found = self._narrowing.run(given, read(self.members.astype("int32")))  # type: ignore[arg-type]
            wanted = map_leaves(lambda x: jnp.asarray(found[x], x.var.dtype), self._wanted, Demand)
            return wanted, inputs, rows

        # `inputs` and `_outputs` map each `Var` of the padded step to its counterpart in the long
        # one.
        graph, ((news, scored, self._outputs), inputs, rows) = stage(step)
        graph, init = graph.without_tracers()
        pairs = zip(self._leaves, news, strict=True)
        leaves = tuple(Leaf(x.path, inputs[x.old], new) for x, new in pairs)
        latent_inputs = {
            name: LatentInput(inputs[x.value], x.choices)
            for name, x in self._panel.loop.latent_inputs.items()
        }
        # The first step resets the carry, and chains give the latent inputs their values. But a
        # discrete chain counts the first carry among its states, so a shared start goes there too.
        first: dict[Var, Tensor] = {var: np.zeros(var.shape, var.dtype) for var in inputs.values()}
        for var, choices in latent_inputs.values():
            first[var] += 0 if choices is None else choices[0]
        self._shared_starts = {
            inputs[old]: x for old, (x, differs) in starts.items() if not differs
        }
        args = LoopArgs(init | first | self._shared_starts, dict(zip(rows, series, strict=True)))
        outputs = Outputs.of([site for site, _ in scored])
        loop = Loop(len(self.members), Program(graph, {}), leaves, leaves, outputs)
        self.loop, self.args = loop.bind(
            args,
            latent_inputs=latent_inputs,
            terms=tuple(term for _, term in scored),
            rows=tuple(self._outputs.values()),
        )

    def _at_entries(self, demand: Demand) -> tuple[Tensor, bool]:
        """A source of the narrowing, gathered at the live entries if it differs between them.

        The second result says whether it does.
        """
        var, panel = demand.var, self._panel
        is_known = var in self.known and var not in self._inputs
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
        """The rows of `source` at these pairs of a step and a member."""
        array, pairs = source.array, [(source.time, steps), (source.member, members)]
        axes, indices = zip(*(pair for pair in pairs if pair[0] is not None), strict=True)
        # An accelerated site is scattered from coordinates that hold just the live entries.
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
        """The live entries of a series, in the order of `xs`, of a leaf or a latent input."""
        own = self._inputs[var]
        rows = self._take(self._panel.over_time(array, own), self.steps, self.members)
        return jnp.asarray(rows).reshape(-1, *own.shape)

    def starts_alike(self, leaf: Leaf) -> bool:
        """Whether a leaf of the long loop has one first value for all members."""
        return leaf.old in self._shared_starts

    def stacked(self, var: Var, evaluated: Evaluated) -> Array:
        """An output over all members and steps, with zeros at dead entries."""
        places = np.full(self._shape, -1)
        places[self.members, self.steps] = np.arange(len(self.members))
        values = _read(evaluated.series(self._outputs[var]), places)
        axis = self._panel.leading(var).axis
        return values if axis is None else jnp.moveaxis(values, 0, axis + 1)

    def last(self, leaf: Leaf, evaluated: Evaluated) -> Array:
        """A leaf of every member, after the last step."""
        count, own = self._panel.count, self._inputs[leaf.old]
        places = np.full(count, -1)
        np.maximum.at(places, self.members, np.arange(len(self.members)))
        source, members = self._panel.source(own), np.arange(count)
        start = source.array if source.member is None else self._take(source, None, members)
        start = jnp.reshape(start, (-1, *own.shape))
        values = _read(evaluated.series(self._outputs[leaf.new]), places)
        values = jnp.where(extend_to(places >= 0, values.ndim), values, start)
        return values if own.axis is None else jnp.moveaxis(values, 0, own.axis)


def _read(table: Array, places: np.ndarray) -> Array:
    """Rows of a table, and zeros for the place -1."""
    if places.size == len(table) and (places.ravel() == np.arange(len(table))).all():
        return table.reshape(*places.shape, *table.shape[1:])
    rows = table.at[np.maximum(places, 0).astype("int32")].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    if places.min() >= 0:
        return rows
    return jnp.where(extend_to(places >= 0, rows.ndim), rows, 0).astype(table.dtype)
