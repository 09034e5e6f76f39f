"""New coordinates for a chain of normal sites, in which its posterior is nearly standard normal.

Around a fixed path, the anchor, the other sites' log densities are taken as quadratic and the step
as affine. That model's posterior gives each step's shocks as an affine function of the state and
of fresh coordinates. The real step then runs on those shocks. Each depends only on earlier ones,
so the map is a bijection with a known Jacobian, however poor the approximation.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._compat.jax_internals import CUSTOM_BACKWARD
from scanflow._ir.analysis import value_inputs
from scanflow._ir.concrete import constant_value
from scanflow._ir.graph import Node, Var, ancestry
from scanflow._ir.traits import Trait
from scanflow._ir.trees import leaves_of, take
from scanflow._loop import Loop, Outputs
from scanflow._marginal.accelerator import Anchor
from scanflow._marginal.chain import Inputs, LongTable, Packer, Stacks, quoted
from scanflow._marginal.gaussian import algebra
from scanflow._marginal.gaussian.algebra import Gains, System
from scanflow._marginal.gaussian.linear import (
    NormalChain,
    Row,
    parted,
    per_entry,
    scaled,
    without_dead,
)
from scanflow._marginal.gaussian.structure import Members, Obstacles, Split
from scanflow._sites.gaps import Completion
from scanflow._sites.record import BARE, Axis, Info, Site
from scanflow._strategies.plan import plan_loop
from scanflow._strategies.run import Results, run_loop
from scanflow._tracing.frame import Context
from scanflow._tracing.masks import for_leaf
from scanflow._types import Array

SEARCH = "_search"
# Keeps the shock that would reach the anchor finite where a scale vanishes.
_RIDGE = 1e-12


class Progress(NamedTuple):
    """What the search for an anchor learns from one run."""

    path: Anchor
    log_precisions: Array  # how much the data narrow each shock; 0 where it is dead
    counts: Array
    is_centred: Array


class Whitening(NormalChain):
    method = "whiten"
    # In a long table: its anchor and coordinates.
    _packed: tuple[Anchor, Array] | None = None

    def obstacles(self, obstacles: Obstacles) -> dict[str, str]:
        reasons = obstacles.for_either_method(self.readers)
        if not self.readers:
            return dict.fromkeys(self.names, "no site in its loop observes it") | reasons
        for name, place in self.latents.items():
            if leaves_of(place.site.fn, Completion):
                reasons.setdefault(name, "it fills in parts of events")
        laws = [leaf.new for leaf in self.state], [x.term.whole for x in self.readers], self.laws
        for node in ancestry(leaves_of(laws, Var))[0]:
            if CUSTOM_BACKWARD in node.primitives and (read := obstacles.read_by(node.inputs)):
                reason = f"it passes through a `custom_vjp`{node.place}, which has no forward mode"
                reasons = dict.fromkeys(read, reason) | reasons
        reached = self.loop.reached_by(self.loop.cuts.keys() - self.names)
        for _, site, term in [*self.latents.values(), *self.readers]:
            if term.whole in reached or site.info.enumerated_rank:
                reason = f"'{site.info.name}' also reads a latent that is summed or integrated out"
                reasons = dict.fromkeys(obstacles.read_by(term.whole), reason) | reasons
        if not reached.isdisjoint(leaf.new for leaf in self.state):
            return dict.fromkeys(self.names, "it shares a state with a site that is integrated out")
        return reasons

    def read_values(self) -> list[tuple[Var, bool]]:
        sites = [place.site for place in self.readers]
        return [
            (site.answers[BARE] if BARE in site.answers else site.log_prob, False) for site in sites
        ]

    def describe(self) -> str:
        return f"{quoted(self.names)} whitened"

    def packer(self) -> Packer | None:
        if self.accelerator.damping is not None or self.accelerator.marker is not None:
            return None
        olds = [leaf.old for leaf in self.state]
        return partial(
            _in_table, self.members, olds, self.cuts, self._copies_its_sites, self.context.reverse
        )

    def totals(self, results: Results) -> dict[str, Array]:
        terms = zip(self.latents.values(), self._terms(), strict=True)
        return {place.site.info.name: own.sum() for place, own in terms}

    def detach(self, loop: Loop) -> Loop:
        """The loop with the chain's sites and state as series, which are computed here."""
        others = super().detach(loop)
        others = replace(others, outputs=Outputs.of())
        inputs = self.inputs(run_loop(others, plan_loop(others, "auto")))
        anchor, z = self._packed or (self._anchor(inputs), self._coordinates())

        def transport() -> tuple[Anchor, Array, Array]:
            gains = algebra.solve(self._approximation(inputs, anchor))
            if (damping := self.accelerator.damping) is not None:
                # The search starts from the prior's path, as a blank anchor may give NaN gains.
                gains = jax.tree.map(lambda x: jnp.where(damping == 0, 0, x), gains)
            return *self._run(inputs, anchor, gains, z), gains.log_precisions.swapaxes(0, 1)

        self._path, last, self._log_precisions = self.written_out(transport)
        forms = [place.form for place in self.latents.values()]

        def masks(row: Row, point: Array) -> tuple[Array, Array]:
            found = self.evaluate(row, point, forms)
            return self.counts(found), self.of_latents([form.is_valid for form in found])

        points = jnp.concatenate([self._path.before, self._path.values], 1)
        self._counts, self._is_valid = self.over_steps(inputs, masks, points, axis=0)
        olds = [leaf.old for leaf in self.state]
        series = [
            *parted(self.members.leaves, self._path.before),
            *parted(self.members.latents, self._path.values),
        ]
        solved = dict(zip([*olds, *self.cuts], series, strict=True))
        return replace(
            loop,
            leaves=tuple(leaf for leaf in loop.leaves if leaf not in self.state),
            series={**loop.series, **{var: x.astype(var.dtype) for var, x in solved.items()}},
            finals={
                **loop.finals,
                **dict(zip(olds, parted(self.members.leaves, last), strict=True)),
            },
        )

    def _anchor(self, inputs: Inputs) -> Anchor:
        name, sizes = self.names[0], [self.state_size] * 2 + [self.shock_size] * 2
        shapes = [(self.loop.length, size, self.members.number) for size in sizes]
        given = self.accelerator.plan.anchors.get(name)
        if given is None:
            anchor = Anchor(*map(jnp.zeros, shapes))
        else:
            pairs = zip(given, shapes, strict=True)
            anchor = Anchor(
                *(self.accelerator.at_this_step(self.context, x, shape, name) for x, shape in pairs)
            )
        if self._copies_its_sites and not self.loop.masks:
            return anchor
        # Until a member's first live step its state is known, and is the point to expand around.
        start = self.start(inputs)
        if not self.loop.skips:
            return anchor._replace(before=jnp.concatenate([start[None], anchor.before[1:]]))

        def is_live(row: Row) -> Array:
            masks: list = self.evaluate(
                row,
                self.origin,
                list(self.loop.masks.values()),
            )
            mask = reduce(jnp.logical_or, masks)
            shapes = [leaf.old.shape for leaf in self.state]
            own: list = [for_leaf(mask, shape) for shape in shapes]
            return self.of_state(list(map(jnp.broadcast_to, own, shapes)))

        live = self.over_steps(inputs, is_live, axis=0)
        return anchor._replace(before=jnp.where(live.cumsum(0) > live, anchor.before, start))

    @cached_property
    def _copies_its_sites(self) -> bool:
        """Whether the state holds the sites' values themselves, whatever the parameters are."""

        def data_of(node: Node) -> list[Var]:
            return [var for var in value_inputs(node) if var in self.dependent]

        nodes, _ = ancestry([leaf.new for leaf in self.state], (), data_of)
        copying = (Trait.MOVES, Trait.PASSES_ON)
        return all(
            any(map(n.has, copying)) or n.name in ("select_n", "convert_element_type")
            for n in nodes
        )

    def _approximation(self, inputs: Inputs, anchor: Anchor) -> System:
        d, densities = self.state_size, [var for var, _ in self.read_values()]
        read = set(ancestry(densities)[1])
        variables = [*(leaf.old for leaf in self.state), *self.cuts]
        sizes = [split.size for split in [*self.members.leaves, *self.members.latents]]
        columns = np.flatnonzero(np.repeat([var in read for var in variables], sizes)) + (
            not self.state
        )

        def at_step(row: Row, here: Anchor) -> tuple[Array, Array, Array]:
            point = jnp.concatenate([here.before, here.values])
            if not self._copies_its_sites:
                point = self._aimed(row, point, here.after)
            step = self.linearise(row, point)

            def cost(point: Array) -> Array:
                return -sum(x.sum() for x in self.evaluate(row, point, densities))  # type: ignore[attr-defined, return-value]

            slope, curvature = self.slopes(
                lambda x: take(jax.grad(cost)(x), columns), point, columns
            )
            is_finite = jnp.isfinite(slope).all(0) & jnp.isfinite(curvature).all((0, 1))
            slope, curvature = jnp.where(is_finite, slope, 0), jnp.where(is_finite, curvature, 0)
            moves = take(algebra.shifted(step.inputs, -point), columns)
            residuals = algebra.product(algebra.square_root(curvature), moves)
            return step.transition, residuals, algebra.product(slope[None], moves)

        transition, residuals, slope = self.over_steps(inputs, at_step, anchor)
        return System(transition, residuals, jnp.zeros((d, self.members.number)), slope)

    def _aimed(self, row: Row, point: Array, target: Array) -> Array:
        """`point` with the values that lead to the anchor's next state at these parameters."""
        d, news = self.state_size, [leaf.new for leaf in self.state]
        reached, slopes = self.slopes(
            lambda x: self.of_state(self.evaluate(row, x, news)), point, range(d, len(point))
        )

        def aim(miss: Array, j: Array | int) -> tuple[Array, Array]:
            move = (slopes[:, j] * miss).sum(0) / ((slopes[:, j] ** 2).sum(0) + _RIDGE)
            return miss - slopes[:, j] * move, move

        _, moves = algebra.repeat(aim, target - reached, self.shock_size)
        return jnp.concatenate([point[:d], point[d:] + moves])

    def _coordinates(self) -> Array:
        accelerator, series = self.accelerator, []
        for name, split in zip(self.names, self.members.latents, strict=True):
            shape = (self.loop.length, *split.shape)
            series.append(
                accelerator.at_this_step(self.context, accelerator.coordinates[name], shape, name)
            )
        return self.of_latents(self.in_order_of_xs(series)).swapaxes(0, 1)

    def _run(self, inputs: Inputs, anchor: Anchor, gains: Gains, z: Array) -> tuple[Anchor, Array]:
        """The real step on the shocks that the coordinates `z` stand for, and the last state."""
        accelerator, members = self.accelerator, self.members
        offsets = algebra.product(gains.spread, z[:, None])[:, 0] + gains.feedback[:, -1]
        if accelerator.damping is not None:
            full = algebra.applied(gains.feedback, anchor.before.swapaxes(0, 1))
            offsets -= (1 - accelerator.damping) * (full - anchor.shocks.swapaxes(0, 1))
        forms, news = [x.form for x in self.latents.values()], [leaf.new for leaf in self.state]
        read = set(ancestry([*news, *(var for form in forms for var in form)])[1])
        rows = {var: values for var, values in inputs.rows.items() if var in read}

        def step(state: Array, row: tuple) -> tuple[Array, tuple[Array, Array, Array]]:
            known = {**inputs.fixed, **dict(zip(rows, row[0], strict=True))}
            shocks = algebra.product(row[1], state[:, None])[:, 0] + row[2]
            values = jnp.zeros_like(shocks)
            for _ in range(self.rounds):
                laws = map(
                    without_dead, self.evaluate(known, jnp.concatenate([state, values]), forms)
                )
                pairs = zip(laws, parted(members.latents, shocks), strict=True)
                values = self.of_latents(
                    [jnp.where(x.counts, x.loc + scaled(x, own), 0) for x, own in pairs]
                )
            new = self.of_state(self.evaluate(known, jnp.concatenate([state, values]), news))
            return new, (state, values, shocks)

        feedback = jnp.moveaxis(gains.feedback[:, :-1], -2, 0)
        steps = list(rows.values()), feedback, offsets.swapaxes(0, 1)
        last, stacked = lax.scan(step, self.start(inputs), steps)
        before, values, shocks = stacked
        return Anchor(before, jnp.concatenate([before[1:], last[None]]), values, shocks), last

    def _terms(self) -> list[Array]:
        # From the shocks themselves: `(value - loc) / scale` would cancel where a scale is tiny.
        terms = -(self._path.shocks**2 + self._log_precisions + np.log(2 * np.pi)) / 2
        terms = jnp.where(self._is_valid, terms, jnp.nan)
        return parted(self.members.latents, jnp.where(self._counts, terms, 0))

    def finish(self, results: Results, stacks: Stacks) -> Stacks:
        terms, sites = self.in_order_of_xs(self._terms()), list(stacks.sites)
        for place, own in zip(self.latents.values(), terms, strict=True):
            site = sites[place.position]
            sites[place.position] = site and site._replace(log_prob=per_entry(place, own))
        if self.accelerator.damping is not None:
            sites.append(self._progress())
        return stacks._replace(sites=sites)

    def _progress(self) -> Site:
        first = next(iter(self.latents.values()))
        laws = self.laws
        are_shocks = all(constant_value(self.loop.graph, var) is not None for var in laws)
        is_centred = jnp.full(self.loop.length, self._copies_its_sites and not are_shocks)
        value = Progress(
            self._path, jnp.where(self._counts, self._log_precisions, 0), self._counts, is_centred
        )
        name = self.names[0] + SEARCH
        info = Info(
            name, first.site.info.observers, frozenset(), time_rank=1, axes=(Axis(None, False),)
        )
        return Site(info, {"type": "deterministic", "name": name, "cond_indep_stack": []}, value)


