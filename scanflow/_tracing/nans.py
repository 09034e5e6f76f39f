"""Naming the gap or the NaN covariate that reaches a live density, in a run outside `jit`.

A NaN that the parameters make is not the data's fault, and a sampler may start elsewhere. So once a
density is NaN, the primitive runs again and follows the NaNs of the data alone.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from scanflow._compat import jax_internals
from scanflow._ir.compiled import compiled
from scanflow._ir.graph import Graph, Var, stage
from scanflow._ir.taint import NaNTracking, Tainted
from scanflow._ir.trees import is_float, where, zero_unless
from scanflow._mode import InferenceMode
from scanflow._sites.layers import nan_parameters
from scanflow._sites.record import Site
from scanflow._tracing.frame import Context
from scanflow._tuning import with_data_as_given
from scanflow._types import Array, Mask, Traced

REMEDY = (
    "For a gap, use sf.observe, and either pass impute=True and carry the value that it returns, "
    "or keep the gap out of the carry with jnp.where. Fill in a covariate, or skip its step."
)


def any_density(sites: Sequence[Site], mode: InferenceMode) -> Mask | None:
    """Whether a live density is NaN. None where a NaN is simply to stay one."""
    scored = [site for site in sites if site.log_prob is not None]
    if not scored or not (mode.is_starting or any(site.info.is_data for site in scored)):
        return None
    return jnp.stack([jnp.isnan(_with_hidden(x, x.log_prob)).any() for x in scored]).any()


def _with_hidden(site: Site, log_prob: Array) -> Array:
    is_discrete = site.support is not None and site.support.is_discrete
    found = with_hidden_nans(log_prob, site.fn, site.value, is_discrete)
    return found if site.live is None else zero_unless(site.live, found)


def with_hidden_nans(log_prob: Array, fn: Distribution, value: Array, is_discrete: bool) -> Array:
    """`log_prob`, with the NaN of a value that is merely outside the support, or of a logit."""
    value = jnp.broadcast_to(value, jnp.shape(log_prob) + fn.event_shape)
    own = where(jnp.isnan(value), value, 0).sum(range(-fn.event_dim, 0))
    log_prob = where(jnp.isinf(log_prob), log_prob + own, log_prob)
    return log_prob + nan_parameters(fn, unless_masked=True) if is_discrete else log_prob


def raise_if_from_data(context: Context, sites: Callable[[], Sequence[Site]]) -> None:
    def densities() -> list[tuple[str, Traced]]:
        # Each site's own, since a hidden chain pools those of the sites that read it.
        scored = (site for site in sites() if site.log_prob is not None)
        return [(x.info.name, _with_hidden(x, x.fn.log_prob(x.value))) for x in scored]

    with with_data_as_given():
        graph, found = stage(densities)
    names = {id(series): name for name, series in context.data}
    sources = {
        var: names.get(id(value), "an array that the step reads")
        for var, value in graph.constants.items()
        if id(value) in names or (np.ndim(value) and not isinstance(value, jax.Array))
        if not jax_internals.is_tracer(value) and is_float(var) and np.isnan(value).any()
    }
    for source, what in sources.items():
        for name, entries in _reached(graph, source, found).items():
            if entries.any():
                raise ValueError(
                    f"{what} has gaps, and the NaN at one of them reaches the density of site "
                    f"'{name}' at entry {np.argwhere(entries)[0].tolist()}. {REMEDY}"
                )


def _reached(graph: Graph, source: Var, densities: list[tuple[str, Var]]) -> dict[str, np.ndarray]:
    def track() -> list[Mask]:
        given = {source: Tainted(graph.constants[source], jnp.isnan(graph.constants[source]))}
        results = NaNTracking().run(graph, given, [var for _, var in densities])
        return [result.filled().taint for result in results]

    return {name: np.asarray(x) for (name, _), x in zip(densities, compiled(track), strict=True)}
