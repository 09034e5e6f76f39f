"""`what_if`, against the plain loop run with the same shocks."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import sample
from support.compilations import counting

import scanflow as sf

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
SPEND = (RANDOM.gamma(2, size=80) * (RANDOM.random(80) < 0.5)).astype("float32")


def media_mix(spend, sales):
    effect, decay = sample("effect", dist.HalfNormal(2)), sample("decay", dist.Beta(2, 2))

    def week(carry, row):
        stock = numpyro.deterministic("stock", decay * carry[0] + row[0])
        level = sample("level", dist.Normal(carry[1] + 0.02 * row[0], 0.1))
        sf.observe("sales", dist.Normal(level + effect * stock, 0.2), row[1])
        return (stock, level), None

    sf.scan(week, (0.0, 10.0), (spend, sales))


def lift(spend, effect, decay):
    stock, level, rows = 0, 0, []
    for amount in spend:
        stock, level = decay * stock + amount, level + 0.02 * amount
        rows.append(level + effect * stock)
    return np.array(rows)


SALES = (
    10
    + lift(SPEND, 1.5, 0.6)
    + 0.1 * RANDOM.normal(size=80).cumsum()
    + 0.2 * RANDOM.normal(size=80)
)
SALES[30] = np.nan


@pytest.mark.slow
def test_the_effect_of_spending_is_recovered_draw_by_draw(optimised):
    posterior = sf.fit(0, media_mix, SPEND, SALES, progress=False)
    same = posterior.what_if(KEY, SPEND, SALES)
    assert_array_equal(same["sales"], posterior.replicate(KEY)["sales"])
    with counting() as compiled:
        none, double = (posterior.what_if(KEY, x * SPEND, SALES) for x in (0, 2))
    assert not compiled and not none["stock"].any()
    expected = lift(SPEND, same["effect"], same["decay"]).T
    for found in (same["sales"] - none["sales"], double["sales"] - same["sales"]):
        assert_array_equal(found.mask[0], np.isnan(SALES))
        assert_allclose(found.compressed(), expected[~found.mask], atol=2e-3)
        assert_allclose(found.sum(1).mean(), lift(SPEND, 1.5, 0.6)[SALES == SALES].sum(), rtol=0.05)


def growing(push, law):
    def step(x, push):
        x = sample("x", law(x, push))
        sample("count", dist.Poisson(jnp.abs(x).sum()), obs=3)
        return x, None

    sf.scan(step, jnp.ones(2), push)


TRIL = np.array([[0.3, 0], [0.2, 0.1]], "float32")
LAWS = {
    "log-normal": (
        lambda x, push: dist.LogNormal(jnp.log(x) + push, 0.2),
        lambda x, total: x * np.exp(total),
    ),
    "Student t": (lambda x, push: dist.StudentT(3, x + push, 0.2).to_event(1), np.add),
    "multivariate": (lambda x, push: dist.MultivariateNormal(x + push, scale_tril=TRIL), np.add),
}
PATHS = RANDOM.uniform(1, 3, (20, 4, 2)).astype("float32")


@pytest.mark.slow
@pytest.mark.parametrize("name", LAWS)
def test_a_changed_input_flows_on_through_the_state(name):
    (law, moved), push = LAWS[name], np.array([0, 0.5, 0, 0.25], "float32")
    posterior = sf.Posterior(growing, {"x": PATHS}, 0 * push, law)
    found = posterior.what_if(KEY, push, law)
    assert_allclose(found["x"], moved(PATHS, push.cumsum()[:, None]), rtol=1e-5)
    assert_array_equal(found["count"][:, 0], posterior.replicate(KEY)["count"][:, 0])


def test_a_latent_without_shocks_is_kept_unless_its_law_changes():
    def law(x, push):
        return dist.Gamma(2 + jnp.maximum(push, 0), 2 / x)

    posterior = sf.Posterior(growing, {"x": PATHS}, np.zeros(4), law)
    assert_array_equal(posterior.what_if(KEY, -np.ones(4), law)["x"], PATHS)
    with pytest.raises(ValueError, match=r"'x'.*entry \[2, .*not location-scale"):
        posterior.what_if(KEY, np.array([0, 0, 1.0, 0]), law)


@pytest.mark.slow
def test_it_is_the_replicate_even_if_data_feed_the_state_and_move_an_exit():
    def model(y, limit):
        def step(last, y):
            y = sample("y", dist.Normal(sample("x", dist.Normal(last))), obs=y)
            sf.break_if(y > limit)
            return y, None

        sf.scan(step, 0.0, y)

    y = np.array([0.0, 1.2, 0, 0])
    posterior = sf.Posterior(model, {"x": PATHS[..., 0] - 2}, y, 1.0)
    found, expected = posterior.what_if(KEY, y, 1.0)["y"], posterior.replicate(KEY)["y"]
    assert_array_equal(found.filled(99), expected.filled(99))
    assert expected[:, 2].count() and not posterior.what_if(KEY, y, 1e3)["y"].mask.any()


DOSES = np.array([0.0, 1, 2], "float32")


def trial(doses, through, law):
    """The slope's prior is scaled by the data, and each subject's mean depends on their dose."""
    slope = sample("slope", dist.Normal(0, 1 + doses.sum()))

    def subject(dose):
        own = sample("own", law(slope * dose))
        sf.scan(lambda *_: (None, sample("y", dist.Normal(own), obs=1.0)), None, length=2)

    if through == "map":
        sf.map(subject, doses)
    else:
        with numpyro.plate("subjects", 3):
            subject(doses)


@pytest.mark.parametrize("through", ["map", "plate"])
def test_a_centred_effect_follows_its_input_and_a_parameter_does_not(through):
    draws = {"slope": PATHS[:, 0, 0], "own": PATHS[:, 1:, 0]}
    posterior = sf.Posterior(trial, draws, DOSES, through, dist.Normal)
    same, more = (posterior.what_if(KEY, DOSES + x, through, dist.Normal) for x in (0, 2))
    assert_array_equal(same["own"], draws["own"])
    assert_array_equal(more["slope"], draws["slope"])
    gain = (more["y"] - same["y"]).reshape(20, 6)
    assert_allclose(gain, np.tile(2 * draws["slope"][:, None], 6), atol=1e-4)


@pytest.mark.slow
def test_a_centred_effect_follows_its_input_after_a_fit(optimised):
    posterior = sf.fit(0, trial, DOSES, "map", dist.Normal, progress=False)
    same, more = (posterior.what_if(KEY, DOSES + x, "map", dist.Normal) for x in (0, 2))
    gain = (more["y"] - same["y"]).reshape(-1, 6)
    assert_allclose(gain, np.tile(2 * same["slope"][:, None], 6), atol=1e-4)


def test_an_effect_without_shocks_is_refused_if_its_input_changes():
    def law(mean):
        return dist.Gamma(2, jnp.exp(-mean))

    draws = {"slope": PATHS[:, 0, 0], "own": PATHS[:, 1:, 0]}
    posterior = sf.Posterior(trial, draws, DOSES, "plate", law)
    assert_array_equal(posterior.what_if(KEY, DOSES, "plate", law)["own"], draws["own"])
    with pytest.raises(ValueError, match="'own'.*not location-scale"):
        posterior.what_if(KEY, DOSES + 1, "plate", law)
