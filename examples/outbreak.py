"""Influenza among the 763 boys of an English boarding school (British Medical Journal, 1978).

The boys are susceptible, ill or recovered, and the rate of infection drifts from day to day. That
is far from linear, so `sf.fit` whitens the drift. The last four days are held out.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import parse_args, save
from jax import lax

import scanflow as sf

BOYS, FITTED_DAYS, STEPS_A_DAY = 763, 10, 4
IN_BED = np.array([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4], float)


def model(in_bed):
    first_log_rate = numpyro.sample("first_log_rate", dist.Normal(0.5, 0.5))
    drift_sd = numpyro.sample("drift_sd", dist.HalfNormal(0.3))
    recovery = numpyro.sample("recovery", dist.LogNormal(-0.7, 0.3))

    def one_day(state, count):
        susceptible, ill, log_rate = state
        log_rate = numpyro.sample("log_rate", dist.Normal(log_rate, drift_sd))

        def advance(_, boys):
            infected = -boys[0] * jnp.expm1(-jnp.exp(log_rate) * boys[1] / BOYS / STEPS_A_DAY)
            return boys[0] - infected, boys[1] * jnp.exp(-recovery / STEPS_A_DAY) + infected

        susceptible, ill = lax.fori_loop(0, STEPS_A_DAY, advance, (susceptible, ill))
        numpyro.deterministic("ill", ill)
        numpyro.deterministic("reproduction", jnp.exp(log_rate) / recovery * susceptible / BOYS)
        sf.observe("in_bed", dist.NegativeBinomial2(ill, 50), count)
        return (susceptible, ill, log_rate), None

    sf.scan(one_day, (BOYS - 1.0, 1.0, first_log_rate), in_bed, name="day")


def plot_outbreak(forecast):
    days = np.arange(1, len(IN_BED) + 1)
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    sf.plot(forecast["ill"], IN_BED[:FITTED_DAYS], x=days, ax=left)
    left.plot(days[FITTED_DAYS:], IN_BED[FITTED_DAYS:], "x", color="C3", label="held out")
    left.set(title="Boys in bed", xlabel="day")
    left.legend()
    sf.plot(forecast["reproduction"], x=days, ax=right)
    right.axhline(1, color="k", linestyle=":")
    right.set(title="New cases for each case", xlabel="day")
    return figure


def main(args):
    early = IN_BED[:FITTED_DAYS]
    posterior = sf.fit(args.seed, model, early)
    print(posterior.summary())

    longer = np.r_[early, np.full(len(IN_BED) - FITTED_DAYS, np.nan)]
    forecast = posterior.forecast(jax.random.key(args.seed), longer)
    save(plot_outbreak(forecast), args.figure)


if __name__ == "__main__":
    main(parse_args(__doc__))
