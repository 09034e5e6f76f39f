"""Conditioning on the past alone: integrating over every latent inside a loop, for one draw.

The plan starts from the model as written, so it is the same however the model was fitted. The
hidden latents are divided into *parts* that share no site. A part is summed or integrated out if it
can be, and otherwise gets a particle filter. Each part is one run of the model, in which the
latents of the other parts hold arbitrary values.
"""

import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpyro import handlers

from scanflow._accelerate import planner
from scanflow._accelerate.accelerated import LAST, as_written
from scanflow._accelerate.arguments import Arguments
from scanflow._accelerate.eligibility import size_of
from scanflow._chains.particle.chain import ERROR
from scanflow._chains.particle.effort import LADDER, Accuracy, accuracy_of, ladder
from scanflow._chains.particle.noise import Effort, Request
from scanflow._compat import jax_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import Goal, QueryKind
from scanflow._ir.compiled import compiled
from scanflow._ir.trees import is_float, leaves_of, map_leaves
from scanflow._predication.evaluate import run_if
from scanflow._primitives.decoding import Hidden, Results, run_query, with_one_draw
from scanflow._sites.record import full_shape
from scanflow._trace.flags import Flags
from scanflow._trace.model_info import Model, ModelInfo, is_discrete, reading
from scanflow._types import Array, Key, Shape

Draw = Mapping[str, ArrayLike]
ALL_STEPS = np.array([2**30])  # as `Setting.origins`
_LAG = 24  # steps in which a filter can forget the point that it started from


class Part(NamedTuple):
    """Hidden latents, by how they are integrated over, and the sites that read them."""

    sites: frozenset[str]
    summed: frozenset[str] = frozenset()
    marginalised: frozenset[str] = frozenset()
    by_particles: frozenset[str] = frozenset()

    @property
    def hidden(self) -> frozenset[str]:
        return self.summed | self.marginalised | self.by_particles

    def __or__(self, other: "Part") -> "Part":
        return Part(*(x | y for x, y in zip(self, other, strict=True)))


class Setting(NamedTuple):
    """What may differ between the runs of one plan.

    Attributes:
        origins: As in `Query`.
        around: Wraps the model in a handler.
        first: The first step whose results are wanted. A particle filter then starts a few steps
            earlier from the draw's own path, if it has one, and its terms are given that path too.
    """

    effort: Effort = LADDER[0]
    origins: ArrayLike | None = None
    around: Callable[[Model], Model] = lambda model: model
    first: int = 0


class Answer(NamedTuple):
    results: Results
    flags: Flags
    accuracy: Accuracy


