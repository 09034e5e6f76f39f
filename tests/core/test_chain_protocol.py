"""Every kind of chain gives the right density, and the right result for every query.

Each model has a state, two observed sites and a gap. The oracle sums the joint density, written in
SciPy, over a grid of whole paths. `Quadrature` is a kind that scanflow does not have: it shows that
a new one needs its own classes and an entry in `KINDS`, and nothing else.
"""

import math
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.contrib import funsor
from numpyro.infer.util import log_density
from scipy import stats

import scanflow as sf
from scanflow._chains import kinds
from scanflow._chains.integrated import IntegratedChain
from scanflow._chains.queries import Filter
from scanflow._sites.layers import each_entry

KEY, DRAWS, START = jax.random.key(0), 4000, 1.0
Y = np.array([[0.9, 0.4], [np.nan, 0.1], [0.2, 0.7]])
NOISE = 0.5


def gauss_legendre(count, low, high):
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return low + (nodes + 1) * (high - low) / 2, weights * (high - low) / 2


NODES, WEIGHTS = gauss_legendre(40, 0, 1)


class GridFilter(Filter):
    """A belief is the probability of each node. `moves` is each step's transition matrix."""

    def __init__(self, moves, log_likelihoods, means):
        self.steps = moves[:, None]
        self.observations = log_likelihoods[:, None], means[:, None]

    def init(self):
        return jnp.eye(1, len(NODES))

    def predict(self, state, moves):
        return (state[:, None] * moves).sum(0)

    def update(self, belief, observation):
        joint = belief * jnp.exp(observation[0])
        return joint / joint.sum(), jnp.log(joint.sum() / belief.sum())

    def advance(self, belief, moves):
        return belief

    def smooth(self, beliefs):
        def step(later, row):
            return (row[0] * row[1] * later).sum(1), later

        rows = self.steps[:, 0], jnp.exp(self.observations[0][:, 0].sum(1))
        joint = beliefs * lax.scan(step, jnp.ones(len(NODES)), rows, reverse=True)[1][:, None]
        return joint / joint.sum(-1, keepdims=True)

    def moments(self, belief, moves):
        mean = (belief * NODES).sum(keepdims=True)
        return mean, (belief * (NODES - mean) ** 2).sum(keepdims=True)

    def draw(self, belief, key):
        return jax.random.categorical(key, jnp.log(belief))

    def simulate(self, node, observation, key):
        return observation[1][node] + NOISE * jax.random.normal(key)

    def sample(self, key):
        scores = jnp.log(self.steps[:, 0]) + self.observations[0][:, 0].sum(1, keepdims=True)
        scores -= np.log(WEIGHTS) * (key is None)  # a mode is that of the density
        paths = scores[0, 0, :, None, None] + scores[1, :, :, None] + scores[2]
        best = paths.argmax() if key is None else jax.random.categorical(key, paths.ravel())
        return jnp.asarray(NODES)[jnp.stack(jnp.unravel_index(best, paths.shape))][:, None, None]


class Quadrature(IntegratedChain):
    """Enough for the model below: three steps of one Beta site, which is also the state."""

    families, family_name = frozenset({"Beta"}), "beta"

    def prove_tractable(self, obstacles):
        if (self.state_size, self.latent_size) != (1, 1):
            obstacles.add(self.names, "it is not one number")

    def filter(self, context, inputs):
        def at(row, before, value):
            sites = [(x.site.log_prob, x.site.fn) for x in [*self.latents, *self.dependents]]
            (prior, _), *observed = self.evaluate(row, jnp.array([[before], [value]]), sites)
            means = [each_entry(fn, lambda own: own.mean) for _, fn in observed]
            return jnp.exp(prior), jnp.stack([x for x, _ in observed]), jnp.stack(means)

        def step(row, states):
            over_values = jax.vmap(at, (None, None, 0), -1)
            priors, *observed = jax.vmap(over_values, (None, 0, None))(row, states, NODES)
            return priors * WEIGHTS, *(x[0] for x in observed)

        states = jnp.tile(NODES, (self.loop.length, 1)).at[0].set(self.start(inputs)[0, 0])
        return GridFilter(*self.over_steps(inputs, step, states, axis=0))


class Kind(NamedTuple):
    distribution: object  # of the state, given the one before
    density: object  # the same, in SciPy
    grid: tuple  # the nodes and weights for the oracle


