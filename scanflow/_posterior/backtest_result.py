"""What `Posterior.backtest` gives, and its scores by horizon."""

from typing import NamedTuple

import numpy as np

from scanflow._posterior.table import Table


class Scores(NamedTuple):
    crps: float
    coverage: float
    entries: int


class ScoreTable(Table[tuple[str, int], Scores]):
    """The `Scores` of each `(site, steps ahead)`. It prints as a table."""

    def cells(self) -> list[tuple[str, ...]]:
        rows = (
            (name, str(ahead), f"{x.crps:.4g}", f"{x.coverage:.2f}", str(x.entries))
            for (name, ahead), x in self.items()
        )
        return [("", "horizon", "CRPS", "90% coverage", "entries"), *rows]


class Backtest(NamedTuple):
    """Forecasts from each origin, beside what happened.

    Attributes:
        draws: For each observed site, a masked array of shape `(draw, origin, horizon, *batch)`.
        actual: The data, without the axis of draws. Gaps and steps beyond the end are masked.
        log_score: The log predictive density of all the data of each origin's first step.
        origins: The first step that each forecast draws.
        refits: The origins at which the model was fitted again.
    """

    draws: dict[str, np.ma.MaskedArray]
    actual: dict[str, np.ma.MaskedArray]
    log_score: np.ma.MaskedArray
    origins: np.ndarray
    refits: list[int]

    def summary(self) -> ScoreTable:
        """The mean CRPS and the coverage of the central 90% interval, by site and horizon."""
        table = ScoreTable()
        for name, draws in self.draws.items():
            for ahead in range(draws.shape[2]):
                own, actual = draws[:, :, ahead], self.actual[name][:, ahead]
                is_there = ~np.ma.getmaskarray(actual) & (own.count(0) > 0)
                if is_there.any():
                    values = np.ma.filled(own[:, is_there].astype(float), np.nan)
                    table[name, ahead + 1] = _scores(values, actual.data[is_there].astype(float))
        return table


def _scores(draws: np.ndarray, actual: np.ndarray) -> Scores:
    """CRPS = E|X - y| - E|X - X'| / 2, with the second mean found from the order of the draws."""
    draws, counts = np.sort(draws, 0) - actual, np.isfinite(draws).sum(0)
    ranks = np.arange(1, len(draws) + 1)[:, None]
    spread = np.nansum((2 * ranks - counts - 1) * draws, 0) / counts**2
    low, high = np.nanquantile(draws, [0.05, 0.95], 0)
    crps = np.nanmean(np.abs(draws), 0) - spread
    return Scores(float(crps.mean()), float(np.mean((low <= 0) & (high >= 0))), len(actual))
