"""Evaluating a step for every state and choice, and the carry that each state stands for."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._discrete.states import StateSpace
from scanflow._loops.step import Leaf
from scanflow._staging.evaluate import Evaluation
from scanflow._staging.graph import Graph, Var, ancestry
from scanflow._staging.guards import passes_value_on, value_inputs
from scanflow._staging.trees import extend_to, fits, with_rank

STATE = "the previous state"


@dataclass
class Grid:
    """A step's inputs: over time, over states, and over each summed-out site's values."""

    graph: Graph
    fixed: dict[Var, Any]
    rows: dict[Var, Any]
    choices: dict[str, tuple[Var, np.ndarray]]
    leaves: Sequence[Leaf]
    # For each leaf, its value in every state; with time first, if that varies.
    tables: Sequence[Any] = ()
    tables_vary: bool = False

    def evaluate(self, known: dict[Var, Any], targets: list[Var]) -> list[Any]:
        # A state of probability zero must not put a NaN into the gradient of the others.
        evaluation = Evaluation(
            self.graph, self.fixed | known, targets, in_loop=True, holds_nonfinite=True
        )
        return evaluation(targets)

    def tabulate(self, target: Var) -> tuple[Any, tuple[str, ...], bool]:
        """`target` with an axis for each variable that it depends on, then one for time.

        The names of those variables come with it, and whether it varies in time.
        """
        sources = set(ancestry([target], self.rows)[1])
        olds = [leaf.old for leaf in self.leaves]
        axes = {name: [var] for name, (var, _) in self.choices.items() if var in sources}
        arrays = {name: [self._all_values(name)] for name in axes}
        has_state = not sources.isdisjoint(olds)
        if has_state:
            axes, arrays = {STATE: olds} | axes, {STATE: list(self.tables)} | arrays
        timed = [var for var in self.rows if var in sources]
        tables_vary = has_state and self.tables_vary

        def at_step(row: list[Any], arrays: dict[str, Any]) -> Any:
            return self._over(
                list(axes.items()), arrays, dict(zip(timed, row, strict=True)), [target]
            )[0]

        if not timed and not tables_vary:
            return jnp.expand_dims(at_step([], arrays), len(axes)), tuple(axes), False
        time_axes = {name: 0 if name == STATE and tables_vary else None for name in axes}
        over_time = jax.vmap(at_step, (0, time_axes), len(axes))
        return over_time([self.rows[var] for var in timed], arrays), tuple(axes), True

    def _over(self, axes: list, arrays: dict[str, Any], known: dict, targets: list[Var]) -> Any:
        if not axes:
            return self.evaluate(known, targets)
        (name, variables), *rest = axes

        def one(values: list[Any]) -> Any:
            return self._over(
                rest, arrays, known | dict(zip(variables, values, strict=True)), targets
            )

        return jax.vmap(one)(arrays[name])

    def _all_values(self, name: str) -> Any:
        var, values = self.choices[name]
        return jnp.broadcast_to(
            extend_to(values.astype(var.dtype), len(var.shape) + 1), (len(values), *var.shape)
        )

    def for_all_choices(
        self, names: Sequence[str], tables: list, row: dict, targets: list[Var]
    ) -> Any:
        """`targets` at one step, with one leading axis for all pairs of a state and a choice."""
        axes = [(STATE, [leaf.old for leaf in self.leaves])] + [
            (n, [self.choices[n][0]]) for n in names
        ]
        arrays = {STATE: tables} | {name: [self._all_values(name)] for name in names}
        results = self._over(axes, arrays, row, targets)
        return [x.reshape(-1, *var.shape) for x, var in zip(results, targets, strict=True)]


@dataclass
class Carries:
    """The values of the state's leaves. `plate_shape` is that of the sites `names` behind them."""

    grid: Grid
    space: StateSpace
    names: Sequence[str]
    plate_shape: tuple[int, ...]

    @cached_property
    def _joint_values(self) -> np.ndarray:
        return np.array(list(itertools.product(*(self.grid.choices[n][1] for n in self.names))))

    def constant_tables(self) -> list[Any]:
        """Known states are written down; the others are reached along their routes, by depth."""
        space, leaves = self.space, self.grid.leaves
        tables = [
            jnp.asarray(np.stack([s[i].known for s in space.states])) for i in range(len(leaves))
        ]
        tables = [table.at[0].set(leaf.init) for table, leaf in zip(tables, leaves, strict=True)]
        depths = [0]
        for route in space.routes:
            depths.append(depths[route.parent] + 1)
        unknown = [
            k for k, state in enumerate(space.states) if k and any(x.symbols.any() for x in state)
        ]
        for _, group in itertools.groupby(unknown, depths.__getitem__):
            states = np.array(list(group))
            parents, choices, switches = map(
                np.array, zip(*(space.routes[k - 1] for k in states), strict=True)
            )
            new = jax.vmap(self._follow)(
                [x[parents] for x in tables], self._joint_values[choices], switches
            )
            tables = [table.at[states].set(x) for table, x in zip(tables, new, strict=True)]
        return tables

    def _follow(self, old: list[Any], choice: Any, switches: Any) -> list[Any]:
        grid = self.grid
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
            inputs = list(map(read, value_inputs(node)))
            results = inputs if passes_value_on(node) else node.bind(inputs)
            env.update(dict(zip(node.outputs, results, strict=True)) | forced)
        return [read(leaf.new) for leaf in grid.leaves]

    def varying_tables(self) -> tuple[list[Any], list[Any]]:
        """The tables before each step and after the last. A state takes any path to it."""
        grid, space = self.grid, self.space
        _, count, choices = space.following.shape
        news, rank = [leaf.new for leaf in grid.leaves], len(self.plate_shape)
        following = jnp.asarray(space.following.reshape(len(space.following), -1))

        def step(carry: Any, row: list[Any]) -> Any:
            tables, reached = carry
            known = dict(zip(grid.rows, row, strict=True))
            results = grid.for_all_choices(self.names, tables, known, news + space.switches)
            setting = self.setting(results[len(news) :], 1)
            targets = following[setting, extend_to(np.arange(count * choices), rank + 1)]
            leads = (targets == extend_to(np.arange(count), rank + 2)) & jnp.repeat(
                reached, choices, 0
            )
            new = [self._per_element(x, leads.argmax(1)) for x in results[: len(news)]]
            return (new, leads.any(1)), tables

        start = [jnp.broadcast_to(leaf.init, (count, *leaf.old.shape)) for leaf in grid.leaves]
        shape = self.plate_shape if space.switches else (1,) * rank
        reached = jnp.broadcast_to(extend_to(np.arange(count) == 0, rank + 1), (count, *shape))
        (last, _), tables = lax.scan(step, (start, reached), list(grid.rows.values()))
        return tables, last

    def _per_element(self, candidates: Any, which: Any) -> Any:
        if which[0].size == 1:
            return candidates[which.ravel()]
        leading = _without_trailing_ones(which.shape[1:])
        if candidates.shape[1 : len(leading) + 1] == leading:
            which = extend_to(which.reshape(len(which), *leading), candidates.ndim)
        else:
            which = jnp.expand_dims(which, range(1, candidates.ndim - which.ndim + 1))
        return jnp.take_along_axis(candidates, which, 0)

    def setting(self, switches: Sequence[Any], leading: int) -> Any:
        """The switches as a binary number, with the plates' axes after `leading` others."""
        number: Any = 0
        for var, value in zip(self.space.switches, switches, strict=True):
            shape = element_shape(var.shape, self.plate_shape)
            assert shape is not None
            number = 2 * number + value.reshape(*value.shape[:leading], *shape)
        return number


