"""Models with hidden states, against published likelihoods and reference posteriors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.distributions import constraints
from numpyro.infer import NUTS, init_to_value
from support import runs
from support.brute_force import summed_log_density

import scanflow as sf

pytestmark = pytest.mark.slow_after(1)


def summed(name, distribution):
    return numpyro.sample(name, distribution, infer={"enumerate": "parallel"})


def hidden_chain(initial, transition, emit, series):
    def step(probs, row):
        state = summed("state", dist.Categorical(probs))
        emit(state, row)
        return jnp.asarray(transition)[state], None

    sf.scan(step, jnp.asarray(initial), series)


def posterior_draws(model, start):
    return jax.device_get(
        runs.fit(NUTS(model, init_strategy=init_to_value(values=start))).get_samples()
    )


def assert_same_moments(draws, expected, name):
    """Within four Monte Carlo standard errors, ours and the reference's combined."""
    spread = (draws - draws.mean()) ** 2
    mean_error = draws.std() / np.sqrt(effective_sample_size(draws[None]))
    sd_error = spread.std() / np.sqrt(effective_sample_size(spread[None])) / (2 * draws.std())
    for moment, got, error in ("mean", draws.mean(), mean_error), ("sd", draws.std(), sd_error):
        assert error < 0.1 * expected["sd"], f"{name} mixes badly"
        allowed = 4 * np.hypot(error, expected.get(f"mcse_{moment}", 0))
        assert abs(got - expected[moment]) < allowed, f"{moment} of {name}"


@pytest.mark.parametrize(
    "fit", ["stationary_2", "stationary_3", "free_initial_2", "free_initial_3"]
)
@pytest.mark.slow
def test_earthquakes(fit, reference, float64):
    columns, fits = reference("earthquakes")
    fit = fits[fit]

    def model(rates):
        def emit(state, count):
            numpyro.sample("count", dist.Poisson(rates[state]), obs=count)

        hidden_chain(fit["initial"], fit["transition"], emit, columns["count"].astype(int))

    @jax.jit
    def answers(rates):
        density = jax.value_and_grad(lambda rates: summed_log_density(partial(model, rates)))
        return *density(rates), sf.viterbi(model, {}, rates), sf.smooth(model, {}, rates)

    log_likelihood, gradient, best, smoothed = answers(jnp.array(fit["rates"]))

    assert_allclose(-log_likelihood, fit["published_minus_log_likelihood"], rtol=0, atol=5e-5)
    assert_allclose(gradient, 0, atol=1e-4)
    assert_array_equal(best["state"], fit["viterbi_path"])
    assert_allclose(smoothed["state"], fit["smoothed"], atol=1e-8)


@pytest.mark.slow
def test_hamilton_gnp(reference, float64):
    columns, fit = reference("hamilton_gnp")
    growth = jnp.asarray(columns["growth"])
    transition, mu, ar = (jnp.array(fit[name]) for name in ("transition", "mu", "ar"))

    def model():
        def draw(name, probs):
            return summed(name, dist.Categorical(probs))

        def step(carry, y):
            states, lagged = carry
            state = draw("state", transition[states[0]])
            pull = sum(a * (x - mu[s]) for a, x, s in zip(ar, lagged, states, strict=True))
            numpyro.sample("growth", dist.Normal(mu[state] + pull, fit["sigma"]), obs=y)
            return ([state, *states[:3]], [y, *lagged[:3]]), None

        states = [draw("state_1", jnp.array(fit["initial"]))]
        for t in 2, 3, 4:
            states.insert(0, draw(f"state_{t}", transition[states[0]]))
        sf.scan(step, (states, list(growth[3::-1])), growth[4:])

    log_likelihood, smoothed = jax.jit(lambda: (summed_log_density(model), sf.smooth(model, {})))()

    assert_allclose(log_likelihood, fit["published_log_likelihood"], rtol=0, atol=5e-6)
    assert_allclose(smoothed["state"][:, 1], fit["smoothed_state_1"], atol=1e-8)
    assert_allclose(sf.filter(model, {})["state"][:, 1], fit["filtered_state_1"], atol=1e-8)


def capture_recapture(columns, survival, detection):
    """Each bird enters after its first capture, and leaves the loop when it dies."""
    caught = np.stack([columns[f"y{year}"] for year in range(1, 8)]).astype(int)
    marked = np.cumsum(caught, axis=0)[:-1] > 0
    seen_from_now_on = np.cumsum(caught[::-1], axis=0)[::-1][1:] > 0

    def year(_, row):
        survival, marked, caught, seen_from_now_on = row
        sf.continue_if(~marked)
        alive = summed("alive", dist.Bernoulli(survival))
        # The exit leaves later captures unscored, so they have to rule out death here.
        numpyro.factor("not_seen_again", jnp.where((alive == 0) & seen_from_now_on, -jnp.inf, 0))
        sf.break_if(alive == 0)
        numpyro.sample("caught", dist.Bernoulli(detection), obs=caught)
        return None, None

    with numpyro.plate("birds", caught.shape[1]):
        sf.scan(year, None, (jnp.broadcast_to(survival, 6), marked, caught[1:], seen_from_now_on))


