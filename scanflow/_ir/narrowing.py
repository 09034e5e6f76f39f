"""Extracting the computation for one member of a plate from a graph: the inverse of `vmap`.

A *demand* `(var, axis)` asks for the member's index of a value along an axis, or for the whole
value if the axis is None. Demands propagate backwards from the targets, by a rule for each
primitive. For `y = (x * w).sum(1)`, with x of shape `(N, D)` and w of shape `(1, D)`:

    demand        shape     needs
    (y, 0)        ()        (x * w, 0)
    (x * w, 0)    (D,)      (x, 0) and (w, None)

`Narrowing.run` then evaluates the same rules forwards, on arrays without the members' axis. If the
demand for one member's new state never leads to a demand for a whole old state, the members
provably do not depend on each other.

If an operation has no rule, it is computed for all members and then indexed. That is refused, with
`Entangled`, if its result may be differentiated.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.graph import Graph, Node, Var
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_float
from scanflow._types import Array, Shape, Tensor


class Demand(NamedTuple):
    """A request for one member's slice of `var` along `axis`, or for all of it if that is None."""

    var: Var
    axis: int | None

    @classmethod
    def of(cls, var: Var, axis: int | None) -> "Demand":
        """An axis of size 1 is broadcast, and so the same for every member."""
        return cls(var, None if axis is None or axis < 0 or var.shape[axis] == 1 else axis)

    @property
    def shape(self) -> Shape:
        return tuple(size for i, size in enumerate(self.var.shape) if i != self.axis)


class Rule(NamedTuple):
    """How to meet a demand, given the values of the demands `inputs`.

    `apply(member, *values)` returns the demanded value, or a sequence with all the node's outputs.
    """

    inputs: Sequence[Demand]
    apply: Callable[..., Tensor | Sequence[Tensor]]


class Entangled(Exception):
    """A member's share of a value cannot be computed by itself."""


def _narrowed(shape: Sequence[int], axis: int | None) -> Shape:
    return tuple(1 if i == axis else size for i, size in enumerate(shape))


class Narrowing:
    """The program that computes the demands `targets` for one member.

    Attributes:
        sources: The demands that `run` must be given values for. They are on the graph's inputs and
            constants, and on values among `stops`.
    """

    def __init__(self, graph: Graph, targets: Iterable[Demand], stops: Container[Var] = ()) -> None:
        self.graph = graph
        self._steps: list[tuple[Demand, Rule]] = []
        wanted: dict[Var, dict[Demand, None]] = {}

        def ask(demands: Iterable[Demand]) -> None:
            for demand in demands:
                wanted.setdefault(demand.var, {})[demand] = None

        ask(targets)
        for node in reversed(graph.nodes):
            for var in node.outputs:
                for demand in () if var in stops else wanted.pop(var, ()):
                    self._steps.append((demand, self.rule(node, demand)))
                    ask(self._steps[-1][1].inputs)
        self.sources = [demand for demands in wanted.values() for demand in demands]

    def run(self, given: Mapping[Demand, Tensor], member: Array) -> dict[Demand, Tensor]:
        """The value of every demand for the member with this index, from those of `sources`."""
        env = dict(given)
        done: dict[tuple, Tensor | Sequence[Tensor]] = {}
        for demand, (inputs, apply) in reversed(self._steps):
            node = demand.var.node
            assert node is not None
            key = (node,) if demand.axis is None else demand
            if key not in done:
                done[key] = apply(member, *(env[x] for x in inputs))
            result = done[key]
            position = node.outputs.index(demand.var)
            env[demand] = result[position] if isinstance(result, Sequence) else result
        return env

    def rule(self, node: Node, demand: Demand) -> Rule:
        """The rule that meets a demand on one of the node's outputs."""
        if demand.axis is None:
            return _bound(node, [None] * len(node.inputs))
        if node.has(Trait.ELEMENTWISE) or node.has(Trait.PASSES_ON):
            return _elementwise(node, demand.axis)
        if node.has(Trait.CALLS):
            rule = _through_bodies(node, demand.var, demand.axis)
        else:
            rule = _rule(node, demand.var, demand.axis)
            rule = rule and Rule(rule.inputs, partial(_with_unit_axes, rule, demand))
        if rule is not None:
            return rule
        if demand.var in self.graph.differentiable:  # a dead member's NaN could reach a gradient
            raise Entangled
        whole, position = _bound(node, [None] * len(node.inputs)), node.outputs.index(demand.var)
        return Rule(
            whole.inputs,
            lambda n, *xs: _share(whole.apply(n, *xs)[position], n, demand.axis),
        )


