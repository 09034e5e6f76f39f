"""Tracing a body again, when a trace has shown that it rested on a false assumption.

A body is first traced on the most favourable assumptions. Whoever finds one to be false corrects
it in `Assumptions` and raises `Retrace`. `retracing` is the only loop that catches it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from scanflow._types import PyTree, Shape

T = TypeVar("T")
# No correction is ever undone, and each concerns one site, param or leaf. Only a carry can be
# corrected without end, and its promotion has a bound of its own.
_MOST_TRACES = 10_000


@dataclass
class Assumptions:
    """What is assumed of one primitive's body. It outlasts the traces of that body."""

    # Distributions can validate their arguments, as no dead code gives them invalid ones.
    validates: bool = True
    # The carry has these types, once promoted; the sites' shapes are those from before that.
    promotions: list[list[Any]] = field(default_factory=list)
    site_shapes: dict[str, Shape] = field(default_factory=dict)
    # Zeros with each structure that the carry goes through as its first steps fill in its Nones,
    # and whether a step can be skipped on the way.
    filled_carries: list[PyTree] = field(default_factory=list)
    skips_first_steps: bool = False
    # A first carry that funsor enumerates belongs to the state of the loop's discrete chain.
    start_is_state: bool = True
    # The last two are kept by the outermost primitive, for all those inside it.
    not_accelerated: set[str] = field(default_factory=set)  # the sites whose method cannot apply
    read_last_states: set[str] = field(default_factory=set)  # of inner loops' discrete chains

    def forget_carry(self) -> None:
        self.promotions, self.site_shapes = [], {}


class Retrace(Exception):
    """Abandons the trace of the body with these assumptions, or else of the innermost body."""

    def __init__(self, assumptions: Assumptions | None = None) -> None:
        self.assumptions = assumptions


def retracing(assumptions: Assumptions, trace: Callable[[], T]) -> T:
    """The result of the first call of `trace` that raises no `Retrace`."""
    for _ in range(_MOST_TRACES):
        try:
            return trace()
        except Retrace as signal:
            if signal.assumptions is not None and signal.assumptions is not assumptions:
                raise
    raise RuntimeError("the body differs each time it is traced. Remove its Python side effects.")
