"""The forward pass of a hidden chain, in three forms that give the same numbers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._discrete.factors import Reducer, logsumexp
from scanflow._loops import closed_forms
from scanflow._staging.evaluate import run_if

# With every transition this likely, what underflows in one step is negligible in the next.
_LEAST_SAFE_LOG_TRANSITION = np.log(1e-15)
_MOST_STATES_WITHOUT_MATMUL = 8
# The tree multiplies matrices, so it does K times the arithmetic of the forward pass.
_MOST_TREE_ELEMENTS = 2**27
_MOST_TREE_STATES = 32


class Chain(NamedTuple):
    """Log weights on the edges into each of K states. All arrays have equally many batch axes."""

    sources: np.ndarray  # (K, edges): the state that each edge leaves
    fixed: Any  # (*batch, K, edges)
    varying: Any  # (T, *batch, K, edges), or None
    arrival: Any  # (T, *batch, K): what all edges into a state share

    def after_first_step(self) -> "Chain":
        varying = None if self.varying is None else self.varying[1:]
        return self._replace(varying=varying, arrival=self.arrival[1:])

    def without_first_state(self) -> "Chain":
        """The chain after it has left, for good, a state 0 that no edge enters."""
        sources, fixed = self.sources[1:] - 1, self.fixed[..., 1:, :]
        varying = None if self.varying is None else self.varying[..., 1:, :]
        if (sources[:, 0] < 0).all() and sources.shape[1] > 1:
            sources, fixed = sources[:, 1:], fixed[..., 1:]
            varying = None if varying is None else varying[..., 1:]
        fixed = jnp.where(sources < 0, -jnp.inf, fixed)
        return Chain(np.maximum(sources, 0), fixed, varying, self.arrival[..., 1:])

    @property
    def is_dense(self) -> bool:
        states, edges = self.sources.shape
        return states == edges and bool((self.sources == np.arange(states)).all())


def forward(chain: Chain, leaves_start: bool, reducer: Reducer, key: Any) -> tuple[Any, Any]:
    """The log weight of all paths from state 0, and the log share of each last state in it."""
    length, states = len(chain.arrival), len(chain.sources)
    keys = None if key is None else jax.random.split(key, length)
    start = np.where(np.arange(states) == 0, 0, -np.inf).astype(chain.arrival.dtype)
    first = jax.tree.map(lambda x: x[0], (chain.varying, chain.arrival, keys))
    alpha, total = _step(chain, reducer, start, first)
    chain, keys = chain.after_first_step(), None if keys is None else keys[1:]
    if leaves_start:
        chain, alpha = chain.without_first_state(), alpha[..., 1:]
    if length > 1:
        alpha, rest = _fastest_pass(chain, alpha, reducer, keys)
        total = total + rest
    if leaves_start:
        alpha = jnp.concatenate([jnp.full_like(alpha[..., :1], -jnp.inf), alpha], -1)
    return total, alpha


def _fastest_pass(chain: Chain, alpha: Any, reducer: Reducer, keys: Any) -> tuple[Any, Any]:
    def in_log_space() -> tuple[Any, Any]:
        # Recomputing a step in the backward pass keeps the memory at K numbers a step.
        step = jax.checkpoint(
            lambda alpha, row: _step(chain, reducer, alpha, row), prevent_cse=False
        )
        last, totals = lax.scan(step, alpha, (chain.varying, chain.arrival, keys))
        return last, totals.sum(0)

    if type(reducer) is not Reducer:
        return in_log_space()
    states, edges = chain.sources.shape
    tree_size = len(chain.arrival) * alpha.size * states * max(states, edges)
    if (
        closed_forms.prefers_depth()
        and states <= _MOST_TREE_STATES
        and tree_size <= _MOST_TREE_ELEMENTS
    ):
        return _by_tree(chain, alpha)
    if not chain.is_dense:
        return in_log_space()
    weights = chain.fixed if chain.varying is None else chain.fixed + chain.varying
    top = lax.stop_gradient(weights.max((-2, -1), keepdims=True))
    is_safe = (
        jnp.all(weights - top > _LEAST_SAFE_LOG_TRANSITION) & jnp.isfinite(chain.arrival).all()
    )

    def scaled() -> tuple[Any, Any]:
        arrival = chain.arrival + top[..., 0]
        return _scaled(
            alpha, jnp.exp(weights - top), jnp.broadcast_to(arrival, (len(arrival), *alpha.shape))
        )

    return run_if(~is_safe, in_log_space, scaled)


def _normalised(alpha: Any, axis: int = -1) -> tuple[Any, Any]:
    total = logsumexp(alpha, axis)
    return alpha - jnp.expand_dims(jnp.where(total == -jnp.inf, 0, total), axis), total


def _step(chain: Chain, reducer: Reducer, alpha: Any, row: Any) -> tuple[Any, Any]:
    varying, arrival, key = row
    paths = (alpha[..., None, :] if chain.is_dense else alpha[..., chain.sources]) + chain.fixed
    if varying is not None:
        paths = paths + varying
    # Each element of a plate must draw its own path, even if they share their transitions.
    paths = jnp.broadcast_to(paths, jnp.broadcast_shapes(paths.shape, (*arrival.shape, 1)))
    if type(reducer) is Reducer:
        return _normalised(reducer(paths, -1, key) + arrival)
    alpha = reducer(paths, -1, key) + arrival
    shift = lax.stop_gradient(alpha.max(-1))  # the gradient must follow the one path picked
    return alpha - jnp.where(jnp.isfinite(shift), shift, 0)[..., None], shift


def _by_tree(chain: Chain, alpha: Any) -> tuple[Any, Any]:
    """Multiply neighbouring steps' matrices until one is left: log T rounds, each all at once."""
    matrices = chain.fixed + chain.arrival[..., None]
    if chain.varying is not None:
        matrices = matrices + chain.varying
    if not chain.is_dense:
        leaves = chain.sources[:, None, :] == np.arange(len(chain.sources))[:, None]
        matrices = logsumexp(jnp.where(leaves, matrices[..., None, :], -jnp.inf), -1)
    total = 0.0
    while len(matrices) > 1:
        flat, shift = _normalised(matrices.reshape(*matrices.shape[:-2], -1))
        matrices, total = flat.reshape(matrices.shape), total + shift.sum(0)
        paired = len(matrices) // 2 * 2
        earlier, later = matrices[0:paired:2], matrices[1:paired:2]
        products = logsumexp(later[..., None] + earlier[..., None, :, :], -2)
        matrices = jnp.concatenate([products, matrices[paired:]])
    alpha, last = _normalised(logsumexp(matrices[0] + alpha[..., None, :], -1))
    return alpha, total + last


