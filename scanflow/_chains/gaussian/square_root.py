"""The square-root Kalman filter and smoother, from which every query is answered.

No covariance or information matrix is formed, since that would square a condition number, and in
float32 a wide prior beside precise data would then lose all accuracy.

A normal distribution is a mean and a root, with covariance `root @ root.T`. To observe a
residual whose row has the slopes r, let a = root' r. The root is given one more column for the unit
noise, and is reflected until (a, 1) lies along a single column. That column is now known, and is
dropped. The reflections pivot on the largest entry, so a direction 10^6 times as wide as another
spoils neither.

The smoother joins this filter with the messages of the pass in `backward`.

Sources: Bierman, Factorization Methods for Discrete Sequential Estimation (1977), on Potter's
update; Fraser and Potter, The optimum linear smoother as a combination of two optimum linear
filters (1969).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from scanflow._chains.gaussian.backward import backward, posterior_path
from scanflow._chains.gaussian.scalar import scalar_filter
from scanflow._chains.gaussian.system import (
    System,
    applied,
    batch_first,
    identity,
    over_time,
    product,
    times,
)
from scanflow._chains.queries import Filter, at_every_step, forward
from scanflow._types import Array, Key


class Normal(NamedTuple):
    mean: Array  # (n,)
    root: Array  # (n, k)

    def of(self, rows: Array) -> "Normal":
        """The distribution of some affine rows of this variable."""
        return Normal(times(rows[:, :-1], self.mean) + rows[:, -1], times(rows[:, :-1], self.root))


def _root(square: Array) -> Array:
    """The square root, with a derivative of 0 at 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _reflected(root: Array, row: Array) -> tuple[Array, Array]:
    """`root` times the Householder reflection that puts `row` along one axis, and that axis."""
    pivot, norm = jnp.argmax(jnp.abs(row)), _root((row**2).sum())
    mirror = row.at[pivot].add(jnp.sign(row[pivot]) * norm) / jnp.where(norm > 0, norm, 1)
    half_square = jnp.maximum(jnp.abs(mirror[pivot]), 1)  # of the mirror's length
    return root - jnp.outer(times(root, mirror), mirror) / half_square, pivot


def _observe(normal: Normal, row: Array) -> tuple[Normal, Array]:
    """The distribution given one residual, and its log density less that of unit noise at 0."""
    (residual,), (loading,) = normal.of(row[None])
    loading = jnp.append(loading, 1)
    variance = (loading**2).sum()
    columns, pivot = _reflected(jnp.pad(normal.root, [(0, 0), (0, 1)]), loading)
    root = columns.at[:, pivot].set(columns[:, -1])[:, :-1]
    gain = times(normal.root, loading[:-1] / variance)
    mean = normal.mean - gain * residual
    # That subtraction cancels if the prediction was far from the datum. The new residual is known
    # to be residual / variance, so the coordinate that moves most is solved from that.
    shares = gain * row[:-1]
    is_solved = (jnp.arange(len(gain)) == jnp.argmax(shares)) & (shares > 0.5)
    rest = jnp.where(is_solved, 0, row[:-1] * mean).sum() + row[-1]
    solved = (residual / variance - rest) / jnp.where(is_solved, row[:-1], 1)
    mean = jnp.where(is_solved, solved, mean)
    return Normal(mean, root), -(residual**2 / variance + jnp.log(variance)) / 2


def _as_square(root: Array, count: int) -> tuple[Array, Array]:
    """Reflect a wide root until its first `count` rows lie in as many columns, by pivoted LQ.

    The results are those columns, and what is left in the others.
    """

    def step(rest: Array, _: None) -> tuple[Array, Array]:
        widest = jnp.argmax((rest[:count] ** 2).sum(1))
        columns, pivot = _reflected(rest, rest[widest])
        return columns.at[:, pivot].set(0).at[widest].set(0), columns[:, pivot]

    rest, columns = lax.scan(step, root, length=count)
    return columns.T, rest


