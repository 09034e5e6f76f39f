"""Filtering a chain's deviations from a path near the data, so that a high level does not cancel.

For any fixed path `p`, the deviations `x - p` are a chain with the same coefficients and the same
likelihood. Only the constants change: from `c` to `A p[t] + c - p[t + 1]` in the transition, and
from `h - y` to `H p[t] + h - y` in the residuals. With `p` from a first, rough filter these are as
small as the noise. They are differences of large numbers, so they are computed with twice the
working precision, by splitting each number into parts whose products and sums are exact.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from scanflow._marginal.gaussian import algebra
from scanflow._marginal.gaussian.algebra import System
from scanflow._predication.gates import reuse
from scanflow._tuning import tuning
from scanflow._types import Array, Mask


class Centre(NamedTuple):
    """A path, and the constants of the deviations from it. None of them has derivatives."""

    path: Array  # (d, T + 1, N)
    moves: Array  # (d, T, N)
    misses: Array  # (p, T, N), before they are scaled to unit noise


def is_high(system: System) -> Mask:
    """Whether rounding the levels would move a residual by more than a trace of its noise."""
    state = system.residuals[:, system.shocks : -1] * system.start[:, None]
    limit = tuning().largest_rounding / jnp.finfo(state.dtype).eps
    return (jnp.abs(system.residuals[:, -1]) > limit).any() | (jnp.abs(state) > limit).any()


def around(path: Array, transition: Array, signals: Array, data: Array) -> Centre:
    path = jnp.where(jnp.isfinite(path), path, 0)
    before = path[:, :-1]
    return Centre(path, _exactly(transition, before, path[:, 1:]), _exactly(signals, before, data))


def around_zero(transition: Array, signals: Array, data: Array) -> Centre:
    size, _, length, members = transition.shape
    path = jnp.zeros((size, length + 1, members), transition.dtype)
    return Centre(path, transition[:, -1], signals[:, -1] - data)


def at_path(rows: Array, path: Array) -> Array:
    """Affine rows at each step's state on the path, with no shocks."""
    return algebra.applied(rows[:, -len(path) - 1 :], path[:, :-1])


def with_constants(rows: Array, constants: Array) -> Array:
    return jnp.concatenate([rows[:, :-1], constants[:, None]], 1)


def of_deviations(rows: Array, path: Array, exact: Array, target: Array | float = 0.0) -> Array:
    """The `Centre`'s constants for `rows` less `target`, with their derivatives."""
    return reuse(exact, at_path(rows, path) - target)


def _exactly(rows: Array, state: Array, target: Array) -> Array:
    """`rows` at `state`, less `target`, with an error that is relative to the result."""
    slopes, kind = rows[:, -len(state) - 1 : -1], jnp.finfo(rows.dtype)
    # A product of two numbers with half the digits is exact.
    slope_head, state_head = (
        lax.reduce_precision(x, kind.nexp, (kind.nmant - 1) // 2) for x in (slopes, state)
    )
    tails = slope_head * (state - state_head) + (slopes - slope_head) * state
    terms = jnp.concatenate([slope_head * state_head, rows[:, -1:], -target[:, None]], 1)
    # Adding a larger number rounds all the terms to one grid, on which their sum is exact.
    larger = 4 * jnp.abs(terms).sum(1, keepdims=True)
    on_grid = (terms + larger) - larger
    return on_grid.sum(1) + ((terms - on_grid).sum(1) + tails.sum(1))
