"""Marginal and conditional distributions of an event with some coordinates missing.

`Marginal` scores the observed coordinates, and `Completion` is the distribution of the missing ones
given those. Both are trivial for independent coordinates. The multivariate normal and Student t,
with location `m` and scale matrix `S = L L^T`, need some algebra.

The missing coordinates differ between entries, so they cannot be sliced out under `jit`. With `M =
diag(~missing)`, they are instead made independent, with unit scale and zero residual:

    C = M S M + (I - M)        r = M (y - m)        d = r^T C^-1 r

`C` has the determinant of the observed block of `S`, and `d` is the squared Mahalanobis distance of
the `k` observed coordinates. For the normal, the marginal log density is therefore

    -(d + k log(2 pi) + log det C) / 2

A conditional draw corrects a joint draw `e ~ N(0, S)` by regression (Matheron's rule):

    x = m + e + S C^-1 (r - M e)

For the Student t, `e` is first multiplied by `sqrt((df + d) / u)`, where `u ~ Chi2(df + k)`.

Values and `missing` have shape `(..., D)`, and the matrices `(..., D, D)`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.special import gammaln
from numpyro import distributions as dist
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.discrete import ZeroInflatedProbs

from scanflow._ir.trees import where
from scanflow._sites.layers import Wrapper, masked_coordinates, unwrapped, with_valid_parameters
from scanflow._sites.pseudo_prior import PseudoPrior
from scanflow._types import Array, Key, Mask

_ELLIPTICAL = (dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.MultivariateStudentT)


def has_marginals(fn: Distribution) -> bool:
    """Whether the exact marginal of any subset of the coordinates of `fn` is available."""
    core = unwrapped(fn)
    return not core.event_shape or type(core) in _ELLIPTICAL


def _indexes_by_value(fn: Distribution) -> bool:
    """Whether `log_prob` uses the value as an index, as a Categorical's does."""
    core = unwrapped(fn)
    if isinstance(core, ZeroInflatedProbs):
        return _indexes_by_value(core.base_dist)
    if isinstance(core, dist.MixtureGeneral):
        return any(map(_indexes_by_value, core.component_distributions))
    return isinstance(core, (dist.CategoricalProbs, dist.CategoricalLogits))


def as_support_type(fn: Distribution, value: Array) -> Array:
    """Cast categories stored as floats to integers, so that `log_prob` can index with them.

    A NaN or a fraction becomes -1, which is outside the support. The values of other distributions
    are returned unchanged.
    """
    if not _indexes_by_value(fn) or not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return where(value == jnp.floor(value), value, -1).astype(int)


def observed_factor(scale_tril: Array, missing: Mask) -> Array:
    """Return the Cholesky factor of the covariance, with missing coordinates made standard."""
    rows = where(missing[..., None], 0, scale_tril)
    covariance = jnp.einsum("...ik,...jk->...ij", rows, rows, precision="highest")
    return jnp.linalg.cholesky(covariance + missing[..., None] * jnp.eye(missing.shape[-1]))


def _distance(core: Distribution, value: Array, missing: Mask) -> tuple[Array, Array, Array]:
    """Return the residual `r`, the Cholesky factor of `C`, and the squared distance `d`."""
    residual = where(missing, 0, where(missing, 0, value) - core.loc)
    factor = observed_factor(core.scale_tril, missing)
    factor = jnp.broadcast_to(factor, residual.shape + residual.shape[-1:])
    whitened = solve_triangular(factor, residual[..., None], lower=True)
    return residual, factor, (whitened**2).sum((-2, -1))


def _marginal_log_prob(core: Distribution, value: Array, missing: Mask) -> Array:
    """Return the log density of the observed coordinates under the unwrapped distribution `core`.

    There is one term for each event of `core`, so one for each coordinate if it is univariate.
    """
    if not core.event_shape:
        shape = jnp.broadcast_shapes(core.batch_shape, value.shape)
        valid = with_valid_parameters(core, jnp.broadcast_to(~missing, shape))
        value = as_support_type(core, value)
        feasible = jnp.asarray(valid.support.feasible_like(value), value.dtype)
        return where(missing, 0, valid.log_prob(where(missing, feasible, value)))
    _, factor, distance = _distance(core, value, missing)
    size, log_det = (~missing).sum(-1), jnp.log(jnp.diagonal(factor, 0, -2, -1)).sum(-1)
    if not isinstance(core, dist.MultivariateStudentT):
        return -(distance + size * np.log(2 * np.pi)) / 2 - log_det
    df = core.df
    constant = gammaln((df + size) / 2) - gammaln(df / 2) - size / 2 * jnp.log(df * np.pi)
    return constant - log_det - (df + size) / 2 * jnp.log1p(distance / df)


