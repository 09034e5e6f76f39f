"""A forecast for one draw, and the checks that its arguments only extend those of the fit.

This is ancestral sampling from p(future | past, draw), in two runs of the model:

1. Run it on the arguments of the fit, with hidden states drawn from their posterior. That gives
   a value for every entry of the past.
2. Run it on the new arguments under `Keep`. An entry that was live and scored in the fit keeps
   its value, and every other entry that the run reaches is drawn.

A site of shape `(T, N)` in the fit may have any shape `(T2, N2)` with T2 >= T and N2 >= N in the
new run. Entries line up from index 0 on every axis.

The result has the right distribution only if the new run leaves the past as it was. So flags are
set if a kept entry's distribution changes, if the observations differ from those of the fit, if a
draw is NaN, or if a drawn entry's distribution reads padding (see `padding`).
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints

from scanflow._accelerate.arguments import Arguments
from scanflow._compat.numpyro_internals import Message
from scanflow._ir.trees import extend_to, padded
from scanflow._posterior import padding, per_draw
from scanflow._posterior.keeping import GIVEN, IS_GIVEN, Keep, Kept
from scanflow._posterior.padding import TracedRun
from scanflow._posterior.per_draw import Draw, DrawResult, Entries, Fit, Trace
from scanflow._primitives.observe import IMPUTED
from scanflow._sites.distribution import entries_of
from scanflow._sites.layers import each_entry, unwrapped
from scanflow._sites.publish import live, record_of
from scanflow._sites.record import full_shape, is_factor, notes_of
from scanflow._sites.supports import base_support
from scanflow._trace.flags import Flags
from scanflow._types import Array, Key, Mask, Tensor

# The same entry is scored by two programs, which round differently.
_SAME_DENSITY = 1e-3
_SAME_MEAN = 1e-2  # in standard deviations


class Past(NamedTuple):
    """A sample site as it was in the fit, with its imputed entries."""

    site: Message
    kept: Kept
    density: Array
    is_scored: Mask

    @classmethod
    def of(cls, site: Message) -> "Past":
        kept, reached = per_draw.as_kept(site), live(site)
        density = jnp.where(reached, site["fn"].log_prob(site["value"]), 0)
        is_scored = reached if kept.where is None else _any_coordinate(kept.where, reached)
        return cls(site, kept, density, is_scored)


def forecast(fit: Fit, arguments: Arguments, key: Key, draw: Draw) -> DrawResult:
    """Forecast every site on the new `arguments`, from one draw of the fit."""
    fit_key, key = jax.random.split(key)
    fitted, flags = fit.trace(fit_key, draw)
    past = past_of(fitted)

    def new_run(arguments: Arguments) -> TracedRun[tuple[DrawResult, Flags]]:
        keep = Keep({name: x.kept for name, x in past.items()}, is_forecast=True)
        trace, flags = per_draw.rerun(fit, arguments, keep, key, draw)
        return _outcome(trace, flags, keep, past)

    def old_run() -> object:
        return per_draw.densities(fit.as_written(fit_key, per_draw.values_of(fitted) | draw)[0])

    ((sites, causes, _), effects), reading_padding = padding.run(
        new_run, arguments, old_run, fit.arguments
    )
    flags.update(causes)
    for name, entries in reading_padding.items():
        flags.add(
            f"site '{name}': the distribution of {{entry}}, which is drawn, reads padding. Carry "
            "the value that numpyro.sample or sf.observe returns in place of the data, and give "
            "every covariate a value wherever the new run can reach.",
            entries,
        )
    flags.update(effects)
    return DrawResult(sites, flags)


def past_of(fitted: Trace) -> dict[str, Past]:
    """Collect the fit's sample sites, merging each `{name}_imputed` into its observed site."""
    past = {
        name: Past.of(site)
        for name, site in fitted.items()
        if site["type"] == "sample" and not is_factor(site)
    }
    for name in [name for name in past if _is_imputed(name, fitted)]:
        imputed, data = past.pop(name), past[name.removesuffix(IMPUTED)]
        there = True if data.kept.where is None else data.kept.where
        value = jnp.where(there, data.kept.value, imputed.kept.value)
        past[name.removesuffix(IMPUTED)] = Past(
            data.site,
            Kept(value, there | jnp.asarray(imputed.kept.where), None, data.kept.masked),
            data.density + imputed.density,
            # An event that is part data and part imputed has a pseudo-prior in its density.
            data.is_scored ^ imputed.is_scored,
        )
    return past


