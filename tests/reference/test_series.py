"""Time series with known answers: three posteriordb posteriors, and the flow of the Nile."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.infer import NUTS, init_to_value
from numpyro.infer.util import potential_energy
from support.posteriors import assert_moments
from support.runs import assert_close, fit, simulate

import scanflow as sf

pytestmark = pytest.mark.usefixtures("float64")

RUNGE_KUTTA_STEPS = 40  # in a year


def garch(columns):
    mu = sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    alpha0 = sample("alpha0", dist.ImproperUniform(dist.constraints.positive, (), ()))
    # Together these two are uniform on the triangle of stationary processes.
    alpha1 = sample("alpha1", dist.Beta(1.0, 2.0))
    beta1 = sample("beta1", dist.Uniform(0.0, 1 - alpha1))

    def step(variance, y):
        sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, None

    sf.scan(step, 0.5**2, columns["y"])


def autoregression(columns, order=5):
    alpha = sample("alpha", dist.Normal(0.0, 10.0))
    beta = sample("beta", dist.Normal(0.0, 10.0).expand([order]).to_event(1))
    sigma = sample("sigma", dist.HalfCauchy(2.5))

    def step(lags, y):
        sample("y", dist.Normal(alpha + beta @ lags, sigma), obs=y)
        return jnp.append(y, lags[:-1]), None

    sf.scan(step, columns["y"][order - 1 :: -1], columns["y"][order:])


def lotka_volterra(columns):
    rates = dist.TruncatedNormal(np.array([1, 0.05] * 2), np.array([0.5, 0.05] * 2), low=0.0)
    theta = sample("theta", rates.to_event(1))
    sigma = sample("sigma", dist.LogNormal(-1.0).expand([2]).to_event(1))
    start = sample("z_init", dist.LogNormal(np.log(10)).expand([2]).to_event(1))

    def change(state):
        hare, lynx = state
        growth = jnp.stack([theta[0] - theta[1] * lynx, theta[3] * hare - theta[2]])
        return growth * state / RUNGE_KUTTA_STEPS

    def runge_kutta(state, _):
        first = change(state)
        second = change(state + first / 2)
        third = change(state + second / 2)
        return state + (first + 2 * second + 2 * third + change(state + third)) / 6, None

    def year(state, pelts):
        sample("y", dist.LogNormal(jnp.log(state), sigma).to_event(1), obs=pelts)
        return sf.scan(runge_kutta, state, length=RUNGE_KUTTA_STEPS)

    sf.scan(year, start, np.stack([columns["hare"], columns["lynx"]], 1))


each_posterior = pytest.mark.parametrize(
    ("name", "model"),
    [("pdb_garch11", garch), ("pdb_ark", autoregression), ("pdb_lynx_hare", lotka_volterra)],
)


def by_site(table):
    """`{"b[1]": x, "b[2]": y, "c": z}` becomes `{"b": [x, y], "c": z}`."""
    sites = {}
    for label, value in table.items():
        name = re.sub(r"\[\d+\]", "", label)
        sites[name] = np.array(value) if name == label else np.append(sites.get(name, []), value)
    return sites


@each_posterior
def test_log_likelihood_at_a_point(reference, name, model):
    columns, expected = reference(name)
    point = expected["point_check"]
    run = simulate(handlers.substitute(partial(model, columns), by_site(point["parameters"])))
    assert_close(run.log_probs["y"].sum(), point["log_likelihood"], 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), [("pdb_garch11", garch), ("pdb_ark", autoregression)])
def test_posterior(reference, optimised, name, model):
    columns, expected = reference(name)
    # NumPyro notices that one latent bounds another only when the bound is a JAX array.
    medians = jax.tree.map(jnp.asarray, by_site(expected["point_check"]["parameters"]))
    start = init_to_value(values=medians)
    kernel = NUTS(partial(model, columns), dense_mass=True, init_strategy=start)
    draws = fit(kernel, warmup=400).get_samples()
    means, sds, errors = (
        by_site({label: row[column] for label, row in expected["posterior"].items()})
        for column in ("mean", "sd", "mcse_mean")
    )
    assert set(draws) == set(means)
    for site, values in draws.items():
        assert_moments(values, means[site], sds[site], errors[site], site)


def nile(reference, case):
    """The local level model, and what the Kalman smoother gives for it."""
    columns, expected = reference("nile")
    smoother, flows = expected[case], columns["flow"].copy()
    if case.endswith("gaps"):
        flows[20:40] = flows[60:80] = np.nan
    variances = np.full(len(flows), expected["level_variance"])
    variances[0] = smoother["initial_variance"]

    def year(level, row):
        variance, flow = row
        level = sample("level", dist.Normal(level, jnp.sqrt(variance)))
        with handlers.mask(mask=~jnp.isnan(flow)):
            sample("flow", dist.Normal(level, expected["observation_variance"] ** 0.5), obs=flow)
        return level, None

    return partial(sf.scan, year, smoother["initial_mean"], (variances, flows)), smoother


@pytest.mark.parametrize("case", ["wide_start", "informative_start", "informative_start_with_gaps"])
def test_nile_potential_is_the_smoothers_gaussian(reference, case):
    model, smoother = nile(reference, case)

    def potential(levels):
        return potential_energy(model, (), {}, {"level": levels})

    mean = np.array(smoother["smoothed_mean"])
    value, gradient = jax.jit(jax.value_and_grad(potential))(mean)
    covariance = np.linalg.inv(jax.jit(jax.hessian(potential))(mean))
    assert_close(mean - covariance @ gradient, mean, 1e-8)
    assert_close(np.diag(covariance), smoother["smoothed_variance"], 1e-7)
    evidence = np.linalg.slogdet(2 * np.pi * covariance)[1] / 2 - value
    assert_close(evidence, smoother["log_likelihood"], 1e-8)


@pytest.mark.slow
def test_nile_posterior_with_gaps(reference, optimised):
    model, smoother = nile(reference, "informative_start_with_gaps")
    levels = fit(NUTS(model), warmup=500, draws=2000).get_samples()["level"]
    assert_moments(levels, smoother["smoothed_mean"], np.sqrt(smoother["smoothed_variance"]))
