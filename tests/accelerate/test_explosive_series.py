"""Marginalised series that grow across a long gap, against a Kalman filter with 250 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from numpyro.infer import NUTS, init_to_value
from numpyro.infer.util import log_density
from scipy import special
from support.exact_filter import exact_filter
from support.posteriors import assert_moments
from support.runs import fit

import scanflow as sf
from scanflow._tuning import tuned

pytestmark = pytest.mark.slow_after(1)

SINGLE, AVERAGE, TREND = (1,), (0.5, 0.5), (2, -1)  # the weights of the lags


def series(gap, level=0):
    y = np.random.default_rng(0).normal(level, 1, 160).astype("float32")
    y[gap] = np.nan
    return y


def model(y, weights):
    a = sample("a", dist.Normal().mask(False))

    def step(past, y_t):
        with plate("member", y.shape[1]):
            x = sample("x", dist.Normal(a * jnp.array(weights) @ jnp.stack(past), 0.25))
            sf.observe("y", dist.Normal(x, 0.5), y_t)
        return (x, *past[:-1]), None

    sf.scan(step, (jnp.zeros(y.shape[1]),) * len(weights), y)


def by_hand(a, y, weights):
    """The terms given the past, and the filtered means."""
    eye = np.eye(len(weights))
    matrix = np.vstack([np.multiply(a, weights), eye[:-1]])
    return [x.astype(float) for x in exact_filter(y, matrix, eye[0] / 4, eye[0], 0.5)]


@pytest.mark.parametrize(
    ("weights", "depth", "level"),
    [(SINGLE, False, 0), (AVERAGE, False, 0), (SINGLE, True, 0), (SINGLE, False, 1000)],
)
def test_the_density_of_members_with_gaps_inside_and_at_the_end(weights, depth, level):
    def check(a, *members):
        def expected(a):
            return sum(by_hand(a, own, weights)[0].sum() for own in members)

        slope = (expected(a + 1e-6) - expected(a - 1e-6)) / 2e-6
        assert_allclose(density(a, np.stack(members, 1)), [expected(a), slope], rtol=1e-4)

    inside, ends = series(slice(10, 150), level), series(slice(10, None), level)
    fast = sf.accelerate(model, np.stack([inside, ends], 1), weights)
    density = jax.jit(
        jax.value_and_grad(lambda a, y: log_density(fast, (y, weights), {}, {"a": a})[0])
    )
    with tuned(favour_depth=depth):
        for a in 0.875, 1.125, 1.25:
            check(a, inside, ends)
        check(3.0, series(slice(0), level), ends)
        if weights == SINGLE:  # the variance passes the range of float32
            assert np.isnan(density(3.0, np.stack([inside, ends], 1))[0])


@pytest.mark.parametrize(("weights", "a"), [(SINGLE, 1.25), (AVERAGE, 1.0625)])
def test_filtered_means_and_scores_after_the_gap(weights, a):
    y = series(slice(10, 150))
    fast = sf.accelerate(model, y[:, None], weights)
    terms, means = by_hand(a, y, weights)
    found = sf.filter(fast, {"a": a}, y[:, None], weights)["x"].mean
    assert_allclose(found[:, 0], means, rtol=1e-4, atol=1e-4)
    scores = sf.Posterior(fast, {"a": np.array([a])}, y[:, None], weights).log_likelihood()["y"]
    assert_allclose(scores.compressed(), terms, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [TREND, AVERAGE])
def test_a_vector_state_is_filtered_rightly_or_gives_nan(weights):
    y, growths = series(slice(10, 150)), 1 + np.r_[0, 2.0 ** np.arange(-12, 0), 0.09375, 0.1875]
    fast = sf.accelerate(model, y[:, None], weights)
    filtered = jax.jit(lambda a: sf.filter(fast, {"a": a}, y[:, None], weights)["x"].mean[150:, 0])
    errors = np.array([filtered(a) - by_hand(a, y, weights)[1][150:] for a in growths])
    assert np.isfinite(errors[:5]).all()
    assert np.nanmax(np.abs(errors)) < 0.05  # a tenth of the noise
    with pytest.raises(ValueError, match="site 'y' has a NaN density"):
        sf.Posterior(fast, {"a": growths}, y[:, None], weights).log_likelihood()


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "depth"), [(SINGLE, False), (AVERAGE, False), (SINGLE, True)])
def test_nuts_where_a_growing_series_ends_in_a_gap_long_enough_to_overflow(
    weights, depth, optimised
):
    y = series(slice(8, None))
    y[:8] += 1.8 ** np.arange(8)
    grid = np.linspace(1.2, 3.2, 201)
    shares = special.softmax([by_hand(a, y[:8], weights)[0].sum() for a in grid])
    mean = shares @ grid
    with tuned(favour_depth=depth):
        fast = sf.accelerate(model, y[:, None], weights)
        kernel = NUTS(fast, init_strategy=init_to_value(values={"a": 1.0}))
        draws = fit(kernel, y[:, None], weights).get_samples()["a"]
    assert_moments(draws, mean, np.sqrt(shares @ (grid - mean) ** 2))
