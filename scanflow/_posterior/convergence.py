"""Rank-normalised split R-hat and bulk effective sample size, and what `fit` asks of them.

Draws have the shape `(chain, draw, *entries)`, and each result the shape of the entries. An entry
that never varies gives NaN.

Source: Vehtari, Gelman, Simpson, Carpenter and Bürkner, Rank-normalization, folding, and
localization: an improved R-hat for assessing convergence of MCMC (2021).
"""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import NamedTuple

import numpy as np
from numpyro import diagnostics
from scipy import special

from scanflow._trace.model_info import ModelInfo

ESS = 400
OUTER_R_HAT, INNER_R_HAT = 1.01, 1.05
FEWEST_DRAWS = 4  # per chain
_BATCH = 2**17  # how many numbers are ranked at once


def _by_entry(statistic: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Apply `statistic` to the halves of the chains, as batches of shape `(entry, half, draw)`."""

    @wraps(statistic)
    def apply(draws: np.ndarray) -> np.ndarray:
        chains, count, *shape = draws.shape
        flat = np.moveaxis(draws.reshape(chains, count, -1), 2, 0)
        results, step = np.full(len(flat), np.nan), max(1, _BATCH // (chains * count))
        if count < FEWEST_DRAWS:
            return results.reshape(shape)
        for start in range(0, len(flat), step):
            batch = flat[start : start + step]
            halves = np.concatenate([batch[..., : count // 2], batch[..., -(count // 2) :]], 1)
            varies = halves.min((1, 2)) < halves.max((1, 2))
            if varies.any():
                with np.errstate(all="ignore"):
                    results[start : start + step][varies] = statistic(halves[varies])
        return results.reshape(shape)

    return apply


def _normal_scores(halves: np.ndarray) -> np.ndarray:
    """Replace each draw by the normal quantile of its rank, which ties share."""
    flat = halves.reshape(len(halves), -1)
    size, order = flat.shape[1], flat.argsort(1)
    ordered = np.take_along_axis(flat, order, 1)
    is_first = np.ones(flat.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    firsts = np.flatnonzero(is_first)
    ties = np.diff(firsts, append=flat.size)
    quantiles = special.ndtri((np.arange(2 * size) / 2 + 5 / 8) / (size + 1 / 4))
    scores = np.empty(flat.shape)
    values = np.repeat(quantiles[2 * (firsts % size) + ties - 1], ties)
    np.put_along_axis(scores, order, values.reshape(flat.shape), 1)
    return scores.reshape(halves.shape)


@_by_entry
def r_hat(halves: np.ndarray) -> np.ndarray:
    """The larger of the R-hats for the draws' location and for their scale."""
    folded = np.abs(halves - np.median(halves, (1, 2), keepdims=True))
    each = (np.moveaxis(_normal_scores(x), 0, 2) for x in (halves, folded))
    return np.fmax(*map(diagnostics.gelman_rubin, each))


@_by_entry
def bulk_ess(halves: np.ndarray) -> np.ndarray:
    """The effective size, with autocorrelations summed by Geyer's initial monotone sequence."""
    scores, (_, chains, count) = _normal_scores(halves), halves.shape
    means = scores.mean(2, keepdims=True)
    power = np.abs(np.fft.rfft(scores - means, 2 * count)) ** 2
    covariances = np.fft.irfft(power.mean(1))[:, :count] / count
    within = covariances[:, :1] * count / (count - 1)
    rho = 1 - (within - covariances) / (covariances[:, :1] + means.var(1, ddof=1))
    rho[:, 0] = 1
    pairs = rho[:, : max(count - 1, 2) // 2 * 2].reshape(len(rho), -1, 2).sum(2)
    kept = np.minimum.accumulate(pairs[:, :-1], 1).clip(0)
    # The first lag beyond the sum counts once, which matters for antithetic chains.
    beyond = np.take_along_axis(rho, 2 * (kept > 0).sum(1, keepdims=True), 1)[:, 0].clip(0)
    return chains * count / np.maximum(2 * kept.sum(1) + beyond - 1, 1 / np.log10(chains * count))


class Shortfall(NamedTuple):
    """The worst entry of a site that has not converged.

    Attributes:
        factor: About how many times as many draws it needs.
    """

    factor: float
    entry: str
    r_hat: float
    ess: float

    def __str__(self) -> str:
        return f"'{self.entry}' (R-hat {self.r_hat:.3f}, effective size {self.ess:.0f})"


def label(name: str, index: tuple) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def shortfalls(
    info: ModelInfo,
    draws: Mapping[str, np.ndarray],
    masked: Mapping[str, np.ndarray],
    ess: float,
    inside_loops: bool,
) -> Iterator[Shortfall]:
    """Yield a `Shortfall` for each unconverged latent, among those inside or outside loops.

    The entries that are `masked` do not count: their density is flat, so they cannot converge.
    """
    for name, site in info.latents.items():
        if name not in draws or bool(site.axes) != inside_loops or not draws[name].size:
            continue
        r_hats = r_hat(draws[name])
        factors = (r_hats**2 - 1) / ((INNER_R_HAT if inside_loops else OUTER_R_HAT) ** 2 - 1)
        if not inside_loops:
            factors = np.maximum(factors, ess / bulk_ess(draws[name]))
        # Some entries may be constant, as in a triangular matrix, but no chain may be stuck.
        is_stuck = np.isnan(factors).all() and np.prod(site.unconstrained_shape or (), dtype=int)
        factors = np.where(np.isnan(factors), np.inf if is_stuck else 0, factors)
        factors = np.where(masked.get(name, False), 0, factors)
        index = np.unravel_index(factors.argmax(), factors.shape)
        if factors[index] > 1:
            worst = bulk_ess(draws[name].reshape(*draws[name].shape[:2], -1)[..., factors.argmax()])
            yield Shortfall(factors[index], label(name, index), r_hats[index], float(worst))
