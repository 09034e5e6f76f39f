"""Avoiding a `select` over a whole array when branches change only a few of its rows.

If every branch returns the same outer array with some rows written, those row updates are applied
to it directly. For example,

    cond(p, lambda: buffer.append(x), lambda: buffer)

writes one row of `buffer.data` under the mask `p`. That costs one row, where a `select` would cost
the whole capacity. It also lets an enclosing loop see a row write, which it can defer.
"""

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
    """The outer array that a leaf equals apart from row writes, or None if there is none.

    It is not a pytree, so staging leaves the array alone and its identity can be compared.
    """

    array: Array | None


class BranchResult(NamedTuple):
    """The result of one branch or return, with the origin and the row writes of each leaf."""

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
    """The leaves for which every branch returns the same outer array, apart from row writes.

    The branches' results must have one structure. With `has_zeros`, a further branch returns zeros,
    so no leaf is shared.
    """

    def __init__(self, branches: Sequence[BranchResult], has_zeros: bool = False) -> None:
        columns = () if has_zeros else zip(*(branch.origins for branch in branches), strict=True)
        self._arrays = {
            i: first.array
            for i, (first, *others) in enumerate(columns)
            if first.array is not None and all(other.array is first.array for other in others)
        }

    def to_compute(self, branch: BranchResult) -> BranchResult:
        """Keep what a branch must evaluate: the writes of shared leaves, and the other leaves."""
        leaves = [None if i in self._arrays else x for i, x in enumerate(branch.value.leaves)]
        writes = [rows if i in self._arrays else None for i, rows in enumerate(branch.writes)]
        return BranchResult(branch.value._replace(leaves=leaves), [], writes)

    def values(self, computed: Sequence[BranchResult]) -> list[Flat]:
        """Apply all branches' writes to the shared arrays, and put those into every result.

        The writes of a branch that is not taken are masked, so they change nothing.
        """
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
