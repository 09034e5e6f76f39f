"""The forecasts of a backtest for one draw: the next steps from each origin.

The hidden latents are drawn given the data before an origin, and the model is run on from there.
"""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._accelerate.eligibility import size_of
from scanflow._chains.particle.chain import ERROR
from scanflow._chains.particle.noise import Effort
from scanflow._chains.terms import PATHS
from scanflow._compat.numpyro_internals import Message
from scanflow._filtering import ALL_STEPS, Filtering, Part, Setting
from scanflow._ir.trees import extend_to
from scanflow._loop.window import Window
from scanflow._posterior import per_draw
from scanflow._posterior.forecast import Past, past_of
from scanflow._posterior.keeping import Keep, Kept
from scanflow._posterior.per_draw import Draw, DrawResult, Entries, Fit
from scanflow._primitives.decoding import Results
from scanflow._sites.publish import record_of
from scanflow._sites.record import outer_loop
from scanflow._trace.assumptions import Retrace
from scanflow._trace.flags import Flags
from scanflow._trace.frame import Frame, StepHandler
from scanflow._types import Array, Key, Shape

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
    """In the loop around `sites`, keeps the entries before a window and draws those in it."""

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


class Ahead:
    """A function of one draw that forecasts from each origin, as `(origins, horizon, *batch)`."""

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
        # One run of a filter on this loop gives its paths for all origins. Any other latents are
        # drawn from a run that ends at the origin, once for each origin.
        sites, exact = filtering.info.sites, filtering.exact
        loop = sites[next(iter(times))].outer_loop
        direct = frozenset(n for n, x in sites.items() if x.outer_loop == loop)
        kalman = Part(exact.sites, marginalised=exact.marginalised)
        if not all(name in direct and len(sites[name].times) == 1 for name in kalman.hidden):
            kalman = Part(exact.sites)
        rest = exact._replace(marginalised=exact.marginalised - kalman.hidden)
        self._once = [x for x in filtering.by_particles if x.sites | x.hidden <= direct]
        self._each = [
            x for x in [rest, *filtering.by_particles] if x.hidden and x not in self._once
        ]
        self._once += [kalman] * bool(kalman.hidden)

    def __call__(self, effort: Effort, key: Key, draw: Draw) -> DrawResult:
        filtering, count = self._filtering, len(self._origins)
        width = sum(map(size_of, filtering.info.sites.values()))
        width *= 2 * effort.particles if any(x.by_particles for x in self._each) else 1
        groups = math.ceil(count / max(_MOST_NUMBERS // width, 1))
        origins = np.resize(self._origins, (groups, math.ceil(count / groups)))

        path_key, key = jax.random.split(key)
        setting = self._setting._replace(effort=effort, origins=origins.ravel())
        paths, errors = self._paths(self._once, draw, path_key, setting, origins.shape)
        draw = {name: x for name, x in draw.items() if filtering.holds(name)}
        each = jax.vmap(partial(self._from, effort, draw))
        stacked = lax.map(
            lambda x: each(*x), (origins, jax.random.split(key, origins.shape), paths)
        )
        sites, flags, more = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], stacked)
        errors |= jax.tree.map(lambda x: x.max(0), more)
        return DrawResult(sites, flags, filtering.accuracy(errors, effort))

    def _paths(
        self, parts: list[Part], draw: Draw, key: Key, setting: Setting, shape: Shape = ()
    ) -> tuple[Draw, Results]:
        """Draw the parts' latents, and return them with the error estimates of any particle filter.

        Each path has the `shape` of the origins in front.
        """
        filtering, paths, errors = self._filtering, Draw(), Results()
        for part in parts:
            own = setting if shape or not part.by_particles else setting._replace(origins=ALL_STEPS)
            found = filtering.run_part(
                part, "past" if part.by_particles else "draw", draw, key, own
            )[0]
            paths |= filtering.summing(part).paths(found)
            for name, x in found.items():
                errors |= {name: {ERROR: x[ERROR]}} if ERROR in x else {}
                if PATHS in x:
                    size = filtering.shape_of(name)
                    paths[name] = x[PATHS].reshape(math.prod(size), -1).T.reshape(shape + size)
        return paths, errors

    def _from(
        self, effort: Effort, draw: Draw, origin: Array, key: Key, paths: Draw
    ) -> tuple[dict[str, Entries], Flags, Results]:
        fit, (path_key, key) = self._fit, jax.random.split(key)
        setting = Setting(effort, around=partial(Cut, sites=self._times, steps=origin))
        own, errors = self._paths(self._each, draw, path_key, setting)
        past = past_of(fit.as_written(key, draw | paths | own)[0])
        keep = _KeepBefore(past, self._times, Window(origin, self._horizon))
        trace, flags = per_draw.rerun(fit, fit.arguments, keep, key, draw)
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
