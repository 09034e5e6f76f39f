"""A `lax.scan` whose derivative does all that it can outside the loop.

XLA runs a loop of a few small operations several times faster than one with a few more. JAX's own
rule adds to both loops: the forward one stores every intermediate value, and the backward one sums
the gradients of the parameters. For the recurrence x[t + 1] = f(x[t], u[t], w), the tangent is

    dx[t + 1] = J[t] dx[t] + push[t]

where J[t] is the derivative of f by x[t], and push[t] is its change along du[t] and dw. Given the
path, the coefficients of J and all the pushes are computed for all steps at once. So the forward
loop computes only the path, and needs no gates, and the backward loop only applies J[t]. The
gradient of a shared matrix becomes one matrix product.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, permutations, starmap
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from scanflow._compat import jax_internals
from scanflow._ir.analysis import Analysis
from scanflow._ir.carried import Updates
from scanflow._ir.graph import Graph, Node, Var, ancestry, interpret, new_input, stage
from scanflow._ir.trees import is_float, with_rows_alike
from scanflow._loop.loop import Loop
from scanflow._trace.frame import FRAMES
from scanflow._tuning import tuning
from scanflow._types import Array

T = TypeVar("T")
Values = dict[Var, Any]


@dataclass(frozen=True, eq=False)
class _Step:
    """The graph of a scan's body. `stacked` holds the carry's inputs, and the other results."""

    graph: Graph
    updates: Updates
    stacked: Sequence[Var]
    length: int


def suits_recur(loop: Loop, nodes: Iterable[Node]) -> bool:
    """Whether a recurrence multiplies a vector by a shared matrix, and is in no other primitive.

    For other steps, evaluating them a second time costs more than it saves. And the passes of an
    outer primitive need a plain scan, which they can see into.
    """

    def needs_outer_product(matrix: Var, vector: Var) -> bool:
        is_shared = matrix not in loop.varying and matrix in loop.graph.differentiable
        return is_shared and matrix.size > tuning().small_array and len(vector.shape) == 1

    pairs = (x for node in nodes if node.name == "dot_general" for x in permutations(node.inputs))
    return not FRAMES and any(starmap(needs_outer_product, pairs))


def recur(body: Callable, init: T, rows: Any, length: int) -> tuple[T, Any]:
    """`lax.scan(body, init, rows, length)`, for a body without side effects or a `custom_vjp`."""

    def traced() -> tuple:
        carry = jax.tree.map(new_input, init)
        row = jax.tree.map(lambda x: new_input(jax_internals.row_type(x)), rows)
        return carry, row, *body(carry, row)

    graph, (carry, row, new, ys) = stage(traced)
    graph, fixed = graph.without_tracers()
    olds, news = jax.tree.leaves(carry), jax.tree.leaves(new)
    stacked = list(dict.fromkeys([*olds, *jax.tree.leaves(ys)]))
    step = _Step(graph, list(zip(olds, news, strict=True)), stacked, length)
    first = dict(zip(olds, jax.tree.leaves(init), strict=True))
    series = dict(zip(jax.tree.leaves(row), jax.tree.leaves(rows), strict=True))
    last, stacks = _scan(step, fixed, first, series)
    return jax.tree.map(last.get, carry), jax.tree.map(stacks.get, ys)


def _evaluate(
    graph: Graph, known: Values, targets: Iterable[Var], has_gates: bool = True
) -> Values:
    def rule(node: Node, inputs: list[Array]) -> Sequence[Array]:
        return inputs[:1] if node.name == "gate" and not has_gates else node.bind(inputs)

    targets = list(targets)
    env = interpret(ancestry(targets, known)[0], graph.constants | known, rule)
    return {var: jnp.asarray(env[var]) for var in targets}


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scan(step: _Step, fixed: Values, first: Values, series: Values) -> tuple[Values, Values]:
    def body(carry: Values, row: Values) -> tuple[Values, Values]:
        wanted = [*dict(step.updates).values(), *step.stacked]
        found = _evaluate(step.graph, fixed | carry | row, wanted, has_gates=False)
        return {old: found[new] for old, new in step.updates}, {x: found[x] for x in step.stacked}

    return lax.scan(body, first, series, step.length)


@partial(_scan.defjvp, symbolic_zeros=True)
def _scan_jvp(step: _Step, primals: tuple, tangents: tuple) -> tuple:
    fixed, _, series = primals
    last, stacks = _scan(step, *primals)
    d_fixed, d_first, d_series = (
        {var: x for var, x in own.items() if not isinstance(x, SymbolicZero)} for own in tangents
    )
    moving = _moving(step, [*d_fixed, *d_first, *d_series])
    updates = {old: new for old, new in step.updates if old in moving}
    # Masks and indices keep the values that the loop found, however a second evaluation rounds.
    rows = series | {x: stacks[x] for x in stacks if x in last or not is_float(x)}

    def change(targets: Iterable[Var], d_rows: Values) -> Values:
        """The tangents of `targets` at all steps."""

        def at_all_steps(shared: Values, own: Values) -> Values:
            def at_step(row: Values) -> Values:
                return _evaluate(step.graph, fixed | shared | row, targets)

            return jax.vmap(at_step, axis_size=step.length)(with_rows_alike(rows | own))

        point = {x: fixed[x] for x in d_fixed}, {x: rows[x] for x in d_rows}
        return jax.jvp(at_all_steps, point, (d_fixed, d_rows))[1]

    pushed = _moving(step, [*d_fixed, *d_series], across_steps=False)
    pushes = change([new for new in updates.values() if new in pushed], d_series)
    apply, coefficients = _linearised(step, updates, fixed, rows)

    def body(d_carry: Values, row: tuple[Values, Values]) -> tuple[Values, Values]:
        moved, push = apply(d_carry, row[0]), row[1]
        return {old: moved[old] + push.get(new, 0) for old, new in updates.items()}, d_carry

    d_start = {old: jnp.zeros_like(last[old]) for old in updates} | d_first
    d_last, d_stacks = lax.scan(body, d_start, (coefficients, pushes), step.length)
    others = [var for var in stacks if var in moving and var not in d_stacks]
    d_stacks |= change(others, d_series | d_stacks)
    return (last, stacks), (_with_zeros(d_last, last), _with_zeros(d_stacks, stacks))


def _with_zeros(tangents: Values, primals: Mapping[Var, Array]) -> Values:
    return {var: zero_from_primal(x, symbolic_zeros=True) for var, x in primals.items()} | tangents


class _HasTangent(Analysis[bool]):
    """Finds the values that may have a non-zero tangent.

    The other tangents must be left out, since zero times an infinite slope would be NaN.
    """

    def transfer(self, graph: Graph, node: Node, facts: list[bool | None]) -> list[bool | None]:
        return [(is_float(var) and node.name != "stop_gradient") or None for var in node.outputs]

    def join(self, first: bool, second: bool) -> bool:
        return True

    def steered(self, node: Node, predicate: bool, output: Var) -> None:
        return None

    def enters(self, node: Node) -> bool:
        return super().enters(node) and node.name not in jax_internals.CUSTOM_DERIVATIVE


def _moving(step: _Step, sources: Iterable[Var], across_steps: bool = True) -> set[Var]:
    """The step's results that have a tangent, if `sources` do."""
    facts = _HasTangent().settle(
        step.graph, dict.fromkeys(sources, True), step.updates if across_steps else ()
    )
    results = [*dict(step.updates).values(), *step.stacked]
    return set(compress(results, _HasTangent().run(step.graph, facts, results)))


