"""The private names and the unwritten conventions of NumPyro that scanflow relies on."""

import importlib
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import numpyro
from numpyro import handlers, primitives
from numpyro.distributions import Distribution, MaskedDistribution, biject_to, constraints
from numpyro.infer import MCMC, initialization
from numpyro.infer import util as infer_util

from scanflow._types import Array, Key

Message: TypeAlias = dict[str, Any]
Handler: TypeAlias = primitives.Messenger

STACK: list[Handler] = primitives._PYRO_STACK
apply_stack = primitives.apply_stack

# Set on the sites that leave a loop. It lets their leading axis go without a plate.
LOOP_DONE = "_control_flow_done"
# The score-function and Renyi ELBOs use a site's entry of this name in place of its `log_prob`.
ELBO_TERM = "log_prob"


@contextmanager
def using_stack(replacement: Sequence[Handler]) -> Iterator[None]:
    saved = list(STACK)
    STACK[:] = replacement
    try:
        yield
    finally:
        STACK[:] = saved


class ReplayedConstraint(constraints.greater_than):
    """A base for supports that `get_samples()` must recompute for every draw.

    NumPyro runs the model again only if it sees a bound that is not a Python number, and looks
    for one in two constraint classes alone.
    """


def is_validation_error(error: ValueError) -> bool:
    return "distribution got invalid" in str(error)


def unconstrained_source(handler: Handler) -> tuple[dict, Callable[[Array, Message], Array]] | None:
    """The unconstrained values that a handler holds, and its way of constraining one of them.

    The handlers of `potential_energy` and `constrain_fn` would transform a whole series with the
    support of every single step, at quadratic cost.
    """
    fn: Any = getattr(handler, "substitute_fn", None)
    if is_potential(handler):
        return fn.args[0], lambda value, site: fn.func({site["name"]: value}, site)
    if fn is not None and _is_constrain_fn(fn):
        (values,) = inspect.getclosurevars(fn).nonlocals.values()
        return values, lambda value, site: biject_to(site["fn"].support)(value)
    return None


def is_potential(handler: Handler) -> bool:
    fn = getattr(handler, "substitute_fn", None)
    return isinstance(fn, partial) and fn.func is infer_util._unconstrain_reparam


class InitStrategy(NamedTuple):
    """One of NumPyro's ways to choose where inference starts."""

    is_uniform: bool  # in the unconstrained coordinates, whatever the distribution is
    values: Mapping[str, object]  # those of `init_to_value`


def init_strategy_of(handler: Handler) -> InitStrategy | None:
    fn = getattr(handler, "substitute_fn", None)
    function = getattr(fn, "func", fn)
    if getattr(function, "__module__", None) != initialization.__name__:
        return None
    is_uniform = function in (initialization.init_to_uniform, initialization.init_to_feasible)
    return InitStrategy(is_uniform, getattr(fn, "keywords", {}).get("values", {}))


def arguments_of(mcmc: MCMC) -> tuple[tuple, dict]:
    """What the model got in the last run."""
    return mcmc._args, mcmc._kwargs


def has_only_warmed_up(mcmc: MCMC) -> bool:
    """Then its samples are those of the warm-up, or a buffer that was never filled."""
    if mcmc.post_warmup_state is not mcmc.last_state:
        return False
    # To go on sampling, users make the last state the one to start from.
    counts = [x.i for x in jax.tree.leaves(mcmc.last_state, _has_count) if _has_count(x)]
    return not counts or bool(np.all(np.asarray(counts[0]) <= mcmc.num_warmup))


def _has_count(state: object) -> bool:
    return hasattr(state, "i")


def is_tracing_guide(stack: Sequence[Handler]) -> bool:
    return any(isinstance(h, infer_util._without_rsample_stop_gradient) for h in stack)


def _is_funsor_handler(handler: Handler, class_name: str) -> bool:
    # Without the module no such handler exists, and importing it would import funsor.
    module = sys.modules.get("numpyro.contrib.funsor.enum_messenger")
    return module is not None and isinstance(handler, getattr(module, class_name))


def is_enum(handler: Handler) -> bool:
    return _is_funsor_handler(handler, "enum")


def is_enum_trace(handler: Handler) -> bool:
    return _is_funsor_handler(handler, "trace")


def is_plate(handler: Handler) -> bool:
    return isinstance(handler, primitives.plate) or _is_funsor_handler(handler, "plate")


def wants_enumeration(site: Message) -> bool:
    """The test that the `enum` handler applies."""
    fn: Distribution = site["fn"]
    asked = site["infer"].get("enumerate") == "parallel"
    return asked and fn.has_enumerate_support and not site["is_observed"]


