"""Deciding, from the step alone, which leaves of the carry need a loop."""

from itertools import pairwise
from typing import NamedTuple

from scanflow._loops.closed_forms import ClosedForm, find_closed_form
from scanflow._loops.step import Leaf, Step
from scanflow._staging.evaluate import MUST_NOT_RUN_DEAD
from scanflow._staging.graph import Graph, ancestry

# All steps at once hold each intermediate value once per step. Steps this large gain nothing by it.
_MOST_ELEMENTS_AT_ONCE = 2**26
# Every block adds compile time, and a block that starts runs to its end; so few, and growing.
_FIRST_BLOCK = 192
_BLOCK_GROWTH = 8
# Operations in a whole loop-free pass below which skipping part of it gains nothing.
_WORTH_BLOCKS = 4_000_000


class Stage(NamedTuple):
    """Leaves that are solved together: one by a closed form, or several by a loop."""

    leaves: list[Leaf]
    closed_form: ClosedForm | None


class Plan(NamedTuple):
    stages: list[Stage]
    # Why the whole step runs inside one loop, if it does.
    sequential_because: str | None
    blocks: list[tuple[int, int]]

    def describe(self) -> str:
        looped = [x.path for leaves, form in self.stages if form is None for x in leaves]
        if self.sequential_because:
            text = f"sequential, because {self.sequential_because}"
        elif looped:
            text = (
                f"sequential over {', '.join(looped)} (a true recurrence); the rest is vectorised"
            )
        else:
            text = "all at once"
        skipping = ["steps after an exit are skipped in blocks"] * (len(self.blocks) > 1)
        return "; ".join([text, *skipping])


def must_follow_exits(graph: Graph) -> bool:
    """Whether the step holds code that may not run on the values left after an exit."""
    return any(n.has_effects or not MUST_NOT_RUN_DEAD.isdisjoint(n.primitives) for n in graph.nodes)


def plan_loop(step: Step, strategy: str) -> Plan:
    reason = _reason_to_run_in_order(step, strategy)
    stages = [Stage(step.changing, None)] if reason else _find_stages(step)
    has_loop = any(stage.closed_form is None for stage in stages)
    is_long = sum(node.cost for node in step.nodes) * step.length > _WORTH_BLOCKS
    edges = [0]
    if step.running is not None and strategy == "auto" and (has_loop or is_long):
        edge = _FIRST_BLOCK
        while 2 * edge < step.length:
            edges.append(edge)
            edge *= _BLOCK_GROWTH
    return Plan(stages, reason, list(pairwise([*edges, step.length])))


def _reason_to_run_in_order(step: Step, strategy: str) -> str | None:
    if strategy == "sequential":
        return 'strategy="sequential" asks for it'
    if step.program.effects or any("pure_callback" in node.primitives for node in step.nodes):
        return "the step has side effects or callbacks"
    if step.running is not None and must_follow_exits(step.graph):
        return "the step holds a while loop, which may not run after an exit"
    sizes = (var.size for node in step.nodes for var in node.outputs if var in step.varying)
    largest_result = max((var.size for var in [*step.outputs, *step.series]), default=0)
    largest = max(sizes, default=0)
    if largest * step.length > _MOST_ELEMENTS_AT_ONCE and largest > 2 * largest_result:
        return "all steps at once would take too much memory"
    return None


def _find_stages(step: Step) -> list[Stage]:
    by_input = {leaf.old: leaf for leaf in step.changing}
    reads = {
        leaf: {by_input[var] for var in ancestry([leaf.new])[1] if var in by_input} - {leaf}
        for leaf in step.changing
    }
    upstream = {leaf: _reachable(leaf, reads) for leaf in step.changing}
    forms = {x: None if x in upstream[x] else find_closed_form(step, x) for x in step.changing}

    stages = []
    unsolved = list(step.changing)
    while unsolved:
        ready = [x for x in unsolved if forms[x] and reads[x].isdisjoint(unsolved)]
        if ready:
            stages += [Stage([leaf], forms[leaf]) for leaf in ready]
        else:
            # One loop serves every true recurrence, and whatever they still wait for.
            recurrent = [leaf for leaf in unsolved if forms[leaf] is None]
            needed = set(recurrent).union(*(upstream[leaf] for leaf in recurrent))
            ready = [leaf for leaf in unsolved if leaf in needed]
            stages.append(Stage(ready, None))
        unsolved = [leaf for leaf in unsolved if leaf not in ready]
    return stages


def _reachable(start: Leaf, edges: dict[Leaf, set[Leaf]]) -> set[Leaf]:
    reached: set[Leaf] = set()
    pending = list(edges[start])
    while pending:
        leaf = pending.pop()
        if leaf not in reached:
            reached.add(leaf)
            pending.extend(edges[leaf])
    return reached
