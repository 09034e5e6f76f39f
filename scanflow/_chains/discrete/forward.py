"""The forward pass of a discrete chain, in three forms that give the same numbers."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.discrete.factors import Semiring, logsumexp
from scanflow._ir.trees import add_up, extend_to, with_rank
from scanflow._predication.evaluate import run_if
from scanflow._tuning import tuning
from scanflow._types import Array, Key, Mask

# Funsor's gradients are NaN at minus infinity.
IMPOSSIBLE = -1e30
# With every transition this likely, what underflows in one step is negligible in the next.
_LEAST_SAFE_LOG_TRANSITION = np.log(1e-15)


class Trellis(NamedTuple):
    """Log weights on the edges into each of K states. All arrays have equally many batch axes."""

    sources: np.ndarray  # (K, edges): the state that each edge leaves
    fixed: Any  # (*batch, K, edges)
    varying: Any  # (T, *batch, K, edges), or None
    arrival: Any  # (T, *batch, K): what all edges into a state share
    active: Mask | None = None  # (T, *batch): the steps taken; the others change nothing

    def after_first_step(self, stop: int | None = None) -> "Trellis":
        varying = None if self.varying is None else self.varying[1:stop]
        return self._replace(varying=varying, arrival=self.arrival[1:stop])

    @property
    def is_dense(self) -> bool:
        states, edges = self.sources.shape
        return states == edges and bool((self.sources == np.arange(states)).all())


def at_step(table: Array, step: Array | int, axis: int = 0) -> Array:
    """One step of a table, which may differ between members. Time stays, with length 1."""
    if isinstance(step, int) or table.shape[axis] == 1:
        return lax.slice_in_dim(table, 0, 1, axis=axis)
    index = extend_to(with_rank(step, axis + 1 + step.ndim), table.ndim)
    return jnp.take_along_axis(table, index, axis, mode="clip")


def without_step(active: Mask, step: Array) -> Mask:
    return active & (extend_to(jnp.arange(len(active)), active.ndim) != step)


def as_number(bits: Sequence[Mask]) -> Array | int:
    return reduce(lambda number, bit: 2 * number + bit, bits, 0)  # type: ignore[arg-type, return-value]


def enter(start: Trellis, semiring: Semiring, key: Key | None) -> Array:
    """The log weight of each state after one step, whose edges all leave one state."""
    paths = start.fixed + start.arrival[0][..., None]
    return semiring(paths if start.varying is None else paths + start.varying[0], -1, key)


def forward(
    trellis: Trellis, alpha: Array, semiring: Semiring, key: Key | None
) -> tuple[Array, Array]:
    """The log weight of all paths from `alpha`, and each last state's log share in it."""
    alpha, total = _rescaled(_for_every_member(trellis, alpha), semiring)
    if not len(trellis.arrival):
        return total, alpha
    keys = None if key is None else jax.random.split(key, len(trellis.arrival))
    alpha, rest = _fastest_pass(trellis, alpha, semiring, keys)
    return total + rest, alpha


def can_run_backwards(trellis: Trellis, semiring: Semiring) -> bool:
    is_steady = trellis.varying is None and len(trellis.arrival) > 0
    return type(semiring) is Semiring and trellis.is_dense and is_steady


def backward(trellis: Trellis) -> Array:
    """The log weight of all paths on from each state: a forward pass over the reversed edges."""
    transposed = trellis._replace(
        fixed=trellis.fixed.swapaxes(-1, -2), arrival=trellis.arrival[::-1]
    )
    if trellis.active is None:
        alpha, rest = transposed.arrival[0], transposed.after_first_step()
    else:
        first = jnp.argmax(trellis.active[::-1], 0)
        alpha = at_step(transposed.arrival, first)[0]
        rest = transposed._replace(active=without_step(trellis.active[::-1], first))
    total, shares = forward(rest, alpha, Semiring(), None)
    beta = logsumexp(transposed.fixed + shares[..., None, :], -1) + total[..., None]
    return beta if trellis.active is None else jnp.where(trellis.active.any(0)[..., None], beta, 0)


