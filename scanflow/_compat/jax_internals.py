"""The parts of JAX that carry no promise of stability."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from scanflow._compat.tracebacks import PACKAGE
from scanflow._types import Array

Aval: TypeAlias = jax.core.ShapedArray
Equation: TypeAlias = core.JaxprEqn
Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Literal: TypeAlias = core.Literal
Atom: TypeAlias = core.Var | core.Literal
Primitive: TypeAlias = core.Primitive
Trace: TypeAlias = jax.core.Trace

CALL = "jit"
CUSTOM_BACKWARD = "custom_vjp_call"
CUSTOM_DERIVATIVE = frozenset({"custom_jvp_call", CUSTOM_BACKWARD})
_HIGH_LEVEL = "call_hi_primitive"
# The parameter that holds the bodies of each primitive whose bodies can be swapped for others.
BODY_PARAMETER = {"scan": "jaxpr", "cond": "branches", "remat2": "jaxpr"}
# From this many operations on, jaxlib's LAPACK kernels share a batch of matrices among threads.
LEAST_SHARED_WORK = 200_000

# Before JAX 0.11, XLA has an older code generator that compiles equally good code twice as fast.
QUICK_EMITTER: dict[str, object] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
# Options for a program that takes longer to compile than to run.
QUICK_TO_COMPILE: dict[str, object] = {"xla_backend_optimization_level": 0}
QUICK_TO_COMPILE |= QUICK_EMITTER


def current_trace() -> Trace:
    with core.take_current_trace() as trace:
        return trace


def under_trace(trace: Trace) -> AbstractContextManager:
    """Send the operations of a `with` block to `trace`, an ancestor of the current one."""
    return core.set_current_trace(trace)


@contextmanager
def right_now() -> Iterator[None]:
    """Run the operations of a `with` block on concrete values, even while tracing."""
    with jax.core.eval_context(), _off_the_mesh():
        yield


@contextmanager
def now_if_possible() -> Iterator[None]:
    """As `right_now`, for the operations that have no tracer among their operands."""
    with jax.ensure_compile_time_eval(), _off_the_mesh():
        yield


def _off_the_mesh() -> AbstractContextManager:
    """Leave the current abstract mesh, which may have no devices to run concrete operations on."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, and not run."""
    return is_tracer(_probe_p.bind())


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_ref(aval: object) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def is_integer(aval: object) -> bool:
    return isinstance(aval, Aval) and jax.dtypes.issubdtype(aval.dtype, np.integer)


def row_type(series: object) -> Aval:
    """Return the type of one row of `series`, with the sharding of its remaining axes."""
    whole = jax.typeof(series)
    sharding = whole.sharding.update(spec=jax.P(*whole.sharding.spec[1:]))
    return whole.update(shape=whole.shape[1:], sharding=sharding, weak_type=False)


def belongs_to(value: object, trace: Trace) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace is trace


class Producer(NamedTuple):
    """The operation that `jit` has recorded for a tracer, and which of its results that is."""

    eqn: Equation
    inputs: Sequence[object]
    position: int


def producer_of(tracer: Any) -> Producer | Array | None:
    """Return the operation that made a `jit` tracer, or its constant value, or None if unknown."""
    eqn: Any = getattr(tracer, "parent", None)
    if hasattr(eqn, "in_tracers") and tracer.val in eqn.outvars:
        return Producer(eqn, eqn.in_tracers, eqn.outvars.index(tracer.val))
    return tracer._trace.get_const(tracer) if hasattr(tracer._trace, "get_const") else None


def bind(eqn: Equation, inputs: Sequence[object], **replaced_params: object) -> Sequence[Array]:
    """Apply an equation's primitive to new inputs, optionally with some parameters replaced."""
    settings: dict[str, Any] = {**eqn.params, **replaced_params}
    name = BODY_PARAMETER.get(eqn.primitive.name)
    if name is not None and jax.sharding.get_abstract_mesh().explicit_axes:
        # `vmap` cannot spread an operand over an explicit mesh if it was traced as a constant.
        bodies = settings[name]
        settings[name] = tuple(map(_on_mesh, bodies)) if name == "branches" else _on_mesh(bodies)
        inputs = list(map(_placed, inputs))
    params = eqn.primitive.get_bind_params(settings)
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **params)
    return result if eqn.primitive.multiple_results else [result]


def _placed(value: Any) -> Array:
    """Replicate `value` over the current mesh, unless it is on a mesh already."""
    return jax.sharding.reshard(value, jax.P()) if jax.typeof(value).sharding.mesh.empty else value


