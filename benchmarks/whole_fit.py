"""CPU seconds to 400 effective samples on four chains. Run as a module, it is one fresh process.

The process fits one data set from a cold start, and then a second of the same shape.
"""

import importlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, init_to_uniform

import scanflow as sf
from benchmarks import agreement
from benchmarks.measures import show_seconds, three_digits
from benchmarks.rows import Measure
from scanflow._posterior.convergence import bulk_ess

ENOUGH, CHAINS, SEEDS = 400, 4, 3
WARMUP, DRAWS = 500, 250  # of each chain of stock NUTS
OURS, ACCELERATED = "ours", "accelerated"  # by `sf.fit`, and by stock NUTS


class Job(NamedTuple):
    """`path` starts the names of the series that stock NUTS samples, or names one for `fit`."""

    model: Callable
    data: tuple[Any, ...]
    path: str | tuple[str, ...] | None = None
    init_strategy: Callable = init_to_uniform


def _with_fit(job, seed):
    for data in job.data:
        start = time.process_time()
        posterior = sf.fit(seed, job.model, data, progress=False)
        if job.path:
            posterior.sample(jax.random.key(seed))[job.path]
        assert posterior.diagnostics.converged
        yield time.process_time() - start, posterior._by_chain, None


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
        mcmc.run(jax.random.key(seed), data, extra_fields=["num_steps"])
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
        seconds = time.process_time() - start
        draws = {n: x for n, x in draws.items() if not (job.path and n.startswith(job.path))}
        steps = int(mcmc.get_extra_fields()["num_steps"].sum())
        runs.append((seconds, draws, data, mcmc.last_state, steps))
    for seconds, draws, data, last, steps in runs:
        least = min(bulk_ess(x).min() for x in draws.values())
        rest = _seconds_to_top_up(mcmc, least, data, last) if least < ENOUGH else 0
        yield seconds + rest, draws, steps / least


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
    start = time.process_time()
    if form == ACCELERATED:
        job = job._replace(model=sf.accelerate(job.model, job.data[0]))
    preparing = time.process_time() - start
    (cold, draws, gradients), *later = (_with_fit if form == OURS else _with_mcmc)(job, seed)
    estimates = {
        name: [
            x.mean((0, 1)).ravel().tolist(),
            np.ravel(x.std((0, 1)) / bulk_ess(x) ** 0.5).tolist(),
        ]
        for name, x in draws.items()
    }
    seconds = {"cold": preparing + cold, "second": later and later[0][0]}
    return seconds | {"gradients": gradients, "estimates": estimates}


@cache
def _run(*arguments):
    """A contender is a module with a function `job` and that function's arguments. Add a seed."""
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command))


def _medians(field, contenders):
    return np.median([[_run(*x, seed)[field] for x in contenders] for seed in range(SEEDS)], 0)


def _once(contenders):
    """With one seed, for peers that take minutes."""
    return [_run(*contender, 0)["cold"] for contender in contenders]


def _checked_once(contenders):
    runs = [_run(*contender, 0)["estimates"] for contender in contenders]
    names = sorted(set.intersection(*map(set, runs)))
    agreement.same_means([np.hstack([run[name] for name in names]) for run in runs])
    return _once(contenders)


COLD, SECOND = (Measure(partial(_medians, x), show_seconds) for x in ("cold", "second"))
ONCE, CHECKED_ONCE = (Measure(x, show_seconds) for x in (_once, _checked_once))
# A contender may be a number that stands for a target.
GRADIENTS = Measure(
    lambda all_: [x if np.isscalar(x) else _run(*x, 0)["gradients"] for x in all_],
    lambda count: f"{three_digits(count)} gradients",
)

if __name__ == "__main__":
    print(json.dumps(_measured(*json.loads(sys.argv[1]))))
