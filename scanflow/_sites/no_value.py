"""What a loop returns in place of a series that depends on a summed-out state."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NoReturn

import jax


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class NoValue:
    """It passes through operators, methods and `deterministic`, and refuses to become an array."""

    what: str
    sites: str
    __array_priority__ = 1000

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"{self.what} depends on {self.sites}, which is being summed out, so it has no value "
            "that a later site could use. Move that site into the step, or use the final carry; "
            "to see the states, use sf.sample_states, sf.viterbi or sf.smooth."
        )

    __array__ = __jax_array__ = __bool__ = __iter__ = __len__ = __index__ = __float__ = _refuse

    def _same(self, *args: Any, **kwargs: Any) -> "NoValue":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("aval", "what", "sites"):
            raise AttributeError(name)
        return self._refuse() if name in ("shape", "ndim", "dtype", "size") else self._same


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor".split()
for _name in [
    *_OPERATORS,
    *(f"r{x}" for x in _OPERATORS),
    *"lt le gt ge neg invert getitem".split(),
]:
    setattr(NoValue, f"__{_name}__", NoValue._same)
NoValue.__eq__ = NoValue.__ne__ = NoValue._same  # type: ignore[assignment, method-assign]


def is_valueless(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, NoValue))
    return any(isinstance(leaf, NoValue) for leaf in leaves)


class ValuedSites(OrderedDict):
    """A trace that leaves out the sites that have no value."""

    def __setitem__(self, name: str, site: dict) -> None:
        if not is_valueless(site["value"]):
            super().__setitem__(name, site)
