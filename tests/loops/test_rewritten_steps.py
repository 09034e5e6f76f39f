"""Indexing, solves and shared matrices take other forms, with the plain loop's numbers."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import sample
from numpyro.contrib import funsor
from scipy import linalg, stats
from support.jaxprs import count, program
from support.runs import as_a_parallel_chain

import scanflow as sf
from scanflow._tuning import tuning

INDEXING = {
    "read": lambda q, i, j: q[i, 1],
    "read a row": lambda q, i, j: q[i],
    "read a column": lambda q, i, j: q[:, j],
    "read an entry": lambda q, i, j: q[i, j],
    "read a window": lambda q, i, j: lax.dynamic_slice(q, (i, j), (2, 1)),
    "take": lambda q, i, j: jnp.take_along_axis(q[0], j[None], 0),
    "fill": lambda q, i, j: q.at[i, j].get(mode="fill", fill_value=7.0),
    "fill by default": lambda q, i, j: jnp.take(q[0], j),
    "set": lambda q, i, j: q.at[i, j].set(9),
    "set a column": lambda q, i, j: q.at[:, j].set(-q[:, 0]),
    "add": lambda q, i, j: q.at[i].add(q[0]),
    "add, clipped": lambda q, i, j: q.at[i, j].add(5, mode="clip"),
    "subtract": lambda q, i, j: q.at[i, j].subtract(5),
    "add twice": lambda q, i, j: q.at[jnp.stack([i, j])].add(1),
    "multiply": lambda q, i, j: q.at[i].multiply(2),
    "update": lambda q, i, j: lax.dynamic_update_slice(q, q[:1], (i, j)),
}


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint32"])
def test_indexing_a_small_array_in_and_out_of_bounds(dtype):
    table = np.arange(12).reshape(3, 4).astype(dtype)
    table[1, 2] = np.nan if dtype == "float32" else 100
    places = np.array(list(itertools.product(range(-5, 6), repeat=2)))

    @jax.jit
    def step(place):
        return {name: fn(jnp.asarray(table), *place) for name, fn in INDEXING.items()}

    found, expected = sf.map(step, places), list(map(step, places))
    for name, values in found.items():
        assert_array_equal(values, np.stack([x[name] for x in expected]), name, strict=True)


@pytest.mark.parametrize("extra", [0, 1])
def test_learners_with_missed_trials_and_padding(extra):
    arms, rng = tuning().small_array + extra, np.random.default_rng(0)
    choices, rewards = rng.integers(-1, 3, (3, 6)), rng.random((3, 6), "float32")
    rewards[0, 4:], rewards[2], rewards[choices < 0] = np.nan, np.nan, np.inf

    def trial(rate, greed, q, choice, reward):
        term = jax.nn.log_softmax(jnp.exp(greed) * q)[choice]
        return q.at[choice].add(rate * (jnp.sqrt(reward) - q[choice])), term

    def mapped(rates, greed):
        def step(rate, q, row):
            sf.break_if(jnp.isnan(row[1]))
            sf.continue_if(row[0] < 0)
            return trial(rate, greed, q, *row)

        def person(own):
            return sf.scan(partial(step, own[0]), jnp.zeros(arms), own[1:])[1]

        return sf.map(person, (rates, choices, rewards)).sum()

    def in_python(rates, greed):
        total = 0.0
        for rate, *rows in zip(rates, choices, rewards, strict=True):
            q = jnp.zeros(arms)
            for choice, reward in zip(*rows, strict=True):
                if np.isnan(reward):
                    break
                if choice >= 0:
                    q, term = trial(rate, greed, q, choice, reward)
                    total += term
        return total

    point = jnp.array([0.2, 0.5, np.nan]), 0.3
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(*point) for f in (mapped, in_python))
    jax.tree.map(partial(assert_allclose, rtol=1e-4), found, expected)
    assert bool(count(program(mapped, *point), "scatter-add")) == extra


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("size", [1, 5, 64, 65])
def test_a_shared_triangular_solve(size, float64):
    rng = np.random.default_rng(size)
    matrix, rows = rng.normal(size=(size, size)) / size + np.eye(size), rng.normal(size=(19, size))
    cases = list(itertools.product([False, True], repeat=3))

    @as_a_parallel_chain
    def solved(matrix):
        def step(b):
            return [
                jax.scipy.linalg.solve_triangular(matrix, b, int(trans), lower, unit)
                for trans, lower, unit in cases
            ]

        return jnp.stack(sf.map(step, rows))

    def expected(matrix):
        return np.stack([linalg.solve_triangular(matrix, rows.T, *case).T for case in cases])

    change = rng.normal(size=matrix.shape)
    value, slope = jax.jit(partial(jax.jvp, solved))((matrix,), (change,))
    assert_allclose(value, expected(matrix), atol=1e-12)
    ends = [expected(matrix + x * change) for x in (1e-6, -1e-6)]
    assert_allclose(slope, (ends[0] - ends[1]) / 2e-6, atol=1e-6)
    assert bool(count(program(solved, matrix), "scanflow_solve")) == (size <= 64)


@pytest.mark.parametrize(("size", "jitter"), [(8, 1e-2), (16, 1e-4), (16, 1e-5), (40, 1e-5)])
def test_a_shared_solve_is_as_accurate_as_substitution(size, jitter):
    times = np.linspace(0, 1, size)
    kernel = np.exp(-(np.subtract.outer(times, times) ** 2) / 0.18) + jitter * np.eye(size)
    factor = np.linalg.cholesky(kernel).astype("float32")
    rows = np.float32(np.random.default_rng(0).normal(size=(5, size)) @ factor.T)
    solve = partial(jax.scipy.linalg.solve_triangular, jnp.asarray(factor), lower=True)
    solve_all = as_a_parallel_chain(partial(sf.map, solve))
    exact = linalg.solve_triangular(factor.astype(float), rows.T, lower=True).T
    plain = linalg.solve_triangular(factor, rows.T, lower=True).T
    assert np.abs(solve_all(rows) - exact).max() < 3 * np.abs(plain - exact).max()
    rows[0, 3:], rows[1, 3] = np.nan, np.inf  # which no earlier entry reads
    assert_allclose(solve_all(rows)[:, :3], exact[:, :3], atol=0.01)


def test_a_shared_solve_among_elements_that_have_left():
    y = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("float32")
    y[2:, 1], y[:, 2] = np.nan, np.nan

    @as_a_parallel_chain
    def total(scale):
        def step(_, y_t):
            sf.break_if(jnp.isnan(y_t[:, 0]))
            return None, dist.MultivariateNormal(scale_tril=scale * jnp.tri(2)).log_prob(y_t)

        return sf.scan(step, None, y)[1].sum()

    def expected(scale):
        law = stats.multivariate_normal(cov=scale**2 * np.tri(2) @ np.tri(2).T)
        return law.logpdf(y[~np.isnan(y[..., 0])]).sum()

    slope = (expected(0.7001) - expected(0.6999)) / 2e-4
    assert_allclose(jax.jit(jax.value_and_grad(total))(0.7), [expected(0.7), slope], rtol=1e-4)
    assert not count(program(jax.grad(total), 0.7), "triangular_solve")


def twice(fn):
    return lambda x: jax.jvp(jax.grad(fn), (x,), (jnp.cos(x),))


def over_chains(fn):
    return lambda x: jax.vmap(jax.grad(fn))(jnp.stack([x, -x]))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("transform", [jax.value_and_grad, twice, jax.jacfwd, over_chains])
@pytest.mark.parametrize("stop", [5, 0])
def test_a_recurrence_through_a_shared_matrix(transform, stop, each_tuning, float64):
    rng = np.random.default_rng(0)
    weights, xs = rng.normal(size=(6, 6)) / 2, rng.random((8, 6))
    xs[1, 0], xs[stop:] = -1, np.nan

    def update(weights, carry, x):
        state, count, blank = carry
        hidden = jnp.tanh(weights @ state + jnp.sqrt(x * weights[0] ** 2))
        # No tangent reaches `blank`, whose root has an infinite slope.
        return (hidden + jnp.sqrt(blank), count + 1, blank * x[0]), (hidden**2).sum() * count

    def looped(weights):
        def step(carry, x):
            sf.break_if(jnp.isnan(x[1]) | (carry[0].sum() > 99))
            sf.continue_if(x[0] < 0)
            return update(weights, carry, x)

        last, ys = sf.scan(step, (weights[1], 0, 0.0), xs)
        return last[0].prod() + ys.sum()

    def in_python(weights):
        carry, total = (weights[1], 0, 0.0), 0.0
        for x in (x for x in xs[:stop] if x[0] >= 0):
            carry, y = update(weights, carry, x)
            total += y
        return carry[0].prod() + total

    found, expected = (jax.jit(transform(fn))(weights) for fn in (looped, in_python))
    jax.tree.map(partial(assert_allclose, atol=1e-10), found, expected)


@pytest.mark.slow
def test_visits_at_irregular_times_are_compacted_for_their_cost(processor):
    rng = np.random.default_rng(0)
    is_live = np.arange(8) < rng.integers(1, 6, (20, 1))
    gaps, y = np.where(is_live, rng.random((2, 20, 8)), np.nan).astype("float32")
    generator = np.array([[-1, 1, 0], [0, -2, 2], [0, 0, 0]], "float32")  # it forbids some moves

    def model(speed):
        def visit(state, row):
            sf.break_if(jnp.isnan(row[0]))
            law = dist.Categorical(jax.scipy.linalg.expm(speed * generator * row[0])[state])
            state = sample("state", law, infer={"enumerate": "parallel"})
            sample("y", dist.Normal(state), obs=row[1])
            return state, None

        sf.map(lambda own: sf.scan(visit, 0, own), (gaps, y))

    def expected(speed):
        total = 0.0
        for own in np.stack([gaps, y], -1).astype(float):
            weights = np.eye(3)[0]
            for gap, value in own[~np.isnan(own[:, 0])]:
                weights = weights @ linalg.expm(speed * gap * generator)
                weights *= stats.norm.pdf(value, np.arange(3))
            total += np.log(weights.sum())
        return total

    def density(speed):
        return funsor.log_density(funsor.enum(model, -1), (speed,), {}, {})[0]

    slope = (expected(0.7001) - expected(0.6999)) / 2e-4
    assert_allclose(jax.jit(jax.value_and_grad(density))(0.7), [expected(0.7), slope], rtol=1e-3)
    assert f"only the {is_live.sum()} live entries" in str(sf.explain(model, 0.7))
