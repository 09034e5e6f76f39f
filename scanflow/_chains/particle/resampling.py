"""Drawing particles as evenly as possible, as in sequential quasi-Monte Carlo.

The particles are sorted by their state and resampled at evenly spaced quantiles, and the k-th one
gets the k-th point of a lattice as its next noise. Both are shifted at random, which keeps the
filter's likelihood unbiased. Source: Gerber and Chopin, Sequential Quasi-Monte Carlo (2015).

An outlier is explained by the tail of the earlier state, where even quantiles leave few particles.
So the level u is replaced by Phi(spread * Phi^-1(u)), and the new particle's weight is the slope of
that map. A normal cloud thus becomes `spread` times as wide as the distribution that it stands for.

The last axis of every array holds the P particles of one filter.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from scanflow._types import Array


def lattice(shifts: Array, count: int) -> Array:
    """Standard normal noise of shape `(m, ..., count)`, from uniform `shifts` of shape `(m, ...)`.

    Point k is k times the golden ratio and the roots of other primes, modulo 1 (Richtmyer 1951).
    """
    primes = (n for n in itertools.count(2) if all(n % i for i in range(2, math.isqrt(n) + 1)))
    strides = [(1 + math.sqrt(5)) / 2]
    strides += [math.sqrt(n) for n in itertools.islice(primes, len(shifts)) if n != 5]
    points = np.outer(strides[: len(shifts)], np.arange(count)) % 1
    levels = shifts[..., None] + np.expand_dims(points, tuple(range(1, shifts.ndim)))
    return _normal_quantile(levels - jnp.floor(levels))


def _normal_quantile(levels: Array) -> Array:
    """The standard normal quantile function. Unlike `ndtri`, it is cheap and always finite."""
    return math.sqrt(2) * lax.erf_inv((2 * levels - 1) * (1 - 2.0**-23))


def resample(
    log_weights: Array, positions: Array, shifts: Array, spread: float
) -> tuple[Array, Array]:
    """Each new particle's parent and log weight. The parents are sorted by their `positions`."""
    count = log_weights.shape[-1]
    order = _argsort(positions)
    weights = jnp.exp(log_weights - log_weights.max(-1, keepdims=True))
    weights = jnp.take_along_axis(weights, order, -1, mode="promise_in_bounds")
    # Each tail is summed from its own end, since 1 - u would round to zero.
    below = weights.cumsum(-1)
    above = lax.cumsum(jnp.pad(weights[..., 1:], [(0, 0), (0, 0), (0, 1)]), 2, reverse=True)
    tail = ndtri(jnp.minimum(below, above) / (below + above))
    edges = (1 + lax.erf(jnp.where(below < above, tail, -tail) / (spread * math.sqrt(2)))) / 2
    # Each particle marks the first new one that lies beyond it, and the marks are then counted.
    passed = jnp.clip(jnp.ceil(count * edges - shifts[..., None]).astype("int32"), 0, count)
    starts = (count + 1) * np.arange(shifts.size, dtype="int32").reshape(*shifts.shape, 1)
    marks = jnp.zeros(shifts.size * (count + 1), "int32")
    marks = marks.at[(starts + passed).ravel()].add(1, mode="promise_in_bounds")
    places = jnp.minimum(marks.reshape(*shifts.shape, -1)[..., :-1].cumsum(-1), count - 1)
    nodes = _normal_quantile((shifts[..., None] + np.arange(count)) / count)
    is_possible = jnp.take_along_axis(weights, places, -1, mode="promise_in_bounds") != 0
    return (
        jnp.take_along_axis(order, places, -1, mode="promise_in_bounds"),
        jnp.where(is_possible, (1 - spread**2) * nodes**2 / 2, -jnp.inf),
    )


def _argsort(positions: Array) -> Array:
    """Sort roughly standard values, to a few digits. Any order would give a valid filter.

    XLA sorts one array of integers five times as fast as a pair, so the index is put in the low
    bits.
    """
    count = positions.shape[-1]
    levels = (1 + positions / (2 + jnp.abs(positions))) * (2**29 // count)
    packed = levels.astype("int32") * count + np.arange(count, dtype="int32")
    return jnp.sort(packed, stable=False) & (count - 1)
