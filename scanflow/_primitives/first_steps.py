"""Support for a carry with parts that start as None and are filled in by the first steps.

A step may begin with `if previous is None: ...`, but a compiled loop needs a carry of one
structure. So the loop carries the final structure, with zeros for the missing parts, and a `switch`
on the step's number calls the user's step with None in the places not yet filled in.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp

from scanflow._ir.flat import flatten
from scanflow._primitives.cond import switch
from scanflow._primitives.promotion import Carry, fill_in, with_nones_of
from scanflow._primitives.step import Body
from scanflow._trace.frame import FRAMES, Context
from scanflow._types import PyTree

_MOST_FIRST_STEPS = 8


def with_first_steps(context: Context, body: Body) -> Body:
    """Wrap `body` with one branch for each structure that its carry goes through.

    The new carry is a pair of a counter, or None, and the user's carry. If the structure never
    changes, `body` itself is returned.
    """
    filled, skips = context.assumptions.filled_carries, context.assumptions.skips_first_steps
    if not filled:
        return body
    if len(filled) >= _MOST_FIRST_STEPS:
        raise TypeError(
            f"{context.primitive}: the carry must settle on one structure, but the step keeps "
            "filling in parts that are None. Start them from zeros."
        )
    *early, last = carries = [body.init.tree(), *filled]

    def at_stage(like: PyTree) -> Callable:
        @functools.wraps(body.step, updated=())
        def branch(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            new, y = body.step(with_nones_of(carry, like), x)
            if like is last:
                Carry(flatten(carry, "carry"), []).check_structure(
                    flatten(new, "carry"), FRAMES[-2]
                )
            return fill_in(new, carry), y

        return branch

    @functools.wraps(body.step, updated=())
    def step(carry: tuple, x: PyTree) -> tuple[PyTree, PyTree]:
        # A step skipped by `continue_if` fills nothing in, so then the carry counts complete steps.
        stage = carry[0] if skips else FRAMES[-1].count
        new, y = switch(stage, [at_stage(like) for like in carries], carry[1], x)
        return (jnp.minimum(stage + 1, len(early)) if skips else None, new), y

    init = flatten((0 if skips else None, fill_in(early[0], last)), "carry")
    until = body.until and (lambda carry: body.until(carry[1]))  # type: ignore[misc]
    return Body(step, init, body.xs, until)
