"""The metric of Hamiltonian Monte Carlo that minimises the Fisher divergence from a normal.

For draws x with gradients g of the log density, the best inverse mass matrix S solves

    S Cov(g) S = Cov(x)

and for one coordinate that is S = sd(x) / sd(g). For a normal posterior this is exact, however
little of it the draws have explored, so a few dozen steps teach it.

S = L L' is dense in the first k coordinates, which belong to the latents outside loops, and
diagonal in the others. It is estimated on the host, in float64.

Source: Seyboldt, Carlson and Carpenter, Preconditioning Hamiltonian Monte Carlo by minimizing
Fisher divergence (2026).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from scanflow._types import Array, Tensor

_LARGEST_CHANGE = 100  # of a scale in one update


class Metric(NamedTuple):
    """L, as its dense block of shape `(k, k)` and the rest of its diagonal."""

    block: Tensor
    rest: Tensor

    @classmethod
    def diagonal(cls, scales: np.ndarray, dense: int) -> "Metric":
        return cls(np.diag(scales[:dense]), scales[dense:])

    def times(self, vector: Array, transposed: bool = False) -> Array:
        """L or L' times a vector. Unlike a matrix product, this fuses and has full precision."""
        k, block = len(self.block), self.block.T if transposed else self.block
        return jnp.concatenate([(block * vector[:k]).sum(1), self.rest * vector[k:]])


class Window:
    """The sums that give each chain's covariances of positions and of gradients.

    Its arrays have the axes (position or gradient, chain, coordinate).
    """

    def __init__(self, positions: np.ndarray, gradients: np.ndarray, dense: int) -> None:
        """The window starts at these points, one for each chain."""
        self._origin, self._dense, self.count = np.array([positions, gradients], float), dense, 1
        self._sums, self._squares = np.zeros_like(self._origin), np.zeros_like(self._origin)
        self._products = np.zeros((2, dense, dense))

    def add(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        """Add draws of shape `(chain, draw, coordinate)`.

        They are added one by one, so that rounding does not depend on the blocks they come in.
        """
        for row in np.moveaxis(np.array([positions, gradients]), 2, 0):
            shifted = row - self._origin
            self.count += 1
            self._sums += shifted
            self._squares += shifted**2
            self._products += shifted[..., : self._dense].mT @ shifted[..., : self._dense]

    def _variances(self) -> np.ndarray:
        return self._squares / self.count - (self._sums / self.count) ** 2

    def scales(self, old: np.ndarray) -> np.ndarray:
        """Each chain's own diagonal of L."""
        return _scales(self._variances(), old)

    def pooled(self, old: Metric) -> Metric:
        """Estimate one metric from all chains.

        Each chain is centred on its own mean, since they may be in different modes.
        """
        k, chains = self._dense, self._sums.shape[1]
        means = self._sums[..., :k] / self.count
        moments = self._products / self.count - np.einsum("aci,acj->aij", means, means)
        # The estimate is shrunk towards the old metric, so successive windows add up.
        inverse = np.linalg.inv(old.block)
        of_x, of_g = inverse @ moments[0] @ inverse.T, old.block.T @ moments[1] @ old.block
        scales = _scales(np.array([np.diag(of_x), np.diag(of_g)]), np.ones(k))
        outer = np.outer(scales, scales)
        ridge = (1e-4 + (k / (chains * self.count)) ** 2) * chains * np.eye(k)
        of_x, root = of_x / outer + ridge, _power(of_g * outer + ridge, 0.5)
        inverse = np.linalg.inv(root)
        change = _power(inverse @ _power(root @ of_x @ root, 0.5) @ inverse, 0.5)
        # One chain in the neck of a funnel would dominate a mean of the gradients' variances.
        rest = _scales(np.median(self._variances()[..., k:], 1), np.asarray(old.rest))
        return Metric(old.block * scales @ change, rest)


def distance(first: Metric, second: Metric) -> float:
    """The largest factor by which two metrics differ in the scale of any direction."""
    ratios = np.linalg.svdvals(np.linalg.solve(first.block, second.block))
    return float(np.exp(np.abs(np.log(np.append(ratios, second.rest / first.rest))).max()))


def _scales(variances: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Return sqrt(sd(x) / sd(g)) for each coordinate, within a bounded factor of its old scale.

    A coordinate that has not moved, or whose gradient has not, keeps its old scale.
    """
    with np.errstate(all="ignore"):
        new = np.clip(
            (variances[0] / variances[1]) ** 0.25, old / _LARGEST_CHANGE, old * _LARGEST_CHANGE
        )
    return np.where((variances > 0).all(0) & np.isfinite(new), new, old)


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-12 * values.max(initial=0)) ** exponent @ vectors.T
