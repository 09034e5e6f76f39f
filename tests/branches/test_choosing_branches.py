"""`cond` and `switch` as plain JAX: operands, outputs and predicates."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.work_counter import WorkCounter

import scanflow as sf

Point = namedtuple("Point", "x y")
YES, NO = jnp.array(True), jnp.array(False)


def never(*operands):
    raise AssertionError("this branch must not be traced")


@pytest.mark.parametrize("pred", [True, False])
@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_operands_and_outputs_are_any_pytrees(pred, compile):
    def shifted(point, options):
        return {"point": Point(point.x + options["by"], point.y), "note": None}

    def flipped(point, options):
        return {"point": Point(-point.x, point.y * options["by"]), "note": None}

    operands = Point(jnp.arange(3.0), 2.0), {"by": 5.0, "unused": None}
    got = compile(lambda pred: sf.cond(pred, shifted, flipped, *operands))(jnp.array(pred))
    jax.tree.map(assert_array_equal, got, (shifted if pred else flipped)(*operands))


def test_branches_may_take_no_operand_and_return_nothing():
    assert sf.cond(NO, lambda: 1.0, lambda: 2.0) == 2.0
    assert sf.cond(YES, lambda: None, lambda: None) is None


@pytest.mark.parametrize("operand", [3.0, None, (1.0, 2.0)])
def test_operand_keyword_passes_one_operand(operand):
    got = sf.cond(YES, lambda x: [x, 1], lambda x: [x, 2], operand=operand)
    assert got == [operand, 1]


@pytest.mark.parametrize(("pred", "expected"), [(YES, [0, 0, 0]), (NO, [0.5, 1.5, 2.5])])
def test_outputs_are_promoted_in_shape_and_dtype(pred, expected):
    got = sf.cond(pred, lambda: 0, lambda: jnp.arange(3) + 0.5)
    assert (got.shape, got.dtype) == ((3,), jnp.float32)
    assert_array_equal(got, expected)


def test_outputs_broadcast_against_each_other():
    branches = [lambda: jnp.array([[1], [2]]), lambda: jnp.ones(3), lambda: True]
    assert_array_equal(sf.switch(jnp.array(0), branches), [[1, 1, 1], [2, 2, 2]])
    assert_array_equal(sf.switch(jnp.array(2), branches), np.ones((2, 3)))


def test_python_scalar_does_not_widen_the_other_branch():
    assert sf.cond(YES, lambda: 1.5, lambda: jnp.float16(2)).dtype == jnp.float16


@pytest.mark.parametrize("pred", [True, 1, 7])
def test_python_predicate_never_traces_the_other_branch(pred):
    assert sf.cond(pred, lambda: "any object", never) == "any object"
    assert sf.cond(type(pred)(0), never, lambda: [1, 2]) == [1, 2]


@pytest.mark.parametrize(("index", "chosen"), [(-4, 0), (-1, 0), (0, 0), (1, 1), (2, 2), (9, 2)])
def test_switch_clamps_its_index(index, chosen):
    branches = [lambda x, k=k: x + 10 * k for k in range(3)]
    only_chosen = [branch if k == chosen else never for k, branch in enumerate(branches)]
    assert sf.switch(jnp.array(index), branches, 1) == 1 + 10 * chosen
    assert sf.switch(index, only_chosen, 1) == 1 + 10 * chosen


def test_switch_with_one_branch():
    assert sf.switch(jnp.array(3), [jnp.negative], 2.0) == -2.0


@pytest.mark.parametrize(("pred", "expected"), [(0, 2), (3, 1), (-1, 1)])
def test_integer_array_is_true_unless_zero(pred, expected):
    assert sf.cond(jnp.array(pred), lambda: 1, lambda: 2) == expected


def test_elementwise_predicate_lines_up_with_leading_axes():
    square = jnp.arange(9.0).reshape(3, 3)
    pred = jnp.array([True, False, True])
    expected = [-row if chosen else row for chosen, row in zip(pred, square, strict=True)]
    assert_array_equal(sf.cond(pred, jnp.negative, lambda x: x, square), expected)
    assert_array_equal(sf.cond(pred[:, None], jnp.negative, lambda x: x, square), expected)


def test_elementwise_switch_clamps_each_index():
    branches = [lambda x: x, lambda x: 10 * x, lambda x: 0]
    got = sf.switch(jnp.array([-1, 1, 5, 1]), branches, jnp.arange(1.0, 5.0))
    assert_array_equal(got, [1, 20, 0, 40])


@pytest.mark.parametrize("pred", [YES, NO])
def test_changing_an_operand_container_does_not_leak(pred):
    def grow(record):
        record["items"].append(10.0)
        return sum(record["items"])

    record = {"items": [1.0, 2.0]}
    assert sf.cond(pred, grow, grow, record) == 13.0
    assert record == {"items": [1.0, 2.0]}


def test_nested_branches_under_vmap():
    def classify(x):
        rest = [jnp.sin, jnp.square, lambda x: sf.cond(x > 2.5, jnp.log, jnp.sqrt, x)]
        return sf.cond(x < 0, jnp.exp, lambda x: sf.switch(jnp.int32(x), rest, x), x)

    xs = jnp.array([-1.0, 0.5, 1.5, 2.2, 4.0])
    got = jax.jit(jax.vmap(classify))(xs)
    assert_allclose(got, [np.exp(-1), np.sin(0.5), 1.5**2, np.sqrt(2.2), np.log(4)], rtol=1e-6)


def test_exits_in_a_branch_bind_to_the_loop_around_it():
    def step(total, x):
        sf.cond(x < 0, lambda: sf.continue_if(x > -5), lambda: sf.break_if(x > 5, code=4))
        return total + x, x

    xs = jnp.array([1.0, -2.0, -7.0, 9.0, 1.0])
    total, ys, status = sf.scan(step, 0.0, xs, with_status=True)

    assert (total, status.code) == (-6.0, 4)
    assert_array_equal(ys, [1, 0, -7, 0, 0])


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_the_branch_not_taken_does_no_work(transform):
    counter = WorkCounter()
    run = jax.jit(transform(lambda x: sf.cond(x > 0, lambda x: counter(x) ** 2, jnp.sin, x)))
    assert counter.during(run, -1.0) == 0
    assert counter.during(run, 1.0) > 0
