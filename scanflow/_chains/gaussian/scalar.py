"""The Kalman filter for a state with one coordinate, in a loop of a few scalar operations.

After `given_own_step`, the data of a step read only the state x before it, and cost
curvature * x^2 / 2 + slope * x. For x with the predicted mean and variance,

    filtered variance = variance / (1 + curvature * variance)
    filtered mean     = (mean - variance * slope) / (1 + curvature * variance)

and the next state is factor * x + offset plus noise. Nothing is subtracted from a variance, so a
wide prior needs no square root. The evidence is computed afterwards, for all steps at once, from
the residuals at the filtered mean. Every array has the shape `(T, N)`.

Source: Durbin and Koopman, Time Series Analysis by State Space Methods (2012).
"""

import jax.numpy as jnp
from jax import lax

from scanflow._chains.gaussian.system import System, divided, given_own_step
from scanflow._ir.trees import add_up
from scanflow._types import Array


def scalar_filter(system: System) -> tuple[Array, Array, Array]:
    """The log evidence, the filtered path `(1, T + 1, N)`, and the last state's variance `(N,)`."""
    system, log_jacobian = given_own_step(system)
    *shocks, factor, offset = system.transition[0]
    loadings, constants = system.residuals[:, -2], system.residuals[:, -1]
    noise = add_up(x**2 for x in shocks)
    curvature, slope = (loadings**2).sum(0), (loadings * constants).sum(0)

    def step(moments: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (mean, variance), (factor, offset, noise, curvature, slope) = moments, row
        kept = divided(factor, 1 + curvature * variance)
        next_mean = kept * (mean - variance * slope) + offset
        return (next_mean, kept * factor * variance + noise), moments

    start = system.start[0], jnp.zeros_like(system.start[0])
    rows = factor, offset, noise, curvature, slope
    (last, last_variance), (mean, variance) = lax.scan(step, start, rows)
    weight = 1 + curvature * variance
    pull, path = (divided(x, weight) for x in (curvature * mean + slope, mean - variance * slope))
    of_state = variance * pull * pull + jnp.log(weight)
    deviance = ((loadings * path + constants) ** 2).sum(0) + of_state
    log_evidence = log_jacobian - deviance.sum() / 2
    return log_evidence, jnp.concatenate([path, last[None]])[None], last_variance
