"""Passes that take work out of the carry."""

from dataclasses import replace

from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import leaves_of
from scanflow._loop import Loop
from scanflow._predication.guards import group_of


def defer_writes(loop: Loop) -> Loop:
    """An array that the loop only writes rows to is written once, afterwards."""
    hidden = loop.reached_by(loop.cuts)  # a chain takes care of the leaves that it enters
    loop = _returning_from_carry(loop, hidden)
    effects = [var for node in loop.program.effects for var in node.inputs]
    updates = [leaf.writes or leaf.new for leaf in loop.leaves]
    read = set(ancestry([*effects, *loop.wanted, *leaves_of((updates, loop.terms), Var)])[1])
    writes = {
        i: x.writes
        for i, x in enumerate(loop.carry)
        if x.writes and x.old not in read and x.new not in hidden
    }
    deferred = {loop.carry[i].old for i in writes}
    return replace(
        loop,
        leaves=tuple(leaf for leaf in loop.leaves if leaf.old not in deferred),
        outputs=loop.outputs._replace(writes=writes),
    )


def _returning_from_carry(loop: Loop, hidden: set[Var]) -> Loop:
    """A return that gives such an array would otherwise stack all of it, at every step."""
    returns = list(loop.outputs.returns)
    for (number, i), way in loop.returned.items():
        value = returns[number].value
        if value is not None and hidden.isdisjoint([value.leaves[i], loop.carry[way.position].new]):
            leaves = [*value.leaves[:i], way, *value.leaves[i + 1 :]]
            returns[number] = returns[number]._replace(value=value._replace(leaves=leaves))
    return replace(loop, outputs=loop.outputs._replace(returns=returns))


def unfreeze(loop: Loop) -> Loop:
    """Let leaves run on past a scalar exit, each beside a record of its value there.

    No live step can tell, and a harmless update makes no trouble in a dead one. Without the
    freezing, a counter or a shift register that decides the exit needs no loop.
    """
    if loop.must_follow_exits:
        return loop
    # The support of a dead latent shows in its draws, which must not depend on the strategy.
    kept = [(site.support, site.scale) for site in loop.outputs.sites if site.info.is_latent]
    shown = set(ancestry(leaves_of(kept, Var))[1])
    leaves, records = [], {}
    for leaf in loop.leaves:
        others = [other.new for other in loop.leaves if other is not leaf]
        if (
            leaf.record is None
            or leaf.unfrozen is None
            or group_of(leaf.unfrozen.node)
            or leaf.old in shown
            or leaf.old not in ancestry([*others, *loop.wanted])[1]
        ):
            leaves.append(leaf)
        else:
            records[leaf.old] = leaf.record
            leaves += [leaf._replace(new=leaf.unfrozen, freezes=False), leaf.record]
    carry = tuple(records.get(leaf.old, leaf) for leaf in loop.carry)
    return replace(loop, carry=carry, leaves=tuple(leaves))
