"""Each feature crossed with the others: at ten times the length, and beside "sequential"."""

from functools import partial
from itertools import combinations

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, plate, sample
from numpyro.contrib.funsor import config_enumerate, enum

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import gradient, noise, unconstrained_point
from benchmarks.rows import Peer, Row

FEATURES = "exit skip branch map plate hidden buffer indexed".split()
LENGTH, MEMBERS = 500, 8


def _model(features, length, strategy):
    weight = sample("weight", dist.Normal())
    table = (
        sample("table", dist.Normal().expand([length]).to_event(1))
        if "indexed" in features
        else None
    )

    def step(carry, row):
        (level, state, kept), (t, y) = carry, row
        if "exit" in features:
            sf.break_if(level.max() > 9)
        if "skip" in features:
            sf.continue_if(y.max() > 2)
        level = jnp.tanh(weight * level + y + (0 if table is None else table[t]))
        if "branch" in features:
            level = sf.cond(y.max() > 0, jnp.sin, jnp.cos, level)
        if "hidden" in features:
            state = sample("state", dist.Bernoulli(0.2 + 0.5 * state))
        sample("y", dist.Normal(level + state), obs=y)
        return (
            level,
            state,
            kept.append(level, y.max() > 0) if "buffer" in features else kept,
        ), None

    def series(y):
        init = jnp.zeros(y.shape[1:]), np.zeros(y.shape[1:], int), sf.Buffer.empty(length, y[0])
        return sf.scan(step, init, (np.arange(length), y), strategy=strategy)[0][2].data.sum()

    def members(y):
        with plate("members", MEMBERS):
            return series(y)

    one = members if "plate" in features else series
    y = noise(*[MEMBERS] * ("map" in features), length, *[MEMBERS] * ("plate" in features))
    factor("kept", sf.map(one, y).sum() if "map" in features else one(y))


def _gradient(features, length, strategy="auto"):
    model = partial(_model, features, length, strategy)
    point = unconstrained_point(weight=(), **{"table": (length,)} if "indexed" in features else {})
    return (
        gradient(enum(config_enumerate(model), -2), point, enum=True)
        if "hidden" in features
        else gradient(model, point)
    )


def rows(full):
    for features in combinations(FEATURES, 2) if full else ():
        name, long = "+".join(features), _gradient(features, 10 * LENGTH)
        short = {"scanflow at a tenth of the length": Peer(_gradient(features, LENGTH), 15)}
        peers = short | {
            'scanflow, "sequential"': Peer(_gradient(features, 10 * LENGTH, "sequential"), 1 / 0.9)
        }
        yield Row(f"crossing time {name}", measures.UNCHECKED_TIME, long, peers)
        yield Row(f"crossing memory {name}", measures.TEMPORARY_MEMORY, long, short)
