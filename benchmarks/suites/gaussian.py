"""Linear-Gaussian chains, written naively and integrated out, beside two Kalman filters.

One is dynamax's. The other is the short filter that an expert would write for the model at hand.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import factor, plate, sample

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import BY_HAND, gradient, noise, unconstrained_point
from benchmarks.program import Program
from benchmarks.rows import Peer, Row

DYNAMAX = "dynamax"


def kalman(y, matrix, shocks, loadings, noises):
    """`shocks` and `noises` are standard deviations."""
    from dynamax.linear_gaussian_ssm import inference as dynamax

    size = len(matrix)
    parameters = dynamax.make_lgssm_params(
        *map(
            jnp.asarray,
            (
                np.zeros(size),
                jnp.diag(shocks**2),
                matrix,
                jnp.diag(shocks**2),
                loadings,
                jnp.diag(noises**2),
            ),
        ),
    )
    return dynamax.lgssm_filter(parameters, jnp.asarray(y)).marginal_loglik


def level_filter(y, shock, error):
    """The local level's Kalman filter, from a level of 0."""

    def step(state, y_t):
        mean, variance = state[0], state[1] + shock**2
        gain = variance / (variance + error**2)
        return (mean + gain * (y_t - mean), gain * error**2), (mean, variance + error**2)

    means, variances = lax.scan(step, (jnp.zeros_like(shock),) * 2, y)[1]
    factor("y", dist.Normal(means, jnp.sqrt(variances)).log_prob(y).sum())


def _scales(*counts):
    return [
        sample(f"sd{i}", dist.LogNormal().expand([n]).to_event(1)) for i, n in enumerate(counts)
    ]


def local_level(length, *members):
    """Each member has scales of its own."""
    (count,) = members or (1,)
    y = noise(length, *members).cumsum(0) + noise(length, *members, seed=1)

    def ours():
        shock, error = (x.reshape(members) for x in _scales(count, count))

        def step(level, y_t):
            level = sample("level", dist.Normal(level, shock))
            sample("y", dist.Normal(level, error), obs=y_t)
            return level, None

        sf.scan(step, np.zeros(members), y)

    def peer():
        def one(y, shock, error):
            return kalman(y[:, None], jnp.eye(1), shock, jnp.eye(1), error)

        scales = _scales(count, count)
        factor(
            "y",
            jax.vmap(one)(y.T, *(x[:, None] for x in scales)).sum() if members else one(y, *scales),
        )

    def by_hand():
        level_filter(y, *(x.reshape(members) for x in _scales(count, count)))

    return ours, peer, by_hand, unconstrained_point(sd0=(count,), sd1=(count,))


def structural(length):
    """A level, a slope and twelve seasons."""
    y = noise(length).cumsum() + np.tile(noise(12, seed=1), length)[:length]
    matrix, loadings = np.eye(13, k=-1, dtype=np.float32), np.eye(13)[[0]] + np.eye(13)[[2]]
    matrix[:3], matrix[:2, :2], matrix[2, 2:] = 0, [[1, 1], [0, 1]], -1

    def ours():
        shocks, (error,) = _scales(3, 1)

        def step(carry, y_t):
            level, slope, seasons = carry
            level = sample("level", dist.Normal(level + slope, shocks[0]))
            slope = sample("slope", dist.Normal(slope, shocks[1]))
            season = sample("season", dist.Normal(-seasons.sum(), shocks[2]))
            sample("y", dist.Normal(level + season, error), obs=y_t)
            return (level, slope, jnp.concatenate([season[None], seasons[:-1]])), None

        sf.scan(step, (0.0, 0.0, np.zeros(11)), y)

    def peer():
        shocks, error = _scales(3, 1)
        factor("y", kalman(y[:, None], matrix, jnp.pad(shocks, (0, 10)), loadings, error))

    def by_hand():
        shocks, (error,) = _scales(3, 1)
        added, loading = jnp.diag(jnp.pad(shocks**2, (0, 10))), np.float32(loadings[0])

        def step(state, y_t):
            mean, covariance = matrix @ state[0], matrix @ state[1] @ matrix.T + added
            cross = covariance @ loading
            expected, variance = loading @ mean, loading @ cross + error**2
            mean += cross * (y_t - expected) / variance
            return (mean, covariance - jnp.outer(cross, cross) / variance), (expected, variance)

        means, variances = lax.scan(step, (jnp.zeros(13), jnp.zeros((13, 13))), y)[1]
        factor("y", dist.Normal(means, jnp.sqrt(variances)).log_prob(y).sum())

    return ours, peer, by_hand, unconstrained_point(sd0=(3,), sd1=(1,))


