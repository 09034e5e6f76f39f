"""Dead code cannot poison a value or a derivative, and a live NaN is never hidden."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density

import scanflow as sf

# Each program is x ** 2.5 where x is positive and x ** 3 elsewhere. What it does not run would
# make NaN or inf there, in the value and in every derivative.
POINTS = np.array([-2.0, 0.0, 4.0], np.float32)
EXPECTED = np.array([[-8, 0, 32], [12, 0, 20], [-12, 0, 7.5], [6, 6, 0.9375]])


def power(x):
    return jnp.exp(2.5 * jnp.log(x))


def by_cond(x):
    return sf.cond(x > 0, power, lambda x: x**3, x)


def by_closure(x):
    return sf.cond(x > 0, lambda: power(x), lambda: x**3)


def by_switch(x):
    return sf.switch(2 * (x > 0), [lambda x: x**3, lambda x: x / 0, power], x)


def by_return(x):
    @sf.early_return
    def guarded():
        sf.return_if(x <= 0, x**3)
        return power(x)

    return guarded().value


def by_value_of_a_return_that_does_not_fire(x):
    @sf.early_return
    def guarded():
        sf.return_if(x > 0, power(x))
        return x**3

    return guarded().value


def by_return_on_a_computed_nan(x):
    @sf.early_return
    def guarded():
        candidate = power(x) * x / x
        sf.return_if(~jnp.isfinite(candidate), x**3)
        return candidate

    return guarded().value


def by_while_loop(x):
    def body(carry):
        return -1.0, power(carry[0])

    return sf.while_loop(lambda carry: carry[0] > 0, body, (x, x**3), max_steps=3)[1]


def by_break_in_a_branch(x):
    def step(_, __):
        sf.cond(x <= 0, lambda: sf.break_if(True), lambda: None)
        return power(x), None

    return sf.scan(step, x**3, length=2)[0]


def by_sites(x):
    def when_positive():
        numpyro.factor("power", power(x) - dist.Exponential(x).log_prob(1.0))
        numpyro.sample("wait", dist.Exponential(x), obs=1.0)

    def model():
        sf.cond(x > 0, when_positive, lambda: numpyro.factor("cube", x**3))

    return log_density(model, (), {}, {})[0]


PROGRAMS = [
    by_cond,
    by_closure,
    by_switch,
    by_return,
    by_value_of_a_return_that_does_not_fire,
    by_return_on_a_computed_nan,
    by_while_loop,
    by_break_in_a_branch,
    by_sites,
]
BATCHINGS = {"one by one": jax.lax.map, "vmap": lambda f, xs: jax.vmap(f)(xs), "sf.map": sf.map}


def derivatives(f, x):
    """Orders 0 to 2, each in both modes, for an `f` that acts on each element of `x` alone."""

    def backward(g):
        return jax.grad(lambda x: g(x).sum())

    def forward(g):
        return lambda x: jax.jvp(g, (x,), (jnp.ones_like(x),))[1]

    first = [backward(f), forward(f)]
    return jnp.stack([g(x) for g in (f, *first, backward(first[0]), forward(first[0]))])


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_two_orders_in_both_modes(program, batching):
    got = jax.jit(lambda xs: derivatives(lambda xs: BATCHINGS[batching](program, xs), xs))(POINTS)
    assert_allclose(got, EXPECTED[[0, 1, 1, 2, 2]], rtol=1e-5)


@pytest.mark.parametrize("program", [by_cond, by_return, by_while_loop])
def test_third_order_inside_vmap(program):
    third = jax.jit(jax.vmap(jax.jacfwd(jax.grad(jax.jacfwd(program)))))
    assert_allclose(third(POINTS), EXPECTED[3], rtol=1e-4)


@pytest.mark.parametrize("batching", ["vmap", "sf.map"])
def test_weight_shared_by_a_batch_gets_no_nan_from_dead_elements(batching):
    def total(weight):
        return BATCHINGS[batching](lambda x: by_closure(weight * x), POINTS)

    got = jax.jit(lambda weight: derivatives(lambda w: total(w).sum(), weight))(1.0)
    by_order = [EXPECTED[order] @ POINTS**order for order in (0, 1, 1, 2, 2)]
    assert_allclose(got, by_order, rtol=1e-5)


@pytest.mark.parametrize("padding", [np.nan, np.inf, -1.0])
def test_elementwise_branch_ignores_padded_observations_and_invalid_parameters(padding):
    present = np.array([True, False, True])
    waits, rates = np.array([0.5, padding, 2.0]), np.array([1.0, -3.0, 2.0])

    def log_likelihood(speed):
        def observe():
            numpyro.sample("wait", dist.Exponential(speed * rates), obs=waits)

        return log_density(lambda: sf.cond(present, observe, lambda: None), (), {}, {})[0]

    got = jax.jit(lambda speed: derivatives(log_likelihood, speed))(1.0)
    assert_allclose(got, [np.log(2) - 4.5, -2.5, -2.5, -2, -2], rtol=1e-6)


@pytest.mark.parametrize("batching", BATCHINGS)
def test_live_nan_stays(batching):
    @sf.early_return
    def root(x):
        sf.return_if(x > 9)
        return sf.cond(x < 1, jnp.sqrt, jnp.negative, x)

    got = BATCHINGS[batching](lambda x: root(x).value, jnp.array([-1.0, 4.0, 10.0]))
    assert_allclose(got, [np.nan, -4, 0])


def test_live_nan_stays_under_an_elementwise_predicate():
    xs = jnp.array([np.nan, np.nan, 2.0])
    got = sf.cond(jnp.array([True, False, True]), jnp.negative, jnp.zeros_like, xs)
    assert_allclose(got, [np.nan, 0, -2])
