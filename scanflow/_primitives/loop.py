"""The pipeline behind `scan`, `while_loop` and `map`.

1. Trace the step into a `Loop` (`trace_loop`), again if an assumption about it proves false, and
   find its chains (`find_chains`).
2. Rewrite it: take write-only arrays out of the carry (`defer_writes`), precompute what concrete
   data decide (`solve_static`), and drop the dead entries of a ragged panel (`compact`).
3. Run it without the chains' states (`run_around`), and let each chain correct the results
   (`Chain.finish`). A loop that stacks nothing may run as a while loop (`run_until_exit`).
4. Publish the stacked sites to the handlers, or to the enclosing primitive (`conclude`).

For T steps, an output or a site of shape S in one step has shape `(T, *S)` in the result.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanflow._chains.chain import Chain, Inputs, Stacks, run_around
from scanflow._chains.kinds import find_chains
from scanflow._compaction.compact import Shortcut, compact, offer
from scanflow._ir.graph import Var
from scanflow._ir.trees import extend_to, map_leaves, where
from scanflow._log import Log
from scanflow._loop.deferred_writes import defer_writes
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._loop.plan import Strategy
from scanflow._loop.run import Evaluated
from scanflow._loop.static import solve_static
from scanflow._loop.unbounded import can_run_until_exit, run_until_exit
from scanflow._loop.window import run_window
from scanflow._primitives.first_steps import with_first_steps
from scanflow._primitives.promotion import promotions
from scanflow._primitives.report import report
from scanflow._primitives.returns import first_return
from scanflow._primitives.step import Body, trace_loop
from scanflow._sites.placeholder import Placeholder, is_valueless
from scanflow._sites.record import Axis, Outside, Site, stack_site
from scanflow._trace.assumptions import retracing
from scanflow._trace.frame import Context, in_loop
from scanflow._trace.region import Outcome, conclude
from scanflow._trace.writes import write_rows
from scanflow._types import Mask, PyTree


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
    """The arguments of a loop primitive that affect how it is run and reported."""

    name: str | None = None
    strategy: Strategy = "auto"
    wants_active: bool = False  # `Status.active` has a row per step, so it is made on request


class Ended(NamedTuple):
    """The result of a loop. `status.active` is meaningful only with `Options.wants_active`."""

    carry: Any

    ys: PyTree
    status: Status
    running: Mask | None  # the elements that never exited; None if the loop has no exit
    skips: bool = False  # whether it has a `continue_if`


def run(context: Context, body: Body, options: Options) -> Ended:
    """Trace a loop, rewrite it, run it, and publish its sites."""

    def trace() -> tuple[Body, Loop, LoopArgs, list[Chain], Placeholder | None]:
        whole = with_first_steps(context, body)
        loop, args, used = trace_loop(context, whole)
        return whole, loop, args, find_chains(context, loop), used

    context.note_data(zip(body.xs.layout.paths, body.xs.leaves, strict=True))
    whole, loop, args, chains, used = retracing(context.assumptions, trace)

    def compute() -> Outcome[Ended]:
        context.log = Log()
        outcome = _evaluate(context, loop, args, chains, options)
        changes = promotions(whole.init, [leaf.old for leaf in loop.carry])
        report(context, [body.step], outcome.sites, changes)
        carry = whole.init._replace(leaves=outcome.result.carry).tree()
        if whole is not body:  # its carry also holds how many parts have been filled in
            carry = carry[1] if loop.length else body.init.tree()
        return outcome._replace(
            result=outcome.result._replace(carry=carry, skips=bool(loop.exits.skips))
        )

    return conclude(context, compute, [used])


def _evaluate(
    context: Context, traced: Loop, traced_args: LoopArgs, chains: Sequence[Chain], options: Options
) -> Outcome[Ended]:
    """Rewrite and run a traced loop. The carry in the result is a flat list of leaves."""
    log = context.log
    shortcuts: dict[str, Shortcut] = {}
    if context.window is not None:
        loop, args, inputs = traced, traced_args, list[Inputs]()
        evaluated = run_window(loop, args, context.window)
    else:
        loop, args = defer_writes(traced, traced_args, log)
        if options.strategy == "auto":
            if can_run_until_exit(loop, in_loop(), log):
                return Outcome(_until_exit(loop, args, options), [], [])
            if not context.is_eager:
                loop, args = solve_static(loop, args, log)
                loop, args, shortcuts = compact(context, loop, args, chains)
        loop, evaluated, inputs = run_around(context, loop, args, chains, options.strategy, log)
    stacks = _stack(context, loop, args, evaluated, options.name)
    for chain, own in zip(chains[::-1], inputs[::-1], strict=True):
        stacks = chain.finish(context, own, stacks)
    carry = [stacks.finals[leaf.old] for leaf in loop.carry]
    if options.strategy == "auto":
        offer(context, traced, traced_args, chains, [*stacks.ys.leaves, *carry])
    steps, code = (x.sum(0, dtype="int32") for x in (stacks.active, stacks.code))
    status = Status(stacks.active if options.wants_active else steps, steps, code)
    running = traced.exits.running and stacks.finals[traced.exits.running]
    ended = _keeping_provenance(context, Ended(carry, stacks.ys.tree(), status, running), stacks)
    sites = [shortcuts.get(x.spec.name, Shortcut()).applied(x) for x in stacks.sites if x]
    return Outcome(ended, sites, stacks.returns)


def _until_exit(loop: Loop, args: LoopArgs, options: Options) -> Ended:
    """Run the loop as a while loop, and rebuild its status from the number of steps."""
    last, steps, code = run_until_exit(loop, args)
    active = steps
    if options.wants_active:
        count = jnp.arange(loop.length)[:: -1 if loop.reverse else 1]
        active = extend_to(count, steps.ndim + 1) < steps
    carry = [jnp.asarray({**args.init, **last}[leaf.old]) for leaf in loop.carry]
    running = loop.exits.running and last[loop.exits.running]
    return Ended(carry, loop.outputs.ys.tree(), Status(active, steps, code), running)


def _stack(
    context: Context, loop: Loop, args: LoopArgs, evaluated: Evaluated, name: str | None
) -> Stacks:
    """Assemble the outputs, sites and final carry, which the chains have yet to correct."""
    first_site = next((x.spec.name for x in loop.outputs.sites if x.spec.is_sample), None)
    axis = Axis(name, context.kind == "map", loop.reverse, first_site)
    ys, active, code, _, _, writes = map_leaves(
        evaluated.series, loop.outputs._replace(sites=[], returns=[]), Var
    )
    finals = dict(evaluated.carry)
    for i, written in writes.items():
        finals[loop.carry[i].old] = write_rows(finals[loop.carry[i].old], written)
    carry = [finals[leaf.old] for leaf in loop.carry]
    returns = [first_return(exit, evaluated, carry) for exit in loop.outputs.returns]
    outside = itertools.chain(args.outside, itertools.repeat(Outside()))  # a chain may add outputs
    sites: list[Site | None] = [
        stack_site(
            site._replace(outside=own), axis, loop.length, evaluated.series, evaluated.fixed.get
        )
        for site, own in zip(loop.outputs.sites, outside, strict=False)
    ]
    return Stacks(ys, active, code, sites, returns, finals)


def _keeping_provenance(context: Context, ended: Ended, stacks: Stacks) -> Ended:
    """Make the final carry depend on every discrete site of the loop, without changing its value.

    `TraceEnum_ELBO` groups sites by provenance: the latents that they read in a plain run. The
    final state is one variable for all of a loop's discrete sites, so a site that reads the carry
    must be seen to read them all.
    """
    if not context.mode.callers.tracks_provenance or is_valueless(ended):
        return ended
    values = [x.value.sum() for x in stacks.sites if x is not None and x.spec.choices is not None]
    carry = map_leaves(lambda x: where(sum(values) == 0, x, x), ended.carry)
    return ended._replace(carry=carry) if values else ended
