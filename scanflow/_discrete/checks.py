"""The loops whose discrete states cannot be summed out, each refused with its reason."""

import math
from collections.abc import Sequence

import numpy as np

from scanflow._discrete.states import MOST_STATES
from scanflow._loops.step import Leaf
from scanflow._staging import moves
from scanflow._staging.graph import Graph, Node, Var, ancestry
from scanflow._staging.guards import passes_value_on, value_inputs

MOST_TABLE_ENTRIES = 2**29
_GIBBS = "sample the discrete sites with DiscreteHMCGibbs."


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def too_large(primitive: str, what: str, size: int, limit: int = MOST_STATES) -> ValueError:
    return ValueError(
        f"{primitive}: {what} has {size} joint values, and at most {limit} can be summed out. Use "
        f"fewer states or a lower order, give independent chains a loop each, or {_GIBBS}"
    )


def too_many_states(
    primitive: str,
    graph: Graph,
    leaves: Sequence[Leaf],
    found: Sequence[int],
    choices: dict[Var, np.ndarray],
    elements: int,
) -> ValueError:
    """Why the search for states did not end. `found` counts the values that each leaf took."""
    growing = [
        (n, leaf.path)
        for n, leaf in zip(found, leaves, strict=True)
        if _accumulates(graph, leaf, leaves)
    ]
    if growing:
        return ValueError(
            f"{primitive}: {max(growing)[1]} accumulates the summed-out states, like a counter, a "
            f"recurrence or a buffer, so it takes more than the {MOST_STATES} values that can be "
            f"summed over. Carry the recent states themselves, cap it, or {_GIBBS}"
        )
    size = 1
    for leaf in leaves:
        upstream = sources_through_time([leaf], leaves)
        values = math.prod(len(values) for var, values in choices.items() if var in upstream)
        size *= values ** max(leaf.old.size // elements, 1)
    return too_large(primitive, f"the state ({', '.join(leaf.path for leaf in leaves)})", size)


def sources_through_time(start: Sequence[Leaf], leaves: Sequence[Leaf]) -> set[Var]:
    """The inputs, at this step or any earlier one, on which the leaves `start` depend."""
    sources: set[Var] = set()
    for _ in leaves:  # a pass reaches at least one more leaf, or changes nothing
        news = [leaf.new for leaf in leaves if leaf in start or leaf.old in sources]
        sources = set(ancestry(news)[1])
    return sources


def _accumulates(graph: Graph, leaf: Leaf, leaves: Sequence[Leaf]) -> bool:
    if leaf.old not in sources_through_time([leaf], leaves):
        return False
    dependent = graph.descendants(other.old for other in leaves)
    nodes, _ = ancestry(
        [leaf.new], (), lambda n: n.inputs[1:] if n.name == "select_n" else value_inputs(n)
    )
    copies = moves.MOVES | {"convert_element_type"}
    return any(
        node.outputs[0] in dependent and node.name not in copies and not passes_value_on(node)
        for node in nodes
        if node.name != "select_n"
        or any(var in graph.descendants([leaf.old]) for var in node.inputs[1:])
    )


def check_independent(
    graph: Graph, name: str, choice: Var, leaves: Sequence[Leaf], readers: list[Var]
) -> None:
    """Raise if the step visibly mixes the elements of a plate of the summed-out site `name`."""
    olds = [leaf.old for leaf in leaves if choice in sources_through_time([leaf], leaves)]
    reached = {choice, *olds}

    def inputs_of(node: Node) -> list[Var]:
        return [] if node.name == "reduce_or" else value_inputs(node)  # "is anything live?"

    for node in ancestry(readers, (), inputs_of)[0]:
        operands = [var for var in inputs_of(node) if var in reached]
        if not operands:
            continue
        reached.update(node.outputs)
        for size in set(choice.shape) - {1}:
            if any(_mixes(node, var, size) for var in operands):
                raise ValueError(
                    f"site '{name}' is summed out for each element of its plate separately, but "
                    f"the step combines the elements (in `{node.name}`). Let each element read "
                    f"only its own state, or {_GIBBS}"
                )


def _mixes(node: Node, operand: Var, size: int) -> bool:
    if len(node.outputs) == 1 and node.outputs[0].size % size:
        return True
    params = node.eqn.params
    if node.name == "dot_general":
        axes = params["dimension_numbers"][0][node.inputs.index(operand)]
    elif node.name == "rev":
        axes = params["dimensions"]
    elif node.name.startswith("cum") or node.name == "sort":
        axes = [params.get("axis", params.get("dimension"))]
    else:
        return False
    return operand.shape.count(size) == 1 and operand.shape.index(size) in axes
