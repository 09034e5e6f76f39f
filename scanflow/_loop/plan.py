"""Planning how to run a loop, from the graph of its step alone.

A plan makes three decisions:

1. Whether the step may be split up and mapped over time at all. If it has side effects, for
   example, the whole step runs in one `lax.scan`.
2. The *stages* in which the leaves of the carry are solved. Leaves are sorted topologically by
   which others they read. Each leaf with a closed form is a stage of its own. All true
   recurrences share one `lax.scan`, with any unsolved leaves that they read.
3. The *blocks* of steps, each of which is skipped if every element has exited before it.

For an integer t, the step `t = t + 1; h = tanh(h + t); last = h` has three stages: `t` by a prefix
sum, `h` by a scan, and `last` by shifting `h`. With an exit and the default tuning, 10,000 such
steps have the blocks (0, 192), (192, 1536) and (1536, 10000).
"""

from itertools import pairwise
from typing import Literal, NamedTuple

from scanflow._ir.carried import upstream
from scanflow._ir.graph import Node, ancestry
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_explicitly_sharded
from scanflow._log import Log, Refusal
from scanflow._loop.closed_forms import ClosedForm, find_closed_form
from scanflow._loop.loop import Leaf, Loop
from scanflow._tuning import tuning

Strategy = Literal["auto", "sequential"]


class Stage(NamedTuple):
    """Leaves that are solved together: one by a closed form, or several by a loop."""

    leaves: list[Leaf]
    closed_form: ClosedForm | None


class Plan(NamedTuple):
    """The stages in which each block solves the carry, and the blocks as (start, stop)."""

    stages: list[Stage]
    # Why the whole step runs inside one loop, if it does.
    sequential_because: str | None
    blocks: list[tuple[int, int]]  # no step after the last of them has any work


def plan_loop(loop: Loop, strategy: Strategy, log: Log) -> Plan:
    """Choose the stages and the blocks, and record the choices and their reasons in `log`."""
    reason = _reason_to_run_in_order(loop, strategy)
    stages = [Stage(list(loop.leaves), None)] if reason else _find_stages(loop, log)
    looped = ", ".join(x.path for leaves, form in stages if form is None for x in leaves)
    if reason:
        log.applied.append(f"sequential, because {reason}")
    elif looped:
        log.applied.append(f"sequential over {looped} (a true recurrence); the rest is vectorised")
    else:
        log.applied.append("all at once")
    blocks = _blocks(loop, bool(reason or looped), log) if strategy == "auto" else [0, loop.length]
    return Plan(stages, reason, list(pairwise(blocks)))


def _blocks(loop: Loop, has_recurrence: bool, log: Log) -> list[int]:
    """Return the edges of the blocks. They grow geometrically, as each adds compile time."""
    limits, live_steps = tuning(), loop.exits.live_steps
    is_costly = sum(node.cost for node in loop.nodes) * loop.length > limits.worth_blocks
    if loop.exits.running is None:
        if live_steps is None or live_steps == loop.length:
            return [0, loop.length]
        if 2 * live_steps < loop.length:
            log.applied.append(f"only the first {live_steps} steps are evaluated")
            return [0, live_steps]
        reason = "most steps are live"
    elif loop.length <= 2 * limits.first_block:
        reason = f"the loop has no more than {2 * limits.first_block} steps"
    elif not (has_recurrence or is_costly):
        reason = "all steps at once cost less than a branch would save"
    else:
        edges = [0, limits.first_block]
        while 2 * edges[-1] * limits.block_growth < loop.length:
            edges.append(edges[-1] * limits.block_growth)
        log.applied.append("steps after an exit are skipped in blocks")
        return [*edges, loop.length]
    log.declined["skip the steps after the exit"] = reason
    return [0, loop.length]


def _reason_to_run_in_order(loop: Loop, strategy: Strategy) -> str | None:
    """Say why the whole step must stay in one `lax.scan`, or return None if it need not."""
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
    if loop.exits.masks and loop.must_follow_exits:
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
    """Whether `node` is a user's costly `lax.cond`, whose predicate varies between steps.

    The conds that scanflow adds to skip dead code do not count.
    """
    if node.name != "cond" or node.cost < tuning().worth_a_branch:
        return False
    is_ours = any(other.has(Trait.BOOKKEEPING) for other in ancestry(node.inputs[:1])[0][-2:])
    return node.inputs[0] in loop.varying and not is_ours


def _find_stages(loop: Loop, log: Log) -> list[Stage]:
    """Group and order the leaves so that a stage reads only its own and those of earlier ones."""
    by_input = {leaf.old: leaf for leaf in loop.leaves}
    reads = {
        leaf: {by_input[var] for var in ancestry([leaf.new])[1] if var in by_input} - {leaf}
        for leaf in loop.leaves
    }
    earlier = {x: upstream(loop.updates, [other.old for other in reads[x]]) for x in loop.leaves}
    forms: dict[Leaf, ClosedForm | None] = dict.fromkeys(loop.leaves)
    for leaf in loop.leaves:
        with log.attempting(f"solve {leaf.path} in closed form"):
            if leaf.old in earlier[leaf]:
                raise Refusal("it and another leaf read each other")
            forms[leaf] = find_closed_form(loop, leaf)
    stages = []
    unsolved = list(loop.leaves)
    while unsolved:
        ready = [x for x in unsolved if forms[x] and reads[x].isdisjoint(unsolved)]
        if ready:
            stages += [Stage([leaf], forms[leaf]) for leaf in ready]
        else:
            # One loop serves every true recurrence, and whatever they still wait for.
            recurrent = [leaf for leaf in unsolved if forms[leaf] is None]
            needed = {leaf.old for leaf in recurrent}.union(*map(earlier.__getitem__, recurrent))
            ready = [leaf for leaf in unsolved if leaf.old in needed]
            stages.append(Stage(ready, None))
        unsolved = [leaf for leaf in unsolved if leaf not in ready]
    return stages
