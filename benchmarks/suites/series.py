"""Time series without exits. A shape such as 500x128 is the length, then the step's width."""

from functools import partial
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import sample

from benchmarks.cases import Case, noise, sized, unconstrained_point

VERSUS_HAND = 1.2  # where the carry follows from the given values
LONG = 100_000
LAGS = 5


def _previous(series):
    return jnp.concatenate([jnp.zeros_like(series[:1]), series[:-1]])


def _volatility_prior(width):
    persistence = sample("persistence", dist.Uniform(0.8, 0.98).expand(width))
    return persistence, sample("sigma", dist.LogNormal(-1.0, 0.1).expand(width))


def _observe_returns(log_variance, y):
    sample("y", dist.Normal(0.0, jnp.exp(log_variance / 2)), obs=y)


def centred_volatility(length, *width):
    def looped(scan, y):
        persistence, sigma = _volatility_prior(width)

        def step(previous, y_t):
            h = sample("h", dist.Normal(persistence * previous, sigma))
            _observe_returns(h, y_t)
            return h, None

        scan(step, jnp.zeros(width), y, length=length)

    def by_hand(y):
        persistence, sigma = _volatility_prior(width)
        h = sample("h", dist.Normal().expand(y.shape).mask(False))
        sample("transition", dist.Normal(persistence * _previous(h), sigma), obs=h)
        _observe_returns(h, y)

    point = unconstrained_point(persistence=width, sigma=width, h=(length, *width))
    name = sized("volatility-centred", length, *width)
    return Case.from_loop(name, noise(length, *width), point, looped, by_hand)


def noncentred_volatility(length, *width):
    def looped(scan, y):
        persistence, sigma = _volatility_prior(width)

        def step(previous, y_t):
            h = persistence * previous + sigma * sample("shock", dist.Normal().expand(width))
            _observe_returns(h, y_t)
            return h, None

        scan(step, jnp.zeros(width), y, length=length)

    def by_hand(y):
        persistence, sigma = _volatility_prior(width)
        shocks = sigma * sample("shock", dist.Normal().expand(y.shape))
        _, h = lax.scan(lambda h, shock: (persistence * h + shock,) * 2, jnp.zeros(width), shocks)
        _observe_returns(h, y)

    point = unconstrained_point(persistence=width, sigma=width, shock=(length, *width))
    name = sized("volatility-noncentred", length, *width)
    return Case.from_loop(name, noise(length, *width), point, looped, by_hand)


def _noise_scale(*width):
    return sample("sigma", dist.LogNormal(0.0, 0.1).expand(width))


def autoregression(length, *width):
    def prior():
        return sample("weights", dist.Normal(0.0, 0.1).expand([LAGS])), _noise_scale()

    def looped(scan, y):
        weights, sigma = prior()

        def step(lags, y_t):
            y_t = sample("y", dist.Normal(weights @ lags, sigma), obs=y_t)
            return jnp.concatenate([y_t[None], lags[:-1]]), None

        scan(step, jnp.zeros((LAGS, *width)), y, length=length)

    def by_hand(y):
        weights, sigma = prior()
        padded = np.concatenate([np.zeros((LAGS, *width), y.dtype), y])
        lags = np.stack([padded[LAGS - lag : -lag] for lag in range(1, LAGS + 1)])
        sample("y", dist.Normal(jnp.tensordot(weights, lags, 1), sigma), obs=y)

    point = unconstrained_point(weights=(LAGS,), sigma=())
    name = sized("ar5", length, *width)
    return Case.from_loop(name, noise(length, *width), point, looped, by_hand)


def vector_autoregression(length, width):
    def prior():
        weights = sample("weights", dist.Normal(0.0, 0.3 / width**0.5).expand([width, width]))
        mixing = sample("mixing", dist.Normal().expand([width, width]))
        scale_tril = jnp.tril(mixing, -1) / width + jnp.diag(_noise_scale(width))
        return lambda previous: dist.MultivariateNormal(previous @ weights, scale_tril=scale_tril)

    def looped(scan, y):
        law = prior()

        def step(previous, y_t):
            return sample("y", law(previous), obs=y_t), None

        scan(step, jnp.zeros(width), y, length=length)

    def by_hand(y):
        sample("y", prior()(_previous(y)), obs=y)

    point = unconstrained_point(weights=(width, width), mixing=(width, width), sigma=(width,))
    return Case.from_loop(sized("var", length, width), noise(length, width), point, looped, by_hand)


