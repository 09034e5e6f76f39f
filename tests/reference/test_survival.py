"""Published survival data: Rossi's recidivism study, and customer retention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer import NUTS, init_to_feasible
from numpyro.infer.util import log_density
from support.runs import assert_close, each_strategy, fit, simulate

import scanflow as sf

pytestmark = pytest.mark.usefixtures("float64")

WEEKS = np.arange(1, 53)
COVARIATES = ["fin", "age", "black", "wexp", "married", "paro", "prio"]
COEFFICIENTS = ["intercept", "log_week", "employed", *COVARIATES]
LINKS = {
    "logit": dist.BernoulliLogits,
    "cloglog": lambda predictor: dist.Bernoulli(-jnp.expm1(-jnp.exp(predictor))),
}


def log_likelihood_of(model):
    return lambda theta: log_density(model, (theta,), {}, {})[0]


def assert_is_the_maximum(model, estimate, log_likelihood, standard_errors):
    objective = log_likelihood_of(model)
    value, gradient = jax.jit(jax.value_and_grad(objective))(estimate)
    covariance = np.linalg.inv(-jax.jit(jax.hessian(objective))(estimate))
    assert_close(value, log_likelihood, 1e-9)
    assert_close(gradient * np.asarray(standard_errors), np.zeros(len(estimate)), 1e-4)
    np.testing.assert_allclose(np.sqrt(np.diag(covariance)), standard_errors, rtol=1e-4)


def weeks_until_arrest(theta, covariates, employed, arrested, link, **options):
    """Serves one person, or all at once when the last axis of each series is people."""

    def week(_, row):
        number, is_employed, is_arrested = row
        predictor = theta[0] + theta[1] * jnp.log(number) + theta[2] * is_employed
        hazard = LINKS[link](predictor + covariates @ theta[3:])
        sf.break_if(sample("arrested", hazard, obs=is_arrested) == 1)
        return None, None

    sf.scan(week, None, (WEEKS, employed, arrested), **options)


def everyone_at_once(people, theta, **options):
    covariates, employed, arrested = people
    with plate("people", len(covariates)):
        weeks_until_arrest(theta, covariates, employed.T, arrested.T, **options)


def person_by_person(people, theta, **options):
    sf.map(lambda person: weeks_until_arrest(theta, *person, **options), people)


@pytest.fixture
def rossi(reference):
    columns, expected = reference("rossi")
    covariates = np.stack([columns[name] for name in COVARIATES], 1)
    employed = np.stack([columns[f"emp{week}"] for week in WEEKS], 1)
    arrested = (WEEKS == columns["week"][:, None]) * columns["arrest"][:, None]
    assert np.isnan(employed).sum() == employed.size - expected["n_person_weeks"]
    return (covariates, employed, np.where(np.isnan(employed), np.nan, arrested)), expected


@pytest.mark.slow
@pytest.mark.parametrize("form", [everyone_at_once, person_by_person])
def test_rossi_after_the_fit(form, rossi, optimised):
    arviz = pytest.importorskip("arviz")
    (covariates, employed, arrested), expected = rossi
    # A replicate may outlast an arrest, so everybody keeps their last job.
    last = np.minimum(np.arange(52), np.isfinite(employed).sum(1, keepdims=True) - 1)
    people = covariates, np.take_along_axis(employed, last, 1), arrested

    def model():
        form(people, sample("theta", dist.Normal(0, 10).expand([10]).to_event(1)), link="logit")

    mcmc = fit(NUTS(model, dense_mass=True, init_strategy=init_to_feasible), draws=400)
    posterior, key = sf.Posterior(model, mcmc), jax.random.key(0)
    loo = arviz.loo(posterior.to_arviz(key), pointwise=True)
    assert loo.n_data_points == expected["n_person_weeks"] and loo.pareto_k.max() < 0.7
    unit = "people" if form is everyone_at_once else "unit"
    assert arviz.loo(posterior.to_arviz(key, unit=unit)).n_data_points == 432
    assert 105 < posterior.replicate(key)["arrested"].sum((1, 2)).mean() < 120


def in_order(table):
    return np.array([table[name] for name in COEFFICIENTS])


@pytest.mark.slow_after(3)
@each_strategy
@pytest.mark.parametrize(
    ("form", "link"),
    [(everyone_at_once, "logit"), (everyone_at_once, "cloglog"), (person_by_person, "logit")],
)
def test_rossi_maximum_likelihood(rossi, form, link, strategy):
    people, expected = rossi
    fit = expected[link]
    assert_is_the_maximum(
        partial(form, people, link=link, strategy=strategy),
        in_order(fit["coef"]),
        fit["log_likelihood"],
        in_order(fit["se_observed_information"]),
    )


def test_rossi_through_map_has_the_same_terms_and_person_weeks(rossi):
    people, expected = rossi
    theta = in_order(expected["logit"]["coef"])
    at_once, mapped = (
        simulate(partial(form, people, theta, link="logit"))
        for form in (everyone_at_once, person_by_person)
    )
    assert at_once.live["arrested"].sum() == expected["n_person_weeks"]
    assert_close(mapped.live["arrested"], at_once.live["arrested"].T)
    assert_close(mapped.log_probs["arrested"], at_once.log_probs["arrested"].T, 1e-10)


def subscriptions(theta, cancelled=None, customers=1000, years=7):
    alpha, beta = theta

    def year(_, row):
        elapsed, has_cancelled = row
        with plate("customers", customers):
            hazard = dist.Bernoulli(alpha / (alpha + beta + elapsed))
            sf.break_if(sample("cancelled", hazard, obs=has_cancelled) == 1)
        return None, None

    return sf.scan(year, None, (np.arange(years), cancelled), with_status=True)[2]


each_segment = pytest.mark.parametrize("segment", ["regular", "high_end"])


@each_segment
def test_retention_maximum_likelihood(reference, segment):
    columns, expected = reference("customer_retention")
    fit = expected[segment]
    model = partial(subscriptions, cancelled=np.arange(1000) >= columns[segment][1:8, None])
    estimate = np.array([fit["alpha"], fit["beta"]])
    assert_is_the_maximum(model, estimate, fit["log_likelihood"], fit["se"])
    assert_close(log_likelihood_of(model)(np.ones(2)), fit["log_likelihood_at_1_1"], 1e-9)


@each_segment
def test_simulated_retention_follows_the_fitted_curve(reference, segment):
    fit, customers = reference("customer_retention")[1][segment], 40_000
    model = partial(subscriptions, (fit["alpha"], fit["beta"]), customers=customers, years=12)
    remaining = simulate(model).output.active.mean(1)
    largest_standard_error = 0.5 / np.sqrt(customers)
    expected = fit["fitted_survival_years_0_to_12"][1:]
    np.testing.assert_allclose(remaining, expected, atol=4 * largest_standard_error)
