"""Checks that a loop's discrete sites can be summed out, and the errors raised if they cannot."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from scanflow._chains.chain import quoted
from scanflow._chains.discrete.states import MOST_STATES, MOST_SWITCHES
from scanflow._compat.numpyro_internals import funsor_axis_name
from scanflow._goal import InferenceMode
from scanflow._ir import carried
from scanflow._ir.analysis import value_inputs
from scanflow._ir.graph import Graph, Var, ancestry
from scanflow._ir.independence import MIXED, Independence, agrees, members
from scanflow._ir.traits import Trait
from scanflow._ir.trees import fits, leaves_of
from scanflow._loop.loop import Leaf
from scanflow._sites.record import Site
from scanflow._types import Shape

MOST_TABLE_ENTRIES = 2**29
_GIBBS = "sample the discrete sites with DiscreteHMCGibbs."


def too_large(primitive: str, what: str, size: int, limit: int = MOST_STATES) -> ValueError:
    return ValueError(
        f"{primitive}: {what} has {size} joint values, and at most {limit} can be summed out. Use "
        f"fewer states or a lower order, give independent states a loop each, or {_GIBBS}"
    )


def too_many_switches(primitive: str, names: Sequence[str]) -> ValueError:
    return ValueError(
        f"{primitive}: the carry that follows from {quoted(names)} turns on more than "
        f"{MOST_SWITCHES} conditions that are known only at run time, and every combination of "
        "them must be tried. Join them into fewer, or let them set the site's probabilities."
    )


def too_many_states(
    primitive: str,
    graph: Graph,
    leaves: Sequence[Leaf],
    found: Sequence[int],
    choices: dict[Var, np.ndarray],
    elements: int,
) -> ValueError:
    """The error for a search that found too many states.

    `found` counts the distinct values that each leaf took. If a leaf accumulates, like a counter,
    the error names it. Otherwise it reports an estimate of the number of states.
    """
    pairs = zip(found, leaves, strict=True)
    growing = [(count, leaf.path) for count, leaf in pairs if _accumulates(graph, leaf, leaves)]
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
    return carried.upstream([(x.old, x.new) for x in leaves], [x.new for x in start])


def _accumulates(graph: Graph, leaf: Leaf, leaves: Sequence[Leaf]) -> bool:
    """Whether a leaf feeds on its own past and computes new values, rather than only copying."""
    if leaf.old not in sources_through_time([leaf], leaves):
        return False
    dependent = graph.descendants(other.old for other in leaves)
    nodes, _ = ancestry(
        [leaf.new], (), lambda n: n.inputs[1:] if n.name == "select_n" else value_inputs(n)
    )
    return any(
        node.outputs[0] in dependent
        and node.name not in ("convert_element_type", "stop_gradient")
        and not (node.has(Trait.MOVES) or node.has(Trait.PASSES_ON))
        for node in nodes
        if node.name != "select_n"
        or any(var in graph.descendants([leaf.old]) for var in node.inputs[1:])
    )


def check_independent(
    graph: Graph,
    choices: Mapping[str, Var],
    state: Sequence[Leaf],
    terms: Iterable[tuple[Site, Var]],
) -> None:
    """Raise unless each member of a summed-out site's plates provably reads only its own value."""
    densities = [density for _, density in terms]
    for name, choice in choices.items():
        if choice.size == 1:
            continue
        proof, own = Independence(), members(choice.shape)
        facts = proof.settle(graph, {choice: own}, [(leaf.old, leaf.new) for leaf in state])
        found = proof.run(graph, facts, densities)
        is_mixed = any(np.any(facts.get(leaf.old) == MIXED) for leaf in state)
        are_own = (x is None or (fits(own.shape, x.shape) and agrees(x, own)) for x in found)
        if is_mixed or not all(are_own):
            where = f" (in `{proof.culprit.name}`)" if proof.culprit else ""
            raise ValueError(
                f"site '{name}' is summed out for each element of its plate separately, but the "
                f"step combines the elements{where}, or indexes them in a way that it cannot "
                "follow. Let each element read only its own state, with any index into the plate "
                f"a NumPy array; or use sf.map; or {_GIBBS}"
            )


def check_one_scale(sites: Sequence[Site]) -> None:
    """Raise unless all the sites have the same constant scale, as `TraceEnum_ELBO` requires."""
    scales = {repr(site.scale or 1.0) for site in sites}
    if len(scales) > 1 or any(leaves_of(site.scale, Var) for site in sites):
        raise ValueError(
            "TraceEnum_ELBO needs one scale, a Python number, for all the sites of a sum, but "
            f"{quoted([site.spec.name for site in sites])} have several or an array. Put them all "
            "under the same `scale` and subsampled plates."
        )


def check_outer_variables(
    site: str, batch_shape: Shape, plates: frozenset[int], mode: InferenceMode
) -> None:
    """Raise if a density depends on an outer enumerated variable that is in extra plates.

    `plates` are those of the chain. The loop sums its log densities over all other plates, which is
    wrong if the members of such a plate each have their own variable that funsor has yet to sum
    out.
    """
    trace = mode.summing_trace.trace if mode.summing_trace else {}
    for dim in range(-len(batch_shape), -mode.plate_rank):
        name = funsor_axis_name(dim) if batch_shape[dim] > 1 and trace else None
        frames = trace[name]["cond_indep_stack"] if name in trace else ()
        if {x.dim for x in frames if x.size > 1} - plates:
            raise ValueError(
                f"site '{site}' ties the elements of the enumerated '{name}' to a state that they "
                "all share, so they cannot be summed one by one. Put both in the same plates, or "
                f"{_GIBBS}"
            )