def neural_transition(length, width):
    layers = {"first": (width, 4 * width), "second": (4 * width, width)}

    def prior():
        first, second = (sample(k, dist.Normal(0.0, 0.2).expand(v)) for k, v in layers.items())
        return lambda previous: dist.Normal(jnp.tanh(previous @ first) @ second, 0.5)

    def looped(scan, y):
        transition = prior()

        def step(previous, y_t):
            state = sample("state", transition(previous))
            sample("y", dist.Normal(state), obs=y_t)
            return state, None

        scan(step, jnp.zeros(width), y, length=length)

    def by_hand(y):
        transition = prior()
        state = sample("state", dist.Normal().expand(y.shape).mask(False))
        sample("transition", transition(_previous(state)), obs=state)
        sample("y", dist.Normal(state), obs=y)

    point = unconstrained_point(**layers, state=(length, width))
    name = sized("neural", length, width)
    return Case.from_loop(name, noise(length, width), point, looped, by_hand)


def garch(length, *width):
    def prior():
        floor = sample("floor", dist.LogNormal(-1.5, 0.3))
        reaction = sample("reaction", dist.Uniform(0.0, 0.2))
        memory = sample("memory", dist.Uniform(0.5, 0.75))
        return lambda variance, y_t: floor + reaction * y_t**2 + memory * variance

    def looped(scan, y):
        update = prior()

        def step(variance, y_t):
            y_t = sample("y", dist.Normal(0.0, jnp.sqrt(variance)), obs=y_t)
            return update(variance, y_t), None

        scan(step, jnp.ones(width), y, length=length)

    def by_hand(y):
        update = prior()
        _, variance = lax.scan(lambda v, y_t: (update(v, y_t), v), jnp.ones(width), y)
        sample("y", dist.Normal(0.0, jnp.sqrt(variance)), obs=y)

    point = unconstrained_point(floor=(), reaction=(), memory=())
    name = sized("garch", length, *width)
    return Case.from_loop(name, noise(length, *width), point, looped, by_hand)


def smoothed_regression(length, width):
    """The recurrence involves no parameter, so a leapfrog step should not repeat it."""
    covariates = noise(length, width, seed=9)

    def smooth(average, x_t):
        return 0.9 * average + 0.1 * x_t

    averages = np.stack(list(accumulate(covariates, smooth, initial=np.zeros(width))))[1:]

    def prior():
        weights, sigma = sample("weights", dist.Normal().expand([width])), _noise_scale()
        return lambda average: dist.Normal(average @ weights, sigma)

    def looped(scan, y):
        law = prior()

        def step(average, row):
            average = smooth(average, row[0])
            sample("y", law(average), obs=row[1])
            return average, None

        scan(step, jnp.zeros(width), (covariates, y))

    def by_hand(y):
        sample("y", prior()(averages), obs=y)

    point = unconstrained_point(weights=(width,), sigma=())
    name = sized("smoothed-regression", length, width)
    return Case.from_loop(name, noise(length), point, looped, by_hand)


GIVEN_VALUES = [
    partial(centred_volatility, 3000),
    partial(centred_volatility, 500, 8),
    partial(centred_volatility, 500, 128),
    partial(autoregression, 3000),
    partial(autoregression, 1000, 64),
    partial(vector_autoregression, 1000, 6),
    partial(vector_autoregression, 1000, 8),
    partial(vector_autoregression, 1000, 32),
    partial(neural_transition, 1000, 4),
    partial(neural_transition, 1000, 16),
]
RECURRENCES = [
    partial(noncentred_volatility, 3000),
    partial(noncentred_volatility, 500, 128),
    partial(garch, 3000),
    partial(garch, 1000, 64),
]


def rows(full):
    for build in GIVEN_VALUES + RECURRENCES:
        case = build()
        yield case.gradient_row(VERSUS_HAND if build in GIVEN_VALUES else None)
        if build in GIVEN_VALUES:
            yield case.loop_count_row()
        yield from case.compiled_rows()
        yield case.simulation_row()
    yield smoothed_regression(3000, 8).gradient_row(VERSUS_HAND)
    if not full:
        return
    for case in noncentred_volatility(500), garch(3000), vector_autoregression(1000, 8):
        yield case.nuts_row()
    for build in centred_volatility, autoregression, noncentred_volatility, garch:
        yield build(LONG).gradient_row(None)
