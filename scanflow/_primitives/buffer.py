"""A list of bounded length, as a pytree of static shape."""

import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from threading import Event
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers

from scanflow._compat import jax_internals
from scanflow._compat.numpyro_internals import Handler
from scanflow._ir.flat import flatten
from scanflow._ir.trees import fits, type_name, zero_unless, zeros_of
from scanflow._trace.flags import Flag, emit
from scanflow._trace.frame import FRAMES, current_mode, real_handlers
from scanflow._trace.masks import as_predicate
from scanflow._trace.writes import Writes, write_rows
from scanflow._types import Array, Mask, PyTree

MOST_ELEMENTS = 2**30
BUFFER_HINT = "For a list that grows or shrinks, use sf.Buffer."

# Whether the model has read `Buffer.overflowed` in a run, keyed by the run's outermost handler.
_asked: WeakKeyDictionary[Handler, Event] = WeakKeyDictionary()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Buffer:
    """A list of at most `capacity` items, which loops and branches can grow and clear.

    Make one with `Buffer.empty` or `Buffer.of`. It is immutable: each method returns a new one.

    >>> import jax.numpy as jnp, scanflow as sf
    >>> def keep_positive(kept, x):
    ...     return kept.append(x, when=x > 0), None
    >>> kept, _ = sf.scan(keep_positive, sf.Buffer.empty(3, 0), jnp.array([2, -1, 5]))
    >>> kept.data.tolist(), kept.length.item()
    ([2, 5, 0], 2)

    Attributes:
        data: The items, stacked leaf by leaf, and zeros beyond `length`.
    """

    data: Any
    # The number of appends since the last clear, including dropped ones. It is not capped at the
    # capacity, so that it is a plain sum, which has a closed form.
    _appended: Any
    _overflowed_before: Any

    @classmethod
    def empty(cls, capacity: int, like: Any) -> "Buffer":
        """An empty buffer for items with the structure, shapes and dtypes of `like`."""
        if not isinstance(capacity, (int, np.integer)) or capacity < 0:
            raise ValueError(
                "sf.Buffer.empty: `capacity` fixes the buffer's shape, so it must be a "
                f"non-negative Python integer, but got {capacity!r}."
            )
        like = jax.tree.map(
            lambda x: zeros_of(x) if isinstance(x, jax.ShapeDtypeStruct) else x, like
        )
        item = flatten(like, "like")
        size = int(capacity) * max(sum(leaf.size for leaf in item.leaves), 1)
        if size > MOST_ELEMENTS:
            raise ValueError(
                f"sf.Buffer.empty: a buffer holds at most {MOST_ELEMENTS} numbers, all allocated "
                f"at once, but a `capacity` of {capacity} needs {size}. Give a tighter bound."
            )
        data = item._replace(leaves=[zeros_of(x, (operator.index(capacity),)) for x in item.leaves])
        return replace(cls.of(data.tree()), _appended=jnp.int32(0))

    @classmethod
    def of(cls, array: Array) -> "Buffer":
        """A full buffer whose items are the rows of `array`, or of a pytree of arrays."""
        data = flatten(array, "array")
        lengths = {leaf.shape[:1] for leaf in data.leaves}
        if len(lengths) != 1 or () in lengths:
            shapes = [leaf.shape for leaf in data.leaves]
            raise ValueError(
                "sf.Buffer needs arrays with a leading axis of one length, but got shapes "
                f"{shapes}."
            )
        return cls(data.tree(), jnp.int32(len(data.leaves[0])), jnp.bool_(False))

    @property
    def capacity(self) -> int:
        """The most items that the buffer can hold."""
        return jax.tree.leaves(self.data)[0].shape[jnp.ndim(self._appended)]

    @property
    def length(self) -> jax.Array:
        """How many items it holds."""
        return jnp.minimum(self._appended, self.capacity)

    @property
    def mask(self) -> jax.Array:
        """Which rows of `data` are items."""
        return jnp.arange(self.capacity) < self.length[..., None]

    @property
    def overflowed(self) -> jax.Array:
        """Whether an append has ever found the buffer full."""
        _was_overflow_read().set()
        return self._has_overflowed

    @property
    def _has_overflowed(self) -> jax.Array:
        return self._overflowed_before | (self._appended > self.capacity)

    def append(self, item: PyTree, when: ArrayLike = True) -> "Buffer":
        """The buffer with `item` at its end, if `when` holds. A full buffer sets `overflowed`."""
        when = self._as_flag(when, "append")

        slots = flatten(self.data, "item")
        rows = self._as_rows(item, slots)
        data = [
            write_rows(x, Writes(self._appended, row, when))
            for x, row in zip(slots.leaves, rows, strict=True)
        ]
        if _is_in_inference():
            message = (
                f"an sf.Buffer overflowed its capacity of {self.capacity}, and dropped items. Give "
                "it a larger one, or have the model read `overflowed`."
            )
            flag = Flag(message, is_heeded=_was_overflow_read().is_set)
            emit(flag, when & (self._appended >= self.capacity))
        appended = self._appended + when.astype("int32")
        return replace(self, data=slots._replace(leaves=data).tree(), _appended=appended)

    def clear(self, when: ArrayLike = True) -> "Buffer":
        """The buffer without its items, if `when` holds. `overflowed` is kept."""
        when = self._as_flag(when, "clear")
        data, appended = jax.tree.map(lambda x: zero_unless(~when, x), (self.data, self._appended))
        return Buffer(data, appended, self._has_overflowed)

    def to_list(self) -> list[Any]:
        """The items as a Python list, outside `jit`. It warns if some were dropped."""
        if jax_internals.is_tracer(self._appended) or jnp.ndim(self._appended):
            raise TypeError(
                "sf.Buffer.to_list needs one buffer of known length, but this one is traced or "
                "batched. Call it outside jit and vmap, or use `data` and `mask`."
            )
        if self.overflowed:
            warnings.warn(
                f"this sf.Buffer overflowed its capacity of {self.capacity}, and dropped items.",
                stacklevel=2,
            )
        return [jax.tree.map(operator.itemgetter(i), self.data) for i in range(int(self.length))]

    def _as_flag(self, when: ArrayLike, method: str) -> Mask:
        when = as_predicate(when, f"`when` in sf.Buffer.{method}")
        if when.ndim or jnp.ndim(self._appended):
            raise ValueError(
                f"sf.Buffer.{method} acts on one buffer, so `when` and the length must be scalars, "
                f"but have shapes {when.shape} and {jnp.shape(self._appended)}. For one buffer per "
                "element, use sf.map."
            )
        return when

    def _as_rows(self, item: PyTree, slots: Any) -> list[Array]:
        """Check `item` against the buffer's item type, and cast and broadcast its leaves to it."""
        if jax.tree.structure(item) != slots.layout.structure:
            raise TypeError(
                f"sf.Buffer.append: the items have the structure {slots.layout.structure}, but got "
                f"{jax.tree.structure(item)}. Pass an item like this one to sf.Buffer.empty."
            )
        rows = flatten(_grown_like(item, self.data), "item")
        for path, row, slot in zip(rows.layout.paths, rows.leaves, slots.leaves, strict=True):
            like = jax.ShapeDtypeStruct(slot.shape[1:], slot.dtype)
            same_kind = row.dtype == like.dtype or np.can_cast(row.dtype, like.dtype, "same_kind")
            if not fits(row.shape, like.shape) or not (
                same_kind or jnp.result_type(row, slot) == like.dtype
            ):
                raise TypeError(
                    f"sf.Buffer.append: the buffer holds {type_name(like)}, but {path} is "
                    f"{type_name(row)}. Pass an item like this one to sf.Buffer.empty."
                )
        pairs = zip(rows.leaves, slots.leaves, strict=True)
        return [jnp.broadcast_to(row.astype(slot.dtype), slot.shape[1:]) for row, slot in pairs]


