"""One symbolic run of a whole model: its sites, their shapes, and what each of them depends on.

Every latent without a value is given a feasible point plus a scalar input of the graph, its
*source*, which is named after the site. The model can make further sources through `Goal.source`. A
value *reads* a source if the graph computes it from that input.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to

from scanflow._compat import jax_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import Goal
from scanflow._ir.compiled import evaluate_now
from scanflow._ir.dependence import Dependence, Facts, Sources
from scanflow._ir.graph import Graph, Node, Var, new_input, stage
from scanflow._ir.marks import role_of
from scanflow._ir.trees import leaves_of, zeros_of
from scanflow._predication.evaluate import Evaluation
from scanflow._sites.distribution import SiteDistribution, entries_of
from scanflow._sites.gaps import family_of
from scanflow._sites.location_scale import location_scale
from scanflow._sites.masked import has_mask
from scanflow._sites.publish import record_of
from scanflow._sites.record import Axis, choices_of, full_shape, is_factor, outer_loop, times_among
from scanflow._trace.frame import stating
from scanflow._types import Array, PyTree, Shape

K = TypeVar("K")
Model = Callable[[], object]


class SiteInfo(NamedTuple):
    """The static facts about one site. The fields after `is_unset` apply to sample sites only."""

    kind: str  # "latent", "observed", "factor", "deterministic" or "param"
    shape: Shape | None  # None if its value is a pytree
    axes: tuple[Axis, ...]  # the axes of the loops around it, outermost first
    plates: tuple  # its `cond_indep_stack`
    is_unset: bool  # whether the model and its handlers leave any of it without a value
    batch_shape: Shape = ()
    unconstrained_shape: Shape | None = None  # of an unset continuous latent
    choices: np.ndarray | None = None  # the values of an unset latent that can be summed out
    families: frozenset[str] = frozenset()  # its classes of distribution, in any branch
    is_location_scale: bool = False  # in every branch
    is_scaled: bool = False
    may_be_dead: bool = False
    has_mask: bool = False  # from `handlers.mask`
    infer: Mapping[str, Any] = {}  # noqa: RUF012  (never changed in place)

    @property
    def times(self) -> list[int]:
        """The axes that belong to loops over time, and not to `sf.map`."""
        return times_among(self.axes)

    @property
    def outer_loop(self) -> Hashable:
        return outer_loop(self.axes)


class _Values(NamedTuple):
    """Parts of the trace, with a `Var` in the place of each array."""

    densities: dict[str, PyTree]
    live: dict[str, Var | None]
    supports: dict[str, PyTree]  # of the latents in loops and branches
    deterministic: dict[str, PyTree]
    params: dict[str, PyTree]
    returned: dict[int, PyTree]  # by leaf
    outputs: list[Any]


class ModelInfo:
    """The sites of a model and the dependencies between them, from one trace with a given goal.

    Attributes:
        sites: The sample, deterministic and param sites, in the order of the trace.
        outputs: The side outputs, by key, with a `Var` in the place of each array.
        has_marginalised_sites: Whether the model is accelerated, and leaves any site out.
    """

    def __init__(self, model: Model, goal: Goal = Goal()) -> None:  # noqa: B008  (a tuple)
        self.sites: dict[str, SiteInfo] = {}
        self._output_keys: list[Hashable] = []
        self._graph, (self._values, sources, self._seed) = stage(lambda: self._run(model, goal))
        self._sources = {var: frozenset([name]) for name, var in sources.items()}
        self.outputs = dict(zip(self._output_keys, self._values.outputs, strict=True))

    def _run(self, model: Model, goal: Goal) -> tuple[_Values, dict[str, Any], Any]:
        outermost, seed = jax_internals.current_trace(), new_input(np.uint32(0))
        sources: dict[str, Array] = {}
        unset: dict[str, set[str]] = {}  # by site; for a latent, its classes of distribution

        not_location_scale: set[str] = set()

        def source(name: str) -> Array:
            with jax_internals.under_trace(outermost):
                if name not in sources:
                    sources[name] = new_input(jax.ShapeDtypeStruct((), jnp.result_type(float)))
            return sources[name]

        def symbolic_value(site: Message) -> Array | None:
            if site["type"] not in ("sample", "param") or site["value"] is not None:
                return None
            families = unset.setdefault(site["name"], set())
            # An observed site without a value is the tail of a short series, and is drawn.
            if site["type"] == "param" or site["is_observed"]:
                return None
            families.add(family_of(site["fn"]))
            if location_scale(site["fn"]) is None:
                not_location_scale.add(site["name"])
            value = jnp.full(full_shape(site), source(site["name"]))
            return value.astype(int if is_discrete(site) else float)

        with (
            stating(goal._replace(source=source)) as run,
            handlers.seed(rng_seed=jax.random.key(seed)),
            handlers.trace() as trace,
        ):
            returned = handlers.substitute(model, substitute_fn=symbolic_value)()
        values = _Values({}, {}, {}, {}, {}, {}, [value for _, value in run.outputs])
        with suppress(ValueError):  # a dict whose keys cannot be sorted is no pytree
            values.returned.update(enumerate(map(leaves_of, jax.tree.leaves(returned))))
        for name, site in trace.items():
            if site["type"] == "sample":
                with suppress(NotImplementedError):  # a distribution may offer draws alone
                    values.densities[name] = site["fn"].log_prob(site["value"]), site["scale"]
                values.live[name] = record_of(site).live
                if unset.get(name) and isinstance(site["fn"], SiteDistribution):
                    values.supports[name] = leaves_of(site["fn"].support)
            elif site["type"] in ("deterministic", "param"):
                own = values.params if site["type"] == "param" else values.deterministic
                own[name] = site["value"]
            else:
                continue
            self.sites[name] = _site_info(site, unset.get(name))._replace(
                is_location_scale=bool(unset.get(name)) and name not in not_location_scale
            )
        self._output_keys = [key for key, _ in run.outputs]
        self.has_marginalised_sites = run.has_marginalised_sites
        self.accelerated_models = run.accelerated_models
        sources, found = {}, sources  # the model's handlers may outlive this trace
        return values, found, seed

    def of_kind(self, *kinds: str) -> dict[str, SiteInfo]:
        return {name: site for name, site in self.sites.items() if site.kind in kinds}

    @cached_property
    def latents(self) -> dict[str, SiteInfo]:
        """The latents that have no value."""
        return {name: site for name, site in self.of_kind("latent").items() if site.is_unset}

    @property
    def plate_rank(self) -> int:
        """The most batch axes that any site has in one step."""
        return max([0, *(len(x.batch_shape) - len(x.axes) for x in self.sites.values())])

    @property
    def unset_params(self) -> dict[str, PyTree]:
        """The initial value of each param that has no other, with a `Var` for each array."""
        return {name: x for name, x in self._values.params.items() if self.sites[name].is_unset}

    def random_params(self) -> set[str]:
        """The unset params whose initial value depends on the seed."""
        seeded = self._graph.descendants([self._seed])
        return {n for n, x in self.unset_params.items() if not seeded.isdisjoint(leaves_of(x, Var))}

    def _read_by(self, trees: Mapping[K, PyTree]) -> dict[K, Sources]:
        """Return, for each tree, the sources that any of its values reads."""
        targets = leaves_of(trees, Var)
        found = Dependence().run(self._graph, self._sources, targets)
        facts = dict(zip(targets, found, strict=True))
        return {
            name: frozenset().union(*(facts[var] or () for var in leaves_of(tree, Var)))
            for name, tree in trees.items()
        }

    @cached_property
    def densities_read(self) -> dict[str, Sources]:
        """The sources that the density of each sample site reads."""
        return self._read_by(self._values.densities)

    def deterministics_read(self) -> dict[str, Sources]:
        return self._read_by(self._values.deterministic)

    def results_read(self) -> dict[int, Sources]:
        """The sources that each leaf of the model's return value reads."""
        return self._read_by(self._values.returned)

    def supports_read(self) -> dict[str, Sources]:
        """The sources that the support of each latent in a loop or a branch reads."""
        return self._read_by(self._values.supports)

    def decisions_read(self) -> Sources:
        """The sources that decide any exit or branch on which a density depends.

        This needs a goal with `marks_decisions`.
        """
        analysis = _Decisions()
        analysis.run(self._graph, self._sources, leaves_of(self._values.densities, Var))
        return analysis.found

    @cached_property
    def deciders(self) -> dict[str, Sources]:
        """The sources that decide which entries of a site are live, for the sites that have any."""
        return {name: read for name, read in self._read_by(self._values.live).items() if read}

    def live_entries(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the concrete live masks of these sites, with their batch shapes.

        A site whose mask depends on a source is left out. If any other's mask depends on a traced
        value, the result is empty.
        """
        masks: dict[str, Any] = {n: self._values.live[n] for n in names if n not in self.deciders}
        traced = dict.fromkeys(self._graph.without_tracers()[1], frozenset(["traced"]))
        if any(Dependence().run(self._graph, traced, leaves_of(masks, Var))):
            return {}
        if leaves_of(masks, Var):
            unread = [*self._sources, self._seed, *traced]
            masks = evaluate_now(
                lambda: Evaluation.of(self._graph, {x: zeros_of(x) for x in unread}, masks)
            )
        return {
            name: np.broadcast_to(True if x is None else x, self.sites[name].batch_shape)
            for name, x in masks.items()
        }


def reading(read_by: Mapping[K, Sources], sources: Iterable[str]) -> frozenset[K]:
    """The keys of `read_by` that read any of `sources`."""
    wanted = set(sources)
    return frozenset(key for key, read in read_by.items() if read & wanted)


class _Decisions(Dependence):
    """Collects in `found` the sources that reach any marked value."""

    found: Sources = frozenset()

    def transfer(self, graph: Graph, node: Node, facts: Facts) -> Facts:
        if role_of(node) is not None:
            self.found |= facts[0] or frozenset()
        return super().transfer(graph, node, facts)


def is_discrete(site: Message) -> bool:
    """Whether a site is discrete. It is not if its distribution declares no support."""
    return getattr(site["fn"].support, "is_discrete", False)


def _site_info(site: Message, families: set[str] | None) -> SiteInfo:
    """Summarise a site. `families` is None unless the site was left without a value."""
    place = record_of(site).spec.axes, tuple(site["cond_indep_stack"]), families is not None
    if site["type"] != "sample":
        is_array = jax.tree_util.all_leaves([site["value"]])
        shape = np.shape(site["value"]) if is_array else None
        return SiteInfo(site["type"], shape, *place, infer=site.get("infer", {}))
    fn, shape, unconstrained = site["fn"], full_shape(site), None
    if families and not is_discrete(site):
        with suppress(NotImplementedError):  # a support need not have a bijection
            unconstrained = biject_to(fn.support).inverse_shape(shape)
    return SiteInfo(
        "factor" if is_factor(site) else "observed" if site["is_observed"] else "latent",
        shape,
        *place,
        batch_shape=shape[: len(shape) - fn.event_dim],
        unconstrained_shape=unconstrained,
        choices=choices_of(fn) if families else None,
        families=frozenset(families or [record_of(site).spec.family]),
        is_scaled=site["scale"] is not None,
        may_be_dead=record_of(site).live is not None,
        has_mask=has_mask(entries_of(fn)),
        infer=site["infer"],
    )
