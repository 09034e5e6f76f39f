"""Summing a loop's discrete sites out, down to the state after its last step.

That state goes on to whatever surrounds the loop as one ordinary enumerated site, whose density
is the weight of all the paths that end in it. The surroundings are funsor, or an outer loop.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers

from scanflow._compat import numpyro_internals
from scanflow._discrete import checks
from scanflow._discrete.chain import Chain, forward
from scanflow._discrete.factors import Factor, Reducer, eliminate, plates_in
from scanflow._discrete.states import MOST_STATES, Search, StateSpace, TooManyStates
from scanflow._discrete.tables import STATE, Carries, Grid, element_shape, select_state
from scanflow._regions import enumeration, given
from scanflow._regions.frame import Context, Frame, StandIn, real_handlers
from scanflow._sites.layers import Total
from scanflow._sites.record import LAST_STATE, Site
from scanflow._staging.graph import Var

# Funsor's gradients are NaN at minus infinity.
IMPOSSIBLE = -1e30


class Term(NamedTuple):
    """What a site adds to the log density in one step, dead entries and inner loops included."""

    site: Site
    log_density: Var


class Summed(NamedTuple):
    sites: dict[str, Site]  # in place of the summed-out ones
    carry: list[Any]  # the state's leaves after the last step; None where they have no value
    states: int = 0


class Summation:
    def __init__(
        self, context: Context, grid: Grid, terms: Sequence[Term], varying: set[Var]
    ) -> None:
        self._context, self._grid, self._terms, self._varying = context, grid, terms, varying
        self._enum: Any = enumeration.enum_handler()
        self._reducer: Reducer = getattr(self._enum, "reducer", Reducer())
        self._plate_rank = enumeration.plate_rank(self._enum)
        self._outer_loops: list[Frame] = next(
            (h.loops for h in context.handlers if isinstance(h, StandIn) and h.real is self._enum),
            [],
        )
        self._steps = [loop.index for loop in self._outer_loops]
        self._sites = {term.site.info.name: term.site for term in terms}

        upstream = checks.sources_through_time(grid.leaves, grid.leaves)
        self._carried = [name for name, (var, _) in grid.choices.items() if var in upstream]
        self._plates = {
            n: plates_in(var.shape, self._plate_rank) for n, (var, _) in grid.choices.items()
        }
        self._plate_shape = jnp.broadcast_shapes(
            (), *(grid.choices[n][0].shape for n in self._carried)
        )
        self._plates[STATE] = plates_in(self._plate_shape, self._plate_rank)
        self._rank = max(len(self._plate_shape), *(len(term.log_density.shape) for term in terms))

    def run(self) -> Summed:
        grid = self._grid
        readers = [term.log_density for term in self._terms] + [leaf.new for leaf in grid.leaves]
        for name, (var, _) in grid.choices.items():
            checks.check_independent(grid.graph, name, var, grid.leaves, readers)
        if not self._context.length:
            return Summed(
                {n: self._hand_over(n, None)[0] for n in grid.choices},
                [x.init for x in grid.leaves],
            )
        carries, last_tables = self._find_states() if self._carried else (None, [])

        factors = [factor for term in self._terms for factor in self._factors(term)]
        local = [name for name in grid.choices if name not in self._carried]
        factors = eliminate(factors, local, self._plates, self._reducer, self._steps)
        weights = {f.site: self._over_time(f.table)[None] for f in factors if not f.variables}
        for name, weight in weights.items():
            self._check_outer_variables(name, weight.shape[1:], self._plates[name])
        host = None
        if carries is not None:
            host = self._host()
            weights[host] = self._last_state_weights(carries, [f for f in factors if f.variables])
        handed = {name: self._hand_over(name, weights.get(name)) for name in grid.choices}

        carry, states = [], 0
        if host is not None and carries is not None:
            states = len(np.unique(carries.space.following))
            batch_shape = _trimmed(weights[host].shape[1:], len(self._plate_shape))
            carry = [
                select_state(x, handed[host][1], batch_shape, self._plate_shape)
                for x in last_tables
            ]
        return Summed({name: site for name, (site, _) in handed.items()}, carry, states)

    def _host(self) -> str:
        """The site to stand for the last state. `TraceEnum_ELBO` drops one that nothing reads."""
        graph, choices = self._grid.graph, self._grid.choices
        readers = [term.log_density for term in self._terms if not term.site.info.is_summed_out]
        read = (
            n for n in self._carried if not graph.descendants([choices[n][0]]).isdisjoint(readers)
        )
        return next(read, self._carried[0])

    def _find_states(self) -> tuple[Carries, list[Any]]:
        grid, primitive = self._grid, self._context.primitive
        if any(self._plates[name] != self._plates[STATE] for name in self._carried):
            raise ValueError(
                f"{primitive}: the summed-out sites that the carry depends on must be in the same "
                f"plates, but {checks.quoted(self._carried)} are not. Give independent chains a "
                "loop each."
            )
        choices = dict(grid.choices[name] for name in self._carried)
        size = math.prod(map(len, choices.values()))
        if size > MOST_STATES:
            raise checks.too_large(primitive, f"the state ({checks.quoted(self._carried)})", size)

        def is_one_per_element(var: Var) -> bool:
            return element_shape(var.shape, self._switch_shape) is not None

        try:
            space = Search(
                grid.graph, grid.leaves, choices, self._varying, is_one_per_element
            ).run()
        except TooManyStates as error:
            elements = math.prod(self._plate_shape)
            found = error.values_per_leaf
            raise checks.too_many_states(
                primitive, grid.graph, grid.leaves, found, choices, elements
            ) from None
        carries = Carries(grid, space, self._carried, self._switch_shape)
        grid.tables_vary = space.varies_in_time
        if grid.tables_vary:
            grid.tables, last = carries.varying_tables()
        else:
            grid.tables = last = carries.constant_tables()
        return carries, last

    @property
    def _switch_shape(self) -> tuple[int, ...]:
        """The axes along which chains run side by side: plates, and outer variables."""
        shapes = [term.log_density.shape for term in self._terms]
        outer = [shape[: max(len(shape) - self._plate_rank, 0)] for shape in shapes]
        padded = [shape + (1,) * self._plate_rank for shape in outer if shape]
        return jnp.broadcast_shapes(self._plate_shape, *padded)

    def _padded(self, table: Any, leading: int) -> Any:
        return jnp.expand_dims(table, range(leading, leading + self._rank - (table.ndim - leading)))

    def _factors(self, term: Term) -> list[Factor]:
        site, name, grid = term.site, term.site.info.name, self._grid
        plates = plates_in(term.log_density.shape, self._plate_rank)
        self._check_size(name, term.log_density)
        table, variables, _ = grid.tabulate(term.log_density)
        factors = [Factor(self._padded(table, len(variables) + 1), variables, plates, name)]
        tilts = getattr(self._enum, "tilts", {})
        if site.info.is_summed_out and name in tilts and LAST_STATE not in site.message:
            var, values = grid.choices[name]
            shape = (self._context.length, *var.shape, len(values))
            tilt = given.step_value(tilts[name], shape, self._outer_loops, name).value
            tilt = jnp.moveaxis(tilt[::-1] if self._context.reverse else tilt, -1, 0)
            factor = Factor(self._padded(tilt, 2), (name,), self._plates[name], name)
            if site.live is not None:
                live, on, _ = grid.tabulate(site.live)
                mask = Factor(self._padded(live, len(on) + 1), on, plates, name)
                both = tuple(dict.fromkeys((*on, name)))
                factor = factor._replace(table=factor.over(both) * mask.over(both), variables=both)
            factors.append(factor)
        return factors

    def _check_size(self, name: str, target: Var) -> None:
        grid = self._grid
        sizes = [
            len(values)
            for var, values in grid.choices.values()
            if target in grid.graph.descendants([var])
        ]
        if target in grid.graph.descendants(leaf.old for leaf in grid.leaves):
            sizes.append(grid.tables[0].shape[grid.tables_vary])
        steps = self._context.length or 1 if target in self._varying or grid.tables_vary else 1
        size = math.prod(sizes) * target.size * steps
        if size > checks.MOST_TABLE_ENTRIES:
            what = f"the table of site '{name}' over its steps and {math.prod(sizes)} states"
            raise checks.too_large(self._context.primitive, what, size, checks.MOST_TABLE_ENTRIES)

    def _over_time(self, table: Any) -> Any:
        return table.sum(0) * ((self._context.length or 1) // len(table))

    def _last_state_weights(self, carries: Carries, factors: Sequence[Factor]) -> Any:
        host = self._carried[0]
        for factor in factors:
            self._check_outer_variables(
                factor.site,
                factor.table.shape[-self._rank :] if self._rank else (),
                self._plates[STATE],
            )
        factors = [factor.within(self._plates[STATE], host, self._plates) for factor in factors]
        chain = self._chain(carries, factors)
        leaves_start = not (carries.space.following == 0).any()
        total, shares = forward(
            chain, leaves_start, self._reducer, self._reducer.new_key(self._steps)
        )
        return jnp.moveaxis(total[..., None] + jnp.maximum(shares, IMPOSSIBLE), -1, 0)

    def _chain(self, carries: Carries, factors: Sequence[Factor]) -> Chain:
        space, length = carries.space, self._context.length or 0
        sources, choices, is_edge = _incoming_edges(space)
        sizes = [len(self._grid.choices[name][1]) for name in self._carried]
        indices = dict(zip(self._carried, np.unravel_index(choices, sizes), strict=True)) | {
            STATE: sources
        }

        def on_edges(table: Any, variables: Sequence[str], edges: Any = slice(None)) -> Any:
            index = [indices[name][:, edges] for name in variables]
            return jnp.moveaxis(
                table[tuple(index)] if index else table[None, None], (0, 1), (-2, -1)
            )

        dtype, ones = jnp.result_type(float), (1,) * self._rank
        fixed = jnp.where(is_edge, 0, -jnp.inf).astype(dtype).reshape(*ones, *is_edge.shape)
        arrival, varying = jnp.zeros((length, *ones, len(sources)), dtype), []
        for factor in factors:
            if all((indices[name] == indices[name][:, :1]).all() for name in factor.variables):
                arrival += on_edges(factor.table, factor.variables, slice(1))[..., 0]
            elif factor.table.shape[len(factor.variables)] == 1:
                fixed += on_edges(factor.table, factor.variables)[0]
            else:
                varying.append(on_edges(factor.table, factor.variables))
        if space.switches:
            tables = [self._grid.tabulate(var) for var in space.switches]
            on = [
                jnp.moveaxis(on_edges(table, names), (-2, -1), (0, 1)) for table, names, _ in tables
            ]
            setting = self._padded(carries.setting(on, 3), 3)
            leads = space.following[:, sources, choices] == np.arange(len(sources))[:, None]
            states, edges = np.ogrid[: len(sources), : sources.shape[1]]
            taken = jnp.asarray(leads)[jnp.moveaxis(setting, (0, 1), (-2, -1)), states, edges]
            closed = jnp.where(taken, 0, -jnp.inf).astype(dtype)
            varying.append(jnp.broadcast_to(closed, (length, *closed.shape[1:])))
        return Chain(sources, fixed, sum(varying) if varying else None, arrival)

    def _check_outer_variables(self, site: str, batch_shape: tuple, plates: frozenset[int]) -> None:
        """A plate is multiplied out here, so no variable from outside may be enumerated in it."""
        traces = [h.trace for h in real_handlers() if isinstance(h, handlers.trace)]
        for dim in range(-len(batch_shape), -self._plate_rank):
            name = enumeration.axis_name(self._enum, dim) if batch_shape[dim] > 1 else None
            for outer in (trace[name] for trace in traces if name in trace):
                own = {frame.dim for frame in outer["cond_indep_stack"] if frame.size > 1}
                if own - plates:
                    raise ValueError(
                        f"site '{site}' ties the elements of the enumerated '{name}' to a state "
                        "that they all share, so they cannot be summed one by one. Put both in "
                        "the same plates, or sample the discrete sites with DiscreteHMCGibbs."
                    )

    def _hand_over(self, name: str, weights: Any) -> tuple[Site, Any]:
        """The site `name` as the surroundings see it, and its value: an index into `weights`."""
        shape = self._grid.choices[name][0].shape
        weights = jnp.zeros(1) if weights is None else weights
        weights = weights.reshape(len(weights), *_trimmed(weights.shape[1:], len(shape)))
        values = np.arange(len(weights))
        site = self._sites[name]
        if self._outer_loops:
            value = self._outer_loops[-1].choose(name, values, shape)
        elif len(values) > 1:
            fn = dist.DiscreteUniform(0, len(values) - 1)
            request = {**site.message, "fn": fn, "value": None, "infer": {"enumerate": "parallel"}}
            self._enum.process_message(request)
            value = request["value"]
        else:
            value = jnp.zeros((), int)
        index = np.indices(weights.shape[1:], sparse=True)
        log_prob = weights.at[(value, *index)].get(mode="fill", fill_value=IMPOSSIBLE)
        log_prob = jnp.broadcast_to(log_prob, jnp.broadcast_shapes(log_prob.shape, shape))
        scale = site.scale if numpyro_internals.is_in_enum_elbo() else None
        support = dist.constraints.integer_interval(0, len(values) - 1)
        message = {**site.message, LAST_STATE: True}
        handed = Site(
            site.info, message, value, None, Total(log_prob, ()), log_prob, support, scale, value
        )
        is_summed_out = bool(self._outer_loops)
        info = {
            "time_rank": 0,
            "enumerated_rank": 0,
            "choices": values,
            "is_summed_out": is_summed_out,
        }
        return handed.with_info(**info), value


def _trimmed(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return _trimmed(shape[1:], rank) if len(shape) > rank and shape[0] == 1 else shape


def _incoming_edges(space: StateSpace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each state, the states and choices that can lead to it, padded to one length."""
    _, count, choices = space.following.shape
    pairs = np.arange(count * choices).reshape(count, choices)
    targets, pairs = np.divmod(np.unique(space.following * pairs.size + pairs), pairs.size)
    sizes = np.bincount(targets, minlength=count)
    is_edge = np.arange(sizes.max()) < sizes[:, None]
    # Padding repeats a state's first edge, so that it does not hide what all its edges share.
    first = np.minimum(np.cumsum(sizes) - sizes, len(pairs) - 1)[:, None]
    padded = pairs[np.where(is_edge, first + np.arange(sizes.max()), first)]
    return padded // choices, padded % choices, is_edge
