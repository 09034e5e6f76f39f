"""Stock MCMC kernels, initialisation and chain methods on models with loops."""

import os
import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, infer, sample
from scipy import special, stats
from support.posteriors import assert_frequencies, assert_moments
from support.runs import assert_close, fit, potential_and_gradient
from support.toy_models import NOISE, XS, YS, T, ar1, ar1_joint, ar1_posterior, ar1_step, chain

import scanflow as sf

LIVE = 3


def stopped_series():
    def step(previous, row):
        t, y = row
        sf.break_if(t == LIVE)
        deterministic("doubled", 2 * sample("wait", dist.Gamma(3.0, 2.0)))
        return ar1_step(previous, y)

    padded = np.where(np.arange(T) < LIVE, YS, np.nan)
    sf.scan(step, 0.0, (np.arange(T), padded), name="life")


@pytest.fixture(scope="module")
def fitted():
    return fit(infer.NUTS(stopped_series), num_chains=2, chain_method="sequential", draws=600)


@pytest.mark.every_version
@pytest.mark.slow
def test_live_entries_have_the_exact_posterior(fitted):
    draws = fitted.get_samples()
    assert_moments(draws["x"][:, :LIVE], *ar1_posterior(YS[:LIVE]))
    assert_moments(draws["wait"][:, :LIVE], 1.5, np.sqrt(3) / 2)


@pytest.mark.slow
def test_dead_latents_stay_tame(fitted):
    draws = fitted.get_samples()
    assert_moments(draws["x"][:, LIVE:], 0, 1)
    assert_moments(np.log(draws["wait"][:, LIVE:]), 0, 1)
    assert not fitted.get_extra_fields()["diverging"].any()


def test_samples_hold_the_users_sites_and_no_others(fitted):
    draws = fitted.get_samples()
    assert set(draws) == {"x", "wait", "doubled", "life_active", "life_steps", "life_code"}
    assert_close(draws["doubled"], 2 * draws["wait"] * (np.arange(T) < LIVE))
    assert np.all(draws["life_steps"] == LIVE)


def test_a_pickled_sampler_keeps_its_draws_and_runs_on(fitted):
    restored = pickle.loads(pickle.dumps(fitted))
    assert_close(restored.get_samples()["x"], fitted.get_samples()["x"])
    restored.post_warmup_state = restored.last_state
    restored.run(restored.post_warmup_state.rng_key)
    assert_moments(restored.get_samples()["x"][:, :LIVE], *ar1_posterior(YS[:LIVE]))


@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::UserWarning", "ignore::RuntimeWarning"
)
def test_arviz_and_loo(fitted):
    import arviz

    data = arviz.from_numpyro(fitted, log_likelihood=True)
    assert list(data.log_likelihood.data_vars) == ["y"]
    xs = np.asarray(data.posterior["x"])
    expected = stats.norm.logpdf(YS, xs, NOISE) * (np.arange(T) < LIVE)
    assert_close(data.log_likelihood["y"].values, expected)
    live = data.isel(y_dim_0=slice(LIVE))
    assert arviz.loo(live).n_data_points == LIVE


@pytest.mark.slow
def test_vectorised_chains_on_a_reversed_loop():
    kernel = infer.NUTS(partial(ar1, sf, reverse=True))
    draws = fit(kernel, num_chains=2, chain_method="vectorized", draws=500).get_samples()
    assert_moments(draws["x"][:, ::-1], *ar1_posterior(YS[::-1]))


@pytest.mark.slow
def test_parallel_chains():
    script = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
from numpyro.infer import NUTS
import scanflow as sf
from support.posteriors import assert_moments
from support.runs import fit
from support.toy_models import YS, ar1, ar1_posterior

mcmc = fit(NUTS(lambda: ar1(sf, stop_at=3)), num_chains=2, chain_method="parallel", draws=500)
assert mcmc.chain_method == "parallel"
assert_moments(mcmc.get_samples()["x"][:, :3], *ar1_posterior(YS[:3]))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.slow
def test_a_continuous_latent_decides_the_exit():
    def model():
        *_, status = chain(
            sf, lambda _: dist.Normal(), 3, until=lambda x: x > 0, with_status=True, name="life"
        )
        sample("count", dist.Normal(status.steps), obs=2.5)

    weights = np.array([0.5, 0.25, 0.25]) * stats.norm.pdf(2.5, [1, 2, 3])
    kernel = infer.NUTS(model, step_size=0.5, adapt_step_size=False, adapt_mass_matrix=False)
    steps = fit(kernel, draws=4000).get_samples()["life_steps"]
    assert_frequencies(steps - 1, weights / weights.sum())


SIGNALS = np.array([0.1, -0.2, 0.15])


def lifetime():
    hazard = sample("hazard", dist.Beta(2.0, 3.0))

    def step(_, signal):
        sf.break_if(sample("fails", dist.Bernoulli(hazard)) == 1)
        sample("signal", dist.Normal(0.0, 0.25), obs=signal)
        return None, None

    sf.scan(step, None, SIGNALS, name="life")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(lambda: infer.DiscreteHMCGibbs(infer.NUTS(lifetime)), id="DiscreteHMCGibbs"),
        pytest.param(
            lambda: infer.MixedHMC(
                infer.HMC(lifetime, trajectory_length=1.2), num_discrete_updates=6
            ),
            id="MixedHMC",
        ),
    ],
)
def test_a_discrete_latent_decides_the_exit(kernel):
    survived = np.arange(len(SIGNALS) + 1)
    failed = survived < len(SIGNALS)
    likelihoods = np.cumprod([1, *stats.norm.pdf(SIGNALS, 0, 0.25)])
    weights = special.beta(2 + failed, 3 + survived) * likelihoods
    draws = fit(kernel(), draws=4000).get_samples()
    assert_frequencies(draws["life_steps"], weights / weights.sum())


def start_of(model, strategy):
    info = infer.util.initialize_model(jax.random.key(0), model, init_strategy=strategy)
    assert np.isfinite(info.param_info.potential_energy)
    return info.param_info.z["x"]


@pytest.mark.parametrize(
    "strategy", [infer.init_to_median, infer.init_to_mean, infer.init_to_sample]
)
def test_initial_values_from_the_prior_follow_the_carry(strategy):
    model = partial(chain, sf, lambda x: dist.Normal(x + 3, 1e-5))
    assert_close(start_of(model, strategy), 3 * np.arange(1, T + 1))


def test_initial_values_in_unconstrained_space():
    model = partial(chain, sf, lambda x: dist.Uniform(x, x + 1), until=lambda x: x > 1)
    assert_close(start_of(model, infer.init_to_feasible), np.zeros(T))
    scattered = start_of(model, infer.init_to_uniform(radius=0.5))
    assert len(np.unique(scattered)) == T
    assert np.abs(scattered).max() < 0.5


def test_init_to_value_takes_a_whole_series():
    assert_close(start_of(partial(ar1, sf, stop_at=2), infer.init_to_value(values={"x": XS})), XS)


def test_forward_mode_initialisation():
    info = infer.util.initialize_model(
        jax.random.key(0), partial(ar1, sf, stop_at=0), forward_mode_differentiation=True
    ).param_info
    assert_close(info.z_grad["x"], info.z["x"])


def test_double_precision(float64):
    potential, gradient = potential_and_gradient(partial(ar1, sf, init=0, stop_at=LIVE), x=XS)
    assert potential.dtype == gradient["x"].dtype == jnp.float64
    expected = ar1_joint(XS[:LIVE], YS[:LIVE]) + stats.norm.logpdf(XS[LIVE:]).sum()
    assert_close(-potential, expected, 1e-12)
