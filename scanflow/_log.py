"""What the optimisations of one primitive did, and why the others declined, for `explain`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


class Refusal(Exception):
    """Abandons an optimisation. Its message completes the sentence "It declined because ..."."""


@dataclass
class Log:
    """The decisions of one primitive.

    An optimisation that has nothing to act on, as in a loop without exits, logs nothing.
    """

    chains: list[str] = field(default_factory=list)  # how each chain's latents were handled
    applied: list[str] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)  # each skipped optimisation, and why

    @contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """End a `with` block at a `Refusal`, and keep its reason."""
        try:
            yield
        except Refusal as refusal:
            self.declined[what] = str(refusal)

    def lines(self) -> list[str]:
        path = "; otherwise ".join(filter(None, map("; ".join, (self.chains, self.applied))))
        return [f"path: {path}", *(f"cannot {x}: {reason}" for x, reason in self.declined.items())]
