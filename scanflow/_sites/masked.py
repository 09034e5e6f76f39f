"""Finding the entries of a site that `handlers.mask` or `.mask()` keeps out of the density.

A masked entry differs from a dead one: the program reaches it, and may use its value.
"""

import jax.numpy as jnp
from numpyro.distributions import Distribution, MaskedDistribution

from scanflow._compat.numpyro_internals import mask_of
from scanflow._sites.distribution import entries_of
from scanflow._sites.gaps import Completion
from scanflow._sites.layers import (
    Branched,
    Reached,
    Stacked,
    each_entry,
    is_masked_off,
    is_wrapper,
    masked_coordinates,
    unwrapped,
)
from scanflow._types import Mask


def masked_entries(fn: Distribution, is_latent: bool) -> Mask | None:
    """Return which coordinates of the site's value are masked out, or None if `fn` has no mask.

    A latent under `mask(False)` does not count as masked: that is how NumPyro writes a flat prior.
    """

    def of_own(fn: Distribution) -> Mask:
        found = masked_coordinates(fn) & (not (is_latent and is_masked_off(fn)))
        if isinstance(core := unwrapped(fn), Completion):  # its other coordinates are data
            found |= ~core.marginal.missing
        return jnp.broadcast_to(found, fn.shape())

    fn = entries_of(fn)
    return each_entry(fn, of_own) if has_mask(fn) else None


def scored_entries(fn: Distribution, live: Mask | None) -> Mask:
    """Return which entries of an observed site are live and have an unmasked coordinate."""
    masked, live = masked_entries(fn, is_latent=False), jnp.asarray(True if live is None else live)
    return live if masked is None else live & ~masked.all(range(-fn.event_dim, 0))


def has_mask(fn: Distribution) -> bool:
    if isinstance(fn, Stacked):
        return has_mask(fn.template.skeleton)
    if isinstance(fn, Branched):
        return any(map(has_mask, fn.options))
    if isinstance(fn, Reached):
        return has_mask(fn.base)
    if isinstance(fn, MaskedDistribution) and mask_of(fn) is not True:
        return True
    return has_mask(fn.base_dist) if is_wrapper(fn) else isinstance(fn, Completion)
