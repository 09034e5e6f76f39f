"""Putting a query to all the chains of a model.

A model with discrete latents to sum out runs as the one step of a loop, so that this loop sums out
the discrete sites outside the user's loops too. Each such site gets a dummy log-weight of zero for
every entry and value. The gradient of the model's log density with respect to those holds the
marginal probabilities, the best path or a drawn one, according to the semiring of the sum.

Source: Eisner, Inside-outside and forward-backward algorithms are just backprop (2016).
"""

from collections.abc import Container, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers

from scanflow._chains.discrete.forward import IMPOSSIBLE
from scanflow._chains.particle.noise import Particles, Request
from scanflow._chains.terms import DRAW, PATHS, PROBABILITY, VALUE, observation_results
from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import ABOUT_OBSERVATIONS, Goal, Query, QueryKind
from scanflow._ir.compiled import compiled
from scanflow._ir.flat import flatten
from scanflow._ir.trees import map_leaves
from scanflow._primitives import loop
from scanflow._primitives.step import Body
from scanflow._sites.layers import Total
from scanflow._sites.publish import live, record_of
from scanflow._sites.record import UNMASKED, full_shape
from scanflow._trace.density import log_joint
from scanflow._trace.flags import Flags
from scanflow._trace.frame import FRAMES, Context, stating
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._trace.proxies import DECODED, planned_shape
from scanflow._types import Array, Key

Results = dict[str, Mapping[str, Array]]  # keyed by site, and then by the name of the result
DATA = "data"  # the result that holds an observed site's value, beside a one-step draw


class Hidden(NamedTuple):
    """A model's sites, and the possible values of each discrete latent that is summed out."""

    info: ModelInfo
    choices: dict[str, np.ndarray]

    @classmethod
    def of(cls, info: ModelInfo, given: Container[str] = ()) -> "Hidden":
        """Take as hidden every latent that has no value and is not in `given`.

        Raises:
            ValueError: If one of them cannot be enumerated.
        """
        latents = {name: site for name, site in info.latents.items() if name not in given}
        if missing := [name for name, site in latents.items() if site.choices is None]:
            raise ValueError(
                "decoding needs a value for every latent that is neither summed nor integrated "
                f"out, but there is none for {', '.join(map(repr, missing))}. Pass one draw of "
                "each, from `Posterior.sample` or `MCMC.get_samples`."
            )
        return cls(info, {n: x.choices for n, x in latents.items() if x.choices is not None})

    def paths(self, results: Results) -> dict[str, Array]:
        """The value of each hidden site, from the results of a "mode" or a "draw" query."""
        paths = {name: own[VALUE] for name, own in results.items() if VALUE in own}
        for name, values in self.choices.items():
            paths[name] = jnp.asarray(values)[results[name][PROBABILITY].argmax(-1)]
        return paths


def with_one_draw(model: Model, params: Mapping[str, ArrayLike]) -> Model:
    """Substitute one draw for a model's latents and params."""
    # Convert to JAX arrays, since a step could not index a NumPy array by a traced state.
    values = map_leaves(jnp.asarray, dict(params), np.ndarray)

    def value_of(site: Message) -> ArrayLike | None:
        value = None if site["type"] == "deterministic" else values.get(site["name"])
        if value is not None and site["type"] == "sample":
            loops = tuple(f.context.length for f in FRAMES if f.is_loop)
            shape = loops + planned_shape(site)
            if np.ndim(value) > len(shape):
                raise ValueError(
                    f"decoding takes one draw, but params['{site['name']}'] has shape "
                    f"{np.shape(value)} and the site has shape {shape}. Pick one draw, or map "
                    "over the draws with jax.vmap."
                )
        return value

    return handlers.substitute(model, substitute_fn=value_of)


