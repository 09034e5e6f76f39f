"""Making errors readable: tracebacks show only the user's code, and hints name the remedy."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import jax

from scanflow._compat.tracebacks import without_own_frames

P = ParamSpec("P")
R = TypeVar("R")

_HINTS: dict[type, str] = {
    jax.errors.TracerBoolConversionError: (
        "scanflow traces a step or a branch once, so Python cannot test its values. Write sf.cond "
        "for `if`, sf.break_if for `if ...: break`, and `&`, `|`, `~` for `and`, `or`, `not`."
    ),
    jax.errors.TracerArrayConversionError: (
        "scanflow traces a step or a branch once, so NumPy cannot read its values. Use jax.numpy, "
        "and index a jnp.asarray, or pass the series as `xs`."
    ),
}


# The user's settings for JAX's dtype and rank promotion. Their functions run under these settings,
# and scanflow's own code runs under JAX's defaults.
_promotion: ContextVar[tuple[str, str]] = ContextVar("promotion", default=("standard", "allow"))


@contextmanager
def _promoting(dtypes: str, ranks: str) -> Iterator[None]:
    with jax.numpy_dtype_promotion(dtypes), jax.numpy_rank_promotion(ranks):
        yield


def call_user(fn: Callable[..., R], *args: object, **kwargs: object) -> R:
    """Call a function of the user's, with their promotion settings restored."""
    with _promoting(*_promotion.get()):
        return fn(*args, **kwargs)


def user_facing(fn: Callable[P, R]) -> Callable[P, R]:
    """Wrap a public function so that it runs under JAX's default promotion settings.

    A `TypeError` or `ValueError` from it gets a hint if there is one, and loses scanflow's frames
    unless JAX's traceback filtering is off.
    """

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        token = _promotion.set((jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value))
        try:
            with _promoting("standard", "allow"):
                return fn(*args, **kwargs)
        except (TypeError, ValueError) as error:
            hint = _HINTS.get(type(error))
            if hint and hint not in getattr(error, "__notes__", ()):
                error.add_note(hint)
            if jax.config.jax_traceback_filtering != "off":  # type: ignore[attr-defined]
                error.__traceback__ = without_own_frames(error.__traceback__)
            raise
        finally:
            _promotion.reset(token)

    return wrapper


def check_function(primitive: str, name: str, function: object, count: int, takes: str) -> None:
    """Raise unless `function` can be called with `count` arguments, which `takes` describes."""
    if not callable(function):
        raise TypeError(
            f"{primitive}: {name} must be callable, but got {type(function).__name__}. Pass the "
            "function itself, without calling it, or wrap a value as in `lambda: value`."
        )
    if inspect.isfunction(function):
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            signature.bind(*range(count))
        except TypeError:
            raise TypeError(
                f"{primitive}: {name} is called with {takes}, but has the signature {signature}. "
                "Make them agree."
            ) from None
