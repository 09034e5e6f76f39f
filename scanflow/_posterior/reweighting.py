"""Pareto smoothed importance sampling, which moves draws to a nearby posterior.

The largest weights are replaced by the quantiles of a generalised Pareto distribution that is
fitted to them. Its shape k says whether the estimate can be trusted. Source: Vehtari, Simpson,
Gelman, Yao and Gabry, Pareto Smoothed Importance Sampling (2024).
"""

import math

import jax
import numpy as np
from scipy.special import softmax

from scanflow._compat.numpyro_internals import fit_generalized_pareto
from scanflow._types import Key

LARGEST_K = 0.7
FEWEST_EFFECTIVE = 100  # the least effective size, unless a quarter of the draws is less
# A statistic of a reweighted posterior: the index of the MCMC draw that each draw is a copy of.
ANCESTOR = "ancestor"


def smoothed(log_weights: np.ndarray, ancestors: np.ndarray) -> np.ndarray | None:
    """Weights that add up to 1, or None if they are too uneven to be trusted.

    Copies of one draw have the same number in `ancestors`, and count as one.
    """
    if np.isnan(log_weights).any() or not np.isfinite(log_weights.max()):
        return None
    weights = softmax(log_weights.astype(float))
    count = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    order = np.argsort(weights)
    cutoff = weights[order[max(len(weights) - count - 1, 0)]]
    tail = order[weights[order] > cutoff]
    # Nearly equal weights skip the fit: k is scale-free, so it can be large even for them.
    if len(tail) >= 5 and (weights**2).sum() * len(weights) > 1.1:
        k, scale = fit_generalized_pareto(weights[tail] - cutoff)
        if not k <= LARGEST_K:
            return None
        levels = (np.arange(len(tail)) + 0.5) / len(tail)
        quantiles = scale * np.expm1(-k * np.log1p(-levels)) / k
        weights[tail] = np.minimum(cutoff + quantiles, weights.max())
        weights /= weights.sum()
    effective = 1 / (np.bincount(ancestors, weights) ** 2).sum()
    return weights if effective >= min(FEWEST_EFFECTIVE, (ancestors.max() + 1) / 4) else None


def generator(key: Key) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def resampled(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Return the indices that systematic resampling picks.

    They are sorted, so copies of a draw are adjacent and lower the estimated effective size.
    """
    levels = (np.arange(count) + random.random()) / count
    return np.minimum(np.searchsorted(weights.cumsum(), levels), len(weights) - 1)


def total(terms: np.ma.MaskedArray, kept: int = 1) -> np.ndarray:
    """The sum of the live terms over all but the first `kept` axes, in double precision."""
    axes = tuple(range(kept, terms.ndim))
    return terms.data.sum(axes, float, where=~np.ma.getmaskarray(terms))