def operand_demands(node: Node, output: Var, axis: int | None) -> Sequence[Demand]:
    """What one index of an output reads of each operand, for a node without bodies."""
    if axis is not None and node.has(Trait.ELEMENTWISE):
        return _elementwise(node, axis).inputs
    rule = None if axis is None else _rule(node, output, axis)
    return rule.inputs if rule else [Demand(var, None) for var in node.inputs]


def _share(value: Tensor, member: Array | int, axis: int | None) -> Tensor:
    """One member's slice of a value, without the members' axis."""
    return value if axis is None else lax.dynamic_index_in_dim(value, member, axis, False)


def _expanded(value: Tensor, axis: int | None) -> Tensor:
    return value if axis is None else jnp.expand_dims(value, axis)


def _with_unit_axes(rule: Rule, demand: Demand, member: Array, *inputs: Tensor) -> Array:
    """Apply a rule that expects the members' axis in its place, with size 1."""
    assert demand.var.node is not None
    result = rule.apply(member, *map(_expanded, inputs, (x.axis for x in rule.inputs)))
    if isinstance(result, Sequence):
        result = result[demand.var.node.outputs.index(demand.var)]
    return jnp.squeeze(result, demand.axis)


def _elementwise(node: Node, axis: int) -> Rule:
    inputs, apply = _bound(node, [axis if var.shape else None for var in node.inputs])
    is_shared = [own is None and bool(var.shape) for var, own in inputs]

    def without_axis(member: Array, *values: Tensor) -> Tensor | Sequence[Tensor]:
        pairs = zip(values, is_shared, strict=True)
        return apply(member, *(x.squeeze(axis) if shared else x for x, shared in pairs))

    return Rule(inputs, without_axis)


def _bound(node: Node, axes: Sequence[int | None], **params: object) -> Rule:
    """The rule that demands `axes` of the operands, and runs the node with `params` replaced."""

    def apply(_: Array, *inputs: Tensor) -> Tensor | Sequence[Tensor]:
        # Fold a `select` with a known predicate, or the carry would seem to read its old value.
        if node.name == "select_n" and isinstance(which := inputs[0], np.ndarray):
            if (which == which.flat[0]).all():
                return inputs[1 + int(which.flat[0])]
        return jax_internals.bind(node.eqn, inputs, **params)

    return Rule(list(map(Demand.of, node.inputs, axes)), apply)


def _others(rank: int, taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in taken]


