"""The log density of a whole model, as scanflow's own tools compute it."""

from collections.abc import Mapping

import jax.numpy as jnp
from numpyro import handlers

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import Goal, Run
from scanflow._sites.publish import total_log_prob
from scanflow._trace.frame import stating
from scanflow._trace.model_info import Model
from scanflow._types import Array, Tensor


def log_joint(trace: Mapping[str, Message]) -> Array:
    terms = (total_log_prob(site) for site in trace.values() if site["type"] == "sample")
    return sum(terms, start=jnp.zeros(()))


def potential(model: Model, unconstrained: Mapping[str, Tensor]) -> tuple[Array, Run]:
    """Return NumPyro's `potential_energy`, and the `Run` that holds the flags and side outputs."""
    with stating(Goal(wants_total=True)) as run, handlers.trace() as trace:
        with numpyro_internals.constraining(unconstrained):
            model()
    return -log_joint(trace), run
