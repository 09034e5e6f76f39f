"""The state of a `Posterior`. Everything else can be recomputed from the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from scanflow._posterior.reweighting import ANCESTOR


class Contents(NamedTuple):
    model: Callable
    args: tuple
    kwargs: dict
    draws: dict[str, np.ndarray]
    size: int  # the number of draws, over all chains
    chains: int
    statistics: dict[str, Any]  # the sampler's statistics, with the chains first
    diagnostics: dict[str, Any] | None = None  # the fields that `fit` recorded

    @property
    def ancestors(self) -> np.ndarray:
        """For each draw, the index of the MCMC draw of which `update` has made it a copy."""
        return np.ravel(self.statistics.get(ANCESTOR, np.arange(self.size))).astype(int)
