"""What is measured on a compiled `Program`."""

import math
import time

import numpy as np

from benchmarks import agreement
from benchmarks.rows import Measure

BATCH_SECONDS = 0.01
MIN_ROUNDS, MAX_ROUNDS = 3, 15
ROW_SECONDS = 1.5  # After this long, a row settles for MIN_ROUNDS.


def three_digits(value):
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def _with_unit(value, units):
    """`units` maps names to sizes, largest first."""
    name = next((name for name, size in units.items() if value >= size), list(units)[-1])
    return f"{three_digits(value / units[name])} {name}"


def show_seconds(value):
    return _with_unit(value, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def show_bytes(value):
    return _with_unit(value, {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})


def _batch_size(program):
    # The first call also pays for dispatch and page faults, so estimate again from a batch.
    count = 1
    for _ in range(2):
        seconds = program.seconds_per_call(count)
        count = math.ceil(BATCH_SECONDS / seconds)
        if seconds > 10 * BATCH_SECONDS:
            break
    return count


def best_times(programs):
    """Take turns, so that a change in the machine's load reaches every contender."""
    counts = [_batch_size(program) for program in programs]
    deadline = time.perf_counter() + ROW_SECONDS
    rounds = []
    while len(rounds) < (MAX_ROUNDS if time.perf_counter() < deadline else MIN_ROUNDS):
        rounds.append([p.seconds_per_call(n) for p, n in zip(programs, counts, strict=True)])
    return [min(times) for times in zip(*rounds, strict=True)]


def _time_after(check):
    def costs(programs):
        check(programs)
        return best_times(programs)

    return Measure(costs, show_seconds)


def _read_from_compiled(read, show):
    return Measure(lambda programs: [read(program.compiled) for program in programs], show)


TIME = _time_after(agreement.same_outputs)
SIMULATION_TIME = _time_after(agreement.same_law)
# For scanflow against itself on another problem, where the values are meant to differ.
UNCHECKED_TIME = Measure(best_times, show_seconds)

COMPILE_TIME = _read_from_compiled(lambda compiled: compiled.seconds, show_seconds)
LOOP_COUNT = _read_from_compiled(lambda compiled: compiled.inner_loops, "{} loops".format)
TEMPORARY_MEMORY = _read_from_compiled(
    lambda compiled: compiled.executable.memory_analysis().temp_size_in_bytes, show_bytes
)
