"""The state of one step, branch or function while it is being traced."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from scanflow._compat import jax_internals, numpyro_internals
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._goal import Goal, InferenceMode, Run, innermost
from scanflow._ir.flat import Flat
from scanflow._ir.graph import new_input
from scanflow._ir.marks import Role, mark
from scanflow._log import Log
from scanflow._predication.guards import PathCondition
from scanflow._sites.placeholder import Placeholder, ValuedSites
from scanflow._sites.record import Site
from scanflow._trace.assumptions import Assumptions
from scanflow._trace.elements import LinedUp
from scanflow._types import Array, Mask, Shape, Shaped, Tensor, Traced

H = TypeVar("H")
Kind = Literal["loop", "map", "branch", "function"]
ExitKind = Literal["break", "continue", "return"]

# The frames being traced, outermost first. Global, like NumPyro's own stack of handlers.
FRAMES: list["Frame"] = []


class Exit(NamedTuple):
    kind: ExitKind
    taken: Mask
    code: Array
    value: Flat | None  # what a return gives
    depth: int
    predicate: Mask | None = None  # as the user wrote it


class Observed(NamedTuple):
    """A site that a `trace` outside the frame is waiting for."""

    source: Message | Site
    observers: list[Handler]
    condition: PathCondition


class LatentInput(NamedTuple):
    """A latent site whose value is an input of the step's graph, for a pass to deal with."""

    value: Traced
    choices: np.ndarray | None  # the values of a discrete one


class Context:
    """The point at which a primitive was called. It outlasts the traces of the primitive's body."""

    def __init__(
        self, primitive: str, kind: Kind, length: int | None = None, reverse: bool = False
    ):
        self.primitive, self.kind, self.length, self.reverse = primitive, kind, length, reverse
        self.trace = jax_internals.current_trace()
        # Outside `jit` the primitive runs once, and one program for all its work compiles fastest.
        self.is_eager = not jax_internals.is_staging()
        self.handlers = list(numpyro_internals.STACK)
        self._frames = list(FRAMES)
        self.outermost: Context = FRAMES[0].context if FRAMES else self
        self.mode = InferenceMode.of(real_handlers())
        # What was asked of the outside: once only, however often the body is traced.
        self.replies: dict[Hashable, Message] = {}
        self.assumptions = Assumptions()
        self.log = Log()
        # Of the outermost primitive: whether it has exits or branches, and the users' series in it.
        self.has_decisions = False
        self.data: list[tuple[str, Tensor]] = []

    def decision(self, value: Array, role: Role) -> Array:
        """Note that `value` decides an exit or a branch."""
        self.outermost.has_decisions = True
        return mark(value, role) if self.mode.goal.marks_decisions else value

    def note_data(self, series: Iterable[tuple[str, Any]]) -> None:
        self.outermost.data += [pair for pair in series if not jax_internals.is_tracer(pair[1])]

    def find(self, kind: type[H]) -> H | None:
        """The innermost real handler of a class around this primitive."""
        return innermost(kind, list(map(real_handler, self.handlers)))

    def require(self, kind: type[H]) -> H:
        handler = self.find(kind)
        assert handler is not None
        return handler

    def loops_under(self, handler: Handler | None) -> "list[Frame]":
        """The loops around this primitive that stand inside a real handler."""
        proxies = (h for h in self.handlers if isinstance(h, HandlerProxy) and h.real is handler)
        return next((proxy.loops for proxy in proxies), [])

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
    condition: PathCondition
    trace: Any = field(default_factory=jax_internals.current_trace)

    # Inputs of the graph, each with its value at the first step or with its whole series.
    inputs: list[tuple[Any, Any]] = field(default_factory=list)
    series: dict[Any, tuple[Any, Any]] = field(default_factory=dict)
    entered: Any = None  # whether any element of a loop is left
    latent_inputs: dict[str, LatentInput] = field(default_factory=dict)
    nested: list[tuple] = field(default_factory=list)  # the loops in a map that it may pack
    used_placeholder: Placeholder | None = None  # after which no site may follow
    # What is being traced, if it is something in which no site or exit may stand.
    closed_by: str | None = None
    undrawn: list[tuple[str, Any]] = field(default_factory=list)  # tails that had no key

    exits: list[Exit] = field(default_factory=list)
    masks: list[Any] = field(default_factory=list)  # whether anything is live, after each exit
    unskipped: Any = None  # where no `continue_if` held, whatever the other exits did
    sites: list[Observed] = field(default_factory=list)
    site_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    lined_up: list[LinedUp] = field(default_factory=list)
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
        return self.condition.mask is not None or self.context.length == 0

    def new_input(self, like: Any, first_value: Tensor) -> Array:
        with jax_internals.under_trace(self.trace):
            tracer = new_input(like)
        self.inputs.append((tracer, first_value))
        return tracer

    def latent_input(self, name: str, like: Shaped, choices: np.ndarray | None = None) -> Array:
        """The value of a site that a pass will deal with. Branches that hold the site share it."""
        if name in self.latent_inputs:
            value, known = self.latent_inputs[name]
            choices = None if known is None or choices is None else np.union1d(known, choices)
        else:
            first = np.full(like.shape, 0 if choices is None else choices[0], like.dtype)
            value = self.new_input(first, first)
        self.latent_inputs[name] = LatentInput(value, choices)
        return value

    def choose(self, name: str, choices: np.ndarray, shape: Shape) -> Array:
        return self.latent_input(name, jax.ShapeDtypeStruct(shape, jnp.result_type(int)), choices)

    def record(self, source: Message | Site, observers: list[Handler]) -> Observed:
        site = Observed(source, observers, self.condition)
        message = source.message if isinstance(source, Site) else source
        if self.used_placeholder is None:
            self.sites.append(site)
        elif message["type"] == "sample":
            self.used_placeholder.refuse(f"the later site '{message['name']}'")
        return site

    def enter(self) -> None:
        """Make `entered`, which a loop needs as soon as it has an exit."""
        if self.is_loop and self.entered is None:
            self.entered = self.new_input(np.array(True), np.array(True))

    def step_of(self, series: Tensor, key: Hashable = None) -> Array:
        """This step's row of a series from outside, which the loop then scans over."""
        key = id(series) if key is None else key
        if key not in self.series:
            row = jax_internals.row_type(series)
            with jax_internals.under_trace(self.trace):
                self.series[key] = new_input(row), series
        return self.series[key][0]

    @property
    def index(self) -> Array:
        """The position of this step in `xs`."""
        return self.step_of(np.arange(self.context.length or 0), "index")

    @property
    def count(self) -> Array:
        """How many steps come before this one."""
        return (self.context.length or 0) - 1 - self.index if self.context.reverse else self.index

    def require_current(self, what: str, remedy: str) -> None:
        if self.closed_by is not None:
            raise ValueError(
                f"{what} is inside {self.closed_by} of {self.context.primitive}, which may only "
                "look at the new carry. Move it to the end of the step, and carry its result."
            )
        if jax_internals.current_trace() is not self.trace:
            raise ValueError(
                f"{what} is inside a JAX transformation (jit, vmap, grad, or a lax loop or branch) "
                f"within {self.context.primitive}, and cannot get out of it. {remedy}"
            )

    def owns(self, value: Array) -> bool:
        """Whether `value` was computed in this frame or in one inside it."""
        return any(jax_internals.belongs_to(value, f.trace) for f in FRAMES[FRAMES.index(self) :])


