"""Everyday jobs: the wait for a fit, whether `accelerate` ever loses, and how its search grows."""

import os
import time
import tracemalloc
from functools import cache, partial
from importlib.util import find_spec

import jax

import scanflow as sf
from benchmarks import everyday, stan, whole_fit
from benchmarks.measures import show_seconds
from benchmarks.rows import Measure, Peer, Row
from benchmarks.suites import whitened
from benchmarks.whole_fit import ACCELERATED, OURS, STAN, Job

EXPERT, DYNESTYX, AS_WRITTEN = "NumPyro by an expert", "dynestyx", "scanflow without accelerate"
GROWN = {
    "demand length": ("demand", {"steps": 1000}),
    "demand members": ("demand", {"members": 200}),
    "towns length": ("towns", {"steps": 600}),
    "towns members": ("towns", {"members": 240}),
}


def job(case, form):
    if case in whitened.CASES:
        model = partial(whitened.CASES[case][0](), "ours")
        return Job(lambda _: model(), (None,), ("x", "level", "slope"))
    forms = everyday.JOBS[case]()
    if form == STAN:
        return Job(case, (forms.data,))
    if form == DYNESTYX:
        from benchmarks import in_dynestyx

        model = partial(getattr(in_dynestyx, case), **forms.data)
    else:
        model = forms.expert if form == EXPERT else forms.loop
    return Job(lambda _: model(), (None,), None if form == OURS else "x")


@cache
def _search(case, *sizes):
    """CPU seconds from cold, and then the peak of the host's memory in a second run."""
    model = everyday.JOBS[case](**dict(sizes)).loop
    jax.clear_caches()
    start = time.process_time()
    sf.accelerate(model)
    seconds = time.process_time() - start
    tracemalloc.start()
    sf.accelerate(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


TIME = Measure(lambda all_: [_search(*x)[0] for x in all_], show_seconds)
MEMORY = Measure(lambda all_: [_search(*x)[1] for x in all_], lambda x: f"{x / 1e6:.0f} MB")


def _beside_compiled_stan(contenders):
    ours, theirs = contenders
    return [*whole_fit.waits([ours]), *whole_fit.waits([theirs], "second")]


def _fit_rows(case):
    """Stan and dynestyx take part where they are installed and the job has their form."""
    is_installed = {
        STAN: find_spec("cmdstanpy") and "CMDSTAN" in os.environ,
        DYNESTYX: find_spec(DYNESTYX),
    }
    ours, peers = (__name__, case, OURS), {EXPERT: Peer((__name__, case, EXPERT), 1 / 1.5)}
    if case in stan.JOBS:
        peers |= {name: Peer((__name__, case, name)) for name, has in is_installed.items() if has}
    yield Row(f"job-fit {case}", whole_fit.CHECKED, ours, peers)
    if STAN in peers:
        measure = whole_fit.in_seconds(_beside_compiled_stan)
        yield Row(
            f"job-fit {case} compiled-stan", measure, ours, {"Stan, already compiled": peers[STAN]}
        )


def rows(full):
    for case in everyday.JOBS if full else ():
        yield from _fit_rows(case)
        fast, peers = (__name__, case, ACCELERATED), {"a fixed limit": Peer(60, 1)}
        yield Row(f"job-gradients {case}", whole_fit.GRADIENTS, fast, peers)
    for case in (*everyday.JOBS, *whitened.CASES) if full else ():
        peers = {AS_WRITTEN: Peer((__name__, case, AS_WRITTEN), 1.3)}
        yield Row(f"stock-nuts {case}", whole_fit.ONCE, (__name__, case, ACCELERATED), peers)
    for label, (case, sizes) in GROWN.items() if full else ():
        for name, measure in {"time": TIME, "memory": MEMORY}.items():
            peers = {"scanflow at a tenth of the size": Peer((case,), 10)}
            yield Row(f"search-{name} {label}", measure, (case, *sizes.items()), peers)
