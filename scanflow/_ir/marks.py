"""An identity primitive that labels values, so that an analysis of a whole model can find them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from scanflow._compat import jax_internals
from scanflow._ir.graph import Graph, Node
from scanflow._ir.traits import Trait
from scanflow._types import Array

# A mark labels the predicate of an exit or a branch, a site's value or gaps, the data that a site
# returns, or the beginning or end of a `bracketed` block.
Role = Literal["exit", "branch", "site", "data", "begin", "end"]


def mark(value: ArrayLike, role: Role) -> Array:
    return _mark_p.bind(jnp.asarray(value), role=role)


@contextmanager
def bracketed() -> Iterator[None]:
    """Mark where the operations of a `with` block begin and end."""
    mark(np.zeros(()), "begin")
    yield
    mark(np.zeros(()), "end")


def summaries(graph: Graph) -> set[Node]:
    """The reductions that lie outside every `bracketed` block, such as the mean of the data."""
    found, is_inside = set(), False
    for node in graph.nodes:
        is_inside = role_of(node) == "begin" or (is_inside and role_of(node) != "end")
        if node.has(Trait.REDUCES) and not is_inside:
            found.add(node)
    return found


def role_of(node: Node) -> Role | None:
    return node.eqn.params["role"] if node.name == _mark_p.name else None


_mark_p: jax_internals.Primitive = jax_internals.define_primitive(
    "scanflow_mark",
    lambda value, role: value,
    lambda args, axes, role: (_mark_p.bind(*args, role=role), axes[0]),
    lambda primals, tangents, role: (_mark_p.bind(*primals, role=role), tangents[0]),
)
