"""Handing a finished site to NumPyro's `trace` handlers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions.constraints import Constraint

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._ir.trees import extend_to, where
from scanflow._mode import InferenceMode, Method
from scanflow._sites import kl, supports  # noqa: F401  (kl registers its rules)
from scanflow._sites.distribution import SiteDistribution, named
from scanflow._sites.layers import Total, with_event_axes
from scanflow._sites.no_value import is_valueless
from scanflow._sites.pseudo_prior import PseudoPrior
from scanflow._sites.record import Axis, Info, Site
from scanflow._types import Array, Mask

_DETAILS = "_scanflow_details"
# Steps fold their own numbers into the same key, and those are never this large.
_DEAD_DRAWS = 2**32 - 1


@dataclass(frozen=True, eq=False)
class Details:
    """What a traced site holds for scanflow alone.

    NumPyro's inspection tools compare a site's extra fields, which an array cannot bear.
    """

    live: Mask | None = None
    gaps: Mask | None = None
    axes: tuple[Axis, ...] = ()
    answers: Mapping[str, Array] = field(default_factory=dict)
    log_prob: Array | None = None  # of a site that is shown as deterministic, or its sum
    support: Constraint | None = None  # of the same
    method: Method | None = None
    label: str = ""


class Finished(NamedTuple):
    """A site's message, and the rest of what a trace is to be shown."""

    info: Info
    message: Message
    live: Mask | None
    gaps: Mask | None
    answers: dict[str, Array]
    unread_log_prob: Array | None
    total: Array | None  # the density summed over time, for those who know no time


def details_of(site: Message) -> Details:
    return site.get(_DETAILS) or Details()


def live(site: Message) -> jax.Array:
    """The boolean mask of the entries of a traced site that the program reached.

    It has the batch shape of a sample site, like its `log_prob`, and the shape of the value of a
    deterministic site. A site outside every loop and branch is live everywhere.

    >>> import jax.numpy as jnp, numpyro, scanflow as sf
    >>> def step(total, x):
    ...     sf.break_if(x < 0)
    ...     return numpyro.deterministic("total", total + x), None
    >>> with numpyro.handlers.trace() as trace:
    ...     _ = sf.scan(step, 0, jnp.array([3, 4, -1, 5]))
    >>> sf.live(trace["total"]).tolist()
    [True, True, False, False]
    """
    kind = site.get("type") if isinstance(site, dict) else None
    if kind not in ("sample", "deterministic"):
        raise TypeError(
            "sf.live takes one sample or deterministic site of a trace, but got "
            f"{f'a {kind} site' if kind else type(site).__name__}. Write sf.live(trace[name])."
        )
    value = site["value"]
    mask = details_of(site).live
    mask = jnp.asarray(True if mask is None else mask)
    if kind == "sample":
        shape = jnp.broadcast_shapes(site["fn"].shape(), jnp.shape(value))
        return jnp.broadcast_to(mask, shape[: len(shape) - site["fn"].event_dim])
    if not jax.tree_util.all_leaves([value]):
        return mask
    return jnp.broadcast_to(extend_to(mask, np.ndim(value)), np.shape(value))


def finish(site: Site, mode: InferenceMode) -> Finished | None:
    """All the arithmetic that a site still needs. None if no trace is to see it."""
    info = site.info
    if is_valueless(site.value) or (info.method == "marginalize" and mode.decoder is None):
        return None
    message = {**site.message, "value": site.value}
    total = None
    unread = site.unread_log_prob
    if info.is_sample:
        message |= _sample_fields(site)
        log_prob, scale = message["fn"].own_log_prob, message["scale"]
        if site.live_total is not None and mode.summing_trace:
            # Funsor adds the members up, so any shares of the total will do.
            values = 1 if info.time_rank or info.choices is None else len(info.choices)
            shape = log_prob.shape[info.time_rank :]
            shares = jnp.full(
                shape, message["fn"].own_total * values / np.prod(shape) - np.log(values)
            )
            total, unread = (shares, None) if info.time_rank else (None, shares)
        elif info.time_rank and (mode.summing_trace or mode.callers.reads_elbo_term):
            if log_prob is not None:
                # Funsor applies a scale that is a number itself.
                is_scaled = scale is not None and (np.ndim(scale) or not mode.summing_trace)
                total = (scale * log_prob if is_scaled else log_prob).sum(range(info.time_rank))
    return Finished(info, message, site.live, site.gaps, site.answers, unread, total)


