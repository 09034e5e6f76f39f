"""`observe`: an observed site whose data may have gaps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from scanflow._compat import jax_internals, numpyro_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._ir.flat import as_array
from scanflow._ir.marks import mark
from scanflow._ir.trees import fits, is_float, where
from scanflow._primitives.errors import user_facing
from scanflow._sites.gaps import Completion, Marginal, as_support_type, has_marginals
from scanflow._sites.layers import unwrapped, with_event_axes
from scanflow._sites.record import Notes, Site, notes_of
from scanflow._trace.frame import FRAMES, Context, Frame, current_mode, whole_series
from scanflow._trace.masks import as_predicate
from scanflow._trace.region import Closing, Outcome, conclude, stage_body
from scanflow._types import Array, Mask

IMPUTED = "_imputed"


@user_facing
def observe(
    name: str,
    fn: Distribution,
    value: ArrayLike | None,
    *,
    missing: ArrayLike | None = None,
    impute: bool = False,
) -> Array:
    """`numpyro.sample(name, fn, obs=value)`, for data with gaps. For each batch entry it means::

        if not missing:
            return sample(name, fn, obs=value)
        if impute:
            return sample(f"{name}_imputed", fn)
        return value

    An event that is partly missing is scored by its marginal, if its coordinates are independent
    or its distribution is multivariate normal or Student t.

    >>> import jax.numpy as jnp, numpyro, numpyro.distributions as dist, scanflow as sf
    >>> with numpyro.handlers.trace() as trace:
    ...     _ = sf.observe("y", dist.Normal(), jnp.array([0.3, jnp.nan]))
    >>> sf.live(trace["y"]).tolist()
    [True, False]

    Args:
        value: The data, or None to draw the site.
        missing: Where the gaps are, with the shape of `value` or of its batch. By default, at NaN.
        impute: Make each gap a latent, so that later steps can use its value.
    """
    if not isinstance(fn, Distribution):
        raise TypeError(f"site '{name}': sf.observe takes a distribution, but got {fn!r}.")
    if value is not None:
        value = as_array(value, f"the data of site '{name}'")
    if missing is not None:
        missing = as_array(missing, f"`missing` at site '{name}'")
    if not numpyro_internals.STACK:
        return numpyro.sample(name, fn, obs=value)
    if value is None:
        with _Noting(name) as drawn:
            return drawn.with_old_gaps(numpyro.sample(name, fn))
    if FRAMES:
        return _observe(name, fn, value, missing, impute)

    def body(frame: Frame) -> tuple[Array, list[Site]]:
        return _observe(name, fn, value, missing, impute), Closing(frame).sites()

    context = Context("sf.observe", "branch")
    staged = stage_body(context, body)
    return conclude(context, lambda: Outcome(*staged.program.run({}, staged.result), []))


def _observe(
    name: str, fn: Distribution, value: Array, marked: Array | None, impute: bool
) -> Array:
    """Emit the observed site, and with `impute` its latent companion, in the current frame.

    `marked` is the user's `missing` argument.
    """
    FRAMES[-1].context.note_data([(f"site '{name}'", whole_series(value))])
    event, missing = tuple(range(-fn.event_dim, 0)), _missing(name, fn, value, marked)
    known = _as_known(value if marked is None else marked)
    if known is not None:
        known = np.isnan(known) if marked is None else known.astype(bool)
        if not (known.any() or impute):
            with _Noting(name, data=value):
                return numpyro.sample(name, fn, obs=as_support_type(fn, value))

    is_partial = bool(event) and (marked is None or np.ndim(marked) == value.ndim)
    if is_partial and known is not None:
        is_partial = bool((known.any(event) != known.all(event)).any())
        if is_partial and not has_marginals(fn):
            raise ValueError(
                f"site '{name}': an event of {type(unwrapped(fn)).__name__} is partly missing, but "
                "only independent coordinates and the multivariate normal and Student t have exact "
                "marginals. Mark the whole event as missing, or observe its parts one by one."
            )

    missing = _not_padding(missing)
    marginal = Marginal(fn, missing)
    shown = where(missing, jnp.nan, value) if is_partial else as_support_type(fn, value)
    with _Noting(name, ~missing.all(event), value) as observed:
        seen = numpyro.sample(name, marginal if is_partial else fn, obs=shown)
    if observed.notes.present is None:  # a handler replaced the data by a draw, at the gaps too
        return observed.with_old_gaps(seen)
    if not impute:
        return where(missing, _not_padding(value), seen)
    fills_part = is_partial and has_marginals(fn)
    imputation = Completion(marginal, shown) if fills_part else fn.expand(marginal.batch_shape)
    infer = {"enumerate": "parallel"} if imputation.has_enumerate_support else {}
    with _Noting(name + IMPUTED, missing.any(event)):
        return where(missing, numpyro.sample(name + IMPUTED, imputation, infer=infer), seen)


def _missing(name: str, fn: Distribution, value: Array, marked: ArrayLike | None) -> Mask:
    """The mask of missing coordinates, with at least the shape of `value`."""
    if marked is None:
        return jnp.isnan(value) if is_float(value) else jnp.zeros(value.shape, bool)
    missing = as_predicate(marked, f"`missing` at site '{name}'")
    if missing.ndim < value.ndim:
        missing = with_event_axes(missing, fn.event_dim)
    if not fits(missing.shape, jnp.broadcast_shapes(value.shape, fn.shape())):
        raise ValueError(
            f"site '{name}': `missing` must have the shape of the data, {value.shape}, or of their "
            f"batch, but has shape {np.shape(marked)}. Pass one step's mask, through `xs`."
        )
    return jnp.broadcast_to(missing, jnp.broadcast_shapes(missing.shape, value.shape))


def _as_known(value: object) -> np.ndarray | None:
    """Return `value` in NumPy, or its whole series if it is a row of one; None if not concrete.

    An array that is spread over several devices also gives None.
    """
    value = whole_series(value)
    if jax_internals.is_tracer(value):
        return None
    return None if isinstance(value, jax.Array) and len(value.devices()) > 1 else np.asarray(value)


class _Noting(Messenger):
    """A handler that records in one site's notes which entries are present, and the raw data."""

    def __init__(self, name: str, present: Mask | None = None, data: Array | None = None) -> None:
        super().__init__()
        self._name, self._present, self._data = name, present, data
        self._message: Message = {}

    def __enter__(self) -> "_Noting":
        super().__enter__()
        return self

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] == self._name:
            notes, self._message = notes_of(msg), msg
            notes.present, notes.data = self._present, self._data

    @property
    def notes(self) -> Notes:
        return notes_of(self._message)

    def with_old_gaps(self, drawn: Array) -> Array:
        """Return `drawn`, with the missing data put back wherever `Posterior` asks to keep a gap.

        In a forecast, the step thus sees the same gaps in the past as it saw in the fit.
        """
        stays = self.notes.stays_gap
        if stays is None:
            return drawn
        return where(stays, _not_padding(jnp.nan if self._data is None else self._data), drawn)


def _not_padding(value: Any) -> Array:
    """In a forecast, mark `value` as belonging to the site, so the padding check accepts it."""
    return mark(value, "site") if current_mode().goal.marks_decisions else value