def complete(fn: Distribution, value: Array, missing: Mask, key: Key) -> Array:
    """Return `value` with its missing coordinates drawn from `fn`, given the others."""
    core = unwrapped(fn)
    shape = jnp.broadcast_shapes(fn.shape(), value.shape)
    if type(core) not in _ELLIPTICAL:
        drawn = fn.expand(shape[: len(shape) - fn.event_dim]).sample(key)
        return where(missing, drawn, value)
    noise_key, scale_key = jax.random.split(key)
    tril = jnp.broadcast_to(core.scale_tril, shape + shape[-1:])
    noise = (tril * jax.random.normal(noise_key, shape)[..., None, :]).sum(-1)
    residual, factor, distance = _distance(core, jnp.broadcast_to(value, shape), missing)
    if isinstance(core, dist.MultivariateStudentT):
        chi_square = dist.Chi2(jnp.broadcast_to(core.df + (~missing).sum(-1), distance.shape))
        noise *= jnp.sqrt((core.df + distance) / chi_square.sample(scale_key))[..., None]
    # Matheron's rule: shift the joint draw by the regression on its error at the observed part.
    weights = cho_solve((factor, True), where(missing, 0, residual - noise)[..., None])
    shift = jnp.einsum("...ik,...jk,...jl->...i", tril, tril, weights, precision="highest")
    return where(missing, core.loc + noise + shift, value)


class Marginal(Wrapper):
    """Scores only the coordinates that are not `missing`.

    If `base_dist` has no exact marginals, an event with any missing coordinate scores NaN.
    """

    pytree_data_fields = ("base_dist", "missing")

    def __init__(self, base_dist: Distribution, missing: Mask) -> None:
        self.base_dist, self.missing = base_dist, missing
        shape = jnp.broadcast_shapes(base_dist.shape(), missing.shape)
        super().__init__(shape[: len(shape) - base_dist.event_dim], base_dist.event_shape)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        value, missing = jnp.broadcast_arrays(value, jnp.broadcast_to(self.missing, self.shape()))
        if not has_marginals(self.base_dist):
            is_partial = missing.any(range(-self.event_dim, 0))
            return where(is_partial, jnp.nan, self.base_dist.log_prob(value))
        core = unwrapped(self.base_dist)
        terms = _marginal_log_prob(core, value, missing | masked_coordinates(self.base_dist))
        return terms.sum(range(core.event_dim - self.event_dim, 0))

    def sample(self, key: Key, sample_shape: tuple = ()) -> Array:
        return self.base_dist.expand(self.batch_shape).sample(key, sample_shape)


class Completion(Distribution):
    """The distribution of the missing coordinates of `data`, given the observed ones.

    A value has the shape of the whole event. Its coordinates at the observed positions are unused,
    so they count as dead and are scored by a pseudo-prior.
    """

    pytree_data_fields = ("marginal", "data")

    def __init__(self, marginal: Marginal, data: Array) -> None:
        self.marginal, self.data = marginal, data
        super().__init__(marginal.batch_shape, marginal.event_shape)

    @property
    def support(self) -> constraints.Constraint:
        return self.marginal.support

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        missing, base = self.marginal.missing, self.marginal.base_dist
        value, missing = jnp.broadcast_arrays(value, jnp.broadcast_to(missing, self.shape()))
        whole = base.log_prob(as_support_type(base, where(missing, value, self.data)))
        core = unwrapped(base)
        support = constraints.real if core.event_shape else core.support
        dead = where(missing, 0, PseudoPrior(support, 0, None).log_prob(value, ~missing))
        return whole - self.marginal.log_prob(self.data) + dead.sum(range(-self.event_dim, 0))

    def sample(self, key: Key, sample_shape: tuple = ()) -> Array:
        data = jnp.broadcast_to(self.data, self.shape(sample_shape))
        missing = jnp.broadcast_to(self.marginal.missing, data.shape)
        return complete(self.marginal.base_dist, data, missing, key)


def family_of(fn: Distribution) -> str:
    """The name of the user's class of distribution."""
    core = unwrapped(fn)
    return family_of(core.marginal) if isinstance(core, Completion) else type(core).__name__
