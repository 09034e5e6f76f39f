"""Running consecutive steps: first the carries, stage by stage, then all the rest at once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._ir.graph import Node, Var, ancestry
from scanflow._ir.trees import is_float, with_rows_alike
from scanflow._loop import Leaf, Loop
from scanflow._predication.evaluate import Evaluation, Saved, is_lookup
from scanflow._predication.guards import group_of
from scanflow._strategies.plan import Plan
from scanflow._tuning import tuning
from scanflow._types import Array


def _in_short_inner_products(nodes: Iterable[Node]) -> set[Var]:
    products = (n for n in nodes if n.name == "dot_general" and not n.outputs[0].shape)
    small = tuning().small_array
    return {v for n in products for v in n.inputs if len(v.shape) == 1 and v.size <= small}


class Block:
    def __init__(self, loop: Loop, series: dict[Var, Any], length: int, outputs: list[Var]) -> None:
        self._loop, self._length, self._outputs = loop, length, outputs
        self._fixed = dict(loop.fixed)
        self._stacked = dict(series)
        self._saved: dict[Var, Saved] = {}

    def run(self, plan: Plan, carry: Sequence[Array]) -> tuple[list[Any], list[Any]]:
        """The changing leaves after these steps, and the stacked outputs."""
        loop = self._loop
        if plan.sequential_because:
            return self._run_in_order(carry)
        current = dict(zip(loop.leaves, carry, strict=True))
        for position, (leaves, closed_form) in enumerate(plan.stages):
            if closed_form is None:
                later = [x.new for stage in plan.stages[position + 1 :] for x in stage.leaves]
                finals = self._recur(leaves, [current[x] for x in leaves], self._outputs + later)
                current.update(zip(leaves, finals, strict=True))
            else:
                (leaf,) = leaves
                self._stacked[leaf.old], current[leaf] = closed_form(self, leaf, current[leaf])
        return list(current.values()), self.series(self._outputs)

    def series(self, targets: list[Var]) -> list[Array]:
        """`targets` at every step."""
        missing = [var for var in targets if var not in self._stacked]
        shared = self._costly(missing) if targets is not self._outputs else []

        def one_step(evaluation_of: Callable[..., Evaluation]) -> Any:
            evaluation = evaluation_of(missing)
            return evaluation(missing), self._export(evaluation, shared)

        values, exported = self._map(missing, one_step)
        self._import(shared, exported)
        found = self._stacked | dict(zip(missing, values, strict=True))
        return [found[var] for var in targets]

    def as_function_of(self, leaf: Leaf, use: Callable[[Callable[[Any], Any]], Any]) -> Any:
        """`use(update)` at every step, where `update` takes the old leaf to the new one."""

        def one_step(evaluation_of: Callable[..., Evaluation]) -> Any:
            return use(lambda old: evaluation_of([leaf.new], {leaf.old: old})([leaf.new])[0])

        return self._map([leaf.new], one_step)

    def _map(self, targets: list[Var], one_step: Callable[..., Any]) -> Any:
        inputs, rows = self._rows(targets)
        rows = with_rows_alike(rows)

        def apply(row: Any) -> Any:
            return one_step(lambda targets, known={}: self._evaluation(inputs, row, targets, known))

        # XLA multiplies a tall, narrow table by a vector several times faster with time last.
        narrow = _in_short_inner_products(ancestry(targets, self._stacked)[0])
        axes = [int(var in narrow) for var in inputs[0]]
        turned = [jnp.asarray(x.T if axis else x) for x, axis in zip(rows[0], axes, strict=True)]
        return jax.vmap(apply, ((axes, 0),), axis_size=self._length)((turned, rows[1]))

    def _rows(self, targets: list[Var]) -> tuple[Any, Any]:
        """The stacked values that `targets` can use: their variables, and their arrays."""
        nodes, sources = ancestry(targets, self._stacked)
        known = [var for var in sources if var in self._stacked]
        saved = [var for node in nodes for var in node.outputs if var in self._saved]
        arrays = [self._stacked[v] for v in known], [self._saved[v].value for v in saved]
        return (known, saved), arrays

    def _evaluation(self, inputs: Any, row: Any, targets: list[Var], known: dict) -> Evaluation:
        known = self._fixed | dict(zip(inputs[0], row[0], strict=True)) | known
        saved = {v: Saved(x, self._saved[v].depth) for v, x in zip(inputs[1], row[1], strict=True)}
        return Evaluation(self._loop.graph, known, targets, in_loop=True, saved=saved)

    def _costly(self, targets: list[Var]) -> list[Var]:
        """The costly values behind `targets` that the outputs need too."""
        needed = set(ancestry(self._outputs, self._stacked)[0])
        nodes = [n for n in ancestry(targets, self._stacked)[0] if n.is_costly and n in needed]
        return [var for node in nodes for var in node.outputs if var in self._loop.varying]

    def _export(self, evaluation: Evaluation, shared: list[Var]) -> dict[tuple[int, float], Any]:
        found = ((i, evaluation.saved.get(var)) for i, var in enumerate(shared))
        return {(i, saved.depth): saved.value for i, saved in found if saved is not None}

    def _import(self, shared: list[Var], exported: dict[tuple[int, float], Any]) -> None:
        for (i, depth), value in exported.items():
            if self._loop.is_guarded:
                self._saved[shared[i]] = Saved(value, depth)
            else:
                self._stacked[shared[i]] = value

    def _can_cross(self, var: Var) -> bool:
        """Whether a value may be computed in one pass and used in another.

        Code behind a guard must be differentiated in one piece, between its gates and its mask.
        """
        loop = self._loop
        if not loop.is_guarded or var not in loop.graph.differentiable or var.node is None:
            return True
        if is_lookup(var.node):
            return all(map(self._can_cross, var.node.index_operands))
        return group_of(var.node) is not None

    def _hoist(self, leaves: list[Leaf]) -> None:
        """Compute what the recurrence reads, but does not affect, before the loop."""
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
        fixed = [var for var in frontier if var not in loop.varying]
        values = Evaluation(loop.graph, self._fixed, fixed, in_loop=True)(fixed)
        self._fixed |= zip(fixed, values, strict=True)
        varying = [var for var in frontier if var in loop.varying]
        self._stacked |= zip(varying, self.series(varying), strict=True)

    def _recur(self, leaves: list[Leaf], init: list[Array], needed: list[Var]) -> list[Any]:
        """Loop over `leaves` alone, and keep from each step what `needed` is computed from."""
        loop, olds, news = self._loop, [x.old for x in leaves], [x.new for x in leaves]
        self._hoist(leaves)
        known = self._stacked.keys() | self._fixed.keys()
        unguarded, _ = ancestry(news, known, lambda n: n.inputs[1:] if group_of(n) else n.inputs)
        available = set(olds) | {
            var
            for node in unguarded
            for var in node.outputs
            if var in loop.varying and (self._can_cross(var) or not is_float(var))
        }
        emitted = [var for var in ancestry(needed, available | known)[1] if var in available]
        shared = self._costly(news) if loop.is_guarded else []
        if sum(var.node.cost for var in shared if var.node) >= tuning().heavy_recurrence:
            emitted, shared = emitted + self._guards_beside(news, needed, olds), []
        inputs, rows = self._rows(news + emitted)

        def body(carry: list[Array], row: Any) -> Any:
            evaluation = self._evaluation(
                inputs, row, news + emitted, dict(zip(olds, carry, strict=True))
            )
            return evaluation(news), (evaluation(emitted), self._export(evaluation, shared))

        finals, (values, exported) = self._scan(body, init, rows, news)
        self._stacked |= zip(emitted, values, strict=True)
        self._import(shared, exported)
        return finals

    def _guards_beside(self, news: list[Var], needed: list[Var], olds: list[Var]) -> list[Var]:
        """The guarded values behind `needed` that share costly work with the recurrence."""
        graph = self._loop.graph
        sharing = graph.descendants(self._costly(news))
        unsolved = [
            x.old for x in self._loop.leaves if x.old not in self._stacked and x.old not in olds
        ]
        later = graph.descendants(unsolved)
        guarded = (node.outputs[0] for node in ancestry(needed, self._stacked)[0] if group_of(node))
        return [var for var in guarded if var in sharing and var not in later]

    def _run_in_order(self, carry: Sequence[Array]) -> tuple[list[Any], list[Any]]:
        loop = self._loop
        inputs = [leaf.old for leaf in loop.leaves] + list(self._stacked)
        news = [leaf.new for leaf in loop.leaves]

        def body(carry: list[Array], row: list[Array]) -> Any:
            known = self._fixed | dict(zip(inputs, carry + row, strict=True))
            return loop.program.run(known, (news, self._outputs), in_loop=True)

        return self._scan(body, list(carry), list(self._stacked.values()), news + self._outputs)

    def _scan(self, body: Callable, init: list[Array], rows: Any, targets: Iterable[Var]) -> Any:
        loop = self._loop
        shared = [var for var in ancestry(targets, self._stacked)[1] if var not in loop.varying]
        is_large = any(var.size > tuning().small_array for var in shared)
        if loop.is_guarded and not loop.program.effects and is_large:
            # A gate makes a shared matrix look different at each step, so the backward pass would
            # store a copy per step. Gating it again there is free.
            policy = jax.checkpoint_policies.dots_saveable
            body = jax.checkpoint(body, prevent_cse=False, policy=policy)
        return lax.scan(body, init, rows, self._length)
