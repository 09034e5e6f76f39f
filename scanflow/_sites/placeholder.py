"""What a loop returns in place of an array that depends on a summed-out state."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from scanflow._compat.numpyro_internals import Message
from scanflow._types import Array, PyTree

REMEDY = (
    "Move what reads it into the step, or use a part of the final carry that the states feed; to "
    "see the states, use sf.Posterior, sf.viterbi or sf.smooth."
)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for an array that has no value, because it depends on a marginalised site.

    It has a shape and a dtype. Operators and array methods return further placeholders, and
    `numpyro.deterministic` accepts one. Converting it to a Python number or boolean raises an
    error.

    A function that needs a real array gets ones. Those cannot be tracked, so the conversion calls
    `note_placeholder_use`, which forbids any later sample site. Only the model's return value,
    which inference discards, can then be wrong.

    Attributes:
        what: Describes the array, for error messages.
        sites: Names the marginalised sites that it depends on.
    """

    what: str
    sites: str
    like: jax.ShapeDtypeStruct
    note_placeholder_use: Callable[["Placeholder"], None]
    __array_priority__ = 1000

    def refuse(self, user: str) -> NoReturn:
        raise ValueError(
            f"{self.what} depends on {self.sites}, which is being summed out or integrated out, "
            f"so it has no value that {user} could use. {REMEDY}"
        )

    def __bool__(self) -> NoReturn:
        self.refuse("Python")

    __index__ = __float__ = __bool__

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        self.note_placeholder_use(self)
        return np.ones(self.like.shape, self.like.dtype)

    def __jax_array__(self) -> Array:
        return jnp.asarray(self.__array__())

    def __len__(self) -> int:
        return len(self.like)

    def __iter__(self) -> Iterator[object]:
        return iter([self.through(operator.getitem, 0)] * len(self))

    def through(self, fn: Callable[..., PyTree], *args: object, **kwargs: object) -> PyTree:
        """Return placeholders with the types of `fn(self, *args, **kwargs)`, computing nothing."""

        def on_zeros() -> PyTree:
            filled, options = jax.tree.map(
                _as_zeros, ((self, *args), kwargs), is_leaf=_is_placeholder
            )
            return fn(*filled, **options)

        return jax.tree.map(lambda like: replace(self, like=like), jax.eval_shape(on_zeros))

    def __getattr__(self, name: str) -> object:
        if name in ("shape", "ndim", "dtype", "size"):
            return getattr(self.like, name)
        if name in ("T", "mT"):
            return self.through(operator.attrgetter(name))
        if name == "at":
            return self.__jax_array__().at
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.through(
            lambda x, *rest, **options: getattr(x, name)(*rest, **options), *args, **kwargs
        )


def _forward(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return lambda self, *args: self.through(fn, *args)


def _reflected(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return _forward(lambda right, left: fn(left, right))


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor".split()
for _name in _BINARY:
    setattr(Placeholder, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
for _name in [*_BINARY, *"eq ne lt le gt ge neg abs invert getitem".split()]:
    setattr(Placeholder, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))


@dataclass(frozen=True, eq=False)
class _Identity:
    """Wraps a `Placeholder` as a pytree's auxiliary data, so that it compares by identity.

    JAX compares such data with `==`, which on a placeholder would return another placeholder.
    """

    value: Placeholder


jax.tree_util.register_pytree_node(Placeholder, lambda x: ((), _Identity(x)), lambda x, _: x.value)


def _is_placeholder(node: object) -> bool:
    return isinstance(node, Placeholder)


def _as_zeros(node: object) -> object:
    return jnp.zeros(node.like.shape, node.like.dtype) if isinstance(node, Placeholder) else node


def is_valueless(tree: PyTree) -> bool:
    """Whether `tree` contains a `Placeholder`."""
    return any(map(_is_placeholder, jax.tree.leaves(tree, is_leaf=_is_placeholder)))


class ValuedSites(OrderedDict):
    """The dict of one of inference's own traces, which leaves out sites that may have no value.

    It drops any site whose value is a placeholder. Once a placeholder has been used as an array, it
    also drops every deterministic site, and raises an error at any new sample site.
    """

    used_placeholder: Placeholder | None = None

    def __setitem__(self, name: str, site: Message) -> None:
        if self.used_placeholder is not None and site["type"] == "sample" and name not in self:
            self.used_placeholder.refuse(f"the later site '{name}'")
        is_suspect = self.used_placeholder is not None and site["type"] == "deterministic"
        if not is_suspect and not is_valueless(site["value"]):
            super().__setitem__(name, site)

    @classmethod
    def watching(cls, trace: handlers.trace) -> "ValuedSites":
        """Make `trace` store its sites in a `ValuedSites`, and return that dict."""
        if not isinstance(trace.trace, cls):
            trace.trace = cls(trace.trace)
        return trace.trace
