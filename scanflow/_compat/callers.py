"""Inferring what NumPyro's own tools want from a run, by looking at Python's frames.

Several of them need a site in a form of their own, and tell no handler so. This module and
`tracebacks` are the only ones that look at a frame. scanflow's own tools state their `Goal`.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpyro
from numpyro import handlers, primitives
from numpyro.infer import util as infer_util

from scanflow._compat.numpyro_internals import Handler
from scanflow._types import Key

# The NumPyro functions to look for on the call stack, and the local variables read from each.
_CALLERS = {
    ("numpyro.infer.util", "get_importance_trace"): ("model", "guide"),
    ("numpyro.infer.elbo", "get_importance_trace_enum"): ("model", "guide"),
    ("numpyro.infer.elbo", "get_nonreparam_deps"): (),
    ("numpyro.infer.util", "log_likelihood"): (),
    ("numpyro.infer.util", "_get_model_transforms"): ("model",),
    ("numpyro.infer.svi", "SVI.init"): ("self", "args", "kwargs", "guide_trace"),
    ("numpyro.infer.autoguide", "AutoGuide._setup_prototype"): ("self", "args", "kwargs"),
    ("numpyro.contrib.funsor.infer_util", "_enum_log_density"): ("model",),
    ("numpyro.contrib.funsor.discrete", "_sample_posterior"): (
        "model",
        "args",
        "kwargs",
        "rng_key",
        "temperature",
    ),
}
if hasattr(numpyro.infer, "gibbs"):
    _GIBBS, _GIBBS_VALUES = ("numpyro.infer.gibbs", "_conditioned_model"), "values"
else:
    _GIBBS, _GIBBS_VALUES = ("numpyro.infer.hmc_gibbs", "_wrap_model"), "gibbs_values"
_CALLERS[_GIBBS] = (_GIBBS_VALUES,)


_RUNS_MANY_TIMES = ("find_valid_initial_params", "_predictive", "log_likelihood")


@cache
def check_callers(modules: frozenset[str]) -> None:
    """Raise if a function in `_CALLERS`, or one of its variables, is gone from these modules.

    Otherwise a changed NumPyro would go unrecognised, and silently get wrong numbers.
    """
    for (module, name), variables in _CALLERS.items():
        if module in modules:
            code = None
            with suppress(AttributeError):
                code = attrgetter(f"{name}.__code__")(importlib.import_module(module))
            if code is None or not set(variables) <= {*code.co_varnames, *code.co_cellvars}:
                raise ImportError(
                    f"scanflow does not support numpyro {numpyro.__version__}, in which "
                    f"{module}.{name} has changed. Upgrade scanflow, or install numpyro 0.22."
                )


class DecodingRequest(NamedTuple):
    """An `infer_discrete` call in progress."""

    model: Callable[[], object]
    key: Key | None
    wants_mode: bool


class Callers(NamedTuple):
    """Which of NumPyro's tools are running the model. By default none is.

    Attributes:
        is_inference: Any sampler, ELBO or `Predictive`.
        reads_elbo_term: An ELBO that uses `get_importance_trace`, and so reads a site's
            `ELBO_TERM`.
        is_enum_elbo: `TraceEnum_ELBO`. Unlike NUTS, it scales an enumerated sum as a whole, and
            ignores the masks of the sites that it sums out.
        tracks_provenance: An ELBO is finding which sites depend on non-reparameterisable latents.
        wants_terms: `log_likelihood`, which needs each observation's density and not just the sum.
        gibbs_states: The `condition` handlers with which a Gibbs kernel fixes latents.
        request: The `infer_discrete` call in progress.
        first_trace: The trace from which `initialize_model` learns the sites.
        autoguide: While an autoguide first traces the model, that model bound to its arguments.
        svi: The same, while `SVI.init` traces it.
    """

    is_inference: bool = False
    reads_elbo_term: bool = False
    is_enum_elbo: bool = False
    tracks_provenance: bool = False
    wants_terms: bool = False
    gibbs_states: tuple[Handler, ...] = ()
    request: DecodingRequest | None = None
    first_trace: handlers.trace | None = None
    autoguide: Callable[[], object] | None = None
    svi: Callable[[], object] | None = None


def read_callers(stack: Sequence[Handler]) -> Callers:
    """Find on Python's call stack which of NumPyro's tools are running the model.

    Most count only if one of the handlers in `stack` is their own, so that a run nested inside
    another is not mistaken for the outer one.
    """
    check_callers(frozenset(module for module, _ in _CALLERS if module in sys.modules))
    calls: dict[str, list[dict[str, Any]]] = {}
    frame, is_inference = inspect.currentframe() if stack else None, False
    while frame is not None:
        where = (frame.f_globals.get("__name__", ""), frame.f_code.co_qualname)
        if where in _CALLERS:
            calls.setdefault(where[1], []).append(frame.f_locals)
        if where[0].startswith("numpyro.infer."):
            is_inference |= where[0] != infer_util.__name__ or where[1] in _RUNS_MANY_TIMES
        frame = frame.f_back

    def is_running(function: str) -> bool:
        own = [found.get(name) for found in calls.get(function, []) for name in ("model", "guide")]
        return any(handler is candidate for handler in stack for candidate in own)

    states = [found[_GIBBS_VALUES] for found in calls.get(_GIBBS[1], [])]
    conditions = (handler for handler in stack if isinstance(handler, handlers.condition))
    gibbs = tuple(h for h in conditions if any(h.data is state for state in states))
    request = None
    if "_sample_posterior" in calls and is_running("_enum_log_density"):
        found = calls["_sample_posterior"][0]
        model = partial(found["model"], *found["args"], **found["kwargs"])
        request = DecodingRequest(model, found["rng_key"], not found["temperature"])
    started = [found["model"] for found in calls.get("_get_model_transforms", [])]
    traces = (handler for handler in stack if isinstance(handler, handlers.trace))
    first_trace = next((h for h in traces if any(h.fn is model for model in started)), None)
    autoguide = svi = None
    if first_trace is not None and "AutoGuide._setup_prototype" in calls:
        found = calls["AutoGuide._setup_prototype"][0]
        autoguide = partial(found["self"].model, *found["args"], **found["kwargs"])
    for found in calls.get("SVI.init", []):
        own = found["self"]
        if "guide_trace" in found and any(getattr(h, "fn", None) is own.model for h in stack):
            svi = partial(own.model, *found["args"], **found["kwargs"], **own.static_kwargs)
    reads_elbo_term = is_running("get_importance_trace")
    return Callers(
        is_inference,
        reads_elbo_term,
        is_running("get_importance_trace_enum"),
        reads_elbo_term and "get_nonreparam_deps" in calls,
        "log_likelihood" in calls,
        gibbs,
        request,
        first_trace,
        autoguide,
        svi,
    )


def caller_adds_up() -> bool:
    """Whether NumPyro called the current `log_prob` method only in order to sum its result.

    It must be called directly from that method, since it looks exactly two frames up.
    """
    frame = sys._getframe(2)
    is_density = frame.f_code is infer_util.compute_log_probs.__code__
    return is_density and frame.f_locals.get("sum_log_prob") is True


class PlatesAndLoops(list):
    """The `cond_indep_stack` of a site in nested loops.

    NumPyro's `_validate_model` lets only one leading batch axis go without a plate, so when it
    iterates over this list it sees a plate for each loop too. Every other caller sees only the real
    plates: time is not independent, and autoguides and ArviZ look each plate up by name.
    """

    def __init__(self, plates: Sequence[object], loop_dims: range) -> None:
        super().__init__(plates)
        self.loop_dims = loop_dims

    def __iter__(self) -> Iterator[primitives.CondIndepStackFrame]:
        is_check = sys._getframe(1).f_code is numpyro.util._validate_model.__code__
        loops = [primitives.CondIndepStackFrame("", dim, 1) for dim in self.loop_dims if is_check]
        return iter([*super().__iter__(), *loops])

    def __reduce__(self) -> tuple:
        return list, (list(self),)
