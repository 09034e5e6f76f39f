"""CPU seconds to 400 effective samples on four chains. Run as a module, it is one fresh process.

The process fits one data set from a cold start, and then a second of the same shape. A sampler with
a fixed number of draws may fall short of 400, and the time for the rest is then extrapolated.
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
from benchmarks import agreement, stan
from benchmarks.measures import three_digits
from benchmarks.rows import Measure
from scanflow._posterior.convergence import bulk_ess

ENOUGH, CHAINS, SEEDS = 400, 4, 3
WARMUP, DRAWS = 500, 250  # of each chain of stock NUTS
OURS, ACCELERATED, STAN = "ours", "accelerated", "Stan"  # by `sf.fit`, stock NUTS and CmdStan


class Job(NamedTuple):
    """`path` starts the names of the series that stock NUTS samples, or names one for `fit`."""

    model: Callable
    data: tuple[Any, ...]
    path: str | tuple[str, ...] | None = None
    init_strategy: Callable = init_to_uniform


class Run(NamedTuple):
    """`seconds` were measured, and `extrapolated` more would give the missing effective samples."""

    seconds: float
    draws: dict
    extrapolated: float = 0.0
    gradients: float | None = None


class Wait(float):
    """The median of the seeds' seconds, which prints with their range."""

    def __new__(cls, runs):
        totals = [measured + extrapolated for measured, extrapolated in runs]
        wait = super().__new__(cls, np.median(totals))
        notes = [" to ".join(map(three_digits, (min(totals), max(totals))))] * (len(runs) > 1)
        if share := np.median([rest / (measured + rest) for measured, rest in runs]):
            notes.append(f"{share:.0%} extrapolated")
        wait.text = f"{three_digits(wait)} s" + (f" ({'; '.join(notes)})" if notes else "")
        return wait


def _least_size(draws):
    return min(bulk_ess(x).min() for x in draws.values())


def _shortfall(draws):
    """How many times as many draws again would give enough effective samples."""
    return max(0.0, ENOUGH / float(_least_size(draws)) - 1)


def _with_stan(job, seed):
    """The second run is the first without its compilation."""
    compiling, sampling, after_warmup, draws = stan.fit(
        job.model, job.data[0], seed, CHAINS, WARMUP, DRAWS
    )
    rest = after_warmup * _shortfall(draws)
    return Run(compiling + sampling, draws, rest), Run(sampling, draws, rest)


def _with_fit(job, seed):
    for data in job.data:
        start = time.process_time()
        posterior = sf.fit(seed, job.model, data, progress=False)
        if job.path:
            posterior.sample(jax.random.key(seed))[job.path]
        assert posterior.diagnostics.converged
        yield Run(time.process_time() - start, posterior._by_chain)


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
        shortfall = _shortfall(draws)
        rest = shortfall and shortfall * _seconds_to_draw_again(mcmc, data, last)
        yield Run(seconds, draws, rest, steps / float(_least_size(draws)))


def _seconds_to_draw_again(mcmc, data, last):
    """What as many draws again would take, at the pace of the compiled sampler."""

    def step(_, state):
        return mcmc.sampler.sample(state, (data,), {})

    run = jax.jit(lambda state: jax.lax.fori_loop(0, DRAWS, step, state))
    state = jax.block_until_ready(run(jax.tree.map(lambda x: x[0], last)))
    start = time.process_time()
    jax.block_until_ready(run(state))
    return (time.process_time() - start) * CHAINS


def _measured(module, case, form, seed):
    if form != OURS:  # `MCMC` compiles again for each chain unless they run in parallel
        jax.config.update("jax_num_cpu_devices", CHAINS)
    job = importlib.import_module(module).job(case, form)
    start = time.process_time()
    if form == ACCELERATED:
        job = job._replace(model=sf.accelerate(job.model, job.data[0]))
    preparing = time.process_time() - start
    first, *later = {OURS: _with_fit, STAN: _with_stan}.get(form, _with_mcmc)(job, seed)
    estimates = {
        name: [
            x.mean((0, 1)).ravel().tolist(),
            np.ravel(x.std((0, 1)) / bulk_ess(x) ** 0.5).tolist(),
        ]
        for name, x in first.draws.items()
    }
    return {
        "cold": (preparing + first.seconds, first.extrapolated),
        "second": later and (later[0].seconds, later[0].extrapolated),
        "gradients": first.gradients,
        "estimates": estimates,
    }


@cache
def _run(*arguments):
    """A contender is a module with a function `job` and that function's arguments. Add a seed."""
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command))


def waits(contenders, field="cold", seeds=SEEDS):
    runs = [[_run(*contender, seed)[field] for contender in contenders] for seed in range(seeds)]
    return [Wait(own) for own in zip(*runs, strict=True)]


def _checked_waits(contenders):
    runs = [_run(*contender, 0)["estimates"] for contender in contenders]
    names = sorted(set.intersection(*map(set, runs)))
    agreement.same_means([np.hstack([run[name] for name in names]) for run in runs])
    return waits(contenders)


def in_seconds(costs):
    return Measure(costs, lambda wait: wait.text)


COLD, CHECKED = in_seconds(waits), in_seconds(_checked_waits)
SECOND = in_seconds(partial(waits, field="second"))
ONCE = in_seconds(partial(waits, seeds=1))  # for peers that take minutes
# A contender may be a number that stands for a target.
GRADIENTS = Measure(
    lambda all_: [x if np.isscalar(x) else _run(*x, 0)["gradients"] for x in all_],
    lambda count: f"{three_digits(count)} gradients",
)

if __name__ == "__main__":
    print(json.dumps(_measured(*json.loads(sys.argv[1]))))
