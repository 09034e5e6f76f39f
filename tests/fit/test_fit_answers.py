"""`sf.fit` against posteriors that are known in closed form or by quadrature."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from fit_models import (
    REGIMES,
    WALK,
    draws_of,
    fit,
    level,
    mean_only,
    rates,
    regimes,
    two_modes,
    walled,
)
from numpy.testing import assert_allclose
from numpyro import handlers, plate, sample
from numpyro.contrib import control_flow
from scipy import special, stats
from support.posteriors import assert_moments

import scanflow as sf

KEY = jax.random.key(0)


def moments(grid, log_density):
    weights = special.softmax(log_density)
    return weights @ grid, np.sqrt(weights @ (grid - weights @ grid) ** 2)


def test_a_regression_with_correlated_columns_on_wild_scales_takes_few_gradients():
    random, scales = np.random.default_rng(0), np.logspace(-3, 3, 8)
    x = (random.normal(size=(200, 8)) @ random.normal(size=(8, 8)) + 5) * scales
    y = x @ (random.normal(size=8) / scales) + random.normal(size=200)

    def model():
        sample("y", dist.Normal(x @ sample("b", dist.Normal(0, 1e4).expand([8]))), obs=y)

    posterior, covariance = fit(0, model), np.linalg.inv(x.T @ x + 1e-8 * np.eye(8))
    assert_moments(draws_of(posterior)["b"], covariance @ x.T @ y, np.diag(covariance) ** 0.5)
    assert posterior.diagnostics.converged and posterior.diagnostics.gradients < 40 * 400


def test_a_posterior_far_beyond_the_precision_of_its_first_energies():
    y = 1e6 + np.random.default_rng(0).normal(0, 10, 1000)

    def model():
        sample("y", dist.Normal(sample("mean", dist.Normal(0, 1e6)), 10), obs=y)

    for seed in range(4):
        assert_moments(draws_of(fit(seed, model))["mean"], y.mean(), 10 / 1000**0.5)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("accelerate", [True, False])
def test_a_level_with_gaps(accelerate):
    y, times = np.where(np.arange(30) % 7 == 3, np.nan, WALK), np.arange(1, 31)
    seen, grid = ~np.isnan(y), np.linspace(0.005, 2, 400)
    walk = np.minimum.outer(times, times)[seen][:, seen]
    laws = (stats.multivariate_normal(cov=s**2 * walk + 0.25 * np.eye(len(walk))) for s in grid)
    density = [x.logpdf(y[seen] - y[0]) for x in laws] + stats.norm.logpdf(grid, 0, np.nanstd(y))

    posterior = fit(1, level, y, accelerate=accelerate)

    assert ("x" in draws_of(posterior)) != accelerate
    found = posterior.sample(KEY)
    assert found["x"].shape[1:] == (30,)
    assert_moments(found["sd"], *moments(grid, density))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("scan", [sf.scan, control_flow.scan], ids=["ours", "numpyro's"])
def test_discrete_states_are_summed_out_with_no_annotation(scan):
    paths, grid = np.array(list(itertools.product([0, 1], repeat=9))), np.linspace(-2, 6, 400)
    before = np.pad(paths[:, :-1], [(0, 0), (1, 0)])
    priors = stats.bernoulli.logpmf(paths, 0.2 + 0.6 * before).sum(1)
    terms = stats.norm.logpdf(REGIMES, np.where(paths, grid[:, None, None], -1), 0.7).sum(2)
    density = special.logsumexp(priors + terms, 1) + stats.norm.logpdf(grid, 2)

    draws = draws_of(fit(0, regimes, REGIMES, scan=scan))

    assert draws.keys() == {"high"}
    assert_moments(draws["high"], *moments(grid, density))


def test_a_mixture_outside_loops():
    def model(y):
        share = sample("share", dist.Uniform())
        with plate("n", len(y)):
            sample("y", dist.Normal(3 * sample("z", dist.Bernoulli(share)) - 1), obs=y)

    grid = np.linspace(0, 1, 500)
    low, high = stats.norm.pdf(REGIMES, [[-1], [2]])
    density = np.log(np.outer(1 - grid, low) + np.outer(grid, high)).sum(1)
    assert_moments(draws_of(fit(0, model, REGIMES))["share"], *moments(grid, density))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("wrap", [None, "by hand", "in a partial"])
def test_a_packed_site(wrap):
    y = np.array([3, 0, 7, np.nan, np.nan])
    model = rates if wrap is None else sf.accelerate(rates, y)
    model = partial(model) if wrap == "in a partial" else model
    found = fit(0, model, y, init={"rate": 2.0}).sample(KEY)["rate"]
    assert found.mask.all(0).tolist() == [False] * 3 + [True] * 2
    assert_moments(found[:, :3], (2 + y[:3]) / 2, np.sqrt(2 + y[:3]) / 2)


def test_a_model_whose_only_latents_are_integrated_out():
    posterior = fit(0, handlers.substitute(level, {"sd": 0.5}), np.array([1.0, 3.0]))
    prior = 0.25 * np.array([[1, 1], [1, 2]])
    covariance = np.linalg.inv(np.linalg.inv(prior) + 4 * np.eye(2))
    assert posterior.diagnostics.converged and not posterior.summary()
    assert_moments(posterior.sample(KEY)["x"], 1 + covariance @ [0, 8], np.diag(covariance) ** 0.5)


def test_supports_that_move_params_and_constant_entries():
    def model():
        top = sample("top", dist.Uniform(0, numpyro.param("bound", 2.0)))
        sample("below", dist.Uniform(0, top))
        sample("factor", dist.LKJCholesky(2))
        numpyro.deterministic("twice", 2 * top)

    posterior = fit(0, model)
    found = posterior.sample(KEY)
    assert posterior.diagnostics.converged
    assert_moments(found["below"] / found["top"], 0.5, 12**-0.5)
    assert_moments(found["twice"], 2, 4 * 12**-0.5)
    assert_moments(found["factor"][:, 1, 0], 0, 3**-0.5)


def test_a_subsampled_plate_is_fitted_whole():
    def model():
        mean = sample("mean", dist.Normal(0, 10))
        with plate("n", 30, subsample_size=5) as rows:
            sample("y", dist.Normal(mean), obs=jnp.asarray(WALK)[rows])

    assert_moments(draws_of(fit(0, model))["mean"], WALK.sum() / 30.01, 30.01**-0.5)


def test_float64(float64):
    draws = draws_of(fit(0, mean_only, WALK))["mean"]
    assert draws.dtype == "float64"
    assert_moments(draws, WALK.sum() / 30.01, 30.01**-0.5)


def test_an_epidemic_that_overflows_at_a_uniform_start():
    y = np.random.default_rng(0).poisson(50, 150)

    def model():
        growth = sample("growth", dist.Normal(0, 3))

        def day(cases, y_t):
            sample("y", dist.Poisson(cases), obs=y_t)
            return cases * jnp.exp(3 * growth), None

        sf.scan(day, 50.0, y)

    grid = np.linspace(-1e-3, 1e-3, 2000)
    density = stats.poisson.logpmf(y, 50 * np.exp(3 * np.outer(grid, np.arange(150)))).sum(1)
    for seed in range(3):
        assert_moments(draws_of(fit(seed, model))["growth"], *moments(grid, density))


@pytest.mark.parametrize("log_ratio", [0.0, 4.0])
def test_a_second_mode_is_seen(log_ratio):
    for seed in range(3):
        with pytest.warns(UserWarning, match=r"'root' \(R-hat .*several modes.*`init`"):
            posterior = fit(seed, two_modes, log_ratio, max_draws=800)
        assert posterior.diagnostics.converged is False and len(draws_of(posterior)["root"]) == 800


def test_a_chain_in_a_mode_of_negligible_mass_joins_the_others():
    for seed in range(3):
        assert_allclose(draws_of(fit(seed, two_modes, 24.0))["root"], 2, atol=0.1)


def test_init_chooses_the_mode():
    first = fit(0, two_modes, init={"root": -1.5})
    assert_allclose(draws_of(first)["root"], -2, atol=0.1)
    assert_allclose(draws_of(fit(1, two_modes, 1.0, init=first))["root"], -2, atol=0.1)


def test_a_smaller_step_cures_divergences():
    grid = np.linspace(-6, 2, 2000)
    posterior = fit(0, walled)
    assert posterior.diagnostics.converged and posterior.diagnostics.divergences == 0
    assert posterior._contents.statistics["accept_prob"].mean() > 0.93
    assert_moments(
        draws_of(posterior)["w"], *moments(grid, -(grid**2) / 2 - np.exp(5 * (grid - 1)))
    )


def test_divergences_that_persist_are_counted_and_located():
    def model():
        sample("other", dist.Normal())
        sample("y", dist.Uniform(0, sample("top", dist.Exponential(1))), obs=np.array([1.0, 9.0]))

    with pytest.warns(UserWarning, match="diverged even with a smaller step"):
        posterior = fit(0, model, max_draws=400)
    assert posterior.diagnostics.divergences > 0 and posterior.diagnostics.converged is False
    assert draws_of(posterior)["top"].min() >= 9


def test_init_chooses_the_mode_of_a_series():
    def model():
        def step(x, _):
            x = sample("x", dist.Normal(x, 2.0))
            return x, sample("y", dist.Normal(x**2, 0.3), obs=9.0)

        sf.scan(step, 0.0, length=3)

    for start in 3.0, -3.0:
        assert_allclose(draws_of(fit(0, model, init={"x": start}))["x"], start, atol=0.4)


@pytest.mark.slow
def test_masked_latents_do_not_hold_up_the_fit():
    y = np.array([0.5, np.nan, 1.5])

    def model():
        mean = sample("mean", dist.Normal())
        with plate("n", 3):
            sample("y", dist.Normal(mean), obs=np.nan_to_num(y), obs_mask=~np.isnan(y))

    posterior = fit(0, model)
    assert posterior.diagnostics.converged and list(posterior.summary()) == [
        "mean",
        "y_unobserved[1]",
    ]
    assert_moments(draws_of(posterior)["mean"], 2 / 3, 3**-0.5)


def test_priors_without_moments():
    def model():
        sample("a", dist.InverseGamma(2.0, 1.0))
        sample("b", dist.InverseGamma(1.0, 1.0))
        sample("c", dist.Pareto(1.0, 1.0))

    draws = draws_of(fit(0, model))
    assert_moments(1 / draws["a"], 2, 2**0.5)
    assert_moments(np.log(draws["c"]), 1, 1)
