"""A chain of enumerated sites, which is summed out."""

import math
from dataclasses import replace
from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np

from scanflow._ir.analysis import value_inputs
from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import leaves_of
from scanflow._loop import Loop
from scanflow._marginal.chain import Chain, LongTable, Packer, Stacks, quoted
from scanflow._marginal.discrete import checks, starts
from scanflow._marginal.discrete.expectations import with_expectations
from scanflow._marginal.discrete.hand_over import HandOver, read_state
from scanflow._marginal.discrete.summation import Summand, Summation
from scanflow._marginal.discrete.tables import Grid
from scanflow._marginal.terms import PROBABILITY, wants_expectations
from scanflow._sites import supports
from scanflow._sites.publish import with_dead_entries
from scanflow._sites.record import LAST_STATE, Site
from scanflow._strategies.run import Results
from scanflow._tracing.frame import Context, Retrace, no_value, real_handler
from scanflow._tuning import tuning
from scanflow._types import Array, Shaped


class DiscreteChain(Chain):
    _states = 0

    @classmethod
    def find(cls, context: Context, loop: Loop) -> Self | None:
        summed = {site.info.name for site in loop.outputs.sites if site.info.is_summed_out}
        chain = cls(context, loop, [name for name in loop.cuts if name in summed])
        if loop.starts and not {leaf.old for leaf in chain.state}.issuperset(loop.starts.leaves):
            context.disproved.add(starts.ASSUMPTION)
            raise Retrace
        if chain.names:
            chain._check_unread_states()
            chain._check()
        return chain if chain.names or wants_expectations(context.mode) else None

    def describe(self) -> str:
        states = f" over {self._states} states ({', '.join(x.path for x in self.state)})"
        return f"{quoted(self.names)} summed out{states * bool(self._states)}" * bool(self.names)

    def packer(self) -> Packer | None:
        """Starting afresh makes the transitions differ by step, which few states can afford."""
        loop, disproved = self.loop, self.context.outermost.disproved
        cuts = (loop.cuts[name].choices for name in self.names)
        size = math.prod(len(choices) for choices in cuts if choices is not None)
        is_read = any(read_state(name) in disproved for name in self.names)
        if is_read or size > tuning().most_states_without_matmul:
            return None
        return partial(_in_table, self.names)

    def totals(self, results: Results) -> dict[str, Array]:
        summands = self._summands()
        summation = self._summation(results, summands)
        weights = summation.weights(summation.grid, keeps_last=False).by_site
        names = (summand.site.info.name for summand in summands.values())
        return {name: weights[name].sum() if name in weights else jnp.zeros(()) for name in names}

    def _summation(self, results: Results, summands: dict[int, Summand]) -> Summation:
        loop = self.loop
        choices = {name: (loop.cuts[name].value, loop.cuts[name].choices) for name in self.names}
        grid = Grid(loop.graph, *self.inputs(results), choices, self.state)  # type: ignore[arg-type]
        return Summation(self.context, loop, grid, list(summands.values()), results.concrete)

    def _check_unread_states(self) -> None:
        """An inner loop assumes that nothing reads its last state, until that proves false."""
        loop = self.loop
        densities = [term.whole for term in loop.terms if term is not None]
        read = set(ancestry([*densities, *(leaf.new for leaf in loop.leaves)])[1])
        for site in loop.outputs.sites:
            if site.message.get(LAST_STATE) == "unread" and loop.cuts[site.info.name].value in read:
                self.context.outermost.disproved.add(read_state(site.info.name))
                raise Retrace

    def _check(self) -> None:
        outputs = self.loop.outputs
        if self.depends(outputs.returns):
            raise ValueError(
                f"sf.return_if inside {self.context.primitive} depends on the summed-out "
                f"{quoted(self.names)}. Leave the loop with sf.break_if, and return after it, on "
                "the final carry."
            )
        values = {name: self.loop.cuts[name].value for name in self.names}
        roots = {*values.values(), *(leaf.old for leaf in self.state)}
        for site in outputs.sites:
            if site.info.is_latent and site.support and not site.support.is_discrete:
                _, sources = ancestry(leaves_of(site.support, Var), (), value_inputs)
                if not roots.isdisjoint(sources):
                    raise supports.depends_on_sum(site.info.name)
        summands = self._summands()
        checks.check_independent(self.loop.graph, values, self.state, summands.values())
        if self.context.mode.callers.is_enum_elbo:
            checks.check_one_scale([summand.site for summand in summands.values()])

    def _summands(self, all_sites: bool = False) -> dict[int, Summand]:
        """The terms of the sum, by their sites' places."""
        summands, trace = {}, self.context.mode.summing_trace
        for i, (site, term) in enumerate(
            zip(self.loop.outputs.sites, self.loop.terms, strict=True)
        ):
            # A site that is blocked from the trace that sums is no part of the sum.
            seen = list(map(real_handler, site.info.observers))
            if term is None or (trace is not None and trace not in seen):
                continue
            if all_sites or site.info.is_summed_out or self.depends(term.whole):
                # Unless the states decide what is dead, its pseudo-prior can stay with its site.
                is_whole = all_sites or site.info.is_summed_out or self.depends(site.live)
                summands[i] = Summand(site, term.whole if is_whole else term.live_part)
        return summands

    def detach(self, loop: Loop) -> Loop:
        # The answers so far are functions of the states, which `finish` tabulates.
        sites = [
            x._replace(answers={}) if PROBABILITY in x.answers else x for x in loop.outputs.sites
        ]
        return super().detach(replace(loop, outputs=loop.outputs._replace(sites=sites)))

    def absent(self, what: str, like: Shaped, is_last: bool = False) -> Array:
        what = f"{what} of {self.context.primitive}"
        return no_value(what, quoted(self.names), like)  # type: ignore[return-value]

    def finish(self, results: Results, stacks: Stacks) -> Stacks:
        summands = self._summands()
        summation = self._summation(results, summands)
        handed = HandOver(self.context, summation)
        self._states = handed.states

        sites = list(stacks.sites)
        for i, summand in summands.items():
            name, stacked = summand.site.info.name, sites[i]
            if summand.site.info.is_summed_out:
                sites[i] = handed.sites[name]
            elif stacked is not None:
                sites[i] = _without_density(stacked, self.depends(summand.site.live))
        if wants_expectations(self.context.mode):
            sites = with_expectations(self, summation, self._summands(True), sites, handed.last)
        return self.without_values(stacks._replace(sites=sites), handed.carry)


def _in_table(names: list[str], context: Context, table: LongTable) -> DiscreteChain | None:
    chain = DiscreteChain(context, table.loop, names)
    # A first state that differs by member would be a new state at every step.
    return chain if all(map(table.starts_alike, chain.state)) else None


def _without_density(site: Site, states_decide_liveness: bool) -> Site:
    """A site whose density is now part of the sum."""
    zeros = jnp.zeros(np.shape(site.log_prob))
    if not states_decide_liveness:
        return site._replace(log_prob=zeros)
    return site._replace(value=with_dead_entries(site)[0].value, live=None, log_prob=zeros)
