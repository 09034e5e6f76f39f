"""The change of variables, with a Jacobian from autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.contrib import funsor
from numpyro.infer.util import initialize_model
from support.runs import kind_of, trace_of

import scanflow as sf


def assert_same_posterior(model, fast):
    """What NUTS sees of `fast` is the model's density times the Jacobian. It needs float64."""
    start, potential, constrain, _ = initialize_model(jax.random.key(0), fast)
    point, unravel = ravel_pytree(start.z)
    latents = {name: x for name, x in trace_of(model).items() if kind_of(x) == "latent"}
    live = {n: np.asarray(sf.live(x)) for n, x in latents.items() if not x["fn"].is_discrete}

    def run(point):
        values = {name: x for name, x in constrain(unravel(point)).items() if name in live}
        flat = jnp.concatenate([x[live[name]].ravel() for name, x in values.items()])
        return flat, (-potential(unravel(point)), joint(values))

    def joint(values):
        if len(live) < len(latents):
            return funsor.log_density(funsor.enum(model, -1), (), {}, values)[0]
        sites = handlers.trace(handlers.substitute(model, values)).get_trace().values()
        sites = [site for site in sites if site["type"] == "sample"]
        return sum(jnp.where(sf.live(x), x["fn"].log_prob(x["value"]), 0).sum() for x in sites)

    differentiated = jax.jit(jax.jacfwd(run, has_aux=True))
    for point in np.random.default_rng(0).normal(0, 0.7, (2, len(point))):  # noqa: B020
        jacobian, (found, expected) = differentiated(point)
        assert jacobian.shape == (len(point), len(point)) and np.isfinite(found)
        np.testing.assert_allclose(found, expected + np.linalg.slogdet(jacobian)[1], rtol=1e-9)
