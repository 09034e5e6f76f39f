"""The statements of generated programs. Each maps a `State` to the next one, through a flow.

A statement that has a `datum` reads the number of that name in `context.data`; the loops and
populations around it each take one axis off the data as they go.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro import handlers

FAMILIES = {
    "normal": lambda loc: dist.Normal(loc, 0.8),
    "laplace": lambda loc: dist.Laplace(loc, 0.6),
    "positive": lambda loc: dist.HalfNormal(1 + jnp.tanh(loc) ** 2),
    "window": lambda loc: dist.Uniform(loc - 1, loc + 2),
}


class State(NamedTuple):
    level: Any
    memory: Any


@dataclass(frozen=True)
class Context:
    flow: Any
    weight: Any
    width: int
    data: dict

    @property
    def offsets(self):
        return np.linspace(-0.4, 0.6, self.width)

    def read(self, datum):
        return self.flow.read(self.data[datum])

    def summary(self, state):
        return state.level + jnp.sum(state.memory * self.offsets, axis=-1)

    def run(self, block, state):
        for statement in block:
            state = statement.run(self, state)
        return state

    def only(self, names):
        return {name: self.data[name] for name in names}

    def plate(self, size):
        return self.flow.plate("rows", size) if size else nullcontext()

    def record(self, name, value, shape):
        numpyro.deterministic(self.flow.name(name), jnp.broadcast_to(value, shape))

    def record_status(self, name, status, state):
        batch = jnp.shape(state.level)
        active = jnp.moveaxis(status.active, 0, -1)
        self.record(f"{name}_active", active, batch + active.shape[-1:])
        self.record(f"{name}_steps", status.steps, batch)
        self.record(f"{name}_code", status.code, batch)

    def sample(self, name, family, layout, state, obs=None):
        loc = self.weight * self.summary(state)
        if layout != "scalar":
            loc = loc[..., None] + self.offsets
            obs = None if obs is None else jnp.asarray(obs)[..., None] - self.offsets
        distribution = FAMILIES[family](loc).to_event(1 if layout == "event" else 0)
        with numpyro.plate("columns", self.width) if layout == "plate" else nullcontext():
            return numpyro.sample(self.flow.name(name), distribution, obs=obs)


@dataclass(frozen=True)
class Predicate:
    datum: str
    threshold: float
    reads_state: bool

    def score(self, context, state):
        datum = jnp.asarray(context.read(self.datum))
        return 0.6 * datum + jnp.sin(3 * context.summary(state)) if self.reads_state else datum

    def __call__(self, context, state):
        return self.score(context, state) > self.threshold


@dataclass(frozen=True)
class Recurrence:
    datum: str

    def run(self, context, state):
        drive = context.weight * context.read(self.datum)
        return state._replace(level=jnp.tanh(0.7 * context.summary(state) + drive))


@dataclass(frozen=True)
class ShiftRegister:
    def run(self, context, state):
        level = jnp.asarray(state.level)[..., None]
        memory = jnp.broadcast_to(state.memory, (*level.shape[:-1], context.width))
        return state._replace(memory=jnp.concatenate([level, memory[..., :-1]], axis=-1))


@dataclass(frozen=True)
class LaxCode:
    """The user's own branch, with a loop in it whose length depends on the data."""

    datum: str

    def run(self, context, state):
        def halvings(x):
            return lax.while_loop(lambda c: c[0] > 0.1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]

        count = jnp.vectorize(lambda x: lax.cond(x > 0, halvings, lambda _: 0, x))
        return state._replace(level=state.level + 0.1 * count(context.read(self.datum)))


@dataclass(frozen=True)
class Collect:
    """A scan that appends to a buffer until its exit."""

    datum: str
    length: int

    def run(self, context, state):
        def step(carry, _):
            level, kept = carry
            context.flow.break_if(level > 1)
            return (level + 0.4, context.flow.append(kept, level, jnp.sin(9 * level) > -0.5)), None

        start = jnp.tanh(context.summary(state) + context.read(self.datum))
        (_, kept), _ = context.flow.scan(step, (start, context.flow.buffer(3)), None, self.length)
        return state._replace(level=context.flow.items(kept, 3) @ np.array([0.5, -0.3, 0.2]))


@dataclass(frozen=True)
class Latent:
    name: str
    family: str
    layout: str

    def run(self, context, state):
        value = context.sample(self.name, self.family, self.layout, state)
        return state._replace(**{"level" if self.layout == "scalar" else "memory": value})


