"""Three of the everyday jobs in dynestyx, for stock NUTS.

None of them is linear and Gaussian, so its filters would change the posterior or make its density
noisy. `LatentPathBuilder` keeps the exact density, and gives NUTS the states themselves.
"""

import dynestyx as dsx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample


def _observe_path(first, move, observation, y):
    """`move(state)` is the distribution of the next state, and `observation(state, t)` of y[t]."""
    dynamics = dsx.DynamicalModel(
        initial_condition=move(first).to_event(1),
        state_evolution=lambda x, u, t_now, t_next: move(x).to_event(1),
        observation_model=lambda x, u, t: observation(x, jnp.int32(t)).to_event(1),
    )
    with dsx.LatentPathBuilder():
        times, values = np.arange(len(y), dtype="float32"), np.float32(y).reshape(len(y), -1)
        dsx.sample("x", dynamics, obs_times=times, obs_values=values)


def ricker(y):
    growth, sd = sample("growth", dist.LogNormal(-0.5, 0.5)), sample("sd", dist.HalfNormal(0.5))
    capacity = sample("capacity", dist.LogNormal(4.5, 0.5))

    def move(x):  # The state is the log size, less 4, which is where the other peers start too.
        return dist.Normal(x + growth * (1 - jnp.exp(4 + x) / capacity), sd)

    _observe_path(
        jnp.log(jnp.array([40.0])) - 4, move, lambda x, _: dist.Poisson(jnp.exp(4 + x)), y
    )


def jumps(y):
    sd, noise = sample("sd", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(1))
    _observe_path(
        jnp.zeros(1), lambda x: dist.StudentT(3, x, sd), lambda x, _: dist.Normal(x, noise), y
    )


def demand(y, prices):
    """The state is a standard random walk, which is as non-centred as a state can be."""
    of_starts = dist.Normal(
        sample("start", dist.Normal(2, 2)), sample("start_sd", dist.HalfNormal(1))
    )
    of_slopes = dist.Normal(
        sample("slope", dist.Normal()), sample("slope_sd", dist.HalfNormal(0.5))
    )
    sd = sample("sd", dist.HalfNormal(0.2))
    with plate("items", y.shape[1]):
        starts, slopes = sample("x_start", of_starts), sample("x_slope", of_slopes)

    def sales(x, t):
        return dist.Poisson(jnp.exp(starts + sd * x + slopes * jnp.asarray(prices)[t]))

    _observe_path(jnp.zeros(y.shape[1]), dist.Normal, sales, y)
