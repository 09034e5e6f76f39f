"""Raising a helpful error when a gap or a NaN covariate in the data reaches a live density.

A NaN that comes from the parameters is not the data's fault, and a sampler may simply start
elsewhere. To tell the two apart, the primitive is run again, tracking only the NaNs of its concrete
data (see `_ir.taint`).

Outside `jit`, that happens once a density turns out to be NaN. Under `jit` no density is known, so
it happens while tracing, with arbitrary stand-ins for the traced values. A NaN is then reported
only if no traced predicate or index could change whether it reaches the density.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from scanflow._compat import jax_internals
from scanflow._goal import InferenceMode
from scanflow._ir.compiled import compiled
from scanflow._ir.dependence import Dependence, Sources
from scanflow._ir.graph import Graph, Node, Var, stage
from scanflow._ir.taint import NaNTracking, Tainted
from scanflow._ir.traits import index_positions
from scanflow._ir.trees import is_float, where, zero_unless, zeros_of
from scanflow._sites.layers import nan_parameters
from scanflow._sites.record import Site
from scanflow._trace.frame import Context
from scanflow._tuning import with_data_as_given
from scanflow._types import Array, Mask, Traced

REMEDY = (
    "For a gap, use sf.observe, and either pass impute=True and carry the value that it returns, "
    "or keep the gap out of the carry with jnp.where. Fill in a covariate, or skip its step."
)


def _are_checked(sites: Sequence[Site], mode: InferenceMode) -> bool:
    """Whether to look for NaNs: in the first run of inference, or if a site's data may have gaps.

    Otherwise a NaN simply propagates, as it would in the Python program.
    """
    return mode.is_starting or any(site.spec.is_data for site in sites)


def has_nan_density(sites: Sequence[Site], mode: InferenceMode) -> Mask | None:
    """Return whether any live density is NaN or hides one, or None if the sites are not checked."""
    scored = [site for site in sites if site.log_prob is not None]
    if not scored or not _are_checked(scored, mode):
        return None
    return jnp.stack([jnp.isnan(_with_hidden(x, x.log_prob)).any() for x in scored]).any()


def check_data(
    context: Context,
    sites: Sequence[Site],
    has_nan: Mask | None,
    run_again: Callable[[], Sequence[Site]],
) -> None:
    """Raise if a NaN in the concrete data of an outermost primitive reaches a live density."""
    mode = context.mode
    if has_nan is not None and not jax_internals.is_tracer(has_nan):
        is_suspect = bool(has_nan)
    else:
        # NumPyro's inference has had its first run, and scanflow's tools have flags of their own.
        is_covered = mode.run or mode.enum or (mode.callers.is_inference and not mode.is_starting)
        has_gaps = (is_float(x) and np.isnan(x).any() for _, x in context.data)
        is_suspect = not is_covered and _are_checked(sites, mode) and any(has_gaps)
    if is_suspect:
        _raise_if_from_data(context, run_again)


def _with_hidden(site: Site, log_prob: Array) -> Array:
    is_discrete = site.support is not None and site.support.is_discrete
    found = with_hidden_nans(log_prob, site.fn, site.value, is_discrete)
    return found if site.live is None else zero_unless(site.live, found)


def with_hidden_nans(log_prob: Array, fn: Distribution, value: Array, is_discrete: bool) -> Array:
    """Return `log_prob`, set to NaN where it hides a NaN in the value or in the parameters.

    A NaN value may score `-inf`, as if it were merely outside the support. A discrete distribution
    may give a finite density although one of its parameters is NaN.
    """
    value = jnp.broadcast_to(value, jnp.shape(log_prob) + fn.event_shape)
    own = where(jnp.isnan(value), value, 0).sum(range(-fn.event_dim, 0))
    log_prob = where(jnp.isinf(log_prob), log_prob + own, log_prob)
    return log_prob + nan_parameters(fn, unless_masked=True) if is_discrete else log_prob


def _raise_if_from_data(context: Context, sites: Callable[[], Sequence[Site]]) -> None:
    """Trace the densities again, and raise if a NaN in a concrete array reaches one of them."""

    def densities() -> list[tuple[str, Traced]]:
        # Score each site from its own `fn`. A chain pools the `log_prob` of its dependent sites.
        scored = (site for site in sites() if site.log_prob is not None)
        return [(x.spec.name, _with_hidden(x, x.fn.log_prob(x.value))) for x in scored]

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
    """For each site, the entries whose density the NaNs of `source` certainly reach."""
    traced = graph.without_tracers()[1]
    facts = dict.fromkeys(traced, frozenset(["traced"])) | {source: frozenset(["NaN"])}
    found = _Steering().run(graph, facts, [var for _, var in densities])
    certain = {n: v for (n, v), x in zip(densities, found, strict=True) if x and "steered" not in x}

    def track() -> list[Mask]:
        given = {var: Tainted(_stand_in(var)) for var in traced}
        given[source] = Tainted(graph.constants[source], jnp.isnan(graph.constants[source]))
        return [x.filled().taint for x in NaNTracking().run(graph, given, list(certain.values()))]

    with jax_internals.right_now():
        return dict(zip(certain, map(np.asarray, compiled(track)), strict=True))


def _stand_in(var: Var) -> Array:
    return jnp.full(var.shape, 0.5, var.dtype) if is_float(var) else zeros_of(var)


class _Steering(Dependence):
    """Labels a value "steered" if a traced predicate or index decides if the NaN reaches it."""

    def steered(self, node: Node, predicate: Sources, output: Var) -> Sources:
        return predicate | {"steered"} if "traced" in predicate else predicate

    def transfer(
        self, graph: Graph, node: Node, facts: list[Sources | None]
    ) -> list[Sources | None]:
        read = frozenset().union(*filter(None, facts))
        choosers = range(len(facts))[index_positions(node.name)]
        has_nan = ["NaN" in (x or ()) for i, x in enumerate(facts) if i not in choosers]
        is_moot = node.name == "select_n" and all(has_nan)
        if any("traced" in (facts[i] or ()) for i in choosers) and any(has_nan) and not is_moot:
            read |= {"steered"}
        return [read] * len(node.outputs)
