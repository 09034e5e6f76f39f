"""`sf.fit` with its defaults, in float32, against the reference posteriors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import test_hidden_states as hidden
import test_series as series
import test_survival as survival
from numpyro import sample
from scipy import special, stats
from support.posteriors import assert_moments
from test_survival import rossi  # noqa: F401  (a fixture)

import scanflow as sf

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


def draws_of(model, **options):
    posterior = sf.fit(0, model, progress=False, **options)
    assert posterior.diagnostics.converged
    return posterior._contents.draws


def one_compartment(columns):
    k_a, k_m, v_m, sigma = (sample(x, dist.HalfCauchy()) for x in ("k_a", "K_m", "V_m", "sigma"))

    def slope(t, c):
        return 15 * k_a * jnp.exp(-k_a * t) - v_m / 2 * c / (k_m + c)

    def runge_kutta(c, t, h=0.1):
        first = slope(t, c)
        second = slope(t + h / 2, c + h / 2 * first)
        third = slope(t + h / 2, c + h / 2 * second)
        return c + h * (first + 2 * second + 2 * third + slope(t + h, c + h * third)) / 6, None

    def reading(c, row):
        c, _ = sf.scan(runge_kutta, c, row[0] - 0.5 + np.arange(5) / 10)
        sample("y", dist.LogNormal(jnp.log(c), sigma), obs=row[1])
        return c, None

    sf.scan(reading, 0.0, (columns["time"], columns["concentration"]))


POSTERIORDB = {
    "pdb_garch11": series.garch,
    "pdb_ark": series.autoregression,
    "pdb_lynx_hare": series.lotka_volterra,
    "pdb_one_comp_mm": one_compartment,
    **hidden.POSTERIORDB,
}


@pytest.mark.parametrize("name", POSTERIORDB)
def test_posteriordb(name, reference):
    """Each reference quantile has its share of the draws below it, within four standard errors."""
    columns, expected = reference(name)
    init = hidden.check_point(expected) if name == "pdb_bball_drive_1" else None
    draws = draws_of(partial(POSTERIORDB[name], columns), init=init)
    for column, share in ("q05", 0.05), ("q50", 0.5), ("q95", 0.95):
        points = series.by_site({label: x[column] for label, x in expected["posterior"].items()})
        for site, point in points.items():
            own = draws[site].reshape(len(draws[site]), -1)[:, : point.size]
            error = np.sqrt(share * (1 - share) / 400)
            np.testing.assert_allclose((own < point).mean(0), share, atol=4 * error, err_msg=site)


def test_the_nile(reference):
    """Both scales are unknown. The expected moments are from a dense Gaussian on a grid."""
    flows = reference("nile")[0]["flow"]

    def model():
        sd, noise = sample("sd", dist.HalfNormal(100)), sample("noise", dist.HalfNormal(300))

        def year(level, flow):
            level = sample("level", dist.Normal(level, sd))
            return level, sample("flow", dist.Normal(level, noise), obs=flow)

        sf.scan(year, 1100.0, flows)

    values, vectors = np.linalg.eigh(np.minimum.outer(*[np.arange(1.0, 101)] * 2))
    sd, noise = np.meshgrid(np.linspace(1, 150, 150), np.linspace(60, 190, 130))
    scales = np.sqrt(sd[..., None] ** 2 * values + noise[..., None] ** 2)
    density = stats.norm.logpdf((flows - 1100) @ vectors, 0, scales).sum(2)
    weights = special.softmax(density - (sd / 100) ** 2 / 2 - (noise / 300) ** 2 / 2)
    draws = draws_of(model)
    for name, grid in ("sd", sd), ("noise", noise):
        mean = (weights * grid).sum()
        assert_moments(draws[name], mean, np.sqrt((weights * (grid - mean) ** 2).sum()))


def importance_moments(log_density, draws):
    """The mean, the sd and the mean's error, with a proposal that is wider than `draws`."""
    proposal = stats.multivariate_t(draws.mean(0), 1.2 * np.cov(draws.T), df=10, seed=0)
    points = proposal.rvs(4000)
    weights = special.softmax(np.array(list(map(log_density, points))) - proposal.logpdf(points))
    sd = np.sqrt(weights @ (points - weights @ points) ** 2)
    assert (weights**2).sum() < 1 / 500
    return weights @ points, sd, sd * np.sqrt((weights**2).sum())


def test_rossi(rossi):  # noqa: F811
    (covariates, employed, arrested), _ = people, _ = rossi
    person, week = np.nonzero(np.isfinite(employed))
    design = np.c_[np.ones(len(week)), np.log(week + 1), employed[person, week], covariates[person]]
    signs = 2 * arrested[person, week] - 1

    def model():
        theta = sample("theta", dist.Normal(0, 10).expand([10]).to_event(1))
        survival.person_by_person(people, theta, link="logit")

    def log_density(theta):
        return special.log_expit(signs * (design @ theta)).sum() - theta @ theta / 200

    draws = draws_of(model)["theta"]
    assert_moments(draws, *importance_moments(log_density, draws))


def test_the_dipper(reference):
    columns, fits = reference("dipper")

    def model():
        hidden.capture_recapture(columns, *(sample(x, dist.Uniform()) for x in ("phi", "p")))

    for name, draws in draws_of(model).items():
        expected = fits["constant_uniform_prior_posterior"][name]
        assert_moments(draws, expected["mean"], expected["sd"])


def test_the_earthquakes(reference):
    counts = reference("earthquakes")[0]["count"].astype(int)

    def model():
        x = sample(
            "x", dist.Normal(np.array([2.7, 3.3, 0, 0]), np.array([0.2, 0.2, 2, 2])).to_event(1)
        )
        stay = jax.nn.sigmoid(x[2:])

        def year(chance, count):
            high = sample("high", dist.Bernoulli(chance))
            sample("count", dist.Poisson(jnp.exp(x[high])), obs=count)
            return jnp.where(high, stay[1], 1 - stay[0]), None

        sf.scan(year, 0.5, counts)

    def log_density(x):
        (low, high), total, chances = special.expit(x[2:]), 0.0, np.array([0.5, 0.5])
        for terms in stats.poisson.pmf(counts[:, None], np.exp(x[:2])):
            total += np.log(evidence := chances @ terms)
            chances = chances * terms / evidence @ [[low, 1 - low], [1 - high, high]]
        return total + stats.norm.logpdf(x, [2.7, 3.3, 0, 0], [0.2, 0.2, 2, 2]).sum()

    draws = draws_of(model)["x"]
    assert_moments(draws, *importance_moments(log_density, draws))
