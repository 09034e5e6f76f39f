"""A loop's step as a pure function of one particle.

The coordinates of the latents are numbered through all sites, and so are those of the *evidence*:
the other sample sites that depend on them. Every array here is flat, in one of those numberings.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._chains.chain import Row
from scanflow._chains.particle.noise import CORRECTION, HELD, IS_HELD, KEY, NOISE, input_name
from scanflow._chains.terms import LOG_DENSITY, PROBABILITY
from scanflow._ir.graph import Var
from scanflow._ir.trees import extend_to, leaves_of
from scanflow._loop.loop import Loop
from scanflow._predication.evaluate import Program
from scanflow._sites.coordinates import log_prob_by_coordinate
from scanflow._sites.masked import scored_entries
from scanflow._sites.record import Site
from scanflow._types import Array, Key, Shape, Tensor

T = TypeVar("T")


class Particle(NamedTuple):
    """The inputs of one step that differ between particles."""

    state: list[Array]  # for each leaf
    noise: Array
    values: list[Array]  # for each latent site; a site with its own sampler may hold them


class Outcome(NamedTuple):
    """The results of running one step on one particle."""

    state: list[Array]
    values: list[Array]
    live: Array  # of the latents
    corrections: Array  # likewise
    terms: Array  # the log densities of the evidence
    is_scored: Array


def shape_of_terms(site: Site) -> Shape:
    """The shape of a site's log terms: one for each coordinate, or for each entry of a factor."""
    return site.value.shape if math.prod(site.fn.event_shape) else site.log_prob.shape


class Step:
    """The part of a loop that depends on the latent inputs of the sites `names`.

    Attributes:
        latents, evidence: The sites, by their positions in the loop.
        leaves: The leaves of the carry that depend on the latents, and that any of those sites
            read.
    """

    def __init__(self, loop: Loop, names: Collection[str], dependent: Collection[Var]) -> None:
        # What the step prints or checks is not repeated for every particle.
        self._loop = replace(loop, program=Program(loop.graph, {}))
        sites = {i: x for i, x in enumerate(loop.outputs.sites) if x.spec.is_sample}
        self.latents = {i: x for i, x in sites.items() if x.spec.name in names}
        self.evidence = {
            i: x
            for i, x in sites.items()
            if i not in self.latents and x.log_prob is not None and x.spec.method is None
            if not x.spec.is_summed_out
            if any(var in dependent for var in leaves_of(_parts(x), Var))
        }
        self._wanted = [list(map(_parts, x.values())) for x in (self.latents, self.evidence)]
        read = loop.sources(leaves_of(self._wanted, Var))
        self.leaves = [x for x in loop.leaves if x.new in dependent and x.old in read]
        self.latent_shapes = [site.value.shape for site in self.latents.values()]
        self.evidence_shapes = list(map(shape_of_terms, self.evidence.values()))

    def has_noise(self, site: Site) -> bool:
        return input_name(NOISE, site.spec.name) in self._loop.latent_inputs

    def first(self, row: Row) -> Particle:
        """The particle before the first step."""
        values = [jnp.zeros(x.value.size, x.value.dtype) for x in self.latents.values()]
        state = [jnp.asarray(row[x.old], x.old.dtype).ravel() for x in self.leaves]
        return Particle(state, jnp.zeros(sum(map(len, values))), values)

    def __call__(self, row: Row, particle: Particle, is_held: Tensor, bits: Array) -> Outcome:
        """Run one step. Latents in `is_held` keep their values; the others use the key `bits`."""
        wanted = self._wanted, [leaf.new for leaf in self.leaves]
        (latents, evidence), state = self._evaluate(row, particle, is_held, bits, wanted)
        live = [_by_coordinate(x.live, x.value.shape) for x in latents]
        corrections = [x.results.get(CORRECTION, jnp.zeros(x.value.shape)) for x in latents]
        scores = list(map(_score, evidence))
        return Outcome(
            [x.ravel() for x in state],
            [x.value.ravel() for x in latents],
            joined(live),
            joined(corrections),
            joined([terms for terms, _ in scores]),
            joined([is_scored for _, is_scored in scores]),
        )

    def simulate(self, row: Row, particle: Particle, key: Key) -> list[Array]:
        """A new draw of each site of the evidence."""
        is_held, bits = np.ones(len(particle.noise), bool), jnp.zeros(2, "uint32")
        wanted = [site.fn for site in self.evidence.values()]
        laws = self._evaluate(row, particle, is_held, bits, wanted)
        return [
            fn.sample(jax.random.fold_in(key, i)).ravel()
            if site.value.size and not site.spec.is_latent
            else jnp.zeros(math.prod(shape_of_terms(site)))
            for i, (fn, site) in enumerate(zip(laws, self.evidence.values(), strict=True))
        ]

    def _evaluate(self, row: Row, particle: Particle, is_held: Tensor, bits: Array, wanted: T) -> T:
        arrays: dict[str, Tensor] = {input_name(KEY): bits}
        noise, masks = (parted(x, self.latent_shapes) for x in (particle.noise, is_held))
        for i, site in enumerate(self.latents.values()):
            own = {NOISE: noise[i], HELD: particle.values[i], IS_HELD: masks[i]}
            arrays |= {input_name(kind, site.spec.name): x for kind, x in own.items()}
        known = {x.value: arrays[n] for n, x in self._loop.latent_inputs.items() if n in arrays}
        known |= {leaf.old: x for leaf, x in zip(self.leaves, particle.state, strict=True)}
        known = {var: jnp.asarray(x, var.dtype).reshape(var.shape) for var, x in known.items()}
        return self._loop.step({**row, **known}, wanted)[1]


def _parts(site: Site) -> Site:
    """The fields of a site that the filter reads."""
    fields = "value", "live", "fn", "log_prob", "scale", "results"
    return Site(site.spec, {}, **{name: getattr(site, name) for name in fields})


def _by_coordinate(entries: Array | None, shape: Shape) -> Array:
    entries = jnp.asarray(True if entries is None else entries)
    return jnp.broadcast_to(extend_to(entries, len(shape)), shape)


def _score(site: Site) -> tuple[Array, Array]:
    """The log density of each coordinate of a site, and whether it counts."""
    shape, batch_shape = shape_of_terms(site), site.log_prob.shape
    share = math.prod(batch_shape) / max(math.prod(shape), 1)
    if LOG_DENSITY in site.results:  # an inner loop has summed or integrated its own latents out
        terms, is_scored = (
            _by_coordinate(site.results[x].reshape(batch_shape), shape)
            for x in (LOG_DENSITY, PROBABILITY)
        )
        return terms * share, is_scored
    if share < 1:
        terms = log_prob_by_coordinate(site.fn, site.value)
        terms = jnp.where(_by_coordinate(site.live, shape), terms, 0)
    else:
        terms = site.log_prob.reshape(shape)
    is_scored = _by_coordinate(scored_entries(site.fn, site.live), shape)
    if site.scale is not None:
        scale = _by_coordinate(jnp.broadcast_to(site.scale, batch_shape), shape)
        terms = jnp.where(is_scored, terms * scale, 0)
    return terms, is_scored


def joined(arrays: Sequence[Tensor]) -> Array:
    """Arrays as one flat array of floats."""
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(x).astype(float) for x in arrays)])


def parted(flat: T, shapes: Sequence[Shape]) -> list[T]:
    """Divide the first axis of an array among arrays of these shapes, each still flat."""
    ends = np.cumsum([0, *map(math.prod, shapes)])
    return [flat[start:end] for start, end in pairwise(ends)]  # type: ignore[index]
