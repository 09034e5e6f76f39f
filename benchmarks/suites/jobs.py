"""Everyday jobs: the wait for a fit, whether `accelerate` ever loses, and how its search grows."""

import time
import tracemalloc
from functools import cache, partial

import jax

import scanflow as sf
from benchmarks import everyday, whole_fit
from benchmarks.measures import show_seconds
from benchmarks.rows import Measure, Peer, Row
from benchmarks.suites import whitened
from benchmarks.whole_fit import ACCELERATED, OURS, Job

EXPERT, AS_WRITTEN = "NumPyro by an expert", "the loop as written"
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
    model = everyday.JOBS[case]()[form == EXPERT]
    return Job(lambda _: model(), (None,), None if form == OURS else "x")


@cache
def _search(case, *sizes):
    """CPU seconds from cold, and then the peak of the host's memory in a second run."""
    model = everyday.JOBS[case](**dict(sizes))[0]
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


def rows(full):
    for case in everyday.JOBS if full else ():
        peers = {EXPERT: Peer((__name__, case, EXPERT), 1 / 1.5)}
        yield Row(f"job-fit {case}", whole_fit.CHECKED_ONCE, (__name__, case, OURS), peers)
        fast, peers = (__name__, case, ACCELERATED), {"the target": Peer(60, 1)}
        yield Row(f"job-gradients {case}", whole_fit.GRADIENTS, fast, peers)
    for case in (*everyday.JOBS, *whitened.CASES) if full else ():
        peers = {AS_WRITTEN: Peer((__name__, case, AS_WRITTEN), 1.3)}
        yield Row(f"stock-nuts {case}", whole_fit.ONCE, (__name__, case, ACCELERATED), peers)
    for label, (case, sizes) in GROWN.items() if full else ():
        for name, measure in {"time": TIME, "memory": MEMORY}.items():
            peers = {"a tenth of the size": Peer((case,), 10)}
            yield Row(f"search-{name} {label}", measure, (case, *sizes.items()), peers)
