"""Pieces of the two-state hidden Markov model that the tests of discrete states vary."""

import numpy as np

SERIES = np.array([0.9, -1.4, 0.2, 1.7])
PANEL = np.array([[0.9, -0.8, 0.1], [-1.4, 1.1, 1.9], [0.2, 0.4, -1.2]])
PARAMS = {"tilt": 0.4, "gap": 1.3}


class Chain:
    """`tilt` moves the transitions and `gap` the emissions, so both have a gradient to check."""

    def __init__(self, m, weights=((3.0, 1.0), (2.0, 5.0)), noise=0.9):
        self.m, self.noise = m, noise
        self.tilt = m.sample("tilt", m.Normal(0.0, 1.0))
        self.gap = m.sample("gap", m.Normal(1.0, 1.0))
        self.transition = self.tilted(weights)

    def tilted(self, weights):
        weights = np.asarray(weights)
        weights = weights * self.m.np.exp(self.tilt * np.arange(weights.shape[-1]))
        return weights / weights.sum(-1, keepdims=True)

    def move(self, previous, name="z"):
        return self.m.sample(name, self.m.Categorical(self.transition[previous]))

    def emit(self, level, y, name="y"):
        self.m.sample(name, self.m.Normal(self.gap * (2 * level - 1), self.noise), obs=y)

    def step(self, previous, y):
        state = self.move(previous)
        self.emit(state, y)
        return state, None


def hmm(m, series=SERIES, **options):
    return m.scan(Chain(m).step, 0, series, **options)[0]
