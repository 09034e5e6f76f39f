"""Chains that are Gaussian in logs, and imputed gaps. Expected values are from dense Gaussians."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import infer, plate, sample
from numpyro.infer.util import log_density
from scipy import stats
from support.dense_gaussian import Dense, Normals
from support.posteriors import assert_moments
from support.runs import fit

import scanflow as sf
from scanflow._compaction import compact
from scanflow._tuning import tuned

slow = pytest.mark.slow
nan, KEY, SCALE = np.nan, jax.random.key(0), 0.4
Y = np.array([2.5, nan, 1.3, 3.1, 1.7], "float32")
ROWS = np.array([[0.2, -0.1], [2.0, nan], [nan, nan], [nan, 0.7], [0.4, 0.9]], "float32")
A, ROOT = np.array([[0.6, 0.3], [-0.2, 0.7]]), np.array([[1.0, 0.0], [0.5, 0.8]])


class Laws(Normals):
    LogNormal = dist.LogNormal
    impute = staticmethod(partial(sf.observe, impute=True))


class InLogs:
    """Lets the oracle's flow record the log of each log-normal site."""

    def __init__(self, flow, names):
        self.flow, self.names = flow, names

    def __getattr__(self, name):
        return getattr(self.flow, name)

    def LogNormal(self, loc, scale):
        return [*self.flow.Normal(loc, scale)]

    def sample(self, name, fn, data=None):
        if not isinstance(fn, list):
            return self.flow.sample(name, fn, data)
        self.names.add(name)
        return np.exp(self.flow.sample(name, fn, None if data is None else np.log(data)))

    def impute(self, name, fn, data):
        """Conditioning on the data afterwards does what feeding them forward would."""
        return self.sample(name, fn, np.ravel(data).astype(float))

    observe = impute


class Oracle(Dense):
    def __init__(self, program, scale=SCALE):
        self.logs = set()
        super().__init__(lambda flow, scale: program(InLogs(flow, self.logs), scale), scale)
        self.is_log = np.array([x.site in self.logs for x in self.entries for _ in x.rows])
        self.jacobians = np.where(self.is_log, -self.data, 0)
        self.evidence = self.log_density() + self.jacobians[self.observed].sum()

    def rows(self, name):
        return np.concatenate([x.rows for x in self.entries if x.site == name])

    def on_own_scale(self, rows, evidence):
        mean, covariance = self.given(rows, evidence)
        sd = np.sqrt(np.diag(covariance))
        law = stats.lognorm(sd, scale=np.exp(mean))
        is_log = self.is_log[rows]
        return np.where(is_log, law.mean(), mean), np.where(is_log, law.var(), sd**2)


def as_model(program):
    return lambda: program(Laws(), sample("scale", dist.Uniform(0, 1)))


def assert_evidence(program, model=None):
    """The density, with nothing left for the sampler but the scale."""
    fast = sf.accelerate(model or as_model(program))
    assert {x.split()[0] for x in fast.verdicts.values()} == {"marginalize"}
    assert_allclose(jax.jit(partial(density, fast))(SCALE), Oracle(program).evidence, rtol=1e-5)


def density(fast, scale):
    return log_density(fast, (), {}, {"scale": scale})[0]


def gompertz(m, scale, y=Y, start=2.0, reverse=False):
    def step(n, y_t):
        n = m.sample("n", m.LogNormal(0.3 + 2 * scale * m.np.log(n), scale))
        m.observe("y", m.LogNormal(m.np.log(n), 0.3), y_t)
        return n, None

    return m.scan(step, start, y, reverse=reverse)[0]


def products(m, scale):
    """The carry holds a log, and a value that changes sign. One shock is normal, and one is not."""

    def step(carry, row):
        (log_index, n), (y_t, unit) = carry, row
        n *= -m.sample("shock", m.LogNormal(0.1 * log_index, scale))
        n *= m.np.exp(scale * m.sample("drift", m.Normal(0.0, 1.0)))
        m.observe("y", m.LogNormal(m.np.log(0.7 * m.np.sqrt(n**2) ** scale), 0.3), y_t)
        m.observe("z", m.Normal(m.np.log(n / unit), 0.5), y_t - 2)
        return (m.np.log(n * n), n), None

    m.scan(step, (0.5, -2.0), (Y, np.array([3.0, -3, 3, -3, 3])))


