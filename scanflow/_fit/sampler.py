"""The Markov chains of a fit, as the host sees them: NumPy arrays with the chains first."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from scanflow._compat.jax_internals import QUICK_EMITTER, QUICK_TO_COMPILE
from scanflow._fit import kernel
from scanflow._fit.kernel import Block, State, Transitions
from scanflow._fit.metric import Metric
from scanflow._fit.placement import Placement
from scanflow._fit.target import Target
from scanflow._ir.staged import each_row, padded
from scanflow._progress import Progress
from scanflow._trace.flags import Flags
from scanflow._types import Array

# A call of the compiled sampler makes at most this many transitions, holds at most this many
# numbers for a chain, and aims to end in this time. None of these changes the draws.
_MOST_ROWS, _MOST_NUMBERS, _SECONDS = 50, 2**20, 0.3
# With one fixed step size, NUTS can miss its U-turns in a posterior that is nearly normal.
_JITTER = 0.15
_UNLIMITED = 0.1  # the share of trees that ignore `Sampler.depth`, and so can cross a long tail


class Sampler:
    """Advances all chains together.

    Attributes:
        state: Where the chains are, and their step sizes.
        metrics: Each chain's metric.
        depth: The usual limit on the doublings of a tree.
        gradients: How many gradients have been computed.
    """

    def __init__(
        self,
        target: Target,
        placement: Placement,
        random: np.random.Generator,
        progress: Progress,
    ) -> None:
        chains = placement.chains
        self.target, self.chains, self.gradients = target, chains, 0
        self.progress, self._pace, self.depth = progress, 1, kernel.DEEPEST
        # Separate streams give the same numbers however the transitions are divided among calls.
        self._momenta, self._keys, self._jitters = random.spawn(3)
        size = target.layout.size
        self._rows = int(np.clip(_MOST_NUMBERS // size, 1, _MOST_ROWS))
        self.state = self._unvisited(np.zeros((chains, size)))
        self.metrics = [Metric.diagonal(np.ones(size), target.layout.dense)] * chains
        examples: tuple = self._arguments(self.state, self._block(np.zeros(0), 0))
        self._advance = placement.compile("advance", kernel.advance, examples, QUICK_EMITTER)
        examples = np.zeros(chains, "int32"), np.zeros((chains, self._rows, size), target.dtype)
        self._like: Any = target.staged.result[0][1]
        self._constrain = placement.compile(
            "constrain", self._each_value, examples, QUICK_TO_COMPILE
        )

    def _each_value(self, target: Callable, count: Array, positions: Array) -> list[Array]:
        return each_row(lambda x: target(x)[0][1], self._like, count, [positions])

    def _unvisited(self, positions: np.ndarray) -> State:
        return State(positions, np.full(self.chains, np.inf), 0 * positions, np.zeros(self.chains))

    def evaluate(self, positions: np.ndarray) -> State:
        """The state at one position for each chain. Its energy is infinite if it cannot be used.

        A step of size zero from a state of infinite energy is accepted exactly if the energy and
        the gradient at that position are finite.
        """
        rows = self._call(self._unvisited(positions), np.zeros(1), depth=1)
        return State(*(x[:, 0] for x in rows[:4]))

    def run(self, rates: np.ndarray, depth: int = kernel.DEEPEST) -> Iterator[Transitions]:
        """Make a transition for each rate of adaptation, and yield them block by block."""
        while len(rates):
            start = time.perf_counter()
            now, rates = np.split(rates, [self._pace])
            rows = self._call(self.state, now, depth)
            self.state = State(*(x[:, -1] for x in rows[:4]))
            wanted = len(now) * _SECONDS / (time.perf_counter() - start)
            self._pace = int(np.clip(wanted, 1, min(4 * self._pace, self._rows)))
            self.progress.advance(len(now))
            yield rows

    def values(self, positions: np.ndarray) -> tuple[dict[str, np.ndarray], Flags]:
        """The latents at the positions of one block, and what the model has flagged there."""
        count = positions.shape[1]
        leaves = self._constrain(
            np.full(self.chains, count, "int32"), padded(positions, self._rows, 1)
        )
        rows = (x[:, :count] for x in leaves)
        return jax.tree.unflatten(jax.tree.structure(self._like), rows)

    def _block(self, rates: np.ndarray, depth: int) -> Block:
        shape, dtype = (len(rates), self.chains), self.target.dtype
        jitters, chances = np.moveaxis(self._jitters.random((*shape, 2)), 2, 0)
        rows = (
            np.where(chances < _UNLIMITED, depth, min(depth, self.depth)).astype("int32"),
            np.broadcast_to(rates[:, None], shape),
            1 + _JITTER * (2 * jitters - 1),
            self._keys.integers(2**32, size=(*shape, 2), dtype="uint32"),
            self._momenta.standard_normal((*shape, self.target.layout.size), dtype),
        )
        count = np.full(self.chains, len(rates), "int32")
        return Block(count, *(padded(x.swapaxes(0, 1), self._rows, 1) for x in rows))

    def _arguments(self, state: State, block: Block) -> tuple[State, Metric, Block]:
        metric = Metric(*map(np.stack, zip(*self.metrics, strict=True)))
        return jax.tree.map(
            lambda x: x.astype(self.target.dtype, copy=False) if x.dtype.kind == "f" else x,
            (state, metric, block),
        )

    def _call(self, state: State, rates: np.ndarray, depth: int) -> Transitions:
        rows = self._advance(*self._arguments(state, self._block(rates, depth)))
        rows = Transitions(*(x[:, : len(rates)] for x in rows))
        self.gradients += int(rows.leapfrogs.sum())
        return rows
