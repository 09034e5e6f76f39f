"""The oracle for linear-Gaussian chains: the joint normal law of the plain Python program.

A model is a function `model(m, scale)`, where `m` is a flow. `Noisy` runs it in NumPy as a function
of independent standard normals; being affine, it is known from its values at unit vectors.
"""

from collections import defaultdict, namedtuple

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats
from support.flows import PythonFlow, ScanflowFlow

Entry = namedtuple("Entry", "site position is_observed rows value")


class Normals(ScanflowFlow):
    sample = staticmethod(numpyro.sample)

    def Normal(self, loc, scale, event=0):
        return dist.Normal(loc, scale).to_event(event)

    def Joint(self, loc, scale_tril):
        return dist.MultivariateNormal(loc, scale_tril=scale_tril)


class Noisy(PythonFlow):
    def __init__(self, unit):
        super().__init__(np)
        self.unit, self.entries, self.values = unit, [], []

    def Normal(self, loc, scale, event=0):
        loc, scale = np.broadcast_arrays(loc, scale)
        return loc, np.diag(scale.ravel())

    def Joint(self, loc, scale_tril):
        return loc, scale_tril

    def sample(self, name, fn, data=None):
        loc, root = fn
        rows = len(self.values) + np.arange(len(root))
        value = loc + (root @ (rows == self.unit)).reshape(np.shape(loc))
        self.values += list(value.ravel())
        self.entries.append(Entry(name, self.position, data is not None, rows, data))
        return value

    def observe(self, name, fn, data):
        self.sample(name, fn, np.ravel(data))
        return data


class Dense:
    def __init__(self, model, scale):
        def run(unit):
            flow = Noisy(unit)
            model(flow, scale)
            return flow

        base = run(-1)
        self.entries, self.mean = base.entries, np.array(base.values)
        root = np.array([run(i).values for i in range(len(self.mean))]).T - self.mean[:, None]
        self.covariance = root @ root.T
        self.data = np.full(len(self.mean), np.nan)
        for entry in self.entries:
            self.data[entry.rows] = entry.value if entry.is_observed else np.nan
        self.observed = np.flatnonzero(~np.isnan(self.data))

    def given(self, rows, evidence):
        covariance = self.covariance
        cross = covariance[np.ix_(rows, evidence)]
        weights = np.linalg.solve(covariance[np.ix_(evidence, evidence)], cross.T).T
        mean = self.mean[rows] + weights @ (self.data - self.mean)[evidence]
        return mean, covariance[np.ix_(rows, rows)] - weights @ cross.T

    def log_density(self, rows=None, evidence=()):
        rows = self.observed if rows is None else rows
        if not len(rows):
            return 0.0
        mean, covariance = self.given(rows, np.array(evidence, int))
        return stats.multivariate_normal(mean, covariance).logpdf(self.data[rows])

    def terms(self, given):
        """For each observed site and position with any data, its log density."""
        terms = defaultdict(dict)
        for entry in self.entries:
            rows = np.intersect1d(entry.rows, self.observed)
            if len(rows):
                others = np.setdiff1d(self.observed, rows)
                evidence = others[others < rows[0]] if given == "past" else others
                terms[entry.site][entry.position] = self.log_density(rows, evidence)
        return terms

    def moments(self, filtered):
        moments = defaultdict(dict)
        for entry in self.entries:
            if not entry.is_observed:
                end = max(x.rows[-1] for x in self.entries if x.position == entry.position)
                evidence = self.observed[self.observed <= end] if filtered else self.observed
                mean, covariance = self.given(entry.rows, evidence)
                moments[entry.site][entry.position] = mean, np.diag(covariance)
        return moments
