"""A linear-Gaussian state-space model, in the one form on which every recursion here works.

Step t has a state x[t] with d coordinates, m standard normal *shocks* e[t], and p observed
coordinates. In the usual notation

    x[t + 1] = B e[t] + A x[t] + c
    y[t]     = G e[t] + H x[t] + h + noise with covariance L L'

where every coefficient may differ between steps, and the first state is the loop's `init`, which
is known: if it is sampled before the loop, NUTS keeps it. A wide scale at the first step is how a
model puts a prior on the start and has that integrated out too.

A `System` holds these equations as *affine rows*: matrices that act on the vector (e, x, 1). The
transition is [B, A, c]. The residuals are L^-1 [G, H, h - y], and each of them is observed to be 0
with unit noise. A dead site has rows of zeros, which say nothing.

The matrix axes come first, followed by T steps and N independent members, so that XLA vectorises
over those two. The recursions on a `System` are:

    square_root   the filter, accurate in float32, which answers all queries
    backward      the backward pass, as accurate, in order or in parallel over time
    scalar        the filter for a state with one coordinate
    riccati       the backward pass where it must be differentiated
    evidence      the choice among those for the log density, and its gradient
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._ir.trees import add_up
from scanflow._ir.unrolled import is_unrolling
from scanflow._predication.evaluate import run_if
from scanflow._tuning import tuning
from scanflow._types import Array, PyTree

S = TypeVar("S")
MOST_ROUNDING = 1e-4  # the relative error at which a faster form gives way to a more accurate one


class System(NamedTuple):
    transition: Array  # (d, m + d + 1, T, N)
    residuals: Array  # (p, m + d + 1, T, N)
    start: Array  # (d, N)
    # For whitening, (1, m + d + 1, T, N): a linear term to subtract from the log density.
    slope: Array | None = None

    @property
    def shocks(self) -> int:
        return self.transition.shape[1] - len(self.transition) - 1

    @property
    def has_data(self) -> Array:
        return (self.residuals != 0).any((0, 1))

    @property
    def has_later_data(self) -> Array:
        steps = jnp.arange(self.residuals.shape[2])[:, None]
        return steps < jnp.where(self.has_data, steps, 0).max(0)


def product(a: Array, b: Array) -> Array:
    """`a @ b` on the first two axes, for every step and member."""
    # The derivative of a sum of broadcasts is a reduction, which a CPU runs ten times slower.
    suits_sums = is_unrolling() or tuning().prefers_depth
    if suits_sums and 0 < len(b) <= tuning().most_unrolled:
        return add_up(a[:, k, None] * b[k] for k in range(len(b)))
    return jnp.einsum("ik...,kj...->ij...", a, b, precision="highest")


def batch_first(x: Array) -> Array:
    """From `(rows, columns, T, N)` to `(T, N, rows, columns)`, as `jnp.linalg` wants."""
    return jnp.moveaxis(x, (0, 1), (-2, -1))


def batch_last(x: Array) -> Array:
    return jnp.moveaxis(x, (-2, -1), (0, 1))


def transposed(a: Array) -> Array:
    return a.swapaxes(0, 1)


def identity(rows: int, columns: int, like: Array, offset: int = 0) -> Array:
    eye = np.eye(rows, columns, offset, like.dtype).reshape(rows, columns, *[1] * (like.ndim - 2))
    return jnp.broadcast_to(eye, (rows, columns, *like.shape[2:]))


@jax.custom_jvp
def divided(x: Array, y: Array) -> Array:
    """`x / y`, with a derivative that does not square `y`. An infinite `y` gives NaN."""
    return x / jnp.where(y < np.inf, y, np.nan)


@divided.defjvp
def _divided_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    quotient = divided(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def applied(rows: Array, x: Array) -> Array:
    """Affine rows at the point `x`."""
    return product(rows[:, :-1], x[:, None])[:, 0] + rows[:, -1]


def shifted(rows: Array, constants: Array) -> Array:
    """Affine rows, each plus a constant. XLA fuses this, where it would run a scatter by itself."""
    return jnp.concatenate([rows[:, :-1], rows[:, -1:] + constants[:, None]], 1)


def times(a: Array, b: Array) -> Array:
    """`a @ b` on the last two axes, in full precision on any device. Short sums are fused."""
    if 0 < a.shape[-1] <= tuning().most_unrolled and min(a.ndim, b.ndim) > 1:
        return add_up(a[..., k, None] * b[..., k, None, :] for k in range(a.shape[-1]))
    return jnp.matmul(a, b, precision="highest")


def composed(later: Array, earlier: Array) -> Array:
    """The affine rows `later` at the value of the affine rows `earlier`, on the last two axes."""
    is_constant = np.eye(earlier.shape[-1], dtype=earlier.dtype)[-1]
    return times(later[..., :-1], earlier) + later[..., -1:] * is_constant


def chained(later: Array, earlier: Array) -> Array:
    """`composed` for the transitions of two runs of steps, or NaN if their product cancels badly.

    Across a gap of n steps, the lags of a trend have entries near n, whose products of n^2 cancel
    to 2 n. The diagonal shows that whatever the units of the state's coordinates are.
    """
    terms = jnp.abs(later[..., :-1] * earlier[..., :-1].mT).sum(-1).max(-1)
    is_lost = (terms * jnp.finfo(terms.dtype).eps > MOST_ROUNDING) & (later.shape[-2] > 1)
    return jnp.where(is_lost[..., None, None], jnp.nan, composed(later, earlier))


def square_root(root: Array) -> Array:
    """A square matrix with the same `root @ root.T`, on the last two axes."""
    missing = root.shape[-2] - root.shape[-1]
    if missing >= 0:
        return jnp.pad(root, [(0, 0)] * (root.ndim - 1) + [(0, missing)])
    return jnp.linalg.qr(root.mT, mode="r").mT


def in_parallel_or_in_order(in_parallel: Callable[[], S], in_order: Callable[[], S]) -> S:
    """Run the parallel or the sequential form of a recursion, whichever suits the device.

    A parallel scan multiplies many steps' transitions, which can overflow or cancel where single
    steps do not. Its result is then not finite, and the steps run in order after all.
    """
    if not tuning().prefers_depth:
        return in_order()
    found = in_parallel()
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(found)]).all()
    return run_if(~is_finite, in_order, lambda: found)


def repeat(step: Callable, state: S, count: int) -> tuple[S, Any]:
    """`lax.scan` over `range(count)`, unrolled if that is short."""
    if count > tuning().most_unrolled:
        return lax.scan(step, state, jnp.arange(count))
    results = []
    for i in range(count):
        state, result = step(state, i)
        results.append(result)
    return state, jax.tree.map(lambda *parts: jnp.stack(parts), *results)


def cholesky_rows(gram: Array) -> Array:
    """An upper triangular R with R'R = `gram`. A pivot that is not positive gives a row of 0."""
    floor = 16 * jnp.finfo(gram.dtype).eps

    def step(rest: Array, j: Array | int) -> tuple[Array, Array]:
        is_positive = rest[j, j] > floor * jnp.abs(gram[j, j])
        is_later = (jnp.arange(len(gram)) >= j).reshape(-1, *[1] * (gram.ndim - 2))
        pivot = jnp.where(is_positive, rest[j, j], 1)
        row = jnp.where(is_positive & is_later, rest[j], 0) * lax.rsqrt(pivot)
        return rest - product(row[:, None], row[None]), row

    return repeat(step, gram, len(gram))[1]


