"""Warnings that point at the user's code."""

import inspect
import itertools
import traceback
import warnings
from pathlib import Path

PACKAGE = Path(__file__).parent


def warn(message: str) -> None:
    """Warn at the line that called scanflow."""
    frames = traceback.walk_stack(inspect.currentframe())
    is_own = (PACKAGE in Path(frame.f_code.co_filename).parents for frame, _ in frames)
    warnings.warn(message, stacklevel=1 + sum(1 for _ in itertools.takewhile(bool, is_own)))
