"""A new way to integrate sites out needs its own class and one entry in `KINDS`, and no more."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.infer.util import log_density
from scipy import stats

import scanflow as sf
from scanflow._chains import kinds
from scanflow._chains.planned import PlannedChain
from scanflow._sites.layers import each_entry, unwrapped


class GammaPoisson(PlannedChain):
    """Enough for the model below: one gamma rate in a step, read by one count."""

    method, families, law = "marginalize", frozenset({"Gamma"}), "gamma"

    def prove(self):
        return dict.fromkeys(self.names, "it is carried") if self.state else {}

    def describe(self):
        return "a gamma rate integrated out"

    def finish(self, results, stacks):
        (rate,), (count,), sites = self.latents.values(), self.readers, list(stacks.sites)
        prior, data = sites[rate.position], sites[count.position]

        def marginal(law, y):
            return dist.GammaPoisson(unwrapped(law).concentration, unwrapped(law).rate).log_prob(y)

        sites[count.position] = data._replace(log_prob=each_entry(prior.fn, marginal, data.value))
        sites[rate.position] = prior._replace(log_prob=jnp.zeros_like(prior.log_prob))
        return self.without_values(stacks._replace(sites=sites), [])


def test_accelerate_finds_and_uses_it_beside_a_normal_chain(monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", (GammaPoisson, *kinds.KINDS))
    counts, y = np.array([3, 0, 5]), np.array([0.5, 1.0, -1.0], "float32")

    def model():
        def step(level, row):
            sample("count", dist.Poisson(sample("rate", dist.Gamma(2.0, 3.0))), obs=row[0])
            level = sample("level", dist.Normal(level))
            sample("y", dist.Normal(level), obs=row[1])
            return level, None

        sf.scan(step, 0.0, (counts, y))

    covariance = np.minimum.outer([1, 2, 3], [1, 2, 3]) + np.eye(3)
    expected = stats.nbinom(2, 3 / 4).logpmf(counts).sum()
    expected += stats.multivariate_normal(cov=covariance).logpdf(y)
    fast = sf.accelerate(model)
    assert fast.verdicts == {"rate": "marginalize", "level": "marginalize"}
    assert_allclose(log_density(fast, (), {}, {})[0], expected, rtol=1e-5)
