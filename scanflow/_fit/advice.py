"""The warning for a fit that has not converged: which sites are at fault, and what to try."""

from collections.abc import Mapping

import numpy as np

from scanflow._fit.stopping import Sampled
from scanflow._posterior import convergence


def advice(sampled: Sampled) -> str:
    draws, statistics, shortfalls = sampled
    diverging, parts = statistics.arrays["diverging"], []
    if diverging.any():
        where = _most_unusual(draws.arrays, diverging)
        parts.append(
            f"{diverging.sum()} of {len(diverging)} transitions diverged even with a smaller "
            f"step{where}. Try a non-centred form for any latent whose scale can be small, a more "
            "informative prior, or a density without jumps."
        )
    if shortfalls:
        remedy = "Try a larger `max_draws`, more informative priors, or another parameterisation."
        if not shortfalls[0].r_hat < 1.1:
            remedy = (
                "The chains disagree, so there may be several modes. Order or identify the "
                "parameters, or start in one mode with `init`; otherwise try a larger `max_draws`."
            )
        parts.append(
            f"After {len(diverging)} draws the worst sites are "
            f"{', '.join(map(str, shortfalls[:3]))}. {remedy}"
        )
    return f"sf.fit did not converge. {' '.join(parts)}"


def _most_unusual(draws: Mapping[str, np.ndarray], diverging: np.ndarray) -> str:
    """Name the entry in whose tail the divergences lie, as a clause."""
    found = []
    for name, values in draws.items():
        if values.size:
            middle = np.median(values[diverging], 0)
            share = ((values < middle).mean(0) + (values <= middle).mean(0)) / 2
            index = np.unravel_index(np.abs(share - 0.5).argmax(), share.shape)
            found.append((abs(share[index] - 0.5), convergence.label(name, index), middle[index]))
    return ", mostly where '{1}' is near {2:.3g}".format(*max(found)) if found else ""
