"""The chain that answers a query by a particle filter on its loop's step. It never enters a fit.

    noise.py         makes the step a function of noise, while it is traced
    step.py          evaluates that function for one particle
    layout.py        finds the independent members of a step, and its stages
    filter.py        the recursion, with `resampling.py` and `guide.py`

The caller chooses the number of particles from the `ERROR` of the results (see `_filtering.py`).
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._chains.chain import Chain, Inputs, Stacks
from scanflow._chains.particle.filter import ParticleFilter, Record
from scanflow._chains.particle.layout import Layout, find_owners, given_owners
from scanflow._chains.particle.noise import Particles, input_name
from scanflow._chains.particle.step import Step, parted
from scanflow._chains.terms import (
    DRAW,
    LOG_DENSITY,
    MEAN,
    PATHS,
    PROBABILITY,
    VARIANCE,
    with_results,
)
from scanflow._ir.trees import zeros_of
from scanflow._loop.loop import Loop
from scanflow._trace.frame import FRAMES, Context
from scanflow._trace.proxies import key_for
from scanflow._types import Array, Key, Shaped

# A key of `Site.results`: the estimated error of a log term, or NaN if the step's stages are wrong.
ERROR = "error"
_Results = dict[int, dict[str, Array]]  # by the position of the site, with time first


class ParticleChain(Chain):
    def __init__(self, loop: Loop, names: list[str]) -> None:
        super().__init__(loop, names)
        # A particle carries its own exit, so a leaf that the exit freezes is part of the state.
        self.dependent = loop.reached_by(names)
        self.state, self.lost = [x for x in loop.leaves if x.new in self.dependent], []

    @classmethod
    def find(cls, context: Context, loop: Loop) -> Self | None:
        names = [name for name in loop.latent_inputs if name.startswith(input_name("").strip())]
        return cls(loop, names) if names else None

    def absent(self, context: Context, what: str, like: Shaped, is_last: bool) -> Array:
        """Zeros, which no queried site reads: if one did, the filter would take the whole model."""
        return zeros_of(like)

    def finish(self, context: Context, inputs: Inputs, stacks: Stacks) -> Stacks:
        request, query = context.require(Particles).request, context.mode.query
        assert query is not None and query.key is not None
        if not self.loop.length:
            return self.without_values(context, stacks, [])
        step = Step(self.loop, request.latents, self.dependent)
        for site in step.evidence.values():
            site.spec.require_one_past()
        if request.people is None:
            owners = find_owners(step, inputs.fixed | {v: x[0] for v, x in inputs.rows.items()})
        else:
            owners = given_owners(step, request.people)
        layout = Layout(step, owners, [self.depends(x.live) for x in step.evidence.values()])
        filter = ParticleFilter(step, layout, request)
        loops, label = [x for x in FRAMES if x.is_loop], min(request.latents)
        pick_key, draw_key = jax.random.split(key_for(query.key, label, loops))
        seed = key_for(request.seed, label, loops)
        first, length = request.first, self.loop.length
        start, skipped = step.first(inputs.fixed), list[Array]()
        if first:
            earlier = {var: x[:first] for var, x in inputs.rows.items()}
            start, skipped = filter.skip(inputs.fixed, earlier)
            inputs = inputs._replace(rows={var: x[first:] for var, x in inputs.rows.items()})
        records = filter.run(start, inputs.fixed, inputs.rows, length - first, seed, pick_key)

        results = _of_evidence(step, records) | _of_latents(step, records)
        if query.kind == "one_step":
            for position, draws in _draws(step, layout, inputs, records, draw_key).items():
                results[position][DRAW] = draws
        results = jax.tree.map(
            lambda x: jnp.pad(x, [(first, 0)] + [(0, 0)] * (x.ndim - 1)), results
        )
        if query.origins is not None:
            for i, path in enumerate(filter.paths(records, query.origins - first)):
                before = [jnp.repeat(x[..., None], path.shape[-1], -1) for x in skipped[i : i + 1]]
                results[list(step.latents)[i]][PATHS] = jnp.concatenate([*before, path])
        sites: list = list(stacks.sites)
        for position, own in self.in_order_of_xs(results).items():
            sites[position] = with_results(sites[position], own, context.mode.plate_rank)
        return self.without_values(context, stacks._replace(sites=sites), [])


def _of_evidence(step: Step, records: Record) -> _Results:
    terms, results = records.terms, {}
    terms = terms._replace(error=jnp.where(records.is_consistent[:, None], terms.error, jnp.nan))
    arrays = (parted(x.T, step.evidence_shapes) for x in terms)
    for (position, site), *own in zip(step.evidence.items(), *arrays, strict=True):
        density, error, probability = (x.T.reshape(len(x.T), site.log_prob.size, -1) for x in own)
        results[position] = {
            LOG_DENSITY: density.sum(-1),
            ERROR: error.max(-1),
            PROBABILITY: probability[..., 0],
        }
    return results


def _of_latents(step: Step, records: Record) -> _Results:
    return {
        position: {MEAN: x[..., 0], VARIANCE: x[..., 1]}
        if site.spec.choices is None
        else {PROBABILITY: x}
        for (position, site), x in zip(step.latents.items(), records.moments, strict=True)
    }


def _draws(
    step: Step, layout: Layout, inputs: Inputs, records: Record, key: Key
) -> dict[int, Array]:
    """Simulate the evidence from each picked particle, and keep the draws of its own call."""
    shape = (len(records.last), layout.stages, layout.tables.calls.shape[1])
    shapes = step.evidence_shapes

    def of_step(row: dict, picks: object, keys: Key) -> list[Array]:
        of_stage = jax.vmap(lambda x, key: step.simulate(inputs.fixed | row, x, key), -1)
        places = parted(layout.scored_in, shapes), parted(layout.call_of, shapes)
        return [
            x[stages, calls, np.arange(len(calls))]
            for x, stages, calls in zip(jax.vmap(of_stage)(picks, keys), *places, strict=True)
        ]

    draws = jax.vmap(of_step)(inputs.rows, records.picks, jax.random.split(key, shape))
    return dict(zip(step.evidence, draws, strict=True))
