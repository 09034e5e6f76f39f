"""The Riccati recursion: the backward pass in information form, which JAX can differentiate.

`backward.backward` solves the same problem more accurately, but its factorisations have no
derivative where they lose rank. This form serves whitening and second derivatives, which need
derivatives of the gains, and a scalar state on devices where steps should run in parallel.

Call minus the log density of the data from step t on, given the state x before it, the *cost* of x.
It is quadratic, and is held by its gradient J x + h, as the affine rows [J, h]. A *span* of steps,
given its own data, takes x to a normal state with mean F x + f and covariance C, and its data have
the cost [Js, hs]. If the cost after the span is [J, h], that before it is

    [Js, hs] + F' (I + J C)^-1 [J F, J f + h].

No covariance of the prior is formed, so a wide prior does no harm. Joining spans is associative, so
the costs of all steps can take log T rounds of a parallel scan. That is done for a scalar state
only: across a long gap, I + J C is too ill-conditioned for float32. Arrays are as in `system`.

Source: Särkkä and García-Fernández, Temporal parallelization of Bayesian smoothers (2021), whose
filtering elements are these spans.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.gaussian.system import (
    System,
    applied,
    batch_first,
    batch_last,
    divided,
    identity,
    over_time,
    product,
    repeat,
    shifted,
    states,
    transposed,
)
from scanflow._ir.trees import add_up
from scanflow._tuning import tuning
from scanflow._types import Array


class Gains(NamedTuple):
    """A step's shocks given its state and some data, and the step's rows in terms of the state.

    The shocks are `feedback @ (state, 1) + spread @ z` for a standard normal `z`. The last three
    fields are the rows of a `System`, with the mean of the shocks put in.
    """

    feedback: Array  # (m, d + 1, T, N)
    spread: Array  # (m, m, T, N), triangular
    log_precisions: Array  # (m, T, N): their sum is minus the log determinant of the covariance
    transition: Array  # (d, d + 1, T, N)
    residuals: Array  # (p, d + 1, T, N)
    slope: Array  # (1, d + 1, T, N)


def _solve(a: Array, b: Array) -> Array:
    """`a^-1 @ b` for every step and member. Sizes 1 and 2 avoid a call to LAPACK."""
    if len(a) == 1:
        return divided(b, a[0, 0])
    if len(a) == 2:
        rows = [a[1, 1] * b[0] - a[0, 1] * b[1], a[0, 0] * b[1] - a[1, 0] * b[0]]
        return jnp.stack(rows) / (a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0])
    return batch_last(jnp.linalg.solve(batch_first(a), batch_first(b)))


def _condition(system: System, future: Array | None) -> Gains:
    """Every step's shocks, given its state, its residuals, and the cost `future` of the next state.

    This is Gaussian elimination. `row` is the derivative of the step's whole cost with respect to
    shock j. Setting it to zero gives that shock in terms of the later ones and the state, which is
    substituted into all the rows. So every pivot is a sum of squares, however precise the data.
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
        pivot = jnp.maximum(row[j], 1)  # the prior makes it at least 1, but for rounding
        parts = [x - product(x[:, j, None], row[None] / pivot) for x in parts]
        return parts, (shocks[:, j] * lax.rsqrt(pivot), jnp.log(pivot))

    parts, (spread, log_precisions) = repeat(step, parts, m)
    feedback, residuals, transition, *slope = (x[:, m:] for x in parts)
    linear = slope[0] if slope else jnp.zeros_like(transition[:1])
    return Gains(feedback, transposed(spread), log_precisions, transition, residuals, linear)


class _Span(NamedTuple):
    """Some consecutive steps, given their first state and their own data."""

    transition: Array  # (d, d + 1): the mean of the state after them
    covariance: Array  # (d, d)
    cost: Array  # (d, d + 1): the gradient of the cost of their data


def _cost_before(span: _Span, future: Array) -> tuple[Array, Array]:
    """The cost before a span, given that after it, and the matrix I + J C."""
    curvature = future[:, :-1]
    weighing = identity(len(future), len(future), future) + product(curvature, span.covariance)
    pulled = shifted(product(curvature, span.transition), future[:, -1])
    later = product(transposed(span.transition[:, :-1]), _solve(weighing, pulled))
    return span.cost + later, weighing


def _joined(later: _Span, earlier: _Span) -> _Span:
    """Two consecutive spans of a scalar state as one."""
    cost, weighing = _cost_before(earlier, later.cost)
    mean = shifted(earlier.transition, -(earlier.covariance * later.cost[:, -1:])[:, 0])
    factor = later.transition[:, :-1]
    kept = divided(factor, weighing)
    transition = shifted(kept * mean, later.transition[:, -1])
    return _Span(transition, kept * earlier.covariance * factor + later.covariance, cost)


def _single_steps(system: System, alone: Gains) -> _Span:
    """Each step as a span, from its gains given its own data `alone`."""
    noise = product(system.transition[:, : system.shocks], alone.spread)
    cost = add_up(
        product(transposed(x[:, :-1]), x) for x in (alone.feedback, alone.residuals) if len(x)
    )
    covariance = product(noise, transposed(noise))
    return _Span(alone.transition, covariance, shifted(cost, alone.slope[0, :-1]))


def solve(system: System) -> Gains:
    """Every step's shocks, given its state and all the data from that step on."""
    steps = _single_steps(system, _condition(system, None))
    spans = jax.tree.map(lambda x: x[:, :, 1:], steps)
    end = jnp.zeros_like(steps.cost[:, :, 0])
    if tuning().prefers_depth and len(end) == 1 and 1 < steps.cost.shape[2]:
        future = lax.associative_scan(_joined, spans, reverse=True, axis=2).cost
        future = jnp.concatenate([future, end[:, :, None]], 2)
    else:
        future = over_time(lambda x, span: _cost_before(span, x)[0], end, spans, reverse=True)
    return _condition(system, future)


def log_evidence(system: System) -> Array:
    """The log density of the residuals, less that of their noise at 0. Its derivatives are exact.

    It is evaluated at the posterior mean, since a difference of sums of squares would cancel.
    """
    gains = solve(system)
    path = states(gains.transition, system.start)[:, :-1]
    squares = add_up((applied(x, path) ** 2).sum(0) for x in (gains.feedback, gains.residuals))
    return -(squares + gains.log_precisions.sum(0)).sum() / 2