def _is_imputed(name: str, trace: Trace) -> bool:
    source = trace.get(name.removesuffix(IMPUTED))
    return name.endswith(IMPUTED) and source is not None and record_of(source).gaps is not None


def _any_coordinate(coordinates: Tensor, like: Mask) -> Mask:
    """Reduce a mask over coordinates to a mask over entries, which has the rank of `like`."""
    return jnp.any(coordinates, range(like.ndim, coordinates.ndim))


def _outcome(
    trace: Trace, flags: Flags, keep: Keep, past: Mapping[str, Past]
) -> TracedRun[tuple[DrawResult, Flags]]:
    """Collect the new run's sites, flags, and inputs for the padding check.

    The flags come in two groups, so that the user sees the root cause first. `causes` are about
    wrong observations, and precede the padding check's flags. `effects` could be due to padding,
    and follow them.
    """
    sites, causes, effects = {}, Flags(), Flags()
    densities_and_drawn, stale = {}, []
    for name, site in trace.items():
        if site["type"] != "sample":
            sites[name] = per_draw.entries(site)
        elif not is_factor(site):
            value, is_scored = per_draw.entries(site)
            is_scored = jnp.broadcast_to(extend_to(is_scored, value.ndim), value.shape)
            is_kept, was_gap, was_masked = old_masks(past.get(name), value)
            is_nan = per_draw.is_nan_draw(site)
            # A gap whose covariate is missing too has no valid distribution, so it stays a gap.
            sites[name] = Entries(value, is_scored & ~(was_gap & extend_to(is_nan, value.ndim)))
            is_drawn = _any_coordinate(is_scored & ~is_kept & ~was_gap, is_nan)
            per_draw.add_nan_draws(effects, name, is_drawn & is_nan)
            densities_and_drawn[name] = (
                site["fn"].log_prob(site["value"]),
                _any_coordinate(is_scored & ~is_kept, is_nan),
            )

            is_given = _check_data(causes, site, is_scored, past.get(name))
            if name in keep.data and keep.data[name].shape == value.shape:
                is_as_fitted = (is_kept & is_given) | was_gap | (was_masked & ~is_scored)
                stale.append((keep.data[name], extend_to(live(site), value.ndim) & ~is_as_fitted))
    for name, old in past.items():
        is_changed = ~has_same_distribution(trace[name], old) if name in trace else True
        effects.add(
            f"site '{name}': the new run changes the distribution of {{entry}}, which was fitted, "
            "or no longer reaches it, so it rewrites the past. Keep the old part of every argument "
            "as it was, and carry the site's value in place of the data. To ask about another "
            "past, use `what_if`.",
            old.is_scored & is_changed,
        )
    effects.update(flags)
    return TracedRun((DrawResult(sites, causes), effects), densities_and_drawn, stale, keep.series)


def old_masks(past: Past | None, like: Array) -> list[Mask]:
    """Masks of the coordinates that were scored, gaps, and masked in the fit, padded to `like`."""
    if past is None:
        return [jnp.zeros(like.shape, bool)] * 3
    value, where, gaps, masked, _ = past.kept
    masks = [True if where is None else where, *(False if x is None else x for x in (gaps, masked))]
    return [padded(jnp.broadcast_to(mask, value.shape), like.shape) for mask in masks]


