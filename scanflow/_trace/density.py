"""The log density of a whole model, as scanflow's own tools compute it."""

from collections.abc import Mapping

import jax.numpy as jnp
from numpyro import handlers

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import Goal, Run
from scanflow._sites.publish import total_log_prob
from scanflow._sites.record import choices_of, full_shape
from scanflow._trace.frame import stating
from scanflow._trace.model_info import Model, is_discrete
from scanflow._types import Array, Tensor


def log_joint(trace: Mapping[str, Message]) -> Array:
    terms = (total_log_prob(site) for site in trace.values() if site["type"] == "sample")
    return sum(terms, start=jnp.zeros(()))


def with_discrete_held(model: Model, every: bool) -> Model:
    """Return the model with a seed, and with its discrete latents fixed at any valid value.

    The latents that can be summed out are fixed only if `every` is set.
    """

    def held(site: Message) -> Array | None:
        if site["type"] == "sample" and site["value"] is None and is_discrete(site):
            if every or choices_of(site["fn"]) is None:
                return site["fn"].support.feasible_like(jnp.zeros(full_shape(site), int))
        return None

    return handlers.seed(handlers.substitute(model, substitute_fn=held), 0)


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
