"""Adapting a step's noise to its observations, by the cross-entropy method with tempering.

Sharp observations, or an outlier, leave almost all of the weight on a few draws from the prior. The
*guide* is a normal distribution of the noise e, given the features z of the particle:

    e = mean + slope @ z + root @ u,    u standard normal

It starts as the prior. While the weights are too uneven, it is fitted to the particles under a
power of their weights, and the noise is drawn again. A quarter of the particles always come from
the prior, which bounds the weights. The step is a black box, so no derivative is needed. Source:
Koblents and Míguez, A Population Monte Carlo Scheme with Transformed Weights (2015).

Noise has the shape `(m, M, N)` and features `(d, M, N)`, for M members with N particles each.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.particle.resampling import lattice
from scanflow._ir.trees import extend_to, zeros_of
from scanflow._predication.evaluate import run_if
from scanflow._predication.gates import any_lane
from scanflow._types import Array, Key

T = TypeVar("T")

MOST_ROUNDS = 16
# Effective sample sizes, as shares of the particles: that at which the guide stops adapting, and
# that which tempering must leave.
_ENOUGH, _TEMPERED = 0.1, 0.3
_FROM_PRIOR = 4  # one in this many particles is drawn from the prior
_product = partial(jnp.einsum, precision="highest")


class _Guide(NamedTuple):
    """A guide for each member, along the first axis. `root` and its `inverse` are triangular."""

    coefficients: Array  # of 1 and of the features
    root: Array
    inverse: Array


def from_prior(shifts: Array, count: int, spread: float, is_used: Array) -> tuple[Array, Array]:
    """Noise that is `spread` times as wide as its prior, and its log weight.

    `shifts` has the shape `(m, M, 2)`, for two halves of `count` particles each. `is_used` marks
    the rows that are not padding.
    """
    noise = spread * _halves(shifts, count)
    return noise, _log_normal(noise, is_used) * (1 - spread**-2)


def _halves(shifts: Array, count: int) -> Array:
    return lattice(shifts, count).reshape(*shifts.shape[:-1], 2 * count)


def _log_normal(noise: Array, is_used: Array) -> Array:
    return -jnp.where(is_used[..., None], noise**2, 0).sum(0) / 2


def guided(
    evaluate: Callable[[Array, Key], tuple[Array, T]],
    features: Array,
    shifts: Array,
    key: Key,
    spread: float,
    is_used: Array,
) -> tuple[Array, T]:
    """Draw noise from an adapted guide, and return its log weight and what `evaluate` made of it.

    `evaluate` gives the log likelihood of each particle's noise, and anything else. `shifts` has
    those of `from_prior` for each round.
    """
    (size, count), particles = is_used.shape, features.shape[-1]
    design = jnp.concatenate([jnp.ones((1, count, particles)), features])
    eye = jnp.broadcast_to(jnp.eye(size), (count, size, size))
    widths = jnp.where(is_used.T, spread, 1)[..., None]
    start = _Guide(jnp.zeros((count, size, len(design))), eye * widths, eye / widths)

    def attempt(guide: _Guide, shifts: Array, key: Key) -> tuple[Array, Array, Array, T]:
        standard = _halves(shifts, particles // 2)
        mean = _product("mij,jmn->imn", guide.coefficients, design)
        # A random offset gives each particle the same chance of coming from the prior.
        offset = (shifts[0, :, :1] * 2**16).astype("int32")
        is_prior = (np.arange(particles) + offset) % _FROM_PRIOR == 0
        own = mean + _product("mij,jmn->imn", guide.root, standard)
        noise = jnp.where(is_prior | ~is_used[..., None], widths.swapaxes(0, 1) * standard, own)
        whitened = _product("mij,jmn->imn", guide.inverse, noise - mean)
        log_guide = _log_normal(whitened, is_used)
        log_guide += jnp.log(jnp.diagonal(guide.inverse, 0, 1, 2)).sum(-1, keepdims=True)
        log_prior = _log_normal(noise, is_used)
        log_wide = log_prior / spread**2 - jnp.log(widths).sum(1)
        log_mixture = jnp.logaddexp(log_guide + math.log(_FROM_PRIOR - 1), log_wide)
        log_likelihood, result = evaluate(noise, key)
        merits = jnp.where(is_prior, -jnp.inf, log_likelihood + log_prior - log_guide)
        return standard, merits, log_prior - log_mixture, result

    def one_round(carry: tuple) -> tuple:
        number, is_done, guide, _ = carry
        standard, merits, *outputs = attempt(guide, shifts[number], jax.random.fold_in(key, number))
        is_done |= ~(effective_size(merits) < _ENOUGH * particles)

        def again() -> _Guide:
            fitted = _fitted(guide, design, standard, _tempered(merits), is_used)
            return jax.tree.map(partial(jnp.where, extend_to(is_done, 3)), guide, fitted)

        return number + 1, is_done, run_if(~is_done.all(), again, lambda: guide), tuple(outputs)

    blank = jax.tree.map(zeros_of, jax.eval_shape(attempt, start, shifts[0], key)[2:])
    return lax.while_loop(
        lambda carry: (carry[0] < len(shifts)) & any_lane(~carry[1].all()),
        one_round,
        (0, jnp.zeros(count, bool), start, blank),
    )[-1]


def effective_size(log_weights: Array) -> Array:
    weights = jnp.exp(log_weights - log_weights.max(-1, keepdims=True))
    return weights.sum(-1) ** 2 / (weights**2).sum(-1)


def _tempered(log_weights: Array) -> Array:
    """The weights under the largest power, found by bisection, that leaves them even enough."""
    log_weights -= log_weights.max(-1, keepdims=True)
    wanted = _TEMPERED * jnp.isfinite(log_weights).sum(-1, keepdims=True)

    def narrow(i: Array, exponent: Array) -> Array:
        higher = exponent + 32 * 0.5**i
        is_even = effective_size(jnp.exp2(higher) * log_weights)[:, None] >= wanted
        return jnp.where(is_even & (higher <= 0), higher, exponent)

    exponent = lax.fori_loop(0, 8, narrow, jnp.full(wanted.shape, -64.0))
    return jax.nn.softmax(jnp.exp2(exponent) * log_weights)


def _fitted(
    guide: _Guide, design: Array, standard: Array, weights: Array, is_used: Array
) -> _Guide:
    """Regress the noise on the features, in the old guide's coordinates for accuracy."""
    size, known = len(standard), len(design)
    both = jnp.concatenate([design, standard * is_used[..., None]])
    moments = _product("imn,jmn,mn->mij", both, both, weights)
    # A few particles' worth of the old guide keeps the fit from following its own noise.
    moments += jnp.diag(np.r_[0.0, np.ones(len(both) - 1)]) * (weights**2).sum(-1)[:, None, None]
    is_padding = jnp.concatenate([np.zeros((known, len(weights))), ~is_used])
    moments += jnp.eye(len(both)) * is_padding.T[..., None]
    root, inverse = _cholesky(moments)
    slopes = _product("mij,mjk->mik", root[:, known:, :known], inverse[:, :known, :known])
    widths = jnp.where(is_used.T, 1 + 0.4 / math.sqrt(size), 1)[..., None]
    return _Guide(
        guide.coefficients + _product("mij,mjk->mik", guide.root, slopes),
        _product("mij,mjk->mik", guide.root, root[:, known:, known:] * widths),
        _product("mij,mjk->mik", inverse[:, known:, known:] / widths.mT, guide.inverse),
    )


def _cholesky(matrices: Array) -> tuple[Array, Array]:
    """Lower Cholesky factors and their inverses.

    LAPACK is avoided because its threads would compete with those that run the posterior draws.
    """
    size = matrices.shape[-1]

    def eliminate(k: Array, rows: Array) -> Array:
        pivot = rows[:, k] * lax.rsqrt(jnp.maximum(rows[:, k, k, None], 1e-12))
        below = jnp.where(np.arange(size) > k, pivot[:, :size], 0)
        return (rows - below[..., None] * pivot[:, None]).at[:, k].set(pivot)

    eye = jnp.broadcast_to(jnp.eye(size), matrices.shape)
    rows = lax.fori_loop(0, size, eliminate, jnp.concatenate([matrices, eye], -1))
    return jnp.triu(rows[..., :size]).mT, rows[..., size:]
