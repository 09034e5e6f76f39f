"""Checking what the user gives to `fit`."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._fit.target import Target
from scanflow._goal import Method
from scanflow._posterior import convergence
from scanflow._posterior.posterior import Posterior
from scanflow._types import Key


def generator(key: Key | int) -> np.random.Generator:
    """The source of all the fit's random numbers. An integer stands for `jax.random.key` of it."""
    if jax_internals.is_staging() or jax_internals.is_tracer(key):
        raise ValueError(
            "sf.fit decides when to stop from its draws. Call it outside jit and vmap."
        )
    if isinstance(key, Integral):
        key = jax.random.key(int(key))
    try:
        words = np.asarray(jax.random.key_data(key))
    except TypeError:
        words = np.zeros(())
    if words.ndim != 1:
        raise TypeError(
            f"sf.fit takes one JAX key or an integer first, but got {type(key).__name__}. Write "
            "sf.fit(0, model, ...)."
        )
    return np.random.default_rng(words)


def check(model: Callable, chains: int, ess: float, max_draws: int) -> None:
    if not callable(model):
        raise TypeError(f"sf.fit takes a key and then a model, but got {type(model).__name__}.")
    rules = {
        "`chains` must be a positive integer": isinstance(chains, Integral) and chains > 0,
        "`ess` must be a positive number": isinstance(ess, Real) and 0 < ess < math.inf,
        f"`max_draws` must be an integer of at least {convergence.FEWEST_DRAWS} for each chain": (
            isinstance(max_draws, Integral)
            and isinstance(chains, Integral)
            and max_draws >= convergence.FEWEST_DRAWS * chains
        ),
    }
    if rule := next((rule for rule, holds in rules.items() if not holds), None):
        raise ValueError(
            f"sf.fit: {rule}. If the model has a keyword of that name, bind it with "
            "functools.partial."
        )


def veto(init: object, name: str, method: Method) -> str | None:
    """Give the planner a reason not to whiten a site that `init` has values for, or else None.

    Whitening would lose those starting values, since nothing computes its inverse.
    """
    is_given = method == "whiten" and isinstance(init, Mapping) and name in init
    return "`init` gives its starting values" if is_given else None


def starting_values(init: object, target: Target, chains: int) -> list[dict[str, np.ndarray]]:
    """The values that `init` gives to the sampled latents, for each chain."""
    shapes = {n: x.shape or () for n, x in target.info.latents.items() if x.choices is None}
    dtype = target.dtype
    if isinstance(init, Posterior):
        draws, size = init._contents.draws, init._contents.size
        # A masked entry has drifted anywhere, and a dead one may have been stored as NaN.
        usable = {
            name: x
            for name, x in draws.items()
            if shapes.get(name) == x.shape[1:] and not init._info.sites[name].has_mask
            if np.isfinite(x).all()
        }
        rows = ((np.arange(chains) + 0.5) * size / chains).astype(int)
        return [{n: np.asarray(x[row], dtype) for n, x in usable.items()} for row in rows]
    if not isinstance(init, (Mapping, type(None))):
        raise TypeError(
            f"`init` must be a dict of values or a Posterior, but is {type(init).__name__}."
        )
    values, known = {}, {*target.info.of_kind("latent", "deterministic"), *target.methods}
    for name, value in (init or {}).items():
        if target.methods.get(name) == "whiten":
            raise ValueError(
                f"`init` has values for site '{name}', which is whitened. Leave it out, or give "
                "sf.fit the model as it was written."
            )
        if name not in known:
            raise ValueError(
                f"`init` has a value for '{name}', which is no latent of the model. Those that "
                f"NUTS samples are {', '.join(map(repr, shapes))}."
            )
        if name in shapes:
            try:
                values[name] = np.broadcast_to(np.asarray(value, dtype), shapes[name])
            except ValueError:
                raise ValueError(
                    f"`init` has shape {np.shape(value)} for site '{name}', which has shape "
                    f"{shapes[name]}. Give one value, without an axis of chains or draws."
                ) from None
    return [values] * chains
