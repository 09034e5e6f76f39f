"""`Buffer` against Python's list."""

import random
import warnings
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from numpy.testing import assert_allclose, assert_array_equal

import scanflow as sf

Record = namedtuple("Record", "time position")


def assert_holds(buffer, items, capacity, overflowed=False):
    assert (buffer.length, buffer.overflowed) == (len(items), overflowed)
    assert_array_equal(buffer.mask, np.arange(capacity) < len(items))
    assert_allclose(buffer.data, np.pad(np.array(items, float), (0, capacity - len(items))), 1e-6)


def test_empty_buffer_is_zeros_shaped_like_its_item():
    buffer = sf.Buffer.empty(4, Record(7, jnp.ones(2)))
    assert_array_equal(buffer.data.time, np.zeros(4, np.int32), strict=True)
    assert_array_equal(buffer.data.position, np.zeros((4, 2), np.float32), strict=True)
    assert buffer.to_list() == []


def test_of_gives_a_full_buffer():
    buffer = sf.Buffer.of(jnp.array([3.0, 4.0]))
    assert_holds(buffer, [3, 4], capacity=2)
    assert_holds(buffer.append(5.0), [3, 4], capacity=2, overflowed=True)


def test_append_and_clear_leave_the_old_buffer_alone():
    one = sf.Buffer.empty(2, 0.0).append(1.0)
    assert_holds(one.append(2.0), [1, 2], capacity=2)
    assert_holds(one.append(np.nan, when=False), [1], capacity=2)
    assert_holds(one.clear(), [], capacity=2)
    assert_holds(one.clear(when=False), [1], capacity=2)
    assert_holds(one, [1], capacity=2)


def test_only_an_append_that_happens_can_overflow():
    assert_holds(sf.Buffer.of(jnp.ones(1)).append(2.0, when=False), [1], capacity=1)
    assert_holds(sf.Buffer.empty(0, 0.0).append(2.0), [], capacity=0, overflowed=True)


def test_to_list_warns_of_an_overflow_which_clear_keeps():
    full = sf.Buffer.of(jnp.array([1.0]))
    with warnings.catch_warnings(action="error"):
        assert full.to_list() == [1.0]
    with pytest.warns(match="(?i)overflow|capacity"):
        assert full.append(2.0).clear().to_list() == []


@pytest.mark.parametrize("clears", [False, True], ids=["appends only", "appends and clears"])
@pytest.mark.parametrize("batching", ["vmap", "map"])
def test_random_operations_in_a_loop_match_a_list(clears, batching):
    rng, capacity = random.Random(0), 6
    operations = ["append"] * 6 + ["twice", "nothing", "skip", "break"] + ["clear"] * 2 * clears
    scripts = np.array([rng.choices(operations, k=9) for _ in range(40)])
    items = np.random.default_rng(0).normal(size=scripts.shape)

    def step(buffer, row):
        does, item = row
        buffer = buffer.append(item, when=~does["nothing"])
        sf.continue_if(does["skip"])
        sf.break_if(does["break"])
        buffer = sf.cond(does["twice"], lambda b: b.append(-item), lambda b: b, buffer)
        return buffer.clear(when=does["clear"]) if clears else buffer, None

    def run(rows):
        return sf.scan(step, sf.Buffer.empty(capacity, 0.0).append(9.0), rows)[0]

    run_all = jax.vmap(run) if batching == "vmap" else lambda rows: sf.map(run, rows)
    buffers = jax.device_get(jax.jit(run_all)(({op: scripts == op for op in operations}, items)))

    for i, script in enumerate(scripts):
        kept, overflowed = [9.0], False
        for operation, item in zip(script, items[i], strict=True):
            if operation == "break":
                break
            kept += {"nothing": [], "skip": [], "twice": [item, -item]}.get(operation, [item])
            overflowed |= len(kept) > capacity
            kept = [] if operation == "clear" else kept[:capacity]
        assert_holds(jax.tree.map(lambda leaf, i=i: leaf[i], buffers), kept, capacity, overflowed)


