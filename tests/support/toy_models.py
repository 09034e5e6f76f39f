"""Small models that many tests share, with their exact densities."""

import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from numpyro.infer.reparam import LocScaleReparam
from scipy.stats import norm
from support.unrolled import split_name

XS = np.array([0.4, -0.9, 1.3, 0.2, -1.6])
YS = np.array([1.1, -2.0, 0.3, 2.4, -0.7])
T = len(YS)
PANEL = np.cos(np.arange(T * T).reshape(T, T) * 1.7) * 2  # time first; slice it to any width
PERSISTENCE, INNOVATION, NOISE = 0.6, 1.2, 0.7


def ar1_step(previous, y, noise=NOISE):
    x = sample("x", dist.Normal(PERSISTENCE * previous, INNOVATION))
    sample("y", dist.Normal(x, noise), obs=y)
    return x, x


def ar1(loops, ys=YS, *, init=0.0, noise=NOISE, stop_at=None, length=None, **options):
    """A latent autoregression seen through noise. Step `stop_at` breaks before its sites."""

    def step(previous, row):
        t, y = row
        if stop_at is not None:
            loops.break_if(t == stop_at)
        return ar1_step(previous, y, noise)

    times = np.arange(len(ys) if length is None else length)
    return loops.scan(step, init, (times, ys), **options)


def ar1_prior(xs):
    previous = np.concatenate([np.zeros_like(xs[:1]), xs[:-1]])
    return norm.logpdf(xs, PERSISTENCE * previous, INNOVATION).sum()


def ar1_joint(xs, ys):
    return ar1_prior(xs) + norm.logpdf(ys, xs, NOISE).sum()


def ar1_posterior(ys):
    """Mean and standard deviation of each latent."""
    whitening = (np.eye(len(ys)) - PERSISTENCE * np.eye(len(ys), k=-1)) / INNOVATION
    covariance = np.linalg.inv(whitening.T @ whitening + np.eye(len(ys)) / NOISE**2)
    return covariance @ ys / NOISE**2, np.sqrt(np.diag(covariance))


def non_centre_x(site):
    """A `reparam` config for `x`, scoped or not, in a loop or unrolled."""
    return LocScaleReparam(0) if split_name(site["name"])[0].endswith("x") else None


def chain(loops, transition, length=T, init=0.0, **options):
    """A latent series `x`, each entry drawn from `transition(previous entry)`."""

    def step(previous, _):
        x = sample("x", transition(previous))
        return x, x

    return loops.scan(step, init, None, length, **options)
