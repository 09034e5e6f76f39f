"""Dividing a step's coordinates among independent members, and into stages.

*Members* provably do not read each other, so each has its own weights and is resampled by itself.
A *stage* is a run of latents followed by a run of evidence. Most steps are one stage, but a step
with an inner loop has one for each inner step, so that the filter can resample between them.

A table of shape `(stages, rows, members)` holds the numbers of coordinates. It is padded with the
count of all coordinates, which is out of range.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._chains.chain import Row
from scanflow._chains.members import divisions
from scanflow._chains.order import keys_of_calls, ranks
from scanflow._chains.particle.step import Step, parted
from scanflow._ir.graph import Var, new_input, stage
from scanflow._ir.independence import MIXED, NOBODY, Independence, agrees
from scanflow._ir.trees import is_key
from scanflow._sites.record import Site
from scanflow._types import Shape


class Owners(NamedTuple):
    """The member of each coordinate. A part of the state that is the same for all has `NOBODY`."""

    state: list[np.ndarray]
    latents: np.ndarray
    evidence: np.ndarray


class Tables(NamedTuple):
    """What each stage works on.

    Attributes:
        noise: The latents that are computed from noise.
        evidence: In the order of the program.
        features: What describes a particle after the stage, among the coordinates of the new state
            followed by those of the latents. It is the state after the last stage, and before that
            the stage's own latents.
        calls: For each call of `sample`, its first row of `evidence`.
    """

    number: np.ndarray
    noise: np.ndarray
    evidence: np.ndarray
    features: np.ndarray
    calls: np.ndarray


class Layout:
    """The members and stages of one step.

    Attributes:
        drawn_in: The stage of each coordinate of the latents.
        known_in: The last stage of the step, of its own loop, in which it is drawn.
        scored_in: The stage of each coordinate of the evidence.
        call_of: Its row of `Tables.calls`.
        is_assumed: A site after its latents' loop was assumed to follow that loop step by step.
    """

    def __init__(self, step: Step, owners: Owners, by_entry: Sequence[bool]) -> None:
        """`by_entry` marks the evidence sites in which each entry counts as a separate call."""
        self.owners, self.members = owners, int(owners.latents.max(initial=0)) + 1
        self.drawn_in, self.known_in, self.scored_in, self.is_assumed = _stages(step)
        self.stages = int(max(self.drawn_in.max(initial=0), self.scored_in.max(initial=0))) + 1

        sizes = list(map(math.prod, step.latent_shapes))
        has_noise = np.repeat(list(map(step.has_noise, step.latents.values())), sizes)
        calls = _calls(step, by_entry)
        evidence = self._table(self.scored_in, owners.evidence, calls)
        ordered = np.append(calls, -1)[evidence]
        starts = (np.diff(ordered, axis=1, prepend=-1) != 0) & (ordered >= 0)
        first_rows = np.argsort(~starts, axis=1, kind="stable")[:, : starts.sum(1).max(initial=0)]
        self.call_of = self.by_coordinate(starts.cumsum(1) - 1, evidence)

        last = self.stages - 1
        state = np.concatenate([np.zeros(0, int), *owners.state])
        features = self._table(
            np.r_[np.full(len(state), last), self.drawn_in],
            np.r_[state, np.where(self.drawn_in < last, owners.latents, NOBODY)],
        )
        noise = self._table(self.drawn_in, np.where(has_noise, owners.latents, NOBODY))
        self.tables = Tables(np.arange(self.stages), noise, evidence, features, first_rows)

    def _table(
        self, stages: np.ndarray, owners: np.ndarray, order: np.ndarray | None = None
    ) -> np.ndarray:
        places = np.flatnonzero(owners >= 0)
        cells = stages[places] * self.members + owners[places]
        sorting = np.lexsort([places if order is None else order[places], cells])
        places, cells = places[sorting], cells[sorting]
        rows = np.arange(len(cells)) - np.searchsorted(cells, cells)
        table = np.full((self.stages, rows.max(initial=-1) + 1, self.members), len(owners))
        table[cells // self.members, rows, cells % self.members] = places
        return table

    def by_coordinate(self, cells: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Put values that are arranged like the table of the evidence in its flat numbering."""
        return cells.ravel()[np.argsort(table.ravel(), kind="stable")[: len(self.scored_in)]]


