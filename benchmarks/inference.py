"""What is measured on stock NumPyro inference. The contenders are models without arguments."""

import time

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

from benchmarks import agreement
from benchmarks.measures import show_seconds, three_digits
from benchmarks.rows import Measure

WARMUP, DRAWS = 300, 500


def _from_cold(action, model):
    jax.clear_caches()
    start = time.perf_counter()
    result = jax.block_until_ready(action(model))
    return time.perf_counter() - start, result


def _run_nuts(model, warmup, draws):
    mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return mcmc.get_samples(group_by_chain=True)


def _start_up_time(action, rounds):
    """Contenders start from different points; the gradient rows check that they agree."""

    def costs(models):
        times = [[_from_cold(action, model)[0] for model in models] for _ in range(rounds)]
        return np.min(times, axis=0).tolist()

    return Measure(costs, show_seconds)


def _seconds_per_effective_sample(models):
    """From the call to the last draw, over the median effective size of the coordinates."""
    costs, estimates = [], []
    for model in models:
        seconds, samples = _from_cold(lambda model: _run_nuts(model, WARMUP, DRAWS), model)
        draws = np.concatenate([samples[name].reshape(DRAWS, -1) for name in sorted(samples)], 1)
        sizes = effective_sample_size(draws[None])
        costs.append(seconds / np.median(sizes))
        # Antithetic chains can report more effective samples than draws; do not lean on that.
        errors = draws.std(0) / np.sqrt(np.minimum(sizes, DRAWS))
        estimates.append(np.stack([draws.mean(0), errors]))
    agreement.same_means(estimates)
    return costs


def _first_draw(model):
    return _run_nuts(model, warmup=0, draws=1)


def _initialize(model):
    return initialize_model(jax.random.key(0), model).param_info


FIRST_DRAW = _start_up_time(_first_draw, rounds=2)
# NumPyro's enumeration takes most of a minute to start, which dwarfs the noise of one round.
FIRST_DRAW_ONCE = _start_up_time(_first_draw, rounds=1)
INITIALIZATION = _start_up_time(_initialize, rounds=1)
EFFECTIVE_SAMPLES = Measure(
    _seconds_per_effective_sample, lambda cost: f"{three_digits(1 / cost)} ESS/s"
)
