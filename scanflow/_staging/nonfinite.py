"""Derivatives that hold non-finite values constant.

Under an element-wise mask the elements of one array share each operation and may read each
other, so a dead element's NaN can be neither skipped nor replaced. Every value stays exactly as
computed, and only the derivative through a non-finite one is cut.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import lax

from scanflow._compat import jax_internals
from scanflow._staging.gates import reuse
from scanflow._staging.graph import Graph, Node
from scanflow._staging.trees import fits, is_float

# Sums, selections and moves of data are absent: they never multiply a cotangent by their operands.
_ELEMENTWISE = frozenset(
    "mul div rem pow integer_pow square sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic sin cos "
    "tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma "
    "polygamma igamma igammac regularized_incomplete_beta bessel_i0e bessel_i1e".split()
)
_MIXING = frozenset(
    "dot_general conv_general_dilated triangular_solve cholesky lu custom_linear_solve "
    "reduce_prod cumprod".split()
)
_EXTREMES = frozenset({"reduce_max", "reduce_min", "cummax", "cummin", "cumlogsumexp"})


def bind_holding_nonfinite(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    floats = [i for i, var in enumerate(node.inputs) if is_float(var)]
    if not any(jax_internals.is_tracer(inputs[i]) for i in floats):
        return node.bind(inputs)
    if node.name in jax_internals.BODY_PARAMETER:
        return _bind_with_safe_bodies(node, inputs)
    if node.has_effects:
        return node.bind(inputs)
    is_custom = node.name in jax_internals.CUSTOM_DERIVATIVE
    if node.name in _ELEMENTWISE or (is_custom and _keeps_shape(node)):
        return _cut_elements(node, inputs, floats, trust_infinities=is_custom)
    if is_custom or node.name in _MIXING | _EXTREMES:
        # An infinite operand of a maximum, or of a custom rule, can leave the result finite.
        is_bad = (lambda x: ~jnp.isfinite(x)) if node.name in _MIXING else jnp.isnan
        safe = [jnp.where(is_bad(x), 1, x) if i in floats else x for i, x in enumerate(inputs)]
        pairs = zip(node.bind(lax.stop_gradient(inputs)), node.bind(safe), strict=True)
        return [reuse(exact, other) if is_float(exact) else exact for exact, other in pairs]
    return node.bind(inputs)


def _keeps_shape(node: Node) -> bool:
    result, *others = node.outputs
    return not others and all(var.shape == result.shape for var in node.inputs)


def _cut_elements(
    node: Node, inputs: Sequence[Any], floats: Sequence[int], trust_infinities: bool
) -> Sequence[Any]:
    traced = [i for i in floats if jax_internals.is_tracer(inputs[i])]
    if node.name == "mul" and len(traced) == 1 and not node.inputs[1 - traced[0]].shape:
        return node.bind(inputs)  # scaling by a number is linear
    (result,) = node.bind(lax.stop_gradient(inputs))
    checked = [result] if trust_infinities else [result, *(inputs[i] for i in floats)]
    finite = reduce(jnp.logical_and, map(jnp.isfinite, checked))
    cut = [i for i in traced if fits(node.inputs[i].shape, finite.shape)]
    return node.bind(
        [
            jnp.where(finite, x, lax.stop_gradient(x)) if i in cut else x
            for i, x in enumerate(inputs)
        ]
    )


def _bind_with_safe_bodies(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    parameter = jax_internals.BODY_PARAMETER[node.name]
    bodies = node.eqn.params[parameter]
    safe = tuple(map(_safe_body, bodies)) if isinstance(bodies, tuple) else _safe_body(bodies)
    return jax_internals.bind(node.eqn, inputs, **{parameter: safe})


def _safe_body(body: Any) -> Any:
    graph = Graph(body)

    def run(*arguments: Any) -> list[Any]:
        env = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            results = bind_holding_nonfinite(node, [env[var] for var in node.inputs])
            env.update(zip(node.outputs, results, strict=True))
        return [env[var] for var in graph.outputs]

    return jax_internals.replace_body(body, run)
