"""Counting the work in a traced program."""

import jax


def equations(jaxpr, inside=()):
    """Each equation, with the names of the primitives whose bodies hold it."""
    for eqn in jaxpr.eqns:
        yield eqn, inside
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner, (*inside, eqn.primitive.name))


def program(fn, *args):
    return list(equations(jax.make_jaxpr(lambda *args: fn(*args))(*args).jaxpr))


def count(found, *names, inside=None, outside=None):
    return sum(
        eqn.primitive.name in names
        for eqn, around in found
        if (inside is None or inside in around) and outside not in around
    )


def loop_lengths(found, outside=None):
    scans = (eqn for eqn, around in found if eqn.primitive.name == "scan" and outside not in around)
    return [eqn.params["length"] for eqn in scans]
