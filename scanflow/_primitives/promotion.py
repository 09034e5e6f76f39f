"""Promoting a carry to the narrowest shape and dtype that the step preserves.

This is a fixed-point iteration. The step is traced with the types of `init`. If it returns a wider
type, say `float32[3]` for an `int32` scalar, it is traced again from that, until nothing changes.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from scanflow._compat.jax_internals import Aval, is_tracer
from scanflow._ir.flat import Flat, cast, common_type, describe
from scanflow._ir.trees import is_explicitly_sharded, type_name
from scanflow._primitives.buffer import BUFFER_HINT
from scanflow._trace.assumptions import Retrace
from scanflow._trace.frame import Frame
from scanflow._types import Array, Tensor


def _is_none(node: object) -> bool:
    return node is None


def fill_in(tree: object, other: object) -> object:
    """`tree`, with the parts of `other` in the places where it has None."""
    return jax.tree.map(lambda x, y: y if x is None else x, tree, other, is_leaf=_is_none)


def with_nones_of(tree: object, like: object) -> object:
    """`tree`, with None in the places where `like` has it."""
    return jax.tree.map(lambda x, y: None if x is None else y, like, tree, is_leaf=_is_none)


def _fills_in(before: Flat, after: Flat) -> bool:
    """Whether `after` has the structure of `before` with some of its Nones filled in."""
    try:
        filled = fill_in(before.tree(), after.tree())
    except ValueError:
        return False
    return jax.tree.structure(filled) == after.layout.structure


def _cast_initial(value: Array, to: Aval) -> Tensor:
    """Cast a leaf of `init`. A concrete one stays concrete, so a chain can see its first state."""
    if is_tracer(value) or is_explicitly_sharded(to) or type_name(value) == type_name(to):
        return cast(value, to)
    return np.broadcast_to(np.asarray(value).astype(to.dtype), to.shape)


class Carry(NamedTuple):
    """The user's `init`, and the types that the current trace assumes for its leaves."""

    init: Flat
    types: list[Any]

    def inputs(self, frame: Frame) -> Flat:
        """Make a graph input for each leaf, starting from `init` cast to the assumed type."""
        with frame.context.outside():
            values = list(map(_cast_initial, self.init.leaves, self.types))
        return self.init._replace(leaves=list(map(frame.new_input, self.types, values)))

    def check_structure(self, new: Flat, frame: Frame) -> None:
        """Raise if the step changes the carry's structure, or retrace if it only fills in Nones."""
        before, after, primitive = self.init.layout, new.layout, frame.context.primitive
        if before.structure != after.structure:
            if frame.context.kind == "loop" and _fills_in(self.init, new):
                zeros = new._replace(leaves=[np.zeros(x.shape, x.dtype) for x in after.types])
                assumptions = frame.context.assumptions
                assumptions.filled_carries.append(zeros.tree())
                assumptions.skips_first_steps = frame.unskipped is not None
                assumptions.forget_carry()
                raise Retrace(assumptions)
            differing = sorted(set(before.paths) ^ set(after.paths)) or ["carry"]
            raise TypeError(
                f"{primitive}: the new carry must have the structure of `init`, but it changes at "
                f"{', '.join(differing)}, from {describe(before.structure)} to "
                f"{describe(after.structure)}. Return the same containers. {BUFFER_HINT}"
            )

    def conform(self, leaves: list[Array], types: list[Any], frame: Frame) -> list[Array]:
        """Cast the new carry to the assumed types, or raise `Retrace` if those must be widened."""
        wider: list = list(map(common_type, self.types, types))
        for path, old, new, both in zip(
            self.init.layout.paths, self.types, types, wider, strict=True
        ):
            if both is None:
                raise TypeError(
                    f"{frame.context.primitive}: {path} must keep its type or broadcast to one, "
                    f"but the step takes {type_name(old)} to {type_name(new)}. Start it at its "
                    f"final shape. {BUFFER_HINT}"
                )
        before, after = (
            [(type_name(x), is_explicitly_sharded(x)) for x in own] for own in (self.types, wider)
        )
        if before == after:
            return list(map(cast, leaves, self.types))
        assumptions = frame.context.assumptions
        assumptions.promotions.append(wider)
        assumptions.site_shapes = frame.site_shapes | assumptions.site_shapes
        # Each trace widens at least one leaf, and a leaf that settles widens only a few times.
        if len(assumptions.promotions) < 2 * len(leaves) + 4:
            raise Retrace(assumptions)
        raise TypeError(
            f"{frame.context.primitive}: the carry must settle on one shape, but it keeps growing "
            f"({_changes(self.init, wider)}, and on). Return it at the shape it came in. "
            + BUFFER_HINT
        )

    def check_site_shapes(self, frame: Frame) -> None:
        """Raise if promoting the carry has changed the shape of a site, and so the model."""
        before = frame.context.assumptions.site_shapes
        for name, shape in frame.site_shapes.items():
            if before.get(name, shape) != shape:
                raise ValueError(
                    f"{frame.context.primitive}: promoting the carry "
                    f"({_changes(self.init, self.types)}) would change the shape of site '{name}' "
                    f"from {before[name]} to {shape}, which is another model. Give `init` the "
                    "shape that you mean."
                )


def promotions(init: Flat, types: list[Any]) -> list[str]:
    """Describe, in words, each leaf whose type in `types` differs from its type in `init`."""
    before, after = map(type_name, init.layout.types), map(type_name, types)
    names = zip(init.layout.paths, before, after, strict=True)
    return [f"{path} from {old} to {new}" for path, old, new in names if old != new]


def _changes(init: Flat, types: list[Any]) -> str:
    return "; ".join(promotions(init, types))
