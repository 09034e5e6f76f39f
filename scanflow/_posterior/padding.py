"""Taint analysis that finds the entries of a forecast whose distribution reads padding.

A step that carries its input `y_t` forward, and not the value that its site returned, will read the
filler with which the user extended `y`. That need not give a NaN: `y_t > 0` is just false.
*Padding* is any of these:

- a NaN that the arguments of the fit did not have;
- an observation that the site ignores, because it draws a value in its place;
- whatever the model computes from those with NumPy before its loop. JAX cannot see that, so it is
  found by *probing*: tracing the model with the new NaNs filled in, to see which series change.

The new run is traced into a graph. If padding has a path to any site's density, the graph is run
with a mask beside each value, which marks the elements that depend on padding. An exit may read
padding, and a site's own value counts as clean.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._accelerate.arguments import Arguments
from scanflow._compat import jax_internals
from scanflow._data import as_numpy
from scanflow._ir.dependence import Dependence, Facts
from scanflow._ir.graph import Graph, Node, Var, stage, trace_arrays
from scanflow._ir.marks import role_of, summaries
from scanflow._ir.taint import Tainted, Tracking, still_nan
from scanflow._ir.trees import is_key
from scanflow._tuning import with_data_as_given
from scanflow._types import Mask, Traced

T = TypeVar("T")
_CLEAN = ("exit", "site")


class TracedRun(NamedTuple, Generic[T]):
    """A run's result, with the values that the padding check needs."""

    result: T
    # Each site's density, and the entries that it drew.
    densities_and_drawn: dict[str, tuple[Traced, Traced]]
    stale: list[tuple[Traced, Traced]]  # each series of observations, and where it was ignored
    series: dict[str, list[Traced]]  # as in `Keep`


def run(
    new_run: Callable[[Arguments], TracedRun[T]],
    arguments: Arguments,
    old_run: Callable[[], object],
    old_arguments: Arguments,
) -> tuple[T, dict[str, Mask]]:
    """Return the new run's result, and each site's drawn entries whose density reads padding."""
    with with_data_as_given():
        jaxpr, template = trace_arrays(lambda: new_run(arguments))
    graph, constants = Graph(jaxpr), jax_internals.open_jaxpr(jaxpr)[1]
    found: TracedRun = template.fill(graph.outputs)
    values = template.fill(jax_internals.as_function(jaxpr)(*constants))

    arrays = _concrete_arrays(graph)
    series = {var for own in found.series.values() for var in own} & arrays.keys()
    suspects = {var for var, x in arrays.items() if np.isnan(x).any()} | series
    densities = [density for density, _ in found.densities_and_drawn.values()]
    suspects = _reaching(graph, [*suspects, *(var for var, _ in found.stale)], densities)

    given: dict[Var, Tainted] = {}
    if not suspects.isdisjoint(arrays):
        with with_data_as_given():
            old = list(_concrete_arrays(stage(old_run)[0]).values())
        masks = {var: _new_nans(arrays[var], old) for var in suspects & arrays.keys()}
        if any(not masks[var].any() for var in series & suspects):
            for probe in _probes(arguments, old_arguments):
                for var, other in _series_under(new_run, probe, found.series).items():
                    if var in masks and other.shape == var.shape:
                        masks[var] |= _made_of_padding(arrays[var], other, old)
        given = {var: Tainted(arrays[var], jnp.asarray(x)) for var, x in masks.items() if x.any()}
    for (var, _), (data, is_stale) in zip(found.stale, values.stale, strict=True):
        if var in suspects:
            given[var] = Tainted(data, is_stale | given.get(var, Tainted(data)).filled().taint)

    results = _Padding(graph).run(graph, given, densities) if given else []
    pairs = zip(values.densities_and_drawn.items(), results, strict=False)
    return values.result, {
        name: x.taint & drawn for (name, (_, drawn)), x in pairs if x.taint is not None
    }


def _concrete_arrays(graph: Graph) -> dict[Var, np.ndarray]:
    return {
        var: np.asarray(value)
        for var, value in graph.constants.items()
        if var.shape and not (jax_internals.is_tracer(value) or is_key(var))
    }


