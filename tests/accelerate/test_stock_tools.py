"""NumPyro's tools, on an accelerated model, give the answer of the model as written or raise."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from numpyro import handlers, infer, sample
from numpyro.infer.util import initialize_model, log_density
from scipy import stats

import scanflow as sf

KEY, Y, COUNTS = jax.random.key(0), np.array([5.0, 7, 8, 10]), np.array([1, 2, 0, 3, 4, 0])


def walk(y, z=None, length=None):
    wobble = sample("wobble", dist.HalfNormal(1))

    def step(level, row):
        level = sample("level", dist.Normal(level, wobble))
        sample("y", dist.Normal(level), obs=row[0])
        if z is not None:
            sample("z", dist.Normal(level), obs=row[1])
        return level, level

    return sf.scan(step, 0.0, (y, z), length=length)


def by_condition(y, future=0):
    handlers.condition(walk, {"y": y})(None, length=len(y) + future)


def with_an_unseen_reader(y):
    def step(level, y_t):
        level = sample("level", dist.Normal(level))
        sample("y", dist.Normal(level), obs=y_t)
        return level, sample("z", dist.Normal(level), obs=y_t if y is Y else None)

    sf.scan(step, 0.0, y)


def read_afterwards(y):
    sample("next", dist.Normal(walk(y)[0]))


@pytest.mark.parametrize(
    ("model", "arguments"),
    [(by_condition, (Y, 2)), (with_an_unseen_reader, (Y.copy(),)), (read_afterwards, (Y,))],
)
def test_predictive_never_draws_from_the_prior_a_path_that_has_data(model, arguments):
    draws = {"wobble": np.ones(2), "level_last": np.zeros((2, 1, 1))}
    with pytest.raises(ValueError, match="'level.*sf.Posterior"):
        infer.Predictive(sf.accelerate(model, Y), draws)(KEY, *arguments)


def test_predictive_without_data_draws_from_the_prior():
    fast = sf.accelerate(walk, Y)
    found = infer.Predictive(fast, {"wobble": np.ones(4000)})(KEY, None, length=4)
    assert_allclose(found["y"].var(0), [2, 3, 4, 5], rtol=0.1)


@pytest.mark.parametrize("hidden", ["y", "z"])
def test_with_a_reader_blocked_the_chain_is_as_written(hidden):
    blocked = handlers.block(sf.accelerate(walk, Y, Y), hide=[hidden])
    with pytest.raises(ValueError, match="'level' has no value"):
        log_density(blocked, (Y, Y), {}, {"wobble": 1.0})
    found = log_density(blocked, (Y, Y), {}, {"wobble": 1.0, "level": Y})[0]
    expected = stats.norm.logpdf([np.diff(Y, prepend=0), 0 * Y]).sum() + stats.halfnorm.logpdf(1)
    assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("part", [0, 1], ids=["carry", "outputs"])
def test_what_a_marginalised_model_returns_has_no_value(part):
    fast = sf.accelerate(walk, Y)

    def outer():
        sample("sign", dist.Normal(jnp.where(fast(Y)[part] > 0, 1, -1)), obs=1.0)

    with pytest.raises((ValueError, TypeError), match="accelerated model returns.*'level'"):
        log_density(outer, (), {}, {"wobble": 1.0})


def counts(y, move=lambda x: x):
    def step(level, row):
        sf.break_if(row[0] >= 5)
        level = sample("level", dist.Normal(move(level), 0.5))
        sample("size", dist.Gamma(1000.0, 1.0))
        return level, sample("y", dist.Poisson(jnp.exp(level)), obs=row[1])

    sf.scan(step, 0.0, (np.arange(len(y)), y))


@pytest.fixture(scope="module")
def whitened_and_packed():
    fast = sf.accelerate(counts, COUNTS)
    report = str(sf.explain(fast, COUNTS))
    assert "level: whiten" in report and "size: pack" in report
    return fast


def start_of(fast, strategy, y=COUNTS):
    info = initialize_model(KEY, fast, init_strategy=strategy, model_args=(y,), validate_grad=False)
    return info.postprocess_fn(info.param_info.z)


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "expected", "tolerance"),
    [
        (infer.init_to_value(values={"size": np.full(6, 7.0)}), 7, 1e-4),
        (infer.init_to_mean, 1000, 1e-4),
        (infer.init_to_median, 1000, 0.05),
        (infer.init_to_sample, 1000, 0.15),
    ],
    ids=["value", "mean", "median", "sample"],
)
def test_a_packed_site_starts_where_it_is_told(whitened_and_packed, strategy, expected, tolerance):
    assert_allclose(start_of(whitened_and_packed, strategy)["size"][:5], expected, rtol=tolerance)


@pytest.mark.slow
def test_a_starting_value_for_a_whitened_site_is_refused(whitened_and_packed):
    with pytest.raises(ValueError, match="'level' is whitened.*'level_white'"):
        start_of(whitened_and_packed, infer.init_to_value(values={"level": np.ones(6)}))


def test_coordinates_do_not_stretch_to_longer_data(whitened_and_packed):
    with pytest.raises(ValueError, match="'level'.*sf.accelerate"):
        start_of(whitened_and_packed, infer.init_to_uniform, np.r_[COUNTS, 1])


@jax.custom_vjp
def reverse_only(x):
    return 0.9 * x


reverse_only.defvjp(lambda x: (0.9 * x, None), lambda _, g: (0.9 * g,))


@jax.custom_jvp
def first_order_only(x):
    return 0.9 * x


@first_order_only.defjvp
def _(primals, tangents):
    slope = jax.pure_callback(lambda x: 0.9 + 0 * x, *primals, *primals, vmap_method="sequential")
    return 0.9 * primals[0], slope * tangents[0]


MOVES = {
    "custom_vjp": reverse_only,
    "callback": first_order_only,
    "odeint": lambda x: odeint(lambda x, _: x * np.log(0.9), x, jnp.array([0.0, 1.0]))[-1],
    "custom_root": lambda x: lax.custom_root(
        lambda y: y - 0.9 * x, x, lambda *_: 0.9 * x, lambda g, y: y / g(1.0)
    ),
}


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_accelerate_fits_whatever_nuts_can(move):
    fast = sf.accelerate(counts, COUNTS, move)
    start = initialize_model(KEY, fast, model_args=(COUNTS, move)).param_info
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(start))


def test_a_state_of_size_zero_is_left_alone():
    def model():
        def step(slopes, y_t):
            slopes = sample("slopes", dist.Normal(slopes).to_event(1))
            return slopes, sample("y", dist.Normal(slopes.sum()), obs=y_t)

        sf.scan(step, jnp.zeros(0), Y)

    found, _ = log_density(sf.accelerate(model), (), {}, {"slopes": np.zeros((4, 0))})
    assert_allclose(found, stats.norm.logpdf(Y).sum(), rtol=1e-5)


@pytest.mark.parametrize("move", ["custom_vjp", "odeint"])
def test_a_normal_chain_behind_a_custom_rule_keeps_its_density(move):
    def model():
        def step(level, y_t):
            level = sample("level", dist.Normal(MOVES[move](level)))
            return level, sample("y", dist.Normal(level), obs=y_t)

        sf.scan(step, 0.0, Y)

    fast, level = sf.accelerate(model), Y - 1
    assert "level: left alone" in str(sf.explain(fast))
    expected = stats.norm.logpdf([level, Y], [0.9 * np.r_[0, level[:-1]], level]).sum()
    assert_allclose(log_density(fast, (), {}, {"level": level})[0], expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "y"), [(walk, Y), (counts, COUNTS)])
def test_no_tracer_leaks(model, y, checking_leaks):
    assert "level: left alone" not in str(sf.explain(sf.accelerate(model, y), y))
