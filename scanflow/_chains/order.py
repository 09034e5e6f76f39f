"""The order in which a step reaches the observations of a chain, inside its own loops too."""

from collections.abc import Sequence

import numpy as np

from scanflow._chains.members import Split
from scanflow._chains.terms import ScoredSite


def order_of_calls(dependents: Sequence[ScoredSite], splits: Sequence[Split]) -> np.ndarray:
    """For each member and observed coordinate, the rank of its call of `sample`: `(N, p)`.

    A call is sorted by a key that holds, for each inner loop around it, the position at which that
    loop starts and the step of it, and then the position of the site.
    """
    depth = max(place.site.spec.time_rank for place in dependents)
    starts: dict[tuple, int] = {}
    keys = []
    for (position, site, _), split in zip(dependents, splits, strict=True):
        site.spec.require_one_past()
        axes = site.spec.axes
        index = np.indices(split.shape).reshape(len(split.shape), split.places.size)
        key = np.zeros((split.places.size, 2 * depth + 1), int)
        for level, axis in enumerate(axes):
            loops = tuple(x.order for x in axes[: level + 1])
            key[:, 2 * level] = starts.setdefault(loops, position)
            key[:, 2 * level + 1] = -index[level] if axis.reverse else index[level]
        key[:, 2 * len(axes)] = position
        keys.append(key[split.places])
    joined = np.concatenate(keys)
    _, ranks = np.unique(joined.reshape(-1, joined.shape[-1]), axis=0, return_inverse=True)
    return ranks.reshape(joined.shape[:-1]).T
