"""A linear-Gaussian chain, solved backwards: each step's shocks given the state and all later data.

The first state is known, so this gives the whole posterior as a forward Markov chain. A wide prior
does no harm, since no covariance of the prior is ever formed. Matrix axes come first, then time and
members, so that XLA vectorises over those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._ir.trees import add_up
from scanflow._ir.unrolled import is_unrolling
from scanflow._tuning import tuning
from scanflow._types import Array, PyTree

S = TypeVar("S")


class System(NamedTuple):
    """Each row is an affine function of `(shocks, state, 1)`. The shocks are standard normal."""

    transition: Array  # (d, m + d + 1, T, N): the next state
    residuals: Array  # (p, m + d + 1, T, N): each is observed to be 0, with unit noise
    start: Array  # (d, N)
    slope: Array | None = None  # (1, m + d + 1, T, N): a further cost

    @property
    def shocks(self) -> int:
        return self.transition.shape[1] - len(self.transition) - 1


class Gains(NamedTuple):
    """`shocks = feedback @ (state, 1) + spread @ z` for a standard normal `z`, and what follows."""

    feedback: Array  # (m, d + 1, ...)
    spread: Array  # (m, m, ...), triangular
    log_precisions: Array  # (m, ...)
    transition: Array  # (d, d + 1, ...)
    residuals: Array  # (p, d + 1, ...)
    slope: Array  # (1, d + 1, ...)


def product(a: Array, b: Array) -> Array:
    # The derivative of a sum of broadcasts is a reduction, which a CPU runs ten times slower.
    suits_sums = is_unrolling() or tuning().prefers_depth
    if suits_sums and 0 < len(b) <= tuning().most_unrolled:
        return add_up(a[:, k, None] * b[k] for k in range(len(b)))
    return jnp.einsum("ik...,kj...->ij...", a, b, precision="highest")


def batch_first(x: Array) -> Array:
    return jnp.moveaxis(x, (0, 1), (-2, -1))


def batch_last(x: Array) -> Array:
    return jnp.moveaxis(x, (-2, -1), (0, 1))


def turned(a: Array) -> Array:
    return a.swapaxes(0, 1)


def identity(rows: int, columns: int, like: Array, offset: int = 0) -> Array:
    eye = np.eye(rows, columns, offset, like.dtype).reshape(rows, columns, *[1] * (like.ndim - 2))
    return jnp.broadcast_to(eye, (rows, columns, *like.shape[2:]))


def applied(rows: Array, x: Array) -> Array:
    """Affine rows at the point `x`."""
    return product(rows[:, :-1], x[:, None])[:, 0] + rows[:, -1]


def shifted(rows: Array, constants: Array) -> Array:
    """Affine rows, each plus a constant. XLA fuses this, where it would run a scatter by itself."""
    return jnp.concatenate([rows[:, :-1], rows[:, -1:] + constants[:, None]], 1)


def _solve(a: Array, b: Array) -> Array:
    if len(a) == 1:
        return b / a[0, 0]
    if len(a) == 2:
        rows = [a[1, 1] * b[0] - a[0, 1] * b[1], a[0, 0] * b[1] - a[1, 0] * b[0]]
        return jnp.stack(rows) / (a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0])
    return batch_last(jnp.linalg.solve(batch_first(a), batch_first(b)))


def repeat(step: Callable, state: S, count: int) -> tuple[S, Any]:
    """`lax.scan` over `range(count)`, unrolled if that is short."""
    if count > tuning().most_unrolled:
        return lax.scan(step, state, jnp.arange(count))
    results = []
    for i in range(count):
        state, result = step(state, i)
        results.append(result)
    return state, jax.tree.map(lambda *parts: jnp.stack(parts), *results)


def square_root(gram: Array) -> Array:
    """Triangular rows whose Gram matrix is `gram`, less directions where it is not positive."""
    floor = 16 * jnp.finfo(gram.dtype).eps

    def step(rest: Array, j: Array | int) -> tuple[Array, Array]:
        is_positive = rest[j, j] > floor * jnp.abs(gram[j, j])
        is_later = (jnp.arange(len(gram)) >= j).reshape(-1, *[1] * (gram.ndim - 2))
        row = jnp.where(is_positive & is_later, rest[j], 0) * lax.rsqrt(
            jnp.where(is_positive, rest[j, j], 1)
        )
        return rest - product(row[:, None], row[None]), row

    return repeat(step, gram, len(gram))[1]


def _condition(system: System, future: Array | None) -> Gains:
    """Every step's shocks, given its state, its residuals, and the cost `future` of the next state.

    `future` holds the gradient of that cost, as affine rows. The shocks go one at a time, and each
    is put back into the rows, so that every pivot is a sum of squares, however precise the data.
    """
    m, d = system.shocks, len(system.transition)
    parts = [identity(m, m + d + 1, system.transition), system.residuals, system.transition]
    parts += [] if system.slope is None else [system.slope]
    is_last = np.arange(m + d + 1).reshape(-1, 1, 1) == m + d

    def step(parts: list[Array], j: Array | int) -> tuple[list[Array], tuple[Array, Array]]:
        shocks, residuals, transition, *slope = parts
        row = sum(product(x[None, :, j], x)[0] for x in (shocks, residuals) if len(x))
        pull = slope[0][0, j] if slope else 0
        if future is not None:
            weights = product(transition[None, :, j], future)
            row, pull = row + product(weights[:, :-1], transition)[0], pull + weights[0, -1]
        row = jnp.where(is_last, row + pull, row)
        pivot = jnp.maximum(row[j], 1)  # as it is but for rounding
        return [x - product(x[:, j, None], row[None] / pivot) for x in parts], (
            shocks[:, j] * lax.rsqrt(pivot),
            jnp.log(pivot),
        )

    parts, (spread, log_precisions) = repeat(step, parts, m)
    feedback, residuals, transition, *slope = (x[:, m:] for x in parts)
    return Gains(
        feedback,
        turned(spread),
        log_precisions,
        transition,
        residuals,
        slope[0] if slope else jnp.zeros_like(transition[:1]),
    )


class _Span(NamedTuple):
    """Some consecutive steps, given their first state and their own data."""

    transition: Array  # (d, d + 1): the mean of the state after them
    covariance: Array  # (d, d)
    cost: Array  # (d, d + 1): the gradient of the cost of their data


def _cost_before(span: _Span, future: Array) -> tuple[Array, Array]:
    """The gradient of the cost of a span and its future, and the matrix that weighs the two."""
    curvature = future[:, :-1]
    weighing = identity(len(future), len(future), future) + product(curvature, span.covariance)
    pulled = shifted(product(curvature, span.transition), future[:, -1])
    return span.cost + product(turned(span.transition[:, :-1]), _solve(weighing, pulled)), weighing


def _joined(later: _Span, earlier: _Span) -> _Span:
    cost, weighing = _cost_before(earlier, later.cost)
    mean = shifted(earlier.transition, -product(earlier.covariance, later.cost[:, -1:])[:, 0])
    matrix = later.transition[:, :-1]
    transition = shifted(product(matrix, _solve(turned(weighing), mean)), later.transition[:, -1])
    covariance = product(
        product(matrix, _solve(turned(weighing), earlier.covariance)), turned(matrix)
    )
    return _Span(transition, covariance + later.covariance, cost)


def _over_time(step: Callable, first: Array, rows: PyTree, reverse: bool = False) -> Array:
    """The value before each step of a recursion, and after the last. Time is next to last."""
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), rows)
    last, values = lax.scan(lambda x, row: (step(x, row), x), first, rows, reverse=reverse)
    parts = [last[None], values] if reverse else [values, last[None]]
    return jnp.moveaxis(jnp.concatenate(parts), 0, -2)


def _single_steps(system: System, alone: Gains) -> _Span:
    noise = product(system.transition[:, : system.shocks], alone.spread)
    cost = add_up(
        product(turned(x[:, :-1]), x) for x in (alone.feedback, alone.residuals) if len(x)
    )
    return _Span(
        alone.transition, product(noise, turned(noise)), shifted(cost, alone.slope[0, :-1])
    )


def solve(system: System) -> Gains:
    """Every step's shocks, given its state and all the data from that step on."""
    steps = _single_steps(system, _condition(system, None))
    spans = jax.tree.map(lambda x: x[:, :, 1:], steps)
    end = jnp.zeros_like(steps.cost[:, :, 0])
    if tuning().prefers_depth and steps.cost.shape[2] > 1:
        future = lax.associative_scan(_joined, spans, reverse=True, axis=2).cost
        future = jnp.concatenate([future, end[:, :, None]], 2)
    else:
        future = _over_time(lambda x, span: _cost_before(span, x)[0], end, spans, reverse=True)
    return _condition(system, future)


