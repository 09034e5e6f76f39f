"""The schedule of the warm-up.

1. Each chain finds the posterior by itself, in short windows with shallow trees. After each, it
   learns a diagonal metric from its own draws.
2. The chains pool their draws for one metric, in windows that grow until it stops changing.
3. The step size is tuned for that metric, and averaged over the chains.
"""

import math

import numpy as np

from scanflow._fit.kernel import DEEPEST, State
from scanflow._fit.metric import Metric, Window, distance
from scanflow._fit.sampler import Sampler
from scanflow._posterior.convergence import r_hat

# The lengths of the windows. The short ones have shallow trees, as their metrics are still poor.
_ALONE, _POOLED_SHORT, _POOLED, _TUNING = (4, 4, 8), (6, 10), (20, 25, 50, 100, 200), 16
_ALONE_DEPTH, _SHORT_DEPTH = 4, 5
# The chains keep adapting separately while a window lowers the energy of any of them by this many
# standard deviations.
_FALLING, _MOST_EXTRA_WINDOWS = 10.0, 20
_SETTLED_SCALE, _SETTLED_R_HAT = 2.0, 1.2
_LONG_TREE = 32  # leapfrog steps; trees this long call for more draws to estimate the metric
# Draws count as mirrored if their lag-1 autocorrelation is below this, which allows for noise.
_MIRRORED = 0.15
_SHORTEST_PATH = 2.3  # a depth limit must allow trajectories of this many standard deviations
_NEGLIGIBLE = 10.0  # a mode is negligible if its log mass is this far below the best mode's

SHORTEST = sum(_ALONE + _POOLED_SHORT) + _POOLED[0] + _TUNING


