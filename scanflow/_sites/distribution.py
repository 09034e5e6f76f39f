"""The `fn` that a trace shows for a site of a loop or a branch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from scanflow._sites.dead import StandIn
from scanflow._sites.layers import each_entry, unwrapped, with_event_axes


class SiteDistribution(Distribution):
    """All entries of a site: the user's distribution at live ones, and the rule for dead ones.

    The density of the site's own value was computed with the step, where dead work is skipped.
    Any other value is scored from the stored parameters.
    """

    pytree_data_fields = ("entries", "live", "_support", "own_value", "own_log_prob")
    pytree_aux_fields = ("is_latent", "choices", "has_enumerate_support", "_has_rsample")

    def __init__(
        self,
        entries: Distribution,
        live: Any,
        stand_in: StandIn,
        is_latent: bool,
        has_rsample: bool,
    ) -> None:
        self.entries, self.live, self._support = entries, live, stand_in.support
        self.is_latent, self._has_rsample = is_latent, has_rsample
        self.choices = None if stand_in.choices is None else tuple(stand_in.choices)
        self.has_enumerate_support = self.choices is not None
        self.own_value: Any = None
        self.own_log_prob: Any = None
        super().__init__(entries.batch_shape, entries.event_shape)

    @property
    def _stand_in(self) -> StandIn:
        choices = None if self.choices is None else np.array(self.choices)
        return StandIn(self._support, self.event_dim, choices)

    @property
    def has_rsample(self) -> bool:
        return self._has_rsample

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        if value is self.own_value and self.own_log_prob is not None:
            return self.own_log_prob
        log_prob = self.entries.log_prob(value)
        if self.live is None or not self.is_latent:
            return log_prob
        value = jnp.broadcast_to(value, log_prob.shape + self.event_shape)
        return jnp.where(self.live, log_prob, self._stand_in.log_prob(value, ~self.live))

    def sample(self, key: Any, sample_shape: tuple = ()) -> Any:
        """Draws of each entry given the recorded steps before it, not a new run of the loop."""
        key, dead_key = jax.random.split(key)
        value = self.entries.sample(key, sample_shape)
        if self.live is None:
            return value
        live = with_event_axes(self.live, self.event_dim)
        return jnp.where(live, value, self._stand_in.draw(dead_key, value))

    def enumerate_support(self, expand: bool = True) -> Any:
        if self.choices is None:
            raise NotImplementedError
        values = np.reshape(self.choices, (-1,) + (1,) * len(self.batch_shape))
        return jnp.broadcast_to(values, values.shape[:1] + self.batch_shape) if expand else values

    @property
    def mean(self) -> Any:
        return each_entry(self.entries, lambda fn: fn.mean)

    @property
    def variance(self) -> Any:
        return each_entry(self.entries, lambda fn: fn.variance)

    def entropy(self) -> Any:
        return each_entry(self.entries, lambda fn: fn.entropy())

    def __getattr__(self, name: str) -> Any:
        """A parameter of the user's distribution, such as `loc`, with time first."""

        def read(fn: Distribution) -> Any:
            if name not in unwrapped(fn).arg_constraints:
                raise AttributeError(f"{type(self).__name__} has no parameter '{name}'")
            return jnp.asarray(getattr(unwrapped(fn), name))

        if name.startswith("_") or name == "entries":
            raise AttributeError(name)
        return each_entry(self.entries, read)

    def __reduce__(self) -> Any:
        return _blank, (type(self).__name__,), vars(self)


@functools.cache
def named(family: str) -> type[SiteDistribution]:
    """A subclass named after the user's class, which is how NumPyro's tools label a site."""
    return type(family, (SiteDistribution,), {})


def _blank(family: str) -> SiteDistribution:
    return object.__new__(named(family))
