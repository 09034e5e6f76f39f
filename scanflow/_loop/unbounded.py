"""Running a loop that stacks nothing as a `lax.while_loop`, which stops at the exit.

Its time and memory then do not depend on the bound. Reverse mode cannot differentiate a while loop,
so a `custom_jvp` switches to the bounded loop of `run_loop` when derivatives are taken.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.graph import Var
from scanflow._ir.trees import zeros_of
from scanflow._log import Log
from scanflow._loop.block import Values
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._loop.run import run_loop
from scanflow._tuning import tuning
from scanflow._types import Array, Tensor

Ending = tuple[Values, Array, Array]  # the final leaves, `Status.steps` and `Status.code`


def can_run_until_exit(loop: Loop, is_in_loop: bool, log: Log) -> bool:
    """Whether the loop is long, has an exit, and has no series and no output but its status.

    Without `continue_if`, the status can be rebuilt from the number of steps and the exit code.
    """
    if loop.exits.running is None or loop.series or loop.length <= 2 * tuning().first_block:
        return False
    if loop.outputs.sites or not {loop.outputs.active, loop.outputs.code}.issuperset(loop.wanted):
        reason = "every step has a site or an output"
    elif loop.exits.skips or loop.program.effects:
        reason = "the step has a `continue_if` or a side effect"
    elif is_in_loop:
        reason = "it is inside another loop"
    else:
        log.applied.append("step by step, until the exit")
        return True
    log.declined["run in memory that is independent of the bound"] = reason
    return False


def run_until_exit(loop: Loop, args: LoopArgs) -> Ending:
    # JAX may call the JVP rule after this trace has ended, so it must not close over tracers.
    traced = {var: x for var, x in args.init.items() if jax_internals.is_tracer(x)}
    concrete = tuple(item for item in args.init.items() if item[0] not in traced)
    return _run(loop, concrete, traced)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run(loop: Loop, concrete: tuple[tuple[Var, Tensor], ...], traced: dict) -> Ending:
    init, status = dict(concrete) | traced, (loop.outputs.active, loop.outputs.code)

    def goes_on(state: tuple[Array, Ending]) -> Array:
        count, (carry, _, _) = state
        assert loop.exits.running is not None
        return (count < loop.length) & carry[loop.exits.running].any()

    def step(state: tuple[Array, Ending]) -> tuple[Array, Ending]:
        count, (carry, steps, code) = state
        carry, (active, own_code) = loop.step(init | carry, status)
        return count + 1, (carry, steps + active, code + own_code)

    first = {leaf.old: jnp.asarray(init[leaf.old]) for leaf in loop.leaves}
    start = first, zeros_of(status[1]), zeros_of(status[1])
    return lax.while_loop(goes_on, step, (jnp.int32(0), start))[1]


@_run.defjvp
def _run_jvp(loop: Loop, concrete: tuple, primals: tuple, tangents: tuple) -> tuple[Ending, Ending]:
    """Reverse mode needs the steps' values, so derivatives come from the bounded loop."""

    def bounded(traced: dict) -> Ending:
        evaluated = run_loop(loop, LoopArgs(dict(concrete) | traced, {}))
        status = loop.outputs.active, loop.outputs.code
        steps, code = (evaluated.series(var).sum(0, "int32") for var in status)
        return {leaf.old: evaluated.carry[leaf.old] for leaf in loop.leaves}, steps, code

    return jax.jvp(bounded, primals, tangents)
