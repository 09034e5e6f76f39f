"""The forward algorithm for hidden Markov models, in three forms that give the same numbers.

With alpha[t, k] the log weight of all the paths that are in state k after step t,

    alpha[t, k] = arrival[t, k] + logsumexp over the edges e into k of
                  (alpha[t - 1, sources[k, e]] + fixed[k, e] + varying[t, k, e])

In a plain HMM, `fixed[k, i]` is the log probability of moving from state i to state k, and
`arrival` is the log likelihood of the observations. `Trellis` gives the shapes. `alpha` has the
shape `(*batch, K)`. It is normalised at every step, and the log normalisers add up to the evidence.

1. `_step` scans in log space. It works for every trellis and semiring.
2. `_scaled` scans on probabilities, with one matrix-vector product a step. It needs a dense
   trellis, and a check at run time falls back to log space if underflow could matter.
3. `_by_tree` multiplies the steps' matrices in pairs. That is K times the arithmetic in only
   log2(T) sequential rounds, which suits a GPU.

Sources: Rabiner, A Tutorial on Hidden Markov Models and Selected Applications in Speech Recognition
(1989); Hassan, Särkkä and García-Fernández, Temporal Parallelization of Inference in Hidden Markov
Models (2021).
"""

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

# Stands for log(0) in the weights that funsor gets, since its gradients are NaN at minus infinity.
IMPOSSIBLE = -1e30
# If no transition is less likely than this, relative to the likeliest, then a probability that
# underflows in one step would have been negligible in the next.
_LEAST_SAFE_LOG_TRANSITION = np.log(1e-15)


class Trellis(NamedTuple):
    """Log weights on the edges into each of K states. All arrays have equally many batch axes."""

    sources: np.ndarray  # (K, edges): the state that each edge leaves
    fixed: Any  # (*batch, K, edges): the part that is the same at every step
    varying: Any  # (T, *batch, K, edges), or None
    arrival: Any  # (T, *batch, K): what all edges into a state share
    active: Mask | None = None  # (T, *batch): the steps taken; the others change nothing

    def after_first_step(self, stop: int | None = None) -> "Trellis":
        varying = None if self.varying is None else self.varying[1:stop]
        return self._replace(varying=varying, arrival=self.arrival[1:stop])

    @property
    def is_dense(self) -> bool:
        """Whether edge i into every state comes from state i, so the weights form a matrix."""
        states, edges = self.sources.shape
        return states == edges and bool((self.sources == np.arange(states)).all())


def at_step(table: Array, step: Array | int, axis: int = 0) -> Array:
    """One step of a table whose time is `axis`. That axis is kept, with length 1.

    `step` is an array that gives each member's step, or the Python integer 0.
    """
    if isinstance(step, int) or table.shape[axis] == 1:
        return lax.slice_in_dim(table, 0, 1, axis=axis)
    index = extend_to(with_rank(step, axis + 1 + step.ndim), table.ndim)
    return jnp.take_along_axis(table, index, axis, mode="clip")


def without_step(active: Mask, step: Array) -> Mask:
    """The mask `active`, of shape `(T, *batch)`, with each member's `step` set to false."""
    return active & (extend_to(jnp.arange(len(active)), active.ndim) != step)


def as_number(bits: Sequence[Mask]) -> Array | int:
    """The integers that have these binary digits, the most significant first."""
    return reduce(lambda number, bit: 2 * number + bit, bits, 0)  # type: ignore[arg-type, return-value]


def enter(start: Trellis, semiring: Semiring, key: Key | None) -> Array:
    """`alpha` after the first step. `start` has that one step, whose edges all leave `init`."""
    paths = start.fixed + start.arrival[0][..., None]
    return semiring(paths if start.varying is None else paths + start.varying[0], -1, key)


