"""Finding a discrete chain's states, by breadth-first search with symbolic execution.

The state is the part of the carry that depends on summed-out sites. A *choice* is a joint value of
those sites in one step. Starting from `init`, the carry's update is run for every choice, until no
new carry appears. For a binary z, the update `(a, b) -> (z, a)` from `(0, 0)` gives

    state    carry     next if z = 0    next if z = 1
    0        (0, 0)    0                1
    1        (1, 0)    2                3
    2        (0, 1)    0                1
    3        (1, 1)    2                3

A number that is known while tracing stays a number. Anything else is a symbol, and equal symbols
mean equal values. So users need not declare the order of a chain, an absorbing flag or a carried
`mu[z]`.

A boolean in the update that is not known while tracing is a *switch*. The search tries both of its
values, and the real one selects among the transitions at run time.

The search gives all members of a plate the same choices. They are independent, so in a real run
each member is in one of the states found.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from scanflow._compat import jax_internals
from scanflow._ir import concrete
from scanflow._ir.analysis import value_inputs
from scanflow._ir.graph import Graph, Node, Var, ancestry
from scanflow._ir.traits import Trait
from scanflow._ir.trees import is_key
from scanflow._loop.loop import Leaf
from scanflow._types import Tensor

MOST_STATES = 1024
MOST_SWITCHES = 8
_ONE_STEP_OLDER = 2**40  # an offset that makes a symbol distinct from those of the current step


def read_inputs(node: Node) -> list[Var]:
    """Like `value_inputs`, but a bookkeeping node keeps its inputs, so that it can be run."""
    return node.inputs if node.has(Trait.BOOKKEEPING) else value_inputs(node)


class Partial(NamedTuple):
    """A partly known array. Where `symbols` is 0, the element is that of `known`.

    Any other number in `symbols` names an unknown value, and is negative if that varies between
    steps.
    """

    known: np.ndarray
    symbols: np.ndarray


def _varies(values: Sequence[Partial]) -> bool:
    return any((value.symbols < 0).any() for value in values)


class Route(NamedTuple):
    """The transition by which the search first reached a state."""

    parent: int
    choice: int
    switches: tuple[bool, ...]


class StateSpace(NamedTuple):
    """The result of the search. State 0 is `init`.

    Attributes:
        states: For each state, the value of each leaf.
        following: The next state, in a table of shape `(2 ** len(switches), states, choices)`. The
            first index is the switches as a binary number, and the last is an index into the
            Cartesian product of the sites' values.
        update: The nodes that compute the new state, in order.
    """

    states: list[list[Partial]]
    routes: list[Route]  # for states 1, 2, ...
    switches: list[Var]
    following: np.ndarray
    update: list[Node]

    @property
    def varies_in_time(self) -> bool:
        return any(map(_varies, self.states))


class TooManyStates(Exception):
    def __init__(self, values_per_leaf: list[int]) -> None:
        self.values_per_leaf = values_per_leaf


class TooManySwitches(Exception):
    pass


class _NewSwitch(Exception):
    """Restarts the search, which has met a switch that it did not know of."""


class Update(Protocol):
    """The step's graph, the state's leaves, and fixed values that include their initial ones."""

    graph: Graph
    leaves: Sequence[Leaf]
    fixed: dict[Var, Tensor]


class Search:
    """The search for states. Each `Partial` is interned, so a state is a tuple of integers.

    Args:
        choices: The values that each latent input can take.
        varying: The values of the graph that differ between steps.
        assumed: Values to treat as known, namely the exits' masks in a step that is taken.
        is_one_per_element: Whether a value has at most one entry for each member. Only such a
            boolean can be a switch.
    """

    def __init__(
        self,
        update: Update,
        choices: dict[Var, np.ndarray],
        varying: set[Var],
        assumed: dict[Var, np.ndarray],
        is_one_per_element: Callable[[Var], bool],
    ) -> None:
        graph, leaves = update.graph, update.leaves
        self._graph, self._leaves, self._varying = graph, leaves, varying
        self._init, self._assumed = update.fixed, assumed
        self._is_one_per_element = is_one_per_element
        self._dependent = graph.descendants([*choices, *(leaf.old for leaf in leaves)])
        self._choices = choices
        self._nodes, self._sources = ancestry([leaf.new for leaf in leaves], self, read_inputs)
        # If the state decides what the carry keeps, two paths can hold the same input from
        # different steps. Its symbol must then change with its age, to tell those apart.
        self._ages = any(
            var in self._dependent
            for node in self._nodes
            if node.name == "select_n" or node.has(Trait.MOVES)
            for var in node.index_operands
        )
        self._values: list[Partial] = []
        self._numbers: dict[Any, int] = {}
        self._results: dict[Any, list[int]] = {}
        self._symbols_used = 0
        self._switches: list[Var] = []

    def __contains__(self, var: Any) -> bool:
        """Whether the search treats `var` as an input, rather than running the node behind it.

        That holds for values that do not depend on the chain. But broadcasts, reshapes and
        negations of booleans are run, so that all the forms of one condition count as a single
        switch.
        """
        is_broadcast = var.node and var.node.name in ("broadcast_in_dim", "reshape", "not")
        is_switch = is_broadcast and var.dtype == bool and var not in self._assumed
        return var not in self._dependent and not is_switch

    def run(self) -> StateSpace:
        init = tuple(self._initial(leaf) for leaf in self._leaves)
        own = {*self._choices, *(leaf.old for leaf in self._leaves)}
        given = {var: self._given(var) for var in self._sources if var not in own}
        options = [
            [(var, self._number(np.full(var.shape, value, var.dtype))) for value in values]
            for var, values in self._choices.items()
        ]
        choices = [given | dict(choice) for choice in itertools.product(*options)]
        # Each pass but the last finds one more switch, and too many of them raise.
        while True:
            try:
                return self._explore(init, choices)
            except _NewSwitch:
                if len(self._switches) > MOST_SWITCHES:
                    raise TooManySwitches from None

    def _explore(self, init: tuple[int, ...], choices: list[dict[Var, int]]) -> StateSpace:
        """Search breadth-first from `init`, with every setting of the switches found so far."""
        settings = list(itertools.product((False, True), repeat=len(self._switches)))
        read = [i for i, leaf in enumerate(self._leaves) if leaf.old in self._sources]
        states, routes, rows = [init], [], []
        numbers = {init: 0}
        known_rows: dict[tuple, list[int]] = {}
        for parent, state in enumerate(states):  # grows as it is read
            key = tuple(state[i] for i in read)
            if key not in known_rows:
                old = {self._leaves[i].old: self._aged(state[i]) for i in read}
                known_rows[key] = []
                for setting, (index, choice) in itertools.product(settings, enumerate(choices)):
                    new, taken = self._update(choice | old, setting)
                    if new not in numbers:
                        numbers[new] = len(states)
                        states.append(new)
                        routes.append(Route(parent, index, taken))
                    known_rows[key].append(numbers[new])
            rows.append(known_rows[key])
            if len(states) > MOST_STATES + 1:
                raise TooManyStates([len(set(column)) for column in zip(*states, strict=True)])
        following = np.reshape(rows, (len(states), len(settings), -1)).swapaxes(0, 1)
        partials = [[self._values[number] for number in state] for state in states]
        return StateSpace(partials, routes, self._switches, following, self._nodes)

    def _update(self, env: dict[Var, int], setting: tuple[bool, ...]) -> tuple[tuple, tuple]:
        """Run the update once, and return the new state and the value that each switch had."""
        for var in self._sources:
            if var not in self._dependent:
                env[var] = self._decided(var, env[var], setting)
        for node in self._nodes:
            key: tuple = (node, *(env[var] for var in read_inputs(node)))
            if key not in self._results:
                self._results[key] = self._apply(node, key[1:])
            for var, number in zip(node.outputs, self._results[key], strict=True):
                env[var] = self._decided(var, number, setting)
        taken = tuple(bool(self._values[env[var]].known.all()) for var in self._switches)
        return tuple(env[leaf.new] for leaf in self._leaves), taken

    def _decided(self, var: Var, number: int, setting: tuple[bool, ...]) -> int:
        """Replace an unknown boolean by its value in `setting`, or register it as a new switch."""
        if var.dtype != bool or not self._values[number].symbols.any():
            return number
        if var not in self._switches:
            if not self._is_one_per_element(var):
                return number
            self._switches.append(var)
            raise _NewSwitch
        return self._number(np.full(var.shape, setting[self._switches.index(var)]))

    def _apply(self, node: Node, numbers: Sequence[int]) -> list[int]:
        """Run one node on partly known arrays. An output that cannot be found gets new symbols."""
        is_identity = node.has(Trait.PASSES_ON) or node.name == "stop_gradient"
        if is_identity or concrete.is_relabelling(node):
            return [numbers[0]]

        values = [self._values[number] for number in numbers]
        is_known = [not value.symbols.any() for value in values]
        if node.name == "select_n" and is_known[0]:
            which = values[0].known.astype(int)
            parts = (np.choose(which, part) for part in zip(*values[1:], strict=True))
            return [self._number(*parts)]
        if all(is_known) and not node.has_effects:
            results = concrete.bind_now(node, [value.known for value in values])
            return list(map(self._number, results))
        by_var = dict(zip(node.inputs, values, strict=True))
        indices = {var: by_var[var].known for var in node.index_operands}
        if node.has(Trait.MOVES) and not any(by_var[var].symbols.any() for var in indices):
            known = concrete.move(node, indices, {var: x.known for var, x in by_var.items()})
            symbols = concrete.move(node, indices, {var: x.symbols for var, x in by_var.items()})
            return list(map(self._number, known, symbols))
        if node.name == "mul" and node.has(Trait.BILINEAR) and any(is_known):
            # Fold x * 1 and x * 0, so that `alive * z` has few states even if `alive` is a symbol.
            factor, other = (0, 1) if is_known[0] else (1, 0)
            fits = values[other].known.shape == node.outputs[0].shape
            if fits and (values[factor].known == 1).all():
                return [numbers[other]]
            if not values[factor].known.any() and not _varies(values):
                return [self._number(np.zeros(node.outputs[0].shape, node.outputs[0].dtype))]
        return [self._symbol(var, _varies(values)) for var in node.outputs]

    def _number(self, known: Any, symbols: Any = None) -> int:
        """A small integer that stands for a partial array, so that states compare quickly."""
        known = np.asarray(known)
        symbols = np.zeros(known.shape, "int64") if symbols is None else np.asarray(symbols)
        key = (known.shape, known.dtype, known.tobytes(), symbols.tobytes())
        if key not in self._numbers:
            self._numbers[key] = len(self._values)
            self._values.append(Partial(known, symbols))
        return self._numbers[key]

    def _symbol(self, var: Var, varies: bool) -> int:
        """An array shaped like `var`, with a new symbol for each element."""
        first = self._symbols_used + 1
        self._symbols_used += var.size
        symbols = np.arange(first, first + var.size, dtype="int64").reshape(var.shape)
        known = np.zeros(var.shape, "uint32" if is_key(var) else var.dtype)
        return self._number(known, -symbols if varies else symbols)

    def _aged(self, number: int) -> int:
        """The value as the next step sees it. If `_ages`, its time-varying symbols are renamed."""
        known, symbols = self._values[number]
        return self._number(known, symbols - self._ages * _ONE_STEP_OLDER * (symbols < 0))

    def _given(self, var: Var) -> int:
        value = concrete.constant_value(self._graph, var, self._assumed)
        return self._symbol(var, var in self._varying) if value is None else self._number(value)

    def _initial(self, leaf: Leaf) -> int:
        if jax_internals.is_tracer(self._init[leaf.old]):
            return self._symbol(leaf.old, varies=False)
        return self._number(np.asarray(self._init[leaf.old]))
