"""What each primitive tells `explain` about itself."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from scanflow._sites.record import Site
from scanflow._tracing.frame import FRAMES, Context

# The loop of one step in which decoders run a model. It is none of the user's.
WHOLE_MODEL = "the model"


class Report(NamedTuple):
    title: str
    depth: int
    length: int | None
    sites: tuple[str, ...]
    path: str
    promotions: tuple[str, ...]


_listeners: list[list[Report]] = []


@contextmanager
def listening() -> Iterator[list[Report]]:
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def report(
    context: Context,
    functions: Iterable[Callable],
    sites: Iterable[Site],
    path: Callable[[], str],
    promotions: Iterable[str] = (),
) -> None:
    if _listeners and context.primitive != WHOLE_MODEL:
        names = ", ".join(map(_label, functions))
        title = f"{context.primitive} of {names}" if names else context.primitive
        site_names = tuple(site.info.name for site in sites)
        depth = sum(frame.context.primitive != WHOLE_MODEL for frame in FRAMES)
        facts = context.length, site_names, path(), tuple(promotions)
        _listeners[-1].append(Report(title, depth, *facts))


def _label(function: Callable) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__name__", type(function).__name__)
    return name if code is None else f"{name} (line {code.co_firstlineno})"
