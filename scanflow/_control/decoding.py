"""Putting a question to the hidden chains of a whole model.

The model runs as the one step of a loop, so that the loop sums out its other discrete sites too.
Each of them gets a term that is zero for every entry and value. The gradient of the total with
respect to it holds the marginals, the best path or a drawn one, according to the semiring.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._control import loop
from scanflow._control.report import WHOLE_MODEL
from scanflow._control.step import Body
from scanflow._ir.compiled import compiled
from scanflow._ir.flat import flatten
from scanflow._marginal.discrete.forward import IMPOSSIBLE
from scanflow._marginal.terms import ABOUT_OBSERVATIONS, DRAW, LOG_DENSITY, PROBABILITY, VALUE
from scanflow._mode import Decoder, Question
from scanflow._sites.layers import Total
from scanflow._sites.masked import scored_entries
from scanflow._sites.publish import details_of, live
from scanflow._sites.record import BARE, choices_of, full_shape, is_factor
from scanflow._tracing.frame import Context, isolated
from scanflow._tracing.proxies import DECODED, NeedsPaths, key_for
from scanflow._types import Array, Key, Shape

T = TypeVar("T")
Model = Callable[[], object]

_FROM_COORDINATES = "from coordinates"
DATA = "data"  # beside a one-step draw


class Layout(NamedTuple):
    """A model's sites, as one plain run shows them."""

    shapes: dict[str, Shape]
    batch_shapes: dict[str, Shape]
    choices: dict[str, np.ndarray]  # of the discrete latents that have no value
    missing: list[str]  # the other latents that have none
    plate_rank: int
    observed: list[str]
    factors: list[str]


def find_layout(model: Model) -> Layout:
    sites: dict[str, Message] = {}
    drawn: set[str] = set()

    def note_draw(site: Message) -> None:
        if site["type"] == "sample" and site["value"] is None and not site["is_observed"]:
            drawn.add(site["name"])

    def run() -> Layout:
        noting = handlers.substitute(model, substitute_fn=note_draw)
        trace = handlers.trace(handlers.seed(noting, 0)).get_trace()
        sites.update((name, site) for name, site in trace.items() if site["type"] == "sample")
        shapes = {name: full_shape(site) for name, site in sites.items()}
        batch_shapes = {name: np.shape(live(site)) for name, site in sites.items()}
        values = {name: choices_of(site["fn"]) for name, site in sites.items() if name in drawn}
        ranks = [len(batch_shapes[n]) - len(details_of(site).axes) for n, site in sites.items()]
        observed = [name for name, site in sites.items() if site["is_observed"]]
        factors = [name for name in observed if is_factor(sites[name])]
        sites.clear()
        return Layout(
            shapes,
            batch_shapes,
            {name: found for name, found in values.items() if found is not None},
            [name for name, found in values.items() if found is None],
            max(ranks, default=0),
            observed,
            factors,
        )

    found: list[Layout] = []
    with isolated():
        jax.eval_shape(lambda: found.append(run()))
    return found[0]


def ask(
    model: Model, layout: Layout, question: Question, key: Key | None = None
) -> dict[str, Mapping[str, Array]]:
    """For each site that the question is about, its answers, with the site's batch axes first."""
    if layout.missing:
        raise ValueError(
            "decoding needs a value for every latent that is neither summed nor integrated out, "
            f"but there is none for {', '.join(map(repr, layout.missing))}. Pass one draw from "
            "`get_samples()`."
        )

    def run(tilts: dict[str, Array]) -> tuple[Array, dict[str, Mapping[str, Array]]]:
        decoder = Decoder(question, key, tilts, layout.plate_rank)
        with handlers.trace() as trace, decoder:
            _as_one_step(model) if tilts else model()
        total = jnp.zeros(())
        answers: dict[str, Mapping[str, Array]] = {}
        for name, site in trace.items():
            if site["type"] == "sample":
                log_prob = site["fn"].log_prob(site["value"])
                total += jnp.sum(log_prob if site["scale"] is None else site["scale"] * log_prob)
            if site["type"] in ("sample", "deterministic") and (found := _answers(site, decoder)):
                if DRAW in found:
                    found = {**found, DATA: jnp.broadcast_to(site["value"], full_shape(site))}
                answers[name] = {k: x[0] if tilts else x for k, x in found.items()}
        return total, answers

    def answer() -> dict[str, Mapping[str, Array]]:
        tilts = {n: jnp.zeros((1, *layout.shapes[n], len(x))) for n, x in layout.choices.items()}
        if question not in ("smooth", "mode", "draw") or not tilts:
            return run(tilts)[1]
        (total, answers), weights = jax.value_and_grad(run, has_aux=True)(tilts)
        if question == "smooth":  # data that no path explains has no posterior
            weights = {n: jnp.where(jnp.isfinite(total), x, jnp.nan) for n, x in weights.items()}
        return answers | {name: {PROBABILITY: x[0]} for name, x in weights.items()}

    with isolated():
        return compiled(answer)


