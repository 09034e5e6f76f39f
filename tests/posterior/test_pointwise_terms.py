"""Filtering and pointwise likelihoods of discrete chains, against the sum over all paths."""

from collections import defaultdict

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from discrete.test_generated_chains import ROUNDS, RandomChain
from numpy.testing import assert_allclose
from numpyro import sample
from scipy.special import logsumexp
from support.brute_force import BruteForce, on_scanflow
from support.small_chains import PANEL, PARAMS, SERIES, Chain

import scanflow as sf

pytestmark = pytest.mark.slow_after(1)


def log_z(truth, keeps):
    """Of the program with only the observed terms that `keeps` accepts. Priors sum to one."""
    return logsumexp(
        [x.log_joint - sum(v for k, v in x.terms.items() if not keeps(k)) for x in truth.paths]
    )


def check_terms(model, order, givens=("past", "others")):
    """`order` sorts `(site, position)` as the program runs."""
    truth = BruteForce(model, PARAMS)
    posterior = sf.Posterior(on_scanflow(model), {k: np.array([v]) for k, v in PARAMS.items()})
    entries = {
        key
        for path, p in zip(truth.paths, truth.posterior, strict=True)
        for key in path.terms
        if p > 0
    }
    for given in givens:
        found = posterior.log_likelihood(given=given)
        for entry in entries:
            before = (lambda k, e=entry: order(k) < order(e)) if given == "past" else entry.__ne__
            expected = log_z(truth, lambda k, e=entry, b=before: k == e or b(k)) - log_z(
                truth, before
            )
            assert_allclose(
                found[entry[0]][0][entry[1]], expected, atol=1e-8, err_msg=f"{given} {entry}"
            )
        reached = {key for path in truth.paths for key in path.terms}
        assert len(entries) <= sum(x.count() for x in found.values()) <= len(reached)


def check_filter(model, step_of):
    truth, expected = BruteForce(model, PARAMS), defaultdict(float)
    found = sf.filter(on_scanflow(model), PARAMS)
    for path in truth.paths:
        for visit in (visit for visit in path.visits if visit.site in found):

            def known(k, visit=visit):
                return step_of(k) <= step_of(visit[:2])

            weight = path.log_joint - sum(v for k, v in path.terms.items() if not known(k))
            expected[visit.site, *visit.position, visit.option] += np.exp(
                weight - log_z(truth, known)
            )
    assert found
    for site, table in found.items():
        for index in np.ndindex(table.shape):
            assert_allclose(table[index], expected[site, *index], atol=1e-9)


@pytest.mark.parametrize("seed", range(6 * ROUNDS))
@pytest.mark.slow
def test_generated_chain(seed, float64):
    model = RandomChain(seed)

    def step_of(entry):
        site, position = entry
        time = 0 if model.through != "map" else 1
        subject = position[:time]
        return *subject, 99 if site == "end" else -99 if site == "start" else position[time] * (
            -1
        ) ** int(model.reverse)

    check_terms(model, lambda entry: (step_of(entry), entry[1]))
    check_filter(model, step_of)


def shared_class(m):
    """A class for all, a mixture at each step, and members that share a state."""
    chain, shift = Chain(m), m.sample("class", m.Bernoulli(0.3))

    def step(state, row):
        state = chain.move(state)
        with m.plate("series", 2):
            m.broadcast(
                lambda y: chain.emit(
                    state + 0.5 * shift + m.sample("outlier", m.Bernoulli(0.2)), y
                ),
                row,
            )
        chain.emit(shift, row[0], "extra")
        return state, None

    m.scan(step, 0, PANEL[:2, :2])


def plate_under_a_class(m):
    chain, shift = Chain(m), m.sample("class", m.Bernoulli(0.3))

    def step(state, y):
        state = chain.move(state)
        chain.emit(state - shift, y)
        return state, None

    with m.plate("series", 2):
        m.broadcast(lambda y: m.scan(step, m.np.zeros(y.shape[1:], int), y)[0], PANEL[:2])


@pytest.mark.slow
@pytest.mark.parametrize("model", [shared_class, plate_under_a_class])
def test_members_that_share_a_variable_are_evidence_for_each_other(model, float64):
    check_terms(model, lambda entry: (entry[1][0], entry[0] == "extra", entry[1]))


@pytest.mark.slow
def test_an_observation_that_no_other_would_predict():
    def model(m):
        m.scan(Chain(m, noise=0.02).step, 0, np.array([-1.3, 1.3, 0.1, -1.3]))

    truth = BruteForce(model, PARAMS)
    found = sf.Posterior(
        on_scanflow(model), {k: np.array([v]) for k, v in PARAMS.items()}
    ).log_likelihood(given="others")
    expected = [truth.log_density - log_z(truth, ("y", (t,)).__ne__) for t in range(4)]
    assert_allclose(found["y"][0], expected, rtol=1e-4)


@pytest.mark.slow
def test_one_step_replicates_follow_the_predictive_mixture():
    def model(m):
        m.scan(Chain(m).step, 0, SERIES)

    draws = {name: np.full(8000, value) for name, value in PARAMS.items()}
    found = sf.Posterior(on_scanflow(model), draws).replicate(jax.random.key(0), one_step=True)["y"]
    truth = BruteForce(model, PARAMS)
    for t in range(4):
        weights = np.exp(
            [x.log_joint - sum(v for k, v in x.terms.items() if k[1][0] >= t) for x in truth.paths]
        )
        high = np.average([x.visits[t].option for x in truth.paths], weights=weights)
        assert_allclose(found[:, t].mean(), PARAMS["gap"] * (2 * high - 1), atol=0.06)


@pytest.mark.slow
def test_earthquakes_add_up_to_the_published_likelihood(reference):
    columns, expected = reference("earthquakes")
    known = expected["stationary_3"]
    moves, rates = jax.numpy.array(known["transition"]), jax.numpy.array(known["rates"])

    def model():
        def step(state, count):
            state = sample("state", dist.Categorical(moves[state]))
            sample("count", dist.Poisson(rates[state]), obs=count)
            return state, None

        sf.scan(
            step, sample("first", dist.Categorical(np.array(known["initial"]))), columns["count"]
        )

    terms = sf.Posterior(model, {}).log_likelihood()["count"]
    assert_allclose(-terms.sum(), known["published_minus_log_likelihood"], atol=1e-3)
