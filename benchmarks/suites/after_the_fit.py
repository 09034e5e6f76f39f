"""Filtering, gaps, and the methods of `Posterior`."""

import time
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import gradient, noise, unconstrained_point
from benchmarks.program import Program
from benchmarks.rows import Measure, Peer, Row
from benchmarks.suites import ragged

KEY = jax.random.key(0)


def _hmm(y, moves, means):
    def step(state, y_t):
        state = sample("state", dist.Categorical(moves[state]))
        sf.observe("y", dist.Normal(means[state]), y_t)
        return state, None

    sf.scan(step, 0, y)


def _filter_row(states):
    y = noise(2000)

    def ours(parameters):
        return sf.filter(_hmm, {}, y, *parameters)["state"]

    def peer(parameters):
        moves, means = parameters
        from dynamax.hidden_markov_model import hmm_filter

        return hmm_filter(moves[0], moves, dist.Normal(means).log_prob(y[:, None])).filtered_probs

    inputs = (np.eye(states) + 1 / states) / 2, np.linspace(-2, 2, states)
    peers = {"dynamax": Peer(Program(peer, inputs), 1)}
    return Row(f"value filter 2000 k={states}", measures.TIME, Program(ours, inputs), peers)


def _observe_row(*shape):
    y = np.where(noise(*shape, seed=1) > 1, np.nan, noise(*shape))

    def model(observe):
        scale = sample("scale", dist.LogNormal())

        def step(level, y_t):
            level = sample("level", dist.Normal(level))
            observe(dist.Normal(level, scale), y_t)
            return level, None

        sf.scan(step, np.zeros(shape[1:]), y)

    def by_hand(fn, y_t):
        sample("y", fn.mask(~jnp.isnan(y_t)), obs=y_t)

    point = unconstrained_point(scale=(), level=shape)
    ours, peer = (gradient(partial(model, x), point) for x in (partial(sf.observe, "y"), by_hand))
    name = f"gradient observe {'x'.join(map(str, shape))}"
    return Row(name, measures.TIME, ours, {"a mask by hand": Peer(peer, 1.2)})


def _call(method, length, draws):
    def model(y):
        _hmm(y, jnp.array([[0.9, 0.1], [0.2, 0.8]]), sample("gap", dist.Normal()) * jnp.arange(2))

    y = noise(length)
    posterior = sf.Posterior(model, {"gap": np.ones(draws, np.float32)}, y)
    arguments = {"log_likelihood": (), "forecast": (KEY, np.r_[y, np.nan * y[:9]])}.get(
        method, (KEY,)
    )
    start = time.perf_counter()
    getattr(posterior, method)(*arguments)
    return time.perf_counter() - start


def _peak_beyond_twice_the_result(method):
    case, _ = ragged.rossi(1)
    draws = {name: np.broadcast_to(x, (4000, *x.shape)) for name, x in case.point.items()}
    posterior = sf.Posterior(case.ours, draws | {"intercept": np.full(4000, -5.0)}, case.data)
    tracemalloc.start()
    result = getattr(posterior, method)(*[KEY] * (method != "log_likelihood"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, 2 * sum(x.nbytes for x in result.values()) + 500e6


CALL = Measure(lambda calls: [_call(*call) for call in calls], measures.show_seconds)
PEAK = Measure(lambda methods: _peak_beyond_twice_the_result(methods[0]), measures.show_bytes)


def rows(full):
    yield from (_filter_row(states) for states in (4, 64))
    yield from (_observe_row(*shape) for shape in ((3000,), (200, 100)))
    if not full:
        return
    for method in "sample", "replicate", "forecast", "log_likelihood":
        smaller = {
            "scanflow at a tenth of the steps": (method, 500, 1000),
            "scanflow at a tenth of the draws": (method, 5000, 100),
        }
        yield Row(
            f"posterior {method} 5000x1000",
            CALL,
            (method, 5000, 1000),
            {k: Peer(x, 15) for k, x in smaller.items()},
        )
    yield Row(
        "posterior memory log_likelihood rossi",
        PEAK,
        "log_likelihood",
        {"a limit of twice the result and 500 MB": Peer(None, 1)},
    )
