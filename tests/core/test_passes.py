"""Each pass and each plan, on a traced `Loop`. Turning an optimisation off fails one of these."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import scanflow as sf
from scanflow._ir.flat import flatten
from scanflow._loop.passes import defer_writes, unfreeze
from scanflow._loop.plan import plan_loop
from scanflow._loop.static import solve_constants
from scanflow._loop.unbounded import stacks_nothing
from scanflow._primitives import loop as loop_module
from scanflow._primitives.step import Body, trace_loop
from scanflow._trace.frame import Context
from scanflow._tuning import tuned


def traced(step, init, xs=None, length=None):
    context = Context("sf.scan", "loop", length or len(xs))
    return trace_loop(context, Body(step, flatten(init, "carry"), flatten(xs, "xs")))[0]


def looped(loop):
    stages = plan_loop(loop, "auto").stages
    return [leaf.path for stage in stages if stage.closed_form is None for leaf in stage.leaves]


def recurrence(state, x):
    sf.break_if(state > x)
    return jnp.tanh(state + x), state


def test_a_loop_prints_what_it_holds():
    text = repr(traced(recurrence, 0.0, np.ones(7, "float32")))
    assert "7 steps" in text and "carry: float32[], the exit: bool[]" in text


def test_rows_that_nothing_reads_are_written_afterwards():
    def step(carry, x):
        return (carry[0].append(x), carry[1].append(carry[1].data.sum())), None

    loop = defer_writes(traced(step, (sf.Buffer.empty(9, 0.0),) * 2, np.ones(4)))
    assert [leaf.path for leaf in loop.leaves if leaf.old.shape] == ["carry[1].data"]


def test_a_counter_that_decides_the_exit_runs_on_and_needs_no_loop():
    def step(count, limit):
        sf.break_if(count >= limit)
        return count + 1, None

    loop = traced(step, 0, np.ones(4, int))
    assert looped(loop) and not looped(unfreeze(loop))


@pytest.mark.parametrize(("stop", "blocks"), [(3, [(0, 4)]), (900, [(0, 1000)])])
def test_data_that_fix_the_exit_leave_no_run_time_blocks(stop, blocks):
    def plan(weight):
        def step(state, t):
            sf.break_if(t == stop)
            return jnp.tanh(weight * state + 1), state

        loop = solve_constants(traced(step, 0.0, np.arange(1000)))
        assert [leaf.path for leaf in loop.leaves] == ["carry"]
        assert plan_loop(loop, "auto").blocks == blocks

    jax.eval_shape(plan, 1.0)


@pytest.mark.parametrize(("length", "count"), [(384, 1), (385, 2), (3073, 3)])
def test_blocks_grow_with_the_length(length, count):
    loop = traced(recurrence, 0.0, np.ones(length))
    assert len(plan_loop(loop, "auto").blocks) == count
    assert len(plan_loop(loop, "sequential").blocks) == 1


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda x: lax.fori_loop(0, x.astype(int), lambda _, v: v + 1, x), "while loop"),
        (
            lambda x: lax.cond(
                x > 0, lambda: (jnp.full((99, 99), x) @ jnp.eye(99)).sum(), lambda: x
            ),
            "costly",
        ),
        (lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x), None),
        (lambda x: jax.random.poisson(jax.random.key(0), x), None),
        (lambda x: jnp.full(2**25, x).cumsum().sum(), "memory"),
    ],
)
def test_which_steps_must_run_in_order(work, reason):
    found = plan_loop(traced(lambda _, x: (None, work(x)), None, np.ones(4)), "auto")
    assert (
        (found.sequential_because is None) if reason is None else reason in found.sequential_because
    )


@pytest.mark.parametrize(
    ("length", "output", "expected"), [(385, False, True), (384, False, False), (385, True, False)]
)
def test_a_long_loop_without_outputs_runs_until_its_exit(length, output, expected):
    def step(state, _):
        return recurrence(state, 0.5) if output else (recurrence(state, 0.5)[0], None)

    assert stacks_nothing(traced(step, 0.0, length=length)) == expected


def appending(buffer, x):
    return buffer.append(jnp.sin(x * buffer.length)), None


def counting(count, limit):
    sf.break_if(count >= limit)
    return count + 1, count


def until_data(state, t):
    sf.break_if(t == 3)
    return jnp.tanh(state), state


@pytest.mark.parametrize(
    ("name", "off", "function"),
    [
        (
            "defer_writes",
            lambda loop: loop,
            lambda x: sf.scan(appending, sf.Buffer.empty(9, 0.0), x),
        ),
        ("unfreeze", lambda loop: loop, lambda x: sf.scan(counting, 0, x)),
        ("solve_constants", lambda loop: loop, lambda x: sf.scan(until_data, x, np.arange(9))),
        (
            "stacks_nothing",
            lambda _: False,
            lambda x: sf.while_loop(jnp.any, jnp.sin, x, max_steps=999),
        ),
    ],
)
def test_scan_applies_each_pass(name, off, function, monkeypatch):
    released = str(jax.make_jaxpr(lambda x: function(x))(np.ones(4)))
    monkeypatch.setattr(loop_module, name, off)
    assert str(jax.make_jaxpr(lambda x: function(x))(np.ones(4))) != released


def equations(jaxpr, inside=()):
    for eqn in jaxpr.eqns:
        yield eqn, inside
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner, (*inside, eqn.primitive.name))


def program(fn, *args):
    return list(equations(jax.make_jaxpr(fn)(*args).jaxpr))


def test_later_blocks_stand_behind_a_branch_and_a_large_one_stores_nothing():
    found = program(lambda x: sf.scan(recurrence, x, np.ones(20_000)), 0.0)
    first, small, large = [inside for eqn, inside in found if eqn.primitive.name == "scan"]
    assert (first, small, large[0]) == ((), ("cond",), "cond")
    assert large[1] in ("checkpoint", "remat2")


@pytest.mark.parametrize(("lengths", "is_gated"), [([2, 5], False), ([2, 4], True)])
def test_a_panel_needs_no_gates_if_some_member_is_live_at_every_step(lengths, is_gated):
    def total(rate):
        def step(_, t):
            sf.break_if(t >= np.array(lengths))
            return None, jnp.exp(rate * t * np.ones(2))

        return sf.scan(step, None, np.arange(5))[1].sum()

    assert ("gate" in {eqn.primitive.name for eqn, _ in program(total, 0.5)}) == is_gated
    expected = sum(t * np.exp(0.5 * t) for length in lengths for t in range(length))
    np.testing.assert_allclose(jax.grad(total)(0.5), expected, rtol=1e-5)


def test_work_that_the_recurrence_does_not_affect_is_done_outside_it():
    found = program(
        lambda xs: sf.scan(lambda c, x: (jnp.tanh(c + jnp.exp(x)), jnp.sin(c)), 0.0, xs), np.ones(9)
    )
    inside = {eqn.primitive.name for eqn, inside in found if "scan" in inside}
    assert "tanh" in inside and not inside & {"exp", "sin"}


@pytest.mark.parametrize("by_state", [False, True])
def test_a_step_never_touches_all_of_a_vector_that_it_indexes(by_state):
    def total(b):
        def step(state, t):
            sf.break_if(state > 9)
            return jnp.tanh(state + b[t + by_state * (state > 0)]), state

        return sf.scan(step, 0.0, np.arange(50))[1].sum()

    found = program(jax.grad(total), jnp.ones(777))
    selects = [
        eqn
        for eqn, inside in found
        if eqn.primitive.name in ("select_n", "gate") and "scan" in inside
    ]
    assert selects and all(eqn.outvars[0].aval.shape != (777,) for eqn in selects)


@pytest.mark.parametrize(("threshold", "branches"), [(0, True), (10**9, False)])
def test_dead_work_in_a_step_is_skipped_only_if_it_is_costly(threshold, branches):
    with tuned(worth_a_branch=threshold):
        found = program(lambda x: sf.scan(recurrence, x, np.ones(9)), 0.0)
    assert any(eqn.primitive.name == "cond" for eqn, _ in found) == branches


def test_a_branch_in_a_step_with_an_exit_leaves_it_vectorised():
    def step(_, x):
        sf.break_if(x < 0)
        return None, sf.cond(x > 1, jnp.sin, jnp.cos, x)

    assert "path: all at once" in str(sf.explain(lambda: sf.scan(step, None, np.ones(3))))
