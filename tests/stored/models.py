"""The models behind the stored pickles, which name this module and these functions."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

import scanflow as sf

Y = np.array([1.0, 0, 2, np.nan, 4, 3])


def level(y, total=None):
    """It is marginalised. With a `total`, NUTS keeps its last state."""
    scale = sample("scale", dist.LogNormal())

    def step(x, y_t):
        x = sample("x", dist.Normal(x, scale))
        sf.observe("y", dist.Normal(x, 0.5), y_t)
        return x, None

    last, _ = sf.scan(step, 0.0, y)
    if total is not None:
        sample("total", dist.Normal(last, 1.0), obs=total)


def counts(y):
    """It is whitened."""
    scale = sample("scale", dist.LogNormal(-1.0, 0.3))

    def step(x, y_t):
        x = sample("x", dist.Normal(x, scale), infer={"accelerate": "whiten"})
        sf.observe("y", dist.Poisson(jnp.exp(x)), y_t)
        return x, None

    sf.scan(step, 0.0, y)


def rates(y):
    """It is packed."""
    scale = sample("scale", dist.LogNormal())

    def step(_, y_t):
        sf.break_if(jnp.isnan(y_t))
        sample("y", dist.Poisson(sample("x", dist.Gamma(2.0, 1 / scale))), obs=y_t)
        return None, None

    sf.scan(step, None, y)


def regimes(y):
    """It is summed out."""
    scale = sample("scale", dist.LogNormal())

    def step(_, y_t):
        x = sample("x", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        return None, sf.observe("y", dist.Normal(3 * x, scale), y_t)

    sf.scan(step, None, y)
