"""Each rewritten step, at a size where its rewriting applies, against a posterior on a grid."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy import linalg, special, stats
from support.jaxprs import count, program
from support.posteriors import assert_moments
from support.runs import as_a_parallel_chain, fit

import scanflow as sf

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

GRID = np.linspace(0.1, 0.9, 161)
RANDOM = np.random.default_rng(0)
Y, WEIGHTS = RANDOM.normal(0, 0.5, (20, 6)), RANDOM.normal(size=(6, 6)) / 3


def unknown():
    return sample("a", dist.Uniform(0.1, 0.9))


def assert_posterior(draws, log_likelihood):
    weights = special.softmax(list(map(log_likelihood, GRID)))
    mean = weights @ GRID
    assert_moments(np.ravel(draws), mean, np.sqrt(weights @ (GRID - mean) ** 2))


def test_a_recurrence_through_a_matrix():
    def model():
        weights = unknown() * WEIGHTS

        def step(state, y):
            sf.break_if(jnp.isnan(y[0]))
            sample("y", dist.Normal(state, 0.5).to_event(1), obs=y)
            return jnp.tanh(weights @ state + y), None

        sf.scan(step, np.ones(6), np.r_[Y, np.nan * Y])

    def log_likelihood(a):
        state, total = np.ones(6), 0.0
        for y in Y:
            total += stats.norm.logpdf(y, state, 0.5).sum()
            state = np.tanh(a * WEIGHTS @ state + y)
        return total

    assert_posterior(fit(NUTS(model)).get_samples()["a"], log_likelihood)


def test_learners_who_index_their_values():
    choices = np.random.default_rng(1).integers(-1, 3, Y.T.shape)

    def model():
        a = unknown()

        def trial(q, row):
            sf.continue_if(row[0] < 0)
            sample("choice", dist.Categorical(logits=3 * q), obs=row[0])
            return q.at[row[0]].add(a * (row[1] - q[row[0]])), None

        sf.map(lambda own: sf.scan(trial, jnp.zeros(3), own), (choices, Y.T))

    def log_likelihood(a):
        total = 0.0
        for own in zip(choices, Y.T, strict=True):
            q = np.zeros(3)
            for choice, reward in (x for x in zip(*own, strict=True) if x[0] >= 0):
                total += special.log_softmax(3 * q)[choice]
                q[choice] += a * (reward - q[choice])
        return total

    assert_posterior(fit(NUTS(model)).get_samples()["a"], log_likelihood)


def test_a_parallel_scan_with_a_reset(accelerator):
    def model():
        a = unknown()

        def step(average, row):
            average = jnp.where(row[1], 0.0, a * average + row[0])
            return average, average

        _, averages = sf.scan(step, 0.0, (np.r_[0, Y[:, 0]], np.arange(21) == 0))
        sample("y", dist.Normal(averages[1:]), obs=Y[:, 1])

    def log_likelihood(a):
        averages = [np.polyval(Y[: t + 1, 0], a) for t in range(len(Y))]
        return stats.norm.logpdf(Y[:, 1], averages).sum()

    assert_posterior(fit(NUTS(model)).get_samples()["a"], log_likelihood)


def test_a_shared_solve_in_a_parallel_chain():
    def model():
        law = dist.MultivariateNormal(scale_tril=unknown() * (jnp.eye(6) + jnp.tri(6, k=-1) / 4))
        sf.scan(lambda _, y: (None, sample("y", law, obs=y)), None, Y)

    def draws(seed):
        mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False)
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples()["a"]

    root = np.eye(6) + np.tri(6, k=-1) / 4
    assert_posterior(
        as_a_parallel_chain(draws)(0),
        lambda a: stats.multivariate_normal.logpdf(Y, cov=a**2 * root @ root.T).sum(),
    )


def test_a_fit_that_factorises_more_matrices_than_one_call_takes():
    generator = np.array([[-1, 1, 0], [1, -3, 2], [0, 1, -1]], "float32")
    gaps, stayed = np.tile([0.5, 1, 2], 100), np.arange(300) % 5 < 3

    def model():
        a = unknown()

        def visit(row):
            sample(
                "y", dist.Bernoulli(jax.scipy.linalg.expm(a * row[0] * generator)[0, 0]), obs=row[1]
            )

        sf.map(visit, (gaps, stayed))

    def log_likelihood(a):
        chances = linalg.expm(a * gaps[:3, None, None] * generator)[:, 0, 0]
        return stats.bernoulli.logpmf(stayed, np.tile(chances, 100)).sum()

    assert_posterior(
        sf.fit(0, model, progress=False).sample(jax.random.key(0))["a"].data, log_likelihood
    )


def test_a_long_marginalised_vector_series_in_a_parallel_chain():
    """Its gains take several calls of LAPACK, and its noise has a shared factor."""
    y, root = np.random.default_rng(2).normal(size=(250, 6)), np.eye(6) + np.tri(6, k=-1) / 4

    def model(a):
        def step(state, y_t):
            state = sample("x", dist.Normal(a * state).to_event(1))
            sample("y", dist.MultivariateNormal(state, scale_tril=root), obs=y_t)
            return state, None

        sf.scan(step, np.zeros(6), y)

    def expected(a):
        response = np.tril(a ** np.abs(np.subtract.outer(*[np.arange(len(y))] * 2)))
        noises, axes = np.linalg.eigh(root @ root.T)
        covariances = (response @ response.T + noise * np.eye(len(y)) for noise in noises)
        pairs = zip((y @ axes).T, covariances, strict=True)
        return sum(stats.multivariate_normal.logpdf(own, cov=cov) for own, cov in pairs)

    fast = sf.accelerate(model, 0.5)
    density = as_a_parallel_chain(jax.value_and_grad(lambda a: log_density(fast, (a,), {}, {})[0]))
    found = program(density, 0.5)
    assert count(found, "scanflow_solve") and count(found, "triangular_solve", outside="cond") > 1
    slope = (expected(0.5001) - expected(0.4999)) / 2e-4
    assert_allclose(density(0.5), [expected(0.5), slope], rtol=1e-4)