@dataclass(frozen=True)
class Observe:
    datum: str
    layout: str

    def run(self, context, state):
        context.sample(self.datum, "normal", self.layout, state, obs=context.read(self.datum))
        return state


@dataclass(frozen=True)
class Factor:
    datum: str

    def run(self, context, state):
        gap = context.summary(state) - context.weight * context.read(self.datum)
        numpyro.factor(context.flow.name(self.datum), -jnp.sqrt(1 + gap**2))
        return state


@dataclass(frozen=True)
class Deterministic:
    name: str

    def run(self, context, state):
        context.record(self.name, context.summary(state), jnp.shape(state.level))
        return state


@dataclass(frozen=True)
class BreakIf:
    pred: Predicate
    code: int

    def run(self, context, state):
        context.flow.break_if(self.pred(context, state), code=self.code)
        return state


@dataclass(frozen=True)
class ContinueIf:
    pred: Predicate

    def run(self, context, state):
        context.flow.continue_if(self.pred(context, state))
        return state


@dataclass(frozen=True)
class ReturnIf:
    pred: Predicate
    code: int

    def run(self, context, state):
        context.flow.return_if(self.pred(context, state), -context.summary(state), code=self.code)
        return state


@dataclass(frozen=True)
class Function:
    name: str
    body: tuple

    def run(self, context, state):
        function = context.flow.early_return(lambda s: context.summary(context.run(self.body, s)))
        result = function(state)
        context.record(f"{self.name}_code", result.code, ())
        return state._replace(level=result.value)


@dataclass(frozen=True)
class Cond:
    pred: Predicate
    branches: tuple

    def run(self, context, state):
        return context.flow.cond(self.pred(context, state), *_callables(self, context), state)


@dataclass(frozen=True)
class Switch:
    pred: Predicate
    branches: tuple

    def run(self, context, state):
        # The index strays beyond the branches at both ends.
        index = jnp.floor(1.5 + 1.5 * self.pred.score(context, state)).astype(int)
        return context.flow.switch(index, _callables(self, context), state)


def _callables(choice, context):
    return [lambda state, block=block: context.run(block, state) for block in choice.branches]


@dataclass(frozen=True)
class Scan:
    name: str
    length: int
    reverse: bool
    strategy: str
    until_code: int
    plate: int
    inputs: tuple
    body: tuple

    def run(self, context, state):
        def step(carry, row):
            with context.plate(self.plate):
                carry = replace(context, data=row).run(self.body, carry)
            return carry, context.summary(carry)

        def until(carry):
            high = context.summary(carry) > 0.9
            return high if self.until_code == 1 else self.until_code * high

        state, ys, status = context.flow.scan(
            step,
            state,
            context.only(self.inputs),
            self.length,
            self.reverse,
            until=until if self.until_code else None,
            with_status=True,
            strategy=self.strategy,
        )
        ys = jnp.moveaxis(ys, 0, -1)
        context.record(f"{self.name}_ys", ys, ys.shape)
        context.record_status(self.name, status, state)
        return state._replace(level=state.level + jnp.mean(jnp.sin(ys), axis=-1) / 2)


@dataclass(frozen=True)
class While:
    name: str
    max_steps: int
    plate: int
    stop: Predicate
    body: tuple

    def run(self, context, state):
        def body(carry):
            with context.plate(self.plate):
                return context.run(self.body, carry)

        state, status = context.flow.while_loop(
            lambda carry: ~self.stop(context, carry),
            body,
            state,
            max_steps=self.max_steps,
            with_status=True,
        )
        context.record_status(self.name, status, state)
        return state


@dataclass(frozen=True)
class Population:
    """Independent members: through `map`, or by broadcasting, where predicates are element-wise."""

    size: int
    through: str
    plate: int
    inputs: tuple
    body: tuple

    def run(self, context, state):
        def member(row):
            level, data = row
            start = State(level, jnp.zeros((*level.shape, context.width)))
            return context.summary(replace(context, data=data).run(self.body, start))

        levels = context.summary(state) + np.linspace(-0.5, 0.5, self.size)
        with context.plate(self.plate):
            ends = getattr(context.flow, self.through)(member, (levels, context.only(self.inputs)))
        return state._replace(level=jnp.mean(ends * np.linspace(0.5, 1.5, self.size)))


@dataclass(frozen=True)
class Handled:
    handler: str
    argument: Any
    body: tuple

    def run(self, context, state):
        argument = self.argument(context, state) if self.handler == "mask" else self.argument
        with getattr(handlers, self.handler)(None, argument):
            return context.run(self.body, state)
