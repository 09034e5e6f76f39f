"""Reparameterising a loop's latent series from outside."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, optim, plate
from numpyro.infer import SVI, Trace_ELBO, reparam
from numpyro.infer.autoguide import AutoDiagonalNormal
from numpyro.infer.util import log_density
from scipy.signal import lfilter
from scipy.stats import norm
from support import unrolled
from support.agreement import assert_means_python
from support.runs import assert_close, density, each_strategy, refused, simulate, trace_of
from support.toy_models import INNOVATION, NOISE, PERSISTENCE, XS, YS, ar1, chain

import scanflow as sf

EXP = dist.transforms.ExpTransform()


def with_reparam(program, method):
    def config(site):
        return method if unrolled.split_name(site["name"])[0] == "x" else None

    return lambda loops: handlers.reparam(partial(program, loops), config)()


def shifted_lognormal(previous):
    return dist.TransformedDistribution(
        dist.Normal(), [dist.transforms.AffineTransform(0.2 * previous, 0.5), EXP]
    )


METHODS = {
    "partly centred": (reparam.LocScaleReparam(0.3), dist.Normal, 0.0),
    "shape parameter": (reparam.LocScaleReparam(0, ["df"]), partial(dist.StudentT, 4.0), 0.0),
    "transform": (reparam.TransformReparam(), shifted_lognormal, 0.0),
    "explicit": (reparam.ExplicitReparam(EXP.inv), lambda x: dist.Gamma(2.0, 1 + x), 0.0),
    "projected": (reparam.ProjectedNormalReparam(), dist.ProjectedNormal, np.ones(3)),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("method", "transition", "init"), METHODS.values(), ids=METHODS)
def test_reparameterisers(method, transition, init):
    program = partial(chain, transition=transition, length=3, init=init)
    assert assert_means_python(with_reparam(program, method)).kinds["x"] == "deterministic"


@each_strategy
def test_non_centring_reaches_the_carry(strategy):
    model = handlers.reparam(partial(ar1, sf, strategy=strategy), {"x": reparam.LocScaleReparam(0)})
    xs = lfilter([INNOVATION], [1, -PERSISTENCE], XS)
    run = simulate(handlers.substitute(model, {"x_decentered": XS}))
    assert_close(run.values["x"], xs)
    assert_close(run.output[1], xs)
    expected = norm.logpdf(XS).sum() + norm.logpdf(YS, xs, NOISE).sum()
    assert_close(density(model, x_decentered=XS), expected)


def test_non_centring_a_series_inside_a_plate():
    def panel(loops):
        with plate("series", 3):
            return chain(loops, lambda x: dist.Normal(x, 2.0), 3, jnp.zeros(3))

    assert_means_python(with_reparam(panel, reparam.LocScaleReparam(0)))


def test_learnable_centring_is_one_param_for_the_whole_series():
    def log_joint(centred, loops):
        model = partial(with_reparam(ar1, reparam.LocScaleReparam()), loops)

        def given(site):
            name, index = unrolled.split_name(site["name"])
            return {"x_centered": centred, "x_decentered": XS[index]}.get(name)

        return log_density(handlers.substitute(model, substitute_fn=given), (), {}, {})[0]

    site = trace_of(partial(with_reparam(ar1, reparam.LocScaleReparam()), sf))["x_centered"]
    assert (site["type"], jnp.shape(site["value"])) == ("param", ())
    with_slope = jax.value_and_grad(log_joint)
    assert_close(jax.jit(partial(with_slope, loops=sf))(0.3), with_slope(0.3, unrolled))


def test_neutra_on_a_loops_site_is_refused():
    model = partial(chain, sf, dist.Normal)
    guide = AutoDiagonalNormal(model)
    svi = SVI(model, guide, optim.SGD(0.1), Trace_ELBO())
    neutra = reparam.NeuTraReparam(guide, svi.get_params(svi.init(jax.random.key(0))))
    with refused("NeuTraReparam"):
        trace_of(neutra.reparam(model))
