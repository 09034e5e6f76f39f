"""What a step must also compute, while it is traced, if its loop has a hidden chain."""

import jax.numpy as jnp

from scanflow._ir.trees import where, with_rank
from scanflow._loop import Term
from scanflow._mode import InferenceMode
from scanflow._sites.masked import scored_entries
from scanflow._sites.normal import normal_form
from scanflow._sites.publish import with_dead_entries
from scanflow._sites.record import Site
from scanflow._tracing.frame import FRAMES, Frame
from scanflow._tracing.proxies import key_for
from scanflow._types import Array

# The answers that are expectations over a chain's states, given some of the evidence.
PROBABILITY, LOG_DENSITY, DRAW = "probability", "log density", "draw"
# And those about a site that is integrated out.
MEAN, VARIANCE, VALUE = "mean", "variance", "value"
ABOUT_OBSERVATIONS = ("past", "others", "one_step")


def wants_expectations(mode: InferenceMode) -> bool:
    is_discrete = mode.decoder is not None and bool(mode.decoder.tilts)
    return is_discrete and mode.question in ("filter", *ABOUT_OBSERVATIONS)


def prepare_sites(frame: Frame, sites: list[Site]) -> tuple[list[Site], tuple[Term | None, ...]]:
    mode = frame.context.mode
    if wants_expectations(mode):
        sites = [_with_first_answers(site, frame) for site in sites]
    elif not frame.cuts:
        return sites, ()
    is_normal = any(cut.choices is None for cut in frame.cuts.values())
    return sites, tuple(_term(site, mode, is_normal) for site in sites)


def _term(site: Site, mode: InferenceMode, is_normal: bool) -> Term | None:
    if site.log_prob is None:
        return None
    settled, _ = with_dead_entries(site)
    info = site.info

    def total(density: Array) -> Array:
        if settled.scale is not None and not mode.callers.is_enum_elbo:
            # The values of a dead site must sum to 1, whatever the scale.
            unscaled = info.is_summed_out and site.live is not None
            density *= where(site.live, settled.scale, 1) if unscaled else settled.scale
        return density.sum(range(info.time_rank))

    live_part = total(site.log_prob)
    # The best path takes one value of a dead site, which must then cost nothing.
    is_free = settled.log_prob is site.log_prob or (info.is_summed_out and mode.question == "mode")
    has_form = is_normal and not info.is_pooled
    form = normal_form(site.fn, may_be_masked=info.method is None) if has_form else None
    return Term(live_part if is_free else total(settled.log_prob), live_part, form)


def _with_first_answers(site: Site, frame: Frame) -> Site:
    """`site` with the quantities whose expectations are wanted, given this step's states."""
    info, decoder = site.info, frame.context.mode.decoder
    if decoder is None or site.log_prob is None or PROBABILITY in site.answers or info.time_rank:
        return site
    live = True if site.live is None else site.live
    live = live if info.is_latent else scored_entries(site.fn, site.live)
    live = jnp.broadcast_to(live, site.log_prob.shape)[..., None]
    if decoder.question == "filter":
        if not info.is_summed_out or frame is FRAMES[0]:
            return site
        answers = {PROBABILITY: live & (site.value[..., None] == info.choices)}
    elif info.is_latent or info.method is not None:
        return site
    elif decoder.question == "one_step" and decoder.key is not None:
        loops = [other for other in FRAMES if other.is_loop]
        draw = site.fn.sample(key_for(decoder.key, info.name, loops))
        answers = {PROBABILITY: live, DRAW: draw.reshape(*site.log_prob.shape, -1)}
    else:
        # Its term of the sum, so that the pointwise terms add up to that.
        scale = with_dead_entries(site)[0].scale
        term = site.log_prob if scale is None else scale * site.log_prob
        answers = {PROBABILITY: live, LOG_DENSITY: term[..., None]}
    answers[PROBABILITY] = answers[PROBABILITY].astype(float)
    return site._replace(
        answers={k: with_rank(x, decoder.plate_rank + 1) for k, x in answers.items()}
    )
