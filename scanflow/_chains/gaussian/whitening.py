"""New coordinates for a chain of normal sites, in which its posterior is nearly standard normal.

This is a Laplace approximation used as a change of variables. Around a fixed path, the *anchor*,
the step is taken as affine and the log densities of the dependents as quadratic. That is a
`System`, whose posterior `riccati.solve` gives as

    shocks[t] = feedback[t] @ (state[t], 1) + spread[t] @ z[t]

for standard normal z. NUTS samples z, and the real step runs on those shocks. A step's shocks read
only the z of earlier steps and, through the triangular `spread`, its own. So the map is a bijection
with the log Jacobian -sum(log_precisions) / 2, however poor the approximation is. A poor one only
mixes slowly, as where a density is not log-concave: negative curvature is then left out.

Paths have the shape `(T, coordinates, N)`, and systems are laid out as in `system`.

Sources: Durbin and Koopman, Time Series Analysis by State Space Methods (2012), for the
approximation; Osmundsen, Kleppe and Liesenfeld, Importance sampling-based transport map Hamiltonian
Monte Carlo for Bayesian hierarchical models (2021), for its use as coordinates.
"""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.accelerator import Accelerator, Anchor
from scanflow._chains.chain import Inputs, LongTable, Row, Stacks, inputs_of, quoted
from scanflow._chains.gaussian import riccati
from scanflow._chains.gaussian.linear import NormalChain, scaled, with_slopes, without_dead
from scanflow._chains.gaussian.riccati import Gains
from scanflow._chains.gaussian.system import (
    System,
    applied,
    cholesky_rows,
    product,
    repeat,
    shifted,
)
from scanflow._chains.members import Split, parted
from scanflow._chains.obstacles import Obstacles
from scanflow._compat import jax_internals
from scanflow._compat.jax_internals import CUSTOM_BACKWARD
from scanflow._ir.analysis import value_inputs
from scanflow._ir.concrete import constant_value
from scanflow._ir.graph import Node, Var, ancestry
from scanflow._ir.traits import Trait
from scanflow._ir.trees import leaves_of, take
from scanflow._log import Refusal
from scanflow._loop.loop import Loop, LoopArgs, Outputs
from scanflow._loop.run import run_loop
from scanflow._sites.gaps import Completion
from scanflow._sites.record import UNMASKED, side_output
from scanflow._trace.frame import Context
from scanflow._trace.masks import for_leaf
from scanflow._types import Array

# Keeps the shock that would reach the anchor finite where a scale vanishes.
_RIDGE = 1e-12
# An eigenbasis is cheaper for this many members or more, unless it would have to cut their series.
_MANY_MEMBERS, _LONG_SERIES = 8, 256


class Progress(NamedTuple):
    """The side output from which the search for an anchor learns. Its key is the chain's name."""

    path: Anchor
    log_precisions: Array  # how much the data narrow each shock; 0 where it is dead
    is_scored: Array
    is_centred: Array  # whether the chain, as written, holds its sites' values and not their shocks


