"""Summing out a loop's discrete sites, by variable elimination and the forward algorithm.

A site is *carried* if the carry depends on it, and *local* otherwise. With s the state before a
step, c the values of the carried sites, and u those of the local ones, `Summation` does this:

1. It finds the K states and the table of transitions `following[s, c]`.
2. It tabulates each site's log density, as a factor of shape `(*variables, T, *batch)`.
3. It sums out the local sites, in all steps at once:
   w[t](s, c) = logsumexp over u of the sum of the factors.
4. It builds a `Trellis`, in which each pair (s, c) is an edge from s to `following[s, c]` with
   the log weight w[t](s, c).
5. It runs the forward algorithm, which gives the log weight of each last state.

The batch axes are the plates, preceded by the axes of any variables that funsor enumerates outside
the loop. The first step is handled separately, because the initial carry is often a state that no
later step can be in.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from scanflow._chains.chain import quoted
from scanflow._chains.discrete import checks, forward
from scanflow._chains.discrete.factors import Factor, eliminate, plates_in, semiring_for
from scanflow._chains.discrete.forward import Trellis
from scanflow._chains.discrete.states import (
    MOST_STATES,
    Search,
    StateSpace,
    TooManyStates,
    TooManySwitches,
)
from scanflow._chains.discrete.tables import STATE, Carries, Grid, element_shape
from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import add_up
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._sites.record import LAST_STATE, Site
from scanflow._trace import given
from scanflow._trace.frame import Context
from scanflow._types import Array, Mask, Shape


class Summand(NamedTuple):
    """What a site adds to the log density in one step, inner loops included."""

    site: Site
    log_density: Var


class Masking(NamedTuple):
    """A mask, independent of the hidden states, of the steps that the chain takes.

    The forward pass leaves the state unchanged at the other steps.
    """

    active: Var
    assumed: dict[Var, np.ndarray]  # the exits' masks in a step that is taken
    taken: int | None = None  # n, if all members are known to take exactly the first n steps


class OverTime(NamedTuple):
    """The chain over all steps. The first step taken is `entry`, and the rest are `trellis`."""

    carries: Carries
    entry: Array  # (*batch, K): the log weight of each state after the first step
    trellis: Trellis
    first: Array | None  # (*batch): which step that is, if not step 0
    has_steps: Mask | None  # whether any step is taken
    loose: list[Factor]  # the factors that depend on neither the state nor a carried site


class Weights(NamedTuple):
    """Log weights, summed over time, each of shape `(last states, *batch)`.

    The first axis has size 1, except for the final-state site when the last state is kept.
    """

    by_site: dict[str, Array]
    last_tables: list[Array]  # each leaf's value in each last state


class Summation:
    """The sum over the discrete sites of one run of a loop.

    Attributes:
        carried: The summed-out sites that the carry depends on.
        plate_shape: Their broadcast shape, which has one element for each member.
        plates: The plate axes of each summed-out site, and of `STATE`.
        rank: The number of batch axes to which every factor is padded.
        states: How many states a step can lead to. `over_time` sets it, for the log.
    """

    def __init__(
        self, context: Context, loop: Loop, args: LoopArgs, grid: Grid, terms: Sequence[Summand]
    ) -> None:
        self.args = args
        self.context, self.loop, self.grid, self.terms = context, loop, grid, terms
        mode = context.mode
        self.semiring, self.plate_rank = semiring_for(mode.query), mode.plate_rank
        self.outer_loops = context.loops_under(mode.enumerator)
        self._steps = [outer.index for outer in self.outer_loops]
        self._varying = grid.graph.descendants(grid.rows)

        upstream = checks.sources_through_time(grid.leaves, grid.leaves)
        shapes = {name: var.shape for name, (var, _) in grid.choices.items()}
        self.carried = [name for name, (var, _) in grid.choices.items() if var in upstream]
        self.plate_shape: Shape = np.broadcast_shapes(*(shapes[name] for name in self.carried))
        shapes[STATE] = self.plate_shape
        self.plates = {name: plates_in(shape, self.plate_rank) for name, shape in shapes.items()}
        ranks = (len(term.log_density.shape) for term in terms)
        self.rank = max(len(self.plate_shape), self.plate_rank * bool(mode.query), *ranks)
        self.states = 0

    @cached_property
    def final_site(self) -> str | None:
        """The name of the final-state site, or None if the carry depends on no summed-out site.

        It prefers a site that a dependent site reads, since `TraceEnum_ELBO` drops one that nothing
        reads.
        """
        dependents = [term.log_density for term in self.terms if not term.site.spec.is_summed_out]
        sources = ancestry(dependents)[1]
        read = (name for name in self.carried if self.grid.choices[name][0] in sources)
        return next(read, self.carried[0] if self.carried else None)

    def masking(self, keeps_last: bool) -> Masking | None:
        """The loop's exits as a mask of whole steps, or None if they cannot be treated so.

        With such a mask, all the steps taken can share one transition matrix. Without it, exits are
        part of the state's update, and the transitions differ at every step.

        An exit after the chain's sites does not change the density of its own step, only the last
        state. So it need not prevent masking unless `keeps_last`.
        """
        masks, depths = self.loop.exits.masks, {term.site.spec.depth for term in self.terms}
        end = max(masks, default=0)
        if not masks:
            return None
        depth = min(depths, default=end)
        is_skipped_later = max(self.loop.exits.skips, default=-1) >= depth
        if not self.grid.hidden.isdisjoint(masks.values()):
            reason = "the hidden states decide an exit"
        elif len(depths) > 1 or depth not in masks or (depth < end and is_skipped_later):
            reason = "an exit stands among or after the hidden state's sites"
        elif element_shape(masks[end].shape, self._switch_shape) is None:
            reason = "the exits differ among elements that share a hidden state"
        else:
            return None if depth < end and keeps_last else self._masking_by(masks[depth])
        self.context.log.declined["leave whole steps out of the sum over states"] = reason
        return None

    def _masking_by(self, mask: Var) -> Masking:
        assumed = {var: np.ones(var.shape, bool) for var in self.loop.exits.masks.values()}
        active = self.args.series.get(mask)
        if not isinstance(active, np.ndarray):
            return Masking(mask, assumed)
        active = active[::-1] if self.loop.reverse else active
        count = int(active.reshape(len(active), -1).all(1).sum())
        is_prefix = count and active[:count].all() and not active[count:].any()
        return Masking(mask, assumed, count if is_prefix else None)

    def weights(self, grid: Grid, keeps_last: bool) -> Weights:
        """Compute the sum. With `keeps_last`, the result has one weight for each last state."""
        if self.final_site is None:
            return Weights(self._totals(self.eliminated(grid, None)), [])
        chain = self.over_time(grid, self.masking(keeps_last))
        key, leaves_start = self.semiring.new_key(self._steps), chain.carries.leaves_start
        can_run_backwards = leaves_start and forward.can_run_backwards(chain.trellis, self.semiring)
        if can_run_backwards and not keeps_last:
            # The backward message does not depend on the initial state, so it is computed only
            # once when this function is mapped over the values of an enumerated initial state.
            paths = chain.entry + forward.backward(chain.trellis)
            weights = self.semiring(paths, -1, None)[..., None]
            unmoved = np.zeros(1)
        else:
            total, shares = forward.forward(chain.trellis, chain.entry, self.semiring, key)
            weights = total[..., None] + jnp.maximum(shares, forward.IMPOSSIBLE)
            if leaves_start:
                widths = [(0, 0)] * (weights.ndim - 1) + [(1, 0)]
                weights = jnp.pad(weights, widths, constant_values=forward.IMPOSSIBLE)
            unmoved = np.where(np.arange(weights.shape[-1]) == 0, 0, forward.IMPOSSIBLE)
        if chain.has_steps is not None:
            weights = jnp.where(chain.has_steps[..., None], weights, unmoved.astype(weights.dtype))
        if not keeps_last:
            weights = self.semiring(weights, -1, self.semiring.new_key(self._steps))[..., None]
        by_site = self._totals(chain.loose) | {self.final_site: jnp.moveaxis(weights, -1, 0)}
        return Weights(by_site, chain.carries.last_tables)

    def _totals(self, factors: Sequence[Factor]) -> dict[str, Array]:
        """Sum factors without variables over time. A single row counts once for every step."""
        totals = {
            f.site: f.table.sum(0)[None] * (self.loop.length // len(f.table)) for f in factors
        }
        for name, total in totals.items():
            checks.check_outer_variables(
                name, total.shape[1:], self.plates[name], self.context.mode
            )
        return totals

    def over_time(self, grid: Grid, masking: Masking | None, is_whole: bool = False) -> OverTime:
        """Find the states, and build the first step's weights and the trellis of the later steps.

        With `is_whole`, the initial state is one of the trellis's states even if no step leads to
        it.
        """
        space = self._find_states(grid, masking.assumed if masking else {})
        if masking and space.varies_in_time:  # the tables of states must follow the exits too
            masking, space = None, self._find_states(grid, {})
        self.states = len(np.unique(space.following))
        carries = Carries(
            grid, space, self.carried, self._switch_shape, masking and masking.assumed, is_whole
        )
        later, opening = carries.later_grid, carries.first_grid
        factors = self.eliminated(later, masking)
        loose = [factor for factor in factors if not factor.variables]
        trellis = self._trellis(later, carries, factors, masking, None)

        first = has_steps = None
        if masking and masking.taken is None:
            active = self.on_members(grid.tabulate(masking.active)[0], masking.active)
            active = jnp.broadcast_to(active, (self.loop.length, *active.shape[1:]))
            first, has_steps = jnp.argmax(active, 0), active.any(0)
            trellis = trellis._replace(active=forward.without_step(active, first))
        else:
            trellis = trellis.after_first_step(masking.taken if masking else None)
        factors = factors if opening is later else self.eliminated(opening, masking)
        start = self._trellis(opening, carries, factors, masking, 0 if first is None else first)
        entry = forward.enter(start, self.semiring, self.semiring.new_key(self._steps))
        return OverTime(carries, entry, trellis, first, has_steps, loose)

    def on_members(self, table: Array, var: Var) -> Array:
        """Reshape a table of `var`, which has one value for each member, to a factor's batch."""
        shape = element_shape(var.shape, self._switch_shape) or ()
        leading = table.ndim - len(var.shape)
        return self.padded(table.reshape(*table.shape[:leading], *shape), leading)

    def _find_states(self, grid: Grid, assumed: dict[Var, np.ndarray]) -> StateSpace:
        """Run the search for states, and turn its failures into errors for the user."""
        primitive = self.context.primitive
        if any(self.plates[name] != self.plates[STATE] for name in self.carried):
            raise ValueError(
                f"{primitive}: the summed-out sites that the carry depends on must be in the same "
                f"plates, but {quoted(self.carried)} are not. Give independent states a loop each."
            )
        choices = dict(grid.choices[name] for name in self.carried)
        size = math.prod(map(len, choices.values()))
        if size > MOST_STATES:
            raise checks.too_large(primitive, f"the state ({quoted(self.carried)})", size)

        def is_one_per_element(var: Var) -> bool:
            return element_shape(var.shape, self._switch_shape) is not None

        search = Search(grid, choices, self._varying, assumed, is_one_per_element)
        try:
            return search.run()
        except TooManySwitches:
            raise checks.too_many_switches(primitive, self.carried) from None
        except TooManyStates as error:
            found, elements = error.values_per_leaf, math.prod(self.plate_shape)
            raise checks.too_many_states(
                primitive, grid.graph, grid.leaves, found, choices, elements
            ) from None

    @cached_property
    def _switch_shape(self) -> Shape:
        """The axes along which chains run side by side: plates, and outer variables."""
        shapes = [term.log_density.shape for term in self.terms]
        outer = [shape[: max(len(shape) - self.plate_rank, 0)] for shape in shapes]
        padded = [shape + (1,) * self.plate_rank for shape in outer if shape]
        return np.broadcast_shapes(self.plate_shape, *padded)

    def padded(self, table: Array, leading: int) -> Array:
        """Insert axes of size 1 after the first `leading` axes, to give `rank` batch axes."""
        return jnp.expand_dims(table, range(leading, leading + self.rank - (table.ndim - leading)))

    def eliminated(self, grid: Grid, masking: Masking | None) -> list[Factor]:
        """The factors of all steps, after the local sites have been summed out."""
        factors = [f for term in self.terms for f in self._factors(grid, term, masking)]
        local = [name for name in grid.choices if name not in self.carried]
        return eliminate(factors, local, self.plates, self.semiring, self._steps)

    def factor(self, grid: Grid, term: Summand) -> Factor:
        name, density = term.site.spec.name, term.log_density
        joint = math.prod(grid.axes_of(density).values())
        size = joint * density.size * (self.loop.length if grid.varies(density) else 1)
        if size > checks.MOST_TABLE_ENTRIES:
            what = f"the table of site '{name}' over its steps and {joint} states"
            raise checks.too_large(self.context.primitive, what, size, checks.MOST_TABLE_ENTRIES)
        table, variables = grid.tabulate(density)
        plates = plates_in(density.shape, self.plate_rank)
        return Factor(self.padded(table, len(variables) + 1), variables, plates, name)

    def _factors(self, grid: Grid, term: Summand, masking: Masking | None) -> list[Factor]:
        """A term's factor and, for a summed-out site under a query, that of its dummy log-weights.

        The dummy log-weights are masked where the site is dead, so their gradient is zero there.
        """
        site, name = term.site, term.site.spec.name
        # If a term varies in time only through the exits' masks, tabulate it once with those masks
        # true. The forward pass skips the other steps anyway.
        taken = grid.assuming(masking.assumed) if masking else grid
        reads_state = not taken.axes_of(term.log_density).keys().isdisjoint([STATE, *self.carried])
        is_steady = reads_state and not taken.varies(term.log_density)
        factors = [self.factor(taken if is_steady else grid, term)]
        query = self.context.mode.query
        if query and site.spec.is_summed_out and LAST_STATE not in site.message:
            var, values = grid.choices[name]
            shape = (self.loop.length, *var.shape, len(values))
            dummy = given.step_value(query.dummy_weights[name], shape, self.outer_loops, name).value
            dummy = jnp.moveaxis(dummy[::-1] if self.loop.reverse else dummy, -1, 0)
            factor = Factor(self.padded(dummy, 2), (name,), self.plates[name], name)
            if site.live is not None:
                live, on = grid.tabulate(site.live)
                mask = Factor(self.padded(live, len(on) + 1), on, factors[0].plates, name)
                both = tuple(dict.fromkeys((*on, name)))
                factor = factor._replace(table=factor.over(both) * mask.over(both), variables=both)
            factors.append(factor)
        return factors

    def _trellis(
        self,
        grid: Grid,
        carries: Carries,
        factors: Sequence[Factor],
        masking: Masking | None,
        step: Array | int | None,
    ) -> Trellis:
        """Place the factors on the edges between states.

        If `step` is None, the trellis covers all steps. Otherwise it covers only that step, and has
        only the edges that leave the initial state.

        A factor that is equal on all the edges into a state goes to `arrival`. Any other goes to
        `fixed` if it is constant in time, and otherwise to `varying`. An edge that the switches
        rule out at a step has the weight -inf there.
        """
        following = carries.following(from_start=step is not None)
        sources, choices, is_edge = _incoming_edges(following, carries.count)
        sizes = [len(grid.choices[name][1]) for name in self.carried]
        indices = dict(zip(self.carried, np.unravel_index(choices, sizes), strict=True))
        indices[STATE] = sources
        length = self.loop.length if step is None else 1

        def on_edges(table: Array, variables: Sequence[str], edges: slice = slice(None)) -> Array:
            table = table if step is None else forward.at_step(table, step, len(variables))
            index = [indices[name][:, edges] for name in variables]
            if len(index) == 1 and np.array_equal(index[0], np.arange(len(table))[:, None]):
                return jnp.moveaxis(table, 0, -1)[..., None]
            table = table[tuple(index)] if index else table[None, None]
            return jnp.moveaxis(table, (0, 1), (-2, -1))

        dtype, ones = jnp.result_type(float), (1,) * self.rank
        fixed = jnp.asarray(np.where(is_edge, 0, -np.inf), dtype).reshape(*ones, *is_edge.shape)
        arrival, varying = jnp.zeros((length, *ones, len(sources)), dtype), []
        for factor in self.in_chain(factors):
            if all((indices[name] == indices[name][:, :1]).all() for name in factor.variables):
                arrival += on_edges(factor.table, factor.variables, slice(1))[..., 0]
            elif factor.table.shape[len(factor.variables)] == 1:
                fixed += on_edges(factor.table, factor.variables)[0]
            else:
                varying.append(on_edges(factor.table, factor.variables))
        if carries.space.switches:
            taken = grid.assuming(masking.assumed) if masking else grid
            tables = [taken.tabulate(var) for var in carries.space.switches]
            pairs = zip(tables, carries.space.switches, strict=True)
            bits = [on_edges(self.on_members(table, var), on) for (table, on), var in pairs]
            leads = following[:, sources, choices] == np.arange(len(sources))[:, None]
            states, edges = np.ogrid[: len(sources), : sources.shape[1]]
            is_open = jnp.asarray(leads)[forward.as_number(bits), states, edges]
            closed = jnp.where(is_open, 0, -jnp.inf).astype(dtype)
            varying.append(jnp.broadcast_to(closed, (length, *closed.shape[1:])))
        return Trellis(sources, fixed, add_up(varying) if varying else None, arrival)

    def in_chain(self, factors: Sequence[Factor]) -> list[Factor]:
        """The factors that have variables, each summed over the plates that the state is not in."""
        plates, mode = self.plates[STATE], self.context.mode
        factors = [factor for factor in factors if factor.variables]
        for factor in factors:
            batch_shape = factor.table.shape[factor.table.ndim - self.rank :]
            checks.check_outer_variables(factor.site, batch_shape, plates, mode)
        return [factor.within(plates, self.carried[0], self.plates) for factor in factors]

    def from_start(self, value: Array) -> Grid:
        """The grid of a chain whose enumerated first state has this value."""
        firsts = {var: jnp.full(var.shape, value, var.dtype) for var in self.loop.starts}
        return self.grid.assuming(firsts)


def _incoming_edges(following: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Invert the table of transitions, to list the edges into each of `count` states.

    Returns:
        Three arrays of shape `(count, edges)`, padded to the most edges that any state has: each
        edge's source state, its choice, and whether it is a real edge rather than padding.
    """
    _, origins, choices = following.shape
    pairs = np.arange(origins * choices).reshape(origins, choices)
    targets, pairs = np.divmod(np.unique(following * pairs.size + pairs), pairs.size)
    sizes = np.bincount(targets, minlength=count)
    is_edge = np.arange(sizes.max()) < sizes[:, None]
    # Padding repeats a state's first edge, so a factor that is equal on the real edges stays equal.
    first = np.minimum(np.cumsum(sizes) - sizes, len(pairs) - 1)[:, None]
    padded = pairs[np.where(is_edge, first + np.arange(sizes.max()), first)]
    return padded // choices, padded % choices, is_edge
