"""Forecasts from each of many origins, given only what was known there, the parameters included.

Take a fit to the steps before r. For an origin t <= r, its draws get the weights

    1 / p(data of steps t to r - 1 | earlier data, draw)

which are products of terms given the past. The origins are taken from the last one backwards. Where
the weights become too uneven, the model is fitted again with an exit at that origin, so no shape
ever changes. Source: Bürkner, Gabry and Vehtari, Approximate Leave-Future-Out Cross-Validation for
Bayesian Time Series Models (2020).

For each draw and origin, the hidden latents are then drawn given the earlier data, and the model is
run on from there as in a forecast.
"""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import logsumexp

from scanflow._accelerate.accelerated import as_written
from scanflow._accelerate.eligibility import size_of
from scanflow._chains.particle.chain import ERROR, PATHS
from scanflow._chains.particle.noise import Effort
from scanflow._compat.numpyro_internals import Message
from scanflow._filtering import ALL_STEPS, Filtering, Setting
from scanflow._ir.trees import extend_to
from scanflow._loop.window import Window
from scanflow._posterior import per_draw, pointwise, reweighting
from scanflow._posterior.backtest_result import Backtest
from scanflow._posterior.batches import Sites, over_draws
from scanflow._posterior.contents import Contents
from scanflow._posterior.forecast import Past, past_of
from scanflow._posterior.keeping import Keep, Kept
from scanflow._posterior.per_draw import Draw, DrawResult, Entries, Fit
from scanflow._sites.publish import record_of
from scanflow._sites.record import outer_loop
from scanflow._trace.assumptions import Retrace
from scanflow._trace.flags import Flags
from scanflow._trace.frame import Frame, StepHandler
from scanflow._trace.model_info import ModelInfo, reading
from scanflow._types import Array, Key

if TYPE_CHECKING:
    from scanflow._posterior.posterior import Posterior

_MOST_NUMBERS = 2**20  # in the sites of the origins that are run at once


class Cut(StepHandler):
    """Ends the outermost loop over time around these sites after a number of steps."""

    def __init__(self, fn: Callable, sites: Collection[str], steps: int | Array) -> None:
        super().__init__(fn)
        self._sites, self._steps = sites, steps

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        if msg["type"] == "sample" and msg["name"] in self._sites:
            assumptions = next(x.context for x in loops if x.context.kind == "loop").assumptions
            if assumptions.cut is None:
                assumptions.cut = self._steps
                raise Retrace(assumptions)


class _KeepBefore(Keep):
    """Keeps all entries before a window of the loop around these sites, and draws those in it."""

    def __init__(self, past: Mapping[str, Past], sites: Collection[str], window: Window) -> None:
        super().__init__({name: x.kept for name, x in past.items()}, is_forecast=True)
        self._window, self._loop = window, _outer_loop(past[min(past.keys() & {*sites})])
        self._inside = {name for name, x in past.items() if _outer_loop(x) == self._loop}

    def at_this_step(self, msg: Message, loops: list[Frame]) -> Kept:
        kept = super().at_this_step(msg, loops)
        if msg["name"] not in self._inside:
            return kept
        frame = next(x for x in loops if x.context.kind == "loop")
        frame.context.window = self._window
        is_past = frame.new_input(self._window.is_past, self._window.is_past)
        gaps = None if kept.gaps is None else kept.gaps & is_past
        return Kept(kept.value, jnp.broadcast_to(is_past, kept.value.shape), gaps)


def _outer_loop(past: Past) -> Hashable:
    return outer_loop(record_of(past.site).spec.axes)


