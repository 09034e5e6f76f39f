"""Writing Student t sites as normal ones, given Gamma weights that are sampled in their place.

With w ~ Gamma(df / 2, df / 2), the law of Normal(loc, scale / sqrt(w)) is StudentT(df, loc, scale).
Given the weights, a chain with such shocks or noise is Gaussian, and can be integrated out.
"""

from collections.abc import Container

import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist

from scanflow._compat.numpyro_internals import Message
from scanflow._sites.layers import unwrapped
from scanflow._sites.masked import has_mask
from scanflow._sites.record import full_shape
from scanflow._trace.frame import Frame, StepHandler

WEIGHT = "_weight"
_NAME = "_scanflow_weight"  # the key in a weight's `infer` that holds its name


class Weighted(StepHandler):
    """Gives each of the sites `names` a site `{name}_weight`, with a weight for each coordinate."""

    def __init__(self, names: Container[str]) -> None:
        super().__init__()
        self._names = names

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        if msg["type"] != "sample":
            return
        # A weight passes through the handlers inside this one too, and a `scope` renames it again.
        msg["name"] = msg["infer"].pop(_NAME, msg["name"])
        fn, core = msg["fn"], unwrapped(msg["fn"])
        if msg["name"] not in self._names or type(core) is not dist.StudentT or has_mask(fn):
            return
        name, law = msg["name"] + WEIGHT, dist.Gamma(core.df / 2, core.df / 2)
        law = law.expand(full_shape(msg)).to_event(fn.event_dim)
        weights = numpyro.sample(name, law, infer={_NAME: name})
        msg["fn"] = dist.Normal(core.loc, core.scale / jnp.sqrt(weights)).to_event(fn.event_dim)
