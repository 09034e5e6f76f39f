"""The particle filter: propose, weight and resample, once for each stage of each step.

With the weights w[n] before a coordinate of the evidence, and its density p[n] under particle n,

    p(coordinate | all evidence before it) = sum(w * p) / sum(w)

Two halves of the particles never mix, and half the difference of their log terms estimates the
error of their mean. Both halves would miss alike what no particle has reached, so the error is also
raised if the weight falls on few particles, or on the offspring of the outermost ones.

Within a step, a particle keeps its noise and its values, and the whole step is evaluated again for
each stage. So a step of S stages costs S evaluations.

Arrays have the N particles on their last axis, and weights have the shape `(members, N)`. Source:
Chopin and Papaspiliopoulos, An Introduction to Sequential Monte Carlo (2020), chapters 10 and 13.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.chain import Row
from scanflow._chains.particle import guide
from scanflow._chains.particle.layout import Layout, Tables
from scanflow._chains.particle.noise import Request
from scanflow._chains.particle.resampling import resample
from scanflow._chains.particle.step import Outcome, Particle, Step, parted
from scanflow._ir.graph import Var
from scanflow._ir.trees import is_key
from scanflow._types import Array, Key, Tensor

_LARGEST_GUIDED = 20  # coordinates of noise and features; with more, a fitted guide gains nothing


class Cloud(NamedTuple):
    """The particles between two stages.

    Attributes:
        features: Their standardised `Tables.features`, of shape `(d, members, N)`.
        is_outermost: Whether a particle's parent was the first or the last of the sorted ones.
        parents: The particle at the end of the previous step that it descends from.
        scored: The sum of its terms so far in this step.
    """

    particles: Particle
    log_weights: Array
    features: Array
    is_outermost: Array
    parents: Array
    scored: Array


class Terms(NamedTuple):
    """The estimates for each coordinate of the evidence."""

    log_density: Array
    error: Array
    probability: Array  # that it is scored


class Record(NamedTuple):
    """The results of one step. XLA drops the computation of the fields that are not read.

    Attributes:
        picks: For each stage and call, a particle drawn given the evidence before that call.
        moments: For each latent site, its weighted probabilities, or its mean and variance.
        values, parents, last: To trace a path back: each particle's latents and `Cloud.parents`,
            and one particle of each member, drawn by weight.
        is_consistent: No term changed when the latents of a later stage were drawn.
    """

    terms: Terms
    picks: Particle
    moments: list[Array]
    values: list[Array]
    parents: Array
    last: Array
    is_consistent: Array


class _Chance(NamedTuple):
    """The random numbers of one stage. They are drawn for all steps at once, which is cheaper."""

    shifts: Array  # of the noise and of the resampling, `(rounds, m + 1, members, 2)`
    levels: Array  # for the picks and the last particle, `(calls + 1, members)`
    key: Key


class ParticleFilter:
    def __init__(self, step: Step, layout: Layout, request: Request) -> None:
        self._step, self._layout, self._request = step, layout, request
        self._half = request.effort.particles
        noise, features = layout.tables.noise.shape[1], max(layout.tables.features.shape[1], 1)
        # Widening costs a share of the effective size in every direction, so they split the spread.
        self._state_spread = 1 + (request.effort.spread - 1) / features
        self._noise_spread = 1 + (request.effort.spread - 1) / (features * max(noise, 1))
        self._is_guided = request.effort.is_guided and 0 < noise <= _LARGEST_GUIDED - features
        owners = layout.owners
        self._owners = Particle(
            [np.maximum(x, 0) for x in owners.state],  # type: ignore[misc]
            owners.latents,  # type: ignore[arg-type]
            parted(owners.latents, step.latent_shapes),  # type: ignore[arg-type]
        )

    def skip(self, fixed: Row, rows: Mapping[Var, Array]) -> tuple[Particle, list[Array]]:
        """The particle after the steps whose latents are given, and the values of those."""
        particle, is_held = self._step.first(fixed), np.zeros(len(self._layout.drawn_in), bool)

        def one_step(state: list[Array], row: Row) -> tuple[list[Array], list[Array]]:
            old, bits = particle._replace(state=state), jnp.zeros(2, "uint32")
            return self._step({**fixed, **row}, old, is_held, bits)[:2]

        state, values = lax.scan(one_step, particle.state, rows, self._request.first)
        return particle._replace(state=state), values

    def run(
        self,
        start: Particle,
        fixed: Row,
        rows: Mapping[Var, Array],
        length: int,
        seed: Key,
        key: Key,
    ) -> Record:
        """The records of all steps. Only the picks depend on `key`, and all else on `seed`."""
        tables, count = self._layout.tables, 2 * self._half
        stages, members = (length, self._layout.stages), self._layout.members
        rounds = guide.MOST_ROUNDS if self._is_guided else 1
        shift_key, seed = jax.random.split(seed)
        chances = _Chance(
            jax.random.uniform(shift_key, (*stages, rounds, tables.noise.shape[1] + 1, members, 2)),
            jax.random.uniform(key, (*stages, tables.calls.shape[1] + 1, members)),
            jax.random.split(seed, stages),
        )
        zeros = jnp.zeros((members, count))
        cloud = Cloud(
            jax.tree.map(lambda x: jnp.repeat(x[:, None], count, 1), start),
            zeros,
            jnp.zeros((tables.features.shape[1], members, count)),
            zeros.astype(bool),
            zeros.astype("int32"),
            zeros,
        )

        def step(cloud: Cloud, xs: tuple[Row, _Chance]) -> tuple[Cloud, Record]:
            return self._one_step(cloud, {**fixed, **xs[0]}, xs[1])

        return lax.scan(step, cloud, (rows, chances))[1]

    def _one_step(self, cloud: Cloud, row: Row, chances: _Chance) -> tuple[Cloud, Record]:
        layout = self._layout
        xs = layout.tables, chances

        def early(cloud: Cloud, xs: tuple[Tables, _Chance]) -> tuple[Cloud, tuple]:
            cloud, outcome, record = self._weigh(cloud, row, *xs)
            return self._resample(cloud, outcome, *xs)[0], record[:3]

        if layout.stages > 1:
            cloud, earlier = lax.scan(early, cloud, jax.tree.map(lambda x: x[:-1], xs))
        xs = jax.tree.map(lambda x: x[-1], xs)
        cloud, outcome, record = self._weigh(cloud, row, *xs)
        by_stage = jax.tree.map(lambda x: x[None], record[:3])
        if layout.stages > 1:
            by_stage = jax.tree.map(lambda *x: jnp.concatenate(x), earlier, by_stage)
        terms, picks, moments = by_stage
        places = np.arange(layout.tables.evidence.size)
        places = layout.by_coordinate(places, layout.tables.evidence)
        known_in = parted(layout.known_in, self._step.latent_shapes)
        record = record._replace(
            terms=Terms(*(_rows(x.ravel(), places) for x in terms)),
            picks=picks,
            moments=[x[i, np.arange(len(i))] for x, i in zip(moments, known_in, strict=True)],
        )
        blank = jax.tree.map(jnp.zeros_like, cloud.particles)
        cloud = cloud._replace(particles=blank._replace(state=outcome.state))
        cloud, parents = self._resample(cloud, outcome, *xs)
        # Only the state lives on, and constants need not be resampled.
        particles = blank._replace(state=cloud.particles.state)
        scored = jnp.zeros_like(cloud.scored)
        return cloud._replace(particles=particles, parents=parents, scored=scored), record

    def _weigh(
        self, cloud: Cloud, row: Row, tables: Tables, chance: _Chance
    ) -> tuple[Cloud, Outcome, Record]:
        """Draw one stage's latents, and weight the particles by its evidence."""
        log_ratio, (noise, outcome) = self._propose(cloud, row, tables, chance)
        particles = cloud.particles._replace(noise=noise, values=outcome.values)
        raw = _rows(outcome.terms, tables.evidence)
        terms = _impossible_if_nan(raw)
        before = cloud.log_weights + log_ratio + _corrections(outcome, tables)
        running = jnp.concatenate([before[None], before + terms.cumsum(0)])
        halves = running.reshape(*running.shape[:-1], 2, self._half)
        peaks = halves.max(-1, keepdims=True)
        weights = jnp.exp(halves - peaks)
        sums = weights.sum(-1, keepdims=True)
        weights = (weights / (2 * sums)).reshape(running.shape)
        estimates = (jnp.diff(peaks, axis=0) + jnp.diff(jnp.log(sums), axis=0))[..., 0]

        is_scored = _rows(outcome.is_scored, tables.evidence)
        log_density = jnp.logaddexp(estimates[..., 0], estimates[..., 1]) - np.log(2)
        is_nan = jnp.isnan(raw).all(-1)
        probability = jnp.where(is_nan, 1, (weights[:-1] * is_scored).sum(-1))
        errors = self._errors(estimates, weights[-1], cloud, is_scored.any(-1))
        estimate = Terms(jnp.where(is_nan, jnp.nan, log_density), errors, probability)

        at_calls = jnp.take_along_axis(weights[:-1] * is_scored, tables.calls[..., None], 0)
        picks = _pick(jnp.concatenate([at_calls, weights[-1:]]), chance.levels)
        scored = cloud.scored + terms.sum(0)
        record = Record(
            estimate,
            self._gather(particles, picks[:-1].T),
            self._moments(outcome, weights[-1]),
            outcome.values,
            cloud.parents,
            picks[-1],
            self._is_consistent(outcome, scored),
        )
        cloud = cloud._replace(particles=particles, log_weights=running[-1], scored=scored)
        return cloud, outcome, record

    def _propose(
        self, cloud: Cloud, row: Row, tables: Tables, chance: _Chance
    ) -> tuple[Array, tuple[Array, Outcome]]:
        """Draw this stage's noise, and return its log weight, all the noise and the outcome."""
        is_held = self._layout.drawn_in < tables.number
        step = jax.vmap(lambda x, bits: self._step(row, x, is_held, bits), -1, -1)

        def evaluate(new: Array, key: Key) -> tuple[Array, tuple[Array, Outcome]]:
            noise = _with_rows(cloud.particles.noise, tables.noise, new)
            bits = jax.random.bits(key, (2, 2 * self._half), "uint32")
            outcome = step(cloud.particles._replace(noise=noise), bits)
            terms = _impossible_if_nan(_rows(outcome.terms, tables.evidence))
            return terms.sum(0) + _corrections(outcome, tables), (noise, outcome)

        is_used: Any = tables.noise < len(is_held)
        shifts, spread = chance.shifts[:, :-1], self._noise_spread
        if self._is_guided:
            return guide.guided(evaluate, cloud.features, shifts, chance.key, spread, is_used)
        noise, log_ratio = guide.from_prior(shifts[0], self._half, spread, is_used)
        return log_ratio, evaluate(noise, chance.key)[1]

    def _errors(self, estimates: Array, weights: Array, cloud: Cloud, counts: Array) -> Array:
        """The error of each coordinate's log term, from its `estimates` by the two halves."""
        differences = (estimates[..., 0] - estimates[..., 1]) / 2
        if self._request.people is not None:
            differences = differences.sum(0, keepdims=True)
        # These two penalties are for a small effective sample size and for weight on the outermost
        # particles. Each is 0.2, the target for the worst error, where it starts to matter.
        few = 0.2 * (16 * (weights**2).sum(-1)) ** 4
        outermost = 0.2 * ((weights * cloud.is_outermost).sum(-1) / 0.3) ** 4
        errors = jnp.maximum(jnp.abs(differences), jnp.maximum(few, outermost))
        return jnp.where(counts, jnp.where(jnp.isnan(errors), jnp.inf, errors), 0)

    def _moments(self, outcome: Outcome, weights: Array) -> list[Array]:
        """For each coordinate, the probability of each value, or the mean and variance if live."""
        moments, live = [], parted(outcome.live, self._step.latent_shapes)
        for i, site in enumerate(self._step.latents.values()):
            own, values = weights[self._owners.values[i]] * live[i], outcome.values[i]
            if (choices := site.spec.choices) is not None:
                moments.append((own[:, None] * (values[:, None] == choices[:, None])).sum(-1))
                continue
            own /= own.sum(-1, keepdims=True)
            mean = jnp.where(own > 0, own * values, 0).sum(-1)
            variance = jnp.where(own > 0, own * (values - mean[:, None]) ** 2, 0).sum(-1)
            moments.append(jnp.stack([mean, variance], -1))
        return moments

    def _is_consistent(self, outcome: Outcome, scored: Array) -> Array:
        if not self._layout.is_assumed:
            return jnp.array(True)
        terms = _impossible_if_nan(outcome.terms)
        totals = jax.ops.segment_sum(terms, self._layout.owners.evidence, self._layout.members)
        return jnp.isclose(totals, scored, 1e-4, 1e-2).mean() > 0.99

    def _resample(
        self, cloud: Cloud, outcome: Outcome, tables: Tables, chance: _Chance
    ) -> tuple[Cloud, Array]:
        """The cloud after resampling, and each new particle's parent."""
        shape, halves = cloud.log_weights.shape, (self._layout.members, 2, self._half)
        if not tables.features.shape[0]:  # nothing is carried, so every particle is as good
            parent = _pick(jax.nn.softmax(cloud.log_weights), chance.levels[-1])[:, None]
            return cloud._replace(log_weights=jnp.zeros(shape)), jnp.broadcast_to(parent, shape)
        arrays = [*outcome.state, *outcome.values]
        features = _rows(jnp.concatenate(list(map(_as_feature, arrays))), tables.features)
        features = _standardised(features)
        parents, log_weights = resample(
            cloud.log_weights.reshape(halves),
            features.sum(0).reshape(halves) / np.sqrt(len(features)),
            chance.shifts[0, -1],
            self._state_spread,
        )
        is_outermost = (parents == parents[..., :1]) | (parents == parents[..., -1:])
        parents = (parents + np.array([[0], [self._half]], "int32")).reshape(shape)
        follow = partial(jnp.take_along_axis, axis=-1, mode="promise_in_bounds")
        return Cloud(
            self._gather(cloud.particles, parents),
            log_weights.reshape(shape),
            follow(features, parents[None]) if self._is_guided else cloud.features,
            is_outermost.reshape(shape),
            follow(cloud.parents, parents),
            follow(cloud.scored, parents),
        ), parents

    def _gather(self, particles: Particle, chosen: Array) -> Particle:
        """Take each member's coordinates from its own `chosen` particles."""

        def of(array: Array, owners: np.ndarray) -> Array:
            indices = chosen if len(chosen) == 1 else chosen[owners]
            return jnp.take_along_axis(array, indices, -1, mode="promise_in_bounds")

        return jax.tree.map(of, particles, self._owners)

    def paths(self, records: Record, origins: Array) -> list[Array]:
        """For each latent site, a path for each origin, as `(steps, coordinates, origins)`."""

        def back(chosen: Array, xs: tuple) -> tuple[Array, list[Array]]:
            number, values, parents, last = xs
            ends_here = jnp.minimum(origins, len(records.last)) == number + 1
            chosen = jnp.where(ends_here, last[:, None], chosen)
            pairs = zip(values, self._owners.values, strict=True)
            path = [jnp.take_along_axis(x, chosen[owners], -1) for x, owners in pairs]
            return jnp.take_along_axis(parents, chosen, -1), path

        xs = np.arange(len(records.last)), records.values, records.parents, records.last
        start = jnp.zeros((self._layout.members, len(origins)), "int32")
        return lax.scan(back, start, xs, reverse=True)[1]


