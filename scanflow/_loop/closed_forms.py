"""Recognising the recurrences that need no loop, and solving them for all steps at once.

Let x[t] be a leaf of the carry before step t. If a, b, v and write do not depend on x:

    shift       x[t+1] = v[t]                          v, delayed by one step
    hold        x[t+1] = where(write[t], v[t], x[t])   a cumulative maximum of the times of writes
    register    x[t+1] = concatenate(v[t], x[t][:-1])  delayed copies of v
    sum         x[t+1] = x[t] + b[t]                   a cumulative sum
    affine      x[t+1] = a[t] * x[t] + b[t]            a parallel prefix scan

A register may be any fixed rearrangement that drops every old element within a few steps. The
prefix scan uses the fact that affine maps compose associatively: (a1, b1) followed by (a2, b2) is
(a2 * a1, a2 * b1 + b2). That holds in floating point only for finite numbers and modest products
of the a's, so a check at run time falls back to the loop for any others.

For T steps and a leaf of shape S, a solver takes x[0] and returns x[0], ..., x[T-1], of shape
`(T, *S)`, and x[T], of shape S.

Source: Blelloch, Prefix sums and their applications (1990).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._ir import concrete
from scanflow._ir.concrete import is_relabelling
from scanflow._ir.graph import Node, Var, ancestry
from scanflow._ir.traits import Trait
from scanflow._ir.trees import extend_to, is_float, is_key, take, where, zeros_of
from scanflow._log import Refusal
from scanflow._loop.loop import Leaf, Loop
from scanflow._predication.evaluate import run_if
from scanflow._tuning import tuning
from scanflow._types import Array

# The most by which consecutive steps of a prefix scan may magnify a value, and so its rounding.
_MOST_GROWTH = 64


class AllSteps(Protocol):
    """What a solver needs from a `Block`: evaluation at all steps, given the earlier stages."""

    def series(self, targets: list[Var]) -> list[Array]: ...

    def as_function_of(self, leaf: Leaf, use: Callable[[Callable[[Any], Any]], Any]) -> Any: ...

    def in_order(self, leaf: Leaf, init: Array) -> tuple[Array, Array]: ...


ClosedForm = Callable[[AllSteps, Leaf, Any], tuple[Any, Any]]


def find_closed_form(loop: Loop, leaf: Leaf) -> ClosedForm:
    """Return a solver for `leaf`, to be called once the other leaves that it reads are known.

    Raises:
        Refusal: If the leaf has no closed form, or a loop would be as fast.
    """
    dependent = loop.graph.descendants([leaf.old])
    if leaf.new not in dependent:
        return _solve_shift
    path = [node for node in ancestry([leaf.new])[0] if node.outputs[0] in dependent]
    if is_key(leaf.old):
        raise Refusal("it is a random key")
    return (
        _as_hold(loop, leaf, dependent)
        or _as_register(loop, leaf, path)
        or _as_affine(loop, leaf, path, dependent)
    )


def _delayed(init: Array, updates: Array) -> tuple[Array, Array]:
    """Turn the values after each step into the values before each step, and the final value."""
    return jnp.concatenate([init[None], updates[:-1]]), updates[-1]


def _solve_shift(steps: AllSteps, leaf: Leaf, init: Array) -> tuple[Array, Array]:
    return _delayed(init, steps.series([leaf.new])[0])


def _plain(var: Var) -> Var:
    """The value behind `var`, looking through copies, casts and reshapes that change nothing."""
    return _plain(var.node.inputs[0]) if var.node and is_relabelling(var.node) else var


def _as_hold(loop: Loop, leaf: Leaf, dependent: set[Var]) -> ClosedForm | None:
    """Match `where(write, value, old)`, in which the leaf holds the last value written."""
    node = _plain(leaf.new).node
    if node is None or node.name != "select_n" or node.inputs[0].dtype != bool:
        return None
    chooser, *cases = node.inputs
    keeps = [_plain(case) is leaf.old for case in cases]
    value = cases[keeps[0]]
    if sum(keeps) != 1 or chooser in dependent or value in dependent:
        return None

    def solve(steps: AllSteps, leaf: Leaf, init: Array) -> tuple[Array, Array]:
        chosen, values = steps.series([chooser, value])
        writes = jnp.broadcast_to(extend_to(chosen == keeps[0], values.ndim), values.shape)
        time = extend_to(jnp.arange(len(values)), values.ndim)
        if value not in loop.varying:
            written = time >= where(writes, time, len(values)).min(0)
            return _delayed(init, where(written, values, init))
        times = where(writes, time, -1)
        last = times.max(0, keepdims=True) if leaf.freezes else lax.cummax(times)
        held = where(last < 0, init, jnp.take_along_axis(values, last, 0, mode="clip"))
        return _delayed(init, where(writes, values, held))

    return solve


def _as_register(loop: Loop, leaf: Leaf, path: list[Node]) -> ClosedForm | None:
    """Match a shift register: an update that only moves elements, and soon drops each old one."""
    source = _copied_from(loop, leaf, path)
    if source is None:
        return None
    # For each element, the elements that held its value 0, 1, ... steps earlier.
    histories = [np.arange(source.size)]
    while (histories[-1] >= 0).any():
        if len(histories) > tuning().longest_register:
            raise Refusal(f"it keeps a value for more than {tuning().longest_register} steps")
        histories.append(np.where(histories[-1] >= 0, source[histories[-1]], -1))
    return partial(_solve_register, np.stack(histories[:-1]))


def _copied_from(loop: Loop, leaf: Leaf, path: list[Node]) -> Any:
    """For each element of the new leaf, its flat index in the old leaf, or -1 if it is fresh.

    Returns None if the update does anything but move elements to fixed places.
    """
    ids = {leaf.old: np.arange(leaf.old.size)}
    for node in path:
        if not node.has(Trait.MOVES) and not is_relabelling(node):
            return None
        indices: dict = {
            var: concrete.constant_value(loop.graph, var) for var in node.index_operands
        }
        if any(index is None for index in indices.values()):
            return None
        data = {var: ids.get(var, np.full(var.size, -1)) for var in node.inputs}
        ids.update(zip(node.outputs, concrete.move(node, indices, data), strict=True))
    return np.ravel(ids[leaf.new])


def _solve_register(
    histories: np.ndarray, steps: AllSteps, leaf: Leaf, init: Array
) -> tuple[Array, Array]:
    """Build each element's series from the fresh values that reach it some steps later.

    `histories[k, i]` is the flat index at which the value of element i stood k steps earlier, or -1
    if it had not entered the register yet. Elements with the same delay are gathered together.
    """
    fresh = steps.as_function_of(leaf, lambda update: update(zeros_of(init)))
    length = len(fresh)
    fresh = fresh.reshape(length, -1)
    ages = (histories >= 0).sum(0)
    order = np.argsort(ages, kind="stable")
    columns = []
    for age in np.unique(ages):
        history = histories[:age, ages == age]
        column = jnp.concatenate([init.ravel()[history], take(fresh, history[-1], axis=1)])
        columns.append(column[: length + 1])
    states = take(jnp.concatenate(columns, 1), np.argsort(order), axis=1)
    states = states.reshape(length + 1, *init.shape)
    return states[:-1], states[-1]


def _as_affine(loop: Loop, leaf: Leaf, path: list[Node], dependent: set[Var]) -> ClosedForm:
    """Match the element-wise update `a * old + b`, or raise a `Refusal` that says why not."""
    is_sum = True
    for node in path:
        reads = [var in dependent for var in node.inputs]
        if node.outputs[0].shape != leaf.old.shape:
            raise Refusal(f"`{node.name}`{node.place} combines or reshapes its elements")
        if node.name == "select_n" and not reads[0]:
            is_sum &= all(reads[1:])
        elif node.name in ("add", "sub"):
            is_sum &= reads == [True, False] or (node.name == "add" and reads == [False, True])
        elif node.name == "neg" or (node.name == "mul" and sum(reads) == 1):
            is_sum = False
        elif node.name == "div" and not reads[1]:
            is_sum = False
        elif not is_relabelling(node):
            culprit = "an exit or a branch" if node.has(Trait.PASSES_ON) else f"`{node.name}`"
            raise Refusal(f"it passes through {culprit}{node.place}, which is not affine in it")
    # On a CPU a loop is as fast as a prefix sum, and rounds as the Python program does.
    others = [*loop.wanted, *(other.new for other in loop.leaves if other is not leaf)]
    only_total_is_used = dependent.isdisjoint(others)
    if is_sum and (not is_float(leaf.old) or only_total_is_used or tuning().prefers_depth):
        return _solve_sum
    if is_float(leaf.old) and tuning().prefers_depth:
        return _solve_affine
    raise Refusal("it is affine, but on this device or in integers a loop is as fast")


def _solve_sum(steps: AllSteps, leaf: Leaf, init: Array) -> tuple[Array, Array]:
    terms = steps.as_function_of(leaf, lambda update: update(zeros_of(init)))
    totals, _ = _delayed(init, init + lax.cumsum(terms))
    return totals, init + terms.sum(0, dtype=init.dtype)


def _solve_affine(steps: AllSteps, leaf: Leaf, init: Array) -> tuple[Array, Array]:
    """Read off b and a as the update's value and derivative at zero, and scan in parallel."""
    at_zero = (zeros_of(init),), (jnp.ones_like(init),)
    offsets, slopes = steps.as_function_of(leaf, lambda update: jax.jvp(update, *at_zero))

    def compose(first: Any, second: Any) -> Any:
        return second[0] * first[0], second[0] * first[1] + second[1]

    def by_prefixes() -> tuple[Array, Array]:
        first = offsets.at[0].add(slopes[0] * init)
        return _delayed(init, lax.associative_scan(compose, (slopes, first))[1])

    # The floor keeps the sums small and finite, and can only overstate the growth.
    logs = lax.cumsum(jnp.maximum(jnp.log(jnp.abs(lax.stop_gradient(slopes))), -4))
    is_stable = (logs - jnp.minimum(lax.cummin(logs), 0) <= np.log(_MOST_GROWTH)).all()
    is_finite = jnp.isfinite(_MOST_GROWTH * (jnp.abs(init) + jnp.abs(offsets).sum(0))).all()
    return run_if(~(is_stable & is_finite), lambda: steps.in_order(leaf, init), by_prefixes)
