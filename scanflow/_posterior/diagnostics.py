"""What a `Posterior` says about its own draws: the diagnostics, and the summary table."""

from typing import NamedTuple

import numpy as np

from scanflow._posterior import convergence
from scanflow._posterior.table import Table


class Diagnostics(NamedTuple):
    """How the sampling went. A field is None if the draws cannot tell.

    Attributes:
        converged: No transition diverged, and the effective sizes and R-hats meet `fit`'s rule.
        divergences: Among the kept draws.
        gradients: The sampler's evaluations of the gradient, warm-up included.
        refitted: Whether it replaces an earlier posterior that could not be reweighted.
    """

    converged: bool | None = None
    divergences: int | None = None
    gradients: int | None = None
    refitted: bool | None = None


class Row(NamedTuple):
    mean: float
    sd: float
    q5: float
    q95: float
    ess: float | None
    r_hat: float | None


_HEADINGS = ("", "mean", "sd", "5%", "95%", "ess", "r_hat")
_FORMATS = (".4g", ".3g", ".4g", ".4g", ".0f", ".3f")


class Summary(Table[str, Row]):
    """A `Row` for each entry, under a label such as `beta[2]`. It prints as a table."""

    def add(self, name: str, draws: np.ndarray, is_dead: np.ndarray, chains: int | None) -> None:
        """Add a site's entries. Without `chains`, the order of the draws means nothing."""
        for index in np.ndindex(draws.shape[1:]):
            own = draws[:, *index]
            values = own[~is_dead[:, *index]].astype(float)
            if values.size:
                by_chain = own.reshape(chains or len(own), -1)
                mixing = (float(f(by_chain)) for f in (convergence.bulk_ess, convergence.r_hat))
                self[convergence.label(name, index)] = Row(
                    float(values.mean()),
                    float(values.std(ddof=values.size > 1)),
                    *np.quantile(values, [0.05, 0.95]).tolist(),
                    *(None if np.isnan(x) else x for x in mixing),
                )

    def cells(self) -> list[tuple[str, ...]]:
        def text(value: float | None, style: str) -> str:
            return "None" if value is None else format(value, style)

        return [_HEADINGS, *((name, *map(text, row, _FORMATS)) for name, row in self.items())]
