"""Recurrences that need no loop: how to recognise each in a step, and how to solve it.

A solver returns the leaf as each step finds it, stacked, and the leaf after the last step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._loops.step import Leaf, Step
from scanflow._staging import moves
from scanflow._staging.graph import Node, Var, ancestry
from scanflow._staging.moves import is_relabelling
from scanflow._staging.trees import extend_to, is_float, zeros_of

_LONGEST_REGISTER = 128


class Steps(Protocol):
    """All steps at once, as far as the leaves solved so far allow."""

    def series(self, targets: list[Var]) -> list[Any]: ...

    def as_function_of(self, leaf: Leaf, use: Callable[[Callable[[Any], Any]], Any]) -> Any: ...


ClosedForm = Callable[[Steps, Leaf, Any], tuple[Any, Any]]


def prefers_depth() -> bool:
    """Whether more arithmetic in fewer sequential steps is the better trade on this device."""
    return jax.default_backend() != "cpu"


def find_closed_form(step: Step, leaf: Leaf) -> ClosedForm | None:
    """How to solve `leaf` without a loop, once the other leaves that it reads are known."""
    dependent = step.graph.descendants([leaf.old])
    if leaf.new not in dependent:
        return _solve_shift
    path = [node for node in ancestry([leaf.new])[0] if node.outputs[0] in dependent]
    if jax.dtypes.issubdtype(leaf.old.dtype, jax.dtypes.extended):
        return None
    return (
        _as_hold(step, leaf, dependent)
        or _as_register(step, leaf, path)
        or _as_affine(step, leaf, path, dependent)
    )


def _delayed(init: Any, updates: Any) -> tuple[Any, Any]:
    return jnp.concatenate([init[None], updates[:-1]]), updates[-1]


def _solve_shift(steps: Steps, leaf: Leaf, init: Any) -> tuple[Any, Any]:
    return _delayed(init, steps.series([leaf.new])[0])


def _plain(var: Var) -> Var:
    return _plain(var.node.inputs[0]) if var.node and is_relabelling(var.node) else var


def _as_hold(step: Step, leaf: Leaf, dependent: set[Var]) -> ClosedForm | None:
    """`where(write, value, old)`: the leaf is the last value written."""
    node = _plain(leaf.new).node
    if node is None or node.name != "select_n" or node.inputs[0].dtype != bool:
        return None
    chooser, *cases = node.inputs
    keeps = [_plain(case) is leaf.old for case in cases]
    value = cases[keeps[0]]
    if sum(keeps) != 1 or chooser in dependent or value in dependent:
        return None

    def solve(steps: Steps, leaf: Leaf, init: Any) -> tuple[Any, Any]:
        chosen, values = steps.series([chooser, value])
        writes = jnp.broadcast_to(extend_to(chosen == keeps[0], values.ndim), values.shape)
        time = extend_to(jnp.arange(len(values)), values.ndim)
        if value not in step.varying:
            written = time >= jnp.where(writes, time, len(values)).min(0)
            return _delayed(init, jnp.where(written, values, init))
        times = jnp.where(writes, time, -1)
        last = times.max(0, keepdims=True) if leaf.freezes else lax.cummax(times)
        held = jnp.where(last < 0, init, jnp.take_along_axis(values, last, 0, mode="clip"))
        return _delayed(init, jnp.where(writes, values, held))

    return solve


def _as_register(step: Step, leaf: Leaf, path: list[Node]) -> ClosedForm | None:
    """Only moves of data, which push every old element out within a few steps."""
    source = _copied_from(step, leaf, path)
    if source is None:
        return None
    # For each element, the elements that held its value 0, 1, ... steps earlier.
    chains = [np.arange(source.size)]
    while (chains[-1] >= 0).any():
        if len(chains) > _LONGEST_REGISTER:
            return None
        chains.append(np.where(chains[-1] >= 0, source[chains[-1]], -1))
    return partial(_solve_register, np.stack(chains[:-1]))


def _copied_from(step: Step, leaf: Leaf, path: list[Node]) -> Any:
    """The flat index in the old leaf of each element of the new one; -1 for a fresh element."""
    ids = {leaf.old: np.arange(leaf.old.size)}
    for node in path:
        if node.name not in moves.MOVES and not is_relabelling(node):
            return None
        indices = {var: moves.constant_value(step.graph, var) for var in moves.index_operands(node)}
        if any(index is None for index in indices.values()):
            return None
        data = {var: ids.get(var, np.full(var.size, -1)) for var in node.inputs}
        ids.update(zip(node.outputs, moves.move(node, indices, data), strict=True))
    return np.ravel(ids[leaf.new])


def _solve_register(chains: np.ndarray, steps: Steps, leaf: Leaf, init: Any) -> tuple[Any, Any]:
    fresh = steps.as_function_of(leaf, lambda update: update(zeros_of(init)))
    length = len(fresh)
    fresh = fresh.reshape(length, -1)
    ages = (chains >= 0).sum(0)
    order = np.argsort(ages, kind="stable")
    columns = []
    for age in np.unique(ages):
        chain = chains[:age, ages == age]
        history = jnp.concatenate([init.ravel()[chain], _columns(fresh, chain[-1])])
        columns.append(history[: length + 1])
    states = _columns(jnp.concatenate(columns, 1), np.argsort(order))
    states = states.reshape(length + 1, *init.shape)
    return states[:-1], states[-1]


def _columns(table: Any, indices: np.ndarray) -> Any:
    is_run = (np.diff(indices) == 1).all()  # a slice is far cheaper than a gather
    return table[:, indices[0] : indices[-1] + 1] if is_run else table[:, indices]


def _as_affine(step: Step, leaf: Leaf, path: list[Node], dependent: set[Var]) -> ClosedForm | None:
    """`a * old + b`, element by element."""
    is_sum = True
    for node in path:
        reads = [var in dependent for var in node.inputs]
        if node.outputs[0].shape != leaf.old.shape:
            return None
        if node.name == "select_n" and not reads[0]:
            is_sum &= all(reads[1:])
        elif node.name in ("add", "sub"):
            is_sum &= reads == [True, False] or (node.name == "add" and reads == [False, True])
        elif node.name == "neg" or (node.name == "mul" and sum(reads) == 1):
            is_sum = False
        elif node.name == "div" and not reads[1]:
            is_sum = False
        elif not is_relabelling(node):
            return None
    # On a CPU a loop is as fast as a prefix sum, and rounds as the Python program does.
    others = [*step.outputs, *(other.new for other in step.leaves if other is not leaf)]
    only_total_is_used = dependent.isdisjoint(others)
    if is_sum and (not is_float(leaf.old) or only_total_is_used or prefers_depth()):
        return _solve_sum
    if is_float(leaf.old) and prefers_depth():
        return _solve_affine
    return None


def _solve_sum(steps: Steps, leaf: Leaf, init: Any) -> tuple[Any, Any]:
    terms = steps.as_function_of(leaf, lambda update: update(zeros_of(init)))
    totals, _ = _delayed(init, init + lax.cumsum(terms))
    return totals, init + terms.sum(0, dtype=init.dtype)


def _solve_affine(steps: Steps, leaf: Leaf, init: Any) -> tuple[Any, Any]:
    at_zero = (zeros_of(init),), (jnp.ones_like(init),)
    offsets, slopes = steps.as_function_of(leaf, lambda update: jax.jvp(update, *at_zero))

    def compose(first: Any, second: Any) -> Any:
        return second[0] * first[0], second[0] * first[1] + second[1]

    offsets = offsets.at[0].add(slopes[0] * init)
    return _delayed(init, lax.associative_scan(compose, (slopes, offsets))[1])
