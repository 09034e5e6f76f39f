"""Errors that compiled code returns as data, for `Posterior` to raise."""

from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._types import Array, Mask, Shape


class _Fault(NamedTuple):
    message: str
    shape: Shape


@jax.tree_util.register_pytree_node_class
class Faults(OrderedDict[_Fault, Array]):
    """For each fault, causes first, the first entry at which it has happened, or -1."""

    def tree_flatten(self) -> tuple[list[Array], tuple[_Fault, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, faults: tuple[_Fault, ...], places: list[Array]) -> "Faults":
        return cls(zip(faults, places, strict=True))

    def add(self, message: str, entries: Mask) -> None:
        """The message may name the entry, as `{entry}`."""
        if entries.size:
            first = jnp.where(entries.any(), jnp.argmax(entries.ravel()), -1)
            key = _Fault(message, entries.shape)
            self[key] = jnp.maximum(first, self[key]) if key in self else first

    def raise_first(self) -> None:
        """For concrete faults, with any leading axes."""
        for (message, shape), places in self.items():
            if (found := np.ravel(places)[np.ravel(places) >= 0]).size:
                entry = list(map(int, np.unravel_index(found[0], shape)))
                raise ValueError(
                    message.replace("{entry}", f"entry {entry}" if entry else "its one entry")
                )
