"""The state of one step, branch or function while it is being traced.

A `Context` belongs to one call of a primitive, such as `sf.scan`. A `Frame` belongs to one trace of
one of its bodies, and collects the sites, exits and inputs that the body produces. A context can
have several frames: one for each branch, and a new one whenever a body is traced again.
"""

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
    """One call of `break_if`, `continue_if` or `return_if`.

    Attributes:
        taken: Where the exit is reached and its predicate holds.
        value: What a `return_if` returns.
        depth: How many exits precede it.
        predicate: For a `continue_if`, the predicate before it was combined with the frame's mask.
    """

    kind: ExitKind
    taken: Mask
    code: Array
    value: Flat | None
    depth: int
    predicate: Mask | None = None


class Recorded(NamedTuple):
    """A site that a frame has recorded, whether latent, observed or deterministic.

    Attributes:
        source: Its message, or its record if it comes from an inner primitive.
        observers: The `trace` handlers outside the frame, or their proxies, that wait for it.
        condition: The path condition under which it ran.
    """

    source: Message | Site
    observers: list[Handler]
    condition: PathCondition


class LatentInput(NamedTuple):
    """A latent site whose value is an input of the step's graph, to be handled by a chain."""

    value: Traced
    choices: np.ndarray | None  # the values of a discrete one


class Context:
    """The surroundings of one call of a primitive: its JAX trace, handlers and inference mode.

    It persists across all the traces of the primitive's bodies.
    """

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
        # The params, plates and keys obtained from the outer handlers. Each is requested only once,
        # however often the body is traced.
        self.replies: dict[Hashable, Message] = {}
        self.assumptions = Assumptions()
        self.log = Log()
        # Under `infer_discrete`: finds the paths of all loops, once one has a site to sum out.
        self.decode_model: Callable[[], None] | None = None
        self.window: Any = None  # a `Window`, if a backtest wants only some steps of this loop
        # These two are kept on the outermost context only: whether there is any exit or branch
        # inside it, and the user's concrete data, each array with a name for error messages.
        self.has_decisions = False
        self.data: list[tuple[str, Tensor]] = []

    def decision(self, value: Array, role: Role) -> Array:
        """Note that `value` decides an exit or a branch, and mark it if the goal asks for that."""
        self.outermost.has_decisions = True
        return mark(value, role) if self.mode.goal.marks_decisions else value

    def note_data(self, series: Iterable[tuple[str, Any]]) -> None:
        """Remember the concrete ones among these named arrays, so that `nans` can name them."""
        self.outermost.data += [pair for pair in series if not jax_internals.is_tracer(pair[1])]

    def find(self, kind: type[H]) -> H | None:
        """The innermost real handler of a class around this primitive."""
        return innermost(kind, list(map(real_handler, self.handlers)))

    def require(self, kind: type[H]) -> H:
        handler = self.find(kind)
        assert handler is not None
        return handler

    def loops_under(self, handler: Handler | None) -> "list[Frame]":
        """Return the loops between a real handler and this primitive, outermost first."""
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
    """What has been collected so far while tracing one body.

    Attributes:
        label: Tells apart the bodies of one primitive, such as its branches.
        condition: The path condition at the current point. Each exit narrows it.
        inputs: The inputs of the graph, each as its tracer and its value at the first step.
        series: The scanned inputs, each as the tracer of one row and the whole series.
        entered: In a loop with exits, whether any element is still running as the step begins.
        nested: In a map, the inner loops that have been offered for compaction.
        used_placeholder: A placeholder that was used as an array. No sample site may follow it.
        closed_by: While code that may have no sites or exits is traced, its name, such as `until`.
        undrawn: The inputs that stand for the tails of short series, where there was no key to draw
            them, with the names of their sites.
        masks: For each exit, whether any element is live after it.
        unskipped: Where no `continue_if` held, whatever the other exits did.
        lined_up: The results that are masked element by element.
        postponed: The requests for params whose initial values are computed in this body.
        checks: Functions to call once the body has returned.
        writes: For each array made by `write_rows`, by its `id`: the array, the array before the
            write, the indices and the rows.
    """

    context: Context
    label: str
    condition: PathCondition
    trace: Any = field(default_factory=jax_internals.current_trace)

    inputs: list[tuple[Any, Any]] = field(default_factory=list)
    series: dict[Any, tuple[Any, Any]] = field(default_factory=dict)
    entered: Any = None
    latent_inputs: dict[str, LatentInput] = field(default_factory=dict)
    nested: list[tuple] = field(default_factory=list)
    used_placeholder: Placeholder | None = None
    closed_by: str | None = None
    undrawn: list[tuple[str, Any]] = field(default_factory=list)

    exits: list[Exit] = field(default_factory=list)
    masks: list[Any] = field(default_factory=list)
    unskipped: Any = None
    sites: list[Recorded] = field(default_factory=list)
    site_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    lined_up: list[LinedUp] = field(default_factory=list)
    keys_drawn: int = 0
    postponed: list[tuple[Any, Message]] = field(default_factory=list)
    checks: list[Callable[[], None]] = field(default_factory=list)
    writes: dict[int, tuple[Any, Any, Any, Any]] = field(default_factory=dict)

    @property
    def is_loop(self) -> bool:
        return self.context.length is not None

    @property
    def may_be_dead(self) -> bool:
        return self.condition.mask is not None or self.context.length == 0

    def new_input(self, like: Any, first_value: Tensor) -> Array:
        """Add an input to this frame's graph, and return its tracer."""
        with jax_internals.under_trace(self.trace):
            tracer = new_input(like)
        self.inputs.append((tracer, first_value))
        return tracer

    def latent_input(self, name: str, like: Shaped, choices: np.ndarray | None = None) -> Array:
        """Return the latent input that stands for a site's value.

        Branches that hold the same site share one input, which takes the union of their `choices`.
        """
        if name in self.latent_inputs:
            value, known = self.latent_inputs[name]
            choices = None if known is None or choices is None else np.union1d(known, choices)
        else:
            first = np.full(like.shape, 0 if choices is None else choices[0], like.dtype)
            value = self.new_input(first, first)
        self.latent_inputs[name] = LatentInput(value, choices)
        return value

    def choose(self, name: str, choices: np.ndarray, shape: Shape) -> Array:
        """Return the integer latent input of a discrete site that takes the values `choices`."""
        return self.latent_input(name, jax.ShapeDtypeStruct(shape, jnp.result_type(int)), choices)

    def record(self, source: Message | Site, observers: list[Handler]) -> Recorded:
        site = Recorded(source, observers, self.condition)
        message = source.message if isinstance(source, Site) else source
        if self.used_placeholder is None:
            self.sites.append(site)
        elif message["type"] == "sample":
            self.used_placeholder.refuse(f"the later site '{message['name']}'")
        return site

    def enter(self) -> None:
        """Create the input `entered`, which a loop needs as soon as it has an exit."""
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
        """Raise unless a site or an exit, described by `what`, is allowed at this point."""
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
    """A handler of scanflow's own that is told which loops lie between it and each site.

    Its proxy calls `process_step` with those loops, and does no slicing of series on its behalf.
    """

    def process_message(self, msg: Message) -> None:
        self.process_step(msg, [])

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        raise NotImplementedError


