"""A forecast takes the fit's data extended by gaps. Anything else is refused, and never ignored."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose
from numpyro import handlers, plate, sample

import scanflow as sf

KEY, Y = jax.random.key(0), np.array([3.0, 5.0, 4.0, 6.0])
PADDED = np.r_[Y, nan, nan]
DRIFT = {"drift": np.ones(3)}


def walk(y, length=None, **options):
    """Its noise is so small that each draw is the mean."""
    drift = sample("drift", dist.Normal())

    def step(last, y_t):
        return sf.observe("y", dist.Normal(last + drift, 1e-4), y_t, **options), None

    sf.scan(step, 0.0, y, length=length)


@pytest.mark.parametrize(
    "arguments",
    [
        (PADDED,),
        (jnp.asarray(PADDED),),
        (pd.Series([*Y, None, None], dtype="Float64"),),
        (np.ma.masked_equal([*Y, -9, -9], -9),),
        (None, 6),
        (np.full(6, nan),),
    ],
    ids=["NaN", "JAX", "pandas", "masked", "None", "all gaps"],
)
def test_ways_to_extend_the_data(arguments):
    found = sf.Posterior(walk, DRIFT, Y).forecast(KEY, *arguments)["y"]
    assert_allclose(found.mean(0), [*Y, 7, 8], atol=1e-3)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.r_[Y, 9, nan], r"'y'.*entry \[4\] holds a new value"),
        (np.r_[Y, nan, 0], r"'y'.*entry \[5\] holds a new value"),
        (np.r_[3, 5.1, 4, 6, nan], r"'y'.*entry \[1\] holds a new value"),
        (np.r_[3, 5, 4, nan, nan], r"'y'.*entry \[3\] had data in the fit"),
    ],
    ids=["appended", "zero padding", "revised", "withheld"],
)
def test_other_data_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        sf.Posterior(walk, DRIFT, Y).forecast(KEY, y)


def counts(y, missing=None):
    def step(_, row):
        sf.observe("y", dist.Poisson(rate), row[0], missing=row[1])
        return None, None

    rate = sample("rate", dist.HalfNormal(10))
    with plate("subjects", y.shape[1]):
        sf.scan(step, None, (y, missing))


@pytest.mark.parametrize("y", [[[2, 7], [3, 9]], [[2, 7, 1], [3, nan, nan]]], ids=["gap", "wider"])
def test_data_for_an_old_gap_or_a_new_subject_are_refused(y):
    posterior = sf.Posterior(counts, {"rate": np.ones(2)}, np.array([[2, 7], [3, nan]]))
    with pytest.raises(ValueError, match="'y'.*holds a new value"):
        posterior.forecast(KEY, np.array(y, float))


def test_integers_are_extended_by_missing():
    y = np.array([[2], [3], [0]])
    posterior = sf.Posterior(counts, {"rate": np.full(2000, 10.0)}, y[:2], y[:2] == 0)
    assert_allclose(posterior.forecast(KEY, y, y == 0)["y"].mean(0)[:, 0], [2, 3, 10], atol=0.3)


READINGS = {
    "arithmetic": lambda y: y,
    "comparison": lambda y: 1.0 * (y > 0),
    "isnan": lambda y: jnp.where(jnp.isnan(y), 0.0, y),
    "cast": lambda y: 1.0 * y.astype(int),
    "maximum": lambda y: jnp.fmax(y, 0),
    "index": lambda y: jnp.arange(9.0)[y.astype(int)],
    "branch": lambda y: sf.cond(y > 0, lambda: 1.0, lambda: 2.0),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("read", READINGS.values(), ids=READINGS)
def test_a_law_that_reads_padded_observations(read):
    def model(y):
        def step(last, y_t):
            sf.observe("y", dist.Normal(last, 1e-4), y_t)
            return read(y_t), None

        sf.scan(step, 0.0, y)

    posterior = sf.Posterior(model, {}, Y)
    assert_allclose(posterior.forecast(KEY, PADDED[:5])["y"][0, 4], read(jnp.array(6.0)), atol=1e-3)
    with pytest.raises(ValueError, match=r"'y'.*entry \[5\].*reads? padding"):
        posterior.forecast(KEY, PADDED)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("read", READINGS.values(), ids=READINGS)
def test_a_law_that_reads_a_padded_covariate(read):
    def model(y, x):
        def step(_, row):
            return None, sf.observe("y", dist.Normal(read(row[1]), 1e-4), row[0])

        sf.scan(step, None, (y, x))

    posterior = sf.Posterior(model, {}, Y, Y)
    found = posterior.forecast(KEY, PADDED, np.r_[Y, 1, 1])["y"][0, 4:]
    assert_allclose(found, read(jnp.array(1.0)), atol=1e-3)
    with pytest.raises(ValueError, match=r"'y'.*entry \[5\].*reads? padding"):
        posterior.forecast(KEY, PADDED, np.r_[Y, 1, nan])


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_lag_that_is_made_of_padding_before_the_loop(xp):
    def model(y):
        def step(_, row):
            return None, sf.observe("y", dist.Normal(jnp.where(row[1], 5.0, -5.0)), row[0])

        sf.scan(step, None, (y, xp.concatenate([np.ones(1), y[:-1]]) > 0))

    with pytest.raises(ValueError, match="'y'.*reads padding"):
        sf.Posterior(model, {}, Y).forecast(KEY, PADDED)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_summary_of_the_data_that_skips_gaps_is_no_padding(xp):
    def model(y):
        centre = xp.nanmean(y)
        sf.scan(lambda _, y_t: (None, sf.observe("y", dist.Normal(centre, 1e-4), y_t)), None, y)

    assert_allclose(sf.Posterior(model, {}, Y).forecast(KEY, PADDED)["y"][0, 4:], 4.5, atol=1e-3)


def test_an_exit_may_read_padding():
    def model(y, x):
        def step(_, row):
            sf.break_if(jnp.isnan(row[1]))
            return None, sf.observe("y", dist.Normal(row[1], 1e-4), row[0])

        sf.scan(step, None, (y, x))

    found = sf.Posterior(model, {}, Y, Y).forecast(KEY, PADDED, np.r_[Y, 2, nan])["y"][0]
    assert_allclose(found.filled(-1), [*Y, 2, -1], atol=1e-3)


def test_a_changed_covariate_rewrites_the_past():
    def model(y, x):
        sf.scan(lambda _, row: (None, sf.observe("y", dist.Normal(row[1]), row[0])), None, (y, x))

    with pytest.raises(ValueError, match=r"'y'.*entry \[2\].*rewrites the past"):
        sf.Posterior(model, {}, Y, Y).forecast(KEY, PADDED, np.r_[3, 5, 4.2, 6, 1, 1])


def test_a_gap_is_drawn_for_the_result_and_stays_a_gap_to_the_step():
    def model(y):
        def step(last, y_t):
            y_t = sf.observe("y", dist.Normal(last + 1, 1e-4), y_t)
            return jnp.where(jnp.isnan(y_t), last, y_t), None

        sf.scan(step, 0.0, y)

    y = np.array([1, nan, 2, nan])
    found = sf.Posterior(model, {}, y).forecast(KEY, np.r_[y, nan, nan])["y"][0]
    assert_allclose(found, [1, 2, 2, 3, 3, 4], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "law"),
    [
        (12.0, lambda x: dist.Poisson(jnp.exp(x))),
        (12.0, lambda x: dist.NegativeBinomial2(jnp.exp(x), 1e4)),
        (1e5, lambda x: dist.Normal(x, 0.5)),
    ],
    ids=["Poisson", "negative binomial", "normal"],
)
def test_rounding_of_large_values_is_no_change_of_the_past(start, law, optimised):
    def model(y):
        def step(level, y_t):
            level += 0.001 + 0.01 * sample("shock", dist.Normal())
            return level, sf.observe("y", law(level), y_t)

        sf.scan(step, start, y)

    shocks = np.random.default_rng(0).normal(size=200)
    y = np.round(law(start + (0.001 + 0.01 * shocks).cumsum()).mean)
    found = sf.Posterior(model, {"shock": np.tile(shocks, (200, 1))}, y).forecast(
        KEY, np.r_[y, nan]
    )
    assert_allclose(found["y"][:, -1].mean(), y[-1], rtol=0.01)


def test_a_short_condition_forecasts_and_a_longer_one_is_refused():
    def model(y, future=0):
        with handlers.condition(data={"y": y}):
            walk(None, len(y) + future)

    posterior = sf.Posterior(model, DRIFT, Y)
    assert_allclose(posterior.forecast(KEY, Y, 2)["y"].mean(0), [*Y, 7, 8], atol=1e-3)
    with pytest.raises(ValueError, match=r"'y'.*entry \[4\] holds a new value"):
        posterior.forecast(KEY, np.r_[Y, 9], 1)


def masked(y, is_there):
    rate = sample("rate", dist.HalfNormal(10))

    def step(_, row):
        with handlers.mask(mask=row[1]):
            return None, sample("y", dist.Poisson(rate), obs=row[0])

    sf.scan(step, None, (y, is_there))


@pytest.mark.slow
def test_padding_under_a_mask_is_no_data():
    y = np.array([9, 11, 0, 0])
    posterior = sf.Posterior(masked, {"rate": np.full(2000, 10.0)}, y, y > 0)
    for result in (
        posterior.log_likelihood(),
        posterior.replicate(KEY),
        posterior.replicate(KEY, one_step=True),
        posterior.forecast(KEY, y, y > 0),
    ):
        assert (result["y"].mask == (y == 0)).all()
    unmasked = posterior.forecast(KEY, np.where(y > 0, y, nan), np.ones(4, bool))["y"]
    assert_allclose(unmasked.mean(0), [9, 11, 10, 10], atol=0.3)
