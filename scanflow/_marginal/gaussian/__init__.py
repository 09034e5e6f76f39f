"""A linear-Gaussian chain, which is integrated out."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from scanflow._ir.graph import Var
from scanflow._ir.trees import leaves_of
from scanflow._marginal.chain import Inputs, Packer, Stacks, quoted
from scanflow._marginal.gaussian import algebra, filtering, information, recentring
from scanflow._marginal.gaussian.algebra import System, batch_first
from scanflow._marginal.gaussian.filtering import Law
from scanflow._marginal.gaussian.information import times
from scanflow._marginal.gaussian.linear import (
    NormalChain,
    Row,
    joined,
    parted,
    per_entry,
    scaled,
    without_dead,
)
from scanflow._marginal.gaussian.order import turns
from scanflow._marginal.gaussian.structure import Obstacles, Split
from scanflow._marginal.planned import Place
from scanflow._marginal.terms import (
    ABOUT_OBSERVATIONS,
    DRAW,
    LOG_DENSITY,
    MEAN,
    PROBABILITY,
    VALUE,
    VARIANCE,
)
from scanflow._predication.guards import PathCondition
from scanflow._sites.gaps import Marginal, observed_factor
from scanflow._sites.masked import scored_entries
from scanflow._sites.normal import NormalForm
from scanflow._sites.record import Site
from scanflow._strategies.run import Results
from scanflow._tracing.frame import FRAMES, Frame, real_handler
from scanflow._tracing.proxies import key_for
from scanflow._types import Array, Key, PyTree

T = TypeVar("T")


class _Steps(NamedTuple):
    system: System  # of the state's deviations from `path`
    path: Array
    values: Array  # the sites' values, as rows like those of the system
    signals: Array  # the means of the observations
    constants: Array  # (p, T, N): the log density of each residual's noise at 0


class GaussianChain(NormalChain):
    method = "marginalize"

    def prove(self) -> dict[str, str]:
        for frame in FRAMES:
            frame.checks.append(partial(self._require_one_mask, frame, frame.condition))
        return super().prove()

    def _require_one_mask(self, frame: Frame, on_entry: PathCondition) -> None:
        """The density is one number, so whatever surrounds the loop must keep all of it or none."""
        # An exit further down a loop's step masks the steps after it.
        mask = (frame.condition if frame.is_loop else on_entry).mask
        if mask is not None and mask.size > 1:
            reason = "an element-wise exit or branch surrounds its loop; use sf.map for the members"
            self.refuse(frame.context, dict.fromkeys(self.names, reason))

    def obstacles(self, obstacles: Obstacles) -> dict[str, str]:
        reasons = obstacles.for_marginalizing(self.readers)
        choices = [cut.value for cut in self.loop.cuts.values() if cut.choices is not None]
        summed = self.loop.graph.descendants(choices)
        for _, site, term in [*self.latents.values(), *self.readers]:
            if term.whole in summed or site.info.enumerated_rank:
                return dict.fromkeys(self.names, DEPENDS_ON_SUM) | reasons
        # The chain's density is one number, so a trace must see all its sites or none.
        outside = set(map(real_handler, self.context.handlers))
        sites = [place.site.info for place in [*self.latents.values(), *self.readers]]
        seen = {x.name: outside.intersection(map(real_handler, x.observers)) for x in sites}
        for name, traces in seen.items():
            if len(traces) < max(map(len, seen.values())):
                return dict.fromkeys(self.names, f"a handler blocks '{name}'") | reasons
        return reasons

    def read_values(self) -> list[tuple[Var, bool]]:
        return [(place.form.loc, place.form.is_joint) for place in self.readers]

    def describe(self) -> str:
        size, count = self.state_size, self.members.number
        members = f" for each of {count} members" * (count > 1)
        return f"{quoted(self.names)} integrated out, with a state of size {size}{members}"

    def packer(self) -> Packer | None:
        is_studied = self.accelerator.marker is not None
        return None if is_studied or self.names[0] in self.accelerator.last else type(self).in_table

    def totals(self, results: Results) -> dict[str, Array]:
        names = [place.site.info.name for place in self.readers]
        evidence = self.written_out(lambda: _log_evidence(self._steps(self.inputs(results))))
        return {name: jnp.zeros(()) if i else evidence for i, name in enumerate(names)}

    def _steps(self, inputs: Inputs) -> _Steps:
        members, origin = self.members, self.origin
        forms = [x.form for x in self.latents.values()], [x.form for x in self.readers]

        def at_step(row: Row) -> tuple[Array, ...]:
            step = self.linearise(row, origin, [place.form.loc for place in self.readers])
            values = [place.site.value for place in self.readers]
            (latents, readers), values = self.evaluate(row, origin, (forms, values))
            data = [jnp.where(x.counts, y, 0) for x, y in zip(readers, values, strict=True)]
            noise = [without_dead(form).spread for form in readers]
            return (
                step.transition,
                step.inputs[self.state_size :],
                step.signals if readers else 0 * step.signals,
                joined(members.readers, data, members.number).astype(float),
                joined(members.readers, noise, members.number) + (not readers),
                self.of_latents([form.is_valid for form in latents]).all(0, keepdims=True),
            )

        transition, values, signals, data, noise, is_valid = self.over_steps(inputs, at_step)
        start = self.start(inputs)
        path, transition, misses = recentring.deviations(transition, signals, data, noise, start)
        residuals, constants = self._with_unit_noise(inputs, misses)
        return _Steps(
            System(transition, residuals, start - path[:, 0]),
            path,
            recentring.on_path(values, path),
            recentring.on_path(signals, path),
            jnp.where(is_valid, constants, jnp.nan),
        )

    def _with_unit_noise(self, inputs: Inputs, rows: Array) -> tuple[Array, Array]:
        """Rows for the readers' coordinates, scaled by their noise, and its log density at 0."""
        members, origin = self.members, self.origin
        if not self.readers:
            return rows, jnp.zeros_like(rows[:, 0])

        def at_step(row: Row, table: Array) -> tuple[Array, Array]:
            forms = self.evaluate(row, origin, [place.form for place in self.readers])
            parts = parted(members.readers, table.swapaxes(0, 1))
            scaled, constants = zip(*map(_whitened, self.readers, forms, parts), strict=True)
            return (
                joined(members.readers, scaled, members.number).swapaxes(0, 1),
                joined(members.readers, constants, members.number),
            )

        return self.over_steps(inputs, at_step, jnp.moveaxis(rows, -2, 0))

    def finish(self, results: Results, stacks: Stacks) -> Stacks:
        inputs, question = self.inputs(results), self.context.mode.question
        needs_steps = (
            question
            or self.context.mode.callers.wants_terms
            or self.names[0] in self.accelerator.last
        )
        steps = self._steps(inputs) if needs_steps else None
        last, pinned = self._last_state(steps) if steps else (None, None)
        sites = list(stacks.sites)
        readers = [site for place in self.readers if (site := sites[place.position]) is not None]

        if steps and (question or self.context.mode.callers.wants_terms):
            # A decoder asks for no density, and these are the terms that cost least to trace.
            terms = self._of_readers(steps.constants if question else self._past_terms(steps))
        else:
            terms = _on_one_live_entry(
                self.written_out(lambda: _log_evidence(self._steps(inputs))), readers
            )
        for place, site, term in zip(self.readers, readers, terms, strict=True):
            sites[place.position] = site._replace(log_prob=term, answers={}).with_info(
                is_pooled=True
            )
        if steps and question in ABOUT_OBSERVATIONS:
            for place, site, answers in zip(
                self.readers, readers, self._about_readers(inputs, steps, pinned), strict=True
            ):
                live = jnp.broadcast_to(scored_entries(site.fn, site.live), site.log_prob.shape)
                self._answer(sites, place, answers | {PROBABILITY: live.astype(float)})
        about_latents = self._about_latents(steps, pinned) if steps else {}
        for i, place in enumerate(self.latents.values()):
            site = stacks.sites[place.position]
            assert site is not None
            sites[place.position] = site._replace(
                log_prob=jnp.zeros_like(site.log_prob), answers={}
            )
            self._answer(sites, place, {name: x[i] for name, x in about_latents.items()})
        leaves = [None] * len(self.state) if last is None else parted(self.members.leaves, last)
        return self.without_values(stacks._replace(sites=sites), leaves)

    def _answer(self, sites: list[Site | None], place: Place, answers: dict[str, Array]) -> None:
        """Attach arrays of the site's shape, or of its batch, with their events flattened."""
        site, decoder = sites[place.position], self.context.mode.decoder
        if site is None or decoder is None:
            return
        shape, time_rank = site.log_prob.shape, site.info.time_rank
        batch_shape = (1,) * (decoder.plate_rank + time_rank - len(shape)) + shape[time_rank:]
        flat = {
            name: x.reshape(*shape[:time_rank], *batch_shape, -1) for name, x in answers.items()
        }
        sites[place.position] = site._replace(answers=flat)

    def _in_site_order(self, splits: Sequence[Split], table: Array) -> list[Array]:
        """From `(coordinates, T, N)` to each site's series."""
        return self.in_order_of_xs(parted(splits, table.swapaxes(0, 1)))

    def _of_readers(self, terms: Array) -> list[Array]:
        return list(map(per_entry, self.readers, self._in_site_order(self.members.readers, terms)))

    def _turns(self) -> Array:
        found = turns(self.readers, self.members.readers)
        return jnp.broadcast_to(found, (self.loop.length, *found.shape))

    def _past_terms(self, steps: _Steps) -> Array:
        if not self.readers:
            return steps.constants
        laws, rows = _predictions(steps.system), batch_first(steps.system.residuals)
        return _at_every_step(filtering.given_the_past, laws, rows, self._turns()) + steps.constants

    def _key(self) -> Key:
        decoder = self.context.mode.decoder
        assert decoder is not None and decoder.key is not None
        name = next(iter(self.latents.values())).site.info.name  # with its scope
        return key_for(decoder.key, f"the chain of {name}", [x for x in FRAMES if x.is_loop])

    def _last_state(self, steps: _Steps) -> tuple[Array | None, Array | None]:
        """The last state, if later sites read it, and residuals that hold the chain to it."""
        name = self.names[0]
        if name not in self.accelerator.last:
            return None, None
        system, _ = algebra.given_own_step(steps.system)
        z = self.accelerator.at_this_step(
            self.context, self.accelerator.last[name], system.start.shape, name
        )
        gains = algebra.solve(system)
        root = algebra.turned(algebra.square_root(algebra.covariances(system, gains)[:, :, -1]))
        last = (
            algebra.states(gains.transition, system.start)[:, -1]
            + algebra.product(root, z[:, None])[:, 0]
        )
        root, eye = batch_first(root), jnp.eye(len(last))
        is_fixed = jnp.diagonal(root, 0, -2, -1)[..., None] == 0
        rows = jnp.concatenate([jnp.broadcast_to(eye, root.shape), -last.T[..., None]], -1)
        rows = jnp.where(is_fixed, 0, solve_triangular(root + is_fixed * eye, rows, lower=True))
        # With this noise, the variance that is left is that of rounding.
        return last + steps.path[:, -1], rows / np.sqrt(jnp.finfo(last.dtype).eps)

    def _about_latents(self, steps: _Steps, pinned: Array | None) -> dict[str, list[Array]]:
        question, system = self.context.mode.question, steps.system
        if question == "draw":
            tables = {VALUE: _drawn(steps, pinned, self._key())}
        elif question in ("smooth", "mode", "filter"):
            rows = batch_first(system.residuals)
            if question != "filter":
                rows = jnp.concatenate([rows, information.backward(system, pinned).future], -2)

            def moments(law: Law, rows: Array, values: Array) -> tuple[Array, Array]:
                found = filtering.observe(law, rows)[0].of(values)
                return found.mean, found.variance

            mean, variance = _at_every_step(
                moments, _predictions(system), rows, batch_first(steps.values)
            )
            tables = {VALUE: mean} if question == "mode" else {MEAN: mean, VARIANCE: variance}
        else:
            tables = {}
        return {name: self._in_site_order(self.members.latents, x) for name, x in tables.items()}

    def _about_readers(
        self, inputs: Inputs, steps: _Steps, pinned: Array | None
    ) -> list[dict[str, Array]]:
        question, system, splits = self.context.mode.question, steps.system, self.members.readers
        if not self.readers:
            return []
        if question == "past":
            return [{LOG_DENSITY: x} for x in self._of_readers(self._past_terms(steps))]
        laws, residuals = _predictions(system), batch_first(system.residuals)
        if question == "others":
            events = [int(np.prod(place.site.fn.event_shape)) for place in self.readers]
            numbers = [
                x.places // size * len(splits) + i
                for i, (x, size) in enumerate(zip(splits, events, strict=True))
            ]
            entries = jnp.broadcast_to(np.concatenate(numbers).T, residuals.shape[:-1])
            terms = _at_every_step(
                lambda law, future, *rest: filtering.given_the_others(
                    filtering.observe(law, future)[0], *rest
                ),
                laws,
                information.backward(system, pinned).future,
                residuals,
                entries,
            )
            return [{LOG_DENSITY: x} for x in self._of_readers(terms + steps.constants)]
        state_key, *keys = jax.random.split(self._key(), len(splits) + 1)
        means = _at_every_step(
            filtering.drawn_in_turn,
            laws,
            residuals,
            batch_first(steps.signals),
            self._turns(),
            jax.random.split(state_key, residuals.shape[:2]),
        )
        origin = self.origin
        forms = self.over_steps(
            inputs, lambda row: self.evaluate(row, origin, [x.form for x in self.readers]), axis=0
        )
        return [
            {DRAW: mean + scaled(without_dead(form), jax.random.normal(key, mean.shape))}
            for mean, form, key in zip(
                self._in_site_order(splits, means), self.in_order_of_xs(forms), keys, strict=True
            )
        ]


