"""Survival of marked birds from simulated yearly sightings (the Cormack-Jolly-Seber model).

A bird enters the loop when it is marked and leaves it when it dies. Nobody sees a death, so the
exit depends on a hidden state. NUTS sums that out, and `sf.smooth` says who may still be alive.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import parse_args, save

import scanflow as sf

TRUTH = {"survival": 0.75, "detection": 0.5}
NUM_BIRDS, NUM_YEARS = 300, 10
YEARS = np.arange(NUM_YEARS)


def model(sightings):
    survival = numpyro.sample("survival", dist.Beta(1, 1))
    detection = numpyro.sample("detection", dist.Beta(1, 1))
    marked = sightings.argmax(0)
    last_seen = (sightings * YEARS[:, None]).max(0)

    def one_year(_, record):
        year, seen = record
        sf.continue_if(year <= marked)
        with numpyro.plate("birds", sightings.shape[1]):
            alive = numpyro.sample("alive", dist.Bernoulli(survival))
            # The loop reads nothing after an exit, so later sightings must rule a death out here.
            impossible = (alive == 0) & (year <= last_seen)
            numpyro.factor("seen_later", jnp.where(impossible, -jnp.inf, 0.0))
            sf.break_if(alive == 0)
            numpyro.sample("seen", dist.Bernoulli(detection), obs=seen)
        return None, None

    sf.scan(one_year, None, (YEARS, sightings))


def simulate_sightings(rng):
    """Whether each bird (column) was seen in each year (row). Marking is the first sighting."""
    age = YEARS[:, None] - rng.integers(NUM_YEARS - 1, size=NUM_BIRDS)
    lifetime = rng.geometric(1 - TRUTH["survival"], NUM_BIRDS)
    detected = rng.random(age.shape) < TRUTH["detection"]
    return ((age == 0) | (age > 0) & (age < lifetime) & detected).astype(int)


def plot_birds(draws, sightings, chance_alive, shown=25):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
    left.plot(draws["survival"], draws["detection"], ".", alpha=0.2, label="posterior draws")
    left.plot(TRUTH["survival"], TRUTH["detection"], "k*", markersize=14, label="truth")
    left.set(title="Yearly probabilities", xlabel="survival", ylabel="detection")
    left.legend()

    birds = np.argsort(sightings[:, :shown].argmax(0))
    image = right.imshow(
        np.maximum(chance_alive, sightings)[:, birds].T, cmap="Greens", vmin=0, aspect="auto"
    )
    right.plot(*np.nonzero(sightings[:, birds]), "wo", markersize=4)
    right.set(title=f"{shown} birds and their sightings", xlabel="year", ylabel="bird")
    figure.colorbar(image, label="P(marked and alive)")
    return figure


def main(args):
    sightings = simulate_sightings(np.random.default_rng(args.seed))
    print("Simulated with", TRUTH)
    posterior = sf.fit(args.seed, model, sightings)
    print(posterior.summary())
    draws = posterior.sample(args.seed)

    posterior_mean = {name: draws[name].mean() for name in TRUTH}
    chance_alive = sf.smooth(model, posterior_mean, sightings)["alive"][..., 1]
    print(f"Expected number alive in the last year: {chance_alive[-1].sum():.0f}")
    save(plot_birds(draws, sightings, chance_alive), args.figure)


if __name__ == "__main__":
    main(parse_args(__doc__))
