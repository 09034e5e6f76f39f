"""A result that is one outside array on every way needs no selecting, only each way's writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scanflow._ir.flat import Flat
from scanflow._predication.guards import PathCondition
from scanflow._trace.frame import Frame
from scanflow._trace.masks import line_up_all
from scanflow._trace.writes import Writes, peel_writes, write_rows
from scanflow._types import Array


@dataclass
class _Origin:
    """The array outside the frame, if any, that a leaf is, apart from some written rows."""

    array: Array | None


class BranchResult(NamedTuple):
    """The result of one branch or return."""

    value: Flat
    origins: list[_Origin]
    writes: list[Writes | None]

    @classmethod
    def of(cls, frame: Frame, value: Flat, condition: PathCondition) -> "BranchResult":
        peeled = [peel_writes(frame, leaf, condition) for leaf in value.leaves]
        origins = [_Origin(None if frame.owns(array) else array) for array, _ in peeled]
        line_up_all(frame, condition.mask, value)
        return cls(condition.guard(value), origins, [writes for _, writes in peeled])


class Shared:
    """The leaves that have one origin on all ways, which must have one structure."""

    def __init__(self, branches: Sequence[BranchResult], has_zeros: bool = False) -> None:
        columns = () if has_zeros else zip(*(branch.origins for branch in branches), strict=True)
        self._arrays = {
            i: first.array
            for i, (first, *others) in enumerate(columns)
            if first.array is not None and all(other.array is first.array for other in others)
        }

    def to_compute(self, branch: BranchResult) -> BranchResult:
        leaves = [None if i in self._arrays else x for i, x in enumerate(branch.value.leaves)]
        writes = [rows if i in self._arrays else None for i, rows in enumerate(branch.writes)]
        return BranchResult(branch.value._replace(leaves=leaves), [], writes)

    def values(self, computed: Sequence[BranchResult]) -> list[Flat]:
        arrays = dict(self._arrays)
        for branch in computed:
            for i, rows in enumerate(branch.writes):
                if rows is not None:
                    arrays[i] = write_rows(arrays[i], rows)
        return [
            branch.value._replace(
                leaves=[arrays.get(i, x) for i, x in enumerate(branch.value.leaves)]
            )
            for branch in computed
        ]