def _on_mesh(body: Jaxpr) -> Jaxpr:
    """Trace `body` again, with each input and output that has no mesh replicated over this one."""
    everywhere = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    (jaxpr, constants), function = open_jaxpr(body), as_function(body)
    kinds: list[Any] = [var.aval for var in jaxpr.invars]
    kinds = [x.update(sharding=everywhere) if x.sharding.mesh.empty else x for x in kinds]
    return replace_body(body, lambda *xs: list(map(_placed, function(*constants, *xs))), kinds)


def source_line(eqn: Equation) -> str | None:
    """Return the innermost line of the user's own code that made an equation, if there is one."""
    traceback: Any = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        path = Path(frame.file_name)
        if "site-packages" not in path.parts and PACKAGE not in path.parents:
            return f"{path.name}:{frame.line_num}"
    return None


def primitive_name(eqn: Equation) -> str:
    """Return the name of an equation's operation.

    From JAX 0.12, several operations share one primitive. Each of those is named by its class.
    """
    name = eqn.primitive.name
    return type(eqn.params["_prim"]).__name__ if name == _HIGH_LEVEL else name


def dtypes_in(eqn: Equation) -> list[np.dtype]:
    return [var.aval.dtype for var in eqn.invars if isinstance(var.aval, Aval)]


def inlined_body(eqn: Equation) -> Jaxpr | None:
    """Return a jaxpr that can replace `eqn` without changing its derivatives, or else None."""
    if eqn.primitive.name == CALL:
        return eqn.params["jaxpr"]
    if eqn.primitive.name == "device_put" and len(eqn.invars) > 1:

        def one_by_one(*arrays: Array) -> list[Array]:
            settings = [
                {k: x[i : i + 1] for k, x in eqn.params.items()} for i in range(len(arrays))
            ]
            return [bind(eqn, [x], **own)[0] for x, own in zip(arrays, settings, strict=True)]

        return jax.make_jaxpr(one_by_one)(*(var.aval for var in eqn.invars))
    if primitive_name(eqn) not in ("SearchSorted", "Nonzero"):  # these have no derivatives to lose
        return None
    operation: Any = eqn.params["_prim"]
    kinds = operation.in_tree.unflatten([var.aval for var in eqn.invars])
    return jax.make_jaxpr(operation.expand)(*kinds)


def inner_equations(eqn: Equation) -> Iterator[Equation]:
    body = inlined_body(eqn)
    for jaxpr in core.jaxprs_in_params(eqn.params) if body is None else [open_jaxpr(body)[0]]:
        yield from jaxpr.eqns


def called_body(eqn: Equation) -> Jaxpr:
    """Return the jaxpr of a call-like primitive, such as `jit` or `custom_jvp_call`."""
    return eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]


def solver_of(eqn: Equation) -> tuple[Jaxpr, list[int]]:
    """The jaxpr that a `custom_linear_solve` runs, and the positions of its operands."""
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    own = range(start, start + lengths.solve)
    return eqn.params["jaxprs"].solve, [*own, *range(sum(lengths), len(eqn.invars))]


class ScanLayout(NamedTuple):
    constants: int
    carries: int


def scan_layout(eqn: Equation) -> ScanLayout:
    """Count the constants and the carries of a `scan` equation.

    The counts are inferred from the ranks, since versions of JAX name these parameters differently.
    """
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unstacked(eqn.outvars, body.outvars)
    return ScanLayout(unstacked(eqn.invars, body.invars) - carries, carries)


def open_jaxpr(body: Any) -> tuple[core.Jaxpr, Sequence[Array]]:
    """The equations and the constants of a jaxpr, closed or not."""
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def replace_body(body: Jaxpr, fn: Callable[..., object], kinds: Sequence[Aval] = ()) -> Jaxpr:
    """Trace `fn` to a jaxpr that can replace `body`, with the input types `kinds` if given."""
    closed = jax.make_jaxpr(fn)(*kinds or (var.aval for var in open_jaxpr(body)[0].invars))
    return closed if isinstance(body, core.ClosedJaxpr) else closed.jaxpr


