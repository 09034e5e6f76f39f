"""Ordinary models that are easy to make a hundred times too slow, beside their plain relatives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import plate, sample
from numpyro.contrib import control_flow
from numpyro.contrib.funsor import config_enumerate, enum

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import NUMPYRO, gradient, noise, simulation, unconstrained_point
from benchmarks.program import Program
from benchmarks.rows import Peer, Row

PLAIN, MASKED, SEQUENTIAL = "scanflow on the plain HMM", "masked lax.scan", 'scanflow, "sequential"'
SUMMED = {"enumerate": "parallel"}


def hidden_chain(states, members, variant, through="plate"):
    length = 200 if members else 1000
    y = noise(length, *[members] * bool(members))
    if variant == "ragged":
        y[
            np.arange(length).reshape(-1, *[1] * (y.ndim - 1))
            >= np.linspace(0.8, 1, members or 1).squeeze() * length
        ] = np.nan

    def model():
        moves = sample("moves", dist.Dirichlet(1.0 + np.eye(states)).to_event(1))
        means = sample("means", dist.Normal(np.linspace(-2, 2, states), 0.3).to_event(1))

        def step(state, y_t):
            if variant == "ragged":
                sf.break_if(jnp.isnan(y_t))
            state = sample("state", dist.Categorical(moves[state]), infer=SUMMED)
            sample("y", dist.Normal(means[state]), obs=y_t)
            return state, None

        def chain(y):
            first = np.zeros(y.shape[1:], int)
            if variant == "enumerated-start":
                first = sample("first", dist.Categorical(moves[0]), infer=SUMMED)
            sf.scan(step, first, y)

        if not members:
            chain(y)
        elif through == "map":
            sf.map(chain, y.T)
        else:
            with plate("members", members):
                chain(y)

    point = unconstrained_point(moves=(states, states - 1), means=(states,))
    return gradient(enum(config_enumerate(model), -2), point, enum=True)


def _chain_rows(full):
    for states in (4, 16, 64) if full else (4,):
        for label, *layout in ("alone", 0, "plate"), ("plate", 20, "plate"), ("map", 20, "map"):
            plain = {PLAIN: Peer(hidden_chain(states, layout[0], "plain", layout[1]), 1.5)}
            for variant in "ragged", "enumerated-start":
                ours, name = (
                    hidden_chain(states, layout[0], variant, layout[1]),
                    f"{variant}-hmm {label} k={states}",
                )
                yield Row(f"gradient {name}", measures.UNCHECKED_TIME, ours, plain)
                yield Row(f"memory {name}", measures.TEMPORARY_MEMORY, ours, plain)


def _lookup_row(length, counted):
    """Reading `b[t]` from a parameter vector, in a recurrence whose exit is known at run time."""

    def ours(b):
        def step(carry, t):
            t = carry[1] if counted else t
            sf.break_if(carry[0] > 1e3)
            return (jnp.tanh(0.9 * carry[0] + b[t]), carry[1] + 1), carry[0]

        return sf.scan(step, (0.0, 0), jnp.arange(length))[1].sum()

    def masked(b):
        def step(carry, t):
            live = carry[1] & (carry[0] <= 1e3)
            return (jnp.where(live, jnp.tanh(0.9 * carry[0] + b[t]), carry[0]), live), live * carry[
                0
            ]

        return lax.scan(step, (0.0, True), jnp.arange(length))[1].sum()

    programs = [Program(jax.value_and_grad(f), noise(length)) for f in (ours, masked)]
    name = f"gradient b[t]{' by a counter' * counted} {length}"
    return Row(name, measures.TIME, programs[0], {MASKED: Peer(programs[1], 2)})


def _uneven_inner_loops_row():
    counts = np.where(np.arange(2000) == 7, 20_000, 3)

    def run(strategy, x):
        def step(_, row):
            return None, lax.fori_loop(0, row[0], lambda _, v: jnp.cos(v), row[1])

        return sf.scan(step, None, (counts, x), strategy=strategy)[1]

    ours, peer = (
        Program(partial(run, strategy), noise(2000)) for strategy in ("auto", "sequential")
    )
    return Row("value uneven-inner-loops 2000", measures.TIME, ours, {SEQUENTIAL: Peer(peer, 1.3)})


def _many_sites_rows(count=50):
    def step(x, _):
        for i in range(count):
            x = sample(f"x{i}", dist.Normal(jnp.tanh(x)))
        return x, None

    point = unconstrained_point(**{f"x{i}": (100,) for i in range(count)})
    for kind, make in ("gradient", partial(gradient, point=point)), ("simulation", simulation):
        ours, peer = (
            make(partial(scan, step, 0.0, None, 100)) for scan in (sf.scan, control_flow.scan)
        )
        yield Row(
            f"compile {kind} {count}-chained-sites",
            measures.COMPILE_TIME,
            ours,
            {NUMPYRO: Peer(peer, 2)},
        )


def _bare_while_row():
    def run(bound, x):
        return sf.while_loop(lambda v: v < 100, lambda v: 1.1 * v, x, max_steps=bound)

    ours, peer = (Program(partial(run, bound), 1.0) for bound in (10**8, 10**3))
    return Row(
        "memory while_loop 10^8",
        measures.TEMPORARY_MEMORY,
        ours,
        {"scanflow at 10^3": Peer(peer, 1.5)},
    )


def rows(full):
    yield from _chain_rows(full)
    yield from (_lookup_row(100_000, counted) for counted in (False, True))
    yield _uneven_inner_loops_row()
    yield _bare_while_row()
    if full:
        yield from _many_sites_rows()
