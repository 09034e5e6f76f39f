"""One exit from a long loop, at a step that is known only at run time."""

from functools import partial

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import factor, handlers, sample
from numpyro.contrib import control_flow

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import (
    MEMORY_VERSUS_HAND,
    NUMPYRO,
    VERSUS_NUMPYRO,
    gradient,
    noise,
    simulation,
)
from benchmarks.program import Program
from benchmarks.rows import Peer, Row

HORIZON, CHAINS = 8000, 4
MASKED = "masked lax.scan"

# Targets against the masked scan, by the step of the exit. Under vmap that is the slowest
# element's, and the cost has to follow it instead of the horizon.
VERSUS_MASKED = {70: 1 / 15, 150: 1 / 15, 1100: None, HORIZON: 1.3}
VMAP_VERSUS_MASKED = {70: 1 / 10, 150: 1 / 10, 1100: 1 / 2, HORIZON: 1.3}
SCAN_VERSUS_EQUINOX, WHILE_VERSUS_EQUINOX = 1 / 1.5, 1
PASSAGE_VERSUS_WHILE_LOOP = 3


class Recurrence:
    """A tanh recurrence that is observed until step `stop`, written with each kind of loop."""

    def __init__(self, width, horizon=HORIZON):
        self.width, self.horizon = width, horizon
        self.start = np.zeros(width, np.float32)
        self.series = (
            jnp.arange(horizon),
            *map(jnp.asarray, (noise(horizon, width), noise(horizon, seed=1))),
        )
        self.point = {"weights": 0.5 / width**0.5 * noise(width, width, seed=2)}

    def _prior(self):
        weights = sample("weights", dist.Normal().expand([self.width, self.width]))

        def advance(state, x):
            state = jnp.tanh(weights @ state + x)
            return state, dist.Normal(state.mean())

        return advance

    def _row(self, t):
        return [column[t] for column in self.series[1:]]

    def scan(self, stop):
        advance = self._prior()

        def step(state, row):
            t, x, y = row
            sf.break_if(t >= stop)
            state, law = advance(state, x)
            sample("y", law, obs=y)
            return state, None

        sf.scan(step, self.start, self.series)

    def while_loop(self, stop):
        advance = self._prior()

        def body(carry):
            t, state = carry
            x, y = self._row(t)
            state, law = advance(state, x)
            sample("y", law, obs=y)
            return t + 1, state

        sf.while_loop(lambda carry: carry[0] < stop, body, (0, self.start), max_steps=self.horizon)

    def numpyro(self, stop):
        advance = self._prior()

        def step(state, row):
            t, x, y = row
            new, law = advance(state, x)
            sample("y", law.mask(t < stop), obs=y)
            return jnp.where(t < stop, new, state), None

        control_flow.scan(step, self.start, self.series)

    def masked(self, stop):
        advance = self._prior()

        def step(state, row):
            t, x, y = row
            new, law = advance(state, x)
            return jnp.where(t < stop, new, state), jnp.where(t < stop, law.log_prob(y), 0.0)

        factor("y", lax.scan(step, self.start, self.series)[1].sum())

    def equinox(self, kind, stop):
        advance = self._prior()

        def body(carry):
            t, state, total = carry
            x, y = self._row(t)
            state, law = advance(state, x)
            return t + 1, state, total + law.log_prob(y)

        *_, total = equinox.internal.while_loop(
            lambda carry: carry[0] < stop,
            body,
            (0, self.start, 0.0),
            max_steps=self.horizon,
            kind=kind,
        )
        factor("y", total)

    def program(self, model, stop, batched=False):
        """With `batched`, vectorised chains whose exits are spread up to `stop`."""

        def function(inputs):
            point, stop = inputs
            return gradient(partial(model, stop), point).function(point)

        return Program(jax.vmap(function) if batched else function, self.inputs(stop, batched))

    def inputs(self, stop, batched):
        if not batched:
            return self.point, stop
        points = {"weights": np.stack([self.point["weights"]] * CHAINS)}
        return points, np.linspace(stop / 2, stop, CHAINS).astype(int)


def _exit_rows(width, batched):
    recurrence = Recurrence(width)
    equinox_kinds = {f"Equinox {kind}": kind for kind in ("bounded", "checkpointed")}
    models = {
        "scan": recurrence.scan,
        "while_loop": recurrence.while_loop,
        NUMPYRO: recurrence.numpyro,
        MASKED: recurrence.masked,
        **{label: partial(recurrence.equinox, kind) for label, kind in equinox_kinds.items()},
    }
    programs = {key: recurrence.program(model, HORIZON, batched) for key, model in models.items()}

    def row(name, measure, ours, targets, stop=HORIZON):
        inputs = recurrence.inputs(stop, batched)
        peers = {key: Peer(programs[key].at(inputs), target) for key, target in targets.items()}
        name = f"{name}{' vmap' if batched else ''} {HORIZON}x{width}"
        return Row(name, measure, programs[ours].at(inputs), peers)

    for stop, versus_masked in (VMAP_VERSUS_MASKED if batched else VERSUS_MASKED).items():
        depth = "never" if stop == HORIZON else f"at-{stop}"
        targets = {NUMPYRO: VERSUS_NUMPYRO, MASKED: versus_masked}
        targets |= dict.fromkeys(equinox_kinds, None if batched else SCAN_VERSUS_EQUINOX)
        yield row(f"gradient exit-{depth}", measures.TIME, "scan", targets, stop)
        if not batched:
            targets = dict.fromkeys(equinox_kinds, WHILE_VERSUS_EQUINOX)
            yield row(f"gradient while_loop-{depth}", measures.TIME, "while_loop", targets, stop)
    yield row("compile exit", measures.COMPILE_TIME, "scan", {NUMPYRO: None})
    yield row("memory exit", measures.TEMPORARY_MEMORY, "scan", {MASKED: MEMORY_VERSUS_HAND})


def _first_passage_row(level):
    """A walk that gains 1 a step on average, until it passes `level`. Each form gives the path."""

    def law(position):
        return dist.Normal(position + 1.0, 0.3)

    def with_exit():
        def step(position, _):
            return (sample("position", law(position)),) * 2

        return sf.scan(step, 0.0, length=HORIZON, until=lambda position: position > level)[1]

    def masked():
        def step(position, _):
            live = position <= level
            with handlers.mask(mask=live):
                new = sample("position", law(position))
            return jnp.where(live, new, position), jnp.where(live, new, 0.0)

        return control_flow.scan(step, 0.0, None, length=HORIZON)[1]

    def lax_while_loop(key):
        def body(carry):
            t, position, path = carry
            position = law(position).sample(jax.random.fold_in(key, t))
            return t + 1, position, path.at[t].set(position)

        def running(carry):
            return (carry[0] < HORIZON) & (carry[1] <= level)

        return {}, lax.while_loop(running, body, (0, 0.0, jnp.zeros(HORIZON)))[2]

    ours = simulation(with_exit)
    peers = {
        NUMPYRO: Peer(simulation(masked), VERSUS_NUMPYRO),
        "lax.while_loop": Peer(Program(lax_while_loop, ours.inputs), PASSAGE_VERSUS_WHILE_LOOP),
    }
    name = f"simulation first-passage-at-{level} {HORIZON}"
    return Row(name, measures.SIMULATION_TIME, ours, peers)


def rows(full):
    for batched in False, True:
        for width in 8, 64:
            yield from _exit_rows(width, batched)
    yield from (_first_passage_row(level) for level in (150, 1100))
