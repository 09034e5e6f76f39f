"""Recovering the discrete states that inference summed out.

Each enumerated site gets a term that is zero for every entry and value. The gradient of the total
with respect to it holds the marginals, the best path or a drawn one, according to the reducer.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._discrete.factors import Best, Draw, Factor, Reducer, eliminate, plates_in
from scanflow._regions.enumeration import Enumerator
from scanflow._regions.frame import FRAMES
from scanflow._regions.proxies import planned_shape
from scanflow._sites.publish import live, time_rank_of
from scanflow._sites.record import LAST_STATE, choices_of, full_shape
from scanflow._staging.trees import with_rank


def viterbi(
    model: Callable, params: Mapping[str, Any], *args: Any, **kwargs: Any
) -> dict[str, jax.Array]:
    """The most probable joint value of the discrete latents, given the data and `params`.

    Args:
        model: A NumPyro model, which is called with `args` and `kwargs`.
        params: One draw of its continuous latents, constrained, as in `get_samples()`.

    Returns:
        For each enumerable site, values of shape `(T, *batch)` that can be substituted back.
    """
    return find_paths(_given(model, params, args, kwargs), None)


def sample_states(
    rng_key: Any, model: Callable, params: Mapping[str, Any], *args: Any, **kwargs: Any
) -> dict[str, jax.Array]:
    """One joint draw of the discrete latents from their posterior. Otherwise like `viterbi`."""
    return find_paths(_given(model, params, args, kwargs), rng_key)


def smooth(
    model: Callable, params: Mapping[str, Any], *args: Any, **kwargs: Any
) -> dict[str, jax.Array]:
    """The posterior probability that each entry is live and at each of its site's k values.

    The arguments are those of `viterbi`. Each result has shape `(T, *batch, k)`.
    """
    return _weights(_given(model, params, args, kwargs), Reducer())[0]


def find_paths(model: Callable[[], Any], key: Any) -> dict[str, jax.Array]:
    """A draw of every enumerable site, or without a key the best joint value."""
    weights, layout = _weights(model, Best() if key is None else Draw(key))
    return {name: jnp.asarray(layout.values[name])[x.argmax(-1)] for name, x in weights.items()}


def _given(
    model: Callable, params: Mapping[str, Any], args: tuple, kwargs: dict
) -> Callable[[], Any]:
    if not callable(model) or not isinstance(params, Mapping):
        raise TypeError(
            "decoding takes a model and then a dict with one draw of its continuous latents, but "
            f"got {type(model).__name__} and {type(params).__name__}. With none, pass {{}}."
        )

    def value_of(site: Message) -> Any:
        value = None if site["type"] == "deterministic" else params.get(site["name"])
        if value is not None and site["type"] == "sample":
            shape = tuple(f.context.length for f in FRAMES if f.is_loop) + planned_shape(site)
            if np.ndim(value) > len(shape):
                raise ValueError(
                    f"decoding takes one draw, but params['{site['name']}'] has shape "
                    f"{np.shape(value)} and the site has shape {shape}. Pick one draw, or map "
                    "over the draws with jax.vmap."
                )
        return value

    return partial(handlers.substitute(model, substitute_fn=value_of), *args, **kwargs)


class _Layout(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, np.ndarray]
    plate_rank: int


def _find_layout(model: Callable[[], Any]) -> _Layout:
    sites: dict[str, Message] = {}
    drawn: set[str] = set()

    def note_draw(site: Message) -> Any:
        if site["type"] == "sample" and site["value"] is None and not site["is_observed"]:
            drawn.add(site["name"])

    def run() -> None:
        noting = handlers.substitute(model, substitute_fn=note_draw)
        trace = handlers.trace(handlers.seed(noting, 0)).get_trace()
        sites.update((name, site) for name, site in trace.items() if site["type"] == "sample")

    jax.eval_shape(run)
    latents = {name: site for name, site in sites.items() if name in drawn}
    values = {name: choices_of(site["fn"]) for name, site in latents.items()}
    if missing := [name for name, found in values.items() if found is None]:
        raise ValueError(
            f"decoding needs a value for every latent that cannot be enumerated, but `params` has "
            f"none for {', '.join(map(repr, missing))}. Pass one draw from `get_samples()`."
        )
    ranks = [len(full_shape(s)) - s["fn"].event_dim - time_rank_of(s) for s in sites.values()]
    shapes = {name: full_shape(site) for name, site in latents.items()}
    return _Layout(shapes, values, max(ranks, default=0))  # type: ignore[arg-type]


def _weights(model: Callable[[], Any], reducer: Reducer) -> tuple[dict[str, Any], _Layout]:
    with numpyro_internals.using_stack([]):
        layout = _find_layout(model)
        tilts = {
            n: jnp.zeros((*shape, len(layout.values[n]))) for n, shape in layout.shapes.items()
        }
        total = jax.value_and_grad(
            lambda tilts: _total(model, Enumerator(tilts, layout.plate_rank, reducer))
        )
        weight, gradient = jax.jit(total)(tilts)
    if type(reducer) is Reducer:  # data that no path explains has no posterior
        gradient = {
            name: jnp.where(jnp.isfinite(weight), x, jnp.nan) for name, x in gradient.items()
        }
    return gradient, layout


def _total(model: Callable[[], Any], enumerator: Enumerator) -> Any:
    with handlers.trace() as trace, enumerator:
        model()
    plate_rank = -enumerator.first_available_dim - 1
    factors, plates_of = [], {}
    for name, site in trace.items():
        if site["type"] != "sample":
            continue
        log_prob = site["fn"].log_prob(site["value"])
        log_prob = log_prob if site["scale"] is None else site["scale"] * log_prob
        log_prob = log_prob.sum(tuple(range(time_rank_of(site))))
        if name in enumerator.dims:
            plates_of[name] = plates_in(log_prob.shape, plate_rank)
            if not enumerator.reducer.shares_when_dead:
                log_prob = jnp.where(live(site), log_prob, 0)
            if LAST_STATE not in site:
                tilt = jnp.moveaxis(
                    with_rank(enumerator.tilts[name], -enumerator.dims[name]), -1, 0
                )
                log_prob = log_prob + jnp.where(live(site), tilt, 0)
        factors.append(_as_factor(name, log_prob, enumerator.dims, plate_rank))
    remaining = eliminate(factors, list(plates_of), plates_of, enumerator.reducer)
    return sum((factor.table.sum() for factor in remaining), start=0.0)


def _as_factor(site: str, log_prob: Any, dims: dict[str, int], plate_rank: int) -> Factor:
    log_prob = with_rank(log_prob, plate_rank + len(dims))
    names = [name for name in sorted(dims, key=dims.__getitem__) if log_prob.shape[dims[name]] > 1]
    shape = [log_prob.shape[dims[name]] for name in names]
    table = log_prob.reshape((*shape, *log_prob.shape[len(dims) :]))
    return Factor(table, tuple(names), plates_in(table.shape, plate_rank), site)
