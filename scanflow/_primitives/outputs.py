"""Merging the results of several branches or returns into one."""

from functools import reduce
from typing import Any, NamedTuple

import jax

from scanflow._compat.jax_internals import Aval
from scanflow._ir.flat import Flat, cast, common_type, describe
from scanflow._ir.trees import type_name, zeros_of
from scanflow._primitives.buffer import BUFFER_HINT, refuse_elementwise, with_common_capacity
from scanflow._sites.layers import first_where
from scanflow._trace import masks
from scanflow._types import Array, Mask


class Option(NamedTuple):
    """One branch or return: its name in errors, the mask of where it is taken, and its value."""

    label: str
    taken: Any
    value: Flat | None  # None stands for zeros


def describe_branching(taken: list[Mask]) -> str:
    """The line that `explain` shows for a primitive with these branch masks."""
    if any(mask.size > 1 for mask in taken):
        return "element-wise: every branch is evaluated, and each element takes its own"
    return "only the branch taken counts; the others are skipped wherever that saves time"


def check_structures(values: dict[str, Flat], primitive: str) -> None:
    """Raise unless all the results, which are keyed by label, have one pytree structure."""
    (first_label, first), *others = values.items()
    for label, other in others:
        if other.layout.structure != first.layout.structure:
            differing = sorted(set(first.layout.paths) ^ set(other.layout.paths))
            raise TypeError(
                f"{primitive}: every result must have one structure, but they differ at "
                f"{', '.join(differing) or 'the containers'}: {first_label} gives "
                f"{describe(first.layout.structure)} and {label} gives "
                f"{describe(other.layout.structure)}. Return the same containers from each. "
                f"{BUFFER_HINT}"
            )


def merge_outputs(options: list[Option], primitive: str) -> Any:
    """Select the value of the option that is taken, or of the first option where none is.

    The values must have passed `check_structures`. They are first broadcast and cast to a common
    type, as a carry is.
    """
    values = {option.label: option.value for option in options if option.value is not None}
    trees = with_common_capacity([value.tree() for value in values.values()])
    columns = list(zip(*map(jax.tree.leaves, trees), strict=True))
    if any(option.taken.size > 1 for option in options):
        differs = [any(x is not column[0] for x in column) for column in columns]
        refuse_elementwise(trees[0], differs, primitive)

    first = next(iter(values.values()))
    merged = []
    for i, (path, column) in enumerate(zip(first.layout.paths, columns, strict=True)):
        # Staging forgets that a value was a Python number, which adapts to any dtype.
        types = {
            label: value.layout.types[i].update(shape=leaf.shape)
            for (label, value), leaf in zip(values.items(), column, strict=True)
        }
        target = _common_type(types, path, primitive)
        leaves = dict(zip(values, column, strict=True))
        chosen: list = [leaves.get(option.label) for option in options]
        if all(leaf is chosen[0] for leaf in chosen):
            merged.append(chosen[0])
        else:
            chosen = [zeros_of(target) if leaf is None else cast(leaf, target) for leaf in chosen]
            merged.append(_select([option.taken for option in options], chosen, path, primitive))
    return jax.tree.unflatten(first.layout.structure, merged)


def _common_type(types: dict[str, Any], path: str, primitive: str) -> Aval:
    target = reduce(lambda a, b: a and common_type(a, b), types.values())
    if target is None:
        listing = " and ".join(f"{type_name(kind)} in {label}" for label, kind in types.items())
        raise TypeError(
            f"{primitive}: results must broadcast to one type, but {path} is {listing}. Give them "
            "one shape; for arrays of different lengths, return sf.Buffer.of(array)."
        )
    return target


def _select(taken: list[Mask], values: list[Array], path: str, primitive: str) -> Array:
    """Select one leaf by the masks `taken`, which line up with its leading axes."""
    shape = values[0].shape
    aligned: list = [masks.for_leaf(mask, shape) for mask in taken]
    if not shape:  # a scalar is the same for every element
        aligned = taken
    elif any(mask is None for mask in aligned):
        widest = max((mask.shape for mask in taken), key=len)
        raise ValueError(
            f"{primitive}: {path} has shape {shape}, whose leading axes are not those of the "
            f"element-wise predicate, of shape {widest}. {masks.AMBIGUOUS_REMEDY}"
        )
    return first_where(aligned, values)
