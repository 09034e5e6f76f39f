"""`safe_divide` is `a / b` wherever `b` is not zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scanflow as sf


def test_quotient_is_exact_and_broadcasts():
    a = jnp.array([1.0, -7.3, 0.0, np.inf, np.nan, 1e30])[:, None]
    b = jnp.array([3.0, -1e-30, np.inf, np.nan, 0.0, -0.0])
    assert_array_equal(sf.safe_divide(a, b), np.where(b == 0, 0, a / b), strict=True)


@pytest.mark.parametrize("fill", [-1, 0.5, np.nan, np.inf, np.array([4.0, 5.0, 6.0])])
def test_fill_stands_where_the_divisor_is_zero(fill):
    got = sf.safe_divide(jnp.array([1, 0, 3]), jnp.array([0, 0, 2]), fill=fill)
    assert_array_equal(got, np.where([True, True, False], fill, 1.5))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (3, 2),
        (jnp.int32(3), jnp.int32(2)),
        (jnp.float16(3), 2.0),
        (jnp.bfloat16(3), jnp.int32(2)),
        (jnp.float16(3), jnp.float32(2)),
        (jnp.array(True), jnp.array(True)),
        (jnp.complex64(3 + 1j), jnp.complex64(2j)),
    ],
)
def test_dtype_is_that_of_the_quotient(a, b):
    got, expected = sf.safe_divide(a, b), jnp.divide(a, b)
    assert (got, got.dtype) == (expected, expected.dtype)


def test_python_zero_divides_too():
    assert sf.safe_divide(1.0, 0) == 0


@pytest.mark.parametrize("differentiate", [jax.jacrev, jax.jacfwd])
def test_derivatives_of_three_orders_vanish_at_zero(differentiate):
    def derivative(point):
        return sf.safe_divide(*point, fill=2.0)

    for order, factorial in enumerate([1, 2, 6], start=1):
        derivative = differentiate(derivative)
        points = jnp.array([[3.0, 0.0], [0.0, 0.0], [3.0, 2.0]])
        *at_zero, elsewhere = jax.jit(jax.vmap(derivative))(points)
        assert_array_equal(at_zero, 0)
        assert_allclose(elsewhere[(1,) * order], 3 * (-1) ** order * factorial / 2 ** (order + 1))


def test_fill_has_a_gradient_where_it_is_used():
    slope = jax.grad(lambda fill: sf.safe_divide(1.0, jnp.array([0.0, 2.0, 0.0]), fill).sum())
    assert slope(5.0) == 2


def test_average_over_live_steps_that_may_be_none():
    def average(weight, xs):
        def step(_, x):
            sf.break_if(jnp.isnan(x))
            return None, weight * x

        _, ys, status = sf.scan(step, None, xs, with_status=True)
        return sf.safe_divide(ys.sum(), status.steps)

    xs = jnp.array([[1.0, 2.0, np.nan], [np.nan, 1.0, 1.0]])
    values, slopes = jax.vmap(jax.value_and_grad(average), (None, 0))(2.0, xs)
    assert_array_equal(values, [3, 0])
    assert_array_equal(slopes, [1.5, 0])
