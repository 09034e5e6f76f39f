"""Supports whose bounds vary between steps, or whose kind varies between branches."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from scanflow._compat.numpyro_internals import ReplayedConstraint
from scanflow._ir.analysis import value_inputs
from scanflow._ir.concrete import constant_value
from scanflow._ir.graph import Graph, Var, ancestry
from scanflow._ir.trees import leaves_of, map_leaves, where, with_rank
from scanflow._sites.layers import first_where, with_event_axes
from scanflow._types import Array, Mask


class Varying(ReplayedConstraint):
    """A support that differs by entry: the option whose mask holds, or the first if none does."""

    def __init__(self, masks: Sequence[Mask | bool], options: Sequence[Constraint]) -> None:
        self.masks: list = list(masks)
        self.options = list(options)

    @property
    def is_discrete(self) -> bool:
        return self.options[0].is_discrete

    @property
    def event_dim(self) -> int:
        return self.options[0].event_dim

    def __getattr__(self, name: str) -> Any:
        """Return `lower_bound` or `upper_bound` for each entry. It is infinite if there is none."""
        if name not in ("lower_bound", "upper_bound"):
            raise AttributeError(name)
        # NumPyro reads the lower bound of every `greater_than`, which this class inherits from.
        none = np.float32(np.inf if name == "upper_bound" else -np.inf)
        bounds = (getattr(base_support(option), name, none) for option in self.options)
        return self.choose([np.asarray(x) if np.isscalar(x) else x for x in bounds], self.event_dim)

    def choose(self, values: Sequence, event_rank: int) -> Array:
        return first_where([with_event_axes(mask, event_rank) for mask in self.masks], values)

    def __call__(self, x: Array) -> Any:
        return self.choose([option(x) for option in self.options], 0)

    def feasible_like(self, prototype: Array) -> Array:
        return self.choose([x.feasible_like(prototype) for x in self.options], self.event_dim)

    def tree_flatten(self) -> tuple:
        return (self.masks, self.options), (("masks", "options"), {})

    def eq(self, other: object, static: bool = False) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"Varying({', '.join(map(repr, self.options))})"


def base_support(support: Constraint) -> Constraint:
    """Return the constraint inside any `constraints.independent` wrappers."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


class _ToVarying(Transform):
    """The bijection onto a `Varying` support. Each entry uses the bijection of its own option."""

    def __init__(self, support: Varying) -> None:
        self.support = support
        self.transforms = [biject_to(option) for option in support.options]

    @property
    def domain(self) -> Constraint:
        return self.transforms[0].domain

    @property
    def codomain(self) -> Constraint:
        return self.support

    def _own_entries(self, index: int, value: Array, elsewhere: Array, event_rank: int) -> Array:
        """Return `value` where option `index` applies, and the safe value `elsewhere` at the rest.

        An entry that belongs to another option could make this option's derivative NaN.
        """
        values = [value if i == index else elsewhere for i in range(len(self.transforms))]
        return self.support.choose(values, event_rank)

    def _inputs(self, x: Array) -> list[tuple[Transform, Any]]:
        rank, zeros = self.domain.event_dim, jnp.zeros_like(x)
        return [(t, self._own_entries(i, x, zeros, rank)) for i, t in enumerate(self.transforms)]

    def __call__(self, x: Array) -> Any:
        return self.support.choose([t(z) for t, z in self._inputs(x)], self.codomain.event_dim)

    def _inverse(self, y: Array) -> Array:
        origin = jnp.zeros(self.inverse_shape(jnp.shape(y)))
        values = [
            t.inv(self._own_entries(i, y, t(origin), self.codomain.event_dim))
            for i, t in enumerate(self.transforms)
        ]
        return self.support.choose(values, self.domain.event_dim)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return self.support.choose([t.log_abs_det_jacobian(z, t(z)) for t, z in self._inputs(x)], 0)

    def forward_shape(self, shape: tuple) -> tuple:
        return self.transforms[0].forward_shape(shape)

    def inverse_shape(self, shape: tuple) -> tuple:
        return self.transforms[0].inverse_shape(shape)

    def tree_flatten(self) -> tuple:
        return (self.support, self.transforms), (("support", "transforms"), {})


biject_to.register(Varying, _ToVarying)


