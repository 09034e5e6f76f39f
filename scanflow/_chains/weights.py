"""Writing Student t sites as normal ones, given Gamma weights that are sampled in their place.

With w ~ Gamma(df / 2, df / 2), the law of Normal(loc, scale / sqrt(w)) is StudentT(df, loc, scale).
Given the weights, a chain with such shocks or noise is Gaussian, and can be integrated out.
"""

from collections.abc import Container

import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.distributions import Distribution

from scanflow._compat.numpyro_internals import Message
from scanflow._sites.gaps import Marginal
from scanflow._sites.layers import is_masked_off, is_wrapper, unwrapped
from scanflow._sites.masked import has_mask
from scanflow._sites.record import clear_sample_shape, full_shape, notes_of
from scanflow._trace.frame import Frame, StepHandler
from scanflow._types import Array

WEIGHT = "_weight"
_OWNER = "_scanflow_weighted"  # the key, in a weight's `infer` and then its message, of its site


class Weighted(StepHandler):
    """Gives each of the sites `names` a site `{name}_weight`, with a weight for each coordinate."""

    def __init__(self, names: Container[str]) -> None:
        super().__init__()
        self._names = names

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        if msg["type"] != "sample":
            return
        # A weight passes through the handlers inside this one too, and a `scope` renames it again.
        if owner := msg["infer"].pop(_OWNER, None):
            msg["name"], msg[_OWNER] = owner + WEIGHT, owner
        name, fn, core = msg["name"], msg["fn"], unwrapped(msg["fn"])
        if name not in self._names or type(core) is not dist.StudentT or has_mask(fn):
            return
        law = dist.Gamma(core.df / 2, core.df / 2).expand(full_shape(msg)).to_event(fn.event_dim)
        msg["fn"] = _as_normal(fn, numpyro.sample(name + WEIGHT, law, infer={_OWNER: name}))
        clear_sample_shape(msg)

    def postprocess_message(self, msg: Message) -> None:
        if _OWNER not in msg:
            return
        if msg["scale"] is not None:
            raise ValueError(
                f"site '{msg[_OWNER]}' is scaled, so it is no longer normal given its weights. "
                "Apply the handler to the model, and accelerate that."
            )
        if is_masked_off(msg["fn"]) and (msg["is_observed"] or notes_of(msg).is_supplied):
            raise ValueError(
                f"the weights of '{msg[_OWNER]}' stand for a series only together with the data, "
                "which Predictive and `mask` hide. To forecast or replicate, use sf.Posterior."
            )


def _as_normal(fn: Distribution, weights: Array) -> Distribution:
    """Replace the Student t inside `fn`, keeping its events and its gaps."""
    if not is_wrapper(fn):
        return dist.Normal(fn.loc, fn.scale / jnp.sqrt(weights))
    normal = _as_normal(fn.base_dist, weights)
    normal = normal.to_event(fn.event_dim - normal.event_dim)
    return Marginal(normal, fn.missing) if isinstance(fn, Marginal) else normal
