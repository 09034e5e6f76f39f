"""What `sf.fit` refuses, and what its errors say."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from fit_models import COUNTS, WALK, counts, fit, mean_only
from numpyro import handlers, sample
from support.runs import refused

import scanflow as sf

ONES = np.ones(6)
HOLED = np.where(np.arange(6) == 4, np.nan, 0.5)


def regression(law, x, y, place):
    slope = sample("slope", dist.Normal())

    def step(_, row):
        shift = sample("z", dist.Bernoulli(0.5)) if place == "beside states" else 0
        return None, sample("y", law(slope + shift, row[0]), obs=row[1])

    step(None, (x, y)) if place == "outside" else sf.scan(step, None, (x, y))


each_place = pytest.mark.parametrize("place", ["outside", "in a loop", "beside states"])


@each_place
@pytest.mark.parametrize(
    "law",
    [
        lambda slope, x: dist.Normal(slope * x),
        lambda slope, x: dist.Bernoulli(logits=slope * x),
        lambda slope, x: dist.Bernoulli(0.1 * jax.nn.sigmoid(slope) + x),
    ],
    ids=["normal", "logits", "offset"],
)
@pytest.mark.slow_after(1)
def test_a_nan_covariate(law, place):
    with refused(r"site 'y' has a NaN density at entry \[4\].*NaN covariate"):
        fit(0, regression, law, HOLED, 0 * ONES, place)


@each_place
@pytest.mark.parametrize(
    ("family", "value"), [(dist.HalfNormal, -1), (dist.Poisson, 2.5), (dist.Poisson, -1)]
)
@pytest.mark.slow_after(1)
def test_data_outside_the_support(family, value, place):
    y = np.where(np.arange(6) == 2, value, 1)
    with refused(r"site 'y': the data at entry \[2\] are outside the support"):
        fit(0, regression, lambda slope, x: family(jnp.exp(slope * x)), ONES, y, place)


@pytest.mark.slow
def test_bad_data_behind_a_whitened_series():
    with refused(r"site 'y': the data at entry \[3\] are outside"):
        fit(0, counts, np.where(np.arange(30) == 3, -1, COUNTS))


def test_a_distribution_may_opt_out_of_validation():
    def model():
        sample("y", dist.Poisson(sample("rate", dist.Gamma(2, 1)), validate_args=False), obs=2.5)

    assert fit(0, model).summary()["rate"].mean == pytest.approx(4.5 / 2, abs=0.2)


def test_a_gradient_that_is_never_finite():
    def model():
        b = sample("b", dist.Normal().expand([3]))
        sample("y", dist.Normal(jnp.sqrt(jnp.abs(b * np.array([1, 0, 1])))), obs=1.0)

    with refused(r"gradient for site 'b' is not finite at entry \[1\]"):
        fit(0, model)


def test_data_that_no_hidden_state_explains():
    def model():
        sample("unused", dist.Normal())

        def step(z, y_t):
            z = sample("z", dist.Bernoulli(jnp.where(z, 1.0, 0.5)))
            numpyro.factor("seen", jnp.where(z == y_t, 0, -jnp.inf))
            numpyro.factor("kept", jnp.where((z == 0) & (y_t == 1), -jnp.inf, 0))
            return z, None

        sf.scan(step, 0, np.array([0, 2, 0]))

    with refused("found no start"):
        fit(0, model)


def test_a_count_that_cannot_be_summed_out():
    with refused("site 'n' is latent.*cannot be summed out.*Poisson"):
        fit(0, lambda: sample("y", dist.Normal(sample("n", dist.Poisson(3))), obs=1.0))


def test_a_summed_site_needs_its_plate():
    def model():
        z = sample("z", dist.Bernoulli(sample("p", dist.Uniform())).expand([6]))
        sample("y", dist.Normal(z), obs=ONES)

    with refused("plate.*'z'"):
        fit(0, model)


def test_no_latent():
    with refused("no latent"):
        fit(0, lambda: sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=1.0))


@pytest.mark.parametrize("reads_status", [False, True])
def test_a_while_loop_that_runs_out(reads_status):
    def model():
        x = sample("x", dist.LogNormal())
        out = sf.while_loop(
            lambda x: x < 50, lambda x: 2 * x, x, max_steps=6, with_status=reads_status
        )
        if reads_status:
            numpyro.deterministic("code", out[1].code)

    if reads_status:
        assert fit(0, model).diagnostics.converged
    else:
        with refused("max_steps"):
            fit(0, model)


def test_a_buffer_that_overflows():
    def model():
        x = sample("x", dist.Normal().expand([3]))
        empty = sf.Buffer.empty(2, 0.0)
        kept, _ = sf.scan(lambda b, v: (b.append(v, when=v > 0), None), empty, x)
        numpyro.deterministic("total", kept.data.sum())

    with refused("Buffer"):
        fit(0, model)


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"chains": 0}, "`chains`"),
        ({"chains": 2.0}, "`chains`"),
        ({"ess": -1}, "`ess`"),
        ({"max_draws": 15}, "`max_draws`"),
        ({"init": [1.0]}, "`init` must be a dict"),
        ({"init": {"mean": ONES}}, r"shape \(6,\) for site 'mean'"),
        ({"init": {"maen": 1.0}}, "'maen'.*no latent"),
        ({"init": {"y": 1.0}}, "'y'.*no latent"),
        ({"init": {"mean": np.nan}}, "site 'mean'.*support"),
    ],
)
def test_bad_options(options, culprit):
    with refused(culprit):
        fit(0, mean_only, WALK, **options)


def test_bad_calls():
    for key in mean_only, 0.5, jax.random.split(jax.random.key(0)):
        with refused("one JAX key or an integer"):
            fit(key, mean_only, WALK)
    with refused("then a model"):
        fit(0, WALK)
    with refused("outside jit"):
        jax.jit(lambda y: fit(0, mean_only, y))(WALK)
    with refused("condition handler"), handlers.condition(data={"mean": 1.0}):
        fit(0, mean_only, WALK)
