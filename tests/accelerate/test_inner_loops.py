"""A chain that is integrated out and observed in loops of its step, in the order that they run."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.dense_gaussian import Dense, Normals

import scanflow as sf

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(3, 0.5, (2, 3)).astype("float32")


def visits(m, level, row, names, reverse=False):
    def visit(carry, y):
        for i, name in enumerate(names):
            m.observe(name, m.Normal(level, 0.5), y + i)
        return carry, y

    m.scan(visit, 0.0, row, reverse=reverse)


def two_sites_backwards(m, level, row):
    visits(m, level, row, "ab", reverse=True)


def two_loops_and_a_site_between(m, level, row):
    visits(m, level, row, "a")
    m.observe("between", m.Normal(level, 0.5), row[0])
    visits(m, level, row, "b")


def loops_in_a_map(m, level, row):
    def member(y):
        visits(m, level, y + np.arange(2, dtype="float32"), "a", reverse=True)
        return m.observe("b", m.Normal(level, 0.5), y)

    m.map(member, row)


def days(m, scale, observe):
    def day(level, row):
        level = m.sample("level", m.Normal(level, scale))
        observe(m, level, row)
        return level, level

    m.scan(day, 0.0, Y)


@pytest.mark.parametrize(
    "observe", [two_sites_backwards, two_loops_and_a_site_between, loops_in_a_map]
)
def test_terms_and_one_step_draws_are_given_the_past(observe):
    truth = Dense(partial(days, observe=observe), 2.0)
    fast = sf.accelerate(partial(days, Normals(), 2.0, observe))
    assert fast.plan.methods == {"level": "marginalize"}
    found = sf.Posterior(fast, {}).log_likelihood()
    for site, terms in truth.terms("past").items():
        assert_allclose([found[site][0, *at] for at in terms], list(terms.values()), atol=1e-4)

    count = 4000
    posterior = sf.Posterior(fast, {"unused": np.zeros(count)})
    draws = posterior.replicate(jax.random.key(0), one_step=True)
    for entry in (x for x in truth.entries if x.is_observed):
        mean, variance = truth.given(entry.rows, truth.observed[truth.observed < entry.rows[0]])
        scores = (draws[entry.site][:, *entry.position] - mean) / np.sqrt(variance[0])
        assert_allclose([scores.mean(), scores.std()], [0, 1], atol=4 / np.sqrt(count))


def test_a_site_whose_loops_differ_between_branches_has_no_one_past():
    def observe(m, level, row):
        branches = (partial(visits, m, level, row, "a", reverse) for reverse in (False, True))
        sf.cond(row[0] > 3, *branches)

    posterior = sf.Posterior(sf.accelerate(partial(days, Normals(), 2.0, observe)), {})
    with pytest.raises(ValueError, match="'a' has another past in each branch"):
        posterior.log_likelihood()
