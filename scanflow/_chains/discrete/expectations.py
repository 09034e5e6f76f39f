"""Filtering, pointwise likelihoods and new observations for discrete chains, by forward-backward.

For each entry of a site, the step computes a quantity g(v) that depends on the discrete variables v
of that step, including the previous state (see `terms.py`). The result is the expectation

    sum over v of p(v | evidence) g(v)

    query         g(v)                                  evidence
    "filter"      the indicator of each latent value    the steps up to and including this one
    "past"        the observation's density             all that the program reaches before it
    "others"      the observation's density             all other entries
    "one_step"    a new draw, for one sampled v         all that the program reaches before it
    "others_draw" a new draw, for one sampled v         all other entries

p(v | evidence) is proportional to the product of the forward message, those of the step's own
factors that are evidence and, for a two-sided query, the backward message. See Rabiner, A Tutorial
on Hidden Markov Models and Selected Applications in Speech Recognition (1989).

A loop takes the expectation over its own variables only. It also passes on the log weight of the
evidence that it used, which an enclosing loop needs for the posterior of its own variables. The
whole model runs inside a loop of one step, which handles the variables outside all other loops.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.chain import Chain
from scanflow._chains.discrete import forward
from scanflow._chains.discrete.factors import (
    Factor,
    in_order_of_elimination,
    logsumexp,
    plates_in,
)
from scanflow._chains.discrete.summation import OverTime, Summand, Summation
from scanflow._chains.discrete.tables import STATE, Grid
from scanflow._chains.terms import DRAW, LOG_DENSITY, PROBABILITY
from scanflow._ir.trees import add_up, shape_of
from scanflow._sites.record import LAST_STATE, Site
from scanflow._trace.proxies import key_for
from scanflow._types import Array, Key

# The prefix of the results that hold the evidence's log weight. The plates' axes follow it.
_EVIDENCE = "evidence in plates"
_CHANNELS = (PROBABILITY, LOG_DENSITY, DRAW)


class _Estimate(NamedTuple):
    """The expectations for one site, while the variables are being summed out.

    Every table has the shape `(*variables, T, *inner times, n, *batch)`, where n is the size of a
    result for one entry. In the evidence, n is 1.

    Attributes:
        values: The quantities to average, by the name of the result.
        evidence: The log weights that define the distribution of the remaining variables.
        open_plates: The plates whose members have not yet been counted as evidence for each other.
    """

    values: dict[str, Factor]
    evidence: list[Factor]
    open_plates: frozenset[int]


def with_expectations(
    chain: Chain,
    summation: Summation,
    summands: Mapping[int, Summand],
    sites: list[Site | None],
    last: Array | None,
) -> list[Site | None]:
    """`sites`, with their results for the query averaged over this loop's discrete variables.

    `last` is the value of the final-state site, if later code may read it.
    """
    steps = _Steps(summation, list(summands.values()), last)
    covers = frozenset(summand.site.spec.name for summand in summands.values())
    sites = list(sites)
    for i, summand in summands.items():
        stacked = sites[i]
        if PROBABILITY in summand.site.results and stacked is not None and chain.loop.length:
            estimate = steps.filtered(summand.site) or steps.estimate(summand)
            results = {name: factor.table for name, factor in estimate.values.items()}
            for factor in estimate.evidence:
                name = " ".join([_EVIDENCE, *map(str, sorted(factor.plates))])
                results[name] = results.get(name, 0) + factor.table
            for name, table in results.items():
                table = jnp.broadcast_to(table, (chain.loop.length, *table.shape[1:]))
                results[name] = jnp.moveaxis(table, -summation.rank - 1, -1)
            stacked = stacked._replace(results=chain.in_order_of_xs(results))
            sites[i] = stacked.with_spec(open_plates=estimate.open_plates, covers=covers)
    return sites


class _Steps:
    """The messages and factors of one loop, which the estimates of all its sites share."""

    def __init__(self, summation: Summation, terms: Sequence[Summand], last: Array | None) -> None:
        self._summation, self._terms, self._last = summation, terms, last
        query = summation.context.mode.query
        assert query is not None
        self._kind, self._key, self._is_two_sided = query.kind, query.key, query.is_two_sided

    @cached_property
    def _chain(self) -> OverTime | None:
        summation = self._summation
        if not summation.final_site:
            return None
        return summation.over_time(summation.grid, None, is_whole=True)

    @property
    def _grid(self) -> Grid:
        return self._chain.carries.later_grid if self._chain else self._summation.grid

    @cached_property
    def _factors(self) -> list[Factor]:
        return [self._summation.factor(self._grid, term) for term in self._terms]

    @cached_property
    def _unrelated(self) -> list[Factor]:
        """The factors of the sites that depend on none of this loop's variables."""
        summation = self._summation
        terms = [x for x in self._terms if all(x.site is not y.site for y in summation.terms)]
        return [summation.factor(summation.grid, term) for term in terms]

    @cached_property
    def _outside_chain(self) -> list[Factor]:
        """The factors that do not depend on the state, with the local sites summed out."""
        if self._chain is not None:
            return [*self._unrelated, *self._chain.loose]
        return [*self._unrelated, *self._summation.eliminated(self._summation.grid, None)]

    def _over_steps(self, factor: Factor, inclusive: bool = False) -> Factor:
        """For each step, the sum of a factor over the steps that are evidence."""
        length = self._summation.loop.length
        table = jnp.broadcast_to(factor.table, (length, *factor.table.shape[1:]))
        return factor._replace(table=table.cumsum(0) if inclusive else self._rest(table, [0]))

    def _rest(self, table: Array, axes: Sequence[int]) -> Array:
        """For each position along `axes`, the sum of `table` over the earlier positions.

        For a two-sided query, the sum is over all other positions.
        """
        moved = jnp.moveaxis(table, axes, range(len(axes)))
        flat = moved.reshape(-1, *moved.shape[len(axes) :])
        zero = jnp.zeros_like(flat[:1])
        # Sum from both ends. Subtracting an entry from the total would lose precision, or give NaN.
        rest = jnp.concatenate([zero, flat[:-1].cumsum(0)])
        if self._is_two_sided:
            rest += jnp.concatenate([lax.cumsum(flat[1:], reverse=True), zero])
        return jnp.moveaxis(rest.reshape(moved.shape), range(len(axes)), axes)

    @cached_property
    def _other_steps(self) -> list[Factor]:
        """For each step, the evidence from earlier steps, and if two-sided from later ones too."""
        factors = [self._over_steps(factor) for factor in self._outside_chain]
        if self._chain is None:
            return factors
        plates = self._summation.plates[STATE]
        shares, totals = forward.messages(self._chain.trellis, self._chain.entry)
        in_first_state = np.where(np.arange(shares.shape[-1]), -np.inf, 0)
        start = jnp.broadcast_to(in_first_state, shares[:1].shape)
        before = jnp.moveaxis(jnp.concatenate([start.astype(shares.dtype), shares[:-1]]), -1, 0)
        earlier = jnp.concatenate([jnp.zeros_like(totals[:1]), totals[:-1].cumsum(0)])
        factors += [Factor(before, (STATE,), plates, STATE), Factor(earlier, (), plates, STATE)]
        return factors + (self._later_steps(self._chain) if self._is_two_sided else [])

    def _later_steps(self, chain: OverTime) -> list[Factor]:
        """The backward messages, as a function of each step's previous state and carried sites.

        Their log normalisers are returned as a second factor.
        """
        summation, carries, grid = self._summation, chain.carries, self._grid
        names, plates = (STATE, *summation.carried), summation.plates[STATE]
        sizes = (carries.count, *(len(grid.choices[name][1]) for name in summation.carried))
        factors = summation.in_chain(summation.eliminated(grid, None))
        weights = add_up(factor.over(names) for factor in factors)
        switches = []
        for var in carries.space.switches:
            table, on = grid.tabulate(var)
            switches.append(Factor(summation.on_members(table, var), on, plates, STATE).over(names))
        pairs = np.arange(np.prod(sizes)).reshape(sizes + (1,) * (summation.rank + 1))
        following = carries.space.following.reshape(-1, pairs.size)
        targets = jnp.asarray(following)[forward.as_number(switches), pairs]
        batch_shape = np.broadcast_shapes(np.shape(weights), targets.shape)[len(names) + 1 :]
        batch_shape = np.broadcast_shapes(batch_shape, shape_of(self._last))
        whole = (*sizes, summation.loop.length, *batch_shape)
        rows = [jnp.moveaxis(jnp.broadcast_to(x, whole), len(names), 0) for x in (weights, targets)]

        def step(after: Array, row: list[Array]) -> tuple[Array, tuple[Array, Array]]:
            ahead = jnp.take_along_axis(after, row[1].reshape(-1, *batch_shape), 0)
            paths = (row[0].reshape(ahead.shape) + ahead).reshape(sizes[0], -1, *batch_shape)
            shares, total = forward.normalised(logsumexp(paths, 1), 0)
            return shares, (ahead.reshape(row[0].shape), total)

        end = jnp.zeros((sizes[0], *batch_shape))
        if self._last is not None:
            states = np.arange(sizes[0]).reshape((-1,) + (1,) * len(batch_shape))
            end = jnp.where(states == self._last, end, -jnp.inf)
        _, stacked = lax.scan(step, end, rows, reverse=True)
        ahead, totals = stacked
        later = jnp.concatenate([lax.cumsum(totals[1:], reverse=True), jnp.zeros_like(totals[:1])])
        message = Factor(jnp.moveaxis(ahead, 0, len(names)), names, plates, STATE)
        return [message, Factor(later, (), plates, STATE)]

    def filtered(self, site: Site) -> _Estimate | None:
        """A site's filtered probabilities from the forward pass alone, or None if it needs more.

        This shortcut applies when the site is the loop's only summed-out one, and the state after a
        step determines its value.
        """
        summation, name = self._summation, site.spec.name
        if self._kind != "filter" or LAST_STATE in site.message or summation.carried != [name]:
            return None
        masking = summation.masking(keeps_last=False)
        depends = summation.grid.axes_of(site.live) if site.live is not None else {}
        if depends or len(summation.grid.choices) > 1 or (site.live is not None and not masking):
            return None
        chain = summation.over_time(summation.grid, masking and masking._replace(taken=None))
        values = chain.carries.choice_of_each_state()
        if values is None or (masking and chain.first is None):
            return None
        shares, totals = forward.filtered(chain.trellis, chain.entry, chain.first)
        is_value = values[:, None] == np.arange(len(summation.grid.choices[name][1]))
        if not np.array_equal(is_value, np.eye(len(values))):
            shares = jnp.matmul(shares, is_value.astype(shares.dtype), precision="highest")
        if site.live is not None:
            shares *= summation.padded(summation.grid.tabulate(site.live)[0], 1)[..., None]
        plates = summation.plates[STATE]
        evidence = [Factor(totals, (), plates, name), *self._unrelated]
        evidence = [self._with_entry_axes(self._over_steps(x, inclusive=True), 1) for x in evidence]
        value = Factor(jnp.moveaxis(shares, -1, 1), (), plates, name)
        return _Estimate({PROBABILITY: value}, evidence, plates)

    def _with_entry_axes(self, factor: Factor, count: int) -> Factor:
        """Insert `count` axes of size 1 after time, for the inner times and the result's axis."""
        first = len(factor.variables) + 1
        return factor._replace(table=jnp.expand_dims(factor.table, range(first, first + count)))

    def estimate(self, summand: Summand) -> _Estimate:
        """Gather the evidence for a site's entries, and average its results over each variable."""
        summation, site = self._summation, summand.site
        spec, rank = site.spec, summation.rank
        own_plates = plates_in(site.results[PROBABILITY].shape[:-1], rank)
        open_plates = own_plates if spec.open_plates is None else spec.open_plates
        values, evidence = {}, []
        for name, var in site.results.items():
            if name in _CHANNELS or name.startswith(_EVIDENCE):
                table, variables = self._grid.tabulate(var)
                table = jnp.moveaxis(table, -1, -rank - 1)
                factor = Factor(table, variables, open_plates, spec.name)
                if name in _CHANNELS:
                    values[name] = factor
                else:
                    plates = frozenset(map(int, name.removeprefix(_EVIDENCE).split()))
                    evidence.append(factor._replace(plates=plates))

        # The evidence of the sites in `covers` has already been counted by an inner loop.
        inside = [x.site.spec.name in spec.covers or x is summand for x in self._terms]
        if self._kind == "filter" and not spec.covers:
            known = self._factors
        elif self._is_two_sided:
            known = [f for f, is_inside in zip(self._factors, inside, strict=True) if not is_inside]
        else:
            if self._kind != "filter" and any(x.variables for x in values.values()):
                spec.require_one_past()
            known = self._factors[: inside.index(True)]
        entry_rank = len(site.results[PROBABILITY].shape) - rank
        evidence += [self._with_entry_axes(f, entry_rank) for f in [*known, *self._other_steps]]

        estimate = _Estimate(values, evidence, open_plates)
        for i, name in enumerate(in_order_of_elimination(list(summation.plates), summation.plates)):
            key = None
            if self._key is not None:
                label = f"{spec.name} {len(summation.outer_loops)} {i}"
                key = key_for(self._key, label, summation.outer_loops)
            estimate = self._without(estimate, name, key)
        return estimate

    def _without(self, estimate: _Estimate, name: str, key: Key | None) -> _Estimate:
        """Take the expectation over one variable, and sum it out of the evidence."""
        values, evidence, open_plates = estimate
        all_plates, plates = self._summation.plates, self._summation.plates[name]
        is_read = any(name in factor.variables for factor in values.values())
        if is_read and open_plates - plates and LOG_DENSITY in values:
            # Members that share the variable are evidence for each other.
            own = values[LOG_DENSITY]
            rest = self._rest(own.table, sorted(open_plates - plates))
            evidence = [*evidence, own._replace(table=rest, plates=open_plates & plates)]
        group = [f.within(plates, name, all_plates) for f in evidence if name in f.variables]
        evidence = [factor for factor in evidence if name not in factor.variables]
        if not group:
            return _Estimate(values, evidence, open_plates)
        others = tuple(dict.fromkeys(v for f in group for v in f.variables if v != name))
        weights, total = forward.normalised(add_up(f.over((name, *others)) for f in group), 0)
        evidence.append(Factor(total, others, plates, name))
        if not is_read:
            return _Estimate(values, evidence, open_plates)

        read = (v for factor in values.values() for v in factor.variables)
        names = (name, *dict.fromkeys(v for v in (*others, *read) if v != name))
        weights = Factor(weights, (name, *others), plates, name).over(names)
        tables = {channel: factor.over(names) for channel, factor in values.items()}
        means = {PROBABILITY: (jnp.exp(weights) * tables[PROBABILITY]).sum(0)}
        if LOG_DENSITY in tables:
            mean = logsumexp(weights + tables[LOG_DENSITY], 0)
            means[LOG_DENSITY] = jnp.where((weights > -jnp.inf).any(0), mean, 0)
        if DRAW in tables and key is not None:
            scores = weights + jnp.log(tables[PROBABILITY])  # a draw comes from where it is live
            picks = jnp.argmax(scores + jax.random.gumbel(key, scores.shape), 0, keepdims=True)
            shape = np.broadcast_shapes(tables[DRAW].shape, scores.shape)
            means[DRAW] = jnp.take_along_axis(jnp.broadcast_to(tables[DRAW], shape), picks, 0)[0]
        open_plates &= plates
        values = {k: Factor(x, names[1:], open_plates, values[k].site) for k, x in means.items()}
        return _Estimate(values, evidence, open_plates)
