"""Getting the summed-out states back: scanflow's decoders, and NumPyro's `infer_discrete`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.contrib.funsor import config_enumerate, infer_discrete
from numpyro.infer import Predictive, log_likelihood
from numpyro.infer.util import log_density
from scipy import stats
from support.brute_force import BruteForce, on_scanflow
from support.small_chains import PARAMS, SERIES, Chain, hmm

import scanflow as sf

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow_after(1)]

DRAWS = 4000
KEYS = jax.random.split(jax.random.key(0), DRAWS)


def stopping_chain(m):
    """Sites before, in and after a loop, whose exit depends on the states."""
    chain = Chain(m, noise=2.0)

    def step(previous, y):
        state = chain.move(previous)
        m.break_if((state == 0) & (previous == 0))
        chain.emit(state, y)
        return state, None

    last, _ = m.scan(step, m.sample("start", m.Bernoulli(0.6)), SERIES[:3])
    chain.emit(chain.move(last, "next"), 0.5, "end")


def assert_drawn_from_the_posterior(model, draws):
    """A chi-square test on whole paths, which marginals drawn one by one would fail."""
    truth = BruteForce(model, PARAMS)
    draws = jax.device_get(draws)
    paths = [truth.index_of({name: draws[name][i] for name in draws}) for i in range(DRAWS)]
    counts = np.bincount(paths, minlength=len(truth.paths))
    # The test needs a few draws expected in each cell, so the rare paths share one.
    expected = DRAWS * truth.posterior
    _, cells = np.unique(np.where(expected < 5, -1, np.arange(len(counts))), return_inverse=True)
    assert stats.chisquare(np.bincount(cells, counts), np.bincount(cells, expected)).pvalue > 1e-3


def inferred(model, temperature, key):
    program = handlers.substitute(config_enumerate(on_scanflow(model)), PARAMS)
    trace = handlers.trace(infer_discrete(program, -1, temperature, key)).get_trace()
    return {name: trace[name]["value"] for name in ("start", "z", "next") if name in trace}


@pytest.mark.slow
def test_subjects_with_the_same_data_draw_their_states_independently():
    def twins(m):
        chain = Chain(m, noise=3.0)
        with m.plate("twins", 2):
            m.broadcast(lambda y: m.scan(chain.step, 0, y)[0], np.tile(SERIES[:2], (2, 1)))

    draw = jax.vmap(lambda key: sf.sample_states(key, on_scanflow(twins), PARAMS))
    assert_drawn_from_the_posterior(twins, jax.jit(draw)(KEYS))


@pytest.mark.slow
def test_sample_states_draws_whole_paths_from_the_posterior():
    draw = jax.vmap(lambda key: sf.sample_states(key, on_scanflow(stopping_chain), PARAMS))
    draws = jax.jit(draw)(KEYS)

    shapes = {name: values.shape[1:] for name, values in draws.items()}
    assert shapes == {"start": (), "z": (3,), "next": ()}
    assert np.isin(draws["z"], [0, 1]).all()
    assert_drawn_from_the_posterior(stopping_chain, draws)


@pytest.mark.every_version
@pytest.mark.slow
def test_infer_discrete_draws_whole_paths_from_the_posterior():
    draws = jax.jit(jax.vmap(lambda key: inferred(stopping_chain, 1, key)))(KEYS)
    assert_drawn_from_the_posterior(stopping_chain, draws)


@pytest.mark.parametrize("model", [hmm, stopping_chain])
def test_infer_discrete_at_temperature_zero_gives_the_best_path(model):
    best = jax.jit(lambda key: inferred(model, 0, key))(KEYS[0])
    BruteForce(model, PARAMS).assert_best(jax.device_get(best))


def test_predictive_infers_the_path_for_each_draw():
    def sharp(m):
        m.scan(Chain(m, noise=0.05).step, 0, np.array([1.0, -1.0, -1.0, 1.0]))

    draws = {"tilt": jnp.zeros(2), "gap": jnp.array([1.0, -1.0])}
    states = jax.jit(Predictive(on_scanflow(sharp), draws, infer_discrete=True))(KEYS[0])["z"]
    assert_array_equal(states, [[1, 0, 0, 1], [0, 1, 1, 0]])


@pytest.mark.slow
def test_decoders_map_over_draws():
    program = on_scanflow(hmm)
    draws = {"tilt": jnp.array([0.4, -2.0, 1.0]), "gap": jnp.array([1.3, 0.2, -1.0])}
    decode = jax.vmap(lambda params: (sf.viterbi(program, params), sf.smooth(program, params)))
    best, smoothed = jax.device_get(jax.jit(decode)(draws))

    assert best["z"].shape == (3, 4)
    assert smoothed["z"].shape == (3, 4, 2)
    for i in range(3):
        truth = BruteForce(hmm, {name: float(values[i]) for name, values in draws.items()})
        truth.assert_best({"z": best["z"][i]})
        truth.assert_marginals({"z": smoothed["z"][i]})


@pytest.mark.slow
def test_decoders_pass_arguments_on_and_need_no_enumeration_marks():
    def model(series, *, noise):
        def step(previous, y):
            state = numpyro.sample("z", dist.Bernoulli(0.2 + 0.6 * previous))
            numpyro.sample("y", dist.Normal(state, noise), obs=y)
            return state, None

        sf.scan(step, 0, series)

    path = np.array([1, 0, 1, 1])
    assert_array_equal(sf.viterbi(model, {}, 1.0 * path, noise=0.05)["z"], path)
    assert_array_equal(sf.sample_states(KEYS[0], model, {}, 1.0 * path, noise=0.05)["z"], path)
    assert_allclose(sf.smooth(model, {}, 1.0 * path, noise=0.05)["z"], np.eye(2)[path], atol=1e-9)


def test_best_path_substitutes_back_for_its_joint_density():
    program = on_scanflow(hmm)
    joint = jax.jit(lambda p: log_density(program, (), {}, {**p, **sf.viterbi(program, p)})[0])
    assert_allclose(joint(PARAMS), BruteForce(hmm, PARAMS).log_joints.max())


def test_sampled_states_merge_into_log_likelihood():
    program = on_scanflow(hmm)
    draws = {"tilt": jnp.array([0.4, -1.0]), "gap": jnp.array([1.3, 0.6])}
    states = jax.jit(jax.vmap(lambda key, p: sf.sample_states(key, program, p)))(KEYS[:2], draws)

    pointwise = log_likelihood(program, {**draws, **states})

    means = draws["gap"][:, None] * (2 * states["z"] - 1)
    assert set(pointwise) == {"y"}
    assert_allclose(pointwise["y"], stats.norm.logpdf(SERIES, means, 0.9))


def test_fitted_chain_forecasts_from_its_last_state():
    def model(m):
        m.scan(Chain(m).step, 0, None, length=6)

    best = sf.viterbi(on_scanflow(hmm), PARAMS)
    fitted = handlers.condition(on_scanflow(model), {**PARAMS, **best, "y": SERIES})
    paths = Predictive(fitted, num_samples=DRAWS, return_sites=["z"], parallel=True)(KEYS[0])["z"]

    weights = np.array([[3.0, 1.0], [2.0, 5.0]]) * np.exp([0, PARAMS["tilt"]])
    transition = weights / weights.sum(1, keepdims=True)
    expected = [np.linalg.matrix_power(transition, n)[best["z"][-1], 1] for n in (1, 2)]
    assert (paths[:, :4] == best["z"]).all()
    assert_allclose(paths[:, 4:].mean(0), expected, atol=4 * 0.5 / np.sqrt(DRAWS))


def test_infer_discrete_decodes_the_observed_part_of_a_forecast():
    def model(m):
        m.scan(Chain(m, noise=0.05).step, 0, None, length=5)

    given = {"tilt": 0.0, "gap": 1.0, "y": np.array([1.0, -1.0, 1.0])}
    program = handlers.condition(handlers.seed(on_scanflow(model), 0), given)
    decoding = handlers.trace(infer_discrete(config_enumerate(program), -1, 0, KEYS[0]))
    states = jax.jit(lambda: decoding.get_trace()["z"]["value"])()

    assert states.shape == (5,)
    assert_array_equal(states[:3], [1, 0, 1])
