"""What the caller wants from a run of a model.

scanflow's own tools state it: they run the model under a `Run` handler, which holds their `Goal`
and collects what comes back besides the sites. NumPyro's tools state nothing, so their goal is
inferred from the handlers in force and from `_compat.callers`.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from scanflow._compat import callers, jax_internals, numpyro_internals
from scanflow._compat.callers import Callers
from scanflow._compat.numpyro_internals import Handler, InitStrategy, Message
from scanflow._types import Array, Key

H = TypeVar("H")
Method = Literal["marginalize", "whiten", "pack"]

# The first four are about the hidden sites, and the last four about the observations.
QueryKind = Literal["smooth", "mode", "draw", "filter", "past", "others", "one_step", "others_draw"]
ABOUT_OBSERVATIONS = ("past", "others", "one_step", "others_draw")


@dataclass(frozen=True, eq=False)
class Query:
    """A request to every chain of a model. Each attaches its results to the sites concerned.

    Attributes:
        dummy_weights: For each discrete site to sum out, a zero that is added to the log density of
            each entry and value. The gradient with respect to it is that value's probability.
        plate_rank: The most batch axes that any site has in one step.
        origins: Numbers of steps. For each, a Kalman filter that is asked to "draw" gives a path
            given the data of those steps alone, and so does a particle filter for any query.
    """

    kind: QueryKind
    key: Key | None
    dummy_weights: Mapping[str, Array]
    plate_rank: int
    origins: Array | None = None
    keys_drawn: Iterator[int] = field(default_factory=itertools.count)

    @property
    def is_draw(self) -> bool:
        """Whether the query asks for new draws of the observations."""
        return self.kind in ("one_step", "others_draw")

    @property
    def is_two_sided(self) -> bool:
        """Whether each observed entry is given all the others, the later ones too."""
        return self.kind in ("others", "others_draw")


class Goal(NamedTuple):
    """What a run must compute.

    By default it gives every site with its value and its density, entry by entry. The evidence of a
    chain is not split among entries, though, unless a query asks for that.

    Attributes:
        wants_total: Only the sum of each site's density is read, so a panel may be compacted.
        acceleration: Which methods an accelerated model applies.
        marks_decisions: Primitives mark what decides their exits and branches, for an analysis.
        source: In a symbolic run, gives the input of the graph that stands for a name.
    """

    wants_total: bool = False
    query: Query | None = None
    acceleration: Literal["all", "marginalize", "none"] = "all"
    marks_decisions: bool = False
    source: Callable[[str], Array] | None = None


class Run(Messenger):
    """The outermost handler of a run whose goal is stated.

    Attributes:
        outputs: The flags and other side outputs that the model has emitted, by key.
        reports: What each primitive did, for `explain`.
        verdicts: If the model is accelerated, each latent's method and the reasons for it.
        has_marginalised_sites: Whether it leaves any site out of the trace.
        accelerated_models: How many have been called. One may wrap another.
    """

    def __init__(self, goal: Goal) -> None:
        super().__init__()
        self.goal = goal
        self.outputs: list[tuple[Hashable, Any]] = []
        self.reports: list[Any] = []
        self.verdicts: Mapping[str, str] | None = None
        self.has_marginalised_sites = False
        self.accelerated_models = 0

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def process_message(self, msg: Message) -> None:
        """Convert NumPy data to JAX if the site's support is traced.

        NumPyro would validate NumPy data with NumPy, which fails if a latent bounds the support.
        """
        if msg["type"] == "sample" and isinstance(msg["value"], (np.ndarray, np.generic)):
            if any(map(jax_internals.is_tracer, jax.tree.leaves(msg["fn"].support))):
                msg["value"] = jnp.asarray(msg["value"])


@dataclass(frozen=True)
class InferenceMode:
    """The goal of a run, and the handlers in force that change what a primitive must do."""

    goal: Goal
    run: Run | None  # None if the goal is inferred
    callers: Callers
    enum: Handler | None  # NumPyro's `enum` handler
    summing_trace: handlers.trace | None  # the trace whose sites funsor will contract
    constraining_trace: handlers.trace | None  # the trace that `get_samples()` reads
    is_guide: bool
    is_seeded: bool
    is_potential: bool
    init_strategy: InitStrategy | None

    @classmethod
    def of(cls, stack: Sequence[Handler]) -> "InferenceMode":
        run = innermost(Run, stack)
        found = Callers() if run else callers.read_callers(stack)
        wants_more = found.reads_elbo_term or found.is_enum_elbo or found.wants_terms
        enums = filter(numpyro_internals.is_enum, reversed(stack))
        traces = (h for h in reversed(stack) if isinstance(h, handlers.trace))
        return cls(
            run.goal if run else Goal(wants_total=not (wants_more or found.request)),
            run,
            found,
            next(enums, None),
            next(filter(numpyro_internals.is_enum_trace, traces), None),
            numpyro_internals.constraining_trace(stack),
            numpyro_internals.is_tracing_guide(stack),
            innermost(handlers.seed, stack) is not None,
            any(map(numpyro_internals.is_potential, stack)),
            next(filter(None, map(numpyro_internals.init_strategy_of, stack)), None),
        )

    @property
    def query(self) -> Query | None:
        return self.goal.query

    def asks(self, *kinds: str) -> bool:
        """Whether the goal is a query of one of these kinds."""
        return self.query is not None and self.query.kind in kinds

    @property
    def enumerator(self) -> Handler | None:
        """The handler that wants discrete latents summed out."""
        return self.run if self.query else self.enum

    @property
    def is_starting(self) -> bool:
        """Whether this is the first run of MCMC or SVI."""
        return self.callers.first_trace is not None or self.callers.svi is not None

    @property
    def plate_rank(self) -> int:
        """How many batch axes are left to plates. Funsor enumerates along those further left."""
        if self.query is not None:
            return self.query.plate_rank
        return -(getattr(self.enum, "first_available_dim", None) or -1) - 1

    def sums_out(self, site: Message) -> bool:
        if self.query is not None:
            return site["name"] in self.query.dummy_weights
        return numpyro_internals.wants_enumeration(site)


def innermost(kind: type[H], stack: Sequence[Handler]) -> H | None:
    return next((handler for handler in reversed(stack) if isinstance(handler, kind)), None)