class Whitening(NormalChain):
    """A whitened chain. `detach` does the work, and gives the loop its path and densities."""

    method = "whiten"

    def prove(self, context: Context, obstacles: Obstacles) -> None:
        super().prove(context, obstacles)
        if not self.dependents:
            obstacles.add(self.names, "no site in its loop observes it")
        filling = (x.site.spec.label for x in self.latents if leaves_of(x.site.fn, Completion))
        obstacles.add(filling, "it fills in parts of events")
        if obstacles.reasons.keys() >= set(self.names):
            return
        news, terms = [leaf.new for leaf in self.state], [x.term.whole for x in self.dependents]
        forms = [x.term.normal for x in self.latents]
        for node in ancestry(leaves_of((news, terms, forms), Var))[0]:
            if CUSTOM_BACKWARD in node.primitives:
                reason = f"it passes through a `custom_vjp`{node.place}, which has no forward mode"
                obstacles.forbid(node.inputs, reason)
        reached = self.loop.reached_by(self.loop.latent_inputs.keys() - self.names)
        if not reached.isdisjoint(news):
            obstacles.add(self.names, "it shares a state with a site that is integrated out")
        for _, site, term in [*self.latents, *self.dependents]:
            if term.whole in reached or site.spec.enumerated_rank:
                reason = f"'{site.spec.name}' also reads a latent that is summed or integrated out"
                obstacles.forbid(term.whole, reason)
        if not obstacles.reasons and context.require(Accelerator).plan.damping is not None:
            # Each gradient differentiates the step twice in every coordinate of the state.
            is_wide = self.members.number >= _MANY_MEMBERS and self.loop.length <= _LONG_SERIES
            if is_wide or max(self.state_size, self.latent_size) > 1:
                obstacles.add(self.names, "an eigenbasis is cheaper")

    def read_values(self) -> list[tuple[Var, bool]]:
        return [(x.site.results.get(UNMASKED) or x.site.log_prob, False) for x in self.dependents]

    def log_evidence(self, context: Context, inputs: Inputs) -> dict[str, Array]:
        return {}

    def finish(self, context: Context, inputs: Inputs, stacks: Stacks) -> Stacks:
        context.log.chains.append(f"{quoted(self.names)} whitened")
        return stacks

    def require_compactable(self, context: Context) -> None:
        if context.require(Accelerator).plan.damping is not None:
            raise Refusal("the search for an anchor needs the padded path")

    def compacted(self, table: LongTable) -> "Whitening":
        return _CompactWhitening(self, table)

    def detach(self, context: Context, loop: Loop, args: LoopArgs) -> tuple[Loop, LoopArgs]:
        others, _ = super().detach(context, loop, args)
        others, _ = others.bind(args, outputs=Outputs.of())
        inputs = inputs_of(others, args, run_loop(others, args))
        anchor, z = self._anchor_and_coordinates(context, inputs)
        damping = context.require(Accelerator).plan.damping

        def transport() -> tuple[Anchor, Array, Array]:
            gains = riccati.solve(self._approximation(inputs, anchor))
            if damping is not None:
                # The search starts from the prior's path, as a blank anchor may give NaN gains.
                gains = jax.tree.map(lambda x: jnp.where(damping == 0, 0, x), gains)
            path, last = self._run(inputs, anchor, gains, z, damping)
            return path, last, gains.log_precisions.swapaxes(0, 1)

        def masks(row: Row, point: Array) -> tuple[Array, Array]:
            forms = self.evaluate(row, point, self.forms)
            return self.is_scored(forms), self.of_latents([form.is_valid for form in forms])

        path, last, log_precisions = self.unrolled_if_small(context, transport)
        points = jnp.concatenate([path.before, path.values], 1)
        is_scored, is_valid = self.over_steps(inputs, masks, points, axis=0)
        # The density is computed from the shocks, as `(value - loc) / scale` would lose precision
        # where a scale is tiny.
        terms = -(path.shocks**2 + log_precisions + np.log(2 * np.pi)) / 2
        terms = jnp.where(is_scored, jnp.where(is_valid, terms, jnp.nan), 0)
        olds, sites = [leaf.old for leaf in self.state], list(loop.outputs.sites)
        arrays = parted(self.members.leaves, path.before)
        arrays += parted(self.members.latents, path.values)
        series = {
            v: x.astype(v.dtype) for v, x in zip(olds + self.latent_inputs, arrays, strict=True)
        }

        def as_series(values: Array) -> Var:
            series[var := Var(jax_internals.row_type(values))] = values
            return var

        for (i, *_), own in zip(self.latents, parted(self.members.latents, terms), strict=True):
            log_prob = own.sum(range(-sites[i].fn.event_dim, 0))
            sites[i] = sites[i]._replace(log_prob=as_series(log_prob))
        if damping is not None:
            are_shocks = all(constant_value(loop.graph, v) is not None for v in self.parameters)
            is_centred = jnp.full(loop.length, self._copies_its_sites and not are_shocks)
            narrowing = jnp.where(is_scored, log_precisions, 0)
            progress = Progress(path, narrowing, is_scored, is_centred)
            # It is flipped twice in a reverse loop, since an anchor is in the order of the steps.
            progress = jax.tree.map(as_series, self.in_order_of_xs(progress))
            sites.append(side_output(self.names[0], progress))
        return loop.given(
            args,
            self.in_order_of_xs(series),
            dict(zip(olds, parted(self.members.leaves, last), strict=True)),
            leaves=tuple(leaf for leaf in loop.leaves if leaf not in self.state),
            outputs=loop.outputs._replace(sites=sites),
        )

    def _anchor_and_coordinates(self, context: Context, inputs: Inputs) -> tuple[Anchor, Array]:
        """This run's part of the plan's anchor, and of z, of shape `(m, T, N)`."""
        accelerator, name, length = context.require(Accelerator), self.names[0], self.loop.length
        sizes = [self.state_size] * 2 + [self.latent_size] * 2
        shapes = [(length, size, self.members.number) for size in sizes]
        if name in accelerator.plan.anchors:
            pairs = zip(accelerator.plan.anchors[name], shapes, strict=True)
            anchor = Anchor(*(accelerator.at_this_step(context, *pair, name) for pair in pairs))
        else:
            anchor = Anchor(*map(jnp.zeros, shapes))
        z = [
            accelerator.at_this_step(context, accelerator.coordinates[x], (length, *own.shape), x)
            for x, own in zip(self.names, self.members.latents, strict=True)
        ]
        z_table = self.of_latents(self.in_order_of_xs(z)).swapaxes(0, 1)
        return self._from_the_start(inputs, anchor), z_table

    def _from_the_start(self, inputs: Inputs, anchor: Anchor) -> Anchor:
        """Put the known first state into the anchor, up to each member's first live step."""
        exits, start = self.loop.exits, self.start(inputs)
        # A state that only holds values of the sites keeps the anchor's own first point.
        if self._copies_its_sites and not exits.masks:
            return anchor
        if not exits.skips:
            return anchor._replace(before=jnp.concatenate([start[None], anchor.before[1:]]))

        def is_live(row: Row) -> Array:
            masks: list = self.evaluate(row, self.origin, list(exits.masks.values()))
            shapes = [leaf.old.shape for leaf in self.state]
            own: list = [for_leaf(reduce(jnp.logical_or, masks), shape) for shape in shapes]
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
        """The Gaussian approximation of the chain around the anchor.

        The Hessian of the dependents' negative log density becomes the residuals, and its gradient
        becomes the `slope`.
        """
        densities = [var for var, _ in self.read_values()]
        read = set(ancestry(densities)[1])
        # Only the coordinates of the point that a density reads are differentiated.
        is_read = [var in read for var in [*(x.old for x in self.state), *self.latent_inputs]]
        sizes = [split.size for split in [*self.members.leaves, *self.members.latents]]
        # A chain without a state has one dummy coordinate, before the sites' values.
        columns = np.flatnonzero(np.repeat(is_read, sizes)) + (not self.state)

        def at_step(row: Row, here: Anchor) -> tuple[Array, Array, Array]:
            point = jnp.concatenate([here.before, here.values])
            if not self._copies_its_sites:
                point = self._aimed(row, point, here.after)
            step = self.linearise(row, point)

            def cost(point: Array) -> Array:
                return -sum(x.sum() for x in self.evaluate(row, point, densities))  # type: ignore[attr-defined, return-value]

            slope, hessian = with_slopes(lambda x: take(jax.grad(cost)(x), columns), point, columns)
            is_finite = jnp.isfinite(slope).all(0) & jnp.isfinite(hessian).all((0, 1))
            slope, hessian = jnp.where(is_finite, slope, 0), jnp.where(is_finite, hessian, 0)
            offset = take(shifted(step.point, -point), columns)
            residuals = product(cholesky_rows(hessian), offset)
            return step.transition, residuals, product(slope[None], offset)

        transition, residuals, slope = self.over_steps(inputs, at_step, anchor)
        # The gains do not depend on the first state, so any will do.
        return System(transition, residuals, self.origin[: self.state_size], slope)

    def _aimed(self, row: Row, point: Array, target: Array) -> Array:
        """`point` with values that lead to the anchor's next state, at the parameters of this run.

        Where the sites are shocks, the state that their old values would give moves with the
        parameters, but the state that the data favour does not. One sweep of Gauss-Seidel suffices.
        """
        d, news = self.state_size, [leaf.new for leaf in self.state]
        reached, slopes = with_slopes(
            lambda x: self.of_state(self.evaluate(row, x, news)), point, range(d, len(point))
        )

        def aim(miss: Array, j: Array | int) -> tuple[Array, Array]:
            move = (slopes[:, j] * miss).sum(0) / ((slopes[:, j] ** 2).sum(0) + _RIDGE)
            return miss - slopes[:, j] * move, move

        _, moves = repeat(aim, target - reached, self.latent_size)
        return jnp.concatenate([point[:d], point[d:] + moves])

    def _run(
        self, inputs: Inputs, anchor: Anchor, gains: Gains, z: Array, damping: Array | float | None
    ) -> tuple[Anchor, Array]:
        """The path of the real step on the shocks that `z` stands for, and the last state."""
        offsets = product(gains.spread, z[:, None])[:, 0] + gains.feedback[:, -1]
        if damping is not None:
            # At z = 0 the shocks are one Newton step from the anchor's. Take only part of it.
            newton = applied(gains.feedback, anchor.before.swapaxes(0, 1))
            offsets -= (1 - damping) * (newton - anchor.shocks.swapaxes(0, 1))
        news = [leaf.new for leaf in self.state]
        read = set(ancestry([*news, *(var for form in self.forms for var in form)])[1])

        def step(state: Array, rows: tuple) -> tuple[Array, tuple[Array, Array, Array]]:
            row, shocks = inputs.fixed | rows[0], product(rows[1], state[:, None])[:, 0] + rows[2]
            values = jnp.zeros_like(shocks)
            for _ in range(self.rounds):
                forms = self.evaluate(row, jnp.concatenate([state, values]), self.forms)
                forms = list(map(without_dead, forms))
                pairs = zip(forms, parted(self.members.latents, shocks), strict=True)
                values = self.of_latents(
                    [jnp.where(x.is_scored, x.loc + scaled(x, own), 0) for x, own in pairs]
                )
            new = self.of_state(self.evaluate(row, jnp.concatenate([state, values]), news))
            return new, (state, values, shocks)

        series = {var: values for var, values in inputs.rows.items() if var in read}
        steps = series, jnp.moveaxis(gains.feedback[:, :-1], -2, 0), offsets.swapaxes(0, 1)
        last, stacked = lax.scan(step, self.start(inputs), steps)
        before, values, shocks = stacked
        return Anchor(before, jnp.concatenate([before[1:], last[None]]), values, shocks), last


