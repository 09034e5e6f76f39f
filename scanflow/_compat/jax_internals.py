"""The parts of JAX that carry no promise of stability."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Aval = jax.core.ShapedArray
Literal = core.Literal
Primitive = core.Primitive

CALL = "jit"
CUSTOM_DERIVATIVE = frozenset({"custom_jvp_call", "custom_vjp_call"})
# The parameter that holds the bodies of each primitive whose bodies can be swapped for others.
BODY_PARAMETER = {"scan": "jaxpr", "cond": "branches", "remat2": "jaxpr", "checkpoint": "jaxpr"}


def current_trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


def under_trace(trace: Any) -> AbstractContextManager:
    """Send the operations of a `with` block to `trace`, an ancestor of the current one."""
    return core.set_current_trace(trace)


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def belongs_to(value: Any, trace: Any) -> bool:
    return is_tracer(value) and value._trace is trace


def bind(eqn: Any, inputs: Sequence[Any], **replaced_params: Any) -> Sequence[Any]:
    params = eqn.primitive.get_bind_params({**eqn.params, **replaced_params})
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **params)
    return result if eqn.primitive.multiple_results else [result]


def inner_equations(eqn: Any) -> Iterator[Any]:
    for jaxpr in core.jaxprs_in_params(eqn.params):
        yield from jaxpr.eqns


def open_jaxpr(body: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and the constants of a jaxpr, closed or not."""
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def replace_body(body: Any, fn: Callable[..., Any]) -> Any:
    """A jaxpr of `fn` that can stand where `body` stood."""
    jaxpr, _ = open_jaxpr(body)
    closed = jax.make_jaxpr(fn)(*(var.aval for var in jaxpr.invars))
    return closed if isinstance(body, core.ClosedJaxpr) else closed.jaxpr


def define_primitive(
    name: str,
    impl: Callable[..., Any],
    batch: Callable[..., Any] | None = None,
    jvp: Callable[..., Any] | None = None,
) -> Primitive:
    """A primitive whose result has the type of its first operand."""
    primitive = Primitive(name)
    primitive.def_impl(impl)
    primitive.def_abstract_eval(lambda first, *rest, **params: first)
    mlir.register_lowering(primitive, mlir.lower_fun(impl, multiple_results=False))
    if batch is not None:
        batching.primitive_batchers[primitive] = batch
    if jvp is not None:
        ad.primitive_jvps[primitive] = lambda primals, tangents: jvp(
            primals, [None if type(t) is ad.Zero else t for t in tangents]
        )
    return primitive


def zero_tangent(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def define_source(name: str) -> Primitive:
    """A primitive with no operands and no implementation, of the type given as `aval`."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda *, aval: aval)
    return primitive
