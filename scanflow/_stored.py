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
from scanflow._chains.eigenbasis import NO_BASIS, Eigenbasis, Stage
from scanflow._posterior.backtest_result import Backtest
from scanflow._posterior.contents import Contents
from scanflow._posterior.per_draw import MARGINALISED
from scanflow._posterior.posterior import Posterior
from scanflow._posterior.subsampling import on_whole_data
from scanflow._primitives.buffer import Buffer
from scanflow._primitives.early_return import Result
from scanflow._primitives.loop import Status
from scanflow._sites.record import Site, SiteSpec
from scanflow._states import Moments
from scanflow._trace.model_info import Model, ModelInfo

FORMAT = 3
# Results, which draws may also hold as the values of deterministic sites.
_RECORDS: dict[str, Any] = {x.__name__: x for x in (Backtest, Buffer, Moments, Result, Status)}


def restore(format: int, kind: str, data: dict[str, Any], subclass: type | None = None) -> object:
    if format > FORMAT:
        raise ValueError(
            f"this {kind} was stored by a newer scanflow. Upgrade scanflow to open it."
        )
    if kind == "Accelerated":
        anchors = {name: Anchor(*path) for name, path in data["plan"]["anchors"].items()}
        basis = Eigenbasis(*data["plan"].get("eigenbasis", NO_BASIS))
        basis = basis._replace(stages=[Stage(*stage) for stage in basis.stages])
        plan = Acceleration(**data["plan"] | {"anchors": anchors, "eigenbasis": basis})
        fast = Accelerated(data["model"], plan, data["verdicts"], data["data"])
        fast.filtered = data.get("filtered")
        return fast
    if kind == "Posterior":
        posterior: Any = object.__new__(subclass or Posterior)
        posterior._contents = Contents(**data)
        return posterior
    return _RECORDS[kind](**data)


def _reduce(stored: Any) -> tuple:
    """The call of `restore` that gives the object back, and the attributes that its user added."""
    if isinstance(stored, Accelerated):
        plan = {field.name: getattr(stored.plan, field.name) for field in fields(Acceleration)}
        plan["anchors"] = {name: tuple(path) for name, path in stored.plan.anchors.items()}
        basis = stored.plan.eigenbasis
        plan["eigenbasis"] = tuple(basis._replace(stages=[tuple(x) for x in basis.stages]))  # type: ignore[misc]
        data = {name: getattr(stored, name) for name in ("model", "verdicts", "data", "filtered")}
        added = _without(vars(stored), *data, "plan", "proved_on", "live_on", "_live")
        return restore, (FORMAT, "Accelerated", data | {"plan": plan}), added
    if isinstance(stored, Posterior):
        subclass = None if type(stored) is Posterior else type(stored)
        cached = "_info", "_filtering", "_dataflow", "diagnostics"
        added = _without(vars(stored), "_contents", *cached)
        return restore, (FORMAT, "Posterior", stored._contents._asdict(), subclass), added
    data = dict(vars(stored)) if isinstance(stored, Buffer) else stored._asdict()
    return restore, (FORMAT, type(stored).__name__, data)


def _without(attributes: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


for _kind in (Accelerated, *_RECORDS.values()):
    copyreg.pickle(_kind, _reduce)
Posterior.__reduce__ = _reduce  # type: ignore[assignment, method-assign]  # subclasses inherit it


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


class _Details2:
    """The record of a site in a pickled trace, such as the one that an autoguide keeps."""

    @property
    def site(self) -> Site:
        old = SimpleNamespace(**vars(self))
        spec = SiteSpec("", axes=old.axes, method=old.method)
        return Site(spec, {}, None, old.live, gaps=old.gaps)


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
    "_marginal.accelerator": {"Acceleration": SimpleNamespace, "Anchor": Anchor},
    "_marginal.gaussian": {"GaussianChain": object},
    "_marginal.gaussian.whitening": {"Whitening": object},
    "_posterior": {"Posterior": _Posterior2},
    "_posterior.runs": {"Fit": _Tuple},
    "_posterior.whole_data": {"on_whole_data": on_whole_data},
    "_sites.publish": {"Details": _Details2},
}
for _name, _names in _FORMAT_2.items():
    _module = sys.modules.setdefault(f"scanflow.{_name}", ModuleType(f"scanflow.{_name}"))
    vars(_module).update(_names)
