"""The state of one step, branch or function while it is being traced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from scanflow._compat import jax_internals, numpyro_internals
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._sites.record import Site
from scanflow._staging.graph import new_input
from scanflow._staging.guards import Reach

Kind = Literal["loop", "map", "branch", "function"]
ExitKind = Literal["break", "continue", "return"]

# The frames being traced, outermost first. Global, like NumPyro's own stack of handlers.
FRAMES: list["Frame"] = []


class Exit(NamedTuple):
    kind: ExitKind
    taken: Any
    code: Any
    value: Any  # what a return gives, flattened
    depth: int


class Observed(NamedTuple):
    """A site that a `trace` outside the frame is waiting for."""

    source: Message | Site
    observers: list[Handler]
    reach: Reach


class Choice(NamedTuple):
    """A site that the loop sums out. The step sees `value`, an input of its graph."""

    value: Any
    values: np.ndarray


class Context:
    """The point at which a primitive was called. It outlasts the traces of the primitive's body."""

    def __init__(
        self, primitive: str, kind: Kind, length: int | None = None, reverse: bool = False
    ):
        self.primitive, self.kind, self.length, self.reverse = primitive, kind, length, reverse
        self.trace = jax_internals.current_trace()
        self.handlers = list(numpyro_internals.STACK)
        self._frames = list(FRAMES)
        # What was asked of the outside: once only, however often the body is traced.
        self.answers: dict[Any, Any] = {}

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Run a `with` block as if it stood just before the primitive."""
        inside = list(FRAMES)
        FRAMES[:] = self._frames
        try:
            with (
                jax_internals.under_trace(self.trace),
                numpyro_internals.using_stack(self.handlers),
            ):
                yield
        finally:
            FRAMES[:] = inside


@dataclass(eq=False)
class Frame:
    context: Context
    label: str
    reach: Reach
    trace: Any = field(default_factory=jax_internals.current_trace)

    # Inputs of the graph, each with its value at the first step or with its whole series.
    inputs: list[tuple[Any, Any]] = field(default_factory=list)
    series: dict[Any, tuple[Any, Any]] = field(default_factory=dict)
    entered: Any = None  # whether any element of a loop is left
    choices: dict[str, Choice] = field(default_factory=dict)
    undrawn: list[tuple[str, Any]] = field(default_factory=list)  # tails that had no key

    exits: list[Exit] = field(default_factory=list)
    masks: list[Any] = field(default_factory=list)  # whether anything is live, after each exit
    unskipped: Any = None  # where no `continue_if` held, whatever the other exits did
    sites: list[Observed] = field(default_factory=list)
    site_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    keys_drawn: int = 0
    postponed: list[tuple[Any, Message]] = field(default_factory=list)  # params with traced inits
    checks: list[Callable[[], None]] = field(default_factory=list)  # to run after the body
    # The rows written to make an array, by its id: (array, array before, indices, rows).
    writes: dict[int, tuple[Any, Any, Any, Any]] = field(default_factory=dict)

    @property
    def is_loop(self) -> bool:
        return self.context.length is not None

    @property
    def may_be_dead(self) -> bool:
        return self.reach.mask is not None or self.context.length == 0

    def new_input(self, like: Any, first_value: Any) -> Any:
        with jax_internals.under_trace(self.trace):
            tracer = new_input(like)
        self.inputs.append((tracer, first_value))
        return tracer

    def choose(self, name: str, values: np.ndarray, shape: tuple[int, ...]) -> Any:
        """The value of a site that this loop sums out. Branches that hold the site share it."""
        if name in self.choices:
            value, known = self.choices[name]
            values = np.union1d(known, values)
        else:
            first = np.full(shape, values[0], jnp.result_type(int))
            value = self.new_input(first, first)
        self.choices[name] = Choice(value, values)
        return value

    def enter(self) -> None:
        """Make `entered`, which a loop needs as soon as it has an exit."""
        if self.is_loop and self.entered is None:
            self.entered = self.new_input(np.bool_(True), np.bool_(True))

    def step_of(self, series: Any, key: Any = None) -> Any:
        """This step's row of a series from outside, which the loop then scans over."""
        key = id(series) if key is None else key
        if key not in self.series:
            row = jax.ShapeDtypeStruct(
                series.shape[1:],
                jax.dtypes.canonicalize_dtype(series.dtype, allow_extended_dtype=True),
            )
            with jax_internals.under_trace(self.trace):
                self.series[key] = new_input(row), series
        return self.series[key][0]

    @property
    def index(self) -> Any:
        """The position of this step in `xs`."""
        return self.step_of(np.arange(self.context.length or 0), "index")

    @property
    def count(self) -> Any:
        """How many steps come before this one."""
        return (self.context.length or 0) - 1 - self.index if self.context.reverse else self.index

    def require_current(self, what: str, remedy: str) -> None:
        if jax_internals.current_trace() is not self.trace:
            raise ValueError(
                f"{what} is inside a JAX transformation (jit, vmap, grad, or a lax loop or branch) "
                f"within {self.context.primitive}, and cannot get out of it. {remedy}"
            )

    def owns(self, value: Any) -> bool:
        """Whether `value` was computed in this frame or in one inside it."""
        return any(jax_internals.belongs_to(value, f.trace) for f in FRAMES[FRAMES.index(self) :])


class StandIn(Messenger):
    """Acts inside `frame` for `handler`, which is just outside it and may be a stand-in too."""

    def __init__(self, handler: Handler, frame: Frame) -> None:
        super().__init__()
        self.handler, self.frame = handler, frame
        outer = handler if isinstance(handler, StandIn) else None
        self.real: Handler = outer.real if outer else handler
        self.loops: list[Frame] = (outer.loops if outer else []) + [frame] * frame.is_loop


def real_handlers() -> list[Handler]:
    return [h.real if isinstance(h, StandIn) else h for h in numpyro_internals.STACK]


def both(first: Any, second: Any) -> Any:
    """The conjunction of two masks, either of which may be None for true."""
    if first is None or second is None:
        return second if first is None else first
    return jnp.logical_and(first, second)


def in_loop() -> bool:
    return any(frame.is_loop for frame in FRAMES)
