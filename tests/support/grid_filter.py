"""The forward algorithm on a fine grid, in NumPy: the oracle for the particle filter."""

from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import scanflow as sf


class Filtered(NamedTuple):
    terms: np.ndarray
    predicted: np.ndarray  # each step's masses before its observation
    filtered: np.ndarray

    def moments(self, values):
        mean = self.filtered @ values
        return mean, self.filtered @ values**2 - mean**2


def grid_filter(first, transition, likelihoods):
    """`transition[new, old]` and `first` need not be normalised. A row of NaN is a gap."""
    transition, masses, rows = transition / transition.sum(0), first / first.sum(), []
    for likelihood in likelihoods:
        joint = masses * np.nan_to_num(likelihood, nan=1)
        rows.append((np.log(joint.sum()), masses, joint / joint.sum()))
        masses = transition @ rows[-1][2]
    return Filtered(*map(np.array, zip(*rows, strict=True)))


def scalar_filter(grid, start, moves, emits, y):
    """`moves(x)` and `emits(x)` give SciPy's distributions of the next state and of the data."""
    law = emits(grid)
    density = law.pmf if hasattr(law.dist, "pmf") else law.pdf
    transition = moves(grid).pdf(grid[:, None]) + 1e-300
    return grid_filter(moves(start).pdf(grid), transition, density(np.asarray(y, float)[:, None]))


def held_at(model, values, *args, draws=1, **shapes):
    """A posterior whose draws all have these values, and junk for the latents in `shapes`."""
    every = {name: np.repeat(np.asarray(x)[None], draws, 0) for name, x in values.items()}
    every |= {name: np.ones((draws, *shape), "float32") for name, shape in shapes.items()}
    return sf.Posterior(model, every, *args)


def assert_terms(found, expected):
    """Three times the errors that the filter aims at: 0.025 in a term, and so in their sum."""
    found, expected = np.ma.filled(found, 0), np.asarray(expected)
    assert_allclose(found, expected, atol=0.2)
    assert np.sqrt(np.mean((found - expected) ** 2)) < 0.04
    assert abs(found.sum() - expected.sum()) < 0.075 * np.sqrt(expected.size)
