"""The thresholds at which scanflow changes how it computes something, but not the result."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import jax


@dataclass(frozen=True)
class Tuning:
    """The thresholds. Their defaults were measured on a CPU.

    Tests shrink them, so that short loops take each path.
    """

    # Below this many operations, running dead code costs less than a branch inside a loop does.
    worth_a_branch: int = 20_000
    # Code of at most this many operations needs no guard if its derivatives are constant.
    most_harmless_nodes: int = 32
    # The most elements, over all steps, of a value that is computed while tracing.
    largest_constant: int = 2**22

    # The length of the first block of steps, and the factor by which the blocks' edges grow. Each
    # block adds compile time, but a block that has started runs to its end.
    first_block: int = 192
    block_growth: int = 8
    # A block with more elements than this is run again in the backward pass, rather than stored.
    largest_stored_block: int = 2**15
    # A loop without a recurrence is split into blocks only if it has more operations than this.
    worth_blocks: int = 4_000_000
    # Mapping over time stores each intermediate value for every step. If one would have more
    # elements than this, and is much larger than the outputs, the loop runs step by step.
    most_elements_at_once: int = 2**26
    # The most steps for which a shift register may keep a value and still be solved in closed form.
    longest_register: int = 128
    # A time-varying value is hoisted out of a scan only if it is at most this many times as large
    # as the largest leaf or row of a series.
    hoist_factor: int = 4
    # An array of at most this many elements is cheap enough to store for every step.
    small_array: int = 32
    # If a recurrence shares this many operations with guarded outputs, the scan computes those too,
    # so that the work is differentiated once. Below it, XLA's fast path for tiny loops gains more.
    heavy_recurrence: int = 1024
    # A triangular matrix of up to this many rows that all steps share is inverted.
    largest_inverse: int = 64
    # Outside `jit`, a program of fewer operations runs in less time than optimising it takes.
    worth_optimising: int = 50_000_000

    # A ragged panel may be compacted to one long loop if the padded one has this many operations.
    worth_compacting: int = 100_000
    # What each node and each gathered number of the long loop costs on top of its arithmetic. That
    # doubles with a recurrence.
    compaction_overhead: int = 1
    largest_panel: int = 2**26  # like `largest_constant`, for finding a panel's live entries

    # Up to this many discrete states, a transition is applied element-wise and not by a matmul.
    most_states_without_matmul: int = 8
    # Limits on reducing a discrete chain as a tree. With K states that multiplies K x K matrices,
    # which takes K times the arithmetic of the forward algorithm.
    most_tree_states: int = 32
    most_tree_elements: int = 2**27
    # The most columns (shocks + states + 1) of a normal chain whose matrix algebra is unrolled.
    most_unrolled_columns: int = 5
    # Sums and loops over the entries of a matrix are unrolled up to this length.
    most_unrolled: int = 5
    # How often a normal chain with a large state and few shocks has its steps joined in pairs.
    # Over more than four steps, an explosive transition would swamp the shocks.
    most_pairings: int = 2
    # A normal chain is filtered as deviations from a path near its data if rounding its level
    # could move a residual by more than this share of the noise.
    largest_rounding: float = 2**-13
    # A series that could be integrated out is whitened instead if its state and one step's shocks
    # have `large_state` coordinates or more, and that count squared, times the steps and the
    # members, exceeds `most_filtering_work`.
    large_state: int = 24
    most_filtering_work: int = 50_000
    # An eigenbasis cuts long series into windows of at least `shortest_window` steps, so that its
    # blocks have about `most_basis_entries` entries in all.
    most_basis_entries: int = 2**19
    shortest_window: int = 64
    # Whether more arithmetic in fewer sequential steps is the better trade. None asks the device.
    favour_depth: bool | None = None

    # `Posterior` processes draws in batches whose results take about this many bytes.
    batch_bytes: int = 2**24

    @property
    def prefers_depth(self) -> bool:
        return platform() != "cpu" if self.favour_depth is None else self.favour_depth


def platform() -> str:
    """The kind of device that programs run on, such as "cpu"."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(chosen, "platform", chosen) or jax.default_backend()


_current = ContextVar("tuning", default=Tuning())  # noqa: B039  (it is frozen)


def tuning() -> Tuning:
    return _current.get()


def with_data_as_given() -> AbstractContextManager[None]:
    """Turn off precomputation and compaction, so that a graph shows every use of the data."""
    return tuned(largest_constant=0, worth_compacting=2**62)


@contextmanager
def tuned(**changes: int) -> Iterator[None]:
    """Override some thresholds within a `with` block."""
    token = _current.set(replace(tuning(), **changes))  # type: ignore[arg-type]
    try:
        yield
    finally:
        _current.reset(token)