def forward(
    trellis: Trellis, alpha: Array, semiring: Semiring, key: Key | None
) -> tuple[Array, Array]:
    """Run the forward algorithm from the log weights `alpha`.

    Returns:
        `total`, of shape `(*batch,)`, and the last `alpha`, normalised. Their sum is the log weight
        of the paths that end in each state. If the semiring sums, `total` is the log evidence.
    """
    alpha, total = _rescaled(_for_every_member(trellis, alpha), semiring)
    if not len(trellis.arrival):
        return total, alpha
    shape = len(trellis.arrival), *alpha.shape
    keys = None if key is None else jax.random.uniform(key, shape, alpha.dtype)
    alpha, rest = _fastest_pass(trellis, alpha, semiring, keys)
    return total + rest, alpha


def can_run_backwards(trellis: Trellis, semiring: Semiring) -> bool:
    """Whether `backward` applies: it sums over one or more steps with one dense matrix."""
    is_steady = trellis.varying is None and len(trellis.arrival) > 0
    return type(semiring) is Semiring and trellis.is_dense and is_steady


def backward(trellis: Trellis) -> Array:
    """The backward message, `(*batch, K)`: the log weight of all paths that start in each state.

    It is computed as a forward pass in reversed time, with the transposed transition matrix.
    """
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
    """The filtered log probabilities, `(T + 1, *batch, K)`, and each step's log normaliser.

    Row 0 is for `entry`, the log weights before the trellis's T steps.
    """
    alpha, total = normalised(_for_every_member(trellis, entry))

    def step(alpha: Array, row: tuple) -> tuple[Array, tuple[Array, Array]]:
        alpha, total = _step(trellis, Semiring(), alpha, row)
        return alpha, (alpha, total)

    rows = trellis.varying, trellis.arrival, trellis.active, None
    _, stacked = lax.scan(step, alpha, rows)
    shares, totals = stacked
    return jnp.concatenate([alpha[None], shares]), jnp.concatenate([total[None], totals])


def filtered(trellis: Trellis, entry: Array, first: Array | None) -> tuple[Array, Array]:
    """Like `messages`, but with probabilities in place of their logarithms.

    If `first` is given, `entry` is the result of that step for each member, and the trellis has the
    step as an inactive one. The results then have T rows rather than T + 1.
    """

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
    """Broadcast `alpha` to the full batch shape, which a scan's carry must have from the start."""
    shapes = [alpha.shape, trellis.fixed.shape[:-1], trellis.arrival.shape[1:]]
    shapes += [] if trellis.varying is None else [trellis.varying.shape[1:-1]]
    shapes += [] if trellis.active is None else [(*trellis.active.shape[1:], 1)]
    return jnp.broadcast_to(alpha, np.broadcast_shapes(*shapes))


def _fastest_pass(
    trellis: Trellis, alpha: Array, semiring: Semiring, keys: Key | None
) -> tuple[Array, Array]:
    """The last `alpha` and the sum of the log normalisers, by whichever form suits best."""

    def in_log_space(trellis: Trellis, alpha: Array) -> tuple[Array, Array]:
        # Recomputing a step in the backward pass keeps the memory at K numbers a step.
        step = jax.checkpoint(lambda x, row: _step(trellis, semiring, x, row), prevent_cse=False)
        rows = trellis.varying, trellis.arrival, trellis.active, keys
        last, totals = lax.scan(step, alpha, rows)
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
    """The edges' log weights, shifted so that the largest of each matrix is 0, and the shift."""
    weights = trellis.fixed if trellis.varying is None else trellis.fixed + trellis.varying
    if trellis.varying is not None and trellis.active is not None:
        weights = jnp.where(trellis.active[..., None, None], weights, 0)
    top = lax.stop_gradient(weights.max((-2, -1), keepdims=True))
    return weights - top, top[..., 0]


def _is_safe(trellis: Trellis) -> Mask:
    """Whether the pass on probabilities is accurate: finite arrivals and no tiny transitions."""
    is_finite = jnp.isfinite(trellis.arrival.sum())
    return is_finite & jnp.all(_transitions(trellis)[0] > _LEAST_SAFE_LOG_TRANSITION)