class _CompactWhitening(Whitening):
    """A padded loop's chain in the long loop of a compacted panel. Both must be the same map.

    So it gathers the padded anchor at the live entries. It needs no `_from_the_start`, since at a
    member's first entry the long loop's step reads the true start in place of the state.
    """

    def __init__(self, padded: Whitening, table: LongTable) -> None:
        super().__init__(table.loop)
        self._padded, self._table = padded, table
        self._copies_its_sites = padded._copies_its_sites
        if (self.state_size, self.latent_size) != (padded.state_size, padded.latent_size):
            raise Refusal(f"one member's share of {quoted(self.names)} has other coordinates")

    def _anchor_and_coordinates(self, context: Context, inputs: Inputs) -> tuple[Anchor, Array]:
        accelerator, padded, table = context.require(Accelerator), self._padded, self._table

        def entries(splits: Sequence[Split], variables: Sequence[Var], path: Array) -> list[Array]:
            parts = parted(splits, jnp.flip(path, -3) if padded.loop.reverse else path)
            return list(map(table.rows, parts, variables))

        given, olds = accelerator.plan.anchors[self.names[0]], [leaf.old for leaf in padded.state]
        states = [self.of_state(entries(padded.members.leaves, olds, x)) for x in given[:2]]
        latents = [entries(padded.members.latents, padded.latent_inputs, x) for x in given[2:]]
        anchor = Anchor(
            *(jnp.broadcast_to(x, (self.loop.length, *x.shape[-2:])) for x in states),
            *map(self.of_latents, latents),
        )
        z = map(table.rows, [accelerator.coordinates[x] for x in self.names], padded.latent_inputs)
        return anchor, self.of_latents(list(z)).swapaxes(0, 1)
