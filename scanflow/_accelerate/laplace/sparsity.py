"""Recovering a sparse Hessian from a few of its products with vectors.

Columns that share no row are summed in one product, and told apart by their labels. A series whose
steps read each other up to b steps apart needs 2b + 1 products, however long it is and however many
independent members it has. What reads what is measured once. A mistake in it costs only speed.

Source: Curtis, Powell and Reid, On the estimation of sparse Jacobian matrices (1974).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from scanflow._accelerate.laplace.energy import Energy, Part

_MOST_COLOURS = 16  # members beyond this number share products, even if they read each other
_WIDEST_BAND = 256
_TRIED_TIMES = 5


class _Pattern(NamedTuple):
    """Which of one part's columns has an entry in each row, for one term."""

    term: int
    part: Part
    rows: np.ndarray  # of this part and the later ones, wherever they have any entry
    band: int
    colours: int
    owners: np.ndarray | None  # the member that each row reads, or -1; None if each has a colour


class Sparsity:
    """The pattern of each term's Hessian among the parts' coordinates."""

    def __init__(self, energy: Energy, point: np.ndarray, random: np.random.Generator) -> None:
        """`point` should be a generic one, at which no entry is zero by accident."""
        self._energy, self._point = energy, point
        self._signs = random.choice([-1.0, 1.0], energy.size)
        self._noise = random.normal(size=energy.size)
        self._times, self.ranks = np.zeros(energy.size, int), np.full(energy.size, -1)
        for rank, part in enumerate(energy.parts):
            self._times[part.indices], self.ranks[part.indices] = part.times, rank
        terms, ranks = range(len(energy.total)), range(len(energy.parts))
        found = (self._pattern(term, rank) for term in terms for rank in ranks)
        self._patterns = [x for x in found if x is not None]

    def is_serial(self, part: Part) -> bool:
        """Whether anything ties the part's steps together."""
        return any(x.band for x in self._patterns if x.part is part)

    def _product(
        self, point: np.ndarray, term: int, columns: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        vector = np.zeros((self._energy.size, 1))
        vector[columns, 0] = values[columns]
        return self._energy.products(point, self._energy.only(term), vector)[:, 0]

    def _pattern(self, term: int, rank: int) -> _Pattern | None:
        part = self._energy.parts[rank]

        def reached(chosen: np.ndarray | slice) -> np.ndarray:
            return self._product(self._point, term, part.indices[chosen], self._noise) != 0

        rows = np.flatnonzero(reached(slice(None)) & (self.ranks >= rank))
        if not rows.size:
            return None
        times = np.unique(np.quantile(part.times, np.linspace(0, 1, _TRIED_TIMES), method="lower"))
        band = max(
            np.abs(self._times[rows] - time)[reached(part.times == time)[rows]].max(initial=0)
            for time in times
        )
        # For each bit of the members' numbers, probe those that have it set and those that do not.
        # A row that reads a single member responds to just one of the two probes.
        owners, is_shared = np.zeros(len(rows), int), np.zeros(len(rows), bool)
        for bit in range(int(part.members.max()).bit_length()):
            is_set, is_clear = (reached(part.members >> bit & 1 == x)[rows] for x in (1, 0))
            owners += is_set << bit
            is_shared |= is_set & is_clear
        count, band = part.members.max() + 1, min(band, _WIDEST_BAND)
        if not is_shared.any():
            return _Pattern(term, part, rows, band, 1, owners)
        if count <= _MOST_COLOURS:
            return _Pattern(term, part, rows, band, count, None)
        owners[is_shared] = -1
        is_own = self.ranks[rows] == rank
        owners[is_own] = part.members[np.searchsorted(part.indices, rows[is_own])]
        return _Pattern(term, part, rows, band, _MOST_COLOURS, owners)

    def hessian(self, point: np.ndarray, term: int) -> sparse.csr_array:
        """A term's Hessian at `point`, in the rows of each part and the columns up to its own."""
        own = (self._columns(point, x) for x in self._patterns if x.term == term)
        return sum(own, start=sparse.csr_array((self._energy.size,) * 2))

    def _columns(self, point: np.ndarray, pattern: _Pattern) -> sparse.coo_array:
        term, part, rows, band, colours, owners = pattern
        length = part.times.max() + 1
        period = min(2 * band + 1, length)
        # The last row and column stand for labels that have no coordinate.
        index = np.full((length + 1, part.members.max() + 2), -1)
        index[part.times, part.members] = part.indices
        entries, first = [], (self._times[rows] - band) * (period < length)
        for phase, colour in np.ndindex(period, colours):
            chosen = (part.times % period == phase) & (part.members % colours == colour)
            product = self._product(point, term, part.indices[chosen], self._signs)[rows]
            times = (first + (phase - first) % period).clip(-1, length)
            members = colour if owners is None else np.where(owners % colours == colour, owners, -1)
            columns = index[times, members]
            kept = (columns >= 0) & (product != 0)
            entries.append((product[kept] * self._signs[columns[kept]], rows[kept], columns[kept]))
        values, *places = map(np.concatenate, zip(*entries, strict=True))
        return sparse.coo_array((values, tuple(places)), shape=(self._energy.size,) * 2)
