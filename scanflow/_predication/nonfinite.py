"""Keeping the NaNs of dead elements out of derivatives, under an element-wise mask.

Suppose `y = jnp.log(a * x)`, with a scalar parameter `a` and data `x = [2, nan]`, of which only the
first element is live. The cotangent of `y` is `[1, 0]`, but the gradient of `a` sums over both
elements, and `0 * nan` is NaN. The dead element cannot be skipped, since the whole array goes
through each operation. In general it cannot be replaced either, since live elements may read it.

So `bind_holding_nonfinite` computes each value as written, and treats the non-finite ones as
constants when it differentiates. For an element-wise operation `f` that is

    f(where(isfinite(x) & isfinite(f(x)), x, stop_gradient(x)))

Other operations take their value from the real operands, and their derivatives from a copy in which
the non-finite entries are replaced.

That leaves operations whose derivative is infinite at a finite value, as that of `sqrt` is at 0,
and loops that may never end. Where the graph proves that no live element reads a dead one through
such an operation, `bind_for_live_elements` replaces the dead elements of its operands.

The mask has one axis for each axis of elements, such as `(N,)` for a plate of size N. An operand
may have those axes anywhere in its shape, and `Graph.elements` records where.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.graph import Graph, Node, interpret
from scanflow._ir.traits import Trait
from scanflow._ir.trees import extend_to, fits, is_float, is_key, where, without_trailing_ones
from scanflow._predication.gates import as_bookkeeping, first_live, reuse
from scanflow._types import Array, Mask


def bind_for_live_elements(
    node: Node,
    inputs: Sequence[Array],
    live: Mask,
    elements: Mapping[int, Mapping[Node, list[int | None]]],
) -> Sequence[Array]:
    """Run `node` under the element-wise mask `live`, with safe operands at its dead elements.

    `elements` is this mask's entry of `Graph.elements`. `elements[axis][node][i]` is the axis of
    operand `i` that corresponds to `axis` of the mask, or None if it has none. A node is listed
    only if it provably treats each element separately.
    """
    is_smooth = node.has(Trait.STEADY) or (node.has(Trait.BILINEAR) and node.name != "div")
    has_derivatives = any(map(is_float, node.outputs)) and any(map(jax_internals.is_tracer, inputs))
    places = [
        {axis: found[node][i] for axis, found in elements.items() if node in found}
        for i in range(len(inputs))
    ]
    axes = [{axis: own for axis, own in x.items() if own is not None} for x in places]
    if is_smooth or (node.runs_dead and not has_derivatives) or not any(axes):
        return bind_holding_nonfinite(node, inputs, live)
    if not node.has(Trait.ELEMENTWISE):
        safe = [
            _like_a_live_element(x, live, own) if own and not is_key(x) else x
            for x, own in zip(inputs, axes, strict=True)
        ]
        return bind_holding_nonfinite(node, safe, live)
    # A point at which the function and its derivative are finite.
    regular = 2 if node.name in ("acosh", "zeta") else 0.5
    safe = [
        where(_lined_up(live, own, x.ndim), x, regular) if own and is_float(x) else x
        for x, own in zip(inputs, axes, strict=True)
    ]
    is_finite = all(
        len(own) == len(elements) or not np.ndim(x) for x, own in zip(inputs, axes, strict=True)
    )
    results = node.bind(safe) if is_finite else bind_holding_nonfinite(node, safe)
    pairs = zip(node.bind(lax.stop_gradient(inputs)), results, strict=True)
    return [reuse(exact, other) if is_float(exact) else exact for exact, other in pairs]


def _lined_up(live: Mask, axes: Mapping[int, int], rank: int) -> Mask:
    """Reshape `live` to broadcast against an array of this rank.

    `axes` maps axes of the mask to axes of the array. The mask's other axes are reduced with `any`.
    """
    others = [axis for axis in range(live.ndim) if axis not in axes]
    is_whole = all(live.shape[axis] == 1 for axis in others)
    live = live.squeeze(others) if is_whole else as_bookkeeping(live.any(others))
    return jnp.moveaxis(extend_to(live, rank), range(len(axes)), [axes[i] for i in sorted(axes)])


def _like_a_live_element(value: Array, live: Mask, axes: Mapping[int, int]) -> Array:
    """Return `value` with each dead element replaced by a copy of the first live one."""
    mask, front = _lined_up(live, axes, np.ndim(value)), range(len(axes))
    places = sorted(axes.values())
    rows = jnp.moveaxis(value, places, front)
    donor = first_live(rows.reshape(mask.size, *rows.shape[len(axes) :]), mask.ravel())
    return where(mask, value, jnp.expand_dims(as_bookkeeping(donor), places))


def bind_holding_nonfinite(
    node: Node, inputs: Sequence[Array], live: Mask | None = None
) -> Sequence[Array]:
    """Run `node`, treating non-finite values as constants in its derivatives.

    If `live` is given and the node is not safe to run on dead values, the non-finite dead elements
    of its operands are replaced first. A `while` loop might otherwise never end on them.
    """
    floats = [i for i, var in enumerate(node.inputs) if is_float(var)]
    if live is not None and not node.runs_dead:
        inputs = [_without_padding(x, live) if i in floats else x for i, x in enumerate(inputs)]
    if not any(jax_internals.is_tracer(inputs[i]) for i in floats):
        return node.bind(inputs)
    if node.name in jax_internals.BODY_PARAMETER:
        return _bind_with_safe_bodies(node, inputs)
    if node.has_effects or node.has(Trait.STEADY) or node.name in ("while", "pure_callback"):
        return node.bind(inputs)  # these have no reverse-mode derivative to protect
    is_custom = node.name in jax_internals.CUSTOM_DERIVATIVE
    if node.has(Trait.ELEMENTWISE) or (is_custom and _keeps_shape(node)):
        return _cut_elements(node, inputs, floats, trust_infinities=is_custom)
    # An infinite operand of a maximum, or of a custom rule, can leave the result finite.
    admits_infinity = is_custom or node.has(Trait.EXTREME)
    safe = list(inputs)
    for i in floats:
        is_bad = jnp.isnan(inputs[i]) if admits_infinity else ~jnp.isfinite(inputs[i])
        if i == 0 and node.has(Trait.MATRIX):
            # Derivatives of factorisations need full rank and distinct eigenvalues.
            rows, columns = inputs[i].shape[-2:]
            generic = (jnp.eye(rows, columns) * jnp.arange(1, columns + 1)).astype(inputs[i].dtype)
            safe[i] = where(is_bad.any((-2, -1), keepdims=True), generic, inputs[i])
        else:
            safe[i] = where(is_bad, 1, inputs[i])
    pairs = zip(node.bind(lax.stop_gradient(inputs)), node.bind(safe), strict=True)
    return [reuse(exact, other) if is_float(exact) else exact for exact, other in pairs]


def _without_padding(value: Array, live: Mask) -> Array:
    """Replace each dead element of `value` that has a non-finite entry with the first live one.

    The elements must be on the leading axes. Otherwise `value` is returned unchanged.
    """
    live = live.reshape(without_trailing_ones(live.shape))
    if jnp.shape(value)[: live.ndim] != live.shape:
        return value
    rows, is_live = value.reshape(live.size, -1), live.ravel()
    is_kept = is_live | jnp.isfinite(rows).all(1)
    donor = first_live(rows, is_live)
    return where(extend_to(is_kept, 2), rows, donor).reshape(value.shape)


def _keeps_shape(node: Node) -> bool:
    result, *others = node.outputs
    return not others and all(var.shape == result.shape for var in node.inputs)


def _cut_elements(
    node: Node, inputs: Sequence[Array], floats: Sequence[int], trust_infinities: bool
) -> Sequence[Array]:
    """Run an element-wise node, stopping gradients where its result or an operand is not finite.

    With `trust_infinities` only the result is checked, since a custom derivative rule may handle an
    infinite operand correctly.
    """
    traced = [i for i in floats if jax_internals.is_tracer(inputs[i])]
    if node.name == "mul" and len(traced) == 1 and not node.inputs[1 - traced[0]].shape:
        return node.bind(inputs)  # scaling by a number is linear
    (result,) = node.bind(lax.stop_gradient(inputs))
    checked = [result] if trust_infinities else [result, *(inputs[i] for i in floats)]
    finite = reduce(jnp.logical_and, map(jnp.isfinite, checked))
    cut = [i for i in traced if fits(node.inputs[i].shape, finite.shape)]
    return node.bind(
        [where(finite, x, lax.stop_gradient(x)) if i in cut else x for i, x in enumerate(inputs)]
    )


def _bind_with_safe_bodies(node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
    """Run a `scan`, `cond` or `remat`, with `bind_holding_nonfinite` applied inside its bodies."""
    parameter = jax_internals.BODY_PARAMETER[node.name]
    bodies = node.eqn.params[parameter]
    safe = tuple(map(_safe_body, bodies)) if isinstance(bodies, tuple) else _safe_body(bodies)
    return jax_internals.bind(node.eqn, inputs, **{parameter: safe})


def _safe_body(body: jax_internals.Jaxpr) -> jax_internals.Jaxpr:
    graph = Graph(body)

    def run(*arguments: Array) -> list[Array]:
        known = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
        env = interpret(graph.nodes, known, bind_holding_nonfinite)
        return [env[var] for var in graph.outputs]

    return jax_internals.replace_body(body, run)
