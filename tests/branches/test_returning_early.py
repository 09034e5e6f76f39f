"""`early_return` and `return_if`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental import checkify
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer.util import potential_energy
from scipy import stats
from support.work_counter import WorkCounter

import scanflow as sf

MESSAGES = {1: "not positive", 2: "logarithm is negative", 3: "root is too large"}

# Input, value, code, slope.
OUTCOMES = [
    (-2.0, 0.0, 1, 0.0),
    (0.5, np.log(0.5), 2, 2.0),
    (np.exp(9.0), 6.0, 3, 1 / (3 * np.exp(9.0))),
    (np.exp(0.25), np.log(1.5), 0, -1 / (1.5 * np.exp(0.25))),
]


@sf.early_return
def pipeline(x):
    """Three stages, each of which would make NaN from what the one before rejects."""
    sf.return_if(x <= 0)
    x = jnp.log(x)
    sf.return_if(x < 0, x, code=2)
    x = jnp.sqrt(x)
    sf.return_if(x > 2, 2 * x, code=3)
    return jnp.log(2 - x)


def value_code_slope(x):
    (value, code), slope = jax.value_and_grad(lambda x: tuple(pipeline(x)), has_aux=True)(x)
    return value, code, slope


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("outcome", OUTCOMES, ids=["first", "second", "third", "none"])
def test_first_return_that_fires_gives_value_code_and_gradient(outcome, compile):
    x, *expected = outcome
    assert_allclose(compile(value_code_slope)(jnp.float32(x)), expected, rtol=1e-5)


def test_each_element_of_a_batch_returns_on_its_own():
    xs, *expected = np.array(OUTCOMES, np.float32).T
    assert_allclose(jax.jit(jax.vmap(value_code_slope))(xs), expected, rtol=1e-5)

    result = sf.map(pipeline, xs)
    assert_allclose(result.value, expected[0], rtol=1e-5)
    assert_array_equal(result.ok, [False, False, False, True])


def test_result_and_the_wrapped_function_keep_their_faces():
    result = jax.jit(pipeline)(x=0.5)
    assert isinstance(result, sf.Result)
    assert (result.code, result.code.dtype, result.ok) == (2, jnp.int32, False)
    assert pipeline.__name__ == "pipeline"
    assert pipeline.__doc__.startswith("Three stages")


def test_function_without_a_return_has_code_zero():
    assert sf.early_return(lambda x, *, by: x + by)(1.0, by=2.0) == (3.0, 0)


def test_code_may_be_computed():
    @sf.early_return
    def relay(code):
        sf.return_if(code != 0, -1.0, code=code)
        return 1.0

    result = jax.vmap(relay)(jnp.array([4, 0, 9]))
    assert_array_equal(result.value, [-1, 1, -1])
    assert_array_equal(result.code, [4, 0, 9])


@pytest.mark.parametrize("pred", [True, jnp.array(True)], ids=["python", "array"])
def test_missing_value_is_zeros_of_the_final_structure(pred):
    @sf.early_return
    def fit():
        sf.return_if(pred, code=5)
        return {"weights": jnp.ones(3), "steps": 7}

    result = fit()
    assert result.code == 5
    assert_array_equal(result.value["weights"], np.zeros(3, np.float32), strict=True)
    assert result.value["steps"] == 0


def test_returned_value_is_promoted():
    @sf.early_return
    def fit():
        sf.return_if(jnp.array(True), 2)
        return jnp.ones(3)

    assert_array_equal(fit().value, np.full(3, 2, np.float32), strict=True)


@pytest.mark.parametrize(("target", "expected"), [(5, ((1, 2), 6)), (20, ((-1, -1), 0))])
def test_return_leaves_two_loops_and_a_branch(target, expected):
    grid = jnp.array([[1, 2, 3], [4, 9, 5], [5, 5, 8]])

    @sf.early_return
    def find(target):
        def search_row(i, row):
            def search_cell(j, cell):
                sf.cond(cell == target, lambda: sf.return_if(True, (i, j), code=6), lambda: None)
                return j + 1, None

            sf.scan(search_cell, 0, row)
            return i + 1, None

        sf.scan(search_row, 0, grid)
        return -1, -1

    assert jax.jit(find)(target) == expected


def test_return_binds_to_the_nearest_function():
    @sf.early_return
    def outer(x):
        inner = pipeline(x)
        sf.return_if(inner.code == 2, inner.value, code=20)
        return inner.value + 100

    result = jax.vmap(outer)(jnp.array([-1.0, 0.5]))
    assert_allclose(result.value, [100, np.log(0.5)])
    assert_array_equal(result.code, [0, 20])


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x: lax.fori_loop(0, 2, lambda _, x: f(x), x),
        lambda f: lambda x: lax.while_loop(lambda x: x < 2, f, x),
        lambda f: lambda x: lax.cond(x > 0, f, jnp.negative, x),
    ],
    ids=["jit", "checkpoint", "fori_loop", "while_loop", "cond"],
)
def test_return_inside_plain_jax_is_honoured_or_refused(wrap):
    def stage(x):
        sf.return_if(x > 0, -x, code=3)
        return x + 1

    wrapped = wrap(stage)
    # A second call finds JAX's cached trace, where `stage` itself does not run.
    for _ in range(2):
        try:
            result = sf.early_return(wrapped)(jnp.float32(1))
        except (ValueError, TypeError) as refusal:
            assert "return_if" in str(refusal)
        else:
            assert result == (-1.0, 3)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_work_after_a_return_is_skipped(transform):
    counter = WorkCounter()

    @sf.early_return
    def guarded(x):
        sf.return_if(x < 0, 2 * x)
        return counter(x) ** 2

    run = jax.jit(transform(lambda x: guarded(x).value))
    assert counter.during(run, -1.0) == 0
    assert counter.during(run, 1.0) > 0


def test_check_raises_the_message_of_the_code():
    pipeline(np.e).check(MESSAGES)
    with pytest.raises(ValueError, match="logarithm is negative"):
        pipeline(0.5).check(MESSAGES)


def test_check_does_not_pass_a_code_that_has_no_message():
    with pytest.raises(ValueError, match="2"):
        pipeline(0.5).check({1: "not positive"})


def test_check_composes_with_checkify():
    checked = jax.jit(checkify.checkify(lambda x: pipeline(x).check(MESSAGES)))

    assert checked(np.e)[0].get() is None
    assert "not positive" in checked(-1.0)[0].get()
    assert "root is too large" in jax.vmap(checked)(jnp.array([np.e, 1e4]))[0].get()


@pytest.mark.parametrize("dose", [-0.5, 0.5])
def test_sites_after_a_return_are_dead(dose):
    @sf.early_return
    def model():
        dose = numpyro.sample("dose", dist.Normal(0, 2))
        sf.return_if(dose < 0)
        effect = numpyro.sample("effect", dist.Normal(jnp.sqrt(dose), 0.5))
        return numpyro.sample("y", dist.Normal(effect), obs=1.0)

    point = {"dose": dose, "effect": 0.8}
    trace = handlers.trace(handlers.substitute(model, point)).get_trace()

    rest = stats.norm.logpdf(0.8)
    if dose > 0:
        rest = stats.norm.logpdf(0.8, np.sqrt(dose), 0.5) + stats.norm.logpdf(1.0, 0.8)
    assert [bool(sf.live(trace[name])) for name in trace] == [True, dose > 0, dose > 0]
    energy = potential_energy(model, (), {}, point)
    assert_allclose(-energy, stats.norm.logpdf(dose, 0, 2) + rest, rtol=1e-6)
