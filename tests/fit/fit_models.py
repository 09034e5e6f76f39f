"""Small models with known posteriors, for the tests of `sf.fit`."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample

import scanflow as sf

fit = partial(sf.fit, progress=False)
RANDOM = np.random.default_rng(0)
WALK = 5 + (0.3 * RANDOM.normal(size=30)).cumsum() + 0.5 * RANDOM.normal(size=30)
COUNTS = RANDOM.poisson(np.exp(2 + (0.3 * RANDOM.normal(size=30)).cumsum()))
REGIMES = np.repeat([-1.0, 2.0, -1.0], 3) + 0.7 * RANDOM.normal(size=9)


def mean_only(y):
    sample("y", dist.Normal(sample("mean", dist.Normal(0, 10)), 1), obs=y)


def level(y, reads_last=False):
    """Its start and its prior's scale are numbers from the data."""
    sd = sample("sd", dist.HalfNormal(np.nanstd(y)))

    def step(x, y_t):
        x = sample("x", dist.Normal(x, sd))
        sf.observe("y", dist.Normal(x, 0.5), y_t)
        return x, None

    last, _ = sf.scan(step, y[0], y)
    if reads_last:
        sample("after", dist.StudentT(3, last), obs=4.0)


def counts(y):
    sd = sample("sd", dist.HalfNormal(0.5))

    def step(x, y_t):
        x = sample("x", dist.Normal(x, sd))
        sample("y", dist.Poisson(jnp.exp(x)), obs=y_t)
        return x, None

    sf.scan(step, np.log(y.mean()), y)


def regimes(y, scan=sf.scan):
    high = sample("high", dist.Normal(2, 1))

    def step(z, y_t):
        z = sample("z", dist.Bernoulli(0.2 + 0.6 * z))
        sample("y", dist.Normal(jnp.where(z, high, -1), 0.7), obs=y_t)
        return z, None

    scan(step, 0, y)


def rates(y):
    """A Gamma rate for each count, up to the first NaN."""

    def step(_, y_t):
        sf.break_if(jnp.isnan(y_t))
        return None, sample("y", dist.Poisson(sample("rate", dist.Gamma(2, 1))), obs=y_t)

    sf.scan(step, None, y)


def two_modes(log_ratio=0.0):
    """The mode at +2 has `exp(log_ratio)` times the mass of the one at -2."""
    root = sample("root", dist.Normal())
    numpyro.factor("tilt", log_ratio * root / 4)
    sample("square", dist.Normal(root**2, 0.05), obs=4.0)


def walled():
    """A tuned step is too long for the wall on the right, so the first attempt diverges."""
    numpyro.factor("wall", -jnp.exp(5 * (sample("w", dist.Normal()) - 1)))


def draws_of(posterior):
    return posterior._contents.draws
