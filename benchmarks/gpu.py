"""Check the programs that scanflow picks for a GPU against the CPU's, and time their gradients.

It needs only scanflow's own dependencies. Without a GPU it runs the same programs on the CPU at
small sizes, which checks their values and says nothing of their speed. The exit status is 1 if any
values disagree.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, sample
from numpyro.contrib import control_flow

import scanflow as sf
from benchmarks import agreement, measures, table
from benchmarks.cases import Case, gradient, noise, sized, unconstrained_point
from benchmarks.suites import ragged, series
from scanflow._tuning import tuned

COLUMNS = "model", "scanflow", "compiles in", "over NumPyro's scan", 'over "sequential"', "values"
LAST_START = 360  # seconds, after which no row starts, so that a run ends within eight minutes
SLOW_CALL = 0.1  # seconds, from which one call is timed well enough


def trend(length, size):
    """A level, and with a size of 2 a slope, integrated out. In NumPyro the filter is by hand."""
    moves, y = np.triu(np.ones((size, size), "float32")), noise(length)
    y[length // 4 : length // 2] = np.nan

    def prior():
        shocks = sample("shocks", dist.LogNormal().expand([size]).to_event(1))
        return shocks, sample("error", dist.LogNormal())

    def looped(scan, y):
        shocks, error = prior()

        def step(state, y_t):
            state = sample("state", dist.Normal(moves @ state, shocks).to_event(1))
            sf.observe("y", dist.Normal(state[0], error), y_t)
            return state, None

        scan(step, np.zeros(size), y)

    def filtered(y):
        shocks, error = prior()

        def step(moments, y_t):
            mean, spread = moves @ moments[0], moves @ moments[1] @ moves.T + jnp.diag(shocks**2)
            is_seen, total = ~jnp.isnan(y_t), spread[0, 0] + error**2
            miss, gain = jnp.nan_to_num(y_t) - mean[0], is_seen * spread[0] / total
            factor("y", is_seen * dist.Normal(0, jnp.sqrt(total)).log_prob(miss))
            rest = jnp.eye(size) - jnp.outer(gain, jnp.eye(size)[0])
            spread = rest @ spread @ rest.T + jnp.outer(gain, gain) * error**2
            return (mean + gain * miss, spread), None

        with jax.default_matmul_precision("highest"):
            control_flow.scan(step, (jnp.zeros(size), jnp.zeros((size, size))), y)

    point = unconstrained_point(shocks=(size,), error=())
    return Case(
        sized("kalman", length, size), y, point, partial(looped, sf.scan), filtered, filtered
    )


def problems(is_small):
    """Each case, and whether its latents are "sampled", "summed" out or "integrated" out."""
    long, steps, wide = (48, 24, 8) if is_small else (100_000, 500, 4096)
    for build in series.centred_volatility, series.noncentred_volatility, series.garch:
        yield build(long), "sampled"
    yield series.autoregression(long), "sampled"
    yield series.neural_transition(long, 4), "sampled"
    yield series.noncentred_volatility(steps, wide), "sampled"
    yield ragged.panel(steps, wide), "sampled"
    yield trend(long, 1), "integrated"
    if find_spec("funsor"):
        from benchmarks.suites.hidden_markov import hidden_markov

        yield hidden_markov(4, long), "summed"
    yield trend(long, 2), "integrated"


def program_of(model, point, latents):
    if latents == "summed":
        from benchmarks.suites.hidden_markov import summed_out

        return summed_out(model, point)
    return gradient(model, point)


def measured(program):
    """Its output, the seconds for one call, and those for its compilation."""
    compilation, start = program.compiled.seconds, time.perf_counter()
    output, seconds = program.output(), time.perf_counter() - start
    return (
        output,
        seconds if seconds > SLOW_CALL else measures.best_times([program])[0],
        compilation,
    )


def cells_of(case, latents):
    processor = partial(jax.default_device, jax.devices("cpu")[0])

    def ours(strategy, favour_depth, device=nullcontext):
        model = partial(case.ours.func, partial(sf.scan, strategy=strategy), case.data)
        with processor():
            model = sf.accelerate(model) if latents == "integrated" else model
        with device(), tuned(favour_depth=favour_depth):
            return measured(program_of(model, case.point, latents))

    found = ours("auto", True), measured(program_of(case.fitted[1], case.point, latents))
    outputs, (seconds, *peers), compilations = zip(*found, ours("sequential", False), strict=True)
    try:
        agreement.same_values([*outputs, ours("auto", False, processor)[0]])
        verdict = "agree"
    except agreement.Disagreement as error:
        verdict = f"DIFFER: {error}"
    ratios = (measures.three_digits(peer / seconds) for peer in peers)
    return *map(measures.show_seconds, (seconds, compilations[0])), *ratios, verdict


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("output", type=Path, help="where to write the table, as Markdown")
    output, device, start = parser.parse_args().output, jax.devices()[0], time.perf_counter()
    lines = [
        f"Gradients on: {device.device_kind}. jax {version('jax')}, numpyro {version('numpyro')}.",
        "A ratio is the peer's time over scanflow's. Both peers and the CPU check the values.",
        "",
        table.cells(*COLUMNS),
        table.cells("---", *["---:"] * 4, "---"),
    ]
    print(*lines, sep="\n", flush=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    for case, latents in problems(device.platform == "cpu"):
        is_late = time.perf_counter() - start > LAST_START
        cells = [*[""] * 4, "not run, for lack of time"] if is_late else cells_of(case, latents)
        lines.append(table.cells(case.name, *cells))
        print(lines[-1], flush=True)
        output.write_text("\n".join(lines) + "\n")
    return int(any("DIFFER" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
