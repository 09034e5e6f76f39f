"""Taking in new data without MCMC, where they extend the old.

Let a draw hold the latents outside loops. If the new run leaves every old entry as it was, then

    weight = p(new data | draw) / p(old data | draw)

with the latents in loops integrated over. Entries that the outer latents gain, such as the effect
of a new subject, are drawn from their prior, several times for each draw. The particle filter that
finds the weight also draws the path of its series given all the data.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._accelerate.accelerated import Accelerated
from scanflow._accelerate.arguments import Arguments, data_in
from scanflow._chains.particle.noise import Unfilterable
from scanflow._compat.jax_internals import QUICK_EMITTER, QUICK_TO_COMPILE
from scanflow._compat.numpyro_internals import Message
from scanflow._filtering import ALL_STEPS, Filtering, Setting
from scanflow._posterior import per_draw, pointwise, reweighting
from scanflow._posterior.batches import over_draws
from scanflow._posterior.contents import Contents
from scanflow._posterior.forecast import Past, has_same_distribution
from scanflow._posterior.keeping import Keep
from scanflow._posterior.per_draw import Draw, DrawResult, Entries, Fit
from scanflow._posterior.subsampling import on_whole_data
from scanflow._sites.publish import live, record_of
from scanflow._sites.record import is_factor
from scanflow._trace.frame import Frame
from scanflow._trace.model_info import ModelInfo
from scanflow._types import Array, Key

if TYPE_CHECKING:
    from scanflow._posterior.posterior import Posterior

# How many times the new entries of the outer latents are drawn, for each old draw.
_TRIES, _TRIES_WITH_PARTICLES = 16, 4
_CHECKED = 16  # if no latent grows, only this many draws check that the old entries are unchanged
# Keys of the extra results of `_extended`, with a leading space so that they clash with no site.
# The last is the change in the log density of the old entries.
_IS_SAME, _FILLS_GAPS, _CHANGE = " is the same", " fills gaps", " change"
# How much that change may differ between draws. Changes that each pass for rounding can add up.
_LARGEST_CHANGE = 0.1


def reweighted(old: "Posterior", key: Key, arguments: Arguments) -> Contents | None:
    """Return the posterior on the new arguments by reweighting, or None if it needs a new fit."""
    contents, fit = old._contents, old._fit
    model = contents.model.model if isinstance(contents.model, Accelerated) else contents.model
    before = ModelInfo(partial(on_whole_data, model, *contents.args, **contents.kwargs))
    new = Filtering(partial(on_whole_data, model), arguments, contents.draws)
    if before.accelerated_models or not _covers(new.info, before):
        return None
    held = [name for name in contents.draws if new.holds(name)]
    grown = [name for name in held if new.info.sites[name].shape != before.sites[name].shape]
    tries = (_TRIES_WITH_PARTICLES if new.by_particles else _TRIES) if grown else 1
    rows = np.repeat(np.arange(contents.size), tries)
    checked = rows if grown else rows[:: max(len(rows) // _CHECKED, 1)]
    extend_key, path_key = jax.random.split(key)
    extend = partial(_extended, fit, arguments, grown)
    options = QUICK_EMITTER if grown else QUICK_TO_COMPILE
    extended = over_draws(
        [extend], extend_key, _take(contents.draws, checked), len(checked), "update", options
    )
    if not (extended[_IS_SAME].all() and np.ptp(extended[_CHANGE].data) < _LARGEST_CHANGE):
        return None

    first = 0 if grown or extended[_FILLS_GAPS].any() else _first_new_step(new.info, before)
    draws = _take({name: x for name, x in contents.draws.items() if first or name in held}, rows)
    draws |= {name: extended[name].data for name in grown}
    try:
        attempts = pointwise.given_the_past(new, setting=Setting(origins=ALL_STEPS, first=first))
        results = over_draws(attempts, path_key, draws, len(rows), "update")
        terms = {name: results.pop(name) for name in before.of_kind("observed", "factor")}
        log_weights = sum(map(reweighting.total, terms.values()), np.zeros(len(rows)))
        if not first:
            for x in old.log_likelihood().values():
                log_weights -= reweighting.total(x)[rows]
        else:  # the old entries keep their terms
            for name, x in terms.items():
                log_weights -= reweighting.total(x[:, *map(slice, before.sites[name].batch_shape)])
    except Unfilterable:
        return None
    ancestors = contents.ancestors[rows]
    if (weights := reweighting.smoothed(log_weights, ancestors)) is None:
        return None

    chosen = reweighting.resampled(weights, contents.size, reweighting.generator(key))
    draws = _take(
        {name: draws[name] for name in held} | {name: x.data for name, x in results.items()}, chosen
    )
    exact = new.integrating.given(draws)
    if exact.plan.methods:
        data = data_in(model, arguments) if exact.plan.last_shapes else {}
        model = Accelerated(model, exact.plan, exact.verdicts, data)
    statistics = {reweighting.ANCESTOR: ancestors[chosen].reshape(contents.chains, -1)}
    diagnostics = old.diagnostics._replace(gradients=0, refitted=False)._asdict()
    return Contents(
        model, *arguments, draws, contents.size, contents.chains, statistics, diagnostics
    )


def _take(draws: Mapping[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: x[rows] for name, x in draws.items()}


def _sample_sites(info: ModelInfo) -> dict:
    return info.of_kind("latent", "observed", "factor")


def _covers(new: ModelInfo, old: ModelInfo) -> bool:
    """Whether the runs have the same sites, and no axis has become shorter."""
    ours, theirs = _sample_sites(new), _sample_sites(old)
    return ours.keys() == theirs.keys() and all(
        (x.kind, len(x.shape)) == (y.kind, len(y.shape))
        and x.shape[len(x.batch_shape) :] == y.shape[len(y.batch_shape) :]
        and np.greater_equal(x.shape, y.shape).all()
        for x, y in ((ours[name], theirs[name]) for name in ours)
    )


def _first_new_step(new: ModelInfo, old: ModelInfo) -> int:
    """The old length, if all the data are in one loop that has only gained steps. Otherwise 0."""
    sites = new.of_kind("observed", "factor")
    for name, site in sites.items():
        grown = np.flatnonzero(np.subtract(site.batch_shape, old.sites[name].batch_shape))
        if not site.times or {*grown} - {site.times[0]} or site.axes[site.times[0]].reverse:
            return 0
    if len({site.outer_loop for site in sites.values()}) != 1:
        return 0
    return old.sites[name].batch_shape[site.times[0]]


class _KeepLatents(Keep):
    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        if not msg.get("is_observed"):
            super().process_step(msg, loops)


def _extended(fit: Fit, arguments: Arguments, grown: list[str], key: Key, draw: Draw) -> DrawResult:
    """Draw the new entries of the latents `grown`, and compare the old entries of every site."""
    fit_key, key = jax.random.split(key)
    fitted, flags = fit.trace(fit_key, draw)
    keep = _KeepLatents(per_draw.kept_latents(fitted), is_forecast=False)
    trace, _ = per_draw.rerun(fit, arguments, keep, key, draw)
    is_same, fills_gaps, change = jnp.array(True), jnp.array(False), jnp.zeros(())
    for name in (name for name, site in fitted.items() if site["type"] == "sample"):
        site, past = trace[name], Past.of(fitted[name])
        old = tuple(map(slice, past.density.shape))
        differences = _terms(site)[old] - _terms(past.site)
        was_scored = live(past.site) if is_factor(site) else past.is_scored
        change += jnp.where(was_scored, differences, 0).sum()
        if is_factor(site):
            fills_gaps |= (live(site)[old] & ~live(past.site)).any()
            continue
        is_same &= (has_same_distribution(site, past) | ~past.is_scored).all()
        now, old = per_draw.as_kept(site), tuple(map(slice, past.kept.value.shape))
        was, is_there = (True if x.where is None else x.where for x in (past.kept, now))
        is_there = jnp.broadcast_to(is_there, now.value.shape)[old]
        is_new = jnp.where(was, False, is_there).any()
        if site["is_observed"]:
            is_same &= jnp.where(was, is_there & (now.value[old] == past.kept.value), True).all()
            fills_gaps |= is_new
        elif not record_of(site).spec.times:  # the draws of an entry that was dead mean nothing
            is_same &= ~is_new
    results = {name: trace[name]["value"] for name in grown}
    results |= {_IS_SAME: is_same, _FILLS_GAPS: fills_gaps, _CHANGE: change}
    return DrawResult({name: Entries(x, jnp.array(True)) for name, x in results.items()}, flags)


def _terms(site: Message) -> Array:
    terms = site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])
    return jnp.where(live(site), terms, 0)
