"""Naming the site and the entry that keep a fit from starting."""

from typing import NoReturn

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution

from scanflow._compat.jax_internals import QUICK_TO_COMPILE
from scanflow._compat.numpyro_internals import Message
from scanflow._fit.target import Target
from scanflow._ir.staged import Staged
from scanflow._ir.trees import is_float
from scanflow._posterior.per_draw import densities
from scanflow._sites.distribution import entries_of
from scanflow._sites.layers import each_entry, nan_parameters, with_event_axes
from scanflow._sites.publish import live
from scanflow._sites.record import full_shape
from scanflow._trace import nans
from scanflow._trace.centre import Values, trace_at_centre
from scanflow._trace.flags import Flags
from scanflow._trace.model_info import is_discrete
from scanflow._types import Array

_NAN = (
    "site '{}' has a NaN density at {{entry}}, so sf.fit found no start. A gap or a NaN covariate "
    f"reaches it, or a parameter is invalid. {nans.REMEDY}"
)


def check_hidden_nans(target: Target, values: Values) -> None:
    """Raise if a discrete site has a NaN parameter at these values of the latents.

    Its density can be finite all the same, and the sampler would then ignore that entry.
    """
    if not any(is_float(x) and np.isnan(x).any() for x in target.staged.arguments):
        return

    def flags_at(values: Values) -> Flags:
        flags = Flags()
        for name, site in trace_at_centre(target.seeded, values, {}).items():
            if site.get("is_observed") and site["type"] == "sample" and is_discrete(site):
                hidden = nan_parameters(entries_of(site["fn"]), unless_masked=True)
                flags.add(_NAN.format(name), jnp.isnan(hidden) & live(site))
        return flags

    staged = Staged(flags_at, values)
    if staged.result:
        staged.compiled(QUICK_TO_COMPILE)(values).raise_first()


def refuse(target: Target, given: Values, position: np.ndarray) -> NoReturn:
    """Raise an error that names the site and the entry that fail.

    The densities are examined at the centre, and the gradient at `position`.
    """

    def flags_at_centre() -> Flags:
        with numpyro.validation_enabled():
            trace = trace_at_centre(target.seeded, given, {})
            found = densities(trace)
        flags = Flags()
        for name, density in found.items():
            flags.add(_NAN.format(name), jnp.isnan(density) & live(trace[name]))
        for name, density in found.items():
            if trace[name]["is_observed"]:
                flags.add(
                    f"site '{name}': the data at {{entry}} are outside the support of its "
                    "distribution, at every start that sf.fit tried. Correct them, mark them as "
                    "gaps with sf.observe, or choose a distribution that allows them. If the "
                    "support depends on a latent, give it a value with `init`.",
                    jnp.isinf(density) & _is_outside(trace[name]),
                )
        for name, density in found.items():
            flags.add(
                f"site '{name}' has an infinite log density at {{entry}}, so sf.fit found no "
                "start. Check its data and parameters, or give values with `init`.",
                jnp.isinf(density),
            )
        return flags

    Staged(flags_at_centre).compiled(QUICK_TO_COMPILE)().raise_first()
    _, gradient = target.staged.compiled(QUICK_TO_COMPILE)(position.astype(target.dtype))
    flags = Flags()
    for name, part in target.layout.split(gradient).items():
        flags.add(
            f"the gradient for site '{name}' is not finite at {{entry}}, so sf.fit found no start. "
            "Look for a root or a logarithm at zero, or a NaN that `jnp.where` hides; or give "
            "values with `init`.",
            ~jnp.isfinite(part),
        )
    flags.raise_first()
    if target.info.has_marginalised_sites and not target.is_summed:
        raise ValueError(
            "sf.fit found no start: the density is not finite once its series are integrated out, "
            "as happens if `exp` overflows in a step. Rescale it, or pass `accelerate=False`."
        )
    raise ValueError(
        "sf.fit found no start: no value of the discrete latents explains the data at any point "
        "that it tried. Check the data against the model's zero probabilities, or give `init`."
    )


def _is_outside(site: Message) -> Array:
    """The mask of a site's entries whose value is outside the support."""
    fn = entries_of(site["fn"])

    def of_own(own: Distribution, value: Array) -> Array:
        inside = own.support(value)
        inside = inside.all(range(own.support.event_dim - own.event_dim, 0))
        return with_event_axes(~inside, own.event_dim)

    found = each_entry(fn, of_own, jnp.broadcast_to(site["value"], full_shape(site)))
    return found.any(range(-fn.event_dim, 0))
