"""A site's distribution, wrapped once for each loop, exit and branch around it.

A loop adds `Stacked`, a mask adds `Reached`, and branches that share a site add `Branched`. So a
normal site that both branches of an `sf.cond` hold, inside an `sf.scan`, has the distribution

    Stacked(Branched([Reached(Normal(...), pred), Reached(Normal(...), ~pred)]))

Each layer keeps the distribution of one step or branch as the user built it, so it works for any
class, and it never has to guess which axis of a parameter is time.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro import distributions as dist
from numpyro.distributions import Distribution, constraints

from scanflow._compat.numpyro_internals import mask_of
from scanflow._ir.trees import (
    Template,
    add_up,
    extend_to,
    fits,
    is_float,
    leaves_of,
    where,
    with_rank,
    zero_unless,
)
from scanflow._predication.evaluate import call_where
from scanflow._predication.gates import as_bookkeeping
from scanflow._predication.guards import PathCondition
from scanflow._types import Array, Key, Mask


class Stacked(Distribution):
    """One distribution per step, with time as the first batch axis.

    Attributes:
        template: One step's distribution, with its arrays taken out.
        leaves: Those arrays. One that varies is stacked over time, and any other is stored once.
        axes: For each leaf, 0 if it is stacked and otherwise None, as in `vmap`'s `in_axes`.
    """

    pytree_data_fields = ("leaves",)
    pytree_aux_fields = ("template", "axes")

    def __init__(self, template: Template, leaves: list[Array], axes: tuple, length: int) -> None:
        self.template, self.leaves, self.axes = template, leaves, axes
        step = template.skeleton
        super().__init__((length, *step.batch_shape), step.event_shape)

    def map(self, fn: Callable[..., Any], *args: Any, axis: int = 0) -> Any:
        """`fn(step, *args)` for every step; time is `axis` of the arguments and of the result."""
        return jax.vmap(
            lambda leaves, args: fn(self.template.fill(leaves), *args),
            in_axes=(list(self.axes), axis),
            out_axes=axis,
            axis_size=self.batch_shape[0],
        )(list(self.leaves), args)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), self.shape()))
        return self.map(
            lambda step, x: step.log_prob(x), value, axis=value.ndim - len(self.shape())
        )

    def sample(self, key: Key, sample_shape: tuple = ()) -> Array:
        keys = jax.random.split(key, self.batch_shape[0])
        draws = self.map(lambda step, key: step.sample(key, sample_shape), keys)
        return jnp.moveaxis(draws, 0, len(sample_shape))


class Reached(Distribution):
    """`base` where `live` holds. Elsewhere the density is 1, whatever `base` would compute."""

    pytree_data_fields = ("base", "live")

    def __init__(self, base: Distribution, live: Mask) -> None:
        self.base, self.live = base, live
        super().__init__(base.batch_shape, base.event_shape)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        def score(condition: PathCondition) -> Array:
            return log_prob_at_live(self.base, jnp.asarray(value), self.live, condition)

        unmasked = call_where(self.live, score)
        return zero_unless(self.live, unmasked)

    def sample(self, key: Key, sample_shape: tuple = ()) -> Array:
        return self.base.sample(key, sample_shape)


class Branched(Distribution):
    """The distributions that one site has in several branches, at most one of them live."""

    pytree_data_fields = ("options",)

    def __init__(self, options: Sequence[Reached]) -> None:
        self.options = list(options)
        shape = jnp.broadcast_shapes(*(option.batch_shape for option in options))
        super().__init__(shape, options[0].event_shape)

    def choose(self, values: Sequence[Array]) -> Array:
        """Given one value per branch, select at each entry the value of the branch taken."""
        masks = [with_event_axes(option.live, len(self.event_shape)) for option in self.options]
        return first_where(masks, values)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return add_up(option.log_prob(value) for option in self.options)

    def sample(self, key: Key, sample_shape: tuple = ()) -> Array:
        return self.choose([option.sample(key, sample_shape) for option in self.options])


def with_event_axes(mask: Mask, event_rank: int) -> Array:
    """Append `event_rank` axes of size 1 to a batch mask, so that it broadcasts against values."""
    return extend_to(mask, np.ndim(mask) + event_rank)


def first_where(masks: Sequence[Mask], values: Sequence) -> Array:
    """Select the value whose mask holds, or the first value where none does. Masks are disjoint."""
    result = values[0]
    for mask, value in zip(masks[1:], values[1:], strict=True):
        result = result if value is result else where(mask, value, result)
    return result


def each_entry(fn: Distribution, read: Callable[..., Array], *values: Array) -> Array:
    """Apply `read` to the user's distribution at every step, and select the branch taken.

    Each of `values` must end with the site's shape. `read` gets one step of each as further
    arguments. Its results are stacked over time.
    """
    if isinstance(fn, Stacked):
        axis = values[0].ndim - len(fn.shape()) if values else 0
        return fn.map(lambda step, *rows: each_entry(step, read, *rows), *values, axis=axis)
    if isinstance(fn, Branched):
        return fn.choose([each_entry(option, read, *values) for option in fn.options])
    return each_entry(fn.base, read, *values) if isinstance(fn, Reached) else read(fn, *values)


def each_number(fn: Distribution, read: Callable[[Distribution], Array]) -> Array:
    """Like `each_entry`, for a `read` whose result has the batch shape, with no event axes."""
    numbers = each_entry(fn, lambda own: with_event_axes(read(own), own.event_dim))
    return numbers.reshape(numbers.shape[: numbers.ndim - fn.event_dim])


class Wrapper(Distribution):
    """A distribution of scanflow's that only changes how `base_dist` is scored."""

    base_dist: Distribution

    @property
    def support(self) -> constraints.Constraint:
        return self.base_dist.support


