"""The compiled sampler: a block of NUTS transitions of one chain.

The trees are NumPyro's. Everything that changes during a fit is an argument, so one program finds
the start, warms up and samples. With the metric L L', a leapfrog step of size e is

    r -= e/2 L' g(x);    x += e L r;    r -= e/2 L' g(x)

for a standard normal momentum r, which the host draws. The step size adapts by the Robbins-Monro
rule, log e += rate (acceptance - target), and a rate of zero holds it.

Source: Hoffman and Gelman, The No-U-Turn sampler (2014).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._compat import numpyro_internals
from scanflow._fit.metric import Metric
from scanflow._types import Array

DEEPEST = 10  # the most doublings of a tree
ACCEPTANCE = 0.85


class State(NamedTuple):
    position: Any
    energy: Any  # the potential energy
    gradient: Any
    step: Any


class Block(NamedTuple):
    """The settings and random numbers for `count` transitions.

    The other arrays have a row for each transition, and are padded to a fixed length.
    """

    count: Any
    depths: Any  # the most doublings
    rates: Any
    jitters: Any  # factors on the step size
    keys: Any
    momenta: Any


class Transitions(NamedTuple):
    """A row for each transition, with the state that it ended in."""

    position: Any
    energy: Any
    gradient: Any
    step: Any
    total_energy: Any
    acceptance: Any
    leapfrogs: Any
    diverging: Any


def advance(target: Callable, state: State, metric: Metric, block: Block) -> Transitions:
    """Make a block of transitions from `state`. `target` is the function of `Target.staged`."""

    def leapfrog(step: Array, start: tuple) -> tuple:
        position, momentum, _, gradient = start
        momentum -= step / 2 * metric.times(gradient, transposed=True)
        position += step * metric.times(momentum)
        (energy, _), gradient = target(position)
        momentum -= step / 2 * metric.times(gradient, transposed=True)
        return position, momentum, energy, gradient

    def transition(i: Array, carry: tuple[State, Transitions]) -> tuple[State, Transitions]:
        (position, energy, gradient, step), rows = carry
        tree = numpyro_internals.nuts_transition(
            leapfrog,
            (position, block.momenta[i], energy, gradient),
            step * block.jitters[i],
            (block.depths[i], DEEPEST),
            jax.random.wrap_key_data(block.keys[i], impl="threefry2x32"),
        )
        acceptance = tree.sum_accept_probs / tree.num_proposals
        step *= jnp.exp(block.rates[i] * (acceptance - ACCEPTANCE))
        new = State(tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad, step)
        row = Transitions(
            *new, tree.z_proposal_energy, acceptance, tree.num_proposals, tree.diverging
        )
        return new, jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, i, 0), rows, row
        )

    kinds = Transitions(*state, state.energy, state.energy, jnp.array(0), jnp.array(False))
    rows = jax.tree.map(lambda x: jnp.zeros((len(block.rates), *x.shape), x.dtype), kinds)
    return lax.fori_loop(0, block.count, transition, (state, rows))[1]
