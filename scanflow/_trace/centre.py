"""Running a model with its latents at typical values of their priors, without random draws."""

from collections.abc import Mapping
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to

from scanflow._compat.numpyro_internals import Message
from scanflow._goal import Goal
from scanflow._sites.layers import unwrapped
from scanflow._sites.record import full_shape
from scanflow._trace.frame import FRAMES, stating
from scanflow._trace.model_info import Model, is_discrete
from scanflow._tuning import with_data_as_given
from scanflow._types import Array

Values = Mapping[str, np.ndarray]


def _typical(fn: Distribution) -> tuple[Array, Array]:
    """A central value of a continuous prior, and its spread in unconstrained coordinates."""
    core = unwrapped(fn)
    if isinstance(core, dist.LogNormal):  # its mean can be far out in its tail
        return jnp.exp(core.loc), core.scale
    transform = biject_to(core.support)
    value, spread = transform(jnp.zeros(transform.inverse_shape(core.shape()))), jnp.ones(())
    # A moment may be missing, divide by zero in Python, or fail on tracers. It is only a hint.
    with suppress(Exception):
        mean = jnp.broadcast_to(core.mean, core.shape()).astype(float)
        coordinates = transform.inv(mean)
        value = jnp.where(jnp.isfinite(coordinates).all(), mean, value)
        if coordinates.shape == mean.shape:
            slope = jax.jvp(transform.inv, (mean,), (jnp.ones_like(mean),))[1]
            spread = jnp.sqrt(core.variance) * slope
    return value, spread


def trace_at_centre(model: Model, given: Values, spreads: dict[str, Array]) -> dict[str, Message]:
    """Trace the model as written, with each latent that is not given at a typical value."""

    def typical(site: Message) -> Array | None:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        shape, name = full_shape(site), site["name"]
        if is_discrete(site):
            return site["fn"].support.feasible_like(jnp.zeros(shape, int))
        value, spread = _typical(site["fn"])
        if not FRAMES:
            spreads[name] = spread
        return jnp.broadcast_to(value, shape).astype(float)

    model = handlers.substitute(model, given)
    # Precomputing what follows from these fixed values would compile each operation.
    with with_data_as_given(), stating(Goal(acceleration="none")), handlers.trace() as trace:
        handlers.substitute(model, substitute_fn=typical)()
    return trace


def unconstrained(site: Message) -> Array:
    return biject_to(site["fn"].support).inv(site["value"])
