"""Tracing a body again, when one trace shows that an assumption about it was false.

A body is first traced on the most favourable assumptions. Code that finds one to be false corrects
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
    """What is assumed of one primitive's body. It persists from one trace of that body to the next.

    Attributes:
        validates: Distributions may validate their arguments. This is turned off once validation
            fails in code that may be dead.
        promotions: The types of the carry's leaves after each promotion so far.
        site_shapes: The shapes that the sites had before the carry was promoted.
        filled_carries: Zeros with each structure that the carry takes on, as the first steps
            replace its Nones with arrays.
        skips_first_steps: Whether `continue_if` can skip a step while that happens.
        start_is_state: An initial carry that funsor enumerates belongs to the state of the loop's
            discrete chain.
        not_accelerated: The sites to which their acceleration method cannot apply. The outermost
            primitive keeps this set for all those inside it.
        read_last_states: The final-state sites of inner loops that later code turned out to read.
            The outermost primitive keeps this set too.
        cut: The number of steps after which a backtest ends this loop.
    """

    validates: bool = True
    promotions: list[list[Any]] = field(default_factory=list)
    site_shapes: dict[str, Shape] = field(default_factory=dict)
    filled_carries: list[PyTree] = field(default_factory=list)
    skips_first_steps: bool = False
    start_is_state: bool = True
    not_accelerated: set[str] = field(default_factory=set)
    read_last_states: set[str] = field(default_factory=set)
    cut: Any = None

    def forget_carry(self) -> None:
        self.promotions, self.site_shapes = [], {}


class Retrace(Exception):
    """Abandons the current trace of a body, so that it is traced again.

    That body is the one that owns `assumptions`, or by default the innermost.
    """

    def __init__(self, assumptions: Assumptions | None = None) -> None:
        self.assumptions = assumptions


def retracing(assumptions: Assumptions, trace: Callable[[], T]) -> T:
    """Call `trace` until it finishes without raising `Retrace`, and return its result."""
    for _ in range(_MOST_TRACES):
        try:
            return trace()
        except Retrace as signal:
            if signal.assumptions is not None and signal.assumptions is not assumptions:
                raise
    raise RuntimeError("the body differs each time it is traced. Remove its Python side effects.")
