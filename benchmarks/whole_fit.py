"""CPU seconds to 400 effective samples on four chains. Run as a module, it is one fresh process.

The process fits one data set from a cold start, and then a second of the same shape.
"""

import importlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, init_to_uniform

import scanflow as sf
from benchmarks.measures import show_seconds
from benchmarks.rows import Measure
from scanflow._posterior.convergence import bulk_ess

ENOUGH, CHAINS, SEEDS = 400, 4, 3
WARMUP, DRAWS = 500, 250  # of each chain of stock NUTS
OURS = "ours"


class Job(NamedTuple):
    """`path` names the series that stock NUTS samples, or that scanflow must draw after its fit."""

    model: Callable
    data: tuple[Any, Any]
    path: str | None = None
    init_strategy: Callable = init_to_uniform


def _with_fit(job, seed):
    for data in job.data:
        start = time.process_time()
        posterior = sf.fit(seed, job.model, data, progress=False)
        if job.path:
            posterior.sample(jax.random.key(seed))[job.path]
        assert posterior.diagnostics.converged
        yield time.process_time() - start


def _with_mcmc(job, seed):
    """One `MCMC` serves both data sets."""
    mcmc = MCMC(
        NUTS(job.model, init_strategy=job.init_strategy),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method="parallel",
        progress_bar=False,
        jit_model_args=True,
    )
    runs = []
    for data in job.data:
        start = time.process_time()
        mcmc.run(jax.random.key(seed), data)
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
        seconds = time.process_time() - start
        least = min(bulk_ess(x).min() for name, x in draws.items() if name != job.path)
        runs.append((seconds, least, data, mcmc.last_state))
    for seconds, least, data, last in runs:
        yield seconds + (_seconds_to_top_up(mcmc, least, data, last) if least < ENOUGH else 0)


def _seconds_to_top_up(mcmc, least, data, last):
    """What the missing effective samples would take, at the pace of the compiled sampler."""

    def step(_, state):
        return mcmc.sampler.sample(state, (data,), {})

    run = jax.jit(lambda state: jax.lax.fori_loop(0, DRAWS, step, state))
    state = jax.block_until_ready(run(jax.tree.map(lambda x: x[0], last)))
    start = time.process_time()
    jax.block_until_ready(run(state))
    return (time.process_time() - start) * CHAINS * (ENOUGH / least - 1)


def _measured(module, case, form, seed):
    if form != OURS:  # `MCMC` compiles again for each chain unless they run in parallel
        jax.config.update("jax_num_cpu_devices", CHAINS)
    job = importlib.import_module(module).job(case, form)
    cold, second = (_with_fit if form == OURS else _with_mcmc)(job, seed)
    return {"cold": cold, "second": second}


@cache
def _medians(contenders):
    """Each contender is a module with a function `job`, and that function's arguments."""

    def run(*arguments):
        command = [sys.executable, "-m", __name__, json.dumps(arguments)]
        return json.loads(subprocess.check_output(command))

    runs = [[run(*contender, seed) for contender in contenders] for seed in range(SEEDS)]
    return [
        {field: np.median([x[field] for x in own]) for field in own[0]}
        for own in zip(*runs, strict=True)
    ]


COLD, SECOND = (
    Measure(lambda all_, field=field: [x[field] for x in _medians(tuple(all_))], show_seconds)
    for field in ("cold", "second")
)

if __name__ == "__main__":
    print(json.dumps(_measured(*json.loads(sys.argv[1]))))
