"""Random small chains against the sum over all paths: density, gradient, best path, marginals."""

import math
import os
from dataclasses import dataclass

import numpy as np
import pytest
from support.brute_force import check_against_brute_force
from support.small_chains import PARAMS, Chain

pytestmark = pytest.mark.slow_after(1)

ROUNDS = 1 + int(os.environ.get("SCANFLOW_EXTRA_SEEDS", 0))
MOST_PATHS = 1300
EXITS = [None, "break on data", "break on state", "skip on data", "skip on state", "until"]


@dataclass
class Variable:
    """A discrete site. A parent is (variable, lag); one of lag 0 comes earlier in the step."""

    name: str
    size: int
    parents: list
    weights: np.ndarray


class RandomChain:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.exit = EXITS[seed % len(EXITS)]
        self.reverse, self.random_start, self.site_after = rng.random(3) < 0.4
        self.order = rng.choice([1, 1, 2])
        self.through = rng.choice(["alone", "alone", "plate", "map"])
        subjects = 1 if self.through == "alone" else 2
        self.sizes = [[2], [3], [2, 2], [2, 3]][rng.integers(4 if subjects == 1 else 2)]
        self.variables = [self.variable(index) for index in range(len(self.sizes))]

        longest = int(math.log(MOST_PATHS, math.prod(self.sizes)) / subjects)
        shape = (subjects, min(longest, rng.integers(3, 6)))
        self.data = {
            "y": rng.normal(size=shape),
            "input": rng.integers(2, size=shape),
            "flag": rng.random(shape) < 0.35,
        }
        if self.exit and "data" in self.exit:
            self.data["y"][self.data["flag"]] = np.nan

    def variable(self, index):
        candidates = [(other, 0) for other in range(index)]
        candidates += [(other, 1) for other in range(len(self.sizes)) if other != index]
        parents = [(index, self.order), *(c for c in candidates if self.rng.random() < 0.5)]
        shape = (2, *(self.sizes[other] for other, _ in parents), self.sizes[index])
        weights = self.rng.uniform(0.2, 2, shape)
        weights[..., 1:] *= self.rng.random(weights[..., 1:].shape) > 0.15
        return Variable(f"z{index}", self.sizes[index], parents, weights)

    def __call__(self, m):
        chain = Chain(m)
        tables = [chain.tilted(variable.weights) for variable in self.variables]

        def leave(trigger, pred):
            if self.exit in (f"break on {trigger}", f"skip on {trigger}"):
                (m.break_if if "break" in self.exit else m.continue_if)(pred)

        def step(past, row):
            leave("data", row["flag"])
            now = []
            for variable, table in zip(self.variables, tables, strict=True):
                parents = [(now, *past)[lag][other] for other, lag in variable.parents]
                now.append(m.sample(variable.name, m.Categorical(table[row["input"], *parents])))
            leave("state", now[0] == 1)
            chain.emit(0.6 * now[0] - 0.3 * now[-1] + 0.2 * past[0][0], row["y"])
            return (now, *past[:-1]), None

        def subject(data):
            zero = m.np.zeros(data["y"].shape[1:], int)
            first = m.sample("start", m.Bernoulli(0.3)) if self.random_start else zero
            start = ([first] + [zero] * (len(self.sizes) - 1),) * self.order
            until = (lambda past: past[0][-1] == 1) if self.exit == "until" else None
            past, _ = m.scan(step, start, data, reverse=bool(self.reverse), until=until)
            if self.site_after:
                chain.emit(past[-1][0], 0.3, "end")

        if self.through == "alone":
            subject({name: values[0] for name, values in self.data.items()})
        elif self.through == "map":
            m.map(subject, self.data)
        else:
            with m.plate("subjects", 2):
                m.broadcast(subject, self.data)


@pytest.mark.parametrize("seed", range(ROUNDS * len(EXITS)))
def test_generated_chain(seed, float64, some_tuning):
    check_against_brute_force(RandomChain(seed), PARAMS)
