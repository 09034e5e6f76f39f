"""Evaluating part of a graph, with the code behind each guard gated or skipped.

A guard (see `guards`) says that a value is needed only where a mask holds. Take

    sf.break_if(x <= 0)
    y = jnp.log(x)

Tracing runs past the exit and records `guard(log(x), live)`, where `live` is `x > 0`. Masking `y`
afterwards would not be enough: at `x = 0` the backward pass computes `0 / 0`. So everything
upstream of the guard is evaluated in one of two forms:

    log(gate(x, live))                                   # gated
    lax.cond(live, lambda: log(gate(x, live)), zeros)    # skipped

The gated form is for cheap, harmless code inside a loop, where a branch would cost more than it
saves. In both forms `live` is a scalar that says whether any element is live. If the mask is
element-wise, each operation also goes through `nonfinite`, which protects the live elements from
the dead ones.

The guards of one path condition form a *group* and are evaluated together. A group's *depth* is the
number of exits before it. Along the path that takes no exit, a deeper group has a narrower mask, so
it can reuse the values that a shallower one computed.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.concrete import constant_value
from scanflow._ir.graph import Graph, Node, Var, ancestry, interpret, stage
from scanflow._ir.trees import Template, is_float, where, zeros_of
from scanflow._predication import guards
from scanflow._predication.gates import any_lane, gate, gate_by_lane, reuse
from scanflow._predication.guards import Group, PathCondition, group_of, inputs_unless_guard
from scanflow._predication.nonfinite import bind_for_live_elements
from scanflow._tuning import tuning
from scanflow._types import Array, Mask

T = TypeVar("T")
Bind = Callable[[Node, Sequence[Array]], Sequence[Array]]


class Saved(NamedTuple):
    """A value kept for later groups. It is valid wherever the code at `depth` is live."""

    value: Any
    depth: float


# The depth of a value that was computed outside every guard, and so is valid everywhere.
ALWAYS = -math.inf


def is_cheap(nodes: Sequence[Node]) -> bool:
    """Whether these nodes are safe to run on dead values, and too cheap to be worth a branch."""
    is_safe = all(node.runs_dead for node in nodes)
    return is_safe and sum(node.cost for node in nodes) < tuning().worth_a_branch


def is_lookup(node: Node) -> bool:
    """Whether the node reads a few elements of a larger array that comes from outside the step.

    Its result is gated in place of that array, whose derivative would be touched at every step.
    """
    is_read = node.name in ("gather", "dynamic_slice") and node.inputs[0].node is None
    return is_read and node.outputs[0].size < node.inputs[0].size


class Evaluation:
    """Evaluates values of a graph on demand, starting from the `known` ones.

    Each group of guards recomputes everything upstream of it behind its own gates, because an
    ungated intermediate would let a NaN into the gradient. Costly results are not computed twice: a
    later group takes their values from an earlier one, and recomputes only their derivatives.

    Args:
        targets: The values that will be requested. Every guard that is evaluated must be upstream
            of one of them.
        in_loop: Whether the code runs inside a loop. If not, even cheap code gets a `lax.cond`.
        bind: Runs one node on its inputs.
        varying: The values that differ between the steps of a loop, if the graph is its step.
    """

    def __init__(
        self,
        graph: Graph,
        known: Mapping[Var, Any],
        targets: Iterable[Var],
        *,
        in_loop: bool = True,
        bind: Bind = Node.bind,
        varying: Container[Var] = (),
    ) -> None:
        self._bind, self._varying = bind, varying
        self._graph, self._in_loop = graph, in_loop
        self._env: dict[Var, Any] = graph.constants | dict(known)
        self._concrete = {v: x for v, x in known.items() if isinstance(x, np.ndarray)}
        # The values that a group may start from. It recomputes any other value in `_env`, since
        # that was computed without its gates.
        self._sources = set(self._env)
        self._saved: dict[Var, Saved] = {}
        self._members: dict[Group, list[Node]] = {}
        # The results of `custom_vjp` calls, derivatives included. Later groups start from these, so
        # that each backward rule runs only once.
        self._once: dict[Var, Saved] = {}
        targets = list(targets)
        self._sources.update(self._custom_results(targets, self._env))
        for node in ancestry(targets, self._env)[0]:
            if (group := group_of(node)) is not None:
                self._members.setdefault(group, []).append(node)
            if group is not None or node.has_effects:
                self._sources.update(node.outputs)

    @classmethod
    def of(cls, graph: Graph, known: Mapping[Var, Any], tree: T, **options: Any) -> T:
        """Return `tree` with each `Var` replaced by its value, without calling `run_effect`."""
        template, targets = Template.split(tree, Var)
        return template.fill(cls(graph, known, targets, **options)(targets))

    def __call__(self, targets: Sequence[Var]) -> list[Any]:
        # A literal of the jaxpr is a Python or NumPy number.
        return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in self._compute(targets)]

    def apply(self, bind: Bind, node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
        """Run one node with `bind`. A subclass can override this to intercept nodes."""
        return bind(node, inputs)

    def _compute(self, targets: Sequence[Var]) -> list[Array]:
        """Evaluate `targets` without gates, handing each guard on the way to `_run_group`."""
        nodes, _ = ancestry(targets, self._env, inputs_unless_guard)
        for node in nodes:
            if all(var in self._env for var in node.outputs):
                continue
            if group_of(node) is not None:
                self._run_group(node)
                continue
            results = self.apply(self._bind, node, [self._env[var] for var in node.inputs])
            for var, value in zip(node.outputs, results, strict=True):
                self._env.setdefault(var, value)
                self._save(var, value, ALWAYS)
        return [self._env[var] for var in targets]

    def run_effect(self, node: Node, live: Var | None) -> None:
        """Run a node that prints, checks or calls the host: once, and only if `live` holds."""
        nodes, sources = ancestry(node.inputs, self._sources)
        # A reference cannot leave a branch, and making one does no harm.
        is_ref = any(jax_internals.is_ref(var.aval) for var in node.outputs)
        mask = None if live is None or is_ref else self([live])[0]
        results = self._run([*nodes, node], sources, node.outputs, mask, None, branch=True)
        self._env.update(zip(node.outputs, results, strict=True))

    def _save(self, var: Var, value: Array, depth: float) -> None:
        if var not in self._saved or depth < self._saved[var].depth:
            self._saved[var] = Saved(value, depth)

    def _run_group(self, first: Node) -> None:
        """Evaluate the guard `first`, along with the other guards of its group that are ready."""
        group = group_of(first)
        assert group is not None
        self._run_earlier_groups(group)
        # A guard that depends on another one of the group, or on an effect that has not run yet, is
        # left for a later call.
        waiting = [node for node in self._members[group] if node.outputs[0] not in self._env]
        blocked = self._graph.descendants(node.outputs[0] for node in waiting)
        blocked |= self._graph.descendants(self._pending_effects())
        members = [n for n in waiting if n is first or blocked.isdisjoint(n.inputs)]
        values = [node.inputs[0] for node in members]
        if self._is_certain(first.inputs[-1]):
            for node, result in zip(members, self._compute(values), strict=True):
                self._env[node.outputs[0]] = result
            self._sources.update(self._custom_results(values, self._sources))
            return
        live, *mask = self(first.inputs[1:])

        starts = self._sources | {v for v, x in self._once.items() if x.depth <= group.depth}
        nodes, sources = ancestry(values, starts)
        branch = not (self._in_loop and is_cheap(nodes))
        if not branch:
            # Values without derivatives, such as random bits and indices, need no gate. Computing
            # them outside the group lets XLA share them.
            inert = {v for n in nodes for v in n.outputs} - self._graph.differentiable

            nodes, sources = ancestry(values, starts | inert)
        doubt = None if self._is_certain(first.inputs[1]) else live
        once = self._custom_results(values, starts) if group.falls_through else []
        results = self._run(nodes, sources, values + once, doubt, group, branch, *mask)
        for var, result in zip(once, results[len(values) :], strict=True):
            self._once.setdefault(var, Saved(result, group.depth))
        for node, result in zip(members, results, strict=False):
            if guards.is_kept(node):
                upstream, _ = ancestry(node.inputs[:1], self._sources)
                written = self(node.inputs[:1])[0] if is_cheap(upstream) else zeros_of(result)
                result = where(live, result, lax.stop_gradient(written))
            self._env[node.outputs[0]] = result

    def _custom_results(self, values: Sequence[Var], known: Container[Var]) -> list[Var]:
        """Find the `custom_vjp` results that `values` differentiate through, stopping at guards."""
        if not self._graph.custom_backward:
            return []

        def differentiated(node: Node) -> list[Var]:
            return list(filter(is_float, inputs_unless_guard(node)))

        nodes, _ = ancestry(filter(is_float, values), known, differentiated)
        return [var for node in nodes for var in node.outputs if var in self._graph.custom_backward]

    def _run_earlier_groups(self, group: Group) -> None:
        """If the graph has `custom_vjp` calls, first evaluate the groups with wider masks.

        A backward rule need not be linear, so it must get its whole cotangent at once. Its call is
        therefore evaluated under the widest mask that needs it.
        """
        if not self._graph.custom_backward:
            return
        for other, members in self._members.items():
            # At one depth, the path that goes on counts as wider than one that takes an exit.
            wins_tie = other.depth == group.depth and not group.falls_through
            if other.falls_through and (other.depth < group.depth or wins_tie):
                self._compute([node.outputs[0] for node in members])

    def _is_certain(self, live: Var) -> bool:
        """Whether every element of a mask is known, while tracing, to hold."""
        mask = constant_value(self._graph, live, self._concrete)
        return mask is not None and bool(mask.all())

    def _pending_effects(self) -> list[Var]:
        outputs = (var for node in self._graph.nodes if node.has_effects for var in node.outputs)
        return [var for var in outputs if var not in self._env]

    def _run(
        self,
        nodes: Sequence[Node],
        sources: Sequence[Var],
        targets: Sequence[Var],
        live: Mask | None,
        group: Group | None,
        branch: bool,
        mask: Mask | None = None,
    ) -> list[Any]:
        """Evaluate `nodes` from gated `sources`, and return the values of `targets`.

        Args:
            live: The scalar mask of the gates, or None if the code is certainly live.
            group: The group being evaluated, or None for an effect.
            branch: Whether to skip the nodes with `lax.cond` if nothing is live. The results are
                then zeros.
            mask: The element-wise mask, if the group has one.
        """

        apart = self._gated_by_lane(nodes, sources) if live is not None and not branch else set()

        def enter(var: Var, value: Array) -> Array:
            return value if live is None else (gate_by_lane if var in apart else gate)(value, live)

        depth = ALWAYS if group is None else group.depth
        once = {
            var: x.value for var, x in self._once.items() if var in sources and x.depth <= depth
        }
        others = [var for var in sources if var not in once]
        given = once | dict(zip(others, self._compute(others), strict=True))
        lookups = {node for node in nodes if is_lookup(node)}
        read = {v for n in nodes for v in n.inputs[n in lookups :]}.union(targets)
        env = {var: enter(var, value) for var, value in given.items() if var in read}
        shared = self._worth_sharing(nodes)
        reusable = {
            var: enter(var, self._saved[var].value)
            for var in shared
            if var in self._saved and self._saved[var].depth <= depth
        }
        exported = [var for var in shared if var not in reusable]
        if group is None or not group.falls_through:
            exported = []
        bind = self._bind
        if group is not None and mask is not None:
            elements = self._graph.elements.get(group.identity, {})
            bind = partial(bind_for_live_elements, live=mask, elements=elements)

        def rule(node: Node, inputs: list[Array]) -> list[Array]:
            if node in lookups:
                rows = self.apply(Node.bind, node, [given[node.inputs[0]], *inputs])
                results = list(map(enter, node.outputs, rows))
            else:
                if live is not None and not apart.isdisjoint(node.outputs):
                    pairs = zip(node.inputs, inputs, strict=True)
                    inputs = [x if var in apart else gate_by_lane(x, live) for var, x in pairs]
                results = list(self.apply(bind, node, inputs))
            for i, var in enumerate(node.outputs):
                if var in reusable:
                    results[i] = (
                        reuse(reusable[var], results[i]) if is_float(var) else reusable[var]
                    )
            return results

        def compute() -> tuple[list[Any], list[Any]]:
            local = interpret(nodes, env, rule, lambda node: node.inputs[node in lookups :])
            return [local[v] for v in targets], lax.stop_gradient([local[v] for v in exported])

        def skip() -> tuple[list[Any], list[Any]]:
            return list(map(zeros_of, targets)), list(map(zeros_of, exported))

        if branch and live is not None:
            results, extras = run_if(live, compute, skip)
        else:
            results, extras = compute()
        for var, value in zip(exported, extras, strict=True):
            self._save(var, value, depth)
        return results

    def _gated_by_lane(self, nodes: Sequence[Node], sources: Sequence[Var]) -> set[Var]:
        """Return the values to protect with `gate_by_lane`, or an empty set to use `gate` for all.

        What is the same at every step is still computed once, behind a `gate`, and each lane then
        gets a copy. Copies are too costly for a matrix product, or for any other use of a large
        array.
        """
        apart = self._graph.descendants(var for var in sources if var in self._varying)
        in_lanes = [node for node in nodes if not apart.isdisjoint(node.inputs)]
        copied = set()
        for node in (x for x in in_lanes if not is_lookup(x)):
            largest = max(tuning().small_array, *(var.size for var in node.outputs))
            shared = [var for var in node.inputs if var not in apart]
            if node.is_costly or any(var.size > largest for var in shared):
                return set()
            copied.update(shared)
        # A shared source that only the lanes read needs no `gate` before it is copied to them.
        together = {var for node in nodes if apart.isdisjoint(node.inputs) for var in node.inputs}
        return apart | (copied.intersection(sources) - together)

    def _worth_sharing(self, nodes: Sequence[Node]) -> list[Var]:
        """Choose the results of `nodes` that groups should share rather than recompute.

        These are the results of costly nodes. Unless the nodes are cheap as a whole, they also
        include every result that other nodes read or that is already saved.
        """
        shared = [
            v for node in nodes if node.is_costly and not node.has_effects for v in node.outputs
        ]
        if not is_cheap(nodes):
            inside = set(nodes)
            read = {v for n in self._graph.nodes if n not in inside for v in n.inputs}
            results = (var for node in nodes for var in node.outputs)
            shared += [var for var in results if var in read or var in self._saved]
        return list(dict.fromkeys(shared))


def run_if(live: Mask, compute: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`compute()` if any lane is live, else `otherwise()`."""
    return lax.cond(any_lane(live), compute, otherwise)


