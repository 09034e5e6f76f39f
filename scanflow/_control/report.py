"""What each primitive tells `explain` about itself."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from scanflow._regions.frame import FRAMES, Context
from scanflow._sites.record import Site

_PACKAGE = Path(__file__).parents[1]


class Report(NamedTuple):
    primitive: str
    location: str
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
    context: Context, sites: Iterable[Site], path: Callable[[], str], promotions: Iterable[str] = ()
) -> None:
    if _listeners:
        callers = reversed(traceback.extract_stack())
        caller = next(frame for frame in callers if _PACKAGE not in Path(frame.filename).parents)
        location = f"{Path(caller.filename).name}:{caller.lineno}"
        names = tuple(site.info.name for site in sites)
        facts = context.length, names, path(), tuple(promotions)
        _listeners[-1].append(Report(context.primitive, location, len(FRAMES), *facts))