def factors(length, series=30, count=3):
    y = noise(length, count) @ noise(count, series, seed=1) + noise(length, series, seed=2)

    def prior():
        loadings = sample("loadings", dist.Normal().expand([series, count]).to_event(2))
        return (
            loadings,
            sample("memory", dist.Uniform().expand([count]).to_event(1)),
            *_scales(series),
        )

    def ours():
        loadings, memory, errors = prior()

        def step(state, y_t):
            state = sample("factors", dist.Normal(memory * state).to_event(1))
            with plate("series", series):
                sample("y", dist.Normal(loadings @ state, errors), obs=y_t)
            return state, None

        sf.scan(step, np.zeros(count), y)

    def peer():
        loadings, memory, errors = prior()
        factor("y", kalman(y, jnp.diag(memory), jnp.ones(count), loadings, errors))

    def by_hand():
        """The series are first collapsed to as many as there are factors."""
        loadings, memory, errors = prior()
        basis, small = jnp.linalg.qr(loadings / errors[:, None])
        collapsed = y / errors @ basis
        rest = dist.Normal(0, errors).log_prob(y).sum() - dist.Normal().log_prob(collapsed).sum()

        def step(state, y_t):
            mean, covariance = (
                memory * state[0],
                jnp.outer(memory, memory) * state[1] + jnp.eye(count),
            )
            predictions = []
            for loading, entry in zip(small, y_t, strict=True):
                cross = covariance @ loading
                expected, variance = loading @ mean, loading @ cross + 1
                mean += cross * (entry - expected) / variance
                covariance -= jnp.outer(cross, cross) / variance
                predictions.append((expected, variance))
            return (mean, covariance), jnp.array(predictions).T

        found = lax.scan(step, (jnp.zeros(count), jnp.zeros((count, count))), collapsed)[1]
        factor(
            "y", rest + dist.Normal(found[:, 0], jnp.sqrt(found[:, 1])).log_prob(collapsed).sum()
        )

    point = unconstrained_point(loadings=(series, count), memory=(count,), sd0=(series,))
    return ours, peer, by_hand, point


def accelerated_gradient(model, point):
    """`accelerate` runs when the row does, and outside the timed program."""
    fast = []

    def function(point):
        if not fast:
            with jax.core.eval_context():
                fast.append(sf.accelerate(model))
        return gradient(fast[0], point).function(point)

    return Program(function, point)


CASES = {
    "local-level 1000": (local_level(1000), 1 / 100),
    "structural 200x13": (structural(200), 1 / 3),
    "factors 500x24": (factors(500, 24, 2), 1 / 20),
    "factors 500x30": (factors(500), 1 / 25),
    "local-level-panel 100x200": (local_level(100, 200), 1 / 30),
}


def rows(full):
    for name, ((ours, peer, by_hand, point), target) in CASES.items():
        peers = {
            DYNAMAX: Peer(gradient(peer, point), target),
            BY_HAND: Peer(gradient(by_hand, point)),
        }
        ours = accelerated_gradient(ours, point)
        yield Row(f"gradient kalman {name}", measures.TIME, ours, peers)
        yield Row(f"compile kalman {name}", measures.COMPILE_TIME, ours, {BY_HAND: peers[BY_HAND]})
    for make in (local_level, structural) if full else ():
        long, short = (accelerated_gradient(*make(length)[::3]) for length in (10_000, 1000))
        peers = {"scanflow at 1000": Peer(short, 15)}
        yield Row(f"scaling time kalman {make.__name__}", measures.UNCHECKED_TIME, long, peers)
        yield Row(f"scaling memory kalman {make.__name__}", measures.TEMPORARY_MEMORY, long, peers)
