"""`scan`, `while_loop` and `map`."""

import functools
import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import jax
import numpy as np
import numpyro
from numpyro.primitives import Messenger

from scanflow._compat import jax_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._compat.tracebacks import warn
from scanflow._ir.flat import Flat, flatten
from scanflow._ir.trees import is_explicitly_sharded, where
from scanflow._primitives.decoding import run_decoded
from scanflow._primitives.errors import check_function, user_facing
from scanflow._primitives.loop import Options, Status
from scanflow._primitives.step import Body
from scanflow._sites.placeholder import is_valueless
from scanflow._trace.exits import leave
from scanflow._trace.flags import Flag, emit
from scanflow._trace.frame import FRAMES, Context
from scanflow._trace.masks import as_predicate
from scanflow._types import Mask, PyTree

TRUNCATED = -1
"""The `Status.code` of a `while_loop` that reached `max_steps` with its condition still true."""

IS_CONSTANT = "is_constant"  # in the `infer` of the status sites of a loop that has no exit
# Steps are counted in 32 bits.
MOST_STEPS = 2**30


@user_facing
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    history: int = 1,
    *,
    until: Callable[[Any], Any] | None = None,
    name: str | None = None,
    with_status: bool = False,
    strategy: Literal["auto", "sequential"] = "auto",
) -> Any:
    """A `for` loop with sites, `break` and `continue`, of static shape. It means::

        carry = init
        for t in range(T):
            carry, ys[t] = f(carry, xs[t])  # may call break_if and continue_if
            if until(carry):
                break

    Each site in `f` appears once in the trace, with time first. Steps that did not run give zeros.

    >>> import jax.numpy as jnp, scanflow as sf
    >>> def step(total, x):
    ...     sf.break_if(x < 0)
    ...     return total + x, total
    >>> total, before = sf.scan(step, 0, jnp.array([3, 4, -1, 5]))
    >>> total.item(), before.tolist()
    (7, [0, 3, 0, 0])

    Args:
        f: The step, from `(carry, x)` to `(carry, y)`.
        init: The first carry. It is broadcast and cast to the least type that `f` preserves.
        xs: A pytree of arrays with time first, or None.
        length: The number of steps, if there is no `xs`.
        reverse: Run from the last step to the first. Results stay in the order of `xs`.
        history: Ignored: the Markov order of a hidden state is found from the step.
        until: A function of the new carry that ends the loop with a true or non-zero result.
        name: Record the `Status` as the sites `{name}_active`, `{name}_steps` and `{name}_code`.
        with_status: Return the `Status` too.
        strategy: "sequential" evaluates step by step; "auto" gives the same numbers faster.

    Returns:
        `(carry, ys)`, or `(carry, ys, status)`.
    """
    check_function("sf.scan", "the step `f`", f, 2, "(carry, x), where x is None without `xs`")
    if until is not None:
        check_function("sf.scan", "`until`", until, 1, "the new carry")
    if strategy not in ("auto", "sequential"):
        raise ValueError(
            f'sf.scan: `strategy` must be "auto" or "sequential", but got {strategy!r}.'
        )
    flat_xs = flatten(xs, "xs")
    context = Context("sf.scan", "loop", _length("sf.scan", flat_xs, length), bool(reverse))
    options = Options(_as_name("sf.scan", name), strategy, with_status or name is not None)
    carry, ys, status, running, skips = run_decoded(
        context, Body(f, flatten(init, "carry"), flat_xs, until), options
    )
    _record(status, name, can_exit=running is not None or skips)
    return (carry, ys, status) if with_status else (carry, ys)


@user_facing
def while_loop(
    cond_fun: Callable[[Any], Any],
    body_fun: Callable[[Any], Any],
    init: Any,
    *,
    max_steps: int,
    name: str | None = None,
    with_status: bool = False,
) -> Any:
    """A bounded `while` loop with sites and reverse-mode gradients. It means::

        carry = init
        while cond_fun(carry):  # at most max_steps times
            carry = body_fun(carry)

    `max_steps` is the length of the sites' time axis. If it runs out first, `Status.code` is
    `TRUNCATED` and a warning is issued. Under `jit` there is no warning if you ask for the status,
    through `name` or `with_status`. Those two work as in `scan`.

    >>> import scanflow as sf
    >>> sf.while_loop(lambda x: x < 100, lambda x: 2 * x, 1, max_steps=20).item()
    128

    Returns:
        The carry, or `(carry, status)`.
    """
    check_function("sf.while_loop", "`cond_fun`", cond_fun, 1, "the carry")
    check_function("sf.while_loop", "`body_fun`", body_fun, 1, "the carry")
    condition_draws = False

    def goes_on(carry: Any) -> Mask:
        return as_predicate(cond_fun(carry), "the result of `cond_fun`")

    @functools.wraps(body_fun, updated=())
    def step(carry: Any, _: None) -> tuple[Any, None]:
        nonlocal condition_draws
        user_facing(leave)("break", ~goes_on(carry))
        condition_draws = bool(FRAMES[-1].sites or FRAMES[-1].keys_drawn)
        return body_fun(carry), None

    context = Context("sf.while_loop", "loop", _as_length("sf.while_loop", "max_steps", max_steps))
    options = Options(_as_name("sf.while_loop", name), "auto", with_status or name is not None)
    body = Body(step, flatten(init, "carry"), flatten(None, "xs"))
    carry, _, status, running, _ = run_decoded(context, body, options)
    assert running is not None  # the condition is an exit
    if is_valueless((status, running)):
        status = status._replace(code=status.steps)
    else:
        # A condition that samples cannot be evaluated again, as its sites have no row for that.
        truncated = running if condition_draws else running & goes_on(carry)
        status = status._replace(code=where(truncated, TRUNCATED, status.code))
        message = (
            f"sf.while_loop was truncated: it reached max_steps={max_steps} with its condition "
            "still true. Raise `max_steps`, or pass with_status=True and check `status.code` for "
            "sf.TRUNCATED."
        )
        if not options.wants_active:
            emit(Flag(message, warns_at_once=True), truncated)
        elif not jax_internals.is_tracer(truncated) and np.any(truncated):
            warn(message)
    _record(status, name, can_exit=True)
    return (carry, status) if with_status else carry


