"""Branches that hold different sites, distributions and supports."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS, Predictive, Trace_ELBO, TraceMeanField_ELBO, log_likelihood
from numpyro.infer.util import constrain_fn, potential_energy
from scipy import special, stats
from support.runs import density, fit, trace_of

import scanflow as sf

YES, NO = jnp.array(True), jnp.array(False)
close = partial(assert_allclose, rtol=1e-5, atol=1e-6)


def site(name, distribution, **options):
    return lambda: numpyro.sample(name, distribution, **options)


def either(pred, if_true, if_false):
    return lambda: sf.cond(pred, site("x", if_true), site("x", if_false))


def only_if(pred, branch):
    def run():
        branch()

    return lambda: sf.cond(pred, run, lambda: None)


@pytest.mark.parametrize("pred", [YES, NO])
def test_array_predicate_traces_all_branches_and_scores_one(pred):
    def model():
        sf.cond(pred, site("a", dist.Normal(), obs=0.4), site("b", dist.Laplace(), obs=-1.5))

    trace = trace_of(model)
    assert (sf.live(trace["a"]), sf.live(trace["b"])) == (pred, ~pred)
    close(density(model), stats.norm.logpdf(0.4) if pred else stats.laplace.logpdf(-1.5))


def test_python_predicate_traces_only_its_branch():
    trace = trace_of(lambda: sf.cond(False, site("a", dist.Normal()), site("b", dist.Normal())))
    assert list(trace) == ["b"]


def test_deterministic_site_of_a_dead_branch_is_zero():
    trace = trace_of(only_if(NO, lambda: numpyro.deterministic("d", jnp.ones(2))))
    assert_array_equal(trace["d"]["value"], [0, 0])
    assert not sf.live(trace["d"]).any()


@pytest.mark.parametrize(
    ("index", "value", "expected"),
    [
        (0, -0.6, stats.norm.logpdf(-0.6, 1, 2)),
        (1, np.exp(-0.6), stats.expon.logpdf(np.exp(-0.6), scale=1 / 3) - 0.6),
        (2, 2 + 3 * special.expit(-0.6), stats.logistic.logpdf(-0.6)),
    ],
)
def test_each_branch_brings_its_own_family_and_support(index, value, expected):
    def model():
        families = dist.Normal(1, 2), dist.Exponential(3.0), dist.Uniform(2, 5)
        sf.switch(jnp.array(index), [site("x", family) for family in families])

    point = {"x": jnp.array(-0.6)}
    close(-potential_energy(model, (), {}, point), expected)
    close(constrain_fn(model, (), {}, point)["x"], value)


@pytest.mark.parametrize(
    ("distribution", "coordinates"),
    [
        (dist.Gamma(2.0, 3.0), np.array(1.7)),
        (dist.Dirichlet(np.ones(3)), np.array([8.0, -1.0])),
        (dist.LKJCholesky(3), np.array([0.3, -2.0, 1.0])),
    ],
    ids=["positive", "simplex", "correlation"],
)
def test_dead_latent_is_a_standard_normal_times_its_scale(distribution, coordinates):
    model = handlers.scale(only_if(NO, site("x", distribution)), 2.5)
    energy, gradient = jax.jit(jax.value_and_grad(partial(potential_energy, model, (), {})))(
        {"x": coordinates}
    )
    close(energy, -2.5 * stats.norm.logpdf(coordinates).sum())
    close(gradient["x"], 2.5 * coordinates)


def test_dead_discrete_latent_is_normalised_with_full_support():
    model = only_if(NO, site("k", dist.Categorical(jnp.array([1.0, 0.0, 0.0]))))
    probs = np.exp(jax.vmap(lambda k: density(model, k=k))(jnp.arange(3)))
    assert (probs > 0).all()
    close(probs.sum(), 1)


def test_discrete_site_may_change_family():
    model = either(NO, dist.Bernoulli(0.2), dist.Poisson(3.0))
    close(density(model, x=4), stats.poisson.logpmf(4, 3))


def test_dead_branch_draws_inside_the_support_and_raises_no_validation_error():
    def invalid():
        numpyro.sample("x", dist.Exponential(-jnp.ones(())))
        numpyro.sample("y", dist.Poisson(1.0), obs=-3)

    with numpyro.validation_enabled():
        value = trace_of(only_if(NO, invalid))["x"]["value"]
        energy = potential_energy(only_if(NO, invalid), (), {}, {"x": 0.3})
    assert 0 < value < np.inf
    close(energy, -stats.norm.logpdf(0.3))


def test_plate_around_a_branch_draws_for_each_member():
    def model():
        with numpyro.plate("members", 5):
            return either(NO, dist.Normal(-50, 1), dist.Normal(50, 1))()

    draws = handlers.seed(model, 0)()
    assert len(np.unique(draws)) == 5
    close(density(model, x=draws), stats.norm.logpdf(draws, 50).sum())


def test_elementwise_predicate_gives_each_member_its_own_support():
    pred = np.array([True, False, False, True])

    def model():
        with numpyro.plate("members", 4):
            return either(pred, dist.Exponential(), dist.Uniform(-9, -8))()

    draws, z = handlers.seed(model, 0)(), np.array([0.3, -1.0, 0.5, -0.2])
    assert_array_equal(draws > 0, pred)
    expected = np.where(pred, z - np.exp(z), stats.logistic.logpdf(z)).sum()
    close(-potential_energy(model, (), {}, {"x": z}), expected)


def test_handlers_reach_into_branches():
    model = either(NO, dist.Normal(), dist.Laplace())
    for handler in handlers.substitute, handlers.condition, handlers.do:
        assert handlers.seed(handler(model, {"x": 0.25}), 0)() == 0.25
    close(density(handlers.scope(model, "a"), **{"a/x": 0.25}), stats.laplace.logpdf(0.25))
    trace = trace_of(model)
    assert handlers.seed(handlers.replay(model, trace), 1)() == trace["x"]["value"]


def test_param_in_a_branch_has_a_gradient_only_when_taken():
    def loss(params, pred):
        def observe():
            numpyro.sample("y", dist.Normal(numpyro.param("w", 0.0)), obs=2.0)

        return density(only_if(pred, observe), **params)

    slopes = jax.vmap(jax.grad(loss), (None, 0))({"w": 0.5}, jnp.array([True, False]))
    close(slopes["w"], [1.5, 0])


def test_log_likelihood_is_zero_where_dead_and_has_no_extra_site():
    def model():
        def when_positive():
            numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.HalfNormal())), obs=0.5)

        only_if(numpyro.sample("gate", dist.Normal()) > 0, when_positive)()

    pointwise = log_likelihood(model, {"gate": jnp.array([1.0, -1.0]), "x": jnp.array([2.0, 3.0])})
    assert set(pointwise) == {"y"}
    close(pointwise["y"], [stats.norm.logpdf(0.5, 2), 0])


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize(
    "guess", [dist.LogNormal(2.0, 0.1), dist.Delta(3.0)], ids=["wide", "point"]
)
def test_entry_dead_in_guide_and_model_adds_nothing_to_the_elbo(elbo, guess):
    def model():
        only_if(NO, site("x", dist.Exponential()))()
        numpyro.sample("y", dist.Normal(), obs=0.7)

    loss = elbo().loss(jax.random.key(0), {}, model, only_if(NO, site("x", guess)))
    close(-loss, stats.norm.logpdf(0.7))


def gated():
    gate = numpyro.sample("gate", dist.Normal())
    either(gate > 0.3, dist.LogNormal(0.2, 0.8), dist.Uniform(-3, -1))()


def assert_gated_law(draws):
    """`x` has each branch's law on that branch's draws, which come in the right share."""
    taken, x = np.asarray(draws["gate"] > 0.3), np.asarray(draws["x"])
    assert (x[taken] > 0).all()
    assert ((-3 < x[~taken]) & (x[~taken] < -1)).all()
    uniform = np.where(taken, stats.lognorm.cdf(x, 0.8, scale=np.exp(0.2)), (x + 3) / 2)
    share = stats.norm.sf(0.3)
    for branch, weight in (taken, share), (~taken, 1 - share):
        for power in 0, 1, 2:
            statistic = branch * uniform**power
            error = statistic.std() / np.sqrt(effective_sample_size(statistic[None]))
            assert error < 0.02
            assert abs(statistic.mean() - weight / (power + 1)) < 4 * error


def test_simulation_follows_the_chosen_branch():
    assert_gated_law(Predictive(gated, num_samples=4000, parallel=True)(jax.random.key(0)))


@pytest.mark.slow
def test_nuts_recovers_a_site_whose_support_differs_by_branch(optimised):
    mcmc = fit(NUTS(gated, max_tree_depth=5), draws=6000)
    assert_gated_law(mcmc.get_samples())


def test_entropy_has_one_number_for_each_event_of_a_branch():
    laws = [dist.Normal(0, scale).expand([2]).to_event(1) for scale in (1.0, 2.0)]
    entropy = trace_of(either(NO, *laws))["x"]["fn"].entropy()
    assert entropy.shape == ()
    close(entropy, 2 * stats.norm.entropy(0, 2))
