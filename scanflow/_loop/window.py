"""Running only a few steps of a loop in full, from an origin that is known at run time.

A backtest draws new values in those steps alone, and drawing costs far more than the rest of a
step. So the step takes a flag that says whether it lies before the origin. There the flag is a
constant, and only the carry is computed, so XLA drops the draws.
"""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax import lax

from scanflow._ir.graph import Var
from scanflow._ir.trees import where, zeros_of
from scanflow._log import Log
from scanflow._loop.loop import Loop, LoopArgs
from scanflow._loop.plan import plan_loop
from scanflow._loop.run import Evaluated, run_loop
from scanflow._types import Array


@dataclass(frozen=True, eq=False)
class Window:
    """The `length` steps from `origin` on.

    `is_past` is the initial value of the step's input that says whether a step lies before the
    origin. `run_window` finds that input by the identity of this array.
    """

    origin: Array
    length: int
    is_past: np.ndarray = field(default_factory=lambda: np.zeros((), bool))


def run_window(loop: Loop, args: LoopArgs, window: Window) -> Evaluated:
    """Run a forward loop, and return its results in the window, with zeros at all other steps."""
    fixed = {var: True if x is window.is_past else x for var, x in loop.fixed_values(args).items()}

    def step(carry: dict[Var, Array], xs: tuple) -> tuple[dict[Var, Array], None]:
        new = loop.step(fixed | carry | xs[1], ())[0]
        return {var: where(xs[0] < window.origin, new[var], x) for var, x in carry.items()}, None

    first = {x.old: jnp.asarray(args.init[x.old], x.old.dtype) for x in loop.leaves}
    carry, _ = lax.scan(step, first, (np.arange(loop.length), dict(args.series)))
    steps = window.origin + np.arange(window.length)
    series = {var: jnp.take(x, steps, 0, mode="clip") for var, x in args.series.items()}
    args = args._replace(init={**args.init, **carry}, series=series)
    short, args = loop.bind(args, length=window.length)
    evaluated = run_loop(short, args, plan_loop(short, "sequential", Log()))
    stacked = {
        var: zeros_of(var, (loop.length,)).at[steps].set(x, mode="drop")
        for var, x in evaluated.stacked.items()
    }
    return evaluated._replace(stacked=stacked, length=loop.length)
