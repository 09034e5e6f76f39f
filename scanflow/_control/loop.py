"""The loop behind `scan`, `while_loop` and `map`: trace, rewrite, run, publish."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from scanflow._compat import jax_internals
from scanflow._control.promotion import promotions
from scanflow._control.report import report
from scanflow._control.returns import first_return
from scanflow._control.step import Body, trace_loop
from scanflow._ir.graph import Var
from scanflow._ir.trees import extend_to, map_leaves, where
from scanflow._loop import Loop
from scanflow._marginal import find_chains
from scanflow._marginal.chain import Chain, Stacks
from scanflow._packing import Packed, offer, pack
from scanflow._passes.carry import defer_writes, unfreeze
from scanflow._passes.constants import solve_constants
from scanflow._sites.no_value import NoValue, is_valueless
from scanflow._sites.record import Axis, Site, stack_site
from scanflow._strategies.plan import Plan, Strategy, plan_loop
from scanflow._strategies.run import Results, run_loop
from scanflow._strategies.unbounded import run_until_exit, stacks_nothing
from scanflow._tracing.frame import Context, Retrace, in_loop
from scanflow._tracing.region import Outcome, conclude
from scanflow._tracing.writes import write_rows
from scanflow._types import Array, Mask, PyTree


class Status(NamedTuple):
    """How a loop went. `B` is the shape of its predicates, `()` if they are scalars.

    Attributes:
        active: Booleans of shape `(T, *B)`: the steps that ran to their end.
        steps: How many those are, `active.sum(0)`.
        code: Integers of shape `B`: the code of the exit taken, or 0 if there was none.
    """

    active: jax.Array
    steps: jax.Array
    code: jax.Array


class Options(NamedTuple):
    name: str | None = None
    strategy: Strategy = "auto"
    wants_active: bool = False  # it is as long as the loop, so it is made only on request


class Ended(NamedTuple):
    carry: PyTree
    ys: PyTree
    status: Status
    running: Mask | None  # the elements that never left; None if none could


def run(context: Context, body: Body, options: Options) -> Ended:
    traced, found, spent = _trace(context, body)
    # Outside `jit` every value is concrete, and one program for all the work compiles fastest.
    is_auto, is_repeated = options.strategy == "auto", jax_internals.is_staging()

    def compute() -> Outcome[Ended]:
        chains = list(map(copy, found))  # they keep what they compute, which ends with this trace
        loop, packed = (
            pack(context, traced, chains) if is_auto and is_repeated else (traced, Packed.none())
        )
        loop = _without_chains(context, defer_writes(loop), chains)
        if is_auto and stacks_nothing(loop) and not in_loop():
            _report(context, body, traced, [], lambda: ["step by step, until the exit"])
            return Outcome(_until_exit(context, body, loop, options), [], [])
        loop = unfreeze(loop) if is_auto else loop
        loop = solve_constants(loop) if is_auto and is_repeated else loop

        plan = plan_loop(loop, options.strategy)
        stacks = _stack(context, loop, chains, run_loop(loop, plan), options.name)
        if is_auto:
            offer(context, traced, chains, stacks)

        sites = [packed.applied(site) for site in stacks.sites if site is not None]
        _report(context, body, traced, sites, lambda: [*_paths(chains, plan), *packed.descriptions])
        carry = body.init._replace(leaves=[stacks.finals[leaf.old] for leaf in loop.carry]).tree()
        ended = _ended(context, carry, traced, stacks, options)
        return Outcome(ended, sites, stacks.returns)

    return conclude(context, compute, [spent])


def _trace(context: Context, body: Body) -> tuple[Loop, list[Chain], NoValue | None]:
    # Each pass but the last disproves an assumption about the step, and those are finite.
    while True:
        loop, spent = trace_loop(context, body)
        with suppress(Retrace):
            return loop, find_chains(context, loop), spent


def _without_chains(context: Context, loop: Loop, chains: Sequence[Chain]) -> Loop:
    """The rest of the loop, with its series in the order of the steps."""
    loop = loop.reversed() if context.reverse else loop
    for chain in chains:
        loop = chain.detach(loop)
    return loop


def _paths(chains: Sequence[Chain], plan: Plan) -> list[str]:
    paths = [text for chain in chains if (text := chain.describe())]
    return [*paths, f"otherwise {plan.describe()}" if paths else plan.describe()]


def _report(
    context: Context, body: Body, traced: Loop, sites: list[Site], paths: Callable[[], list[str]]
) -> None:
    changes = promotions(body.init, [leaf.old for leaf in traced.carry])
    report(context, [body.step], sites, lambda: "; ".join(paths()), changes)


def _ended(
    context: Context, carry: PyTree, traced: Loop, stacks: Stacks, options: Options
) -> Ended:
    steps, code = (x.sum(0, dtype="int32") for x in (stacks.active, stacks.code))
    ended = Ended(
        carry,
        stacks.ys.tree(),
        Status(stacks.active if options.wants_active else steps, steps, code),
        None if traced.running is None else stacks.finals[traced.running],
    )
    return _keeping_provenance(context, ended, stacks)


def _until_exit(context: Context, body: Body, loop: Loop, options: Options) -> Ended:
    running = next(leaf for leaf in loop.leaves if leaf.old is loop.running)
    (*carry, still_running), steps, code = run_until_exit(
        replace(loop, carry=(*loop.carry, running))
    )
    active = steps
    if options.wants_active:
        count = jnp.arange(loop.length)[:: -1 if context.reverse else 1]
        active = extend_to(count, steps.ndim + 1) < steps
    status = Status(active, steps, code)
    return Ended(
        body.init._replace(leaves=carry).tree(), loop.outputs.ys.tree(), status, still_running
    )


def _stack(
    context: Context, loop: Loop, chains: Sequence[Chain], results: Results, name: str | None
) -> Stacks:
    """The results in the order of `xs`, with the chains put back."""
    first_site = next((x.info.name for x in loop.outputs.sites if x.info.is_sample), None)
    axis = Axis(name, context.kind == "map", context.reverse, first_site)

    def over_time(var: Var) -> Array:
        return results.series(var)[::-1] if context.reverse else results.series(var)

    ys, active, code, _, _, writes = map_leaves(
        over_time, loop.outputs._replace(sites=[], returns=[]), Var
    )
    finals = dict(results.carry)
    for i, written in writes.items():
        finals[loop.carry[i].old] = write_rows(finals[loop.carry[i].old], written)
    carry = [finals[leaf.old] for leaf in loop.carry]
    returns = [first_return(exit, results, carry) for exit in loop.outputs.returns]
    sites = [
        stack_site(site, axis, loop.length, over_time, results.fixed.get)
        for site in loop.outputs.sites
    ]
    stacks = Stacks(ys, active, code, list(sites), returns, dict(finals))
    for chain in reversed(chains):
        stacks = chain.finish(results, stacks)
    return stacks


def _keeping_provenance(context: Context, ended: Ended, stacks: Stacks) -> Ended:
    """`TraceEnum_ELBO` groups sites by what they read in a plain run. The last state is one
    variable for all of a loop's discrete sites, so whoever reads the carry must read them all."""
    if not context.mode.callers.tracks_provenance or is_valueless(ended):
        return ended
    values = [x.value.sum() for x in stacks.sites if x is not None and x.info.choices is not None]
    carry = map_leaves(lambda x: where(sum(values) == 0, x, x), ended.carry)
    return ended._replace(carry=carry) if values else ended
