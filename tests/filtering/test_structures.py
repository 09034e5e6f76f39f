"""The particle filter among exits, members, inner loops and regimes, against a grid filter."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import factor, handlers, plate, sample
from scipy import stats
from scipy.linalg import block_diag
from scipy.special import logsumexp
from support.grid_filter import assert_terms, grid_filter, held_at, scalar_filter

import scanflow as sf

KEY = jax.random.key(0)
GRID = np.linspace(-1.5, 5.5, 400)
RANDOM = np.random.default_rng(1)
PANEL = RANDOM.poisson(np.exp(2 + 0.2 * RANDOM.normal(size=(12, 30)).cumsum(0))).astype("float32")
SERIES = PANEL[:, 0]
LIVE = np.arange(12)[:, None] < RANDOM.integers(3, 13, 30)
RAGGED = np.where(LIVE, PANEL, np.nan)


def oracle(y, scale=0.2):
    return scalar_filter(
        GRID, 2, lambda x: stats.norm(x, scale), lambda x: stats.poisson(np.exp(x)), y
    )


def moved(x, name="x"):
    return sample(name, dist.Normal(x, 0.2))


def counted(x, y, name="y"):
    return sf.observe(name, dist.Poisson(jnp.exp(x)), y)


def step(x, y):
    counted(x := moved(x), y)
    return x, x


def step_with_exit(x, y):
    sf.break_if(jnp.isnan(y))
    return step(x, y)


def in_a_plate(y):
    with plate("person", 30):
        sf.scan(step_with_exit, jnp.full(30, 2.0), y)


def map_of_scans(y):
    sf.map(lambda y: sf.scan(step_with_exit, 2.0, y), y.T)


def scan_of_maps(y):
    sf.scan(lambda x, y: (sf.map(lambda row: step(*row)[0], (x, y)), None), jnp.full(30, 2.0), y)


def as_events(y):
    def step(x, y):
        x = sample("x", dist.Normal(x, 0.2).to_event(1))
        return x, sf.observe("y", dist.Poisson(jnp.exp(x)).to_event(1), y)

    sf.scan(step, jnp.full(30, 2.0), y)


def observed_afterwards(y):
    def step(x, _):
        with plate("person", 30):
            return (x := moved(x)), x

    counted(sf.scan(step, jnp.full(30, 2.0), length=12)[1], y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [in_a_plate, map_of_scans, scan_of_maps, as_events, observed_afterwards]
)
def test_thirty_members_are_thirty_filters(model):
    """One filter of them all would degenerate."""
    truths = [oracle(y) for y in RAGGED.T]
    expected = np.transpose([x.terms for x in truths])
    posterior = held_at(model, {}, RAGGED, x=(30, 12) if model is map_of_scans else (12, 30))
    found = posterior.log_likelihood()["y"][0]
    if model is as_events:
        return assert_allclose(found.filled(0), expected.sum(1), atol=0.075 * np.sqrt(30))
    found = found.T if model is map_of_scans else found
    assert_array_equal(found.mask, ~LIVE)
    assert_terms(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("model", [map_of_scans, observed_afterwards])
def test_members_have_their_own_moments_and_draws(model):
    truths, flip = [oracle(y) for y in RAGGED.T], model is map_of_scans
    mean = sf.filter(model, {}, RAGGED)["x"].mean
    expected = np.transpose([x.moments(GRID)[0] for x in truths])
    assert_allclose((mean.T if flip else mean)[LIVE], expected[LIVE], atol=0.03)
    posterior = held_at(model, {}, RAGGED, draws=100, x=(30, 12) if flip else (12, 30))
    mean = posterior.replicate(KEY, one_step=True)["y"].mean(0)
    expected = np.transpose([x.predicted @ np.exp(GRID) for x in truths])
    errors = ((mean.T if flip else mean) - expected) / np.sqrt(expected + 0.1 * expected**2) * 10
    assert np.abs(errors).max() < 4.5


def nested(y):
    sf.scan(lambda x, day: sf.scan(step, x, day), 2.0, y.reshape(3, 4))


def backwards(y):
    sf.scan(step, 2.0, y[::-1], reverse=True)


def in_two_loops(y):
    x, _ = sf.scan(step, 2.0, y[:7])
    handlers.scope(sf.scan, "later")(step, x, y[7:])


def in_a_second_loop(y):
    _, path = sf.scan(lambda x, _: (x := moved(x), x), 2.0, length=12)
    sf.scan(lambda _, row: (None, counted(*row)), None, (path, y))


def in_branches(y):
    def step(x, row):
        x = sf.cond(row[0] % 2 == 0, lambda: moved(x), lambda: sample("x", dist.Normal(x, 0.2)))
        factor("y", dist.Poisson(jnp.exp(x)).log_prob(row[1]))
        return x, None

    sf.scan(step, 2.0, (np.arange(12), y))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (nested, {"x": (3, 4)}),
        (backwards, {"x": (12,)}),
        (in_two_loops, {"x": (7,), "later/x": (5,)}),
        (in_a_second_loop, {"x": (12,)}),
        (in_branches, {"x": (12,)}),
    ],
)
def test_one_series_in_other_loops(model, shapes):
    order, truth = -1 if model is backwards else 1, oracle(SERIES)
    found = held_at(model, {}, SERIES, **shapes).log_likelihood()
    found = np.concatenate([found[name].ravel() for name in sorted(found, key=len)])
    assert_terms(found[::order], truth.terms)
    if model in (nested, backwards):
        found = sf.filter(model, {}, SERIES)["x"].mean.ravel()[::order]
        assert_allclose(found, truth.moments(GRID)[0], atol=0.02)


@pytest.mark.slow
def test_a_row_that_reads_a_later_step_is_refused():
    def model(y):
        counted(sf.scan(lambda x, _: (x := moved(x), x), 2.0, length=12)[1][::-1], y)

    with pytest.raises(ValueError, match="'y' reads the outputs.*Observe it inside"):
        held_at(model, {}, SERIES, x=(12,)).log_likelihood()


@pytest.mark.slow
def test_regimes_beside_a_continuous_state():
    stay, scales = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.1, 0.5])

    def model(y):
        def step(carry, y):
            regime = sample("regime", dist.Categorical(jnp.asarray(stay)[carry[0]]))
            counted(x := sample("x", dist.Normal(carry[1], jnp.asarray(scales)[regime])), y)
            return (regime, x), None

        sf.scan(step, (0, 2.0), y)

    kernels = [stats.norm.pdf(GRID[:, None], GRID, s) for s in scales]
    moves = np.block(
        [[stay[i, j] * kernels[j] / kernels[j].sum(0) for i in (0, 1)] for j in (0, 1)]
    )
    first = np.concatenate([stay[0, j] * stats.norm.pdf(GRID, 2, scales[j]) for j in (0, 1)])
    truth = grid_filter(first, moves, stats.poisson.pmf(SERIES[:, None], np.exp(np.tile(GRID, 2))))
    assert_terms(held_at(model, {}, SERIES, x=(12,)).log_likelihood()["y"][0], truth.terms)
    found = sf.filter(model, {}, SERIES)
    assert_allclose(found["regime"], truth.filtered.reshape(12, 2, -1).sum(2), atol=0.03)
    assert_allclose(found["x"].mean, truth.moments(np.tile(GRID, 2))[0], atol=0.03)


@pytest.mark.slow
def test_a_class_outside_the_loop_is_learnt_from_the_past():
    def model(y):
        scale = jnp.array([0.05, 0.4])[sample("class", dist.Bernoulli(0.5))]

        def step(x, y):
            return (x := sample("x", dist.Normal(x, scale))), counted(x, y)

        sf.scan(step, 2.0, y)

    totals = logsumexp([oracle(SERIES, s).terms.cumsum() for s in (0.05, 0.4)], 0, b=0.5)
    found = held_at(model, {}, SERIES, x=(12,)).log_likelihood()["y"][0]
    assert_terms(found, np.diff(totals, prepend=0))


@pytest.mark.slow
def test_a_hidden_state_decides_the_exit():
    """After the exit, the data that are left add nothing."""

    def model(y):
        def step(x, y):
            x = moved(x)
            sf.break_if(x < 1.7)
            return x, sample("y", dist.Normal(x, 0.3), obs=y)

        sf.scan(step, 2.0, y)

    y, grid = np.array([2.1, 2.0, 1.8, 2.2, 2.4]), np.linspace(0.0025, 3.9975, 800)
    moves = block_diag(stats.norm.pdf(grid[:, None], grid, 0.2), 1)
    moves[:-1, :-1] *= grid >= 1.7
    moves[-1, :-1] = grid < 1.7
    likelihoods = np.c_[np.where(grid < 1.7, 1, stats.norm.pdf(y[:, None], grid, 0.3)), np.ones(5)]
    truth = grid_filter(np.r_[stats.norm.pdf(grid, 2, 0.2), 0], moves, likelihoods)
    assert_terms(held_at(model, {}, y, x=(5,)).log_likelihood()["y"][0], truth.terms)


@pytest.mark.slow
def test_a_second_sensor_is_given_the_first():
    def model(y):
        def step(x, y):
            counted(x := moved(x), y[0])
            return x, counted(x, y[1], "z")

        sf.scan(step, 2.0, y)

    y, spread = (
        np.array([[7.0, 9.0], [16.0, 13.0], [9.0, 11.0]]),
        stats.norm.pdf(GRID[:, None], GRID, 0.2),
    )
    masses, terms, means = stats.norm.pdf(GRID, 2, 0.2), [], []
    for i, count in enumerate(y.ravel()):
        masses /= masses.sum()
        means.append(masses @ np.exp(GRID))
        masses *= stats.poisson.pmf(count, np.exp(GRID))
        terms.append(np.log(masses.sum()))
        masses = spread @ masses if i % 2 else masses
    posterior = held_at(model, {}, y, draws=3000, x=(3,))
    found, draws = posterior.log_likelihood(), posterior.replicate(KEY, one_step=True)
    assert_terms(np.c_[found["y"][0], found["z"][0]].ravel(), terms)
    assert_allclose(np.c_[draws["y"].mean(0), draws["z"].mean(0)].ravel(), means, atol=0.35)


@pytest.mark.slow
def test_an_imputed_gap_is_integrated_over():
    def model(y):
        sf.scan(
            lambda x, y: (sf.observe("y", dist.StudentT(5, 0.8 * x), y, impute=True), None), 0.0, y
        )

    y, grid = np.array([0.5, np.nan, 2.5, 1.0], "float32"), np.linspace(-60, 60, 12001)
    bridge = np.trapezoid(stats.t.pdf(grid, 5, 0.4) * stats.t.pdf(2.5, 5, 0.8 * grid), grid)
    expected = [stats.t.logpdf(0.5, 5), 0, np.log(bridge), stats.t.logpdf(1, 5, 2)]
    assert_terms(held_at(model, {}, y, y_imputed=(4,)).log_likelihood()["y"][0], expected)


def normal_terms(y):
    cov = 0.04 * np.minimum(*np.indices((len(y),) * 2) + 1) + 0.09 * np.eye(len(y))
    totals = [
        stats.multivariate_normal(np.full(t, 2), cov[:t, :t]).logpdf(y[:t])
        for t in range(1, len(y) + 1)
    ]
    return np.diff(totals, prepend=0)


@pytest.mark.slow
def test_a_gaussian_series_beside_counts_stays_exact():
    def model(y, z):
        def both(carry, row):
            sample("z", dist.Normal(level := moved(carry[1], "level"), 0.3), obs=row[1])
            return (step(carry[0], row[0])[0], level), None

        sf.scan(both, (2.0, 2.0), (y, z))

    z = np.log(PANEL[:, 1])
    found = held_at(model, {}, SERIES, z, x=(12,), level=(12,)).log_likelihood()
    assert_allclose(found["z"][0], normal_terms(z), atol=1e-4)
    assert_terms(found["y"][0], oracle(SERIES).terms)


@pytest.mark.slow
def test_a_count_that_reads_the_last_gaussian_state():
    def model(z):
        def step(x, z):
            return (x := moved(x)), sample("z", dist.Normal(x, 0.3), obs=z)

        counted(sf.scan(step, 2.0, z)[0], 14.0)

    z = np.log(PANEL[:, 1])
    last = scalar_filter(
        GRID, 2, lambda x: stats.norm(x, 0.2), lambda x: stats.norm(x, 0.3), z
    ).filtered[-1]
    found = held_at(model, {}, z, x=(12,)).log_likelihood()
    assert_allclose(found["z"][0], normal_terms(z), atol=1e-4)
    assert_terms(found["y"], [np.log(last @ stats.poisson.pmf(14, np.exp(GRID)))])


@pytest.mark.slow
def test_drawn_states_that_are_too_many_to_sum_out():
    def model(y):
        def step(total, y):
            total += sample("arrives", dist.Bernoulli(0.4))
            return total, sample("y", dist.Normal(total), obs=y)

        sf.scan(step, 0, y)

    y, totals = np.arange(40) * 0.4, np.arange(42)
    moves = 0.6 * np.eye(42) + 0.4 * np.eye(42, k=-1)
    truth = grid_filter(moves[:, 0], moves, stats.norm.pdf(y[:, None], totals))
    found = sf.Posterior(model, {"arrives": np.zeros((1, 40), int)}, y).log_likelihood()["y"][0]
    assert_terms(found, truth.terms)
