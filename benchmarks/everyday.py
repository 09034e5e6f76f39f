"""Everyday jobs, each as the loop that a user would write and as an expert's plain NumPyro.

A job takes its sizes, simulates data, and returns the two models. They have the same posterior, and
take no arguments. The names of their series and of their members' effects start with "x". The
expert takes whichever of the centred and the non-centred form stock NUTS fits sooner.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import factor, plate, sample
from scipy import signal, special, stats

import scanflow as sf


class Forms(NamedTuple):
    """`data` is given where other libraries fit the job too."""

    loop: Callable
    expert: Callable
    data: dict


def _simulated(random, sd, *shape, persistence=1.0):
    return signal.lfilter([1], [1, -persistence], sd * random.normal(size=shape), axis=0)


def _scale(name, size, *shape):
    return sample(name, dist.HalfNormal(size).expand(shape).to_event())


def _standard(name, *shape):
    return sample(name, dist.Normal().expand(shape).to_event())


def _walk(name, sd, *shape):
    return sd * jnp.cumsum(_standard(name, *shape), 0)


def _centred(first, steps, law, around=0):
    """A series in its own coordinates. `law` gives a step's distribution from the value before."""
    path = around + sample("x", dist.ImproperUniform(dist.constraints.real, (), (steps,)))
    factor("moves", law(jnp.append(first, path[:-1])).log_prob(path).sum())
    return path


def _counts(log_rate, y):
    sample("y", dist.Poisson(jnp.exp(log_rate)).to_event(), obs=y)


def _both(model, **data):
    return Forms(partial(model, True), partial(model, False), data)


def _lags(shape, count):
    weights = stats.gamma.pdf(np.arange(1, count + 1), shape)
    return np.float32(weights / weights.sum())


def renewal(steps=120):
    """Infections renew themselves at a drifting rate, and are reported late."""
    random, infecting, reporting = np.random.default_rng(11), _lags(4, 10), _lags(5, 10)

    def day(recent, log_rate):
        recent = jnp.roll(recent, 1).at[0].set(jnp.exp(log_rate) * (recent @ infecting))
        return recent, recent @ reporting

    means = lax.scan(day, jnp.full(10, 50.0), 0.22 * np.cos(np.arange(steps) / 13))[1]
    y = random.poisson(np.asarray(means) * random.gamma(25, 1 / 25, steps))

    def model(is_loop):
        first, sd = sample("first", dist.Normal(0, 0.3)), _scale("sd", 0.1)
        recent = jnp.full(10, sample("seeded", dist.LogNormal(4, 1)))
        law = partial(dist.NegativeBinomial2, concentration=sample("size", dist.LogNormal(3, 1)))

        def step(state, y_t):
            log_rate = sample("x", dist.Normal(state[0], sd))
            recent, mean = day(state[1], log_rate)
            sample("y", law(mean), obs=y_t)
            return (log_rate, recent), None

        if is_loop:
            sf.scan(step, (first, recent), y)
        else:
            log_rates = _centred(first, steps, partial(dist.Normal, scale=sd))
            sample("y", law(lax.scan(day, recent, log_rates)[1]), obs=y)

    return _both(model)


def ricker(steps=200):
    """A population grows towards its capacity, with log-normal shocks."""
    random, logs = np.random.default_rng(12), [np.log(40)]
    for shock in 0.15 * random.normal(size=steps):
        logs.append(logs[-1] + 0.5 * (1 - np.exp(logs[-1]) / 90) + shock)
    y = random.poisson(np.exp(logs[1:]))

    def model(is_loop):
        growth, sd = sample("growth", dist.LogNormal(-0.5, 0.5)), _scale("sd", 0.5)
        capacity = sample("capacity", dist.LogNormal(4.5, 0.5))

        def expected(size):
            return jnp.log(size) + growth * (1 - size / capacity)

        def step(size, y_t):
            size = sample("x", dist.LogNormal(expected(size), sd))
            return size, sample("y", dist.Poisson(size), obs=y_t)

        if is_loop:
            sf.scan(step, 40.0, y)
        else:
            logs = _centred(np.log(40), steps, lambda x: dist.Normal(expected(jnp.exp(x)), sd), 4)
            _counts(logs, y)

    return _both(model, y=y)


def jumps(steps=300):
    """A level with Student t shocks."""
    random = np.random.default_rng(13)
    y = random.normal(0.15 * random.standard_t(3, steps).cumsum(), 0.6)

    def model(is_loop):
        sd, noise = _scale("sd", 1), _scale("noise", 1)

        def step(level, y_t):
            level = sample("x", dist.StudentT(3, level, sd))
            return level, sample("y", dist.Normal(level, noise), obs=y_t)

        if is_loop:
            sf.scan(step, 0.0, y)
        else:
            levels = _centred(0.0, steps, partial(dist.StudentT, 3, scale=sd))
            sample("y", dist.Normal(levels, noise), obs=y)

    return _both(model, y=y)


