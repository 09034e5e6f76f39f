"""Ten times the length takes about ten times the memory, and hardly a longer program."""

from functools import partial

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import constrain_fn, potential_energy
from support.toy_models import chain

import scanflow as sf


def gradient(model, z):
    return jax.grad(partial(potential_energy, model, (), {}))({"x": z})


def reported_draw(model, z):
    return constrain_fn(model, (), {}, {"x": z}, return_deterministic=True)


def forecast(model, z):
    return Predictive(model, {"x": z[None, ::2]}, return_sites=["x"])(jax.random.key(0))


def largest_array(jaxpr):
    sizes = [v.aval.size for eqn in jaxpr.eqns for v in eqn.outvars if hasattr(v.aval, "size")]
    return max([0, *sizes, *map(largest_array, inner_programs(jaxpr))])


def inner_programs(jaxpr):
    for eqn in jaxpr.eqns:
        for value in jax.tree.leaves(eqn.params):
            inner = getattr(value, "jaxpr", value)
            if hasattr(inner, "eqns"):
                yield inner


def equations(jaxpr):
    return len(jaxpr.eqns) + sum(map(equations, inner_programs(jaxpr)))


@pytest.mark.parametrize("until", [None, lambda x: x > 1e4], ids=["no exit", "exit"])
@pytest.mark.parametrize("task", [gradient, reported_draw, forecast])
def test_growth(task, until):
    def program(length):
        model = partial(chain, sf, lambda x: dist.Uniform(x, x + 1), length, until=until)
        return jax.make_jaxpr(partial(task, model))(jnp.zeros(length)).jaxpr

    short, long = program(1000), program(10_000)
    assert largest_array(long) <= 11 * largest_array(short)
    assert equations(long) <= 2 * equations(short)
