"""The private names and the unwritten conventions of NumPyro that scanflow relies on."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from numpyro import handlers, primitives
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.infer import util as infer_util

Message = dict[str, Any]
Handler = Any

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

    lower_bound: Any = None


def is_validation_error(error: ValueError) -> bool:
    return "distribution got invalid" in str(error)


def unconstrained_source(handler: Handler) -> tuple[dict, Callable[[Any, Message], Any]] | None:
    """The unconstrained values that a handler holds, and its way of constraining one of them.

    The handlers of `potential_energy` and `constrain_fn` would transform a whole series with the
    support of every single step, at quadratic cost.
    """
    fn: Any = getattr(handler, "substitute_fn", None)
    if isinstance(fn, partial) and fn.func is infer_util._unconstrain_reparam:
        return fn.args[0], lambda value, site: fn.func({site["name"]: value}, site)
    if _is_constrain_fn(fn):
        (values,) = inspect.getclosurevars(fn).nonlocals.values()
        return values, lambda value, site: biject_to(site["fn"].support)(value)
    return None


def holds_gibbs_state(handler: Handler, stack: Sequence[Handler]) -> bool:
    """Gibbs kernels pass their latents as observations: one dict, conditioned and substituted."""
    return (
        isinstance(handler, handlers.condition)
        and handler.data is not None
        and any(isinstance(h, handlers.substitute) and h.data is handler.data for h in stack)
    )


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


def _locals_of_caller(module: str, function: str) -> dict[str, Any] | None:
    frame = inspect.currentframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function):
            return frame.f_locals
        frame = frame.f_back
    return None


def decoding_request() -> tuple[Callable[[], Any], Any] | None:
    """The model of the `infer_discrete` call in progress, and its key unless it wants the mode.

    No handler is told of them.
    """
    found = _locals_of_caller("numpyro.contrib.funsor.discrete", "_sample_posterior")
    if found is None:
        return None
    model = partial(found["model"], *found["args"], **found["kwargs"])
    return model, found["rng_key"] if found["temperature"] else None


def is_in_importance_trace() -> bool:
    """Whether the caller is one of the ELBOs that read `ELBO_TERM`."""
    return _locals_of_caller(infer_util.__name__, "get_importance_trace") is not None


def is_in_enum_elbo() -> bool:
    """`TraceEnum_ELBO` scales a sum as a whole, and unmasks summed sites; NUTS does neither."""
    return _locals_of_caller("numpyro.infer.elbo", "get_importance_trace_enum") is not None


def axis_names(site: str, names: dict[int, str]) -> dict[str, Any]:
    """The entries of `infer` from which funsor learns what a site's batch axes are."""
    # A site marked for enumeration must have an axis; no array has one this far left.
    dims = {site: -100} | {name: dim for dim, name in names.items()}
    return {"dim_to_name": OrderedDict(names), "name_to_dim": dims}


def is_constraining(stack: Sequence[Handler]) -> bool:
    """Whether the model is being run again for `get_samples()`."""
    return any(_is_constrain_fn(getattr(handler, "substitute_fn", None)) for handler in stack)


def _is_constrain_fn(fn: Any) -> bool:
    in_module = inspect.isfunction(fn) and fn.__module__ == infer_util.__name__
    return in_module and fn.__qualname__.startswith("constrain_fn.")
