"""`observe` against SciPy, on what is there of each entry."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, infer, plate, sample
from numpyro.contrib import control_flow
from numpyro.infer.util import log_density
from scipy import stats
from support.brute_force import summed_log_density
from support.runs import density, fit, trace_of

import scanflow as sf

NAN = np.nan
Y = np.array([0.5, NAN, 1.5, NAN], "float32")
EVENTS = np.array([[0.5, NAN, 1.0], [NAN, NAN, NAN], [0.1, 0.2, -0.3], [NAN, 2.0, NAN]], "float32")
COVARIANCE = np.array([[2, 0.5, 0.3], [0.5, 1, -0.2], [0.3, -0.2, 1.5]], "float32")


def at_top(observe, *data):
    observe(*data)


def in_plate(observe, *data):
    with plate("entries", 4):
        observe(*data)


def in_scan(observe, *data):
    sf.scan(lambda _, row: (None, observe(*row)), None, data)


def in_map(observe, *data):
    sf.map(lambda row: sf.cond(jnp.array(True), observe, lambda *row: row[0], *row), data)


def in_numpyros_scan(observe, *data):
    control_flow.scan(lambda _, row: (None, observe(*row)), None, data)


@pytest.mark.parametrize("place", [at_top, in_plate, in_scan, in_map, in_numpyros_scan])
def test_gaps_add_nothing_to_the_density_or_its_gradient(place):
    def model(a):
        place(lambda y: sf.observe("y", dist.LogNormal(a), y), Y)

    found = jax.value_and_grad(lambda a: log_density(model, (a,), {}, {})[0])(0.3)
    seen = Y[::2]
    assert_allclose(
        found,
        [stats.lognorm.logpdf(seen, 1, 0, np.exp(0.3)).sum(), (np.log(seen) - 0.3).sum()],
        rtol=1e-5,
    )


@pytest.mark.parametrize("width", [(), (2,)])
def test_a_covariate_that_is_missing_with_its_observation(width):
    y = Y.reshape(-1, *width)

    def model(a):
        in_scan(lambda y: sf.observe("y", dist.Normal(jnp.sqrt(a * y)), y), y)

    expected = jax.grad(lambda a: dist.Normal(jnp.sqrt(a * Y[::2])).log_prob(Y[::2]).sum())(0.3)
    assert_allclose(
        jax.grad(lambda a: log_density(model, (a,), {}, {})[0])(0.3), expected, rtol=1e-5
    )


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("place", [at_top, in_scan])
@pytest.mark.parametrize(
    ("fn", "marginal"),
    [
        (dist.MultivariateNormal(jnp.ones(3), COVARIANCE), stats.multivariate_normal),
        (
            dist.MultivariateStudentT(4.0, jnp.ones(3), np.linalg.cholesky(COVARIANCE)),
            lambda *x: stats.multivariate_t(*x, df=4),
        ),
        (
            dist.Normal(1.0, np.diag(COVARIANCE) ** 0.5).to_event(1),
            lambda m, c: stats.multivariate_normal(m, np.diag(np.diag(c))),
        ),
    ],
    ids=["normal", "t", "independent"],
)
def test_a_partly_missing_event_has_its_marginal(place, fn, marginal):
    there = ~np.isnan(EVENTS)
    expected = sum(
        marginal(np.ones(k.sum()), COVARIANCE[np.ix_(k, k)]).logpdf(y[k])
        for y, k in zip(EVENTS, there, strict=True)
        if k.any()
    )
    assert_allclose(
        density(lambda: place(lambda y: sf.observe("y", fn, y), EVENTS)), expected, rtol=1e-5
    )


def test_other_partly_missing_events_are_refused_or_nan():
    def model(y):
        in_scan(lambda y: sf.observe("shares", dist.Dirichlet(jnp.ones(3)), y), y)

    y = np.array([[0.2, 0.3, 0.5], [NAN, 0.5, NAN]], "float32")
    with pytest.raises(ValueError, match="'shares'.*partly missing"):
        log_density(model, (y,), {}, {})
    assert np.isnan(jax.jit(lambda y: log_density(model, (y,), {}, {})[0])(y))
    y[1] = NAN
    assert_allclose(log_density(model, (y,), {}, {})[0], np.log(2), rtol=1e-5)


def test_categories_as_floats_and_integers_with_a_mask():
    fn, codes = dist.Categorical(jnp.array([0.2, 0.3, 0.5])), np.array([2, -99, 0])
    floats = density(
        lambda: in_scan(lambda y: sf.observe("y", fn, y), np.where(codes < 0, NAN, codes))
    )
    masked = density(lambda: in_scan(lambda y: sf.observe("y", fn, y, missing=y < 0), codes))
    assert_allclose([floats, masked], np.log(0.1), rtol=1e-5)


FIRST, SECOND, HALVES = np.array([0.2, 0.3, 0.5]), np.array([0.6, 0.3, 0.1]), np.full(2, 0.5)
HOLDING_A_CATEGORICAL = {
    "inflated": lambda: dist.ZeroInflatedDistribution(dist.Categorical(FIRST), gate=0.25),
    "mixed": lambda: dist.Mixture(
        dist.Categorical(HALVES), [dist.Categorical(FIRST), dist.Categorical(SECOND)]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("impute", [False, True])
@pytest.mark.parametrize("law", HOLDING_A_CATEGORICAL)
def test_categories_as_floats_under_a_law_that_holds_a_categorical(law, impute):
    def observe(y):
        sf.observe("y", HOLDING_A_CATEGORICAL[law](), y, impute=impute)

    odds = 0.75 * FIRST + [0.25, 0, 0] if law == "inflated" else (FIRST + SECOND) / 2
    draws = {"y_imputed": np.ones((1, 3), int)} if law == "mixed" else {}  # it has no enumeration
    posterior = sf.Posterior(in_scan, draws, observe, np.array([2, NAN, 0]))
    assert_allclose(posterior.log_likelihood()["y"].compressed(), np.log(odds[[2, 0]]), rtol=1e-5)
    forecast = posterior.forecast(jax.random.key(0), observe, np.array([2, NAN, 0, NAN]))["y"][0]
    assert forecast[::2].tolist() == [2, 0] and set(forecast) <= {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("impute", [False, True])
def test_nuts_on_inflated_categories_as_floats(impute):
    def model():
        gate = sample("gate", dist.Uniform())
        law = dist.ZeroInflatedDistribution(dist.Categorical(FIRST), gate=gate)
        in_scan(lambda y: sf.observe("y", law, y, impute=impute), np.array([2, NAN, 0, 0, 0]))

    grid = np.linspace(0, 1, 1001)
    expected = np.average(grid, weights=(1 - grid) * (grid + (1 - grid) * FIRST[0]) ** 3)
    draws = fit(infer.NUTS(model), draws=4000).get_samples()["gate"]
    assert_allclose(draws.mean(), expected, atol=0.02)


def autoregression(impute):
    sf.scan(lambda last, y: (sf.observe("y", dist.Normal(last), y, impute=impute), None), 0.0, Y)


def test_imputed_entries_are_latents_that_are_dead_where_there_is_data():
    values = np.array([0.3, 1.0, -0.2, 2.5], "float32")
    expected = stats.norm.logpdf([0.5, 0.5, 0.5, 1.0, 0.3, -0.2]).sum()
    assert_allclose(density(lambda: autoregression(True), y_imputed=values), expected, rtol=1e-5)
    assert (
        sf.live(trace_of(lambda: autoregression(True))["y_imputed"]).tolist()
        == np.isnan(Y).tolist()
    )


def test_the_missing_part_of_an_event_is_imputed_given_the_rest():
    fn, values = (
        dist.MultivariateNormal(jnp.ones(3), COVARIANCE),
        np.linspace(-1, 1, 12).reshape(4, 3),
    )
    found = density(
        lambda: in_scan(lambda y: sf.observe("y", fn, y, impute=True), EVENTS), y_imputed=values
    )
    whole = stats.multivariate_normal(np.ones(3), COVARIANCE).logpdf(
        np.where(np.isnan(EVENTS), values, EVENTS)
    )
    assert_allclose(
        found, whole.sum() + stats.norm.logpdf(values[~np.isnan(EVENTS)]).sum(), rtol=1e-5
    )


def test_an_imputed_category_is_summed_out():
    moves = np.array([[0.9, 0.1], [0.4, 0.6]], "float32")

    def step(last, y):
        return sf.observe("y", dist.Categorical(jnp.asarray(moves)[last]), y, impute=True).astype(
            int
        ), None

    found = summed_log_density(lambda: sf.scan(step, 0, np.array([1, NAN, NAN, 0], "float32")))
    assert_allclose(found, np.log(0.1 * np.linalg.matrix_power(moves, 3)[1, 0]), rtol=1e-5)


def test_a_gap_that_reaches_a_density_is_refused_but_a_last_one_is_not():
    with pytest.raises(ValueError, match="'y' has gaps.*impute=True"):
        infer.util.initialize_model(jax.random.key(0), lambda: autoregression(False))
    step = lambda last, y: (sf.observe("y", dist.Normal(last), y), None)  # noqa: E731
    assert_allclose(
        log_density(lambda: sf.scan(step, 0.0, Y[:2]), (), {}, {})[0], stats.norm.logpdf(0.5)
    )


def test_without_data_it_is_a_draw():
    with handlers.seed(rng_seed=0):
        assert 99 < sf.observe("y", dist.Normal(100.0, 0.01), None) < 101


@pytest.mark.filterwarnings("error")
def test_skipping_after_a_state_is_drawn_warns_unless_a_latent_decides():
    def model(skip):
        def step(level, y):
            level = sample("level", dist.Normal(level))
            sf.continue_if(skip(level, y))
            return level, None

        sf.scan(step, 0.0, Y)

    with pytest.warns(UserWarning, match="'level'.*sf.observe"):
        trace_of(lambda: model(lambda level, y: jnp.isnan(y)))
    trace_of(lambda: model(lambda level, y: level > y))


@pytest.mark.parametrize("level", ["coordinate", "event"])
def test_a_mask_inside_a_partly_missing_event_still_applies(level):
    y = np.array([[0.5, np.nan, 2.0], [1.0, -1.0, np.nan]], "float32")
    mask = np.array([[True, True, False], [False, False, False]])
    if level == "coordinate":
        law = dist.Normal(jnp.zeros((2, 3))).mask(mask).to_event(1)
    else:
        mask[0] = True
        law = dist.MultivariateNormal(jnp.zeros((2, 3)), jnp.eye(3)).mask(mask[:, 0])
    found = log_density(lambda: sf.observe("y", law, y), (), {}, {})[0]
    assert_allclose(found, np.nansum(stats.norm.logpdf(y[mask])), rtol=1e-6)
