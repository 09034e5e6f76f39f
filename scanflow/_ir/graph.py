"""A traced function as a flat dataflow graph, any part of which can be evaluated."""

import copy
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir.traits import Trait, index_positions, is_arithmetic, traits_of
from scanflow._ir.trees import Template, is_float
from scanflow._types import Array, Shaped, Tensor

_input_p = jax_internals.define_source("scanflow_input")

T = TypeVar("T")


@dataclass(eq=False)
class Var:
    """A value of a graph. `node` computes it, and is None for an input or a constant.

    Vars are ordered by their creation, because JAX must sort the keys of a dict to use it as a
    pytree.
    """

    aval: Any  # JAX has no public type for all that a value can be
    node: "Node | None" = field(default=None, repr=False)
    number: int = field(default_factory=itertools.count().__next__, repr=False)

    def __lt__(self, other: "Var") -> bool:
        return self.number < other.number

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Node:
    """One equation of a jaxpr, at the index `position` in its graph's `nodes`."""

    eqn: jax_internals.Equation = field(repr=False)
    position: int
    inputs: list[Var]
    outputs: list[Var]
    # A faster function with the same results. If it is set, `bind` calls it instead.
    shortcut: Callable[..., Sequence[Array]] | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return jax_internals.primitive_name(self.eqn)

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects)

    @property
    def place(self) -> str:
        """The words " at file:line" for a message, or "" if no line of the user's made the node."""
        line = jax_internals.source_line(self.eqn)
        return f" at {line}" if line else ""

    def has(self, trait: Trait) -> bool:
        """Whether the node's own primitive has a trait, whatever its bodies contain."""
        return trait in self._traits[0][1]

    def without(self, trait: Trait) -> list[str]:
        """The primitives in the node and its bodies that lack a trait."""
        return [name for name, traits in self._traits if trait not in traits]

    @property
    def unknown(self) -> list[str]:
        """The primitives in the node and its bodies that have no traits at all."""
        return [name for name, traits in self._traits if not traits]

    @cached_property
    def _traits(self) -> list[tuple[str, Trait]]:
        return [
            (jax_internals.primitive_name(eqn), traits_of(eqn))
            for eqn in nested_equations(self.eqn)
        ]

    @property
    def index_operands(self) -> list[Var]:
        return self.inputs[index_positions(self.name)]

    @cached_property
    def is_costly(self) -> bool:
        """Whether its results are worth storing, because XLA cannot fuse it with their uses."""
        return bool(self.without(Trait.FUSES))

    @cached_property
    def is_matrix_function(self) -> bool:
        """Whether its bodies multiply or factorise matrices, and otherwise only do arithmetic."""
        inner = list(nested_equations(self.eqn))[1:]
        products = [x for x in inner if x.primitive.name == "dot_general"]
        is_square = all(
            Var(v.aval).shape == Var(x.outvars[0].aval).shape for x in products for v in x.invars
        )
        others = (
            name
            for name, traits in self._traits
            if Trait.FUSES in traits and Trait.CALLS not in traits
        )
        return bool(products) and is_square and all(map(is_arithmetic, others))

    @cached_property
    def runs_dead(self) -> bool:
        """Whether it is safe to run on the arbitrary values of a dead step."""
        return not (self.without(Trait.RUNS_DEAD) or self.has_effects)

    @cached_property
    def has_open_loop(self) -> bool:
        """Whether it holds a `while` other than a random sampler's, which ends in a few rounds."""

        def has_key(eqn: jax_internals.Equation) -> bool:
            dtypes = jax_internals.dtypes_in(eqn)
            return any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes)

        return any(
            e.primitive.name == "while" and not has_key(e) for e in nested_equations(self.eqn)
        )

    @cached_property
    def primitives(self) -> frozenset[str]:
        """The primitives that this node runs, those in its bodies included."""
        return frozenset(name for name, _ in self._traits)

    @cached_property
    def cost(self) -> int:
        """A rough count of arithmetic operations."""
        return cost_of(self.eqn)

    def bind(self, inputs: Sequence[Tensor]) -> Sequence[Array]:
        return self.shortcut(*inputs) if self.shortcut else jax_internals.bind(self.eqn, inputs)


def nested_equations(eqn: jax_internals.Equation) -> Iterator[jax_internals.Equation]:
    """An equation, followed by all the equations in its bodies at any depth."""
    yield eqn
    for inner in jax_internals.inner_equations(eqn):
        yield from nested_equations(inner)


def largest_size(atoms: Iterable[Any]) -> int:
    """The most elements that any of these variables or literals of a jaxpr has."""
    return max((math.prod(getattr(x.aval, "shape", ())) for x in atoms), default=0)


def cost_of(eqn: jax_internals.Equation) -> int:
    """A rough count of an equation's arithmetic operations, including those of its bodies."""
    size = largest_size(eqn.outvars)
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return size * math.prod(Var(eqn.invars[0].aval).shape[axis] for axis in contracted)
    inner = sum(map(cost_of, jax_internals.inner_equations(eqn)))
    return max(size, inner * eqn.params.get("length", 1))


