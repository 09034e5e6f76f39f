"""How the Laplace approximation changes with the parameters, near one point.

Every quantity is measured by products with the true Hessian, in the directions of a `Factor`.
"""

from collections.abc import Mapping

import numpy as np

from scanflow._accelerate.laplace.energy import Energy
from scanflow._accelerate.laplace.factor import Blocks, Factor
from scanflow._chains.eigenbasis import Eigenbasis, Stage
from scanflow._ir.trees import leaves_of

_SOLVING_STEPS, _SOLVED = 30, 1e-3
_LANCZOS_STEPS, _MOST_CORRECTED = 30, 12
_WORTH_CORRECTING = 2.0  # a ratio of variances
_WEAK = 0.05  # a pull on one direction, in its standard deviations, that is not worth following
_LONGEST_STEP = 0.05  # of a parameter, for a finite difference
# A term with a smaller share of a direction is taken to change as its whole block does.
_FAINT = 0.1
_NEARLY_TWO = 1.5  # the size of the exponent of a log scale
# Changes in log curvature, for one standard deviation of a parameter.
_MOST_INDIRECT, _STILL = 0.1, 0.01
_RESOLVED, _CEILINGS = 64, (8, 40)  # a spread in units of rounding; bounds on a log gain
_REACH = 4.0  # standard deviations of a parameter, beyond which its effects level off


