"""Flattening users' pytrees to lists of arrays, and promoting two arrays to a common type."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._compat.jax_internals import Aval, now_if_possible
from scanflow._data import as_data
from scanflow._ir.trees import is_explicitly_sharded, is_key
from scanflow._types import Array


@dataclass(frozen=True)
class TreeInfo:
    """A pytree's structure, with each leaf's abstract type and its path for error messages."""

    structure: Any
    paths: list[str]
    types: list[Any]


class Flat(NamedTuple):
    """A flattened pytree, which `tree` rebuilds."""

    leaves: list[Any]
    layout: TreeInfo

    def tree(self) -> Any:
        return jax.tree.unflatten(self.layout.structure, self.leaves)


def flatten(tree: Any, what: str) -> Flat:
    """Flatten a user's pytree and convert its leaves to arrays. Errors call the tree `what`."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    paths = [what + jax.tree_util.keystr(path) for path, _ in pairs]
    leaves = [as_array(leaf, path) for path, (_, leaf) in zip(paths, pairs, strict=True)]
    return Flat(leaves, TreeInfo(structure, paths, list(map(jax.typeof, leaves))))


def as_array(value: Any, what: str) -> Array:
    """A user's value as a JAX array, concrete if it was. A Python number stays weakly typed."""
    is_number = isinstance(value, (int, float, complex)) and not isinstance(value, np.generic)
    data = value if is_number else as_data(value, what)
    with now_if_possible():
        return data if isinstance(data, jax.Array) else jnp.asarray(data)


def describe(structure: Any) -> str:
    """A pytree's structure, for an error message."""
    return str(structure).removeprefix("PyTreeDef(").removesuffix(")").replace("*", "array")


def common_type(first: Aval, second: Aval) -> Aval | None:
    """The least type to which both broadcast and cast; None if there is none."""
    found = _common_unsharded_type(first, second)
    sharded = next(filter(is_explicitly_sharded, (first, second)), None)
    if found is None or sharded is None:
        return found
    spec = jax.P(*[None] * (found.ndim - sharded.ndim), *sharded.sharding.spec)
    return found.update(sharding=sharded.sharding.update(spec=spec))


def _common_unsharded_type(first: Aval, second: Aval) -> Aval | None:
    pairs = list(zip(reversed(first.shape), reversed(second.shape), strict=False))
    if any(a != b and (1 not in (a, b) or 0 in (a, b)) for a, b in pairs):
        return None
    shape = jnp.broadcast_shapes(first.shape, second.shape)
    if first.dtype == second.dtype:
        return Aval(shape, first.dtype, weak_type=first.weak_type and second.weak_type)
    if any(is_key(x) for x in (first, second)):
        return None
    with jax.numpy_dtype_promotion("standard"):
        kinds = (x.dtype.type(0).item() if x.weak_type else x.dtype for x in (first, second))
        dtype, weak_type = jax.dtypes.result_type(*kinds, return_weak_type_flag=True)
    return Aval(shape, dtype, weak_type=weak_type)


def cast(value: Array, to: Aval) -> Array:
    """`value` with the dtype, the shape and any explicit sharding of `to`."""
    if value.dtype != to.dtype:
        value = value.astype(to.dtype)
    if is_explicitly_sharded(to):
        return jax.sharding.reshard(jnp.broadcast_to(value, to.shape), to.sharding)
    return value if value.shape == to.shape else jnp.broadcast_to(value, to.shape)