def states(transition: Array, start: Array) -> Array:
    """The path of an affine recursion, with the start: `(d, T + 1, N)`."""
    if not tuning().prefers_depth:
        return _over_time(lambda x, rows: applied(rows, x), start, transition)

    def compose(earlier: Array, later: Array) -> Array:
        return shifted(product(later[:, :-1], earlier), later[:, -1])

    path = applied(lax.associative_scan(compose, transition, axis=2), start[:, None])
    return jnp.concatenate([start[:, None], path], 1)


def covariances(system: System, gains: Gains) -> Array:
    """The posterior covariances of the states, with the start: `(d, d, T + 1, N)`."""
    noise = product(system.transition[:, : system.shocks], gains.spread)
    steps = gains.transition[:, :-1], product(noise, turned(noise))

    def step(covariance: Array, row: tuple[Array, Array]) -> Array:
        return product(product(row[0], covariance), turned(row[0])) + row[1]

    zero = jnp.zeros_like(steps[1][:, :, 0])
    if not tuning().prefers_depth:
        return _over_time(step, zero, steps)
    _, path = lax.associative_scan(lambda a, b: (product(b[0], a[0]), step(a[1], b)), steps, axis=2)
    return jnp.concatenate([zero[:, :, None], path], 2)


def log_evidence(system: System) -> Array:
    """The log density of the residuals, less that of their noise at 0. Its derivatives are exact.

    It is evaluated at the posterior mean, since a difference of sums of squares would cancel.
    """
    gains = solve(system)
    return -_deviance(gains, states(gains.transition, system.start)[:, :-1]).sum() / 2


