"""A primitive that computes nothing, and tells an analysis of a whole model what a value is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from scanflow._compat import jax_internals
from scanflow._ir.graph import Node
from scanflow._types import Array

# What decides an exit or a branch; a site's own value; and the limits of a primitive's work.
Role = Literal["exit", "branch", "site", "begin", "end"]


def mark(value: ArrayLike, role: Role) -> Array:
    return _mark_p.bind(jnp.asarray(value), role=role)


@contextmanager
def bracketed() -> Iterator[None]:
    """Mark where the operations of a `with` block begin and end."""
    mark(np.zeros(()), "begin")
    yield
    mark(np.zeros(()), "end")


def role_of(node: Node) -> Role | None:
    return node.eqn.params["role"] if node.name == _mark_p.name else None


_mark_p: jax_internals.Primitive = jax_internals.define_primitive(
    "scanflow_mark",
    lambda value, role: value,
    lambda args, axes, role: (_mark_p.bind(*args, role=role), axes[0]),
    lambda primals, tangents, role: (_mark_p.bind(*primals, role=role), tangents[0]),
)
