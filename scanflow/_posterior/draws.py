"""Checking that the draws given to `Posterior` match the model's latents and params."""

from collections.abc import Container, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers

from scanflow._compat.tracebacks import warn
from scanflow._goal import Goal
from scanflow._ir.graph import Var
from scanflow._ir.trees import is_float
from scanflow._trace.frame import current_mode
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._types import Array, PyTree, Shape


def checked_draws(
    info: ModelInfo, draws: Mapping[str, ArrayLike]
) -> tuple[dict[str, np.ndarray], int]:
    """Check the draws' names and shapes, and return those that the model needs and their number."""
    for name in (name for name, site in info.of_kind("observed").items() if site.is_unset):
        raise ValueError(
            f"site '{name}' is conditioned on a series shorter than its loop, so its last steps "
            "have no data. Fit only the span of the data, and give `forecast` the longer span."
        )
    if missing := [n for n, x in info.latents.items() if n not in draws and x.choices is None]:
        raise ValueError(
            f"the draws lack the latent {', '.join(map(repr, missing))}, which is neither summed "
            "nor integrated out. Pass all of `get_samples()`, and the model that was fitted. "
            "Draws of `_white` or `_packed` coordinates are not enough; `Predictive` turns them "
            "into draws of their site."
        )
    found = {}
    for name, site in info.sites.items():
        if site.is_unset and site.shape is not None and name in draws:
            found[name] = np.asarray(draws[name])
            _check_shape(name, site.shape, found[name].shape)
    counts = {name: len(values) for name, values in found.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"every site must have equally many draws, but there are {counts}.")
    others = (len(x) for x in jax.tree.leaves(dict(draws)) if np.ndim(x))
    return found, next(iter(counts.values()), None) or next(others, 1)


def _check_shape(name: str, shape: Shape, given: Shape) -> None:
    if len(given) == len(shape) + 1 and given[1:] == shape and given[0]:
        return
    if len(given) == len(shape) + 2:
        remedy = "Pass the MCMC itself, or `get_samples()` without `group_by_chain`."
    elif len(given) <= len(shape):
        remedy = "Give every array a leading axis of draws."
    else:
        remedy = "Pass the data that these draws were fitted to, and new data to `forecast`."
    raise ValueError(
        f"site '{name}' has shape {shape} on these data, so its draws must have one more axis in "
        f"front, but they have shape {given}. {remedy}"
    )


def check_params(model: Model, info: ModelInfo, drawn: Container[str], may_be_svi: bool) -> None:
    """Complain about a param that a site reads, but whose value in the fit is unknown.

    One with a random initial value is an error. Any other gets a warning if the draws may be from
    SVI, which would have changed it.
    """
    random = info.random_params()
    unset = {
        n: x for n, x in info.unset_params.items() if n not in drawn and (may_be_svi or n in random)
    }
    read = _params_read(model, unset) if unset else []
    if random.intersection(read):
        raise ValueError(
            f"the param '{min(random.intersection(read))}' starts at a random value, so the draws "
            "do not say what it was in the fit. Pass `handlers.substitute(model, params)` as the "
            "model, with SVI's params or with values that you also gave to the fit."
        )
    if read:
        warn(
            f"the param '{read[0]}' keeps its initial value. If SVI fitted it, pass "
            "`handlers.substitute(model, svi_result.params)` as the model."
        )


def _params_read(model: Model, params: Mapping[str, PyTree]) -> list[str]:
    """Return the names of those `params` that some site depends on.

    A neural network module whose weights are sampled still declares params, but no site reads them.
    """

    def as_source(name: str, leaf: Array) -> Array:
        source = current_mode().goal.source
        assert source is not None
        leaf = jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, Var) else leaf
        is_fitted = isinstance(leaf, float) or (hasattr(leaf, "dtype") and is_float(leaf))
        return leaf + source(name) if is_fitted else leaf

    def run() -> None:
        # They are substituted, since a module that finds no param makes one and uses its own copy.
        values = {name: jax.tree.map(partial(as_source, name), x) for name, x in params.items()}
        handlers.substitute(model, values)()

    try:
        info = ModelInfo(run, Goal(acceleration="none"))
    except jax.errors.JAXTypeError:  # Python or NumPy code reads a param, so take all as read
        return list(params)
    read = frozenset().union(*info.densities_read.values(), *info.deterministics_read().values())
    return [name for name in params if name in read]
