"""`Posterior` on models with params, handlers, branches and laws that the recipes do not show."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import linen
from numpy.testing import assert_allclose
from numpyro import handlers, plate, sample
from numpyro.contrib.module import random_flax_module
from numpyro.infer import NUTS
from numpyro.infer.util import initialize_model, log_density
from scipy import special, stats
from support.runs import fit

import scanflow as sf

pytestmark = pytest.mark.slow

KEY, NAN = jax.random.key(0), np.nan
Y = np.array([1.0, 0.3, 2.0], "float32")
MANY = {"unused": np.zeros(2000)}


def series(step, *xs):
    sf.scan(lambda _, row: (None, step(*row)), None, xs)


@pytest.mark.parametrize("init", [0.0, jnp.zeros(())], ids=["number", "array"])
def test_a_param_in_the_draws_is_used_by_every_method(init):
    def model(y):
        mean = numpyro.param("mean", init)
        series(lambda y: sf.observe("y", dist.Normal(mean, 1e-3), y), y)

    posterior = sf.Posterior(model, {"mean": np.array([7.0])}, np.full(2, 7.0))
    assert_allclose(posterior.replicate(KEY)["y"], 7, atol=0.01)
    assert_allclose(posterior.replicate(KEY, one_step=True)["y"], 7, atol=0.01)
    assert_allclose(posterior.forecast(KEY, np.array([7, 7, NAN]))["y"], 7, atol=0.01)


@pytest.mark.parametrize("is_read", [False, True])
def test_only_a_param_that_is_read_draws_a_warning(is_read, recwarn):
    def model():
        weights = dict(
            numpyro.param("net", {"weight": jnp.ones(2), "bias": jnp.zeros(()), "f": abs})
        )
        weights["weight"] = sample("weight", dist.Normal().expand([2]))
        sample("y", dist.Normal(weights["bias" if is_read else "weight"].sum()), obs=1.0)

    sf.Posterior(model, {"weight": np.ones((1, 2))})
    assert ["'net' keeps" in str(x.message) for x in recwarn] == [True] * is_read


def with_a_param(init, in_loop):
    def step(y):
        mean = numpyro.param("mean", init) if in_loop else outer
        high = sample("high", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(mean + high), obs=y)

    sample("unused", dist.Normal())
    outer = None if in_loop else numpyro.param("mean", init)
    series(step, Y)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_param_that_starts_at_random_must_be_given(in_loop):
    fixed = handlers.substitute(with_a_param, {"mean": 0.5})
    mcmc = fit(NUTS(fixed), jax.random.normal, in_loop, draws=4)
    for draws in (mcmc, mcmc.get_samples()):
        with pytest.raises(ValueError, match="'mean' starts at a random value"):
            sf.Posterior(with_a_param, draws, jax.random.normal, in_loop)

    expected = np.log(0.7 * stats.norm.pdf(Y, 0.5) + 0.3 * stats.norm.pdf(Y, 1.5))
    for model, init in [(fixed, jax.random.normal), (with_a_param, lambda _: jnp.array(0.5))]:
        terms = sf.Posterior(model, mcmc, init, in_loop).log_likelihood()
        assert_allclose(terms["y"][0], expected, rtol=1e-5)


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize("sampled", ["kernel", "bias"])
def test_a_module_is_refused_if_it_reads_a_weight_that_started_at_random(sampled, in_loop):
    def observed(y):
        net = random_flax_module("net", linen.Dense(1), {sampled: dist.Normal()}, input_shape=(1,))
        sample("y", dist.Normal(net(jnp.ones(1))[0]), obs=y)

    def model():
        series(observed, Y) if in_loop else observed(Y)

    mcmc = fit(NUTS(model), draws=4)
    if sampled == "bias":
        with pytest.raises(ValueError, match=r"'net\$params' starts at a random value"):
            sf.Posterior(model, mcmc)
    else:  # the bias starts at zero
        expected = stats.norm.logpdf(Y, mcmc.get_samples()["net/kernel"].reshape(4, -1))
        assert_allclose(
            sf.Posterior(model, mcmc).log_likelihood(given="others")["y"], expected, rtol=1e-5
        )


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_subsampled_plate_is_scored_whole(in_loop):
    data = jnp.arange(6.0)

    def observed(*_):
        with plate("person", 6, subsample_size=3) as chosen:
            sample("y", dist.Normal(), obs=data[chosen])

    posterior = sf.Posterior(
        lambda: series(observed, Y[:1]) if in_loop else observed(), {"unused": np.zeros(2)}
    )
    found = posterior.log_likelihood()["y"].reshape(2, 6)
    assert_allclose(found, [stats.norm.logpdf(data)] * 2, rtol=1e-6)
    assert posterior.replicate(KEY)["y"].size == 12


@pytest.mark.parametrize("size", [1, 2])
def test_a_minibatch_cannot_stand_for_the_whole_data(size):
    def model(batch):
        with plate("person", 6, subsample_size=len(batch)):
            sample("y", dist.Normal(), obs=batch)

    with pytest.raises(ValueError, match="(?s)'y'.*one minibatch.*'person' without subsampling"):
        sf.Posterior(model, {}, np.zeros(size))
    assert sf.Posterior(model, {}, np.zeros(6)).log_likelihood()["y"].shape == (1, 6)


@pytest.mark.parametrize("given", ["past", "others"])
def test_a_scaled_observation_of_a_summed_out_state_counts_as_in_the_sum(given):
    def step(y):
        state = sample("state", dist.Bernoulli(0.3))
        with handlers.scale(scale=3.0):
            sample("y", dist.Normal(state), obs=y)

    terms = 3 * stats.norm.logpdf(Y[:, None], [0, 1])
    found = sf.Posterior(lambda: series(step, Y), {}).log_likelihood(given=given)["y"][0]
    assert_allclose(found, special.logsumexp(terms, 1, [0.7, 0.3]), rtol=1e-5)


def test_a_latent_that_the_model_fixes_stays_fixed_in_a_forecast():
    def model(y):
        series(lambda y: sf.observe("y", dist.Normal(sample("u", dist.Normal())), y), y)

    posterior = sf.Posterior(handlers.substitute(model, {"u": 10.0}), {}, Y)
    assert posterior.forecast(KEY, np.r_[Y, NAN])["u"].tolist() == [[10.0] * 4]


def test_a_forecast_goes_on_past_an_intervention():
    def model(length):
        def step(level, _):
            level = sample("level", dist.Normal(level + 1, 1e-3))
            return level, numpyro.deterministic("seen", level)

        sf.scan(step, 0.0, None, length=length)

    posterior = sf.Posterior(handlers.do(model, {"level": Y}), {"level": np.zeros((1, 3))}, 3)
    assert_allclose(posterior.forecast(KEY, 5)["seen"][0], [*Y, 3, 4], atol=0.01)


@pytest.mark.parametrize("chain", ["summed", "integrated"])
def test_the_past_of_a_site_is_that_of_its_own_branch(chain):
    def model(first):
        def step(is_first):
            law = dist.Bernoulli(0.5) if chain == "summed" else dist.Normal()
            state = sample("state", law)

            def observed(names):
                return lambda: [sample(x, dist.Normal(state), obs=2.0) for x in names][0]

            sf.cond(is_first, observed(first), observed("uv"))

        series(step, np.array([False]))

    def terms(first):
        fitted = model if chain == "summed" else sf.accelerate(model, first)
        return sf.Posterior(fitted, {}, first).log_likelihood()

    mixture = np.log(stats.norm.pdf(2, [0, 1]).mean())
    expected = mixture if chain == "summed" else stats.norm.logpdf(2, 0, np.sqrt(2))
    assert_allclose(terms("v")["u"], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="has another past in each branch"):
        terms("vu")


def test_a_nan_parameter_that_is_masked_off_reaches_no_density():
    def step(y):
        y = sf.observe("y", dist.Normal(), y)
        with handlers.mask(mask=~jnp.isnan(y)):
            sample("flag", dist.Bernoulli(logits=y), obs=1)

    found, _ = log_density(series, (step, np.array([0.0, NAN])), {}, {})
    assert_allclose(found, stats.norm.logpdf(0) + np.log(0.5), rtol=1e-6)


def test_a_gap_in_a_series_of_matrices_is_replicated():
    y = np.array([np.eye(2), np.full((2, 2), NAN)])
    posterior = sf.Posterior(series, {}, lambda y: sf.observe("y", dist.LKJ(2), y), y)
    assert (posterior.replicate(KEY)["y"].mask == np.isnan(y)).all()


LOGIT_LAWS = {
    "Bernoulli": lambda x: dist.Bernoulli(logits=x),
    "Binomial": lambda x: dist.Binomial(1, logits=x),
    "inflated": lambda x: dist.ZeroInflatedDistribution(dist.Bernoulli(logits=x), gate=0.1),
}


@pytest.mark.parametrize("law", LOGIT_LAWS)
def test_a_nan_logit_is_refused_though_its_density_may_hide_it(law):
    def regression(x, y):
        series(lambda x, y: sf.observe("y", LOGIT_LAWS[law](x), y), x, y)

    def autoregression(y):
        pull = sample("pull", dist.Normal())
        sf.scan(lambda last, y: (sf.observe("y", LOGIT_LAWS[law](pull * last), y), None), 0.0, y)

    posterior, longer = sf.Posterior(regression, {}, np.ones(1), np.ones(1)), np.array([1, NAN])
    assert posterior.forecast(KEY, np.ones(2), longer)["y"].shape == (1, 2)
    with pytest.raises(ValueError, match="'y'.*reads padding.*every covariate"):
        posterior.forecast(KEY, longer, longer)
    with pytest.raises(ValueError, match="'y' has gaps.*impute=True"):
        initialize_model(KEY, autoregression, model_args=(np.array([1, NAN, 0]),))


@pytest.mark.parametrize("law", [dist.Poisson, dist.Normal])
def test_a_row_whose_covariate_is_missing_too_stays_a_gap_in_a_replicate(law):
    def step(last, row):
        y = sf.observe("y", law(row[0] + last), row[1])
        return jnp.where(jnp.isnan(y), last, y), None

    rows = np.array([2.0, NAN, 3.0])
    found = sf.Posterior(lambda: sf.scan(step, 0.0, (rows, rows)), MANY).replicate(KEY)["y"]
    assert_allclose(found.mean(0).filled(NAN), [2, NAN, 5], atol=0.2)


def test_a_missing_coordinate_is_masked_in_both_kinds_of_replicate():
    y, law = np.array([[1.0, NAN], [0, 2]]), dist.MultivariateNormal(jnp.zeros(2), jnp.eye(2))
    posterior = sf.Posterior(lambda: series(lambda y: sf.observe("y", law, y), y), {})
    for one_step in (False, True):
        assert (posterior.replicate(KEY, one_step=one_step)["y"].mask == np.isnan(y)).all()


def test_a_short_condition_is_refused_with_the_way_to_forecast():
    def model():
        series(lambda _: sample("y", dist.Normal()), np.zeros(5))

    with pytest.raises(ValueError, match="'y' is conditioned on a series shorter.*`forecast`"):
        sf.Posterior(handlers.condition(model, {"y": Y}), {})


def test_a_latent_may_have_a_support_of_its_own_and_the_model_may_return_anything():
    class Even(dist.constraints.Constraint):
        is_discrete = True

        def __call__(self, x):
            return x % 2 == 0

        def tree_flatten(self):
            return (), ((), {})

    class Twice(dist.Distribution):
        support = Even()

        def log_prob(self, value):
            return dist.Poisson(1.0).log_prob(value // 2)

    def model():
        mean = sample("mean", Twice())
        sf.scan(lambda _, y: (None, sample("y", dist.Normal(mean), obs=y)), None, np.ones(2))
        return {0: mean, "mean": mean}

    terms = sf.Posterior(model, {"mean": np.array([2])}).log_likelihood()["y"]
    np.testing.assert_allclose(terms, stats.norm.logpdf([[1, 1]], 2), rtol=1e-6)