def as_function(body: Jaxpr) -> Callable[..., list[Array]]:
    """Turn a jaxpr into a function of its constants followed by its inputs.

    The function holds no reference to the constants' values, so caching it does not keep them
    alive.
    """
    jaxpr, _ = open_jaxpr(body)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    equations, results = list(jaxpr.eqns), list(jaxpr.outvars)

    def scanflow(*constants: Array) -> list[Array]:
        env = dict(zip(variables, constants, strict=True))

        def read(atom: Atom) -> Array:
            return atom.val if isinstance(atom, Literal) else env[atom]

        for eqn in equations:
            env.update(zip(eqn.outvars, bind(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, results))

    return scanflow


def value_of(literal: Literal) -> Any:
    """A literal's value, with the dtype that its equation sees."""
    kind: Any = literal.aval
    return np.asarray(literal.val, kind.dtype) if isinstance(kind.dtype, np.dtype) else literal.val


class _Incomparable(Exception):
    """A jaxpr holds something that cannot be compared safely."""


def fingerprint(
    body: Jaxpr,
    with_derivatives: bool,
    place_of: Callable[[object], int | None] = lambda value: None,
    inside: Callable[[Equation], bool] = lambda eqn: False,
) -> tuple | None:
    """Return a key that two jaxprs share only if they compute the same function of their constants.

    With `with_derivatives`, their derivatives must agree too. The result is None if there is no
    such key. A number that has a `place_of` counts as the argument at that place, in `body` itself
    and in the bodies of the equations for which `inside` holds.
    """

    def of_array(value: Any, is_lifted: bool) -> Hashable:
        if is_lifted and (place := place_of(value)) is not None:
            return "argument", place
        if is_tracer(value) or jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended):
            raise _Incomparable
        return np.shape(value), np.asarray(value).tobytes()

    def of_parameter(value: object, is_lifted: bool) -> Hashable:
        if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
            constants = (of_array(x, is_lifted) for x in open_jaxpr(value)[1])
            return of_jaxpr(value, is_lifted), *constants
        if isinstance(value, (tuple, list)):
            return tuple(of_parameter(x, is_lifted) for x in value)
        try:
            hash(value)
        except TypeError:
            raise _Incomparable from None
        return type(value), value

    def of_jaxpr(body: Jaxpr, is_lifted: bool) -> tuple:
        jaxpr, _ = open_jaxpr(body)
        numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def of_atom(atom: Atom) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, of_array(value_of(atom), is_lifted)
            return numbers[atom]

        parts: list[Hashable] = [var.aval for var in numbers]
        for eqn in jaxpr.eqns:
            name, params = eqn.primitive.name, dict(eqn.params)
            # A custom rule is a closure, which can be neither compared nor safely kept.
            if eqn.effects or (name in CUSTOM_DERIVATIVE and with_derivatives):
                raise _Incomparable
            if name in CUSTOM_DERIVATIVE:
                params = {"body": called_body(eqn)}
            lifts = is_lifted and inside(eqn)
            settings = tuple((key, of_parameter(value, lifts)) for key, value in params.items())
            parts.append((eqn.primitive, settings, eqn.ctx, *map(of_atom, eqn.invars)))
            for position, var in enumerate(eqn.outvars):
                numbers[var] = len(parts), position  # type: ignore[assignment]
        return *parts, *map(of_atom, jaxpr.outvars)

    try:
        return of_jaxpr(body, True)
    except _Incomparable:
        return None


def define_primitive(
    name: str,
    impl: Callable[..., object],
    batch: Callable[..., object] | None = None,
    jvp: Callable[..., object] | None = None,
) -> Primitive:
    """Define a primitive whose result has the type of its first operand.

    `jvp` is given None in the place of each symbolic zero tangent.
    """
    primitive = Primitive(name)
    primitive.def_impl(impl)
    primitive.def_abstract_eval(lambda first, *rest, **params: first)
    mlir.register_lowering(primitive, mlir.lower_fun(impl, multiple_results=False))
    if batch is not None:
        batching.primitive_batchers[primitive] = batch
    if jvp is not None:
        ad.primitive_jvps[primitive] = lambda primals, tangents, **params: jvp(
            primals, [None if type(t) is ad.Zero else t for t in tangents], **params
        )
    return primitive


def zero_tangent(value: Array) -> object:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def define_source(name: str) -> Primitive:
    """Define a primitive with no operands or implementation, whose type is its `aval` parameter."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda *, aval: aval)
    return primitive


_probe_p = Primitive("scanflow_probe")
_probe_p.def_impl(lambda: np.False_)
_probe_p.def_abstract_eval(lambda: Aval((), np.dtype(bool)))
mlir.register_lowering(_probe_p, mlir.lower_fun(lambda: np.False_, multiple_results=False))