def _in_table(
    members: Members,
    olds: Sequence[Var],
    cuts: Sequence[Var],
    copies_its_sites: bool,
    reverse: bool,
    context: Context,
    table: LongTable,
) -> Whitening | None:
    """The chain of a padded loop in its long table. The two must be the very same map."""
    chain = Whitening.in_table(context, table)
    if chain is None or (chain.state_size, chain.shock_size) != (
        max(sum(x.size for x in members.leaves), 1),
        sum(x.size for x in members.latents),
    ):
        return None

    def rows(splits: Sequence[Split], variables: Sequence[Var], array: Array) -> list[Array]:
        parts = parted(splits, jnp.flip(array, -3) if reverse else array)
        return list(map(table.rows, parts, variables))

    accelerator, length = chain.accelerator, table.loop.length
    given = accelerator.plan.anchors[chain.names[0]]
    states = [chain.of_state(rows(members.leaves, olds, x)) for x in given[:2]]
    anchor = Anchor(
        *(jnp.broadcast_to(x, (length, *x.shape[-2:])) for x in states),
        *(chain.of_latents(rows(members.latents, cuts, x)) for x in given[2:]),
    )
    z = map(table.rows, [accelerator.coordinates[name] for name in chain.names], cuts)
    chain._packed = anchor, chain.of_latents(list(z)).swapaxes(0, 1)
    chain._copies_its_sites = copies_its_sites
    return chain
