"""Running a model again, keeping some entries of its sites and drawing the rest."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution

from scanflow._compat.numpyro_internals import Message
from scanflow._ir.marks import mark
from scanflow._ir.trees import padded
from scanflow._sites.gaps import Marginal, as_support_type, complete, has_marginals
from scanflow._sites.layers import reads_nan, require_sampler, unwrapped, with_event_axes
from scanflow._sites.location_scale import location_scale
from scanflow._sites.masked import masked_entries
from scanflow._sites.record import Notes, clear_sample_shape, full_shape, is_factor, notes_of
from scanflow._trace import given
from scanflow._trace.frame import FRAMES, Frame, StepHandler, both, whole_series
from scanflow._trace.proxies import planned_shape
from scanflow._types import Array, Mask, Shape, Tensor

# The names of the results that hold a site's data, and the mask of the coordinates they cover.
GIVEN, IS_GIVEN = "given", "is given"
_PENDING = "_scanflow_kept"


class Kept(NamedTuple):
    """What a site held in the fit. The masks have the shape of the value."""

    value: Array
    where: Tensor | None  # the coordinates that were live and scored, or None if all were
    gaps: Mask | None = None  # those that were reached and had no data
    masked: Mask | None = None  # those that were reached under `handlers.mask`
    shocks: Array | None = None  # if given, these are kept instead of the values, except at NaN


class _Pending(NamedTuple):
    """What `Keep` saves in a message before the site is drawn, to use afterwards."""

    kept: Kept | None  # for this step
    data: Array | None


class Keep(StepHandler):
    """Holds the entries in `kept` at their values, and draws all others, whatever `obs` holds.

    Entries line up from index 0 on every axis. A `seed` handler must stand outside this one.

    In a forecast, the step still sees the gaps of the fit, and the data under `handlers.mask`. In a
    replicate it sees a draw there, unless the distribution has NaN parameters because a covariate
    is missing too.

    Attributes:
        data: For each observed site, the whole series behind its data, if it is a row of one.
        series: The concrete series of the outermost loop around each site.
    """

    def __init__(self, kept: Mapping[str, Kept], is_forecast: bool) -> None:
        super().__init__()
        self._kept, self.is_forecast = kept, is_forecast
        self.data: dict[str, Array] = {}
        self.series: dict[str, list[Tensor]] = {}

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        if msg["type"] != "sample" or is_factor(msg):
            return
        if msg["value"] is not None and not msg["is_observed"]:
            return  # the model's own handlers fix this latent
        name, notes, shape = msg["name"], notes_of(msg), full_shape(msg)
        data, batch_shape = msg["value"], shape[: len(shape) - msg["fn"].event_dim]
        if self.is_forecast:
            self._note_data(msg, notes, loops)
        clear_sample_shape(msg)
        fn = msg["fn"] = msg["fn"].expand(batch_shape)
        if not self.is_forecast and notes.present is not None and fn.support.is_discrete:
            # Only discrete sites need this: a float drawn with NaN parameters is NaN by itself.
            notes.stays_gap = with_event_axes(~notes.present & reads_nan(fn), fn.event_dim)
        msg["value"], notes.present, notes.prefixes = None, None, []

        kept = self.at_this_step(msg, loops) if name in self._kept else None
        if kept is not None and kept.shocks is not None:
            kept = kept._replace(value=_with_shocks(fn, kept.value, kept.shocks))
        if kept is not None and kept.where is None:
            msg["value"], kept = kept.value, None
        else:
            require_sampler(name, fn)
            notes.stays_gap = notes.stays_gap if kept is None else kept.gaps
        msg[_PENDING] = _Pending(kept, data)

    def _note_data(self, msg: Message, notes: Notes, loops: list[Frame]) -> None:
        """Record the data that a site was given, which the forecast checks against the fit's."""
        name, data, is_given = msg["name"], msg["value"], notes.present
        if loops:
            self.series[name] = [x for _, x in loops[0].context.data]
        if notes.prefixes and msg["is_observed"]:
            is_given, data = notes.prefixes[-1]
        if data is None:
            return
        whole = whole_series(data if notes.data is None else notes.data)
        if isinstance(whole, jax.Array) and not (FRAMES and FRAMES[0].owns(whole)):
            self.data[name] = whole
        shape, rank = planned_shape({**msg, "value": data}), msg["fn"].event_dim
        data = jnp.broadcast_to(jnp.asarray(data), shape)
        is_given = both(
            ~jnp.isnan(data), None if is_given is None else with_event_axes(is_given, rank)
        )
        results = {GIVEN: jnp.where(is_given, data, 0), IS_GIVEN: is_given}
        events = (*shape[: len(shape) - rank], int(np.prod(shape[len(shape) - rank :])))
        notes.results = {key: x.reshape(events) for key, x in results.items()}

    def at_this_step(self, msg: Message, loops: list[Frame]) -> Kept:
        """Pad what the fit held to the new shape, and take the part for the current step."""
        kept, step_shape = self._kept[msg["name"]], planned_shape(msg)
        whole = (*(loop.context.length or 0 for loop in loops), *step_shape)
        _check_covers(msg, kept.value.shape, whole)
        if kept.where is None and kept.value.shape != whole:
            kept = kept._replace(where=np.ones(kept.value.shape, bool))

        def row(array: Array) -> Array:
            if not loops:
                return padded(array, whole)
            with loops[0].context.outside():
                series = padded(array, whole)
            return given.step_value(series, step_shape, loops, msg["name"]).value

        return jax.tree.map(row, kept)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or _PENDING not in msg:
            return
        (kept, data), fn = msg.pop(_PENDING), msg["fn"]
        value = msg["value"]
        if data is not None and jnp.result_type(data) == np.dtype(bool):
            value = jnp.asarray(value, bool) if fn.support is dist.constraints.boolean else value
        masked = masked_entries(fn, is_latent=not msg["is_observed"])
        if kept is not None:
            value, msg["intermediates"] = _with_kept(msg, value, kept, masked), []
        if self.is_forecast:
            value = mark(value, "site")
            if masked is not None and data is not None:
                value = jnp.where(masked, data, value)
        msg["value"] = value


