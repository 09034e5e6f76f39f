"""Handing a finished site to NumPyro's `trace` handlers.

While a body is traced, its sites are held back from the `trace` handlers outside it. Once the
primitive has been evaluated, each site goes through two stages:

1. `finish` does the remaining arithmetic, inside the primitive's compiled program. It fills in the
   dead entries and builds the `SiteDistribution`.
2. `publish` builds a NumPyro message, and passes it to each handler that is waiting for it.

Take a scalar latent in a loop of length 3 that exits after two steps. The trace gets one site:

    value       [x0,           x1,                a dead value]
    live        [True,         True,              False]
    log_prob    [log p(x0),    log p(x1 | x0),    its log pseudo-prior]

In general, `log_prob` has shape `time axes + one step's batch shape`, and the value has the event
axes too. Funsor and some ELBOs cannot handle a time axis, so they get the density summed over it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from scanflow._compat import callers, numpyro_internals
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._goal import InferenceMode
from scanflow._ir.trees import extend_to, where
from scanflow._sites import kl, supports  # noqa: F401  (kl registers its rules)
from scanflow._sites.distribution import SiteDistribution, named
from scanflow._sites.layers import Total, with_event_axes
from scanflow._sites.placeholder import is_valueless
from scanflow._sites.pseudo_prior import PseudoPrior
from scanflow._sites.record import Outside, Site, SiteSpec
from scanflow._types import Array

_RECORD = "_scanflow_details"
# Folded into a site's key to draw its dead entries. No step folds in a number this large.
_DEAD_DRAWS = 2**32 - 1


@dataclass(frozen=True, eq=False)
class _Opaque:
    """Wraps a record so that it compares by identity.

    NumPyro's inspection tools compare a site's extra fields, which would fail on arrays.
    """

    site: Site


def record_of(site: Message) -> Site:
    """Return the record behind a site of a trace. It is empty for a site outside all primitives."""
    return site[_RECORD].site if _RECORD in site else Site(SiteSpec(""), {}, None)


def total_log_prob(site: Message) -> Array:
    """What a sample site of a trace adds to the log density of the model."""
    if (total := record_of(site).live_total) is not None:
        return total
    log_prob = site["fn"].log_prob(site["value"])
    return jnp.sum(log_prob if site["scale"] is None else site["scale"] * log_prob)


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
    mask = record_of(site).live
    mask = jnp.asarray(True if mask is None else mask)
    if kind == "sample":
        shape = jnp.broadcast_shapes(site["fn"].shape(), jnp.shape(value))
        return jnp.broadcast_to(mask, shape[: len(shape) - site["fn"].event_dim])
    if not jax.tree_util.all_leaves([value]):
        return mask
    return jnp.broadcast_to(extend_to(mask, np.ndim(value)), np.shape(value))


def finish(site: Site, mode: InferenceMode) -> Site | None:
    """Do the arithmetic that a site needs before it is published.

    Returns None if the site must stay out of the trace: its value is a placeholder, or it is
    marginalised and no query asks about it.
    """
    spec = site.spec
    if is_valueless(site.value) or (spec.method == "marginalize" and mode.query is None):
        return None
    if not spec.is_sample:
        return site
    site = _with_site_distribution(site)
    if site.live_total is not None and mode.summing_trace:
        # Only the total is known. Funsor sums over the plates, so equal shares of it will do. For a
        # final-state site it also takes a logsumexp over the values, which must give the total
        # back.
        values = 1 if spec.time_rank or spec.choices is None else len(spec.choices)
        shape = site.log_prob.shape[spec.time_rank :]
        shares = jnp.full(shape, site.live_total * values / np.prod(shape) - np.log(values))
        if spec.time_rank:
            return site._replace(summed_over_time=shares)
        return site._replace(unread_log_prob=shares)
    knows_no_time = mode.summing_trace or mode.callers.reads_elbo_term
    if spec.time_rank and knows_no_time and site.log_prob is not None:
        # Funsor applies a scalar scale itself.
        is_scaled = site.scale is not None and (np.ndim(site.scale) or not mode.summing_trace)
        terms = site.scale * site.log_prob if is_scaled else site.log_prob
        return site._replace(summed_over_time=terms.sum(range(spec.time_rank)))
    return site


def publish(site: Site, traces: Sequence[Handler], mode: InferenceMode) -> None:
    """Show a finished site to the `trace` handlers that have been waiting for it."""
    spec, message = site.spec, {**site.message, "value": site.value}
    if spec.time_rank:
        message[numpyro_internals.LOOP_DONE] = True
    if spec.method is not None:  # an accelerated site, whose density is counted elsewhere
        kept = ("name", "value", "cond_indep_stack", numpyro_internals.LOOP_DONE)
        message = {"type": "deterministic"} | {k: v for k, v in message.items() if k in kept}
    elif spec.is_sample:
        message |= {"fn": site.fn, "scale": site.scale, "intermediates": []}
        if spec.time_rank > 1:
            loops = range(-site.batch_rank, spec.time_rank - site.batch_rank)
            message["cond_indep_stack"] = callers.PlatesAndLoops(message["cond_indep_stack"], loops)
        if site.summed_over_time is not None and not mode.summing_trace:
            # Those ELBOs treat each batch axis as independent, which time is not.
            message[numpyro_internals.ELBO_TERM] = site.summed_over_time
    message[_RECORD] = _Opaque(site._replace(message={}, outside=Outside()))
    for trace in traces:
        if not numpyro_internals.is_enum_trace(trace):
            trace.postprocess_message(message)
        elif message["type"] == "sample":
            handlers.trace.postprocess_message(trace, _for_funsor(message, site, trace))


def with_dead_entries(site: Site) -> tuple[Site, PseudoPrior]:
    """Fill in the dead entries of `site`, and return it with its pseudo-prior.

    A latent's dead entries get their value and log density from `_dead_entries`. At the dead
    entries of any site, a scale that is not positive and finite becomes 1.
    """
    support, scale = site.support, site.scale
    if support is not None:
        support = supports.for_trace(support if site.live is None else supports.repaired(support))
    pseudo_prior = PseudoPrior(support, site.fn.event_dim, site.spec.choices)
    value, log_prob = site.value, site.log_prob
    if site.live is not None and site.spec.is_latent:
        dead_value, dead_log_prob = _dead_entries(site, pseudo_prior)
        value = where(with_event_axes(site.live, site.fn.event_dim), value, dead_value)
        log_prob = None if log_prob is None else where(site.live, log_prob, dead_log_prob)
    if site.live is not None and isinstance(scale, jax.Array):
        scale = where(site.live | (jnp.isfinite(scale) & (scale > 0)), scale, 1)
    return site._replace(value=value, log_prob=log_prob, scale=scale), pseudo_prior


def _with_site_distribution(site: Site) -> Site:
    """Fill in the dead entries, and replace `fn` with the `SiteDistribution` that a trace shows."""
    total = site.live_total
    if total is not None:
        dead, _ = with_dead_entries(site._replace(log_prob=jnp.zeros_like(site.log_prob)))
        total += dead.log_prob.sum()
    site, pseudo_prior = with_dead_entries(site)
    spec, value = site.spec, site.value
    # The value is constant along the axes of variables enumerated outside, so drop those axes.
    if spec.enumerated_rank:
        value = value[(slice(None),) * spec.time_rank + (0,) * spec.enumerated_rank]
    fn = named(spec.family)(site.fn, site.live, pseudo_prior, spec.is_latent, spec.has_rsample)
    fn.own_value, fn.own_log_prob, fn.own_total = value, site.log_prob, total
    return site._replace(fn=fn, value=value, support=fn.support, live_total=total)


def _dead_entries(site: Site, pseudo_prior: PseudoPrior) -> tuple[Array, Array]:
    """Return the value and the log density of a latent at its dead entries.

    The value comes from the sampler's unconstrained coordinates if there are any, then from a value
    that a handler supplied, and otherwise from a draw of the pseudo-prior.
    """
    if site.unconstrained is not None:
        return pseudo_prior.from_unconstrained(site.unconstrained, site.batch_rank)
    value = site.given
    if value is None or site.is_given is not None:
        key = site.outside.dead_key
        drawn = pseudo_prior.draw(
            None if key is None else jax.random.fold_in(key, _DEAD_DRAWS), site.value
        )
        given = None if value is None else with_event_axes(site.is_given, site.fn.event_dim)
        value = drawn if given is None else where(given, value, drawn)
    log_prob = pseudo_prior.log_prob(value, ~site.live)
    guide = site.outside.guide
    if (
        isinstance(guide, SiteDistribution)
        and guide.live is not None
        and guide.shape() == value.shape
    ):
        # Where the guide's entry is dead too, use the guide's density. The two then cancel exactly
        # in the ELBO, even if their supports differ.
        log_prob = where(guide.live, log_prob, guide.log_prob(guide.own_value))
    return value, log_prob


class _LastState(Total):
    """The distribution of a final-state site, which stands for a discrete chain after its loop.

    Funsor asks for densities only once the model has ended. By then it is known whether any other
    site depends on this one. If none does, the cheaper `unread_log_prob` is used.
    """

    def __init__(self, site: Site, trace: Handler) -> None:
        super().__init__(site.log_prob, (), site.fn)
        self._name, self._unread, self._trace = site.spec.name, site.unread_log_prob, trace

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        others = (site for name, site in self._trace.trace.items() if name != self._name)
        axes = (site.get("infer", {}).get("dim_to_name", {}).values() for site in others)
        is_read = self._unread is None or any(self._name in names for names in axes)
        return self.total if is_read else jnp.asarray(self._unread)


def _for_funsor(message: Message, site: Site, trace: Handler) -> Message:
    """Adapt a message for funsor's `trace`, which knows no axes but plates and enumerated ones."""
    message = dict(message)
    if site.summed_over_time is not None:
        message["fn"] = Total(site.summed_over_time, message["value"].shape, message["fn"])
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