def _on_probabilities(trellis: Trellis, alpha: Array) -> tuple[Array, Array, Mask | None]:
    """The arguments of `_scaled` after `alpha`: matrices, log arrival weights and the mask."""
    weights, top = _transitions(trellis)
    arrival, active = trellis.arrival + top, trellis.active
    if active is not None:
        active = active[..., None]
        arrival = jnp.where(active, arrival, 0)
    return jnp.exp(weights), jnp.broadcast_to(arrival, (len(arrival), *alpha.shape)), active


def _ending_with_a_step(trellis: Trellis) -> Trellis:
    """An equivalent trellis, in which each member's last active step is moved to the last row.

    `_filter` computes only the last row in log space. If that row were inactive, the final
    probability of an unlikely state could already have underflowed to zero. A member that has no
    active step gets a spurious one, so the caller must discard its result.
    """
    assert trellis.active is not None
    length = len(trellis.active)
    last = length - 1 - jnp.argmax(trellis.active[::-1], 0)

    def moved(table: Array) -> Array:
        is_end = extend_to(jnp.arange(length), table.ndim) == length - 1
        return jnp.where(is_end, at_step(table, last), table)

    varying = None if trellis.varying is None else moved(trellis.varying)
    active = without_step(trellis.active, last).at[-1].set(True)
    return trellis._replace(varying=varying, arrival=moved(trellis.arrival), active=active)


def normalised(alpha: Array, axis: int = -1) -> tuple[Array, Array]:
    """Normalised log weights, and their log normaliser. Weights that are all -inf stay so."""
    total = logsumexp(alpha, axis)
    return alpha - jnp.expand_dims(jnp.where(total == -jnp.inf, 0, total), axis), total


def _rescaled(alpha: Array, semiring: Semiring) -> tuple[Array, Array]:
    """`alpha` shifted to stay near 0, and the shift."""
    if type(semiring) is Semiring:
        return normalised(alpha)
    shift = lax.stop_gradient(alpha.max(-1))  # the gradient must follow the one path picked
    return alpha - jnp.where(jnp.isfinite(shift), shift, 0)[..., None], shift


def _step(trellis: Trellis, semiring: Semiring, alpha: Array, row: tuple) -> tuple[Array, Array]:
    """One step in log space, which returns the rescaled `alpha` and the shift."""
    varying, arrival, active, key = row
    origins = alpha[..., None, :] if trellis.is_dense else alpha[..., trellis.sources]
    paths = origins + trellis.fixed if varying is None else origins + trellis.fixed + varying
    new, total = _rescaled(semiring(paths, -1, key) + arrival, semiring)
    if active is None:
        return new, total
    return jnp.where(active[..., None], new, alpha), jnp.where(active, total, 0)


def _by_tree(trellis: Trellis, alpha: Array) -> tuple[Array, Array]:
    """Multiply the matrices of adjacent steps in pairs until one is left, in log2(T) rounds."""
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
    """A matrix-vector product, which for a few states is a sum that XLA can fuse."""
    if vector.shape[-1] <= tuning().most_states_without_matmul:
        return (transitions * vector[..., None, :]).sum(-1)
    return _matmul(transitions, vector)


def _apply_at_all_steps(transitions: Array, vectors: Array) -> Array:
    """`_apply` outside the scan. XLA reduces a short last axis slowly, so that sum is unrolled."""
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
    """The scaled forward algorithm, from a normalised `alpha`.

    It returns the result of `_scaled`, and then these intermediate values:

        before       (T, *batch, K)    the filtered probabilities before each step
        after        (*batch, K)       those after the last step
        predicted    (T, *batch, K)    the probabilities after each transition
        weights      (T, *batch, K)    the factors that turn `predicted` into filtered probabilities
        totals       (T, *batch)       each step's log normaliser
    """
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
    """The last normalised `alpha` and the log evidence, with no `exp` or `log` inside the scan."""
    return _filter(alpha, transitions, arrival, active)[0]


@_scaled.defjvp
def _scaled_jvp(primals: tuple, tangents: tuple) -> tuple:
    """The tangent of the forward pass. JAX transposes it into the classic backward recursion.

    The result does not depend on how each step is scaled, so the scales are treated as constants.
    The tangent of the transitions is applied to all steps at once, outside the scan, so their
    gradient is one matrix product.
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
