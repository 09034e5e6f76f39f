"""A carry with parts that start as None, which the first steps fill in."""

import functools
from collections.abc import Callable

import jax.numpy as jnp

from scanflow._ir.flat import flatten
from scanflow._primitives.cond import switch
from scanflow._primitives.promotion import Carry, cut_back, fill_in
from scanflow._primitives.step import Body
from scanflow._trace.frame import FRAMES, Context
from scanflow._types import PyTree

_MOST_FIRST_STEPS = 8


def with_first_steps(context: Context, body: Body) -> Body:
    """`body`, with a branch of its own for each of the structures that the carry goes through."""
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
            new, y = body.step(cut_back(carry, like), x)
            if like is last:
                Carry(flatten(carry, "carry"), []).check_structure(
                    flatten(new, "carry"), FRAMES[-2]
                )
            return fill_in(new, carry), y

        return branch

    @functools.wraps(body.step, updated=())
    def step(carry: tuple, x: PyTree) -> tuple[PyTree, PyTree]:
        # Only whole steps fill anything in, so with skips they have to be counted.
        stage = carry[0] if skips else FRAMES[-1].count
        new, y = switch(stage, [at_stage(like) for like in carries], carry[1], x)
        return (jnp.minimum(stage + 1, len(early)) if skips else None, new), y

    init = flatten((0 if skips else None, fill_in(early[0], last)), "carry")
    until = body.until and (lambda carry: body.until(carry[1]))  # type: ignore[misc]
    return Body(step, init, body.xs, until)
