"""Running traced code as one compiled program, which is cached for later calls.

Outside `jit`, JAX compiles each operation by itself, at tens of milliseconds apiece. Here the code
is traced on every call, and all the arrays that it reads become arguments. The cache's key is the
whole text of the jaxpr, so a change in the code, the handlers or the data cannot give a stale
result.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.graph import cost_of, nested_equations, trace_arrays
from scanflow._tuning import tuning
from scanflow._types import PyTree, Tensor

T = TypeVar("T")

MOST_PROGRAMS = 64
_programs: OrderedDict[Hashable, Any] = OrderedDict()


def compiled(fn: Callable[[], T]) -> T:
    """Run `fn()` as one cached program, or just call it if that happens under `jit`.

    It may return any objects with arrays in them.
    """
    if jax_internals.is_staging():
        return fn()
    jaxpr, template = trace_arrays(fn)
    body, constants = jax_internals.open_jaxpr(jaxpr)
    is_light = sum(map(cost_of, body.eqns)) < tuning().worth_optimising and not may_reject(jaxpr)
    is_transformed = any(map(jax_internals.is_tracer, constants))
    # JAX does not accept compiler options under `grad`.
    options = jax_internals.QUICK_TO_COMPILE if is_light and not is_transformed else {}
    structure = jax_internals.fingerprint(jaxpr, is_transformed)
    program = kept(
        structure and (bool(options), structure),
        lambda: jax.jit(jax_internals.as_function(jaxpr), compiler_options=options),
    )
    return template.fill(program(*constants))


def evaluate_now(fn: Callable[[], PyTree]) -> Any:
    """Evaluate `fn()` to NumPy arrays, even while tracing. `fn` must not read a tracer."""
    with jax_internals.right_now():
        return jax.device_get(compiled(fn))


def may_reject(jaxpr: jax_internals.Jaxpr) -> bool:
    """Whether a program has a `while`, as a rejection sampler does. It then needs XLA's defaults.

    With the options that compile sooner, such a sampler can evaluate its test twice with different
    rounding, and give -1.
    """
    equations = jax_internals.open_jaxpr(jaxpr)[0].eqns
    return any(x.primitive.name == "while" for eqn in equations for x in nested_equations(eqn))


def kept(key: Hashable, make: Callable[[], T]) -> T:
    """The cached program for `key`, from `make()` if there is none. A key of None is not cached.

    The least recently used program is evicted first.
    """
    if key is None:
        return make()
    program = _programs[key] = _programs.pop(key, None) or make()
    if len(_programs) > MOST_PROGRAMS:
        _programs.popitem(last=False)
    return program


def are_alike(functions: Sequence[Callable[[], object]]) -> bool:
    """Whether the functions provably return equal arrays, having equal jaxprs and constants."""

    def identity(constant: Tensor) -> Hashable:
        is_plain = isinstance(constant, np.ndarray)
        return np.asarray(constant).tobytes() if is_plain else id(constant)

    jaxprs = [trace_arrays(fn)[0] for fn in functions]
    inputs = {tuple(map(identity, jax_internals.open_jaxpr(jaxpr)[1])) for jaxpr in jaxprs}
    structures = {jax_internals.fingerprint(x, False) for x in jaxprs}
    return len(inputs) == len(structures) == 1 and None not in structures
