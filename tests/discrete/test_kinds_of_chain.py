"""Each kind of model with discrete states, against the sum over all of its paths."""

from functools import partial

import numpy as np
import pytest
from support.brute_force import check_against_brute_force
from support.small_chains import PANEL, PARAMS, SERIES, Chain, hmm

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow_after(1)]

TWO_PARENTS = np.array([[[4.0, 1.0], [1.0, 2.0]], [[1.0, 6.0], [3.0, 2.0]]])


def reverse(m):
    hmm(m, reverse=True)


def sequential(m):
    hmm(m, strategy="sequential")


def independent_states(m):
    chain = Chain(m)
    m.scan(lambda _, y: (None, chain.step(1, y)[1]), None, SERIES)


def factorial(m):
    chain = Chain(m)
    three_states = chain.tilted([[5.0, 1.0, 1.0], [1.0, 2.0, 3.0], [2.0, 0.5, 4.0]])

    def step(carry, y):
        fast = chain.move(carry["fast"], "fast")
        slow = m.sample("slow", m.Categorical(three_states[carry["slow"]]))
        chain.emit(fast - 0.4 * slow, y)
        return {"fast": fast, "slow": slow}, None

    m.scan(step, {"fast": 0, "slow": 2}, SERIES[:3])


def coupled(m):
    chain = Chain(m, TWO_PARENTS)

    def step(carry, y):
        left = chain.move(carry, "left")
        right = chain.move((left, carry[1]), "right")
        chain.emit(0.7 * left + 0.5 * right, y)
        return (left, right), None

    m.scan(step, (0, 1), SERIES[:3])


def second_order(m, **options):
    chain = Chain(m, TWO_PARENTS)
    m.scan(lambda past, y: ((past[1], chain.step(past, y)[0]), None), (0, 1), SERIES, **options)


def second_order_with_history(m):
    second_order(m, history=2)


def third_order_in_one_array(m):
    chain = Chain(m)

    def step(past, y):
        state = chain.move(past[2])
        chain.emit(state - 0.3 * past[0], y)
        return m.np.concatenate([m.np.array([state]), past[:2]]), None

    m.scan(step, np.array([0, 1, 1]), np.append(SERIES, -0.6))


def carry_is_a_function_of_the_state(m):
    chain = Chain(m)

    def step(level, y):
        state = m.sample("z", m.Bernoulli(1 / (1 + m.np.exp(-level - chain.tilt))))
        chain.emit(state, y)
        return chain.gap * state - 0.5, None

    m.scan(step, 0.1, SERIES)


def transitions_follow_an_input(m):
    chain = Chain(m, TWO_PARENTS)
    m.scan(lambda z, row: chain.step((row[0], z), row[1]), 0, (np.array([1, 0, 0, 1]), SERIES))


def transitions_follow_the_observations(m):
    chain = Chain(m, TWO_PARENTS)

    def step(carry, y):
        previous, last_y = carry
        return (chain.step((1 * (last_y > 0.5), previous), y)[0], y), None

    m.scan(step, (0, 0.0), SERIES)


def support_starts_above_zero(m):
    chain = Chain(m)

    def step(previous, y):
        die = m.sample("die", m.DiscreteUniform(2, 4))
        chain.emit(0.5 * (die - previous) + chain.tilt, y)
        return die, None

    m.scan(step, 3, SERIES[:3])


def discrete_emissions(m):
    chain = Chain(m)

    def step(previous, symbol):
        state = chain.move(previous)
        m.sample("y", m.Bernoulli((0.2 + state * 0.8) / chain.gap), obs=symbol)
        return state, None

    m.scan(step, 0, np.array([1, 0, 0, 1]))


def outer_variable_used_inside(m):
    chain = Chain(m, TWO_PARENTS)
    regime = m.sample("regime", m.Bernoulli(0.35))

    def step(previous, y):
        state = chain.move((regime, previous))
        chain.emit(state + 0.3 * regime, y)
        return state, None

    m.scan(step, 0, SERIES)


def enumerated_sites_before_and_after(m, series):
    chain = Chain(m)
    last, _ = m.scan(chain.step, m.sample("start", m.Bernoulli(0.3)), series)
    chain.emit(chain.move(last, "next"), -0.7, "end")


def one_loop_starts_the_next(m):
    chain = Chain(m)

    def later_step(previous, y):
        state = chain.move(previous, "later")
        chain.emit(1 - state, y, "later_y")
        return state, None

    m.scan(later_step, m.scan(chain.step, 0, SERIES[:2])[0], SERIES[1:])