def is_wrapper(fn: Distribution) -> bool:
    """Whether `fn` merely reshapes or masks its `base_dist`.

    Subclasses of NumPyro's wrappers do not count, since they may define any density.
    """
    kinds = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)
    return type(fn) in kinds or isinstance(fn, Wrapper)


def is_masked_off(fn: Distribution) -> bool:
    """Whether `fn` is under `mask(False)`, as every site is under `Predictive`."""
    is_off = isinstance(fn, dist.MaskedDistribution) and mask_of(fn) is False
    return is_off or (is_wrapper(fn) and is_masked_off(fn.base_dist))


def masked_coordinates(fn: Distribution) -> Mask:
    """Return which coordinates of a value are masked out by the wrappers of `fn`."""
    found = masked_coordinates(fn.base_dist) if is_wrapper(fn) else jnp.array(False)
    if isinstance(fn, dist.MaskedDistribution):
        return found | ~with_event_axes(jnp.asarray(mask_of(fn), bool), fn.event_dim)
    return found


def unwrapped(fn: Distribution) -> Distribution:
    """Return the distribution inside all the wrappers that `is_wrapper` recognises."""
    while is_wrapper(fn):
        fn = fn.base_dist
    return fn


class NoSampler(NotImplementedError):
    """A site must be drawn, but its distribution has no `sample` method."""


def require_sampler(name: str, fn: Distribution) -> None:
    kind = type(unwrapped(fn))
    if kind.sample is Distribution.sample:
        raise NoSampler(
            f"site '{name}' must be drawn, but {kind.__name__} has no `sample` method. Give it one."
        )


def reads_nan(fn: Distribution) -> Mask:
    """Return which entries have a NaN parameter. A discrete density can be finite despite one."""
    return jnp.isnan(nan_parameters(fn))


def nan_parameters(fn: Distribution, unless_masked: bool = False) -> Array:
    """Return an array of the batch shape that is NaN where a parameter is NaN, and 0 elsewhere.

    With `unless_masked`, entries that are masked out give 0.
    """

    def of_own(fn: Distribution) -> Array:
        found = jnp.zeros(fn.batch_shape)
        for name, value in vars(fn).items():
            constraint = fn.arg_constraints.get(name)
            if isinstance(value, Distribution):
                inner = nan_parameters(value, unless_masked)
                absorbed = fn.event_dim - value.event_dim if isinstance(fn, dist.Independent) else 0
                own = inner.sum(range(-absorbed, 0))
            elif constraint and not constraints.is_dependent(constraint) and value is not None:
                own = where(jnp.isnan(value), value, 0).sum(range(-constraint.event_dim, 0))
            else:
                continue
            found += own if fits(own.shape, fn.batch_shape) else 0
        is_masked = unless_masked and isinstance(fn, dist.MaskedDistribution)
        return where(mask_of(fn), found, 0) if is_masked else found

    return each_number(fn, of_own)


