"""One statistical model written several ways, and the rows that compare them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.contrib import control_flow
from numpyro.infer.util import potential_energy

import scanflow as sf
from benchmarks import inference, measures
from benchmarks.program import Program
from benchmarks.rows import Peer, Row

NUMPYRO, BY_HAND = "NumPyro scan", "by hand"

# The largest acceptable ratios that hold for every model.
VERSUS_NUMPYRO = 1.1
MEMORY_VERSUS_HAND = 1.5


def sized(model, *shape):
    return f"{model} {'x'.join(map(str, shape))}"


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def unconstrained_point(**shapes):
    return {name: 0.3 * noise(*shape, seed=i + 1) for i, (name, shape) in enumerate(shapes.items())}


def gradient(model, point, enum=False):
    """The value and gradient of the potential: what NUTS needs at each leapfrog step."""
    return Program(jax.value_and_grad(partial(potential_energy, model, (), {}, enum=enum)), point)


def simulation(model):
    """One forward run, giving every sample site's value and what the model returns."""

    def simulate(key):
        with handlers.trace() as trace, handlers.seed(rng_seed=key):
            summary = model()
        return {name: s["value"] for name, s in trace.items() if s["type"] == "sample"}, summary

    return Program(simulate, np.zeros(2, np.uint32))


@dataclass(frozen=True)
class Case:
    """Three forms of a model. Each takes the observations, or None to simulate them."""

    name: str
    data: Any
    point: dict
    ours: Callable
    numpyro: Callable
    by_hand: Callable

    @classmethod
    def from_loop(cls, name, data, point, looped, by_hand):
        """`looped(scan, data)` needs nothing that only one of the two libraries has."""
        ours, numpyro = partial(looped, sf.scan), partial(looped, control_flow.scan)
        return cls(name, data, point, ours, numpyro, by_hand)

    @cached_property
    def fitted(self):
        """The models of the data, in the order scanflow, NumPyro, by hand."""
        return [partial(model, self.data) for model in (self.ours, self.numpyro, self.by_hand)]

    @cached_property
    def gradients(self):
        return [gradient(model, self.point) for model in self.fitted]

    def gradient_row(self, versus_hand, versus_numpyro=VERSUS_NUMPYRO):
        ours, numpyro, by_hand = self.gradients
        peers = {NUMPYRO: Peer(numpyro, versus_numpyro), BY_HAND: Peer(by_hand, versus_hand)}
        return Row(f"gradient {self.name}", measures.TIME, ours, peers)

    def loop_count_row(self):
        ours, _, by_hand = self.gradients
        return Row(f"loops {self.name}", measures.LOOP_COUNT, ours, {BY_HAND: Peer(by_hand, 1)})

    def compiled_rows(self):
        ours, numpyro, by_hand = self.gradients
        yield Row(f"compile {self.name}", measures.COMPILE_TIME, ours, {NUMPYRO: Peer(numpyro)})
        peers = {BY_HAND: Peer(by_hand, MEMORY_VERSUS_HAND)}
        yield Row(f"memory {self.name}", measures.TEMPORARY_MEMORY, ours, peers)

    def simulation_row(self):
        ours, numpyro = (simulation(partial(model, None)) for model in (self.ours, self.numpyro))
        peers = {NUMPYRO: Peer(numpyro, VERSUS_NUMPYRO)}
        return Row(f"simulation {self.name}", measures.SIMULATION_TIME, ours, peers)

    def nuts_row(self):
        ours, numpyro, by_hand = self.fitted
        peers = {NUMPYRO: Peer(numpyro), BY_HAND: Peer(by_hand)}
        return Row(f"nuts {self.name}", inference.EFFECTIVE_SAMPLES, ours, peers)
