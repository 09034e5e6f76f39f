"""Every entry of every table of primitives, held against JAX itself.

Each call in `primitive_calls` is traced, and each of its operations is run by JAX on several sets
of operands. Whatever a table lets scanflow conclude about that operation must hold on all of them.
"""

import gc
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.primitive_calls import CALLS, SHAPE

from scanflow._compat import jax_internals
from scanflow._ir import concrete, traits
from scanflow._ir.axes import follow
from scanflow._ir.dependence import Affinity
from scanflow._ir.graph import Graph, Node
from scanflow._ir.independence import MIXED, Independence
from scanflow._ir.narrowing import Demand, Entangled, Narrowing
from scanflow._ir.taint import Tainted, Tracking
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_float, is_key


def arguments(seed):
    rng = np.random.default_rng(seed)
    return *rng.uniform(0.1, 0.9, (2, *SHAPE)).astype("f4"), rng.integers(0, 6, SHAPE, "i4")


@cache
def graph_of(call):
    return Graph(jax.make_jaxpr(CALLS[call])(*arguments(0)))


def values_in(graph, seed):
    values = graph.constants | dict(zip(graph.inputs, arguments(seed), strict=True))
    values = {var: jnp.asarray(x, var.dtype) for var, x in values.items()}
    for node in graph.nodes:
        values.update(zip(node.outputs, node.bind([values[x] for x in node.inputs]), strict=True))
    return values


class Operation(NamedTuple):
    graph: Graph
    node: Node
    operands: list
    others: list  # the operands under another seed

    def run(self, changes):
        operands = [changes.get(position, x) for position, x in enumerate(self.operands)]
        return list(map(np.asarray, self.node.bind(operands)))

    def changed_by(self, position, where):
        """The elements of each result that change with some elements of one operand."""
        operand = np.where(where, self.others[position], self.operands[position])
        pairs = zip(self.run({}), self.run({position: operand}), strict=True)
        return [~np.isclose(old, new, 1e-5, 1e-5, equal_nan=True) for old, new in pairs]

    def slices(self):
        """For each axis of each operand that varies: its indices, and the mask of the last one."""
        for position, (x, other) in enumerate(zip(self.operands, self.others, strict=True)):
            if not np.array_equal(x, other):
                for indices in np.indices(x.shape, "int32") if x.ndim else [np.zeros((), "int32")]:
                    yield position, indices, indices == indices.max()


def check_numpy_rule(op):
    awkward = [
        np.resize(np.array([np.nan, 0, np.inf, -1, -np.inf], x.dtype)[i:], x.shape)
        if x.dtype == "f4"
        else x
        for i, x in enumerate(op.operands[:4])
    ]
    for operands in op.operands, awkward + op.operands[4:]:
        expected = op.run(dict(enumerate(operands)))
        if concrete.runs_in_numpy(op.node):
            assert_array_equal(concrete.bind_now(op.node, operands)[0], expected[0], strict=True)
        if concrete.is_relabelling(op.node):
            assert_array_equal(operands[0], expected[0], strict=True)


def check_move(op):
    if op.node.has(Trait.MOVES):
        data = dict(zip(op.node.inputs, map(np.asarray, op.operands), strict=True))
        moved = concrete.move(op.node, {var: data[var] for var in op.node.index_operands}, data)
        for found, expected in zip(moved, op.run({}), strict=True):
            assert_array_equal(found, expected)


def check_what_each_element_reads(op):
    """By its owner, by the demands on its operands, and by its taint."""
    node = op.node
    for position, indices, is_last in op.slices():
        var, changed = node.inputs[position], op.changed_by(position, is_last)
        owners = Independence().run(op.graph, {var: indices}, node.outputs)
        given = {x: Tainted(value) for x, value in zip(node.inputs, op.operands, strict=True)}
        given[var] = Tainted(op.operands[position], jnp.asarray(is_last))
        taints = Tracking().run(op.graph, given, node.outputs)
        for where, owner, tainted in zip(changed, owners, taints, strict=True):
            if where.any():
                assert np.isin(owner[where], [indices.max(), MIXED]).all(), "owners"
                assert np.asarray(tainted.filled().taint)[where].all(), "taint"
        for output, where in zip(node.outputs, changed, strict=True):
            for axis, places in enumerate(np.indices(where.shape)):
                own = follow(op.graph, [Demand.of(output, axis)]).operands.get(node)
                if own and own[position] is not None:
                    is_that_axis = np.array_equal(np.indices(var.shape)[own[position]], indices)
                    assert not is_that_axis or (places[where] == indices.max()).all(), "demands"


def check_narrowing(op):
    given = dict(zip(op.node.inputs, op.operands, strict=True))
    for output, expected in zip(op.node.outputs, op.run({}), strict=True):
        for axis in [axis for axis, size in enumerate(output.shape) if size > 1]:
            try:
                narrowing = Narrowing(op.graph, [Demand(output, axis)], given)
            except Entangled:
                continue
            shares = {
                x: given[x.var] if x.axis is None else jnp.take(given[x.var], 1, x.axis)
                for x in narrowing.sources
            }
            found = narrowing.run(shares, jnp.array(1))[Demand(output, axis)]
            assert_allclose(found, expected.take(1, axis), 1e-5, 1e-5, strict=True)


