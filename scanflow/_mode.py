"""Which inference is running. A primitive asks once, when it is entered."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from numpyro import handlers
from numpyro.primitives import Messenger

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Callers, Handler, InitStrategy, Message
from scanflow._types import Array, Key

H = TypeVar("H")

# What can be asked of a hidden chain. The last three are about the observations that read it.
Question = Literal["smooth", "mode", "draw", "filter", "past", "others", "one_step"]
Method = Literal["marginalize", "whiten", "pack"]


class Decoder(Messenger):
    """Puts a question to every hidden chain of the model that runs under it.

    Args:
        tilts: For each discrete site to sum out, a term to add to every live entry and value.
        plate_rank: The most batch axes that any site has in one step.
    """

    def __init__(
        self, question: Question, key: Key | None, tilts: Mapping[str, Array], plate_rank: int
    ) -> None:
        super().__init__()
        self.question, self.key, self.tilts, self.plate_rank = question, key, tilts, plate_rank
        self.keys_drawn = itertools.count()


class Marking(Messenger):
    """Under this handler, primitives mark what decides their exits and branches."""


@dataclass(frozen=True)
class InferenceMode:
    callers: Callers
    enum: Handler | None  # NumPyro's `enum` handler
    decoder: Decoder | None
    summing_trace: handlers.trace | None  # the trace whose sites funsor will contract
    constraining_trace: handlers.trace | None
    is_guide: bool
    is_seeded: bool
    is_potential: bool
    is_marked: bool
    init_strategy: InitStrategy | None

    @classmethod
    def of(cls, stack: Sequence[Handler]) -> "InferenceMode":
        enums = filter(numpyro_internals.is_enum, reversed(stack))
        traces = (h for h in reversed(stack) if isinstance(h, handlers.trace))
        return cls(
            numpyro_internals.read_callers(stack),
            next(enums, None),
            innermost(Decoder, stack),
            next(filter(numpyro_internals.is_enum_trace, traces), None),
            numpyro_internals.constraining_trace(stack),
            numpyro_internals.is_tracing_guide(stack),
            innermost(handlers.seed, stack) is not None,
            any(map(numpyro_internals.is_potential, stack)),
            innermost(Marking, stack) is not None,
            next(filter(None, map(numpyro_internals.init_strategy_of, stack)), None),
        )

    @property
    def enumerator(self) -> Handler | None:
        """The handler that wants discrete latents summed out."""
        return self.decoder or self.enum

    @property
    def only_adds_up(self) -> bool:
        """Whether nothing suggests that the caller wants more of a density than its total."""
        callers = self.callers
        wants_more = callers.reads_elbo_term or callers.is_enum_elbo or callers.wants_terms
        return not (wants_more or self.decoder or callers.request)

    @property
    def is_starting(self) -> bool:
        """Whether this is the first, eager run of MCMC or SVI."""
        return self.callers.first_trace is not None or self.callers.svi is not None

    @property
    def question(self) -> Question | None:
        return self.decoder and self.decoder.question

    @property
    def plate_rank(self) -> int:
        """How many batch axes are left to plates. Funsor enumerates along those further left."""
        if self.decoder is not None:
            return self.decoder.plate_rank
        return -(getattr(self.enum, "first_available_dim", None) or -1) - 1

    def sums_out(self, site: Message) -> bool:
        if self.decoder is not None:
            return site["name"] in self.decoder.tilts
        return numpyro_internals.wants_enumeration(site)


def innermost(kind: type[H], stack: Sequence[Handler]) -> H | None:
    return next((handler for handler in reversed(stack) if isinstance(handler, kind)), None)
