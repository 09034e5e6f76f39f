"""Panels with a tenth of their entries live, beside the long table of those entries."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import factor, plate, sample
from numpyro.contrib.funsor import config_enumerate, enum

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import gradient, noise, unconstrained_point
from benchmarks.rows import Peer, Row
from benchmarks.suites.gaussian import accelerated_gradient

LENGTH, MEMBERS = 200, 500
LENGTHS = np.minimum(np.random.default_rng(0).geometric(1 / 20, MEMBERS), LENGTH)
LIVE = np.arange(LENGTH)[:, None] < LENGTHS
Y = np.where(LIVE, noise(LENGTH, MEMBERS), np.nan)
MEMBER, TIME = np.nonzero(LIVE.T)
LONG, IS_FIRST = Y[TIME, MEMBER], TIME == 0


HEAVY_TAILED = partial(dist.StudentT, 4)


def _prior():
    weight, scale = sample("weight", dist.Normal()), sample("scale", dist.LogNormal())
    return weight, scale, sample("own", dist.Normal().expand([MEMBERS]).to_event(1))


def _regression(weight, scale, own, state, t, y):
    sample("y", dist.StudentT(4, own + weight * t, scale), obs=y)
    return state


def _recurrence(weight, scale, own, state, t, y):
    sample("y", dist.StudentT(4, own + state, scale), obs=y)
    return jnp.tanh(weight * state + y)


def _latent(weight, scale, own, state, t, y, method="pack", law=HEAVY_TAILED):
    state = sample("x", dist.Normal(weight * state, scale), infer={"accelerate": method})
    sample("y", law(own + state), obs=y)
    return state


def _hidden(weight, scale, own, state, t, y):
    state = sample("state", dist.Bernoulli(logits=weight * (2 * state - 1)))
    sample("y", dist.Normal(own + state, scale), obs=y)
    return state


def _panel(step, layout, start=0.0):
    weight, scale, own = _prior()

    def series(own, y):
        def entry(state, row):
            sf.break_if(jnp.isnan(row[1]))
            return step(weight, scale, own, state, *row), None

        sf.scan(entry, np.full(own.shape, start), (jnp.arange(LENGTH), y))

    if layout == "map":
        sf.map(lambda member: series(*member), (own, Y.T))
    else:
        with plate("members", MEMBERS):
            series(own, Y)


def _long_regression():
    weight, scale, own = _prior()
    _regression(weight, scale, own[MEMBER], None, TIME, LONG)


def _long_recurrence():
    weight, scale, own = _prior()

    def step(state, row):
        state = jnp.where(row[0], 0, state)
        return jnp.tanh(weight * state + row[1]), state

    _, states = lax.scan(step, 0.0, (IS_FIRST, LONG))
    sample("y", dist.StudentT(4, own[MEMBER] + states, scale), obs=LONG)


def _long_latent():
    weight, scale, own = _prior()
    x = sample("x_packed", dist.Normal().expand([len(LONG)]).mask(False))
    factor("x", dist.Normal(weight * jnp.where(IS_FIRST, 0, jnp.roll(x, 1)), scale).log_prob(x))
    sample("y", dist.StudentT(4, own[MEMBER] + x), obs=LONG)


def _long_scan(step, start=0.0):
    """One `sf.scan` over the long table, with a flag that resets the carry."""
    weight, scale, own = _prior()

    def entry(state, row):
        return step(weight, scale, row[1], jnp.where(row[0], start, state), *row[2:]), None

    sf.scan(entry, start, (IS_FIRST, own[MEMBER], TIME, LONG))


def _summed(model, point):
    return gradient(enum(config_enumerate(model), -2), point, enum=True)


def _cases():
    """Each ends with its peer's name and program."""
    point = unconstrained_point(weight=(), scale=(), own=(MEMBERS,))
    packed, white = (point | {name: 0.3 * noise(len(LONG))} for name in ("x_packed", "x_white"))
    integrated = partial(_latent, method="marginalize", law=dist.Normal)
    whitened = partial(_latent, method="whiten")
    for name, step, make, at, by_hand in [
        ("regression", _regression, gradient, point, _long_regression),
        ("recurrence", _recurrence, gradient, point, _long_recurrence),
        ("latent", _latent, accelerated_gradient, packed, _long_latent),
    ]:
        yield name, step, 0.0, make, at, "the long table by hand", gradient(by_hand, at)
    for name, step, start, make, at in [
        ("marginalised", integrated, 0.0, accelerated_gradient, point),
        ("whitened", whitened, 0.0, accelerated_gradient, white),
        ("summed", _hidden, 0, _summed, point),
    ]:
        peer = make(partial(_long_scan, step, start), at)
        yield name, step, start, make, at, "scanflow on the long table", peer


def rows(full):
    for name, step, start, make, point, label, peer in _cases():
        # Coordinates come in the order of the site's own axes, so only the map's are the table's.
        for layout in ("plate", "map"):
            is_same = name != "whitened" and (layout == "map" or name != "latent")
            ours, peers = (
                make(partial(_panel, step, layout, start), point),
                {label: Peer(peer, 1.5)},
            )
            title = f"sparse-panel {name} {layout} {LENGTH}x{MEMBERS}"
            yield Row(
                f"gradient {title}",
                measures.TIME if is_same else measures.UNCHECKED_TIME,
                ours,
                peers,
            )
            yield Row(f"memory {title}", measures.TEMPORARY_MEMORY, ours, peers)