def _rule(node: Node, output: Var, axis: int) -> Rule | None:
    """The rule for a node that is not element-wise and has no bodies, or None if there is none.

    The rule expects its operands to keep the members' axis, with size 1.
    """
    name, params, shape = node.name, node.eqn.params, _narrowed(output.shape, axis)
    count, size = len(node.inputs), output.shape[axis]
    if name == "iota":
        if params["dimension"] != axis:
            return _bound(node, [], shape=shape)
        return Rule([], lambda member: jnp.full(shape, member, output.dtype))
    if not count:
        return None
    first, scalars = node.inputs[0].shape, [None] * (count - 1)
    if node.has(Trait.REDUCES):
        return _bound(node, [_others(len(first), params["axes"])[axis]])
    if node.has(Trait.SWEEPS) or name in ("concatenate", "split"):
        along = params["axis" if "axis" in params else "dimension"]
        return None if along == axis else _bound(node, [axis] * count)
    if node.has(Trait.MATRIX):
        return _bound(node, [axis] * count) if axis < len(first) - 2 else None
    match name:
        case "broadcast_in_dim" if count == 1:
            places = list(params["broadcast_dimensions"])
            return _bound(node, [places.index(axis) if axis in places else None], shape=shape)
        case "transpose":
            return _bound(node, [params["permutation"][axis]])
        case "squeeze":
            return _bound(node, [_others(len(first), params["dimensions"])[axis]])
        case "stack" if axis != params["axis"]:
            return _bound(node, [axis - (axis > params["axis"])] * count)
        case "unstack":
            return _bound(node, [axis + (axis >= params["axis"])])
        case "reshape" if not params["dimensions"]:
            before = math.prod(output.shape[:axis]), size
            for i, own in enumerate(first):
                if (math.prod(first[:i]), own) == before:
                    return _bound(node, [i], new_sizes=shape)
        case "copy":
            return _bound(node, [axis])
        case "rev" if axis not in params["dimensions"]:
            return _bound(node, [axis])
        case "pad" if not any(params["padding_config"][axis]):
            return _bound(node, [axis, None])
        case "slice" if first[axis] == size:
            return _bound(node, [axis], limit_indices=_narrowed(params["limit_indices"], axis))
        case "dynamic_slice" if first[axis] == size:
            return _bound(node, [axis, *scalars], slice_sizes=shape)
        case "dynamic_update_slice" if node.inputs[1].shape[axis] == size:
            return _bound(node, [axis, axis, *scalars[1:]])
        case "dot_general":
            return _product(node, axis)
        case "gather":
            return _gather(node, output, axis)
        case "scatter" | "scatter-add":
            return _scatter(node, axis)
    return None


def _product(node: Node, axis: int) -> Rule:
    contracted, batch = node.eqn.params["dimension_numbers"]
    left, right = (
        _others(len(var.shape), [*contracted[i], *batch[i]]) for i, var in enumerate(node.inputs)
    )
    origins = [*zip(*batch, strict=True), *((i, None) for i in left), *((None, i) for i in right)]
    return _bound(node, origins[axis])


