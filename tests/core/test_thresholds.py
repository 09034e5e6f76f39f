"""Each threshold saves the work that it is there to save, and changes no result."""

from dataclasses import fields
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib import funsor
from numpyro.infer.util import log_density
from scipy import stats
from support.jaxprs import count, loop_lengths, program
from support.runs import as_a_parallel_chain

import scanflow as sf
from scanflow._ir.graph import Graph, ancestry
from scanflow._tuning import Tuning, tuned

NEVER = 10**12


def scanned(step, init=0.0, length=9):
    def total(a):
        xs = np.linspace(0, 1, length, dtype="float32")
        return sf.scan(partial(step, a), init, xs)[1].sum()

    return total


def until_high(a, state, x):
    sf.break_if(state.sum() > a)
    return jnp.tanh(a * state + x), jnp.log(state)


def until_data(a, state, x):
    sf.break_if(x > 0.5)
    return jnp.tanh(a * state), state


def adding_until(a, total, x):
    sf.break_if(x > a)
    return total + x, total - x


def wide_and_free(a, _, x):
    sf.break_if(x > a)
    return None, jnp.sin(a * x * jnp.arange(2000.0)).sum()


def register(a, lags, x):
    return jnp.concatenate([a * x[None], lags[:-1]]), lags.sum()


def driven(a, state, x):
    return jnp.tanh(state + jnp.exp(a * x * jnp.arange(2.0)).sum()), state


def sharing_a_matrix(a, batch=(), strategy="auto"):
    weights = a * jnp.eye(40)

    def step(state, x):
        sf.break_if(state.max() > 9)
        hidden = weights @ state
        return jnp.tanh(hidden + x), jnp.log(hidden)

    return sf.scan(step, jnp.ones((40, *batch)), np.ones(9, "float32"), strategy=strategy)[1].sum()


def solving(a):
    law = dist.MultivariateNormal(scale_tril=a * jnp.tri(3))
    return sf.scan(lambda _, y: (None, law.log_prob(y)), None, np.ones((9, 3)))[1].sum()


def panel(recurs):
    def model(a):
        def step(state, t):
            sf.break_if(t >= 1 + np.arange(128) % 5)
            sample("y", dist.Normal(a * state), obs=1.0)
            return jnp.tanh(a * state) if recurs else state, None

        with plate("members", 128):
            sf.scan(step, jnp.ones(128), np.arange(64))

    return lambda a: log_density(model, (a,), {}, {})[0]


def hidden_markov(a):
    def model():
        def step(state, y):
            law = dist.Categorical(logits=(a * jnp.eye(3))[state])
            state = sample("z", law, infer={"enumerate": "parallel"})
            return state, sample("y", dist.Normal(state), obs=y)

        sf.scan(step, 0, np.ones(9, "float32"))

    return funsor.log_density(funsor.enum(model, -1), (), {}, {})[0]


def level(a):
    def step(state, y):
        state = sample("level", dist.Normal(state, a))
        return state, sample("y", dist.Normal(state), obs=y)

    sf.scan(step, 0.0, np.ones(9, "float32"))


def two_lags(a):
    def step(lags, y):
        state = sample("level", dist.Normal(a * lags[0] - lags[1] / 2))
        return (state, lags[0]), sample("y", dist.Normal(state), obs=y)

    sf.scan(step, (0.0, 0.0), np.ones(9, "float32"))


def kalman(model):
    fast = sf.accelerate(model, 1.0)
    return lambda a: log_density(fast, (a,), {}, {})[0]


def counted(*names, **where):
    return lambda fn: count(program(fn, 0.5), *names, **where)


def steps_in_order(fn):
    return sum(loop_lengths(program(fn, 0.5)))


def steps_always_run(fn):
    return sum(loop_lengths(program(fn, 0.5), outside="cond"))


def longest_block(fn):
    return max(loop_lengths(program(fn, 0.5)))


def largest_array(fn):
    return max(var.aval.size for eqn, _ in program(fn, 0.5) for var in eqn.outvars)


def operations(fn):
    """Those that the result depends on, since XLA drops the rest."""
    graph = Graph(jax.make_jaxpr(lambda a: fn(a))(0.5))
    return sum(node.cost for node in ancestry(graph.outputs)[0])


def outer_products(fn):
    found = program(jax.grad(fn), 0.5)
    products = [x for x in found if x[0].primitive.name == "dot_general" and "scan" in x[1]]
    return sum(eqn.outvars[0].aval.shape == (40, 40) for eqn, _ in products)


def stored_for_the_gradient(fn):
    return sum(x.size for x in jax.tree.leaves(jax.eval_shape(lambda a: jax.vjp(fn, a)[1], 0.5)))