def learners(steps=80, members=40):
    """Each person learns the worth of two arms, at a rate of their own, for some of the trials."""
    random, everyone = np.random.default_rng(14), np.arange(members)
    traits = random.normal([-1, 1.2], [0.4, 0.3], (members, 2))
    worth, arms, rewards = np.zeros((members, 2)), [], []
    for t in range(steps):
        arm = random.binomial(1, special.expit(np.exp(traits[:, 1]) * (worth @ [-1, 1])))
        reward = random.binomial(1, np.where(arm == t // 20 % 2, 0.8, 0.2))
        worth[everyone, arm] += special.expit(traits[:, 0]) * (reward - worth[everyone, arm])
        arms, rewards = [*arms, arm], [*rewards, reward]
    is_live = np.arange(steps)[:, None] < random.integers(steps // 8, steps + 1, members)
    trials = np.array(arms), np.float32(rewards), is_live

    def learn(traits, worth, trial):
        rate, chosen = jax.nn.sigmoid(traits[0]), jnp.stack([1 - trial[0], trial[0]])
        logit = jnp.exp(traits[1]) * (worth[1] - worth[0])
        return worth + chosen * rate * (trial[1] - worth), logit

    def model(is_loop):
        mean = sample("mean", dist.Normal(0, 1.5).expand([2]).to_event())
        spread = _scale("spread", 1, 2)

        def person(own):
            traits = sample("x", dist.Normal(mean, spread).to_event())

            def step(worth, trial):
                sf.break_if(~trial[2])
                worth, logit = learn(traits, worth, trial)
                sample("y", dist.Bernoulli(logits=logit), obs=trial[0])
                return worth, None

            sf.scan(step, jnp.zeros(2), own)

        if is_loop:
            sf.map(person, tuple(x.T for x in trials))
        else:
            traits = (mean + spread * _standard("x", members, 2)).T
            logits = lax.scan(partial(learn, traits), jnp.zeros((2, members)), trials)[1]
            sample("y", dist.Bernoulli(logits=logits).mask(is_live), obs=trials[0])

    return _both(model)


def demand(steps=100, members=20):
    """Each item's sales have a drifting level and an elasticity."""
    random = np.random.default_rng(15)
    prices = np.float32(random.normal(size=(steps, members)))
    levels = random.normal(2.5, 0.8, members) + _simulated(random, 0.05, steps, members)
    y = random.poisson(np.exp(levels + random.normal(-0.3, 0.1, members) * prices))

    def model(is_loop):
        of_starts = dist.Normal(sample("start", dist.Normal(2, 2)), _scale("start_sd", 1))
        of_slopes = dist.Normal(sample("slope", dist.Normal()), _scale("slope_sd", 0.5))
        sd = _scale("sd", 0.2)

        def step(level, row):
            level = sample("x", dist.Normal(level, sd))
            sample("y", dist.Poisson(jnp.exp(level + slopes * row[0])), obs=row[1])
            return level, None

        with plate("items", members):
            starts, slopes = sample("x_start", of_starts), sample("x_slope", of_slopes)
            if is_loop:
                sf.scan(step, starts, (prices, y))
        if not is_loop:
            _counts(starts + _walk("x", sd, steps, members) + slopes * prices, y)

    return _both(model, y=y, prices=prices)


def drifting(steps=300, members=4):
    """A logistic regression of shares, whose coefficients drift."""
    random = np.random.default_rng(16)
    design = np.float32(random.normal(size=(steps, members)))
    logits = (design * _simulated(random, 0.05, steps, members)).sum(1)
    y = random.binomial(30, special.expit(logits))

    def observe(slopes, design, y):
        sample("y", dist.Binomial(30, logits=(slopes * design).sum(-1)), obs=y)

    def model(is_loop):
        sd = _scale("sd", 0.2, members)

        def step(slopes, row):
            slopes = sample("x", dist.Normal(slopes, sd).to_event())
            return slopes, observe(slopes, *row)

        if is_loop:
            sf.scan(step, jnp.zeros(members), (design, y))
        else:
            observe(_walk("x", sd, steps, members), design, y)

    return _both(model)


def ratings(steps=60, members=16):
    """Teams of drifting strength meet in pairs, and each side's goals read both."""
    random = np.random.default_rng(17)
    pairs = random.permuted(np.tile(np.arange(members), (steps, 1)), axis=1)
    rivals = np.take_along_axis(np.roll(pairs, members // 2, 1), pairs.argsort(1), 1)

    def leads(strengths, rivals):
        return strengths - jnp.take_along_axis(strengths, rivals, -1)

    truth = random.normal(0, 0.25, members) + _simulated(random, 0.04, steps, members)
    y = random.poisson(np.exp(0.3 + np.asarray(leads(truth, rivals))))

    def model(is_loop):
        base, spread, sd = sample("base", dist.Normal()), _scale("spread", 0.5), _scale("sd", 0.1)

        def step(strengths, row):
            strengths = sample("x", dist.Normal(strengths, sd).to_event())
            return strengths, _counts(base + leads(strengths, row[0]), row[1])

        if is_loop:
            starts = sample("x_start", dist.Normal(0, spread).expand([members]).to_event())
            sf.scan(step, starts, (rivals, y))
        else:
            strengths = spread * _standard("x_start", members) + _walk("x", sd, steps, members)
            _counts(base + leads(strengths, rivals), y)

    return _both(model)


def towns(steps=60, members=24):
    """Counts in many towns share a trend, beside a level of their own."""
    random = np.random.default_rng(18)
    moves = _simulated(random, 0.06, steps, 1) + _simulated(random, 0.03, steps, members)
    y = random.poisson(np.exp(random.normal(3, 0.7, members) + moves))

    def model(is_loop):
        starts = sample("x_start", dist.Normal(3, 1).expand([members]).to_event())
        trend_sd, sd = _scale("trend_sd", 0.2), _scale("sd", 0.1)

        def step(state, y_t):
            trend = sample("x_trend", dist.Normal(state[0], trend_sd))
            with plate("towns", members):
                levels = sample("x", dist.Normal(state[1], sd))
                sample("y", dist.Poisson(jnp.exp(trend + levels)), obs=y_t)
            return (trend, levels), None

        if is_loop:
            sf.scan(step, (0.0, starts), y)
        else:
            trend = _walk("x_trend", trend_sd, steps, 1)
            _counts(starts + trend + _walk("x", sd, steps, members), y)

    return _both(model)


JOBS = {
    job.__name__: job
    for job in (renewal, ricker, jumps, learners, demand, drifting, ratings, towns)
}
