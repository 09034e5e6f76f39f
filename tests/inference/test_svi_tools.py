"""Autoguides, guides that scan, and the ELBOs."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import infer, optim, param, plate, sample, subsample
from numpyro.infer import autoguide
from scipy.stats import norm
from support.runs import assert_close
from support.toy_models import PANEL, XS, YS, T, ar1, ar1_joint, ar1_posterior, chain

import scanflow as sf

pytestmark = pytest.mark.slow_after(2)

KEY = jax.random.key(0)


def elbo(model, guide, loss=None, **params):
    return -jax.jit(lambda p: (loss or infer.Trace_ELBO()).loss(KEY, p, model, guide))(params)


def independent(make, xs=XS, stop_at=None):
    """A model or guide whose series `x` has the entries `make(xs[t])`."""

    def step(_, row):
        if stop_at is not None:
            sf.break_if(row[0] == stop_at)
        return None, sample("x", make(row[1]))

    return lambda: sf.scan(step, None, (np.arange(len(xs)), xs))


@pytest.mark.parametrize(
    "make_guide",
    [
        autoguide.AutoNormal,
        autoguide.AutoDiagonalNormal,
        autoguide.AutoMultivariateNormal,
        autoguide.AutoLowRankMultivariateNormal,
        autoguide.AutoLaplaceApproximation,
        autoguide.AutoDelta,
    ],
)
def test_autoguides_find_the_posterior_mean(make_guide):
    model = partial(ar1, sf, stop_at=3)
    guide = make_guide(model, init_loc_fn=infer.init_to_value(values={"x": XS}))
    svi = infer.SVI(model, guide, optim.Adam(lambda i: 0.1 / (1 + i / 30)), infer.Trace_ELBO())
    start = svi.init(KEY)
    assert_close(guide.median(svi.get_params(start))["x"], XS)
    result = svi.run(KEY, 3000, progress_bar=False, init_state=start)
    mean, sd = ar1_posterior(YS[:3])
    np.testing.assert_array_less(np.abs(guide.median(result.params)["x"][:3] - mean), sd / 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_guide",
    [autoguide.AutoIAFNormal, partial(autoguide.AutoDAIS, K=2)],
)
def test_flexible_autoguides_train_and_draw_series(make_guide):
    model = partial(ar1, sf, 3 * YS)
    guide = make_guide(model)
    svi = infer.SVI(model, guide, optim.Adam(0.02), infer.Trace_ELBO())
    result = svi.run(KEY, 600, progress_bar=False)
    draws = jax.jit(partial(guide.sample_posterior, sample_shape=(200,)))(KEY, result.params)["x"]
    mean, sd = ar1_posterior(3 * YS)
    np.testing.assert_array_less(np.abs(draws.mean(0) - mean), sd)


def test_autonormal_on_a_constrained_series_in_a_plate():
    def model():
        with plate("series", T):
            chain(sf, lambda x: dist.Gamma(2.0, 1 + x), init=jnp.zeros(T))

    start = infer.init_to_value(values={"x": np.exp(PANEL)})
    guide = autoguide.AutoNormal(model, init_loc_fn=start)
    svi = infer.SVI(model, guide, optim.SGD(0.1), infer.Trace_ELBO())
    state = svi.init(KEY)
    assert_close(guide.median(svi.get_params(state))["x"], np.exp(PANEL))
    assert np.isfinite(jax.jit(svi.evaluate)(state))


def test_a_param_in_the_step_takes_the_summed_gradient():
    model = independent(lambda x: dist.Normal(param("loc", 0.25)))
    svi = infer.SVI(model, independent(dist.Delta), optim.SGD(0.1), infer.Trace_ELBO())
    state, _ = jax.jit(svi.update)(svi.init(KEY))
    assert_close(svi.get_params(state)["loc"], 0.25 + 0.1 * np.sum(XS - 0.25))


each_elbo = pytest.mark.parametrize(
    "loss", [infer.Trace_ELBO, infer.TraceMeanField_ELBO, infer.TraceGraph_ELBO]
)


@each_elbo
@pytest.mark.parametrize("stop_at", [None, 2])
def test_a_point_guide_that_scans(loss, stop_at):
    model, guide = partial(ar1, sf, stop_at=stop_at), independent(dist.Delta, stop_at=stop_at)
    assert_close(elbo(model, guide, loss()), ar1_joint(XS[:stop_at], YS[:stop_at]))


@each_elbo
@pytest.mark.parametrize(
    ("in_model", "in_guide"),
    [
        pytest.param(dist.Laplace, dist.Normal, id="real"),
        pytest.param(dist.LogNormal, lambda x: dist.Delta(jnp.exp(x)), id="positive and Delta"),
        pytest.param(dist.LogNormal, lambda x: dist.Uniform(1.0, 2.0), id="unequal supports"),
        pytest.param(dist.BernoulliLogits, lambda x: dist.Bernoulli(0.2), id="discrete"),
    ],
)
@pytest.mark.filterwarnings("ignore:Currently, SVI with")
def test_entries_dead_in_guide_and_model_add_nothing(loss, in_model, in_guide):
    model, guide = (independent(make, stop_at=0) for make in (in_model, in_guide))
    assert_close(elbo(model, guide, loss()), 0.0)


@pytest.mark.parametrize("stop_at", [None, 2])
def test_mean_field_uses_the_analytic_divergence(stop_at):
    model = independent(lambda x: dist.Normal(x, 2.0), stop_at=stop_at)
    guide = independent(lambda y: dist.Normal(y, 0.5), YS, stop_at)
    divergences = np.log(2 / 0.5) + (0.5**2 + (XS - YS) ** 2) / (2 * 2**2) - 0.5
    assert_close(elbo(model, guide, infer.TraceMeanField_ELBO()), -divergences[:stop_at].sum())


def test_guide_and_model_share_a_subsample():
    def over_members(body):
        def step(_, row):
            with plate("series", T, subsample_size=2):
                body(subsample(row, event_dim=0))
            return None, None

        return lambda: sf.scan(step, None, PANEL)

    # The model's density is its maximum only where both have picked the same members.
    model = over_members(lambda row: sample("x", dist.Normal(row)))
    guide = over_members(lambda row: sample("x", dist.Delta(row)))
    assert_close(elbo(model, guide, infer.Trace_ELBO(4)), T * T * norm.logpdf(0))


def test_score_function_gradient_through_a_discrete_exit():
    def tosses(logit, reward):
        def step(_, y):
            sf.break_if(sample("stop", dist.Bernoulli(logits=logit())) == 1)
            reward(y)
            return None, None

        return lambda: sf.scan(step, None, YS[:3])

    model = tosses(lambda: 0.0, lambda y: sample("y", dist.Normal(), obs=y))
    guide = tosses(lambda: param("logit", 0.0), lambda y: None)

    def exact(logit):
        total = 0.0
        for stops in product([0, 1], repeat=3):
            log_q = dist.Bernoulli(logits=logit).log_prob(np.array(stops))
            steps = [*stops, 1].index(1)
            ratio = (np.log(0.5) - log_q)[: steps + 1].sum() + norm.logpdf(YS[:steps]).sum()
            total += jnp.exp(log_q.sum()) * ratio
        return total

    def estimate(logit):
        return elbo(model, guide, infer.TraceGraph_ELBO(50_000), logit=logit)

    actual, expected = (jax.value_and_grad(f)(-0.5) for f in (estimate, exact))
    np.testing.assert_allclose(actual, expected, atol=0.1)