def run_query(
    model: Model,
    hidden: Hidden,
    kind: QueryKind,
    key: Key | None = None,
    goal: Goal = Goal(),  # noqa: B008
    particles: Request | None = None,
    origins: Array | None = None,
) -> tuple[Results, Flags]:
    """Run the query `kind`, and return the results for each site concerned and the run's flags.

    Each result has its site's batch axes first.
    """
    # The particle filter's loop stands outside the one that sums.
    depth = bool(hidden.choices) + bool(particles and particles.is_whole)

    def run(weights: dict[str, Array]) -> tuple[Array, tuple[Results, Flags]]:
        query = Query(kind, key, weights, hidden.info.plate_rank, origins)
        with (
            stating(goal._replace(query=query)) as stated,
            handlers.trace() as trace,
            Particles(particles) if particles else nullcontext(),
        ):
            _as_one_step(model, depth)
        results: Results = {}
        for name, site in trace.items():
            if site["type"] in ("sample", "deterministic") and (own := _results_of(site, query)):
                results[name] = {k: x[(0,) * depth] for k, x in own.items()}
        return log_joint(trace), (results, Flags.of(stated))

    def differentiated() -> tuple[Results, Flags]:
        weights = {
            name: jnp.zeros((1, *hidden.info.sites[name].batch_shape, len(values)))
            for name, values in hidden.choices.items()
        }
        if kind not in ("smooth", "mode", "draw") or not weights:
            return run(weights)[1]
        (total, (results, flags)), gradient = jax.value_and_grad(run, has_aux=True)(weights)
        if kind == "smooth":  # data that no path explains have no posterior
            gradient = {n: jnp.where(jnp.isfinite(total), x, jnp.nan) for n, x in gradient.items()}
        return results | {name: {PROBABILITY: x[0]} for name, x in gradient.items()}, flags

    return compiled(differentiated)


def _results_of(site: Message, query: Query) -> Mapping[str, Array]:
    """The results that a chain attached to `site`, or else those of its own distribution."""
    record, value = record_of(site), site["value"]
    results = {name: x for name, x in record.results.items() if name != UNMASKED}
    if record.spec.method == "marginalize":
        return {n: x if n == PATHS else x.reshape(value.shape) for n, x in results.items()}
    if not results and query.kind in ABOUT_OBSERVATIONS and site.get("is_observed"):
        # This site depends on no chain, so conditioning on other observations changes nothing.
        fn, mask = site["fn"], live(site)
        log_prob = jnp.broadcast_to(fn.log_prob(value), mask.shape)
        log_prob *= 1 if site["scale"] is None else site["scale"]
        results = observation_results(query, site["name"], fn, mask, log_prob)
    if DRAW in results:
        results[DATA] = jnp.broadcast_to(value, full_shape(site))
    return results


def _as_one_step(model: Model, depth: int) -> None:
    """Run the model inside `depth` loops of one step, whose chains reach all of its sites."""

    def step(*_: None) -> tuple[None, None]:
        _as_one_step(model, depth - 1)
        return None, None

    if depth:
        nothing = flatten(None, "nothing")
        loop.run(Context("the model", "map", 1), Body(step, nothing, nothing), loop.Options())
    else:
        model()


def run_decoded(context: Context, body: Body, options: loop.Options) -> loop.Ended:
    """Run a loop, with its discrete sites at their decoded values if `infer_discrete` is calling.

    The first loop decodes the whole model, and later ones reuse the result. NumPyro then decodes
    the sites after the loops given those paths, which yields the same joint posterior.
    """
    enum, request = context.mode.enum, context.mode.callers.request
    if request is None or enum is None:
        return loop.run(context, body, options)

    def decode() -> None:
        with context.outermost.outside(), numpyro_internals.fresh_funsor_axes():
            hidden = Hidden.of(ModelInfo(request.model))
            kind: QueryKind = "mode" if request.wants_mode else "draw"
            DECODED[enum] = hidden.paths(run_query(request.model, hidden, kind, request.key)[0])

    context.decode_model = decode
    ended = loop.run(context, body, options)
    if enum in DECODED and context.mode.summing_trace is not None:
        with context.outermost.outside():
            _pin(context.mode.summing_trace.trace, DECODED[enum])
    return ended


def _pin(trace: Mapping[str, Message], paths: Mapping[str, Array]) -> None:
    """Make NumPyro choose the decoded values for the enumerated sites before a loop.

    The loop's paths were decoded jointly with those values, which may decide what is dead in it.
    """
    for name, site in trace.items():
        if name in paths and site["infer"].get("enumerate"):
            pinned = jnp.where(site["value"] == paths[name], 0.0, IMPOSSIBLE)
            shape = jnp.broadcast_shapes(pinned.shape, site["fn"].batch_shape)
            site["fn"] = Total(jnp.broadcast_to(pinned, shape), ())
