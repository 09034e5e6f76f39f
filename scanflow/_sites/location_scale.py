"""Reading a site as `transform(loc + scale * shock)`, for a shock with a standard distribution."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist
from numpyro.distributions import Distribution, transforms
from numpyro.distributions.transforms import Transform

from scanflow._sites.layers import unwrapped
from scanflow._sites.masked import has_mask
from scanflow._types import Array

_UNIVARIATE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic, dist.Gumbel)
_BIJECTIONS = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)


class LocationScale(NamedTuple):
    """A site's distribution, split into a location-scale `core` and the bijections after it.

    `core` is the distribution of `loc + scale * shock`. Densities have one term for each of its
    events.
    """

    core: Distribution
    bijections: list[Transform]

    def from_shocks(self, shocks: Array) -> tuple[Array, Array]:
        """Return the site's value, and the shocks' log density or NaN for invalid parameters."""
        core = self.core
        if isinstance(core, dist.MultivariateNormal):
            value = core.loc + (core.scale_tril * shocks[..., None, :]).sum(-1)
            scale, law = jnp.diagonal(core.scale_tril, 0, -2, -1), dist.Normal()
        else:
            value, scale = core.loc + core.scale * shocks, core.scale
            law = type(core)(*[core.df] if isinstance(core, dist.StudentT) else [], 0.0, 1.0)
        terms = jnp.where((scale >= 0) & jnp.isfinite(value), law.log_prob(shocks), jnp.nan)
        for bijection in self.bijections:
            value = bijection(value)
        return value, terms.sum(range(-core.event_dim, 0))

    def to_shocks(self, value: Array) -> tuple[Array, Array]:
        """The shocks that give a value, and how far rounding alone can move them."""
        core = self.core
        for bijection in self.bijections[::-1]:
            value = bijection.inv(value)
        residual = value - core.loc
        if isinstance(core, dist.MultivariateNormal):
            tril = jnp.broadcast_to(core.scale_tril, residual.shape + residual.shape[-1:])
            shocks = solve_triangular(tril, residual[..., None], lower=True)[..., 0]
            scale = jnp.diagonal(tril, 0, -2, -1)
        else:
            shocks, scale = _ratio(residual, core.scale), core.scale
        size = jnp.abs(value) + jnp.abs(core.loc) + bool(self.bijections)
        return shocks, _ratio(size * jnp.finfo(shocks.dtype).eps, scale)

    def as_normal(self) -> Distribution:
        """Return the same distribution, but with standard normal shocks."""
        core = self.core
        normal = core if core.event_shape else dist.Normal(core.loc, core.scale)
        return dist.TransformedDistribution(normal, self.bijections) if self.bijections else normal


def _ratio(size: Array, scale: Array) -> Array:
    return jnp.where(scale == 0, 0, size / scale)


def location_scale(fn: Distribution) -> LocationScale | None:
    """Return the location-scale form of `fn`, or None if it has none.

    Subclasses of the known families do not count, since they may have another density.
    """
    core, bijections = unwrapped(fn), []
    is_transformed = type(core) in (dist.TransformedDistribution, dist.LogNormal)
    if is_transformed and not has_mask(core.base_dist):
        core, bijections = unwrapped(core.base_dist), core.transforms
    is_known = type(core) in (*_UNIVARIATE, dist.MultivariateNormal)
    if is_known and all(type(x) in _BIJECTIONS for x in bijections):
        return LocationScale(core, bijections)
    return None
