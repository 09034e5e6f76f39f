"""The forward pass in square roots, and the answers that come from it and the backward one.

Each function is of one member; `(mean, root)` is a normal law with covariance `root @ root.T`.
Reflections pivot on the largest entry, so a direction 10⁶ times as wide as another spoils neither.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._marginal.gaussian.information import times
from scanflow._types import Array, Key


class Law(NamedTuple):
    mean: Array
    root: Array

    def of(self, rows: Array) -> "Law":
        """The law of affine functions of this variable."""
        return Law(times(rows[:, :-1], self.mean) + rows[:, -1], times(rows[:, :-1], self.root))

    @property
    def variance(self) -> Array:
        return (self.root**2).sum(-1)


def _reflected(columns: Array, row: Array) -> tuple[Array, Array]:
    """`columns`, turned so that `row` lies along one of them, and which that is."""
    pivot, norm = jnp.argmax(jnp.abs(row)), jnp.linalg.norm(row)
    mirror = row.at[pivot].add(jnp.sign(row[pivot]) * norm) / jnp.where(norm > 0, norm, 1)
    return columns - jnp.outer(times(columns, mirror), mirror) / jnp.maximum(
        jnp.abs(mirror[pivot]), 1
    ), pivot


def _observe(law: Law, row: Array) -> tuple[Law, Array]:
    (residual,), (loading,) = law.of(row[None])
    loading = jnp.append(loading, 1)
    variance = (loading**2).sum()
    columns, pivot = _reflected(jnp.pad(law.root, [(0, 0), (0, 1)]), loading)
    mean = law.mean - times(law.root, loading[:-1] / variance) * residual
    root = columns.at[:, pivot].set(columns[:, -1])[:, :-1]
    return Law(mean, root), -(residual**2 / variance + jnp.log(variance)) / 2


def observe(law: Law, rows: Array) -> tuple[Law, Array]:
    """The law given that each row is 0 up to unit noise, and their log densities in turn."""
    return lax.scan(_observe, law, rows)


def _squared_up(root: Array) -> Array:
    def step(rest: Array, _: None) -> tuple[Array, Array]:
        widest = jnp.argmax((rest**2).sum(1))
        columns, pivot = _reflected(rest, rest[widest])
        return columns.at[:, pivot].set(0).at[widest].set(0), columns[:, pivot]

    return lax.scan(step, root, length=len(root))[1].T


def predictions(transition: Array, residuals: Array, start: Array) -> Law:
    """The law of each step's `(shocks, state)`, given the steps before it."""
    shocks = transition.shape[-1] - len(start) - 1

    def step(state: Law, rows: tuple[Array, Array]) -> tuple[Law, Law]:
        root = jax.scipy.linalg.block_diag(jnp.eye(shocks, dtype=start.dtype), state.root)
        law = Law(jnp.pad(state.mean, (shocks, 0)), root)
        after = observe(law, rows[1])[0].of(rows[0])
        return Law(after.mean, _squared_up(after.root)), law

    known = Law(start, jnp.zeros((len(start), len(start)), start.dtype))
    return lax.scan(step, known, (transition, residuals))[1]


def given_the_others(law: Law, rows: Array, entries: Array) -> Array:
    """Each row's term in the log density of its entry, given the rows of all the other entries."""

    def term(row: Array) -> Array:
        is_own = (entries == entries[row])[:, None]
        others, _ = observe(law, jnp.where(is_own, 0, rows))
        return observe(others, jnp.where(is_own, rows, 0))[1][row]

    return jax.vmap(term)(jnp.arange(len(rows)))


def given_the_past(law: Law, rows: Array, turns: Array) -> Array:
    """Each row's log density, given the rows of earlier turns and those before it in its own."""
    order = jnp.argsort(turns)
    return observe(law, rows[order])[1][jnp.argsort(order)]


def drawn_in_turn(law: Law, residuals: Array, signals: Array, turns: Array, key: Key) -> Array:
    """A joint draw of each turn's signals, given the residuals of the turns before it."""

    def step(carry: tuple[Law, Array], row: tuple[Array, ...]) -> tuple[tuple[Law, Array], Array]:
        (law, point), (residual, signal, is_first, noise) = carry, row
        point = jnp.where(is_first, law.mean + times(law.root, noise), point)
        return (_observe(law, residual)[0], point), times(signal[:-1], point) + signal[-1]

    order = jnp.argsort(turns)
    noise = jax.random.normal(key, (len(turns), len(law.mean)))
    rows = residuals[order], signals[order], jnp.diff(turns[order], prepend=-1) > 0, noise
    return lax.scan(step, (law, law.mean), rows)[1][jnp.argsort(order)]
