"""Coordinates in which a normal approximation of some sites' joint posterior is standard.

The sites' unconstrained values are divided into *stages*, and each stage into *blocks*, such as one
member's series. A block's precision, given the earlier stages and with the later ones integrated
out, has two *terms*: that of its own prior, and the rest. Both are diagonal in the block's `basis`.

The other latents, the *parameters*, stand at an offset t from the anchor. Most of their effects
level off far from it, so they act through v = reach * tanh(t / reach). Only a log scale's exponent
goes on in t - v, and a location moves the mean by u = t where any other has u = v. Each direction
of the basis then has a normal law, from the two terms k:

    gain[k]   = exp(exponents[k] . (v, t - v))
    precision = sum of gain[k] * shares[k]
    mean      = sum of gain[k] * (forces[k] . (1, u) + couplings[k] @ earlier) / precision
    values    = path . (1, u) + basis @ (mean + z / sqrt(precision))

That is exact for a normal model with one stage in which t holds locations and log scales, so it
centres just the directions that the data inform, however small a scale gets. It follows anything
else, such as an autoregressive coefficient, to first order. What ties a stage's blocks to each
other is left to a fixed correction of z in a few directions.

A stage reads only the parameters that were sampled before it, and earlier stages. So the map is
triangular, and a bijection with a known Jacobian whatever the numbers are.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from numpyro.distributions.constraints import Constraint

from scanflow._ir.compiled import compiled
from scanflow._ir.trees import add_up, take
from scanflow._types import Array

# These keep the map finite far from the anchor, where a sampler may start.
_LEAST_EXPONENT, _LARGEST_OFFSET = -30.0, 1e15


class Stage(NamedTuple):
    """b blocks of l directions, for k terms and p parameters. Zeros pad the short blocks."""

    site: str
    places: np.ndarray  # (b, l): the indices of z among the site's coordinates, or -1
    basis: np.ndarray  # (b, l, l)
    log_det: np.ndarray  # of all the bases
    shares: np.ndarray  # (k, b, l)
    exponents: np.ndarray  # (2 p, k, b, l)
    ceiling: np.ndarray  # of the log of a gain
    forces: np.ndarray  # (1 + p, k, b, l)
    # Each coupling holds the number of its term, the `(b, s)` indices of the entries that it reads
    # from the earlier stages' joined blocks, and a matrix with a row for each of a block's first
    # directions.
    couplings: list[tuple[int, np.ndarray, np.ndarray]]


class Eigenbasis(NamedTuple):
    """The arrays that define the map. The stages of one site are consecutive in `stages`."""

    parameters: Mapping[str, np.ndarray]  # unconstrained, at the anchor
    paths: Mapping[str, np.ndarray]  # (1 + p, coordinates) for each site
    stages: list[Stage]
    # For each site, orthonormal rows, and the factors by which z is first stretched along them.
    corrections: Mapping[str, tuple[np.ndarray, np.ndarray]]
    reaches: np.ndarray  # (p,)
    are_locations: np.ndarray  # (p,)


NO_BASIS = Eigenbasis({}, {}, [], {}, np.zeros(0), np.zeros(0, bool))


class Transport:
    """The map in one run of a model. It learns each parameter's value when that is sampled."""

    def __init__(self, basis: Eigenbasis, coordinates: Mapping[str, Array]) -> None:
        self._basis, self._coordinates = basis, coordinates
        self._parameters: dict[str, tuple[Array, Constraint]] = {}
        self._deviations: list[Array] = []  # from the paths, for each stage so far
        self.values: dict[str, Array] = {}
        self.log_dets: dict[str, Array] = {}

    def follows(self, name: str) -> bool:
        return name in self._basis.parameters

    def note(self, name: str, value: Array, support: Constraint) -> None:
        """Record a parameter's value, unless its shape differs from that at the anchor."""
        if biject_to(support).inverse_shape(np.shape(value)) == self._basis.parameters[name].shape:
            self._parameters[name] = value, support

    def reach(self, name: str) -> None:
        """Map the coordinates of a site, and those of any earlier stages that are still to do."""
        sites = list(self._basis.paths)
        for site in sites[len(self.values) : sites.index(name) + 1]:
            found = compiled(partial(self._mapped, site))
            self.values[site], self.log_dets[site], self._deviations = found

    def _offsets(self) -> tuple[Array, Array]:
        """(1, u) and (v, t - v). A parameter that is not yet sampled is taken at the anchor."""
        seen = {n: biject_to(support).inv(x) for n, (x, support) in self._parameters.items()}
        seen |= self._coordinates  # those of a packed parameter are known before its site
        parts = [jnp.ravel(seen.get(name, x) - x) for name, x in self._basis.parameters.items()]
        t = jnp.concatenate([jnp.zeros(0), *parts]).clip(-_LARGEST_OFFSET, _LARGEST_OFFSET)
        v = self._basis.reaches * jnp.tanh(t / self._basis.reaches)
        return jnp.append(1.0, jnp.where(self._basis.are_locations, t, v)), jnp.append(v, t - v)

    def _mapped(self, site: str) -> tuple[Array, Array, list[Array]]:
        path, (moves, growth) = self._basis.paths[site], self._offsets()
        z = jnp.ravel(self._coordinates.get(site, np.zeros(path.shape[1])))
        stages = [stage for stage in self._basis.stages if stage.site == site]
        rows, spreads = self._basis.corrections[site]
        if len(rows):
            z += _linear((spreads - 1) * jnp.matmul(rows, z, precision="highest"), rows)
        # The rows are orthonormal only up to rounding, so the determinant does not assume it.
        gram = rows.astype(float) @ rows.T
        stretch = np.linalg.slogdet(np.eye(len(rows)) + (spreads - 1)[:, None] * gram)[1]
        deviations, log_dets = list(self._deviations), [jnp.asarray(stretch)]
        for stage in stages:
            deviation, log_det = _apply(stage, moves, growth, z, deviations)
            deviations.append(deviation)
            log_dets.append(log_det)
        places = np.concatenate([stage.places.ravel() for stage in stages])
        order = np.argsort(places)[(places < 0).sum() :]
        values = _linear(moves, path) + take(jnp.concatenate(deviations[-len(stages) :]), order)
        return values, add_up(log_dets), deviations