class Program(NamedTuple):
    """A graph, and the mask under which each of its effects runs."""

    graph: Graph
    effects: dict[Node, Var | None]

    @classmethod
    def of(cls, graph: Graph, entry: Var | None = None, masks: Sequence[Var] = ()) -> "Program":
        """Find each effect's mask: that of the last exit traced before it, or else `entry`.

        `masks` holds the scalar mask after each exit, in order.
        """

        def mask_at(node: Node) -> Var | None:
            passed = [m for m in masks if m.node is None or m.node.position < node.position]
            return passed[-1] if passed else entry

        return cls(graph, {node: mask_at(node) for node in graph.nodes if node.has_effects})

    def run(self, known: Mapping[Var, Any], tree: T, *, in_loop: bool = True) -> T:
        """Run every effect in order, and return `tree` with each `Var` replaced by its value."""
        template, targets = Template.split(tree, Var)
        roots = [v for n, live in self.effects.items() for v in (*n.inputs, *n.outputs, live) if v]
        evaluation = Evaluation(self.graph, known, [*targets, *roots], in_loop=in_loop)
        for node, live in self.effects.items():
            evaluation.run_effect(node, live)
        return template.fill(evaluation(targets))


def call_where(live: Mask, fn: Callable[[PathCondition], Any]) -> Any:
    """Call `fn` so that the code behind its guards is evaluated only if `live` holds somewhere.

    `fn` is given the `PathCondition` of `live`, and must guard its own result with it. The result
    is unspecified where `live` is false, so the caller must mask it.
    """
    graph, result = stage(lambda: fn(PathCondition(live, 0)))
    return Program.of(graph).run({}, result)
