"""Division that is safe at zero."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from scanflow._ir.trees import where


def safe_divide(a: ArrayLike, b: ArrayLike, fill: ArrayLike = 0) -> jax.Array:
    """`fill` where `b` is 0, and exactly `a / b` elsewhere.

    Where `b` is 0, derivatives of every order are finite: those of `fill`.

    >>> import jax.numpy as jnp, scanflow as sf
    >>> sf.safe_divide(jnp.array([3, 3]), jnp.array([2, 0])).tolist()
    [1.5, 0.0]
    """
    return _safe_divide(a, b, fill)


@jax.jit
def _safe_divide(a: ArrayLike, b: ArrayLike, fill: ArrayLike) -> jax.Array:
    is_zero = jnp.equal(b, 0)
    # Dividing by zero and discarding the result would still put NaN into the backward pass.
    one = jnp.ones_like(b)
    quotient = jnp.true_divide(where(is_zero, jnp.zeros_like(a), a), where(is_zero, one, b))
    return where(is_zero, jnp.asarray(fill).astype(quotient.dtype), quotient)
