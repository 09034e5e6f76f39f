"""The private names and the unwritten conventions of NumPyro that scanflow relies on."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from numpyro import handlers, primitives
from numpyro.distributions import Distribution, MaskedDistribution, biject_to, constraints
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


def mask_of(distribution: MaskedDistribution) -> Any:
    return distribution._mask


def unconstrained_source(handler: Handler) -> tuple[dict, Callable[[Any, Message], Any]] | None:
    """The unconstrained values that a handler holds, and its way of constraining one of them.

    The handlers of `potential_energy` and `constrain_fn` would transform a whole series with the
    support of every single step, at quadratic cost.
    """
    fn = getattr(handler, "substitute_fn", None)
    if isinstance(fn, partial) and fn.func is infer_util._unconstrain_reparam:
        return fn.args[0], lambda value, site: fn.func({site["name"]: value}, site)
    if inspect.isfunction(fn) and fn.__module__ == infer_util.__name__:
        if fn.__qualname__.startswith("constrain_fn."):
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


def plate_rank(enum: Handler) -> int:
    """How many batch axes `enum` leaves to plates; those further left enumerate variables."""
    return -(enum.first_available_dim or -1) - 1


def enumerated_name(dim: int) -> str:
    """The site that is enumerated along a batch axis."""
    from numpyro.contrib.funsor.enum_messenger import _DIM_STACK, NameRequest

    return _DIM_STACK.request(NameRequest(), dim)[0]


def decoding_request() -> tuple[int, Any] | None:
    """The temperature and key of the `infer_discrete` call in progress; no handler gets them."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_sample_posterior" and frame.f_globals["__name__"] == (
            "numpyro.contrib.funsor.discrete"
        ):
            return frame.f_locals["temperature"], frame.f_locals["rng_key"]
        frame = frame.f_back
    return None


def axis_names(names: dict[int, str]) -> dict[str, Any]:
    """The entries of `infer` from which funsor learns what a site's batch axes are."""
    return {"dim_to_name": OrderedDict(names), "name_to_dim": {v: k for k, v in names.items()}}


def is_enumerated_axis(dim: int) -> bool:
    from numpyro.contrib.funsor.enum_messenger import _DIM_STACK

    frames = (_DIM_STACK.current_frame, *_DIM_STACK.current_frame.parents, _DIM_STACK.global_frame)
    return any(dim in frame.dim_to_name for frame in frames)
