"""The order in which a step reaches the observations of a chain, inside its own loops too."""

from collections.abc import Sequence

import numpy as np

from scanflow._marginal.gaussian.structure import Split
from scanflow._marginal.planned import Place


def turns(readers: Sequence[Place], splits: Sequence[Split]) -> np.ndarray:
    """For each member and residual, which of the step's calls of `sample` holds it: `(N, p)`."""
    depth = max(place.site.info.time_rank for place in readers)
    starts: dict[tuple, int] = {}
    keys = []
    for (position, site, _), split in zip(readers, splits, strict=True):
        site.info.require_one_past()
        axes = site.info.axes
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
