"""What `Posterior` computes for one draw. Each function gives arrays with their live masks."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers

from scanflow._compat.numpyro_internals import Message
from scanflow._control.decoding import DATA, Layout, Model, ask, paths_in
from scanflow._control.observe import IMPUTED
from scanflow._ir.trees import extend_to, is_float
from scanflow._marginal.accelerator import AsWritten
from scanflow._marginal.terms import DRAW, LOG_DENSITY, PROBABILITY
from scanflow._mode import Question
from scanflow._posterior.keeping import Keep, Kept, padded
from scanflow._sites.layers import reads_nan, require_sampler
from scanflow._sites.publish import details_of, live
from scanflow._sites.record import full_shape, is_factor
from scanflow._states import given_one_draw
from scanflow._tracing.frame import isolated
from scanflow._types import Array, Key, Mask, PyTree

Trace = dict[str, Message]
Draw = dict[str, Array]

# The same entry is scored by two programs, which round differently.
_SAME_DENSITY = 1e-3


class Entries(NamedTuple):
    value: PyTree
    live: Array  # lines up with the leading axes of the value; a probability, if states decide it


class Result(NamedTuple):
    sites: dict[str, Entries]
    # By the message to raise, causes first. JAX would sort the keys of a plain dict.
    faults: OrderedDict[str, Mask] = OrderedDict()


class Fit(NamedTuple):
    model: Callable
    args: tuple
    kwargs: dict
    layout: Layout
    has_hidden_sites: bool

    def given(self, draw: Draw, key: Key) -> Model:
        return given_one_draw(
            partial(_seeded_if_needed, self.model, key), draw, self.args, self.kwargs
        )

    def trace(self, key: Key, draw: Draw) -> Trace:
        """A run of the model as written, with its hidden sites drawn from their posterior."""
        states_key, key = jax.random.split(key)
        if self.has_hidden_sites:
            answers = ask(self.given(draw, key), self.layout, "draw", states_key)
            draw = draw | paths_in(answers, self.layout, with_coordinates=True)
        with isolated(), AsWritten(), handlers.trace() as trace:
            self.given(draw, key)()
        return _sites_of(trace)


def _seeded_if_needed(model: Callable, key: Key, /, *args: object, **kwargs: object) -> None:
    """A key for `prng_key`. Every sample site has a value, or is hidden."""
    with handlers.seed(rng_seed=key, hide_types=["sample"]):
        model(*args, **kwargs)


def _sites_of(trace: Trace) -> Trace:
    return {
        name: site for name, site in trace.items() if site["type"] in ("sample", "deterministic")
    }


def _is_data(site: Message) -> bool:
    return site["type"] == "sample" and site["is_observed"] and not is_factor(site)


def _value(site: Message) -> Array:
    if site["type"] == "sample":
        return jnp.broadcast_to(site["value"], full_shape(site))
    return jax.tree.map(jnp.asarray, site["value"])


def _entries(site: Message) -> Entries:
    return Entries(_value(site), live(site))


def _coordinates(site: Message) -> Kept:
    """A sample site's value, and which of its coordinates were live and there."""
    value = _value(site)
    may_have_gaps = site["is_observed"] and is_float(value)
    if details_of(site).live is None and not may_have_gaps:
        return Kept(value, None)
    return Kept(value, extend_to(live(site), value.ndim) & ~jnp.isnan(value))


def _is_imputed(name: str, trace: Trace) -> bool:
    source = trace.get(name.removesuffix(IMPUTED))
    return name.endswith(IMPUTED) and source is not None and details_of(source).gaps is not None


def sample(fit: Fit, key: Key, draw: Draw) -> Result:
    trace = fit.trace(key, draw)
    return Result({n: _entries(x) for n, x in trace.items() if not x.get("is_observed")})


def observed(fit: Fit, key: Key, draw: Draw) -> Result:
    trace = fit.trace(key, draw)
    return Result({n: _entries(site) for n, site in trace.items() if _is_data(site)})


def _rerun(model: Model, keep: Keep, key: Key, draw: Draw) -> Trace:
    def param(site: Message) -> Array | None:
        return draw.get(site["name"]) if site["type"] == "param" else None

    with (
        isolated(),
        AsWritten(),
        handlers.seed(rng_seed=key),
        handlers.substitute(substitute_fn=param),
        keep,
        handlers.trace() as trace,
    ):
        model()
    return _sites_of(trace)