def unread_zeros(m, scale):
    """Two lags, whose first values are zeros that nothing reads."""

    def step(lags, row):
        t, y_t = row
        n = m.cond(
            t < 2,
            lambda: m.sample("n", m.LogNormal(0.5, 1.0)),
            lambda: m.sample("n", m.LogNormal(m.np.log(lags[0] / lags[1] ** scale), scale)),
        )
        m.observe("y", m.LogNormal(m.np.log(n), 0.3), y_t)
        return m.np.stack([n, lags[0]]), None

    m.scan(step, np.zeros(2), (np.arange(5), Y))


def imputed_logs(m, scale):
    def step(n, y_t):
        return m.impute("y", m.LogNormal(m.np.log(n * 2 * scale), scale), y_t), None

    m.scan(step, 2.0, Y)


def two_lags_and_a_level(m, scale):
    def step(carry, row):
        level, last, before = carry
        level = m.sample("level", m.Normal(level, scale))
        m.observe("z", m.LogNormal(level, 0.3), m.np.exp(row[0]))
        mean = A @ last - scale * before + level
        return (level, m.impute("y", m.Joint(mean, scale * ROOT), row), last), None

    m.scan(step, (0.0, np.zeros(2), np.ones(2)), ROWS)


def test_the_gradient():
    fast = sf.accelerate(as_model(gompertz))
    value, gradient = jax.jit(jax.value_and_grad(partial(density, fast)))(SCALE)
    below, at, above = (Oracle(gompertz, SCALE + x).evidence for x in (-1e-5, 0, 1e-5))
    assert_allclose([value, gradient], [at, (above - below) / 2e-5], rtol=1e-5)


@slow
@pytest.mark.parametrize("program", [unread_zeros, imputed_logs, two_lags_and_a_level])
def test_the_density(program):
    assert_evidence(program)


@slow
@pytest.mark.parametrize("program", [gompertz, two_lags_and_a_level])
def test_stock_nuts_matches_quadrature(program):
    scales = (np.arange(50) + 0.5) / 50
    weights = np.exp([Oracle(program, scale).evidence for scale in scales])
    mean = np.average(scales, weights=weights)
    sd = np.average((scales - mean) ** 2, weights=weights) ** 0.5
    draws = fit(infer.NUTS(sf.accelerate(as_model(program))), draws=2000).get_samples()
    assert set(draws) == {"scale"}
    assert_moments(np.asarray(draws["scale"]), mean, sd)


@slow
def test_moments_and_the_mode_are_on_each_site_s_own_scale():
    fast, oracle = sf.accelerate(as_model(products)), Oracle(products)
    smoothed, mode = (ask(fast, {"scale": SCALE}) for ask in (sf.smooth, sf.viterbi))
    hidden = np.r_[oracle.rows("shock"), oracle.rows("drift")]
    found = np.hstack([smoothed["shock"], smoothed["drift"]])
    assert_allclose(found, oracle.on_own_scale(hidden, oracle.observed), atol=1e-5)
    mean, covariance = oracle.given(hidden, oracle.observed)
    peak = mean - covariance @ oracle.is_log[hidden]
    assert_allclose(np.r_[np.log(mode["shock"]), mode["drift"]], peak, atol=1e-5)


@slow
def test_draws_and_pointwise_terms():
    fast, oracle = sf.accelerate(as_model(gompertz)), Oracle(gompertz)
    posterior = sf.Posterior(fast, {"scale": np.full(1000, SCALE, "float32")})
    mean, variance = oracle.on_own_scale(oracle.rows("n"), oracle.observed)
    assert_moments(posterior.sample(KEY)["n"], mean, np.sqrt(variance))
    mean, variance = oracle.on_own_scale(oracle.rows("y")[-1:], oracle.observed[:-1])
    assert_moments(posterior.replicate(KEY, one_step=True)["y"][:, -1:], mean, np.sqrt(variance))
    expected = list(oracle.terms("past")["y"].values()) + oracle.jacobians[oracle.observed]
    assert_allclose(posterior.log_likelihood()["y"][0].compressed(), expected, rtol=1e-4)


