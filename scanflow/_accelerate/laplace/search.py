"""Finding the parameters that maximise the Laplace approximation, and the mode at them.

Each round takes a Newton step in the parameters within a box, finds the mode of the other
coordinates by L-BFGS in the coordinates of the last `Factor`, and factorises the Hessian there.

Source: Tierney and Kadane, Accurate approximations for posterior moments and marginal densities
(1986).
"""

import numpy as np
from scipy import optimize

from scanflow._accelerate.laplace.energy import Energy
from scanflow._accelerate.laplace.expansion import Expansion, positive_root
from scanflow._accelerate.laplace.factor import Factor
from scanflow._accelerate.laplace.sparsity import Sparsity

_STARTS, _ROUNDS, _REJECTIONS, _DESCENT_STEPS, _PROBES = 5, 40, 4, 60, 3
_REFACTORINGS = 4
_FIRST_RADIUS, _STIFFENING = 1.5, 2.5
_SETTLED = 0.1  # a gain in log density that no longer matters


@np.errstate(all="ignore")  # a trial point may overflow, and is then rejected
def find_anchor(energy: Energy) -> Expansion | None:
    """The expansion at the anchor, or None if no start has a finite density."""
    random = np.random.default_rng(0)
    starts = [energy.centre(), *(random.uniform(-i, i, energy.size) / 4 for i in range(_STARTS))]
    point = next((x for x in starts if np.isfinite(energy.gradient(x, energy.total)[0])), None)
    if point is None:
        return None
    nearby = (point + random.uniform(0.1, 0.5, energy.size) / 4**i for i in range(_STARTS))
    generic = next((x for x in nearby if np.isfinite(energy.gradient(x, energy.total)[0])), point)
    sparsity = Sparsity(energy, generic, random)
    signs = random.choice([-1.0, 1.0], (energy.size, _PROBES))

    merit, best = _climb(energy, sparsity, signs, point)
    stiffening = np.zeros(energy.size)
    stiffening[: energy.followed] = -_STIFFENING * best.are_scales
    if energy.is_summed and stiffening.any():
        # A series with a large scale can absorb what the discrete regimes should explain, so also
        # start from a small scale.
        other_merit, other = _climb(energy, sparsity, signs, point + stiffening)
        best = other if other_merit < merit else best
    if best.has_fixed_scales:
        # If the first step has a fixed scale, the bases should separate it from the other steps.
        factor = Factor(energy, sparsity, best.point, signs, best.point + stiffening)
        best = Expansion(energy, factor, best.point, signs)
    return best


def _climb(
    energy: Energy, sparsity: Sparsity, signs: np.ndarray, point: np.ndarray
) -> tuple[float, Expansion]:
    """The least value found of minus the log of the approximation, and the expansion there."""

    def settled(point: np.ndarray, factor: Factor) -> tuple[float, np.ndarray, Factor]:
        """Minus the log of the approximation at these parameters, the mode, and its factor."""
        for _ in range(_REFACTORINGS):
            value, point, is_found = _mode(energy, factor, point)
            factor = Factor(energy, sparsity, point, signs) if np.isfinite(value) else factor
            if is_found:
                break
        return value - factor.log_det, point, factor

    merit, point, factor = settled(point, Factor(energy, sparsity, point, signs))
    best = Expansion(energy, factor, point, signs)
    radius, last, rejections = np.full(energy.followed, _FIRST_RADIUS), np.zeros(energy.followed), 0
    for _ in range(_ROUNDS * bool(energy.followed)):
        step, promise = _newton_step(best, radius)
        is_held = np.abs(step) > 0.99 * radius
        if rejections == _REJECTIONS or (promise < _SETTLED and not is_held.any()):
            break
        moves = best.tangents @ step, np.pad(step, (0, energy.size - len(step)))
        starts = (best.point + move for move in moves)
        start = min(starts, key=lambda x: energy.gradient(x, energy.total)[0])
        found, point, factor = settled(start, best.factor)
        if found < merit + _SETTLED:
            # A parameter on a large scale keeps running into its bound.
            radius = np.where(is_held & (step * last > 0), 2 * radius, radius)
            merit, best, last = found, Expansion(energy, factor, point, signs), step
        else:
            radius, rejections = radius * np.abs(step / radius).max() / 3, rejections + 1
    return merit, best


def _newton_step(expansion: Expansion, radius: np.ndarray) -> tuple[np.ndarray, float]:
    """The best step within the box, and the gain that it promises."""
    root = positive_root(expansion.hessian)
    target = -np.linalg.solve(root.T, expansion.gradient)
    step = optimize.lsq_linear(root * radius, target, (-1, 1), "bvls").x * radius
    return step, -expansion.gradient @ step - ((root @ step) ** 2).sum() / 2


def _mode(energy: Energy, factor: Factor, start: np.ndarray) -> tuple[float, np.ndarray, bool]:
    """The least energy found, its point, and whether another try would be pointless."""
    first, _ = energy.gradient(start, energy.total)
    if not np.isfinite(first):
        return first, start, True
    ceiling = 10 * (1 + abs(first))

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = energy.gradient(start + factor.times(z[:, None])[:, 0], energy.total)
        if value - first > ceiling:
            return ceiling, np.zeros_like(z)
        return value - first, factor.transposed_times(slope[:, None])[:, 0]

    options = {"maxiter": _DESCENT_STEPS, "gtol": 0.01, "maxls": 10}
    found = optimize.minimize(
        objective, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options
    )
    is_found = -found.fun < _SETTLED or found.jac @ found.jac < _SETTLED
    return first + found.fun, start + factor.times(found.x[:, None])[:, 0], is_found
