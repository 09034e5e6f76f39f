"""Exact marginalisation of a loop's discrete latent sites, as a hidden Markov model.

Let z[t] be the values of the summed-out sites in step t, and s[t] the part of the carry that
depends on them. The step defines an update s[t + 1] = f(s[t], z[t]), and the sites that read s[t]
or z[t] add up to a log density w[t](s[t], z[t]). For T steps, the chain computes

    log evidence = log sum over z[0], ..., z[T - 1] of exp(sum over t of w[t](s[t], z[t]))

by the forward algorithm. Each member of the sites' plates has its own sum. The work is divided so:

    states.py          finds the K values that s can take, and tabulates f
    tables.py          evaluates the densities for every state, choice of z, and step
    factors.py         sums out the sites that the carry does not depend on
    forward.py         sums over time
    summation.py       connects those four
    hand_over.py       gives the result to funsor, or to an outer loop
    expectations.py    computes filtered probabilities, pointwise likelihoods and one-step draws

Smoothed probabilities, the most probable path and posterior draws are gradients of the sum: see
`factors.Semiring`.
"""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from scanflow._chains.chain import Chain, Inputs, LongTable, Stacks, quoted
from scanflow._chains.discrete import checks
from scanflow._chains.discrete.expectations import with_expectations
from scanflow._chains.discrete.hand_over import HandOver
from scanflow._chains.discrete.summation import Summand, Summation
from scanflow._chains.discrete.tables import Grid
from scanflow._chains.terms import PROBABILITY, scored_sites, wants_expectations
from scanflow._ir.analysis import value_inputs
from scanflow._ir.graph import Var, ancestry
from scanflow._ir.trees import leaves_of
from scanflow._log import Refusal
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._sites import supports
from scanflow._sites.publish import with_dead_entries
from scanflow._sites.record import LAST_STATE, Site
from scanflow._trace.assumptions import Retrace
from scanflow._trace.frame import Context, placeholder
from scanflow._tuning import tuning
from scanflow._types import Array, Shaped


