"""The loop behind `scan`, `while_loop` and `map`."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanflow._control.hidden import HiddenChain, decode_for_infer_discrete, pin_decoded_sites
from scanflow._control.promotion import promotions, stage_promoted
from scanflow._control.report import report
from scanflow._control.step import Carried, Outputs, TracedStep, trace_step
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
from scanflow._staging.guards import group_of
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
    def stage() -> Staged:
        return stage_promoted(
            context, init, lambda frame, carry: trace_step(frame, carry, f, xs, until)
        )

    def in_order(series: Any) -> Any:
        return series[::-1] if context.reverse else series

    staged = stage()
    if staged.result.choices and decode_for_infer_discrete(context):
        staged = stage()
    pin_decoded_sites(context)
    traced: TracedStep = staged.result
    _check_undrawn_tails(staged)
    length = context.length or 0

    # An array that the loop only writes rows to is written once, afterwards.
    writes = {i: traced.carry[i].writes for i in _write_only_leaves(staged)}
    records = _records_of_unfrozen(staged) if strategy == "auto" else {}
    leaves = _engine_leaves(staged, init.layout.paths, writes, records)
    hidden = HiddenChain(context, staged, leaves) if traced.choices else None
    leaves, rows = (hidden.leaves, hidden.rows) if hidden else (leaves, [])
    outputs = leaves_of((traced.outputs, writes, rows), Var)
    with jax.ensure_compile_time_eval():  # data stays concrete, so work on it alone is done once
        series = {var: in_order(jnp.asarray(values)) for var, values in staged.series.items()}
    running = [x for x in leaves if traced.running and x.old is traced.running.old is not x.new]
    step = Step(staged.program, length, leaves, series, outputs, *running)
    plan = plan_loop(step, strategy)
    results = run_loop(step, plan)

    def over_time(var: Var) -> Any:
        return in_order(results.series(var))

    done: Outputs = map_leaves(over_time, traced.outputs._replace(sites=[]), Var)
    sites = [
        stack_site(site, length, over_time, results.fixed.get) for site in traced.outputs.sites
    ]
    done, finals = done._replace(sites=sites), results.carry
    if hidden:
        done, finals = hidden.finish(done, finals, series | {v: results.series(v) for v in rows})
    carry = [finals[records.get(leaf.old, leaf).old] for leaf in traced.carry]
    for i, written in map_leaves(over_time, writes, Var).items():
        carry[i] = write_rows(carry[i], written)
    changes = promotions(init, [leaf.old for leaf in traced.carry])
    report(
        context, [f], sites, lambda: hidden.describe(plan) if hidden else plan.describe(), changes
    )
    deliver(done.sites, map(_first_return, done.returns))
    status = Status(done.active, done.active.sum(0, dtype="int32"), done.code.sum(0, dtype="int32"))
    still_running = None if traced.running is None else finals[traced.running.old]
    return Finished(init._replace(leaves=carry).tree(), done.ys.tree(), status, still_running)


def _engine_leaves(
    staged: Staged, paths: list[str], deferred: Container[int], records: dict[Var, Carried]
) -> list[Leaf]:
    """The user's carry, and then the step's other inputs, of which only the exit's change."""
    traced: TracedStep = staged.result
    freezes = traced.running is not None and not traced.skips
    names = {leaf.old: path for leaf, path in zip(traced.carry, paths, strict=True)}
    changing = [leaf for i, leaf in enumerate(traced.carry) if i not in deferred]
    if traced.running is not None:
        changing.append(traced.running)
    if (
        traced.entered is not None
        and must_follow_exits(staged.program.graph)
        and not traced.choices
    ):
        changing.append(traced.entered)
    news = {leaf.old: leaf.unfrozen if leaf.old in records else leaf.new for leaf in changing}
    news |= {record.old: record.new for record in records.values()}
    names |= {record.old: names[old] for old, record in records.items()}
    return [
        Leaf(
            names.get(old, "the exit"),
            old,
            news.get(old, old),
            init,
            freezes and old in names.keys() - records,
        )
        for old, init in staged.inputs.items()
    ]


def _records_of_unfrozen(staged: Staged) -> dict[Var, Carried]:
    """The leaves that need not freeze at a scalar exit, each with the record of its last value.

    No live step can tell, and a harmless update makes no trouble in a dead one. Without the
    freezing, a counter or a shift register that decides the exit needs no loop.
    """
    traced: TracedStep = staged.result
    if must_follow_exits(staged.program.graph):
        return {}
    records = {}
    for leaf in traced.carry:
        if leaf.record is not None and not group_of(leaf.unfrozen.node):
            others = [other.new for other in traced.carry if other is not leaf]
            if leaf.old in ancestry(leaves_of((others, traced.outputs, traced.running), Var))[1]:
                records[leaf.old] = leaf.record
    return records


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
        readers = (
            [leaf.new for leaf in traced.carry],
            traced.running,
            [site.log_prob for site in sites],
            visible,
        )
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
