"""`early_return` and its `Result`."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from scanflow._compat import jax_internals
from scanflow._ir.flat import flatten
from scanflow._ir.trees import where
from scanflow._primitives.errors import call_user, user_facing
from scanflow._primitives.outputs import Option, check_structures, describe_branching, merge_outputs
from scanflow._primitives.report import report
from scanflow._primitives.shared_arrays import BranchResult, Shared
from scanflow._sites.record import Site
from scanflow._trace.frame import Context, Exit, Frame, in_loop
from scanflow._trace.region import Closing, Outcome, conclude, stage_body
from scanflow._types import Mask

P = ParamSpec("P")
_FINAL = "the final return"


class Result(NamedTuple):
    """What an `@early_return` function gives.

    Attributes:
        value: The value of the first `return_if` that held, or else the function's own.
        code: The code of that `return_if`, or 0 if the function ran to its end.
    """

    value: Any
    code: jax.Array

    @property
    def ok(self) -> jax.Array:
        """Whether the function ran to its end."""
        return self.code == 0

    def check(self, messages: Mapping[int, str] | None = None) -> Any:
        """Return `value`, or raise the message for `code`, as `checkify.check` does.

        Under `jit`, wrap the function in `checkify.checkify` to receive the error.
        """
        for code, message in (messages or {}).items():
            text = message.replace("{", "{{").replace("}", "}}")
            _check(jnp.all(self.code != code), text)
        first = jnp.ravel(self.code)[jnp.argmin(jnp.ravel(self.ok))]
        _check(jnp.all(self.ok), "the function returned early with code {}", first)
        return self.value


def _check(holds: Mask, message: str, *arguments: Any) -> None:
    if jax_internals.is_tracer(holds) or not np.all(holds):
        checkify.check(holds, message, *arguments)


class _Function(NamedTuple):
    """What tracing the function gives. Each `return_if`, and the final return, is a branch."""

    # The returns that have a value, by label. JAX would sort a plain dict.
    branches: OrderedDict[str, BranchResult]
    returns: list[Exit]
    sites: list[Site]
    loop_exits: list[Exit]


def _label(position: int) -> str:
    return f"return_if number {position + 1}"


def early_return(fn: Callable[P, Any]) -> Callable[P, Result]:
    """Let `fn` leave through `return_if`. It then returns a `Result`.

    The code after a return that is taken is skipped, forward and backward.

    >>> import jax, jax.numpy as jnp, scanflow as sf
    >>> @jax.jit
    ... @sf.early_return
    ... def root(x):
    ...     sf.return_if(x < 0, code=2)
    ...     return jnp.sqrt(x)
    >>> root(9.0).value.item(), root(-1.0).code.item()
    (3.0, 2)
    """
    if not callable(fn):
        raise TypeError(f"sf.early_return decorates a function, but got {type(fn).__name__}.")
    primitive = f"@sf.early_return {getattr(fn, '__name__', 'function')}"

    @user_facing
    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Result:
        def trace_function(frame: Frame) -> _Function:
            value = flatten(call_user(fn, *args, **kwargs), "value")
            closing = Closing(frame)
            returns = [exit for exit in frame.exits if exit.kind == "return"]
            branches = {_FINAL: BranchResult.of(frame, value, closing.condition())} | {
                _label(i): BranchResult.of(frame, exit.value, closing.taking(exit))
                for i, exit in enumerate(returns)
                if exit.value is not None
            }
            check_structures({label: branch.value for label, branch in branches.items()}, primitive)
            return _Function(
                OrderedDict(branches),
                [exit._replace(value=None) for exit in returns],
                closing.sites(),
                closing.exits(["break", "continue"]),
            )

        def run_function() -> Outcome[Result]:
            branches, returns = staged.result[:2]
            shared = Shared(list(branches.values()), has_zeros=len(branches) <= len(returns))
            wanted = list(map(shared.to_compute, branches.values())), *staged.result[1:]
            computed, returns, sites, loop_exits = staged.program.run({}, wanted, in_loop=in_loop())
            values = dict(zip(branches, shared.values(computed), strict=True))
            options = [Option(_FINAL, jnp.asarray(True), values[_FINAL])]
            options += [
                Option(_label(i), r.taken, values.get(_label(i))) for i, r in enumerate(returns)
            ]
            code = sum((where(r.taken, r.code, 0) for r in returns), start=jnp.int32(0))
            context.log.applied.append(describe_branching([x.taken for x in options]))
            report(context, [], sites)
            return Outcome(Result(merge_outputs(options, primitive), code), sites, loop_exits)

        context = Context(primitive, "function")
        staged = stage_body(context, trace_function)
        return conclude(context, run_function, [staged.used_placeholder])

    return wrapper
