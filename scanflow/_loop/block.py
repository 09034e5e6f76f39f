"""Evaluating a block of consecutive steps by loop fission.

Only a true recurrence has to run step by step, so the step is split into parts that each cover the
whole block. Take a step that computes

    t = t + 1
    h = tanh(h + x @ w)
    log_prob = Normal(h, t).log_prob(y)

1. The integer counter `t` has a closed form, a cumulative sum.
2. `x @ w` does not depend on `h`, so it is hoisted out of the loop and computed by `vmap`.
3. `h` is computed by a `lax.scan` whose body holds only the addition and the `tanh`.
4. `log_prob` is computed by `vmap` from the stacked `t`, `h` and `y`.

The `Plan` gives the order of the stages. For a block of n steps, a value of shape S is stacked to
shape `(n, *S)`, in the order in which the steps run.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.graph import Node, Var, ancestry
from scanflow._ir.one_hot import by_one_hot
from scanflow._ir.traits import is_arithmetic
from scanflow._ir.trees import is_explicitly_sharded, is_float, with_rows_alike
from scanflow._loop.loop import Leaf, Loop, LoopArgs
from scanflow._loop.plan import Plan
from scanflow._loop.recurrence import recur, suits_recur
from scanflow._predication.evaluate import Bind, Evaluation, is_lookup
from scanflow._predication.guards import Group, group_of, is_kept
from scanflow._trace.frame import FRAMES
from scanflow._tuning import tuning
from scanflow._types import Array

T = TypeVar("T")
Values = dict[Var, Array]


def _in_short_inner_products(nodes: Iterable[Node]) -> set[Var]:
    """The short vectors that are operands of an inner product among `nodes`."""
    products = (n for n in nodes if n.name == "dot_general" and not n.outputs[0].shape)
    small = tuning().small_array
    return {v for n in products for v in n.inputs if len(v.shape) == 1 and v.size <= small}


def _is_worth_storing(primitive: jax_internals.Primitive, *_: object, **__: object) -> bool:
    """A checkpoint policy under which masks, gates and arithmetic are recomputed, not stored."""
    return not is_arithmetic(primitive.name)


class _ByOneHot(Evaluation):
    def apply(self, bind: Bind, node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
        return by_one_hot(node, inputs) or bind(node, inputs)


class Block:
    """Computes `outputs` for the steps from `start` up to `stop`.

    It starts with the loop's series, and adds the stacked values of each stage as that is solved.
    """

    def __init__(
        self, loop: Loop, args: LoopArgs, start: int, stop: int, outputs: list[Var]
    ) -> None:
        self._loop, self._length, self._outputs = loop, stop - start, outputs
        self._fixed = loop.fixed_values(args)
        # An outer map over an explicit mesh axis cannot batch a call on a carry that has no mesh.
        outer = (series for frame in FRAMES for _, series in frame.series.values())
        self._is_spread = any(map(is_explicitly_sharded, outer))
        # Without a state, the lanes differ only in data, for which XLA finds a live lane once. A
        # step that draws keeps its gates, so that `what_if` and `replicate` round alike.
        draws = any("random_bits" in node.primitives for node in loop.nodes)
        self._gates_by_lane = any(is_float(leaf.old) for leaf in loop.leaves) and not draws
        is_whole = self._length == loop.length
        self._stacked: dict[Var, Any] = {
            var: values if is_whole else values[start:stop] for var, values in args.series.items()
        }

    def run(self, plan: Plan, carry: Values) -> tuple[Values, list[Array]]:
        """Return the carry after these steps, and the stacked outputs."""
        if plan.sequential_because:
            return self._run_in_order(carry)
        carry = dict(carry)
        for position, (leaves, closed_form) in enumerate(plan.stages):
            if closed_form is None:
                later = [x.new for stage in plan.stages[position + 1 :] for x in stage.leaves]
                carry |= self._recur(leaves, carry, self._outputs + later)
            else:
                (leaf,) = leaves
                self._stacked[leaf.old], carry[leaf.old] = closed_form(self, leaf, carry[leaf.old])
        return carry, self.series(self._outputs)

    def series(self, targets: list[Var]) -> list[Array]:
        """Compute `targets` at every step, by `vmap` over the values that are stacked so far."""
        missing = [var for var in targets if var not in self._stacked]
        # Without guards, costly values that the outputs need too can be kept for them.
        is_sharing = targets is not self._outputs and not self._loop.is_guarded
        shared = self._costly(missing) if is_sharing else []
        wanted: Values = {var: var for var in missing + shared}  # type: ignore[misc]
        found = self._stacked | self._map(missing, lambda row: self._evaluate(row, wanted))
        self._stacked |= {var: found[var] for var in shared}
        return [found[var] for var in targets]

    def as_function_of(self, leaf: Leaf, use: Callable[[Callable[[Any], Any]], Any]) -> Any:
        """Compute `use(update)` at every step, where `update` maps the old leaf to the new one."""

        def one_step(row: Values) -> Any:
            return use(lambda old: self._evaluate(row | {leaf.old: old}, leaf.new))

        return self._map([leaf.new], one_step)

    def in_order(self, leaf: Leaf, init: Array) -> tuple[Array, Array]:
        """Solve one leaf step by step. The results are those of a closed form."""

        def body(old: Array, row: Values) -> tuple[Array, Array]:
            return self._evaluate(row | {leaf.old: old}, leaf.new), old

        last, olds = lax.scan(body, init, self._rows([leaf.new]), self._length)
        return olds, last

    def _evaluate(self, row: Values, tree: T) -> T:
        if self._is_spread:
            return Evaluation.of(self._loop.graph, self._fixed | row, tree)
        varying = self._loop.varying if self._gates_by_lane else ()
        return _ByOneHot.of(self._loop.graph, self._fixed | row, tree, varying=varying)

    def _map(self, targets: list[Var], one_step: Callable[[Values], Any]) -> Any:
        """Map `one_step` over the rows of the stacked values that `targets` read."""
        rows = with_rows_alike(self._rows(targets))
        # XLA multiplies a tall, narrow table by a vector several times faster with time last.
        narrow = _in_short_inner_products(ancestry(targets, self._stacked)[0])
        axes = {var: int(var in narrow) for var in rows}
        rows = {var: jnp.asarray(x.T if axes[var] else x) for var, x in rows.items()}
        return jax.vmap(one_step, (axes,), axis_size=self._length)(rows)

    def _rows(self, targets: list[Var]) -> Values:
        """The stacked values from which `targets` are computed."""
        sources = ancestry(targets, self._stacked)[1]
        return {var: self._stacked[var] for var in sources if var in self._stacked}

    def _costly(self, targets: list[Var]) -> list[Var]:
        """The costly, time-varying values that both `targets` and the outputs are computed from."""
        needed = set(ancestry(self._outputs, self._stacked)[0])
        nodes = [n for n in ancestry(targets, self._stacked)[0] if n.is_costly and n in needed]
        return [var for node in nodes for var in node.outputs if var in self._loop.varying]

    def _can_cross(self, var: Var) -> bool:
        """Whether a value may be computed in one stage and used in another.

        Guarded code must be differentiated in one piece, from the gates on its inputs to the guard
        on its result, or dead steps could put NaN into the gradient. So in a guarded loop a
        differentiable value may cross only if it is an input, a table lookup or a guard's result.
        """
        loop = self._loop
        if not loop.is_guarded or var not in loop.graph.differentiable or var.node is None:
            return True
        if is_lookup(var.node):
            return all(map(self._can_cross, var.node.index_operands))
        return group_of(var.node) is not None

    def _hoist(self, leaves: list[Leaf]) -> None:
        """Compute, before the loop, the values that the recurrence reads but does not affect."""
        loop, news = self._loop, [leaf.new for leaf in leaves]
        recurrent = loop.graph.descendants(leaf.old for leaf in leaves)
        sizes = (var.size for var in [*news, *loop.series])
        limit = tuning().hoist_factor * max(tuning().small_array, *sizes)
        candidates = {
            var
            for node in ancestry(news, self._stacked)[0]
            for var in node.outputs
            if var not in recurrent and self._can_cross(var) and node.name != "broadcast_in_dim"
            if var not in loop.varying or var.size <= limit
        }
        frontier = [
            v for v in ancestry(news, candidates | set(self._stacked))[1] if v in candidates
        ]
        fixed: dict[Var, Any] = {var: var for var in frontier if var not in loop.varying}
        self._fixed |= Evaluation.of(loop.graph, self._fixed, fixed)
        varying = [var for var in frontier if var in loop.varying]
        self._stacked |= zip(varying, self.series(varying), strict=True)

    def _recur(self, leaves: list[Leaf], carry: Values, needed: list[Var]) -> Values:
        """Run `leaves` in one `lax.scan`, and return their final values.

        The scan also stacks those of its intermediate values that `needed` is computed from, so
        that later stages do not compute them again.
        """
        loop, olds, news = self._loop, [x.old for x in leaves], [x.new for x in leaves]
        self._hoist(leaves)
        known = self._stacked.keys() | self._fixed.keys()
        unguarded, _ = ancestry(news, known, lambda n: n.inputs[1:] if group_of(n) else n.inputs)
        is_split = suits_recur(loop, ancestry(news, known)[0])
        available = set(olds) | {
            var
            for node in unguarded
            for var in node.outputs
            if var in loop.varying
            and (not is_float(var) or (self._can_cross(var) and not is_split))
        }
        in_carry = self._updates_in_carry(leaves, needed)
        _, read = ancestry(needed, available | known | in_carry.keys())
        emitted = [in_carry.get(var, var) for var in read if var in available or var in in_carry]
        shared = self._costly(news) if loop.is_guarded and not is_split else []
        if sum(var.node.cost for var in shared if var.node) >= tuning().heavy_recurrence:
            emitted += self._guards_beside(news, needed, olds)
        emitted = list(dict.fromkeys(emitted))
        wanted = dict(zip(olds, news, strict=True)), emitted
        init, rows = {old: carry[old] for old in olds}, self._rows(news + emitted)

        def body(carry: Values, row: Values) -> tuple[Values, list]:
            return self._evaluate(carry | row, wanted)

        if is_split:
            finals, values = recur(body, init, rows, self._length)
        else:
            finals, values = self._scan(body, init, rows, loop.is_guarded and not self._is_spread)
        self._stacked |= zip(emitted, values, strict=True)
        for var, old in ((var, in_carry[var]) for var in read if var in in_carry):
            self._stacked[var] = jnp.concatenate([self._stacked[old][1:], finals[old][None]])
        return finals

    def _updates_in_carry(self, leaves: list[Leaf], needed: list[Var]) -> dict[Var, Var]:
        """Find the updates that `needed` can take from the stacked carry, shifted by one step.

        The result maps each such update to its leaf's `old`. A frozen leaf is `where(live,
        guard(update), old)`. It equals the update wherever that guard's group is live, so it can
        replace the update if nothing but that group reads it.
        """
        found = {}
        for leaf in (x for x in leaves if x.new.node and x.new.node.name == "select_n"):
            guard = leaf.new.node.inputs[-1].node
            if (group := group_of(guard)) is None or group.elementwise:
                continue

            def outside(node: Node, group: Group = group) -> list[Var]:
                is_live_only = group_of(node) == group and not is_kept(node)
                return node.inputs[1:] if is_live_only else node.inputs

            update = guard.inputs[0]
            is_alike = (update.shape, update.dtype) == (leaf.old.shape, leaf.old.dtype)
            is_computed = update.node is not None and update not in self._stacked
            others, _ = ancestry(needed, self._stacked, outside)
            if is_alike and is_computed and update.node not in others:
                found[update] = leaf.old
        return found

    def _guards_beside(self, news: list[Var], needed: list[Var], olds: list[Var]) -> list[Var]:
        """The guarded values behind `needed` that share costly work with the recurrence.

        Computing them inside the scan avoids repeating that work. Values that read a leaf of a
        later stage are left out, since that leaf is not known yet.
        """
        graph = self._loop.graph
        sharing = graph.descendants(self._costly(news))
        unsolved = [
            x.old for x in self._loop.leaves if x.old not in self._stacked and x.old not in olds
        ]
        later = graph.descendants(unsolved)
        guarded = (node.outputs[0] for node in ancestry(needed, self._stacked)[0] if group_of(node))
        return [var for var in guarded if var in sharing and var not in later]

    def _run_in_order(self, carry: Values) -> tuple[Values, list[Any]]:
        """Run the whole step, outputs included, in one `lax.scan`."""

        def body(carry: Values, row: Values) -> tuple[Values, list]:
            return self._loop.step(self._fixed | carry | row, self._outputs)

        loop = self._loop
        read = ancestry([*(leaf.new for leaf in loop.leaves), *self._outputs], self._stacked)[1]
        is_large = any(var.size > tuning().small_array for var in read if var not in loop.varying)
        recomputes = loop.is_guarded and is_large and not loop.program.effects
        return self._scan(body, carry, dict(self._stacked), recomputes)

    def _scan(self, body: Callable, init: Values, rows: Any, recomputes: bool) -> Any:
        """Run `lax.scan`. With `recomputes`, the backward pass repeats the step's cheap operations.

        For a guarded step it would otherwise store each broadcast of a mask, and a gated matrix
        once for every step.
        """
        if recomputes:
            body = jax.checkpoint(body, prevent_cse=False, policy=_is_worth_storing)
        return lax.scan(body, init, rows, self._length)
