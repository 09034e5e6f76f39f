"""New coordinates leave the posterior as it was. Jacobians come from autodiff, laws from grids."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from numpyro import handlers, infer, plate, sample
from numpyro.diagnostics import effective_sample_size
from numpyro.infer.util import initialize_model, log_density, potential_energy
from scipy import stats
from support.jacobians import assert_same_posterior
from support.runs import fit

import scanflow as sf

pytestmark = pytest.mark.slow_after(1)

KEY = jax.random.key(0)
COUNTS = np.array([[3, 1], [5, np.nan], [np.nan, 0], [9, 2], [4, np.nan]])
LIVE = np.arange(5)[:, None] < [5, 4]


def counts(move, y=COUNTS[:, 0], init=0.0, read=lambda x: x, **options):
    scale = sample("scale", dist.LogNormal(-1.0, 0.5))

    def step(state, y_t):
        state = move(state, scale)
        sf.observe("y", dist.Poisson(jnp.exp(read(state) + 1)), y_t)
        return state, None

    sf.scan(step, init, y, **options)


def centred(state, scale):
    return sample("x", dist.Normal(0.9 * state, scale))


def noncentred(state, scale):
    return 0.9 * state + scale * sample("x", dist.Normal())


def nonlinear(state, scale):
    return sample("x", dist.Normal(jnp.sin(state), scale * (1 + jnp.tanh(state) ** 2)))


def trend(state, scale):
    slope = sample("slope", dist.Normal(state[1], 0.2))
    return sample("x", dist.Normal(state[0] + slope, scale)), slope


def joint(state, scale):
    return sample(
        "x", dist.MultivariateNormal(state[::-1], scale * jnp.array([[1, 0.5], [0.5, 2]]))
    )


def ragged(through, law=dist.Normal, y=COUNTS, live=LIVE):
    scale = sample("scale", dist.LogNormal(-1.0, 0.5))

    def step(state, row):
        sf.break_if(~row[1])
        state = sample("x", law(state, scale))
        sf.observe("y", dist.Poisson(jnp.exp(jnp.tanh(state))), row[0])
        return state, None

    if through == "map":
        sf.map(lambda rows: sf.scan(step, 0.0, rows), (y.T, live.T))
    else:
        with plate("subjects", 2):
            sf.scan(step, jnp.zeros(2), (y, live))


def demanding(method, model):
    return handlers.infer_config(
        model, lambda site: {"accelerate": method} if site["name"] in ("x", "slope") else {}
    )


MODELS = {
    "centred": ("whiten", partial(counts, centred)),
    "noncentred in reverse": ("whiten", partial(counts, noncentred, reverse=True)),
    "ragged by map": ("whiten", partial(ragged, "map")),
    "packed, with a moving support": (
        "pack",
        partial(ragged, "plate", lambda x, s: dist.Uniform(x - s, x + 1)),
    ),
    "nonlinear": ("whiten", partial(counts, nonlinear)),
    "two sites": ("whiten", partial(counts, trend, init=(0.0, 0.0), read=lambda x: x[0])),
    "multivariate": ("whiten", partial(counts, joint, init=np.zeros(2), read=jnp.sum)),
    "ragged by plate": ("whiten", partial(ragged, "plate")),
    "packed by map": ("pack", partial(ragged, "map", lambda x, s: dist.LogNormal(jnp.tanh(x), s))),
}


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.parametrize("case", MODELS)
def test_the_density_is_the_models_times_the_jacobian(case, float64):
    method, model = MODELS[case]
    assert_same_posterior(model, sf.accelerate(demanding(method, model)))


@pytest.mark.slow
@pytest.mark.parametrize("move", [centred, noncentred])
def test_the_coordinates_are_nearly_standard_normal_where_the_anchor_was_found(move, float64):
    """Any anchor gives the right density. Only one near the mode gives these coordinates."""
    y = np.array([30, 55, np.nan, 90, 40, 12, 25, 70])
    fast = sf.accelerate(demanding("whiten", partial(counts, move, y)))

    def energy(z):
        return -log_density(fast, (), {}, {"scale": 0.9, "x_white": z})[0]

    slope, curvature = jax.jit(lambda z: (jax.grad(energy)(z), jax.hessian(energy)(z)))(np.zeros(8))
    assert_allclose(slope, 0, atol=0.1)
    assert_allclose(curvature, np.eye(8), atol=0.1)


def grid_filter(y, scale, grid=np.linspace(-4, 4, 321)):  # noqa: B008
    """The likelihood of `counts(centred)`, and the mean of its last state."""
    moves = stats.norm.pdf(grid, 0.9 * grid[:, None], scale) * (grid[1] - grid[0])
    weights = 1.0 * (np.abs(grid) < 1e-9)
    for count in y:
        weights = (
            weights @ moves * (1 if np.isnan(count) else stats.poisson.pmf(count, np.exp(grid + 1)))
        )
    return weights.sum(), np.average(grid, weights=weights)


@pytest.mark.slow
def test_nuts_finds_the_posterior_of_a_grid_filter(optimised):
    model = partial(counts, centred)
    fast = sf.accelerate(model)
    mcmc = fit(infer.NUTS(fast), draws=4000)
    draws = mcmc.get_samples()
    assert {name: x.shape[1:] for name, x in draws.items()} == {
        "scale": (),
        "x": (5,),
        "x_white": (5,),
    }
    scales = np.exp(np.linspace(-3.2, 1, 60))
    likelihoods, means = np.transpose([grid_filter(COUNTS[:, 0], scale) for scale in scales])
    weights = likelihoods * stats.norm.pdf(np.log(scales), -1, 0.5)
    assert_allclose(draws["scale"].mean(), np.average(scales, weights=weights), atol=0.015)
    assert_allclose(draws["x"][:, -1].mean(), np.average(means, weights=weights), atol=0.025)

    # Predictive masks every site, and passes the coordinates alone; neither may change the map.
    coordinates = {name: draws[name][:9] for name in ("scale", "x_white")}
    assert_allclose(infer.Predictive(fast, coordinates)(KEY)["x"], draws["x"][:9], atol=1e-4)
    with pytest.raises(ValueError, match="lack the latent 'x'.*`Predictive` turns them"):
        sf.Posterior(fast, coordinates)
    completed = coordinates | infer.Predictive(fast, coordinates, return_sites=["x"])(KEY)
    forecast = sf.Posterior(fast, completed).forecast(KEY, np.r_[COUNTS[:, 0], np.nan])
    assert_allclose(forecast["x"][:, :5], draws["x"][:9], atol=1e-4)
    with pytest.raises(ValueError, match="'x' cannot be recovered.*sf.Posterior"):
        infer.Predictive(fast, coordinates)(KEY, None, length=5)
    assert infer.Predictive(fast, draws)(KEY, None, length=7)["y"].shape == (4000, 7)

    energy = jax.jit(jax.value_and_grad(partial(potential_energy, fast, (), {})))
    for log_scale in -38.0, 2.0:
        found = energy({"scale": log_scale, "x_white": jnp.full(5, 2.0)})
        assert np.isfinite(ravel_pytree(found)[0]).all()


def test_only_live_entries_have_coordinates_and_other_gaps_are_refused():
    model = partial(ragged, "plate", dist.Laplace)
    fast = sf.accelerate(demanding("pack", model))
    assert initialize_model(KEY, fast).param_info.z["x_packed"].shape == (9,)
    with pytest.raises(ValueError, match="'x' has one coordinate for each entry"):
        initialize_model(KEY, fast, model_kwargs={"live": np.ones((5, 2), bool)})
    point = {"scale": 1.0, "x_packed": jnp.zeros(9)}
    assert np.isnan(
        jax.jit(lambda live: log_density(fast, (), {"live": live}, point)[0])(LIVE | True)
    )


def test_imputed_entries_are_packed():
    def model():
        sf.scan(
            lambda last, y: (sf.observe("y", dist.Laplace(last), y, impute=True), None),
            0.0,
            COUNTS[:, 1],
        )

    found = log_density(sf.accelerate(model), (), {}, {"y_imputed_packed": jnp.array([0.5, 3.0])})[
        0
    ]
    assert_allclose(found, stats.laplace.logpdf(np.diff([0, 1, 0.5, 0, 2, 3])).sum(), rtol=1e-5)


def test_no_anchor_leaves_the_site_alone():
    fast = sf.accelerate(partial(counts, centred, read=lambda x: x + np.nan))
    assert "no anchor was found" in fast.verdicts["x"] and fast.verdicts["x"].startswith(
        "left alone"
    )


def gradients_for_an_effective_sample(model, *names):
    mcmc = fit(infer.NUTS(model), warmup=500, extra_fields=["num_steps"])
    least = min(effective_sample_size(mcmc.get_samples()[name][None]).min() for name in names)
    return mcmc.get_extra_fields()["num_steps"].sum() / least


def simulated(level, persistence, scale, length=300):
    rng, x = np.random.default_rng(0), [0.0]
    for _ in range(length):
        x.append(persistence * x[-1] + scale * rng.normal())
    y = rng.poisson(level * np.exp(x[1:]))

    def model():
        mean, sd = sample("mean", dist.Normal(0, 10)), sample("sd", dist.HalfNormal(1))

        def step(x, y_t):
            x = sample("x", dist.Normal(mean + persistence * (x - mean), sd))
            sample("y", dist.Poisson(jnp.exp(x)), obs=y_t)
            return x, None

        sf.scan(step, mean, y)

    return model


@pytest.mark.slow
def test_a_series_that_the_data_pin_down_is_left_centred():
    assert "mixes well as written" in sf.accelerate(simulated(1000, 0.8, 0.15)).verdicts["x"]


@pytest.mark.slow
@pytest.mark.parametrize(("level", "scale"), [(5, 0.05), (1000, 0.02)])
def test_a_random_walk_takes_few_gradients_for_an_effective_sample(level, scale, optimised):
    fast = sf.accelerate(simulated(level, 1.0, scale))
    assert gradients_for_an_effective_sample(fast, "mean", "sd") < 30


@pytest.mark.slow
def test_the_smoothed_volatility_of_the_sp500(reference, optimised):
    columns, expected = reference("sp500")
    mean, persistence, sd = (expected["mle"][name] for name in ("mu", "phi", "sigma"))

    def model():
        def step(h, row):
            scale = jnp.where(row[0] == 1, sd / (1 - persistence**2) ** 0.5, sd)
            h = sample("h", dist.Normal(mean + persistence * (h - mean), scale))
            sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=row[1])
            return h, None

        sf.scan(step, mean, (columns["t"], columns["percent_return"]))

    draws = fit(infer.NUTS(sf.accelerate(model)), draws=2000).get_samples()["h"]
    errors = np.array(expected["smoothed_h_sd"]) / np.sqrt(1000)
    assert (np.abs(draws.mean(0) - np.array(expected["smoothed_h_mean"])) < 5 * errors).all()
    assert_allclose(draws.std(0), expected["smoothed_h_sd"], rtol=0.15)


@pytest.mark.slow
def test_an_epidemic_whose_state_starts_far_from_zero_takes_few_gradients(optimised):
    def epidemic(cases):
        def step(state, y):
            log_rate = sample("log_rate", dist.Normal(state[2], 0.2))
            new = -state[0] * jnp.expm1(-jnp.exp(log_rate) * state[1] / 763)
            sample("y", dist.Poisson(state[1] / 2 + new), obs=y)
            return (state[0] - new, state[1] / 2 + new, log_rate), None

        sf.scan(step, (762.0, 1.0, 0.5), cases)

    model = partial(epidemic, np.array([3, 8, 26, 76, 225]))
    whitened = gradients_for_an_effective_sample(sf.accelerate(model), "log_rate")
    assert whitened < 15 and 2 * whitened < gradients_for_an_effective_sample(model, "log_rate")


def test_a_packed_site_that_other_arguments_scale_is_refused():
    def model(scale):
        def step(_, y):
            sf.break_if(y < 0)
            with numpyro.handlers.scale(scale=scale) if scale else contextlib.nullcontext():
                sample("rate", dist.Gamma(2.0))
            return None, None

        sf.scan(step, None, np.array([1, 1, -1]))

    with pytest.raises(ValueError, match="'rate' cannot be recovered.*it is scaled"):
        log_density(sf.accelerate(model, None), (2.0,), {}, {"rate_packed": jnp.zeros(2)})