class Graph:
    """The nodes of a jaxpr, with `jit` calls inlined so that dependencies are precise."""

    def __init__(self, jaxpr: jax_internals.Jaxpr) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Var, Any] = {}
        # `elements[path condition][axis of its mask]` maps each node that keeps the elements along
        # that axis separate to the matching axis of each operand. `_trace/elements.py` fills it in.
        self.elements: dict[int, dict[int, dict[Node, list[int | None]]]] = {}
        self.inputs = [Var(var.aval) for var in jax_internals.open_jaxpr(jaxpr)[0].invars]
        self.outputs = self._inline(jaxpr, self.inputs)

    def _inline(self, body: Any, arguments: Sequence[Var]) -> list[Var]:
        jaxpr, consts = jax_internals.open_jaxpr(body)
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            env[var] = self._constant(var.aval, value)

        def read(atom: jax_internals.Atom) -> Var:
            if isinstance(atom, jax_internals.Literal):
                return self._constant(atom.aval, atom.val)
            return env[atom]

        for eqn in jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            if (inner := jax_internals.inlined_body(eqn)) is not None:
                outputs = self._inline(inner, inputs)
            elif eqn.primitive is _input_p:
                outputs = [Var(eqn.params["aval"])]
            else:
                node = Node(eqn, len(self.nodes), inputs, [])
                outputs = node.outputs = [Var(var.aval, node) for var in eqn.outvars]
                self.nodes.append(node)
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, aval: object, value: Array) -> Var:
        var = Var(aval)
        self.constants[var] = value
        return var

    def without_tracers(self) -> tuple["Graph", dict[Var, Array]]:
        """A copy in which each traced constant is an input, and the values of those inputs."""
        traced = {var: x for var, x in self.constants.items() if jax_internals.is_tracer(x)}
        graph = copy.copy(self)
        graph.constants = {var: x for var, x in self.constants.items() if var not in traced}
        return graph, traced

    def descendants(self, sources: Iterable[Var], known: Container[Var] = ()) -> set[Var]:
        """`sources` and what is computed from them, other than through the values `known`."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(var for var in node.outputs if var not in known)
        return reached

    @cached_property
    def differentiable(self) -> set[Var]:
        """The values that may have a derivative, or be computed from one that has."""
        roots = {var for node in self.nodes for var in node.inputs if var.node is None}
        concrete = {v for v, value in self.constants.items() if not jax_internals.is_tracer(value)}
        return self.descendants(var for var in roots - concrete if is_float(var))

    @cached_property
    def custom_backward(self) -> set[Var]:
        """The results of `custom_vjp` functions, whose backward rules need not be linear.

        Such a rule must get each step's whole cotangent, once, as it does in the Python program.
        """
        nodes = (node for node in self.nodes if jax_internals.CUSTOM_BACKWARD in node.primitives)
        return {var for node in nodes for var in node.outputs if var in self.differentiable}


def ancestry(
    targets: Iterable[Var],
    known: Container[Var] = (),
    inputs_of: Callable[[Node], Sequence[Var]] = lambda node: node.inputs,
) -> tuple[list[Node], list[Var]]:
    """The nodes that compute `targets`, in the graph's order, and the values that they start from.

    The search stops at inputs, constants and values in `known`. It follows only `inputs_of(node)`.
    """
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


def interpret(
    nodes: Iterable[Node],
    known: Mapping[Var, T],
    rule: Callable[[Node, list[T]], Sequence[T]],
    inputs_of: Callable[[Node], Sequence[Var]] = lambda node: node.inputs,
) -> dict[Var, T]:
    """Give each output of `nodes` the value `rule(node, values of its inputs)`, unless it is known.

    Every pass over a graph in forward order is this function with another rule. `Node.bind` runs
    the graph, and other rules carry facts, taints or symbols through it.
    """
    env = dict(known)
    for node in nodes:
        results = rule(node, [env[var] for var in inputs_of(node)])
        for var, result in zip(node.outputs, results, strict=True):
            env.setdefault(var, result)
    return env


def new_input(like: Shaped) -> Array:
    """Add an input to the graph being staged. A handler can do so at any point of the trace."""
    if isinstance(like, jax.Array):
        like = jax.typeof(like)
    if not isinstance(like, jax_internals.Aval):
        like = jax_internals.Aval(like.shape, like.dtype)
    return _input_p.bind(aval=like)


def trace_arrays(fn: Callable[[], T]) -> tuple[jax_internals.Jaxpr, Template[T]]:
    """Trace a function that returns any objects with arrays in them.

    The jaxpr's outputs are those arrays, and the template rebuilds the objects around them.
    """
    templates = []

    def body() -> list[Array]:
        template, leaves = Template.split(fn())
        templates.append(template)
        return leaves

    return jax.make_jaxpr(body)(), templates[0]


def stage(fn: Callable[[], T]) -> tuple[Graph, T]:
    """The graph of `fn()`, and its result with a `Var` in the place of each array."""
    jaxpr, template = trace_arrays(fn)
    graph = Graph(jaxpr)
    return graph, template.fill(graph.outputs)
