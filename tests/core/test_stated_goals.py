"""scanflow's own tools say what they want, and get run-time errors back as flags."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from scipy import stats
from support.jaxprs import count, program

import scanflow as sf
from scanflow._compat import callers
from scanflow._ir.graph import Graph, ancestry
from scanflow._trace.density import potential
from scanflow._trace.flags import Flags

KEY, Y = jax.random.key(0), np.array([1.0, np.nan, 2.0])


@pytest.fixture(autouse=True)
def no_look_at_frames(monkeypatch):
    def read_callers(stack):
        assert not stack, "the goal of a run was inferred"
        return callers.Callers()

    monkeypatch.setattr(callers, "read_callers", read_callers)
    monkeypatch.delattr(callers, "caller_adds_up")


def test_only_the_compatibility_layer_looks_at_frames():
    package = Path(sf.__file__).parent
    pattern = re.compile(
        r"_getframe|currentframe|walk_stack|walk_tb|inspect\.stack|\bf_(back|code)"
    )
    found = {x.parent.name for x in package.rglob("*.py") if pattern.search(x.read_text())}
    assert found == {"_compat"}


def three_chains(y):
    def series(name, move, observe):
        def step(x, y_t):
            x = sample(name, move(x), infer={"accelerate": "whiten"} if name == "rate" else {})
            sf.observe(f"{name}_y", observe(x), y_t)
            return x, None

        sf.scan(step, 0.0, y)

    series("level", dist.Normal, dist.Normal)
    series("rate", dist.Normal, lambda x: dist.Poisson(jnp.exp(x)))
    series("regime", lambda x: dist.Bernoulli(0.2 + x / 2), dist.Normal)


@pytest.mark.slow
def test_no_tool_infers_its_goal():
    fast, rate = sf.accelerate(three_chains, Y), np.zeros(3)
    assert "rate: whiten" in str(sf.explain(fast, Y))
    assert sf.smooth(fast, {"rate_white": rate}, Y).keys() == {"level", "regime"}
    posterior = sf.Posterior(fast, {"rate": rate[None]}, Y)
    assert_allclose(
        posterior.log_likelihood(given="others")["rate_y"].sum(),
        stats.poisson.logpmf([1, 2], 1).sum(),
        1e-5,
    )
    assert posterior.log_likelihood().keys() == {"rate_y", "level_y", "regime_y"}
    assert posterior.forecast(KEY, np.r_[Y, np.nan])["level"].shape == (1, 4)


def test_our_own_potential_pays_for_the_live_entries_alone(processor):
    lengths = 1 + np.arange(128) % 5

    def model():
        mean = sample("mean", dist.Normal())

        def step(_, t):
            sf.break_if(t >= lengths)
            return None, sample("y", dist.Normal(mean * t * np.ones(128)), obs=1.0)

        sf.scan(step, None, np.arange(64))

    def energy(mean):
        return potential(model, {"mean": mean})[0]

    terms = [stats.norm.logpdf(1, 0.3 * t) for length in lengths for t in range(length)]
    assert_allclose(jax.jit(energy)(0.3), -sum(terms) - stats.norm.logpdf(0.3), rtol=1e-5)
    graph = Graph(jax.make_jaxpr(energy)(0.3))
    needed = {var for node in ancestry(graph.outputs)[0] for var in node.outputs}
    assert max(var.size for var in needed & graph.descendants(graph.inputs)) == lengths.sum()


def flags_of(model, values):
    return Flags.of(potential(model, values)[1])


def truncating():
    goal = sample("goal", dist.Normal())
    sf.while_loop(lambda x: x < goal, lambda x: x + 1, 0.0, max_steps=3)


def overflowing():
    goal = sample("goal", dist.Normal())
    keep = lambda kept, x: (kept.append(x, x < goal), None)  # noqa: E731
    sf.scan(keep, sf.Buffer.empty(3, 0.0), np.arange(9.0))


@pytest.mark.parametrize(
    ("model", "error"), [(truncating, "truncated"), (overflowing, "overflowed")]
)
def test_a_bound_that_runs_out_is_a_flag_and_calls_no_host(model, error):
    flags = jax.jit(lambda goal: flags_of(model, {"goal": goal}))
    flags(2.5).raise_first()
    with pytest.raises(ValueError, match=error):
        flags(3.5).raise_first()
    assert not count(program(flags, 3.5), "debug_callback")


def test_live_entries_that_traced_data_change_are_a_flag():
    def model(length):
        def step(_, t):
            sf.break_if(t >= length)
            return None, sample("x", dist.Laplace())

        sf.scan(step, None, np.arange(4))

    fast = sf.accelerate(model, 2)
    flags = jax.jit(lambda length: flags_of(partial(fast, length), {"x_packed": np.zeros(2)}))
    flags(2).raise_first()
    with pytest.raises(ValueError, match="'x'.*other entries are live"):
        flags(3).raise_first()