def test_step_may_read_the_buffer_that_it_appends_to():
    def step(buffer, _):
        return buffer.append(buffer.data.sum() + buffer.length), None

    buffer, _ = sf.scan(step, sf.Buffer.empty(5, 0.0).append(1.0), length=3)
    assert_holds(buffer, [1, 2, 5, 11], capacity=5)


def test_while_loop_may_stop_on_the_length():
    def body(buffer):
        return buffer.append(2.0)

    buffer = sf.while_loop(lambda b: b.length < 3, body, sf.Buffer.empty(5, 0.0), max_steps=9)
    assert_holds(buffer, [2, 2, 2], capacity=5)


def test_reverse_loop_appends_in_the_order_that_it_runs():
    start = sf.Buffer.empty(3, 0.0)
    buffer, _ = sf.scan(lambda b, x: (b.append(x), None), start, jnp.arange(4.0), reverse=True)
    assert_holds(buffer, [3, 2, 1], capacity=3, overflowed=True)


def test_trajectories_are_collected_in_a_buffer_of_buffers():
    events = np.array([0, 1, 1, 0, 0, 1, 0], bool)
    positions = np.arange(14.0).reshape(7, 2)

    def close_trajectory(current, finished):
        return current.clear(), finished.append(current)

    def step(carry, row):
        event, record = row
        current, finished = carry
        return sf.cond(
            event, close_trajectory, lambda *same: same, current.append(record), finished
        ), None

    @jax.jit
    def collect(positions):
        current = sf.Buffer.empty(4, Record(0, jnp.zeros(2)))
        start = current, sf.Buffer.empty(5, current)
        return sf.scan(step, start, (events, Record(jnp.arange(7), positions)))[0]

    current, finished = collect(positions)

    trajectories = [trajectory.to_list() for trajectory in [*finished.to_list(), current]]
    times = [[int(record.time) for record in trajectory] for trajectory in trajectories]
    assert times == [[0, 1], [2], [3, 4, 5], [6]]
    assert_array_equal([record.position for path in trajectories for record in path], positions)


@pytest.mark.parametrize(("pred", "items"), [(True, [1, 1]), (False, [0, 1, 2, 3, 4])])
def test_branches_merge_buffers_to_the_larger_capacity(pred, items):
    def choose(pred):
        return sf.cond(pred, lambda: sf.Buffer.of(jnp.ones(2)), lambda: sf.Buffer.of(jnp.arange(5)))

    assert_holds(jax.jit(choose)(pred), items, capacity=5)


def weighted_squares(xs, capacity):
    """Keeps the squares of the positive inputs that come before the first NaN."""

    def step(buffer, x):
        sf.break_if(jnp.isnan(x))
        return buffer.append(x**2, when=x > 0), None

    buffer, _ = sf.scan(step, sf.Buffer.empty(capacity, 0.0), xs)
    return buffer.data @ jnp.arange(1.0, capacity + 1)


def test_gradient_reaches_only_the_items_that_were_kept():
    xs = jnp.array([[1.0, -1.0, 2.0, 3.0, 4.0], [-1.0, 5.0, np.nan, 2.0, 2.0]])
    slopes = jax.vmap(jax.grad(weighted_squares), (0, None))(xs, 3)
    assert_allclose(slopes, [[2, 0, 8, 18, 0], [0, 10, 0, 0, 0]])


def shapes_made_in_loops(jaxpr, in_loop=False):
    for equation in jaxpr.eqns:
        if in_loop:
            yield from (getattr(variable.aval, "shape", ()) for variable in equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            is_loop = equation.primitive.name in ("scan", "while")
            yield from shapes_made_in_loops(inner, in_loop or is_loop)


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.grad, lambda f: lambda xs: jax.vmap(jax.grad(f))(xs[None])],
    ids=["value", "grad", "vmap of grad"],
)
def test_append_in_a_loop_does_not_touch_the_whole_buffer(transform):
    capacity = 16_001
    traced = jax.make_jaxpr(transform(lambda xs: weighted_squares(xs, capacity)))(jnp.ones(50))
    used, _ = dce_jaxpr(traced.jaxpr, [True])
    assert not [shape for shape in shapes_made_in_loops(used) if capacity in shape]