def _deviance(gains: Gains, path: Array) -> Array:
    squares = add_up((applied(x, path) ** 2).sum(0) for x in (gains.feedback, gains.residuals))
    return squares + gains.log_precisions.sum(0)


def given_own_step(system: System) -> tuple[System, Array]:
    """The same chain in new shocks, which are standard normal given their own step's residuals.

    The residuals that are left read the state alone. Givens rotations find them with no
    subtraction of large numbers, however precise the data. The second result is what the change
    of shocks adds to the log evidence.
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


def scalar_filter(system: System) -> tuple[Array, Array]:
    """`log_evidence` in one pass forwards, and the filtered path: `(1, T + 1, N)`.

    A wide prior spoils no state of a single number.
    """
    system, log_jacobian = given_own_step(system)
    *shocks, factor, offset = system.transition[0]
    loadings, constants = system.residuals[:, -2], system.residuals[:, -1]
    noise = add_up(x**2 for x in shocks)
    curvature, slope = (loadings**2).sum(0), (loadings * constants).sum(0)

    def step(law: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (mean, variance), (factor, offset, noise, curvature, slope) = law, row
        kept = factor / (1 + curvature * variance)
        return (kept * (mean - variance * slope) + offset, kept * factor * variance + noise), law

    start = system.start[0], jnp.zeros_like(system.start[0])
    (last, _), (mean, variance) = lax.scan(step, start, (factor, offset, noise, curvature, slope))
    pull = (curvature * mean + slope) / (1 + curvature * variance)
    path = mean - variance * pull
    of_state = variance * pull**2 + jnp.log(1 + curvature * variance)
    deviance = ((loadings * path + constants) ** 2).sum(0) + of_state
    return log_jacobian - deviance.sum() / 2, jnp.concatenate([path, last[None]])[None]
