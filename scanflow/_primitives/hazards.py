"""Warnings about steps that are valid, but most likely not what their author meant."""

from collections.abc import Sequence
from typing import NamedTuple

from numpyro import handlers

from scanflow._compat import jax_internals
from scanflow._compat.tracebacks import warn
from scanflow._ir.carried import upstream
from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import is_float, leaves_of
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._sites.record import notes_of
from scanflow._trace.frame import Frame, real_handlers
from scanflow._types import Array


class Drawn(NamedTuple):
    """A latent site of the step. `depth` is the number of exits that come before it."""

    name: str
    value: Array
    depth: int


def draws_and_skips(frame: Frame) -> tuple[list[Drawn], list[tuple[Array, int]]]:
    """Return the step's own latents, and the predicate and depth of each `continue_if`."""
    skips = [(exit.predicate, exit.depth) for exit in frame.exits if exit.kind == "continue"]
    draws = [
        Drawn(message["name"], message["value"], condition.depth)
        for message, _, condition in frame.sites
        if isinstance(message, dict) and message["type"] == "sample" and skips
        if not message["is_observed"] or notes_of(message).method is not None
    ]
    return draws, skips  # type: ignore[return-value]


def warn_of_dropped_states(
    loop: Loop, args: LoopArgs, draws: Sequence[Drawn], skips: Sequence[tuple[Var, int]]
) -> None:
    """Warn if a latent state is drawn and then discarded by a `continue_if` on the data.

    A skipped step keeps the old carry. Someone who skips a missing observation like this usually
    expects the state to move on all the same.
    """
    if not draws:
        return
    traces = [h.trace for h in real_handlers() if isinstance(h, handlers.trace)]
    sites = (site for trace in traces for site in trace.values() if site["type"] == "sample")
    outer = {id(site["value"]) for site in sites if not site["is_observed"]}
    given = {**loop.graph.constants, **args.init}
    latents = {
        var
        for var, value in given.items()
        if id(value) in outer or (jax_internals.is_tracer(value) and is_float(var))
    }
    latents |= set(leaves_of([draw.value for draw in draws], Var))
    carried, _ = ancestry([leaf.new for leaf in loop.carry])
    read = {var for node in carried for var in node.inputs} | {x.new for x in loop.carry}
    updates = [(leaf.old, leaf.unfrozen or leaf.new) for leaf in loop.carry]
    for predicate, depth in skips:
        if latents.isdisjoint(upstream(updates, [predicate], latents)):
            for draw in draws:
                if draw.depth <= depth and not read.isdisjoint(leaves_of(draw.value, Var)):
                    warn(
                        f"site '{draw.name}' is drawn before a sf.continue_if that the data "
                        "decide, so a skipped step throws the new state away and time stands "
                        "still. For a missing observation, use sf.observe and do not skip."
                    )
