"""Estimating the time that NUTS needs in each system of coordinates, from the expansion.

A trajectory's length is the ratio of the widest direction to the narrowest. A parameter that is
much narrower given the other coordinates than it is on its own, as in a funnel, also needs many
trajectories. The figures are relative to a standard normal posterior, and are good to a factor of
two or so.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scanflow._accelerate.laplace.expansion import Expansion

_POWER_STEPS = 8
_DIFFUSION = 0.75  # between 1/2, for a correlation that one trajectory crosses, and 1, for a funnel
_COST_OF_THE_MAP = 1.5  # in each gradient, and in compiling it


class Costs(NamedTuple):
    as_written: float
    non_centred: float
    eigenbasis: float


def costs(expansion: Expansion) -> Costs:
    energy, factor = expansion.energy, expansion.factor
    is_own = np.zeros((energy.size, 1), bool)
    is_own[np.concatenate([part.indices for part in energy.parts])] = True
    noise = np.random.default_rng(0).normal(size=is_own.shape) * is_own
    spread = np.sqrt(factor.diagonal)[:, None]
    widest = _largest_eigenvalue(
        lambda x: spread * factor.times(factor.transposed_times(spread * x)), noise
    )
    funnel = (expansion.stiffness * expansion.variances).max(initial=1)
    # A nonlinear prior has more curvature at a typical draw than at the mode. Non-centred
    # coordinates avoid that cost.
    draw = expansion.point + factor.times(noise)[:, 0]
    priors = energy.total - energy.only(-1)
    bend = _largest_eigenvalue(lambda x: is_own * expansion.curvature(draw, priors, x), noise)
    least_share = min(x.own_share[x.places >= 0].min() for x in factor.blocks)
    return Costs(
        max(widest**0.5, funnel**_DIFFUSION) * bend**0.5,
        1 / max(least_share, 1e-12),
        _COST_OF_THE_MAP * bend**0.5,
    )


def informed_directions(expansion: Expansion, name: str) -> float:
    """The effective number of a site's directions that anything but its own prior informs."""
    pairs = zip(expansion.energy.parts, expansion.factor.blocks, strict=True)
    own = (x for part, x in pairs if expansion.energy.names[part.term] == name)
    return sum((1 - x.own_share[x.places >= 0]).sum() for x in own)


def _largest_eigenvalue(times: Callable[[np.ndarray], np.ndarray], vector: np.ndarray) -> float:
    """The largest eigenvalue of a linear map by the power method, or 1 if that is larger."""
    for _ in range(_POWER_STEPS):
        vector = times(vector / (np.linalg.norm(vector) or 1))
    return max(float(np.linalg.norm(vector)), 1)
