"""The particle filter beside cuthbert's, and what builds on it beside a cold fit.

Run as a module, it is the fresh process of the second kind of row.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers, sample

import scanflow as sf
from benchmarks.measures import show_bytes, show_seconds
from benchmarks.rows import Measure, Peer, Row

KEY = jax.random.key(0)
DRAWS, TRIALS, PARTICLES = 1000, 32, 2048


class Series(NamedTuple):
    length: int
    start: np.ndarray
    moves: Callable
    emits: Callable

    def model(self, y):
        def step(x, y_t):
            x = sample("x", self.moves(x))
            return x, sf.observe("y", self.emits(x), y_t)

        sf.scan(step, self.start + sample("shift", dist.Normal()), y, self.length)

    def data(self):
        model = handlers.seed(handlers.substitute(self.model, {"shift": 0.0}), 1)
        return np.asarray(handlers.trace(model).get_trace(None)["y"]["value"])


def _counts(x):
    return dist.Poisson(jnp.exp(x.sum()))


SERIES = {
    "counts 400": Series(400, np.array(3.0), lambda x: dist.Normal(x, 0.07), _counts),
    "large-counts 400": Series(400, np.array(8.0), lambda x: dist.Normal(x, 0.07), _counts),
    "volatility 400": Series(
        400,
        np.array(0.0),
        lambda x: dist.Normal(0.95 * x, 0.25),
        lambda x: dist.Normal(0, jnp.exp(x / 2)),
    ),
    "two-components 200": Series(
        200,
        np.array([3.0, 0.0]),
        lambda x: dist.Normal(x * np.array([1, 0.7]), np.array([0.03, 0.1])).to_event(1),
        _counts,
    ),
}


def _timed(fn):
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.device_get(fn())
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}, result


def _cuthbert(series, y, particles):
    """Its bootstrap filter, which resamples when half the particles are lost, for many keys."""
    import cuthbert  # numba is slow to import, and the fresh processes do not need it
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import ess_decorator, systematic

    built = build_filter(
        lambda key: jnp.asarray(series.start, "float32"),
        lambda key, x, y_t: series.moves(x).sample(key),
        lambda _, x, y_t: series.emits(x).log_prob(y_t),
        particles,
        ess_decorator(systematic.resampling, 0.5),
    )

    def terms(key):
        states = cuthbert.filter(built, y, built.init_prepare(key=key), key=key)
        return jnp.diff(states.log_normalizing_constant)

    return jax.jit(partial(jax.lax.map, terms))


def _at_equal_error(contenders):
    """CPU seconds for the terms of `DRAWS` draws, compilation included.

    The draws are all but equal, so the spread of a term over them is the filter's error. The peer
    runs `TRIALS` draws with `PARTICLES` particles. Its time is scaled to `DRAWS` draws, and to
    scanflow's error, by the rule that its variance and its speed fall as the particles grow.
    That rule is trusted for up to eight times the particles, so a large advantage is a lower bound.
    """
    series = SERIES[contenders[0]]
    y, shifts = series.data(), 1e-12 * np.arange(DRAWS, dtype="float32")
    draws = {"shift": shifts, "x": np.zeros((DRAWS, series.length, *series.start.shape), "float32")}
    jax.clear_caches()
    ours, terms = _timed(lambda: sf.Posterior(series.model, draws, y).log_likelihood()["y"].data)
    run = partial(_cuthbert(series, y, PARTICLES), jax.random.split(KEY, TRIALS))
    (cold, theirs), (warm, _) = _timed(run), _timed(run)
    assert np.sqrt(np.mean((terms.mean(0) - theirs.mean(0)) ** 2)) < 0.02
    more = min(theirs.var(0, ddof=1).mean() / terms.var(0).mean(), 8)
    return ours["cpu"], cold["cpu"] - warm["cpu"] + warm["cpu"] * more * DRAWS / TRIALS


def _counted(y):
    scale = sample("scale", dist.HalfNormal(0.3))

    def step(x, y_t):
        x = sample("x", dist.Normal(x, scale))
        return x, sf.observe("y", dist.Poisson(jnp.exp(x)), y_t)

    sf.scan(step, sample("start", dist.Normal(3, 2)), y)


def _after_a_cold_fit(task, seed):
    random = np.random.default_rng(seed)
    y = random.poisson(np.exp(3 + 0.07 * random.normal(size=407).cumsum())).astype("float32")
    fit, posterior = _timed(lambda: sf.fit(seed, _counted, y[:400], progress=False))
    draws = {n: np.resize(x.data, (DRAWS, *x.shape[1:])) for n, x in posterior.sample(KEY).items()}
    posterior = sf.Posterior(_counted, draws, y[:400])
    tasks = {
        "past": posterior.log_likelihood,
        "backtest": partial(posterior.backtest, KEY, start=300),
        "update": partial(posterior.update, KEY, y),
    }
    seconds = _timed(tasks[task])[0]
    # `getrusage` would count the peak of the parent process too.
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return seconds, fit, 1024 * int(peak[1])


@cache
def _fresh(task):
    command = [sys.executable, "-m", __name__, task]
    return [json.loads(subprocess.check_output([*command, str(seed)])) for seed in range(3)]


def _beside_the_fit(clock, contenders):
    return [np.median([run[i][clock] for run in _fresh(contenders[0])]) for i in (0, 1)]


EQUAL_ERROR = Measure(_at_equal_error, show_seconds)
PEAK = Measure(lambda all_: [max(run[2] for run in _fresh(all_[0])), all_[1]], show_bytes)


def rows(full):
    for name in SERIES if full else ():
        yield Row(f"particle-filter {name}", EQUAL_ERROR, name, {"cuthbert": Peer(None, 1)})
    for task, target in {"past": 2, "backtest": 5, "update": 1}.items() if full else ():
        for clock in "cpu", "wall":
            measure = Measure(partial(_beside_the_fit, clock), show_seconds)
            yield Row(
                f"after-a-fit {task} {clock}",
                measure,
                task,
                {"scanflow's cold fit": Peer(None, target)},
            )
        yield Row(f"after-a-fit {task} memory", PEAK, task, {"a fixed limit": Peer(2e9, 1)})


if __name__ == "__main__":
    print(json.dumps(_after_a_cold_fit(sys.argv[1], int(sys.argv[2]))))