def _apply(
    stage: Stage, moves: Array, growth: Array, z: Array, earlier: list[Array]
) -> tuple[Array, Array]:
    """One stage's deviations from the path, with its blocks joined, and its log Jacobian."""
    exponents = _linear(growth, stage.exponents).clip(_LEAST_EXPONENT, stage.ceiling)
    gains, forces = jnp.exp(exponents), list(_linear(moves, stage.forces))
    for term, sources, matrix in stage.couplings:
        pull = _times(matrix, jnp.concatenate(earlier)[sources])
        forces[term] += jnp.pad(pull, [(0, 0), (0, stage.places.shape[1] - pull.shape[1])])
    precision = add_up(map(jnp.multiply, gains, stage.shares))
    mean = add_up(map(jnp.multiply, gains, forces)) / precision
    own = take(z, stage.places.ravel()).reshape(precision.shape)
    deviation = _times(stage.basis, mean + own / jnp.sqrt(precision))
    return deviation.ravel(), stage.log_det - (jnp.log(precision) * (stage.places >= 0)).sum() / 2


def _linear(offsets: Array, table: np.ndarray) -> Array:
    rows = table.reshape(len(table), math.prod(table.shape[1:]))
    return jnp.matmul(offsets, rows, precision="highest").reshape(table.shape[1:])


def _times(matrices: np.ndarray, vectors: Array) -> Array:
    return jnp.einsum("bij,bj->bi", matrices, vectors, precision="highest")
