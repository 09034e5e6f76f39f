"""Splitting a site's log density among the coordinates of its events."""

import math

import jax.numpy as jnp
from numpyro.distributions import Distribution

from scanflow._sites.gaps import Marginal, as_support_type
from scanflow._sites.layers import (
    each_entry,
    is_wrapper,
    masked_coordinates,
    unwrapped,
    with_event_axes,
)
from scanflow._types import Array


def log_prob_by_coordinate(fn: Distribution, value: Array) -> Array:
    """Return one term per coordinate, such that they add up to each live entry's log density.

    Coordinates that `to_event` has joined keep their own terms. Those of any other event get equal
    shares.
    """
    return each_entry(fn, _of_own, jnp.broadcast_to(value, fn.shape()))


def _of_own(fn: Distribution, value: Array) -> Array:
    core = unwrapped(fn)
    if core.event_shape:
        share = fn.log_prob(value) / math.prod(fn.event_shape)
        return jnp.broadcast_to(with_event_axes(share, fn.event_dim), value.shape)
    is_unscored = masked_coordinates(fn)
    while is_wrapper(fn):
        is_unscored |= fn.missing if isinstance(fn, Marginal) else False
        fn = fn.base_dist
    return jnp.where(is_unscored, 0, core.log_prob(as_support_type(core, value)))
