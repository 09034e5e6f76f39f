"""Recording `break_if`, `continue_if` and `return_if` in the frame being traced.

An exit does not stop the trace. It narrows the frame's mask, so the code after it is live only
where the exit was not taken.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from scanflow._ir.flat import Flat
from scanflow._ir.trees import shape_of
from scanflow._predication.gates import any_live
from scanflow._predication.guards import PathCondition
from scanflow._trace import masks
from scanflow._trace.elements import LinedUp
from scanflow._trace.frame import FRAMES, Exit, ExitKind, Frame, both


def as_code(code: Any, pred: Any, what: str) -> Any:
    """Check that `code` is a valid exit code, and return it."""
    is_integer = isinstance(code, (int, np.integer)) or hasattr(code, "dtype")
    if not is_integer or not jnp.issubdtype(jnp.result_type(code), jnp.integer):
        raise TypeError(f"{what}: `code` must be a positive integer, but got {code!r}.")
    if isinstance(code, int) and code <= 0 and pred is not False:
        raise ValueError(
            f"{what}: `code` must be positive, since 0 means no exit and negative codes are "
            f"reserved, but got {code}."
        )
    return code


def leave(kind: ExitKind, pred: Any, code: Any = 0, value: Flat | None = None) -> None:
    """Record an exit that is taken where the boolean array `pred` holds, and narrow the mask."""
    what = f"sf.{kind}_if"
    frame = _innermost_frame(kind, what)
    before = frame.condition
    shape = masks.common_shape(shape_of(before.mask), pred.shape, f"the predicate of {what}")
    if masks.common_shape(shape, np.shape(code), f"the code of {what}") != shape:
        raise ValueError(
            f"{what}: `code` has shape {np.shape(code)}, but the predicate has shape {shape}. Give "
            "one code, or one for each element of the predicate."
        )
    frame.enter()
    for decided in (pred, jnp.asarray(code)):
        is_own = decided.shape == shape and not masks.is_enumerated(decided)
        frame.lined_up.append(LinedUp(decided, 0 if is_own and shape else None, shape))

    written = pred if kind == "continue" else None
    pred = frame.context.decision(pred, "exit")
    # An exit is decided only where the code before it is live.
    pred, code = PathCondition(_any_live(frame), before.depth).guard(
        (pred, jnp.asarray(code, "int32"))
    )
    frame.exits.append(Exit(kind, both(before.mask, pred), code, value, before.depth, written))
    if kind == "continue":
        frame.unskipped = both(frame.unskipped, ~pred)
    frame.condition = PathCondition(both(before.mask, ~pred), before.depth + 1)
    frame.masks.append(_any_live(frame))


def _any_live(frame: Frame) -> Any:
    """Return whether any element reaches the current point, or None if that is certain."""
    return both(
        frame.entered, None if frame.condition.mask is None else any_live(frame.condition.mask)
    )


def _innermost_frame(kind: ExitKind, what: str) -> Frame:
    """Return the current frame, after checking that the exit has a loop or a function to leave."""
    targets = ("function",) if kind == "return" else ("loop", "map")
    target = next((f for f in reversed(FRAMES) if f.context.kind in targets), None)
    if target is None and kind == "return":
        raise ValueError(
            f"{what} was called outside a function that can return early. Decorate the function "
            "with @sf.early_return."
        )
    if target is None:
        raise ValueError(
            f"{what} was called outside a loop; those of jax.lax and NumPyro do not count. Call it "
            "in sf.scan or sf.while_loop, or to leave a function, use sf.return_if."
        )
    if target.context.kind == "map":
        raise ValueError(
            f"{what} was called directly in sf.map, whose elements are independent and have no "
            "loop to leave. Call it in an sf.scan inside the mapped function, or use sf.cond."
        )
    FRAMES[-1].require_current(
        what, "Remove that transformation, or return the predicate from it and exit after the call."
    )
    return FRAMES[-1]
