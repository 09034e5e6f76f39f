"""What concrete data get wrong is named while the model is traced, without a run outside `jit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from numpyro.infer.util import log_density, potential_energy
from scipy import stats

import scanflow as sf

Y, nan = np.array([1.0, 2, np.nan, 4, 3]), np.nan
each_density = pytest.mark.parametrize(
    "density", [lambda *a: log_density(*a)[0], potential_energy], ids=["density", "potential"]
)


def compiled(model, *args, density=lambda *a: log_density(*a)[0], **values):
    return jax.jit(partial(density, model, args, {}))(values)


def autoregression(y, carried=lambda y, mean, phi: y, stop=lambda t, phi: False):
    phi = sample("phi", dist.Normal())

    def step(last, row):
        sf.break_if(stop(row[0], phi))
        return carried(sf.observe("y", dist.Normal(phi * last), row[1]), phi * last, phi), None

    sf.scan(step, 0.0, (np.arange(len(y)), y))


@each_density
@pytest.mark.parametrize(
    ("model", "entry"),
    [
        (partial(autoregression, Y), r"\[3\]"),
        (partial(autoregression, jnp.asarray(Y)), r"\[3\]"),
        (partial(autoregression, Y, stop=lambda t, phi: t >= 4), r"\[3\]"),
    ],
)
def test_a_gap_that_reaches_a_density_is_named(model, entry, density):
    with pytest.raises(ValueError, match=f"site 'y' at entry {entry}.*impute=True"):
        compiled(model, density=density, phi=0.5)


def test_a_nan_covariate_in_a_map_is_named():
    def model(x):
        slope = sample("slope", dist.Normal())
        step = lambda _, x_t: (None, sf.observe("y", dist.Normal(slope * x_t), 1.0))  # noqa: E731
        sf.map(lambda row: sf.scan(step, None, row), x)

    with pytest.raises(ValueError, match=r"site 'y' at entry \[1, 2\]"):
        compiled(model, np.stack([np.ones(5), Y]), slope=0.5)


@pytest.mark.parametrize(
    ("options", "phi", "means"),
    [
        (
            {"carried": lambda y, mean, phi: jnp.where(jnp.isnan(y), mean, y)},
            0.5,
            [0, 0.5, nan, 0.5, 2],
        ),
        ({"stop": lambda t, phi: t >= 3}, 0.5, [0, 0.5, nan, nan, nan]),
        # At other values of `phi` these would reach the gap, which is no reason to refuse them.
        ({"stop": lambda t, phi: t * phi >= 3}, 1.0, [0, 1, nan, nan, nan]),
        ({"carried": lambda y, mean, phi: jnp.where(phi > 0, y, 1)}, -1.0, [0, -1, nan, -1, -1]),
        (
            {"carried": lambda y, mean, phi: jnp.where(phi > 0, y, jnp.nan_to_num(y))},
            -1.0,
            [0, -1, nan, 0, -4],
        ),
    ],
)
def test_a_gap_that_reaches_none_is_no_error(options, phi, means):
    expected = np.nansum(stats.norm.logpdf(Y, means)) + stats.norm.logpdf(phi)
    assert_allclose(compiled(partial(autoregression, Y, **options), phi=phi), expected, rtol=1e-5)


def test_no_callback_is_run_on_values_that_the_model_never_has():
    seen = []

    def model():
        mean = sample("x", dist.Normal())
        noted = lambda x: jax.pure_callback(lambda x: seen.append(x) or x, jnp.zeros(()), x)  # noqa: E731
        sf.scan(lambda _, y: (None, sf.observe("y", dist.Normal(noted(mean)), y)), None, Y)

    assert np.isfinite(compiled(model, x=2.0)) and set(map(float, seen)) == {2.0}


def ragged(through, lengths):
    def series(length):
        def step(x, t):
            sf.break_if(t >= length)
            return sample("x", dist.Laplace(x), infer={"accelerate": "pack"}), None

        sf.scan(step, np.zeros(np.shape(length), "float32"), np.arange(4))

    if through == "map":
        sf.map(series, lengths)
    else:
        with plate("subjects", 2):
            series(lengths)


@pytest.mark.parametrize("through", ["plate", "map"])
def test_other_live_entries_are_named(through):
    fast, values = sf.accelerate(ragged, through, np.array([1, 3])), {"x_packed": np.zeros(4)}
    with pytest.raises(ValueError, match="'x'.*other entries are live"):
        compiled(fast, through, np.array([3, 1]), **values)
    assert_allclose(compiled(fast, through, np.array([1, 3]), **values), 4 * np.log(0.5), 1e-6)
