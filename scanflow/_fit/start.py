"""Choosing dispersed starting points at which the density and its gradient are finite.

The *centre* has every latent at a typical value of its prior, given the earlier ones at theirs. If
the origin of the unconstrained coordinates is more probable, as it often is under vague priors, that
is the centre instead. Each chain starts at an offset from it, which is halved until it is usable.
The offsets are stratified, so that every coordinate has chains on both sides of the centre.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to

from scanflow._accelerate.accelerated import SUFFIXES
from scanflow._compat import numpyro_internals
from scanflow._compat.jax_internals import QUICK_TO_COMPILE
from scanflow._compat.numpyro_internals import Message
from scanflow._fit.kernel import State
from scanflow._fit.sampler import Sampler
from scanflow._fit.target import Target
from scanflow._ir.staged import Staged
from scanflow._ir.trees import extend_to, is_float
from scanflow._posterior.per_draw import AS_WRITTEN, Trace, densities, seeded_if_needed
from scanflow._sites.distribution import entries_of
from scanflow._sites.layers import each_entry, nan_parameters, unwrapped, with_event_axes
from scanflow._sites.publish import live
from scanflow._sites.record import full_shape
from scanflow._trace import nans
from scanflow._trace.flags import Flags
from scanflow._trace.frame import FRAMES, stating
from scanflow._trace.model_info import is_discrete
from scanflow._types import Array

_WIDTH = 2.0  # the largest offset, in standard deviations of the prior
_HALVINGS, _WIDER_TRIES = 10, 30
_IMPOSSIBLE = 1e29  # an energy above this stands for a density of zero

_NAN = (
    "site '{}' has a NaN density at {{entry}}, so sf.fit found no start. A gap or a NaN covariate "
    f"reaches it, or a parameter is invalid. {nans.REMEDY}"
)

Values = Mapping[str, np.ndarray]


def _typical(fn: Distribution) -> tuple[Array, Array]:
    """A central value of a continuous prior, and its spread in unconstrained coordinates."""
    core = unwrapped(fn)
    if isinstance(core, dist.LogNormal):  # its mean can be far out in its tail
        return jnp.exp(core.loc), core.scale
    transform = biject_to(core.support)
    value, spread = transform(jnp.zeros(transform.inverse_shape(core.shape()))), jnp.ones(())
    with suppress(NotImplementedError):
        mean = jnp.broadcast_to(core.mean, core.shape()).astype(float)
        coordinates = transform.inv(mean)
        value = jnp.where(jnp.isfinite(coordinates).all(), mean, value)
        if coordinates.shape == mean.shape:
            slope = jax.jvp(transform.inv, (mean,), (jnp.ones_like(mean),))[1]
            spread = jnp.sqrt(core.variance) * slope
    return value, spread


def _trace_at_centre(target: Target, given: Values, spreads: dict[str, Array]) -> Trace:
    """Trace the model as written, with each latent that is not given at a typical value."""

    def typical(site: Message) -> Array | None:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        shape, name = full_shape(site), site["name"]
        if is_discrete(site):
            return site["fn"].support.feasible_like(jnp.zeros(shape, int))
        value, spread = _typical(site["fn"])
        if not FRAMES:
            spreads[name] = spread
        return jnp.broadcast_to(value, shape).astype(float)

    model = handlers.substitute(partial(seeded_if_needed, target.model, 0), given)
    with stating(AS_WRITTEN), handlers.trace() as trace:
        handlers.substitute(model, substitute_fn=typical)()
    return trace


class Start(NamedTuple):
    """A centre for each chain, the largest offsets, and which coordinates the user has given."""

    centres: np.ndarray
    widths: np.ndarray
    is_given: np.ndarray


def survey(target: Target, init: Sequence[Values]) -> Start:
    """Find the centres. `init` has each chain's given values."""
    layout, packed = target.layout, target.packed
    names = {name: name for name in layout.shapes}
    names |= {name + SUFFIXES["pack"]: name for name in packed}

    def centre(given: Values) -> tuple[dict[str, Array], dict[str, Array]]:
        spreads: dict[str, Array] = {}
        trace, parts = _trace_at_centre(target, given, spreads), {}
        if target.is_summed:
            numpyro_internals.require_plates(trace)
        for own, name in names.items():
            if name in trace:
                parts[own] = biject_to(trace[name]["fn"].support).inv(trace[name]["value"])
        return parts, spreads

    program = Staged(centre, init[0]).compiled(QUICK_TO_COMPILE)
    centres = []
    for given in init:
        parts, spreads = program(given)
        for own, name in names.items():
            if name in packed and not packed[name].all():
                parts[own] = parts[own][packed[name]]
            if name in given and own in parts and not target.info.sites[name].axes:
                if not np.isfinite(parts[own]).all():
                    raise ValueError(
                        f"`init` has a value for site '{name}' that is not inside its support. "
                        "Give a value on the scale of the site itself, away from its bounds."
                    )
        centres.append(np.nan_to_num(layout.join(parts, 0), posinf=0, neginf=0))
    widths = np.abs(layout.join(spreads, 1))
    is_given = layout.join({own: np.ones(()) for own, x in names.items() if x in init[0]}, 0) > 0
    # A vague prior says little about the scale, so the centre's distance from the origin caps it.
    widths = _WIDTH * np.where(widths > 0, np.minimum(widths, np.maximum(np.abs(centres[0]), 1)), 1)
    return Start(np.array(centres), widths, is_given)


