"""A block-triangular square root R of the inverse Hessian, so that R R' is near the covariance.

The parts are eliminated from the last to the first. Each is cut into blocks, one for each member
and window of time, and entries between two blocks of one part are ignored. So time and memory grow
in proportion to the number of coordinates.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from scanflow._accelerate.laplace.energy import Energy, Part
from scanflow._accelerate.laplace.sparsity import Sparsity
from scanflow._tuning import tuning

_MOST_SOURCES = 1024  # earlier coordinates that one block reads
_TIE_BREAK = 0.02  # orders the directions that the data leave alone by the prior's own eigenvalues


class Blocks(NamedTuple):
    """One part of R. The fields are as in `Stage`, but indices are those of a point."""

    places: np.ndarray
    basis: np.ndarray
    own_share: np.ndarray  # (b, l)
    sources: np.ndarray
    couplings: np.ndarray  # (2, b, l, s)

    @property
    def log_det(self) -> float:
        padding = (self.places < 0)[..., None] * np.eye(self.places.shape[1])
        return np.linalg.slogdet(self.basis + padding)[1].sum()


class Factor:
    """R at one point. Vectors are columns over a whole point, and the parameters' rows are zero.

    Attributes:
        diagonal: The absolute value of the Hessian's diagonal, for the parts' coordinates.
    """

    def __init__(
        self,
        energy: Energy,
        sparsity: Sparsity,
        point: np.ndarray,
        signs: np.ndarray,
        stiffer: np.ndarray | None = None,
    ) -> None:
        """With `stiffer`, the bases diagonalise the priors as they are at that point instead."""
        self._energy, self._sparsity = energy, sparsity
        terms = [sparsity.hessian(point, term) for term in range(len(energy.total))]
        total = sum(terms[1:], start=terms[0])
        self.diagonal, self.blocks = np.abs(total.diagonal()), list[Blocks]()
        entries = tuning().most_basis_entries // sum(len(x.indices) for x in energy.parts)
        for part in reversed(energy.parts):
            window = max(entries, tuning().shortest_window) if sparsity.is_serial(part) else 1
            own = terms[part.term]
            guide = own if stiffer is None else sparsity.hessian(stiffer, part.term)
            blocks, update = _eliminate(_places(part, window), own, guide, total)
            self.blocks.insert(0, blocks)
            kept = sparsity.ranks[update.row] >= sparsity.ranks[update.col]
            update.data *= kept  # as in `terms`, a row has no entries for later parts
            total -= update
        self.log_det = sum(x.log_det for x in self.blocks)
        # Any other coordinates are only scaled, by a random estimate of their curvature.
        is_other = sparsity.ranks < 0
        is_other[: energy.followed] = False
        self._scales = np.zeros((energy.size, 1))
        if is_other.any():
            products = energy.products(point, energy.total, signs * is_other[:, None])[is_other]
            self._scales[is_other] = (1e-2 + np.abs(products).mean(1, keepdims=True)) ** -0.5

    def own_curvature(self, rank: int, point: np.ndarray) -> np.ndarray:
        """The curvature of a part's own prior at `point`, in each direction of its bases."""
        places, basis, *_ = self.blocks[rank]
        prior = self._sparsity.hessian(point, self._energy.parts[rank].term)
        return (basis * (_dense(prior, places, places) @ basis)).sum(1)

    def times(self, columns: np.ndarray) -> np.ndarray:
        # Padding is at the index -1, so each array gets one more row.
        found, columns = (np.pad(x, [(0, 1), (0, 0)]) for x in (self._scales * columns, columns))
        for x in self.blocks:
            pull = x.couplings.sum(0) @ found[x.sources]
            found[x.places] = x.basis @ (columns[x.places] + pull)
        return found[:-1]

    def transposed_times(self, columns: np.ndarray) -> np.ndarray:
        found, columns = (np.pad(x, [(0, 1), (0, 0)]) for x in (self._scales * columns, columns))
        for x in reversed(self.blocks):
            found[x.places] = own = x.basis.mT @ columns[x.places]
            np.add.at(columns, x.sources, x.couplings.sum(0).mT @ own)
        return found[:-1]


