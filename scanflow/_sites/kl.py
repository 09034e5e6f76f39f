"""Analytic KL divergences between sites, entry by entry, for `TraceMeanField_ELBO`.

Importing this module registers rules with NumPyro's `kl_divergence`. They take the layers off both
distributions (see `layers`), and apply NumPyro's own rule to each step and branch. The result has
the site's batch shape.
"""

import copy
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution, constraints, kl_divergence

from scanflow._ir.trees import add_up, leaves_of, zero_unless
from scanflow._predication.evaluate import call_where
from scanflow._predication.guards import PathCondition
from scanflow._sites.distribution import SiteDistribution, entries_of
from scanflow._sites.layers import Branched, Reached, Stacked, Total, with_valid_parameters
from scanflow._types import Array


def _site_kl(q: Distribution, p: Distribution) -> Array:
    """Return the analytic KL where both are live, and `log q - log p` of the draw elsewhere."""
    sites = [fn for fn in (q, p) if isinstance(fn, SiteDistribution)]
    analytic = _kl(entries_of(q), entries_of(p))
    masks = [site.live for site in sites if site.live is not None]
    if not masks:
        return analytic
    q_term, p_term = (fn.log_prob(getattr(fn, "own_value", sites[0].own_value)) for fn in (q, p))
    return jnp.where(reduce(jnp.logical_and, masks), analytic, q_term - p_term)


def _kl(q: Distribution, p: Distribution) -> Array:
    """Return the KL of two layered distributions, which is 0 at entries where either is dead."""
    for fn, against in ((q, lambda part: _kl(part, p)), (p, lambda part: _kl(q, part))):
        if isinstance(fn, Branched):
            return add_up(map(against, fn.options))
        if isinstance(fn, Reached):
            return _where_reached(fn, against)
    if not isinstance(q, Stacked) and not isinstance(p, Stacked):
        return jnp.broadcast_to(
            kl_divergence(q, p), jnp.broadcast_shapes(q.batch_shape, p.batch_shape)
        )
    if q.shape() != p.shape():
        raise NotImplementedError
    (q_arrays, q_axes, q_step), (p_arrays, p_axes, p_step) = _by_step(q), _by_step(p)
    return jax.vmap(
        lambda a, b: _kl(q_step(a), p_step(b)), (q_axes, p_axes), axis_size=q.batch_shape[0]
    )(q_arrays, p_arrays)


def _where_reached(fn: Reached, against: Callable[[Distribution], Any]) -> Array:
    """Return `against(fn.base)` where `fn` is live, and 0 with zero derivatives elsewhere."""

    def divergence(condition: PathCondition) -> Array:
        base = with_valid_parameters(fn.base, fn.live) if fn.live.size > 1 else fn.base
        return condition.guard(against(base))

    return zero_unless(fn.live, call_where(fn.live, divergence))


def _by_step(fn: Distribution) -> tuple[Any, Any, Callable[[Any], Distribution]]:
    """Split a distribution over a series into steps, for `vmap`.

    Returns its arrays, their `in_axes`, and a function that builds one step's distribution from one
    row of the arrays. If `fn` is not `Stacked`, its first axis is taken to be time.
    """
    if isinstance(fn, Stacked):
        return list(fn.leaves), list(fn.axes), fn.template.fill
    base = fn
    while type(base) in (dist.Independent, dist.ExpandedDistribution):
        base = base.base_dist
    batch_shape = fn.shape()[: len(fn.shape()) - base.event_dim]
    arrays = base.get_args()
    others = {name: value for name, value in vars(base).items() if name not in arrays}
    if leaves_of(others) or any(map(constraints.is_dependent, base.arg_constraints.values())):
        raise NotImplementedError  # NumPyro then estimates the divergence from the draw
    for name, value in arrays.items():
        event_shape = np.shape(value)[np.ndim(value) - base.arg_constraints[name].event_dim :]
        arrays[name] = jnp.broadcast_to(value, batch_shape + event_shape)

    def one_step(arguments: dict[str, Any]) -> Distribution:
        step = copy.copy(base)
        vars(step).update(arguments)
        Distribution.__init__(step, batch_shape[1:], base.event_shape)
        return step.to_event(fn.event_dim - base.event_dim)

    return arrays, 0, one_step


def _total_kl(q: Distribution, p: Distribution) -> Array:
    """Return the KL summed over time, which is how `TraceEnum_ELBO` sees the sites of a loop."""
    totals = [fn for fn in (q, p) if isinstance(fn, Total)]
    wholes = [fn.like if isinstance(fn, Total) else fn for fn in (q, p)]
    if len(totals) < 2 or any(fn is None for fn in wholes):
        raise ValueError(
            'infer={"kl": "analytic"} on a site of a scanflow loop needs the guide to hold that '
            "site in a loop too. Write the guide with sf.scan, or drop the annotation."
        )
    divergence = kl_divergence(*wholes)
    return divergence.sum(tuple(range(divergence.ndim - len(totals[-1].batch_shape))))


for _other in (SiteDistribution, Distribution, dist.ExpandedDistribution):
    kl_divergence.add((SiteDistribution, _other), _site_kl)
    kl_divergence.add((_other, SiteDistribution), _site_kl)
for _other in (Total, SiteDistribution, Distribution, dist.ExpandedDistribution, dist.Delta):
    kl_divergence.add((_other, Total), _total_kl)
kl_divergence.add((dist.Delta, SiteDistribution), lambda q, p: q.log_density - p.log_prob(q.v))