def messages(trellis: Trellis, entry: Array) -> tuple[Array, Array]:
    """Each state's log share after every step, the first included, and the log weight of each."""
    alpha, total = normalised(_for_every_member(trellis, entry))

    def step(alpha: Array, row: tuple) -> tuple[Array, tuple[Array, Array]]:
        alpha, total = _step(trellis, Semiring(), alpha, row)
        return alpha, (alpha, total)

    rows = trellis.varying, trellis.arrival, trellis.active, None
    _, stacked = lax.scan(step, alpha, rows)
    shares, totals = stacked
    return jnp.concatenate([alpha[None], shares]), jnp.concatenate([total[None], totals])


def filtered(trellis: Trellis, entry: Array, first: Array | None) -> tuple[Array, Array]:
    """Like `messages`, with probabilities. `first` is the step that `entry` stands for."""

    def in_log_space() -> tuple[Array, Array]:
        shares, totals = messages(trellis, entry)
        return jnp.exp(shares), totals

    def scaled() -> tuple[Array, Array]:
        alpha, total = normalised(_for_every_member(trellis, entry))
        _, (before, after, *_, totals) = _filter(alpha, *_on_probabilities(trellis, alpha))
        return jnp.concatenate([before, after[None]]), jnp.concatenate([total[None], totals])

    can_scale = trellis.is_dense and len(trellis.arrival) > 0
    shares, totals = (
        run_if(~_is_safe(trellis), in_log_space, scaled) if can_scale else in_log_space()
    )
    if first is None:
        return shares, totals
    is_first = extend_to(jnp.arange(len(totals) - 1), totals.ndim) == first
    return shares[1:], jnp.where(is_first, totals[0], totals[1:])


def _for_every_member(trellis: Trellis, alpha: Array) -> Array:
    shapes = [alpha.shape, trellis.fixed.shape[:-1], trellis.arrival.shape[1:]]
    shapes += [] if trellis.varying is None else [trellis.varying.shape[1:-1]]
    shapes += [] if trellis.active is None else [(*trellis.active.shape[1:], 1)]
    return jnp.broadcast_to(alpha, np.broadcast_shapes(*shapes))


def _fastest_pass(
    trellis: Trellis, alpha: Array, semiring: Semiring, keys: Key | None
) -> tuple[Array, Array]:
    def in_log_space(trellis: Trellis, alpha: Array) -> tuple[Array, Array]:
        # Recomputing a step in the backward pass keeps the memory at K numbers a step.
        step = jax.checkpoint(lambda x, row: _step(trellis, semiring, x, row), prevent_cse=False)
        last, totals = lax.scan(
            step, alpha, (trellis.varying, trellis.arrival, trellis.active, keys)
        )
        return last, totals.sum(0)

    if type(semiring) is not Semiring:
        return in_log_space(trellis, alpha)
    states, edges = trellis.sources.shape
    tree_size = len(trellis.arrival) * alpha.size * states * max(states, edges)
    limits = tuning()
    if (
        limits.prefers_depth
        and states <= limits.most_tree_states
        and tree_size <= limits.most_tree_elements
    ):
        return _by_tree(trellis, alpha)
    if not trellis.is_dense:
        return in_log_space(trellis, alpha)

    def scaled() -> tuple[Array, Array]:
        if trellis.active is None:
            return _scaled(alpha, *_on_probabilities(trellis, alpha))
        last, total = _scaled(alpha, *_on_probabilities(_ending_with_a_step(trellis), alpha))
        has_steps = trellis.active.any(0)
        return jnp.where(has_steps[..., None], last, alpha), jnp.where(has_steps, total, 0)

    return run_if(~_is_safe(trellis), lambda: in_log_space(trellis, alpha), scaled)


