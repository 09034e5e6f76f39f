"""A loop that stacks nothing runs until its exit, in memory that does not depend on its bound."""

import copy
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.graph import Var
from scanflow._ir.trees import zeros_of
from scanflow._loop import Loop
from scanflow._predication.evaluate import Program
from scanflow._strategies.plan import plan_loop
from scanflow._strategies.run import run_loop
from scanflow._tuning import tuning
from scanflow._types import Array

Ending = tuple[list[Array], Array, Array]  # the carry, the number of whole steps, and the code


def stacks_nothing(loop: Loop) -> bool:
    """Whether the status is all that the steps leave behind, and two counts can stand for it."""
    status = {loop.outputs.active, loop.outputs.code}
    is_bare = not (loop.series or loop.skips or loop.program.effects or loop.outputs.sites)
    is_long = loop.length > 2 * tuning().first_block
    return loop.running is not None and is_bare and is_long and status.issuperset(loop.wanted)


def run_until_exit(loop: Loop) -> Ending:
    # A derivative's rule is kept for later, so it gets every traced value as an argument.
    given = {**loop.graph.constants, **loop.init}
    traced = [var for var, value in given.items() if jax_internals.is_tracer(value)]
    graph = copy.copy(loop.graph)
    graph.constants = {v: x for v, x in graph.constants.items() if v not in traced}
    init = {var: value for var, value in loop.init.items() if var not in traced}
    bare = replace(loop, program=Program(graph, {}), init=init)
    return _run(_Closed(bare, traced), [given[var] for var in traced])


class _Closed:
    def __init__(self, loop: Loop, arguments: list[Var]) -> None:
        self._loop, self._arguments = loop, arguments

    def at(self, values: list[Array]) -> Loop:
        given = dict(zip(self._arguments, values, strict=True))
        return replace(self._loop, init={**self._loop.init, **given})


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(closed: _Closed, values: list[Array]) -> Ending:
    loop = closed.at(values)
    olds, news = [leaf.old for leaf in loop.leaves], [leaf.new for leaf in loop.leaves]
    status = loop.outputs.active, loop.outputs.code

    def goes_on(state: tuple[Array, Ending]) -> Array:
        return (state[0] < loop.length) & state[1][0][olds.index(loop.running)].any()

    def step(state: tuple[Array, Ending]) -> tuple[Array, Ending]:
        count, (carry, steps, code) = state
        known = loop.fixed | dict(zip(olds, carry, strict=True))
        carry, (active, own_code) = loop.program.run(known, (news, status), in_loop=True)
        return count + 1, (carry, steps + active, code + own_code)

    start = [jnp.asarray(loop.init[var]) for var in olds], zeros_of(status[1]), zeros_of(status[1])
    _, (carry, steps, code) = lax.while_loop(goes_on, step, (jnp.int32(0), start))
    ends = {**loop.init, **dict(zip(olds, carry, strict=True))}
    return [jnp.asarray(ends[leaf.old]) for leaf in loop.carry], steps, code


@_run.defjvp
def _run_jvp(closed: _Closed, primals: tuple, tangents: tuple) -> tuple[Ending, Ending]:
    """Reverse mode needs the steps' values, so derivatives come from the bounded loop."""

    def bounded(values: list[Array]) -> Ending:
        loop = closed.at(values)
        results = run_loop(loop, plan_loop(loop, "auto"))
        steps, code = (
            results.series(v).sum(0, "int32") for v in (loop.outputs.active, loop.outputs.code)
        )
        return [results.carry[leaf.old] for leaf in loop.carry], steps, code

    return jax.jvp(bounded, primals, tangents)