class _Paths(Dependence):
    """A dependence analysis that does not follow paths through exits or sites' own values."""

    def transfer(self, graph: Graph, node: Node, facts: Facts) -> Facts:
        return [None] if role_of(node) in _CLEAN else super().transfer(graph, node, facts)


def _reaching(graph: Graph, sources: Sequence[Var], targets: Sequence[Var]) -> set[Var]:
    """Those of `sources` that have such a path to any of `targets`."""
    facts = _Paths().run(graph, {x: frozenset([str(id(x))]) for x in sources}, targets)
    read = frozenset().union(*filter(None, facts))
    return {var for var in sources if str(id(var)) in read}


class _Padding(Tracking):
    """Tracks padding element by element. Exits and sites' own values clear the taint.

    A reduction outside all of scanflow's primitives clears it too, unless its result is NaN.
    """

    def __init__(self, graph: Graph) -> None:
        self._summaries = summaries(graph)

    def kept(self, node: Node, result: Tainted) -> Mask | None:
        if role_of(node) in _CLEAN:
            return None
        # If padding changed a summary such as `nanmean(y)`, the check of the past would catch it.
        return still_nan(result) if node in self._summaries else result.taint


def _old_part(array: np.ndarray, old: Sequence[np.ndarray]) -> np.ndarray:
    """The mask of the leading block of `array` that equals one of the fit's arrays, if any does."""
    found = np.zeros(array.shape, bool)
    for other in (x for x in old if x.ndim == array.ndim and x.dtype.kind == array.dtype.kind):
        block = tuple(map(slice, other.shape))
        found[block] |= np.array_equal(array[block], other, equal_nan=array.dtype.kind == "f")
    return found


def _new_nans(array: np.ndarray, old: Sequence[np.ndarray]) -> np.ndarray:
    return np.isnan(array) & ~_old_part(array, old)


def _made_of_padding(
    array: np.ndarray, probed: np.ndarray, old: Sequence[np.ndarray]
) -> np.ndarray:
    """The mask of the elements of a series that differ when the padding is filled in.

    If the old part differs too, the series reads a summary of all the data, and nothing is marked.
    """
    changes = (array != probed) & (array == array)
    return changes & ~(changes & _old_part(array, old)).any()


def _probes(arguments: Arguments, old_arguments: Arguments) -> list[Arguments]:
    """Two copies of the arguments, with new NaNs set to their array's minimum and to its maximum.

    The list is empty if no NumPy or pandas argument has a new NaN.
    """
    old = [x for x in map(_numbers, jax.tree.leaves(old_arguments)) if x is not None]

    def filled(extreme: Callable, leaf: Any) -> Any:
        array = _numbers(leaf)
        if array is None or np.isnan(array).all() or not (where := _new_nans(array, old)).any():
            return leaf
        is_pandas, filler = hasattr(leaf, "to_numpy"), extreme(array)
        return leaf.mask(where, filler) if is_pandas else np.where(where, filler, array)

    probes = [jax.tree.map(partial(filled, x), arguments) for x in (np.nanmin, np.nanmax)]
    is_same = map(operator.is_, jax.tree.leaves(probes[0]), jax.tree.leaves(arguments))
    return [] if all(is_same) else probes


def _numbers(leaf: object) -> np.ndarray | None:
    """Convert an argument to NumPy, if it is numeric data that JAX does not trace."""
    is_data = hasattr(leaf, "__array__") and not isinstance(leaf, (jax.Array, type))
    return as_numpy(leaf) if is_data else None


def _series_under(
    new_run: Callable[[Arguments], TracedRun], probe: Arguments, series: Mapping[str, list[Var]]
) -> dict[Var, np.ndarray]:
    """Trace the new run on the arguments `probe`, and return the value of each concrete series."""
    found: dict[str, list] = {}
    with suppress(ValueError):  # a probe may break a model whose shapes depend on its data
        jax.eval_shape(lambda: found.update(new_run(probe).series))
    alike = (name for name, own in found.items() if len(own) == len(series.get(name, ())))
    return {
        v: np.asarray(x) for name in alike for v, x in zip(series[name], found[name], strict=True)
    }
