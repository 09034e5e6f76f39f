"""Derivatives that hold non-finite values constant.

Under an element-wise mask the elements of one array share each operation and may read each
other, so a dead element's NaN can be neither skipped nor replaced. Every value stays exactly as
computed, and only the derivative through a non-finite one is cut.

That leaves operations whose derivative is infinite at a finite value, as that of `sqrt` is at 0, or
that need not end. Where the graph proves that no live element reads a dead one through such an
operation, the dead elements of its operands are replaced.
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
    """Run `node` under an element-wise mask. `elements` is that mask's part of `Graph.elements`."""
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
    """`live` with some of its axes at their places in an array, and any of it along the others."""
    others = [axis for axis in range(live.ndim) if axis not in axes]
    is_whole = all(live.shape[axis] == 1 for axis in others)
    live = live.squeeze(others) if is_whole else as_bookkeeping(live.any(others))
    return jnp.moveaxis(extend_to(live, rank), range(len(axes)), [axes[i] for i in sorted(axes)])


def _like_a_live_element(value: Array, live: Mask, axes: Mapping[int, int]) -> Array:
    """`value`, in which each dead element repeats the first live one."""
    mask, front = _lined_up(live, axes, np.ndim(value)), range(len(axes))
    places = sorted(axes.values())
    rows = jnp.moveaxis(value, places, front)
    donor = first_live(rows.reshape(mask.size, *rows.shape[len(axes) :]), mask.ravel())
    return where(mask, value, jnp.expand_dims(as_bookkeeping(donor), places))


def bind_holding_nonfinite(
    node: Node, inputs: Sequence[Array], live: Mask | None = None
) -> Sequence[Array]:
    """Run `node`. With the mask `live`, no loop in it waits for a dead element's NaN."""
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
    """`value`, in which each dead element that is not all finite repeats a live one."""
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