@contextmanager
def stating(goal: Goal) -> Iterator[Run]:
    """Run a `with` block as a separate model with this goal, hiding all handlers and frames."""
    frames = list(FRAMES)
    FRAMES.clear()
    try:
        with numpyro_internals.using_stack([]), Run(goal) as run:
            yield run
    finally:
        FRAMES[:] = frames


def whole_series(value: object) -> object:
    """Return the series of which `value` is the current row, or `value` itself if it is no row."""
    for frame in reversed(FRAMES):
        value = next((whole for row, whole in frame.series.values() if row is value), value)
    return value


def current_mode() -> InferenceMode:
    return FRAMES[-1].context.mode if FRAMES else InferenceMode.of(real_handlers())


def placeholder(what: str, sites: str, like: Shaped) -> Placeholder:
    """Make a `Placeholder` for the array `what`, which depends on the marginalised `sites`."""
    trace = current_mode().constraining_trace
    if trace is not None:  # so that `get_samples()` leaves it out
        ValuedSites.watching(trace)
    return Placeholder(
        what, sites, jax.ShapeDtypeStruct(like.shape, like.dtype), note_placeholder_use
    )


def note_placeholder_use(value: Placeholder) -> None:
    """Forbid any further sample site, because an array of ones has just stood in for `value`.

    Where later sites cannot be watched, or a later step could read the ones, this raises at once.
    Outside every primitive, the run of a query lets the use pass.
    """
    mode = current_mode()
    trace = mode.summing_trace or mode.constraining_trace
    if any(frame.context.kind == "loop" for frame in FRAMES):
        value.refuse("the next step")
    if FRAMES:
        FRAMES[-1].used_placeholder = value
    # A trace without `fn` is a `with` block, whose caller already holds the dict of sites.
    elif trace is not None and trace.fn is not None:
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
