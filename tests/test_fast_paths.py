"""Each fast path is pinned by counting work, and gives the numbers of the plain loop."""

from itertools import takewhile

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, handlers, plate, sample
from numpyro.contrib import funsor
from numpyro.infer.util import log_density
from support.jaxprs import loop_lengths, program

import scanflow as sf

pytestmark = pytest.mark.slow_after(2)

T = 12
Y = np.random.default_rng(0).normal(size=(T, 3)).astype("float32")
LENGTHS = np.array([T, 5, 0])


def observe(loc, y, scale=1.0):
    return sample("y", dist.Normal(loc, scale), obs=y)


def previous_value(a, carry, t, y):
    return observe(a * carry, y)


def derived_value(a, carry, t, y):
    return jnp.tanh(a * observe(carry, y))


def array_register(a, lags, t, y):
    return jnp.concatenate([observe(a * lags[0] - lags[3], y)[None], lags[:-1]])


def rolled_register(a, lags, t, y):
    return jnp.roll(lags, -1, axis=0).at[-1].set(observe(a * lags[0], y) - a)


def tuple_register(a, lags, t, y):
    return observe(a * lags[0] + lags[1], y), lags[0]


def weighted_register(a, lags, t, y):
    weights = a / jnp.arange(1, len(lags) + 1)
    return jnp.concatenate([observe(weights @ lags, y)[:1], lags[:-1]])


def counter(a, count, t, y):
    observe(a * count, y)
    return count + 1


def last_positive(a, kept, t, y):
    return jnp.where(observe(a * kept, y) > 0, a * y, kept)


def total(a, running_total, t, y):
    return running_total + a * observe(a, y)


def random_walk(a, level, t, y):
    observe(level, y)
    return level + a * y


def variance(a, spread, t, y):
    return 0.2 + a * observe(0.0, y, jnp.sqrt(spread)) ** 2 + a * spread


def nonlinear(a, state, t, y):
    return jnp.tanh(a * state + observe(state, y))


ZEROS, LAGS = np.zeros(3, "float32"), np.ones((4, 3), "float32")
LOOP_FREE = [
    (previous_value, ZEROS),
    (derived_value, ZEROS),
    (array_register, LAGS),
    (rolled_register, LAGS),
    (tuple_register, (ZEROS, ZEROS + 1)),
    (weighted_register, np.arange(4, dtype="float32")),
    # A square table of lags would hide a swap of its axes from every shape check.
    (weighted_register, np.arange(T, dtype="float32")),
    (counter, 0),
    (last_positive, ZEROS),
    (total, ZEROS),
]
LINEAR = [(random_walk, ZEROS), (variance, ZEROS + 1)]


def objective(update, init, strategy):
    def model(a):
        def step(carry, row):
            return update(a, carry, *row), None

        last, _ = sf.scan(step, init, (np.arange(T), Y), strategy=strategy)
        sample("last", dist.Normal(), obs=sum(jnp.sum(leaf) for leaf in jax.tree.leaves(last)))

    return jax.value_and_grad(lambda a: log_density(model, (a,), {}, {})[0])


def in_python(update, init, steps=T):
    def density(a):
        carry, result = init, 0.0
        for t in range(steps):
            with handlers.trace() as trace:
                carry = update(a, jax.tree.map(jnp.asarray, carry), t, jnp.asarray(Y[t]))
            result += trace["y"]["fn"].log_prob(trace["y"]["value"]).sum()
        return result + dist.Normal().log_prob(sum(map(jnp.sum, jax.tree.leaves(carry))))

    return jax.value_and_grad(density)


def loops_in(function, *args):
    return jax.jit(function).lower(*args).as_text().count("stablehlo.while")


def assert_exact(update, init):
    expected = jax.jit(in_python(update, init))(0.3)
    for strategy in "auto", "sequential":
        assert_allclose(jax.jit(objective(update, init, strategy))(0.3), expected, rtol=2e-5)


