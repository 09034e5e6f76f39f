"""From a fresh process to the first draw of stock NUTS. Run as a module, it is that process."""

import importlib
import json
import subprocess
import sys
import time
from typing import NamedTuple

import jax
from numpyro.infer import MCMC, NUTS

from benchmarks.measures import show_seconds
from benchmarks.rows import Measure


class Recipe(NamedTuple):
    """`getattr(module, maker)(*arguments)` gives a model without arguments."""

    module: str
    maker: str
    arguments: tuple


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
    mcmc = MCMC(NUTS(model), num_warmup=0, num_samples=1, progress_bar=False)
    mcmc.run(jax.random.key(0))
    jax.block_until_ready(mcmc.get_samples())
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "programs": programs.count(event)}


_results = {}


def _in_fresh_processes(recipes):
    if recipes not in _results:
        commands = [[sys.executable, "-m", __name__, json.dumps(recipe)] for recipe in recipes]
        runs = [[json.loads(subprocess.check_output(x)) for x in commands] for _ in range(2)]
        _results[recipes] = [
            min(own, key=lambda run: run["seconds"]) for own in zip(*runs, strict=True)
        ]
    return _results[recipes]


def _measure(field, show):
    return Measure(
        lambda recipes: [run[field] for run in _in_fresh_processes(tuple(recipes))], show
    )


SECONDS = _measure("seconds", show_seconds)
PROGRAMS = _measure("programs", "{} programs".format)

if __name__ == "__main__":
    print(json.dumps(_fit(Recipe(*json.loads(sys.argv[1])))))
