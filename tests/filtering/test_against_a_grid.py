"""The filter, the one-step draws and the past terms of scalar series, against a grid filter."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers, sample
from scipy import stats
from support.compilations import counting
from support.grid_filter import assert_terms, held_at, scalar_filter

import scanflow as sf

KEY = jax.random.key(0)


class Law(NamedTuple):
    """Each distribution for NumPyro, and then for SciPy."""

    grid: np.ndarray
    start: float
    moves: tuple
    emits: tuple

    def model(self, y):
        shift = sample("shift", dist.Normal())

        def step(x, y_t):
            x = sample("x", self.moves[0](x + shift))
            sf.observe("y", self.emits[0](x), y_t)
            return x, None

        sf.scan(step, self.start, y)

    def simulate(self, length, seed=0):
        random, x, y = np.random.default_rng(seed), self.start, []
        for _ in range(length):
            x = self.moves[1](x).rvs(random_state=random)
            y.append(self.emits[1](x).rvs(random_state=random))
        return np.array(y, "float32")

    def oracle(self, y):
        return scalar_filter(self.grid, self.start, self.moves[1], self.emits[1], y)

    def posterior(self, y, draws=1):
        return held_at(self.model, {"shift": 0.0}, y, draws=draws, x=y.shape)


def walk(scale):
    return partial(dist.Normal, scale=scale), partial(stats.norm, scale=scale)


def growth(x):
    return 0.5 * x + 4 * x / (1 + x**2)


POISSON = lambda x: dist.Poisson(jnp.exp(x)), lambda x: stats.poisson(np.exp(x))  # noqa: E731
LAWS = {
    "Poisson": Law(np.linspace(-1, 6, 700), 2.5, walk(0.15), POISSON),
    "Student t noise": Law(
        np.linspace(-8, 8, 900),
        0.0,
        walk(0.3),
        (lambda x: dist.StudentT(3, x, 0.4), lambda x: stats.t(3, x, 0.4)),
    ),
    "nonlinear, with two modes": Law(
        np.linspace(-10, 10, 900),
        0.1,
        (lambda x: dist.Normal(growth(x)), lambda x: stats.norm(growth(x))),
        (lambda x: dist.Normal(x**2 / 4, 0.7), lambda x: stats.norm(x**2 / 4, 0.7)),
    ),
    "volatility": Law(
        np.linspace(-7, 7, 600),
        0.0,
        (lambda x: dist.Normal(0.9 * x, 0.4), lambda x: stats.norm(0.9 * x, 0.4)),
        (lambda x: dist.Normal(0, jnp.exp(x / 2)), lambda x: stats.norm(0, np.exp(x / 2))),
    ),
    "Student t shocks": Law(
        np.linspace(-25, 25, 2000),
        0.0,
        (lambda x: dist.StudentT(3, x, 0.2), lambda x: stats.t(3, x, 0.2)),
        walk(0.5),
    ),
    "Laplace shocks": Law(
        np.linspace(-2, 7, 1200),
        2.5,
        (lambda x: dist.Laplace(x, 0.1), lambda x: stats.laplace(x, 0.1)),
        POISSON,
    ),
    "a Gamma state": Law(
        np.linspace(0.02, 60, 1500),
        10.0,
        (
            lambda x: dist.Gamma(20, 20 / (2 + 0.8 * x)),
            lambda x: stats.gamma(20, scale=(2 + 0.8 * x) / 20),
        ),
        (dist.Poisson, stats.poisson),
    ),
    "sharp counts": Law(np.linspace(7, 12, 2500), 9.5, walk(0.2), POISSON),
    "sharp Student t noise": Law(
        np.linspace(-4, 4, 3000),
        0.0,
        (lambda x: dist.Normal(0.5 * x, 0.6), lambda x: stats.norm(0.5 * x, 0.6)),
        (lambda x: dist.StudentT(4, x, 0.01), lambda x: stats.t(4, x, 0.01)),
    ),
}
COUNTS = LAWS["Poisson"]


def with_gaps(law):
    y = law.simulate(30)
    y[[4, 17, 18]] = np.nan
    return y


@pytest.mark.every_case
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", LAWS)
def test_past_terms(name):
    y = with_gaps(law := LAWS[name])
    found = law.posterior(y).log_likelihood()["y"][0]
    assert_array_equal(found.mask, np.isnan(y))
    assert_terms(found, law.oracle(y).terms)


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.parametrize("name", list(LAWS)[:3])
def test_filtered_moments_and_one_step_draws(name):
    y = with_gaps(law := LAWS[name])
    truth = law.oracle(y)
    mean, variance = truth.moments(law.grid)
    found = sf.filter(law.model, {"shift": 0.0}, y)["x"]
    assert_allclose((found.mean - mean) / np.sqrt(variance), 0, atol=0.1)
    assert_allclose(found.variance, variance, rtol=0.1)

    draws = law.posterior(y, 1500).replicate(KEY, one_step=True)["y"]
    assert_array_equal(draws.mask[0], np.isnan(y))
    levels = (truth.predicted * law.emits[1](law.grid).cdf(y[:, None])).sum(1)
    assert_allclose((draws.data <= y).mean(0)[y == y], levels[y == y], atol=0.06)


@pytest.mark.slow
def test_an_outlier_is_scored_in_the_tail_and_an_impossible_one_is_named():
    y = COUNTS.simulate(20)
    y[12] = 5 * y[11]
    expected = COUNTS.oracle(y).terms
    assert expected[12] < -20
    assert_terms(COUNTS.posterior(y).log_likelihood()["y"][0], expected)
    y[12] = 1e6
    with pytest.raises(ValueError, match=r"'y'.*degenerated at the step of entry \[12\]"):
        COUNTS.posterior(y).log_likelihood()
    with pytest.warns(UserWarning, match="leaves the log-likelihood out"):
        assert "x" in COUNTS.posterior(y).to_arviz(KEY)["posterior"]


def test_a_draw_has_its_own_terms_whatever_its_path_and_company_and_compiles_once():
    y, shifts = COUNTS.simulate(20), np.array([0.01, -0.02, 0.01], "float32")
    paths = np.random.default_rng(0).normal(size=(3, 20)).astype("float32")
    terms = sf.Posterior(COUNTS.model, {"shift": shifts, "x": paths}, y).log_likelihood()["y"]
    assert_array_equal(terms[0], terms[2])
    with counting() as compiled:
        alone = sf.Posterior(COUNTS.model, {"shift": shifts[1:2], "x": paths[:1]}, y)
        assert_array_equal(alone.log_likelihood()["y"][0], terms[1])
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize("length", [200, 201])
def test_either_side_of_the_length_that_halves_the_particles(length, float64):
    law = LAWS["volatility"]
    y = law.simulate(length)
    assert_terms(law.posterior(y).log_likelihood()["y"][0], law.oracle(y).terms)


@pytest.mark.slow
def test_filter_maps_over_draws_and_cannot_raise_there():
    y = COUNTS.simulate(10)
    each = jax.jit(jax.vmap(lambda x: sf.filter(COUNTS.model, {"shift": x}, y)["x"].mean))
    with pytest.warns(UserWarning, match="degenerated"):
        found = np.asarray(each(jnp.array([0.0, 5.0])))
    assert_allclose(found[0], COUNTS.oracle(y).moments(COUNTS.grid)[0], atol=0.02)
    assert np.isnan(found[1]).all()


@pytest.mark.parametrize("flaw", ["flat", "scaled"])
def test_a_series_without_a_prior_to_draw_from_is_refused(flaw):
    def model(y):
        def step(x, y_t):
            with handlers.mask(mask=False) if flaw == "flat" else handlers.scale(scale=2.0):
                x = sample("x", dist.Gamma(2, 2 / x))
            return x, sample("y", dist.Poisson(x), obs=y_t)

        sf.scan(step, 1.0, y)

    with pytest.raises(ValueError, match="'x' must be integrated over.*proper"):
        held_at(model, {}, np.ones(3), x=(3,)).log_likelihood()


def test_a_bar_appears_only_for_work_that_takes_long(capsys, monkeypatch):
    posterior = COUNTS.posterior(COUNTS.simulate(20), draws=200)
    for patience in (1e9, 0):
        monkeypatch.setattr("scanflow._progress.PATIENCE", patience)
        posterior.log_likelihood()
        assert ("log_likelihood: 100%" in capsys.readouterr().err) == (not patience)
