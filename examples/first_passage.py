"""The day on which a part wears out, learnt from the simulated wear of 100 parts.

A `sf.while_loop` adds each day's random wear until the total passes a limit. Conditioned on the
records, it is the likelihood; left free, it simulates lifetimes and reports those it cut short.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import fit, parse_args, save
from numpyro.infer import NUTS, Predictive
from scipy import stats

import scanflow as sf

TRUTH = {"mean_wear": 2.5, "shape": 0.8}
LIMIT, MAX_DAYS, NUM_PARTS = 100.0, 60, 100


def model():
    mean_wear = numpyro.sample("mean_wear", dist.LogNormal(1, 1))
    shape = numpyro.sample("shape", dist.LogNormal(0, 1))

    def one_day(total):
        return total + numpyro.sample("wear", dist.Gamma(shape, shape / mean_wear))

    def one_part(total):
        return sf.while_loop(
            lambda total: total < LIMIT, one_day, total, max_steps=MAX_DAYS, name="life"
        )

    sf.map(one_part, np.zeros(NUM_PARTS))


def simulate_wear(rng):
    """The daily wear of each part (row), NaN after the day on which it failed."""
    wear = rng.gamma(TRUTH["shape"], TRUTH["mean_wear"] / TRUTH["shape"], (NUM_PARTS, MAX_DAYS))
    return np.where(wear.cumsum(1) - wear < LIMIT, wear, np.nan)


def plot_lifetimes(wear, lifetimes):
    days = np.arange(1, MAX_DAYS + 1)
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharex=True, layout="constrained")
    left.plot(days, wear.cumsum(1).T, color="C0", linewidth=0.6, alpha=0.5)
    left.axhline(LIMIT, color="k", linestyle=":")
    left.set(title="The records", xlabel="day", ylabel="total wear")

    # A sum of gamma variables is gamma, which gives the true law of the lifetime.
    still_works = stats.gamma.cdf(
        LIMIT, days * TRUTH["shape"], scale=TRUTH["mean_wear"] / TRUTH["shape"]
    )
    right.bar(days, (lifetimes.reshape(-1, 1) == days).mean(0), label="posterior predictive")
    right.plot(days, -np.diff(still_works, prepend=1), "k", label="true law")
    right.set(title="Day of failure", xlabel="day", ylabel="probability")
    right.legend(loc="upper left")
    return figure


def main(args):
    wear = simulate_wear(np.random.default_rng(args.seed))
    print("Simulated with", TRUTH)
    draws = fit(NUTS(numpyro.handlers.condition(model, {"wear": wear})), args, report=TRUTH)

    simulated = Predictive(model, draws)(jax.random.key(args.seed + 1))
    truncated = simulated["life_code"] == sf.TRUNCATED
    print(f"Simulated parts that outlast {MAX_DAYS} days: {truncated.mean():.2%}")
    save(plot_lifetimes(wear, np.where(truncated, np.inf, simulated["life_steps"])), args.figure)


if __name__ == "__main__":
    main(parse_args(__doc__))
