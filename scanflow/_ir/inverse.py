"""Solving with one small triangular matrix at every step, by a product with its inverse.

`vmap` makes those solves one call of BLAS, whose threads spin while they wait for each other. With
the other cores busy, as under parallel chains, that is ten to a hundred times slower.

The inverse is found by products too. If X inverts the diagonal blocks of size s, and C holds the
entries that join those blocks in pairs, then X - X C X inverts the blocks of size 2 s.

Source: Higham, Accuracy and Stability of Numerical Algorithms (2002), chapters 8 and 14.
"""

from collections.abc import Container, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._ir.graph import Graph, Var
from scanflow._ir.trees import is_complex
from scanflow._tuning import tuning
from scanflow._types import Array

_times = partial(jnp.matmul, precision="highest")


def invert_shared_triangles(graph: Graph, varying: Container[Var]) -> None:
    """Give a shortcut to each solve in a step whose matrix is small, and the same at every step."""
    for node in (x for x in graph.nodes if x.name == "triangular_solve"):
        matrix, columns = node.inputs
        is_small = 0 < matrix.shape[-1] <= tuning().largest_inverse and not is_complex(matrix)
        if is_small and matrix not in varying and columns in varying:
            node.shortcut = partial(_by_inverse, node.eqn.params)


def _by_inverse(params: Mapping[str, bool], matrix: Array, columns: Array) -> list[Array]:
    size = matrix.shape[-1]
    eye = np.eye(size, dtype=bool)
    is_read = np.tri(size, dtype=bool) if params["lower"] else np.tri(size, dtype=bool).T
    is_read &= ~(eye & params["unit_diagonal"])
    inverse = inverse_of(jnp.where(is_read, matrix, eye))
    inverse = inverse.mT if params["transpose_a"] else inverse
    return [_times(inverse, columns) if params["left_side"] else _times(columns, inverse)]


@jax.custom_jvp
def inverse_of(triangle: Array) -> Array:
    """The inverse of a matrix that has zeros on one side of its diagonal."""
    rows, columns = np.indices(triangle.shape[-2:])
    inverse = jnp.where(rows == columns, 1 / triangle, 0)
    for level in range((len(rows) - 1).bit_length()):
        joins = jnp.where((rows ^ columns) >> level == 1, triangle, 0)
        inverse -= _times(_times(inverse, joins), inverse)
    return inverse


@inverse_of.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = inverse_of(*primals)
    return inverse, -_times(_times(inverse, *tangents), inverse)
