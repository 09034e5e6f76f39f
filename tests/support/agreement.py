"""Check that `program(scanflow)` means what `program(unrolled)` means."""

from functools import partial

import jax
import numpy as np
from jax.scipy.stats import norm
from numpyro import handlers
from numpyro.infer.util import potential_energy
from support import unrolled
from support.runs import (
    assert_close,
    assert_trees_close,
    kind_of,
    log_prob_of,
    potential_and_gradient,
    simulate,
)

import scanflow as sf


def series_for(loops, series):
    """Whole series, keyed as `loops` names its sites."""
    return series if loops is sf else unrolled.Entries(series)


def _replay_in_python(python_model, run):
    drawn = unrolled.Entries({k: v for k, v in run.values.items() if run.kinds[k] != "mutable"})

    def draw(site):
        is_random = site["type"] in ("sample", "plate") and site["value"] is None
        return drawn.get(site["name"]) if is_random else None

    with handlers.trace() as trace, handlers.seed(rng_seed=0):
        output = handlers.substitute(python_model, substitute_fn=draw)()
    return output, {k: v for k, v in trace.items() if v["type"] in ("sample", "deterministic")}


def _leading(mask, array):
    return np.broadcast_to(mask, np.shape(array)[: np.ndim(mask)])


def assert_same_simulation(model, python_model, seed=0):
    """Replay a run's draws in Python: outputs, sites, terms and live masks must all agree."""
    run = simulate(model, seed)
    output, trace = _replay_in_python(python_model, run)
    assert_trees_close(run.output, output)
    reached = {name: np.zeros(np.shape(live), bool) for name, live in run.live.items()}
    for entry, site in trace.items():
        name, index = unrolled.split_name(entry)
        assert run.kinds[name] == kind_of(site), entry
        value, may_be_missing = run.values[name][index], run.kinds[name] == "observed"
        assert_close(value, site["value"], label=f"value of {entry}", equal_nan=may_be_missing)
        if site["type"] == "sample":
            assert_close(run.log_probs[name][index], log_prob_of(site), label=f"term of {entry}")
        reached[name][index] = True
    for name, live in reached.items():
        np.testing.assert_array_equal(run.live[name], live, f"live mask of {name}")
        zero_when_dead = {"observed": run.log_probs, "deterministic": run.values}
        if run.kinds[name] in zero_when_dead:
            entries = zero_when_dead[run.kinds[name]][name]
            assert not np.any(entries[~_leading(live, entries)]), f"dead entries of {name}"
    return run


def assert_same_potential(model, python_model, unconstrained, dead_scale=1.0):
    """The potential is Python's, plus a standard normal for each coordinate it never reads."""

    def expected(z):
        entries = unrolled.Entries(z)
        live_part = potential_energy(python_model, (), {}, entries)
        dead_part = sum((norm.logpdf(z[name]) * ~entries.read[name]).sum() for name in z)
        return live_part - dead_scale * dead_part

    potential, gradient = potential_and_gradient(model, **unconstrained)
    assert np.isfinite(potential)
    assert_trees_close((potential, gradient), jax.value_and_grad(expected)(unconstrained))


def assert_means_python(program, python_model=None, seed=0, dead_scale=1.0):
    """Compare a simulation, then the potential and its gradient. Returns the simulation."""
    model, python_model = partial(program, sf), python_model or partial(program, unrolled)
    run = assert_same_simulation(model, python_model, seed)
    rng = np.random.default_rng(seed)
    unconstrained = {k: rng.normal(size=shape) for k, shape in run.unconstrained_shapes.items()}
    assert_same_potential(model, python_model, unconstrained, dead_scale)
    return run
