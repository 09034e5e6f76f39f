"""Where the elements of an element-wise mask lie in the values of a step or a branch.

The results say where they must lie: on the leading axes of a leaf, and on the last batch axes of a
site. Following those axes back through the graph shows which operations treat each element by
itself, and finds a square leaf that has its elements on the wrong axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

from scanflow._ir.axes import follow
from scanflow._ir.graph import Graph, Node, Var
from scanflow._ir.narrowing import Demand
from scanflow._predication.guards import group_of
from scanflow._types import Shape, Traced


class LinedUp(NamedTuple):
    """A result that counts element by element."""

    value: Traced
    offset: int | None  # its axis for the mask's first; None if all of it counts for any element
    mask_shape: Shape
    path: str | None = None  # of a leaf, whose shape alone says where its elements are
    old: Traced = None  # the same leaf before the step
    gaps: int | None = None  # the path condition of a site's gaps, if those make the mask

    def suits(self, mask_shape: Shape) -> bool:
        """Masks differ in rank only where NumPyro enumerates along some of their axes."""
        return self.offset is None or len(self.mask_shape) == len(mask_shape)

    def demand(self, axis: int) -> Demand:
        """The part of it that belongs to one index along an axis of the mask."""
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
