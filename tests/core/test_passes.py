"""What each optimisation does to the traced program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.jaxprs import count, loop_lengths, program

import scanflow as sf
from scanflow._tuning import Tuning, tuned

pytestmark = pytest.mark.usefixtures("processor")
BLOCK, GROWTH = Tuning().first_block, Tuning().block_growth


def recurrence(state, x):
    sf.break_if(state > x)
    return jnp.tanh(state + x), state


def test_rows_that_nothing_reads_are_written_afterwards():
    def step(carry, x):
        return (carry[0].append(x), carry[1].append(x + carry[1].data.sum())), None

    init = sf.Buffer.empty(39, 0.0), sf.Buffer.empty(41, 0.0)
    found = program(lambda xs: sf.scan(step, init, xs), np.ones(4))
    scatters = [(eqn, around) for eqn, around in found if eqn.primitive.name == "scatter"]
    is_inside = {x.outvars[0].aval.shape: "scan" in y for x, y in scatters}
    assert is_inside == {(39,): False, (41,): True}


@pytest.mark.parametrize(("stop", "steps"), [(3, 4), (498, 499), (499, 1000)])
def test_data_that_fix_an_early_exit_shorten_the_loop(stop, steps):
    def last(weight):
        def step(state, t):
            sf.break_if(t == stop)
            return jnp.tanh(weight * state + 1), state

        return sf.scan(step, 0.0, np.arange(1000))[0]

    found = program(last, 1.0)
    assert loop_lengths(found) == [steps] and not count(found, "cond")


@pytest.mark.parametrize(
    ("length", "blocks"), [(2 * BLOCK, 1), (2 * BLOCK + 1, 2), (2 * BLOCK * GROWTH + 1, 3)]
)
def test_blocks_grow_with_the_length(length, blocks):
    def lengths(**options):
        found = program(lambda x: sf.scan(recurrence, x, np.ones(length), **options), 0.0)
        return loop_lengths(found)

    assert len(lengths()) == blocks and lengths() == sorted(lengths()) and sum(lengths()) == length
    assert lengths(strategy="sequential") == [length]


@pytest.mark.parametrize(
    ("work", "path"),
    [
        (lambda x: lax.fori_loop(0, x.astype(int), lambda _, v: v + 1, x), "holds a while loop"),
        (
            lambda x: lax.cond(
                x > 0, lambda: (jnp.full((99, 99), x) @ jnp.eye(99)).sum(), lambda: x
            ),
            "holds a costly lax.cond",
        ),
        (lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x), "all at once"),
        (lambda x: jax.random.poisson(jax.random.key(0), x), "all at once"),
        (lambda x: jnp.full(2**25, x).sum(), "too much memory"),
    ],
)
def test_which_steps_must_run_in_order(work, path):
    assert path in str(sf.explain(lambda: sf.scan(lambda _, x: (None, work(x)), None, np.ones(4))))


@pytest.mark.parametrize(
    ("length", "output", "is_open"),
    [(2 * BLOCK + 1, False, True), (2 * BLOCK, False, False), (2 * BLOCK + 1, True, False)],
)
def test_a_long_loop_without_outputs_runs_until_its_exit(length, output, is_open):
    def step(state, _):
        return recurrence(state, 0.5) if output else (recurrence(state, 0.5)[0], None)

    found = program(lambda x: sf.scan(step, x, length=length), 0.0)
    assert (count(found, "while"), bool(loop_lengths(found))) == (is_open, not is_open)


def test_later_blocks_stand_behind_a_branch_and_a_large_one_stores_nothing():
    found = program(lambda x: sf.scan(recurrence, x, np.ones(60_000)), 0.0)
    first, small, _, large = [inside for eqn, inside in found if eqn.primitive.name == "scan"]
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
