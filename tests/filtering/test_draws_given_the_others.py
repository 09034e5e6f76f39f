"""Replicates that are drawn given all the other entries, before `to_arviz` lays them out."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support.dense_gaussian import Dense, Normals

import scanflow as sf

pytestmark = pytest.mark.slow

DRAWS = 4000
ROOT = np.array([[0.5, 0, 0], [0.3, 0.4, 0], [-0.2, 0.1, 0.6]])
MOVES = np.array([[0.8, 0.2], [0.3, 0.7]])
SUMMED = {"enumerate": "parallel"}


def others_draws(model):
    """For each observed site, an array with the draws first and NaN in the gaps."""
    return {
        name: x.filled(np.nan)
        for name, x in sf.Posterior(model, {"unused": np.zeros(DRAWS)})
        ._pointwise("others", 0)
        .items()
    }


def assert_law(draws, cdf):
    assert stats.kstest(draws, cdf).pvalue > 1e-4


def assert_normal(draws, mean, covariance):
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    for row in [*white, white.sum(0) / np.sqrt(len(white))]:
        assert_law(row, stats.norm.cdf)


def test_a_kalman_chain_with_events_gaps_and_a_site_that_reads_no_chain():
    data = np.random.default_rng(0).normal(size=(3, 8))
    data[0, 0] = data[1, 2] = data[2, 5] = np.nan

    def model(m, scale):
        def step(x, y):
            x = m.sample("x", m.Normal(0.8 * x, scale, 1))
            if isinstance(m, Normals):
                m.observe("a", dist.LogNormal(x[0], 0.3), jnp.exp(y[0]))
            else:
                m.observe("a", m.Normal(x[0], 0.3), y[0])
            m.observe("joint", m.Joint(x[0] - x[1] * np.arange(3), ROOT), y[1:4])
            m.observe("free", m.Normal(2.0, 0.4), y[4])
            m.observe("pair", m.Normal(x + x[0], 0.3, 1), y[5:7])
            m.observe("c", m.Normal(x.sum(), 0.5), y[7])
            return x, None

        m.scan(step, np.zeros(2), data)

    found, dense = others_draws(sf.accelerate(lambda: model(Normals(), 0.7))), Dense(model, 0.7)
    found["a"] = np.log(found["a"])
    for entry in (x for x in dense.entries if x.is_observed):
        draws = found[entry.site][:, *entry.position].reshape(DRAWS, -1)
        is_seen = ~np.isnan(entry.value)
        assert np.isnan(draws[:, ~is_seen]).all()
        if is_seen.any():
            law = dense.given(entry.rows[is_seen], np.setdiff1d(dense.observed, entry.rows))
            assert_normal(draws[:, is_seen], *law)


@pytest.mark.parametrize("layout", ["shared", "independent"])
def test_a_discrete_chain_beside_a_discrete_site_outside_the_loop(layout):
    """The oracle sums over the outer site and every path. A site has events of two coordinates."""
    rng, length, count = np.random.default_rng(2), 3, 2
    data, pairs = rng.normal(1, 1, (length, count)), rng.normal(1, 1, (length, count, 2))
    data[1, 0] = np.nan
    width = count if layout == "independent" else 1

    def model():
        shift = numpyro.sample("shift", dist.Bernoulli(0.4), infer=SUMMED)

        def observe(x, y, pair):
            sf.observe("y", dist.Normal(1.5 * x + shift, 0.9), y)
            sf.observe(
                "pair", dist.Normal((2.0 * x)[..., None] * np.ones(2), 1.5).to_event(1), pair
            )

        def step(x, row):
            law, plate = dist.Categorical(jnp.asarray(MOVES)[x]), numpyro.plate("series", count)
            if layout != "independent":
                x = numpyro.sample("x", law, infer=SUMMED)
            with plate:
                if layout == "independent":
                    x = numpyro.sample("x", law, infer=SUMMED)
                observe(x, *row)
            return x, None

        sf.scan(step, jnp.zeros(count if width > 1 else (), int), (data, pairs))

    cases = np.array(list(itertools.product(range(2), repeat=1 + length * width)))
    shift, x = cases[:, 0], cases[:, 1:].reshape(-1, length, width)
    before = np.concatenate([0 * x[:, :1], x[:, :-1]], 1)
    prior = stats.bernoulli.pmf(shift, 0.4) * MOVES[before, x].prod((1, 2))
    x = np.broadcast_to(x, (len(x), length, count))
    means = 1.5 * x + shift[:, None, None]
    of_y = np.nan_to_num(stats.norm.pdf(data, means, 0.9), nan=1)
    of_pair = stats.norm.pdf(pairs, 2 * x[..., None], 1.5).prod(-1)
    joint = prior * (of_y * of_pair).prod((1, 2))

    def mixture(weights, means, scale):
        return lambda y: stats.norm.cdf(y[:, None], means, scale) @ weights / weights.sum()

    found = others_draws(model)
    assert np.isnan(found["y"][:, 1, 0]).all()
    for t, i in np.ndindex(length, count):
        if not np.isnan(data[t, i]):
            assert_law(found["y"][:, t, i], mixture(joint / of_y[:, t, i], means[:, t, i], 0.9))
        law = mixture(joint / of_pair[:, t, i], 4 * x[:, t, i], 1.5 * np.sqrt(2))
        assert_law(found["pair"][:, t, i].sum(-1), law)
