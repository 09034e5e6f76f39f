"""Running consecutive steps: first the carries, stage by stage, then all the rest at once."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax import lax

from scanflow._compat import jax_internals
from scanflow._loops.plan import Plan
from scanflow._loops.step import Leaf, Step
from scanflow._staging.evaluate import Evaluation, Saved
from scanflow._staging.graph import Node, Var, ancestry
from scanflow._staging.guards import group_of
from scanflow._staging.trees import is_float

# A value is computed ahead of the loop only if it is not much larger than what the loop handles.
_HOIST_FACTOR = 4
_SMALL = 32
# Guarded code that reads this much of the loop's work stays in the loop: a pass of its own would
# differentiate that work again. Below it, XLA's fast path for tiny loops matters more.
_HEAVY_RECURRENCE = 1024
_LARGEST_CONSTANT = 2**22


def _in_short_inner_products(nodes: Iterable[Node]) -> set[Var]:
    products = (n for n in nodes if n.name == "dot_general" and not n.outputs[0].shape)
    return {v for n in products for v in n.inputs if len(v.shape) == 1 and v.size <= _SMALL}


class Block:
    def __init__(self, step: Step, series: dict[Var, Any], length: int, outputs: list[Var]) -> None:
        self._step, self._length, self._outputs = step, length, outputs
        self._fixed = {leaf.old: leaf.init for leaf in step.leaves if leaf not in step.changing}
        self._stacked = dict(series)
        self._saved: dict[Var, Saved] = {}

    def run(self, plan: Plan, carry: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The changing leaves after these steps, and the stacked outputs."""
        step = self._step
        if plan.sequential_because:
            return self._run_in_order(carry)
        current = dict(zip(step.changing, carry, strict=True))
        for position, (leaves, closed_form) in enumerate(plan.stages):
            if closed_form is None:
                later = [x.new for stage in plan.stages[position + 1 :] for x in stage.leaves]
                finals = self._loop(leaves, [current[x] for x in leaves], self._outputs + later)
                current.update(zip(leaves, finals, strict=True))
            else:
                (leaf,) = leaves
                with self._now_if_constant(leaf, current[leaf]):
                    self._stacked[leaf.old], current[leaf] = closed_form(self, leaf, current[leaf])
        return list(current.values()), self.series(self._outputs)

    def _now_if_constant(self, leaf: Leaf, init: Any) -> AbstractContextManager:
        """A leaf that follows from data alone is solved while tracing, not at every gradient."""
        known = self._step.graph.constants | self._fixed | self._stacked | {leaf.old: init}
        nodes, sources = ancestry([leaf.old, leaf.new], known)
        is_constant = not any(jax_internals.is_tracer(known[var]) for var in sources)
        is_small = leaf.old.size * self._length <= _LARGEST_CONSTANT and not any(
            n.is_costly for n in nodes
        )
        return jax.core.eval_context() if is_constant and is_small else nullcontext()

    def series(self, targets: list[Var]) -> list[Any]:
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

        def apply(row: Any) -> Any:
            return one_step(lambda targets, known={}: self._evaluation(inputs, row, targets, known))

        # XLA multiplies a tall, narrow table by a vector several times faster with time last.
        narrow = _in_short_inner_products(ancestry(targets, self._stacked)[0])
        axes = [int(var in narrow) for var in inputs[0]]
        with jax.ensure_compile_time_eval():
            turned = [x.T if axis else x for x, axis in zip(rows[0], axes, strict=True)]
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
        return Evaluation(self._step.graph, known, targets, in_loop=True, saved=saved)

    def _costly(self, targets: list[Var]) -> list[Var]:
        """The costly values behind `targets` that the outputs need too."""
        needed = set(ancestry(self._outputs, self._stacked)[0])
        nodes = [n for n in ancestry(targets, self._stacked)[0] if n.is_costly and n in needed]
        return [var for node in nodes for var in node.outputs if var in self._step.varying]

    def _export(self, evaluation: Evaluation, shared: list[Var]) -> dict[tuple[int, float], Any]:
        found = ((i, evaluation.saved.get(var)) for i, var in enumerate(shared))
        return {(i, saved.depth): saved.value for i, saved in found if saved is not None}

    def _import(self, shared: list[Var], exported: dict[tuple[int, float], Any]) -> None:
        for (i, depth), value in exported.items():
            if self._step.is_guarded:
                self._saved[shared[i]] = Saved(value, depth)
            else:
                self._stacked[shared[i]] = value

    def _can_cross(self, var: Var) -> bool:
        """Whether a value may be computed in one pass and used in another.

        Code behind a guard must be differentiated in one piece, between its gates and its mask.
        """
        step = self._step
        return (
            not step.is_guarded or var not in step.graph.differentiable or bool(group_of(var.node))
        )

    def _hoist(self, leaves: list[Leaf]) -> None:
        """Compute what the recurrence reads, but does not affect, before the loop."""
        step, news = self._step, [leaf.new for leaf in leaves]
        recurrent = step.graph.descendants(leaf.old for leaf in leaves)
        limit = _HOIST_FACTOR * max(_SMALL, *(var.size for var in [*news, *step.series]))
        candidates = {
            var
            for node in ancestry(news, self._stacked)[0]
            for var in node.outputs
            if var not in recurrent and self._can_cross(var) and node.name != "broadcast_in_dim"
            if var not in step.varying or var.size <= limit
        }
        frontier = [
            v for v in ancestry(news, candidates | set(self._stacked))[1] if v in candidates
        ]
        fixed = [var for var in frontier if var not in step.varying]
        values = Evaluation(step.graph, self._fixed, fixed, in_loop=True)(fixed)
        self._fixed |= zip(fixed, values, strict=True)
        varying = [var for var in frontier if var in step.varying]
        self._stacked |= zip(varying, self.series(varying), strict=True)

    def _loop(self, leaves: list[Leaf], init: list[Any], needed: list[Var]) -> list[Any]:
        """Loop over `leaves` alone, and keep from each step what `needed` is computed from."""
        step, olds, news = self._step, [x.old for x in leaves], [x.new for x in leaves]
        self._hoist(leaves)
        known = self._stacked.keys() | self._fixed.keys()
        unguarded, _ = ancestry(news, known, lambda n: n.inputs[1:] if group_of(n) else n.inputs)
        available = set(olds) | {
            var
            for node in unguarded
            for var in node.outputs
            if var in step.varying and (self._can_cross(var) or not is_float(var))
        }
        emitted = [var for var in ancestry(needed, available | known)[1] if var in available]
        shared = self._costly(news) if step.is_guarded else []
        if sum(var.node.cost for var in shared if var.node) >= _HEAVY_RECURRENCE:
            emitted, shared = emitted + self._guards_beside(news, needed, olds), []
        inputs, rows = self._rows(news + emitted)

        def body(carry: list[Any], row: Any) -> Any:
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
        graph = self._step.graph
        sharing = graph.descendants(self._costly(news))
        unsolved = [
            x.old for x in self._step.changing if x.old not in self._stacked and x.old not in olds
        ]
        later = graph.descendants(unsolved)
        guarded = (node.outputs[0] for node in ancestry(needed, self._stacked)[0] if group_of(node))
        return [var for var in guarded if var in sharing and var not in later]

    def _run_in_order(self, carry: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        step = self._step
        inputs = [leaf.old for leaf in step.changing] + list(self._stacked)
        news = [leaf.new for leaf in step.changing]

        def body(carry: list[Any], row: list[Any]) -> Any:
            known = self._fixed | dict(zip(inputs, carry + row, strict=True))
            return step.program.run(known, (news, self._outputs), in_loop=True)

        return self._scan(body, list(carry), list(self._stacked.values()), news + self._outputs)

    def _scan(self, body: Callable, init: list[Any], rows: Any, targets: Iterable[Var]) -> Any:
        step = self._step
        shared = [var for var in ancestry(targets, self._stacked)[1] if var not in step.varying]
        if step.is_guarded and not step.program.effects and any(v.size > _SMALL for v in shared):
            # A gate makes a shared matrix look different at each step, so the backward pass would
            # store a copy per step. Gating it again there is free.
            policy = jax.checkpoint_policies.dots_saveable
            body = jax.checkpoint(body, prevent_cse=False, policy=policy)
        return lax.scan(body, init, rows, self._length)