def over_time(step: Callable, first: Array, rows: PyTree, reverse: bool = False) -> Array:
    """The value before each step of a recursion, and after the last. Time is next to last."""
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), rows)
    last, values = lax.scan(lambda x, row: (step(x, row), x), first, rows, reverse=reverse)
    parts = [last[None], values] if reverse else [values, last[None]]
    return jnp.moveaxis(jnp.concatenate(parts), 0, -2)


def states(transition: Array, start: Array) -> Array:
    """The path of x[t + 1] = transition[t] @ (x[t], 1), with the start: `(d, T + 1, N)`."""

    def compose(earlier: Array, later: Array) -> Array:
        return batch_last(chained(batch_first(later), batch_first(earlier)))

    def in_parallel() -> Array:
        path = applied(lax.associative_scan(compose, transition, axis=2), start[:, None])
        return jnp.concatenate([start[:, None], path], 1)

    def in_order() -> Array:
        return over_time(lambda x, rows: applied(rows, x), start, transition)

    return in_parallel_or_in_order(in_parallel, in_order)


def given_own_step(system: System) -> tuple[System, Array]:
    """The same chain in new shocks, which are standard normal given their own step's residuals.

    The prior of shock j is one more residual, the unit row. Givens rotations fold the other
    residuals into it until they no longer read that shock, and the row that results defines the new
    shock. No large numbers are subtracted, however precise the data. The residuals that are left
    read the state alone. The second result is the log Jacobian, which the evidence must add.
    The system must have no `slope`.
    """
    columns = np.arange(system.transition.shape[1]).reshape(-1, 1, 1)

    def eliminate(rows: tuple[Array, Array], j: Array | int) -> tuple[tuple, Array]:
        transition, residuals = rows
        unit = jnp.broadcast_to(columns == j, residuals.shape[1:]).astype(residuals.dtype)

        def rotate(pivot: Array, i: Array | int) -> tuple[Array, Array]:
            row = residuals[i]
            inverse = lax.rsqrt(pivot[j] ** 2 + row[j] ** 2)
            cosine, sine = pivot[j] * inverse, row[j] * inverse
            rest = jnp.where(columns == j, 0, cosine * row - sine * pivot)
            return cosine * pivot + sine * row, rest

        pivot, residuals = repeat(rotate, unit, len(residuals))
        loadings = transition[:, j, None] / pivot[j]
        transition = jnp.where(columns == j, loadings, transition - loadings * pivot)
        return (transition, residuals), jnp.log(pivot[j])

    (transition, residuals), log_pivots = repeat(eliminate, system[:2], system.shocks)
    return System(transition, residuals, system.start), -log_pivots.sum()