def _linearised(
    step: _Step, updates: Mapping[Var, Var], fixed: Values, rows: Values
) -> tuple[Callable[[Values, Values], Values], Values]:
    """Return a function that applies J, and the coefficients of J at all steps.

    The function takes the carry's tangent and one step's coefficients.
    """

    def traced() -> tuple[Values, ...]:
        inputs = {var: new_input(var.aval) for var in [*fixed, *rows]}
        d_olds = {old: new_input(old.aval) for old in updates}

        def update(olds: Values) -> Values:
            found = _evaluate(step.graph, inputs | olds, updates.values())
            return {old: found[new] for old, new in updates.items()}

        return inputs, d_olds, jax.jvp(update, ({x: inputs[x] for x in updates},), (d_olds,))[1]

    graph, (inputs, d_olds, d_news) = stage(traced)
    linear = graph.descendants(d_olds.values())
    computed = {var for node in graph.nodes for var in node.outputs}
    _, read = ancestry(d_news.values(), computed - linear)
    read = [var for var in read if var not in linear and var not in graph.constants]
    # Under `vmap`, a gate leaves a shared value shared.
    varying = {inputs[var] for var in rows}
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs[:1] if node.name == "gate" else node.inputs):
            varying.update(node.outputs)

    def at_step(row: Values) -> tuple[Values, Values]:
        found = _evaluate(graph, {inputs[var]: x for var, x in (fixed | row).items()}, read)
        own = {var: found.pop(var) for var in read if var in varying}
        return own, found

    own, shared = jax.vmap(at_step, 0, (0, None), axis_size=step.length)(with_rows_alike(rows))

    def apply(d_carry: Values, coefficients: Values) -> Values:
        known = shared | coefficients | {d_olds[old]: x for old, x in d_carry.items()}
        found = _evaluate(graph, known, d_news.values())
        return {old: found[var] for old, var in d_news.items()}

    return apply, own
