"""From a fresh process to the first draw, or to enough. Run as a module, it is that process."""

import importlib
import json
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

from benchmarks.measures import show_seconds
from benchmarks.rows import Measure

ENOUGH = 400
PATHS = ("x", "x_white")


class Recipe(NamedTuple):
    """`getattr(module, maker)(*arguments)` gives a model without arguments."""

    module: str
    maker: str
    arguments: tuple
    until_enough: bool = False  # or else until the first draw


def _fit(recipe):
    programs = []
    event = "/jax/core/compile/backend_compile_duration"
    make = getattr(importlib.import_module(recipe.module), recipe.maker)
    prepare = make(*recipe.arguments)
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: programs.append(name)
    )
    start = time.perf_counter()
    model = prepare()
    warmup, draws = (500, 1000) if recipe.until_enough else (0, 1)
    mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(0))
    samples = jax.device_get(mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - start
    if recipe.until_enough:
        seconds += _seconds_to_top_up(mcmc, samples)
    return {"seconds": seconds, "programs": programs.count(event)}


def _seconds_to_top_up(mcmc, samples):
    """What the missing effective samples would take, at the pace of the compiled sampler."""
    step = jax.jit(
        lambda state: jax.lax.fori_loop(0, 100, lambda _, x: mcmc.sampler.sample(x, (), {}), state)
    )
    parameters = [draws for name, draws in samples.items() if name not in PATHS]
    least = min(np.min(effective_sample_size(draws)) for draws in parameters)
    if least >= ENOUGH:
        return 0.0
    state = jax.block_until_ready(step(mcmc.last_state))
    start = time.perf_counter()
    jax.block_until_ready(step(state))
    return (time.perf_counter() - start) * 10 * (ENOUGH / least - 1)


_results = {}


def _in_fresh_processes(recipes, rounds):
    if recipes not in _results:
        commands = [[sys.executable, "-m", __name__, json.dumps(recipe)] for recipe in recipes]
        runs = [[json.loads(subprocess.check_output(x)) for x in commands] for _ in range(rounds)]
        _results[recipes] = [
            min(own, key=lambda run: run["seconds"]) for own in zip(*runs, strict=True)
        ]
    return _results[recipes]


def _measure(field, show, rounds):
    return Measure(
        lambda recipes: [run[field] for run in _in_fresh_processes(tuple(recipes), rounds)], show
    )


SECONDS = _measure("seconds", show_seconds, rounds=2)
SECONDS_ONCE = _measure("seconds", show_seconds, rounds=1)
PROGRAMS = _measure("programs", "{} programs".format, rounds=2)

if __name__ == "__main__":
    print(json.dumps(_fit(Recipe(*json.loads(sys.argv[1])))))
