"""Finding the *anchor* of each whitened chain: the path at which it is approximated as Gaussian.

For a path x, data y and the model's other continuous latents theta, unconstrained, the Laplace
approximation of the marginal is

    x*(theta) = argmax over x of log p(y, x, theta)
    log p(y, theta) ~ log p(y, x*, theta) - log det H / 2 + constant

where H is the negative Hessian in x at x*. The anchor is x* at the theta that maximises this. The
search alternates damped Newton steps in x (`_mode`) with L-BFGS-B in theta (`_climb`).

With its whitened coordinates at zero, the accelerated model takes one Newton step from the anchor,
and its density is this approximation. So one compiled gradient serves the whole search. Theta is
one flat vector, and each array of an `Anchor` has shape `(T, coordinates, members)`. The anchor
affects only how well NUTS mixes, never the posterior.

Source: Tierney and Kadane, Accurate approximations for posterior moments and marginal densities
(1986).
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from scanflow._accelerate import accelerated
from scanflow._chains.accelerator import Acceleration, Anchor
from scanflow._chains.gaussian.whitening import Progress
from scanflow._compat.jax_internals import QUICK_TO_COMPILE
from scanflow._ir.staged import Staged
from scanflow._trace import density
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._types import Array

_STARTS, _ROUNDS, _NEWTON_STEPS, _HALVINGS, _CLIMBING_STEPS = 5, 25, 50, 30, 20
_SETTLED = 0.02  # a change in log density that no longer matters
# A centred chain mixes well as written if the data shrink its shocks' variance below this share.
_PINNED = 0.1


class _Point(NamedTuple):
    """One evaluation of the model, at some parameters and after a Newton step from some anchors.

    `potential` is minus the log of the Laplace approximation, and `gradient` is its gradient with
    respect to the parameters.
    """

    potential: float
    gradient: np.ndarray
    merit: float  # minus the joint log density of the path
    progress: dict[str, Progress]

    @property
    def anchors(self) -> dict[str, Anchor]:
        return {name: progress.path for name, progress in self.progress.items()}


def find_anchors(
    model: Model, plan: Acceleration, info: ModelInfo, chains: Collection[str]
) -> dict[str, Progress] | None:
    """Search for each chain's anchor, or return None if no start has a finite density.

    `info` describes the model under `plan`. The first start has every unconstrained latent at zero,
    and the others are random.
    """
    suffix = accelerated.SUFFIXES["whiten"]
    white = {name + suffix for name, method in plan.methods.items() if method == "whiten"}
    shapes = {name: x.unconstrained_shape for name, x in info.latents.items()}
    kind = jnp.result_type(float)
    zeros = {name: np.zeros(shape, kind) for name, shape in shapes.items() if shape is not None}
    free = {name: x for name, x in zeros.items() if name not in white}
    ends = np.cumsum([x.size for x in free.values()], dtype=int)

    def potential(flat: Array, anchors: dict[str, Anchor], damping: Array) -> tuple[Array, dict]:
        point = {
            name: flat[end - x.size : end].reshape(x.shape)
            for (name, x), end in zip(free.items(), ends, strict=True)
        }
        fast = partial(accelerated.run, model, replace(plan, anchors=anchors, damping=damping))
        # No whitened chain depends on a discrete latent.
        energy, run, _ = density.potential(density.with_discrete_held(fast, True), zeros | point)
        return energy, {name: value for name, value in run.outputs if name in chains}

    paths = {name: info.outputs[name].path for name in chains}
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), paths)
    examples = np.zeros(ends[-1:].sum(), kind), blank, np.zeros((), kind)
    # The program runs only some hundreds of times, so compiling it is most of its cost.
    staged = Staged(jax.value_and_grad(potential, has_aux=True), *examples)
    compiled = staged.compiled(QUICK_TO_COMPILE)

    def evaluate(flat: np.ndarray, anchors: dict[str, Anchor], damping: float) -> _Point:
        (energy, progress), gradient = compiled(flat.astype(kind), anchors, np.array(damping, kind))
        merit = energy - sum(x.log_precisions.sum() for x in progress.values()) / 2
        if not np.isfinite(merit):
            energy = merit = np.inf
        return _Point(float(energy), gradient.astype(float), float(merit), progress)

    random = np.random.default_rng(0)
    for attempt in range(_STARTS):
        flat = random.uniform(-2, 2, ends[-1:].sum()) * (attempt > 0)
        starts = (evaluate(flat, blank, damping) for damping in (0, 1))
        start = min(starts, key=lambda point: point.merit)
        if np.isfinite(start.merit):
            return _climb(evaluate, flat, start).progress
    return None


def _climb(evaluate: Callable[..., _Point], flat: np.ndarray, point: _Point) -> _Point:
    """Alternate between improving the parameters within a box and finding the path's mode."""
    point = _mode(evaluate, flat, point)
    radius = 1 + np.zeros_like(flat)
    for _ in range(_ROUNDS * bool(flat.size)):
        anchors, ceiling = point.anchors, point.potential + 10 * (1 + abs(point.potential))

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            found = evaluate(x, anchors, 1)  # noqa: B023
            is_fine = found.potential < ceiling and np.isfinite(found.gradient).all()  # noqa: B023
            return (found.potential, found.gradient) if is_fine else (ceiling, np.zeros_like(x))  # noqa: B023

        bounds = optimize.Bounds(flat - radius, flat + radius)
        options = {"maxiter": _CLIMBING_STEPS, "ftol": 1e-6}
        better = optimize.minimize(
            objective, flat, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        ).x
        moved = evaluate(better, anchors, 1)
        if not np.isfinite(moved.merit):
            break
        moved = _mode(evaluate, better, moved)
        gain = point.potential - moved.potential
        if gain > 0:
            # A parameter on a large scale keeps running into its bound.
            radius = np.where(np.abs(better - flat) > 0.99 * radius, 2 * radius, radius)
            flat, point = better, moved
        if gain < _SETTLED:
            break
    return point


def _mode(evaluate: Callable[..., _Point], flat: np.ndarray, point: _Point) -> _Point:
    """Find the path's mode at the parameters `flat`, by Newton's method with step halving."""
    for _ in range(_NEWTON_STEPS):
        trials = (evaluate(flat, point.anchors, 0.5**i) for i in range(_HALVINGS))  # noqa: B023
        better = next((trial for trial in trials if trial.merit <= point.merit + _SETTLED), None)
        if better is None:
            break
        gain, point = point.merit - better.merit, better
        if gain < _SETTLED:
            break
    return point


def reason_not_to_whiten(progress: Progress) -> str | None:
    """Say why the chain should mix well without whitening, or return None if it may not.

    A centred chain mixes well if the data are strong, and a non-centred one if they are weak. Their
    strength is measured by the share of each shock's prior variance that they leave.
    """
    left = np.exp(-progress.log_precisions[progress.is_scored.astype(bool)])
    if progress.is_centred.any() and left.size and left.mean() < _PINNED:
        return "the data pin each entry down, so it mixes well as written"
    if not progress.is_centred.any() and (1 - left).sum() < 1:
        return "the data say little about it, so it mixes well as written"
    return None