class DiscreteChain(Chain):
    """All the summed-out sites of one loop.

    If the query needs expectations, a loop without such sites still gets a chain, with no `names`.
    Its steps are evidence about the discrete variables of the loops around it.
    """

    @classmethod
    def find(cls, context: Context, loop: Loop) -> Self | None:
        summed = {site.spec.name for site in loop.outputs.sites if site.spec.is_summed_out}
        chain = cls(loop, [name for name in loop.latent_inputs if name in summed])
        if not {leaf.old for leaf in chain.state}.issuperset(loop.starts):
            context.assumptions.start_is_state = False
            context.assumptions.forget_carry()
            raise Retrace
        if chain.names:
            chain._check_unread_states(context)
            chain._check(context)
        return chain if chain.names or wants_expectations(context.mode) else None

    def require_compactable(self, context: Context) -> None:
        if not context.outermost.assumptions.read_last_states.isdisjoint(self.names):
            raise Refusal(f"a later site reads the last state of {quoted(self.names)}")
        # The long loop resets the state at each new member, so every step needs its own matrix.
        size = math.prod(len(values) for _, values in self._choices.values())
        if size > tuning().most_states_without_matmul:
            raise Refusal(f"with {size} states, a transition matrix for each entry costs too much")

    def compacted(self, table: LongTable) -> "DiscreteChain":
        chain = DiscreteChain(table.loop, self.names)
        if not all(map(table.starts_alike, chain.state)):
            raise Refusal("the members start from different hidden states")
        return chain

    def log_evidence(self, context: Context, inputs: Inputs) -> dict[str, Array]:
        summation = self._summation(context, inputs)
        weights = summation.weights(summation.grid, keeps_last=False).by_site
        names = (summand.site.spec.name for summand in summation.terms)
        return {name: weights[name].sum() if name in weights else jnp.zeros(()) for name in names}

    @property
    def _choices(self) -> dict[str, Any]:
        """For each site, its latent input and the values that it can take."""
        return {name: self.loop.latent_inputs[name] for name in self.names}

    def _summation(self, context: Context, inputs: Inputs) -> Summation:
        grid = Grid(self.loop.graph, inputs.fixed, inputs.rows, self._choices, self.state)
        summands = list(self._summands(context).values())
        return Summation(context, self.loop, inputs.args, grid, summands)

    def _check_unread_states(self, context: Context) -> None:
        """Trace again if this step reads a last state that an inner loop has summed out.

        An inner loop starts by assuming that nothing reads its last state, as that is cheaper.
        """
        loop = self.loop
        densities = [term.whole for term in loop.terms if term is not None]
        read = set(ancestry([*densities, *(leaf.new for leaf in loop.leaves)])[1])
        for site in loop.outputs.sites:
            name = site.spec.name
            if site.message.get(LAST_STATE) == "unread" and loop.latent_inputs[name].value in read:
                context.outermost.assumptions.read_last_states.add(name)
                raise Retrace

    def _check(self, context: Context) -> None:
        """Raise a `ValueError` if the step uses the sites in a way that cannot be summed out."""
        outputs = self.loop.outputs
        if self.depends(outputs.returns):
            raise ValueError(
                f"sf.return_if inside {context.primitive} depends on the summed-out "
                f"{quoted(self.names)}. Leave the loop with sf.break_if, and return after it, on "
                "the final carry."
            )
        values = dict(zip(self.names, self.latent_inputs, strict=True))
        roots = {*values.values(), *(leaf.old for leaf in self.state)}
        for site in outputs.sites:
            if site.spec.is_latent and site.support and not site.support.is_discrete:
                _, sources = ancestry(leaves_of(site.support, Var), (), value_inputs)
                if not roots.isdisjoint(sources):
                    raise supports.depends_on_sum(site.spec.name)
        summands = self._summands(context)
        checks.check_independent(self.loop.graph, values, self.state, summands.values())
        if context.mode.callers.is_enum_elbo:
            checks.check_one_scale([summand.site for summand in summands.values()])

    def _summands(self, context: Context, all_sites: bool = False) -> dict[int, Summand]:
        """The terms of the sum, by the positions of their sites in the loop.

        These are the summed-out sites and their dependent sites. With `all_sites`, sites that do
        not depend on the chain are included too.
        """
        summands, trace = {}, context.mode.summing_trace
        for i, site, term in scored_sites(self.loop):
            # Funsor does not sum a site that `block` hides from its trace, so neither do we.
            if trace is not None and id(trace) not in site.spec.traces:
                continue
            if all_sites or site.spec.is_summed_out or self.depends(term.whole):
                # The pseudo-prior of dead entries must join the sum if the states decide which
                # entries are dead. Otherwise a dependent site keeps it as its own density.
                is_whole = all_sites or site.spec.is_summed_out or self.depends(site.live)
                summands[i] = Summand(site, term.whole if is_whole else term.live_part)
        return summands

    def detach(self, context: Context, loop: Loop, args: LoopArgs) -> tuple[Loop, LoopArgs]:
        # These results still depend on the states. Drop them here; `finish` takes their means.
        sites = [
            x._replace(results={}) if PROBABILITY in x.results else x for x in loop.outputs.sites
        ]
        return super().detach(context, *loop.bind(args, outputs=loop.outputs._replace(sites=sites)))

    def absent(self, context: Context, what: str, like: Shaped, is_last: bool) -> Array:
        return placeholder(f"{what} of {context.primitive}", quoted(self.names), like)  # type: ignore[return-value]

    def finish(self, context: Context, inputs: Inputs, stacks: Stacks) -> Stacks:
        summation, sites = self._summation(context, inputs), list(stacks.sites)
        handed = HandOver(context, summation)
        if self.names:
            states = f" over {summation.states} states ({', '.join(x.path for x in self.state)})"
            described = f"{quoted(self.names)} summed out{states * bool(summation.states)}"
            context.log.chains.append(described)
        for i, (site, _) in self._summands(context).items():
            if site.spec.is_summed_out:
                sites[i] = handed.sites[site.spec.name]._replace(outside=inputs.args.outside[i])
            elif (stacked := sites[i]) is not None:
                sites[i] = _without_density(stacked, self.depends(site.live))
        if wants_expectations(context.mode):
            summands = self._summands(context, all_sites=True)
            sites = with_expectations(self, summation, summands, sites, handed.last)
        return self.without_values(context, stacks._replace(sites=sites), handed.carry)


def _without_density(site: Site, states_decide_liveness: bool) -> Site:
    """`site` with a log density of zero, because its density is now counted in the chain's sum.

    If the hidden states decide where the site is live, it has no single mask, so it loses that too.
    """
    zeros = jnp.zeros(np.shape(site.log_prob))
    if not states_decide_liveness:
        return site._replace(log_prob=zeros)
    return site._replace(value=with_dead_entries(site)[0].value, live=None, log_prob=zeros)
