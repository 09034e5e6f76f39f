"""A chain that is integrated out. A subclass supplies only a proof and a `Filter`."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._chains import queries
from scanflow._chains.accelerator import Accelerator
from scanflow._chains.chain import Inputs, Stacks, quoted
from scanflow._chains.members import Split, parted
from scanflow._chains.obstacles import Obstacles
from scanflow._chains.order import order_of_calls
from scanflow._chains.planned import PlannedChain
from scanflow._chains.queries import Filter
from scanflow._chains.terms import (
    DRAW,
    LOG_DENSITY,
    MEAN,
    PATHS,
    PROBABILITY,
    VALUE,
    VARIANCE,
    with_results,
)
from scanflow._goal import ABOUT_OBSERVATIONS, Query
from scanflow._predication.guards import PathCondition
from scanflow._sites.masked import scored_entries
from scanflow._sites.record import Site
from scanflow._trace.frame import FRAMES, Context, Frame, real_handler
from scanflow._trace.proxies import key_for
from scanflow._types import Array, Key

DEPENDS_ON_SUM = "its series depends on a discrete latent that is summed out"
_Results = dict[str, list[Array]]  # for each name of a result, its array for each site


class IntegratedChain(PlannedChain):
    """Its own sites leave the trace, and its evidence becomes the density of its dependents."""

    method = "marginalize"

    @abstractmethod
    def prove_tractable(self, obstacles: Obstacles) -> None:
        """Add to `obstacles` any reason why `filter` would not be exact for this chain."""

    @abstractmethod
    def filter(self, context: Context, inputs: Inputs) -> Filter:
        """The chain at the parameters of this run."""

    def total_evidence(self, context: Context, inputs: Inputs) -> Array:
        """The log density of all the dependents. A subclass may compute it in a faster way."""
        return queries.given_the_past(self.filter(context, inputs), self._calls()).sum()

    def prove(self, context: Context, obstacles: Obstacles) -> None:
        super().prove(context, obstacles)
        for _, site, term in self.dependents:
            name = site.spec.name
            if site.spec.is_pooled:
                reason = f"it enters '{name}', of which an inner loop integrates part out"
                obstacles.forbid(term.whole, reason)
            elif site.scale is not None:
                obstacles.forbid(term.whole, f"it enters '{name}', which is scaled or subsampled")
        self.prove_tractable(obstacles)
        for _, site, term in self.dependents:
            # A site that feeds a whitened one is whitened together with it.
            is_latent = site.spec.is_latent or site.spec.method is not None
            if is_latent and site.message["infer"].get("accelerate") is not False:
                reason = f"it feeds '{site.spec.name}', which is not integrated out"
                obstacles.forbid(term.whole, reason)
        sites, loop = [*self.latents, *self.dependents], self.loop
        choices = (x.value for x in loop.latent_inputs.values() if x.choices is not None)
        summed = loop.graph.descendants(choices)
        if any(x.term.whole in summed or x.site.spec.enumerated_rank for x in sites):
            obstacles.add(self.names, DEPENDS_ON_SUM)
        # The evidence is one number, so each trace must see all the sites or none.
        outside = {id(real_handler(handler)) for handler in context.handlers}
        seen = {x.site.spec.name: len(outside & x.site.spec.traces) for x in sites}
        for name in (name for name, count in seen.items() if count < max(seen.values())):
            obstacles.add(self.names, f"a handler blocks '{name}'")
        check = partial(self._require_one_mask, context.require(Accelerator))
        for frame in FRAMES:
            frame.checks.append(partial(check, frame, frame.condition))

    def _require_one_mask(
        self, accelerator: Accelerator, frame: Frame, on_entry: PathCondition
    ) -> None:
        """Refuse the chain if a mask around its loop could keep only part of the evidence."""
        # An exit further down a loop's step masks the steps after it.
        mask = (frame.condition if frame.is_loop else on_entry).mask
        if mask is not None and mask.size > 1:
            reason = "an element-wise exit or branch surrounds its loop; use sf.map for the members"
            self.refuse(accelerator, frame.context, dict.fromkeys(self.names, reason))

    def refuse(self, accelerator: Accelerator, context: Context, reasons: dict[str, str]) -> None:
        sites = (x.site for x in self.dependents)
        if any(site.message["is_observed"] and site.spec.method is None for site in sites):
            accelerator.informed.update(reasons)
        accelerator.refuse(context, reasons)

    def log_evidence(self, context: Context, inputs: Inputs) -> dict[str, Array]:
        names = [x.site.spec.name for x in [*self.dependents, *self.latents]]
        totals = dict.fromkeys(names, jnp.zeros(()))
        return totals | {names[0]: self.total_evidence(context, inputs)}

    def finish(self, context: Context, inputs: Inputs, stacks: Stacks) -> Stacks:
        size, count = self.state_size, self.members.number
        context.log.chains.append(
            f"{quoted(self.names)} integrated out, with a state of size {size}"
            + f" for each of {count} members" * (count > 1)
        )
        query, wants_terms = context.mode.query, context.mode.callers.wants_terms
        sites: list = list(stacks.sites)
        dependents = [sites[x.position] for x in self.dependents]
        needs_filter = query or wants_terms or self.names[0] in context.require(Accelerator).last
        filter = self.filter(context, inputs) if needs_filter else None
        results: _Results = {}
        if filter and query:  # a query does not read the density
            terms = [jnp.zeros_like(site.log_prob) for site in dependents]
            results = self._query_results(query, filter, dependents)
        elif filter and wants_terms and dependents:
            terms = self._per_entry(queries.given_the_past(filter, self._calls()))
        else:
            terms = _on_one_live_entry(self.total_evidence(context, inputs), dependents)
        for x, site, term in zip(self.dependents, dependents, terms, strict=True):
            sites[x.position] = site._replace(log_prob=term, results={}).with_spec(is_pooled=True)
        for position, *_ in self.latents:
            zeros = jnp.zeros_like(sites[position].log_prob)
            sites[position] = sites[position]._replace(log_prob=zeros, results={})
        asked = self.dependents if context.mode.asks(*ABOUT_OBSERVATIONS) else self.latents
        for i, (position, *_) in enumerate(asked if query else []):
            own = {name: arrays[i] for name, arrays in results.items()}
            sites[position] = with_results(sites[position], own, context.mode.plate_rank)
        last = None if filter is None else filter.last_state
        leaves = [] if last is None else parted(self.members.leaves, last)
        return self.without_values(context, stacks._replace(sites=sites), leaves)

    def _query_results(self, query: Query, filter: Filter, dependents: Sequence[Site]) -> _Results:
        if query.kind in ("smooth", "filter"):
            tables = queries.moments(filter, is_smoothed=query.kind == "smooth")
            mean, variance = (self._as_sites(self.members.latents, x) for x in tables)
            return {MEAN: mean, VARIANCE: variance}
        if query.kind == "draw" and query.origins is not None:
            paths = jnp.moveaxis(filter.paths(self.key(query), query.origins), -1, 0)
            each = jax.vmap(partial(self._as_sites, self.members.latents), out_axes=-1)
            return {PATHS: each(paths)}
        if query.kind in ("mode", "draw"):
            path = filter.sample(self.key(query) if query.kind == "draw" else None)
            return {VALUE: self._as_sites(self.members.latents, path)}
        if not dependents:
            return {}
        is_scored = [
            jnp.broadcast_to(scored_entries(x.fn, x.live), x.log_prob.shape).astype(float)
            for x in dependents
        ]
        if query.is_draw:
            if query.is_two_sided:
                draws = queries.draws_given_the_others(filter, self._entries(), self.key(query))
            else:
                draws = queries.one_step_draws(filter, self._calls(), self.key(query))
            return {PROBABILITY: is_scored, DRAW: self._as_sites(self.members.dependents, draws)}
        if query.is_two_sided:
            terms = queries.given_the_others(filter, self._entries())
        else:
            terms = queries.given_the_past(filter, self._calls())
        return {PROBABILITY: is_scored, LOG_DENSITY: self._per_entry(terms)}

    def key(self, query: Query, use: str = "chain") -> Key:
        """A key for this chain alone, which differs between the steps of any outer loop."""
        assert query.key is not None
        name = self.latents[0].site.spec.name  # with its scope
        return key_for(query.key, f"the {use} of {name}", [x for x in FRAMES if x.is_loop])

    def _calls(self) -> np.ndarray:
        return order_of_calls(self.dependents, self.members.dependents)

    def _entries(self) -> np.ndarray:
        """For each observed coordinate, the number of the event that it belongs to: `(N, p)`."""
        splits = self.members.dependents
        sizes = [math.prod(x.site.fn.event_shape) for x in self.dependents]
        numbers = [x.places // sizes[i] * len(splits) + i for i, x in enumerate(splits)]
        return np.concatenate(numbers).T

    def _as_sites(self, splits: Sequence[Split], table: Array) -> list[Array]:
        """A table of shape `(T, N, coordinates)`, as the series of each site."""
        return self.in_order_of_xs(parted(splits, table.mT))

    def _per_entry(self, terms: Array) -> list[Array]:
        pairs = zip(self.dependents, self._as_sites(self.members.dependents, terms), strict=True)
        return [own.sum(range(-x.site.fn.event_dim, 0)) for x, own in pairs]


def _on_one_live_entry(total: Array, sites: Sequence[Site]) -> list[Array]:
    """Terms that hold `total` at the first live entry and 0 elsewhere, for callers who sum them."""
    terms = []
    for site in sites:
        shape = site.log_prob.shape
        size = math.prod(shape)
        places = jnp.arange(size).reshape(shape)
        first = 0 if site.live is None else jnp.where(site.live, places, size).min(initial=size)
        terms.append(jnp.where(places == first, total, 0))
        total = jnp.where(first < size, 0, total)
    return terms