def _with_shocks(fn: Distribution, old: Array, shocks: Array) -> Array:
    """Return the value that these shocks give: exactly `old`, unless `fn` has changed."""
    if (form := location_scale(fn)) is None:
        return old
    implied, rounding = form.to_shocks(old)
    is_same = jnp.isnan(shocks) | (jnp.abs(implied - shocks) <= 8 * rounding)
    return jnp.where(is_same, old, form.from_shocks(shocks)[0])


def _with_kept(msg: Message, drawn: Array, kept: Kept, masked: Mask | None) -> Array:
    """Combine the kept coordinates with new draws.

    If the distribution has exact marginals, the rest of a partly kept event is drawn conditionally
    on the kept part.
    """
    fn, where = msg["fn"], jnp.asarray(kept.where)
    if masked is not None and kept.masked is not None:
        where |= kept.masked & masked
    if not (fn.event_dim and has_marginals(fn)):
        return as_support_type(fn, jnp.where(where, kept.value, drawn))
    # As in the fit, a partly kept event is scored by the marginal of its kept coordinates.
    is_new = with_event_axes(~where.any(range(-fn.event_dim, 0)), fn.event_dim)
    msg["fn"] = Marginal(fn, ~where & ~is_new)
    key = jax.random.fold_in(msg["kwargs"]["rng_key"], 1)
    return as_support_type(fn, complete(fn, kept.value, ~where, key))


def _check_covers(msg: Message, fitted: Shape, new: Shape) -> None:
    """Raise unless the site's new shape extends its fitted shape in a way that can be drawn."""
    name, fn = msg["name"], msg["fn"]
    if len(fitted) != len(new) or np.any(np.less(new, fitted)):
        raise ValueError(
            f"site '{name}' has shape {fitted} in the fit and {new} in the new run, which must "
            "hold all that was fitted: every axis at least as long. Give arguments for the whole "
            "span, the past and the future together."
        )
    if fitted[len(new) - fn.event_dim :] != fn.event_shape and not has_marginals(fn):
        raise ValueError(
            f"site '{name}' is one draw of {type(unwrapped(fn)).__name__} whose shape has grown "
            f"from {fitted} to {new}, so the new part cannot be drawn given the old. Write it as "
            "a site in sf.scan."
        )