def check_affinity(op):
    """In each float operand and in all together: JAX's derivative gives the whole difference."""
    floats = [i for i, var in enumerate(op.node.inputs) if is_float(var)]
    for moving in {(i,) for i in floats} | {tuple(floats)} - {()}:
        proof, sources = Affinity(), {op.node.inputs[i]: frozenset("x") for i in moving}
        proof.run(op.graph, sources, op.node.outputs)
        if not proof.culprits:
            moving = [i for i, var in enumerate(op.node.inputs) if var in sources]

            def run(moved):
                return op.node.bind([moved.get(i, x) for i, x in enumerate(op.operands)])

            steps = {i: -3 * op.others[i] for i in moving}
            start, slope = jax.jvp(run, ({i: op.operands[i] for i in moving},), (steps,))
            end = op.run({i: op.operands[i] + steps[i] for i in moving})
            for before, change, after in zip(start, slope, end, strict=True):
                assert_allclose(np.add(before, change), after, 1e-4, 1e-4)


def check_steadiness(op):
    if op.node.has(Trait.STEADY) and any(map(is_float, op.node.outputs)):
        nans = {i: np.full_like(x, np.nan) for i, x in enumerate(op.operands) if is_float(x)}

        def run(floats):
            results = op.node.bind([floats.get(i, x) for i, x in enumerate(op.operands)])
            return list(filter(is_float, results))

        try:
            results, pullback = jax.vjp(run, nans)
        except NotImplementedError:  # then no cotangent passes at all
            return
        for cotangent in pullback([np.zeros(x.shape, x.dtype) for x in results])[0].values():
            assert_array_equal(cotangent, 0)


def check_running_dead(op):
    """It ends on any values. One that does not is stopped by pytest's `faulthandler_timeout`."""
    for position, x in enumerate(op.operands if op.node.runs_dead else ()):
        for bad in (np.nan, np.inf, -np.inf, 3e38, 0, -1) if x.dtype == "f4" else ():
            is_off_diagonal = np.arange(x.size).reshape(x.shape) % 2 == (x.size > 1)
            for where in is_off_diagonal, True:
                op.run({position: np.where(where, x.dtype.type(bad), x)})


def check_batching(op):
    if op.node.runs_dead and op.operands:
        stacked = [jnp.stack(pair) for pair in zip(op.operands, op.others, strict=True)]
        pairs = zip(jax.vmap(op.node.bind)(stacked), op.node.bind(op.others), strict=True)
        for both, second in pairs:
            assert_allclose(as_numbers(both)[1], as_numbers(second), 1e-5, 1e-5)


def as_numbers(x):
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


CHECKS = [
    check_numpy_rule,
    check_move,
    check_what_each_element_reads,
    check_narrowing,
    check_affinity,
    check_steadiness,
    check_running_dead,
]


def signature(node):
    return node.name, str(node.eqn.params), str([var.aval for var in node.inputs])


@cache
def first_calls():
    """For each operation, the first call that has it. Many calls share their helpers."""
    return {signature(x): call for call in reversed(CALLS) for x in graph_of(call).nodes}


@pytest.fixture(scope="module", autouse=True)
def without_keeping_the_programs():
    """There are thousands of them, which take gigabytes."""
    yield
    jax.clear_caches()


@pytest.mark.every_version
@pytest.mark.slow_after(6)
@pytest.mark.every_case
@pytest.mark.parametrize("call", CALLS)
def test_what_the_tables_say_holds_in_jax(call):
    graph = graph_of(call)
    values, others = values_in(graph, 0), values_in(graph, 1)
    expected = jax.tree.leaves(jax.jit(CALLS[call])(*arguments(0)))
    for var, result in zip(graph.outputs, expected, strict=True):
        assert_allclose(values[var], result, 1e-4, 1e-4)
    for node in {signature(x): x for x in graph.nodes}.values():
        if first_calls()[signature(node)] == call:
            op = Operation(graph, node, *([x[v] for v in node.inputs] for x in (values, others)))
            check_batching(op)
            for check in [] if any(map(is_key, node.inputs + node.outputs)) else CHECKS:
                check(op)


# scanflow's own, those that need a mesh, and those that JAX makes only as it derives or compiles.
OUT_OF_REACH = set(
    "scanflow_mark scanflow_input scanflow_probe scanflow_guard gate reuse any_lane any_live "
    "sharding_constraint reshard closed_call iota_2x32_shape raw_bits stage "
    "random_gamma_grad scanflow_solve".split()
)


def test_the_calls_reach_every_entry():
    in_this_jax = {x.name for x in gc.get_objects() if issubclass(type(x), jax_internals.Primitive)}
    reached = {name for call in CALLS for x in graph_of(call).nodes for name in x.primitives}
    listed = traits._TRAITS.keys() | concrete._IN_NUMPY.keys()
    assert sorted(listed & in_this_jax - reached - OUT_OF_REACH) == []


def test_the_calls_hold_no_unknown_primitive():
    unknown = {name for call in CALLS for x in graph_of(call).nodes for name in x.unknown}
    assert {name for name in unknown if name not in traits._TRAITS} == set()


# They choose a device, a precision or an algorithm; JAX has them on no CPU; or they follow from
# the primitive itself.
FIXED = set(
    "sharding out_sharding devices srcs copy_semantics accuracy precision algorithm implementation "
    "use_magma enable_eigvec_derivs subset_by_index sort_eig_vals select_callable update_jaxpr "
    "update_consts input_dtype const_lengths jaxprs _prim".split()
)


def test_the_calls_vary_every_parameter():
    seen = defaultdict(set)
    for node in (x for call in CALLS for x in graph_of(call).nodes if not x.has(Trait.CALLS)):
        for name, value in node.eqn.params.items():
            seen[node.name, name].add(str(value))
    assert [key for key, x in seen.items() if len(x) < 2 and key[1] not in FIXED] == []
