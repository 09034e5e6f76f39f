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


def potential(
    model: Model, unconstrained: Mapping[str, Tensor], plate_rank: int | None = None
) -> tuple[Array, Run, Mapping[str, Message]]:
    """Return NumPyro's `potential_energy`, the `Run` with the side outputs, and the trace.

    Given the model's `plate_rank`, it sums the discrete latents out.
    """

    def constrained() -> None:
        with numpyro_internals.constraining(unconstrained):
            model()

    with stating(Goal(wants_total=True)) as run, handlers.trace() as trace:
        if plate_rank is not None:
            return -numpyro_internals.summed_log_density(constrained, plate_rank), run, trace
        constrained()
    return -log_joint(trace), run, trace
