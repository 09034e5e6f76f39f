"""Finding the least type of carry that a step preserves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from scanflow._buffer import BUFFER_HINT
from scanflow._regions.frame import Context, Frame
from scanflow._regions.region import Staged, stage_body
from scanflow._regions.values import Flat, cast, common_type, describe
from scanflow._staging.trees import type_name


class _Widened(Exception):
    """Abandons a trace of the step whose carry turned out too narrow."""

    def __init__(self, types: list[Any], site_shapes: dict[str, tuple]) -> None:
        self.types, self.site_shapes = types, site_shapes


class Carry(NamedTuple):
    """The carry that one trace of a step starts from."""

    init: Flat
    types: list[Any]

    def inputs(self, frame: Frame) -> Flat:
        # A concrete `init` stays concrete, which lets a hidden chain recognise it as a state.
        with frame.context.outside(), jax.ensure_compile_time_eval():
            values = list(map(cast, self.init.leaves, self.types))
        return self.init._replace(leaves=list(map(frame.new_input, self.types, values)))

    def check_structure(self, new: Flat, primitive: str) -> None:
        before, after = self.init.layout, new.layout
        if before.structure != after.structure:
            differing = sorted(set(before.paths) ^ set(after.paths)) or ["carry"]
            raise TypeError(
                f"{primitive}: the new carry must have the structure of `init`, but it changes at "
                f"{', '.join(differing)}, from {describe(before.structure)} to "
                f"{describe(after.structure)}. Return the same containers, and start from zeros "
                f"in place of None. {BUFFER_HINT}"
            )

    def conform(self, leaves: list[Any], types: list[Any], frame: Frame) -> list[Any]:
        """A step's new carry as these types. If they cannot hold it, the step is traced anew."""
        wider = list(map(common_type, self.types, types))
        for path, old, new, both in zip(
            self.init.layout.paths, self.types, types, wider, strict=True
        ):
            if both is None:
                raise TypeError(
                    f"{frame.context.primitive}: {path} must keep its type or broadcast to one, "
                    f"but the step takes {type_name(old)} to {type_name(new)}. Start it at its "
                    f"final shape. {BUFFER_HINT}"
                )
        if list(map(type_name, wider)) != list(map(type_name, self.types)):
            raise _Widened(wider, frame.site_shapes)
        return list(map(cast, leaves, self.types))


def stage_promoted(context: Context, init: Flat, body: Callable[[Frame, Carry], Any]) -> Staged:
    """Trace `body` until `Carry.conform` finds that it preserves its carry."""
    carry = Carry(init, init.layout.types)
    first_shapes: dict[str, tuple] = {}

    def checked(frame: Frame) -> Any:
        result = body(frame, carry)
        for name, shape in frame.site_shapes.items():
            if first_shapes.get(name, shape) != shape:
                raise ValueError(
                    f"{context.primitive}: promoting the carry ({_changes(init, carry.types)}) "
                    f"would change the shape of site '{name}' from {first_shapes[name]} to "
                    f"{shape}, which is another model. Give `init` the shape that you mean."
                )
        return result

    # A wider type spreads by at least one leaf a pass, and a leaf can widen in a few ways only.
    for _ in range(2 * len(init.leaves) + 4):
        try:
            return stage_body(context, checked)
        except _Widened as widened:
            carry = Carry(init, widened.types)
            first_shapes = widened.site_shapes | first_shapes
    raise TypeError(
        f"{context.primitive}: the carry must settle on one shape, but it keeps growing "
        f"({_changes(init, carry.types)}, and on). Return it at the shape it came in. {BUFFER_HINT}"
    )


def promotions(init: Flat, types: list[Any]) -> list[str]:
    before, after = map(type_name, init.layout.types), map(type_name, types)
    names = zip(init.layout.paths, before, after, strict=True)
    return [f"{path} from {old} to {new}" for path, old, new in names if old != new]


def _changes(init: Flat, types: list[Any]) -> str:
    return "; ".join(promotions(init, types))