def _without_trailing_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_trailing_ones(shape[:-1]) if shape and shape[-1] == 1 else shape


def element_shape(shape: tuple[int, ...], plate_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """`shape` lined up with the plates, if it holds at most one number for each element."""
    leading = _without_trailing_ones(shape)
    for aligned in (shape, leading + (1,) * (len(plate_shape) - len(leading))):
        if fits(aligned, plate_shape):
            return (1,) * (len(plate_shape) - len(aligned)) + aligned
    return None


def select_state(table: Any, state: Any, batch_shape: tuple, plate_shape: tuple) -> Any:
    """A leaf's value in `state`, lined up with `batch_shape`; None if its axes are unclear."""
    shape = table.shape[1:]
    leading = _without_trailing_ones(plate_shape)
    if leading and shape[: len(leading)] == leading and len(batch_shape) <= len(plate_shape):
        table = table if len(shape) >= len(plate_shape) else extend_to(table, len(plate_shape) + 1)
        ranks: Sequence[int] = [len(plate_shape)]
    else:
        ranks = range(len(shape), -1, -1)
    for rank in ranks:
        own = table.shape[1 : rank + 1]
        if fits(own, batch_shape) and fits(
            plate_shape, with_rank(np.empty(own, bool), len(plate_shape)).shape
        ):
            index = np.indices(own, sparse=True)
            return table[(state, *index)]
    return None
