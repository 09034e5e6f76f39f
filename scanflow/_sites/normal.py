"""Reading a site's law as a normal one, through the plates, masks and branches around it."""

from typing import NamedTuple

import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import Distribution

from scanflow._compat.numpyro_internals import mask_of
from scanflow._ir.trees import where
from scanflow._sites.gaps import Marginal
from scanflow._sites.layers import Branched, Reached, Stacked, with_event_axes
from scanflow._types import Mask, Traced


class NormalForm(NamedTuple):
    """`loc` and `counts` have the shape of the site. Outside `counts` nothing has meaning."""

    loc: Traced
    scale: Traced  # for each coordinate; or with one more axis, a Cholesky factor along the last
    counts: Traced

    @property
    def is_joint(self) -> bool:
        return len(self.scale.shape) > len(self.loc.shape)

    def as_joint(self) -> "NormalForm":
        if self.is_joint:
            return self
        is_diagonal = jnp.eye(self.loc.shape[-1], dtype=bool)
        return self._replace(scale=where(is_diagonal, self.scale[..., None], 0))

    def only_where(self, mask: Mask, event_rank: int) -> "NormalForm":
        return self._replace(counts=self.counts & with_event_axes(mask, event_rank))

    def of_shape(self, shape: tuple[int, ...]) -> "NormalForm":
        scale = jnp.broadcast_to(self.scale, shape + shape[-1:] * self.is_joint)
        loc, counts = jnp.broadcast_to(self.loc, shape), jnp.broadcast_to(self.counts, shape)
        return NormalForm(loc.astype(float), scale.astype(float), counts)


def normal_form(fn: Distribution, may_be_masked: bool) -> NormalForm | None:
    """None if the law is not normal in every branch."""
    if type(fn) is dist.Normal:
        loc, scale = (jnp.broadcast_to(x, fn.shape()) for x in (fn.loc, fn.scale))
        return NormalForm(loc, scale, jnp.array(True)).of_shape(fn.shape())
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
    if isinstance(fn, dist.MaskedDistribution) and (may_be_masked or mask_of(fn) is True):
        form = normal_form(fn.base_dist, may_be_masked)
        return form and form.only_where(jnp.asarray(mask_of(fn)), fn.event_dim)
    if isinstance(fn, Marginal):
        form = normal_form(fn.base_dist, may_be_masked)
        return form and form.of_shape(fn.shape()).only_where(~fn.missing, 0)
    if isinstance(fn, (dist.Independent, dist.ExpandedDistribution)):
        form = normal_form(fn.base_dist, may_be_masked)
        return form and form.of_shape(fn.shape())
    return None


def _of_branches(fn: Branched, may_be_masked: bool) -> NormalForm | None:
    options = [normal_form(option, may_be_masked) for option in fn.options]
    forms = [form.of_shape(fn.shape()) for form in options if form is not None]
    if len(forms) < len(options):
        return None
    if any(form.is_joint for form in forms):
        forms = [form.as_joint() for form in forms]
    result = forms[0]
    for form, option in zip(forms[1:], fn.options[1:], strict=True):
        taken = with_event_axes(option.live, fn.event_dim)
        result = NormalForm(
            where(taken, form.loc, result.loc),
            where(with_event_axes(taken, form.is_joint), form.scale, result.scale),
            form.counts | result.counts,
        )
    return result
