"""Reading the parameters of a normal site, through its plates, masks, loops and branches.

The Gaussian chains need each normal site in one form, however it was written:

    value = loc + scale * noise      independent coordinates; `scale` has shape (..., D)
    value = loc + scale @ noise      joint; `scale` is a Cholesky factor of shape (..., D, D)

Here `noise` is standard normal, and `loc` has the site's shape `(..., D)`, which may also be `()`
in the first case. Exits, masks and gaps all become one boolean array of that shape, `is_scored`.
A log-normal site has the form of its log.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist
from numpyro.distributions import Distribution

from scanflow._compat.numpyro_internals import mask_of
from scanflow._ir.trees import where
from scanflow._sites.gaps import Completion, Marginal
from scanflow._sites.layers import Branched, Reached, Stacked, with_event_axes
from scanflow._types import Mask, Traced


class NormalForm(NamedTuple):
    """The parameters of a normal site. They are meaningless where `is_scored` is false.

    Attributes:
        loc: The mean, with the shape of the site.
        scale: The standard deviation of each coordinate, or, with one more axis, a Cholesky factor.
        is_scored: Which coordinates enter the density, with the shape of the site.
    """

    loc: Traced
    scale: Traced
    is_scored: Traced

    @property
    def is_joint(self) -> bool:
        return len(self.scale.shape) > len(self.loc.shape)

    @property
    def spread(self) -> Traced:
        """Each coordinate's standard deviation, given those before it."""
        return jnp.diagonal(self.scale, 0, -2, -1) if self.is_joint else self.scale

    @property
    def is_valid(self) -> Traced:
        """Which coordinates are unscored, or have a finite mean and a finite, non-negative scale.

        A Kalman filter squares the scale, so it would not notice a negative one.
        """
        return ~self.is_scored | (
            jnp.isfinite(self.loc) & jnp.isfinite(self.spread) & (self.spread >= 0)
        )

    def normal_value(self, value: Traced) -> Traced:
        """Return the normal variable behind a value of the site, or 0 where it is not scored."""
        return jnp.where(self.is_scored, value, 0)

    def as_joint(self) -> "NormalForm":
        """Return the same distribution with a matrix for its scale."""
        if self.is_joint:
            return self
        is_diagonal = jnp.eye(self.loc.shape[-1], dtype=bool)
        return self._replace(scale=where(is_diagonal, self.scale[..., None], 0))

    def only_where(self, mask: Mask, event_rank: int) -> "NormalForm":
        return self._replace(is_scored=self.is_scored & with_event_axes(mask, event_rank))

    def of_shape(self, shape: tuple[int, ...]) -> "NormalForm":
        scale = jnp.broadcast_to(self.scale, shape + shape[-1:] * self.is_joint)
        loc, is_scored = jnp.broadcast_to(self.loc, shape), jnp.broadcast_to(self.is_scored, shape)
        return type(self)(loc.astype(float), scale.astype(float), is_scored)


class LogNormalForm(NormalForm):
    """The parameters of the log of a log-normal site."""

    def normal_value(self, value: Traced) -> Traced:
        return jnp.log(jnp.where(self.is_scored, value, 1))


def normal_form(fn: Distribution, may_be_masked: bool) -> NormalForm | None:
    """Return the `NormalForm` of `fn`, or None unless all branches are normal, or all log-normal.

    Without `may_be_masked`, a distribution with a mask also gives None.
    """
    if type(fn) in (dist.Normal, dist.LogNormal):
        kind = NormalForm if type(fn) is dist.Normal else LogNormalForm
        loc, scale = (jnp.broadcast_to(x, fn.shape()) for x in (fn.loc, fn.scale))
        return kind(loc, scale, jnp.array(True)).of_shape(fn.shape())
    if type(fn) is dist.MultivariateNormal:
        loc = jnp.broadcast_to(fn.loc, fn.shape())
        tril = jnp.broadcast_to(fn.scale_tril, loc.shape + loc.shape[-1:])
        return NormalForm(loc, tril, jnp.array(True)).of_shape(fn.shape())
    if isinstance(fn, Stacked):
        return fn.map(lambda step: normal_form(step, may_be_masked))
    if isinstance(fn, Branched):
        return _of_branches(fn, may_be_masked)
    if isinstance(fn, Reached):
        form = normal_form(fn.base, may_be_masked)
        return form and form.only_where(fn.live, fn.event_dim)
    if type(fn) is dist.MaskedDistribution and (may_be_masked or mask_of(fn) is True):
        form = normal_form(fn.base_dist, may_be_masked)
        return form and form.only_where(jnp.asarray(mask_of(fn)), fn.event_dim)
    if isinstance(fn, Marginal):
        form = normal_form(fn.base_dist, may_be_masked)
        return form and form.of_shape(fn.shape()).only_where(~fn.missing, 0)
    if isinstance(fn, Completion):
        form = normal_form(fn.marginal.base_dist, may_be_masked)
        return form and _given_the_rest(form.of_shape(fn.shape()), fn)
    if type(fn) in (dist.Independent, dist.ExpandedDistribution):
        form = normal_form(fn.base_dist, may_be_masked)
        return form and form.of_shape(fn.shape())
    return None


def _given_the_rest(form: NormalForm, fn: Completion) -> NormalForm:
    """Condition `form` on the observed coordinates of a `Completion`.

    Only the missing coordinates are scored in the result. The others are dead, and integrate to 1.
    """
    missing = jnp.broadcast_to(fn.marginal.missing, fn.shape())
    if not form.is_joint:
        return form.only_where(missing, 0)
    # Permute the observed coordinates (o) before the missing ones (m), and factorise again. The
    # conditional mean is then loc_m + L_mo L_oo^-1 (data_o - loc_o), and its factor is L_mm.
    is_placed = jnp.argsort(missing, stable=True)[..., None] == jnp.arange(missing.shape[-1])
    order = is_placed.astype(form.scale.dtype)
    times = partial(jnp.matmul, precision="highest")
    rows = times(order, form.scale)
    factor = jnp.linalg.cholesky(times(rows, rows.mT))
    residual = where(missing, 0, where(missing, 0, fn.data) - form.loc)
    noise = solve_triangular(factor, times(order, residual[..., None]), lower=True)
    factor, noise = times(times(order.mT, factor), order), times(order.mT, noise)
    shift = times(factor, where(missing[..., None], 0, noise))[..., 0]
    is_open = missing[..., None] & missing[..., None, :]
    scale = where(is_open, factor, jnp.eye(missing.shape[-1]))
    return NormalForm(form.loc + shift, scale, form.is_scored & missing)


def _of_branches(fn: Branched, may_be_masked: bool) -> NormalForm | None:
    """Select at each entry the normal form of the branch taken."""
    options = [normal_form(option, may_be_masked) for option in fn.options]
    forms = [form.of_shape(fn.shape()) for form in options if form is not None]
    if len(forms) < len(options) or len(set(map(type, forms))) > 1:
        return None
    if any(form.is_joint for form in forms):
        forms = [form.as_joint() for form in forms]
    result = forms[0]
    for form, option in zip(forms[1:], fn.options[1:], strict=True):
        taken = with_event_axes(option.live, fn.event_dim)
        result = type(form)(
            where(taken, form.loc, result.loc),
            where(with_event_axes(taken, form.is_joint), form.scale, result.scale),
            form.is_scored | result.is_scored,
        )
    return result
