"""The pass that takes an array out of the carry if the loop only writes rows to it.

Carrying a buffer costs the whole array at every step. If no step reads it, the loop can stack each
step's index and row instead, and a single scatter writes them all afterwards.
"""

from dataclasses import replace

from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import leaves_of
from scanflow._log import Log
from scanflow._loop.loop import Loop, LoopArgs


def defer_writes(loop: Loop, args: LoopArgs, log: Log) -> tuple[Loop, LoopArgs]:
    """Replace each write-only leaf by outputs that hold its writes, for the caller to apply."""
    hidden = loop.hidden  # leaves that depend on a chain are left to that chain
    loop = _returning_from_carry(loop, hidden)
    effects = [var for node in loop.program.effects for var in node.inputs]
    updates = [leaf.writes or leaf.new for leaf in loop.leaves]
    read = set(ancestry([*effects, *loop.wanted, *leaves_of((updates, loop.terms), Var)])[1])
    writes = {
        i: x.writes
        for i, x in enumerate(loop.carry)
        if x.writes and x.old not in read and x.new not in hidden
    }
    for i, leaf in enumerate(loop.carry):
        if leaf.writes and i not in writes:
            reason = "it depends on a hidden state" if leaf.new in hidden else "the step reads it"
            log.declined[f"write the rows of {leaf.path} after the loop"] = reason
    deferred = {loop.carry[i].old for i in writes}
    leaves = tuple(leaf for leaf in loop.leaves if leaf.old not in deferred)
    return loop.bind(args, leaves=leaves, outputs=loop.outputs._replace(writes=writes))


def _returning_from_carry(loop: Loop, hidden: set[Var]) -> Loop:
    """Make each `return_if` of such an array refer to the final carry.

    Otherwise the whole array would be stacked at every step, as the returned value.
    """
    returns = list(loop.outputs.returns)
    for (number, i), source in loop.exits.returned.items():
        value = returns[number].value
        if value is not None and hidden.isdisjoint(
            [value.leaves[i], loop.carry[source.position].new]
        ):
            leaves = [*value.leaves[:i], source, *value.leaves[i + 1 :]]
            returns[number] = returns[number]._replace(value=value._replace(leaves=leaves))
    return replace(loop, outputs=loop.outputs._replace(returns=returns))
