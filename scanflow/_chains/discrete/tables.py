"""Tabulating the values of a step over the states, the summed-out sites and time.

`Grid.tabulate` evaluates a value of the step's graph under nested `vmap`s, with an axis only for
what the value depends on. In an HMM with K states, T steps and no plate, the log densities become

    site                                            shape        axes
    z = sample("z", Categorical(P[previous]))       (K, K, 1)    previous state, z, time
    sample("y", Normal(mu[z]), obs=y[t])            (K, T)       z, time

The value's own shape follows those axes. To evaluate anything at a state, the grid needs the carry
that the state stands for. The search in `states.py` knows that only symbolically, so `Carries`
computes it: one table for each leaf, of shape `(K, *leaf)`, or `(T, K, *leaf)` if it varies in
time.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.discrete.forward import as_number
from scanflow._chains.discrete.states import StateSpace, read_inputs
from scanflow._ir.graph import Graph, Node, Var, ancestry
from scanflow._ir.traits import Trait
from scanflow._ir.trees import extend_to, fits, without_trailing_ones
from scanflow._loop.loop import Leaf
from scanflow._predication.evaluate import Evaluation
from scanflow._predication.nonfinite import bind_holding_nonfinite
from scanflow._types import Array, Tensor

STATE = "the previous state"  # the name of the state as a variable of a factor


@dataclass
class Grid:
    """A step's graph, with all the values that its inputs can take.

    Attributes:
        fixed: The inputs that are the same at every step, and the initial value of each leaf.
        rows: The inputs that differ between steps, with time first.
        choices: For each summed-out site, its latent input and the values that it can take.
        leaves: The leaves of the carry that make up the state.
    """

    graph: Graph
    fixed: dict[Var, Any]
    rows: dict[Var, Any]
    choices: dict[str, tuple[Var, np.ndarray]]
    leaves: Sequence[Leaf]
    # For each leaf, its value in every state; with time first, if that varies.
    tables: Sequence[Any] = ()
    tables_vary: bool = False

    def evaluate(self, known: dict[Var, Any], targets: list[Var]) -> list[Array]:
        return Evaluation.of(self.graph, self.fixed | known, targets, bind=self._bind)  # type: ignore[arg-type]

    def _bind(self, node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
        """A state of probability zero must not put a NaN into the gradient of the others.

        Matrix functions that no state enters, such as `expm`, are spared that work. An infinity
        there spoils whole rows, so it cannot stand for a probability of zero.
        """
        if node.is_matrix_function and self.hidden.isdisjoint(node.inputs):
            return node.bind(inputs)
        return bind_holding_nonfinite(node, inputs)

    @cached_property
    def hidden(self) -> set[Var]:
        """The values that depend on a summed-out site or on the state."""
        choices = [var for var, _ in self.choices.values()]
        return self.graph.descendants([*choices, *(leaf.old for leaf in self.leaves)])

    def assuming(self, values: Mapping[Var, Tensor]) -> "Grid":
        """A copy of the grid in which these values of the graph are fixed at every step."""
        rows = {var: series for var, series in self.rows.items() if var not in values}
        return replace(self, fixed={**self.fixed, **values}, rows=rows)

    def _sources(self, target: Var) -> set[Var]:
        return set(ancestry([target], self.rows.keys() | self.fixed.keys())[1])

    def axes_of(self, target: Var) -> dict[str, int]:
        """The variables that `target` depends on, with their sizes."""
        sources = self._sources(target)
        axes = {name: len(values) for name, (var, values) in self.choices.items() if var in sources}
        if sources.isdisjoint(leaf.old for leaf in self.leaves):
            return axes
        return {STATE: self.tables[0].shape[self.tables_vary] if self.tables else 1} | axes

    def varies(self, target: Var) -> bool:
        """Whether the table of `target` differs between steps."""
        tables_vary = self.tables_vary and STATE in self.axes_of(target)
        return tables_vary or not self._sources(target).isdisjoint(self.rows)

    def tabulate(self, target: Var) -> tuple[Array, tuple[str, ...]]:
        """The table of `target`, and the names of the variables that it depends on.

        The table has the shape `(*variables, T, *target.shape)`, with 1 for T if it does not vary
        in time.
        """
        names, sources = tuple(self.axes_of(target)), self._sources(target)
        tables = self.tables if STATE in names else ()

        def at_step(row: dict[Var, Array], tables: Sequence[Array]) -> Array:
            return self._over(names, tables, row, [target])[0]

        if not self.varies(target):
            return jnp.expand_dims(at_step({}, tables), len(names)), names
        rows = {var: series for var, series in self.rows.items() if var in sources}
        over_time = jax.vmap(at_step, (0, 0 if self.tables_vary else None), len(names))
        return over_time(rows, tables), names

    def _over(
        self, names: Sequence[str], tables: Sequence[Array], known: dict, targets: list[Var]
    ) -> list[Array]:
        """Evaluate `targets` under one `vmap` for each variable in `names`, the first outermost."""
        if not names:
            return self.evaluate(known, targets)
        if names[0] == STATE:
            arrays = {leaf.old: table for leaf, table in zip(self.leaves, tables, strict=True)}
        else:
            var, values = self.choices[names[0]]
            column = extend_to(values.astype(var.dtype), len(var.shape) + 1)
            arrays = {var: jnp.broadcast_to(column, (len(values), *var.shape))}
        return jax.vmap(lambda own: self._over(names[1:], tables, known | own, targets))(arrays)

    def for_all_choices(
        self, names: Sequence[str], tables: list, row: dict, targets: list[Var]
    ) -> list[Array]:
        """`targets` at one step, with one leading axis for all pairs of a state and a choice."""
        results = self._over([STATE, *names], tables, row, targets)
        return [x.reshape(-1, *var.shape) for x, var in zip(results, targets, strict=True)]


@dataclass
class Carries:
    """The value of each of the state's leaves in each state that the search found.

    Attributes:
        names: The summed-out sites that the carry depends on.
        plate_shape: The axes along which independent chains run side by side.
        assumed: The values that the search assumed for the exits' masks.
    """

    grid: Grid
    space: StateSpace
    names: Sequence[str]
    plate_shape: tuple[int, ...]
    assumed: Mapping[Var, np.ndarray] | None
    is_whole: bool  # whether to count the first state among the rest, even if no step enters it

    @cached_property
    def leaves_start(self) -> bool:
        """Whether the initial state is left out of the states of later steps.

        That is possible if no transition leads to it. The other states' numbers then go down by
        one.
        """
        is_entered = (self.space.following == 0).any()
        return not (self.is_whole or is_entered or self.space.varies_in_time)

    @property
    def count(self) -> int:
        """How many states there are after a step."""
        return len(self.space.states) - self.leaves_start

    def following(self, from_start: bool) -> np.ndarray:
        """The transitions out of the initial state, or else out of the states of later steps."""
        origins = slice(1) if from_start else slice(self.leaves_start, None)
        return self.space.following[:, origins] - self.leaves_start

    def choice_of_each_state(self) -> np.ndarray | None:
        """The choice that leads to each state, or None if several choices lead to one state."""
        following = self.space.following - self.leaves_start
        choices = np.zeros(self.count, int)
        choices[following] = np.arange(following.shape[-1])
        return choices if (choices[following] == np.arange(following.shape[-1])).all() else None

    @cached_property
    def _tables(self) -> tuple[list[Array], list[Array], list[Array]]:
        """The leaves in the states before the first step, before the others, and after the last."""
        if self.space.varies_in_time:
            tables, last = self._varying_tables()
            return tables, tables, last
        start, *others = self._constant_tables()
        every = list(map(jnp.concatenate, zip(start, *others, strict=True)))
        if not self.leaves_start:
            return every, every, every
        return start, list(map(jnp.concatenate, zip(*others, strict=True))), every

    @cached_property
    def later_grid(self) -> Grid:
        return replace(self.grid, tables=self._tables[1], tables_vary=self.space.varies_in_time)

    @cached_property
    def first_grid(self) -> Grid:
        return replace(self.grid, tables=self._tables[0]) if self.leaves_start else self.later_grid

    @property
    def last_tables(self) -> list[Array]:
        return self._tables[2]

    @cached_property
    def _joint_values(self) -> np.ndarray:
        return np.array(list(itertools.product(*(self.grid.choices[n][1] for n in self.names))))

    def _constant_tables(self) -> list[list[Array]]:
        """The leaves' tables, in groups by the number of steps from the initial state.

        A group that the search knows in full becomes a constant. Any other is computed from the
        group before it, by running the update along each state's `Route`.
        """
        space, leaves = self.space, self.grid.leaves
        depths = [0]
        for route in space.routes:
            depths.append(depths[route.parent] + 1)
        levels = [[jnp.asarray(self.grid.fixed[leaf.old])[None] for leaf in leaves]]
        for depth, group in itertools.groupby(range(1, len(depths)), depths.__getitem__):
            numbers = list(group)
            states = [space.states[k] for k in numbers]
            if not any(leaf.symbols.any() for state in states for leaf in state):
                columns = zip(*states, strict=True)
                levels.append([jnp.asarray(np.stack([x.known for x in c])) for c in columns])
                continue
            routes = zip(*(space.routes[k - 1] for k in numbers), strict=True)
            parents, choices, switches = map(np.array, routes)
            old = [table[parents - depths.index(depth - 1)] for table in levels[-1]]
            levels.append(jax.vmap(self._follow)(old, self._joint_values[choices], switches))
        return levels

    def _follow(self, old: list[Array], choice: Tensor, switches: Tensor) -> list[Array]:
        """Run the state's update once on real arrays, with this choice and these switches."""
        grid = self.grid.assuming(self.assumed or {})
        forced = {
            var: jnp.full(var.shape, switches[i]) for i, var in enumerate(self.space.switches)
        }
        env = {leaf.old: x for leaf, x in zip(grid.leaves, old, strict=True)} | forced
        for i, name in enumerate(self.names):
            var = grid.choices[name][0]
            env[var] = jnp.full(var.shape, choice[i], var.dtype)
        # Nothing that varies in time ends up in these states, so any step's row will do.
        first_row = {var: series[0] for var, series in grid.rows.items()}

        def read(var: Var) -> Any:
            return env[var] if var in env else grid.evaluate(first_row, [var])[0]

        for node in self.space.update:
            inputs = list(map(read, read_inputs(node)))
            results = inputs if node.has(Trait.PASSES_ON) else node.bind(inputs)
            env.update(dict(zip(node.outputs, results, strict=True)) | forced)
        return [read(leaf.new) for leaf in grid.leaves]

    def _varying_tables(self) -> tuple[list[Any], list[Any]]:
        """The leaves' tables before each step and after the last, if states hold varying values.

        A scan applies every choice to every state. All the paths into a state give it the same
        value, so each state takes the value of its first transition from a state that is reachable
        at that step.
        """
        grid, space = self.grid, self.space
        _, count, choices = space.following.shape
        news, rank = [leaf.new for leaf in grid.leaves], len(self.plate_shape)
        following = jnp.asarray(space.following.reshape(len(space.following), -1))

        def step(carry: Any, row: list[Array]) -> Any:
            tables, reached = carry
            known = dict(zip(grid.rows, row, strict=True))
            results = grid.for_all_choices(self.names, tables, known, news + space.switches)
            setting = self._setting(results[len(news) :])
            targets = following[setting, extend_to(np.arange(count * choices), rank + 1)]
            leads = targets == extend_to(np.arange(count), rank + 2)
            leads &= jnp.repeat(reached, choices, 0)
            new = [self._per_element(x, leads.argmax(1)) for x in results[: len(news)]]
            return (new, leads.any(1)), tables

        start = [jnp.broadcast_to(grid.fixed[x.old], (count, *x.old.shape)) for x in grid.leaves]
        shape = self.plate_shape if space.switches else (1,) * rank
        reached = jnp.broadcast_to(extend_to(np.arange(count) == 0, rank + 1), (count, *shape))
        (last, _), tables = lax.scan(step, (start, reached), list(grid.rows.values()))
        return tables, last

    def _per_element(self, candidates: Array, which: Array) -> Array:
        """For each state and member, the entry of `candidates` in the row that `which` names."""
        if which[0].size == 1:
            return candidates[which.ravel()]
        leading = without_trailing_ones(which.shape[1:])
        if candidates.shape[1 : len(leading) + 1] == leading:
            which = extend_to(which.reshape(len(which), *leading), candidates.ndim)
        else:
            which = jnp.expand_dims(which, range(1, candidates.ndim - which.ndim + 1))
        return jnp.take_along_axis(candidates, which, 0)

    def _setting(self, switches: Sequence[Array]) -> Array | int:
        """The switches as a binary number, of shape `(states * choices, *plates)`."""
        shapes = (element_shape(var.shape, self.plate_shape) or () for var in self.space.switches)
        return as_number(
            [x.reshape(len(x), *shape) for x, shape in zip(switches, shapes, strict=True)]
        )