def _gather(node: Node, output: Var, axis: int) -> Rule | None:
    numbers, sizes = node.eqn.params["dimension_numbers"], node.eqn.params["slice_sizes"]
    table = node.inputs[0].shape
    if axis not in numbers.offset_dims:
        own = _others(len(output.shape), numbers.offset_dims).index(axis)
        pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        return _bound(node, [dict(pairs).get(own), own])
    sliced = _others(len(table), [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    own = sliced[numbers.offset_dims.index(axis)]
    if sizes[own] != table[own] or own in numbers.start_index_map:
        return None
    return _bound(node, [own, None], slice_sizes=_narrowed(sizes, own))


def _scatter(node: Node, axis: int) -> Rule | None:
    numbers, (target, _, updates) = node.eqn.params["dimension_numbers"], node.inputs
    taken = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    if axis in taken or axis in numbers.scatter_dims_to_operand_dims:
        return None
    own = numbers.update_window_dims[_others(len(target.shape), taken).index(axis)]
    return _bound(node, [axis, None, own]) if updates.shape[own] == target.shape[axis] else None


class _NarrowedBody:
    """A jaxpr, narrowed to the pairs `wanted` of an output's position and an axis.

    Attributes:
        asks: The demands on its inputs, by the input's position and the axis.
    """

    def __init__(self, jaxpr: jax_internals.Jaxpr, wanted: Iterable[tuple[int, int]]) -> None:
        self._graph = graph = Graph(jaxpr)
        self._targets = [Demand.of(graph.outputs[i], axis) for i, axis in wanted]
        self._narrowing = Narrowing(graph, self._targets)
        own = [x for x in self._narrowing.sources if x.var not in graph.constants]
        self.asks = {(graph.inputs.index(x.var), x.axis): x for x in own}

    def run(self, member: Array, given: Mapping[tuple[int, int | None], Tensor]) -> list[Tensor]:
        constants = self._graph.constants
        known = {
            x: _share(constants[x.var], member, x.axis)
            for x in self._narrowing.sources
            if x.var in constants
        }
        env = self._narrowing.run(known | {x: given[key] for key, x in self.asks.items()}, member)
        return [jnp.asarray(env[x], x.var.dtype) for x in self._targets]


def _through_bodies(node: Node, output: Var, axis: int) -> Rule | None:
    """The rule for a `cond` or a `custom_jvp` call, which narrows its bodies. Others have none."""
    if node.name not in ("cond", "custom_jvp_call"):
        return None
    is_branch, position = node.name == "cond", node.outputs.index(output)
    jaxprs = node.eqn.params["branches"] if is_branch else [jax_internals.called_body(node.eqn)]
    bodies = [_NarrowedBody(jaxpr, [(position, axis)]) for jaxpr in jaxprs]
    asks = list(dict.fromkeys(ask for body in bodies for ask in body.asks))
    inputs = [Demand(node.inputs[i + is_branch], own) for i, own in asks]

    def run(body: _NarrowedBody, member: Array, *values: Tensor) -> Tensor:
        return body.run(member, dict(zip(asks, values, strict=True)))[0]

    if is_branch:
        branches = [partial(run, body) for body in bodies]
        return Rule(
            [Demand(node.inputs[0], None), *inputs],
            lambda member, index, *values: lax.switch(index, branches, member, *values),
        )
    if sorted(i for i, _ in asks) != list(range(len(node.inputs))):
        return None
    narrow = jax.custom_jvp(partial(run, bodies[0]))
    narrow.defjvp(partial(_derivative, node, asks, position, axis))
    return Rule(inputs, narrow)


def _derivative(
    node: Node,
    asks: Sequence[tuple[int, int | None]],
    position: int,
    axis: int,
    primals: tuple,
    tangents: tuple,
) -> tuple[Tensor, Tensor]:
    """The JVP of a narrowed `custom_jvp` call.

    The custom rule works only on the shapes that it was traced with. So it is traced at those
    shapes, and the resulting graph is narrowed too.
    """
    variables = node.inputs
    floats = [i for i, var in enumerate(variables) if is_float(var)]

    def whole(*arrays: Array) -> tuple[Array, Array]:
        def call(*moving: Array) -> Array:
            moved = dict(zip(floats, moving, strict=True))
            return node.bind([moved.get(i, arrays[i]) for i in range(len(variables))])[position]

        return jax.jvp(call, tuple(arrays[i] for i in floats), arrays[len(variables) :])

    likes = [var.aval for var in [*variables, *(variables[i] for i in floats)]]
    given = dict(zip(asks, primals[1:], strict=True)) | {
        (len(variables) + floats.index(i), own): tangent
        for (i, own), tangent in zip(asks, tangents[1:], strict=True)
        if i in floats
    }
    try:
        body = _NarrowedBody(jax.make_jaxpr(whole)(*likes), [(0, axis), (1, axis)])
        if body.asks.keys() <= given.keys():
            value, tangent = body.run(primals[0], given)
            return value, tangent
    except Entangled:
        pass
    # The rule cannot be narrowed. Run it at full size, with this member's inputs for every member.
    ordered = sorted(given.items(), key=lambda item: item[0][0])
    value, tangent = whole(
        *(jnp.broadcast_to(_expanded(x, own), likes[i].shape) for (i, own), x in ordered)
    )
    return _share(value, primals[0], axis), _share(tangent, primals[0], axis)
