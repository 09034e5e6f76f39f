"""Filtering, smoothing and pointwise likelihoods, written once for every kind of `Filter`.

Let w[t] be all that is hidden in step t: the state before it, and the values of the chain's sites
in it. Let y[t] be the p coordinates that the step observes. A *belief* is a distribution of w[t]
for one member. A filter chooses its form, and the coordinates of w: the Kalman filter holds each
site by its standard normal noise. The forward recursion is

    belief[t] = predict(state[t])               p(w[t] | y[:t])
    update with each coordinate of y[t]         p(w[t] | y[:t + 1])
    state[t + 1] = advance(updated belief)

and `smooth` gives p(w[t] | y[:t], y[t + 1:]). Each query starts from one of those two beliefs, and
updates it with some of y[t]. Source: Särkkä and Svensson, Bayesian Filtering and Smoothing (2023).

Results have the shape `(T, N, coordinates)`, for T steps in the order in which they run and N
members.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._chains.leave_one_out import at, leave_each_out
from scanflow._types import Array, Key

T = TypeVar("T")
# Pytrees of arrays, whose meaning is the filter's own.
State: TypeAlias = Any
Belief: TypeAlias = Any
Step: TypeAlias = Any
Observation: TypeAlias = Any


class Filter(ABC):
    """A chain at given parameters. Unless it says otherwise, a method is for one member and step.

    Attributes:
        steps: What each step needs, with the leading axes `(T, N)`.
        observations: What each observed coordinate needs, with the leading axes `(T, N, p)`. A dead
            one must change no belief, and have a log density of 0.
        last_state: The state after the last step, of shape `(d, N)`, if later sites read it.
    """

    steps: Step
    observations: Observation
    last_state: Array | None = None

    @abstractmethod
    def init(self) -> State:
        """The distribution of the first state, with a leading axis for the members."""

    @abstractmethod
    def predict(self, state: State, step: Step) -> Belief:
        """The belief before the step's observations."""

    @abstractmethod
    def update(self, belief: Belief, observation: Observation) -> tuple[Belief, Array]:
        """The belief given one more observed coordinate, and that coordinate's log density."""

    @abstractmethod
    def advance(self, belief: Belief, step: Step) -> State:
        """The distribution of the state after the step."""

    @abstractmethod
    def smooth(self, beliefs: Belief) -> Belief:
        """The beliefs of all steps and members, each given the observations of later steps too."""

    @abstractmethod
    def moments(self, belief: Belief, step: Step) -> tuple[Array, Array]:
        """The mean and the variance of each of the m values of the chain's sites."""

    @abstractmethod
    def draw(self, belief: Belief, key: Key) -> Array:
        """A value of w from a belief."""

    @abstractmethod
    def simulate(self, w: Array, observation: Observation, key: Key) -> Array:
        """A new draw of one observed coordinate, given the step's w."""

    @abstractmethod
    def sample(self, key: Key | None) -> Array:
        """A draw of all the sites' values, `(T, N, m)`, given all data. Without a key, the mode."""

    def paths(self, key: Key, origins: Array) -> Array:
        """For a backtest: a draw given the steps before each origin, as `(T, N, m, origins)`."""
        raise NotImplementedError


def at_every_step(fn: Callable[..., T], *tables: object) -> T:
    """`fn` for each step and member, which are the two leading axes of the tables."""
    return jax.vmap(jax.vmap(fn))(*tables)


def predictions(filter: Filter) -> Belief:
    """The belief of each step, given the steps before it."""
    return forward(filter)[1]


def forward(filter: Filter) -> tuple[State, Belief]:
    """The forward recursion. It gives the last state of each member, and the `predictions`."""

    def one_step(state: State, row: tuple[Step, Observation]) -> tuple[State, Belief]:
        belief = filter.predict(state, row[0])
        return filter.advance(lax.scan(filter.update, belief, row[1])[0], row[0]), belief

    each_member = jax.vmap(partial(lax.scan, one_step), (0, 1), (0, 1))
    return each_member(filter.init(), (filter.steps, filter.observations))


def moments(filter: Filter, is_smoothed: bool) -> tuple[Array, Array]:
    """The mean and variance of the sites, given the data up to their own step, or given all."""

    def of_step(belief: Belief, step: Step, observations: Observation) -> tuple[Array, Array]:
        return filter.moments(lax.scan(filter.update, belief, observations)[0], step)

    beliefs = filter.smooth(predictions(filter)) if is_smoothed else predictions(filter)
    return at_every_step(of_step, beliefs, filter.steps, filter.observations)


def given_the_past(filter: Filter, calls: np.ndarray) -> Array:
    """The log density of each observed coordinate, given all those that the program reaches first.

    `calls`, of shape `(N, p)`, numbers the step's calls of `sample` in the order of the program.
    The coordinates of one call are taken in the order of their indices.
    """

    def of_step(belief: Belief, observations: Observation, calls: Array) -> Array:
        order = jnp.argsort(calls)
        return lax.scan(filter.update, belief, at(observations, order))[1][jnp.argsort(order)]

    beliefs = predictions(filter)
    return at_every_step(of_step, beliefs, filter.observations, _repeated(filter, calls))


def given_the_others(filter: Filter, entries: np.ndarray) -> Array:
    """Each observed coordinate's share in the log density of its entry, given all other entries.

    In `entries`, of shape `(N, p)`, the coordinates of one event have the same number.
    """

    def update(belief: Belief, observation: Observation, _: Array) -> tuple[Belief, Array]:
        return filter.update(belief, observation)

    return leave_each_out(update, filter.smooth(predictions(filter)), filter.observations, entries)


def draws_given_the_others(filter: Filter, entries: np.ndarray, key: Key) -> Array:
    """New observations. Those of one entry are drawn jointly, given the real data of all others."""
    beliefs, update = filter.smooth(predictions(filter)), partial(_draw_and_update, filter)
    keys = jax.random.split(key, (*_repeated(filter, entries).shape, 2))
    unused = at_every_step(filter.draw, beliefs, keys[:, :, 0, 0])  # gives w its shape
    return leave_each_out(update, (beliefs, unused), (filter.observations, keys), entries)


def one_step_draws(filter: Filter, calls: np.ndarray, key: Key) -> Array:
    """New observations. Those of one call are drawn jointly, given the real data before it."""

    def of_step(belief: Belief, observations: Observation, calls: Array, key: Key) -> Array:
        order, keys = jnp.argsort(calls), jax.random.split(key, (len(calls), 2))
        rows = (at(observations, order), keys), jnp.diff(calls[order], prepend=-1) > 0
        start = belief, filter.draw(belief, key)
        _, draws = lax.scan(lambda carry, row: _draw_and_update(filter, carry, *row), start, rows)
        return draws[jnp.argsort(order)]

    every = _repeated(filter, calls)
    keys = jax.random.split(key, every.shape[:2])
    return at_every_step(of_step, predictions(filter), filter.observations, every, keys)


def _draw_and_update(
    filter: Filter, carry: tuple[Belief, Array], row: tuple, is_first: Array
) -> tuple[tuple[Belief, Array], Array]:
    """Draw one coordinate, from a new w if it `is_first` in its group, and then see its datum."""
    (belief, w), (observation, (w_key, key)) = carry, row
    w = jnp.where(is_first, filter.draw(belief, w_key), w)
    return (filter.update(belief, observation)[0], w), filter.simulate(w, observation, key)


def _repeated(filter: Filter, table: np.ndarray) -> Array:
    return jnp.broadcast_to(table, (len(jax.tree.leaves(filter.observations)[0]), *table.shape))
