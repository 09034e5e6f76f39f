"""Dependencies between values across the steps of a loop.

`Updates` pairs the value of each leaf of the carry before a step with its value after the step.
"""

from collections.abc import Container, Iterable, Sequence

from scanflow._ir.graph import Graph, Var, ancestry

Updates = Sequence[tuple[Var, Var]]


def upstream(updates: Updates, targets: Iterable[Var], known: Container[Var] = ()) -> set[Var]:
    """The inputs, at this step or any earlier one, from which `targets` are computed."""
    sources = set(ancestry(targets, known)[1])
    while True:
        news = [new for old, new in updates if old in sources]
        earlier = ancestry(news, known)[1]
        if sources.issuperset(earlier):
            return sources
        sources.update(earlier)


def downstream(
    graph: Graph, updates: Updates, sources: Iterable[Var], known: Container[Var] = ()
) -> set[Var]:
    """The values that `sources` reach, at this step or any later one."""
    reached = graph.descendants(sources, known)
    while olds := [old for old, new in updates if new in reached and old not in reached]:
        reached = graph.descendants([*reached, *olds], known)
    return reached
