"""One generated law, written and fitted in several ways, has one set of scores."""

import os
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats
from support.grid_filter import assert_terms, scalar_filter

import scanflow as sf

SEEDS = range(2 + int(os.environ.get("SCANFLOW_EXTRA_SEEDS", 0)))


class Law:
    """An autoregression with a drift. Even seeds have normal noise, and odd ones give counts."""

    def __init__(self, seed):
        random, self.has_counts = np.random.default_rng(seed), seed % 2
        self.memory, self.scale, self.noise = random.uniform(
            [0.5, 0.2, 0.3], [1, 0.5, 0.8]
        ).tolist()
        self.drift, x, path = random.normal(0, 0.1), 1.0, []
        for _ in range(random.integers(8, 20)):
            path.append(x := self.moves(x).rvs(random_state=random))
        self.y = self.emits(np.array(path)).rvs(random_state=random).astype("float32")
        self.y[1:][random.random(len(path) - 1) < 0.2] = np.nan
        if not self.has_counts:
            self.y[-1] = 8  # nothing could foresee it, but a smoothed path has seen it

    def moves(self, x):
        return stats.norm(self.drift + self.memory * x, self.scale)

    def emits(self, x):
        return stats.poisson(np.exp(x)) if self.has_counts else stats.norm(x, self.noise)

    def observe(self, x, y):
        sf.observe(
            "y", dist.Poisson(jnp.exp(x)) if self.has_counts else dist.Normal(x, self.noise), y
        )

    def centred(self, y, method=None):
        drift = sample("drift", dist.Normal())

        def step(x, y):
            law = dist.Normal(drift + self.memory * x, self.scale)
            self.observe(x := sample("x", law, infer={"accelerate": method}), y)
            return x, None

        sf.scan(step, 1.0, y)

    def non_centred(self, y):
        drift = sample("drift", dist.Normal())

        def step(x, y):
            self.observe(x := drift + self.memory * x + self.scale * sample("x", dist.Normal()), y)
            return x, None

        sf.scan(step, 1.0, y)

    def as_observed(self, y):
        """The innovations form, which has no hidden state."""
        drift = sample("drift", dist.Normal())

        def step(belief, y):
            mean, variance = (
                drift + self.memory * belief[0],
                self.memory**2 * belief[1] + self.scale**2,
            )
            y = sf.observe("y", dist.Normal(mean, jnp.sqrt(variance + self.noise**2)), y)
            gain = jnp.where(jnp.isnan(y), 0, variance / (variance + self.noise**2))
            return (mean + gain * jnp.nan_to_num(y - mean), (1 - gain) * variance), None

        sf.scan(step, (1.0, 0.0), y)


WAYS = {
    "left alone": lambda law: partial(law.centred, method=False),
    "non-centred": lambda law: law.non_centred,
    "observed": lambda law: law.as_observed,
    "whitened": lambda law: sf.accelerate(partial(law.centred, method="whiten"), law.y),
    "as accelerate chooses": lambda law: sf.accelerate(law.centred, law.y),
    "wrapped": lambda law: handlers.seed(sf.accelerate(law.centred, law.y), 0),
    "reparameterised": lambda law: handlers.reparam(law.centred, {"x": LocScaleReparam(0)}),
}
CASES = [(seed, way) for way in WAYS for seed in SEEDS if way != "observed" or seed % 2 == 0]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("seed", "way"), CASES)
def test_the_terms_depend_on_the_law_alone(seed, way):
    law = Law(seed)
    expected = scalar_filter(np.linspace(-8, 12, 1500), 1.0, law.moves, law.emits, law.y).terms
    draws = {"drift": np.full(1, law.drift, "float32")}
    draws |= dict.fromkeys(["x", "x_decentered"], np.nan_to_num(law.y)[None])
    if way in ("as accelerate chooses", "wrapped") and not law.has_counts:
        del draws["x"]
    found = sf.Posterior(WAYS[way](law), draws, law.y).log_likelihood()["y"][0]
    if law.has_counts:
        assert_terms(found, expected)
    else:
        assert_allclose(found.filled(0), expected, rtol=1e-4, atol=1e-4)
