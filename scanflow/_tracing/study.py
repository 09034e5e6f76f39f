"""Tracing a whole model into one graph, to learn what each of its sites depends on."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.primitives import Messenger

from scanflow._compat import jax_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._ir.compiled import compiled
from scanflow._ir.dependence import Dependence, Sources
from scanflow._ir.graph import Graph, Node, Var, new_input, stage
from scanflow._ir.marks import role_of
from scanflow._ir.trees import leaves_of
from scanflow._mode import Marking
from scanflow._predication.evaluate import Evaluation
from scanflow._sites.distribution import SiteDistribution
from scanflow._sites.gaps import family_of
from scanflow._sites.publish import details_of
from scanflow._sites.record import choices_of, full_shape
from scanflow._tracing.frame import isolated
from scanflow._types import Array, PyTree, Shape

Marker = Callable[[str], Array]
K = TypeVar("K")


class Latent(NamedTuple):
    shape: Shape
    batch_shape: Shape
    unconstrained_shape: Shape | None  # None for a discrete one
    is_enumerable: bool
    in_loop: bool
    is_in_map: bool
    family: str
    is_scaled: bool
    request: object  # its `infer["accelerate"]`


class Study:
    """One symbolic run. Each latent is a named source, and so is whatever `model` marks."""

    def __init__(self, model: Callable[[Marker], object], marks_decisions: bool = False) -> None:
        self._marking = Marking() if marks_decisions else Messenger()
        self.latents: dict[str, Latent] = {}
        self.marks: set[str] = set()
        self._graph, found = stage(lambda: self._run(model))
        markers, self._densities, self._values, self._live, self._supports, self._results = found
        self._sources = {var: frozenset([name]) for name, var in markers.items()}

    def _run(self, model: Callable[[Marker], object]) -> tuple[dict, ...]:
        outermost, markers = jax_internals.current_trace(), {}
        families: dict[str, set[str]] = {}

        def marker(name: str) -> Array:
            with jax_internals.under_trace(outermost):
                if name not in markers:
                    markers[name] = new_input(jax.ShapeDtypeStruct((), jnp.result_type(float)))
            return markers[name]

        def marked_value(site: Message) -> Array | None:
            # An observed site without a value is the tail of a short series, and is drawn.
            if site["type"] != "sample" or site["value"] is not None or site["is_observed"]:
                return None
            fn = site["fn"]
            families.setdefault(site["name"], set()).add(family_of(fn))
            dtype = jnp.result_type(int if fn.support.is_discrete else float)
            feasible = fn.support.feasible_like(jnp.zeros(full_shape(site), dtype))
            return (feasible + marker(site["name"])).astype(dtype)

        def mark(name: str) -> Array:
            self.marks.add(name)
            return marker(name)

        with isolated(), self._marking, handlers.seed(rng_seed=0), handlers.trace() as trace:
            returned = handlers.substitute(model, substitute_fn=marked_value)(mark)

        densities, values, live, supports = {}, {}, {}, {}
        for name, site in trace.items():
            if site["type"] == "deterministic":
                values[name] = site["value"]
            elif site["type"] == "sample":
                densities[name] = site["fn"].log_prob(site["value"]), site["scale"]
                live[name] = details_of(site).live
                if name in families:
                    self.latents[name] = _latent(site, " or ".join(sorted(families[name])))
                    if isinstance(site["fn"], SiteDistribution):
                        supports[name] = leaves_of(site["fn"].support)
        results = dict(enumerate(map(leaves_of, jax.tree.leaves(returned))))
        markers, sources = {}, markers  # the model's handlers may outlive this trace
        return sources, densities, values, live, supports, results

    def _read_by(self, trees: dict[K, PyTree]) -> dict[K, Sources]:
        targets = leaves_of(trees, Var)
        facts = dict(
            zip(targets, Dependence().run(self._graph, self._sources, targets), strict=True)
        )
        return {
            name: frozenset().union(*(facts[var] or () for var in leaves_of(tree, Var)))
            for name, tree in trees.items()
        }

    def densities_read(self) -> dict[str, Sources]:
        return self._read_by(self._densities)

    def densities_reading(self, sources: set[str]) -> set[str]:
        return {name for name, read in self.densities_read().items() if read & sources}

    def value_of(self, name: str) -> Any:
        """A deterministic site, with a `Var` in the place of each array."""
        return self._values[name]

    def deterministics_reading(self, sources: set[str]) -> frozenset[str]:
        return frozenset(n for n, read in self._read_by(self._values).items() if read & sources)

    def results_read(self) -> dict[int, Sources]:
        """For each leaf of what the model returns."""
        return self._read_by(self._results)

    def supports_read(self) -> dict[str, Sources]:
        """For each latent in a loop or a branch."""
        return self._read_by(self._supports)

    def deciding(self) -> Sources:
        """With `marks_decisions`, what decides the exits and branches behind any density."""
        analysis = _Decisions()
        analysis.run(self._graph, self._sources, leaves_of(self._densities, Var))
        return analysis.found

    def deciders(self, names: list[str]) -> dict[str, Sources]:
        """The latents that decide which entries of a site are live, for the sites that have any."""
        found = self._read_by({name: self._live[name] for name in names})
        return {name: sources for name, sources in found.items() if sources}

    def live_entries(self, names: list[str]) -> dict[str, np.ndarray]:
        """The masks of sites that have no deciders."""
        decided = {name: self._live[name] for name in names}
        targets = leaves_of(decided, Var)
        zeros = {var: np.zeros((), var.dtype) for var in self._sources}
        values = (
            compiled(lambda: Evaluation(self._graph, zeros, targets, in_loop=True)(targets))
            if targets
            else []
        )
        found = dict(zip(targets, values, strict=True))
        return {
            name: np.broadcast_to(np.asarray(found.get(var, True)), self.latents[name].batch_shape)
            for name, var in decided.items()
        }


class _Decisions(Dependence):
    found: Sources = frozenset()

    def transfer(
        self, graph: Graph, node: Node, facts: list[Sources | None]
    ) -> list[Sources | None]:
        if role_of(node) is not None:
            self.found |= facts[0] or frozenset()
        return super().transfer(graph, node, facts)


def _latent(site: Message, family: str) -> Latent:
    fn, shape, axes = site["fn"], full_shape(site), details_of(site).axes
    return Latent(
        shape,
        shape[: len(shape) - fn.event_dim],
        None if fn.support.is_discrete else biject_to(fn.support).inverse_shape(shape),
        choices_of(fn) is not None,
        bool(axes),
        bool(axes) and axes[-1].is_map,
        family,
        site["scale"] is not None,
        site["infer"].get("accelerate"),
    )
