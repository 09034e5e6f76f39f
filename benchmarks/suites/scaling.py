"""Ten times the length should cost about ten times the time and memory, and little compilation."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from numpyro.infer import Predictive
from numpyro.infer.util import constrain_fn

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import gradient, noise, unconstrained_point
from benchmarks.program import Program
from benchmarks.rows import Peer, Row
from benchmarks.suites.exits import Recurrence

SHORT, LONG = 1000, 10_000
TARGETS = {
    "time": (measures.UNCHECKED_TIME, 12),
    "memory": (measures.TEMPORARY_MEMORY, 12),
    "compile": (measures.COMPILE_TIME, 2),
}


def _bounded_walk(length, y=None):
    """The support moves with the carry, so NumPyro has to replay the model to constrain a draw."""
    sigma = sample("sigma", dist.LogNormal())

    def step(previous, y_t):
        x = sample("x", dist.Uniform(previous - 1.0, previous + 1.0))
        sample("y", dist.Normal(x, sigma), obs=y_t)
        return x, None

    sf.scan(step, jnp.zeros(()), y, length=length)


def _programs(length):
    fitted = partial(_bounded_walk, length, noise(length))
    point = unconstrained_point(sigma=(), x=(length,))
    predictive = Predictive(partial(_bounded_walk, length), num_samples=4)
    recurrence = Recurrence(width=8, horizon=length)
    return {
        "gradient": gradient(fitted, point),
        "gradient-with-exit": recurrence.program(recurrence.scan, stop=length),
        # What `MCMC` applies to each draw to produce `get_samples()`.
        "get_samples": Program(
            partial(constrain_fn, fitted, (), {}, return_deterministic=True), point
        ),
        "predictive": Program(predictive, np.zeros(2, np.uint32)),
    }


def rows(full):
    short = _programs(SHORT)
    for task, program in _programs(LONG).items():
        for quantity, (measure, target) in TARGETS.items():
            peers = {f"scanflow at {SHORT}": Peer(short[task], target)}
            yield Row(f"{quantity} scaling {task} {LONG}", measure, program, peers)
