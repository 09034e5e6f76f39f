"""The progress bar, for a terminal or a notebook."""

from tqdm.auto import tqdm


class Progress:
    """Counts the transitions of one chain, out of a total that grows as more are needed.

    The bar holds their ratio, since a notebook's widget keeps the total that it began with.
    """

    def __init__(self, expected: int, is_shown: bool) -> None:
        self._done, self._expected = 0, expected
        layout = "{desc}{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        self._bar = tqdm(
            desc="compiling: ", total=1.0, bar_format=layout, miniters=0, disable=not is_shown
        )

    def begin(self, stage: str, steps: int = 0) -> None:
        """Name the next stage, and give its length if that is known."""
        self._expected = self._done + steps if steps else self._expected
        self._bar.set_description(stage)

    def advance(self, steps: int) -> None:
        self._done += steps
        self._bar.n = self._done / max(self._expected, self._done)
        self._bar.set_postfix_str(f"step {self._done}", refresh=False)
        self._bar.update(0)

    def close(self) -> None:
        self._bar.close()