@pytest.mark.parametrize(("update", "init"), LOOP_FREE)
def test_a_carry_that_follows_from_given_values_needs_no_loop(update, init, processor):
    assert loops_in(objective(update, init, "auto"), 0.3) == 0
    assert loops_in(objective(update, init, "sequential"), 0.3) > 0
    assert_exact(update, init)


@pytest.mark.parametrize(("update", "init"), LINEAR)
def test_a_linear_recurrence_needs_no_loop_on_an_accelerator(update, init, accelerator):
    assert not loop_lengths(program(objective(update, init, "auto"), 0.3), outside="cond")
    assert_exact(update, init)


@pytest.mark.parametrize(("update", "init"), [*LINEAR, (nonlinear, ZEROS)])
def test_a_true_recurrence_takes_one_loop_each_way(update, init, processor):
    assert loops_in(objective(update, init, "auto"), 0.3) == 2
    assert_exact(update, init)


@pytest.mark.parametrize("leave", [sf.break_if, sf.continue_if])
def test_exits_decided_by_data_need_no_loop(leave):
    def ragged(a, previous, t, y):
        leave(t >= LENGTHS)
        with plate("series", 3):
            return observe(a * previous, y)

    assert loops_in(objective(ragged, ZEROS, "auto"), 0.3) == 0
    values = [objective(ragged, ZEROS, strategy)(0.3) for strategy in ("auto", "sequential")]
    assert_allclose(*values, rtol=2e-5)


def test_a_register_that_decides_a_scalar_exit_needs_no_loop():
    def leaves_on_a_lag(a, lags, t, y):
        sf.break_if(lags[1, 0] < 0)
        return array_register(a, lags, t, y)

    stop = int(np.argmax(Y[:, 0] < 0)) + 2
    assert stop < T
    assert loops_in(objective(leaves_on_a_lag, LAGS, "auto"), 0.3) == 0
    expected = in_python(array_register, LAGS, stop)(0.3)
    assert_allclose(objective(leaves_on_a_lag, LAGS, "auto")(0.3), expected, rtol=2e-5)


@pytest.mark.parametrize("exit_at", [3, 191, 192, 193, 1600, 4000])
@pytest.mark.parametrize("width", [2, 40])
def test_blocks_give_the_masked_loop(exit_at, width):
    rng = np.random.default_rng(1)
    weights, xs = rng.normal(size=(width, width)) / width, rng.normal(size=(4000, width))
    xs[exit_at:] = np.nan

    def looped(weights):
        def step(state, x):
            sf.break_if(jnp.isnan(x).any())
            state = jnp.tanh(weights @ state + x)
            return state, (state**2).mean()

        last, ys = sf.scan(step, jnp.zeros(width), xs)
        return last.sum() + ys.sum()

    def live_part(weights):
        def step(state, x):
            state = jnp.tanh(weights @ state + x)
            return state, (state**2).mean()

        last, ys = jax.lax.scan(step, jnp.zeros(width), xs[:exit_at])
        return last.sum() + ys.sum()

    (value, gradient), expected = (
        jax.jit(jax.value_and_grad(f))(weights) for f in (looped, live_part)
    )
    assert_allclose(value, expected[0], rtol=1e-5)
    assert_allclose(gradient, expected[1], atol=1e-5 * np.abs(expected[1]).max())


@pytest.mark.parametrize("batched", [False, True])
def test_steps_after_an_exit_do_not_run(batched):
    seen = []

    def run(stop):
        def step(state, t):
            sf.break_if(t >= stop)
            jax.debug.callback(seen.append, t)
            return jnp.sin(state), None

        return sf.scan(step, 1.0, jnp.arange(8000))[0]

    jax.block_until_ready(jax.vmap(run)(jnp.array([20, 150])) if batched else run(150))
    jax.effects_barrier()
    assert sorted({int(t) for t in seen}) == list(range(150))


