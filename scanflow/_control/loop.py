"""The loop behind `scan`, `while_loop` and `map`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanflow._control.promotion import stage_promoted
from scanflow._control.step import Outputs, TracedStep, trace_step
from scanflow._loops.plan import must_follow_exits, plan_loop
from scanflow._loops.run import run_loop
from scanflow._loops.step import Leaf, Step
from scanflow._regions import masks
from scanflow._regions.frame import Context, Exit
from scanflow._regions.proxies import tail_needs_key
from scanflow._regions.region import Staged, deliver
from scanflow._regions.values import Flat, flatten
from scanflow._regions.writes import write_rows
from scanflow._sites.record import stack_site
from scanflow._staging.graph import Var, ancestry
from scanflow._staging.trees import extend_to, is_float, leaves_of, map_leaves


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


class Finished(NamedTuple):
    carry: Any
    ys: Any
    status: Status
    running: Any  # the elements that never left; None if none could


def run(
    context: Context,
    f: Callable,
    init: Flat,
    xs: Flat,
    until: Callable | None = None,
    strategy: str = "auto",
) -> Finished:
    staged = stage_promoted(
        context, init, lambda frame, carry: trace_step(frame, carry, f, xs, until)
    )
    traced: TracedStep = staged.result
    _check_undrawn_tails(staged)
    length = context.length or 0

    def in_order(series: Any) -> Any:
        return series[::-1] if context.reverse else series

    # An array that the loop only writes rows to is written once, afterwards.
    deferred = _write_only_leaves(staged)
    writes = {i: traced.carry[i].writes for i in deferred}
    outputs = leaves_of((traced.outputs, writes), Var)
    series = {var: in_order(jnp.asarray(values)) for var, values in staged.series.items()}
    step = _build_step(staged, init.layout.paths, deferred, length, series, outputs)
    results = run_loop(step, plan_loop(step, strategy))

    stacked = dict(zip(outputs, results.stacked, strict=True))
    fixed = dict(zip(outputs, results.fixed, strict=True))

    def over_time(var: Var) -> Any:
        if stacked[var] is None:
            return jnp.broadcast_to(fixed[var], (length, *var.shape))
        return in_order(stacked[var])

    finals = {leaf.old: value for leaf, value in zip(step.leaves, results.carry, strict=True)}
    carry = [finals[leaf.old] for leaf in traced.carry]
    for i, rows in map_leaves(over_time, writes, Var).items():
        carry[i] = write_rows(carry[i], rows)
    done: Outputs = map_leaves(over_time, traced.outputs._replace(sites=[]), Var)
    sites = [stack_site(site, length, over_time, fixed.get) for site in traced.outputs.sites]
    deliver(sites, map(_first_return, done.returns))
    status = Status(done.active, done.active.sum(0, dtype="int32"), done.code.sum(0, dtype="int32"))
    running = None if traced.running is None else finals[traced.running.old]
    return Finished(init._replace(leaves=carry).tree(), done.ys.tree(), status, running)


def _build_step(
    staged: Staged,
    paths: list[str],
    deferred: list[int],
    length: int,
    series: dict,
    outputs: list[Var],
) -> Step:
    traced: TracedStep = staged.result
    leaves = {
        old: Leaf(
            path, old, old if i in deferred else new, jnp.asarray(staged.inputs[old]), freezes
        )
        for i, (path, (old, new, _)) in enumerate(zip(paths, traced.carry, strict=True))
        for freezes in [traced.running is not None and not traced.skips]
    }
    following = {}
    if traced.running is not None:
        following[traced.running.old] = traced.running.new
    if traced.entered is not None and must_follow_exits(staged.program.graph):
        following[traced.entered.old] = traced.entered.new
    for old, init in staged.inputs.items():
        if old not in leaves:
            leaves[old] = Leaf("the exit", old, following.get(old, old), jnp.asarray(init))
    running = None if traced.running is None else leaves[traced.running.old]
    return Step(staged.program, length, list(leaves.values()), series, outputs, running)


def _write_only_leaves(staged: Staged) -> list[int]:
    traced: TracedStep = staged.result
    effects = [var for node in staged.program.effects for var in node.inputs]
    candidates = [i for i, leaf in enumerate(traced.carry) if leaf.writes is not None]
    others = [leaf.writes or leaf.new for leaf in traced.carry]
    read = set(ancestry([*effects, *leaves_of((others, traced.outputs, traced.running), Var)])[1])
    return [i for i in candidates if traced.carry[i].old not in read]


def _check_undrawn_tails(staged: Staged) -> None:
    traced: TracedStep = staged.result
    for name, tail in traced.undrawn:
        sites = [site for site in traced.outputs.sites if site.info.name != name]
        # In a float output the tail shows as NaN; anywhere else it would pass unnoticed.
        visible = [] if is_float(tail) else [traced.outputs.ys, [site.value for site in sites]]
        readers = (traced.carry, traced.running, [site.log_prob for site in sites], visible)
        if tail in ancestry(leaves_of(readers, Var))[1]:
            raise tail_needs_key(name)


def _first_return(exit: Exit) -> Exit:
    """A return that each element takes at one step at most, without its time axis."""
    when = jnp.argmax(exit.taken, 0) if len(exit.taken) else None

    def at_that_step(series: Any) -> Any:
        if when is None:
            return jnp.zeros(series.shape[1:], series.dtype)
        if when.size == 1:
            return series[when.reshape(())]
        index = masks.leading_part(when)[None]
        if series.ndim > 1 and masks.for_leaf(when, series.shape[1:]) is None:
            raise ValueError(
                f"sf.return_if: a value of shape {series.shape[1:]} lacks the leading axes of the "
                f"element-wise predicate, of shape {when.shape}. {masks.AMBIGUOUS_REMEDY}"
            )
        series = extend_to(series, index.ndim)
        return jnp.take_along_axis(series, extend_to(index, series.ndim), 0)[0]

    codes = jnp.where(exit.taken, extend_to(exit.code, exit.taken.ndim), 0)
    value = map_leaves(at_that_step, exit.value)
    if value is not None:
        value = flatten(value.tree(), "value")
    return exit._replace(taken=exit.taken.any(0), code=codes.sum(0, dtype="int32"), value=value)
