"""Chains that defeat a naive forward pass, in float32, against log-space sums in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support.brute_force import BruteForce, on_scanflow, summed_log_density
from support.small_chains import PARAMS, Chain, hmm

import scanflow as sf

pytestmark = pytest.mark.slow_after(1)


def chain_of(weights, series, start, noise):
    return lambda m: m.scan(Chain(m, weights, noise).step, start, np.array(series))


LEFT_TO_RIGHT = [[3.0, 1.0, 0.0], [0.0, 2.0, 1.0], [0.0, 0.0, 1.0]]
# From state 2, a chain picks state 0 or 1 and never leaves it.
FORK = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [1.0, 2.0, 0.0]]
LEAKY_FORK = [[1.0, 1e-30, 0.0], [1e-30, 1.0, 0.0], [1.0, 2.0, 0.0]]

# The states' means are -1.3, 1.3 and 3.9.
HARD = {
    "exact zeros": chain_of(LEFT_TO_RIGHT, [-1.0, 0.8, 1.1, 4.2], 0, 0.9),
    "outlier far from every state": chain_of(np.ones((3, 3)), [-1.3, 13.9, 1.2, 3.8], 0, 0.1),
    "only an unreachable state fits": chain_of(LEFT_TO_RIGHT, [3.9, 1.3, 3.9, 3.9], 0, 0.026),
    "abandoned state revives": chain_of(FORK, [-1.3, -1.3, 1.3, 1.3, 1.3], 2, 0.1),
    "tiny transitions": chain_of(LEAKY_FORK, [-1.3, -1.3, 1.3, 1.3, 1.3], 2, 0.1),
}


def assert_same_density(value, gradient, truth):
    assert_allclose(value, truth.log_density, rtol=1e-5)
    for name in PARAMS:
        assert_allclose(gradient[name], truth.gradient(name), rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("model", HARD.values(), ids=HARD)
def test_value_gradient_and_states(model):
    program = on_scanflow(model)

    def answers(params):
        density = jax.value_and_grad(lambda params: summed_log_density(program, params))
        return *density(params), sf.viterbi(program, params), sf.smooth(program, params)

    value, gradient, best, smoothed = jax.device_get(jax.jit(answers)(PARAMS))

    truth = BruteForce(model, PARAMS)
    assert_same_density(value, gradient, truth)
    truth.assert_best(best)
    truth.assert_marginals(smoothed, atol=1e-3)


@pytest.mark.parametrize("case", ["only an unreachable state fits", "abandoned state revives"])
def test_contraction_of_logarithmic_depth_is_as_safe_and_has_no_loop(case, accelerator):
    density = jax.value_and_grad(lambda params: summed_log_density(on_scanflow(HARD[case]), params))
    lowered = jax.jit(density).lower(PARAMS)

    assert "stablehlo.while" not in lowered.as_text()
    assert_same_density(*lowered.compile()(PARAMS), BruteForce(HARD[case], PARAMS))


def test_gradient_is_finite_at_a_transition_probability_of_zero():
    def log_likelihood(transition):
        def step(previous, y):
            state = numpyro.sample("z", dist.Categorical(transition[previous]))
            numpyro.sample("y", dist.Normal(state), obs=y)
            return state, None

        return summed_log_density(lambda: sf.scan(step, 0, jnp.array([0.2, 1.0, -0.4])))

    gradient = jax.jit(jax.grad(log_likelihood))(jnp.array([[0.7, 0.3], [0.0, 1.0]]))
    assert np.isfinite(gradient).all()
    assert (gradient[0] > 0).all()


def test_nan_in_a_live_observation_is_not_hidden():
    program = on_scanflow(lambda m: hmm(m, np.array([0.3, np.nan, 0.5])))
    assert not np.isfinite(jax.jit(lambda params: summed_log_density(program, params))(PARAMS))


@pytest.mark.parametrize("model", [hmm, HARD["exact zeros"]], ids=["dense", "exact zeros"])
def test_second_derivatives_in_forward_mode(model, float64):
    def log_density(gap):
        return summed_log_density(on_scanflow(model), {**PARAMS, "gap": gap})

    step = 1e-3
    around = PARAMS["gap"] + step * np.array([-1, 0, 1])
    values = [BruteForce(model, {**PARAMS, "gap": gap}).log_density for gap in around]
    curvature = jax.jit(jax.jacfwd(jax.grad(log_density)))(PARAMS["gap"])
    assert_allclose(curvature, np.diff(values, 2)[0] / step**2, rtol=1e-5)


def gaussian_hmm(transition, means, series):
    def step(previous, y):
        state = numpyro.sample("z", dist.Categorical(jnp.asarray(transition)[previous]))
        numpyro.sample("y", dist.Normal(means[state]), obs=y)
        return state, None

    return lambda: sf.scan(step, 0, series)


def forward_backward(transition, means, series):
    """The log-likelihood and the smoothed states, in float64."""
    emissions = stats.norm.pdf(series[:, None], means)
    filtered, totals, belief = (
        np.empty_like(emissions),
        np.empty(len(series)),
        np.eye(len(means))[0],
    )
    for t, emission in enumerate(emissions):
        joint = belief @ transition * emission
        totals[t] = joint.sum()
        filtered[t] = belief = joint / totals[t]
    future = np.ones_like(emissions)
    for t in reversed(range(len(series) - 1)):
        future[t] = transition @ (emissions[t + 1] * future[t + 1]) / totals[t + 1]
    return np.log(totals).sum(), filtered * future


@pytest.mark.slow
@pytest.mark.parametrize(
    "transition",
    [
        np.array([[0.9, 0.07, 0.03], [0.1, 0.8, 0.1], [0.05, 0.15, 0.8]]),
        np.array([[0.9, 0.1, 0.0], [0.0, 0.8, 0.2], [0.2, 0.0, 0.8]]),
    ],
    ids=["dense", "exact zeros"],
)
def test_a_hundred_thousand_steps(transition, optimised):
    rng = np.random.default_rng(0)
    series = np.repeat(np.tile([-2.0, 0.0, 2.0], 3334), 10)[:100_000] + rng.normal(size=100_000)
    means = np.array([-1.7, 0.3, 2.3])

    def answers(means):
        model = gaussian_hmm(transition, means, series)
        return summed_log_density(model), sf.smooth(model, {})["z"]

    (value, smoothed), gradient = jax.jit(jax.value_and_grad(answers, has_aux=True))(means)

    expected, expected_smoothed = forward_backward(transition, means, series)
    assert value.dtype == jnp.float32
    assert_allclose(value, expected, rtol=1e-5)
    assert_allclose(smoothed, expected_smoothed, atol=1e-3)
    assert_allclose(gradient, (expected_smoothed * (series[:, None] - means)).sum(0), rtol=1e-3)


def test_sixteen_states(float64):
    rng = np.random.default_rng(0)
    logits, direction = rng.normal(size=(2, 16, 16))
    means, series = np.linspace(-3, 3, 16), rng.normal(scale=2, size=60)

    def log_likelihood(shift):
        transition = jax.nn.softmax(logits + shift * direction)
        return summed_log_density(gaussian_hmm(transition, jnp.asarray(means), series))

    value, slope = jax.jit(jax.value_and_grad(log_likelihood))(0.0)

    below, expected, above = (
        forward_backward(special.softmax(logits + shift * direction, 1), means, series)[0]
        for shift in (-1e-5, 0, 1e-5)
    )
    assert_allclose([value, slope], [expected, (above - below) / 2e-5], rtol=1e-6)


def test_memory_of_the_gradient_has_no_table_of_transitions_per_step(optimised):
    length, states = 2000, 64

    def log_likelihood(logits, means):
        return summed_log_density(gaussian_hmm(jax.nn.softmax(logits), means, jnp.zeros(length)))

    gradient = jax.jit(jax.grad(log_likelihood, (0, 1)))
    compiled = gradient.lower(jnp.zeros((states, states)), jnp.zeros(states)).compile()
    table_bytes = 4 * length * states**2
    assert compiled.memory_analysis().temp_size_in_bytes < table_bytes / 3


def test_viterbi_over_a_long_series_with_clear_states():
    path = np.random.default_rng(0).integers(2, size=5000)
    model = gaussian_hmm(np.array([[0.6, 0.4], [0.3, 0.7]]), jnp.array([0.0, 20.0]), 20.0 * path)
    assert_array_equal(jax.jit(lambda: sf.viterbi(model, {}))()["z"], path)
