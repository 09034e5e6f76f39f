"""Rebuilding a `Posterior` from the container that `to_arviz` gave.

Its `posterior` group holds every latent, those that were summed or integrated out too. So that the
`Posterior` comes back as it was, the group's attribute `scanflow` holds a `Record` as JSON. The
group `sampled` holds the draws that `posterior` lacks: the coordinates of a last state, and the
sites whose masked entries may matter. Release 0.2 wrote neither.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from scanflow._accelerate import planner
from scanflow._accelerate.accelerated import Accelerated
from scanflow._accelerate.arguments import Arguments, Data
from scanflow._goal import Method
from scanflow._posterior.arviz import STATISTICS
from scanflow._posterior.per_draw import MARGINALISED, seeded_if_needed
from scanflow._posterior.subsampling import on_whole_data
from scanflow._trace import density
from scanflow._trace.model_info import Model, ModelInfo, reading

ATTRIBUTE, SAMPLED = "scanflow", "sampled"


class Record(NamedTuple):
    """What the groups alone do not say about a fit.

    Attributes:
        hidden: The latents that the fit had no draws of.
        data: The checksums of its arguments.
        size: The number of draws that its `diagnostics` are about.
    """

    hidden: list[str]
    data: Data
    size: int
    diagnostics: dict[str, Any] | None

    def as_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def of(cls, stored: Any) -> "Record | None":
        if (text := stored["posterior"].attrs.get(ATTRIBUTE)) is None:
            return None
        record = cls(**json.loads(text))
        data = {n: [(tuple(shape), x) for shape, x in own] for n, own in record.data.items()}
        is_whole = record.size == counts(stored)[1]  # a user may have selected some draws
        return record._replace(data=data, diagnostics=record.diagnostics if is_whole else None)


def is_stored_fit(value: object) -> bool:
    """Whether `value` is ArviZ's container, of either version, with a posterior in it."""
    return hasattr(getattr(value, "posterior", None), "data_vars")


def _group(stored: Any, name: str) -> dict[str, np.ndarray]:
    variables = getattr(getattr(stored, name, None), "data_vars", {})
    return {key: x.transpose("chain", "draw", ...).values for key, x in variables.items()}


def counts(stored: Any) -> tuple[int, int]:
    """The number of chains, and of draws over all chains."""
    sizes = stored["posterior"].sizes
    if not {"chain", "draw"} <= set(sizes):
        raise ValueError(
            "sf.Posterior needs the axes `chain` and `draw`. Select with a list or a slice."
        )
    return sizes["chain"], sizes["chain"] * sizes["draw"]


def statistics(stored: Any) -> dict[str, np.ndarray]:
    """The sampler's statistics, by chain, under NumPyro's names."""
    names = {theirs: ours for ours, theirs in STATISTICS.items()}
    found = {names.get(name, name): x for name, x in _group(stored, "sample_stats").items()}
    if "lp" in found:
        found["potential_energy"] = -found.pop("lp")
    return found


def model_and_draws(
    stored: Any, model: Callable, arguments: Arguments
) -> tuple[Callable, dict[str, np.ndarray]]:
    """Return the model with the same sites integrated out as in the fit, and the fit's draws."""
    record, (args, kwargs) = Record.of(stored), arguments
    arrays = _group(stored, "posterior") | _group(stored, SAMPLED)

    def values_of(name: str) -> np.ndarray | None:
        return arrays.get(name, arrays.get(name.replace("/", ".")))

    def bound(model: Callable) -> Model:
        return partial(on_whole_data, model, *args, **kwargs)

    if record is not None and record.hidden and not isinstance(model, Accelerated):
        hidden = record.hidden

        def veto(name: str, method: Method) -> str | None:
            return None if method == "marginalize" and name in hidden else "it has stored draws"

        model = planner.planned(model, arguments, veto)
    info = ModelInfo(bound(model), MARGINALISED)
    if isinstance(model, Accelerated) and any(values_of(name) is None for name in info.latents):
        model = model.model  # a last state's coordinates are missing, but its whole path is there
        info = ModelInfo(bound(model), MARGINALISED)
    hidden = _summable(bound(model), info) if record is None else record.hidden
    draws = {}
    for name, site in info.latents.items():
        if name not in hidden and (values := values_of(name)) is not None:
            values = values.reshape(len(values) * values.shape[1], *values.shape[2:])
            # Integers were stored as floats where they had dead entries, which are NaN.
            is_discrete = site.unconstrained_shape is None
            draws[name] = np.nan_to_num(values).astype("int32") if is_discrete else values
    return model, draws


def _summable(model: Model, info: ModelInfo) -> list[str]:
    """The discrete latents, if NUTS would have summed them out."""
    discrete = [name for name, site in info.latents.items() if site.choices is not None]
    # A latent that a discrete one left dead was stored as NaN, so those states must be kept.
    if not discrete or reading(info.deciders, discrete) & (info.latents.keys() - discrete):
        return []
    point = {
        name: np.zeros(site.unconstrained_shape or ())
        for name, site in ModelInfo(model).latents.items()
        if name not in discrete
    }
    try:
        seeded = partial(seeded_if_needed, model, 0)
        jax.eval_shape(lambda x: density.potential(seeded, x, info.plate_rank)[0], point)
    except (TypeError, ValueError):
        return []
    return discrete
