"""pandas, masked arrays and 64-bit data give the result of clean arrays, or a named error."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from numpyro.infer.util import initialize_model, log_density
from scipy import stats

import scanflow as sf

GAPPY = {
    "masked floats": np.ma.masked_equal([1.0, -9, 0], -9),
    "masked integers": np.ma.masked_equal([1, -9, 0], -9),
    "masked booleans": np.ma.array([True, True, False], mask=[0, 1, 0]),
    "Float64": pd.Series([1, None, 0], dtype="Float64"),
    "Int64": pd.Series([1, None, 0], dtype="Int64"),
    "boolean": pd.Series([True, None, False], dtype="boolean"),
    "extension array": pd.array([1, None, 0]),
    "objects": pd.Series([1, pd.NA, 0], dtype=object),
    "categorical": pd.Series([1, None, 0], dtype="category"),
    "other labels": pd.Series([1, nan, 0], index=[7, 0, 1]),
}
LAW = dist.Bernoulli(0.3)
WAYS = {
    "alone": lambda y: sf.observe("y", LAW, y),
    "scan": lambda y: sf.scan(lambda _, y_t: (None, sf.observe("y", LAW, y_t)), None, y),
    "map": lambda y: sf.map(lambda row: sf.observe("y", LAW, row["y"]), {"y": y}),
    "cond": lambda y: sf.cond(jnp.array(True), lambda y: sf.observe("y", LAW, y), lambda _: 0, y),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("y", GAPPY.values(), ids=GAPPY)
def test_every_kind_of_gap(y, way):
    assert_allclose(log_density(way, (y,), {}, {})[0], np.log(0.3 * 0.7), rtol=1e-5)


@pytest.mark.parametrize("convert", [lambda x: x, pd.DataFrame.convert_dtypes])
def test_a_frame_of_floats_and_dummies(convert):
    frame = convert(pd.get_dummies(pd.DataFrame({"dose": [1.5, 2.0], "arm": ["a", "b"]})))
    assert sf.scan(lambda total, row: (total + row, None), 0, frame)[0].tolist() == [3.5, 1, 1]


@pytest.mark.parametrize(
    "xs",
    [
        pd.DataFrame({"dose": [1.5, 2.0], "arm": ["a", "b"]}),
        pd.Series(pd.date_range("2020-01-01", periods=2)),
        pd.Series(pd.date_range("2020-01-01", periods=2, tz="UTC")),
        pd.Series(pd.to_timedelta([1, 2], "D")),
        pd.Series(["a", "b"], dtype="category"),
    ],
    ids=["text", "dates", "dates with a zone", "durations", "labels"],
)
def test_what_is_no_number_is_named(xs):
    with pytest.raises(TypeError, match="xs.*astype"):
        sf.scan(lambda _, x: (None, x), None, xs)


def steps_of(stamps):
    return sf.scan(lambda last, t: (t, t - last), stamps[0], stamps)[1]


TOO_WIDE = {
    "milliseconds": 1_700_000_000_000 + 1000 * np.arange(4),
    "just above": 2**31 - 3 + np.arange(4),
    "just below": -(2**31) - 1 + np.arange(4),
    "unsigned": np.arange(4, dtype="u8") + 2**32,
    "seconds": 1.7e9 + 10 * np.arange(4.0),
    "hours": 1.7e9 + 3600 * np.arange(12.0),
    "Julian days": 2460000.5 + np.arange(4) / 24,
    "beyond the range": np.array([1, 1e39, 2, 3]),
}


@pytest.mark.parametrize("stamps", TOO_WIDE.values(), ids=TOO_WIDE)
def test_data_that_32_bits_cannot_hold_are_refused(stamps):
    for use in steps_of, lambda x: sf.map(jnp.negative, x), lambda x: sf.observe("y", LAW, x):
        with pytest.raises(ValueError, match="narrow.*Subtract an origin"):
            use(stamps)


@pytest.mark.parametrize("stamps", TOO_WIDE.values(), ids=TOO_WIDE)
def test_they_are_accepted_in_64_bits(stamps, float64):
    assert_allclose(steps_of(stamps)[1:], np.diff(stamps))


@pytest.mark.parametrize(
    "values",
    [
        2**31 - 4 + np.arange(4),
        2000 + np.arange(24) / 12,
        1e6 + 3 * np.random.default_rng(0).normal(size=200).cumsum(),
        1 - 0.5 ** np.arange(50),
        np.full(5, 1.7e9 + 1),
    ],
    ids=["largest integers", "months", "high level", "levelling off", "constant"],
)
def test_data_that_merely_round_are_accepted(values):
    assert_allclose(sf.map(lambda x: x, values), values, rtol=1e-7)


def regression(y, x):
    slope = sample("slope", dist.Normal())
    sf.scan(
        lambda _, row: (None, sample("y", dist.Normal(slope * row[1]), obs=row[0])), None, (y, x)
    )


@pytest.mark.parametrize("name", ["masked floats", "Float64"])
@pytest.mark.parametrize("place", [0, 1], ids=["observation", "covariate"])
def test_a_gap_that_reaches_a_density_is_named(name, place):
    data = (GAPPY[name], np.ones(3))[:: 1 - 2 * place]
    with pytest.raises(ValueError, match=rf"xs\[{place}\].*'y' at entry \[1\].*sf.observe"):
        initialize_model(jax.random.key(0), regression, model_args=data)


def test_a_nan_that_the_parameters_make_is_no_fault_of_the_data():
    def model(y):
        x = sample("x", dist.Normal())
        sf.scan(lambda _, y_t: (None, sf.observe("y", dist.Normal(jnp.log(x)), y_t)), None, y)

    assert np.isnan(log_density(model, (np.array([1, nan]),), {}, {"x": -1.0})[0])


def test_a_masked_array_that_a_handler_gives_keeps_its_mask():
    def model():
        sf.scan(lambda _, __: (None, sample("y", dist.Normal())), None, length=3)

    with pytest.raises(ValueError, match=r"'y' at entry \[1\]"):
        log_density(handlers.condition(model, {"y": GAPPY["masked floats"]}), (), {}, {})
    whole = handlers.condition(model, {"y": np.ma.array([1.0, 2, 3])})
    assert_allclose(
        log_density(whole, (), {}, {})[0], stats.norm.logpdf([1, 2, 3]).sum(), rtol=1e-5
    )
