"""Solving with one small triangular matrix at every step, by products with its inverse.

`vmap` makes those solves one call of BLAS, whose threads spin while they wait for each other. With
the other cores busy, that is ten to a hundred times slower. scanflow's own tools hold BLAS to one
thread. NumPyro's parallel chains, which run under `pmap`, get this form instead. On a quiet machine
it is a little slower than BLAS.

The inverse is found by products too. If X inverts the diagonal blocks of size s, and C holds the
entries that join those blocks in pairs, then X - X C X inverts the blocks of size 2 s.

A product with an inverse is less accurate than substitution, so one step of iterative refinement
follows. If its correction is large or not finite, BLAS solves after all.

Source: Higham, Accuracy and Stability of Numerical Algorithms (2002), chapters 8, 12 and 14.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from scanflow._compat import jax_internals
from scanflow._ir.trees import is_complex
from scanflow._loop.loop import Loop
from scanflow._tuning import tuning
from scanflow._types import Array, Shaped

_times = partial(jnp.matmul, precision="highest")


def _is_worth_inverting(matrix: Shaped) -> bool:
    shares_cores = bool(jax.sharding.get_abstract_mesh().manual_axes) and not tuning().prefers_depth
    is_small = 0 < matrix.shape[-1] <= tuning().largest_inverse
    return shares_cores and is_small and not is_complex(matrix)


def shorten_shared_solves(loop: Loop) -> None:
    """Give a shortcut to each triangular solve whose matrix is the same at every step."""
    for node in (x for x in loop.graph.nodes if x.name == "triangular_solve"):
        matrix, columns = node.inputs
        if _is_worth_inverting(matrix) and matrix not in loop.varying and columns in loop.varying:
            node.shortcut = partial(_like_the_primitive, **node.eqn.params)


def _like_the_primitive(matrix: Array, columns: Array, **params: bool) -> list[Array]:
    lower, is_left = params["lower"], params["left_side"]
    if params["unit_diagonal"]:
        matrix = jnp.where(np.eye(matrix.shape[-1], dtype=bool), 1, matrix)
    if params["transpose_a"] == is_left:
        matrix, lower = matrix.mT, not lower
    solved = solve_shared(matrix, columns if is_left else columns.mT, lower)
    return [solved if is_left else solved.mT]


def solve_shared(matrix: Array, columns: Array, lower: bool) -> Array:
    """`solve_triangular`, for a matrix that is the same at many steps."""
    if not _is_worth_inverting(matrix):
        return solve_triangular(matrix, columns, lower=lower)
    triangle = jnp.tril(matrix) if lower else jnp.triu(matrix)
    inverse = _inverse(lax.stop_gradient(triangle))
    return lax.custom_linear_solve(
        lambda rows: _times(rows, triangle.mT),
        columns.mT,
        lambda _, rows: _solve_p.bind(rows, triangle.mT, inverse.mT, lower=not lower),
        lambda _, rows: _solve_p.bind(rows, triangle, inverse, lower=lower),
    ).mT


def _inverse(triangle: Array) -> Array:
    rows, columns = np.indices(triangle.shape[-2:])
    inverse = jnp.where(rows == columns, 1 / triangle, 0)
    for level in range((len(rows) - 1).bit_length()):
        joins = jnp.where((rows ^ columns) >> level == 1, triangle, 0)
        inverse -= _times(_times(inverse, joins), inverse)
    return inverse


def _refined(rows: Array, triangle: Array, inverse: Array, *, lower: bool) -> Array:
    """Solve `x @ triangle = rows` by a product with `inverse` and one step of refinement."""
    columns, triangle, inverse = rows.mT, triangle.mT, inverse.mT  # the long axis is quicker last
    first = _times(inverse, columns)
    correction = _times(inverse, columns - _times(triangle, first))
    # Refinement squares the relative error.
    sizes = [jnp.vdot(x, x, precision="highest") for x in (first, correction)]
    margin = jnp.finfo(first.dtype).eps * sizes[0] - sizes[1]
    solved = lax.cond(
        (margin >= 0) & jnp.isfinite(margin),
        lambda: first + correction,
        lambda: lax.linalg.triangular_solve(triangle.mT, columns.mT, lower=lower).mT,
    )
    return solved.mT


def _batch(args: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    """The batching rule. If all lanes share the matrix, their rows are joined into one solve."""
    if any(axis is not None for axis in axes[1:]):
        return _solve_p.bind(*jax.vmap(lambda *own: own, tuple(axes))(*args), **params), 0
    rows = jnp.moveaxis(args[0], axes[0], -3)
    solved = _solve_p.bind(lax.collapse(rows, -3, -1), *args[1:], **params)
    return solved.reshape(rows.shape), rows.ndim - 3


_solve_p = jax_internals.define_primitive("scanflow_solve", _refined, _batch)
