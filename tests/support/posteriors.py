"""Compare MCMC draws with known moments, allowing for Monte Carlo error."""

import numpy as np
from numpyro.diagnostics import effective_sample_size


def assert_mean(draws, mean, sd, mean_error=0.0, label=""):
    """The chain has mixed, and its mean is within four standard errors."""
    draws = np.asarray(draws, float)
    size = np.minimum(effective_sample_size(draws[None]), len(draws))
    assert np.all(size > 100), f"{label} has an effective sample size of {size}"
    error = np.hypot(sd / np.sqrt(size), mean_error)
    np.testing.assert_array_less(np.abs(draws.mean(0) - mean) / error, 4, label)


def assert_moments(draws, mean, sd, mean_error=0.0, label=""):
    assert_mean(draws, mean, sd, mean_error, label)
    np.testing.assert_allclose(np.std(draws, 0) / sd, 1, rtol=0.2, err_msg=label)


def assert_frequencies(draws, probabilities):
    """`draws` takes the value k with the k-th probability."""
    indicators = np.asarray(draws)[:, None] == np.arange(len(probabilities))
    assert_mean(indicators, probabilities, np.sqrt(probabilities * (1 - probabilities)))
