"""Steps as people write them for one subject, beside an expert's arithmetic on the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.linalg import expm
from numpyro import factor, plate, sample
from numpyro.contrib.funsor import enum

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import BY_HAND, gradient, noise, unconstrained_point
from benchmarks.rows import Peer, Row

VERSUS_HAND = 1.25


def learners(people=50, trials=200, arms=4):
    """Each person updates the value of the arm that they chose. The choice -1 is a missed trial."""
    rng = np.random.default_rng(0)
    ends = rng.integers(trials // 2, trials + 1, people)
    choices = rng.integers(arms, size=(people, trials))
    choices[rng.random(choices.shape) < 0.05] = -1
    rewards = rng.integers(2, size=choices.shape).astype("float32")

    def prior():
        with plate("people", people):
            return sample("rate", dist.Beta(2, 2)), sample("greed", dist.LogNormal())

    def person(row):
        rate, greed, end, *series = row

        def trial(q, row):
            t, choice, reward = row
            sf.break_if(t >= end)
            sf.continue_if(choice < 0)
            sample("choice", dist.Categorical(logits=greed * q), obs=choice)
            return q.at[choice].add(rate * (reward - q[choice])), None

        sf.scan(trial, jnp.zeros(arms), (np.arange(trials), *series))

    def ours():
        sf.map(person, (*prior(), ends, choices, rewards))

    def by_hand():
        rate, greed = (x[:, None] for x in prior())
        is_live = (np.arange(trials) < ends[:, None]) & (choices >= 0)
        chosen = (np.eye(arms, dtype="float32")[choices] * is_live[..., None]).swapaxes(0, 1)

        def trial(q, row):
            return q + rate * row[0] * (row[1] - q), q

        _, q = lax.scan(trial, jnp.zeros((people, arms)), (chosen, rewards.T[..., None]))
        factor("choice", (chosen * jax.nn.log_softmax(greed * q)).sum())

    point = unconstrained_point(rate=(people,), greed=(people,))
    return gradient(ours, point), gradient(by_hand, point)


def patients(count=250, most_visits=16, states=3):
    """A hidden Markov model in continuous time, seen at irregular visits."""
    rng = np.random.default_rng(0)
    is_live = np.arange(most_visits) < np.minimum(rng.geometric(0.2, (count, 1)), most_visits)
    gaps = np.where(is_live, rng.uniform(0.2, 2, is_live.shape), np.nan).astype("float32")
    y = np.where(is_live, noise(count, most_visits), np.nan)

    def prior():
        rates = sample("rates", dist.LogNormal(-1).expand([states, states]).to_event(2))
        means = sample("means", dist.Normal(np.linspace(-2, 2, states)).to_event(1))
        return rates - jnp.diag(rates.sum(1)), means

    def ours():
        generator, means = prior()

        def visit(state, row):
            gap, y_t = row
            sf.break_if(jnp.isnan(gap))
            law = dist.Categorical(expm(generator * gap)[state])
            state = sample("state", law, infer={"enumerate": "parallel"})
            sample("y", dist.Normal(means[state]), obs=y_t)
            return state, None

        sf.map(lambda own: sf.scan(visit, 0, own), (gaps, y))

    def by_hand():
        generator, means = prior()
        moves = jax.vmap(expm)(generator * gaps[is_live][:, None, None])
        likelihoods = jnp.exp(dist.Normal(means).log_prob(y[is_live][:, None]))
        start = jnp.eye(states)[0]

        def visit(shares, row):
            is_first, move, likelihood = row
            joint = jnp.where(is_first, start, shares) @ move * likelihood
            return joint / joint.sum(), joint.sum()

        rows = np.nonzero(is_live)[1] == 0, moves, likelihoods
        factor("y", jnp.log(lax.scan(visit, start, rows)[1]).sum())

    point = unconstrained_point(rates=(states, states), means=(states,))
    return gradient(enum(ours, -1), point, enum=True), gradient(by_hand, point)


def rows(full):
    cases = {"learners 200x50": learners(), "patients 16x250": patients()}
    for name, (ours, by_hand) in cases.items():
        yield Row(f"gradient {name}", measures.TIME, ours, {BY_HAND: Peer(by_hand, VERSUS_HAND)})
        yield Row(f"compile {name}", measures.COMPILE_TIME, ours, {BY_HAND: Peer(by_hand)})
