"""Checks that the contenders of a row compute the same thing. scanflow comes first in each."""

import jax
import numpy as np

# Sums of many thousands of float32 terms, taken in different orders.
RELATIVE_TOLERANCE = 2e-3
STANDARD_ERRORS = 5
SIMULATIONS = 24


class Disagreement(Exception):
    """A peer's result differs from scanflow's, so their costs cannot be compared."""


def _paired_leaves(results):
    ours, *peers = results
    for number, theirs in enumerate(peers, start=1):
        if jax.tree.structure(ours) != jax.tree.structure(theirs):
            raise Disagreement(f"peer {number} returns another structure than scanflow")
        leaves = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True)
        for (path, our_leaf), their_leaf in leaves:
            where = f"result{jax.tree_util.keystr(path)} of peer {number}"
            if np.shape(our_leaf) != np.shape(their_leaf):
                raise Disagreement(f"{where}: {np.shape(their_leaf)}, not {np.shape(our_leaf)}")
            yield where, np.asarray(our_leaf, float), np.asarray(their_leaf, float)


def same_values(results):
    for where, ours, theirs in _paired_leaves(results):
        error, size = np.abs(ours - theirs).max(), np.abs(theirs).max()
        if not error <= RELATIVE_TOLERANCE * size:  # also catches NaN
            raise Disagreement(f"{where}, of size {size:.3g}, differs by {error:.3g}")


def same_means(estimates):
    """Every leaf stacks a Monte Carlo mean on its standard error."""
    for where, (mean, error), (their_mean, their_error) in _paired_leaves(estimates):
        # The second term admits rounding in a quantity that does not vary.
        allowed = STANDARD_ERRORS * np.hypot(error, their_error) + 1e-5 * np.abs(their_mean)
        if not np.all(np.abs(mean - their_mean) <= allowed):
            raise Disagreement(f"{where} has mean {their_mean}, and scanflow's has {mean}")


def same_outputs(programs):
    same_values([program.output() for program in programs])


def same_law(programs):
    """Simulators split their keys differently, so compare moments over many keys.

    Each program maps a key to `(sites, summary)`. A model with dead entries, whose values are
    arbitrary, returns a summary of the live ones, and that is compared instead of the sites.
    """

    def moments(program, seed):
        sites, summary = program.at(jax.random.PRNGKey(seed)).output()
        return jax.tree.map(
            lambda draw: np.array([np.mean(draw), np.mean(np.square(draw, dtype=float))]),
            sites if summary is None else summary,
        )

    def estimate(*draws):
        return np.stack([np.mean(draws, 0), np.std(draws, 0, ddof=1) / np.sqrt(len(draws))])

    same_means(
        [
            jax.tree.map(estimate, *(moments(program, seed) for seed in range(SIMULATIONS)))
            for program in programs
        ]
    )
