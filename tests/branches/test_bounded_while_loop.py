"""`while_loop`: its bound, its status, its gradient and its sites."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import potential_energy
from scipy import stats
from support.work_counter import WorkCounter

import scanflow as sf


def count_to(limit, max_steps):
    start = jnp.zeros_like(limit)
    return sf.while_loop(
        lambda n: n < limit, lambda n: n + 1, start, max_steps=max_steps, with_status=True
    )


@pytest.mark.parametrize(
    ("limit", "max_steps", "code"),
    [(0, 5, 0), (3, 5, 0), (5, 5, 0), (6, 5, -1), (0, 0, 0), (1, 0, -1)],
)
def test_status_tells_a_finished_loop_from_a_truncated_one(limit, max_steps, code):
    count, status = jax.jit(count_to, static_argnums=1)(limit, max_steps)

    assert count == status.steps == min(limit, max_steps)
    assert (status.code, status.code.dtype) == (code, jnp.int32)
    assert_array_equal(status.active, np.arange(max_steps) < limit)


def test_only_a_concrete_truncation_warns():
    with pytest.warns(match="max_steps"):
        assert count_to(6, max_steps=5)[1].code == sf.TRUNCATED
    with warnings.catch_warnings(action="error"):
        count_to(5, max_steps=5)
        jax.jit(count_to, static_argnums=1)(6, 5)


@pytest.mark.parametrize("batching", ["elementwise", "vmap", "map"])
def test_each_element_stops_on_its_own(batching):
    def count(limit):
        return count_to(limit, max_steps=4)

    run = {"elementwise": count, "vmap": jax.vmap(count), "map": lambda xs: sf.map(count, xs)}
    counts, status = jax.jit(run[batching])(jnp.array([0, 9, 2, 4]))

    assert_array_equal(counts, [0, 4, 2, 4])
    assert_array_equal(status.steps, counts)
    assert_array_equal(status.code, [0, sf.TRUNCATED, 0, 0])


def test_carry_is_promoted_even_when_no_step_runs():
    carry = sf.while_loop(lambda x: jnp.any(x > 0), lambda x: x + jnp.ones(3), 0, max_steps=4)
    assert (carry.shape, carry.dtype) == ((3,), jnp.float32)
    assert_array_equal(carry, 0)


def test_break_in_the_body_gives_its_code_and_drops_the_step():
    def body(n):
        sf.break_if(n == 2, code=7)
        return n + 1

    count, status = sf.while_loop(lambda n: n < 9, body, 0, max_steps=3, with_status=True)
    assert (count, status.steps, status.code) == (2, 2, 7)


@pytest.mark.parametrize("target", [1.0, 1.5, 2.5, 30.0, 1e6])
def test_derivatives_at_exits_of_every_depth(target, float64):
    rate, max_steps = 1.01, 600
    steps = min(int(np.ceil(np.log(target) / np.log(rate))), max_steps)

    got = growth_and_derivatives(rate, target, max_steps)

    slope, curvature = steps * rate ** (steps - 1), steps * (steps - 1) * rate ** (steps - 2)
    assert_allclose(got, [rate**steps, slope, slope, curvature], rtol=1e-10)


@jax.jit(static_argnums=2)
def growth_and_derivatives(rate, target, max_steps):
    def grow(rate):
        options = {"max_steps": max_steps, "with_status": True}
        return sf.while_loop(lambda x: x < target, lambda x: x * rate, 1.0, **options)[0]

    return grow(rate), jax.grad(grow)(rate), jax.jacfwd(grow)(rate), jax.hessian(grow)(rate)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_steps_after_an_early_end_do_no_work(transform):
    counter, max_steps = WorkCounter(), 8000

    def climb(start):
        return sf.while_loop(lambda x: x < 10, lambda x: counter(x) + 1, start, max_steps=max_steps)

    assert 10 <= counter.during(jax.jit(transform(climb)), 0.0) < max_steps / 8


def test_coin_flipped_until_heads_has_the_geometric_law():
    chance, max_steps, draws = 0.3, 6, 20_000

    def model():
        def flip(_):
            return numpyro.sample("heads", dist.Bernoulli(chance))

        sf.while_loop(lambda heads: heads == 0, flip, 0, max_steps=max_steps, name="game")

    games = jax.jit(Predictive(model, num_samples=draws, parallel=True))(jax.random.key(0))

    truncated = games["game_code"] == sf.TRUNCATED
    counts = np.bincount(np.where(truncated, max_steps, games["game_steps"] - 1))
    law = stats.geom(chance)
    expected = draws * np.append(law.pmf(np.arange(1, max_steps + 1)), law.sf(max_steps))
    assert stats.chisquare(counts, expected).pvalue > 1e-3
    assert_array_equal((games["heads"] * games["game_active"]).sum(1), ~truncated)


def test_latent_and_observed_sites_count_until_the_condition_fails():
    def model():
        def body(level):
            level = numpyro.sample("level", dist.Normal(level + 0.5, 0.7))
            numpyro.sample("reading", dist.Normal(level, 2.0), obs=0.4)
            return level

        sf.while_loop(lambda level: level < 1, body, 0.0, max_steps=5)

    levels = np.array([0.2, 0.8, 1.4, -0.3, 2.0])
    trace = handlers.trace(handlers.substitute(model, {"level": levels})).get_trace()

    live, dead = levels[:3], levels[3:]
    expected = stats.norm.logpdf(live, np.array([0, 0.2, 0.8]) + 0.5, 0.7).sum()
    expected += stats.norm.logpdf(0.4, live, 2).sum() + stats.norm.logpdf(dead).sum()
    assert_allclose(-potential_energy(model, (), {}, {"level": levels}), expected, rtol=1e-6)
    assert_array_equal(sf.live(trace["reading"]), [True, True, True, False, False])
