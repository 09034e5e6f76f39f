"""Chains as users meet them: under `initialize_model` and ELBOs, beside traces and later code."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import deterministic, handlers, infer, plate, sample
from numpyro.contrib import funsor
from numpyro.infer.util import initialize_model
from support.brute_force import (
    BruteForce,
    check_against_brute_force,
    on_scanflow,
    summed_log_density,
)
from support.small_chains import PANEL, PARAMS, SERIES, Chain

import scanflow as sf

pytestmark = pytest.mark.slow_after(1)

KEY, SUMMED = jax.random.key(0), {"enumerate": "parallel"}
GAPS = np.where([[1, 0, 0], [0, 0, 1], [1, 1, 1]], np.nan, PANEL)


def panel(m, through, leave, first, reads_last):
    chain = Chain(m)

    def step(state, y):
        if leave in ("skip", "break"):
            (m.continue_if if leave == "skip" else m.break_if)(m.np.isnan(y))
        state = chain.move(state)
        chain.emit(state, y)
        if leave == "late break":
            m.break_if(y > 1)
        return state, None

    def subject(y):
        start = m.sample("first", m.Bernoulli(0.3)) if first else m.np.zeros(y.shape[1:], int)
        last, _ = m.scan(step, start, y)
        if reads_last:
            chain.emit(last, 0.3, "end")

    data = (PANEL if leave == "late break" else GAPS)[: 3 - first]
    if through == "map":
        m.map(subject, data)
    else:
        with m.plate("subjects", len(data)):
            m.broadcast(subject, data)


@pytest.mark.parametrize("reads_last", [False, True])
@pytest.mark.parametrize(
    ("through", "leave", "first"),
    [
        ("map", "skip", True),
        ("plate", "late break", True),
        ("plate", "skip", True),
        ("map", "late break", False),
        ("plate", "break", False),
    ],
)
@pytest.mark.slow
def test_ragged_panels_and_enumerated_first_states(through, leave, first, reads_last, float64):
    check_against_brute_force(
        partial(panel, through=through, leave=leave, first=first, reads_last=reads_last), PARAMS
    )


@pytest.mark.slow
def test_a_map_of_chains_starts_under_nuts():
    model = partial(panel, through="map", leave="break", first=False, reads_last=False)
    potential = initialize_model(KEY, on_scanflow(model)).potential_fn
    assert_allclose(-potential(PARAMS), BruteForce(model, PARAMS).log_density, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["break", "late break", "first", "map"])
def test_no_table_has_two_axes_of_states_and_one_of_time(variant, optimised):
    states, length = 24, 400

    def model(moves):
        def step(state, y):
            if variant == "break":
                sf.break_if(y > 9)
            state = sample("z", dist.Categorical(moves[state]))
            sample("y", dist.Normal(state), obs=y)
            if variant == "late break":
                sf.break_if(y > 9)
            return state, None

        def chain(y):
            sf.scan(
                step,
                sample("first", dist.Categorical(moves[0])) if variant in ("first", "map") else 0,
                y,
            )

        y = np.linspace(0, 10, length)
        sf.map(chain, y[None]) if variant == "map" else chain(y)

    gradient = jax.jit(jax.grad(lambda moves: summed_log_density(partial(model, moves))))
    memory = gradient.lower(jnp.eye(states)).compile().memory_analysis().temp_size_in_bytes
    assert memory < 4 * length * states**2


@pytest.mark.parametrize(
    "mix", [lambda z: z[np.array([1, 2, 0])], lambda z: z + (z > 0).any(), lambda z: z[z]]
)
def test_members_that_read_each_other_are_refused(mix):
    def step(state, y):
        with plate("members", 3):
            state = sample("z", dist.Bernoulli(0.2 + 0.3 * mix(state)))
            sample("y", dist.Normal(state), obs=y)
        return state, None

    with pytest.raises(ValueError, match="'z' is summed out for each element"):
        jax.eval_shape(lambda: summed_log_density(lambda: sf.scan(step, np.zeros(3, int), PANEL)))


@pytest.mark.parametrize("read", [0, 1])
def test_the_enumerating_elbo_with_chains_that_are_read_only_afterwards(read):
    def model(m):
        def step(state, _):
            return [
                m.sample(name, m.Bernoulli(0.2 + 0.5 * x))
                for name, x in zip("ab", state, strict=True)
            ], None

        m.sample("end", m.Normal(2.0 * m.scan(step, [0, 1], None, 2)[0][read], 1.0), obs=1.5)

    loss = infer.TraceEnum_ELBO(max_plate_nesting=0).loss(KEY, {}, on_scanflow(model), lambda: None)
    assert_allclose(-loss, BruteForce(model, {}).log_density, rtol=1e-5)


def test_an_analytic_divergence_under_the_enumerating_elbo():
    def series(loc, **infer):
        sf.scan(lambda _, x: (None, sample("x", dist.Normal(loc * x), infer=infer)), None, SERIES)

    model, elbo = partial(series, 0.0), infer.TraceEnum_ELBO(max_plate_nesting=0)
    assert_allclose(
        elbo.loss(KEY, {}, model, partial(series, 1.0, kl="analytic")),
        (SERIES**2).sum() / 2,
        rtol=1e-5,
    )


def states_of(y=SERIES, length=None):
    def step(state, y):
        state = sample("z", dist.Bernoulli(0.2 + 0.5 * state), infer=SUMMED)
        sample("y", dist.Normal(3.0 * state - 1.5, 0.1), obs=y)
        return state, state

    return sf.scan(step, 0, y, length=length)[1]


@pytest.mark.parametrize(
    "tidy",
    [lambda x: jnp.append(0, x), lambda x: [2 * z for z in x], lambda x: jnp.cumsum(x.T) * x],
)
def test_states_may_be_tidied_for_the_return_value_but_not_for_a_site(tidy):
    def model():
        return tidy(states_of())

    def reads_them():
        sample("total", dist.Normal(sum(model())), obs=1.0)

    expected = summed_log_density(states_of)
    for _ in range(2):
        assert_allclose(summed_log_density(model), expected)
        with pytest.raises(ValueError, match="'z'.*summed out"):
            summed_log_density(reads_them)
    decoded = funsor.infer_discrete(model, -1, temperature=0)()
    assert np.sign(decoded[-4:]).tolist() == (SERIES > 0).tolist()


def test_the_tail_of_a_short_condition_is_drawn_given_its_states():
    model = handlers.condition(partial(states_of, None, 3), {"y": jnp.array([1.5])})
    found = infer.Predictive(model, num_samples=50, infer_discrete=True, return_sites=["y", "z"])(
        KEY
    )
    assert_allclose(found["y"], 3.0 * found["z"] - 1.5, atol=0.5)


@pytest.mark.slow
def test_a_decoder_and_a_users_trace_ignore_the_inference_around_them():
    tempered, seen = handlers.scale(states_of, 0.01), []
    infer.TraceEnum_ELBO(max_plate_nesting=0).loss(
        KEY, {}, lambda: None, lambda: seen.append(sf.smooth(tempered, {})["z"])
    )
    assert_allclose(seen[-1].sum(-1), 1, rtol=1e-5)

    def model():
        with handlers.trace() as mine:
            states_of()
            sample("after", dist.Normal())
        deterministic("copy", mine["after"]["value"])

    found = infer.util.constrain_fn(
        funsor.enum(model, -1), (), {}, {"after": 0.5}, return_deterministic=True
    )
    assert found["copy"] == 0.5