def _cholesky(root: Array) -> Array:
    """The Cholesky factor of `root @ root.T`, by Gram-Schmidt on the rows of `root`.

    A coordinate that those before it determine, but for rounding, gets a column of zeros.
    """
    floor = 64 * jnp.finfo(root.dtype).eps * _root((root**2).sum(1))

    def step(rest: Array, j: Array) -> tuple[Array, Array]:
        norm = _root((rest[j] ** 2).sum())
        is_known = norm <= floor[j]
        direction = jnp.where(is_known, 0, rest[j]) / jnp.where(is_known, 1, norm)
        column = times(rest, direction) * (jnp.arange(len(root)) >= j)
        return rest - jnp.outer(column, direction), column

    return lax.scan(step, root, jnp.arange(len(root)))[1].T


def _is_lost(system: System) -> Array:
    """Where a state has grown so much in a gap that rounding hides its narrow directions: `(T, N)`.

    The trace of the product of the gap's transitions shows that in any units, and is at most d
    unless the chain is explosive.
    """
    matrices = lax.stop_gradient(system.transition[:, system.shocks : -1])
    eye = identity(len(matrices), len(matrices), matrices[:, :, 0])

    def step(growth: Array, row: tuple[Array, Array]) -> Array:
        return jnp.where(row[0], eye, product(row[1], growth))

    traces = jnp.trace(over_time(step, eye, (system.has_data, matrices)))[1:]
    return (jnp.abs(traces) * jnp.finfo(traces.dtype).eps > 0.1) & system.has_later_data


