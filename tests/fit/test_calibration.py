"""Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman 2018).

If the parameters come from the prior and the data from them, the rank of each true value among
the posterior's draws is uniform. NumPy simulates the data, by the plain loop.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from fit_models import draws_of, fit
from numpyro import sample
from scipy import stats

import scanflow as sf

LENGTH = 12


def autoregression(y):
    pull, noise = sample("pull", dist.Uniform(-1, 1)), sample("noise", dist.LogNormal(0, 0.5))
    sf.scan(lambda x, y_t: (sample("y", dist.Normal(pull * x, noise), obs=y_t), None), 0.0, y)


def simulate_autoregression(random):
    truth, y = {"pull": random.uniform(-1, 1), "noise": random.lognormal(0, 0.5)}, [0.0]
    for _ in range(LENGTH):
        y.append(random.normal(truth["pull"] * y[-1], truth["noise"]))
    return truth, np.array(y[1:])


def hidden_walk(y):
    sd = sample("sd", dist.LogNormal(-1.5, 0.4))

    def step(x, y_t):
        x = sample("x", dist.Normal(x, sd), infer={"accelerate": "whiten"})
        return x, sample("y", dist.Poisson(jnp.exp(x)), obs=y_t)

    sf.scan(step, 2.0, y)


def simulate_hidden_walk(random):
    path = 2 + random.normal(0, sd := random.lognormal(-1.5, 0.4), LENGTH).cumsum()
    return {"sd": sd, "x": path}, random.poisson(np.exp(path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "simulate", "runs"),
    [(autoregression, simulate_autoregression, 100), (hidden_walk, simulate_hidden_walk, 30)],
)
def test_ranks_are_uniform(model, simulate, runs, optimised):
    random, ranks = np.random.default_rng(0), []
    for seed in range(runs):
        truth, y = simulate(random)
        draws = draws_of(fit(seed, model, y))
        ranks.append(np.hstack([(draws[name] < x).mean(0) for name, x in truth.items()]))
    # The distance from the middle shows a posterior that is too wide or too narrow.
    statistics = np.hstack([ranks, np.abs(2 * np.array(ranks) - 1)])
    assert stats.kstest(statistics, "uniform").pvalue.min() > 0.01 / statistics.shape[1]
