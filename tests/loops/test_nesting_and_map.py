"""Loops inside loops, each with its own exits, and `map`."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, param, plate, sample
from scipy.stats import norm
from support.agreement import assert_means_python, series_for
from support.runs import assert_close, density, each_strategy, simulate
from support.toy_models import PANEL, XS, T, ar1, ar1_joint, chain, non_centre_x

import scanflow as sf

STOPS = np.array([2, 0, T])


def days_of_hours(loops, hours=3, **options):
    def day(level, ys):
        level += sample("overnight", dist.HalfNormal())
        return ar1(loops, ys, init=level, **options)

    return loops.scan(day, 0.0, PANEL[:3, :hours], **options)


@pytest.mark.slow_after(1)
@each_strategy
@pytest.mark.parametrize("hours", [2, 3])
def test_two_levels(hours, strategy):
    run = assert_means_python(partial(days_of_hours, hours=hours, strategy=strategy))
    assert run.values["x"].shape == (3, hours)


def test_two_levels_in_reverse():
    assert_means_python(partial(days_of_hours, reverse=True))


def test_inner_loops_draw_afresh_in_every_outer_step():
    def outer(*_):
        return None, chain(sf, lambda _: dist.Normal(), 4)[1]

    assert len(np.unique(simulate(lambda: sf.scan(outer, None, length=4)).values["x"])) == 16


@pytest.mark.slow
def test_three_levels_each_with_its_own_exit():
    def program(loops):
        def nest(depth, level, budget):
            def step(level, t):
                shock = sample(f"shock{depth}", dist.LogNormal(0.1 * level, 0.5))
                if depth == 1:
                    loops.continue_if(t == budget)
                if depth < 2:
                    level = nest(depth + 1, level, t)
                loops.break_if(t == budget + 1)
                return deterministic(f"level{depth}", 0.5 * level + shock), None

            return loops.scan(step, level, np.arange(3))[0]

        return nest(0, 0.0, 0)

    assert assert_means_python(program).values["shock2"].shape == (3, 3, 3)


def test_an_inner_status_is_stacked_and_can_stop_the_outer_loop():
    def outer(_, stop_at):
        _, _, status = ar1(sf, stop_at=stop_at, name="inner", with_status=True)
        sf.break_if(status.code == 0)
        return None, status.steps

    run = simulate(lambda: sf.scan(outer, None, np.array([2, 1, 9, 3])))
    assert run.output[1].tolist() == [2, 1, 0, 0]
    assert run.values["inner_steps"].tolist() == [2, 1, T, 0]
    assert run.values["inner_code"].tolist() == [1, 1, 0, 0]
    assert_close(run.values["inner_active"], np.arange(T) < np.array([[2], [1], [T], [0]]))


def test_elementwise_exits_at_both_levels():
    days, hours = np.array([1, 3, 2]), np.array([3, 1, 2])
    ys = np.sin(np.arange(27)).reshape(3, 3, 3)

    def until(stops, inner):
        def step(_, row):
            sf.break_if(row[0] == stops)
            inner(row[1])
            return None, None

        return lambda rows: sf.scan(step, None, (np.arange(3), rows))

    loop = until(days, until(hours, lambda y: sample("y", dist.Normal(jnp.zeros(3)), obs=y)))
    day, hour = np.ogrid[:3, :3]
    live = (day[..., None] < days) & (hour[..., None] < hours)
    run = simulate(partial(loop, np.where(live, ys, np.nan)))
    assert_close(run.live["y"], live)
    assert_close(run.log_probs["y"], live * norm.logpdf(ys))


def test_a_plate_between_two_loops():
    def program(loops):
        def outer(level, _):
            with plate("series", 3):
                return chain(loops, dist.Normal, 3, init=level)

        return loops.scan(outer, jnp.zeros(3), length=3)

    assert_means_python(program)


def test_handlers_reach_through_both_levels():
    def program(loops):
        with handlers.do(data=series_for(loops, {"overnight": XS[:3] ** 2})):
            with handlers.reparam(config=non_centre_x):
                return days_of_hours(loops)

    assert assert_means_python(program).kinds["x"] == "deterministic"


def test_map_without_handlers_stacks_pytrees():
    result = sf.map(lambda row: {"scaled": row[0] * row[1], "none": None}, (XS, PANEL))
    assert result["none"] is None
    assert_close(result["scaled"], XS[:, None] * PANEL)


def test_map_gives_sites_a_leading_axis_and_params_none():
    def program(loops):
        def subject(x):
            weights = sample("weights", dist.Dirichlet(jnp.ones(T) * param("prior", 2.0)))
            sample("y", dist.Normal(weights @ XS), obs=x)
            return deterministic("first", weights[0])

        return loops.map(subject, XS)

    run = assert_means_python(program)
    assert run.values["prior"].shape == ()
    assert len(np.unique(run.output)) == T


@each_strategy
def test_map_over_subjects_with_scalar_exits(strategy):
    def program(loops):
        def subject(row):
            stop_at, ys = row
            start = sample("start", dist.Normal())
            return ar1(loops, ys, init=start, stop_at=stop_at, strategy=strategy)[0]

        return loops.map(subject, (STOPS, PANEL[:3]))

    assert assert_means_python(program).values["x"].shape == (3, T)


def test_map_inside_a_step_that_exits():
    def program(loops):
        def step(levels, t):
            loops.break_if(t == 2)
            levels = loops.map(lambda level: sample("x", dist.Gamma(2.0, 1 + level)), levels)
            return levels, levels

        return loops.scan(step, jnp.ones(3), np.arange(3))

    assert_means_python(program)


def test_map_inside_map_inside_a_plate():
    def program(loops):
        with plate("repeats", 2):
            cell = partial(loops.map, lambda x: sample("x", dist.Normal(x)))
            return loops.map(cell, PANEL[:2, :2])

    assert assert_means_python(program).values["x"].shape == (2, 2, 2)


def test_map_density_of_ragged_series():
    def model():
        sf.map(lambda row: ar1(sf, row[1], stop_at=row[0]), (STOPS, PANEL[:3]))

    xs = PANEL.T[:3]
    expected = sum(
        ar1_joint(x[:n], y[:n]) + norm.logpdf(x[n:]).sum()
        for n, x, y in zip(STOPS, xs, PANEL[:3], strict=True)
    )
    assert_close(density(model, x=xs), expected)
