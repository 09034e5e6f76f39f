"""Solving with one small triangular matrix at every step, by a product with its inverse.

`vmap` makes those solves one call of BLAS, whose threads spin while they wait for each other. With
the other cores busy, as under parallel chains, that is ten to a hundred times slower.

The inverse is found by products too. If X inverts the diagonal blocks of size s, and C holds the
entries that join those blocks in pairs, then X - X C X inverts the blocks of size 2 s.

Source: Higham, Accuracy and Stability of Numerical Algorithms (2002), chapters 8 and 14.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._ir.graph import Node
from scanflow._ir.trees import is_complex
from scanflow._tuning import tuning
from scanflow._types import Array

_times = partial(jnp.matmul, precision="highest")


def by_inverse(node: Node, inputs: Sequence[Array]) -> list[Array] | None:
    """The result of a `triangular_solve`, or None if its matrix is too large to invert."""
    (matrix, columns), params, size = inputs, node.eqn.params, node.inputs[0].shape[-1]
    if not 0 < size <= tuning().largest_inverse or is_complex(node.inputs[0]):
        return None
    eye = np.eye(size, dtype=bool)
    is_read = np.tri(size, dtype=bool) if params["lower"] else np.tri(size, dtype=bool).T
    is_read &= ~(eye & params["unit_diagonal"])
    inverse = _inverse(jnp.where(is_read, matrix, eye))
    inverse = inverse.mT if params["transpose_a"] else inverse
    return [_times(inverse, columns) if params["left_side"] else _times(columns, inverse)]


@jax.custom_jvp
def _inverse(triangle: Array) -> Array:
    rows, columns = np.indices(triangle.shape[-2:])
    inverse = jnp.where(rows == columns, 1 / triangle, 0)
    for level in range((len(rows) - 1).bit_length()):
        joins = jnp.where((rows ^ columns) >> level == 1, triangle, 0)
        inverse -= _times(_times(inverse, joins), inverse)
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_times(_times(inverse, *tangents), inverse)
