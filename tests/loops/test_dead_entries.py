"""What an entry that Python would not have reached holds, and adds to the density."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.infer.util import log_density
from scipy import stats
from support.agreement import assert_means_python
from support.runs import (
    assert_close,
    density,
    each_strategy,
    potential_and_gradient,
    simulate,
    trace_of,
)
from support.toy_models import XS, YS, T, ar1, ar1_joint

import scanflow as sf

CONTINUOUS = {
    "real": lambda: dist.StudentT(3.0, 5.0, 0.1),
    "positive": lambda: dist.Gamma(2.0, 3.0),
    "interval": lambda: dist.Uniform(2.0, 5.0),
    "simplex": lambda: dist.Dirichlet(jnp.array([2.0, 3.0, 4.0])),
    "correlation": lambda: dist.LKJCholesky(3, 2.0),
    "zero sum": lambda: dist.ZeroSumNormal(2.0, (3,)),
    "ordered": lambda: dist.TransformedDistribution(
        dist.Normal(jnp.zeros(3)).to_event(1), dist.transforms.OrderedTransform()
    ),
}
DISCRETE = {
    "bernoulli": (lambda: dist.Bernoulli(1.0), np.arange(2)),
    "categorical": (lambda: dist.Categorical(jnp.array([0.0, 0.3, 0.7])), np.arange(3)),
    "binomial": (lambda: dist.Binomial(4, 0.0), np.arange(5)),
    "shifted uniform": (lambda: dist.DiscreteUniform(3, 6), np.arange(3, 7)),
    "poisson": (lambda: dist.Poisson(2.0), np.arange(4000)),
}


def repeat_until(loops, make, stop_at, length=3):
    def step(_, t):
        loops.break_if(t == stop_at)
        return None, sample("x", make())

    return loops.scan(step, None, np.arange(length))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("make", CONTINUOUS.values(), ids=CONTINUOUS)
def test_a_dead_latent_is_standard_normal_when_unconstrained(make):
    run = assert_means_python(partial(repeat_until, make=make, stop_at=1))
    assert np.all(make().support(run.values["x"]))


@pytest.mark.parametrize("support", ["positive", "interval", "simplex", "correlation"])
def test_the_dead_term_is_exact_far_from_the_origin(support):
    model = partial(repeat_until, sf, CONTINUOUS[support], stop_at=0)
    example = CONTINUOUS[support]()
    shape = dist.biject_to(example.support).inverse_shape(example.shape())
    z = np.multiply.outer([8.0, -8.0, 20.0], np.ones(shape))
    potential, gradient = potential_and_gradient(model, x=z)
    assert_close(potential, -stats.norm.logpdf(z).sum())
    assert_close(gradient["x"], z)


@each_strategy
def test_log_density_of_a_stopped_series(strategy):
    expected = ar1_joint(XS[:2], YS[:2]) + stats.norm.logpdf(XS[2:]).sum()
    assert_close(density(partial(ar1, sf, stop_at=2, strategy=strategy), x=XS), expected)


def test_log_density_of_a_dead_constrained_latent_is_normalised():
    x = np.array([0.5, 2.0, 7.0])
    actual = density(partial(repeat_until, sf, CONTINUOUS["positive"], stop_at=0), x=x)
    assert_close(actual, stats.lognorm.logpdf(x, 1).sum())


def test_the_dead_term_takes_the_sites_scale():
    def program(loops):
        with handlers.scale(scale=2.5):
            return repeat_until(loops, CONTINUOUS["positive"], stop_at=1)

    assert_means_python(program, dead_scale=2.5)


@pytest.mark.parametrize(("make", "support"), DISCRETE.values(), ids=DISCRETE)
def test_a_dead_discrete_latent_is_normalised_with_full_support(make, support):
    model = partial(repeat_until, sf, make, stop_at=0, length=1)
    terms = jax.jit(jax.vmap(lambda x: log_density(model, (), {}, {"x": x})[0]))(support[:, None])
    assert np.all(np.isfinite(terms[:20]))
    assert_close(np.exp(terms).sum(), 1.0, 1e-3)
    assert simulate(model).values["x"][0] in support


def test_a_dead_discrete_latent_ignores_its_parameters():
    def dead_term(probability):
        model = partial(repeat_until, sf, lambda: dist.Bernoulli(probability), stop_at=0)
        return log_density(model, (), {}, {"x": np.array([0, 1, 1])})[0]

    terms = jax.jit(jax.vmap(dead_term))(np.array([0.1, 0.9, np.nan]))
    assert_close(terms, np.full(3, terms[0]))


def test_a_dead_draw_is_in_the_support_whatever_its_parameters():
    def step(_, rate):
        sf.break_if(~(rate > 0))
        sample("wait", dist.Exponential(rate))
        sample("count", dist.Poisson(rate))
        return None, None

    values = simulate(lambda: sf.scan(step, None, np.array([1.0, -1.0, np.nan, 0.0]))).values
    assert np.all((values["wait"] > 0) & np.isfinite(values["wait"]))
    assert np.all(values["count"] >= 0)


def test_live_has_the_batch_shape_of_a_sample_site():
    def step(_, t):
        sf.break_if(t == 2)
        with plate("members", 3):
            sample("weights", dist.Dirichlet(jnp.ones(4)))
        return None, None

    live = simulate(lambda: sf.scan(step, None, np.arange(T))).live["weights"]
    expected = np.broadcast_to(np.arange(T)[:, None] < 2, (T, 3))
    np.testing.assert_array_equal(live, expected, strict=True)


def test_sites_that_no_exit_governs_are_wholly_live():
    def model():
        start = deterministic("start", sample("outside", dist.Normal(jnp.zeros(2))).sum())
        ar1(sf, init=start)

    live = {name: sf.live(site) for name, site in trace_of(model).items()}
    assert {name: np.shape(mask) for name, mask in live.items()} == {
        "outside": (2,),
        "start": (),
        "x": (T,),
        "y": (T,),
    }
    assert all(np.all(mask) for mask in live.values())


def test_a_hand_written_mask_keeps_its_numpyro_meaning():
    def step(carry, y):
        previous, running = carry
        with handlers.mask(mask=running):
            x = sample("x", dist.Normal(previous))
            sample("y", dist.Normal(x), obs=y)
        return (x, running & (x < 1)), None

    expected = stats.norm.logpdf([np.diff(XS, prepend=0)[:3], (YS - XS)[:3]]).sum()
    assert_close(density(lambda: sf.scan(step, (0.0, True), YS), x=XS), expected)
