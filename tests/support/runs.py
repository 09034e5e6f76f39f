"""Compiled runs of a model that takes no arguments, and assertions on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers, infer
from numpyro.distributions import biject_to
from numpyro.infer.util import log_density, potential_energy

import scanflow as sf

each_strategy = pytest.mark.parametrize("strategy", ["auto", "sequential"])
each_direction = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


class Run(NamedTuple):
    output: Any
    values: dict
    log_probs: dict  # entry by entry, scaled
    live: dict
    kinds: dict  # "latent", "observed" or the type of any other site
    unconstrained_shapes: dict


def assert_close(actual, expected, tolerance=1e-4, label="", equal_nan=False):
    assert np.shape(actual) == np.shape(expected), f"{label} has shape {np.shape(actual)}"
    np.testing.assert_allclose(
        np.asarray(actual, float),
        np.asarray(expected, float),
        rtol=tolerance,
        atol=tolerance,
        equal_nan=equal_nan,
        err_msg=label,
    )


def assert_trees_close(actual, expected, tolerance=1e-4):
    leaves = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, leaf), expected_leaf in leaves:
        assert_close(leaf, expected_leaf, tolerance, jax.tree_util.keystr(path))


def refused(culprit):
    return pytest.raises((ValueError, TypeError), match=culprit)


def kind_of(site):
    if site["type"] != "sample":
        return site["type"]
    return "observed" if site["is_observed"] else "latent"


def log_prob_of(site):
    """A sample site's terms, as NumPyro's `log_density` computes them."""
    intermediates = [site["intermediates"]] if site["intermediates"] else []
    scale = 1.0 if site["scale"] is None else site["scale"]
    return scale * site["fn"].log_prob(site["value"], *intermediates)


def trace_of(model, seed=0):
    """The trace of one seeded run, outside `jit`."""
    return handlers.trace(handlers.seed(model, seed)).get_trace()


def simulate(model, seed=0):
    kinds, shapes = {}, {}

    def run(key):
        with handlers.trace() as trace, handlers.seed(rng_seed=key):
            output = model()
        values, log_probs, live = {}, {}, {}
        for name, site in trace.items():
            kinds[name], values[name] = kind_of(site), site["value"]
            if site["type"] in ("sample", "deterministic"):
                live[name] = sf.live(site)
            if site["type"] == "sample":
                log_probs[name] = log_prob_of(site)
            if kinds[name] == "latent" and not site["fn"].support.is_discrete:
                shapes[name] = biject_to(site["fn"].support).inverse_shape(jnp.shape(values[name]))
        return output, values, log_probs, live

    return Run(*jax.device_get(jax.jit(run)(jax.random.key(seed))), kinds, shapes)


def as_a_parallel_chain(fn):
    """`fn` of one array, under `pmap` on one device."""
    return lambda x: jax.tree.map(
        lambda y: y[0], jax.pmap(lambda own: fn(own))(jax.numpy.asarray(x)[None])
    )


def density(model, **values):
    return jax.jit(lambda values: log_density(handlers.seed(model, 0), (), {}, values)[0])(values)


def potential_and_gradient(model, **unconstrained):
    def potential(z):
        return potential_energy(model, (), {}, z)

    return jax.jit(jax.value_and_grad(potential))(unconstrained)


def fit(kernel, *args, warmup=300, draws=1000, extra_fields=(), **options):
    mcmc = infer.MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), *args, extra_fields=extra_fields)
    return mcmc
