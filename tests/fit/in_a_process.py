"""The checks of `sf.fit` that need settings which JAX reads at start-up."""

import sys

import jax
import numpy as np
import numpyro.distributions as dist
from fit_models import WALK, draws_of, fit, level, mean_only
from numpy.testing import assert_allclose
from numpyro import plate, sample

import scanflow as sf
from scanflow._ir import compiled


def cached(folder, factor):
    """Print how many programs the persistent cache did not have."""
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    fit(0, level, float(factor) * WALK)
    print(sum(name.endswith("cache_misses") for name in events))


def panel(y):
    drift = sample("drift", dist.Normal(0, 10))

    def step(last, y_t):
        with plate("subjects", y.shape[1]):
            return sample("y", dist.Normal(last + drift, 0.7), obs=y_t), None

    sf.scan(step, np.zeros(y.shape[1]), y)


def last_programs():
    return list(compiled._programs.values())[-2:]


def devices():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    for chains, used in (4, 4), (6, 3):
        spread = draws_of(fit(0, mean_only, WALK, chains=chains))["mean"]
        assert all(len(x.output_shardings[0].device_set) == used for x in last_programs())
        with jax.default_device(jax.devices()[1]):
            alone = draws_of(fit(0, mean_only, WALK, chains=chains))["mean"]
        assert all(x.output_shardings[0].device_set == {jax.devices()[1]} for x in last_programs())
        assert_allclose(spread, alone, rtol=1e-6)
    print("spread")

    y = np.random.default_rng(0).normal(1, 0.7, (5, 8)).cumsum(0).astype("float32")
    for kind in "Auto", "Explicit":
        mesh = jax.make_mesh((4,), ("subject",), (jax.sharding.AxisType[kind],))
        with jax.set_mesh(mesh):
            row = fit(0, panel, jax.device_put(y, jax.P(None, "subject"))).summary()["drift"]
        sampler = last_programs()[0]
        assert not all(x.is_fully_replicated for x in jax.tree.leaves(sampler.input_shardings))
        assert "all-gather" not in sampler.as_text()
        assert_allclose([row.mean, row.sd], [y[-1].mean() / 5, 0.7 / 40**0.5], atol=0.025)
        without_mesh = fit(
            0, panel, jax.device_put(y, jax.NamedSharding(mesh, jax.P(None, "subject")))
        )
        with jax.set_mesh(mesh):
            unsharded = fit(0, panel, y)
        for other in without_mesh, unsharded:
            assert_allclose(other.summary()["drift"].mean, row.mean, atol=0.025)
        print(kind)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
