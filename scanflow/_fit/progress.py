"""The progress bar, for a terminal or a notebook."""

from tqdm.auto import tqdm


class Progress(tqdm):
    """Counts the transitions of one chain. Its total grows as more turn out to be needed."""

    total: int

    def begin(self, stage: str, steps: int = 0) -> None:
        """Name the next stage, and give its length if that is known."""
        if steps:
            self.total = self.n + steps
        self.set_description(stage)

    def advance(self, steps: int) -> None:
        self.total = max(self.total, self.n + steps)
        self.update(steps)
