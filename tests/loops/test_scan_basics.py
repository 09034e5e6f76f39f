"""A scan with no exit: outputs, traces, draws and JAX's transformations."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, sample
from numpyro.infer.util import log_density
from scipy import stats
from support import unrolled
from support.agreement import assert_means_python
from support.runs import (
    assert_close,
    assert_trees_close,
    density,
    each_direction,
    each_strategy,
    simulate,
    trace_of,
)
from support.toy_models import PANEL, XS, YS, T, ar1, ar1_joint, chain

import scanflow as sf


@each_direction
def test_without_handlers_it_is_a_loop_over_pytrees(reverse):
    def step(carry, row):
        total = carry["total"] + row["x"] * row["pair"][1]
        return {"total": total, "count": carry["count"] + 1}, (total, None, [row["pair"][0]])

    args = step, {"total": 0.0, "count": 0}, {"x": XS, "pair": (PANEL, YS)}
    actual, expected = sf.scan(*args, reverse=reverse), unrolled.scan(*args, reverse=reverse)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_trees_close(actual, expected)


def test_without_handlers_a_site_draws_from_its_own_key():
    def step(_, key):
        return None, sample("x", dist.Normal(), rng_key=key)

    keys = jax.random.split(jax.random.key(0), 3)
    assert_close(sf.scan(step, None, keys)[1], [dist.Normal().sample(key) for key in keys])


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.hessian])
def test_derivatives_of_a_plain_recurrence(transform):
    def last(loops, weight):
        return loops.scan(lambda h, x: (jnp.tanh(weight * h + x), None), 0.5, XS)[0]

    weights = jnp.array([0.7, -1.3])
    expected = [transform(partial(last, unrolled))(weight) for weight in weights]
    assert_close(jax.jit(jax.vmap(transform(partial(last, sf))))(weights), expected)


@each_strategy
@each_direction
def test_latent_series(strategy, reverse):
    assert_means_python(partial(ar1, strategy=strategy, reverse=reverse))


@each_direction
def test_given_values_are_in_the_order_of_xs(reverse):
    order = slice(None, None, -1 if reverse else 1)
    actual = density(partial(ar1, sf, reverse=reverse), x=XS)
    assert_close(actual, ar1_joint(XS[order], YS[order]))


@pytest.mark.parametrize("length", [0, 1, 2])
def test_shortest_loops(length):
    model = partial(ar1, sf, YS[:length])
    run = simulate(model)
    assert run.values["x"].shape == run.values["y"].shape == run.output[1].shape == (length,)
    assert_close(density(model, x=XS[:length]), ar1_joint(XS[:length], YS[:length]))


def test_density_outside_jit():
    assert_close(log_density(partial(ar1, sf), (), {}, {"x": XS})[0], ar1_joint(XS, YS))


def test_each_site_appears_once_with_time_first():
    def step(_, x):
        sample("weights", dist.Dirichlet(jnp.ones((2, 3))))
        sample("count", dist.Poisson(2.0), obs=1)
        return None, deterministic("pair", jnp.stack([x, -x]))

    trace = trace_of(lambda: sf.scan(step, None, XS))
    shapes = [(name, site["value"].shape) for name, site in trace.items()]
    assert shapes == [("weights", (T, 2, 3)), ("count", (T,)), ("pair", (T, 2))]
    assert trace["weights"]["fn"].batch_shape == (T, 2)
    assert trace["weights"]["fn"].event_shape == (3,)


@pytest.mark.slow_after(1)
@each_strategy
def test_shift_register_beside_a_true_recurrence(strategy):
    def program(loops):
        decay = sample("decay", dist.Beta(2.0, 2.0))

        def step(carry, y):
            last, before_last, variance = carry
            y = sample("y", dist.Normal(0.5 * last - 0.2 * before_last, variance**0.5), obs=y)
            return (y, last, decay * variance + 0.1 * y**2), variance

        return loops.scan(step, (0.1, -0.3, 1.0), YS, strategy=strategy)

    assert_means_python(program)


def test_two_loops_in_a_row_share_a_carry_and_no_draws():
    def program(loops):
        with handlers.scope(prefix="first"):
            last, first = chain(loops, lambda x: dist.Normal(x))
        return first, chain(loops, lambda x: dist.Normal(x), init=last)[1]

    increments = np.diff(np.concatenate(assert_means_python(program).output), prepend=0)
    assert len(np.unique(increments.round(4))) == 2 * T


def test_arguments_follow_numpyros_order():
    carry, ys = sf.scan(lambda c, x: (c + x, c), 0, jnp.arange(3), 3, True, 2)
    assert_trees_close((carry, ys), (3, np.array([3, 2, 0])))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("stop_at", [None, 3])
def test_draws_depend_neither_on_strategy_nor_on_later_steps(stop_at):
    def first_draws(length, strategy):
        model = partial(ar1, sf, None, length=length, strategy=strategy, stop_at=stop_at)
        values = simulate(model).values
        return values["x"][:3], values["y"][:3]

    expected = first_draws(4, "sequential")
    assert_trees_close(first_draws(4, "auto"), expected, 1e-6)
    assert_trees_close(first_draws(200, "auto"), expected, 1e-6)


def test_draws_are_independent_across_steps_sites_and_seeds():
    def step(*_):
        return None, (sample("a", dist.Normal()), sample("b", dist.Normal()))

    def draws(seed):
        return simulate(lambda: sf.scan(step, None, length=2000), seed).output[1]

    (a, b), (other_a, _) = draws(0), draws(1)
    assert stats.kstest(a, "norm").pvalue > 0.001
    correlations = np.corrcoef([a, b, other_a, np.roll(a, 1), np.roll(b, 1)])
    assert np.abs(correlations - np.eye(5)).max() < 4 / np.sqrt(2000)


@pytest.mark.slow
def test_importing_patches_nothing_and_leaves_funsor_alone():
    script = """
import inspect, sys
import numpyro, numpyro.contrib.control_flow

def snapshot():
    modules = [m for name, m in sys.modules.items() if name.startswith("numpyro")]
    classes = [c for m in modules for c in vars(m).values() if inspect.isclass(c)]
    return {(owner, k): v for owner in modules + classes for k, v in vars(owner).items()
            if callable(v)}

before = snapshot()
import scanflow
after = snapshot()
assert all(after[key] is value for key, value in before.items())
assert "funsor" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
