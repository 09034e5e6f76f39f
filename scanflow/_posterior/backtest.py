"""Forecasts from each of many origins, given only what was known there, the parameters included.

Take a fit to the steps before r. For an origin t <= r, its draws get the weights

    1 / p(data of steps t to r - 1 | earlier data, draw)

which are products of terms given the past. The origins are taken from the last one backwards. Where
the weights become too uneven, the model is fitted again with an exit at that origin, so no shape
ever changes. Source: Bürkner, Gabry and Vehtari, Approximate Leave-Future-Out Cross-Validation for
Bayesian Time Series Models (2020).
"""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

import jax
import numpy as np
from scipy.special import logsumexp

from scanflow._accelerate.accelerated import as_written
from scanflow._filtering import Setting
from scanflow._ir.trees import extend_to
from scanflow._posterior import pointwise, reweighting
from scanflow._posterior.backtest_result import Backtest
from scanflow._posterior.batches import Sites, over_draws
from scanflow._posterior.contents import Contents
from scanflow._posterior.origins import Ahead, Cut
from scanflow._trace.model_info import ModelInfo, reading
from scanflow._types import Key

if TYPE_CHECKING:
    from scanflow._posterior.posterior import Posterior


def backtest(
    posterior: "Posterior",
    key: Key,
    start: int,
    horizon: int,
    refit: Callable[[Key, Callable], Contents],
) -> Backtest:
    """Implement `Posterior.backtest`. `refit` fits a given model to the posterior's arguments."""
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
    random, size = reweighting.generator(key), contents.size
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
            setting = setting._replace(around=cut(end))
            ahead = Ahead(posterior._fit, filtering, times, origins, horizon, setting)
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
    """Return the time axis of each observed site and factor in a loop, and that loop's length.

    This raises unless they are all in one forward loop.
    """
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
