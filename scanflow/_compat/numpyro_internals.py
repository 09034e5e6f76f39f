"""The private names and the unwritten conventions of NumPyro that scanflow relies on."""

import importlib
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from numpyro import handlers, primitives, util
from numpyro.distributions import Distribution, MaskedDistribution, biject_to, constraints
from numpyro.infer import MCMC, hmc_util, importance, initialization
from numpyro.infer import util as infer_util

from scanflow._types import Array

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
    """Replace NumPyro's stack of handlers for the duration of a `with` block."""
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
    """Return a handler's unconstrained values and its function to constrain one, if it has them.

    This recognises the handlers of `potential_energy` and `constrain_fn`. Left to themselves, they
    would transform the whole series with the support of every single step, at quadratic cost.
    """
    fn: Any = getattr(handler, "substitute_fn", None)
    if is_potential(handler):
        return fn.args[0], lambda value, site: fn.func({site["name"]: value}, site)
    if fn is not None and _is_constrain_fn(fn):
        (values,) = inspect.getclosurevars(fn).nonlocals.values()
        return values, lambda value, site: biject_to(site["fn"].support)(value)
    return None


def constraining(values: Mapping[str, object]) -> Handler:
    """Make `potential_energy`'s handler, which constrains `values` and adds their log Jacobians."""
    return handlers.substitute(substitute_fn=partial(infer_util._unconstrain_reparam, values))


def is_potential(handler: Handler) -> bool:
    """Whether `handler` is the one through which `potential_energy` supplies the latents."""
    fn = getattr(handler, "substitute_fn", None)
    return isinstance(fn, partial) and fn.func is infer_util._unconstrain_reparam


class InitStrategy(NamedTuple):
    """What scanflow needs to know about one of NumPyro's init strategies."""

    is_uniform: bool  # whether it picks unconstrained coordinates, ignoring the distribution
    values: Mapping[str, object]  # the values given to `init_to_value`


def init_strategy_of(handler: Handler) -> InitStrategy | None:
    fn = getattr(handler, "substitute_fn", None)
    function = getattr(fn, "func", fn)
    if getattr(function, "__module__", None) != initialization.__name__:
        return None
    is_uniform = function in (initialization.init_to_uniform, initialization.init_to_feasible)
    return InitStrategy(is_uniform, getattr(fn, "keywords", {}).get("values", {}))


def arguments_of(mcmc: MCMC) -> tuple[tuple, dict]:
    """Return the arguments and keyword arguments that the model got in the last run."""
    return mcmc._args, mcmc._kwargs


def has_only_warmed_up(mcmc: MCMC) -> bool:
    """Whether `mcmc` has warmed up but not sampled.

    Its samples are then those of the warm-up, or a buffer that was never filled.
    """
    if mcmc.post_warmup_state is not mcmc.last_state:
        return False
    # Users also set `post_warmup_state = last_state` to go on sampling, so count the iterations.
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
    """Whether NumPyro's `enum` handler would enumerate this site."""
    fn: Distribution = site["fn"]
    asked = site["infer"].get("enumerate") == "parallel"
    return asked and fn.has_enumerate_support and not site["is_observed"]


def enumerated_trace(model: Callable[[], object], plate_rank: int) -> None:
    """Trace a model with its discrete latents enumerated, as NUTS does."""
    funsor = importlib.import_module("numpyro.contrib.funsor")
    with funsor.plate_to_enum_plate():
        funsor.trace(funsor.enum(funsor.config_enumerate(model), -plate_rank - 1)).get_trace()


def summed_log_density(model: Callable[[], object], plate_rank: int) -> Array:
    """The log density with the discrete latents summed out, as NUTS computes it."""
    funsor = importlib.import_module("numpyro.contrib.funsor")
    enumerated = funsor.enum(funsor.config_enumerate(model), -plate_rank - 1)
    return funsor.log_density(enumerated, (), {}, {})[0]


def require_plates(trace: Mapping[str, Message]) -> None:
    """Raise if a batch axis has no plate, since funsor would not sum over it correctly."""
    util._validate_model(trace, plate_warning="error")


def nuts_transition(
    leapfrog: Callable[[Array, tuple], tuple], state: tuple, step: Array, depth: tuple, key: Array
) -> hmc_util.TreeInfo:
    """Build one tree of NumPyro's NUTS, for momenta that are standard normal.

    A state is (position, momentum, potential energy, gradient), and `leapfrog(step, state)` gives
    the next. `depth` is the tree's limit, and then a static bound on that limit.
    """
    return hmc_util.build_tree(
        lambda step, _, state: leapfrog(step, state),
        lambda _, momentum: (momentum**2).sum() / 2,
        state,
        np.ones(1, state[1].dtype),
        step,
        key,
        max_tree_depth=depth,
    )


def fit_generalized_pareto(exceedances: np.ndarray) -> tuple[float, float]:
    """The shape k and the scale, by Zhang and Stephens' estimate with the prior of PSIS."""
    return importance._fit_generalized_pareto(exceedances)


def _dim_stack() -> Any:
    return sys.modules["numpyro.contrib.funsor.enum_messenger"]._DIM_STACK


def funsor_axis_name(dim: int) -> str | None:
    """The plate or the enumerated site to which funsor has given a batch axis."""
    stack = _dim_stack()
    frames = (stack.current_frame, *stack.current_frame.parents, stack.global_frame)
    return next((frame.dim_to_name[dim] for frame in frames if dim in frame.dim_to_name), None)


@contextmanager
def fresh_funsor_axes() -> Iterator[None]:
    """Reset funsor's allocation of axes in a `with` block, so a run can start inside another."""
    stack = _dim_stack()
    saved = dict(vars(stack))
    vars(stack).update(vars(type(stack)()), _first_available_dim=stack.MAX_DIM + 1)
    try:
        yield
    finally:
        vars(stack).update(saved)


def axis_names(site: str, names: dict[int, str]) -> dict[str, Any]:
    """The entries of `infer` from which funsor learns what a site's batch axes are."""
    # Funsor expects an axis for a site marked for enumeration, so give it one that no array has.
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