def _check_data(flags: Flags, site: Message, is_scored: Mask, past: Past | None) -> Mask:
    """Flag observations that are new, changed or dropped, and return where the site has data."""
    results = record_of(site).results or notes_of(site).results
    if GIVEN not in results:
        return jnp.zeros_like(is_scored)
    data, is_given = (results[key].reshape(is_scored.shape) for key in (GIVEN, IS_GIVEN))
    is_given, is_old, had_data = is_given > 0, jnp.zeros_like(is_scored), jnp.zeros_like(is_scored)
    if past is not None and past.site["is_observed"]:
        old = per_draw.as_kept(past.site)
        had_data, was_gap, _ = old_masks(past._replace(kept=old), data)
        # A dead or masked entry may still hold its old value, which the fit ignored too.
        is_within = padded(jnp.ones(old.value.shape, bool), data.shape)
        is_old = is_within & ~was_gap & jnp.isclose(data, padded(old.value, data.shape), 1e-6, 0)
    name = site["name"]
    flags.add(
        f"site '{name}': a forecast takes the data of the fit, extended by gaps, but {{entry}} "
        "holds a new value, which it would ignore. Mark what is to be drawn with NaN, or with "
        "`missing` in sf.observe. To take new data in, use `update`.",
        is_scored & is_given & ~is_old,
    )
    flags.add(
        f"site '{name}': {{entry}} had data in the fit and is a gap now, but the draws have seen "
        "those data. Pass them all, or none. To forecast from an earlier origin, use `backtest`.",
        is_scored & had_data & ~is_given & (is_scored & had_data & is_given).any(),
    )
    return is_given


def has_same_distribution(site: Message, past: Past) -> Mask:
    """For each entry of the fit, whether the new run reaches it with the same distribution.

    It is enough that the log densities agree, or that the means and variances do. The second test
    is needed because the log density of a large value is sensitive to rounding.
    """
    old = tuple(map(slice, past.is_scored.shape))
    density = jnp.broadcast_to(site["fn"].log_prob(site["value"]), live(site).shape)[old]
    is_same = jnp.isclose(density, past.density, _SAME_DENSITY, _SAME_DENSITY)
    with suppress(NotImplementedError):
        (mean, variance), (new_mean, new_variance) = _moments(past.site), _moments(site)
        new_mean, new_variance = (
            x[tuple(map(slice, mean.shape))] for x in (new_mean, new_variance)
        )
        allowed = jnp.maximum(_SAME_MEAN * jnp.sqrt(variance), _rounding(past, mean))
        is_close = jnp.abs(new_mean - mean) <= allowed
        is_close &= jnp.isclose(new_variance, variance, _SAME_DENSITY, 0)
        is_same |= ~_any_coordinate(~is_close, is_same) & (density != 0)
    return is_same & live(site)[old]


def _moments(site: Message) -> tuple[Array, Array]:
    def read(name: str, fn: Distribution) -> Array:
        return jnp.broadcast_to(getattr(unwrapped(fn), name), fn.shape()).astype(float)

    fn, shape = entries_of(site["fn"]), full_shape(site)
    mean, variance = (each_entry(fn, partial(read, name)) for name in ("mean", "variance"))
    return jnp.broadcast_to(mean, shape), jnp.broadcast_to(variance, shape)


def _rounding(past: Past, mean: Array) -> Array:
    """Estimate how far rounding can move `mean` between two runs, as errors add up over steps."""
    times = record_of(past.site).spec.times
    size = jnp.where(extend_to(past.is_scored, mean.ndim), jnp.abs(mean), 0)
    size = size.max(times, keepdims=True, initial=0)
    # With a bounded support, the model most likely carries the log of the mean.
    if base_support(past.site["fn"].support) is not constraints.real:
        size *= 1 + jnp.log1p(size)
    steps = math.prod(mean.shape[axis] for axis in times)
    return size * jnp.finfo(mean.dtype).eps * (2 + math.sqrt(steps))
