"""The backward pass in square-root information form, step by step or in parallel over time.

The data after a step are summarised by a *message*: d residuals of the next state. Each step stacks
its own residuals, that message through its transition, and the prior of its shocks, and factorises
those rows over (shocks, state, 1):

              shocks  state  1
    Q' rows = [ S1     S2    s ]    m rows: the shocks given the state, S (e, x, 1) ~ N(0, I)
              [ 0      M     g ]    d rows: the message to the step before
              [ 0      0     u ]    what no path explains

The first m rows give the posterior as a Markov chain that runs forwards, from which
`posterior_path` draws.

Given their own data, some consecutive steps act like one step with d shocks, a *span*. The same
factorisation joins two spans, so a parallel scan finds all the messages in log T rounds.

Sources: Bierman, Factorization Methods for Discrete Sequential Estimation (1977), on the
square-root information filter; Yaghoobi, Corenflos, Hassan and Särkkä, Parallel square-root
statistical linear regression for inference in nonlinear state space models (2022).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from scanflow._chains.gaussian.system import (
    System,
    applied,
    batch_first,
    batch_last,
    chained,
    composed,
    in_parallel_or_in_order,
    product,
    shifted,
    square_root,
    states,
    times,
)
from scanflow._ir.lapack import in_batches, is_on_one_cpu, most_at_once
from scanflow._tuning import tuning
from scanflow._types import Array


class Backward(NamedTuple):
    """The backward pass. The first three fields have the leading axes `(T, N)`."""

    future: Array  # (d, m + d + 1): the message to the next state, through the transition
    factor: Array  # (m, m + d + 1): the rows [S1, S2, s]
    messages: Array  # (d, d + 1): the message to the next state
    first: Array  # (N, d, d + 1): the message to the first state
    unexplained: Array  # (N,): the sum of the squares of u


def gains(factor: Array) -> tuple[Array, Array]:
    """In the posterior, the shocks are `feedback @ (state, 1) + spread @ z`, for standard z."""
    m = factor.shape[-2]
    eye = jnp.broadcast_to(jnp.eye(m, dtype=factor.dtype), (*factor.shape[:-1], m))
    operands = factor[..., :m], jnp.concatenate([eye, -factor[..., m:]], -1)
    if m > tuning().most_unrolled:
        most = most_at_once(operands, is_solve=True) if is_on_one_cpu() else None
        solved = in_batches(solve_triangular, operands, most)
    else:
        found: dict[int, Array] = {}
        for i in reversed(range(m)):
            later = sum(factor[..., i, j, None] * row for j, row in found.items())
            found[i] = (operands[1][..., i, :] - later) / factor[..., i, i, None]
        solved = jnp.stack([found[i] for i in range(m)], -2)
    return solved[..., m:], solved[..., :m]


def closed(rows: Array, feedback: Array, spread: Array) -> tuple[Array, Array]:
    """Substitute the `gains` for the shocks, which gives rows over `(state, 1)` and over z."""
    on_shocks, on_state = jnp.split(rows, [spread.shape[-1]], -1)
    return times(on_shocks, feedback) + on_state, times(on_shocks, spread)


def backward(system: System, last: Array | None = None) -> Backward:
    """`last`, of shape `(N, d, d + 1)`, is a message to the last state from after the loop."""
    d, members = system.start.shape
    end = jnp.zeros((members, d, d + 1), system.start.dtype) if last is None else last
    rows = batch_first(system.transition), batch_first(system.residuals)

    def finished(r: Array, messages: Array, first: Array, unexplained: Array) -> Backward:
        return Backward(composed(messages, rows[0]), _parts(r, d)[0], messages, first, unexplained)

    def in_order() -> Backward:
        def step(message: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            r = _factorised(*row, message)
            return _parts(r, d)[1], r

        # The loop stacks one array, since XLA is quicker with a body of few operations.
        first, r = lax.scan(step, end, rows, reverse=True)
        _, messages, unexplained = _parts(r, d)
        return finished(r, jnp.concatenate([messages[1:], end[None]]), first, unexplained.sum(0))

    def in_parallel() -> Backward:
        nothing = jnp.zeros((len(rows[0]) - 1, *end.shape), end.dtype)
        steps = _span(*rows, jnp.concatenate([nothing, end[None]]))
        spans = lax.associative_scan(_joined, steps, reverse=True)
        messages = jnp.concatenate([spans.message[1:], end[None]])
        # If a message has low rank, the QR factorisation divides the constant between it and u
        # arbitrarily. So both must come from the same factorisation, that of the span.
        r = _factorised(*rows, messages)
        return finished(r, messages, spans.message[0], spans.unexplained[0])

    return in_parallel_or_in_order(in_parallel, in_order)


def _factorised(transition: Array, residuals: Array, message: Array) -> Array:
    """The triangular factor of one step's stacked rows, with any leading axes."""
    *batch, d, columns = transition.shape
    m = columns - d - 1
    prior = jnp.broadcast_to(jnp.eye(m, columns, dtype=message.dtype), (*batch, m, columns))
    future = composed(message, transition)
    # The heaviest rows go first, which keeps Householder's method accurate for the light ones.
    return jnp.linalg.qr(jnp.concatenate([residuals, future, prior], -2), mode="r")


def _parts(r: Array, d: int) -> tuple[Array, Array, Array]:
    """Split a triangular factor into its rows for the shocks, its message and the square of u."""
    return r[..., : -d - 1, :], r[..., -d - 1 : -1, -d - 1 :], r[..., -1, -1] ** 2


class _Span(NamedTuple):
    """Some consecutive steps, given their first state and their own data."""

    noise: Array  # (d, d): a root of the covariance of the state after them
    transition: Array  # (d, d + 1): its mean
    message: Array  # (d, d + 1)
    unexplained: Array


def _span(transition: Array, residuals: Array, message: Array) -> _Span:
    """A step as a span, with a message to its next state among its data."""
    factor, *own = _parts(_factorised(transition, residuals, message), message.shape[-2])
    moves, noise = closed(transition, *gains(factor))
    return _Span(square_root(noise), moves, *own)


def _joined(later: _Span, earlier: _Span) -> _Span:
    # The row of zeros gives the factorisation as many rows as columns.
    widths = [(0, 0), (0, 0), (0, 1), (earlier.noise.shape[-1], 0)]
    rows = jnp.concatenate([earlier.noise, earlier.transition], -1)
    first = _span(rows, jnp.pad(earlier.message, widths), later.message)
    noise = jnp.concatenate([times(later.transition[..., :-1], first.noise), later.noise], -1)
    return _Span(
        square_root(noise),
        chained(later.transition, first.transition),
        first.message,
        earlier.unexplained + first.unexplained + later.unexplained,
    )


def posterior_path(
    system: System, last: Array | None = None, noise: Array | None = None
) -> tuple[Array, Array]:
    """The shocks `(m, T, N)` and states `(d, T + 1, N)` of a draw; without noise, their means.

    `noise` is standard normal, with the shape `(m, 1, T, N)`.
    """
    feedback, spread = map(batch_last, gains(backward(system, last).factor))
    if noise is not None:
        feedback = shifted(feedback, product(spread, noise)[:, 0])
    on_shocks, on_state = jnp.split(system.transition, [system.shocks], 1)
    path = states(product(on_shocks, feedback) + on_state, system.start)
    return applied(feedback, path[:, :-1]), path
