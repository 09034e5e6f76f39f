"""Runs a generated program both ways, under the same NumPyro handlers, and compares."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy
from numpyro.primitives import Messenger
from scipy import stats
from support.flows import PythonFlow, ScanflowFlow, SurveyFlow
from support.unrolled import split_name

# Both sides run in float64, so only rounding separates them.
assert_close = partial(assert_allclose, rtol=1e-8, atol=1e-9)


@dataclass(frozen=True)
class Site:
    shape: tuple
    kind: str
    scale: float
    positions: dict


class Collect(Messenger):
    """A trace that lets a name come twice, as it does when a survey takes every branch."""

    def __enter__(self):
        super().__enter__()
        self.messages = {}
        return self.messages

    def postprocess_message(self, msg):
        if msg["type"] in ("sample", "deterministic") and not msg["name"].endswith("_log_det"):
            self.messages[msg["name"]] = msg.copy()


def _any_value(msg):
    if msg["type"] == "sample" and msg["value"] is None:
        return msg["fn"].support.feasible_like(jnp.zeros(msg["fn"].shape()))


def survey(model):
    """The static trace that scanflow owes, worked out without it."""
    with Collect() as messages, handlers.substitute(substitute_fn=_any_value):
        model(SurveyFlow())
    positions = {}
    for unrolled in messages:
        name, position = split_name(unrolled)
        positions.setdefault(name, {})[unrolled] = position
    sites = {}
    for name, entries in positions.items():
        last = max(entries, key=entries.get)
        msg = messages[last]
        shape = (*(index + 1 for index in entries[last]), *np.shape(msg["value"]))
        kind = "observed" if msg.get("is_observed") else "latent"
        kind = kind if msg["type"] == "sample" else "deterministic"
        sites[name] = Site(shape, kind, msg.get("scale") or 1.0, entries)
    return sites


def unroll(series, sites):
    return {
        unrolled: values[position]
        for name, values in series.items()
        for unrolled, position in sites[name].positions.items()
    }


def _pick(sites, kind, stem, rng):
    names = [name for name, site in sites.items() if site.kind == kind and stem in name]
    return str(rng.choice(names)) if names else None


def outer_handler(kind, sites, rng):
    """A function that puts a model under one more handler, aimed at one of its `sites`."""
    if kind in ("scale", "scope", "mask"):
        argument = {"scale": rng.uniform(0.3, 3), "scope": "outer", "mask": True}[kind]
        return lambda model: getattr(handlers, kind)(model, argument)

    on_data = kind in ("block", "substitute")
    name = _pick(sites, "observed", "y", rng) if on_data else _pick(sites, "latent", "normal", rng)
    if name is None:  # Earlier handlers have used up the candidates.
        return lambda model: model
    series = {name: rng.normal(size=sites[name].shape)}

    def handled(model, flow):
        given = series if isinstance(flow, ScanflowFlow) else unroll(series, sites)
        if kind == "block":
            return handlers.block(model, hide=list(given))(flow)
        if kind == "reparam":
            return handlers.reparam(model, dict.fromkeys(given, LocScaleReparam(0.25)))(flow)
        return getattr(handlers, kind)(model, given)(flow)

    return lambda model: partial(handled, model)


class Case:
    """A program under a stack of outer handlers, innermost first."""

    def __init__(self, program, stack=(), seed=0):
        self.program, self.wrappers = program, []
        self.rng = np.random.default_rng(seed)
        self.sites = survey(program)
        for kind in stack:
            self.wrappers.append(outer_handler(kind, self.sites, self.rng))
            self.sites = survey(self.model(program))
        self.latents = {name: site for name, site in self.sites.items() if site.kind == "latent"}

    def model(self, program):
        for wrap in self.wrappers:
            program = wrap(program)
        return program

    def run_python(self, flow):
        with Collect() as messages:
            self.model(self.program)(flow)
        return {name: msg["value"] for name, msg in messages.items()}

    def run_scanflow(self, program):
        flow = ScanflowFlow()
        with handlers.trace() as trace:
            self.model(program)(flow)
        return {
            name: (site["value"], flow.live(site))
            for name, site in trace.items()
            if site["type"] in ("sample", "deterministic") and not name.endswith("_log_det")
        }

    def stack(self, unrolled, name):
        """One site's series from its unrolled entries, and the mask of those that exist."""
        site = self.sites[name]
        values, live = np.zeros(site.shape), np.zeros(site.shape, bool)
        for entry, position in site.positions.items():
            if entry in unrolled:
                values[position], live[position] = unrolled[entry], True
        return values, live

    def assert_same_sites(self, got, reached):
        assert set(got) == set(self.sites)
        for name, (values, live) in got.items():
            expected, expected_live = self.stack(reached, name)
            assert np.shape(values) == expected.shape, name
            live = np.reshape(live, np.shape(live) + (1,) * (expected.ndim - np.ndim(live)))
            assert_array_equal(np.broadcast_to(live, expected.shape), expected_live, err_msg=name)
            if self.sites[name].kind != "deterministic":
                values = np.where(expected_live, values, 0)
            assert_close(np.asarray(values, float), expected, err_msg=name)

    def expected_potential(self, point):
        """Python's potential and gradient, plus a standard normal on each dead coordinate."""
        flow = PythonFlow()
        run = _potential_and_gradient(partial(self.run_python, flow))
        (energy, reached), slopes = run(unroll(point, self.sites))
        gradient = {}
        for name, site in self.latents.items():
            dead = ~self.stack(reached, name)[1]
            energy -= site.scale * stats.norm.logpdf(point[name][dead]).sum()
            gradient[name] = self.stack(slopes, name)[0] + site.scale * dead * point[name]
        return energy, gradient, reached, flow.data_read

    def check_potential(self):
        point = {name: self.rng.normal(size=site.shape) for name, site in self.latents.items()}
        energy, gradient, reached, data_read = self.expected_potential(point)

        # What Python never read cannot matter, so scanflow gets NaN there.
        padded = {
            name: np.where(np.isin(values, list(data_read)), values, np.nan)
            for name, values in self.program.data.items()
        }
        run = _potential_and_gradient(
            partial(self.run_scanflow, replace(self.program, data=padded))
        )
        (got_energy, got_sites), got_gradient = jax.jit(run)(point)

        self.assert_same_sites(got_sites, reached)
        assert_close(got_energy, energy)
        for name in point:
            assert_close(got_gradient[name], gradient[name], err_msg=f"gradient of {name}")

    def check_simulation(self):
        """Python, given scanflow's draws, reaches the same entries with the same values."""
        simulate = jax.jit(lambda key: handlers.seed(self.run_scanflow, key)(self.program))
        got = self.simulated = jax.device_get(simulate(jax.random.key(0)))
        draws = {name: got[name][0] for name in self.latents}
        with handlers.substitute(data=unroll(draws, self.sites)):
            reached = self.run_python(PythonFlow())
        self.assert_same_sites(got, reached)

        live_draws = np.concatenate([draws[name][self.stack(reached, name)[1]] for name in draws])
        assert len(np.unique(live_draws)) == len(live_draws)
        assert all(np.isfinite(values).all() for values in draws.values())


def _potential_and_gradient(run):
    def potential(point):
        results = []
        return potential_energy(lambda: results.append(run()), (), {}, point), results[0]

    return jax.value_and_grad(potential, has_aux=True)
