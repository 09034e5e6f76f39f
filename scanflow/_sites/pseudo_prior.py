"""The distribution of a dead latent.

A sampler still moves the coordinates of an entry that the program never reached. They get a fixed,
normalised density, so they integrate to 1, mix at once, and leave the live entries exact.

For a continuous support, that density is standard normal in the unconstrained coordinates. With `T
= biject_to(support)` and `z = T.inv(x)`,

    log p(x) = log N(z; 0, I) - log |det dT/dz|

The sampler adds the Jacobian back, and so sees a standard normal. A support without a bijection
gets a log density of 0. A finite support gets a uniform distribution, the integers above a bound a
geometric one with ratio 1/2, and a multinomial's counts equal probabilities.

Values have shape `batch_shape + event_shape`, and log densities broadcast to `batch_shape`.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.constraints import Constraint

from scanflow._ir.trees import where
from scanflow._sites.layers import with_event_axes
from scanflow._sites.supports import Varying, base_support
from scanflow._types import Array, Key, Mask


class PseudoPrior(NamedTuple):
    """The pseudo-prior over `support`, for values whose last `event_rank` axes are one event."""

    support: Constraint
    event_rank: int
    choices: np.ndarray | None  # the values of a support that can be enumerated

    def _transform(self) -> Any:
        """The bijection from unconstrained coordinates, if the support has one."""
        with suppress(NotImplementedError):
            return biject_to(self.support)
        return None

    def draw(self, key: Key | None, like: Any) -> Array:
        """Draw values with the shape and dtype of `like`, with their gradient stopped.

        Without a key, this returns the central point `T(0)`. Where it can do neither, it returns a
        fixed point of the support.
        """
        if self.choices is not None and key is not None:
            value = jax.random.choice(key, self.choices, like.shape)
        elif (transform := self._transform()) is not None:
            shape = transform.inverse_shape(like.shape)
            value = transform(jnp.zeros(shape) if key is None else jax.random.normal(key, shape))
        else:
            value = self.support.feasible_like(like)
        return lax.stop_gradient(jnp.asarray(value, like.dtype))

    def from_unconstrained(self, coordinates: Array, batch_rank: int) -> tuple[Array, Array]:
        """Return the value at unconstrained `coordinates`, and their standard normal log density.

        There is no Jacobian term. Using the coordinates directly avoids the loss of precision in
        inverting the bijection.
        """
        return self._transform()(coordinates), _standard_normal(coordinates, batch_rank)

    def log_prob(self, value: Array, dead: Mask) -> Array:
        """Return the log density of `value`, which is meaningful only where `dead` holds.

        A continuous value outside the support, such as NaN padding, is scored as the central point.
        """
        batch_rank = value.ndim - self.event_rank
        if self.choices is not None:
            return -np.log(len(self.choices))
        if self.support.is_discrete:
            return _sum_after(_discrete_log_prob(self.support, value), batch_rank)
        transform = self._transform()
        if transform is None:
            return jnp.zeros(())
        inside = _sum_after(~jnp.isfinite(transform.inv(lax.stop_gradient(value))), batch_rank) == 0
        usable = with_event_axes(dead & inside, self.event_rank)
        value = where(usable, value, self.draw(None, value.astype(jnp.result_type(value, 0.0))))
        coordinates = transform.inv(value)
        log_det = _sum_after(transform.log_abs_det_jacobian(coordinates, value), batch_rank)
        return _standard_normal(coordinates, batch_rank) - log_det


def _sum_after(terms: Array, batch_rank: int) -> Array:
    return jnp.sum(terms, tuple(range(batch_rank, jnp.ndim(terms))))


def _standard_normal(coordinates: Array, batch_rank: int) -> Array:
    return _sum_after(-0.5 * (coordinates**2 + np.log(2 * np.pi)), batch_rank)


def _discrete_log_prob(support: Constraint, value: Array) -> Array:
    support = base_support(support)
    if isinstance(support, Varying):
        return _discrete_log_prob(support.options[0], value)
    if isinstance(support, constraints.integer_greater_than):
        return -(jnp.maximum(value - support.lower_bound, 0) + 1) * np.log(2)  # geometric
    if isinstance(support, constraints.integer_interval):
        size = support.upper_bound - support.lower_bound + 1
        return jnp.broadcast_to(-jnp.log(size), value.shape)
    if isinstance(support, constraints.multinomial):
        even = jnp.zeros(value.shape[-1])
        return dist.MultinomialLogits(even, value.sum(-1), validate_args=False).log_prob(value)
    return jnp.full(value.shape, -np.log(2))  # boolean
