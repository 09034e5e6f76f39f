"""Errors that compiled code cannot raise, and so returns as data.

A flag leaves steps and branches as a side output: a record like a site's that no trace sees, so it
holds only where the code was live. A run with a stated goal collects its flags, and its caller
raises them once the program has run. Under NumPyro's tools a flag becomes a warning at run time.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._compat import jax_internals
from scanflow._compat.tracebacks import warn
from scanflow._goal import Run
from scanflow._predication.evaluate import run_if
from scanflow._sites.record import side_output
from scanflow._trace.frame import FRAMES, current_mode
from scanflow._types import Array, Mask, Shape

# The name of a dummy deterministic site that is added to NumPyro's first trace alone. It makes
# `MCMC` run the model again for each draw, so that the flags of the kept draws are checked.
_REPLAY = "_scanflow_replay"


@dataclass(frozen=True, eq=False)
class Flag:
    """Something that can go wrong at run time.

    Attributes:
        warns_at_once: Whether to warn outside `jit` too, where the flag's value is concrete.
        is_heeded: Returns whether the model checks for the problem itself, which silences the flag.
            The answer is known only once the model has been traced.
    """

    message: str
    warns_at_once: bool = False
    is_heeded: Callable[[], bool] = lambda: False


@jax.tree_util.register_pytree_node_class
class Flags(OrderedDict[tuple[str, Shape], Array]):
    """The flags of a run, as a pytree that a compiled function can return.

    A key is a message and the shape of the entries that it is about. Its value is the flat index of
    the first entry that went wrong, or -1. Causes are added before their effects.
    """

    def tree_flatten(self) -> tuple[list[Array], tuple]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple, places: list[Array]) -> "Flags":
        return cls(zip(keys, places, strict=True))

    @classmethod
    def of(cls, run: Run) -> "Flags":
        """Collect the flags of a finished run, except those that the model checks itself."""
        flags = cls()
        for flag, has_happened in run.outputs:
            if isinstance(flag, Flag) and not flag.is_heeded():
                flags.add(flag.message, jnp.any(has_happened))
        return flags

    def add(self, message: str, entries: Mask) -> None:
        """Flag the entries where a mask holds. The message may name the first, as `{entry}`."""
        if entries.size:
            first = jnp.where(entries.any(), jnp.argmax(entries.ravel()), -1)
            key = message, entries.shape
            self[key] = jnp.where(self[key] >= 0, self[key], first) if key in self else first

    def raise_first(self, kind: type[ValueError] = ValueError) -> None:
        """Raise an error for the first flag set. Values must be concrete, and may be batched."""
        for (message, shape), places in self.items():
            if (found := np.ravel(places)[np.ravel(places) >= 0]).size:
                entry = list(map(int, np.unravel_index(found[0], shape)))
                name = f"entry {entry}" if entry else "its one entry"
                raise kind(message.replace("{entry}", name))

    def warn(self) -> None:
        """Pass the flags on to whatever surrounds the run, which warns unless it collects them."""
        for (message, _), place in self.items():
            emit(Flag(message, warns_at_once=True), place >= 0)


def emit(key: Hashable, value: Array) -> None:
    """Send a side output to the caller of the run.

    If `key` is a `Flag`, then `value` is the mask of where the problem occurred.
    """
    mode = current_mode()
    if mode.run is None and mode.is_potential:  # most points that a sampler tries are never kept
        return
    if FRAMES and FRAMES[-1].trace is jax_internals.current_trace():
        FRAMES[-1].record(side_output(key, value), [])
    elif mode.run is not None:
        if not FRAMES:
            mode.run.outputs.append((key, value))
    elif isinstance(key, Flag):
        _warn_if(key, value)
    if mode.callers.first_trace is not None:
        site = {"type": "deterministic", "name": _REPLAY, "value": 0, "cond_indep_stack": []}
        mode.callers.first_trace.trace[_REPLAY] = site


def _warn_if(flag: Flag, has_happened: Mask) -> None:
    """Warn if the mask holds anywhere, through a host callback if it is traced."""

    @cache  # once for a program, however many draws raise the flag
    def report() -> None:
        if not flag.is_heeded():
            warn(flag.message)

    if jax_internals.is_tracer(has_happened):
        run_if(jnp.any(has_happened), lambda: jax.debug.callback(report), lambda: None)
    elif flag.warns_at_once and jnp.any(has_happened):
        warn(flag.message)