def test_an_append_only_loop_carries_no_buffer():
    def collect(a):
        def step(carry, x):
            kept, state = carry
            sf.break_if(state > 10)
            state = jnp.sin(a * state + x)
            return (sf.cond(x > 0, kept.append, lambda _: kept, state), state), None

        return sf.scan(step, (sf.Buffer.empty(4321, 0.0), 0.0), Y[:, 0])[0][0].data.sum()

    program = jax.jit(jax.grad(collect)).lower(0.3).as_text()
    loops = [line for line in program.splitlines() if "stablehlo.while" in line]
    assert loops and not any("4321" in line for line in loops)


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("method", ["sum", "marginalize", "whiten"])
def test_a_hidden_chain_keeps_no_buffer_in_the_loop(method, reverse):
    def model(a, capacity):
        def step(carry, y):
            hidden, state, kept = carry
            sf.break_if(y > 1.3)
            if method == "sum":
                hidden = sample("z", dist.Bernoulli(0.2 + 0.5 * hidden))
            else:
                hidden = sample("z", dist.Normal(hidden), infer={"accelerate": method})
            observe(hidden + state, y)
            state = jnp.sin(a * state + y)
            return (hidden, state, kept.append(state, y > 0) if capacity else kept), None

        init = 0, 0.0, sf.Buffer.empty(capacity, 0.0)
        kept = sf.scan(step, init, Y[:, 0], reverse=reverse)[0][2]
        factor("kept", (kept.data * jnp.arange(1, capacity + 1)).sum())

    def by_hand(a):
        state, kept = 0.0, []
        for y in takewhile(lambda y: y <= 1.3, Y[:: -1 if reverse else 1, 0]):
            state = jnp.sin(a * state + y)
            kept += [state] * int(y > 0)
        assert kept
        return sum(place * item for place, item in enumerate(kept, 1))

    def density(capacity):
        if method == "sum":
            summed = funsor.enum(funsor.config_enumerate(model), -1)
            return lambda a: funsor.log_density(summed, (a, capacity), {}, {})[0]
        fast = handlers.seed(sf.accelerate(model, 0.3, capacity), 0)
        sites = handlers.trace(fast).get_trace(0.3, capacity)
        origin = {name: 0 * x["value"] for name, x in sites.items() if name == "z_white"}
        return lambda a: log_density(fast.fn, (a, capacity), {}, origin)[0]

    with_buffer, without = (jax.jit(jax.value_and_grad(density(n))) for n in (4321, 0))
    loops = [x for x in with_buffer.lower(0.3).as_text().splitlines() if "stablehlo.while" in x]
    assert loops and not any("4321" in line for line in loops)
    added = np.subtract(with_buffer(0.3), without(0.3))
    assert_allclose(added, jax.value_and_grad(by_hand)(0.3), rtol=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("transitions", [[[0.7, 0.3], [0.4, 0.6]], [[0.7, 0.3], [0.0, 1.0]]])
def test_a_hidden_chain_needs_no_loop_on_an_accelerator(transitions, accelerator):
    transitions, y = jnp.array(transitions), Y[:, 0]

    def model(a):
        def step(state, y):
            state = sample("state", dist.Categorical(transitions[state]))
            observe(a * state, y)
            return state, None

        sf.scan(step, 0, y)

    def summed(a):
        return funsor.log_density(funsor.enum(funsor.config_enumerate(model), -1), (a,), {}, {})[0]

    def by_forward_recursion(a):
        weights = jnp.array([1.0, 0.0])
        for value in y:
            weights = (
                weights @ transitions * jnp.exp(dist.Normal(a * jnp.arange(2)).log_prob(value))
            )
        return jnp.log(weights.sum())

    assert loops_in(jax.grad(summed), 0.3) == 0
    found, expected = (jax.jit(jax.value_and_grad(f))(0.3) for f in (summed, by_forward_recursion))
    assert_allclose(found, expected, rtol=2e-5)
