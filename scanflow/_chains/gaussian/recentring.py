"""Filtering a chain's deviations from a path near the data, so that a high level does not cancel.

For any fixed path r, the deviations x - r are a chain with the same coefficients and the same
likelihood. In the notation of `system`, only the constants change: from c to A r[t] + c - r[t + 1]
in the transition, and from h - y to H r[t] + h - y in the residuals. With r from a first, rough
filter these are as small as the noise. They are differences of large numbers, so they are computed
with twice the working precision, by splitting each number into parts whose products and sums are
exact.

Sources: Dekker, A floating-point technique for extending the available precision (1971), for the
products; Rump, Ogita and Oishi, Accurate floating-point summation (2008), for the sums.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._chains.gaussian.evidence import rough_path
from scanflow._chains.gaussian.system import System, applied, shifted
from scanflow._predication.evaluate import run_if
from scanflow._predication.gates import reuse
from scanflow._tuning import Tuning, tuning
from scanflow._types import Array


def deviations(
    transition: Array, signals: Array, data: Array, noise: Array, start: Array
) -> tuple[Array, Array, Array]:
    """A path `(d, T + 1, N)`, and the transition and `signals - data` of the deviations from it.

    The path is zero unless the level is high against `noise`, the spread of each reading.
    """
    *fixed, noise, start = lax.stop_gradient((transition, signals, data, noise, start))
    of_state = jnp.abs(_slopes(fixed[1], start) * start[:, None]).sum(1)
    rounding = (jnp.abs(fixed[1][:, -1] - fixed[2]) + of_state) * jnp.finfo(start.dtype).eps
    path, moves, misses = run_if(
        (rounding > tuning().largest_rounding * noise).any(),
        lambda: _near_the_data(*fixed, noise, start, tuning()),
        lambda: _at_zero(*fixed),
    )
    moves = reuse(moves, _at(transition, path))
    misses = reuse(misses, _at(signals, path) - data)
    return path, _with_constants(transition, moves), _with_constants(signals, misses)


def on_path(rows: Array, path: Array) -> Array:
    """Affine rows over the shocks and the state, as rows over the shocks and the deviations."""
    return _with_constants(rows, _at(rows, path))


def _slopes(rows: Array, state: Array) -> Array:
    return rows[:, -len(state) - 1 : -1]


def _at(rows: Array, path: Array) -> Array:
    return applied(rows[:, -len(path) - 1 :], path[:, :-1])


def _with_constants(rows: Array, constants: Array) -> Array:
    return jnp.concatenate([rows[:, :-1], constants[:, None]], 1)


def _at_zero(transition: Array, signals: Array, data: Array) -> tuple[Array, Array, Array]:
    size, _, length, members = transition.shape
    path = jnp.zeros((size, length + 1, members), transition.dtype)
    return path, transition[:, -1], signals[:, -1] - data


@partial(jax.jit, static_argnums=5)  # a model is traced several times, and this only once
def _near_the_data(
    transition: Array, signals: Array, data: Array, noise: Array, start: Array, _: Tuning
) -> tuple[Array, Array, Array]:
    residuals = shifted(signals, -data) / noise[:, None]
    path = rough_path(System(transition, residuals, start))
    path = jnp.where(jnp.isfinite(path), path, 0)
    before, after = path[:, :-1], path[:, 1:]
    return path, _exactly(transition, before, after), _exactly(signals, before, data)


def _exactly(rows: Array, state: Array, target: Array) -> Array:
    """`rows` at `state`, minus `target`, with a rounding error proportional to the result."""
    slopes, kind = _slopes(rows, state), jnp.finfo(rows.dtype)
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