def backtest(
    posterior: "Posterior",
    key: Key,
    start: int,
    horizon: int,
    refit: Callable[[Key, Callable], Contents],
) -> Backtest:
    """`refit` fits another model to the posterior's arguments."""
    filtering, contents = posterior._filtering, posterior._contents
    times, length = _time_axes(filtering.info)
    if not (isinstance(start, Integral) and 0 < start < length):
        raise ValueError(
            f"`start` is the first origin, so it must be a step from 1 to {length - 1}, but got "
            f"{start!r}. For the last n steps, pass start={length} - n."
        )
    if not (isinstance(horizon, Integral) and horizon > 0):
        raise ValueError(f"`horizon` must be a positive integer, but got {horizon!r}.")
    posterior._dataflow.require_no_foresight(times, start, horizon)
    random, size = np.random.default_rng(jax.random.key_data(key).tolist()), contents.size
    data, end = posterior._data(filtering.info.deciders), length
    segments: list[Sites] = []
    scores: list[float] = []
    refits: list[int] = []

    def cut(steps: int) -> Callable:
        return partial(Cut, sites=times, steps=steps) if steps < length else lambda model: model

    while True:
        fit_key, draw_key = jax.random.split(jax.random.fold_in(key, len(refits)))
        draws, setting = contents.draws, Setting(around=cut(end + 1), first=start)
        attempts = pointwise.given_the_past(filtering, setting=setting)
        terms = over_draws(attempts, key, draws, contents.size, "backtest: scores")
        if not refits:
            is_scored = {name: ~terms[name].mask.all(0) for name in times}
        by_step = sum(
            reweighting.total(np.moveaxis(terms[n], i + 1, 1), 2) for n, i in times.items()
        )

        origin, chosen = min(end, length - 1), []
        while origin >= start:
            weights = reweighting.smoothed(-by_step[:, origin:end].sum(1), contents.ancestors)
            if weights is None:
                break
            scores.insert(0, logsumexp(by_step[:, origin], b=weights))
            chosen.insert(0, reweighting.resampled(weights, size, random))
            origin -= 1
        if chosen:
            origins = origin + 1 + np.arange(len(chosen))
            ahead = _Ahead(
                posterior._fit,
                filtering,
                times,
                origins,
                horizon,
                setting._replace(around=cut(end)),
            )
            attempts = [partial(ahead, effort) for effort in filtering.efforts(keeps_paths=True)]
            found = over_draws(attempts, draw_key, draws, contents.size, "backtest: forecasts")
            rows = np.transpose(chosen), np.arange(len(chosen))
            segments.insert(0, {name: x[rows] for name, x in found.items()})
        if origin < start:
            break
        end, model = origin, partial(as_written, posterior._contents.model)
        refits.insert(0, end)
        contents = refit(fit_key, cut(end)(model))

    origins = np.arange(start, length)
    actual = {
        n: _windows(x.data, is_scored[n], times[n], origins, horizon)
        for n, x in data.items()
        if n in times
    }
    has_data = sum(
        np.moveaxis(is_scored[n], i, 0).reshape(length, -1).sum(1) for n, i in times.items()
    )
    is_empty = has_data[start:] == 0
    return Backtest(
        {name: np.ma.concatenate([x[name] for x in segments], 1) for name in actual},
        actual,
        np.ma.MaskedArray(np.where(is_empty, np.nan, scores), is_empty, shrink=False),
        origins,
        refits,
    )


def _time_axes(info: ModelInfo) -> tuple[dict[str, int], int]:
    """The axis of time in each observed site and factor of the model's loop, and its length."""
    scored = info.of_kind("observed", "factor")
    series = {name: site for name, site in scored.items() if site.times}
    if not any(site.kind == "observed" for site in series.values()):
        raise ValueError(
            "a backtest steps through the observed sites of a loop over time, but this model has "
            "none. Observe the series inside sf.scan."
        )
    (first, site), order = next(iter(series.items())), list(info.sites)
    inside = {name for name, x in info.latents.items() if x.outer_loop == site.outer_loop}
    for name, other in info.of_kind("observed", "factor", "latent").items():
        is_later = order.index(name) > order.index(first) or name in series
        is_informed = name in scored or name in reading(info.densities_read, inside)
        if is_later and is_informed and other.outer_loop != site.outer_loop:
            raise ValueError(
                f"a backtest needs its observed sites in one top-level loop, but '{name}' comes "
                f"after the loop of '{first}', so it is unclear when it becomes known. Move it "
                "into that loop, or out of all loops and before it if it is known from the start."
            )
    if site.axes[site.times[0]].reverse:
        raise ValueError(
            f"site '{first}' is in a reverse loop. To backtest, flip its data instead."
        )
    return {name: x.times[0] for name, x in series.items()}, site.batch_shape[site.times[0]]


def _windows(
    data: np.ndarray, is_scored: np.ndarray, time: int, origins: np.ndarray, horizon: int
) -> np.ma.MaskedArray:
    """The data from each origin on, masked where there are none."""
    is_gap = ~extend_to(is_scored, data.ndim) | (data != data)
    steps = origins[:, None] + np.arange(horizon)
    values, is_gap = (np.moveaxis(x, time, 0).take(steps, 0, mode="clip") for x in (data, is_gap))
    is_gap |= extend_to(steps >= data.shape[time], is_gap.ndim)
    values = np.where(is_gap, np.nan, values) if values.dtype.kind == "f" else values
    return np.ma.MaskedArray(values, is_gap, shrink=False)


