"""Predicates with axes stop elements one by one; the oracle loops over each element alone."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from scipy.stats import norm
from support import unrolled
from support.agreement import assert_means_python
from support.runs import (
    assert_close,
    assert_trees_close,
    density,
    each_strategy,
    refused,
    simulate,
)
from support.toy_models import PANEL, XS, T

import scanflow as sf

TIMES = np.arange(T)
STOPS = np.array([2, 0, T, 4, 1])
RUNNING = TIMES[:, None] < STOPS


@pytest.mark.slow_after(1)
@each_strategy
@pytest.mark.parametrize(("width", "reverse"), [(T, False), (3, True)])
def test_each_element_is_its_own_loop(width, reverse, strategy):
    def subject(loops, stop, ys):
        def step(previous, row):
            t, y = row
            x = sample("x", dist.Normal(0.5 * previous))
            loops.break_if(t == stop)
            loops.continue_if(y > 1.5)
            spread = deterministic("spread", 1 + sample("excess", dist.Exponential(1 + x**2)))
            sample("y", dist.Normal(x, spread), obs=y)
            return x, None

        init = jnp.zeros(jnp.shape(stop))
        return loops.scan(step, init, (TIMES, ys), reverse=reverse, strategy=strategy)[0]

    stops, ys = STOPS[:width], PANEL[:, :width]
    assert_means_python(
        lambda loops: subject(loops, stops, ys),
        lambda: unrolled.one_element_at_a_time(lambda a: subject(unrolled, *a), (stops, ys.T)),
    )


def test_status_and_outputs_of_each_element():
    def step(total, x):
        sf.break_if(x < 0, code=3)
        sf.continue_if(x == 0)
        return total + x, total + x

    xs = np.array([[1, 1, 6, 1], [-1, 0, 1, 1], [1, 2, 1, 1]])
    total, totals, status = sf.scan(step, 0, xs, until=lambda c: 8 * (c > 5), with_status=True)
    assert total.tolist() == [1, 3, 6, 3]
    assert totals.tolist() == [[1, 1, 6, 1], [0, 0, 0, 2], [0, 3, 0, 3]]
    assert_trees_close(status, (totals != 0, np.array([1, 2, 1, 3]), np.array([3, 0, 8, 0])))


def test_a_scalar_exit_stops_the_elements_that_are_left():
    def step(count, t):
        sf.break_if(t == STOPS, code=1)
        sf.break_if(t == 3, code=2)
        return count + 1, None

    count, _, status = sf.scan(step, jnp.zeros(T, int), TIMES, with_status=True)
    assert count.tolist() == [2, 0, 3, 3, 1]
    assert status.code.tolist() == [1, 1, 2, 2, 1]


def test_others_can_read_a_frozen_carry():
    def step(wealth, t):
        sf.break_if(t == np.array([1, 9]))
        return wealth + wealth[::-1], None

    wealth, _ = sf.scan(step, np.array([1.0, 10.0]), np.arange(3))
    assert wealth.tolist() == [11.0, 11.0 + 11.0 + 11.0]


@pytest.mark.parametrize("stops", [STOPS, STOPS[:, None]], ids=["(N,)", "(N, 1)"])
def test_a_predicate_lines_up_with_the_leading_axes_of_square_leaves(stops):
    def step(carry, t):
        sf.break_if(t == stops)
        return (carry[0] + 1, carry[1] + 1), jnp.ones((T, T))

    (square, vector), ones = sf.scan(step, (jnp.zeros((T, T)), jnp.zeros(T)), TIMES)
    assert_close(vector, STOPS)
    assert_close(square, np.broadcast_to(STOPS[:, None], (T, T)))
    assert_close(ones, np.broadcast_to(RUNNING[..., None], (T, T, T)))


def as_batch(y):
    sample("y", dist.Normal(jnp.zeros((T, T))), obs=y)


def as_event(y):
    sample("y", dist.Normal(jnp.zeros((T, T))).to_event(1), obs=y)


def in_outer_plate(y):
    with plate("repeats", T, dim=-2):
        sample("y", dist.Normal(jnp.zeros(T)), obs=y.T)


@pytest.mark.parametrize(
    ("observe", "stops"), [(as_batch, STOPS[:, None]), (as_event, STOPS), (in_outer_plate, STOPS)]
)
def test_a_predicate_lines_up_with_sites_as_a_mask_does(observe, stops):
    ys = np.sin(np.arange(T**3)).reshape(T, T, T) * 2  # time, subject, measurement

    def step(_, row):
        sf.break_if(row[0] == stops)
        return None, observe(row[1])

    assert_close(density(lambda: sf.scan(step, None, (TIMES, ys))), norm.logpdf(ys[RUNNING]).sum())


def test_a_predicate_with_two_axes():
    stops = np.array([[0, 3, 5], [2, 1, 4]])

    def step(count, t):
        sf.break_if(t == stops)
        sample("y", dist.Normal(count), obs=jnp.ones((2, 3)))
        return count + 1, None

    run = simulate(lambda: sf.scan(step, jnp.zeros((2, 3)), TIMES, with_status=True))
    active = TIMES[:, None, None] < stops
    assert_trees_close(run.output, (stops, (active, stops, stops < T)))
    assert_close(run.log_probs["y"], active * norm.logpdf(1, TIMES[:, None, None]))


def test_shared_values_are_kept_while_any_element_runs():
    def step(carry, x):
        count, constant = carry
        sf.break_if(count == np.array([1, 3]))
        return (count + 1, constant), deterministic("shared", constant * x)

    run = simulate(lambda: sf.scan(step, (jnp.zeros(2), 2.0), XS))
    expected = np.where(TIMES < 3, 2 * XS, 0)
    assert_trees_close(run.output, ((np.array([1, 3]), 2.0), expected))
    assert_close(run.values["shared"], expected)
    assert_close(run.live["shared"], TIMES < 3)


@pytest.mark.parametrize("batch_shape", [(), (1,), (T, T), (3,)], ids=str)
@pytest.mark.parametrize("site_first", [False, True], ids=["after", "before"])
def test_a_site_without_the_predicates_axes_is_refused(batch_shape, site_first):
    def step(_, t):
        if site_first:
            sample("shock", dist.Normal(jnp.zeros(batch_shape)))
        sf.break_if(t == STOPS)
        if not site_first:
            sample("shock", dist.Normal(jnp.zeros(batch_shape)))
        return None, None

    with refused("shock"):
        simulate(lambda: sf.scan(step, None, TIMES))


@pytest.mark.parametrize("shape", [(), (3,), (3, T)], ids=str)
def test_a_changing_carry_leaf_without_the_predicates_axes_is_refused(shape):
    def step(carry, t):
        sf.break_if(t == STOPS)
        return {"clock": carry["clock"] + 1}, None

    with refused("clock"):
        sf.scan(step, {"clock": jnp.zeros(shape)}, TIMES)
