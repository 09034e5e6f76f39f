"""Random affine steps against their dense joint normal law; and with one flaw, never integrated."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from support.dense_gaussian import Dense, Normals

import scanflow as sf
from scanflow._tuning import tuned

pytestmark = pytest.mark.slow_after(2)

ROUNDS = 1 + int(os.environ.get("SCANFLOW_EXTRA_SEEDS", 0))
SCALE = 0.8
FLAWS = {
    "clip": lambda x: jnp.clip(x, -1e6, 1e6),
    "where": lambda x: jnp.where(x > -1e9, x, 0.0),
    "square": lambda x: x + 1e-20 * x**2,
    "product": lambda x: x + 1e-20 * x * x,
    "reciprocal": lambda x: x + 1e-20 / (x + 1e3),
    "rounding": lambda x: x + 0 * x.astype(int),
    "stop_gradient": jax.lax.stop_gradient,
    "relu": lambda x: jax.nn.relu(x) - jax.nn.relu(-x),
}


class AffineProgram:
    def __init__(self, seed, flaw=lambda x: x):
        rng, self.flaw = np.random.default_rng(seed), flaw
        self.through = ["alone", "plate", "map"][seed % 3]
        self.exit = [None, "break", "skip", "late break"][seed % 4]
        self.is_centred, self.reverse, self.is_joint, self.has_slope = rng.random(4) < 0.5
        self.has_first_step = self.through != "plate" and rng.random() < 0.5
        self.width = rng.choice([1, 2, 3])
        shape = (1 if self.through == "alone" else 2, 5)
        self.matrix, self.loadings = rng.normal(size=(2, 3, self.width)) / 2
        self.root = np.tril(rng.normal(size=(3, 3)), -1) / 2 + np.eye(3)
        self.data = {
            "y": np.where(rng.random(shape) < 0.25, np.nan, rng.normal(size=shape)),
            "v": np.where(rng.random((*shape, 3)) < 0.3, np.nan, rng.normal(size=(*shape, 3))),
            "input": rng.normal(size=shape),
            "flag": np.arange(5) == rng.integers(1, 4, (shape[0], 1)),
        }

    def __call__(self, m, scale):
        xp, width = m.np, self.width

        def step(carry, row):
            state, slope = carry
            if self.exit in ("break", "skip"):
                (m.break_if if self.exit == "break" else m.continue_if)(row["flag"])
            if self.has_slope:
                slope = m.sample("slope", m.Normal(0.9 * slope, 0.3))
            mean = state @ self.matrix[:width] + (slope + scale * row["input"])[..., None]
            if not self.is_centred:
                state = mean + scale * m.sample("x", m.Normal(np.zeros(width), 1.0, 1))
            elif self.has_first_step:
                wide, usual = (
                    m.Normal(np.ones(width), 30.0, 1),
                    m.Joint(mean, scale * self.root[:width, :width]),
                )
                state = m.cond(
                    row["input"] > 0.5, lambda: m.sample("x", wide), lambda: m.sample("x", usual)
                )
            else:
                state = m.sample("x", m.Normal(mean, scale, 1))
            m.observe("y", m.Normal(self.flaw(state[..., 0] * row["input"] + slope), 0.5), row["y"])
            if self.exit == "late break":
                m.break_if(row["flag"])
            signal = state @ self.loadings.T
            m.observe(
                "v",
                m.Joint(signal, self.root) if self.is_joint else m.Normal(signal, scale, 1),
                row["v"],
            )
            return (state, slope), None

        def subject(data):
            batch = data["y"].shape[1:]
            m.scan(
                step, (xp.ones((*batch, width)), xp.zeros(batch)), data, reverse=bool(self.reverse)
            )

        if self.through == "alone":
            subject({name: values[0] for name, values in self.data.items()})
        elif self.through == "map":
            m.map(subject, self.data)
        elif isinstance(m, Normals):
            with m.plate("subjects", 2):
                subject({name: values.swapaxes(0, 1) for name, values in self.data.items()})
        else:
            m.broadcast(subject, self.data)

    def model(self):
        self(Normals(), numpyro.sample("scale", dist.Exponential().mask(False)))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(8 * ROUNDS))
def test_density_and_its_derivatives(seed, float64):
    program = AffineProgram(seed)
    fast = sf.accelerate(program.model)

    def density(scale):
        return log_density(fast, (), {}, {"scale": scale})[0]

    low, middle, high = (Dense(program, SCALE + step).log_density() for step in (-1e-5, 0, 1e-5))
    with tuned(favour_depth=seed % 5 == 4):
        value, slope = jax.jit(jax.value_and_grad(density))(SCALE)
    assert_allclose([value, slope], [middle, (high - low) / 2e-5], rtol=1e-6)


@pytest.mark.parametrize("seed", range(6 * ROUNDS))
@pytest.mark.slow
def test_moments_and_pointwise_terms(seed, float64):
    program = AffineProgram(seed + 1)
    fast, truth = sf.accelerate(program.model), Dense(program, SCALE)
    for filtered, decode in enumerate([sf.smooth, sf.filter]):
        found = decode(fast, {"scale": SCALE})
        for name, entries in truth.moments(filtered).items():
            for position, expected in entries.items():
                assert_allclose([np.ravel(x[position]) for x in found[name]], expected, atol=1e-8)
    posterior = sf.Posterior(fast, {"scale": np.array([SCALE])})
    for given in "past", "others":
        found = posterior.log_likelihood(given=given)
        for name, entries in truth.terms(given).items():
            assert found[name].count() == len(entries)
            assert_allclose([found[name][0][i] for i in entries], list(entries.values()), atol=1e-8)


@pytest.mark.parametrize(("seed", "flaw"), list(enumerate(FLAWS)))
def test_one_nonlinear_operation_prevents_it(seed, flaw):
    program = AffineProgram(seed, FLAWS[flaw])
    demand = partial(
        numpyro.handlers.infer_config,
        config_fn=lambda site: {"accelerate": "marginalize"} if site["name"] == "x" else {},
    )
    with pytest.raises(ValueError, match="site 'x' asks for .* not affine"):
        sf.accelerate(demand(program.model))