class Expansion:
    """The expansion at a point that is a mode, given its parameters.

    Attributes:
        tangents: For each parameter, a column with the change in the mode.
        exponents: For each part, as in `Stage`.
        gradient, hessian: The derivatives of the negative log of the parameters' approximate
            marginal density.
        are_scales: Which parameters are the log scales of a whitened site's prior.
        has_fixed_scales: Whether such a prior has entries that its parameter does not scale.
        stiffness: Each parameter's mean precision if all other coordinates are held.
    """

    def __init__(self, energy: Energy, factor: Factor, point: np.ndarray, signs: np.ndarray):
        self.energy, self.factor, self.point, self._signs = energy, factor, point, signs
        units = np.eye(energy.size, energy.followed)
        mixed = energy.products(point, energy.total, units)
        self.stiffness = np.abs(np.diag(mixed))
        shortest = 1e-3 + 1e-4 * np.abs(point[: energy.followed])  # or rounding would hide it
        self._steps = np.maximum((self.stiffness + _LONGEST_STEP**-2) ** -0.5, shortest)
        self.tangents = units - self._solve(mixed)
        self.gradient = energy.gradient(point, energy.total)[1] @ self.tangents
        self.hessian = self.tangents.T @ energy.products(point, energy.total, self.tangents)
        self.exponents = []
        self.are_scales, self.has_fixed_scales = np.zeros(energy.followed, bool), False
        for rank, blocks in enumerate(factor.blocks):
            measured, exponents = self._exponents(rank, self.tangents)
            self.exponents.append(exponents)
            share, own, rest = blocks.own_share, exponents[:, 0], exponents[:, 1]
            self.gradient += (measured * [share, 1 - share]).sum((1, 2, 3)) / 2
            self.stiffness += (share * own**2 + (1 - share) * rest**2).sum((1, 2)) / 2
            are_own = np.median(own[:, blocks.places >= 0], 1) < -_NEARLY_TWO
            self.are_scales |= are_own
            misfits = np.abs(measured[are_own, 0] + 2) * share
            self.has_fixed_scales |= bool((misfits > 0.05).any())
            gaps = own - rest
            self.hessian += np.tensordot(gaps * share * (1 - share), gaps, ((1, 2), (1, 2))) / 2

    def curvature(self, point: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """R' H R times each column."""
        moves = self.factor.times(columns)
        return self.factor.transposed_times(self.energy.products(point, weights, moves))

    def _solve(self, columns: np.ndarray) -> np.ndarray:
        """The inverse Hessian times each column, by conjugate gradients in the coordinates of R."""
        residual = direction = self.factor.transposed_times(columns)
        found, squares = np.zeros_like(columns), (residual**2).sum(0)
        is_open, goal = squares > 0, _SOLVED**2 * squares
        for _ in range(_SOLVING_STEPS):
            if not is_open.any():
                break
            product = np.zeros_like(columns)
            directions = direction[:, is_open]
            product[:, is_open] = self.curvature(self.point, self.energy.total, directions)
            bend = (direction * product).sum(0)
            is_open &= bend > 0
            step = is_open * squares / np.where(is_open, bend, 1)
            found, residual = found + step * direction, residual - step * product
            squares, old = (residual**2).sum(0), squares
            direction = residual + direction * squares / np.where(is_open, old, np.inf)
            is_open &= squares > goal
        return self.factor.times(found)

    def _by_term(self, blocks: Blocks, own: np.ndarray, total: np.ndarray) -> np.ndarray:
        """Columns of forces, as the two terms' parts in these directions: `(2, b, l, columns)`."""
        own = blocks.basis.mT @ own[blocks.places]
        total = self.factor.transposed_times(total)[blocks.places] * (blocks.places >= 0)[..., None]
        return np.stack([own, total - own])

    def _products(self, rank: int, point: np.ndarray, columns: np.ndarray) -> np.ndarray:
        energy = self.energy
        own = energy.products(point, energy.only(energy.parts[rank].term), columns)
        total = energy.products(point, energy.total, columns)
        return self._by_term(self.factor.blocks[rank], own, total)

    def _exponents(self, rank: int, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Regress the curvature after a small move of each parameter on that before it.

        `moves` has a column for each parameter. The first result is as measured. The second is
        shrunk, and is safer to extrapolate.
        """
        probes, indices = np.zeros_like(self._signs), self.energy.parts[rank].indices
        probes[indices] = self._signs[indices]
        probes = self.factor.times(probes)
        before = self._products(rank, self.point, probes)
        squares = (before**2).mean(-1)
        totals = squares.sum(-1, keepdims=True) + 1e-8
        found = np.zeros((2, len(self._steps), *before.shape[:-1]))
        for i, step in enumerate(self._steps):
            moved = self.point + step * moves[:, i]
            change = self._products(rank, moved, probes) - before
            products = (change * before).mean(-1)
            pooled = products.sum(-1, keepdims=True) / totals
            # Where the prior changes its shape and not just its scale, a few probes are too noisy.
            misfit = np.linalg.norm(change[0] - pooled[0, ..., None] * before[0])
            if misfit > 0.1 * np.linalg.norm(change[0]) + 1e-4 * np.linalg.norm(before[0]):
                old, new = (self.factor.own_curvature(rank, x) for x in (self.point, moved))
                products[0] = squares[0] * (new - old) / (np.abs(old) + 1e-8)
                pooled[0] = products[0].sum(-1, keepdims=True) / totals[0]
            changes = [(products + x * pooled) / (squares + x) for x in (1e-6, _FAINT**2)]
            found[:, i] = np.log1p(np.clip(changes, -0.5, 1)) / step
        found *= self.factor.blocks[rank].places >= 0
        return found[0], found[1]

    @property
    def variances(self) -> np.ndarray:
        """The parameters' variances under their approximate marginal density."""
        return (np.linalg.inv(positive_root(self.hessian)) ** 2).sum(1)

    def _scaled_terms(self, rank: int) -> np.ndarray:
        """For each parameter and each of a part's two terms, whether it is a log scale of that."""
        is_live = self.factor.blocks[rank].places >= 0
        return np.abs(np.median(self.exponents[rank][:, :, is_live], -1)) > _NEARLY_TWO

    def _trusted_exponents(self, rank: int) -> np.ndarray:
        """Limit the second term's exponents to what should hold away from the anchor.

        A parameter's direct effect on the curvature, such as that of the noise's scale, holds
        everywhere. Its effect through the mode comes from third derivatives, which mislead on a
        skewed posterior.
        """
        exponents, blocks = self.exponents[rank].copy(), self.factor.blocks[rank]
        limits = _MOST_INDIRECT / np.sqrt(self.variances)[:, None, None]
        if (np.abs(exponents[:, 1]) > limits).any():
            direct = self._exponents(rank, np.eye(*self.tangents.shape))[1][:, 1]
            bounds = np.minimum(direct, 0) - limits, np.maximum(direct, 0) + limits
            exponents[:, 1] = exponents[:, 1].clip(*bounds)
        # A curvature that is nearly zero by cancellation has an exponent of any size.
        is_clear = ((blocks.own_share < 1 - _FAINT) & (blocks.places >= 0)).any(1, keepdims=True)
        exponents[:, 1] *= is_clear | self._scaled_terms(rank)[:, 1, None, None]
        return exponents

    def is_moved_by(self, name: str) -> bool:
        """Whether the whitened sites' law depends on a parameter at all."""
        energy, columns = self.energy, self.energy.layout.slices[name]
        return any(self.tangents[rows, columns].any() for rows in energy.slices.values())

    def eigenbasis(self, is_known: Mapping[str, np.ndarray]) -> Eigenbasis:
        """`is_known` says, for each site, which parameters are sampled before it."""
        energy, tangents = self.energy, self.tangents.copy()
        # The path can move only the whitened sites, and only with what they have seen.
        tangents[energy.followed :] = 0
        for name, where in energy.slices.items():
            tangents[where] = self.tangents[where] * is_known[name]
        stages, joined = [], np.zeros(energy.size + 1, int)
        for rank, blocks in enumerate(self.factor.blocks):
            stages.append(self._stage(rank, tangents, joined))
            start = sum(stage.places.size for stage in stages[:-1])
            joined[blocks.places.ravel()] = start + np.arange(blocks.places.size)
            joined[-1] = 0
        paths = np.column_stack([self.point, tangents]).T.astype(energy.dtype)
        anchor = energy.layout.split(paths[0])
        are_scales = np.any([self._scaled_terms(rank) for rank in range(len(stages))], (0, 2))
        reshaping = [np.abs(x[:, 0]).max((1, 2)) for x in self.exponents]
        basis = Eigenbasis(
            {name: np.asarray(anchor[name]) for name in energy.parameters},
            {name: paths[:, where] for name, where in energy.slices.items()},
            stages,
            {name: self._correction(where) for name, where in energy.slices.items()},
            np.where(are_scales, 1, _REACH * np.sqrt(self.variances)).astype(energy.dtype),
            ~are_scales & (np.max(reshaping, 0) * np.sqrt(self.variances) < _STILL),
        )
        if not all(np.isfinite(x).all() for x in leaves_of(basis, np.ndarray)):
            raise np.linalg.LinAlgError("the eigenbasis is not finite")
        return basis

    def _correction(self, where: slice) -> tuple[np.ndarray, np.ndarray]:
        """The directions of a site's z that are furthest from standard, and their spreads.

        They come from the entries between blocks, and are found by the Lanczos method.
        """
        size, vector = where.stop - where.start, self._signs[where, 0] + self._signs[where, 1] / 3
        basis, images = np.zeros((0, size)), np.zeros((0, size))
        for _ in range(min(_LANCZOS_STEPS, size)):
            for _ in range(2):  # the second pass removes the rounding of the first
                vector = vector - basis @ vector @ basis
            if np.linalg.norm(vector) < _SOLVED:
                break
            basis = np.vstack([basis, vector / np.linalg.norm(vector)])
            column = np.zeros((self.energy.size, 1))
            column[where, 0] = basis[-1]
            vector = self.curvature(self.point, self.energy.total, column)[where, 0]
            images = np.vstack([images, vector])
        values, vectors = np.linalg.eigh(images @ basis.T)
        distances = np.abs(np.log(np.where(values > 0, values, 1)))
        kept = np.argsort(-distances)[:_MOST_CORRECTED]
        kept = kept[distances[kept] > np.log(_WORTH_CORRECTING)]
        kind = self.energy.dtype
        return (vectors.T[kept] @ basis).astype(kind), (values[kept] ** -0.5).astype(kind)

    def _stage(self, rank: int, tangents: np.ndarray, joined: np.ndarray) -> Stage:
        """`joined` gives each earlier coordinate's index among the earlier stages' blocks."""
        energy, exponents = self.energy, self._trusted_exponents(rank)
        term = energy.parts[rank].term
        blocks, name = self.factor.blocks[rank], energy.names[term]
        # The Jacobian must be that of the basis as it is stored.
        basis = blocks.basis.astype(energy.dtype)
        slopes = (
            energy.gradient(self.point, x)[1][:, None] for x in (energy.only(term), energy.total)
        )
        forces = -self._by_term(blocks, *slopes)[..., 0]
        changes = np.moveaxis(-self._products(rank, self.point, tangents), -1, 0)
        shares = np.stack([blocks.own_share, 1 - blocks.own_share])
        terms = shares, exponents, np.concatenate([forces[None], changes - exponents * forces])
        arrays = blocks._replace(basis=basis).log_det, *_for_shocks(*terms)
        # A prior's pull grows as its scale shrinks, so only the other term's may be cut short.
        own, rest = blocks.couplings
        pulls = rest @ self.factor.times(self._signs)[blocks.sources]
        count = np.flatnonzero((pulls**2).mean(-1).max(0) > _WEAK**2).max(initial=-1) + 1
        couplings = [
            (i, joined[blocks.sources], matrix.astype(energy.dtype))
            for i, matrix in enumerate([own, rest[:, :count]])
            if matrix.any()
        ]
        places = np.where(blocks.places < 0, -1, blocks.places - energy.slices[name].start)
        log_det, shares, exponents, forces = (np.asarray(x, energy.dtype) for x in arrays)
        is_lasting = self._scaled_terms(rank)[:, np.minimum(np.arange(len(shares)), 1), None, None]
        is_lasting = is_lasting | (np.abs(exponents + 2) < _STILL)  # a scale of one member's own
        exponents = np.concatenate([exponents, exponents * is_lasting])
        ceiling = self._ceiling(rank)
        return Stage(name, places, basis, log_det, shares, exponents, ceiling, forces, couplings)

    def _ceiling(self, rank: int) -> np.ndarray:
        """The log gain at which a part's spread nears the rounding of its values.

        Beyond it, rounding errors would dominate the density, and an MCMC chain that got there
        would stall. If the spread stops shrinking instead, the density falls, and the chain
        returns.
        """
        indices, kind = self.energy.parts[rank].indices, self.energy.dtype
        rounding = _RESOLVED * np.finfo(kind).eps * np.abs(self.point[indices]).max()
        share = np.median(self.factor.diagonal[indices]) * rounding**2
        return np.asarray(np.clip(-np.log(max(share, 1e-300)), *_CEILINGS), kind)


def positive_root(matrix: np.ndarray) -> np.ndarray:
    """A such that A' A is the symmetric part of `matrix`, with its eigenvalues made positive."""
    scales = np.sqrt(np.abs(np.diag(matrix)) + 1e-20)
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2 / np.outer(scales, scales))
    return np.sqrt(np.maximum(np.abs(values), 1e-8))[:, None] * vectors.T * scales


def _for_shocks(
    shares: np.ndarray, exponents: np.ndarray, forces: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split the second term in two, if the site is written as standard shocks.

    The data then depend on s times the shocks, for a scale s. Their curvature h grows as s squared,
    and so does their pull towards zero, which is h / q times that of a prior with curvature q. The
    rest of their pull grows only as s.
    """
    if np.abs(exponents[:, 0]).max(initial=0) > 1e-2 or not len(exponents):
        return shares, exponents, forces
    to_zero = forces[:, 0] * shares[1] / np.maximum(shares[0], 1e-8)
    rest, half = forces[:, 1] - to_zero, exponents[:, 1] / 2
    # A parameter is such a scale, and not that of the noise, if this leaves less to explain.
    moved = rest[1:] + half * rest[0]
    is_scale = ((moved**2).sum((1, 2)) < (rest[1:] ** 2).sum((1, 2)))[:, None, None]
    rest[1:] = np.where(is_scale, moved, rest[1:])
    return (
        np.stack([*shares, 0 * shares[0]]),
        np.stack([exponents[:, 0], 2 * half, np.where(is_scale, half, 2 * half)], 1),
        np.stack([forces[:, 0], to_zero, rest], 1),
    )
