"""Three primitives that compute nothing, and keep dead code out of derivatives.

Masking the result of dead code is not enough: the backward pass multiplies a zero cotangent by
a derivative that may be NaN. So every value that enters the code passes through a `gate` too.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._compat import jax_internals
from scanflow._staging.trees import extend_to, zero_unless


def gate(value: Any, live: Any) -> Any:
    """`value`, with its derivatives of every order cut unless the scalar `live` holds."""
    return _gate_p.bind(value, live) if jax_internals.is_tracer(value) else value


def any_lane(live: Any) -> Any:
    """The scalar `live`; under `vmap`, whether it holds anywhere, so `lax.cond` still branches."""
    return _any_lane_p.bind(live)


def reuse(known: Any, recomputed: Any) -> Any:
    """The value of `known` with the derivatives of `recomputed`, whose own value is never used."""
    return _reuse_p.bind(lax.stop_gradient(known), recomputed)


def _gate_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    value, live = primals
    return _gate_p.bind(value, live), zero_unless(live, tangents[0])


def _gate_batch(args: Sequence[Any], axes: Sequence[Any]) -> tuple[Any, Any]:
    """Dead lanes repeat the inputs of a live one, so their derivatives are finite.

    Cutting lane by lane instead would copy each shared input, a weight matrix say, per lane.
    """
    (value, live), (axis, live_axis) = args, axes
    if live_axis is None:
        return _gate_p.bind(value, live), axis
    if axis is not None and live.size:
        value = jnp.moveaxis(value, axis, 0)
        donor = lax.dynamic_index_in_dim(lax.stop_gradient(value), jnp.argmax(live))
        value, axis = jnp.where(extend_to(live, value.ndim), value, donor), 0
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
_reuse_p = jax_internals.define_primitive("reuse", lambda known, _: known, _reuse_batch, _reuse_jvp)
