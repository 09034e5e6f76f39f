"""Finding the axes on which the values of a body hold the elements of an element-wise mask.

For the body's results, convention fixes those axes: a mask lines up with the leading axes of a
carry or an output, and with the last batch axes of a sample site. Following the axes back through
the graph serves two purposes:

- It shows which operations treat each element separately, so that `nonfinite` can replace their
  dead elements.
- It catches a *square* leaf that is transposed. Under a mask of shape `(N,)`, a carry of shape `(N,
  N)` passes the check of shapes whichever of its axes holds the elements.
"""

from collections.abc import Sequence
from typing import NamedTuple

from scanflow._ir.axes import follow
from scanflow._ir.graph import Graph, Node, Var
from scanflow._ir.narrowing import Demand
from scanflow._predication.guards import group_of
from scanflow._types import Shape, Traced


class LinedUp(NamedTuple):
    """A result of a body that is masked element by element, and where the mask's axes lie in it.

    Attributes:
        offset: The axis of `value` that matches the mask's first axis. It is None if `value` lacks
            the mask's axes, so that all of it is needed while any element is live.
        path: The name of a leaf, whose axes were matched by shape alone. It is None for a sample
            site or a predicate, whose axes are certain.
        old: For a leaf of the carry, its value before the step.
        gaps: If the mask comes from a site's gaps, the `identity` of that path condition.
    """

    value: Traced
    offset: int | None
    mask_shape: Shape
    path: str | None = None
    old: Traced = None
    gaps: int | None = None

    def suits(self, mask_shape: Shape) -> bool:
        """Whether the axes of a mask of this shape correspond to those of the result's own mask.

        Masks differ in rank only where NumPyro enumerates along some of their axes.
        """
        return self.offset is None or len(self.mask_shape) == len(mask_shape)

    def demand(self, axis: int) -> Demand:
        """Return the `Demand` that names the axis of `value` that matches `axis` of the mask."""
        if self.offset is None or self.mask_shape[axis] == 1:
            return Demand(self.value, None)
        return Demand.of(self.value, self.offset + axis)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def locate_elements(graph: Graph, results: Sequence[LinedUp]) -> None:
    """Fill in `graph.elements`, for each element-wise path condition."""
    found: dict[tuple, dict[Node, list[int | None]]] = {}
    for node in graph.nodes:
        group = group_of(node)
        if group is None or not group.elementwise or group.identity in graph.elements:
            continue
        gaps = group.identity if any(x.gaps == group.identity for x in results) else None
        own, shape = [x for x in results if x.gaps == gaps], node.inputs[-1].shape
        if own and all(x.suits(shape) for x in own):
            for axis in _long_axes(shape):
                if (gaps, axis) not in found:
                    found[gaps, axis] = follow(graph, [x.demand(axis) for x in own]).operands
            graph.elements[group.identity] = {axis: found[gaps, axis] for axis in _long_axes(shape)}


def check_square_leaves(graph: Graph, results: Sequence[LinedUp], primitive: str) -> None:
    """Raise if a leaf with two axes of equal size has the mask's elements on the wrong one.

    The evidence is which of its axes shares data with the elements of the sites and the predicates.
    """

    def behind(demands: list[Demand]) -> set[tuple[Var, int]]:
        found = follow(graph, demands).demands
        return {(var, axis) for var, axes in found.items() for axis in axes if axis is not None}

    for leaf in results:
        if leaf.path is None or leaf.offset is None:
            continue
        shape, versions = leaf.value.shape, [leaf.value, leaf.old or leaf.value]
        for axis in _long_axes(leaf.mask_shape):
            own = leaf.offset + axis
            others = [i for i in range(leaf.offset, len(shape)) if i != own]
            others = [i for i in others if shape[i] == shape[own]]
            if not others:
                continue
            alike = (x for x in results if x.suits(leaf.mask_shape))
            certain = behind([x.demand(axis) for x in alike if x.path is None and x.gaps is None])
            shown = [
                i for i in [own, *others] if certain & behind([Demand(x, i) for x in versions])
            ]
            if shown and own not in shown:
                raise ValueError(
                    f"{primitive}: an element-wise predicate of shape {leaf.mask_shape} lines up "
                    f"with the leading axes of {leaf.path}, of shape {shape}, but the sites or the "
                    f"predicate have their elements on its axis {shown[0]}. Transpose it, or write "
                    "the model for one element and use sf.map."
                )
