"""Finding the arrays in nested objects, NumPyro's among them."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

# These are read through their attributes. As pytrees they drop undeclared fields, validation
# settings, and the difference between a Python number and an array.
_OBJECTS = (Distribution, Transform, Constraint)


def map_leaves(fn: Callable[[Any], Any], tree: Any, kind: Any = jax.Array) -> Any:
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
        return jax.tree.map(visit, node, is_leaf=lambda x: isinstance(x, _OBJECTS))

    return walk(tree)


def leaves_of(tree: Any, kind: Any = jax.Array) -> list[Any]:
    return Template.split(tree, kind)[1]


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass(frozen=True, eq=False)
class Template:
    """An object with its arrays taken out."""

    skeleton: Any

    @classmethod
    def split(cls, tree: Any, kind: Any = jax.Array) -> tuple["Template", list[Any]]:
        leaves: list[Any] = []

        def take(leaf: Any) -> _Slot:
            leaves.append(leaf)
            return _Slot(len(leaves) - 1)

        return cls(map_leaves(take, tree, kind)), leaves

    def fill(self, leaves: Sequence[Any]) -> Any:
        return map_leaves(lambda slot: leaves[slot.index], self.skeleton, _Slot)


def is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def zeros_of(like: Any, leading: tuple[int, ...] = ()) -> jax.Array:
    return jnp.zeros((*leading, *like.shape), like.dtype)


def with_rank(value: Any, rank: int) -> Any:
    """`value` with axes of size 1 in front, so that it can be stacked and still broadcast."""
    missing = rank - np.ndim(value)
    return jnp.reshape(value, (1,) * missing + np.shape(value)) if missing > 0 else value


def extend_to(mask: Any, rank: int) -> Any:
    """`mask` with axes of size 1 behind, so that it lines up with an array's leading axes."""
    missing = rank - np.ndim(mask)
    return jnp.reshape(mask, np.shape(mask) + (1,) * missing) if missing > 0 else mask


def zero_unless(mask: Any, value: jax.Array) -> jax.Array:
    return jnp.where(mask, value, zeros_of(jax.typeof(value)))


def fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def type_name(value: Any) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"
