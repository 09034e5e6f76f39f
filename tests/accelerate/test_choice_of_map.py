"""A scalar series gets a recursion or an eigenbasis, by its members, its length and the effects."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample

import scanflow as sf

RECURSION, BASIS = "by a recursion", "in an eigenbasis"


def model(counts, effects):
    sd = sample("sd", dist.LogNormal(-2, 0.5))
    shift = sample("effect", dist.Normal(0, sd).expand([effects]).to_event()).mean()

    def step(level, y):
        level = sample("x", dist.Normal(level, sd))
        sample("y", dist.Poisson(jnp.exp(3 + shift + level)), obs=y)
        return level, None

    with plate("members", counts.shape[1]):
        sf.scan(step, jnp.zeros(counts.shape[1]), counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "members", "effects", "choice"),
    [(256, 7, 12, RECURSION), (257, 8, 1, RECURSION), (256, 8, 1, BASIS), (20, 7, 13, BASIS)],
)
def test_each_side_of_the_thresholds(steps, members, effects, choice):
    random = np.random.default_rng(0)
    counts = random.poisson(np.exp(3 + 0.1 * random.normal(size=(steps, members)).cumsum(0)))
    fast = sf.accelerate(model, counts, effects)
    assert f"x: whiten ({choice}" in str(sf.explain(fast, counts, effects))