def replicate(fit: Fit, key: Key, draw: Draw) -> Result:
    fit_key, key = jax.random.split(key)
    fitted = fit.trace(fit_key, draw)
    latents = {n: x for n, x in fitted.items() if x["type"] == "sample" and not x["is_observed"]}
    kept = {name: _coordinates(site) for name, site in latents.items()}
    model = partial(fit.model, *fit.args, **fit.kwargs)
    trace = _rerun(model, Keep(kept, may_leave_gaps=True), key, draw)
    sites, excused = {}, dict(kept)
    for name, site in trace.items():
        if _is_data(site):
            # The gaps are drawn and fed forward, but have no data to be compared with.
            old, value = fitted[name], _value(site)
            gaps = details_of(old).gaps
            is_gap = extend_to(live(old), value.ndim) & jnp.isnan(_value(old))
            is_gap |= False if gaps is None else extend_to(gaps, value.ndim)
            sites[name] = Entries(value, extend_to(live(site), value.ndim) & ~is_gap)
            excused[name] = Kept(value, is_gap)
    return Result(sites, _nan_faults(trace, excused))


def forecast(fit: Fit, new_run: Model, key: Key, draw: Draw) -> Result:
    fit_key, key = jax.random.split(key)
    fitted = fit.trace(fit_key, draw)
    samples = {n: x for n, x in fitted.items() if x["type"] == "sample" and not is_factor(x)}
    kept = {name: _coordinates(site) for name, site in samples.items()}
    densities = {n: jnp.where(live(x), x["fn"].log_prob(x["value"]), 0) for n, x in samples.items()}
    scored = {name: _any_coordinate(kept[name], live(site)) for name, site in samples.items()}
    for name in [name for name in samples if _is_imputed(name, fitted)]:
        source, imputed = name.removesuffix(IMPUTED), kept.pop(name)
        data = kept[source]
        there = True if data.where is None else data.where
        kept[source] = Kept(
            jnp.where(there, data.value, imputed.value), there | jnp.asarray(imputed.where)
        )
        # An event that is part data and part imputed has a pseudo-prior in its density.
        densities[source] += densities.pop(name)
        scored[source] ^= scored.pop(name)

    trace = _rerun(new_run, Keep(kept), key, draw)
    faults = {}
    for name in kept:
        message = (
            f"site '{name}': the new run changes the density of an entry that was fitted, or no "
            "longer reaches it, so it rewrites the past. Keep the old part of every argument as it "
            "was, and carry the site's value in place of the data."
        )
        if name not in trace:
            faults[message] = scored[name].any()
            continue
        site, old = trace[name], tuple(map(slice, scored[name].shape))
        density = jnp.broadcast_to(site["fn"].log_prob(site["value"]), live(site).shape)[old]
        is_same = jnp.isclose(
            density, densities[name], _SAME_DENSITY, _SAME_DENSITY, equal_nan=True
        )
        faults[message] = (scored[name] & ~(is_same & live(site)[old])).any()
    sites = {n: _entries(x) for n, x in trace.items() if x["type"] != "sample" or not is_factor(x)}
    return Result(sites, _nan_faults(trace, kept) | faults)


def _any_coordinate(kept: Kept, reached: Mask) -> Mask:
    return reached if kept.where is None else kept.where.any(range(reached.ndim, kept.where.ndim))


def _nan_faults(trace: Trace, kept: Mapping[str, Kept]) -> OrderedDict[str, Mask]:
    faults = OrderedDict()
    for name, site in trace.items():
        if site["type"] != "sample" or is_factor(site):
            continue
        value, is_drawn = _value(site), live(site)
        if name in kept:
            where = kept[name].where
            where = jnp.ones(kept[name].value.shape, bool) if where is None else where
            is_drawn &= ~padded(where, value.shape).all(range(is_drawn.ndim, value.ndim))
        is_nan = jnp.isnan(value).any(range(is_drawn.ndim, value.ndim))
        if site["fn"].support.is_discrete:  # an integer drawn from a NaN is at most out of place
            is_nan |= ~jnp.isfinite(site["fn"].log_prob(site["value"])) | reads_nan(site["fn"])
        message = (
            f"site '{name}': a new draw is NaN, so the step has read padding or a gap. Carry the "
            "value that numpyro.sample or sf.observe returns in place of the data, and give every "
            "covariate a value wherever the new run can reach."
        )
        faults[message] = (is_drawn & is_nan).any()
    return faults


def pointwise(fit: Fit, question: Question, key: Key, draw: Draw) -> Result:
    """Each observed entry's log density or a draw of it, given the past or the other entries."""
    layout, sites, is_draw = fit.layout, {}, question == "one_step"

    def check(site: Message) -> None:
        if is_draw and _is_data(site):
            require_sampler(site["name"], site["fn"])

    model = handlers.substitute(fit.given(draw, key), substitute_fn=check)
    for name, answers in ask(model, layout, question, key).items():
        if name not in layout.observed or (is_draw and name in layout.factors):
            continue
        shape, reached = (
            layout.shapes[name],
            answers[PROBABILITY].reshape(layout.batch_shapes[name]),
        )
        if is_draw:
            is_there = ~jnp.isnan(answers[DATA]).reshape(shape)
            reached = extend_to(reached, len(shape)) * is_there
            sites[name] = Entries(answers[DRAW].reshape(shape), reached)
        else:
            sites[name] = Entries(answers[LOG_DENSITY].reshape(reached.shape), reached)
    return Result(sites)