@user_facing
def map(f: Callable[[Any], Any], xs: PyTree, *, name: str | None = None) -> Any:
    """`[f(x) for x in xs]`, stacked and evaluated all at once. Sites gain a leading axis.

    Write `f` for one subject, with scalar exits and branches, in place of broadcasting. `name`
    is what `Posterior.to_arviz` calls the new axis.

    >>> import jax.numpy as jnp, scanflow as sf
    >>> def doublings(x):
    ...     _, status = sf.while_loop(
    ...         lambda x: x < 100, lambda x: 2 * x, x, max_steps=9, with_status=True
    ...     )
    ...     return status.steps
    >>> sf.map(doublings, jnp.array([1, 30, 200])).tolist()
    [7, 2, 0]
    """
    check_function("sf.map", "`f`", f, 1, "one row of `xs`")
    flat_xs = flatten(xs, "xs")
    context = Context("sf.map", "map", _length("sf.map", flat_xs, None))
    step = functools.wraps(f, updated=())(lambda _, x: (None, f(x)))
    body = Body(step, flatten(None, "carry"), flat_xs)
    # `vmap` over an explicit axis needs the step to be traced under its mesh.
    sharded = next(filter(is_explicitly_sharded, flat_xs.layout.types), None)
    with jax.sharding.use_abstract_mesh(sharded.sharding.mesh) if sharded else nullcontext():
        return run_decoded(context, body, Options(_as_name("sf.map", name))).ys


def _as_name(primitive: str, name: object) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{primitive}: `name` must be a string, but got {name!r}.")
    return name


def _record(status: Status, name: str | None, can_exit: bool) -> None:
    """Record the status of a named loop as deterministic sites."""
    if name is not None:
        with nullcontext() if can_exit else _Constant():
            for field, value in status._asdict().items():
                if not is_valueless(value):
                    numpyro.deterministic(f"{name}_{field}", value)


class _Constant(Messenger):
    def process_message(self, msg: Message) -> None:
        msg["infer"] = {IS_CONSTANT: True}


def _as_length(primitive: str, name: str, value: Any) -> int:
    try:
        length = operator.index(value)
    except TypeError:
        length = -1
    if length < 0:
        raise ValueError(
            f"{primitive}: `{name}` fixes the shapes of the results, so it must be a non-negative "
            f"integer known while tracing, but got {value!r}. Give an upper bound, and leave early "
            "with sf.break_if."
        )
    if length > MOST_STEPS:
        raise ValueError(
            f"{primitive}: `{name}` can be at most {MOST_STEPS}, but got {length}. Give a tighter "
            "bound."
        )
    return length


def _length(primitive: str, xs: Flat, length: object) -> int:
    """The number of steps, on which `length` and every leaf of `xs` must agree."""
    sizes = {} if length is None else {"`length`": _as_length(primitive, "length", length)}
    for path, leaf in zip(xs.layout.paths, xs.leaves, strict=True):
        if leaf.ndim == 0:
            raise ValueError(
                f"{primitive}: every leaf of `xs` needs a leading axis to loop over, but {path} "
                "is a scalar. Give a number of steps as `length=`, turn a list of numbers into an "
                "array, and refer to constants from the step."
            )
        sizes[path] = len(leaf)
    if not sizes:
        raise ValueError(
            f"{primitive}: the number of steps is unknown. Pass arrays as `xs`, or a `length`."
        )
    if len(set(sizes.values())) > 1:
        listing = ", ".join(f"{size} for {path}" for path, size in sizes.items())
        raise ValueError(
            f"{primitive}: all of `xs` must have one length, but got {listing}. Put time first in "
            "each array, and pad the shorter ones."
        )
    return next(iter(sizes.values()))