def _matmul(transitions: Any, vector: Any) -> Any:
    return jnp.einsum("...ki,...i->...k", transitions, vector, precision="highest")


def _apply(transitions: Any, vector: Any) -> Any:
    if vector.shape[-1] <= _MOST_STATES_WITHOUT_MATMUL:
        return (transitions * vector[..., None, :]).sum(-1)
    return _matmul(transitions, vector)


def _apply_at_all_steps(transitions: Any, vectors: Any) -> Any:
    """XLA reduces a short last axis slowly, so a few states are added up one by one."""
    states = vectors.shape[-1]
    if states > _MOST_STATES_WITHOUT_MATMUL:
        return _matmul(transitions, vectors)
    return sum(transitions[..., i] * vectors[..., i, None] for i in range(states))


def _scan_with(transitions: Any, step: Any, init: Any, rows: Any) -> Any:
    """Scan `step(transitions, carry, row)`, with this step's transitions if they vary."""
    if transitions.ndim > init.ndim + 1:
        return lax.scan(lambda carry, row: step(row[0], carry, row[1]), init, (transitions, rows))
    return lax.scan(lambda carry, row: step(transitions, carry, row), init, rows)


def _filter(alpha: Any, transitions: Any, arrival: Any) -> tuple[Any, Any]:
    """The result; and per step, the probabilities around its transition and their next weights."""
    top = lax.stop_gradient(arrival.max(-1, keepdims=True))
    likelihoods = jnp.exp(arrival - top)

    def step(transitions: Any, before: Any, likelihood: Any) -> Any:
        joint = _apply(transitions, before) * likelihood
        return joint / joint.sum(-1, keepdims=True), before

    _, before = _scan_with(transitions, step, jnp.exp(alpha), likelihoods)
    predicted = _apply_at_all_steps(transitions, before)
    evidence = _apply_at_all_steps(predicted[..., None, :], likelihoods)
    totals = jnp.log(evidence) + top
    last = jnp.log(predicted[-1]) + arrival[-1] - totals[-1]  # exact even if it has underflowed
    return (last, totals.sum((0, -1))), (before, predicted, likelihoods / evidence)


@jax.custom_jvp
def _scaled(alpha: Any, transitions: Any, arrival: Any) -> tuple[Any, Any]:
    """The forward pass on probabilities, which needs no `exp` or `log` in its loop."""
    return _filter(alpha, transitions, arrival)[0]


@_scaled.defjvp
def _scaled_jvp(primals: Any, tangents: Any) -> Any:
    """Linear in the tangents, and its transpose is the classic backward pass.

    The result does not depend on how each step is scaled, so the scales count as constants. The
    transitions' tangent enters all steps at once, so their gradient is one matrix product.
    """
    transitions = primals[1]
    d_alpha, d_transitions, d_arrival = tangents
    result, (before, predicted, weights) = _filter(*primals)
    pushes = _matmul(d_transitions, before) + predicted * d_arrival

    def step(transitions: Any, d_unweighted: Any, row: Any) -> Any:
        weight, push = row
        return _apply(transitions, d_unweighted * weight) + push, None

    earlier = jnp.concatenate([before[:1], weights[:-1]])
    d_unweighted, _ = _scan_with(transitions, step, d_alpha, (earlier, pushes))
    d_total = (d_unweighted * weights[-1]).sum(-1)
    return result, (d_unweighted / predicted[-1] - d_total[..., None], d_total)