def dispersed(sampler: Sampler, start: Start, random: np.random.Generator) -> State | None:
    """A usable state for every chain, or None if none was found."""
    chains, size = start.centres.shape
    widths = np.where(start.is_given, 0, start.widths)

    def evaluate(positions: np.ndarray) -> State:
        state = sampler.evaluate(positions)
        return state._replace(
            energy=np.where(np.abs(state.energy) < _IMPOSSIBLE, state.energy, np.inf)
        )

    def where(mask: np.ndarray, first: State, second: State) -> State:
        return State(
            *(np.where(extend_to(mask, x.ndim), x, y) for x, y in zip(first, second, strict=True))
        )

    def offsets() -> np.ndarray:
        strata = random.random((chains, size)).argsort(0) + random.random((chains, size))
        return 2 * strata / chains - 1

    centre = evaluate(start.centres)
    origin = evaluate(np.where(start.is_given, start.centres, 0))
    centre = where(origin.energy < centre.energy, origin, centre)
    # A bound that depends on a latent can leave only distant points usable.
    for width in np.linspace(1, 8, _WIDER_TRIES):
        if np.isfinite(centre.energy).any():
            break
        centre = evaluate(start.centres + width * ~start.is_given * offsets())
    if not np.isfinite(centre.energy).any():
        return None
    best = State(*(x[[centre.energy.argmin()] * chains] for x in centre))
    state = centre = where(np.isfinite(centre.energy), centre, best)

    ceiling = centre.energy + np.maximum(sampler.target.resolution, np.abs(centre.energy))
    offset, is_placed = widths * offsets(), np.zeros(chains, bool)
    for halvings in range(_HALVINGS):
        trial = evaluate(centre.position + offset / 2**halvings)
        is_usable = trial.energy < ceiling
        state, is_placed = where(is_usable & ~is_placed, trial, state), is_placed | is_usable
        if is_placed.all():
            break
    return state


def check_hidden_nans(target: Target, values: Values) -> None:
    """Raise if a discrete site has a NaN parameter at these values of the latents.

    Its density can be finite all the same, and the sampler would then ignore that entry.
    """
    if not any(is_float(x) and np.isnan(x).any() for x in target.staged.arguments):
        return

    def flags_at(values: Values) -> Flags:
        flags = Flags()
        for name, site in _trace_at_centre(target, values, {}).items():
            if site.get("is_observed") and site["type"] == "sample" and is_discrete(site):
                hidden = nan_parameters(entries_of(site["fn"]), unless_masked=True)
                flags.add(_NAN.format(name), jnp.isnan(hidden) & live(site))
        return flags

    staged = Staged(flags_at, values)
    if staged.result:
        staged.compiled(QUICK_TO_COMPILE)(values).raise_first()


def refuse(target: Target, start: Start, given: Values) -> NoReturn:
    """Raise an error that names the site and the entry at which the centre fails."""

    def flags_at_centre() -> Flags:
        with numpyro.validation_enabled():
            trace = _trace_at_centre(target, given, {})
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
    nearby = start.centres[0] + 0.01 * start.widths * ~start.is_given  # a centre is often a kink
    _, gradient = target.staged.compiled(QUICK_TO_COMPILE)(nearby.astype(target.dtype))
    flags = Flags()
    for name, part in target.layout.split(gradient).items():
        flags.add(
            f"the gradient for site '{name}' is not finite at {{entry}}, so sf.fit found no start. "
            "Look for a root or a logarithm at zero, or a NaN that `jnp.where` hides; or give "
            "values with `init`.",
            ~jnp.isfinite(part),
        )
    flags.raise_first()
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
