"""The names by which scanflow's annotations call arrays and their roles."""

from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from jax.typing import DTypeLike

Array: TypeAlias = jax.Array
# An array that may be concrete, and then costs no device operation to slice or transpose.
Tensor: TypeAlias = jax.Array | np.ndarray
Mask: TypeAlias = jax.Array  # of booleans
Key: TypeAlias = jax.Array  # for random draws
Shape: TypeAlias = tuple[int, ...]
# A field of a record that is an array while its step is traced, and that array's `Var` afterwards.
Traced: TypeAlias = Any
# Nested containers of arrays. scanflow looks into them through `jax.tree` alone.
PyTree: TypeAlias = object


class Shaped(Protocol):
    """An array, or a description of one."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DTypeLike: ...
