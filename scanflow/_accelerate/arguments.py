"""Whether an accelerated model is called on the arguments that it was made for."""

import inspect
import zlib
from collections import Counter
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from scanflow._compat import jax_internals
from scanflow._ir.trees import is_key
from scanflow._types import Shape

Arguments = tuple[tuple, dict]
Data = list[tuple[Shape, int | None]]


def identities(arguments: Arguments) -> list[object]:
    """What can steer a model's Python code. Of a tracer, only its type can."""
    paths = jax.tree.leaves_with_path(arguments, is_leaf=lambda x: x is None)
    return [
        part
        for path, x in paths
        for part in (
            path,
            str(jax.typeof(x)) if jax_internals.is_tracer(x) else x,
            _checksum(x) if isinstance(x, np.ndarray) else None,  # it may be changed in place
        )
    ]


def data_in(model: Callable, arguments: Arguments) -> Data:
    """The shape and the checksum of each array and number, whatever holds it."""
    bound = inspect.signature(model).bind(*arguments[0], **arguments[1])
    bound.apply_defaults()
    leaves = jax.tree.leaves(bound.arguments)
    return [
        (np.shape(x), _checksum(x))
        for x in leaves
        if isinstance(x, (int, float)) or hasattr(x, "__array__")
    ]


def _checksum(array: ArrayLike) -> int | None:
    """None if it cannot be read here. It is the same in any precision."""
    if isinstance(array, jax.Array) and (
        jax_internals.is_tracer(array) or not array.is_fully_addressable or is_key(array)
    ):
        return None
    values = np.asarray(array)
    if values.dtype.kind not in "biuf":
        return 0
    with np.errstate(over="ignore"):
        return zlib.crc32(values.astype("float32").tobytes())


def are_same(new: list[object], old: list[object] | None) -> bool:
    def is_same(x: object, y: object) -> bool:
        return x is y or (isinstance(x, (tuple, str, int, float)) and type(x) is type(y) and x == y)

    return old is not None and len(new) == len(old) and all(map(is_same, new, old))


def differ(new: Data, old: Data) -> bool:
    """By their shapes alone, if some cannot be read."""
    if any(checksum is None for _, checksum in [*new, *old]):
        return sorted(shape for shape, _ in new) != sorted(shape for shape, _ in old)
    return Counter(new) != Counter(old)
