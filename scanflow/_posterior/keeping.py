"""Running a model again, keeping some entries of its sites and drawing the rest."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from scanflow._compat.numpyro_internals import Message
from scanflow._sites.gaps import Marginal, as_support_type, complete, has_marginals
from scanflow._sites.layers import require_sampler, unwrapped, with_event_axes
from scanflow._sites.record import full_shape, is_factor, notes_of
from scanflow._tracing import given
from scanflow._tracing.frame import Frame, StepHandler
from scanflow._tracing.proxies import planned_shape
from scanflow._types import Array, Mask, Shape


class Kept(NamedTuple):
    value: Array
    where: Mask | None  # with the shape of the value; None for all of it


def padded(array: Array, shape: Shape) -> Array:
    widths = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
    return array if array.shape == shape else jnp.pad(array, widths)


class Keep(StepHandler):
    """Each entry in `kept` keeps its value. Every other is drawn, whatever `obs` holds.

    Entries line up from index 0 on every axis. A `seed` handler must stand outside this one.
    With `may_leave_gaps`, a gap whose law is NaN stays the gap that the step saw in the fit.
    """

    def __init__(self, kept: Mapping[str, Kept], may_leave_gaps: bool = False) -> None:
        super().__init__()
        self._kept, self._may_leave_gaps = kept, may_leave_gaps

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        if msg["type"] != "sample" or is_factor(msg):
            return
        if msg["value"] is not None and not msg["is_observed"]:
            return  # the model's own handlers fix this latent
        notes, shape = notes_of(msg), full_shape(msg)
        notes.present, notes.prefixes, notes.may_stay_gap = None, [], self._may_leave_gaps
        msg[_OBSERVED_TYPE] = None if msg["value"] is None else jnp.result_type(msg["value"])
        if msg["kwargs"].get("sample_shape"):  # `do` gets its key by sharing these
            msg["kwargs"] = {**msg["kwargs"], "sample_shape": ()}
        msg["fn"], msg["value"] = msg["fn"].expand(shape[: len(shape) - msg["fn"].event_dim]), None
        if msg["name"] not in self._kept:
            require_sampler(msg["name"], msg["fn"])
            return
        kept, step_shape = self._kept[msg["name"]], planned_shape(msg)
        whole = (*(loop.context.length or 0 for loop in loops), *step_shape)
        _check_covers(msg, kept.value.shape, whole)
        is_all = kept.where is None and kept.value.shape == whole

        def at_this_step(part: int) -> Array:
            def series() -> Array:
                where = jnp.ones(kept.value.shape, bool) if kept.where is None else kept.where
                return padded([kept.value, where][part], whole)

            if not loops:
                return series()
            with loops[0].context.outside():
                array = series()
            return given.step_value(array, step_shape, loops, msg["name"]).value

        if is_all:
            msg["value"] = at_this_step(0)
        else:
            require_sampler(msg["name"], msg["fn"])
            msg[_KEPT] = Kept(at_this_step(0), at_this_step(1))

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] != "sample":
            return
        kept, dtype, fn = msg.pop(_KEPT, None), msg.pop(_OBSERVED_TYPE, None), msg["fn"]
        if dtype == np.dtype(bool) and fn.support is dist.constraints.boolean:
            msg["value"] = jnp.asarray(msg["value"], bool)
        if kept is None:
            return
        if fn.event_dim and has_marginals(fn):
            key = jax.random.fold_in(msg["kwargs"]["rng_key"], 1)
            value = complete(fn, kept.value, ~kept.where, key)
            # Scored as in the fit: by the coordinates that were there, if any were.
            is_new = with_event_axes(~kept.where.any(range(-fn.event_dim, 0)), fn.event_dim)
            msg["fn"] = Marginal(fn, ~kept.where & ~is_new)
        else:
            value = jnp.where(kept.where, kept.value, msg["value"])
        msg["value"], msg["intermediates"] = as_support_type(fn, value), []


_KEPT, _OBSERVED_TYPE = "_scanflow_kept", "_scanflow_observed_type"


def _check_covers(msg: Message, fitted: Shape, new: Shape) -> None:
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