def _padded(rows: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """A table that lists each row's values in their order, and then -1. `rows` is sorted."""
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    table = np.full((count, columns.max(initial=-1) + 1), -1)
    table[rows, columns] = values
    return table


def _places(part: Part, window: int) -> np.ndarray:
    length = part.times.max() + 1
    windows = -(-length // window)
    labels = part.members * windows + part.times * windows // length
    labels, blocks = np.unique(labels, return_inverse=True)
    order = np.argsort(blocks, kind="stable")
    return _padded(blocks[order], part.indices[order], len(labels))


def _dense(matrix: sparse.csr_array, places: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Each block's rows, at the columns that `table` lists for it in rising order."""
    size, found = matrix.shape[1], np.zeros((*places.shape, table.shape[1]))
    rows, (block_of, position_of) = matrix[places[places >= 0]].tocoo(), np.nonzero(places >= 0)
    blocks, positions = np.nonzero(table >= 0)
    keys, wanted = blocks * size + table[blocks, positions], block_of[rows.row] * size + rows.col
    kept = np.isin(wanted, keys)
    at, columns = rows.row[kept], positions[np.searchsorted(keys, wanted[kept])]
    found[block_of[at], position_of[at], columns] = rows.data[kept]
    return found


def _eliminate(
    places: np.ndarray, own: sparse.csr_array, guide: sparse.csr_array, total: sparse.csr_array
) -> tuple[Blocks, sparse.coo_array]:
    """Return a part's blocks, and what integrating it out takes from the earlier parts' Hessian."""
    squares = (_dense(x, places, places) for x in (own, guide, total))
    basis, own_share = _diagonalise(places >= 0, *squares)
    sources = _sources(total, places)
    of_own, of_total = (-basis.mT @ _dense(x, places, sources) for x in (own, total))
    first, second = np.broadcast_arrays(sources[:, :, None], sources[:, None, :])
    kept = (first >= 0) & (second >= 0)
    update = (of_total.mT @ of_total)[kept], (first[kept], second[kept])
    blocks = Blocks(places, basis, own_share, sources, np.stack([of_own, of_total - of_own]))
    return blocks, sparse.coo_array(update, shape=total.shape)


def _sources(total: sparse.csr_array, places: np.ndarray) -> np.ndarray:
    """For each block, the columns outside its part in which it has the largest entries."""
    own, block_of, count = places[places >= 0], np.nonzero(places >= 0)[0], len(places)
    matrix = total[own].tocoo()
    size, is_earlier = matrix.shape[1], ~np.isin(matrix.col, own)
    keys = block_of[matrix.row[is_earlier]] * size + matrix.col[is_earlier]
    keys, inverse = np.unique(keys, return_inverse=True)
    order = np.lexsort((-np.bincount(inverse, np.abs(matrix.data[is_earlier])), keys // size))
    strongest = _padded(keys[order] // size, keys[order], count)[:, :_MOST_SOURCES]
    keys = np.sort(strongest[strongest >= 0])
    return _padded(keys // size, keys % size, count)


def _diagonalise(is_live: np.ndarray, *squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bases that make `total` the identity and `guide` diagonal, and `own`'s diagonal."""
    own, guide, total = squares
    eye, diagonal = np.eye(is_live.shape[1]), np.abs(np.diagonal(total, 0, 1, 2))
    scales = np.where(diagonal > 0, diagonal, 1)[..., None] ** -0.5
    own, guide, total = ((x + x.mT) / 2 * scales * scales.mT for x in (own, guide, total))
    total += eye * (diagonal == 0)[..., None]
    try:
        root = np.linalg.inv(np.linalg.cholesky(total)).mT
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(total)
        root = vectors / np.sqrt(np.maximum(np.abs(values), 1e-8))[:, None]
    widths = root.mT @ (root * is_live[..., None])
    guide = root.mT @ guide @ root
    guide /= np.maximum(np.abs(guide).max((1, 2), keepdims=True), 1)
    ordering = guide - _TIE_BREAK * widths / widths.trace(0, 1, 2)[:, None, None]
    last = 2 * np.abs(ordering).sum(1).max() + 1  # so that the padding comes last
    basis = root @ np.linalg.eigh(ordering + last * root.mT @ (root * ~is_live[..., None]))[1]
    share = (basis * (own @ basis)).sum(1)
    # Where the data's curvature is negative, a direction is made no wider than its prior.
    basis *= scales / np.sqrt(np.maximum(share, 1))[:, None]
    return basis * (is_live[..., None] & is_live[:, None]), share.clip(0, 1) * is_live
