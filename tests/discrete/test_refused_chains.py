"""What cannot be summed exactly is refused, by name."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from support.brute_force import summed_log_density

import scanflow as sf

SERIES = jnp.linspace(-1, 1, 200)


def assert_refused(model, naming, params=None):
    with pytest.raises((ValueError, TypeError), match=naming):
        jax.eval_shape(lambda: summed_log_density(model, params))


def flip(name="flip"):
    return numpyro.sample(name, dist.Bernoulli(0.4))


@pytest.mark.parametrize(
    ("start", "update", "read"),
    [
        (0, lambda count, z: count + z, lambda count: count),
        (0.0, lambda level, z: 0.9 * level + z, lambda level: level),
        (
            lambda: sf.Buffer.empty(200, 0),
            lambda buffer, z: buffer.append(z),
            lambda buffer: buffer.data.sum(),
        ),
    ],
    ids=["counter", "float recurrence", "buffer"],
)
def test_carry_that_accumulates_states(start, update, read):
    def step(carry, y):
        tally = update(carry["tally"], flip())
        numpyro.sample("y", dist.Normal(read(tally)), obs=y)
        return {"tally": tally}, None

    init = {"tally": start() if callable(start) else start}
    assert_refused(lambda: sf.scan(step, init, SERIES), "tally")


@pytest.mark.parametrize("source", ["output", "status"])
def test_later_site_that_uses_a_value_of_the_summed_states(source):
    def step(_, y):
        state = flip()
        sf.break_if((state == 1) & (y > 0))
        return None, state

    def model():
        _, states, status = sf.scan(step, None, SERIES, with_status=True)
        used = states.sum() if source == "output" else status.steps
        numpyro.sample("total", dist.Normal(used), obs=3.0)

    assert_refused(model, "total|flip")


def test_state_that_turns_on_too_many_conditions():
    def step(state, y):
        new = flip()
        for level in range(9):
            new = jnp.where(y > level / 9, 1 - new, new)
        numpyro.sample("y", dist.Normal(state), obs=y)
        return new, None

    assert_refused(lambda: sf.scan(step, 0, SERIES), "'flip' turns on more than 8 conditions")


def test_joint_state_too_large_gives_its_size():
    def step(previous, y):
        tables = [jax.nn.softmax(jnp.eye(10))[state] for state in previous]
        states = [numpyro.sample(f"z{i}", dist.Categorical(row)) for i, row in enumerate(tables)]
        numpyro.sample("y", dist.Normal(sum(states)), obs=y)
        return states, None

    assert_refused(lambda: sf.scan(step, [0] * 8, SERIES), r"100[,_ ]?000[,_ ]?000")


def support_by_branch():
    sf.cond(
        flip() == 1,
        lambda: numpyro.sample("amount", dist.HalfNormal()),
        lambda: numpyro.sample("amount", dist.Normal()),
    )


def support_by_state():
    def step(_, y):
        numpyro.sample("amount", dist.Uniform(0.0, 1.0 + flip()))
        return None, None

    sf.scan(step, None, SERIES)


@pytest.mark.parametrize(
    ("model", "shape"), [(support_by_branch, ()), (support_by_state, SERIES.shape)]
)
def test_continuous_support_that_depends_on_a_summed_variable(model, shape):
    assert_refused(model, "amount", {"amount": jnp.full(shape, 0.5)})