def element_shape(shape: tuple[int, ...], plate_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """`shape` aligned with the plates' axes, or None if it holds several values for one member."""
    leading = without_trailing_ones(shape)
    for aligned in (shape, leading + (1,) * (len(plate_shape) - len(leading))):
        if fits(aligned, plate_shape):
            return (1,) * (len(plate_shape) - len(aligned)) + aligned
    return None


def select_state(
    table: Array, state: Array, batch_shape: tuple, plate_shape: tuple
) -> Array | None:
    """A leaf's value in the state with the index `state`, from its table over all states.

    The leaf's leading axes are matched with `batch_shape`, so that each member reads its own entry.
    The result is None if they cannot be matched.
    """
    shape = table.shape[1:]
    leading = without_trailing_ones(plate_shape)
    if leading and shape[: len(leading)] == leading and len(batch_shape) <= len(plate_shape):
        table = table if len(shape) >= len(plate_shape) else extend_to(table, len(plate_shape) + 1)
        ranks: Sequence[int] = [len(plate_shape)]
    else:
        ranks = range(len(shape), -1, -1)
    for rank in ranks:
        own = table.shape[1 : rank + 1]
        if fits(own, batch_shape) and fits(plate_shape, (1,) * len(plate_shape) + own):
            return table[in_batch([state], own)]
    return None


def in_batch(keys: Sequence[Array | int], batch_shape: tuple[int, ...]) -> tuple:
    """An index for a table of shape `(*key axes, *batch_shape)` that gives `table[*keys[b], b]`.

    Here b runs over the batch, with which the keys broadcast. Trailing batch axes along which no
    key varies are not indexed, because they may be sharded.
    """
    shape = jnp.broadcast_shapes(*map(jnp.shape, keys), (1,) * len(batch_shape))
    whole = min(len(shape) - len(without_trailing_ones(shape)), len(batch_shape))
    leading = (jnp.reshape(x, jnp.shape(x)[: max(jnp.ndim(x) - whole, 0)]) for x in keys)
    return *leading, *np.indices(batch_shape[: len(batch_shape) - whole], sparse=True)