def _dim_stack() -> Any:
    return sys.modules["numpyro.contrib.funsor.enum_messenger"]._DIM_STACK


def funsor_axis_name(dim: int) -> str | None:
    """The plate or the enumerated site to which funsor has given a batch axis."""
    stack = _dim_stack()
    frames = (stack.current_frame, *stack.current_frame.parents, stack.global_frame)
    return next((frame.dim_to_name[dim] for frame in frames if dim in frame.dim_to_name), None)


@contextmanager
def fresh_funsor_axes() -> Iterator[None]:
    """Let a model run from its start while funsor is half way through another run of it."""
    stack = _dim_stack()
    saved = dict(vars(stack))
    vars(stack).update(vars(type(stack)()), _first_available_dim=stack.MAX_DIM + 1)
    try:
        yield
    finally:
        vars(stack).update(saved)


# The functions of NumPyro that tell no handler what they want, and the locals that show it.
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


@cache
def check_callers(modules: frozenset[str]) -> None:
    """Fail loudly, where a changed NumPyro would go unrecognised and get wrong numbers."""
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
    reads_elbo_term: bool
    # `TraceEnum_ELBO` scales a sum as a whole, and unmasks summed sites; NUTS does neither.
    is_enum_elbo: bool
    tracks_provenance: bool

    wants_terms: bool  # of each observation, where other callers only add them up
    gibbs_states: tuple[Handler, ...]  # `condition` handlers whose data are latents
    request: DecodingRequest | None
    first_trace: handlers.trace | None  # from which `initialize_model` learns the model's sites
    # The model with its arguments, while an autoguide or `SVI.init` takes its first look at it.
    autoguide: Callable[[], object] | None
    svi: Callable[[], object] | None


def read_callers(stack: Sequence[Handler]) -> Callers:
    """What Python's call stack says of the run whose handlers are `stack`.

    A caller counts only if one of these handlers is its own, so a run inside another is not misled.
    """
    check_callers(frozenset(module for module, _ in _CALLERS if module in sys.modules))
    calls: dict[str, list[dict[str, Any]]] = {}
    frame = inspect.currentframe() if stack else None
    while frame is not None:
        where = (frame.f_globals.get("__name__", ""), frame.f_code.co_qualname)
        if where in _CALLERS:
            calls.setdefault(where[1], []).append(frame.f_locals)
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
    """Whether the `log_prob` that asks was called by NumPyro for no more than its sum."""
    frame = sys._getframe(2)
    is_density = frame.f_code is infer_util.compute_log_probs.__code__
    return is_density and frame.f_locals.get("sum_log_prob") is True


class PlatesAndLoops(list):
    """The plates of a site in nested loops. To NumPyro's check of shapes, its loops are plates too.

    That check lets one leading axis go without a plate. To everyone else they must not be: time is
    not independent, and autoguides and ArviZ look each plate up by name.
    """

    loop_dims: range

    def __iter__(self) -> Iterator[primitives.CondIndepStackFrame]:
        is_check = sys._getframe(1).f_code is numpyro.util._validate_model.__code__
        loops = [primitives.CondIndepStackFrame("", dim, 1) for dim in self.loop_dims if is_check]
        return iter([*super().__iter__(), *loops])

    def __reduce__(self) -> tuple:
        return list, (list(self),)


def with_loop_axes(plates: Sequence[object], dims: range) -> list:
    stack = PlatesAndLoops(plates)
    stack.loop_dims = dims
    return stack


def axis_names(site: str, names: dict[int, str]) -> dict[str, Any]:
    """The entries of `infer` from which funsor learns what a site's batch axes are."""
    # A site marked for enumeration must have an axis; no array has one this far left.
    dims = {site: -100} | {name: dim for dim, name in names.items()}
    return {"dim_to_name": OrderedDict(names), "name_to_dim": dims}


def constraining_trace(stack: Sequence[Handler]) -> handlers.trace | None:
    """The trace from which `get_samples()` takes its values, if that is why the model runs."""
    for outer, inner in zip(stack, stack[1:], strict=False):
        if isinstance(outer, handlers.trace):
            if _is_constrain_fn(getattr(inner, "substitute_fn", None)):
                return outer
    return None


def _is_constrain_fn(fn: object) -> bool:
    if not inspect.isfunction(fn) or fn.__module__ != infer_util.__name__:
        return False
    return fn.__qualname__.startswith("constrain_fn.")


def mask_of(fn: MaskedDistribution) -> bool | Array:
    return fn._mask
