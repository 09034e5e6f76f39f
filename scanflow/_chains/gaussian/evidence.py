"""The log evidence of a `System`, by the recursion that suits its state and the device.

For a vector state it comes from the pass in `backward`. The factorisations are not
differentiated. By Fisher's identity, the gradient of the evidence is the posterior mean of the
gradient of the joint log density. With w = (shocks, state, 1), the residuals R w and the transition
F w, and the message M that the later data send to the next state,

    d evidence / d R = -E[R w w']
    d evidence / d F = -E[M[:, :d]' M (F w, 1) w']

which need only the posterior mean and covariance of w at each step: one more pass, forwards.

Source: Cappé, Moulines and Rydén, Inference in Hidden Markov Models (2005).
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._chains.gaussian import riccati
from scanflow._chains.gaussian.backward import Backward, backward, closed, gains, posterior_path
from scanflow._chains.gaussian.scalar import scalar_filter
from scanflow._chains.gaussian.system import (
    MOST_ROUNDING,
    System,
    batch_first,
    batch_last,
    chained,
    composed,
    given_own_step,
    in_parallel_or_in_order,
    square_root,
    states,
    times,
)
from scanflow._predication.evaluate import run_if
from scanflow._tuning import tuned, tuning
from scanflow._types import Array


def log_evidence(system: System) -> Array:
    """The log density of the residuals, less that of their unit noise at 0."""
    # A state that no later datum reads is set to 0, so that it cannot overflow.
    system = system._replace(transition=jnp.where(system.has_later_data, system.transition, 0))
    if len(system.start) == 1 and tuning().prefers_depth:
        system, log_jacobian = given_own_step(system)
        return riccati.log_evidence(system) + log_jacobian
    if len(system.start) == 1:
        return scalar_filter(system)[0]
    for _ in range(tuning().most_pairings):
        if 2 * system.shocks <= len(system.start):
            system = _in_pairs(system)
    return _log_evidence(system)


def rough_path(system: System) -> Array:
    """An approximate path of states that fits the data, with the start: `(d, T + 1, N)`."""
    if len(system.start) > 1:
        return posterior_path(system)[1]
    if tuning().prefers_depth:
        return states(riccati.solve(given_own_step(system)[0]).transition, system.start)
    return scalar_filter(system)[1]


def _in_pairs(system: System) -> System:
    """The chain taken two steps at a time, which halves the factorisations of a large state.

    The rows of a pair act on (first shocks, second shocks, first state, 1). An odd chain gets one
    more step of zeros.
    """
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
    """The log evidence, and the residuals of the message to the first state."""
    residuals = times(found.first[..., :-1], system.start.T[..., None]) + found.first[..., -1:]
    log_det = jnp.log(jnp.abs(jnp.diagonal(found.factor, 0, -2, -1))).sum()
    return -(found.unexplained.sum() + (residuals**2).sum()) / 2 - log_det, residuals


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
    """The log evidence and its gradient. Here, time and members are the leading axes."""
    m, found = system.shocks, backward(system)
    value, first_residuals = _value(system, found)
    feedback, spread = gains(found.factor)
    moves, noise = closed(batch_first(system.transition), feedback, spread)
    mean, covariance = _moments(moves, times(noise, noise.mT), system.start.T[..., None], _widened)
    mean = jnp.concatenate([mean, jnp.ones_like(mean[..., :1, :])], -2)

    rows = [closed(x, feedback, spread) for x in (batch_first(system.residuals), found.future)]
    rows.append((feedback, spread))
    # Stacked, these are the rows that `backward` factorised. So their columns for z are orthonormal
    # and orthogonal to those for the state, but for a rounding error that precise data would
    # magnify. One step of iterative refinement takes it out.
    stacked = jnp.concatenate([jnp.concatenate(x[::-1], -1) for x in rows], -2)
    gram, overlap = jnp.split(times(stacked[..., :m].mT, stacked), [m], -1)
    inverse = 2 * jnp.eye(m, dtype=gram.dtype) - gram
    error, refined = times(inverse, overlap), times(inverse, spread.mT)

    on_states = [on_state - times(on_noise, error) for on_state, on_noise in rows[:2]]
    loadings = [x[..., :-1] for x in on_states]
    # If the state's variance is tiny in one direction and large in another, rounding removes the
    # tiny one from the covariance. Rows that magnify that error use square roots instead.
    variances = jnp.diagonal(covariance, 0, -2, -1)[..., None, :]
    limit = MOST_ROUNDING / jnp.finfo(gram.dtype).eps / len(loadings)
    products = run_if(
        jnp.stack([(x**2 * variances > limit).any() for x in loadings]).any(),
        lambda: _through_roots(loadings, moves, noise),
        lambda: [times(x, covariance) for x in loadings],
    )

    def slopes(part: int) -> Array:
        """-E[R w w'] for one part of `rows`. R acts first, so that large entries cancel exactly."""
        by_state = jnp.pad(products[part], [(0, 0)] * 3 + [(0, 1)])
        by_state += times(on_states[part], mean) * mean.mT
        by_shocks = times(by_state, feedback.mT) + times(rows[part][1], refined)
        return -jnp.concatenate([by_shocks, by_state], -1)

    of_transition = times(found.messages[..., :-1].mT, slopes(1))
    of_start = -times(found.first[..., :-1].mT, first_residuals)[..., 0].T
    return value, System(batch_last(of_transition), batch_last(slopes(0)), of_start)


def _moments(moves: Array, noise: Array, start: Array, widen: Callable) -> tuple[Array, Array]:
    """The state's mean and spread before each step of a Markov chain with affine `moves`.

    A spread is a covariance or a root of one, as `noise` is. `widen(matrix, spread, noise)` gives
    the next.
    """
    first = start, jnp.zeros_like(noise[0])

    def then(join: Callable, earlier: tuple, later: tuple) -> tuple[Array, Array]:
        return join(later[0], earlier[0]), widen(later[0][..., :-1], earlier[1], later[1])

    def in_parallel() -> tuple[Array, Array]:
        rows, spreads = lax.associative_scan(partial(then, chained), (moves, noise))
        after = composed(rows, start), spreads
        return jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest[:-1]]), first, after)

    def in_order() -> tuple[Array, Array]:
        return lax.scan(lambda x, row: (then(composed, x, row), x), first, (moves, noise))[1]

    return in_parallel_or_in_order(in_parallel, in_order)


def _widened(matrix: Array, covariance: Array, noise: Array) -> Array:
    return times(times(matrix, covariance), matrix.mT) + noise


def _through_roots(loadings: list[Array], moves: Array, noise: Array) -> list[Array]:
    """Each of `loadings` times the covariance of the state, from a square root of that."""

    def widen(matrix: Array, root: Array, noise: Array) -> Array:
        return square_root(jnp.concatenate([times(matrix, root), noise], -1))

    _, roots = _moments(moves, square_root(noise), moves[0, ..., -1:], widen)
    return [times(times(x, roots), roots.mT) for x in loadings]


@_with_gradient.defjvp
def _with_gradient_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Higher derivatives come from the recursion that JAX can differentiate."""
    with tuned(favour_depth=False):
        _, change = jax.jvp(jax.value_and_grad(riccati.log_evidence), primals, tangents)
    return _with_gradient(*primals), change