class HandlerProxy(Messenger):
    """Acts inside `frame` for `handler`, which is just outside it and may be a proxy too."""

    def __init__(self, handler: Handler, frame: Frame) -> None:
        super().__init__()
        self.handler, self.frame = handler, frame
        outer = handler if isinstance(handler, HandlerProxy) else None
        self.real: Handler = outer.real if outer else handler
        self.loops: list[Frame] = (outer.loops if outer else []) + [frame] * frame.is_loop


class StepHandler(Messenger):
    """A handler of scanflow's own, which knows that it acts on one step of the loops around it."""

    def process_message(self, msg: Message) -> None:
        self.process_step(msg, [])

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        raise NotImplementedError


@contextmanager
def stating(goal: Goal) -> Iterator[Run]:
    """Run a `with` block as a model of its own, with a goal that need not be inferred."""
    frames = list(FRAMES)
    FRAMES.clear()
    try:
        with numpyro_internals.using_stack([]), Run(goal) as run:
            yield run
    finally:
        FRAMES[:] = frames


def whole_series(value: object) -> object:
    """All that `value` is at any step, if it is a row of a series; or else itself."""
    for frame in reversed(FRAMES):
        value = next((whole for row, whole in frame.series.values() if row is value), value)
    return value


def current_mode() -> InferenceMode:
    return FRAMES[-1].context.mode if FRAMES else InferenceMode.of(real_handlers())


def placeholder(what: str, sites: str, like: Shaped) -> Placeholder:
    """What stands for an array that depends on these hidden sites."""
    trace = current_mode().constraining_trace
    if trace is not None:  # so that `get_samples()` leaves it out
        ValuedSites.watching(trace)
    return Placeholder(
        what, sites, jax.ShapeDtypeStruct(like.shape, like.dtype), note_placeholder_use
    )


def note_placeholder_use(value: Placeholder) -> None:
    """Close the model to further sites, since ones have just stood in for `value`."""
    mode = current_mode()
    trace = mode.summing_trace or mode.constraining_trace
    if any(frame.context.kind == "loop" for frame in FRAMES):
        value.refuse("the next step")
    if FRAMES:
        FRAMES[-1].used_placeholder = value
    elif trace is not None and trace.fn is not None:  # else its owner holds its dict already
        ValuedSites.watching(trace).used_placeholder = value
    elif mode.query is None:
        value.refuse("a function of arrays")


def real_handler(handler: Handler) -> Handler:
    return handler.real if isinstance(handler, HandlerProxy) else handler


def real_handlers() -> list[Handler]:
    return list(map(real_handler, numpyro_internals.STACK))


def both(first: Any, second: Any) -> Any:
    """The conjunction of two masks, either of which may be None for true."""
    if first is None or second is None:
        return second if first is None else first
    return jnp.logical_and(first, second)


def in_loop() -> bool:
    return any(frame.is_loop for frame in FRAMES)
