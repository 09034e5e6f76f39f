"""Exits, skips and branches around discrete states, against the sum over all paths."""

from functools import partial

import numpy as np
import pytest
from support.brute_force import check_against_brute_force
from support.small_chains import PANEL, PARAMS, SERIES, Chain

pytestmark = pytest.mark.usefixtures("float64")

RAGGED = np.where([[1, 1, 1], [1, 0, 0], [1, 1, 0]], PANEL, np.nan)
GAPPY = np.where([[0, 1, 1], [1, 0, 1], [0, 0, 0]], PANEL, np.nan)


def panel(m, leave, data, through):
    """Subjects who leave, for a step or for good, where their data are missing."""
    chain = Chain(m)

    def step(previous, y):
        getattr(m, leave)(m.np.isnan(y))
        return chain.step(previous, y)

    def subject(series):
        last, _ = m.scan(step, m.np.zeros(series.shape[1:], int), series)
        chain.emit(last, 0.4, "end")

    if through == "map":
        m.map(subject, data)
    else:
        with m.plate("subjects", len(data)):
            m.broadcast(subject, data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leave", "data", "through"),
    [("break_if", RAGGED, "plate"), ("continue_if", GAPPY, "map")],
    ids=["ragged", "gaps"],
)
def test_ragged_lengths_late_entry_and_gaps(leave, data, through):
    check_against_brute_force(partial(panel, leave=leave, data=data, through=through), PARAMS)


def state_moves_through_a_gap(m):
    chain = Chain(m)

    def step(previous, y):
        state = chain.move(previous)
        m.cond(m.np.isnan(y), lambda: None, lambda: chain.emit(state, y))
        return state, None

    m.scan(step, 0, np.array([0.9, np.nan, np.nan, 1.7]))


def state_exits(m, leave="break_if"):
    chain = Chain(m, [[3.0, 1.0, 1.0], [2.0, 5.0, 1.5], [1.0, 1.0, 1.0]])

    def step(previous, y):
        state = chain.move(previous)
        getattr(m, leave)(state == 2)
        chain.emit(state, y)
        return state, None

    last, _ = m.scan(step, 0, SERIES)
    chain.emit(last, -0.2, "end")


def state_skips_and_the_old_one_is_kept(m):
    state_exits(m, "continue_if")


def until_sees_the_state(m):
    m.scan(Chain(m).step, 0, SERIES, until=lambda state: state == 1)


def while_loop_on_the_state(m):
    chain = Chain(m)
    last = m.while_loop(lambda z: z == 0, lambda z: chain.step(z, 0.3)[0], 0, max_steps=4)
    chain.emit(last, -0.2, "end")


def deaths_in_a_plate(m):
    chain = Chain(m)

    def step(_, y):
        alive = chain.move(1)
        m.break_if(alive == 0)
        chain.emit(1, y)
        return None, None

    with m.plate("animals", 3):
        m.broadcast(lambda series: m.scan(step, None, series)[0], PANEL)


def branch_keeps_the_old_state(m):
    chain = Chain(m)

    def step(previous, y):
        jumps = m.sample("jumps", m.Bernoulli(0.4))
        state = m.cond(jumps == 1, chain.move, lambda kept: kept, previous)
        chain.emit(state, y)
        return state, None

    m.scan(step, 0, SERIES)


def switch_on_the_state(m):
    chain = Chain(m, [[3.0, 1.0, 1.0], [2.0, 5.0, 1.5], [1.0, 2.0, 1.0]])
    emissions = [
        partial(chain.emit, 0),
        lambda y: chain.emit(1, -y, "mirrored"),
        lambda y: chain.emit(chain.tilt, y),
    ]

    def step(previous, y):
        state = chain.move(previous)
        m.switch(state, emissions, y)
        return state, None

    m.scan(step, 0, SERIES[:3])


def cond_outside_any_loop(m):
    chain = Chain(m)

    def refined():
        chain.emit(chain.move(1, "detail"), 0.8, "fine")
        return 0.5

    def plain():
        chain.emit(0, -0.1, "coarse")
        return -1.0

    chain.emit(m.cond(chain.move(0) == 1, refined, plain), 0.2)


def cond_on_a_plate_of_states(m):
    chain = Chain(m)

    def member(y):
        m.cond(
            chain.move(0) == 1, lambda: chain.emit(1, y, "high"), lambda: chain.emit(0, y, "low")
        )

    with m.plate("members", 4):
        m.broadcast(member, SERIES)


def cond_beside_an_unrelated_state(m):
    chain = Chain(m)
    chain.step(0, 0.6)
    m.cond(chain.gap > 1, lambda: chain.emit(1, 0.5, "wide"), lambda: chain.emit(0, 0.5, "narrow"))


def loop_in_an_enumerated_branch(m):
    chain = Chain(m)

    def hidden_chain():
        m.scan(chain.step, 0, SERIES[:3])

    m.cond(chain.move(1, "model") == 1, hidden_chain, lambda: chain.emit(0, 2.5, "noise"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "model",
    [
        state_moves_through_a_gap,
        state_exits,
        state_skips_and_the_old_one_is_kept,
        until_sees_the_state,
        while_loop_on_the_state,
        deaths_in_a_plate,
        branch_keeps_the_old_state,
        switch_on_the_state,
        cond_outside_any_loop,
        cond_on_a_plate_of_states,
        cond_beside_an_unrelated_state,
        loop_in_an_enumerated_branch,
    ],
)
def test_matches_the_sum_over_paths(model):
    check_against_brute_force(model, PARAMS)