def masked_observations(m):
    chain = Chain(m)

    def step(previous, row):
        state = chain.move(previous)
        with m.mask(mask=row[0]):
            chain.emit(state, row[1])
        return state, None

    m.scan(step, 0, (np.array([True, False, True, False]), SERIES))


def mask_depends_on_the_state(m):
    chain = Chain(m)

    def step(previous, y):
        state = chain.move(previous)
        with m.mask(mask=state == 1):
            chain.emit(previous, y)
        return state, None

    m.scan(step, 0, SERIES)


def plate_in_the_step(m):
    chain = Chain(m)

    def step(previous, y):
        with m.plate("subjects", 3):
            return chain.step(previous, y)

    m.broadcast(lambda y: m.scan(step, 0, y)[0], PANEL)


def plate_around_the_loop(m):
    chain = Chain(m)
    with m.plate("subjects", 2):
        m.broadcast(lambda y: m.scan(chain.step, 0, y)[0], PANEL[:2])


def plate_with_a_class_per_subject(m):
    chain = Chain(m, TWO_PARENTS)

    def subject(series):
        kind = m.sample("kind", m.Bernoulli(0.6))
        last, _ = m.scan(lambda previous, y: chain.step((kind, previous), y), 0, series)
        chain.emit(last, series[0], "end")

    with m.plate("subjects", 2):
        m.broadcast(subject, PANEL[:2, :2])


def one_variable_shared_by_a_plate(m):
    chain = Chain(m, TWO_PARENTS)
    regime = m.sample("regime", m.Bernoulli(0.35))
    with m.plate("subjects", 2):
        m.broadcast(lambda y: m.scan(lambda z, y: chain.step((regime, z), y), 0, y)[0], PANEL[:2])


def one_chain_shared_by_a_plate(m):
    chain = Chain(m)

    def step(previous, row):
        state = chain.move(previous)
        with m.plate("sensors", 3):
            m.broadcast(partial(chain.emit, state), row)
        return state, None

    m.scan(step, 0, PANEL)


def mapped(m):
    chain = Chain(m)

    def subject(series):
        m.scan(chain.step, 0, series)

    m.map(subject, PANEL[:2])


@pytest.mark.parametrize(
    "model",
    [
        hmm,
        reverse,
        independent_states,
        factorial,
        coupled,
        second_order,
        third_order_in_one_array,
        carry_is_a_function_of_the_state,
        support_starts_above_zero,
        one_loop_starts_the_next,
        plate_in_the_step,
        plate_with_a_class_per_subject,
        one_variable_shared_by_a_plate,
        one_chain_shared_by_a_plate,
        mapped,
    ],
)
def test_matches_the_sum_over_paths(model):
    check_against_brute_force(model, PARAMS)


@pytest.mark.parametrize(
    "model",
    [
        sequential,
        second_order_with_history,
        transitions_follow_an_input,
        transitions_follow_the_observations,
        discrete_emissions,
        masked_observations,
        mask_depends_on_the_state,
        outer_variable_used_inside,
        plate_around_the_loop,
    ],
)
def test_density_and_gradient_of_close_variants(model):
    check_against_brute_force(model, PARAMS, decode=False)


@pytest.mark.parametrize(
    "model", [factorial, second_order, transitions_follow_an_input, plate_in_the_step]
)
def test_contraction_of_logarithmic_depth(model, accelerator):
    check_against_brute_force(model, PARAMS, decode=False)


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 1, 2, 4])
def test_enumerated_start_and_end_around_a_short_chain(length):
    check_against_brute_force(
        partial(enumerated_sites_before_and_after, series=SERIES[:length]), PARAMS
    )


def test_chain_shorter_than_its_order():
    def model(m):
        chain = Chain(m, TWO_PARENTS)
        past, _ = m.scan(lambda c, y: ((c[1], chain.step(c, y)[0]), None), (1, 0), SERIES[:1])
        chain.emit(past[0] - past[1], 0.3, "end")

    check_against_brute_force(model, PARAMS, decode=False)


def test_continuous_latents_beside_the_states():
    def model(m):
        chain = Chain(m)

        def step(carry, y):
            state = chain.move(carry[0])
            drift = m.sample("drift", m.Normal(0.6 * carry[1] + state, 0.5 + state))
            chain.emit(state + drift, y)
            return (state, drift), None

        m.scan(step, (0, 0.0), SERIES)

    check_against_brute_force(model, {**PARAMS, "drift": np.array([0.5, -0.3, 1.2, 0.1])})