def _is_in_order(table: Tensor, size: int) -> bool:
    return isinstance(table, np.ndarray) and np.array_equal(table.ravel(), np.arange(size))


def _rows(array: Array, table: Tensor) -> Array:
    """`array[table]`, with zeros for padding."""
    if _is_in_order(table, len(array)):
        return array.reshape(*table.shape, *array.shape[1:])
    return jnp.take(array, table, 0, mode="fill", fill_value=0)


def _with_rows(array: Array, table: Tensor, rows: Array) -> Array:
    if _is_in_order(table, len(array)):
        return rows.reshape(array.shape)
    return array.at[table].set(rows, mode="drop")


def _impossible_if_nan(log_density: Array) -> Array:
    """Give an invalid point a log density of -inf, which rejects it as NUTS would."""
    return jnp.where(log_density < jnp.inf, log_density, -jnp.inf)


def _corrections(outcome: Outcome, tables: Tables) -> Array:
    return _impossible_if_nan(_rows(outcome.corrections, tables.noise).sum(0))


def _pick(weights: Array, levels: Array) -> Array:
    """One particle for each row of weights."""
    below = weights.cumsum(-1)
    is_passed = (below <= levels[..., None] * below[..., -1:]) & (below < below[..., -1:])
    return is_passed.sum(-1, dtype="int32")


def _as_feature(array: Array) -> Array:
    return jnp.zeros(array.shape) if is_key(array) else jnp.real(array).astype(float)


def _standardised(features: Array) -> Array:
    """Centre and scale over the particles. Absolute deviations suit heavy tails too."""
    features = jnp.where(jnp.abs(features) < 1e30, features, 0)
    features -= features.mean(-1, keepdims=True)
    return features / (jnp.abs(features).mean(-1, keepdims=True) + 1e-30)