LONG = scanned(until_high, length=4000)
DEEP = {"favour_depth": True}
# The threshold, a value that turns it off, a function that it acts on, the work that it saves
# there, and other settings.
CASES = [
    (
        "worth_a_branch",
        NEVER,
        scanned(until_high, jnp.ones(20_000)),
        counted("tanh", outside="cond"),
        {},
    ),
    ("most_harmless_nodes", 0, scanned(adding_until), counted("gate", "stop_gradient"), {}),
    ("largest_constant", 0, scanned(until_data, 1.0), counted("gt"), {}),
    ("first_block", NEVER, LONG, steps_always_run, {}),
    ("block_growth", NEVER, LONG, longest_block, {}),
    (
        "largest_stored_block",
        NEVER,
        scanned(until_high, jnp.ones(16), 4000),
        stored_for_the_gradient,
        {},
    ),
    ("worth_blocks", NEVER, scanned(wide_and_free, None, 4000), largest_array, {}),
    ("most_elements_at_once", NEVER, scanned(wide_and_free, None, 40_000), largest_array, {}),
    ("longest_register", 1, scanned(register, jnp.ones(3)), steps_in_order, {}),
    ("hoist_factor", 0, scanned(driven), counted("exp", inside="scan"), {}),
    ("small_array", NEVER, sharing_a_matrix, outer_products, {}),
    (
        "small_array",
        NEVER,
        partial(sharing_a_matrix, strategy="sequential"),
        stored_for_the_gradient,
        {},
    ),
    (
        "heavy_recurrence",
        NEVER,
        partial(sharing_a_matrix, batch=[2]),
        counted("dot_general", outside="scan"),
        {},
    ),
    ("largest_inverse", 0, as_a_parallel_chain(solving), counted("triangular_solve"), {}),
    ("worth_compacting", NEVER, panel(False), operations, {}),
    ("compaction_overhead", NEVER, panel(False), operations, {}),
    ("compaction_overhead", NEVER, panel(True), operations, {}),
    ("largest_panel", 0, panel(False), operations, {"largest_constant": 0}),
    ("most_states_without_matmul", 0, hidden_markov, counted("dot_general", inside="scan"), {}),
    ("most_tree_states", 0, hidden_markov, steps_in_order, DEEP),
    ("most_tree_elements", 0, hidden_markov, steps_in_order, DEEP),
    ("favour_depth", False, hidden_markov, steps_in_order, DEEP),
    ("most_unrolled_columns", 0, level, counted("dot_general", outside="cond"), {}),
    ("most_unrolled", 0, level, counted("dot_general", outside="cond"), {}),
    ("most_pairings", 0, two_lags, steps_always_run, {}),
]


@pytest.mark.slow_after(4)
@pytest.mark.parametrize(
    ("name", "off", "function", "work", "others"), CASES, ids=[x[0] for x in CASES]
)
def test_it_saves_work_and_keeps_the_value(name, off, function, work, others):
    def measured(**changes):
        with tuned(**{"favour_depth": False, **others, **changes}):
            fn = kalman(function) if function in (level, two_lags) else function
            return work(fn), jax.jit(lambda a: fn(a))(0.5)

    (saving, value), (plain, expected) = measured(), measured(**{name: off})
    assert saving < plain
    np.testing.assert_allclose(value, expected, rtol=1e-4)


def test_recentring_keeps_the_density_of_a_high_level_accurate():
    y = np.float32(1e6 + np.random.default_rng(0).normal(size=50).cumsum())

    def model():
        def step(state, y_t):
            state = sample("level", dist.Normal(state, 0.3))
            return state, sample("y", dist.Normal(state, 0.1), obs=y_t)

        sf.scan(step, 1e6, y)

    covariance = 0.09 * np.minimum.outer(*[np.arange(1, 51)] * 2) + 0.01 * np.eye(50)
    expected = stats.multivariate_normal(cov=covariance).logpdf(y.astype(float) - 1e6)
    with tuned(largest_rounding=np.inf):
        assert abs(log_density(sf.accelerate(model), (), {}, {})[0] - expected) > 0.1
    assert abs(log_density(sf.accelerate(model), (), {}, {})[0] - expected) < 0.01


def test_every_threshold_that_shapes_a_program_has_a_case():
    others = {field.name for field in fields(Tuning)} - {case[0] for case in CASES}
    of_the_planner = {"large_state", "most_filtering_work", "most_basis_entries", "shortest_window"}
    assert others == {"largest_rounding", "worth_optimising", "batch_bytes", *of_the_planner}