class Filtering:
    """How to integrate over a model's hidden latents.

    Args:
        drawn: The latents that have draws. Those outside loops over time are held at them.
        people: To integrate over the latents of each person too: the person of each of their
            coordinates, and of each entry of the sites that read them.

    Attributes:
        info: The sites of the model as written.
        integrating: The model with every linear-Gaussian series integrated out.
    """

    def __init__(
        self,
        model: Callable,
        arguments: Arguments,
        drawn: Container[str],
        people: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._arguments, self._people, plain = arguments, people, partial(as_written, model)
        self.info = info = ModelInfo(self._bound(plain))
        outer = [name for name, site in info.latents.items() if not site.times]
        Hidden.of(info, {*(n for n in outer if n in drawn), *(info.latents.keys() - outer)})
        effects = frozenset(n for n in outer if n in drawn and n in (people or ()))
        self.hidden = frozenset(n for n in info.latents if n not in outer or n not in drawn)
        self.integrating = planner.integrating(plain, arguments, info)

        parts = [self._part(names, drawn) for names in _connected(info, self.hidden)]
        if effects:
            joint = Part(reading(info.densities_read, effects), by_particles=effects)
            for part in [x for x in parts if x.sites & joint.sites]:
                joint |= parts.pop(parts.index(part))
            parts.append(joint)
            self.hidden |= effects
        self.by_particles = [part for part in parts if part.by_particles]
        self.exact = Part(frozenset(info.sites).difference(*(x.sites for x in self.by_particles)))
        for part in parts:
            if not part.by_particles:
                self.exact |= part

    def _bound(self, model: Callable) -> Model:
        return partial(model, *self._arguments[0], **self._arguments[1])

    def holds(self, name: str) -> bool:
        """Whether a site is held at its draw."""
        return name in self.info.sites and name not in self.hidden

    def _part(self, names: frozenset[str], drawn: Container[str]) -> Part:
        info, plan = self.info, self.integrating.plan
        sites = reading(info.densities_read, names) | names
        if all(info.sites[name].choices is not None for name in names):
            part = Part(sites, summed=names)
            # Another sampler may have drawn states that are too many to sum out.
            if not any(name in drawn for name in names) or self._can_run(part):
                return part
        elif names <= plan.methods.keys():
            last = frozenset(name + LAST for name in names & plan.last_shapes.keys())
            loops = {info.sites[name].outer_loop for name in sites} - {None}
            if not last or (len(loops) == 1 and self._people is None):
                return Part(sites, marginalised=names, by_particles=last)
        return Part(sites, by_particles=names)

    def _can_run(self, part: Part) -> bool:
        with suppress(ValueError):
            jax.eval_shape(lambda: self.run_part(part, "past", {}, jax.random.key(0), Setting())[1])
            return True
        return False

    def is_whole(self, part: Part) -> bool:
        """Whether a part reaches beyond one loop, so that the whole model is the filter's step."""
        sites = self.info.sites
        loops = {sites[n].outer_loop if n in sites else None for n in part.sites | part.hidden}
        return len(loops) > 1 or loops == {None}

    def efforts(self, keeps_paths: bool = False) -> tuple[Effort, ...]:
        """The particle filter's efforts, to try in turn until the answer is accurate enough."""
        width = 0.0
        for part in self.by_particles:
            for site in (self.info.sites[name] for name in part.sites):
                is_stored = self.is_whole(part) or (keeps_paths and site.kind == "latent")
                width += size_of(site) / (1 if is_stored else site.batch_shape[site.times[0]] or 1)
        entries = sum(map(size_of, self.info.of_kind("observed").values()))
        return ladder(entries, width) if self.by_particles else LADDER[:1]

    def run(self, kind: QueryKind, draw: Draw, key: Key, setting: Setting) -> Answer:
        """Answer a query for every site."""
        results, flags = self.run_part(self.exact, kind, draw, key, setting)
        # A flag could be due to the arbitrary values of another part.
        flags = Flags() if self.by_particles else flags
        for part in self.by_particles:
            results |= self.run_part(part, kind, draw, key, setting)[0]
        return Answer(results, flags, self.accuracy(results, setting.effort))

    def accuracy(self, results: Results, effort: Effort) -> Accuracy:
        sites = self.info.sites
        errors = {
            n: x[ERROR].reshape(sites[n].batch_shape) for n, x in results.items() if ERROR in x
        }
        latents = (name for part in self.by_particles for name in part.by_particles)
        size = sum(math.prod(self.shape_of(name)) for name in latents)
        return accuracy_of(errors, 2 * effort.particles * size)

    def shape_of(self, latent: str) -> Shape:
        """The shape of one of the model's latents, or of the coordinates of a last state."""
        if latent in self.info.sites:
            return self.info.sites[latent].shape or ()
        return self.integrating.plan.last_shapes[latent.removesuffix(LAST)]

    def run_part(
        self, part: Part, kind: QueryKind, draw: Draw, key: Key, setting: Setting
    ) -> tuple[Results, Flags]:
        """The results for the sites of one part."""
        has_data = not part.sites.isdisjoint(self.info.of_kind("observed", "factor"))
        if not part.hidden and self.by_particles and not has_data:
            return {}, Flags()
        held = {name: x for name, x in draw.items() if self.holds(name)}
        plan = self.integrating.plan
        model = self.integrating.given(plan.methods.keys() - part.marginalised)
        given = with_one_draw(setting.around(self._bound(model)), held)

        def run() -> None:
            with (
                handlers.substitute(substitute_fn=partial(_arbitrary, part.hidden)),
                handlers.seed(rng_seed=key, hide_types=["sample"]),
            ):
                given()

        request = self._request(part, draw, _seed(held), setting) if part.by_particles else None
        origins = None if setting.origins is None else jnp.asarray(setting.origins)
        results, flags = run_query(run, self.summing(part), kind, key, Goal(), request, origins)
        return {n: x for n, x in results.items() if n in part.sites | part.hidden}, flags

    def _request(self, part: Part, draw: Draw, seed: Key, setting: Setting) -> Request:
        is_whole, people = self.is_whole(part), self._people
        people = people if people and is_whole and part.sites <= people.keys() else None
        request = Request(part.by_particles, is_whole, setting.effort, seed, people)
        first = setting.first - _LAG
        if is_whole or first <= 0 or not part.by_particles <= draw.keys():
            return request
        before = {}
        for name in part.by_particles:
            site = self.info.sites[name]
            time = site.times[0]
            if site.axes[time].reverse or np.shape(draw[name])[time] <= first:
                return request
            before[name] = lax.slice_in_dim(jnp.asarray(draw[name]), 0, first, axis=time)
        return request._replace(first=first, before=before)

    def summing(self, part: Part) -> Hidden:
        return Hidden.of(self.info, self.info.latents.keys() - part.summed)

    def filter(self, draw: Draw) -> Results:
        """The results of the query "filter", for the latents in loops. It works under `jit` too."""
        key = jax.random.key(0)

        def attempt(effort: Effort) -> Answer:
            return self.run("filter", draw, key, Setting(effort))

        # A single draw can afford more particles, so the lowest efforts are skipped. Its moments
        # need the particles even at steps without data, where no error is estimated.
        tracers = map(jax_internals.is_tracer, leaves_of((draw, self._arguments)))
        is_traced = jax_internals.is_staging() or any(tracers)
        first, *rest = self.efforts()[2 if is_traced else 3 :] or self.efforts()[-1:]
        answer = compiled(partial(attempt, first))
        is_traced |= any(map(jax_internals.is_tracer, leaves_of(answer)))
        for effort in rest[-1:] if is_traced else rest:
            falls_short = answer.accuracy.falls_short
            if is_traced:
                answer = run_if(falls_short, partial(attempt, effort), partial(lambda x: x, answer))
            elif falls_short:
                answer = compiled(partial(attempt, effort))
        results, flags, accuracy = answer
        flags.warn()
        if not is_traced:
            accuracy.require()
        elif self.by_particles:  # compiled code cannot raise
            accuracy.failures.warn()
            has_failed = jnp.any(jnp.array([x >= 0 for x in accuracy.failures.values()]))
            results = map_leaves(lambda x: jnp.where(has_failed, jnp.nan, x), results)
        return {n: x for n, x in results.items() if n in self.hidden and self.info.sites[n].axes}


def _connected(info: ModelInfo, names: Collection[str]) -> Iterator[frozenset[str]]:
    """Group latents so that no site's density reads two groups."""
    links = [(read | {site}) & set(names) for site, read in info.densities_read.items()]
    left = [name for name in info.sites if name in names]
    while left:
        group = frozenset(left[:1])
        while (grown := group.union(*(x for x in links if x & group))) != group:
            group = grown
        left = [name for name in left if name not in group]
        yield group


def _arbitrary(hidden: Container[str], site: Message) -> Array | None:
    """A valid value for a latent of another part."""
    if site["type"] != "sample" or site["value"] is not None or site["name"] in hidden:
        return None
    zeros = jnp.zeros(full_shape(site), int if is_discrete(site) else float)
    with suppress(NotImplementedError, AttributeError):  # a support need not offer a point
        return site["fn"].support.feasible_like(zeros)
    return zeros


def _seed(draw: Draw) -> Key:
    """A key hashed from a draw, so that the filter's errors average out over the draws."""
    total = jnp.zeros((), "uint32")
    for x in map(jnp.asarray, jax.tree.leaves(dict(draw))):
        if is_float(x):
            bits = lax.bitcast_convert_type(jnp.real(x).astype("float32"), "uint32").ravel()
            odd = np.arange(1, 2 * len(bits), 2, dtype="uint32")
            total = total * 31 + (bits * odd).sum(dtype="uint32")
    return jax.random.fold_in(jax.random.key(0), total)
