"""Which data and latents each entry's distribution reads, found element by element from the graph.

Three answers rest on it. Leaving out an entry is exact only if no distribution reads it. Leaving out
a person needs the latents that are that person's alone. A backtest beyond one step must feed its own
draws forward, and not the real data.

Testing data for gaps does not count as reading them, and neither does a summary such as their mean.
What NumPy computes from them before JAX sees them, such as a lagged copy, is a covariate.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Distribution

from scanflow._compat.numpyro_internals import Message
from scanflow._ir.analysis import value_inputs
from scanflow._ir.graph import Graph, Node, Var, ancestry, new_input, stage
from scanflow._ir.independence import MIXED, NOBODY, Independence, Owners, agrees, members
from scanflow._ir.marks import mark, role_of, summaries
from scanflow._ir.trees import extend_to
from scanflow._posterior.per_draw import AS_WRITTEN, is_data
from scanflow._sites.distribution import entries_of
from scanflow._sites.layers import each_entry, unwrapped, with_event_axes
from scanflow._sites.publish import live
from scanflow._sites.record import full_shape
from scanflow._trace.frame import Frame, StepHandler, stating
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._tuning import with_data_as_given
from scanflow._types import Array, Traced

Rule = Callable[[Owners], Owners | None]


class _Site(NamedTuple):
    value: Traced
    law: Traced  # for each coordinate, what its distribution reads
    live: Traced  # likewise, whether it is reached


class _MarkData(StepHandler):
    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        if is_data(msg) and msg["value"] is not None:
            msg["value"] = mark(msg["value"], "data")


class _Reads(Independence):
    """`rules` say what becomes of the owners at a mark of each role. Any other passes them on."""

    def __init__(self, graph: Graph, **rules: Rule) -> None:
        super().__init__()
        self._rules, self._summaries = rules, summaries(graph) if rules else set()

    def transfer(self, graph: Graph, node: Node, facts: list[Owners | None]) -> list[Owners | None]:
        if (role := role_of(node)) and facts[0] is not None:
            return [self._rules.get(role, lambda x: x)(facts[0])]
        is_test = node.name == "is_finite" or (node.name == "ne" and len(set(node.inputs)) == 1)
        if self._rules and (is_test or node in self._summaries):
            return [None] * len(node.outputs)
        return super().transfer(graph, node, facts)


class _Copies(_Reads):
    """Follows values alone, and not the predicates that select among them."""

    def transfer(self, graph: Graph, node: Node, facts: list[Owners | None]) -> list[Owners | None]:
        return super().transfer(
            graph, node, [None, *facts[1:]] if node.name == "select_n" else facts
        )


def _dropped(owners: Owners) -> None:
    return None


def _along(shape: tuple[int, ...], axis: int) -> Owners:
    return np.indices(shape, "int32")[axis]


class Dataflow:
    """One symbolic run of a model as written, in which each latent is an input of its own shape."""

    def __init__(self, model: Model, info: ModelInfo) -> None:
        self._info = info

        def run() -> tuple[dict[str, Array], dict[str, _Site]]:
            kinds = {
                n: float if x.unconstrained_shape is not None else int
                for n, x in info.latents.items()
            }
            latents = {n: new_input(jnp.zeros(info.sites[n].shape, x)) for n, x in kinds.items()}
            with (
                stating(AS_WRITTEN._replace(marks_decisions=True)),
                handlers.seed(rng_seed=0),
                handlers.trace() as trace,
                _MarkData(),
            ):
                handlers.substitute(model, latents)()
            return latents, {n: _site(x) for n, x in trace.items() if x["type"] == "sample"}

        with with_data_as_given():
            self._graph, (self._latents, self._sites) = stage(run)

    def _read(self, analysis: Independence, sources: Mapping, field: str) -> dict[str, Owners]:
        """The owners of one field, for the sites that read any source."""
        targets = [getattr(site, field) for site in self._sites.values()]
        pairs = zip(self._sites, analysis.run(self._graph, sources, targets), strict=True)
        return {name: x for name, x in pairs if x is not None and (x != NOBODY).any()}

    @cached_property
    def _copies(self) -> list[tuple[Var, str, Owners]]:
        """Each array behind a site's data, the site, and the element that each coordinate holds."""
        copies = []
        for name in self._info.of_kind("observed"):
            value = self._sites[name].value
            roots = [
                x for x in ancestry([value], (), value_inputs)[1] if x in self._graph.constants
            ]
            for root in [x for x in roots if x.shape] or roots:
                (found,) = _Copies(self._graph).run(
                    self._graph, {root: members(root.shape)}, [value]
                )
                copies += [] if found is None else [(root, name, found)]
        return copies

    def _data(self, axes: Mapping[str, int] | None = None) -> dict[Var, Owners]:
        """The elements that hold data, owned by their index along the sites' `axes`, or all by 0."""
        sources: dict[Var, Owners] = {}
        for root, name, elements in self._copies:
            if axes is None or name in axes:
                owners = sources.setdefault(root, np.full(root.shape, NOBODY, "int32")).reshape(-1)
                own = _along(elements.shape, axes[name]) if axes else np.zeros_like(elements)
                owners[elements[elements >= 0]] = own[elements >= 0]
                if (elements == MIXED).any():
                    owners[:] = MIXED if axes else 0
        return sources

    def require_no_feedback(self) -> None:
        """Raise if any distribution reads an observation, or an exit reads what a site returned."""
        analysis = _Reads(
            self._graph, site=_dropped, data=np.ones_like, exit=lambda x: np.where(x, x, NOBODY)
        )
        for field in ("law", "live"):
            for name in self._read(analysis, self._data(), field):
                if self._info.sites[name].kind != "latent" or self._info.sites[name].times:
                    raise ValueError(
                        f"site '{name}' reads observed data, so an entry's density given all the "
                        "others is not its own term, and cannot be found exactly. Use "
                        'given="past", or leave out whole subjects with `unit`.'
                    )

    def require_draws_to_be_carried(self) -> None:
        """Raise if a distribution in a loop reads data other than through the sites' values."""
        analysis = _Reads(self._graph, site=_dropped, data=_dropped, exit=_dropped)
        for name in self._read(analysis, self._data(), "law"):
            if self._info.sites[name].times:
                raise ValueError(
                    f"site '{name}' reads the data themselves, so a forecast beyond one step would "
                    "see the future. Carry the value that numpyro.sample or sf.observe returns in "
                    "their place, or use horizon=1."
                )

    def personal_latents(self, axes: Mapping[str, int], unit: str) -> dict[str, int]:
        """The latents whose entries each belong to one person, with the axis of people in each.

        `axes` has that axis for the observed sites. This raises if people read each other's data.
        """
        size = next(self._sites[name].law.shape[axis] for name, axis in axes.items())
        observed = self._info.of_kind("observed", "factor").keys()
        found: dict[str, int] = {}
        readers: dict[str, list[tuple[str, Owners]]] = {}

        def is_own(name: str, owners: Owners, axes: Mapping[str, int]) -> bool:
            return name in axes and agrees(owners, _along(owners.shape, axes[name]))

        for name, var in self._latents.items():
            site = self._info.sites[name]
            fitting = [i for i, n in enumerate(var.shape) if n == size and i not in site.times]
            for axis in (i - len(var.shape) for i in fitting):
                sources, analysis = {var: _along(var.shape, axis)}, _Reads(self._graph)
                read = [
                    x for f in ("law", "live") for x in self._read(analysis, sources, f).items()
                ]
                if all(is_own(*x, {**axes, name: axis}) for x in read if x[0] in {*observed, name}):
                    found[name], readers[name] = axis, read
                    break
        while shared := [
            n for n in found if not all(is_own(*x, {**axes, **found}) for x in readers[n])
        ]:
            found = {name: axis for name, axis in found.items() if name not in shared}

        analysis = _Reads(self._graph, site=_dropped, exit=_dropped)
        for name, owners in self._read(analysis, self._data(axes), "law").items():
            is_prior = name not in observed and not self._info.sites[name].times
            if not (is_prior or is_own(name, owners, {**axes, **found})):
                raise ValueError(
                    f"site '{name}' reads the data of another {unit}, so one {unit} cannot be left "
                    "out exactly. Compare models by their terms given the past, without `unit`."
                )
        return found


def _site(site: Message) -> _Site:
    fn, shape = entries_of(site["fn"]), full_shape(site)
    value = jnp.broadcast_to(site["value"], shape)

    def law(own: Distribution, value: Array) -> Array:
        core = unwrapped(own)
        terms = with_event_axes(core.log_prob(value), core.event_dim)
        return jnp.broadcast_to(terms, tuple(max(size, 1) for size in value.shape))

    # Any value will do, since only what the parameters read matters. A factor's value is empty.
    terms = each_entry(fn, law, new_input(jax.ShapeDtypeStruct(shape, value.dtype)))
    return _Site(value, terms, jnp.broadcast_to(extend_to(live(site), terms.ndim), terms.shape))
