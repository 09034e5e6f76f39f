"""A linear-Gaussian chain, which the Kalman filter integrates out.

`prove_tractable` shows that the step is affine in the chain, and `_model` reads its `System` off
the graph. Either may hold only in logs, as `logs` describes. Array shapes are as in `system`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from scanflow._chains.accelerator import Accelerator
from scanflow._chains.chain import Inputs, LongTable, Row
from scanflow._chains.gaussian import recentring
from scanflow._chains.gaussian.evidence import log_evidence
from scanflow._chains.gaussian.linear import scaled, without_dead
from scanflow._chains.gaussian.logs import ChainInLogs, FilterInLogs
from scanflow._chains.gaussian.square_root import KalmanFilter
from scanflow._chains.gaussian.system import System, shifted
from scanflow._chains.integrated import IntegratedChain
from scanflow._chains.members import parted
from scanflow._chains.obstacles import Obstacles
from scanflow._chains.terms import ScoredSite
from scanflow._ir.graph import Var
from scanflow._ir.trees import leaves_of
from scanflow._log import Refusal
from scanflow._loop.shared_solves import solve_shared
from scanflow._sites.gaps import Marginal, observed_factor
from scanflow._sites.normal import NormalForm
from scanflow._trace.frame import Context
from scanflow._types import Array, Key, Shape

# The largest state that is filtered. A step's cost is cubic in the size of the state, so beyond
# this it is cheaper to sample the path.
MOST_COORDINATES = 128


class _Model(NamedTuple):
    system: System  # of the state's deviations from `path`
    path: Array  # (d, T + 1, N), from `recentring`
    values: Array  # the chain's sites, as affine rows
    signals: Array  # the means of the observations, as affine rows
    constants: Array  # (p, T, N): the log density of each observation's noise at 0
    last_signs: Array | int  # of the last state, where it is held in logs


class GaussianChain(ChainInLogs, IntegratedChain):
    def prove(self, context: Context, obstacles: Obstacles) -> None:
        super().prove(context, obstacles)
        # The size is checked last, since only a chain without other obstacles has members.
        if obstacles.reasons:
            return
        if (size := max(self.state_size, self.latent_size)) <= MOST_COORDINATES:
            return
        # Only the smallest sites are refused. If the members are coupled only by a site that they
        # share, they become independent once NUTS samples that site.
        sizes = {x.site.spec.label: x.form.loc.size for x in self.latents}
        obstacles.add(
            (name for name in sizes if sizes[name] == min(sizes.values())),
            f"its state has {size} coupled coordinates, and a state of more than "
            f"{MOST_COORDINATES} is too large to be worth it",
        )

    def prove_tractable(self, obstacles: Obstacles) -> None:
        for _, site, term in self.dependents:
            if term.normal is None:
                name, family = site.spec.name, site.spec.family
                what = " in only some branches" if family in self.families else ", not normal"
                reason = f"it enters the density of '{name}', which is {family}{what}"
                obstacles.forbid(term.whole, reason)
        normal = [x for x in [*self.latents, *self.dependents] if x.term.normal is not None]
        for x in normal:
            obstacles.forbid(x.form.scale, f"it enters the scale of '{x.site.spec.name}'")
            obstacles.forbid(x.form.is_scored, f"it decides whether '{x.site.spec.name}' counts")
        for name, reason in self.nonlinear.items():
            obstacles.add([name], reason)

    def read_values(self) -> list[tuple[Var, bool]]:
        return [(x.form.loc, x.form.is_joint) for x in self.dependents]

    @property
    def last_state_shape(self) -> Shape:
        return self.state_size, self.members.number

    def require_compactable(self, context: Context) -> None:
        if self.names[0] in context.require(Accelerator).last:
            raise Refusal(f"a later site reads the last state of '{self.names[0]}'")

    def compacted(self, table: LongTable) -> "GaussianChain":
        # Resetting the state at each member's first entry is affine too, in logs or not.
        if (chain := GaussianChain(table.loop)).nonlinear:
            raise Refusal(f"one member's step is not proved affine in '{min(chain.nonlinear)}'")
        return chain

    def total_evidence(self, context: Context, inputs: Inputs) -> Array:
        def evidence() -> Array:
            model = self._model(inputs)
            return log_evidence(model.system) + model.constants.sum()

        return self.unrolled_if_small(context, evidence)

    def filter(self, context: Context, inputs: Inputs) -> KalmanFilter:
        model, query = self._model(inputs), context.mode.query
        replicates = model.signals
        if query is not None and query.is_draw and self.dependents:
            replicates = shifted(replicates, self._noise(inputs, self.key(query, "noise")))
        parts = model.system, model.values, replicates, model.constants
        has_logs = self.log_latents.any() or self.log_dependents.any()
        filter = FilterInLogs(self, *parts) if has_logs else KalmanFilter(*parts)
        accelerator, name = context.require(Accelerator), self.names[0]
        if name in accelerator.last:  # later sites read the last state, so NUTS samples it
            shape = self.last_state_shape
            z = accelerator.at_this_step(context, accelerator.last[name], shape, name)
            last = filter.fix_last_state(z) + model.path[:, -1]
            filter.last_state = self.from_logs(last, model.last_signs)
        return filter

    def _model(self, inputs: Inputs) -> _Model:
        inputs, last_signs = self.with_signs(inputs)
        origin, observed = self.origin, [x.form for x in self.dependents]
        wanted = self.forms, observed, [x.site.value for x in self.dependents]

        def at_step(row: Row) -> tuple[Array, ...]:
            step = self.linearise(row, origin, observed)
            latents, forms, values = self.evaluate(row, origin, wanted)
            data = [x.normal_value(y) for x, y in zip(forms, values, strict=True)]
            spreads = [without_dead(form).spread for form in forms]
            # A chain that nothing observes gets one residual of zeros, with unit noise.
            return (
                step.transition,
                step.point[self.state_size :],
                step.signals if forms else 0 * step.signals,
                self.of_dependents(data).astype(float),
                self.of_dependents(spreads) + (not forms),
                self.of_latents([form.is_valid for form in latents]).all(0, keepdims=True),
            )

        transition, values, signals, data, spreads, is_valid = self.over_steps(inputs, at_step)
        start = self.start(inputs)
        path, transition, errors = recentring.deviations(transition, signals, data, spreads, start)
        residuals, constants = self._with_unit_noise(inputs, errors)
        if self.log_dependents.any():  # the Jacobian of the data's logs
            constants -= jnp.where(self.log_dependents[:, None, None], data, 0)
        return _Model(
            System(transition, residuals, start - path[:, 0]),
            path,
            recentring.on_path(values, path),
            recentring.on_path(signals, path),
            jnp.where(is_valid, constants, jnp.nan),
            last_signs,
        )

    def _with_unit_noise(self, inputs: Inputs, errors: Array) -> tuple[Array, Array]:
        """L^-1 times the rows of mean minus data, and the log density of the noise at 0."""
        if not self.dependents:
            return errors, jnp.zeros_like(errors[:, 0])
        origin = self.origin

        def at_step(row: Row, table: Array) -> tuple[Array, Array]:
            forms = self.evaluate(row, origin, [x.form for x in self.dependents])
            parts = parted(self.members.dependents, table.swapaxes(0, 1))
            found = map(self._standardised, self.dependents, forms, parts)
            rows, constants = zip(*found, strict=True)
            return self.of_dependents(rows).swapaxes(0, 1), self.of_dependents(constants)

        return self.over_steps(inputs, at_step, jnp.moveaxis(errors, -2, 0))

    def _noise(self, inputs: Inputs, key: Key) -> Array:
        """A draw of the noise of every observation: `(p, T, N)`."""

        def at_step(row: Row, key: Key) -> Array:
            forms = self.evaluate(row, self.origin, [x.form for x in self.dependents])
            pairs = zip(forms, jax.random.split(key, len(forms)), strict=True)
            return self.of_dependents(
                [scaled(without_dead(x), jax.random.normal(own, x.loc.shape)) for x, own in pairs]
            )

        return self.over_steps(inputs, at_step, jax.random.split(key, self.loop.length))

    def _standardised(
        self, dependent: ScoredSite, form: NormalForm, rows: Array
    ) -> tuple[Array, Array]:
        """One site's part of `_with_unit_noise`. `rows` has the columns first, then its axes."""
        form, site = without_dead(form), dependent.site
        if form.is_joint:
            may_be_partial = site.spec.time_rank or leaves_of(site.fn, Marginal)
            factor = observed_factor(form.scale, ~form.is_scored) if may_be_partial else form.scale
            read = dependent.form.scale, dependent.form.is_scored
            solve = solve_shared if self.loop.varying.isdisjoint(read) else solve_triangular
            rows = jnp.moveaxis(solve(factor, jnp.moveaxis(rows, 0, -1), lower=True), -1, 0)
            scale = jnp.where(form.is_valid, jnp.diagonal(factor, 0, -2, -1), jnp.nan)
        else:
            rows, scale = rows / form.scale, form.scale
        return rows, jnp.where(form.is_scored, -jnp.log(scale) - np.log(2 * np.pi) / 2, 0)
