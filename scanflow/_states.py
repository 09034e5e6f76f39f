"""Recovering the states that inference summed or integrated out, given one draw of the rest."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers

from scanflow._accelerate.accelerated import Accelerated
from scanflow._chains.terms import MEAN, PROBABILITY, VARIANCE
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import QueryKind
from scanflow._ir.trees import map_leaves
from scanflow._primitives.decoding import Hidden, Results, run_query
from scanflow._trace.frame import FRAMES, real_handlers
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._trace.proxies import planned_shape
from scanflow._types import Array, Key

Params = Mapping[str, ArrayLike]


class Moments(NamedTuple):
    """The posterior mean and variance of each coordinate of a site that is integrated out."""

    mean: Array
    variance: Array


def viterbi(model: Callable, params: Params, *args: object, **kwargs: object) -> dict[str, Array]:
    """The most probable joint value of the hidden sites, given the data and `params`.

    Args:
        model: A NumPyro model, which is called with `args` and `kwargs`.
        params: One draw of its continuous latents, constrained, as in `get_samples()`.

    Returns:
        For each site that is summed or integrated out, values that can be substituted back.
    """
    return _paths(given_one_draw(model, params, args, kwargs), "mode", None)


def sample_states(
    rng_key: Key, model: Callable, params: Params, *args: object, **kwargs: object
) -> dict[str, Array]:
    """One joint draw of the hidden sites from their posterior. Otherwise like `viterbi`."""
    return _paths(given_one_draw(model, params, args, kwargs), "draw", rng_key)


def smooth(
    model: Callable, params: Params, *args: object, **kwargs: object
) -> dict[str, Array | Moments]:
    """Each hidden entry's posterior, given all the data. The arguments are those of `viterbi`.

    Returns:
        For a discrete site, the probability of being live and at each of its k values, of shape
        `(T, *batch, k)`. For one that is integrated out, `(mean, variance)`.
    """
    return _marginals(given_one_draw(model, params, args, kwargs), "smooth")


def filter(
    model: Callable, params: Params, *args: object, **kwargs: object
) -> dict[str, Array | Moments]:
    """Like `smooth` for the sites in loops, but each step is given only the data up to it."""
    return _marginals(given_one_draw(model, params, args, kwargs), "filter")


def _query(model: Model, kind: QueryKind, key: Key | None = None) -> tuple[Hidden, Results]:
    hidden = Hidden.of(ModelInfo(model))
    results, flags = run_query(model, hidden, kind, key)
    flags.warn()
    return hidden, results


def _paths(model: Model, kind: QueryKind, key: Key | None) -> dict[str, Array]:
    hidden, results = _query(model, kind, key)
    return hidden.paths(results)


def _marginals(model: Model, kind: QueryKind) -> dict[str, Array | Moments]:
    hidden, results = _query(model, kind)
    marginals: dict[str, Array | Moments] = {}
    for name, own in results.items():
        if name in hidden.choices:
            shape = (*hidden.info.sites[name].batch_shape, len(hidden.choices[name]))
            marginals[name] = own[PROBABILITY].reshape(shape)
        elif MEAN in own:
            marginals[name] = Moments(own[MEAN], own[VARIANCE])
    return marginals


def given_one_draw(model: Callable, params: Params, args: tuple, kwargs: dict) -> Model:
    """Bind the model to its arguments, and substitute one draw for its latents and params."""
    if not callable(model) or not isinstance(params, Mapping):
        raise TypeError(
            "decoding takes a model and then a dict with one draw of its continuous latents, but "
            f"got {type(model).__name__} and {type(params).__name__}. With none, pass {{}}."
        )

    stack = real_handlers()
    is_in_model = any(handler.fn is not None for handler in stack)
    if not is_in_model and any(isinstance(h, (handlers.do, handlers.condition)) for h in stack):
        raise ValueError(
            "scanflow decodes a model by itself, so a `do` or `condition` around this call would "
            "have no effect. Apply it to the model."
        )
    if isinstance(model, Accelerated) and model.filtered:
        model = model.filtered
        params = {name: x for name, x in params.items() if name not in model.plan.methods}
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

    return partial(handlers.substitute(model, substitute_fn=value_of), *args, **kwargs)