def _answers(site: Message, decoder: Decoder) -> Mapping[str, Array]:
    details, value = details_of(site), site["value"]
    answers = {name: x for name, x in details.answers.items() if name != BARE}
    if details.method == "marginalize":
        return {name: x.reshape(value.shape) for name, x in answers.items()}
    if details.method is not None:
        return {_FROM_COORDINATES: value}
    if answers or decoder.question not in ABOUT_OBSERVATIONS or not site.get("is_observed"):
        return answers
    # No hidden chain enters it.
    fn, mask = site["fn"], scored_entries(site["fn"], live(site))
    if decoder.question == "one_step" and decoder.key is not None:
        return {
            PROBABILITY: mask,
            DRAW: fn.expand(mask.shape).sample(key_for(decoder.key, site["name"], [])),
        }
    return {PROBABILITY: mask, LOG_DENSITY: jnp.broadcast_to(fn.log_prob(value), mask.shape)}


def _as_one_step(model: Model) -> None:
    def step(*_: None) -> tuple[None, None]:
        model()
        return None, None

    nothing = flatten(None, "nothing")
    loop.run(Context(WHOLE_MODEL, "map", 1), Body(step, nothing, nothing), loop.Options())


def find_paths(model: Model, layout: Layout, key: Key | None) -> dict[str, Array]:
    """A joint draw of every hidden site, or without a key the best joint value."""
    return paths_in(ask(model, layout, "mode" if key is None else "draw", key), layout)


def paths_in(
    found: Mapping[str, Mapping[str, Array]], layout: Layout, with_coordinates: bool = False
) -> dict[str, Array]:
    paths = {}
    for name, answers in found.items():
        if name in layout.choices:
            paths[name] = jnp.asarray(layout.choices[name])[answers[PROBABILITY].argmax(-1)]
        elif VALUE in answers or (with_coordinates and _FROM_COORDINATES in answers):
            (paths[name],) = answers.values()
    return paths


def with_decoded_paths(context: Context, run: Callable[[], T]) -> T:
    """Run a loop. Under `infer_discrete` the model is decoded once, and loops take their paths.

    NumPyro then decodes the sites after the loops given those paths, which is the same joint law.
    """
    enum, request = context.mode.enum, context.mode.callers.request
    if request is None or enum is None:
        return run()
    try:
        result = run()
    except NeedsPaths:
        with context.outermost.outside(), numpyro_internals.fresh_funsor_axes():
            key = None if request.wants_mode else request.key
            DECODED[enum] = find_paths(request.model, find_layout(request.model), key)
        result = run()
    if enum in DECODED and context.mode.summing_trace is not None:
        with context.outermost.outside():
            _pin(context.mode.summing_trace.trace, DECODED[enum])
    return result


def _pin(trace: Mapping[str, Message], paths: Mapping[str, Array]) -> None:
    """Hold the sites before a loop at their decoded values: they decide what is dead in it."""
    for name, site in trace.items():
        if name in paths and site["infer"].get("enumerate"):
            pinned = jnp.where(site["value"] == paths[name], 0.0, IMPOSSIBLE)
            shape = jnp.broadcast_shapes(pinned.shape, site["fn"].batch_shape)
            site["fn"] = Total(jnp.broadcast_to(pinned, shape), ())
