"""How scanflow's objects are pickled. This module's name and `restore` are never to change.

A pickle names only this module, and holds plain data: builtins, arrays and the user's own objects.
So any other module can move. A later layout gets a higher format, and a migration in `restore`.

Format 2 pickled the objects themselves, under the private names of its day. `_FORMAT_2` gives each
of those names a stand-in, which turns what it is given into today's object.
"""

import copyreg
import sys
from dataclasses import fields
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from scanflow._accelerate.accelerated import SUFFIXES, Accelerated
from scanflow._chains.accelerator import Acceleration, Anchor
from scanflow._posterior.per_draw import MARGINALISED
from scanflow._posterior.posterior import Contents, Posterior
from scanflow._posterior.subsampling import on_whole_data
from scanflow._primitives.buffer import Buffer
from scanflow._primitives.early_return import Result
from scanflow._primitives.loop import Status
from scanflow._states import Moments
from scanflow._trace.model_info import Model, ModelInfo

FORMAT = 3
# Results that draws may hold, as the values of deterministic sites.
_RECORDS: dict[str, Any] = {x.__name__: x for x in (Buffer, Moments, Result, Status)}


def restore(format: int, kind: str, data: dict[str, Any]) -> object:
    if format > FORMAT:
        raise ValueError(
            f"this {kind} was stored by a newer scanflow. Upgrade scanflow to open it."
        )
    if kind == "Accelerated":
        anchors = {name: Anchor(*path) for name, path in data["plan"]["anchors"].items()}
        plan = Acceleration(**data["plan"] | {"anchors": anchors})
        return Accelerated(data["model"], plan, data["verdicts"], data["data"])
    if kind == "Posterior":
        posterior = object.__new__(Posterior)
        posterior._contents = Contents(**data)
        return posterior
    return _RECORDS[kind](**data)


def _reduce(stored: Any) -> tuple:
    if isinstance(stored, Accelerated):
        plan = {field.name: getattr(stored.plan, field.name) for field in fields(Acceleration)}
        plan["anchors"] = {name: tuple(path) for name, path in stored.plan.anchors.items()}
        data = {
            "model": stored.model,
            "plan": plan,
            "verdicts": stored.verdicts,
            "data": stored.data,
        }
    elif isinstance(stored, Posterior):
        data = stored._contents._asdict()
    else:
        data = dict(vars(stored)) if isinstance(stored, Buffer) else stored._asdict()
    return restore, (FORMAT, type(stored).__name__, data)


for _kind in (Accelerated, Posterior, *_RECORDS.values()):
    copyreg.pickle(_kind, _reduce)


class _Accelerated2(Accelerated):
    def __setstate__(self, state: dict[str, Any]) -> None:
        plan = {name: x for name, x in vars(state["plan"]).items() if name != "kinds"}
        # Its checksums have no names, and are zero for what is not an array.
        data = {"": [part for part in state["_data"] if part[1]]}
        Accelerated.__init__(self, state["model"], Acceleration(**plan), state["verdicts"], data)
        self.__class__ = Accelerated  # type: ignore[assignment]


class _Posterior2(Posterior):
    def __setstate__(self, state: dict[str, Any]) -> None:
        (wrapped, args, kwargs, *_), draws = state["_fit"], state["_draws"]
        model = wrapped.args[0]
        if any(name.endswith(tuple(SUFFIXES.values())) for name in draws):
            draws = draws | _from_coordinates(partial(wrapped, *args, **kwargs), draws)
        rest = state["_count"], state["_chains"], state["_statistics"]
        self._contents = Contents(model, args, kwargs, draws, *rest)
        self.__class__ = Posterior  # type: ignore[assignment]


def _from_coordinates(model: Model, draws: dict) -> dict[str, np.ndarray]:
    """Format 2 could hold a site's coordinates in place of its values."""
    latents = ModelInfo(model, MARGINALISED).latents
    names = [name for name, site in latents.items() if name not in draws and site.choices is None]

    def values(draw: dict) -> dict:
        trace = handlers.trace(handlers.seed(handlers.substitute(model, draw), 0)).get_trace()
        return {name: trace[name]["value"] for name in names}

    return jax.device_get(jax.lax.map(values, draws)) if names else {}


class _Tuple(tuple):
    def __new__(cls, *items: object) -> "_Tuple":
        return super().__new__(cls, items)


_FORMAT_2: dict[str, dict[str, object]] = {
    "_accelerate.model": {"Accelerated": _Accelerated2},
    "_buffer": {"Buffer": Buffer},
    "_control": {},
    "_control.decoding": {"Layout": _Tuple},
    "_control.early_return": {"Result": Result},
    "_control.loop": {"Status": Status},
    "_marginal": {},
    "_marginal.accelerator": {
        "Acceleration": SimpleNamespace,
        "Anchor": Anchor,
    },
    "_marginal.gaussian": {"GaussianChain": object},
    "_marginal.gaussian.whitening": {"Whitening": object},
    "_posterior": {"Posterior": _Posterior2},
    "_posterior.runs": {"Fit": _Tuple},
    "_posterior.whole_data": {"on_whole_data": on_whole_data},
    "_sites.publish": {"Details": SimpleNamespace},  # in the first trace that an autoguide keeps
}
for _name, _names in _FORMAT_2.items():
    vars(sys.modules.setdefault(f"scanflow.{_name}", ModuleType(f"scanflow.{_name}"))).update(
        _names
    )
