"""The backward pass of a vector state in square roots, by one QR factorisation a step.

It stays right in float32 where `algebra` would square a poor condition number. Its gradient is the
posterior mean of the gradient of the joint density, so no factorisation is differentiated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from scanflow._ir.trees import add_up
from scanflow._marginal.gaussian import algebra
from scanflow._marginal.gaussian.algebra import System, batch_first, batch_last
from scanflow._tuning import tuning
from scanflow._types import Array


def times(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


class Backward(NamedTuple):
    """Time and members come first."""

    future: Array  # (d, m + d + 1): residuals that stand for all the data after each step
    factor: Array  # (m, m + d + 1): `factor @ (shocks, state, 1)` is standard normal
    messages: Array  # (d, d + 1): those residuals as functions of the state after each step
    first: Array  # and of the first state
    unexplained: Array

    def gains(self) -> tuple[Array, Array]:
        """The feedback and the spread of the shocks."""
        m = self.factor.shape[-2]
        eye = jnp.broadcast_to(jnp.eye(m, dtype=self.factor.dtype), (*self.factor.shape[:-1], m))
        solved = solve_triangular(
            self.factor[..., :m], jnp.concatenate([eye, -self.factor[..., m:]], -1)
        )
        return solved[..., m:], solved[..., :m]


def backward(system: System, last: Array | None = None) -> Backward:
    """`last` holds residuals of the last state, `(N, d, d + 1)`."""
    m, (d, members) = system.shocks, system.start.shape
    prior = jnp.broadcast_to(
        jnp.eye(m, m + d + 1, dtype=system.start.dtype), (members, m, m + d + 1)
    )

    is_constant = (jnp.arange(m + d + 1) == m + d).astype(prior.dtype)

    def step(message: Array, rows: tuple[Array, Array]) -> tuple[Array, tuple]:
        future = times(message[..., :d], rows[0]) + message[..., -1:] * is_constant
        # The heaviest rows go first, which keeps Householder's method accurate for the light ones.
        r = jnp.linalg.qr(jnp.concatenate([rows[1], future, prior], -2), mode="r")
        return r[:, m : m + d, m:], (future, r[:, :m], message, r[:, -1, -1])

    end = jnp.zeros((members, d, d + 1), system.start.dtype) if last is None else last
    rows = batch_first(system.transition), batch_first(system.residuals)
    first, (future, factor, messages, unexplained) = lax.scan(step, end, rows, reverse=True)
    return Backward(future, factor, messages, first, unexplained)


def log_evidence(system: System) -> Array:
    """As `algebra.log_evidence`, by the form that suits the state and the device."""
    if tuning().prefers_depth:
        system, log_jacobian = algebra.given_own_step(system)
        return algebra.log_evidence(system) + log_jacobian
    if len(system.start) == 1:
        return algebra.scalar_filter(system)[0]
    for _ in range(tuning().most_pairings):
        if 2 * system.shocks <= len(system.start):
            system = _in_pairs(system)
    return _log_evidence(system)


def rough_path(system: System) -> Array:
    """States that fit the data, with the start: `(d, T + 1, N)`. The forms are as above."""
    if tuning().prefers_depth:
        transition = algebra.solve(algebra.given_own_step(system)[0]).transition
    elif len(system.start) == 1:
        return algebra.scalar_filter(system)[1]
    else:
        rows, m = batch_first(system.transition), system.shocks
        transition = batch_last(times(rows[..., :m], backward(system).gains()[0]) + rows[..., m:])
    return algebra.states(transition, system.start)


def _in_pairs(system: System) -> System:
    """The chain taken two steps at a time, which halves the factorisations of a large state."""
    m, d = system.shocks, len(system.start)

    def halves(rows: Array) -> Array:
        rows = batch_first(rows)
        rows = jnp.pad(rows, [(0, len(rows) % 2), (0, 0), (0, 0), (0, 0)])
        return rows.reshape(-1, 2, *rows.shape[1:]).swapaxes(0, 1)

    (move, next_move), (residuals, next_residuals) = map(halves, system[:2])

    def earlier(rows: Array) -> Array:
        return jnp.concatenate([rows[..., :m], jnp.zeros_like(rows[..., :m]), rows[..., m:]], -1)

    def later(rows: Array) -> Array:
        moved = times(rows[..., m:-1], move)
        parts = [moved[..., :m], rows[..., :m], moved[..., m:-1], moved[..., -1:] + rows[..., -1:]]
        return jnp.concatenate(parts, -1)

    moves, observed = jnp.split(later(jnp.concatenate([next_move, next_residuals], -2)), [d], -2)
    both = jnp.concatenate([earlier(residuals), observed], -2)
    return System(batch_last(moves), batch_last(both), system.start)


def _value(system: System, found: Backward) -> tuple[Array, Array]:
    residuals = times(found.first[..., :-1], system.start.T[..., None]) + found.first[..., -1:]
    log_det = jnp.log(jnp.abs(jnp.diagonal(found.factor, 0, -2, -1))).sum()
    return -((found.unexplained**2).sum() + (residuals**2).sum()) / 2 - log_det, residuals


@jax.custom_jvp
def _log_evidence(system: System) -> Array:
    return _value(system, backward(system))[0]


@_log_evidence.defjvp
def _log_evidence_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, gradient = _with_gradient(*primals)
    pairs = zip(gradient[:3], tangents[0][:3], strict=True)
    return value, sum((slope * tangent).sum() for slope, tangent in pairs)  # type: ignore[return-value]


@jax.custom_jvp
def _with_gradient(system: System) -> tuple[Array, System]:
    m, found = system.shocks, backward(system)
    value, first_residuals = _value(system, found)
    feedback, spread = found.gains()
    transition = batch_first(system.transition)

    def closed(rows: Array) -> tuple[Array, Array]:
        """Rows as functions of `(state, 1)` and of the noise that remains in the shocks."""
        return times(rows[..., :m], feedback) + rows[..., m:], times(rows[..., :m], spread)

    def step(moments: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple, tuple]:
        matrix = row[0][..., :-1]
        covariance = times(times(matrix, moments[1]), matrix.mT) + row[1]
        return (times(matrix, moments[0]) + row[0][..., -1:], covariance), moments

    moves, noise = closed(transition)
    start = system.start.T[..., None], jnp.zeros_like(moves[0, ..., :-1])
    _, (mean, covariance) = lax.scan(step, start, (moves, times(noise, noise.mT)))
    mean = jnp.concatenate([mean, jnp.ones_like(mean[..., :1, :])], -2)

    rows = closed(batch_first(system.residuals)), closed(found.future), (feedback, spread)
    # The columns for the noise are orthonormal, and orthogonal to those for the state, but for a
    # rounding error that precise data would magnify. One step of refinement takes it out.
    gram, overlap = (add_up(times(x[1].mT, x[part]) for x in rows) for part in (1, 0))
    inverse = 2 * jnp.eye(m, dtype=gram.dtype) - gram
    error, refined = times(inverse, overlap), times(inverse, spread.mT)

    def slopes(part: int) -> Array:
        """Minus the mean of `rows @ w @ w.T`. The rows act first, so that they cancel exactly."""
        on_state, on_noise = rows[part]
        on_state -= times(on_noise, error)
        on_covariance = jnp.pad(times(on_state[..., :-1], covariance), [(0, 0)] * 3 + [(0, 1)])
        by_state = on_covariance + times(on_state, mean) * mean.mT
        by_shocks = times(by_state, feedback.mT) + times(on_noise, refined)
        return -jnp.concatenate([by_shocks, by_state], -1)

    of_transition = times(found.messages[..., :-1].mT, slopes(1))
    of_start = -times(found.first[..., :-1].mT, first_residuals)[..., 0].T
    return value, System(batch_last(of_transition), batch_last(slopes(0)), of_start)


@_with_gradient.defjvp
def _with_gradient_jvp(primals: tuple, tangents: tuple) -> tuple:
    _, change = jax.jvp(jax.value_and_grad(algebra.log_evidence), primals, tangents)
    return _with_gradient(*primals), change
