"""Recovering the states that inference summed or integrated out, given one draw of the rest."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers

from scanflow._accelerate.accelerated import Accelerated
from scanflow._chains.terms import MEAN, PROBABILITY, VARIANCE
from scanflow._data import as_numpy
from scanflow._filtering import Filtering
from scanflow._goal import QueryKind
from scanflow._ir.trees import map_leaves
from scanflow._primitives.decoding import Hidden, Results, run_query, with_one_draw
from scanflow._trace.frame import real_handlers
from scanflow._trace.model_info import Model, ModelInfo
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
        params: One draw of its continuous latents, constrained, as `Posterior.sample` gives them.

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
    hidden, results = _query(given_one_draw(model, params, args, kwargs), "smooth")
    return _marginals(hidden.info, results)


def filter(
    model: Callable, params: Params, *args: object, **kwargs: object
) -> dict[str, Array | Moments]:
    """Like `smooth` for every latent in a loop, but each step is given only the data up to it.

    Any values that `params` has for those latents are ignored. The answer is exact where they can
    be summed or integrated out, and otherwise comes from a particle filter.
    """
    params = _checked(model, params)
    filtering = Filtering(model, (args, kwargs), params)
    results = filtering.filter({n: x for n, x in params.items() if filtering.holds(n)})
    return _marginals(filtering.info, results)


def _query(model: Model, kind: QueryKind, key: Key | None = None) -> tuple[Hidden, Results]:
    hidden = Hidden.of(ModelInfo(model))
    results, flags = run_query(model, hidden, kind, key)
    flags.warn()
    return hidden, results


def _paths(model: Model, kind: QueryKind, key: Key | None) -> dict[str, Array]:
    hidden, results = _query(model, kind, key)
    return hidden.paths(results)


def _marginals(info: ModelInfo, results: Results) -> dict[str, Array | Moments]:
    marginals: dict[str, Array | Moments] = {}
    for name, own in results.items():
        site = info.sites.get(name)
        if MEAN in own:
            shape = site.shape if site and site.shape is not None else own[MEAN].shape
            marginals[name] = Moments(own[MEAN].reshape(shape), own[VARIANCE].reshape(shape))
        elif site and site.choices is not None:
            marginals[name] = own[PROBABILITY].reshape(*site.batch_shape, len(site.choices))
    return marginals


def _checked(model: Callable, params: Params) -> Params:
    """`params` with NaN at any entries that are masked, as `Posterior.sample` masks dead ones."""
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
    return map_leaves(as_numpy, dict(params), np.ma.MaskedArray)


def given_one_draw(model: Callable, params: Params, args: tuple, kwargs: dict) -> Model:
    """Bind the model to its arguments, and substitute one draw for its latents and params."""
    params = _checked(model, params)
    if isinstance(model, Accelerated) and model.filtered:
        model = model.filtered
        params = {name: x for name, x in params.items() if name not in model.plan.methods}
    return with_one_draw(partial(model, *args, **kwargs), params)
