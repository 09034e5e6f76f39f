"""Deciding, from the step alone, which leaves of the carry need a loop."""

from itertools import pairwise
from typing import Literal, NamedTuple

from scanflow._ir.graph import Node, ancestry
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_explicitly_sharded
from scanflow._loop import Leaf, Loop
from scanflow._strategies.closed_forms import ClosedForm, find_closed_form
from scanflow._tuning import tuning

Strategy = Literal["auto", "sequential"]


class Stage(NamedTuple):
    """Leaves that are solved together: one by a closed form, or several by a loop."""

    leaves: list[Leaf]
    closed_form: ClosedForm | None


class Plan(NamedTuple):
    stages: list[Stage]
    # Why the whole step runs inside one loop, if it does.
    sequential_because: str | None
    blocks: list[tuple[int, int]]  # no step after the last of them has any work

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


def plan_loop(loop: Loop, strategy: Strategy) -> Plan:
    reason = _reason_to_run_in_order(loop, strategy)
    stages = [Stage(list(loop.leaves), None)] if reason else _find_stages(loop)
    has_loop = any(stage.closed_form is None for stage in stages)
    is_long = sum(node.cost for node in loop.nodes) * loop.length > tuning().worth_blocks
    edges, end = [0], loop.length
    if loop.running is not None and strategy == "auto" and (has_loop or is_long):
        edge = tuning().first_block
        while 2 * edge < loop.length:
            edges.append(edge)
            edge *= tuning().block_growth
    elif loop.live_steps is not None and 2 * loop.live_steps < loop.length:
        end = loop.live_steps
    return Plan(stages, reason, list(pairwise([*edges, end])))


def _reason_to_run_in_order(loop: Loop, strategy: Strategy) -> str | None:
    if strategy == "sequential":
        return 'strategy="sequential" asks for it'
    if any(is_explicitly_sharded(leaf.old.aval) for leaf in loop.leaves):
        return "its carry is sharded on an explicit mesh axis"
    unknown = {name for node in loop.nodes for name in node.unknown}
    if loop.program.effects or "pure_callback" in unknown:
        return "the step has side effects or callbacks"
    if unknown:
        return (
            f"the step holds `{min(unknown)}`, which may not be safe to run for all steps at once"
        )
    if loop.graph.custom_backward:
        return "the step holds a `custom_vjp`, whose backward rule must see one step at a time"
    if loop.masks and loop.must_follow_exits:
        name = min(name for node in loop.graph.nodes for name in node.without(Trait.RUNS_DEAD))
        culprit = "a while loop" if name == "while" else f"`{name}`"
        return f"the step holds {culprit}, which may not run after an exit"
    varying = [node for node in loop.nodes if not loop.varying.isdisjoint(node.inputs)]
    # Under `vmap`, every step would wait for the slowest, and would run both sides of a branch.
    if any(node.has_open_loop for node in varying):
        return "the step holds a while loop, whose length may differ between steps"
    if any(_is_costly_branch(node, loop) for node in varying):
        return "the step holds a costly lax.cond, which only some steps take"
    largest_result = max((var.size for var in [*loop.wanted, *loop.series]), default=0)
    largest = max((var.size for node in varying for var in node.outputs), default=0)
    if largest * loop.length > tuning().most_elements_at_once and largest > 2 * largest_result:
        return "all steps at once would take too much memory"
    return None


def _is_costly_branch(node: Node, loop: Loop) -> bool:
    if node.name != "cond" or node.cost < tuning().worth_a_branch:
        return False
    is_ours = any(other.has(Trait.BOOKKEEPING) for other in ancestry(node.inputs[:1])[0][-2:])
    return node.inputs[0] in loop.varying and not is_ours


def _find_stages(loop: Loop) -> list[Stage]:
    by_input = {leaf.old: leaf for leaf in loop.leaves}
    reads = {
        leaf: {by_input[var] for var in ancestry([leaf.new])[1] if var in by_input} - {leaf}
        for leaf in loop.leaves
    }
    upstream = {leaf: _reachable(leaf, reads) for leaf in loop.leaves}
    forms = {x: None if x in upstream[x] else find_closed_form(loop, x) for x in loop.leaves}

    stages = []
    unsolved = list(loop.leaves)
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