def _was_overflow_read() -> Event:
    """The event that is set once the model reads `overflowed` in the current run.

    A model that reads it is taken to handle overflow itself, so its overflow flags are not raised.
    """
    stack = FRAMES[0].context.handlers if FRAMES else real_handlers()
    return _asked.setdefault(stack[0], Event()) if stack else Event()


def _is_in_inference() -> bool:
    """Whether MCMC, SVI, `Predictive` or `Posterior` is running the model.

    The user never sees the buffers of such a run, so an overflow has to be reported by a flag.
    """
    mode, stack = current_mode(), real_handlers()
    if any(isinstance(h, handlers.replay) or getattr(h, "mask", 1) is False for h in stack):
        return True
    return bool(mode.run or mode.constraining_trace or mode.callers.first_trace)


def _is_buffer(node: Any) -> bool:
    return isinstance(node, Buffer)


def _grown_like(tree: Any, other: object) -> Any:
    """Pad each buffer in `tree`, at any depth, to at least the capacity of its match in `other`."""

    def grow(buffer: Any, counterpart: Any) -> Any:
        if not _is_buffer(buffer):
            return buffer
        data = _grown_like(buffer.data, counterpart.data)
        missing, axis = counterpart.capacity - buffer.capacity, jnp.ndim(buffer._appended)
        if missing <= 0:
            return replace(buffer, data=data)

        def pad(x: Array) -> Array:
            return jnp.concatenate(
                [x, jnp.zeros((*x.shape[:axis], missing, *x.shape[axis + 1 :]), x.dtype)], axis
            )

        return Buffer(jax.tree.map(pad, data), buffer.length, buffer._has_overflowed)

    return jax.tree.map(grow, tree, other, is_leaf=_is_buffer)


def with_common_capacity(trees: Sequence[Any]) -> list[Any]:
    """Pad the buffers in trees of one structure, so that matching buffers have one capacity."""
    largest = trees[0]
    for tree in trees[1:]:
        largest = _grown_like(largest, tree)
    return [largest, *(_grown_like(tree, largest) for tree in trees[1:])]


def refuse_elementwise(tree: Any, changed: Sequence[bool], primitive: str) -> None:
    """Raise if a leaf of `tree` that is marked in `changed` belongs to a buffer."""
    marks = jax.tree.unflatten(jax.tree.structure(tree), changed)
    for path, node in jax.tree.leaves_with_path(marks, is_leaf=_is_buffer):
        if _is_buffer(node) and any(jax.tree.leaves(node)):
            where = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise ValueError(
                f"{primitive}: the sf.Buffer{where} has one length, so an element-wise predicate "
                "cannot decide what it holds. Write the code for one element, and use sf.map."
            )
