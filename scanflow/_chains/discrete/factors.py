"""Variable elimination on tables of log densities, with plates.

A *factor* is a table with one axis for each discrete variable that it depends on. To eliminate a
variable z, the factors f[1], ..., f[n] that depend on it are replaced by the single factor

    g(other variables) = log sum over z of exp(f[1] + ... + f[n])

A factor that is in more plates than z is first summed over those plates, since all their members
share one z. So the variables in the most plates must be eliminated first. Replacing the sum over z
by a maximum or by a random choice gives the most probable values or a posterior draw.

Sources: Obermeyer et al., Tensor Variable Elimination for Plated Factor Graphs (2019); Eisner,
Inside-Outside and Forward-Backward Algorithms Are Just Backprop (2016).
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._goal import Query
from scanflow._ir.trees import add_up, is_float
from scanflow._types import Array, Key


def logsumexp(x: Array, axis: int) -> Array:
    """`log(sum(exp(x)))` along `axis`, with finite derivatives even if every term is -inf."""
    top = lax.stop_gradient(jnp.max(x, axis, keepdims=True))
    top = jnp.where(jnp.isfinite(top), top, 0)
    total = jnp.sum(jnp.exp(x - top), axis)
    is_zero = total == 0
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1, total))) + top.squeeze(axis)


class Semiring:
    """The operation that removes a variable's axis from a table. This base class uses `logsumexp`.

    The gradient of the final result with respect to an entry of a table is then that entry's
    posterior probability. The subclasses make the gradient the indicator of one path instead. So
    differentiation decodes the states through any nesting of loops, branches and plates, with no
    code for backtracking.
    """

    def __call__(self, x: Array, axis: int, key: Key | None) -> Any:
        return logsumexp(x, axis)

    def new_key(self, steps: Iterable[Any]) -> Key | None:
        return None


class Best(Semiring):
    """Takes the maximum, as in the Viterbi algorithm. The gradient marks one most probable path."""

    def __call__(self, x: Array, axis: int, key: Key | None) -> Any:
        return _pick(x, x, axis)


class Draw(Semiring):
    """Forward filtering and backward sampling: the gradient marks a path drawn from the posterior.

    The value is `logsumexp`, but its derivative is that of one term, drawn by inverting the CDF.
    In place of a key it takes uniform numbers, one for each sum: a scan draws those for all its
    steps at once, which is many times faster than step by step.
    """

    def __init__(self, key: Key, counter: Iterator[int]) -> None:
        self._key, self._counter = key, counter

    def __call__(self, x: Array, axis: int, key: Key | None) -> Any:
        assert key is not None
        weights = jnp.moveaxis(lax.stop_gradient(jnp.exp(x - x.max(axis, keepdims=True))), axis, -1)
        uniform = key if is_float(key) else jax.random.uniform(key, weights.shape[:-1], x.dtype)
        cumulative = jnp.where(weights > 0, weights.cumsum(-1), 0)
        scores = cumulative >= (1 - uniform[..., None]) * cumulative.max(-1, keepdims=True)
        scores = jnp.moveaxis(scores, -1, axis)
        picked = _pick(x, scores, axis)
        change = jnp.where(jnp.isfinite(picked), picked - lax.stop_gradient(picked), 0)
        return lax.stop_gradient(logsumexp(x, axis)) + change

    def new_key(self, steps: Iterable[Any]) -> Key | None:
        """A key that differs between calls, and between the `steps` of the enclosing loops."""
        return reduce(jax.random.fold_in, [next(self._counter), *steps], self._key)


def semiring_for(query: Query | None) -> Semiring:
    if query is not None and query.kind == "draw" and query.key is not None:
        return Draw(query.key, query.keys_drawn)
    return Best() if query is not None and query.kind == "mode" else Semiring()


def _pick(x: Array, scores: Array, axis: int) -> Array:
    """The entry of `x` at which `scores` is largest along `axis`."""
    places = lax.broadcasted_iota(int, x.shape, axis % x.ndim)
    # The derivative of a gather is a scatter, which is slow in a scan.
    return jnp.where(places == jnp.argmax(scores, axis, keepdims=True), x, 0).sum(axis)


class Factor(NamedTuple):
    """A log density, tabulated over some discrete variables.

    Attributes:
        table: Of shape `(*variables, T, *batch)`. The time axis has size 1 if all steps are alike.
            Factors that are combined have equally many axes after their variables.
        plates: The batch axes, as negative numbers, that are plates and are not yet summed over.
        site: The site that it comes from, or the variable whose elimination produced it.
    """

    table: Any
    variables: tuple[str, ...]
    plates: frozenset[int]
    site: str

    def over(self, variables: Sequence[str]) -> Array:
        """The table with one axis for each of `variables`, of size 1 where it has none."""
        own = [name for name in variables if name in self.variables]
        axes = [self.variables.index(name) for name in own]
        table = jnp.moveaxis(self.table, axes, range(len(own)))
        return jnp.expand_dims(table, [i for i, name in enumerate(variables) if name not in own])

    def within(
        self, plates: frozenset[int], owner: str, plates_of: Mapping[str, frozenset]
    ) -> "Factor":
        """This factor summed over the plates that are not among `plates`, those of `owner`.

        That multiplies the densities of the members that share one value of `owner`. It raises if a
        variable of the factor is in one of the summed plates, or if the factor lacks one of
        `plates`.
        """
        extra = self.plates - plates
        crossing = [name for name in self.variables if plates_of[name] & extra]
        if crossing or not plates <= self.plates:
            raise ValueError(
                f"site '{self.site}' ties together the elements of a plate of the summed-out "
                f"'{crossing[0] if crossing else owner}', so they cannot be summed one by one. Put "
                "the sites that depend on each other in the same plates, or sample the discrete "
                "sites with DiscreteHMCGibbs."
            )
        return self._replace(table=self.table.sum(tuple(extra), keepdims=True), plates=plates)


def plates_in(shape: Sequence[int], plate_rank: int) -> frozenset[int]:
    """The negative indices of those of the last `plate_rank` axes whose size is not 1."""
    return frozenset(dim for dim in range(-min(plate_rank, len(shape)), 0) if shape[dim] != 1)


def in_order_of_elimination(names: Sequence[str], plates_of: Mapping[str, frozenset]) -> list[str]:
    """Sort variables so that those in the most plates come first. Among equals, later ones do."""
    return sorted(reversed(names), key=lambda name: -len(plates_of[name]))


def eliminate(
    factors: Sequence[Factor],
    names: Sequence[str],
    plates_of: Mapping[str, frozenset],
    semiring: Semiring,
    steps: Sequence[Any],
) -> list[Factor]:
    """Sum out the variables `names`."""
    factors = list(factors)
    for name in in_order_of_elimination(names, plates_of):
        group = [f.within(plates_of[name], name, plates_of) for f in factors if name in f.variables]
        factors = [factor for factor in factors if name not in factor.variables]
        if group:
            others = tuple(dict.fromkeys(v for f in group for v in f.variables if v != name))
            joint = add_up(f.over((name, *others)) for f in group)
            table = semiring(joint, 0, semiring.new_key(steps))
            factors.append(Factor(table, others, plates_of[name], name))
    return factors
