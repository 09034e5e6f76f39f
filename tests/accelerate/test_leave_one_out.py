"""Each entry given all the others, where a step observes many entries of one marginalised state."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.dense_gaussian import Dense, Normals
from support.jaxprs import equations

import scanflow as sf
from scanflow._chains.leave_one_out import leave_each_out

ROOT = np.array([[0.5, 0, 0], [0.3, 0.4, 0], [-0.2, 0.1, 0.6]])


def given_others(model):
    posterior = sf.Posterior(sf.accelerate(model), {"unused": np.zeros(1)})
    return {k: x[0].filled(np.nan) for k, x in posterior.log_likelihood(given="others").items()}


def expected_terms(covariance, data, entries):
    """For normal data with mean 0, the log density of each entry given the others, or NaN."""
    terms, is_seen = [], ~np.isnan(data)
    for entry in np.unique(entries):
        own, rest = is_seen & (entries == entry), is_seen & (entries != entry)
        cross = covariance[np.ix_(own, rest)]
        weights = np.linalg.solve(covariance[np.ix_(rest, rest)], cross.T).T
        given = weights @ data[rest], covariance[np.ix_(own, own)] - weights @ cross.T
        terms.append(stats.multivariate_normal(*given).logpdf(data[own]) if own.any() else np.nan)
    return np.array(terms)


def walk_covariance(length):
    return np.minimum.outer(np.arange(length), np.arange(length)) + 1.0


def test_each_coordinate_is_given_the_other_entries_and_the_earlier_part_of_its_own():
    """A belief is here a sum of distinct powers of two, which tells what it was updated with.

    The members have from 1 to 17 entries, whose coordinates are in no order.
    """
    rng, size = np.random.default_rng(0), 17
    entries = np.array(
        [rng.permutation([*range(n), *rng.integers(n, size=size - n)]) for n in range(1, size + 1)]
    )
    powers = 2 ** np.arange(size)
    found = leave_each_out(
        lambda belief, power, is_first: (belief + power, jnp.where(is_first, -belief, belief)),
        jnp.full((2, size), 2**size),
        jnp.broadcast_to(powers, (2, size, size)),
        entries,
    )
    is_other = entries[:, :, None] != entries[:, None, :]
    is_earlier_part = ~is_other & np.tri(size, k=-1, dtype=bool)
    expected = 2**size + (is_other | is_earlier_part) @ powers
    np.testing.assert_array_equal(found, [np.where(is_earlier_part.any(-1), 1, -1) * expected] * 2)


@pytest.mark.parametrize("count", [1, 2, 3, 63, 64, 65, 400])
@pytest.mark.parametrize("event_size", [1, 300])
def test_the_work_is_p_log_p_and_few_beliefs_are_held(count, event_size):
    entries, belief_size = np.array([[0] * event_size + list(range(1, count))]), 10_000
    size, levels = entries.size, math.ceil(math.log2(count)) + 1

    def run(beliefs, rows):
        return leave_each_out(lambda x, row, _: (x + row, x[0]), beliefs, rows, entries)

    traced = jax.make_jaxpr(run)(np.zeros((1, 1, belief_size)), np.zeros((1, 1, size)))
    found = [eqn for eqn, _ in equations(traced.jaxpr)]
    assert sum(x.params["length"] for x in found if x.primitive.name == "scan") <= size * levels
    assert max(var.aval.size for x in found for var in x.outvars) <= belief_size * levels


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("count", "noise"), [(7, 0.5), (9, 1e-4), (8, 0.5), (33, 1e-4)])
def test_a_panel_that_shares_one_state(count, noise):
    """Only the first series may be precise, so the rest know far less than it does."""
    rng, length = np.random.default_rng(count), 4
    loadings, scales = np.linspace(1, 0.5, count), np.array([noise] + [0.5] * (count - 1))
    data = np.outer(rng.normal(size=length).cumsum(), loadings)
    data += scales * rng.normal(size=data.shape)
    data[1, -1] = data[2] = data[3, 1:-1] = np.nan

    def model():
        def step(x, y):
            x = numpyro.sample("x", dist.Normal(x, 1))
            with numpyro.plate("series", count):
                sf.observe("y", dist.Normal(loadings * x, scales), y)
            return x, None

        sf.scan(step, 0.0, data)

    covariance = np.kron(walk_covariance(length), np.outer(loadings, loadings))
    covariance += np.diag(np.tile(scales**2, length))
    expected = expected_terms(covariance, data.ravel(), np.arange(data.size))
    assert_allclose(given_others(model)["y"].ravel(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_events_of_several_coordinates_beside_scalar_sites():
    data = np.random.default_rng(0).normal(size=(4, 8))
    data[0, 0] = data[1, 2] = data[2, 1:4] = data[3, 5] = np.nan

    def model(m, scale):
        def step(x, y):
            x = m.sample("x", m.Normal(0.8 * x, scale, 1))
            m.observe("a", m.Normal(x[0], 0.3), y[0])
            m.observe("joint", m.Joint(x[0] - x[1] * np.arange(3), ROOT), y[1:4])
            m.observe("b", m.Normal(x[1], 0.4), y[4])
            m.observe("pair", m.Normal(x + x[0], 0.6, 1), y[5:7])
            m.observe("c", m.Normal(x.sum(), 0.2), y[7])
            return x, None

        m.scan(step, np.zeros(2), data)

    found = given_others(lambda: model(Normals(), 0.7))
    for name, terms in Dense(model, 0.7).terms("others").items():
        expected = [terms.get((t,), np.nan) for t in range(len(data))]
        assert_allclose(found[name], expected, atol=1e-4, rtol=1e-4, err_msg=name)


@pytest.mark.slow
def test_members_whose_entries_have_different_sizes():
    """The middle event has a coordinate of each of two members, and the others are of one."""
    owners, length = np.array([[0, 0], [0, 1], [1, 1]]), 3
    data = np.random.default_rng(0).normal(size=(length, 3, 2))

    def model():
        def step(x, y):
            x = numpyro.sample("x", dist.Normal(x, 1).to_event(1))
            with numpyro.plate("event", 3):
                sf.observe("y", dist.Normal(jnp.repeat(x, 3).reshape(3, 2), 0.5).to_event(1), y)
            return x, None

        sf.scan(step, np.zeros(2), data)

    covariance = np.kron(walk_covariance(length), np.equal.outer(owners.ravel(), owners.ravel()))
    covariance += 0.25 * np.eye(data.size)
    expected = expected_terms(covariance, data.ravel(), np.arange(data.size) // 2)
    assert_allclose(given_others(model)["y"].ravel(), expected, atol=1e-4, rtol=1e-4)
