"""JAX primitives that leave live values unchanged, and keep dead code out of derivatives.

Masking the result of dead code is not enough: the backward pass multiplies a zero cotangent by a
derivative that may be NaN. So every value that enters the code passes through a `gate` too, which
is the "double where" trick applied to tangents:

    gate(x, live) = x        d gate(x, live) = where(live, dx, 0)

A *lane* is one index along an axis that `vmap` maps over.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.trees import extend_to, is_float, is_key, where, zero_unless
from scanflow._types import Array, Mask


def gate(value: Array, live: Mask) -> Array:
    """Return `value`, with its derivatives of every order zeroed unless the scalar `live` holds."""
    has_derivatives = jax_internals.is_tracer(value) and not jax_internals.is_ref(jax.typeof(value))
    # Under `vmap`, the bits of some kinds of key depend on the other lanes, which a gate changes.
    return _gate_p.bind(value, live) if has_derivatives and not is_key(value) else value


def gate_by_lane(value: Array, live: Mask) -> Array:
    """As `gate`, but under `vmap` a dead lane keeps its values, and shared ones are copied.

    That saves the search for a live lane. All the inputs of some code must pass the same kind of
    gate, since `gate` protects a shared value only if the dead lanes are finite.
    """
    if not jax_internals.is_tracer(value) or not is_float(value):
        return value
    return where(live, value, as_bookkeeping(lax.stop_gradient(value)))


def any_lane(live: Mask) -> Mask:
    """Return the scalar `live`, or under `vmap`, whether it holds in any lane.

    The result is never batched, so a `lax.cond` on it stays a branch and does not become a
    `select`.
    """
    return _any_lane_p.bind(live)


def any_live(mask: Mask) -> Mask:
    """Reduce `mask` to a scalar that says whether any element is live."""
    return mask.reshape(()) if mask.size == 1 else as_bookkeeping(mask.any())


def as_bookkeeping(mask: Mask) -> Mask:
    """Mark a value that combines elements, but only in order to handle the dead ones.

    No live element's result depends on it, so the analyses that prove elements independent can
    disregard it. The value itself is unchanged.
    """
    return _any_live_p.bind(mask)


def reuse(known: Any, recomputed: Array) -> Array:
    """Return the value of `known` with the derivatives of `recomputed`.

    The value of `recomputed` is never used, so XLA drops whatever its derivatives do not need.
    """
    return _reuse_p.bind(lax.stop_gradient(known), recomputed)


def first_live(rows: Array, live: Mask) -> Array:
    """Return the first row for which `live` holds, with its gradient stopped."""
    rows = lax.stop_gradient(rows)
    if jax.device_count() == 1:
        return lax.dynamic_index_in_dim(rows, jnp.argmax(live), keepdims=False)
    # If the rows are sharded, indexing would gather them all on each device. A masked sum
    # communicates only one row.
    numbers = jnp.arange(len(live))
    is_first = numbers == where(live, numbers, len(live) - 1).min()
    return zero_unless(extend_to(is_first, rows.ndim), rows).sum(0).astype(rows.dtype)


def _gate_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    value, live = primals
    return _gate_p.bind(value, live), zero_unless(live, tangents[0])


def _gate_batch(args: Sequence[Any], axes: Sequence[Any]) -> tuple[Any, Any]:
    """Give dead lanes the inputs of a live lane, so that their derivatives are finite.

    The gate itself then needs only the unbatched `live.any()`. Gating lane by lane would instead
    batch each shared input, copying a weight matrix, say, once per lane.
    """
    (value, live), (axis, live_axis) = args, axes
    if live_axis is None:
        return _gate_p.bind(value, live), axis
    if axis is not None and live.size:
        value = jnp.moveaxis(value, axis, 0)
        donor = as_bookkeeping(first_live(value, live))
        value, axis = where(extend_to(live, value.ndim), value, donor), 0
    return _gate_p.bind(value, live.any()), axis


def _any_lane_batch(args: Sequence[Any], axes: Sequence[Any]) -> tuple[Any, None]:
    return any_lane(args[0].any()), None


def _reuse_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    value = _reuse_p.bind(*primals)
    return value, jax_internals.zero_tangent(value) if tangents[1] is None else tangents[1]


def _reuse_batch(args: Sequence[Any], axes: Sequence[Any]) -> tuple[Any, int]:
    pair = jax.vmap(lambda *pair: pair, tuple(axes))(*args)
    return _reuse_p.bind(*pair), 0


_gate_p = jax_internals.define_primitive("gate", lambda value, _: value, _gate_batch, _gate_jvp)
_any_lane_p = jax_internals.define_primitive("any_lane", lambda live: live, _any_lane_batch)
_any_live_p: jax_internals.Primitive = jax_internals.define_primitive(
    "any_live", lambda live: live, lambda args, axes: (_any_live_p.bind(*args), axes[0])
)
_reuse_p = jax_internals.define_primitive("reuse", lambda known, _: known, _reuse_batch, _reuse_jvp)
