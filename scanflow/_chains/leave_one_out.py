"""Conditioning a belief on all the entries of a step but one, for each entry, by halving.

Suppose that a belief is given everything but a range of entries. A copy that is updated with the
second half of the range is given everything but the first half, and the other way round. Halving
down to single entries takes about p log2(p) updates for p coordinates. No observation is ever taken
back out of a belief, which would lose all accuracy where that observation is precise.

The recursion is written out beforehand as a list of updates, so that one `lax.scan` runs it. It
goes depth first, and holds one belief for each level in a stack.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._types import Array, PyTree

B = TypeVar("B")


class _Update(NamedTuple):
    source: int  # the level of the stack that is read
    target: int  # the level that is written
    position: int  # of the coordinate, when they are sorted by entry
    is_own: bool = False  # whether the coordinate belongs to the entry that is left out
    is_first: bool = False  # whether it is the first coordinate of that entry


def _halving(bounds: np.ndarray, level: int = 0) -> Iterator[_Update]:
    """The updates for the entries between `bounds`, from a belief that is given all the rest."""
    start, end, half = bounds[0], bounds[-1], (len(bounds) - 1) // 2
    if not half:
        yield from (_Update(level, level, i, True, i == start) for i in range(start, end))
        return
    middle = bounds[half]
    yield from (_Update(level + (i > middle), level + 1, i) for i in range(middle, end))
    yield from _halving(bounds[: half + 1], level + 1)
    yield from (_Update(level, level, i) for i in range(start, middle))
    yield from _halving(bounds[half:], level)


def leave_each_out(
    update: Callable[[B, Any, Array], tuple[B, Array]],
    beliefs: B,
    rows: PyTree,
    entries: np.ndarray,
) -> Array:
    """The number that `update` gives for each coordinate, given all the other entries.

    An entry's coordinates are taken in order, from a belief that is given all other entries.

    Args:
        update: Takes a belief, a coordinate's row and whether the entry that is left out starts at
            that coordinate. It gives the updated belief and a number.
        beliefs: With the leading axes `(T, N)`.
        rows: With the leading axes `(T, N, p)`, which are also the shape of the result.
        entries: Of shape `(N, p)`. The coordinates of one entry have the same number.
    """
    size, orders = entries.shape[1], np.argsort(entries, kind="stable")
    is_bound = np.diff(np.sort(entries), prepend=-1, append=-1) != 0
    # Members whose entries have the same sizes share a list, and nearly always that is all of them.
    patterns, choices = np.unique(is_bound, axis=0, return_inverse=True)
    lists = [list(_halving(np.flatnonzero(pattern))) for pattern in patterns]
    length = max(map(len, lists))
    table = np.array([x + [_Update(0, 0, 0)] * (length - len(x)) for x in lists]).swapaxes(0, 1)
    depth = table[..., 1].max() + 1

    def of_step(belief: B, rows: PyTree, order: Array, choice: Array) -> Array:
        def one(carry: tuple[B, Array], options: Array) -> tuple[tuple[B, Array], None]:
            stack, results = carry
            source, target, position, is_own, is_first = options[choice if len(lists) > 1 else 0]
            updated, result = update(at(stack, source), at(rows, position), is_first > 0)
            stack = jax.tree.map(lambda x, new: x.at[target].set(new), stack, updated)
            return (stack, results.at[jnp.where(is_own, position, size)].set(result)), None

        rows = at(rows, order)
        stack = jax.tree.map(lambda x: jnp.broadcast_to(x, (depth, *x.shape)), belief)
        dtype = jax.eval_shape(update, belief, at(rows, 0), True)[1].dtype
        (_, results), _ = lax.scan(one, (stack, jnp.zeros(size + 1, dtype)), jnp.asarray(table))
        return results[jnp.argsort(order)]

    at_every_step = jax.vmap(jax.vmap(of_step), (0, 0, None, None))
    return at_every_step(beliefs, rows, jnp.asarray(orders), jnp.asarray(choices.ravel()))


def at(tree: B, index: Array | int) -> B:
    """Index the first axis of every leaf."""
    return jax.tree.map(lambda x: x[index], tree)
