"""Values given from outside the loop: `substitute`, `condition`, `do` and `replay`."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from scipy.stats import norm
from support import unrolled
from support.agreement import assert_means_python, assert_same_simulation, series_for
from support.runs import (
    assert_close,
    density,
    each_direction,
    each_strategy,
    simulate,
    trace_of,
)
from support.toy_models import NOISE, PANEL, XS, YS, T, ar1, ar1_joint, ar1_prior, chain

import scanflow as sf

each_giver = pytest.mark.parametrize("give", [handlers.substitute, handlers.condition, handlers.do])
unobserved = partial(ar1, ys=None, length=T)


def assert_given_as_in_python(give, program, **series):
    models = [give(partial(program, loops), series_for(loops, series)) for loops in (sf, unrolled)]
    return assert_same_simulation(*models)


@pytest.mark.slow_after(5)
@each_giver
@each_strategy
@each_direction
def test_a_whole_series(give, reverse, strategy):
    program = partial(unobserved, reverse=reverse, strategy=strategy)
    assert_close(assert_given_as_in_python(give, program, x=XS).output[1], XS)


@each_giver
def test_a_series_that_outlasts_an_exit(give):
    run = assert_given_as_in_python(give, partial(unobserved, stop_at=2), x=XS)
    assert_close(run.output[1], [*XS[:2], 0, 0, 0])


@each_giver
def test_a_value_of_one_steps_rank_serves_every_step(give):
    def model():
        with plate("series", T):
            return chain(sf, dist.Normal, init=jnp.zeros(T))[1]

    assert_close(simulate(give(model, {"x": XS})).output, np.tile(XS, (T, 1)))
    assert_close(simulate(give(model, {"x": PANEL})).output, PANEL)


@each_giver
def test_a_python_scalar_serves_every_step(give):
    assert_close(simulate(give(partial(unobserved, sf), {"x": 1.5})).output[1], np.full(T, 1.5))


@each_giver
def test_a_short_series_is_continued_by_drawing(give):
    _, xs = simulate(give(partial(chain, sf, lambda x: dist.Normal(x + 1, 1e-6)), {"x": XS[:2]}))[0]
    assert_close(xs, [XS[0], XS[1], XS[1] + 1, XS[1] + 2, XS[1] + 3])


@pytest.mark.parametrize("give", [handlers.substitute, handlers.do])
def test_the_terms_of_a_short_series(give):
    assert_given_as_in_python(give, unobserved, x=XS[:2])


def test_the_drawn_tail_of_a_short_condition_adds_nothing():
    model = handlers.condition(partial(unobserved, sf), {"y": YS[:2]})
    assert_close(density(model, x=XS), ar1_prior(XS) + norm.logpdf(YS, XS, NOISE)[:2].sum())


@each_direction
def test_condition_is_the_same_as_obs(reverse):
    def conditioned(loops):
        with handlers.condition(data=series_for(loops, {"y": YS})):
            return unobserved(loops, reverse=reverse)

    assert_means_python(conditioned, partial(ar1, unrolled, reverse=reverse))


def test_condition_and_substitute_by_function():
    model = handlers.condition(
        handlers.substitute(
            partial(unobserved, sf), substitute_fn=lambda site: {"x": XS}.get(site["name"])
        ),
        condition_fn=lambda site: {"y": YS}.get(site["name"]),
    )
    run = simulate(model)
    assert run.kinds == {"x": "latent", "y": "observed"}
    assert_close(np.sum(list(run.log_probs.values())), ar1_joint(XS, YS))


def test_the_outer_of_two_givers_wins():
    model = handlers.substitute(handlers.condition(partial(ar1, sf), {"x": YS}), {"x": XS})
    assert_close(density(model), ar1_joint(XS, YS))


def test_do_leaves_the_original_site_random_and_feeds_the_carry():
    def program(loops):
        with handlers.do(data=series_for(loops, {"x": XS})):
            return ar1(loops)

    assert np.all(assert_means_python(program).values["x"] != XS)


@each_direction
def test_replay_repeats_a_run(reverse):
    model = partial(unobserved, sf, reverse=reverse, stop_at=3)
    original = trace_of(model, seed=1)
    run = simulate(handlers.replay(model, original), seed=2)
    for name in "xy":
        assert_close(run.values[name], original[name]["value"])
    assert_close(run.output[1], np.where(run.live["x"], original["x"]["value"], 0))


def test_replay_continues_a_shorter_run():
    original = trace_of(partial(chain, sf, dist.Normal, 2), seed=1)
    longer = partial(chain, sf, lambda x: dist.Normal(x + 1, 1e-6), 3)
    first, second = original["x"]["value"]
    assert_close(simulate(handlers.replay(longer, original)).output[1], [first, second, second + 1])


def test_replay_of_a_site_drawn_outside_any_loop():
    guide_trace = trace_of(lambda: sample("x", dist.Delta(XS)))
    assert_close(density(handlers.replay(partial(ar1, sf), guide_trace)), ar1_joint(XS, YS))