def publish(site: Finished, traces: Sequence[Handler], mode: InferenceMode) -> None:
    info, message, log_prob = site.info, dict(site.message), None
    if info.time_rank:
        message[numpyro_internals.LOOP_DONE] = True
    if info.is_sample:
        fn = message["fn"]
        log_prob = fn.own_log_prob if fn.own_total is None else fn.own_total
        if info.time_rank > 1:
            first = -len(message["fn"].batch_shape)
            message["cond_indep_stack"] = numpyro_internals.with_loop_axes(
                message["cond_indep_stack"], range(first, first + info.time_rank)
            )
        if site.total is not None and not mode.summing_trace:
            # Those ELBOs treat each batch axis as independent, which time is not.
            message[numpyro_internals.ELBO_TERM] = site.total
    if info.method is not None:  # its coordinates carry its density
        kept = ("name", "value", "cond_indep_stack", numpyro_internals.LOOP_DONE)
        message = {"type": "deterministic"} | {k: v for k, v in message.items() if k in kept}
    message[_DETAILS] = Details(
        site.live,
        site.gaps,
        info.axes,
        site.answers,
        log_prob if info.method else None,
        site.message["fn"].support if info.method else None,
        info.method,
        info.label,
    )
    for trace in traces:
        if not numpyro_internals.is_enum_trace(trace):
            trace.postprocess_message(message)
        elif message["type"] == "sample":
            handlers.trace.postprocess_message(trace, _for_funsor(message, site, trace))


def with_dead_entries(site: Site) -> tuple[Site, PseudoPrior]:
    """`site` with the value, density and scale that the rule for dead entries gives it."""
    support, scale = site.support, site.scale
    if support is not None:
        support = supports.for_trace(support if site.live is None else supports.repaired(support))
    pseudo_prior = PseudoPrior(support, site.fn.event_dim, site.info.choices)
    value, log_prob = site.value, site.log_prob
    if site.live is not None and site.info.is_latent:
        dead_value, dead_log_prob = _dead_entries(site, pseudo_prior)
        value = where(with_event_axes(site.live, site.fn.event_dim), value, dead_value)
        log_prob = None if log_prob is None else where(site.live, log_prob, dead_log_prob)
    if site.live is not None and isinstance(scale, jax.Array):
        scale = where(site.live | (jnp.isfinite(scale) & (scale > 0)), scale, 1)
    return site._replace(value=value, log_prob=log_prob, scale=scale), pseudo_prior


def _sample_fields(site: Site) -> Message:
    total = site.live_total
    if total is not None:
        dead, _ = with_dead_entries(site._replace(log_prob=jnp.zeros_like(site.log_prob)))
        total += dead.log_prob.sum()
    site, pseudo_prior = with_dead_entries(site)
    info, value, log_prob, scale = site.info, site.value, site.log_prob, site.scale
    # The value is the same for every value of a variable that is enumerated outside.
    value = (
        value[(slice(None),) * info.time_rank + (0,) * info.enumerated_rank]
        if info.enumerated_rank
        else value
    )
    fn = named(info.family)(site.fn, site.live, pseudo_prior, info.is_latent, info.has_rsample)
    fn.own_value, fn.own_log_prob, fn.own_total = value, log_prob, total
    return {"fn": fn, "value": value, "scale": scale, "intermediates": []}


def _dead_entries(site: Site, pseudo_prior: PseudoPrior) -> tuple[Array, Array]:
    if site.unconstrained is not None:
        return pseudo_prior.from_unconstrained(site.unconstrained, site.batch_rank)
    value = site.given
    if value is None or site.is_given is not None:
        key = site.info.dead_key
        drawn = pseudo_prior.draw(
            None if key is None else jax.random.fold_in(key, _DEAD_DRAWS), site.value
        )
        given = None if value is None else with_event_axes(site.is_given, site.fn.event_dim)
        value = drawn if given is None else where(given, value, drawn)
    log_prob = pseudo_prior.log_prob(value, ~site.live)
    guide = site.info.guide
    if (
        isinstance(guide, SiteDistribution)
        and guide.live is not None
        and guide.shape() == value.shape
    ):
        # The guide's own term cancels it exactly, even where the supports differ.
        log_prob = where(guide.live, log_prob, guide.log_prob(guide.own_value))
    return value, log_prob


class _LastState(Total):
    """A chain's last state. Funsor asks for densities once the model has ended, when it is known
    whether any later site has read this one."""

    def __init__(self, site: Finished, trace: Handler) -> None:
        fn = site.message["fn"]
        super().__init__(fn.own_log_prob, (), fn)
        self._name, self._unread, self._trace = site.info.name, site.unread_log_prob, trace

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        others = (site for name, site in self._trace.trace.items() if name != self._name)
        axes = (site.get("infer", {}).get("dim_to_name", {}).values() for site in others)
        is_read = self._unread is None or any(self._name in names for names in axes)
        return self.total if is_read else jnp.asarray(self._unread)


def _for_funsor(message: Message, site: Finished, trace: Handler) -> Message:
    """Funsor knows plates and enumerated variables, and no other axes."""
    message = dict(message)
    if site.total is not None:
        message["fn"] = Total(site.total, message["value"].shape, message["fn"])
        message["scale"] = None if np.ndim(message["scale"]) else message["scale"]
    elif site.unread_log_prob is not None:
        message["fn"] = _LastState(site, trace)
    # The plates of a step have closed by now, so funsor can no longer name their axes itself.
    plates = {frame.dim: frame.name for frame in message["cond_indep_stack"]}
    shape = message["fn"].batch_shape
    names = {
        dim: plates.get(dim) or numpyro_internals.funsor_axis_name(dim) or f"unplated{dim}"
        for dim in range(-len(shape), 0)
        if shape[dim] > 1
    }
    message["infer"] = message["infer"] | numpyro_internals.axis_names(message["name"], names)
    return message
