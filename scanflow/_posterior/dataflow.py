"""Which data and latents each entry's distribution reads, found element by element from the graph.

Three checks use it. Leaving out an entry is exact only if no distribution reads that entry. Leaving
out a person requires knowing which latents belong to that person alone. And a backtest beyond one
step must feed its own draws forward, not the real data.

Testing data for gaps does not count as reading them, and neither does a summary such as their mean.
If NumPy computes an array from the data before JAX sees it, only a lagged copy is recognised.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Distribution

from scanflow._compat.jax_internals import is_tracer
from scanflow._compat.numpyro_internals import Message
from scanflow._ir.analysis import value_inputs
from scanflow._ir.compiled import compiled
from scanflow._ir.graph import Graph, Node, Var, ancestry, new_input, stage
from scanflow._ir.independence import MIXED, NOBODY, Independence, Owners, agrees, along, members
from scanflow._ir.marks import mark, role_of, summaries
from scanflow._ir.taint import Tainted, Tracking
from scanflow._ir.trees import extend_to, is_complex, is_key, zeros_of
from scanflow._posterior.lags import lagged_copies
from scanflow._posterior.per_draw import AS_WRITTEN, is_data
from scanflow._sites.distribution import entries_of
from scanflow._sites.layers import each_entry, unwrapped, with_event_axes
from scanflow._sites.publish import live
from scanflow._sites.record import full_shape
from scanflow._trace.frame import Frame, StepHandler, stating
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._tuning import with_data_as_given
from scanflow._types import Array, Mask, Shape, Traced

Rule = Callable[[Owners], Owners | None]


class _Site(NamedTuple):
    value: Traced
    law: Traced  # for each coordinate, a value that reads whatever its distribution reads
    live: Traced  # for each coordinate, whether it is reached


class _Copy(NamedTuple):
    """Says that the `elements` of the array `root` hold these `coordinates` of a site's data.

    Both are flat indices. `coordinates` is None if the correspondence is unknown.
    """

    root: Var
    site: str
    elements: np.ndarray
    coordinates: np.ndarray | None


class _MarkData(StepHandler):
    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        if is_data(msg) and msg["value"] is not None:
            msg["value"] = mark(msg["value"], "data")


class _Reads(Independence):
    """An `Independence` analysis in which `rules` transform the owners at marks, by role.

    A mark without a rule passes the owners on. If there are any rules, tests for gaps and summaries
    of the data do not count as reads.
    """

    def __init__(self, graph: Graph, **rules: Rule) -> None:
        super().__init__()
        self._rules, self._summaries = rules, summaries(graph) if rules else set()

    def transfer(self, graph: Graph, node: Node, facts: list[Owners | None]) -> list[Owners | None]:
        if (role := role_of(node)) and facts[0] is not None:
            return [self._rules.get(role, lambda x: x)(facts[0])]
        if self._rules and (_tests_for_gaps(node) or node in self._summaries):
            return [None] * len(node.outputs)
        return super().transfer(graph, node, facts)


class _Copies(_Reads):
    """Follows the values that a `select` copies, and ignores the predicate that chooses them."""

    def transfer(self, graph: Graph, node: Node, facts: list[Owners | None]) -> list[Owners | None]:
        return super().transfer(
            graph, node, [None, *facts[1:]] if node.name == "select_n" else facts
        )


class _RawData(Tracking):
    """Tracks data at run time, step by step. A static analysis merges the steps of a loop."""

    def __init__(self, graph: Graph) -> None:
        self._summaries = summaries(graph)

    def kept(self, node: Node, result: Tainted) -> Mask | None:
        is_clean = role_of(node) in ("site", "data", "exit") or node in self._summaries
        return None if is_clean or _tests_for_gaps(node) else result.taint


def _tests_for_gaps(node: Node) -> bool:
    return node.name == "is_finite" or (node.name == "ne" and len(set(node.inputs)) == 1)


def _dropped(owners: Owners) -> None:
    return None


def indices_along(shape: Shape, axis: int) -> Owners:
    """Each element's index along one axis."""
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
        """Return the owners of one field of `_Site`, for each site in which it reads any source."""
        targets = [getattr(site, field) for site in self._sites.values()]
        pairs = zip(self._sites, analysis.run(self._graph, sources, targets), strict=True)
        return {name: x for name, x in pairs if x is not None and (x != NOBODY).any()}

    @cached_property
    def _copies(self) -> list[_Copy]:
        constants, copies = self._graph.constants, []
        for name, site in self._info.of_kind("observed").items():
            value = self._sites[name].value
            roots = [x for x in ancestry([value], (), value_inputs)[1] if x in constants]
            for root in [x for x in roots if x.shape] or roots:
                (found,) = _Copies(self._graph).run(
                    self._graph, {root: members(root.shape)}, [value]
                )
                if found is None:
                    continue
                if (found == MIXED).any():
                    copies.append(_Copy(root, name, members(root.shape), None))
                    continue
                copies.append(_Copy(root, name, found[found >= 0], np.flatnonzero(found >= 0)))
                if site.times and found.size and not is_tracer(constants[root]):
                    data = np.where(found >= 0, np.ravel(constants[root])[found], np.nan)
                    copies += [
                        _Copy(var, name, *pair)
                        for var, x in constants.items()
                        if var.shape and not (is_tracer(x) or is_key(var) or is_complex(var))
                        for pair in lagged_copies(np.asarray(x), data, site.times[0])
                    ]
        return copies

    def _data(self, owners: Mapping[str, Owners] | None = None) -> dict[Var, Owners]:
        """Return the owners of the arrays that hold data, as the sources of an analysis.

        Each element gets the owner that `owners` gives to its site's entry, or 0 without `owners`.
        """
        sources: dict[Var, Owners] = {}
        for root, name, elements, coordinates in self._copies:
            if owners is None or name in owners:
                own = sources.setdefault(root, np.full(root.shape, NOBODY, "int32")).reshape(-1)
                if owners is None or coordinates is None:
                    own[elements] = 0 if owners is None else MIXED
                else:
                    shape = self._sites[name].value.shape
                    every = np.broadcast_to(extend_to(owners[name], len(shape)), shape)
                    own[elements] = every.ravel()[coordinates]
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

    def require_no_foresight(self, times: Mapping[str, int], start: int, horizon: int) -> None:
        """Raise if a forecast from `start` on would read data that it should draw.

        `times` has the axis of time in each observed site.
        """
        steps = {
            name: indices_along(self._sites[name].law.shape, axis) for name, axis in times.items()
        }
        later = {name: np.where(x >= start, x, NOBODY) for name, x in steps.items()}
        sources = self._data(later)
        analysis = _Reads(self._graph, site=_dropped, data=_dropped, exit=_dropped)
        readers = [x for x in self._read(analysis, sources, "law") if self._info.sites[x].times]
        if readers and horizon == 1:  # the data of earlier steps are then known
            length = max(int(x.max()) for x in steps.values()) + 1
            readers = self._reading_ahead(
                readers, sources, np.linspace(start, length - 1, 3).astype(int)
            )
        for name in readers:
            raise ValueError(
                f"site '{name}' reads the data themselves, or a lagged copy, so a forecast would "
                "see what it is meant to predict. Use the value that numpyro.sample or sf.observe "
                "returns in their place, and carry it for the lags."
            )

    def _reading_ahead(
        self, names: list[str], steps: Mapping[Var, Owners], origins: np.ndarray
    ) -> list[str]:
        """The sites whose row at any of the origins reads the data of that step or a later one."""
        graph, laws = self._graph, [self._sites[name].law for name in names]
        inputs = {x: Tainted(zeros_of(x)) for x in ancestry(laws)[1] if x not in graph.constants}

        def at(origin: Array) -> list[Array]:
            data = {
                var: Tainted(graph.constants[var], (x >= origin) | (x == MIXED))
                for var, x in steps.items()
            }
            pairs = zip(names, _RawData(graph).run(graph, inputs | data, laws), strict=True)
            return [
                x.filled().taint.take(origin, self._info.sites[n].times[0]).any() for n, x in pairs
            ]

        found = compiled(lambda: jax.lax.map(at, origins))
        return [name for name, x in zip(names, found, strict=True) if np.any(x)]

    def people_through(self, latents: Mapping[str, Owners], unit: str) -> dict[str, Owners]:
        """Find whose each observed entry is, in a long table whose rows index these latents."""
        sources = {self._latents[name]: x for name, x in latents.items()}
        people = {}
        for name, owners in self._read(_Reads(self._graph), sources, "law").items():
            site = self._info.sites[name]
            if site.kind != "latent":
                people[name] = along(owners, range(len(site.batch_shape), owners.ndim))
                people[name] = people[name].reshape(site.batch_shape)
        if not people or any((x < 0).any() for x in people.values()):
            raise ValueError(
                f"`unit` must tell whose each observation is, but no observed site has the axis "
                f"'{unit}', and their entries do not each read the latents of one {unit}. Lay the "
                f"data out with one row for each {unit}, and use a plate or sf.map."
            )
        return people

    def personal_latents(
        self, people: Mapping[str, Owners], size: int, unit: str
    ) -> dict[str, Owners]:
        """The latents whose entries each belong to one of `size` people, with those owners.

        `people` has the owners of the observed entries. This raises if they read each other's data.
        """
        observed = self._info.of_kind("observed", "factor").keys()
        found: dict[str, Owners] = {}
        readers: dict[str, list[tuple[str, Owners]]] = {}

        def is_own(name: str, owners: Owners, latents: Mapping[str, Owners]) -> bool:
            expected = latents.get(name, people.get(name))
            return expected is not None and agrees(
                owners, np.asarray(extend_to(expected, owners.ndim))
            )

        for name, var in self._latents.items():
            site = self._info.sites[name]
            for axis in (i for i, n in enumerate(var.shape) if n == size and i not in site.times):
                own, analysis = indices_along(var.shape, axis), _Reads(self._graph)
                read = [
                    x for f in ("law", "live") for x in self._read(analysis, {var: own}, f).items()
                ]
                if all(is_own(*x, {name: own}) for x in read if x[0] in {*observed, name}):
                    found[name], readers[name] = own, read
                    break
        while shared := [n for n in found if not all(is_own(*x, found) for x in readers[n])]:
            found = {name: x for name, x in found.items() if name not in shared}

        analysis = _Reads(self._graph, site=_dropped, exit=_dropped)
        for name, owners in self._read(analysis, self._data(people), "law").items():
            is_prior = name not in observed and not self._info.sites[name].times
            if not (is_prior or is_own(name, owners, found)):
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
