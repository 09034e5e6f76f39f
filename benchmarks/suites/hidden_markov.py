"""Gaussian hidden Markov models with the states summed out."""

import numpy as np
import numpyro.distributions as dist
from numpyro import factor, sample
from numpyro.contrib.funsor import config_enumerate, enum

from benchmarks import inference, measures
from benchmarks.cases import MEMORY_VERSUS_HAND, NUMPYRO, Case, gradient, noise, unconstrained_point
from benchmarks.rows import Peer, Row

LENGTH, DYNAMAX = 2000, "dynamax"

VERSUS_DYNAMAX = 1 / 1.3
VERSUS_NUMPYRO = {2: 1 / 3, 4: 1 / 15, 16: 1 / 40, 64: 1 / 100}  # by the number of states
INITIALIZATION_VERSUS_NUMPYRO = 1 / 4
# Four times the states need 4 times the memory if it is O(T K), and 16 times if it is O(T K²).
MEMORY_FOR_FOUR_TIMES_THE_STATES = 5


def hidden_markov(states, length=LENGTH):
    centres = np.linspace(-2.0, 2.0, states, dtype=np.float32)
    path = np.random.default_rng(1).integers(states, size=-(-length // 10)).repeat(10)[:length]

    def prior():
        transition = sample("transition", dist.Dirichlet(1.0 + np.eye(states)).to_event(1))
        means = sample("means", dist.Normal(centres, 0.3).to_event(1))
        return transition, means, sample("sigma", dist.LogNormal(0.0, 0.3))

    def looped(scan, y):
        transition, means, sigma = prior()

        def step(previous, y_t):
            law = dist.Categorical(transition[previous])
            state = sample("state", law, infer={"enumerate": "parallel"})
            sample("y", dist.Normal(means[state], sigma), obs=y_t)
            return state, None

        scan(step, 0, y, length=length)

    def with_dynamax(y):
        from dynamax.hidden_markov_model import hmm_filter

        transition, means, sigma = prior()
        emissions = dist.Normal(means, sigma).log_prob(y[:, None])
        factor("y", hmm_filter(transition[0], transition, emissions).marginal_loglik)

    point = unconstrained_point(transition=(states, states - 1), means=(states,), sigma=())
    data = centres[path] + noise(length)
    return Case.from_loop(f"hmm {length} k={states}", data, point, looped, with_dynamax)


def summed_out(model, point):
    return gradient(enum(config_enumerate(model), first_available_dim=-1), point, enum=True)


def rows(full):
    cases = {states: hidden_markov(states) for states in VERSUS_NUMPYRO}
    our_gradients = {}
    for states, case in cases.items():
        ours, numpyro = (summed_out(model, case.point) for model in case.fitted[:2])
        our_gradients[states], dynamax = ours, case.gradients[2]
        peers = {DYNAMAX: Peer(dynamax, VERSUS_DYNAMAX)}
        if full:
            peers[NUMPYRO] = Peer(numpyro, VERSUS_NUMPYRO[states])
        yield Row(f"gradient {case.name}", measures.TIME, ours, peers)
        untargeted = {label: Peer(peer.contender) for label, peer in peers.items()}
        yield Row(f"compile {case.name}", measures.COMPILE_TIME, ours, untargeted)
        peers = {DYNAMAX: Peer(dynamax, MEMORY_VERSUS_HAND)}
        yield Row(f"memory {case.name}", measures.TEMPORARY_MEMORY, ours, peers)
    peers = {"scanflow at k=16": Peer(our_gradients[16], MEMORY_FOR_FOUR_TIMES_THE_STATES)}
    name = f"memory scaling {cases[64].name}"
    yield Row(name, measures.TEMPORARY_MEMORY, our_gradients[64], peers)
    yield from (cases[states].simulation_row() for states in (2, 64))
    if not full:
        return
    ours, numpyro, _ = cases[4].fitted
    peers = {NUMPYRO: Peer(numpyro, INITIALIZATION_VERSUS_NUMPYRO)}
    yield Row(f"initialize_model {cases[4].name}", inference.INITIALIZATION, ours, peers)