DEPENDS_ON_SUM = "its chain depends on a discrete latent that is summed out"


def _whitened(place: Place, form: NormalForm, rows: Array) -> tuple[Array, Array]:
    """One step of a site's residuals with unit noise, and the log density of that noise at 0."""
    form = without_dead(form)
    if form.is_joint:
        may_be_partial = place.site.info.time_rank or leaves_of(place.site.fn, Marginal)
        factor = observed_factor(form.scale, ~form.counts) if may_be_partial else form.scale
        rows = jnp.moveaxis(solve_triangular(factor, jnp.moveaxis(rows, 0, -1), lower=True), -1, 0)
        scale = jnp.where(form.is_valid, jnp.diagonal(factor, 0, -2, -1), jnp.nan)
    else:
        rows, scale = rows / form.scale, form.scale
    return rows, jnp.where(form.counts, -jnp.log(scale) - np.log(2 * np.pi) / 2, 0)


def _log_evidence(steps: _Steps) -> Array:
    return information.log_evidence(steps.system) + steps.constants.sum()


def _on_one_live_entry(total: Array, sites: Sequence[Site]) -> list[Array]:
    """Terms that add up to `total`, for callers who will only add them up."""
    terms = []
    for site in sites:
        shape = site.log_prob.shape
        size = math.prod(shape)
        places = jnp.arange(size).reshape(shape)
        first = 0 if site.live is None else jnp.where(site.live, places, size).min(initial=size)
        terms.append(jnp.where(places == first, total, 0))
        total = jnp.where(first < size, 0, total)
    return terms


def _predictions(system: System) -> Law:
    each_member = jax.vmap(filtering.predictions, (1, 1, 1), 1)
    return each_member(batch_first(system.transition), batch_first(system.residuals), system.start)


def _at_every_step(fn: Callable[..., T], *tables: PyTree) -> T:
    """`fn` of each step and member. Its results are laid out as `(coordinates, T, N)`."""
    return jax.vmap(jax.vmap(fn, out_axes=-1), out_axes=-2)(*tables)


def _drawn(steps: _Steps, pinned: Array | None, key: Key) -> Array:
    feedback, spread = information.backward(steps.system, pinned).gains()
    noise = times(spread, jax.random.normal(key, (*spread.shape[:-1], 1)))

    def step(state: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        state = jnp.concatenate([state, jnp.ones_like(state[:, :1])], 1)
        point = jnp.concatenate([times(row[0], state) + row[1], state], 1)
        return times(row[2], point), times(row[3], point)[..., 0]

    rows = feedback, noise, batch_first(steps.system.transition), batch_first(steps.values)
    return jnp.moveaxis(lax.scan(step, steps.system.start.T[..., None], rows)[1], -1, 0)
