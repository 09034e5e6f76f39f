"""Passing the result of a summed-out loop to funsor, or to an outer loop.

Code after the loop may read its final carry, so the last state cannot always be summed out with the
others. Instead, one of the loop's discrete sites becomes the *final-state site*. It is an ordinary
enumerated site without a time axis, whose value k is the index of the last state, and

    log_prob(k) = log of the total weight of the paths that end in state k

The final carry is looked up from k. When funsor or the outer loop sums over k, together with the
later sites that depend on it, the sum over paths is complete. If nothing reads the last state, it
is summed out here and the site has a single value.

Each of the loop's other discrete sites has a single value. Its log density is whatever part of the
sum was left, independent of the state, when that site was eliminated.

The tables of weights have the shape `(first states, last states, *batch)`. The first axis has size
1 unless funsor enumerates the initial state outside the loop (see `starts.py`).
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from scanflow._chains.discrete.forward import IMPOSSIBLE
from scanflow._chains.discrete.summation import Summation, Weights
from scanflow._chains.discrete.tables import in_batch, select_state
from scanflow._sites.layers import Total
from scanflow._sites.record import LAST_STATE, Site
from scanflow._trace.frame import FRAMES, Context
from scanflow._types import Array, Shape


class HandOver:
    """Runs a summation, and builds the sites and the final carry that the enclosing code sees.

    Attributes:
        sites: The sites that replace the summed-out ones, by name.
        carry: The state's leaves after the last step; None for one that has no value.
        last: The value of the final-state site, or None if the last state was summed out.
    """

    def __init__(self, context: Context, summation: Summation) -> None:
        self._context, self._summation = context, summation
        loop, grid, final_site = summation.loop, summation.grid, summation.final_site
        self._start: Array | int = 0 if summation.args.start is None else summation.args.start
        self.last: Array | None = None
        self.carry: list[Array | None] = [jnp.asarray(grid.fixed[x.old]) for x in grid.leaves]

        if not loop.length or not grid.choices:
            self.sites = {name: self._site(name, jnp.zeros((1, 1))) for name in grid.choices}

            pairs = zip(grid.leaves, self.carry, strict=True)
            self.carry = [jnp.asarray(self._start) if x.old in loop.starts else y for x, y in pairs]
            return

        # Under funsor, any later code may read the last state. An outer loop can see whether its
        # step does, and if so traces again with this site in `read_last_states`.
        keeps_last = final_site is not None and (
            not summation.outer_loops
            or final_site in context.outermost.assumptions.read_last_states
        )
        by_site, tables = self._weights(keeps_last)

        self.sites = {
            name: self._site(name, by_site.get(name, jnp.zeros((1, 1)))) for name in grid.choices
        }
        if final_site is None:
            return
        site, weights = self.sites[final_site], by_site[final_site]
        batch_shape = _trimmed(weights.shape[2:], len(summation.plate_shape))
        self.carry = [
            select_state(
                x.reshape(-1, *x.shape[2:]),
                self._start * x.shape[1] + site.value,
                batch_shape,
                summation.plate_shape,
            )
            for x in tables
        ]
        if not keeps_last:
            self.sites[final_site] = site._replace(message=site.message | {LAST_STATE: "unread"})
            return
        self.last = site.value
        is_cheaper = summation.masking(False) is not None and summation.masking(True) is None
        # Also offer the cheaper density that suffices if no later site reads the last state. It is
        # spread evenly over the site's values, so that funsor's sum over them restores the total.
        if not FRAMES and (loop.starts or is_cheaper):
            shared = self._weights(keeps_last=False).by_site[final_site] - np.log(weights.shape[1])
            unread = self._density(shared, jnp.zeros_like(site.value), site.log_prob.shape)
            self.sites[final_site] = site._replace(unread_log_prob=unread)

    def _weights(self, keeps_last: bool) -> Weights:
        """`Summation.weights`, with a new leading axis for the values of the initial state."""
        summation, starts = self._summation, self._summation.args.start
        if starts is None:
            return jax.tree.map(lambda x: x[None], summation.weights(summation.grid, keeps_last))
        by_site, tables = jax.vmap(
            lambda value: summation.weights(summation.from_start(value), keeps_last)
        )(jnp.arange(starts.size))
        return Weights(
            {k: x if k == summation.final_site else x[:1] for k, x in by_site.items()}, tables
        )

    def _density(self, weights: Array, value: Array, shape: Shape) -> Array:
        """Look up `weights[initial state, value]`, and broadcast it against `shape`."""
        weights = weights.reshape(*weights.shape[:2], *_trimmed(weights.shape[2:], len(shape)))
        if weights.shape[:2] == (1, 1):
            log_prob = weights[0, 0]
        else:
            start = self._start if len(weights) > 1 else 0
            index = in_batch([start, value], weights.shape[2:])
            log_prob = weights.at[index].get(mode="fill", fill_value=IMPOSSIBLE)
        return jnp.broadcast_to(log_prob, jnp.broadcast_shapes(log_prob.shape, shape))

    def _site(self, name: str, weights: Array) -> Site:
        """The site that replaces `name`. Its value indexes the second axis of `weights`."""
        summation, mode = self._summation, self._context.mode
        shape = summation.grid.choices[name][0].shape
        site = next(term.site for term in summation.terms if term.site.spec.name == name)
        values = np.arange(weights.shape[1])
        if summation.outer_loops:
            value = summation.outer_loops[-1].choose(name, values, shape)
        elif len(values) > 1 and mode.enum is not None:
            fn = dist.DiscreteUniform(0, len(values) - 1)
            request = {**site.message, "fn": fn, "value": None, "infer": {"enumerate": "parallel"}}
            mode.enum.process_message(request)
            value = request["value"]
        else:
            value = jnp.zeros((), int)
        log_prob = self._density(weights, value, shape)
        handed = Site(
            site.spec,
            {**site.message, LAST_STATE: True},
            value,
            fn=Total(log_prob, ()),
            log_prob=log_prob,
            support=dist.constraints.integer_interval(0, len(values) - 1),
            scale=site.scale if mode.callers.is_enum_elbo else None,
            given=value,
        )
        return handed.with_spec(
            time_rank=0,
            enumerated_rank=0,
            choices=values,
            is_summed_out=bool(summation.outer_loops),
        )


def _trimmed(shape: Shape, rank: int) -> Shape:
    """`shape` without leading axes of size 1, but no shorter than `rank`."""
    return _trimmed(shape[1:], rank) if len(shape) > rank and shape[0] == 1 else shape
