"""Every threshold at which scanflow changes how it computes something. None changes a result."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import jax


@dataclass(frozen=True)
class Tuning:
    """The defaults were measured on a CPU. Tests shrink them, so short loops take each path."""

    # Below this many operations, running dead code costs less than a branch inside a loop does.
    worth_a_branch: int = 20_000
    # Code this short, with constant derivatives, needs no guard.
    most_harmless_nodes: int = 32
    # The most elements, over all steps, of a value that is computed while tracing.
    largest_constant: int = 2**22

    # Every block adds compile time, and a block that starts runs to its end; so few, and growing.
    first_block: int = 192
    block_growth: int = 8
    # A block with more elements than this is run again in the backward pass, rather than stored.
    largest_stored_block: int = 2**13
    # Operations in a whole loop-free pass below which skipping part of it gains nothing.
    worth_blocks: int = 4_000_000
    # All steps at once hold each intermediate value once per step.
    most_elements_at_once: int = 2**26
    longest_register: int = 128
    # A value is computed ahead of a loop only if it is not much larger than what the loop handles.
    hoist_factor: int = 4
    small_array: int = 32
    # Guarded code that reads this much of a loop's work stays in the loop: a pass of its own would
    # differentiate that work again. Below it, XLA's fast path for tiny loops matters more.
    heavy_recurrence: int = 1024
    # Outside `jit`, a program of fewer operations runs in less time than optimising it takes.
    worth_optimising: int = 50_000_000

    # A ragged panel of at least this many entries, dead or live, may run as one long loop. That
    # costs this many times as much for each operation, or more if its steps must run in order.
    worth_compacting: int = 4096
    compaction_cost: int = 2
    compact_recurrence_cost: int = 3
    largest_panel: int = 2**26  # as `largest_constant`, for what decides that

    most_states_without_matmul: int = 8
    # A tree multiplies matrices, so it does K times the arithmetic of a forward pass.
    most_tree_states: int = 32
    most_tree_elements: int = 2**27
    # The most shocks and states, plus one, of a normal chain whose matrices are written out.
    most_unrolled_columns: int = 5
    # Sums and loops over the entries of a matrix are unrolled up to this length.
    most_unrolled: int = 5
    # How often a normal chain with a large state and few shocks has its steps joined in pairs.
    # Over more than four steps, an explosive transition would swamp the shocks.
    most_pairings: int = 2
    # A normal chain is filtered as deviations from a path near its data if rounding its level
    # could move a residual by more than this share of the noise.
    largest_rounding: float = 2**-13
    # Whether more arithmetic in fewer sequential steps is the better trade. None asks the device.
    favour_depth: bool | None = None

    # The draws that `Posterior` handles at once are those whose results fill this many bytes.
    batch_bytes: int = 2**24

    @property
    def prefers_depth(self) -> bool:
        return jax.default_backend() != "cpu" if self.favour_depth is None else self.favour_depth


_current = ContextVar("tuning", default=Tuning())  # noqa: B039  (it is frozen)


def tuning() -> Tuning:
    return _current.get()


def with_data_as_given() -> AbstractContextManager[None]:
    """Nothing is computed from the data while tracing, so a graph shows all that reads them."""
    return tuned(largest_constant=0, worth_compacting=2**62)


@contextmanager
def tuned(**changes: int) -> Iterator[None]:
    token = _current.set(replace(tuning(), **changes))  # type: ignore[arg-type]
    try:
        yield
    finally:
        _current.reset(token)
