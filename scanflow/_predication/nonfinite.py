"""Derivatives that hold non-finite values constant.

Under an element-wise mask the elements of one array share each operation and may read each
other, so a dead element's NaN can be neither skipped nor replaced. Every value stays exactly as
computed, and only the derivative through a non-finite one is cut.
"""

from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.graph import Graph, Node
from scanflow._ir.traits import Trait
from scanflow._ir.trees import extend_to, fits, is_float, where, without_trailing_ones
from scanflow._predication.gates import first_live, reuse
from scanflow._types import Array, Mask


def bind_holding_nonfinite(
    node: Node, inputs: Sequence[Array], live: Mask | None = None
) -> Sequence[Array]:
    """Run `node`. With the mask `live`, no loop in it waits for a dead element's NaN."""
    floats = [i for i, var in enumerate(node.inputs) if is_float(var)]
    if live is not None and "while" in node.primitives:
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
        env = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            results = bind_holding_nonfinite(node, [env[var] for var in node.inputs])
            env.update(zip(node.outputs, results, strict=True))
        return [env[var] for var in graph.outputs]

    return jax_internals.replace_body(body, run)
