"""The `fn` that a trace shows for a site of a loop or a branch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, ExpandedDistribution, MaskedDistribution

from scanflow._compat import callers
from scanflow._ir.trees import where
from scanflow._sites.layers import each_entry, each_number, unwrapped, with_event_axes
from scanflow._sites.pseudo_prior import PseudoPrior
from scanflow._types import Array, Key, Mask


class SiteDistribution(Distribution):
    """The distribution of all the entries of a site, live and dead.

    A live entry has the user's distribution. A dead one has the pseudo-prior if the site is latent,
    and a log density of 0 if it is observed.

    Attributes:
        entries: The user's distribution, inside the layers of its loops, exits and branches.
        live: The mask of the live entries, or None if all are live.
        own_value: The site's value in the trace.
        own_log_prob: The log density of `own_value`, which was computed with the step, where dead
            work is skipped. `log_prob` returns it when given that very array, and scores any other
            value from the stored parameters.
        own_total: The sum of `own_log_prob`, if it was found more cheaply. `log_prob` returns it
            instead when NumPyro is about to take that sum.
    """

    pytree_data_fields = ("entries", "live", "_support", "own_value", "own_log_prob", "own_total")
    pytree_aux_fields = ("is_latent", "choices", "has_enumerate_support", "_has_rsample")

    def __init__(
        self,
        entries: Distribution,
        live: Mask,
        pseudo_prior: PseudoPrior,
        is_latent: bool,
        has_rsample: bool,
    ) -> None:
        self.entries, self.live, self._support = entries, live, pseudo_prior.support
        self.is_latent, self._has_rsample = is_latent, has_rsample
        self.choices = None if pseudo_prior.choices is None else tuple(pseudo_prior.choices)
        self.has_enumerate_support = self.choices is not None
        self.own_value: Any = None
        self.own_log_prob: Any = None
        self.own_total: Array | None = None
        super().__init__(entries.batch_shape, entries.event_shape)

    @property
    def _pseudo_prior(self) -> PseudoPrior:
        choices = None if self.choices is None else np.array(self.choices)
        return PseudoPrior(self._support, self.event_dim, choices)

    @property
    def has_rsample(self) -> bool:
        return self._has_rsample

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        if value is self.own_value and self.own_log_prob is not None:
            if self.own_total is not None and callers.caller_adds_up():
                return self.own_total
            return self.own_log_prob
        log_prob = self.entries.log_prob(value)
        if self.live is None or not self.is_latent:
            return log_prob
        value = jnp.broadcast_to(value, log_prob.shape + self.event_shape)
        return where(self.live, log_prob, self._pseudo_prior.log_prob(value, ~self.live))

    def sample(self, key: Key, sample_shape: tuple = ()) -> Array:
        """Draw each entry given the recorded steps before it. This does not run the loop again."""
        key, dead_key = jax.random.split(key)
        value = self.entries.sample(key, sample_shape)
        if self.live is None:
            return value
        live = with_event_axes(self.live, self.event_dim)
        return where(live, value, self._pseudo_prior.draw(dead_key, value))

    def enumerate_support(self, expand: bool = True) -> Array:
        if self.choices is None:
            raise NotImplementedError
        values = jnp.reshape(np.array(self.choices), (-1,) + (1,) * len(self.batch_shape))
        return jnp.broadcast_to(values, values.shape[:1] + self.batch_shape) if expand else values

    @property
    def mean(self) -> Array:
        return each_entry(self.entries, lambda fn: fn.mean)

    @property
    def variance(self) -> Array:
        return each_entry(self.entries, lambda fn: fn.variance)

    def entropy(self) -> Array:
        return each_number(self.entries, lambda fn: jnp.asarray(fn.entropy()))

    def cdf(self, value: Array) -> Array:
        return each_entry(self.entries, lambda fn, x: _plain(fn).cdf(x), self._whole(value))

    def icdf(self, q: Array) -> Array:
        return each_entry(self.entries, lambda fn, x: _plain(fn).icdf(x), self._whole(q))

    def _whole(self, value: Array) -> Array:
        return jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), self.shape()))

    @property
    def mode(self) -> Array:
        return each_entry(self.entries, lambda fn: _plain(fn).mode)

    def __getattr__(self, name: str) -> Any:
        """Look up an array of the user's distribution, such as `loc`, stacked with time first."""

        def read(fn: Distribution) -> Any:
            value = getattr(unwrapped(fn), name, None)
            if not isinstance(value, (jax.Array, np.ndarray, np.generic, int, float)):
                raise AttributeError(f"{type(self).__name__} has no parameter '{name}'")
            return jnp.asarray(value)

        if name.startswith("_") or name == "entries":
            raise AttributeError(name)
        return each_entry(self.entries, read)

    def __reduce__(self) -> tuple:
        return _blank, (type(self).__name__,), vars(self)


def entries_of(fn: Distribution) -> Distribution:
    """Return the layered distribution inside a traced site's `fn`, for use with `each_entry`."""
    return fn.entries if isinstance(fn, SiteDistribution) else fn


def _plain(fn: Distribution) -> Distribution:
    """Strip the `expand` and `mask` wrappers from `fn`, which do not forward `cdf` or `mode`."""
    while type(fn) in (ExpandedDistribution, MaskedDistribution):
        fn = fn.base_dist
    return fn


@functools.cache
def named(family: str) -> type[SiteDistribution]:
    """Return a subclass named after the user's class, as NumPyro's tools label sites by class."""
    return type(family, (SiteDistribution,), {})


def _blank(family: str) -> SiteDistribution:
    """Make an empty instance for unpickling. Pickle cannot look up the classes made by `named`."""
    return object.__new__(named(family))
