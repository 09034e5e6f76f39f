"""The extra values that a step computes, while it is traced, for the chains of its loop.

Each sample site gets a `Term`: what it adds to the step's log density. For some queries a site also
gets results that are conditional on the step's discrete variables, which `discrete/expectations.py`
then averages over those variables.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from numpyro.distributions import Distribution

from scanflow._goal import ABOUT_OBSERVATIONS, InferenceMode, Query
from scanflow._ir.trees import where, with_rank
from scanflow._loop.loop import Loop, Term
from scanflow._sites.masked import scored_entries
from scanflow._sites.normal import NormalForm, normal_form
from scanflow._sites.publish import with_dead_entries
from scanflow._sites.record import Site
from scanflow._trace.frame import FRAMES, Frame
from scanflow._trace.proxies import key_for
from scanflow._types import Array, Mask

# Keys of `Site.results`. These are expectations over a chain's states, given some of the evidence.
PROBABILITY, LOG_DENSITY, DRAW = "probability", "log density", "draw"
# These describe a site that is integrated out.
MEAN, VARIANCE, VALUE = "mean", "variance", "value"
PATHS = "paths"  # a latent's value for each of `Query.origins`, on a last axis


class ScoredSite(NamedTuple):
    """A sample site of the step that has a density, and its position among the loop's sites."""

    position: int
    site: Site
    term: Term

    @property
    def form(self) -> NormalForm:
        assert self.term.normal is not None
        return self.term.normal


def scored_sites(loop: Loop) -> list[ScoredSite]:
    pairs = enumerate(zip(loop.outputs.sites, loop.terms, strict=False))
    return [ScoredSite(i, site, term) for i, (site, term) in pairs if term is not None]


def with_results(site: Site, results: dict[str, Array], plate_rank: int) -> Site:
    """Attach arrays of the site's shape, or of its batch, with their events flattened."""
    shape, time_rank = site.log_prob.shape, site.spec.time_rank
    batch_shape = (1,) * (plate_rank + time_rank - len(shape)) + shape[time_rank:]
    flat = {name: x.reshape(*shape[:time_rank], *batch_shape, -1) for name, x in results.items()}
    return site._replace(results=flat)


def wants_expectations(mode: InferenceMode) -> bool:
    """Whether the query's results are expectations over discrete latents."""
    is_discrete = mode.query is not None and bool(mode.query.dummy_weights)
    return is_discrete and mode.asks("filter", *ABOUT_OBSERVATIONS)


def prepare_sites(frame: Frame, sites: list[Site]) -> tuple[list[Site], tuple[Term | None, ...]]:
    """The step's sites with any conditional results, and a term or None for each site.

    There are no terms if the step has no latent inputs and the query needs no expectations.
    """
    mode = frame.context.mode
    if wants_expectations(mode):
        sites = [_with_conditional_results(site, frame) for site in sites]
    elif not frame.latent_inputs:
        return sites, ()
    is_normal = any(x.choices is None for x in frame.latent_inputs.values())
    return sites, tuple(_term(site, mode, is_normal) for site in sites)


def _term(site: Site, mode: InferenceMode, is_normal: bool) -> Term | None:
    """What a site adds to the step's log density, scaled and summed over its inner loops."""
    if site.log_prob is None:
        return None
    settled, _ = with_dead_entries(site)
    spec = site.spec

    def total(density: Array) -> Array:
        if settled.scale is not None and not mode.callers.is_enum_elbo:
            # A dead site's probabilities must sum to 1 over its values, so they are not scaled.
            unscaled = spec.is_summed_out and site.live is not None
            density *= where(site.live, settled.scale, 1) if unscaled else settled.scale
        return density.sum(range(spec.time_rank))

    live_part = total(site.log_prob)
    # The most probable path picks one value of a dead site, so its pseudo-prior is left out. It
    # would penalise the paths on which the site is dead.
    is_free = settled.log_prob is site.log_prob or (spec.is_summed_out and mode.asks("mode"))
    has_form = is_normal and not spec.is_pooled
    form = normal_form(site.fn, may_be_masked=spec.method is None) if has_form else None
    return Term(live_part if is_free else total(settled.log_prob), live_part, form)


def _with_conditional_results(site: Site, frame: Frame) -> Site:
    """`site` with the quantities whose expectations are wanted, given this step's states."""
    spec, query = site.spec, frame.context.mode.query
    if query is None or site.log_prob is None or PROBABILITY in site.results or spec.time_rank:
        return site
    if query.kind == "filter" and spec.is_summed_out and frame is not FRAMES[0]:
        live = jnp.broadcast_to(True if site.live is None else site.live, site.log_prob.shape)
        results = {PROBABILITY: live[..., None] & (site.value[..., None] == spec.choices)}
    elif query.kind != "filter" and not spec.is_latent and spec.method is None:
        # Apply the site's scale, so that the pointwise terms add up to the log evidence.
        scale = with_dead_entries(site)[0].scale
        term = site.log_prob if scale is None else scale * site.log_prob
        results = observation_results(query, spec.name, site.fn, site.live, term)
    else:
        return site
    results[PROBABILITY] = results[PROBABILITY].astype(float)
    return site._replace(
        results={k: with_rank(x, query.plate_rank + 1) for k, x in results.items()}
    )


def observation_results(
    query: Query, name: str, fn: Distribution, live: Mask | None, log_prob: Array
) -> dict[str, Array]:
    """An observed site's results, conditional on all the values that it depends on.

    `PROBABILITY` says whether each entry is scored. The other result is a new `DRAW` if the query
    asks for one, and otherwise the `LOG_DENSITY`. "others_draw" gets both, since the entries of a
    site are evidence for each other. Each result has one axis after the batch, which holds the
    flattened event of a draw and has size 1 for the others.
    """
    results = {PROBABILITY: jnp.broadcast_to(scored_entries(fn, live), log_prob.shape)[..., None]}
    if query.is_two_sided or not query.is_draw:
        results[LOG_DENSITY] = log_prob[..., None]
    if not query.is_draw or query.key is None:
        return results
    key = key_for(query.key, name, [frame for frame in FRAMES if frame.is_loop])
    draw = fn.expand(log_prob.shape).sample(key)
    return results | {DRAW: draw.reshape(*log_prob.shape, math.prod(fn.event_shape))}
