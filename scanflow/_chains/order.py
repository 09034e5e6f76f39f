"""The order in which a step reaches the observations of a chain, inside its own loops too."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from scanflow._chains.members import Split
from scanflow._chains.terms import ScoredSite
from scanflow._sites.record import Site
from scanflow._types import Shape


def keys_of_calls(
    sites: Mapping[int, Site], shapes: Sequence[Shape], with_maps: bool = True
) -> list[np.ndarray]:
    """For each site, a sort key for each coordinate that puts them in the program's order.

    `sites` are keyed by their positions in the loop. For each inner loop around the site, a key
    holds the position at which that loop starts and the number of its step. It ends with the
    position of the site.
    """
    levels = [range(x.spec.time_rank) if with_maps else x.spec.times for x in sites.values()]
    width = 2 * max(map(len, levels), default=0) + 1
    starts: dict[tuple, int] = {}
    keys = {}
    for (position, site), shape, own in sorted(zip(sites.items(), shapes, levels, strict=True)):
        axes, size = site.spec.axes, math.prod(shape)
        index = np.indices(shape).reshape(len(shape), size)
        key = keys[position] = np.zeros((size, width), int)
        for i, level in enumerate(own):
            key[:, 2 * i] = starts.setdefault(tuple(x.order for x in axes[: level + 1]), position)
            key[:, 2 * i + 1] = -index[level] if axes[level].reverse else index[level]
        key[:, 2 * len(own)] = position
    return [keys[position] for position in sites]


def ranks(keys: np.ndarray) -> np.ndarray:
    """The rank of each row among the distinct rows."""
    return np.unique(np.c_[keys, np.zeros(len(keys))], axis=0, return_inverse=True)[1].ravel()


def order_of_calls(dependents: Sequence[ScoredSite], splits: Sequence[Split]) -> np.ndarray:
    """For each member and observed coordinate, the rank of its call of `sample`: `(N, p)`."""
    for _, site, _ in dependents:
        site.spec.require_one_past()
    keys = keys_of_calls({x.position: x.site for x in dependents}, [x.shape for x in splits])
    joined = np.concatenate([x[split.places] for x, split in zip(keys, splits, strict=True)])
    return ranks(joined.reshape(-1, joined.shape[-1])).reshape(joined.shape[:-1]).T
