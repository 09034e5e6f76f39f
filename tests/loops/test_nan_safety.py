"""Dead code poisons no value and no derivative; a live NaN is never hidden."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats
from numpyro import factor, sample
from numpyro.infer.util import log_density
from support.runs import assert_close, assert_trees_close, each_strategy, simulate
from support.toy_models import PANEL, XS, YS, T

import scanflow as sf

TIMES = np.arange(T)
STOPS = np.array([2, 0, T, 4, 1])
RUNNING = TIMES[:, None] < STOPS


def log_joint(model):
    return lambda theta: log_density(model, (theta,), {}, {})[0]


def derivatives(f, theta=0.8):
    """The value, the slope in both modes, and the curvature by reverse over reverse."""

    def all_of(theta):
        value, forward = jax.jvp(f, (theta,), (1.0,))
        return value, forward, *jax.value_and_grad(jax.grad(f))(theta)

    return jax.jit(all_of)(theta)


def assert_same_derivatives(f, expected):
    assert_trees_close(derivatives(f), derivatives(expected))


def padded(values, padding):
    return np.where(RUNNING, values, padding)


def roots_until_negative(theta, xs, **options):
    """Dead steps take the root and the log of negative numbers, and divide by zero."""

    def step(total, x):
        sf.break_if(x <= 0)
        root = jnp.sqrt(theta * x)
        sample("y", dist.Normal(jnp.log(theta * x), root), obs=1.0)
        return total + theta / x, root

    total, roots = sf.scan(step, 0.0, xs, **options)
    factor("after", total + roots.sum())


def roots_of(theta, xs):
    roots = jnp.sqrt(theta * xs)
    return jnp.sum(stats.norm.logpdf(1.0, jnp.log(theta * xs), roots) + theta / xs + roots)


@each_strategy
def test_scalar_exit_guards_any_arithmetic(strategy):
    xs = np.array([2.0, 0.5, 0.0, -1.0, np.nan, np.inf, 3.0])
    model = partial(roots_until_negative, xs=xs, strategy=strategy)
    assert_same_derivatives(log_joint(model), partial(roots_of, xs=xs[:2]))


@pytest.mark.parametrize("batching", ["vmap", "map"])
def test_scalar_exit_guards_any_arithmetic_when_batched(batching):
    rows = np.array([[2.0, 0.5, 3.0], [1.5, -1.0, np.nan], [0.0, np.inf, 1.0]])

    def under_vmap(theta):
        return jax.vmap(lambda xs: log_joint(partial(roots_until_negative, xs=xs))(theta))(rows)

    def under_map(theta):
        sf.map(partial(roots_until_negative, theta), rows)

    actual = {"vmap": lambda theta: under_vmap(theta).sum(), "map": log_joint(under_map)}[batching]
    assert_same_derivatives(actual, partial(roots_of, xs=np.array([2.0, 0.5, 3.0, 1.5])))


@each_strategy
@pytest.mark.parametrize("batched", [False, True], ids=["alone", "vmap"])
def test_a_value_that_only_dead_code_would_use_is_dead(batched, strategy):
    def last_finite(theta, start):
        def step(level, _):
            new = jnp.sqrt(level - theta)
            sf.break_if(~jnp.isfinite(new))
            return new, None

        return sf.scan(step, start, length=6, strategy=strategy)[0]

    def actual(theta):
        if batched:
            return jax.vmap(partial(last_finite, theta))(np.array([2.0, 1.0])).sum()
        return last_finite(theta, 2.0) + last_finite(theta, 1.0)

    def expected(theta):
        return jnp.sqrt(jnp.sqrt(2 - theta) - theta) + jnp.sqrt(1 - theta)

    assert_same_derivatives(actual, expected)


@each_strategy
def test_skipped_gaps(strategy):
    ys = np.where([False, True, False, True, False], np.nan, YS)

    def model(theta):
        def step(previous, y):
            sf.continue_if(jnp.isnan(y))
            return sample("y", dist.Normal(theta * previous), obs=y) * theta, None

        sf.scan(step, 0.0, ys, strategy=strategy)

    def expected(theta):
        return stats.norm.logpdf(YS[::2], theta**2 * np.array([0.0, YS[0], YS[2]])).sum()

    assert_same_derivatives(log_joint(model), expected)


def test_a_recurrence_that_would_overflow_after_until():
    def last(theta):
        return sf.scan(lambda c, _: (jnp.exp(theta * c), None), 1.0, length=40, until=big)[0]

    def big(level):
        return level > 5

    assert_same_derivatives(last, lambda theta: jnp.exp(theta * jnp.exp(theta)))


def test_third_derivative():
    xs = np.array([2.0, -1.0, np.nan])

    def third(f):
        return jax.jit(jax.grad(jax.jacfwd(jax.grad(f))))(0.8)

    actual = third(log_joint(partial(roots_until_negative, xs=xs)))
    assert_close(actual, third(partial(roots_of, xs=xs[:1])))


def panel_density(observe, *columns, **options):
    def model(theta):
        def step(_, row):
            sf.break_if(row[0] == STOPS)
            return None, observe(theta, *row[1:])

        sf.scan(step, None, (TIMES, *columns), **options)

    return log_joint(model)


@each_strategy
@pytest.mark.parametrize("padding", [np.nan, np.inf])
def test_elementwise_padding_in_xs_and_obs(padding, strategy):
    def observe(theta, x, y):
        sample("y", dist.Normal(jnp.sin(theta * x), theta + x**2), obs=y)

    def expected(theta):
        x, y = PANEL[RUNNING], PANEL.T[RUNNING]
        return stats.norm.logpdf(y, jnp.sin(theta * x), theta + x**2).sum()

    columns = padded(PANEL, padding), padded(PANEL.T, -padding)
    assert_same_derivatives(panel_density(observe, *columns, strategy=strategy), expected)


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("make", "value", "padding"),
    [
        pytest.param(dist.Poisson, 3, -1, id="negative count"),
        pytest.param(dist.LogNormal, 2.0, 0.0, id="zero under a log"),
        pytest.param(lambda theta: dist.Beta(theta, 2.0), 0.3, 7.0, id="outside an interval"),
        pytest.param(lambda theta: dist.Normal(0.0, theta), 1.0, 1e30, id="square overflows"),
        pytest.param(
            lambda theta: dist.Categorical(jnp.stack([theta, 1 - theta], -1)), 1, 99, id="no class"
        ),
    ],
)
def test_elementwise_obs_may_be_padded_with_anything(make, value, padding):
    def observe(theta, y):
        sample("y", make(theta * jnp.ones(T)), obs=y)

    assert_same_derivatives(
        panel_density(observe, padded(value, padding)),
        lambda theta: RUNNING.sum() * make(theta).log_prob(value),
    )


@pytest.mark.parametrize("padding", [0.0, -1.0])
def test_elementwise_invalid_parameter(padding):
    def observe(theta, scale, y):
        sample("y", dist.Normal(theta, theta * scale), obs=y)

    assert_same_derivatives(
        panel_density(observe, padded(2.0, padding), PANEL),
        lambda theta: stats.norm.logpdf(PANEL[RUNNING], theta, 2 * theta).sum(),
    )


@each_strategy
@pytest.mark.parametrize("compute_first", [False, True], ids=["test first", "compute first"])
def test_the_step_in_which_an_elementwise_nan_test_fires(compute_first, strategy):
    def model(theta):
        def step(total, x):
            if not compute_first:
                sf.break_if(jnp.isnan(x))
            term = jnp.cos(theta * x)
            if compute_first:
                sf.break_if(jnp.isnan(x))
            sample("y", dist.Normal(term), obs=x)
            return total + term, theta * term

        total, terms = sf.scan(step, 0.0, padded(PANEL, np.nan), strategy=strategy)
        factor("after", total.sum() + terms.sum())

    def expected(theta):
        terms = jnp.cos(theta * PANEL[RUNNING])
        return jnp.sum(stats.norm.logpdf(PANEL[RUNNING], terms) + (1 + theta) * terms)

    assert_same_derivatives(log_joint(model), expected)


@pytest.mark.parametrize(
    ("xs", "average"),
    [
        pytest.param(PANEL, jnp.mean, id="finite values of stopped elements"),
        pytest.param(padded(PANEL, np.nan), jnp.nanmean, id="nan is not filled in"),
    ],
)
def test_live_elements_read_the_row_unaltered(xs, average):
    def observe(theta, x):
        sample("y", dist.Normal(theta * average(x)).expand([T]), obs=jnp.ones(T))

    def expected(theta):
        return jnp.sum(RUNNING.sum(1) * stats.norm.logpdf(1.0, theta * average(xs, axis=1)))

    assert_same_derivatives(panel_density(observe, xs), expected)


def test_live_elements_keep_their_gradient_through_a_frozen_carry():
    def final(theta):
        def step(level, t):
            sf.break_if(t == np.array([1, 9]))
            return level * level[::-1], None

        return sf.scan(step, jnp.stack([theta, 1.0]), np.arange(3))[0][1]

    assert_same_derivatives(final, lambda theta: theta**3)


@each_strategy
@pytest.mark.parametrize("stops", [4, np.array([4, 1])], ids=["scalar", "elementwise"])
def test_a_live_nan_stays(stops, strategy):
    xs = np.array([XS, XS]).T
    xs[2, 0] = np.nan

    def step(total, row):
        t, x = row
        sf.break_if(t == stops)
        sample("y", dist.Normal(x), obs=jnp.zeros(2))
        return total + x, x

    run = simulate(lambda: sf.scan(step, 0.0, (TIMES, xs), strategy=strategy))
    total, outputs = run.output
    assert np.isnan(total).tolist() == [True, False]
    np.testing.assert_array_equal(np.isnan(outputs), np.isnan(xs))
    np.testing.assert_array_equal(np.isnan(run.log_probs["y"]), np.isnan(xs))


def test_a_stopped_elements_nan_reaches_the_live_element_that_reads_it():
    def observe(theta, x):
        sample("y", dist.Normal(theta * x.mean()).expand([T]), obs=jnp.ones(T))

    assert np.isnan(jax.jit(panel_density(observe, padded(PANEL, np.nan)))(0.8))


@pytest.mark.filterwarnings("error")
@each_strategy
def test_dead_code_raises_no_validation_error_outside_jit(strategy):
    def model(scales):
        def step(_, scale):
            sf.break_if(scale <= 0)
            sample("y", dist.HalfNormal(scale, validate_args=True), obs=scale)
            return None, None

        sf.scan(step, None, scales, strategy=strategy)

    assert_close(log_joint(model)(np.array([-1.0, 0.0])), 0.0)
    assert_close(log_joint(model)(np.array([1.0, -1.0])), np.log(2) + stats.norm.logpdf(1.0))
