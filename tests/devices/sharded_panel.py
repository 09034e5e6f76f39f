"""Checks a panel that is sharded by subject. It is a script, as devices are set at start-up."""

import argparse
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose
from numpyro import deterministic, plate, sample
from numpyro.contrib.funsor import config_enumerate, enum
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import potential_energy

import scanflow as sf
from scanflow._tuning import tuned

T, N = 6, 8
RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(1, T + 1, N)
LIVE = np.arange(T)[:, None] < LENGTHS
Y = np.where(LIVE, RANDOM.normal(size=(T, N)), np.nan).astype("float32")


def recurrence(w, own, x, y):
    sample("y", dist.Normal(x + own), obs=y)
    return deterministic("state", sf.cond(y > 0, jnp.tanh, jnp.sin, w * x + y))


def latent(w, own, x, y):
    x = sample("x", dist.Normal(w * x + own))
    sf.observe("y", dist.Normal(x), y)
    return x


def positive(w, own, x, y):
    sf.continue_if(y > 1)
    x = sample("x", dist.LogNormal(w * x + own))
    sample("y", dist.Normal(x), obs=y)
    return x


def hidden(w, own, x, y):
    x = sample("state", dist.Bernoulli(logits=w * x + own))
    sample("y", dist.Normal(x), obs=y)
    return x


def model(step, layout, y, lengths):
    w = sample("w", dist.Normal())

    def series(own, y, length):
        def entry(x, row):
            sf.break_if(row[0] >= length)
            return step(w, own, x, row[1]), None

        sf.scan(
            entry,
            np.zeros(own.shape, int if step is hidden else float),
            (jnp.arange(T), y),
            until=(lambda x: x > 0.9) if step is recurrence else None,
            name="life",
        )

    with plate("subjects", N):
        own = sample("own", dist.Normal())
        if layout == "plate":
            series(own, y, lengths)
    if layout == "map":
        sf.map(lambda subject: series(*subject), (own, y, lengths))


def check(mesh, layout, name, *options):
    step = {"integrated": latent}.get(name) or globals()[name]
    y, spec = (Y, jax.P(None, "subject")) if layout == "plate" else (Y.T, jax.P("subject"))
    fitted = partial(model, step, layout)
    point = {"w": np.float32(0.3), "own": RANDOM.normal(size=N).astype("float32")}
    if name == "integrated":
        fitted = sf.accelerate(fitted, y, LENGTHS)
    elif name == "hidden":
        fitted = enum(config_enumerate(fitted), -2)
    elif name != "recurrence":
        point["x"] = RANDOM.normal(size=y.shape).astype("float32")

    def gradient(point, *data):
        return jax.value_and_grad(
            partial(potential_energy, fitted, data, {}, enum=name == "hidden")
        )(point)

    def spread(x):
        sharding = NamedSharding(mesh, [jax.P(), jax.P("subject"), spec][x.ndim])
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    expected = jax.jit(gradient)(point, y, LENGTHS)
    with nullcontext() if "bare" in options else jax.set_mesh(mesh):
        arguments = jax.tree.map(spread, (point, y, LENGTHS))
        program = jax.jit(gradient).lower(*arguments).compile()
        found = program(*arguments)
        if "fit" in options:
            mcmc = MCMC(NUTS(fitted), num_warmup=5, num_samples=5, progress_bar=False)
            mcmc.run(jax.random.key(0), *arguments[1:])
            assert np.isfinite(mcmc.get_samples()["w"]).all()
    gathers = {"all-gather", "all-to-all"} & set(program.as_text().replace("(", " ").split())
    assert not gathers or "gathers" in options
    for array, whole in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        for shard in array.addressable_shards:
            assert_allclose(shard.data, np.asarray(whole)[shard.index], rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("axes", choices=["Auto", "Explicit"])
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--join", nargs=2, metavar=("ADDRESS", "PROCESS"))
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if arguments.join else 4)
    jax.config.update("jax_disable_most_optimizations", True)
    if arguments.join:
        address, process = arguments.join
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("subject",), (AxisType[arguments.axes],))
    for case in arguments.cases:
        with tuned(first_block=1 if "blocks" in case else T):
            check(mesh, *case.split("-"))
        print(case, "agrees")
