"""Choosing dispersed starting points at which the density and its gradient are finite.

The *centre* has every latent at a typical value of its prior, given the earlier ones at theirs. The
origin of the unconstrained coordinates takes its place if it is more probable, as it often is under
vague priors, and so does the anchor of an eigenbasis. Each chain starts at an offset from the
centre, which is halved until it is usable. The offsets are stratified, so that every coordinate has
chains on both sides of the centre.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scanflow._accelerate.accelerated import SUFFIXES
from scanflow._compat import numpyro_internals
from scanflow._compat.jax_internals import QUICK_TO_COMPILE
from scanflow._fit import faults
from scanflow._fit.kernel import State
from scanflow._fit.sampler import Sampler
from scanflow._fit.target import Target
from scanflow._ir.staged import Staged
from scanflow._ir.trees import extend_to
from scanflow._sites.masked import masked_entries
from scanflow._trace.centre import Values, trace_at_centre, unconstrained
from scanflow._types import Array

_WIDTH = 2.0  # the largest offset, in standard deviations of the prior
_HALVINGS, _WIDER_TRIES = 10, 30
_IMPOSSIBLE = 1e29  # an energy above this stands for a density of zero


class Survey(NamedTuple):
    """A centre for each chain, the largest offsets, and which coordinates the user has given."""

    centres: np.ndarray
    widths: np.ndarray
    is_given: np.ndarray
    given: Values  # for the first chain
    masked: Values  # the entries of latents that `handlers.mask` hides at the centre


def survey(target: Target, init: Sequence[Values]) -> Survey:
    """Find the centres. `init` has each chain's given values."""
    layout, packed = target.layout, target.packed
    names = {name: name for name in layout.shapes}
    names |= {name + SUFFIXES["pack"]: name for name in packed}

    masked = [name for name, site in target.info.latents.items() if site.has_mask]

    def centre(given: Values) -> tuple[dict[str, Array], ...]:
        spreads: dict[str, Array] = {}
        trace, parts = trace_at_centre(target.seeded, given, spreads), {}
        if target.is_summed:
            numpyro_internals.require_plates(trace)
        for own, name in names.items():
            if name in trace:
                parts[own] = unconstrained(trace[name])
        masks = {name: masked_entries(trace[name]["fn"], is_latent=True) for name in masked}
        return parts, spreads, {n: x for n, x in masks.items() if x is not None}

    program = Staged(centre, init[0]).compiled(QUICK_TO_COMPILE)
    centres = []
    for given in init:
        parts, spreads, masks = program(given)
        for own, name in names.items():
            # `parts` lacks a Student t site's weights, since the model as written has none.
            if own in parts and name in packed and not packed[name].all():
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
    return Survey(np.array(centres), widths, is_given, init[0], masks)


def usable_state(sampler: Sampler, start: Survey, random: np.random.Generator) -> State:
    """Return a state for every chain, or raise an error that says why there is none."""
    if (state := _dispersed(sampler, start, random)) is None:
        nearby = start.centres[0] + 0.01 * start.widths * ~start.is_given  # a centre may be a kink
        faults.refuse(sampler.target, start.given, nearby)
    values, _ = sampler.values(state.position[:, None])
    faults.check_hidden_nans(sampler.target, {name: x[0, 0] for name, x in values.items()})
    return state


def _dispersed(sampler: Sampler, start: Survey, random: np.random.Generator) -> State | None:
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
    if sampler.target.anchor:
        layout, anchor = sampler.target.layout, dict(sampler.target.anchor)
        anchor |= {name + SUFFIXES["pack"]: x for name, x in anchor.items()}
        is_free = (layout.join(dict.fromkeys(anchor, np.ones(())), 0) > 0) & ~start.is_given
        near = evaluate(np.where(is_free, layout.join(anchor, 0), start.centres))
        centre = where(near.energy < centre.energy, near, centre)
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
