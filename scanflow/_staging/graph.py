"""A traced function as a flat dataflow graph, any part of which can be evaluated."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax

from scanflow._compat import jax_internals
from scanflow._staging.trees import Template, is_float

_input_p = jax_internals.define_source("scanflow_input")

# Matrix products and the like: worth keeping once computed, unlike work that XLA fuses.
_COSTLY = frozenset(
    "dot_general conv_general_dilated triangular_solve cholesky lu qr svd eigh fft sort "
    "custom_linear_solve scan while cond".split()
)


@dataclass(eq=False)
class Var:
    aval: Any
    node: "Node | None" = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Node:
    eqn: Any = field(repr=False)
    position: int
    inputs: list[Var]
    outputs: list[Var]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects)

    @property
    def is_costly(self) -> bool:
        return not _COSTLY.isdisjoint(self.primitives)

    @cached_property
    def primitives(self) -> frozenset[str]:
        """The primitives that this node runs, those in its bodies included."""
        return frozenset(eqn.primitive.name for eqn in _nested(self.eqn))

    @cached_property
    def cost(self) -> int:
        """A rough count of arithmetic operations."""
        return _cost(self.eqn)

    def bind(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return jax_internals.bind(self.eqn, inputs)


def _nested(eqn: Any) -> Iterator[Any]:
    yield eqn
    for inner in jax_internals.inner_equations(eqn):
        yield from _nested(inner)


def _cost(eqn: Any) -> int:
    size = max((math.prod(getattr(v.aval, "shape", ())) for v in eqn.outvars), default=0)
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    inner = sum(map(_cost, jax_internals.inner_equations(eqn)))
    return max(size, inner * eqn.params.get("length", 1))


class Graph:
    """The nodes of a jaxpr, with `jit` calls inlined so that dependencies are precise."""

    def __init__(self, jaxpr: Any) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Var, Any] = {}
        self.inputs = [Var(var.aval) for var in jax_internals.open_jaxpr(jaxpr)[0].invars]
        self.outputs = self._inline(jaxpr, self.inputs)

    def _inline(self, body: Any, arguments: Sequence[Var]) -> list[Var]:
        jaxpr, consts = jax_internals.open_jaxpr(body)
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            env[var] = self._constant(var.aval, value)

        def read(atom: Any) -> Var:
            is_literal = isinstance(atom, jax_internals.Literal)
            return self._constant(atom.aval, atom.val) if is_literal else env[atom]

        for eqn in jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name == jax_internals.CALL:
                outputs = self._inline(eqn.params["jaxpr"], inputs)
            elif eqn.primitive is _input_p:
                outputs = [Var(eqn.params["aval"])]
            else:
                node = Node(eqn, len(self.nodes), inputs, [])
                outputs = node.outputs = [Var(var.aval, node) for var in eqn.outvars]
                self.nodes.append(node)
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, aval: Any, value: Any) -> Var:
        var = Var(aval)
        self.constants[var] = value
        return var

    def descendants(self, sources: Iterable[Var]) -> set[Var]:
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    @cached_property
    def differentiable(self) -> set[Var]:
        """The values that may have a derivative, or be computed from one that has."""
        roots = {var for node in self.nodes for var in node.inputs if var.node is None}
        concrete = {v for v, value in self.constants.items() if not jax_internals.is_tracer(value)}
        return self.descendants(var for var in roots - concrete if is_float(var))


def ancestry(
    targets: Iterable[Var],
    known: Container[Var] = (),
    inputs_of: Callable[[Node], Sequence[Var]] = lambda node: node.inputs,
) -> tuple[list[Node], list[Var]]:
    """The nodes that compute `targets`, in order, and the values that they start from."""
    nodes: dict[Node, None] = {}
    sources: dict[Var, None] = {}
    pending = list(targets)
    while pending:
        var = pending.pop()
        if var.node is None or var in known:
            sources[var] = None
        elif var.node not in nodes:
            nodes[var.node] = None
            pending.extend(inputs_of(var.node))
    return sorted(nodes, key=lambda node: node.position), list(sources)


def new_input(like: Any) -> Any:
    """An input of the graph being staged. A handler can ask for one at any time."""
    weak_type = getattr(like, "weak_type", False)
    return _input_p.bind(aval=jax_internals.Aval(like.shape, like.dtype, weak_type=weak_type))


def _transform(fn: Callable[[], Any], transformation: Callable) -> tuple[Any, Template]:
    """Apply a JAX transformation to a function that returns any objects with arrays in them."""
    templates = []

    def body() -> list[Any]:
        template, leaves = Template.split(fn())
        templates.append(template)
        return leaves

    return transformation(body)(), templates[0]


def as_one_program(fn: Callable[[], Any]) -> Any:
    """`fn()`. Outside `jit` it is compiled whole, as each of its operations would be otherwise."""
    if jax_internals.is_tracer(jax.lax.iota("int32", 1)):
        return fn()
    leaves, template = _transform(fn, jax.jit)
    return template.fill(leaves)


def stage(fn: Callable[[], Any]) -> tuple[Graph, Any]:
    """The graph of `fn()`, and its result with a `Var` in the place of each array."""
    jaxpr, template = _transform(fn, jax.make_jaxpr)
    graph = Graph(jaxpr)
    return graph, template.fill(graph.outputs)
