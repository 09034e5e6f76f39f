"""The oracle for discrete states: run the plain Python program once for each path.

A model here is a function `model(m)`, where `m` is a flow that also offers `sample` and a few
distributions. `Path` supplies them in NumPy and float64, and `Summed` in NumPyro and scanflow.
"""

import math
from collections import defaultdict, namedtuple
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib import funsor
from scipy.special import logsumexp
from support.flows import PythonFlow, ScanflowFlow

import scanflow as sf

Finite = namedtuple("Finite", "values probs")
Visit = namedtuple("Visit", "site position option values")
Gaussian = namedtuple("Gaussian", "loc scale", defaults=(0.0, 1.0))


class Summed(ScanflowFlow):
    Normal = dist.Normal
    Categorical = staticmethod(dist.Categorical)
    Bernoulli = staticmethod(dist.Bernoulli)
    DiscreteUniform = dist.DiscreteUniform
    mask = handlers.mask

    def sample(self, name, fn, obs=None):
        summed = obs is None and fn.has_enumerate_support
        return numpyro.sample(name, fn, obs=obs, infer={"enumerate": "parallel"} if summed else {})


class Path(PythonFlow):
    """One run. Its i-th discrete site takes option `choices[i]`, or the first if there is none."""

    Normal = Gaussian

    def __init__(self, params, choices):
        super().__init__(np)
        self.params, self.choices = params, choices
        self.log_joint, self.counted = 0.0, True
        self.visits, self.terms = [], {}

    def Categorical(self, probs):
        return Finite(range(len(probs)), probs)

    def Bernoulli(self, probs):
        return Finite(range(2), [1 - probs, probs])

    def DiscreteUniform(self, low, high):
        values = range(low, high + 1)
        return Finite(values, [1 / len(values)] * len(values))

    @contextmanager
    def mask(self, mask):
        self.counted = bool(mask)
        yield
        self.counted = True

    def sample(self, name, fn, obs=None):
        if isinstance(fn, Gaussian):
            value = np.asarray(self.params[name])[self.position] if obs is None else obs
            log_prob = -(((value - fn.loc) / fn.scale) ** 2) / 2
            log_prob -= math.log(fn.scale * math.sqrt(2 * math.pi))
        else:
            option = self._choose(name, fn.values) if obs is None else fn.values.index(obs)
            value = fn.values[option]
            log_prob = math.log(fn.probs[option]) if fn.probs[option] > 0 else -math.inf
        self.log_joint += log_prob if self.counted else 0.0
        if obs is not None:
            self.terms[name, self.position] = log_prob
        return value

    def _choose(self, name, values):
        option = self.choices[len(self.visits)] if len(self.visits) < len(self.choices) else 0
        self.visits.append(Visit(name, self.position, option, values))
        return option


def every_path(model, params):
    """Depth first, like an odometer whose wheels are the sites that the last run reached."""
    choices = []
    while True:
        path = Path(params, choices)
        model(path)
        yield path
        wheels = list(path.visits)
        while wheels and wheels[-1].option == len(wheels[-1].values) - 1:
            wheels.pop()
        if not wheels:
            return
        choices = [visit.option for visit in wheels[:-1]] + [wheels[-1].option + 1]


class BruteForce:
    def __init__(self, model, params):
        self.model, self.params = model, params
        self.paths = list(every_path(model, params))
        self.log_joints = np.array([path.log_joint for path in self.paths])
        self.log_density = logsumexp(self.log_joints)
        self.posterior = np.exp(self.log_joints - self.log_density)

    def gradient(self, name, step=1e-5):
        def moved(index, by):
            value = np.array(self.params[name], float)
            value[index] += by
            return BruteForce(self.model, {**self.params, name: value}).log_density

        shape = np.shape(self.params[name])
        slopes = [(moved(i, step) - moved(i, -step)) / (2 * step) for i in np.ndindex(shape)]
        return np.reshape(slopes, shape)

    def marginals(self):
        """For each site, the probability of being reached at each position with each value."""
        tables = defaultdict(lambda: defaultdict(float))
        for path, probability in zip(self.paths, self.posterior, strict=True):
            for visit in path.visits:
                tables[visit.site][(*visit.position, visit.option)] += probability
        return tables

    def index_of(self, states):
        """The one path that Python takes when its discrete sites are given these series."""
        (index,) = (
            index
            for index, path in enumerate(self.paths)
            if all(states[v.site][v.position] == v.values[v.option] for v in path.visits)
        )
        return index

    def assert_best(self, states):
        assert_allclose(self.log_joints[self.index_of(states)], self.log_joints.max(), rtol=1e-9)
        for visit in (visit for path in self.paths for visit in path.visits):
            assert np.isin(states[visit.site], visit.values).all()

    def assert_marginals(self, smoothed, atol=1e-9):
        marginals = self.marginals()
        assert set(smoothed) >= set(marginals)
        for site, got in smoothed.items():
            expected = np.zeros(got.shape)
            for index, probability in marginals[site].items():
                assert len(index) == got.ndim, site
                expected[index] = probability
            assert_allclose(got, expected, atol=atol, err_msg=site)


def on_scanflow(model):
    return partial(model, Summed())


def summed_log_density(model, params=None, plate_depth=1):
    enumerated = funsor.enum(funsor.config_enumerate(model), -1 - plate_depth)
    return funsor.log_density(enumerated, (), {}, params or {})[0]


def check_against_brute_force(model, params, decode=True, plate_depth=1):
    """Density, gradient, best path and marginals. The tolerances assume float64."""
    program = on_scanflow(model)

    def answers(params):
        density = jax.value_and_grad(partial(summed_log_density, program, plate_depth=plate_depth))
        decoded = (sf.viterbi(program, params), sf.smooth(program, params)) if decode else None
        return density(params), decoded

    (log_density, gradient), decoded = jax.device_get(jax.jit(answers)(params))
    truth = BruteForce(model, params)
    assert np.isfinite(truth.log_density)
    assert_allclose(log_density, truth.log_density, rtol=1e-9, atol=1e-9)
    for name in params:
        assert_allclose(gradient[name], truth.gradient(name), rtol=1e-6, atol=1e-6, err_msg=name)
    if decode:
        truth.assert_best(decoded[0])
        truth.assert_marginals(decoded[1])
