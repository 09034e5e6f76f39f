"""What users saved with an earlier release means the same today.

format_1.json was written by commit 0465d21: `get_samples()` of a short run of NUTS on `clinic`, and
what `log_density` gave for each draw.
"""

import json
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, sample
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy.stats import norm, poisson

import scanflow as sf

COUNTS = np.array([[1, 0, 3, 2], [2, 4, np.nan, np.nan], [0, 1, 1, np.nan]])
TREATED = np.array([[0, 1, 1, 0], [1, 0, 0, 0], [0, 0, 1, 1]], bool)


def clinic():
    effect = sample("effect", dist.Normal())

    def patient(record):
        def visit(level, row):
            count, treated = row
            sf.break_if(count != count, code=2)
            level = sample("level", dist.Normal(level, 0.5))
            boost = sf.cond(treated, lambda: sample("boost", dist.Normal(effect)), lambda: 0.0)
            sample("count", dist.Poisson(jax.numpy.exp(level + boost)), obs=count)
            return deterministic("next", 0.8 * level), None

        sf.scan(visit, sample("start", dist.Normal()), record, name="visit")

    sf.map(patient, (COUNTS, TREATED))


def python_density(draw):
    """A dead latent has a standard normal density."""
    total = norm.logpdf(draw["effect"]) + norm.logpdf(draw["start"]).sum()
    for i, mean in enumerate(draw["start"]):
        for t, count in enumerate(COUNTS[i]):
            level, boost = draw["level"][i, t], draw["boost"][i, t]
            if np.isnan(count):
                total += norm.logpdf([level, boost]).sum()
                continue
            total += norm.logpdf(level, mean, 0.5)
            total += norm.logpdf(boost, draw["effect"] * TREATED[i, t])
            total += poisson.logpmf(count, np.exp(level + boost * TREATED[i, t]))
            mean = 0.8 * level
    return total


@pytest.fixture(scope="module")
def saved():
    stored = json.loads(Path(__file__).with_name("format_1.json").read_text())
    return {name: np.array(x) for name, x in stored["draws"].items()}, stored["log_density"]


def test_saved_draws_have_the_same_density(saved):
    draws, densities = saved
    for i, then in enumerate(densities):
        draw = {name: values[i] for name, values in draws.items()}
        now, trace = log_density(clinic, (), {}, draw)
        assert now == pytest.approx(then, rel=1e-5)
        assert now == pytest.approx(python_density(draw), rel=1e-5)
        assert {name: trace[name]["value"].shape for name in draw} == jax.tree.map(np.shape, draw)


def test_saved_draws_go_through_predictive_and_posterior(saved):
    draws, _ = saved
    derived = ["next", "visit_active", "visit_steps", "visit_code"]
    again = Predictive(clinic, draws, return_sites=derived)(jax.random.key(0))
    for name in derived:
        np.testing.assert_allclose(again[name], draws[name], rtol=1e-5)

    terms = sf.Posterior(clinic, draws).log_likelihood(given="others")["count"]
    expected = poisson.logpmf(COUNTS, np.exp(draws["level"] + draws["boost"] * TREATED))
    np.testing.assert_allclose(terms.filled(np.nan), expected, rtol=1e-4)