class Warmup:
    """Adapts a sampler in place. After divergences, the last two stages are run again."""

    def __init__(self, sampler: Sampler, widths: np.ndarray) -> None:
        """`widths` holds an upper bound on the initial scale of each coordinate."""
        self._sampler, self._dense = sampler, sampler.target.layout.dense
        # With these scales, the first step moves each coordinate by about one unit at most.
        self._scales = np.minimum(widths, (np.abs(sampler.state.gradient) + 1e-30) ** -0.5)
        self._first_step = 0.8 * len(widths) ** -0.25
        self._windows, self._tuned_step = 0, 0.0

    def _run(self, rates: np.ndarray, depth: int = DEEPEST) -> tuple[Window, np.ndarray, float]:
        """Return the window, its energies, and the mean length of its trees."""
        sampler, before = self._sampler, self._sampler.gradients
        window, energies = Window(sampler.state.position, sampler.state.gradient, self._dense), []
        for rows in sampler.run(rates, depth):
            window.add(rows.position, rows.gradient)
            energies.append(rows.energy)
        joined = np.concatenate(energies, 1).astype(float)
        return window, joined, (sampler.gradients - before) / joined.size

    def _set_steps(self, steps: np.ndarray | float) -> None:
        self._sampler.state = self._sampler.state._replace(
            step=np.full(self._sampler.chains, steps)
        )

    def find_posterior(self) -> None:
        sampler = self._sampler
        self._set_steps(self._first_step)
        for length in _ALONE:
            energies = self._run_alone(length)
        for _ in range(_MOST_EXTRA_WINDOWS):
            if (energies[:, 0] - energies[:, -1] < _FALLING * self._scales.shape[1] ** 0.5).all():
                break
            energies = self._run_alone(_ALONE[-1])
        scales = np.exp(np.median(np.log(self._scales), 0))
        sampler.metrics = [Metric.diagonal(scales, self._dense)] * sampler.chains
        for length in _POOLED_SHORT:
            window, _, _ = self._run(_decaying(length), _SHORT_DEPTH)
            sampler.metrics = [window.pooled(sampler.metrics[0])] * sampler.chains

    def _run_alone(self, length: int) -> np.ndarray:
        """Run a window in which each chain has its own metric, and return the energies."""
        sampler, old = self._sampler, self._scales
        sampler.metrics = [Metric.diagonal(x, self._dense) for x in old]
        window, energies, _ = self._run(np.full(length, 2.0), _ALONE_DEPTH)
        self._scales, steps = window.scales(old), sampler.state.step
        # A step may grow as far as the scale that limited it has shrunk. It starts afresh where the
        # energy is so large that rounding alone has been rejecting the moves.
        growth = (old / self._scales).max(1)
        growth[np.abs(energies[:, -1]) > sampler.target.resolution] = np.inf
        self._set_steps(np.maximum(steps, np.minimum(steps * growth, self._first_step)))
        return energies

    def learn_metric(self) -> None:
        """Run pooled windows, each time from where the last call stopped."""
        sampler, is_settled = self._sampler, False
        sampler.depth = DEEPEST
        self._set_steps(self._tuned_step or sampler.state.step)
        while not is_settled:
            length = _POOLED[min(self._windows, len(_POOLED) - 1)]
            self._windows += 1
            window, energies, trees = self._run(_decaying(length))
            self._scales = window.scales(self._scales)
            has_moved = self._leave_negligible_modes(energies)
            old = sampler.metrics[0]
            new = old if has_moved else window.pooled(old)
            sampler.metrics = [new] * sampler.chains
            has_enough = trees < _LONG_TREE or energies.size >= 4 * self._dense
            is_steady = distance(old, new) < _SETTLED_SCALE and r_hat(energies) < _SETTLED_R_HAT
            is_last = self._windows >= len(_POOLED)
            is_settled = is_last or bool(has_enough and is_steady and not has_moved)

    def tune_step(self, factor: float) -> None:
        """Set the step to `factor` times the tuned one, and limit the trees if that pays.

        In a nearly normal posterior NUTS runs for half a period, which mirrors the draw. That suits
        means, but leaves each draw's distance from the centre much as it was, and R-hat tests that
        too. A quarter of a period costs half as much, and renews both.
        """
        sampler, steps, leapfrogs, outer = self._sampler, [], [], []
        for rows in sampler.run(_decaying(_TUNING)):
            steps.append(rows.step)
            leapfrogs.append(rows.leapfrogs)
            outer.append(rows.position[..., : sampler.target.layout.outer].astype(float))
        self._tuned_step = np.exp(np.median(np.log(np.hstack(steps)[:, _TUNING // 4 :]).mean(1)))
        self._set_steps(factor * self._tuned_step)
        centred = (draws := np.hstack(outer)) - draws.mean((0, 1))
        lagged = (centred[:, 1:] * centred[:, :-1]).mean((0, 1))
        if factor == 1 and (lagged < _MIRRORED * centred.var((0, 1))).all():
            halved = round(np.log2(np.median(np.hstack(leapfrogs)) + 1)) - 1
            # Among many coordinates, a tree that is too short leaves the widest ones behind.
            is_large = sampler.target.layout.size > sampler.target.layout.dense
            least = math.ceil(np.log2(_SHORTEST_PATH / self._tuned_step + 1)) if is_large else 2
            sampler.depth = min(max(2, least, halved), DEEPEST)

    def _leave_negligible_modes(self, energies: np.ndarray) -> bool:
        """Move each chain that has settled in a mode of negligible mass to the best chain.

        A mode's log mass is estimated as its mean log density plus the entropy of a normal with the
        chain's scales. In the neck of a funnel those two are large and cancel. So the margin grows
        with the difference in entropy, and with the spread of the best chain's energy.
        """
        entropies = np.log(self._scales).sum(1)
        masses = entropies - energies.mean(1)
        best = masses.argmax()
        gaps = masses[best] - masses
        margins = _NEGLIGIBLE + energies[best].std() + np.abs(entropies - entropies[best]) / 2
        first, second = (x.mean(1) for x in np.array_split(energies, 2, axis=1))
        is_lost = (gaps > margins) & (first - second < gaps / 10)
        sources = np.where(is_lost, best, np.arange(len(masses)))
        self._sampler.state = State(*(x[sources] for x in self._sampler.state))
        self._scales = self._scales[sources]
        return bool(is_lost.any())


def _decaying(length: int) -> np.ndarray:
    return 2 / np.sqrt(np.arange(1, length + 1))