def _map_parts(
    support: Constraint,
    on_plain: Callable[[Constraint], Constraint],
    on_mask: Callable[[Any, Varying], Any] = lambda mask, _: mask,
) -> Constraint:
    """Apply `on_plain` to each basic constraint in `support` that holds arrays.

    `on_mask` is applied to each mask of a `Varying`.
    """
    if not leaves_of(support):
        return support
    if isinstance(support, Varying):
        options = [_map_parts(option, on_plain, on_mask) for option in support.options]
        return Varying([on_mask(mask, support) for mask in support.masks], options)
    if isinstance(support, constraints.independent):
        base = _map_parts(support.base_constraint, on_plain, on_mask)
        return constraints.independent(base, support.reinterpreted_batch_ndims)
    return on_plain(support)


def stackable(support: Constraint, value_rank: int) -> Constraint:
    """Pad the bounds and masks of `support` to full rank, so that they broadcast once stacked."""
    return _map_parts(
        support,
        lambda part: map_leaves(lambda x: with_rank(x, value_rank - part.event_dim), part),
        lambda mask, part: with_rank(mask, value_rank - part.event_dim),
    )


def repaired(support: Constraint) -> Constraint:
    """Replace the bounds that are not finite or admit no value, as dead code may leave them."""

    def repair(part: Constraint) -> Constraint:
        part = map_leaves(lambda bound: where(jnp.isnan(bound), 0, bound), part)
        bounds = {k: v for k, v in vars(part).items() if k in ("lower_bound", "upper_bound")}
        valid = jnp.all(jnp.isfinite(jnp.stack(jnp.broadcast_arrays(0, *bounds.values()))), 0)
        if len(bounds) == 2:
            ordered = jnp.less_equal if part.is_discrete else jnp.less
            valid &= ordered(bounds["lower_bound"], bounds["upper_bound"])
        part = copy.copy(part)
        for name, bound in bounds.items():
            setattr(part, name, where(valid, bound, int(name == "upper_bound")))
        return part

    return _map_parts(support, repair)


def either(masks: Sequence[Mask], supports: Sequence[Constraint], event_rank: int) -> Constraint:
    """Return the support of a site that several branches hold. It is `Varying` if they differ."""
    if all(_is_same(support, supports[0]) for support in supports):
        return supports[0]
    return Varying(masks, [with_event_rank(support, event_rank) for support in supports])


def _is_same(first: Constraint, second: Constraint) -> bool:
    arrays = [list(map(id, leaves_of(support))) for support in (first, second)]
    rest = [map_leaves(lambda _: 0, support) for support in (first, second)]
    return arrays[0] == arrays[1] and repr(rest[0]) == repr(rest[1]) and type(first) is type(second)


def with_event_rank(support: Constraint, event_rank: int) -> Constraint:
    missing = event_rank - support.event_dim
    return constraints.independent(support, missing) if missing > 0 else support


def depends_on_sum(name: str) -> ValueError:
    """Return the error for a continuous latent whose support depends on a summed-out variable."""
    return ValueError(
        f"site '{name}': the support of a continuous latent may not depend on a variable that is "
        "summed out, since one unconstrained value would then stand for several. Use one site for "
        "each support, or sample the discrete variable with DiscreteHMCGibbs."
    )


def with_plain_bounds(support: Constraint, graph: Graph) -> Constraint:
    """Replace a traced support's bounds with Python numbers, if they are provably constant.

    A JAX array from outside the body does not count as constant, even if it is concrete, since it
    may have been computed from a latent.
    """
    bounds = leaves_of(support, Var)
    roots = ancestry(bounds, (), value_inputs)[1]
    reads_outer_array = any(isinstance(graph.constants.get(x), jax.Array) for x in roots)
    if isinstance(support, Varying) or reads_outer_array:
        return support
    values = {var: constant_value(graph, var) for var in bounds}
    if any(x is None or np.unique(x).size != 1 or np.isnan(x).any() for x in values.values()):
        return support
    return map_leaves(lambda var: values[var].flat[0].item(), support, Var)  # type: ignore[union-attr]


def for_trace(support: Constraint) -> Constraint:
    """Wrap a continuous support with array bounds, so that NumPyro recomputes it for each draw.

    Otherwise NumPyro may reuse the bounds of its first trace. See `ReplayedConstraint`.
    """
    if support.is_discrete or isinstance(support, Varying) or not leaves_of(support):
        return support
    return Varying([True], [support])