def dipper_log_likelihood(columns, survival, detection):
    return summed_log_density(partial(capture_recapture, columns, survival, detection))


@pytest.mark.parametrize("fit", ["constant", "time_varying_phi"])
def test_dipper_maximum_likelihood(fit, reference, float64):
    columns, fits = reference("dipper")
    density = jax.jit(jax.value_and_grad(partial(dipper_log_likelihood, columns), (0, 1)))

    log_likelihood, gradient = density(jnp.array(fits[fit]["phi"]), fits[fit]["p"])

    published = fits["published"][fit]["minus_2_log_likelihood"]
    assert_allclose(-2 * log_likelihood, published, rtol=0, atol=6e-5)
    assert_allclose(np.hstack(gradient), 0, atol=1e-3)


def test_dipper_standard_errors(reference, float64):
    columns, fits = reference("dipper")
    fit = fits["published"]["constant"]
    hessian = jax.jit(jax.hessian(lambda rates: dipper_log_likelihood(columns, *rates)))

    covariance = np.linalg.inv(-hessian(jnp.array([fit["phi"], fit["p"]])))

    assert_allclose(np.sqrt(np.diag(covariance)), fit["se"], rtol=1e-4)


@pytest.mark.slow
def test_dipper_posterior(reference, optimised):
    columns, fits = reference("dipper")

    def model():
        rates = [numpyro.sample(name, dist.Uniform()) for name in ("phi", "p")]
        capture_recapture(columns, *rates)

    for name, draws in posterior_draws(model, {"phi": 0.5, "p": 0.5}).items():
        assert_same_moments(draws, fits["constant_uniform_prior_posterior"][name], name)


def ordered_means(name, support, prior_means):
    means = numpyro.sample(name, dist.ImproperUniform(support, (), (2,)))
    numpyro.factor(f"{name}_prior", dist.Normal(jnp.array(prior_means)).log_prob(means).sum())
    return means


def transition_rows(concentrations):
    rows = enumerate(jnp.array(concentrations, float), start=1)
    return jnp.stack([numpyro.sample(f"theta{i}", dist.Dirichlet(row)) for i, row in rows])


def hmm_example(columns):
    transition = transition_rows([[1, 1], [1, 1]])
    mu = ordered_means("mu", constraints.positive_ordered_vector, [3.0, 10.0])

    def emit(state, y):
        numpyro.sample("y", dist.Normal(mu[state]), obs=y)

    hidden_chain([0.5, 0.5], transition, emit, columns["y"])


def basketball_drive(columns):
    transition = transition_rows([[4, 2], [2, 4]])
    speed = ordered_means("phi", constraints.ordered_vector, [0.0, 3.0])
    distance = ordered_means("lambda", constraints.ordered_vector, [0.0, 3.0])

    def emit(state, row):
        numpyro.sample("u", dist.Normal(speed[state], 0.1), obs=row[0])
        numpyro.sample("v", dist.Normal(distance[state], 0.1), obs=row[1])

    hidden_chain([0.5, 0.5], transition, emit, (columns["u"], columns["v"]))


POSTERIORDB = {"pdb_hmm_example": hmm_example, "pdb_bball_drive_1": basketball_drive}


def check_point(expected):
    """The reference's check point as vectors; it lists only the first entry of a simplex."""
    entries = expected["point_check"]["parameters"]
    firsts = {name.removesuffix("[1]"): v for name, v in entries.items() if name.endswith("[1]")}
    return {name: jnp.array([v, entries.get(f"{name}[2]", 1 - v)]) for name, v in firsts.items()}


@pytest.mark.parametrize("name", POSTERIORDB)
def test_posteriordb_likelihood(name, reference, float64):
    columns, expected = reference(name)
    point = check_point(expected)
    at_point = handlers.substitute(partial(POSTERIORDB[name], columns), point)
    without_priors = handlers.block(at_point, hide=[*point, *(f"{site}_prior" for site in point)])

    log_likelihood = jax.jit(lambda: summed_log_density(without_priors))()

    assert_allclose(log_likelihood, expected["point_check"]["log_likelihood"], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", POSTERIORDB)
def test_posteriordb_posterior(name, reference, optimised):
    columns, expected = reference(name)

    draws = posterior_draws(partial(POSTERIORDB[name], columns), check_point(expected))

    for entry, moments in expected["posterior"].items():
        site, index = entry.removesuffix("]").split("[")
        assert_same_moments(draws[site][:, int(index) - 1], moments, entry)
