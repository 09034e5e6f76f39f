"""What each site asks of `accelerate`, and why it was given or refused each method."""

from collections.abc import Iterable, Mapping
from typing import get_args

from scanflow._chains.accelerator import Size
from scanflow._goal import Method
from scanflow._trace.model_info import ModelInfo

METHODS: tuple[Method, ...] = get_args(Method)


class Verdicts:
    """The planner's record, which `explain` shows.

    Attributes:
        requests: Each latent's annotation, which is a method, False or None.
        refusals: For each site that was considered, why each method was refused.
        gains: Why a site's own method was chosen.
    """

    def __init__(self, info: ModelInfo) -> None:
        self.requests = {name: x.infer.get("accelerate") for name, x in info.latents.items()}
        self.refusals: dict[str, dict[str, str]] = {}
        self.gains: dict[str, str] = {}
        self.sizes: dict[str, Size] = {}
        for name, request in self.requests.items():
            if request is not None and request is not False and request not in METHODS:
                raise ValueError(
                    f"site '{name}': infer[\"accelerate\"] must be False or one of "
                    f"{', '.join(map(repr, METHODS))}, but got {request!r}."
                )

    def any_demands(self, names: Iterable[str]) -> bool:
        return any(map(self.requests.get, names))

    def refuse(self, names: Iterable[str], method: str, reason: str) -> None:
        """Record why these sites do not get `method`, or raise if an annotation demands it."""
        for name in names:
            if self.requests[name] == method:
                raise ValueError(
                    f"site '{name}' asks for \"{method}\", which cannot apply: {reason}. Change "
                    "the step, or drop the annotation."
                )
            self.refusals[name][method] = reason

    def in_words(self, methods: Mapping[str, Method]) -> dict[str, str]:
        """For each site, its method, its state's size, and why it got no earlier method."""
        verdicts = {}
        for name, refusals in self.refusals.items():
            by_reason: dict[str, list[str]] = {}
            for method, reason in refusals.items():
                by_reason.setdefault(reason, []).append(method)
            parts = [self.gains[name]] if name in self.gains else []
            if size := self.sizes.get(name):
                members = f" for each of {size.members} members" * (size.members > 1)
                parts.append(f"its state has size {size.state}{members}")
            parts += [f"cannot {' or '.join(x)}: {reason}" for reason, x in by_reason.items()]
            if self.requests[name] is False:
                parts = ["its annotation asks for that"]
            because = f" ({'; '.join(parts)})" * bool(parts)
            verdicts[name] = f"{methods.get(name, 'left alone')}{because}"
        return verdicts
