"""What `Posterior` computes for one draw. Each function gives arrays with their live masks."""

from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers

from scanflow._accelerate.arguments import Arguments
from scanflow._chains.particle.effort import Accuracy
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import Goal
from scanflow._ir.trees import extend_to, is_float, padded
from scanflow._posterior.keeping import Keep, Kept
from scanflow._primitives.decoding import Hidden, run_query
from scanflow._sites.distribution import entries_of
from scanflow._sites.layers import reads_nan
from scanflow._sites.masked import masked_entries
from scanflow._sites.publish import live, record_of
from scanflow._sites.record import full_shape, is_factor
from scanflow._states import given_one_draw
from scanflow._trace import nans
from scanflow._trace.flags import Flags
from scanflow._trace.frame import stating
from scanflow._trace.model_info import Model
from scanflow._types import Array, Key, Mask

Trace = dict[str, Message]
Draw = dict[str, Array]
# A draw holds each latent under its own name, so no run here uses whitened or packed coordinates.
MARGINALISED, AS_WRITTEN = Goal(acceleration="marginalize"), Goal(acceleration="none")


class Entries(NamedTuple):
    """A site's value, and the mask of its live entries."""

    value: Any  # a deterministic site may hold any pytree
    live: Array  # on the value's leading axes; a probability if hidden states decide what is live


class DrawResult(NamedTuple):
    """The sites computed for one draw, and the flags that say whether they are valid."""

    sites: dict[Any, Entries]
    flags: Flags
    accuracy: Accuracy | None = None  # of a particle filter


class Fit(NamedTuple):
    """A model, the arguments that it was fitted to, and the latents that its draws leave out."""

    model: Callable
    arguments: Arguments
    hidden: Hidden

    def given(self, draw: Draw, key: Key) -> Model:
        """The model, bound to its arguments and to one draw."""
        seeded = partial(seeded_if_needed, self.model, key)
        return given_one_draw(seeded, draw, *self.arguments)

    def as_written(self, key: Key, draw: Draw) -> tuple[Trace, Flags]:
        """Trace the model without acceleration. `draw` must hold every latent."""
        with stating(AS_WRITTEN) as run, handlers.trace() as trace:
            self.given(draw, key)()
        return _sites_of(trace), Flags.of(run)

    def hidden_paths(self, key: Key, model: Model) -> Draw:
        """Draw the sites that are summed or integrated out from their posterior."""
        return self.hidden.paths(run_query(model, self.hidden, "draw", key, MARGINALISED)[0])

    def trace(self, key: Key, draw: Draw) -> tuple[Trace, Flags]:
        """Draw the hidden sites from their posterior, and trace the model as written with them."""
        states_key, key = jax.random.split(key)
        if self.hidden.choices or self.hidden.info.has_marginalised_sites:
            draw = draw | self.hidden_paths(states_key, self.given(draw, key))
        trace, flags = self.as_written(key, draw)
        for name, density in densities(trace).items():
            add_nan_densities(flags, name, jnp.isnan(density) & live(trace[name]))
        return trace, flags


def densities(trace: Trace) -> dict[str, Array]:
    """The log density of each sample site that has one, with NaN wherever a parameter is NaN."""
    found = {}
    for name, site in trace.items():
        with suppress(NotImplementedError):
            if site["type"] == "sample":
                fn, value = site["fn"], site["value"]
                found[name] = nans.with_hidden_nans(
                    fn.log_prob(value), entries_of(fn), value, fn.support.is_discrete
                )
    return found


def add_nan_densities(flags: Flags, name: str, entries: Mask) -> None:
    flags.add(
        f"site '{name}' has a NaN density at {{entry}}, so a gap, a NaN covariate or an invalid "
        f"draw reaches it. {nans.REMEDY}",
        entries,
    )


def seeded_if_needed(model: Callable, key: Key | int, /, *args: object, **kwargs: object) -> None:
    """Seed `numpyro.prng_key` only. Every sample site either has a value or is hidden."""
    with handlers.seed(rng_seed=key, hide_types=["sample"]):
        model(*args, **kwargs)


def _sites_of(trace: Trace) -> Trace:
    return {
        name: site for name, site in trace.items() if site["type"] in ("sample", "deterministic")
    }


def is_data(site: Message) -> bool:
    return site["type"] == "sample" and site["is_observed"] and not is_factor(site)


def _value(site: Message) -> Array:
    if site["type"] == "sample":
        return jnp.broadcast_to(site["value"], full_shape(site))
    return jax.tree.map(jnp.asarray, site["value"])


def values_of(trace: Trace) -> Draw:
    """The values of the latents."""
    return {n: x["value"] for n, x in trace.items() if x.get("is_observed") is False}


def _masked(site: Message) -> Mask | None:
    is_sample = site["type"] == "sample"
    return masked_entries(site["fn"], not site["is_observed"]) if is_sample else None


def entries(site: Message) -> Entries:
    """A site's value, with the mask of what is live and not hidden by `handlers.mask`."""
    value, masked = _value(site), _masked(site)
    if masked is None:
        return Entries(value, live(site))
    return Entries(
        value, jnp.broadcast_to(extend_to(live(site), value.ndim) & ~masked, value.shape)
    )


