"""Supports whose bounds vary between steps, or whose kind varies between branches."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from scanflow._compat.numpyro_internals import ReplayedConstraint
from scanflow._sites.layers import first_where, with_event_axes
from scanflow._staging.trees import leaves_of, map_leaves, with_rank


class Varying(ReplayedConstraint):
    """For each entry, the option whose mask holds; the first where none does."""

    def __init__(self, masks: Sequence[Any], options: Sequence[Constraint]) -> None:
        self.masks, self.options = list(masks), list(options)

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.options[0].is_discrete

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        return self.options[0].event_dim

    def choose(self, values: Sequence[Any], event_rank: int) -> Any:
        return first_where([with_event_axes(mask, event_rank) for mask in self.masks], values)

    def __call__(self, x: Any) -> Any:
        return self.choose([option(x) for option in self.options], 0)

    def feasible_like(self, prototype: Any) -> Any:
        return self.choose([x.feasible_like(prototype) for x in self.options], self.event_dim)

    def tree_flatten(self) -> Any:
        return (self.masks, self.options), (("masks", "options"), {})

    def eq(self, other: Any, static: bool = False) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"Varying({', '.join(map(repr, self.options))})"


class _ToVarying(Transform):
    def __init__(self, support: Varying) -> None:
        self.support = support
        self.transforms = [biject_to(option) for option in support.options]

    @property
    def domain(self) -> Constraint:
        return self.transforms[0].domain

    @property
    def codomain(self) -> Constraint:
        return self.support

    def _own_entries(self, index: int, value: Any, elsewhere: Any, event_rank: int) -> Any:
        """`value` where option `index` applies. Any other could make its derivative NaN."""
        values = [value if i == index else elsewhere for i in range(len(self.transforms))]
        return self.support.choose(values, event_rank)

    def _inputs(self, x: Any) -> list[tuple[Transform, Any]]:
        rank, zeros = self.domain.event_dim, jnp.zeros_like(x)
        return [(t, self._own_entries(i, x, zeros, rank)) for i, t in enumerate(self.transforms)]

    def __call__(self, x: Any) -> Any:
        return self.support.choose([t(z) for t, z in self._inputs(x)], self.codomain.event_dim)

    def _inverse(self, y: Any) -> Any:
        origin = jnp.zeros(self.inverse_shape(jnp.shape(y)))
        values = [
            t.inv(self._own_entries(i, y, t(origin), self.codomain.event_dim))
            for i, t in enumerate(self.transforms)
        ]
        return self.support.choose(values, self.domain.event_dim)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return self.support.choose([t.log_abs_det_jacobian(z, t(z)) for t, z in self._inputs(x)], 0)

    def forward_shape(self, shape: tuple) -> tuple:
        return self.transforms[0].forward_shape(shape)

    def inverse_shape(self, shape: tuple) -> tuple:
        return self.transforms[0].inverse_shape(shape)

    def tree_flatten(self) -> Any:
        return (self.support, self.transforms), (("support", "transforms"), {})


biject_to.register(Varying, _ToVarying)


def _map_parts(
    support: Constraint,
    on_plain: Callable[[Constraint], Constraint],
    on_mask: Callable[[Any, Varying], Any] = lambda mask, _: mask,
) -> Constraint:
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
    """`support` with bounds of full rank, so that stacking them keeps them lined up."""
    return _map_parts(
        support,
        lambda part: map_leaves(lambda x: with_rank(x, value_rank - part.event_dim), part),
        lambda mask, part: with_rank(mask, value_rank - part.event_dim),
    )


def repaired(support: Constraint) -> Constraint:
    """`support` with bounds that admit a value, where dead code left ones that do not."""

    def repair(part: Constraint) -> Constraint:
        part = map_leaves(lambda bound: jnp.where(jnp.isnan(bound), 0, bound), part)
        bounds = {k: v for k, v in vars(part).items() if k in ("lower_bound", "upper_bound")}
        valid = jnp.all(jnp.isfinite(jnp.stack(jnp.broadcast_arrays(0, *bounds.values()))), 0)
        if len(bounds) == 2:
            ordered = jnp.less_equal if part.is_discrete else jnp.less
            valid &= ordered(bounds["lower_bound"], bounds["upper_bound"])
        part = copy.copy(part)
        for name, bound in bounds.items():
            setattr(part, name, jnp.where(valid, bound, int(name == "upper_bound")))
        return part

    return _map_parts(support, repair)


def either(masks: Sequence[Any], supports: Sequence[Constraint], event_rank: int) -> Constraint:
    """The support of a site that several branches hold."""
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


def for_trace(support: Constraint) -> Constraint:
    """`support`, in a form for which NumPyro does not reuse the bounds of its first trace."""
    if support.is_discrete or isinstance(support, Varying) or not leaves_of(support):
        return support
    return Varying([True], [support])