def log_prob_at_live(
    fn: Distribution,
    value: Array,
    live: Mask | None,
    condition: PathCondition,
    intermediates: object = None,
) -> Array:
    """Return a guarded log density that is exact at live elements, and safe to mask at dead ones.

    `live` is the mask of `condition`, lined up with the batch shape of `fn`. If it is element-wise,
    the dead elements get valid parameters and a value in the support before they are scored.
    """
    if live is None or live.size <= 1:
        takes_them = intermediates and len(inspect.signature(unwrapped(fn).log_prob).parameters) > 1
        return condition.guard(
            fn.log_prob(value, intermediates) if takes_them else fn.log_prob(value)
        )
    fn, value = condition.guard((fn, value))
    valid = with_valid_parameters(fn, live)
    try:
        feasible = lax.stop_gradient(valid.support.feasible_like(value)).astype(value.dtype)
    except (NotImplementedError, AttributeError):  # a support need not offer a point
        return condition.guard(valid.log_prob(value))
    log_prob = valid.log_prob(where(with_event_axes(live, fn.event_dim), value, feasible))
    # If every array of parameters was made valid, the density needs no element-wise protection.
    untouched = {id(x) for x in leaves_of(fn) if x.size > 1 and is_float(x)}
    is_clean = untouched.isdisjoint(map(id, leaves_of(valid)))
    return (condition.as_a_whole() if is_clean else condition).guard(log_prob)


def with_valid_parameters(fn: Distribution, live: Mask) -> Distribution:
    """Copy `fn`, replacing the parameter values that only dead elements read with feasible ones."""
    clone = copy.copy(fn)
    for name, value in vars(fn).items():
        constraint = fn.arg_constraints.get(name)
        if isinstance(value, Distribution):
            # These two have their child's last batch axes inside their own event.
            absorbs = isinstance(fn, (dist.Independent, dist.MixtureSameFamily))
            extra = len(value.batch_shape) - len(fn.batch_shape) if absorbs else 0
            if absorbs or (
                value.event_shape == fn.event_shape and fits(value.batch_shape, fn.batch_shape)
            ):
                setattr(clone, name, with_valid_parameters(value, with_event_axes(live, extra)))
        elif (
            constraint and not constraints.is_dependent(constraint) and isinstance(value, jax.Array)
        ):
            shape = value.shape[: value.ndim - constraint.event_dim]
            if np.prod(shape) > 1 and fits(shape, fn.batch_shape):
                with suppress(NotImplementedError):
                    feasible = jnp.asarray(constraint.feasible_like(value), value.dtype)
                    read = with_event_axes(_any_within(live, shape), constraint.event_dim)
                    setattr(clone, name, where(read, value, feasible))
    return clone


def _any_within(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """Reduce `mask` with `any` over the axes along which an array of `shape` is broadcast."""
    mask = with_rank(mask, len(shape))
    extra = mask.ndim - len(shape)
    axes = tuple(i for i, size in enumerate((1,) * extra + shape) if size == 1 != mask.shape[i])
    mask = as_bookkeeping(mask.any(axes, keepdims=True)) if axes else mask
    return mask.reshape(mask.shape[extra:])


class Total(Distribution):
    """Hands a precomputed log density to funsor. `log_prob` ignores its argument.

    `like` is the distribution that it stands for, if known. It supplies the support and
    `has_rsample`, and is used for analytic KL divergences.
    """

    pytree_data_fields = ("total", "like", "_support")
    pytree_aux_fields = ("_has_rsample",)

    def __init__(self, total: Array, event_shape: tuple, like: Distribution | None = None) -> None:
        self.total, self.like = total, like
        self._support = constraints.real if like is None else like.support
        self._has_rsample = like is not None and like.has_rsample
        super().__init__(jnp.shape(total), event_shape)

    @property
    def has_rsample(self) -> bool:
        return self._has_rsample

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return self.total
