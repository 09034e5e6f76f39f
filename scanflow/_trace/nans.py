"""Raising a helpful error when a gap or a NaN covariate in the data reaches a live density.

A NaN that comes from the parameters is not the data's fault, and a sampler may simply start
elsewhere. To tell the two apart, the primitive is run again, tracking only the NaNs of its concrete
data (see `_ir.taint`).

Outside `jit`, that happens once a density turns out to be NaN. Under `jit` no density is known, so
it happens while tracing, with arbitrary stand-ins for the traced values. A NaN is then reported
only if no traced predicate or index could change whether it reaches the density.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from scanflow._compat import jax_internals
from scanflow._goal import InferenceMode
from scanflow._ir.compiled import evaluate_now
from scanflow._ir.dependence import Dependence, Facts, Sources
from scanflow._ir.graph import Graph, Node, Var, ancestry, stage
from scanflow._ir.taint import Tainted, Tracking, still_nan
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
    for source, name, entries in _reached(graph, sources, found):
        if entries.any():
            raise ValueError(
                f"{sources[source]} has gaps, and the NaN at one of them reaches the density of "
                f"site '{name}' at entry {np.argwhere(entries)[0].tolist()}. {REMEDY}"
            )


def _reached(
    graph: Graph, sources: Iterable[Var], densities: list[tuple[str, Var]]
) -> Iterator[tuple[Var, str, np.ndarray]]:
    """For each source and site, the entries whose density the source's NaNs certainly reach."""
    traced, targets = graph.without_tracers()[1], [var for _, var in densities]
    if traced and not all(node.runs_dead for node in ancestry(targets)[0]):
        return  # a callback or a while loop may not be run on stand-ins
    choices = _TracedChoices()
    choices.run(graph, dict.fromkeys(traced, frozenset(["traced"])), targets)

    def track(source: Var) -> list[Mask]:
        given = {var: Tainted(_stand_in(var)) for var in traced}
        given[source] = Tainted(graph.constants[source], jnp.isnan(graph.constants[source]))
        return [x.filled().taint for x in _CertainNaNs(choices.found).run(graph, given, targets)]

    for source in sources:
        taints = evaluate_now(partial(track, source))
        for (name, _), entries in zip(densities, taints, strict=True):
            yield source, name, entries


def _stand_in(var: Var) -> Array:
    return jnp.full(var.shape, 0.5, var.dtype) if is_float(var) else zeros_of(var)


def _identity(node: Node) -> Hashable:
    """Return a key for a node that stays the same when its body is made into a `Graph` again.

    The equation alone would not do, since all the calls of one `jit` share their equations.
    """
    return id(node.eqn), node.position


class _TracedChoices(Dependence):
    """Finds the equations in which a traced value chooses a case, a branch or an index."""

    def __init__(self) -> None:
        self.found: set[Hashable] = set()

    def steered(self, node: Node, predicate: Sources, output: Var) -> Sources:
        self.found.add(_identity(node))
        return predicate

    def transfer(self, graph: Graph, node: Node, facts: Facts) -> Facts:
        if any(facts[index_positions(node.name)]):
            self.found.add(_identity(node))
        return super().transfer(graph, node, facts)


class _CertainNaNs(Tracking):
    """Follows tainted NaNs for as long as they stay NaN.

    A stand-in for a traced predicate or index may choose wrongly. So at the nodes in `choices`, a
    NaN stays tainted only if it is in every case that could be chosen.
    """

    def __init__(self, choices: set[Hashable]) -> None:
        self._choices = choices

    def kept(self, node: Node, result: Tainted) -> Mask | None:
        return still_nan(result)

    def apply(self, node: Node, inputs: list[Tainted]) -> Sequence[Tainted]:
        if _identity(node) not in self._choices:
            return super().apply(node, inputs)
        cases = [x.filled().taint for x in inputs[1:]] if node.name == "select_n" else []
        taint = reduce(jnp.logical_and, cases) if cases else None
        return [Tainted(value, taint) for value in node.bind([x.value for x in inputs])]