def _transitions(trellis: Trellis) -> tuple[Array, Array]:
    """The edges' log weights less their largest, and that."""
    weights = trellis.fixed if trellis.varying is None else trellis.fixed + trellis.varying
    if trellis.varying is not None and trellis.active is not None:
        weights = jnp.where(trellis.active[..., None, None], weights, 0)
    top = lax.stop_gradient(weights.max((-2, -1), keepdims=True))
    return weights - top, top[..., 0]


def _is_safe(trellis: Trellis) -> Mask:
    is_finite = jnp.isfinite(trellis.arrival.sum())
    return is_finite & jnp.all(_transitions(trellis)[0] > _LEAST_SAFE_LOG_TRANSITION)


def _on_probabilities(trellis: Trellis, alpha: Array) -> tuple[Array, Array, Mask | None]:
    weights, top = _transitions(trellis)
    arrival, active = trellis.arrival + top, trellis.active
    if active is not None:
        active = active[..., None]
        arrival = jnp.where(active, arrival, 0)
    return jnp.exp(weights), jnp.broadcast_to(arrival, (len(arrival), *alpha.shape)), active


def _ending_with_a_step(trellis: Trellis) -> Trellis:
    """The same chain, with its last step taken at the very end, where no share has underflowed."""
    assert trellis.active is not None
    length = len(trellis.active)
    last = length - 1 - jnp.argmax(trellis.active[::-1], 0)

    def moved(table: Array) -> Array:
        is_end = extend_to(jnp.arange(length), table.ndim) == length - 1
        return jnp.where(is_end, at_step(table, last), table)

    varying = None if trellis.varying is None else moved(trellis.varying)
    active = without_step(trellis.active, last).at[-1].set(True)
    return Trellis(trellis.sources, trellis.fixed, varying, moved(trellis.arrival), active)


def normalised(alpha: Array, axis: int = -1) -> tuple[Array, Array]:
    total = logsumexp(alpha, axis)
    return alpha - jnp.expand_dims(jnp.where(total == -jnp.inf, 0, total), axis), total


def _rescaled(alpha: Array, semiring: Semiring) -> tuple[Array, Array]:
    if type(semiring) is Semiring:
        return normalised(alpha)
    shift = lax.stop_gradient(alpha.max(-1))  # the gradient must follow the one path picked
    return alpha - jnp.where(jnp.isfinite(shift), shift, 0)[..., None], shift


def _step(trellis: Trellis, semiring: Semiring, alpha: Array, row: tuple) -> tuple[Array, Array]:
    varying, arrival, active, key = row
    origins = alpha[..., None, :] if trellis.is_dense else alpha[..., trellis.sources]
    paths = origins + trellis.fixed if varying is None else origins + trellis.fixed + varying
    new, total = _rescaled(semiring(paths, -1, key) + arrival, semiring)
    if active is None:
        return new, total
    return jnp.where(active[..., None], new, alpha), jnp.where(active, total, 0)


def _by_tree(trellis: Trellis, alpha: Array) -> tuple[Array, Array]:
    """Multiply neighbouring steps' matrices until one is left: log T rounds, each all at once."""
    matrices = trellis.fixed + trellis.arrival[..., None]
    if trellis.varying is not None:
        matrices = matrices + trellis.varying
    if not trellis.is_dense:
        leaves = trellis.sources[:, None, :] == np.arange(len(trellis.sources))[:, None]
        matrices = logsumexp(jnp.where(leaves, matrices[..., None, :], -jnp.inf), -1)
    if trellis.active is not None:
        unmoved = np.where(np.eye(len(trellis.sources)), 0, -np.inf).astype(matrices.dtype)
        matrices = jnp.where(trellis.active[..., None, None], matrices, unmoved)
    total: Array | float = 0.0
    while len(matrices) > 1:
        flat, shift = normalised(matrices.reshape(*matrices.shape[:-2], -1))
        matrices, total = flat.reshape(matrices.shape), total + shift.sum(0)
        paired = len(matrices) // 2 * 2
        earlier, later = matrices[0:paired:2], matrices[1:paired:2]
        products = logsumexp(later[..., None] + earlier[..., None, :, :], -2)
        matrices = jnp.concatenate([products, matrices[paired:]])
    alpha, last = normalised(logsumexp(matrices[0] + alpha[..., None, :], -1))
    return alpha, total + last


