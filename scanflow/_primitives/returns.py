"""Passing a `return_if` inside a loop on to the `early_return` function around the loop."""

from collections.abc import Sequence

import jax.numpy as jnp

from scanflow._ir.flat import flatten
from scanflow._ir.graph import Var
from scanflow._ir.trees import extend_to, map_leaves, where, zeros_of
from scanflow._loop.loop import FromCarry
from scanflow._loop.run import Evaluated
from scanflow._trace import masks
from scanflow._trace.frame import Exit
from scanflow._trace.writes import write_rows
from scanflow._types import Array


def first_return(exit: Exit, evaluated: Evaluated, carry: Sequence[Array]) -> Exit:
    """Reduce a step's `return_if` over time, to one exit for the whole loop.

    Each element takes the return at one step at most. The result has that step's value and code.
    """
    taken, code = map_leaves(evaluated.series, (exit.taken, exit.code), Var)
    when = jnp.argmax(taken, 0) if len(taken) else None

    def at_that_step(leaf: Var | FromCarry) -> Array:
        if isinstance(leaf, FromCarry):
            array, writes = carry[leaf.position], map_leaves(evaluated.series, leaf.writes, Var)
            return array if writes is None else write_rows(array, writes)
        if when is None:
            return zeros_of(leaf)
        if when.size == 1:
            is_fixed = leaf in evaluated.fixed
            return evaluated.fixed[leaf] if is_fixed else evaluated.series(leaf)[when.reshape(())]
        if leaf.shape and masks.for_leaf(when, leaf.shape) is None:
            raise ValueError(
                f"sf.return_if: a value of shape {leaf.shape} lacks the leading axes of the "
                f"element-wise predicate, of shape {when.shape}. {masks.AMBIGUOUS_REMEDY}"
            )
        index = masks.leading_part(when)[None]
        series = extend_to(evaluated.series(leaf), index.ndim)
        return jnp.take_along_axis(series, extend_to(index, series.ndim), 0)[0]

    value = exit.value
    if value is not None:
        value = flatten(
            value._replace(leaves=list(map(at_that_step, value.leaves))).tree(), "value"
        )
    codes = where(taken, extend_to(code, taken.ndim), 0)
    return exit._replace(taken=taken.any(0), code=codes.sum(0, dtype="int32"), value=value)