KINDS = {
    "discrete": Kind(
        lambda old: dist.Bernoulli(0.2 + 0.6 * old),
        lambda old, new: stats.bernoulli.pmf(new, 0.2 + 0.6 * old),
        (np.arange(2), np.ones(2)),
    ),
    "Gaussian": Kind(
        lambda old: dist.Normal(0.7 * old, 0.4),
        lambda old, new: stats.norm.pdf(new, 0.7 * old, 0.4),
        (np.linspace(-2, 3, 126), np.full(126, 0.04)),
    ),
    "new": Kind(
        lambda old: dist.Beta(3 + 4 * old, 4),
        lambda old, new: stats.beta.pdf(new, 3 + 4 * old, 4),
        gauss_legendre(70, 0, 1),
    ),
}
pytestmark = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def model(kind, monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", (Quadrature, *kinds.KINDS))

    def model():
        def step(state, y):
            state = 1.0 * sample("x", KINDS[kind].distribution(state))
            sf.observe("a", dist.Normal(state, NOISE), y[0])
            sf.observe("b", dist.Normal(1 - state, NOISE), y[1])
            return state, None

        sf.scan(step, START, Y)

    return sf.accelerate(model)


def posterior_of(model, count=1):
    return sf.Posterior(model, {"unused": np.zeros(count)})


class Oracle:
    """The observations are numbered in the order of the program: a[0], b[0], a[1] and so on."""

    def __init__(self, kind):
        density, (nodes, weights) = KINDS[kind][1:]
        self.x = np.stack(np.meshgrid(nodes, nodes, nodes, indexing="ij"))
        self.prior = density(np.stack([0 * self.x[0] + START, *self.x[:2]]), self.x).prod(0)
        self.volumes = np.einsum("i,j,k->ijk", weights, weights, weights)
        self.means = [mean for x in self.x for mean in (x, 1 - x)]
        self.likelihoods = [
            1 if np.isnan(y) else stats.norm.pdf(y, mean, NOISE)
            for y, mean in zip(Y.ravel(), self.means, strict=True)
        ]

    def joint(self, given):
        return math.prod((self.likelihoods[i] for i in given), start=self.prior)

    def log_evidence(self, given):
        return np.log((self.joint(given) * self.volumes).sum())

    def moments(self, value, given):
        weights = self.joint(given) * self.volumes
        mean = np.average(value, weights=weights)
        return mean, np.average((value - mean) ** 2, weights=weights)


oracle_of = cache(Oracle)
ALL, SEEN = range(6), ~np.isnan(Y)


def as_table(sites):
    return np.stack([sites[name].filled(np.nan) for name in "ab"], -1)


@pytest.mark.slow_after(1)
def test_the_density_is_the_evidence(kind, model):
    if kind == "discrete":
        found = funsor.log_density(funsor.enum(funsor.config_enumerate(model), -1), (), {}, {})[0]
    else:
        found = log_density(model, (), {}, {})[0]
    assert_allclose(found, oracle_of(kind).log_evidence(ALL), rtol=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("query", [sf.filter, sf.smooth])
def test_filtering_and_smoothing(kind, model, query):
    oracle, found = oracle_of(kind), query(model, {})["x"]
    if kind == "discrete":
        found = found[:, 1], found.prod(1)
    given = [ALL if query is sf.smooth else range(2 * t + 2) for t in range(3)]
    assert_allclose(np.transpose(found), list(map(oracle.moments, oracle.x, given)), rtol=1e-3)


@pytest.mark.slow_after(1)
def test_the_most_probable_path(kind, model):
    oracle = oracle_of(kind)
    expected = oracle.x.reshape(3, -1)[:, oracle.joint(ALL).argmax()]
    assert_allclose(sf.viterbi(model, {})["x"], expected, atol=0.04)  # the grids' spacing


@pytest.mark.slow
def test_paths_are_drawn_jointly_from_the_posterior(kind, model):
    oracle, paths = oracle_of(kind), posterior_of(model, DRAWS).sample(KEY)["x"].T
    for found, value in [*zip(paths, oracle.x, strict=True), (paths.prod(0), oracle.x.prod(0))]:
        mean, variance = oracle.moments(value, ALL)
        assert abs(found.mean() - mean) < 4 * np.sqrt(variance / DRAWS)


@pytest.mark.slow
@pytest.mark.parametrize("given", ["past", "others"])
def test_pointwise_likelihoods(kind, model, given):
    oracle, found = oracle_of(kind), as_table(posterior_of(model).log_likelihood(given=given))[0]
    known = [range(i) if given == "past" else set(ALL) - {i} for i in ALL]
    expected = [oracle.log_evidence([*x, i]) - oracle.log_evidence(x) for i, x in enumerate(known)]
    assert_allclose(found, np.where(SEEN, np.reshape(expected, Y.shape), np.nan), atol=1e-4)


@pytest.mark.slow
def test_one_step_draws(kind, model):
    oracle = oracle_of(kind)
    draws = as_table(posterior_of(model, DRAWS).replicate(KEY, one_step=True)).reshape(DRAWS, -1)
    for i in np.flatnonzero(SEEN):
        mean, variance = np.add(oracle.moments(oracle.means[i], range(i)), [0, NOISE**2])
        assert abs(draws[:, i].mean() - mean) < 4 * np.sqrt(variance / DRAWS)
        assert_allclose(draws[:, i].var(), variance, rtol=0.1)
