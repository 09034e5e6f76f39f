"""Tracing a function once, with all the data that it closes over lifted to arguments.

JAX makes a closed-over array a constant of the jaxpr, and a closed-over scalar, such as `y[0]` or
`y.mean()`, a literal in one of its equations. Here both become *arguments*, so the program that is
compiled for one data set serves every other that traces to the same structure.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from scanflow._compat import jax_internals
from scanflow._compat.jax_internals import Atom, Equation, Jaxpr, Literal
from scanflow._ir.compiled import kept, may_reject
from scanflow._ir.graph import Var, largest_size
from scanflow._ir.lapack import batch_limit, in_batches
from scanflow._ir.trees import is_key, zeros_of
from scanflow._types import Array, PyTree, Tensor

T = TypeVar("T")

# XLA simplifies the arithmetic around these, so they stay literals.
_SIMPLE = (0, 0.5, 1, 2, math.inf)
_CALLS = {jax_internals.CALL, "remat2", *jax_internals.CUSTOM_DERIVATIVE}


class Staged:
    """`fn`, traced on arguments like `examples`. It cannot be differentiated any further.

    Attributes:
        result: The shapes and dtypes of what it returns.
        arguments: The arrays and numbers that it read while it was traced.
    """

    def __init__(self, fn: Callable[..., PyTree], *examples: PyTree) -> None:
        self._jaxpr, self.result = jax.make_jaxpr(fn, return_shape=True)(*examples)
        jaxpr, constants = jax_internals.open_jaxpr(self._jaxpr)
        # JAX may hand back a copy of a NumPy array that it made under another precision.
        self.arguments: list[Tensor] = [
            x if isinstance(x, jax.Array) else np.asarray(x, Var(var.aval).dtype)
            for var, x in zip(jaxpr.constvars, constants, strict=True)
        ]
        self._places: dict[Hashable, int] = {}  # each lifted number's index in `arguments`
        self._holders: set[int] = set()  # the `id` of each equation whose bodies change
        placed = (x.sharding for x in self.arguments if isinstance(x, jax.Array))
        self._is_sharded = any(len(x.device_set) > 1 for x in placed)
        self._lift_from(self._jaxpr, is_outermost=True)
        self._structure = jax_internals.fingerprint(
            self._jaxpr, False, self._place_of, _can_rebuild
        )

    def kept(self, use: Hashable, compile_: Callable[[], T]) -> T:
        """Return the program for this structure and this `use`, from `compile_()` if it is new."""
        return kept(self._structure and (use, self._structure), compile_)

    def compiled(self, options: dict[str, Any], rows: int | None = None) -> Callable[..., Any]:
        """Return the function as a cached program, which gives NumPy arrays.

        With `rows`, it maps over the leading axis of its arguments, which may be up to that long.
        Several threads may call it at once.
        """
        arguments = jax.device_put(self.arguments)
        options = {} if may_reject(self._jaxpr) else options
        use = rows, *options.items(), *(x.sharding for x in arguments)

        def run(arguments: list[Array], count: Array, args: list[Array]) -> list[Array]:
            one = self.bind(arguments)
            if rows is None:
                return jax.tree.leaves(one(*args))
            return each_row(one, self.result, count, args)

        def compile_() -> Any:
            kinds = map(Var, self._jaxpr.in_avals)
            examples = [
                jax.ShapeDtypeStruct((rows,) * bool(rows) + x.shape, x.dtype) for x in kinds
            ]
            return jax.jit(run).lower(arguments, 0, examples).compile(options)

        program = self.kept(use, compile_)

        def call(*args: PyTree) -> PyTree:
            leaves, count = jax.tree.leaves(args), 0
            if rows is not None:
                leaves, count = [padded(x, rows) for x in leaves], len(leaves[0])
            results = jax.device_get(program(arguments, count, leaves))
            return self.unflatten(results if rows is None else [x[:count] for x in results])

        return call

    def unflatten(self, leaves: Sequence[Tensor]) -> PyTree:
        """Give flat results the structure of `self.result`.

        A cached program returns flat lists, since it may serve models with other site names.
        """
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def bind(self, arguments: Sequence[Array]) -> Callable[..., PyTree]:
        """Return the function, with `arguments` in the place of `self.arguments`.

        What depends on them alone is computed here, outside any loop that calls the function.
        """
        jaxpr, constants = jax_internals.open_jaxpr(self._jaxpr)
        known: dict[Any, Array] = dict(
            zip(jaxpr.constvars, arguments[: len(constants)], strict=True)
        )
        rest = []
        for eqn in jaxpr.eqns:
            is_fixed = all(isinstance(x, Literal) or x in known for x in eqn.invars)
            # A broadcast costs nothing where it is fused with its use.
            if (
                is_fixed
                and not eqn.effects
                and largest_size(eqn.outvars) <= largest_size(eqn.invars)
            ):
                self._run(arguments, [eqn], known)
            else:
                rest.append(eqn)

        def function(*args: PyTree) -> PyTree:
            env = known | dict(zip(jaxpr.invars, jax.tree.leaves(args), strict=True))
            self._run(arguments, rest, env)
            return self.unflatten([self._read(arguments, env, x) for x in jaxpr.outvars])

        return function

    def _lift_from(self, body: Jaxpr, is_outermost: bool = False) -> bool:
        """Add the numbers in `body` to the arguments, and say whether it must be traced again."""
        jaxpr, constants = jax_internals.open_jaxpr(body)
        atoms = [*(x for eqn in jaxpr.eqns for x in eqn.invars), *jaxpr.outvars]
        values = [jax_internals.value_of(x) for x in atoms if isinstance(x, Literal)]
        values += [] if is_outermost else constants
        found = {key: x for x in values if (key := _identity(x))}
        for key, value in found.items():
            if self._places.setdefault(key, len(self.arguments)) == len(self.arguments):
                self.arguments.append(value)
        is_holder = bool(found)
        for eqn in jaxpr.eqns:
            is_holder |= self._batch_limit(eqn) is not None
            if _can_rebuild(eqn) and sum(map(self._lift_from, _bodies(eqn))):
                self._holders.add(id(eqn))
                is_holder = True
        return is_holder

    def _batch_limit(self, eqn: Equation) -> int | None:
        return None if self._is_sharded else batch_limit(eqn)

    def _place_of(self, value: object) -> int | None:
        return self._places.get(_identity(value))

    def _lifted(self, arguments: Sequence[Array], value: Any) -> Array:
        return value if (place := self._place_of(value)) is None else arguments[place]

    def _read(self, arguments: Sequence[Array], env: dict, atom: Atom) -> Array:
        if isinstance(atom, Literal):
            return self._lifted(arguments, jax_internals.value_of(atom))
        return env[atom]

    def _run(self, arguments: Sequence[Array], equations: Sequence[Equation], env: dict) -> None:
        for eqn in equations:
            inputs = [self._read(arguments, env, x) for x in eqn.invars]
            if id(eqn) in self._holders:
                with eqn.ctx.manager:
                    bodies = [partial(self._call, arguments, x) for x in _bodies(eqn)]
                    results = _rebuilt(eqn, bodies, inputs)
            else:
                results = in_batches(partial(_bind, eqn), inputs, self._batch_limit(eqn))
            env.update(zip(eqn.outvars, results, strict=True))

    def _call(self, arguments: Sequence[Array], body: Jaxpr, *inputs: Array) -> list[Array]:
        jaxpr, constants = jax_internals.open_jaxpr(body)
        values = [*(self._lifted(arguments, x) for x in constants), *inputs]
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
        self._run(arguments, jaxpr.eqns, env)
        return [self._read(arguments, env, x) for x in jaxpr.outvars]


def _bind(eqn: Equation, *inputs: Array) -> Sequence[Array]:
    return jax_internals.bind(eqn, inputs)


def each_row(
    one: Callable[..., PyTree], like: PyTree, count: Array, args: Sequence[Array]
) -> list[Array]:
    """Stack the leaves of `one` for the first `count` rows of `args`, and zeros for the others.

    `like` has the shapes of one result. `vmap` would hold every row's intermediate values at once,
    and run both sides of each branch.
    """

    def write(i: Array, stacks: list[Array]) -> list[Array]:
        pairs = zip(stacks, jax.tree.leaves(one(*(x[i] for x in args))), strict=True)
        return [lax.dynamic_update_index_in_dim(stack, row, i, 0) for stack, row in pairs]

    stacks = [zeros_of(x, (len(args[0]),)) for x in jax.tree.leaves(like)]
    return lax.fori_loop(0, count, write, stacks)


def padded(array: np.ndarray, length: int, axis: int = 0) -> np.ndarray:
    """Extend an axis with zeros."""
    result = np.zeros((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def _identity(value: Any) -> Hashable:
    """Return a key that identifies a value to lift to an argument, or None to leave it in place."""
    if jax_internals.is_tracer(value) or (isinstance(value, jax.Array) and is_key(value)):
        return None
    array = np.asarray(value)
    is_simple = not array.ndim and (array.dtype.kind not in "if" or abs(array.item()) in _SIMPLE)
    return None if is_simple else (array.dtype, array.shape, array.tobytes())


def _can_rebuild(eqn: Equation) -> bool:
    """Whether an equation can be traced again with the numbers in its bodies as arguments."""
    if eqn.primitive.name == "while":  # `vmap` can give it a predicate that `lax` would refuse
        return not eqn.params["cond_jaxpr"].out_avals[0].shape
    return eqn.primitive.name in {"scan", "cond", "custom_linear_solve", *_CALLS}


def _bodies(eqn: Equation) -> Sequence[Jaxpr]:
    if eqn.primitive.name == "while":
        return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    if eqn.primitive.name == "custom_linear_solve":
        return [jax_internals.solver_of(eqn)[0]]
    return eqn.params.get("branches") or [jax_internals.called_body(eqn)]


def _rebuilt(eqn: Equation, bodies: Sequence[Callable], inputs: list[Array]) -> Sequence[Array]:
    """Apply an equation's primitive, with functions in the place of its bodies."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        return lax.switch(inputs[0], bodies, *inputs[1:])
    if name == "while":
        i, j = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: bodies[0](*inputs[:i], *carry)[0],
            lambda carry: bodies[1](*inputs[i:j], *carry),
            inputs[j:],
        )
    if name == "scan":
        i, carries = jax_internals.scan_layout(eqn)

        def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            results = bodies[0](*inputs[:i], *carry, *row)
            return results[:carries], results[carries:]

        settings = {key: params[key] for key in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(step, inputs[i : i + carries], inputs[i + carries :], **settings)
        return [*last, *stacked]
    if name == "custom_linear_solve":
        inputs = [inputs[i] for i in jax_internals.solver_of(eqn)[1]]
    if name == "remat2" and params["prevent_cse"]:  # or XLA would store what should be recomputed
        inputs = lax.optimization_barrier(inputs)
    return bodies[0](*inputs)
