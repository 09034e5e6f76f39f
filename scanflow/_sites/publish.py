"""Handing a finished site to NumPyro's `trace` handlers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._sites import kl, supports  # noqa: F401  (kl registers its rules)
from scanflow._sites.dead import StandIn
from scanflow._sites.distribution import SiteDistribution, named
from scanflow._sites.layers import Total, with_event_axes
from scanflow._sites.no_value import is_valueless
from scanflow._sites.record import Site
from scanflow._staging.trees import extend_to

_LIVE = "_scanflow_live"
_TIME_RANK = "_scanflow_time_rank"
# Steps fold their own numbers into the same key, and those are never this large.
_DEAD_DRAWS = 2**32 - 1


@dataclass(eq=False)
class _Opaque:
    """NumPyro's inspection tools compare a site's extra fields, which an array cannot bear."""

    value: Any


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
    mask = jnp.asarray(site[_LIVE].value if _LIVE in site else True)
    if kind == "sample":
        shape = jnp.broadcast_shapes(site["fn"].shape(), jnp.shape(value))
        return jnp.broadcast_to(mask, shape[: len(shape) - site["fn"].event_dim])
    if not jax.tree_util.all_leaves([value]):
        return mask
    return jnp.broadcast_to(extend_to(mask, np.ndim(value)), np.shape(value))


def publish(site: Site, traces: Sequence[Handler]) -> None:
    if is_valueless(site.value):
        return
    message = {**site.message, "value": site.value}
    if site.live is not None:
        message[_LIVE] = _Opaque(site.live)
    if site.info.time_rank:
        message[_TIME_RANK] = site.info.time_rank
        message[numpyro_internals.LOOP_DONE] = True
    if site.info.is_sample:
        message |= _sample_fields(site)
    for trace in traces:
        if not numpyro_internals.is_enum_trace(trace):
            trace.postprocess_message(message)
        elif site.info.is_sample:
            handlers.trace.postprocess_message(trace, _for_funsor(message))


def time_rank_of(message: Message) -> int:
    return message.get(_TIME_RANK, 0)


def with_dead_entries(site: Site) -> tuple[Site, StandIn]:
    """`site` with the value, density and scale that the rule for dead entries gives it."""
    support, scale = site.support, site.scale
    if support is not None:
        support = supports.for_trace(support if site.live is None else supports.repaired(support))
    stand_in = StandIn(support, site.fn.event_dim, site.info.choices)
    value, log_prob = site.value, site.log_prob
    if site.live is not None and site.info.is_latent:
        dead_value, dead_log_prob = _dead_entries(site, stand_in)
        value = jnp.where(with_event_axes(site.live, site.fn.event_dim), value, dead_value)
        log_prob = None if log_prob is None else jnp.where(site.live, log_prob, dead_log_prob)
    if site.live is not None and isinstance(scale, jax.Array):
        scale = jnp.where(site.live | (jnp.isfinite(scale) & (scale > 0)), scale, 1)
    return site._replace(value=value, log_prob=log_prob, scale=scale), stand_in


def _sample_fields(site: Site) -> Message:
    site, stand_in = with_dead_entries(site)
    info, value, log_prob, scale = site.info, site.value, site.log_prob, site.scale
    # The value is the same for every value of a variable that is enumerated outside.
    value = (
        value[(slice(None),) * info.time_rank + (0,) * info.enumerated_rank]
        if info.enumerated_rank
        else value
    )
    fn = named(info.family)(site.fn, site.live, stand_in, info.is_latent, info.has_rsample)
    fn.own_value, fn.own_log_prob = value, log_prob
    fields = {"fn": fn, "value": value, "scale": scale, "intermediates": []}
    if log_prob is not None and info.time_rank and numpyro_internals.is_in_importance_trace():
        # Those ELBOs treat each batch axis as independent, which time is not.
        scaled = log_prob if scale is None else scale * log_prob
        fields[numpyro_internals.ELBO_TERM] = scaled.sum(tuple(range(info.time_rank)))
    return fields


def _dead_entries(site: Site, stand_in: StandIn) -> tuple[Any, Any]:
    if site.unconstrained is not None:
        return stand_in.from_unconstrained(site.unconstrained, site.batch_rank)
    value = site.given
    if value is None or site.is_given is not None:
        key = site.info.dead_key
        drawn = stand_in.draw(
            None if key is None else jax.random.fold_in(key, _DEAD_DRAWS), site.value
        )
        given = None if value is None else with_event_axes(site.is_given, site.fn.event_dim)
        value = drawn if given is None else jnp.where(given, value, drawn)
    log_prob = stand_in.log_prob(value, ~site.live)
    guide = site.info.guide
    if (
        isinstance(guide, SiteDistribution)
        and guide.live is not None
        and guide.shape() == value.shape
    ):
        # The guide's own term cancels it exactly, even where the supports differ.
        log_prob = jnp.where(guide.live, log_prob, guide.log_prob(guide.own_value))
    return value, log_prob


def _for_funsor(message: Message) -> Message:
    """Funsor knows plates and enumerated variables, and no other axes."""
    message = {k: v for k, v in message.items() if k not in (numpyro_internals.ELBO_TERM, _LIVE)}
    fn, value, scale = message["fn"], message["value"], message["scale"]
    if time_rank := time_rank_of(message):
        log_prob = fn.log_prob(value)
        if np.ndim(scale):
            log_prob, message["scale"] = scale * log_prob, None
        message["fn"] = Total(log_prob.sum(tuple(range(time_rank))), value.shape, fn)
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