def as_kept(site: Message) -> Kept:
    """A sample site's value, and which of its coordinates were scored, gaps or masked."""
    value, masked, record = _value(site), _masked(site), record_of(site)
    if record.live is None and masked is None and not (site["is_observed"] and is_float(value)):
        return Kept(value, None)
    reached = jnp.broadcast_to(extend_to(live(site), value.ndim), value.shape)
    where, gaps = reached & ~jnp.isnan(value), None
    if record.gaps is not None:
        gaps = extend_to(record.gaps, value.ndim) | (reached & ~where)
    if masked is None:
        return Kept(value, where, gaps)
    return Kept(value, where & ~masked, gaps, reached & masked)


def sample(fit: Fit, key: Key, draw: Draw) -> DrawResult:
    """Every latent and deterministic site, with the hidden ones drawn from their posterior."""
    trace, flags = fit.trace(key, draw)
    return DrawResult({n: entries(x) for n, x in trace.items() if not x.get("is_observed")}, flags)


def observed(fit: Fit, whole: Container[str], key: Key, draw: Draw) -> DrawResult:
    """The observed values. The sites in `whole` are left unmasked, even at dead entries."""
    trace, flags = fit.trace(key, draw)
    data = {name: entries(site) for name, site in trace.items() if is_data(site)}
    for name in (name for name in data if name in whole):
        data[name] = data[name]._replace(live=jnp.array(True))
    return DrawResult(data, flags)


def kept_latents(trace: Trace) -> dict[str, Kept]:
    return {name: as_kept(trace[name]) for name in values_of(trace)}


def rerun(fit: Fit, arguments: Arguments, keep: Keep, key: Key, draw: Draw) -> tuple[Trace, Flags]:
    """Trace the model as written on `arguments` under `keep`, taking only params from `draw`."""

    def param(site: Message) -> Array | None:
        return draw.get(site["name"]) if site["type"] == "param" else None

    with (
        stating(AS_WRITTEN._replace(marks_decisions=keep.is_forecast)) as run,
        handlers.seed(rng_seed=key),
        handlers.substitute(substitute_fn=param),
        keep,
        handlers.trace() as trace,
    ):
        fit.model(*arguments[0], **arguments[1])
    return _sites_of(trace), Flags.of(run)


class Replicate(NamedTuple):
    """A run that keeps the latents of the fit, and draws the observations afresh."""

    fitted: Trace
    trace: Trace
    result: DrawResult


def replicate(fit: Fit, key: Key, draw: Draw) -> DrawResult:
    """Draw every observed site afresh, keeping the latents that were live in the fit."""
    fitted, _, (sites, flags, _) = replicated(fit, key, draw)
    return DrawResult({n: x for n, x in sites.items() if n in fitted and is_data(fitted[n])}, flags)


def replicated(fit: Fit, key: Key, draw: Draw) -> Replicate:
    fit_key, key = jax.random.split(key)
    fitted, flags = fit.trace(fit_key, draw)
    keep = Keep(kept_latents(fitted), is_forecast=False)
    trace, later = rerun(fit, fit.arguments, keep, key, draw)
    sites = new_entries(fitted, trace, flags)
    flags.update(later)
    return Replicate(fitted, trace, DrawResult(sites, flags))


def new_entries(fitted: Trace, trace: Trace, flags: Flags) -> dict[str, Entries]:
    """The sites of a run that drew the observations afresh. It flags any new draw that is NaN."""
    sites = {}
    for name, site in trace.items():
        if site["type"] != "sample":
            sites[name] = entries(site)
        elif not is_factor(site):
            value, is_scored = entries(site)
            is_scored = is_new = extend_to(is_scored, value.ndim)
            if name in fitted:
                old = as_kept(fitted[name])
            else:
                old = Kept(value, jnp.zeros(value.shape, bool))
            if not site["is_observed"]:
                is_new &= False if old.where is None else ~padded(old.where, value.shape)
            elif old.gaps is not None:
                # The gaps are drawn and fed forward, but have no data to be compared with.
                is_scored = is_new = is_scored & ~padded(old.gaps, value.shape)
            sites[name], is_nan = Entries(value, is_scored), is_nan_draw(site)
            add_nan_draws(flags, name, is_new.any(range(is_nan.ndim, value.ndim)) & is_nan)
    return sites


def is_nan_draw(site: Message) -> Mask:
    """The mask of the entries whose draw is NaN, or is discrete and comes from NaN parameters."""
    value, fn = _value(site), site["fn"]
    is_nan = jnp.isnan(value).any(range(value.ndim - fn.event_dim, value.ndim))
    if fn.support.is_discrete:  # an integer cannot be NaN, so check its distribution
        is_nan |= ~jnp.isfinite(fn.log_prob(site["value"])) | reads_nan(fn)
    return is_nan


def add_nan_draws(flags: Flags, name: str, entries: Mask) -> None:
    flags.add(
        f"site '{name}': a new draw is NaN, at {{entry}}, so the step has read padding or a gap. "
        "Give every covariate a value wherever the run can reach, the future included. If the step "
        "reads earlier observations, carry the value that numpyro.sample or sf.observe returns in "
        "place of the data, and impute their gaps.",
        entries,
    )
