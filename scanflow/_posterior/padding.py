"""Finding the laws in a forecast that read padding, be it by arithmetic, a comparison or a cast.

Padding is a NaN that the fit did not have, an observation in whose place the site draws a value,
and whatever the model makes of those with NumPy before its loop. The new run is traced into a
graph, and if any padding has a path to a law, its elements are followed through the graph at run
time. An exit may read padding, and a site's own value is clean.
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
from scanflow._ir.dependence import Dependence, Sources
from scanflow._ir.graph import Graph, Node, Var, stage, trace_arrays
from scanflow._ir.marks import role_of
from scanflow._ir.taint import Tainted, Tracking, still_nan
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_key
from scanflow._tuning import with_data_as_given
from scanflow._types import Mask, Traced

T = TypeVar("T")
_CLEAN = ("exit", "site")


class Reading(NamedTuple, Generic[T]):
    """A run's result, and what it takes to check that for padding."""

    result: T
    densities_and_drawn: dict[
        str, tuple[Traced, Traced]
    ]  # each site's density, and the entries that it drew
    stale: list[tuple[Traced, Traced]]  # series of observations, and where a site ignored them
    series: dict[str, list[Traced]]  # as in `Keep`


def run(
    new_run: Callable[[Arguments], Reading[T]],
    arguments: Arguments,
    old_run: Callable[[], object],
    old_arguments: Arguments,
) -> tuple[T, dict[str, Mask]]:
    """The result of the new run, and for each site the drawn entries whose law reads padding."""
    with with_data_as_given():
        jaxpr, template = trace_arrays(lambda: new_run(arguments))
    graph, constants = Graph(jaxpr), jax_internals.open_jaxpr(jaxpr)[1]
    found: Reading = template.fill(graph.outputs)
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
    def transfer(
        self, graph: Graph, node: Node, facts: list[Sources | None]
    ) -> list[Sources | None]:
        return [None] if role_of(node) in _CLEAN else super().transfer(graph, node, facts)


def _reaching(graph: Graph, sources: Sequence[Var], targets: Sequence[Var]) -> set[Var]:
    facts = _Paths().run(graph, {x: frozenset([str(id(x))]) for x in sources}, targets)
    read = frozenset().union(*filter(None, facts))
    return {var for var in sources if str(id(var)) in read}


class _Padding(Tracking):
    def __init__(self, graph: Graph) -> None:
        self._summaries: set[Node] = set()
        is_inside = False
        for node in graph.nodes:
            is_inside = role_of(node) == "begin" or (is_inside and role_of(node) != "end")
            if node.has(Trait.REDUCES) and not is_inside:
                self._summaries.add(node)

    def kept(self, node: Node, result: Tainted) -> Mask | None:
        if role_of(node) in _CLEAN:
            return None
        # Such as `nanmean(y)` before the loop. If padding changed it, the past would change too.
        return still_nan(result) if node in self._summaries else result.taint


def _old_part(array: np.ndarray, old: Sequence[np.ndarray]) -> np.ndarray:
    """Where `array` begins with one of the fit's arrays, on every axis."""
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
    """Where a series changes with the padding. If its old part does too, it holds a summary."""
    changes = (array != probed) & (array == array)
    return changes & ~(changes & _old_part(array, old)).any()


def _probes(arguments: Arguments, old_arguments: Arguments) -> list[Arguments]:
    """The arguments with their least values for padding, and with their greatest."""
    old = [x for x in map(_numbers, jax.tree.leaves(old_arguments)) if x is not None]

    def filled(extreme: Callable, leaf: Any) -> Any:
        array = _numbers(leaf)
        if array is None or np.isnan(array).all() or not (where := _new_nans(array, old)).any():
            return leaf
        is_pandas = hasattr(leaf, "to_numpy")
        return (
            leaf.mask(where, extreme(array))
            if is_pandas
            else np.where(where, extreme(array), array)
        )

    probes = [jax.tree.map(partial(filled, x), arguments) for x in (np.nanmin, np.nanmax)]
    is_same = map(operator.is_, jax.tree.leaves(probes[0]), jax.tree.leaves(arguments))
    return [] if all(is_same) else probes


def _numbers(leaf: object) -> np.ndarray | None:
    """An argument that the model can compute with out of JAX's sight."""
    is_data = hasattr(leaf, "__array__") and not isinstance(leaf, (jax.Array, type))
    return as_numpy(leaf) if is_data else None


def _series_under(
    new_run: Callable[[Arguments], Reading], probe: Arguments, series: Mapping[str, list[Var]]
) -> dict[Var, np.ndarray]:
    """What each of the new run's concrete series is on other arguments."""
    found: dict[str, list] = {}
    with suppress(ValueError):  # they may not suit the model, whose shapes can depend on them
        jax.eval_shape(lambda: found.update(new_run(probe).series))
    alike = (name for name, own in found.items() if len(own) == len(series.get(name, ())))
    return {
        v: np.asarray(x) for name in alike for v, x in zip(series[name], found[name], strict=True)
    }
