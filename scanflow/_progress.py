"""The progress bar, for a terminal or a notebook."""

import time
from typing import Self

from tqdm.auto import tqdm

PATIENCE = 3.0  # seconds of work before the bar of `Progress.if_slow` appears


class Progress:
    """Counts steps, out of a total that grows as more are needed.

    The bar holds their ratio, since a notebook's widget keeps the total that it began with.
    """

    def __init__(self, expected: int, is_shown: bool, noun: str = "step") -> None:
        self._done, self._expected, self._noun = 0, expected, noun
        self._stage, self._start, self._delay = "compiling", time.perf_counter(), float("inf")
        self._bar = self._new_bar() if is_shown else None

    @classmethod
    def if_slow(cls, stage: str, expected: int) -> Self:
        """A bar that appears only if work is still left after a few seconds."""
        progress = cls(expected, False, "draw")
        progress._stage, progress._delay = stage, PATIENCE
        return progress

    def _new_bar(self) -> tqdm:
        layout = "{desc}{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        return tqdm(desc=f"{self._stage}: ", total=1.0, bar_format=layout, miniters=0)

    def begin(self, stage: str, steps: int = 0) -> None:
        """Name the next stage, and give its length if that is known."""
        self._stage, self._expected = stage, self._done + steps if steps else self._expected
        if self._bar is not None:
            self._bar.set_description(stage)

    def advance(self, steps: int) -> None:
        if not self._done:  # the first steps include compilation, which says nothing of the rest
            self._start = time.perf_counter()
        self._done += steps
        is_due = time.perf_counter() - self._start >= self._delay and self._done < self._expected
        if self._bar is None and is_due:
            self._bar = self._new_bar()
        if self._bar is not None:
            self._bar.n = self._done / max(self._expected, self._done)
            self._bar.set_postfix_str(f"{self._noun} {self._done}", refresh=False)
            self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
