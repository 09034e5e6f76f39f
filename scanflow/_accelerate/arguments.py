"""Fingerprints of a model's arguments, to tell whether it is called on the same ones as before.

Arrays are compared by shape and checksum, so neither their containers nor their precision matter.
"""

import inspect
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._data import as_numpy
from scanflow._ir.trees import is_key

Arguments = tuple[tuple, dict]
# For each parameter of a model, the (shape, checksum) of each array, number and string in it.
Data = dict[str, list[tuple]]

_DEEPEST = 3  # how many levels of objects' attributes are searched for arrays


def data_in(model: Callable, arguments: Arguments) -> Data:
    """Fingerprint the arguments, keyed by the name of the parameter that each is bound to."""
    args, kwargs = arguments
    while isinstance(model, partial):
        args, kwargs = (*model.args, *args), model.keywords | kwargs
        model = model.func
    try:
        bound = inspect.signature(model).bind(*args, **kwargs)
        bound.apply_defaults()
        named = dict(bound.arguments)
    except TypeError:  # a wrapper whose signature does not match what it accepts
        named = {str(i): x for i, x in enumerate(args)} | kwargs
    return {
        name: [part for part in _contents(value) if isinstance(part, tuple)]
        for name, value in named.items()
    }


def first_difference(new: Data, old: Data) -> str | None:
    """Return the name of the first parameter whose data differ, or None if they all agree.

    If the names differ, as when one model wraps the other, it is enough that the arrays of one call
    are all among those of the other.
    """
    if new.keys() == old.keys():
        return next((name for name in new if not _agree(new[name], old[name])), None)
    ours, theirs = (Counter(x for own in data.values() for x in own if x[0]) for data in (new, old))
    if ours <= theirs or theirs <= ours:
        return None
    return next(name for name, own in new.items() if any(x in ours - theirs for x in own))


def _agree(new: list[tuple], old: list[tuple]) -> bool:
    """Compare fingerprints, by shape alone where an array has no checksum, as a tracer has none."""
    pairs = zip(new, old, strict=False)
    return len(new) == len(old) and all(
        a == b or (a[0] == b[0] and None in (a[1], b[1])) for a, b in pairs
    )


def state_of(model: Callable, arguments: Arguments) -> list[object]:
    """Fingerprint what can affect a model's Python code: its arguments, closure and globals.

    For a method or a callable object, its attributes take the place of the last two.
    """
    model = inspect.unwrap(model)
    if isinstance(model, partial):
        return state_of(model.func, ((model.args, arguments), model.keywords))
    variables: object = getattr(model, "__self__", None) or getattr(model, "__dict__", None)
    if inspect.isfunction(model):
        found = inspect.getclosurevars(model)
        variables = dict(found.nonlocals), dict(found.globals)
    return [jax.tree.structure(arguments), *_contents((arguments, variables))]


def are_same(new: list[object], old: list[object] | None) -> bool:
    """Compare two results of `state_of`: fingerprints by value, and other objects by identity."""

    def is_same(x: object, y: object) -> bool:
        return x is y or (isinstance(x, (tuple, jax.tree_util.PyTreeDef)) and x == y)

    return old is not None and len(new) == len(old) and all(map(is_same, new, old))


def _contents(tree: Any, depth: int = 0) -> Iterator[object]:
    """Yield (shape, checksum) for each array, number and string, and any other object itself."""
    for leaf in jax.tree.leaves(tree, lambda x: isinstance(x, dict)):
        if isinstance(leaf, dict):  # whose keys JAX could not always sort
            yield from _contents([leaf[key] for key in sorted(leaf, key=repr)], depth)
        elif isinstance(leaf, jax.Array) and not _is_readable(leaf):
            yield leaf.shape, None
        elif isinstance(leaf, (int, float, str)) or _is_array_like(leaf):
            yield np.shape(leaf), _checksum(leaf)
        elif callable(leaf) or inspect.ismodule(leaf) or depth == _DEEPEST:
            yield leaf
        else:
            yield leaf
            slots = [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())]
            yield from _contents((getattr(leaf, "__dict__", None), slots), depth + 1)


def _is_array_like(leaf: object) -> bool:
    """xarray's datasets are mappings of arrays, and their `__array__` only raises."""
    return hasattr(type(leaf), "__array__") and not isinstance(leaf, Mapping)


def _is_readable(array: jax.Array) -> bool:
    return not (jax_internals.is_tracer(array) or is_key(array)) and array.is_fully_addressable


def _checksum(data: object) -> int:
    """A checksum of the values, rounded to float32 so that it does not depend on their dtype."""
    numbers = as_numpy(data)
    if numbers is None or numbers.dtype.kind == "c":
        return zlib.crc32(repr(np.asarray(data).tolist()).encode())
    with np.errstate(over="ignore"):
        return zlib.crc32(numbers.astype("float32").tobytes())