class _Ahead:
    """For one draw, the next steps from each origin, as `(origins, horizon, *batch)`."""

    def __init__(
        self,
        fit: Fit,
        filtering: Filtering,
        times: dict[str, int],
        origins: np.ndarray,
        horizon: int,
        setting: Setting,
    ) -> None:
        self._fit, self._filtering, self._times = fit, filtering, times
        self._origins, self._horizon, self._setting = origins, horizon, setting
        self._loop = filtering.info.sites[next(iter(times))].outer_loop
        # One run of a particle filter on that loop holds the paths for all origins.
        self._in_one_run = [
            part
            for part in filtering.by_particles
            if not filtering.is_whole(part) and not part.sites.isdisjoint(times)
        ]

    def __call__(self, effort: Effort, key: Key, draw: Draw) -> DrawResult:
        filtering, count = self._filtering, len(self._origins)
        width = sum(map(size_of, filtering.info.sites.values()))
        width *= 2 * effort.particles if filtering.by_particles != self._in_one_run else 1
        groups = math.ceil(count / max(_MOST_NUMBERS // width, 1))
        origins = np.resize(self._origins, (groups, math.ceil(count / groups)))

        path_key, key = jax.random.split(key)
        found: dict = {}
        setting = self._setting._replace(effort=effort, origins=origins.ravel())
        for part in self._in_one_run:
            found |= filtering.run_part(part, "past", draw, path_key, setting)[0]
        draw = {name: x for name, x in draw.items() if filtering.holds(name)}
        paths = {
            name: jnp.moveaxis(
                x[PATHS].reshape(*filtering.shape_of(name), *origins.shape), (-2, -1), (0, 1)
            )
            for name, x in found.items()
            if PATHS in x
        }
        each = jax.vmap(partial(self._from, effort, draw))
        xs = origins, jax.random.split(key, origins.shape), paths
        stacked = lax.map(lambda x: each(*x), xs)
        sites, flags, errors = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], stacked)
        found |= {name: {ERROR: x.max(0)} for name, x in errors.items()}
        return DrawResult(sites, flags, filtering.accuracy(found, effort))

    def _from(
        self, effort: Effort, draw: Draw, origin: Array, key: Key, paths: Draw
    ) -> tuple[dict[str, Entries], Flags, dict[str, Array]]:
        filtering, fit = self._filtering, self._fit
        path_key, key = jax.random.split(key)
        setting = Setting(effort, ALL_STEPS, partial(Cut, sites=self._times, steps=origin))
        if filtering.exact.hidden:
            found = filtering.run_part(filtering.exact, "draw", draw, path_key, setting)[0]
            paths = paths | filtering.summing(filtering.exact).paths(found)
        errors: dict[str, Array] = {}
        for part in (x for x in filtering.by_particles if x not in self._in_one_run):
            found = filtering.run_part(part, "past", draw, path_key, setting)[0]
            errors |= {name: x[ERROR] for name, x in found.items() if ERROR in x}
            paths = paths | {
                n: x[PATHS].reshape(filtering.shape_of(n)) for n, x in found.items() if PATHS in x
            }

        past = past_of(fit.as_written(key, draw | paths)[0])
        keep = _KeepBefore(past, self._times, Window(origin, self._horizon))
        trace, flags = per_draw.rerun(partial(fit.model, *fit.args, **fit.kwargs), keep, key, draw)
        sites = {}
        for name in (name for name in self._times if name in past):
            (value, is_live), gaps = per_draw.entries(trace[name]), past[name].kept.gaps
            is_nan = extend_to(per_draw.is_nan_draw(trace[name]), value.ndim)
            # A gap whose covariate is missing too has no valid distribution, so it stays a gap.
            is_live = extend_to(is_live, value.ndim) & ~(is_nan & (False if gaps is None else gaps))
            value, is_live, is_nan = (
                self._window(jnp.broadcast_to(x, value.shape), self._times[name], origin)
                for x in (value, is_live, is_nan)
            )
            per_draw.add_nan_draws(flags, name, is_live & is_nan)
            sites[name] = Entries(value, is_live)
        return sites, flags, errors

    def _window(self, array: Array, time: int, origin: Array) -> Array:
        steps = origin + np.arange(self._horizon)
        return jnp.take(jnp.moveaxis(array, time, 0), steps, 0, mode="fill", fill_value=False)
