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


def _run_nuts(model):
    mcmc = MCMC(NUTS(model), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return mcmc.get_samples(group_by_chain=True)


def _seconds_per_effective_sample(models):
    """From the call to the last draw, over the median effective size of the coordinates."""
    costs, estimates = [], []
    for model in models:
        seconds, samples = _from_cold(_run_nuts, model)
        draws = np.concatenate([samples[name].reshape(DRAWS, -1) for name in sorted(samples)], 1)
        sizes = effective_sample_size(draws[None])
        costs.append(seconds / np.median(sizes))
        # Antithetic chains can report more effective samples than draws; do not lean on that.
        errors = draws.std(0) / np.sqrt(np.minimum(sizes, DRAWS))
        estimates.append(np.stack([draws.mean(0), errors]))
    agreement.same_means(estimates)
    return costs


def _initialize(model):
    return initialize_model(jax.random.key(0), model).param_info


INITIALIZATION = Measure(
    lambda models: [_from_cold(_initialize, x)[0] for x in models], show_seconds
)
EFFECTIVE_SAMPLES = Measure(
    _seconds_per_effective_sample, lambda cost: f"{three_digits(1 / cost)} ESS/s"
)