def _matmul(transitions: Array, vector: Array) -> Array:
    return jnp.einsum("...ki,...i->...k", transitions, vector, precision="highest")


def _apply(transitions: Array, vector: Array) -> Array:
    if vector.shape[-1] <= tuning().most_states_without_matmul:
        return (transitions * vector[..., None, :]).sum(-1)
    return _matmul(transitions, vector)


def _apply_at_all_steps(transitions: Array, vectors: Array) -> Array:
    """XLA reduces a short last axis slowly, so a few states are added up one by one."""
    states = vectors.shape[-1]
    if states > tuning().most_states_without_matmul:
        return _matmul(transitions, vectors)
    return add_up(transitions[..., i] * vectors[..., i, None] for i in range(states))


def _scan_with(transitions: Array, step: Any, init: Array, rows: Any) -> Any:
    """Scan `step(transitions, carry, row)`, with this step's transitions if they vary."""
    if transitions.ndim > init.ndim + 1:
        return lax.scan(lambda carry, row: step(row[0], carry, row[1]), init, (transitions, rows))
    return lax.scan(lambda carry, row: step(transitions, carry, row), init, rows)


def _if_taken(active: Mask | None, moved: Array, unmoved: Array | int) -> Array:
    return moved if active is None else jnp.where(active, moved, unmoved)


def _filter(
    alpha: Array, transitions: Array, arrival: Array, active: Mask | None
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    """The result; the probabilities before each step, after the last, and after each transition;
    and their next weights, and the log of their sum."""
    top = lax.stop_gradient(arrival.max(-1, keepdims=True))
    likelihoods = jnp.exp(arrival - top)

    def step(transitions: Array, before: Array, row: tuple) -> tuple[Array, Array]:
        joint = _if_taken(row[1], _apply(transitions, before), before) * row[0]
        return joint / joint.sum(-1, keepdims=True), before

    after, before = _scan_with(transitions, step, jnp.exp(alpha), (likelihoods, active))
    predicted = _if_taken(active, _apply_at_all_steps(transitions, before), before)
    evidence = _apply_at_all_steps(predicted[..., None, :], likelihoods)
    totals = _if_taken(active, jnp.log(evidence) + top, 0)
    last = jnp.log(predicted[-1]) + arrival[-1] - totals[-1]  # exact even if it has underflowed
    steps = before, after, predicted, likelihoods / evidence, totals[..., 0]
    return (last, totals.sum((0, -1))), steps


@jax.custom_jvp
def _scaled(
    alpha: Array, transitions: Array, arrival: Array, active: Mask | None
) -> tuple[Array, Array]:
    """The forward pass on probabilities, which needs no `exp` or `log` in its loop."""
    return _filter(alpha, transitions, arrival, active)[0]


@_scaled.defjvp
def _scaled_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Linear in the tangents, and its transpose is the classic backward pass.

    The result does not depend on how each step is scaled, so the scales count as constants. The
    transitions' tangent enters all steps at once, so their gradient is one matrix product.
    """
    _, transitions, _, active = primals
    d_alpha, d_transitions, d_arrival, _ = tangents
    result, (before, _, predicted, weights, _) = _filter(*primals)
    pushes = _if_taken(active, _matmul(d_transitions, before), 0) + predicted * d_arrival

    def step(transitions: Array, d_unweighted: Array, row: tuple) -> tuple[Array, None]:
        weight, push, is_taken = row
        d_before = d_unweighted * weight
        return _if_taken(is_taken, _apply(transitions, d_before), d_before) + push, None

    earlier = jnp.concatenate([before[:1], weights[:-1]])
    d_unweighted, _ = _scan_with(transitions, step, d_alpha, (earlier, pushes, active))
    d_total = (d_unweighted * weights[-1]).sum(-1)
    return result, (d_unweighted / predicted[-1] - d_total[..., None], d_total)
