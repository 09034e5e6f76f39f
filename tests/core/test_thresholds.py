"""Each optimisation acts as released: the threshold that turns it off gives another program."""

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

import scanflow as sf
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


def counting(a, count, x):
    sf.break_if(count > a)
    return count + 1, a * x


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


def sharing_a_matrix(a):
    weights = a * jnp.eye(40)

    def step(state, x):
        sf.break_if(state[0] > 9)
        hidden = weights @ state
        return jnp.tanh(hidden + x), jnp.log(hidden)

    return sf.scan(step, jnp.ones(40), np.ones(9, "float32"))[1].sum()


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


# The threshold, a function that it acts on, the value that turns it off, and other settings.
CASES = [
    ("worth_a_branch", scanned(until_high, jnp.ones(20_000)), NEVER, {}),
    ("most_harmless_nodes", scanned(adding_until), 0, {}),
    ("largest_unfrozen", scanned(counting, 0), 0, {}),
    ("largest_constant", scanned(until_data, 1.0), 0, {}),
    ("first_block", scanned(until_high, length=4000), NEVER, {}),
    ("block_growth", scanned(until_high, length=4000), NEVER, {}),
    ("largest_stored_block", scanned(until_high, length=4000), 0, {}),
    ("worth_blocks", scanned(wide_and_free, None, 4000), NEVER, {}),
    ("most_elements_at_once", scanned(wide_and_free, None, 40_000), NEVER, {}),
    ("longest_register", scanned(register, jnp.ones(3)), 1, {}),
    ("hoist_factor", scanned(driven), 0, {}),
    ("small_array", sharing_a_matrix, NEVER, {}),
    ("heavy_recurrence", sharing_a_matrix, NEVER, {}),
    ("worth_compacting", panel(False), NEVER, {}),
    ("compaction_cost", panel(False), NEVER, {}),
    ("compact_recurrence_cost", panel(True), NEVER, {}),
    ("largest_panel", panel(False), 0, {}),
    ("most_states_without_matmul", hidden_markov, 0, {}),
    ("most_tree_states", hidden_markov, 0, {"favour_depth": True}),
    ("most_tree_elements", hidden_markov, 0, {"favour_depth": True}),
    ("favour_depth", hidden_markov, True, {}),
    ("most_unrolled_columns", level, 0, {}),
    ("most_unrolled", level, 0, {}),
    ("largest_rounding", level, 0, {}),
    ("most_pairings", two_lags, 0, {}),
]


@pytest.mark.parametrize(("name", "function", "off", "others"), CASES, ids=[x[0] for x in CASES])
def test_turning_it_off_changes_the_program(name, function, off, others):
    def program(**changes):
        with tuned(**{"favour_depth": False, **others, **changes}):
            traced = kalman(function) if function in (level, two_lags) else function
            return str(jax.make_jaxpr(lambda a: traced(a))(0.5))

    assert program() == program() != program(**{name: off})


def test_every_threshold_that_shapes_a_program_has_a_case():
    others = {field.name for field in fields(Tuning)} - {case[0] for case in CASES}
    assert others == {"worth_optimising", "batch_bytes"}