@slow
def test_a_site_reads_the_final_carry():
    def model():
        sample("after", dist.Poisson(gompertz(Laws(), SCALE, reverse=True)), obs=3)

    oracle = Oracle(partial(gompertz, reverse=True))
    (mean,), ((variance,),) = oracle.given(oracle.rows("n")[-1:], oracle.observed)
    last = np.exp(mean + 0.7 * np.sqrt(variance))
    expected = oracle.evidence + stats.norm.logpdf(0.7) + stats.poisson(last).logpmf(3)
    fast = sf.accelerate(model)
    found = jax.jit(lambda z: log_density(fast, (), {}, {"n_last": z})[0])(jnp.full((1, 1), 0.7))
    assert_allclose(found, expected, rtol=1e-5)


@slow
def test_a_ragged_panel_is_compacted():
    lengths, starts = np.array([5, 1, 3]), np.array([2.0, 0.5, 1.0], "float32")
    y = np.where(np.arange(5)[:, None] < lengths, Y[:, None] + np.arange(3), 0).astype("float32")

    def program(m, scale):
        for length, start, own in zip(lengths, starts, y.T, strict=True):
            gompertz(m, scale, own[:length], float(start))

    def model():
        scale = sample("scale", dist.Uniform(0, 1))

        def step(n, row):
            sf.break_if(row[0] >= lengths)
            n = sample("n", dist.LogNormal(0.3 + 2 * scale * jnp.log(n), scale))
            sf.observe("y", dist.LogNormal(jnp.log(n), 0.3), row[1])
            return n, None

        with plate("members", 3):
            sf.scan(step, starts, (np.arange(5), y))

    with (
        tuned(worth_compacting=0, compaction_overhead=0),
        mock.patch.object(compact, "run_around", wraps=compact.run_around) as long_loops,
    ):
        assert_evidence(program, model)
    assert long_loops.called


@slow
def test_the_density_is_not_finite_where_the_model_s_is_not():
    def model(y, start):
        gompertz(Laws(), SCALE, y, start)

    fast = sf.accelerate(model, Y, 2.0)
    is_finite = jax.jit(lambda *args: jnp.isfinite(log_density(fast, args, {}, {})[0]))
    assert is_finite(Y, 2.0)
    for y, start in (Y, -2.0), (Y, 0.0), (Y - Y[2], 2.0), (np.where(Y > 3, 0, Y), 2.0):
        assert not is_finite(y, start)


def logged(n):
    return dist.LogNormal(jnp.log(n))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("mean", "law", "reason"),
    [
        (lambda n: jnp.log(n) + 0.5 * (1 - n / 3), logged, "passes through `sub`"),
        (lambda n: jnp.log(n + 1), logged, "passes through `add`"),
        (lambda n: jnp.log(n**n), logged, "passes through `pow`"),
        (lambda n: jnp.log(jnp.log(n)), logged, "passes through `log`"),
        (lambda n: n * jnp.log(n), logged, "passes through `mul`"),
        (jnp.log, dist.Normal, "enters the mean of 'y', which is not affine in its log"),
        (jnp.log, dist.Poisson, "which is Poisson, not normal"),
        (jnp.log, lambda n: dist.LogNormal(0, n), "enters the scale of 'y'"),
    ],
)
def test_what_is_not_affine_in_logs_is_refused(mean, law, reason):
    def model():
        def step(n, y_t):
            n = sample("n", dist.LogNormal(mean(n)))
            sample("y", law(n), obs=y_t)
            return n, None

        sf.scan(step, 2.0, np.array([2.0, 1.0]))

    verdict = sf.accelerate(model).verdicts["n"]
    assert not verdict.startswith("marginalize") and reason in verdict


@slow
def test_a_log_normal_coefficient_leaves_a_normal_chain_integrated_out():
    def model():
        def step(x, y_t):
            x = sample("x", dist.Normal(sample("gain", dist.LogNormal()) * x))
            sf.observe("y", dist.Normal(x), y_t)
            return x, None

        sf.scan(step, 1.0, Y)

    verdicts = sf.accelerate(model).verdicts
    assert verdicts["x"].startswith("marginalize") and "`mul`" in verdicts["gain"]
