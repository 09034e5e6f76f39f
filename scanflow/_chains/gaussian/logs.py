"""A chain that is linear and Gaussian once some of its values are taken in logs.

A point holds the log of each log-normal site. It also holds log |x| for each leaf x of the carry
that `LogAffinity` proves to be exponential. The step is then affine in the point.

The *sign* of such a leaf does not depend on the chain, so it is found beforehand for every step. A
value that is zero or not finite is its own sign, and has 0 in the point. A first state of zeros is
thus harmless unless a live site takes its log, as in the model.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.chain import Inputs, Row
from scanflow._chains.gaussian.linear import NormalChain
from scanflow._chains.gaussian.square_root import KalmanFilter, Normal
from scanflow._chains.gaussian.system import System
from scanflow._chains.members import Split
from scanflow._chains.terms import ScoredSite
from scanflow._ir.graph import Var
from scanflow._ir.log_affinity import LogAffinity, Reads
from scanflow._sites.normal import LogNormalForm
from scanflow._types import Array, Key, Tensor

T = TypeVar("T")
_SIGNS = Var(None)  # the key, among a step's inputs, of the state's signs: (d, N)


def _is_log_normal(x: ScoredSite) -> bool:
    return isinstance(x.term.normal, LogNormalForm)


def _by_coordinate(flags: Sequence[bool], splits: Sequence[Split]) -> np.ndarray:
    """A flag for each row of the table that `joined` makes."""
    return np.repeat(flags, [x.size for x in splits]) if splits else np.zeros(1, bool)


def _sign(x: Array) -> Array:
    return lax.stop_gradient(jnp.where(jnp.isfinite(x), jnp.sign(x), x))


def _exp_where(is_log: Tensor, x: Array, sign: Tensor | int = 1) -> Array:
    return jnp.where(is_log, sign * jnp.exp(jnp.where(is_log, x, 0)), x)


class ChainInLogs(NormalChain):
    """A `NormalChain` that takes log-normal sites too."""

    families = NormalChain.families | {"LogNormal"}

    @cached_property
    def _proof(self) -> tuple[list[bool], dict[str, str]]:
        """Whether each leaf of the state is held in logs, and the `nonlinear` sites."""
        proof, graph, reasons = LogAffinity(), self.loop.graph, {}
        logs = {x.site.spec.label for x in self.latents if _is_log_normal(x)}
        sources = {
            var: Reads(frozenset({name} - logs), frozenset({name} & logs))
            for var, name in zip(self.latent_inputs, self.names, strict=True)
        }
        facts = proof.settle(graph, sources, [(x.old, x.new) for x in self.state])
        leaves = [facts[x.old] or Reads() for x in self.state]
        normal = [x for x in [*self.latents, *self.dependents] if x.term.normal is not None]
        means = proof.run(graph, facts, [x.form.loc for x in normal])
        # These must be affine: the means, and the leaves that are so in part.
        pairs = zip(normal, means, strict=True)
        places = [(f"the mean of '{x.site.spec.name}'", fact) for x, fact in pairs]
        places += [(x.path, y) for x, y in zip(self.state, leaves, strict=True) if y.affine]
        for place, fact in places:
            for name in fact.exponential if fact else ():
                reasons[name] = f"it enters {place}, which is not affine in its log"
        culprits = {name: proof.exps[name] for name in reasons if name in proof.exps}
        for name, node in (culprits | proof.culprits).items():
            what = "its log" if name in logs else "it"
            reasons[name] = (
                f"it passes through `{node.name}`{node.place}, which is not affine in {what}"
            )
        return [bool(x.exponential) for x in leaves], reasons

    @property
    def nonlinear(self) -> dict[str, str]:
        """The sites in which the step is not proved affine, each with the reason."""
        return self._proof[1]

    @property
    def _log_state(self) -> np.ndarray:
        return _by_coordinate(self._proof[0], self.members.leaves)[:, None]

    @property
    def log_latents(self) -> np.ndarray:
        return _by_coordinate(list(map(_is_log_normal, self.latents)), self.members.latents)

    @property
    def log_dependents(self) -> np.ndarray:
        return _by_coordinate(list(map(_is_log_normal, self.dependents)), self.members.dependents)

    def of_state(self, leaves: Sequence[Array]) -> Array:
        table = super().of_state(leaves)
        if not self._log_state.any():
            return table
        size = jnp.where(self._log_state & jnp.isfinite(table) & (table != 0), jnp.abs(table), 1)
        return jnp.where(self._log_state, jnp.log(size), table)

    def from_logs(self, state: Array, signs: Tensor | int) -> Array:
        """Convert the state of a point, which may be in logs, to a table of the leaves' values."""
        return _exp_where(self._log_state, state, signs) if self._log_state.any() else state

    def evaluate(self, row: Row, point: Array, tree: T) -> T:
        if self._log_state.any() or self.log_latents.any():
            state = self.from_logs(point[: self.state_size], row.get(_SIGNS, 1))
            values = _exp_where(self.log_latents[:, None], point[self.state_size :])
            point = jnp.concatenate([state, values])
        return super().evaluate(row, point, tree)

    def with_signs(self, inputs: Inputs) -> tuple[Inputs, Array | int]:
        """`inputs` with the signs of the state before each step, and the signs after the last."""
        if not self._log_state.any():
            return inputs, 1
        table, news = super().of_state, [leaf.new for leaf in self.state]

        def step(signs: Array, row: dict[Var, Array]) -> tuple[Array, Array]:
            leaves = self.evaluate(inputs.fixed | row | {_SIGNS: signs}, self.origin, news)
            return _sign(table(leaves)), signs

        first = _sign(table([jnp.asarray(inputs.fixed[leaf.old]) for leaf in self.state]))
        last, signs = lax.scan(step, first, inputs.rows, self.loop.length)
        return inputs._replace(rows=inputs.rows | {_SIGNS: signs}), last


class FilterInLogs(KalmanFilter):
    """A Kalman filter that runs on logs, and converts its results back to each site's scale."""

    def __init__(self, chain: ChainInLogs, system: System, *rows: Array) -> None:
        super().__init__(system, *rows)
        self._is_log = chain.log_latents
        flags = jnp.broadcast_to(chain.log_dependents, self.observations[-1].shape)
        self.observations = (*self.observations, flags)

    def moments(self, belief: Normal, step: tuple[Array, Array]) -> tuple[Array, Array]:
        mean, variance = super().moments(belief, step)
        of_log = jnp.where(self._is_log, variance, 0)
        mean = _exp_where(self._is_log, mean + of_log / 2)
        return mean, jnp.where(self._is_log, jnp.expm1(of_log) * mean * mean, variance)

    def simulate(self, w: Array, observation: tuple[Array, ...], key: Key) -> Array:
        return _exp_where(observation[-1], super().simulate(w, observation, key))

    def paths(self, key: Key, origins: Array) -> Array:
        return _exp_where(self._is_log[:, None], super().paths(key, origins))

    def sample(self, key: Key | None) -> Array:
        if key is not None:
            return _exp_where(self._is_log, super().sample(key))
        # Up to a constant, the log density of the sites is -|z|^2 / 2 less the sum of the logs.
        # That sum is affine in z, so the mode is at minus its gradient.
        origin = jnp.zeros(self.noise_shape)
        z = -jax.grad(lambda z: self.values_at(z).sum(where=self._is_log))(origin)
        return _exp_where(self._is_log, self.values_at(z))
