"""What each primitive tells `explain` about itself."""

import inspect
from collections.abc import Callable, Iterable
from typing import NamedTuple

from scanflow._log import Log
from scanflow._sites.record import Site
from scanflow._trace.frame import FRAMES, Context


class Report(NamedTuple):
    """What one call of a primitive did: its sites, its decisions and its carry's promotions."""

    title: str
    depth: int  # how many primitives surround it
    length: int | None
    sites: tuple[str, ...]
    log: Log
    promotions: tuple[str, ...]


def report(
    context: Context,
    functions: Iterable[Callable],
    sites: Iterable[Site],
    promotions: Iterable[str] = (),
) -> None:
    """Add a `Report` to the current `Run`, if one of scanflow's tools is running the model."""
    if context.mode.run is not None:
        names = ", ".join(map(_label, functions))
        title = f"{context.primitive} of {names}" if names else context.primitive
        facts = tuple(site.spec.name for site in sites), context.log, tuple(promotions)
        context.mode.run.reports.append(Report(title, len(FRAMES), context.length, *facts))


def _label(function: Callable) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__name__", type(function).__name__)
    return name if code is None else f"{name} (line {code.co_firstlineno})"
