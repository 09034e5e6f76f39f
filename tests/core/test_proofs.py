"""What is proved from a graph: independence of members, affinity, and the traits of primitives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from scanflow._ir import concrete
from scanflow._ir.dependence import Affinity
from scanflow._ir.graph import Graph
from scanflow._ir.independence import MIXED, Independence, members
from scanflow._ir.traits import Trait, traits_of
from scanflow._ir.unrolled import unrolled

N = 3
OWN, TABLE = np.arange(N), np.arange(9.0).reshape(N, N)


def graph_of(fn, *like):
    return Graph(jax.make_jaxpr(fn)(*like))


def owners(fn):
    graph = graph_of(fn, jnp.zeros(N, int))
    return Independence().run(graph, {graph.inputs[0]: members((N,))}, graph.outputs)[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda z: jnp.asarray(TABLE)[z].sum(-1),
        lambda z: jnp.asarray(TABLE)[OWN, z],
        lambda z: jax.nn.one_hot(z, N)[jnp.arange(N), z],
        lambda z: jax.nn.softmax(jax.nn.one_hot(z, N) @ TABLE)[:, 0],
        lambda z: jnp.zeros((N, N)).at[OWN, z].add(1.0).cumsum(1).max(1),
        lambda z: z[OWN][::-1][::-1],
        lambda z: jnp.stack([z, z]).T.reshape(-1)[::2],
        lambda z: lax.scan(lambda c, x: (c + x * z, None), jnp.zeros(N), jnp.ones(4))[0],
        lambda z: jax.vmap(lambda k: lax.fori_loop(0, k, lambda _, x: x + 1, 0))(z),
        lambda z: jnp.linalg.cholesky(jnp.eye(2) * (1.0 + z[:, None, None]))[:, 0, 0],
    ],
)
def test_members_that_read_only_themselves(fn):
    assert owners(fn).tolist() == OWN.tolist()


@pytest.mark.parametrize(
    "fn",
    [
        lambda z: z[np.array([1, 2, 0])],
        lambda z: z[z],
        lambda z: z + (z > 0).any(),
        lambda z: jnp.roll(z, 1),
        lambda z: TABLE @ z,
        lambda z: jnp.sort(z),
        lambda z: jnp.zeros(N).at[z].add(1.0),
        lambda z: jax.nn.one_hot(z, N).T[:, 0],
        lambda z: lax.cond(z[0] > 0, jnp.negative, jnp.abs, z),
        lambda z: lax.scan(lambda c, x: (c + x, c), 0, z)[1],
        lambda z: jnp.fft.fft(z).real,
    ],
)
def test_members_that_read_each_other(fn):
    found = owners(fn)
    assert ((found == MIXED) | (found != OWN)).any()


def culprits(fn):
    graph, proof = graph_of(fn, jnp.ones(N), jnp.ones(N)), Affinity()
    proof.run(graph, dict(zip(graph.inputs, map(frozenset, "xy"), strict=True)), graph.outputs)
    return {name: node.name for name, node in proof.culprits.items()}


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, y: (TABLE @ x - y / 3).cumsum().at[0].set(x.mean()), {}),
        (lambda x, y: lax.scan(lambda c, v: (0.5 * c + v, c), y[0], x), {}),
        (lambda x, y: x * y, {"y": "mul"}),
        (lambda x, y: x @ x + y, {"x": "dot_general"}),
        (lambda x, y: x / y, {"y": "div"}),
        (lambda x, y: jnp.where(y > 0, x, 0), {"y": "gt"}),
        (lambda x, y: lax.scan(lambda c, v: (c * v, c), 1.0, x), {"x": "mul"}),
        (lambda x, y: x.astype("bfloat16") + y, {"x": "convert_element_type"}),
    ],
)
def test_affinity(fn, expected):
    assert culprits(fn) == expected


def test_a_primitive_that_no_table_lists_is_unsafe():
    (node,) = graph_of(lambda x: jax.ffi.ffi_call("unknown", x)(x), jnp.ones(N)).nodes
    assert traits_of(node.eqn) is Trait.NONE and node.is_costly and not node.runs_dead


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.where(x > 2, x * 2 - 1, jnp.maximum(-x, -1)).T[::-1, 1:].ravel(),
        lambda x: jnp.concatenate([x, jnp.stack([x[0], x[1]])]).astype(bool).any(0) ^ (x[0] == 1),
        lambda x: lax.dynamic_slice(x, (x[1, 2], 0), (1, 2)) + lax.broadcasted_iota(int, (4, 2), 0),
    ],
)
def test_numpy_runs_nodes_as_xla_does(fn):
    x = np.arange(6, dtype="int32").reshape(2, 3)
    graph = graph_of(fn, x)
    found = concrete.constant_value(graph, graph.outputs[0], {graph.inputs[0]: x})
    np.testing.assert_array_equal(found, fn(jnp.asarray(x)), strict=True)


@pytest.mark.parametrize("columns", [6, 7])
def test_unrolling_lines_up_axes_of_size_one(columns):
    rows, others = np.arange(12.0).reshape(2, 6, 1), np.arange(float(columns)).reshape(1, 1, -1)
    found = unrolled(lambda: jnp.asarray(rows) * jnp.asarray(others), 2)
    np.testing.assert_array_equal(found, rows * others)
