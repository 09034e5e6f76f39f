"""Whitening any location-scale site. Jacobians come from autodiff, and laws from quadrature."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import deterministic, handlers, infer, plate, sample
from numpyro.contrib import control_flow
from numpyro.diagnostics import effective_sample_size
from numpyro.infer.util import initialize_model, log_density, potential_energy
from scipy import stats
from support.jacobians import assert_same_posterior
from support.posteriors import assert_moments
from support.runs import fit

import scanflow as sf
from benchmarks import everyday
from scanflow._accelerate.laplace.energy import Energy
from scanflow._tuning import tuned

KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)
COUNTS = RANDOM.poisson(np.exp(3 + 0.1 * RANDOM.normal(size=(12, 3)).cumsum(0)))
SCORES = RANDOM.normal(RANDOM.normal(0, 0.4, 14), 0.7, (3, 14)).astype("float32")
IS_LIVE = np.arange(12)[:, None] < [12, 4, 9]


def scale(name="sd", *shape):
    return sample(name, dist.LogNormal(-1.5, 0.5).expand(shape).to_event())


def counted(log_rate, y):
    sample("y", dist.Poisson(jnp.exp(3 + log_rate)), obs=y)


def series(law, read=lambda x: x, init=0.0, length=12):
    """It is observed after its loop."""
    sd = scale()
    path = sf.scan(lambda x, _: (sample("x", law(x, sd)),) * 2, init, None, length=length)[1]
    counted(read(path), COUNTS[:length, 0])


def ragged(through):
    sd, persistence = scale(), sample("persistence", dist.Beta(8, 2))

    def step(level, row):
        sf.break_if(~row[1])
        level = sample("x", dist.Laplace(persistence * level, sd))
        counted(level, row[0])
        return level, None

    def member(rows):
        sf.scan(step, sample("start", dist.Normal(0, sd)), rows)

    if through == "map":
        sf.map(member, (COUNTS.T, IS_LIVE.T))
    else:
        with plate("members", 3):
            member((COUNTS, IS_LIVE))


def coupled():
    sd = scale("sd", 3)

    def step(state, y):
        trend = sample("trend", dist.Normal(state[0], 0.1))
        with plate("members", 3):
            levels = sample("x", dist.Normal(0.7 * state[1] + 0.3 * jnp.roll(state[1], 1), sd))
            counted(trend + levels, y)
        return (trend, levels), None

    sf.scan(step, (0.0, jnp.zeros(3)), COUNTS)


def shocks():
    sd = scale()

    def step(lags, y):
        level = lags[0] - 0.2 * lags[1] + sd * sample("x", dist.Normal())
        counted(level, y)
        return (level, lags[0]), None

    sf.scan(step, (0.0, 0.0), COUNTS[:, 0])


def regimes():
    sd, moves = scale(), jnp.array([[0.9, 0.1], [0.2, 0.8]])

    def step(state, y):
        regime = sample("z", dist.Categorical(moves[state[0]]), infer={"enumerate": "parallel"})
        level = sample("x", dist.Normal(state[1], sd))
        counted(level + 0.3 * regime, y)
        return (regime, level), None

    sf.scan(step, (0, 0.0), COUNTS[:, 0])


def effects(noise=0.7, is_noise_late=False, **options):
    mean, sd = sample("mean", dist.Normal()), sample("sd", dist.HalfNormal(1))
    with plate("members", 14):
        effect = sample("x", dist.Normal(mean, sd), **options)
    noise = scale("noise") if is_noise_late else noise
    sample("y", dist.Normal(effect, noise).expand([3, 14]).to_event(), obs=SCORES)


def by_sample_shape():
    effect = sample("x", dist.Normal(0, scale()), sample_shape=(14,))
    noise = sample("noise", dist.LogNormal(-1, 0.3), sample_shape=(3, 1))
    sample("y", dist.Normal(effect, noise), obs=SCORES)


def shares(x, sd):
    law = dist.Normal(jax.scipy.special.logit(x), sd)
    return dist.TransformedDistribution(law, dist.transforms.SigmoidTransform())


def demanded(model):
    sites = ("x", "start", "trend")
    return handlers.infer_config(
        model, lambda x: {"accelerate": "whiten"} if x["name"] in sites else {}
    )


ROOT = jnp.array([[1.0, 0.0], [0.5, 0.8]])
BASIS, SHOCKS = "in an eigenbasis", "by its standard shocks"
CASES = {
    "ragged by plate": (partial(ragged, "plate"), BASIS),
    "a parameter after the effects": (partial(effects, is_noise_late=True), BASIS),
    "effects that the data barely inform": (partial(effects, 30.0), SHOCKS),
    "by sample_shape": (by_sample_shape, BASIS),
    "ragged by map": (partial(ragged, "map"), BASIS),
    "coupled members": (coupled, BASIS),
    "written as shocks": (shocks, BASIS),
    "beside regimes": (regimes, BASIS),
    "Student t": (partial(series, partial(dist.StudentT, 4)), BASIS),
    "log-normal": (partial(series, lambda x, s: dist.LogNormal(x - 1, s), jnp.log, 1.0), BASIS),
    "logit-normal": (partial(series, shares, init=0.5), BASIS),
    "unseen Student t": (partial(series, partial(dist.StudentT, 4), lambda x: x / 1e3), SHOCKS),
    "unseen logit-normal": (partial(series, shares, lambda x: x / 1e3, 0.5), SHOCKS),
    "unseen multivariate": (
        partial(
            series,
            lambda x, s: dist.MultivariateNormal(x, scale_tril=s * ROOT),
            lambda x: x.sum(1) / 1e3,
            jnp.zeros(2),
        ),
        SHOCKS,
    ),
}


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_density_is_the_models_times_the_jacobian(case, float64):
    model, choice = CASES[case]
    fast = sf.accelerate(demanded(model))
    assert f"x: whiten ({choice}" in str(sf.explain(fast))
    assert_same_posterior(model, fast)


@pytest.mark.slow
def test_windows_bound_the_size_of_a_basis_and_keep_the_density(float64):
    model = partial(series, dist.Laplace, lambda x: x / 1.5, length=11)
    with tuned(most_basis_entries=0, shortest_window=5):
        basis = (fast := sf.accelerate(demanded(model))).plan.eigenbasis
    assert max(stage.basis.shape[1] for stage in basis.stages) == 4
    assert len(basis.corrections["x"][0])
    assert_same_posterior(model, fast)


def moments_of_effects():
    """Those of the mean and the log scale, from a grid on which the effects are integrated out."""
    mean, log_sd = np.meshgrid(np.linspace(-3, 3, 150), np.linspace(-5, 2, 200))
    spread = np.sqrt(np.exp(2 * log_sd) + 0.7**2 / 3)
    weights = stats.norm.pdf(SCORES.mean(0)[:, None, None], mean, spread).prod(0)
    weights *= stats.norm.pdf(mean) * stats.halfnorm.pdf(np.exp(log_sd)) * np.exp(log_sd)
    average = partial(np.average, weights=weights)
    return [(average(x), np.sqrt(average(x**2) - average(x) ** 2)) for x in (mean, log_sd)]


@pytest.fixture(scope="module")
def fast_effects():
    return pickle.loads(pickle.dumps(sf.accelerate(effects)))


@pytest.mark.slow
def test_stock_nuts_finds_the_posterior_of_effects(fast_effects, optimised):
    draws = fit(infer.NUTS(fast_effects), draws=2000).get_samples()
    assert draws["x"].shape == draws["x_white"].shape == (2000, 14)
    for found, expected in zip(
        [draws["mean"], np.log(draws["sd"])], moments_of_effects(), strict=True
    ):
        assert_moments(np.asarray(found), *expected)
    coordinates = {name: draws[name][:5] for name in ("mean", "sd", "x_white")}
    found = infer.Predictive(fast_effects, coordinates, return_sites=["x"])(KEY)["x"]
    assert_allclose(found, draws["x"][:5], atol=1e-4)


def test_handlers_around_whitened_effects(fast_effects):
    point = {"mean": 0.3, "sd": 0.8, "x_white": np.linspace(-1, 1, 14)}
    expected, trace = log_density(fast_effects, (), {}, point)
    scoped = {f"a/{name}": x for name, x in point.items()}
    assert_allclose(log_density(handlers.scope(fast_effects, "a"), (), {}, scoped)[0], expected)
    given = handlers.condition(fast_effects, {"sd": point.pop("sd")})
    assert_allclose(log_density(given, (), {}, point)[0], expected)

    # Draws of the model as written have no coordinates.
    x = np.asarray(trace["x"]["value"])
    draws = {"mean": np.array([0.3]), "sd": np.array([0.8]), "x": x[None]}
    terms = sf.Posterior(fast_effects, draws).log_likelihood()["y"]
    assert_allclose(terms.sum(), stats.norm.logpdf(SCORES, x, 0.7).sum(), rtol=1e-5)
    start = infer.init_to_value(values={"x": x})
    with pytest.raises(ValueError, match="'x' is whitened.*'x_white'"):
        initialize_model(KEY, fast_effects, init_strategy=start)


def test_a_scale_or_a_mask_that_accelerate_did_not_see_is_refused(fast_effects):
    point, some = {"mean": 0.3, "sd": 0.8, "x_white": np.zeros(14)}, np.arange(14) < 9
    for model in handlers.scale(fast_effects, 0.3), handlers.mask(fast_effects, some):
        with pytest.raises(ValueError, match="'x' is whitened.*scaled or masked"):
            log_density(model, (), {}, point)

    def masked(mask):
        sample(
            "y", dist.Normal(sample("x", dist.Normal(np.zeros(14), scale()).mask(mask)), 9), obs=0
        )

    with pytest.raises(ValueError, match="'x' cannot be recovered.*masked"):
        log_density(sf.accelerate(masked, True), (some,), {}, point)


@pytest.mark.slow
def test_sites_that_cannot_have_coordinates_leave_the_others_theirs():
    def model():
        effects()
        sd = scale("other")
        deterministic("own_white", sample("own", dist.Normal(np.zeros(2), sd)) / sd)
        flat = dist.Normal(np.zeros(2), sd).mask(np.array([True, False]))
        sample("flat", dist.TransformedDistribution(flat, dist.transforms.SigmoidTransform()))
        control_flow.scan(lambda x, _: (sample("walk", dist.Normal(x, sd)), None), 0.0, None, 3)

    text = str(sf.explain(fast := sf.accelerate(model)))
    assert "has a site 'own_white'" in text and "NumPyro's own control flow" in text
    assert {"x_white", "own", "flat", "walk"} <= set(initialize_model(KEY, fast).param_info.z)


def test_a_scale_below_the_rounding_of_the_effects_repels_a_sampler(fast_effects):
    def energy(log_sd):
        point = {"mean": 0.1, "sd": log_sd, "x_white": np.linspace(-1, 1, 14)}
        return potential_energy(fast_effects, (), {}, point)

    small, smaller, unresolved = jax.jit(jax.vmap(energy))(np.array([-7.0, -8, -16]))
    assert_allclose(smaller - small, 1, atol=0.05)  # the Jacobian of the log, as if non-centred
    assert unresolved > smaller + 1000


def test_the_prior_of_whitened_effects_is_the_models(fast_effects):
    draws = infer.Predictive(fast_effects, num_samples=2000)(KEY)
    standard = (draws["x"] - draws["mean"][:, None]) / draws["sd"][:, None]
    assert_moments(np.ravel(standard), 0, 1)


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (partial(effects, 0.01), "left alone (cannot whiten: it mixes well as written)"),
        (partial(effects, infer={"accelerate": False}), "left alone (its annotation asks"),
    ],
    ids=["pinned by the data", "annotated"],
)
def test_effects_that_keep_their_coordinates(model, verdict):
    fast = sf.accelerate(model)
    assert f"x: {verdict}" in str(sf.explain(fast))
    assert set(initialize_model(KEY, fast).param_info.z) == {"mean", "sd", "x"}


def test_a_curvature_that_overflows_is_no_failure():
    def model():
        effects()
        sample("far", dist.Normal(1e18 * sample("tiny", dist.Normal(0, 1e-18)), 1e-3), obs=0.0)

    start = infer.init_to_value(values={"tiny": 0.0})
    found = initialize_model(KEY, sf.accelerate(model), init_strategy=start).param_info
    assert np.isfinite(found.potential_energy)


@pytest.mark.slow
def test_the_search_takes_no_more_gradients_for_a_larger_panel(monkeypatch):
    runs, run = [], Energy._run
    monkeypatch.setattr(Energy, "_run", lambda *args: runs.append(0) or run(*args))
    sf.accelerate(everyday.demand(20, 8).loop)
    few = len(runs)
    sf.accelerate(everyday.demand(100, 40).loop)
    assert len(runs) - few < 2 * few


SMALL = {
    "renewal": (60,),
    "ricker": (80,),
    "jumps": (100,),
    "learners": (80, 40),  # among whom one has a likelihood that is not concave
    "demand": (40, 10),
    "drifting": (100, 3),
    "ratings": (30, 14),
    "towns": (30, 14),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", everyday.JOBS)
def test_an_everyday_job_takes_few_gradients_for_an_effective_sample(job, optimised):
    mcmc = fit(
        infer.NUTS(sf.accelerate(everyday.JOBS[job](*SMALL[job]).loop)), extra_fields=["num_steps"]
    )
    draws = [np.asarray(x)[None] for n, x in mcmc.get_samples().items() if not n.startswith("x")]
    least = min(effective_sample_size(x).min() for x in draws)
    assert mcmc.get_extra_fields()["num_steps"].sum() / least < 60
