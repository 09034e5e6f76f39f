"""A bound that has run out, which compiled code cannot raise.

A flag leaves steps and branches as a site that no trace sees, so it counts only where the code was
live. Outside them it is collected, or becomes a warning at run time.
"""

from functools import cache

import jax
import jax.numpy as jnp
from numpyro.primitives import Messenger

from scanflow._compat import jax_internals
from scanflow._predication.evaluate import run_if
from scanflow._sites.record import Flag, Info, Site
from scanflow._tracing.frame import FRAMES, current_mode, real_handlers
from scanflow._types import Mask
from scanflow._warn import warn

# Only in NumPyro's first trace. It makes `MCMC` run the model again for each draw.
_REPLAY = "_scanflow_replay"


class Flags(Messenger):
    """The outermost of these handlers gets the flags of a run, in place of any warning."""

    def __init__(self) -> None:
        super().__init__()
        self.raised: list[tuple[Flag, Mask]] = []

    def __enter__(self) -> "Flags":
        super().__enter__()
        return self


def flags_handler() -> Flags | None:
    return next((handler for handler in real_handlers() if isinstance(handler, Flags)), None)


def raise_flag(flag: Flag, has_happened: Mask) -> None:
    mode = current_mode()
    if mode.is_potential:  # most points that a sampler tries are never kept
        return
    if FRAMES and FRAMES[-1].trace is jax_internals.current_trace():
        info = Info("", (), frozenset(), flag=flag)
        FRAMES[-1].record(Site(info, {"type": "deterministic"}, has_happened), [])
    elif (handler := flags_handler()) is not None:
        handler.raised += [] if FRAMES else [(flag, jnp.any(has_happened))]
    elif jax_internals.is_tracer(has_happened):

        @cache  # once for a program, however many draws raise the flag
        def report() -> None:
            if not flag.is_heeded():
                warn(flag.message)

        run_if(jnp.any(has_happened), lambda: jax.debug.callback(report), lambda: None)
    elif flag.warns_at_once and jnp.any(has_happened):
        warn(flag.message)
    if mode.callers.first_trace is not None:
        site = {"type": "deterministic", "name": _REPLAY, "value": 0, "cond_indep_stack": []}
        mode.callers.first_trace.trace[_REPLAY] = site
