"""Warnings and tracebacks that point at the user's code."""

import inspect
import itertools
import traceback
import warnings
from pathlib import Path
from types import TracebackType

PACKAGE = Path(__file__).parents[1]


def warn(message: str) -> None:
    """Warn at the line that called scanflow."""
    frames = traceback.walk_stack(inspect.currentframe())
    is_own = (PACKAGE in Path(frame.f_code.co_filename).parents for frame, _ in frames)
    warnings.warn(message, stacklevel=1 + sum(1 for _ in itertools.takewhile(bool, is_own)))


def without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    """Return a copy of a traceback without scanflow's frames."""
    kept = None
    for frame, line in reversed(list(traceback.walk_tb(trace))):
        if PACKAGE not in Path(frame.f_code.co_filename).parents:
            kept = TracebackType(kept, frame, -1, line)
    return kept
