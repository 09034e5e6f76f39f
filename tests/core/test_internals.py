"""What scanflow assumes of the private and unstable parts of NumPyro and JAX."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from numpyro.contrib import funsor
from numpyro.infer.util import constrain_fn, potential_energy

from scanflow._compat import jax_internals, numpyro_internals
from scanflow._compat.callers import read_callers
from scanflow._ir.graph import Graph


def callers():
    return read_callers(numpyro_internals.STACK)


@pytest.mark.parametrize("run", [potential_energy, constrain_fn])
def test_handlers_that_hold_unconstrained_values_are_recognised(run):
    found = []

    def model():
        found.extend(map(numpyro_internals.unconstrained_source, numpyro_internals.STACK))
        numpyro.sample("x", dist.HalfNormal())

    run(model, (), {}, {"x": jnp.zeros(())})
    ((held, _),) = filter(None, found)
    assert held.keys() == {"x"}


@pytest.mark.parametrize(("temperature", "has_key"), [(0, False), (1, True)])
def test_infer_discrete_shows_its_request(temperature, has_key):
    found = []

    def model():
        found.append(callers().request)
        z = numpyro.sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(z), obs=1.0)

    funsor.infer_discrete(model, -1, temperature, jax.random.key(0))()
    assert found[0].wants_mode != has_key and found[-1] is None


@pytest.mark.parametrize(
    ("loss", "check"),
    [
        (infer.TraceEnum_ELBO(max_plate_nesting=0), lambda: callers().is_enum_elbo),
        (infer.TraceGraph_ELBO(), lambda: callers().reads_elbo_term),
    ],
)
def test_elbos_with_conventions_of_their_own_are_recognised(loss, check):
    found = []

    def model():
        found.append(check())
        numpyro.sample("y", dist.Normal(), obs=1.0)

    loss.loss(jax.random.key(0), {}, model, lambda: None)
    assert any(found) and not check()


def test_a_failed_validation_is_recognised():
    with pytest.raises(ValueError) as error:
        dist.Normal(0.0, -1.0, validate_args=True)
    assert numpyro_internals.is_validation_error(error.value)


def test_an_operation_can_be_sent_to_an_enclosing_trace():
    def outer(x):
        trace = jax_internals.current_trace()

        def inner(y):
            with jax_internals.under_trace(trace):
                hoisted = jnp.sin(x)
            assert jax_internals.belongs_to(hoisted, trace)
            assert not jax_internals.belongs_to(y, trace)
            return y + hoisted

        return jax.jit(inner)(x)

    assert jax.make_jaxpr(outer)(1.0).eqns[0].primitive.name == "sin"


def test_primitives_have_the_expected_names():
    def program(x):
        x = jax.lax.scan(lambda c, _: (c * 2, None), jax.jit(jnp.sin)(x), length=2)[0]
        return jax.checkpoint(jnp.cos)(jax.lax.cond(x > 0, jnp.exp, jnp.log, jax.nn.relu(x)))

    nodes = {node.name: node for node in Graph(jax.make_jaxpr(program)(1.0)).nodes}
    with_bodies = nodes.keys() & jax_internals.BODY_PARAMETER.keys()
    assert "sin" in nodes and nodes.keys() & jax_internals.CUSTOM_DERIVATIVE
    assert len(with_bodies) == 3
    assert all(jax_internals.BODY_PARAMETER[n] in nodes[n].eqn.params for n in with_bodies)


@pytest.mark.slow
def test_importing_scanflow_does_not_import_funsor():
    check = "import sys, scanflow; sys.exit('funsor' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
