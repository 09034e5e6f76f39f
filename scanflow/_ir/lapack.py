"""Splitting large batches of LAPACK calls, so that parallel MCMC chains cannot deadlock.

jaxlib hands a large batch of matrices to XLA's thread pool, and blocks until it is done. The caller
may itself be a thread of that pool. So if there are as many such calls at once as there are cores,
they all wait for ever. A smaller batch runs on the calling thread, which is safe.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._compat.jax_internals import LEAST_SHARED_WORK, Equation
from scanflow._ir.graph import Var
from scanflow._ir.traits import Trait, traits_of
from scanflow._tuning import platform
from scanflow._types import Array, Shaped

# A bound on a factorisation's work, in units of its entries times its longer side.
_FACTORISATION = 32
_MOST_UNROLLED = 8


def most_at_once(operands: Sequence[Shaped], is_solve: bool) -> int | None:
    """How many of these matrices one call may take, or None if it may take all."""
    rows, columns = operands[is_solve].shape[-2:]
    depth = 2 * operands[0].shape[-1] if is_solve else _FACTORISATION * max(rows, columns)
    most = max((LEAST_SHARED_WORK - 1) // max(rows * columns * depth, 1), 1)
    return most if math.prod(operands[0].shape[:-2]) > most else None


def is_on_one_cpu() -> bool:
    """Whether the arrays being traced are unsharded and on a CPU, so splitting them is cheap."""
    is_whole = jax.device_count() == 1 or jax.sharding.get_abstract_mesh().are_all_axes_manual
    return is_whole and platform() == "cpu"


def batch_limit(eqn: Equation) -> int | None:
    """Apply `most_at_once` to an equation. It is None for all but matrix routines on a CPU."""
    if Trait.MATRIX not in traits_of(eqn) or platform() != "cpu":
        return None
    return most_at_once([Var(x.aval) for x in eqn.invars], eqn.primitive.name == "triangular_solve")


def in_batches(fn: Callable[..., Any], operands: Sequence[Array], most: int | None) -> Any:
    """Compute `fn(*operands)` for `most` matrices at a time, or for all at once if it is None."""
    if most is None:
        return fn(*operands)
    batch = operands[0].shape[:-2]
    count = math.prod(batch)
    calls = -(-count // most)

    def divided(x: Array) -> Array:
        x = x.reshape(count, *x.shape[len(batch) :])
        x = jnp.pad(x, [(0, -count % calls)] + [(0, 0)] * (x.ndim - 1), "edge")
        return x.reshape(calls, -1, *x.shape[1:])

    def joined(x: Array) -> Array:
        return lax.collapse(x, 0, 2)[:count].reshape(*batch, *x.shape[2:])

    parts = list(map(divided, operands))
    if calls > _MOST_UNROLLED:
        return jax.tree.map(joined, lax.map(lambda own: fn(*own), parts))
    results = [fn(*own) for own in zip(*parts, strict=True)]
    return jax.tree.map(lambda *rows: joined(jnp.stack(rows)), *results)
