"""Finding the arrays in nested objects, NumPyro's included, and helpers for shapes and dtypes."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from scanflow._compat.jax_internals import Aval
from scanflow._types import Array, Mask, PyTree, Shape, Shaped, Tensor

# These are read through their attributes. As pytrees they drop undeclared fields, validation
# settings, and the difference between a Python number and an array.
_OBJECTS = (Distribution, Transform, Constraint)


T = TypeVar("T")
Kind = type | tuple[type, ...]


def map_leaves(fn: Callable, tree: T, kind: Kind = jax.Array) -> T:
    """A copy of `tree` with `fn` applied to each leaf that is a `kind`."""
    visited = 0

    def visit(leaf: Any) -> Any:
        nonlocal visited
        if isinstance(leaf, kind):
            visited += 1
            return fn(leaf)
        if not isinstance(leaf, _OBJECTS):
            return leaf
        before = visited
        state = walk({k: v for k, v in vars(leaf).items() if not isinstance(v, weakref.ref)})
        if visited == before:
            return leaf  # NumPyro compares constraints by identity
        clone = object.__new__(type(leaf))
        vars(clone).update(state)
        return clone

    def walk(node: Any) -> Any:
        return jax.tree.map(visit, node, is_leaf=lambda x: isinstance(x, (_OBJECTS, kind)))

    return walk(tree)


@overload
def leaves_of(tree: PyTree) -> list[Array]: ...
@overload
def leaves_of(tree: PyTree, kind: type[T]) -> list[T]: ...
def leaves_of(tree: PyTree, kind: type = jax.Array) -> list:
    """The distinct leaves of `tree` that are a `kind`, including those in NumPyro's objects."""
    return Template.split(tree, kind)[1]


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass(frozen=True, eq=False)
class Template(Generic[T]):
    """An object with its arrays taken out. An array that it holds twice is taken once."""

    skeleton: T

    @staticmethod
    def split(tree: T, kind: Kind = jax.Array) -> tuple["Template[T]", list]:
        leaves: list[object] = []
        slots: dict[int, _Slot] = {}

        def take(leaf: object) -> _Slot:
            if id(leaf) not in slots:
                slots[id(leaf)] = _Slot(len(leaves))
                leaves.append(leaf)
            return slots[id(leaf)]

        return Template(map_leaves(take, tree, kind)), leaves

    def fill(self, leaves: Sequence[object]) -> T:
        return map_leaves(lambda slot: leaves[slot.index], self.skeleton, _Slot)


def add_up(terms: Iterable[Array]) -> Array:
    """The sum of one or more arrays."""
    return reduce(operator.add, terms)


def shape_of(mask: Shaped | None) -> Shape:
    """The shape of a mask, where None stands for true."""
    return () if mask is None else mask.shape


def is_key(value: Shaped) -> bool:
    """Whether it has a dtype of JAX's own, as PRNG keys do, which NumPy cannot hold."""
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)


def is_float(value: Shaped) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def is_complex(value: Shaped) -> bool:
    return jnp.issubdtype(value.dtype, jnp.complexfloating)


def without_trailing_ones(shape: Shape) -> Shape:
    return without_trailing_ones(shape[:-1]) if shape and shape[-1] == 1 else shape


def zeros_of(like: Shaped, leading: tuple[int, ...] = ()) -> jax.Array:
    """Zeros with the type and explicit sharding of `like`, and extra `leading` axes."""
    kind: Any = getattr(like, "aval", like)
    if is_explicitly_sharded(kind):
        sharding = kind.sharding.update(spec=jax.P(*[None] * len(leading), *kind.sharding.spec))
        return jnp.zeros((*leading, *like.shape), like.dtype, out_sharding=sharding)
    return jnp.zeros((*leading, *like.shape), like.dtype)


def with_rank(value: Tensor, rank: int) -> Array:
    """`value` with axes of size 1 in front, so that it can be stacked and still broadcast."""
    missing = rank - np.ndim(value)
    return jnp.reshape(value, (1,) * missing + np.shape(value)) if missing > 0 else value  # type: ignore[return-value]


def extend_to(mask: Tensor, rank: int) -> Array:
    """`mask` with axes of size 1 behind, so that it lines up with an array's leading axes."""
    missing = rank - np.ndim(mask)
    reshape = np.reshape if isinstance(mask, np.ndarray) else jnp.reshape
    return reshape(mask, np.shape(mask) + (1,) * missing) if missing > 0 else mask  # type: ignore[return-value]


def where(mask: ArrayLike, first: ArrayLike, second: ArrayLike) -> Array:
    """`jnp.where`, after sharding all three operands alike, as explicit mesh axes require."""
    arrays: list = [mask, first, second]
    if any(map(is_explicitly_sharded, arrays)):
        like = jax.typeof(add_up(jnp.zeros_like(x, bool) for x in arrays))
        ranked = (with_rank(x, like.ndim) for x in arrays)
        mask, first, second = (
            jnp.broadcast_to(x, like.shape, out_sharding=like.sharding) for x in ranked
        )
    return jnp.where(mask, first, second)


def with_rows_alike(tree: T) -> T:
    """Reshard the arrays so that their first axes are all sharded in the same way.

    `vmap` requires that on explicit mesh axes.
    """
    kinds = (jax.typeof(x).sharding for x in leaves_of(tree))
    model = next((x for x in kinds if x.spec[0]), None)

    def spread(x: Array) -> Array:
        assert model is not None
        spec = jax.P(model.spec[0], *jax.typeof(x).sharding.spec[1:])
        return jax.sharding.reshard(x, model.update(spec=spec))

    return tree if model is None else jax.tree.map(spread, tree)


def is_explicitly_sharded(value: object) -> bool:
    """Whether an array, or its type, is split along an explicit axis of a mesh."""
    kind = jax.typeof(value) if isinstance(value, jax.Array) else value
    return isinstance(kind, Aval) and any(kind.sharding.spec)


def zero_unless(mask: Mask, value: jax.Array) -> jax.Array:
    return where(mask, value, zeros_of(jax.typeof(value)))


def fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def can_broadcast(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes broadcast against each other."""
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def padded(array: Tensor, shape: Shape) -> Array:
    """Pad `array` with zeros at the end of each axis, up to `shape`."""
    widths = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
    return jnp.asarray(array) if array.shape == shape else jnp.pad(array, widths)


def type_name(value: Shaped) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"


def take(table: Array, indices: np.ndarray, axis: int = 0) -> Array:
    """Index `table` along `axis` by known indices, with a slice if they are consecutive."""
    is_run = (np.diff(indices) == 1).all()  # a slice is far cheaper than a gather
    index = slice(indices[0], indices[-1] + 1) if is_run else indices
    return table[(slice(None),) * axis + (index,)]
