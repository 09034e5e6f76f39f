"""A loop with summed-out sites: which of its results depend on them, and what becomes of those."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from scanflow._compat import numpyro_internals
from scanflow._control.step import Outputs, TracedStep
from scanflow._discrete.checks import quoted
from scanflow._discrete.decode import find_paths
from scanflow._discrete.summation import IMPOSSIBLE, Summation, Term
from scanflow._discrete.tables import Grid
from scanflow._loops.plan import Plan
from scanflow._loops.step import Leaf
from scanflow._regions import enumeration
from scanflow._regions.frame import FRAMES, Context, StandIn, real_handlers
from scanflow._regions.region import Staged
from scanflow._sites.layers import Total
from scanflow._sites.no_value import NoValue, ValuedSites
from scanflow._sites.publish import with_dead_entries
from scanflow._sites.record import Site
from scanflow._staging.graph import Var, ancestry, as_one_program
from scanflow._staging.guards import value_inputs
from scanflow._staging.trees import leaves_of


def decode_for_infer_discrete(context: Context) -> bool:
    """Under `infer_discrete`, decode the whole model once, so that loops can take their paths.

    NumPyro then decodes the sites after the loops given those paths, which is the same joint law.
    """
    enum = enumeration.enum_handler()
    request = numpyro_internals.decoding_request() if numpyro_internals.is_enum(enum) else None
    if request is not None and enum not in enumeration.DECODED:
        outermost = FRAMES[0].context if FRAMES else context
        with outermost.outside(), numpyro_internals.fresh_funsor_axes():
            enumeration.DECODED[enum] = find_paths(*request)
    return request is not None


def pin_decoded_sites(context: Context) -> None:
    """Hold the sites before a loop at their decoded values: they decide what is dead in it."""
    paths = enumeration.DECODED.get(enumeration.enum_handler() or context)
    if paths is None:
        return
    summing = list(filter(numpyro_internals.is_enum_trace, real_handlers()))[-1]
    with (FRAMES[0].context if FRAMES else context).outside():
        for name, site in summing.trace.items():
            if name in paths and site["infer"].get("enumerate"):
                pinned = jnp.where(site["value"] == paths[name], 0.0, IMPOSSIBLE)
                shape = jnp.broadcast_shapes(pinned.shape, site["fn"].batch_shape)
                site["fn"] = Total(jnp.broadcast_to(pinned, shape), ())


class HiddenChain:
    """Splits a staged step into its state and the rest, which runs as an ordinary loop."""

    def __init__(self, context: Context, staged: Staged, leaves: Sequence[Leaf]) -> None:
        self._context, self._staged = context, staged
        traced: TracedStep = staged.result
        self._traced = traced
        graph = staged.program.graph
        summed = {site.info.name for site in traced.outputs.sites if site.info.is_summed_out}
        self._choices: dict[str, tuple[Var, np.ndarray]] = {
            name: choice for name, choice in traced.choices.items() if name in summed
        }

        def spread(new_of: Callable[[Leaf], Var]) -> tuple[list[Leaf], set[Var]]:
            state: list[Leaf] = []
            for _ in range(len(leaves) + 1):  # a pass adds a leaf to the state, or changes nothing
                dependent = graph.descendants(
                    [*(v for v, _ in self._choices.values()), *(x.old for x in state)]
                )
                state = [
                    leaf
                    for leaf in leaves
                    if leaf.old is not leaf.new and new_of(leaf) in dependent
                ]
            return state, dependent

        # A leaf that depends on the state only by freezing at an exit can run on instead, as no
        # live step sees the difference. Its last value is then lost.
        unfrozen = {leaf.old: leaf.unfrozen for leaf in traced.carry if leaf.unfrozen is not None}
        self.state, self._dependent = spread(lambda leaf: unfrozen.get(leaf.old, leaf.new))
        others = [leaf for leaf in leaves if leaf.old in unfrozen and leaf not in self.state]
        self._lost = [leaf for leaf in others if leaf.new in self._dependent]
        self.leaves = [
            Leaf(x.path, x.old, x.old if x in self.state else unfrozen[x.old], x.init)
            if x in self.state or x in self._lost
            else x
            for x in leaves
        ]
        self.rows = [leaf.old for leaf in self.leaves if leaf.new is not leaf.old]
        self._states = 0
        self._check()

    def describe(self, plan: Plan) -> str:
        states = f" over {self._states} states ({', '.join(x.path for x in self.state)})"
        text = f"{quoted(list(self._choices))} summed out{states if self._states else ''}"
        return f"{text}; otherwise {plan.describe()}" if plan.stages else text

    def _depends(self, tree: Any) -> bool:
        return not self._dependent.isdisjoint(leaves_of(tree, Var))

    def _no_value(self, what: str) -> NoValue:
        for trace in real_handlers() if numpyro_internals.is_constraining(real_handlers()) else ():
            if type(trace) is handlers.trace:  # so that `get_samples()` leaves it out
                trace.trace = ValuedSites(trace.trace)
        return NoValue(f"{what} of {self._context.primitive}", quoted(list(self._choices)))

    def _check(self) -> None:
        outputs = self._traced.outputs
        if self._depends(outputs.returns):
            raise ValueError(
                f"sf.return_if inside {self._context.primitive} depends on the summed-out "
                f"{quoted(list(self._choices))}. Leave the loop with sf.break_if, and return after "
                "it, on the final carry."
            )
        roots = {*(var for var, _ in self._choices.values()), *(leaf.old for leaf in self.state)}
        for site in outputs.sites:
            if site.info.is_latent and site.support and not site.support.is_discrete:
                if not roots.isdisjoint(
                    ancestry(leaves_of(site.support, Var), (), value_inputs)[1]
                ):
                    raise enumeration.support_depends_on_sum(site.info.name)

    def _terms(self) -> list[Term]:
        pairs = zip(self._traced.outputs.sites, self._traced.log_densities, strict=True)
        terms = [Term(site, density) for site, density in pairs if self._is_absorbed(site, density)]
        scales = {repr(term.site.scale or 1.0) for term in terms}
        if numpyro_internals.is_in_enum_elbo() and (
            len(scales) > 1 or any(leaves_of(t.site.scale, Var) for t in terms)
        ):
            raise ValueError(
                "TraceEnum_ELBO needs one scale, a Python number, for all the sites of a sum, but "
                f"{quoted([term.site.info.name for term in terms])} have several or an array. Put "
                "them all under the same `scale` and subsampled plates."
            )
        return terms

    def _is_absorbed(self, site: Site, density: Var | None) -> bool:
        if not self._depends(density) and not site.info.is_summed_out:
            return False
        # A site that is blocked from the trace that sums is no part of the sum.
        summing = list(filter(numpyro_internals.is_enum_trace, real_handlers()))
        seen = [o.real if isinstance(o, StandIn) else o for o in site.info.observers]
        return not summing or summing[-1] in seen

    def finish(
        self, done: Outputs, finals: dict[Var, Any], rows: dict[Var, Any]
    ) -> tuple[Outputs, dict[Var, Any]]:
        """Correct the results of the loop that ran with the state held at its first value."""
        if not self._choices:
            return done, finals
        traced, graph = self._traced, self._staged.program.graph
        fixed = {leaf.old: leaf.init for leaf in self.leaves if leaf.old not in rows}
        grid = Grid(graph, fixed, rows, self._choices, self.state)
        terms = self._terms()
        summed = as_one_program(Summation(self._context, grid, terms, graph.descendants(rows)).run)

        self._states = summed.states
        finals = finals | {x.old: None for x in self._lost}
        finals |= {x.old: value for x, value in zip(self.state, summed.carry, strict=True)}
        paths = {leaf.old: leaf.path for leaf in self.leaves}
        finals = {
            v: self._no_value(f"the final {paths[v]}") if x is None else x
            for v, x in finals.items()
        }

        absorbed = {id(term.site) for term in terms}
        sites = []
        for site, stacked in zip(traced.outputs.sites, done.sites, strict=True):
            if site.info.is_summed_out:
                sites.append(summed.sites[site.info.name])
            elif id(site) in absorbed:
                sites.append(_without_density(stacked))
            elif site.info.is_sample or not self._depends(site):
                sites.append(stacked)

        def or_no_value(var: Var, value: Any, what: str) -> Any:
            return self._no_value(what) if var in self._dependent else value

        ys = map(or_no_value, traced.outputs.ys.leaves, done.ys.leaves, done.ys.layout.paths)
        return done._replace(
            ys=done.ys._replace(leaves=list(ys)),
            active=or_no_value(traced.outputs.active, done.active, "the status"),
            code=or_no_value(traced.outputs.code, done.code, "the status"),
            sites=sites,
        ), finals


def _without_density(site: Site) -> Site:
    """A site whose density, dead entries included, is now part of the sum."""
    settled, _ = with_dead_entries(site)
    zeros = jnp.zeros(np.shape(site.log_prob))
    return site._replace(value=settled.value, live=None, log_prob=zeros)
