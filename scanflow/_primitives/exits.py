"""`break_if`, `continue_if` and `return_if`."""

from typing import Any

from jax.typing import ArrayLike

from scanflow._ir.flat import flatten
from scanflow._primitives.errors import user_facing
from scanflow._trace.exits import as_code, leave
from scanflow._trace.masks import as_predicate


@user_facing
def break_if(pred: ArrayLike, code: ArrayLike = 1) -> None:
    """Leave the nearest enclosing loop where `pred` holds, like `if pred: break`.

    Sites before this call count; the rest of the step, its new carry and its output do not.

    Args:
        pred: A boolean, or an array of them that stops elements one by one.
        code: A positive integer, reported in `Status.code`.
    """
    mask = as_predicate(pred, "the predicate of sf.break_if")
    leave("break", mask, as_code(code, pred, "sf.break_if"))


@user_facing
def continue_if(pred: ArrayLike) -> None:
    """Skip the rest of this step where `pred` holds, like `if pred: continue`.

    Sites before this call count. The carry stays as it was, and the step's output is zero. For a
    step without data, in which the state should still move, use `observe`.
    """
    leave("continue", as_predicate(pred, "the predicate of sf.continue_if"))


@user_facing
def return_if(pred: ArrayLike, value: Any = None, code: ArrayLike = 1) -> None:
    """Leave the nearest `@early_return` function where `pred` holds, like `if pred: return`.

    Args:
        pred: A boolean, or an array of them that returns element by element.
        value: What the function then gives. None means zeros shaped like its final value.
        code: A positive integer, reported in `Result.code`.
    """
    mask = as_predicate(pred, "the predicate of sf.return_if")
    code = as_code(code, pred, "sf.return_if")
    leave("return", mask, code, None if value is None else flatten(value, "value"))