class KalmanFilter(Filter):
    """A belief is a `Normal` of a step's (shocks, state).

    Args:
        values: The chain's sites as affine rows, `(m, m + d + 1, T, N)`.
        replicates: New draws of the observations as affine rows, with their noise in the constant.
        constants: `(p, T, N)`: the log density of each observation's noise at 0.
    """

    def __init__(self, system: System, values: Array, replicates: Array, constants: Array) -> None:
        self._system, self._values = system, values
        self._last: Array | None = None  # as in `backward`
        self.noise_shape = (system.shocks, 1, *values.shape[2:])
        self.steps = batch_first(system.transition), batch_first(values)
        residuals = system.residuals
        if len(system.start) > 1:
            residuals = jnp.where(_is_lost(system), jnp.nan, residuals)
        rows = batch_first(residuals), batch_first(replicates)
        self.observations = (*rows, jnp.moveaxis(constants, 0, -1))

    def fix_last_state(self, z: Array) -> Array:
        """Hold the last state at its filtered mean plus its Cholesky factor times `z`, `(d, N)`.

        The result is that state. Smoothing and draws are then given it, too.
        """
        if len(z) == 1:
            _, path, variance = scalar_filter(self._system)
            mean, factor = path[:, -1].T, _root(variance)[:, None, None]
        else:
            mean, root = forward(self)[0]
            factor = jax.vmap(_cholesky)(root)
        last = mean[..., None] + times(factor, z.T[..., None])
        # The message is factor^-1 (state - last), less the directions in which the state is known.
        eye = jnp.broadcast_to(jnp.eye(len(z)), factor.shape)
        is_known = jnp.diagonal(factor, 0, -2, -1)[..., None] == 0
        difference = jnp.concatenate([eye, -last], -1)
        rows = solve_triangular(factor + is_known * eye, difference, lower=True)
        # This weight shrinks the last state's remaining variance to the size of rounding errors.
        self._last = jnp.where(is_known, 0, rows) / np.sqrt(jnp.finfo(last.dtype).eps)
        return last[..., 0].T

    def init(self) -> Normal:
        start = self._system.start.T
        return Normal(start, jnp.zeros((*start.shape, start.shape[1]), start.dtype))

    def predict(self, state: Normal, step: tuple[Array, Array]) -> Normal:
        m = self._system.shocks
        root = jax.scipy.linalg.block_diag(jnp.eye(m, dtype=state.root.dtype), state.root)
        return Normal(jnp.pad(state.mean, (m, 0)), root)

    def update(self, belief: Normal, observation: tuple[Array, ...]) -> tuple[Normal, Array]:
        residual, _, constant, *_ = observation
        belief, log_density = _observe(belief, residual)
        return belief, log_density + constant

    def advance(self, belief: Normal, step: tuple[Array, Array]) -> Normal:
        mean, root = belief.of(step[0])
        return Normal(mean, _as_square(root, len(root))[0])

    def smooth(self, beliefs: Normal) -> Normal:
        future = backward(self._system, self._last).future
        return at_every_step(partial(lax.scan, _observe), beliefs, future)[0]

    def moments(self, belief: Normal, step: tuple[Array, Array]) -> tuple[Array, Array]:
        mean, root = belief.of(step[1])
        return mean, (root**2).sum(-1)

    def draw(self, belief: Normal, key: Key) -> Array:
        return belief.mean + times(belief.root, jax.random.normal(key, belief.mean.shape))

    def simulate(self, w: Array, observation: tuple[Array, ...], key: Key) -> Array:
        row = observation[1]
        return times(row[:-1], w) + row[-1]

    def sample(self, key: Key | None) -> Array:
        return self.values_at(None if key is None else jax.random.normal(key, self.noise_shape))

    def paths(self, key: Key, origins: Array) -> Array:
        """Sample backwards from each origin, after one forward pass that serves them all.

        Write the filtered state as mean + root @ u. The pass carries each step's u along as further
        rows, and so finds the law of that u and of the step's values, given the next step's u.
        """
        size, shocks = len(self._system.start), self._system.shocks

        def forwards(state: Normal, row: tuple) -> tuple[Normal, tuple[Array, ...]]:
            (transition, values), residuals = row
            mean, root = self.predict(state, row[0])
            root = jnp.r_[jnp.eye(size, shocks + size, shocks), root]
            both = Normal(jnp.pad(mean, (size, 0)), root)
            mean, root = lax.scan(_observe, both, jnp.pad(residuals, [(0, 0), (size, 0)]))[0]
            after = Normal(mean[size:], root[size:]).of(jnp.r_[transition, values])
            mean, root = jnp.r_[after.mean, mean[:size]], jnp.r_[after.root, root[:size]]
            slopes, rest = _as_square(root, size)
            return Normal(mean[:size], slopes[:size]), (mean[size:], slopes[size:], rest[size:])

        def of_member(first: Normal, rows: tuple, key: Key) -> Array:
            means, slopes, rests = lax.scan(forwards, first, rows)[1]
            # The origins share their noise, since each path need only be right by itself.
            noise_key, last_key = jax.random.split(key)
            noise = jax.random.normal(noise_key, (len(rests), 1, rests.shape[-1]))
            fresh = jax.random.normal(last_key, (size, len(origins)))

            def backwards(u: Array, row: tuple) -> tuple[Array, Array]:
                number, offset, slope = row
                drawn = offset[:, None] + times(slope, jnp.where(origins > number + 1, u, fresh))
                return drawn[-size:], drawn[:-size]

            rows = np.arange(len(means)), means + (rests * noise).sum(-1), slopes
            return lax.scan(backwards, fresh, rows, reverse=True)[1]

        keys = jax.random.split(key, self._system.start.shape[1])
        rows = self.steps, self.observations[0]
        return jax.vmap(of_member, (0, 1, 0), 1)(self.init(), rows, keys)

    def values_at(self, noise: Array | None) -> Array:
        """The sites' values, `(T, N, m)`, on the `posterior_path` of this noise."""
        shocks, path = posterior_path(self._system, self._last, noise)
        return jnp.moveaxis(applied(self._values, jnp.concatenate([shocks, path[:, :-1]])), 0, -1)
