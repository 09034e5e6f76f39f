"""How many particles a filter gets, and when its answer is accurate enough.

For each posterior draw, the efforts in `LADDER` are tried in turn until the errors of its log terms
are within the targets. With the last effort they must be within the wider limits, or the filter has
failed. Halving an error takes four times the work, so the targets widen towards the limits as the
work of one run grows beyond `_CHEAP`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from scanflow._chains.particle.noise import Effort, Unfilterable
from scanflow._trace.flags import Flags
from scanflow._types import Array

LADDER = (
    Effort(128, 1.7, False),
    Effort(256, 2.0, True),
    Effort(1024, 3.0, True),
    Effort(4096, 3.0, True),
    Effort(16384, 3.0, True),
)
# For the worst term, and for the root mean square of all terms.
_TARGETS, _LIMITS = (0.2, 0.025), (0.4, 0.1)
_CHEAP = 200_000  # particles times coordinates of the latents: some 20 ms
_MANY_ENTRIES = 200  # with more entries than this, the first effort has half the particles
_MOST_NUMBERS = 2**24  # the most numbers that all the particles together may hold


class Accuracy(NamedTuple):
    falls_short: Array  # whether any error exceeds its target
    failures: Flags

    def require(self) -> None:
        """Raise unless the errors are within the limits. The values must be concrete."""
        self.failures.raise_first(Unfilterable)


def ladder(entries: int, width: float) -> tuple[Effort, ...]:
    """The efforts to try for `entries` observed entries, if a particle holds `width` numbers."""
    first = LADDER[0]._replace(particles=64) if entries > _MANY_ENTRIES else LADDER[0]
    return first, *(x for x in LADDER[1:] if 2 * x.particles * width <= _MOST_NUMBERS)


def accuracy_of(errors: Mapping[str, Array], work: int) -> Accuracy:
    """Judge the errors of the log terms. Each site has one for each entry, 0 if not scored."""
    targets = np.minimum(np.multiply(_TARGETS, max(work / _CHEAP, 1) ** 0.25), _LIMITS)
    falls_short, failures = jnp.array(False), Flags()
    for name, own in errors.items():
        failures.add(
            f"site '{name}' reads the outputs of an earlier loop, and one of its rows reads a "
            "later step than its own, so it has no past to be given. Observe it inside that loop.",
            jnp.isnan(own).any(),
        )
    for name, own in errors.items():
        worst = own.max(initial=0)
        typical = jnp.sqrt((own**2).sum() / jnp.maximum((own > 0).sum(), 1))
        falls_short |= (worst > targets[0]) | (typical > targets[1])
        failures.add(
            f"site '{name}': the particle filter has degenerated at the step of {{entry}}, even "
            "with the most particles that it takes. Either that observation is all but impossible "
            "given the past, so correct it, mark it as a gap or allow heavier tails; or too many "
            "hidden series are coupled, so put independent subjects in a plate or sf.map. "
            'given="others" needs no filter.',
            (own > _LIMITS[0]) | ((own == worst) & (typical > _LIMITS[1])),
        )
    return Accuracy(falls_short, failures)