def given_owners(step: Step, people: Mapping[str, np.ndarray]) -> Owners:
    """The members of a step without a state, given those of each site's entries."""

    def of(sites: Mapping[int, Site], shapes: Sequence[Shape]) -> np.ndarray:
        pairs = zip((people[x.spec.name] for x in sites.values()), shapes, strict=True)
        return _flat([np.repeat(x, math.prod(shape) // max(x.size, 1)) for x, shape in pairs])

    return Owners([], of(step.latents, step.latent_shapes), of(step.evidence, step.evidence_shapes))


def find_owners(step: Step, row: Row) -> Owners:
    """The first division of the latents for which the members are proved to be independent."""
    first = step.first(row)

    def traced() -> Any:
        particle = jax.tree.map(new_input, first)
        is_held, bits = new_input(first.noise.astype(bool)), new_input(jnp.zeros(2, "uint32"))
        return particle, step(row, particle, is_held, bits)

    def filled(owners: np.ndarray | None, var: Var) -> np.ndarray:
        return np.full(var.shape, NOBODY) if owners is None else owners

    staged = cache(partial(stage, traced))
    for latents in _divisions(step):
        graph, (old, new) = staged()
        own, proof = parted(latents, step.latent_shapes), Independence()
        sources = {old.noise: latents, **dict(zip(old.values, own, strict=True))}
        facts = proof.settle(graph, sources, list(zip(old.state, new.state, strict=True)))
        *values, terms, is_scored = proof.run(graph, facts, [*new.values, new.terms, new.is_scored])
        state = [filled(facts[var], var) for var in old.state]
        evidence = filled(proof.either(terms, is_scored), new.terms)
        is_mixed = any((x == MIXED).any() for x in [*state, evidence])
        if all(map(agrees, values, own)) and not is_mixed:
            return Owners(state, latents, np.maximum(evidence, 0))
    sizes = len(first.noise), sum(map(math.prod, step.evidence_shapes))
    return Owners([np.zeros(len(x), int) for x in first.state], *(np.zeros(n, int) for n in sizes))


def _divisions(step: Step) -> Iterator[np.ndarray]:
    """Ways to assign the latents to members: each coordinate alone, by batch, or along one axis."""
    sites, shapes = list(step.latents.values()), step.latent_shapes
    if any(is_key(leaf.old) for leaf in step.leaves):
        return
    free = [
        [i for i in range(len(shape)) if i not in site.spec.times]
        for site, shape in zip(sites, shapes, strict=True)
    ]
    choices = [free, [[i for i in x if i < s.batch_rank] for x, s in zip(free, sites, strict=True)]]
    for size in (shapes[0][i] for i in free[0]):
        fitting = [[i for i in x if s[i] == size] for x, s in zip(free, shapes, strict=True)]
        choices += [[x[:1] for x in fitting], [x[-1:] for x in fitting]]
    yield from (owners for owners in map(_flat, divisions(shapes, choices)) if owners.size)


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, "int32"), *(x.ravel() for x in arrays)])


def _calls(step: Step, by_entry: Sequence[bool]) -> np.ndarray:
    """The rank of each coordinate of the evidence among the calls of `sample`."""
    keys = keys_of_calls(step.evidence, step.evidence_shapes)
    for i, site in enumerate(step.evidence.values()):
        entries = np.arange(len(keys[i])) // max(math.prod(site.fn.event_shape), 1)
        keys[i] = np.c_[keys[i], entries * by_entry[i]]
    return ranks(np.concatenate(keys)) if keys else np.zeros(0, int)


def _stages(step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """`Layout.drawn_in`, `known_in`, `scored_in` and `is_assumed`."""
    sites = {**step.latents, **step.evidence}
    shapes = [*step.latent_shapes, *step.evidence_shapes]
    keys = dict(zip(sites, keys_of_calls(sites, shapes, with_maps=False), strict=True))
    is_assumed = False
    for position, shape in zip(step.evidence, step.evidence_shapes, strict=True):
        if (key := _moved_into_loop(step, position, shape, keys)) is not None:
            keys[position], is_assumed = key, True
    every, count = np.concatenate(list(keys.values())), sum(map(math.prod, step.latent_shapes))
    order = ranks(every)
    is_latent = np.zeros(order.max(initial=-1) + 1, bool)
    is_latent[order[:count]] = True
    stages = np.cumsum(is_latent & ~np.r_[True, is_latent[:-1]])[order]
    known_in, coordinates = [], parted(np.arange(count), step.latent_shapes)
    for own, site in zip(coordinates, step.latents.values(), strict=True):
        steps = ranks(every[:, : 2 * len(site.spec.times)])
        ends = np.zeros(len(steps), int)
        np.maximum.at(ends, steps, stages)
        known_in.append(ends[steps[own]])
    return stages[:count], _flat(known_in), stages[count:], is_assumed


def _moved_into_loop(
    step: Step, position: int, shape: Shape, keys: Mapping[int, np.ndarray]
) -> np.ndarray | None:
    """Sort keys that match a site's rows with the steps of an earlier loop of the same length.

    A series that is observed after its loop then has the same past as one observed inside it. The
    filter checks that no row reads a later step.
    """
    site = step.evidence[position]

    def loop_of(site: Site) -> object:
        return site.spec.axes[site.spec.times[0]].order if site.spec.times else None

    loops = {i: x for i, x in step.latents.items() if x.spec.times}
    earlier = [i for i in loops if i < position]
    if not earlier or loop_of(site) in map(loop_of, loops.values()):
        return None
    latent = loops[earlier[-1]]
    time = latent.spec.times[0]
    taken = {i for i, x in enumerate(site.spec.axes) if x.is_map}
    fitting = [i for i, n in enumerate(shape) if n == latent.value.shape[time] and i not in taken]
    if not fitting:
        return None
    plates = {site.batch_rank + dim for dim in site.spec.plate_dims}
    index = np.indices(shape)[min(fitting, key=plates.__contains__)].ravel()
    key = np.zeros_like(keys[position])
    key[:, 0], key[:, 2] = keys[earlier[-1]][0, 0], position
    key[:, 1] = -index if latent.spec.axes[time].reverse else index
    return key
