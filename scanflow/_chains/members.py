"""Dividing a chain into *members*, such as the subjects of a plate, that do not read each other.

N members with d coordinates each cost N filters of size d, in place of one of size N * d. The
arrays of a step are rearranged into tables of shape `(coordinates, N)`, one column for each member.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from scanflow._chains.chain import Chain
from scanflow._chains.terms import ScoredSite
from scanflow._ir.graph import Var
from scanflow._ir.independence import Independence, Owners, agrees, along, members
from scanflow._types import Array, Shape


class Split(NamedTuple):
    """How an array is divided among the independent members of a chain."""

    shape: Shape
    places: np.ndarray  # (elements of a member, members): flat indices

    @classmethod
    def of(cls, owners: Owners | None, count: int) -> "Split | None":
        """The split by `owners`, or None unless each of `count` members owns an equal share."""
        if owners is None or (owners < 0).any():
            return None
        if len(set(np.bincount(owners.ravel(), minlength=count))) > 1:
            return None
        return cls(owners.shape, np.argsort(owners.ravel(), kind="stable").reshape(count, -1).T)

    @property
    def size(self) -> int:
        return len(self.places)

    def _is_by_member(self) -> bool:
        return bool((self.places.T.ravel() == np.arange(self.places.size)).all())

    def gather(self, x: Array) -> Array:
        """From `(..., *shape)` to `(..., elements, members)`."""
        leading = x.shape[: x.ndim - len(self.shape)]
        if self._is_by_member():
            return x.reshape(*leading, *self.places.T.shape).swapaxes(-1, -2)
        return x.reshape(*leading, self.places.size)[..., self.places]

    def scatter(self, x: Array) -> Array:
        """The inverse of `gather`."""
        leading = x.shape[:-2]
        flat = jnp.swapaxes(x, -1, -2).reshape(*leading, self.places.size)
        flat = flat if self._is_by_member() else flat[..., np.argsort(self.places.T.ravel())]
        return flat.reshape((*leading, *self.shape))


class Members(NamedTuple):
    """How the state, the chain's sites and the sites that depend on them are divided."""

    number: int
    leaves: list[Split]
    latents: list[Split]
    dependents: list[Split]

    @classmethod
    def one(cls, *groups: Sequence[Var]) -> "Members":
        """The whole chain as a single member."""
        return cls(1, *([Split(v.shape, np.arange(v.size)[:, None]) for v in x] for x in groups))


def joined(splits: Sequence[Split], arrays: Sequence[Array], members: int) -> Array:
    """Arrays as one table of `(..., coordinates, members)`. With none, one coordinate of zeros."""
    parts = [split.gather(jnp.asarray(x)) for split, x in zip(splits, arrays, strict=True)]
    return jnp.concatenate(parts, -2) if parts else jnp.zeros((1, members))


def parted(splits: Sequence[Split], table: Array) -> list[Array]:
    """The inverse of `joined`."""
    ends = np.cumsum([split.size for split in splits])
    return [
        x.scatter(table[..., end - x.size : end, :]) for x, end in zip(splits, ends, strict=True)
    ]


def find_members(
    chain: Chain, latents: Sequence[ScoredSite], dependents: Sequence[tuple[Var, bool]]
) -> Members:
    """The finest division of a chain of normal sites that can be proved from the graph.

    `dependents` are the other values that read it, each with whether its last axis must stay whole.
    """
    graph, forms = chain.loop.graph, [latent.form for latent in latents]
    olds, targets = [leaf.old for leaf in chain.state], [var for var, _ in dependents]
    shapes = [form.loc.shape for form in forms]
    for candidate in divisions(shapes, _member_axes(latents)):
        count, proof = int(candidate[0].max()) + 1, Independence()
        sources = dict(zip(chain.latent_inputs, candidate, strict=True))
        facts = proof.settle(graph, sources, [(x.old, x.new) for x in chain.state])
        locs = proof.run(graph, facts, [form.loc for form in forms])
        scales = proof.run(graph, facts, [form.scale for form in forms])
        read = proof.run(graph, facts, targets)
        is_own = all(
            agrees(loc, own) and agrees(scale, own[..., None] if form.is_joint else own)
            for own, form, loc, scale in zip(candidate, forms, locs, scales, strict=True)
        )
        # The coordinates of one multivariate event cannot belong to different members.
        joint = [x for x, form in zip(candidate, forms, strict=True) if form.is_joint]
        joint += [x for x, own in zip(read, dependents, strict=True) if own[1] and x is not None]
        groups: list[list] = [list(map(facts.get, olds)), candidate, read]
        splits = [[Split.of(owners, count) for owners in group] for group in groups]
        if is_own and all((along(x, [-1]) >= 0).all() for x in joint) and all(map(all, splits)):
            return Members(count, *splits)  # type: ignore[arg-type]
    return Members.one(olds, chain.latent_inputs, targets)


def _member_axes(latents: Sequence[ScoredSite]) -> list[list[Sequence[int]]]:
    """The axes that may tell members apart: all axes, the batch, the plates, or the first axis."""
    ranks = [len(x.form.loc.shape) for x in latents]
    ends = [rank - x.site.fn.event_dim for rank, x in zip(ranks, latents, strict=True)]
    plates = frozenset.intersection(*(x.site.spec.plate_dims for x in latents))
    return [
        [range(rank) for rank in ranks],
        [range(end) for end in ends],
        [sorted(end + dim for dim in plates) for end in ends],
        [range(min(rank, 1)) for rank in ranks],
    ]


def divisions(
    shapes: Sequence[Shape], choices: Iterable[Sequence[Container[int]]]
) -> Iterator[list[Owners]]:
    """The distinct ways to divide arrays of these shapes among members, other than into one.

    Each of `choices` names, for every array, the axes along which its members lie.
    """
    tried = []
    for axes in choices:
        kept = [
            tuple(size if i in own else 1 for i, size in enumerate(shape))
            for shape, own in zip(shapes, axes, strict=True)
        ]
        counts = set(map(math.prod, kept))
        if len(counts) == 1 and counts != {1} and kept not in tried:
            tried.append(kept)
            yield [np.broadcast_to(members(x), y) for x, y in zip(kept, shapes, strict=True)]
