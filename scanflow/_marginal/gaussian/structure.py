"""Proving what a chain of normal sites allows, from the step's graph alone."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from scanflow._ir.dependence import Affinity, Dependence, Sources
from scanflow._ir.graph import Var
from scanflow._ir.independence import Independence, Owners, agrees, along, members
from scanflow._ir.trees import is_complex, is_float, leaves_of
from scanflow._loop import Leaf, Loop
from scanflow._marginal.planned import Place
from scanflow._types import Array, PyTree, Shape

# A step costs the cube of this, and beyond it sampling the path is the cheaper.
MOST_COORDINATES = 128


class Obstacles:
    """Collects, for each site of a chain, the first reason why a method cannot apply to it."""

    def __init__(self, loop: Loop, latents: Mapping[str, Place], state: Sequence[Leaf]) -> None:
        self._loop, self._latents, self._state = loop, latents, state
        self._sources = {loop.cuts[name].value: frozenset([name]) for name in latents}
        self._updates = [(leaf.old, leaf.new) for leaf in state]
        self._facts = Dependence().settle(loop.graph, self._sources, self._updates)
        self.reasons: dict[str, str] = {}

    def read_by(self, tree: PyTree) -> Sources:
        found = Dependence().run(self._loop.graph, self._facts, leaves_of(tree, Var))
        return frozenset().union(*filter(None, found))

    def _blame(self, names: Iterable[str], reason: str) -> None:
        for name in sorted(names):
            self.reasons.setdefault(name, reason)

    def for_either_method(self, readers: Sequence[Place]) -> dict[str, str]:
        loop = self._loop
        for name, place in self._latents.items():
            if place.term.normal is None:
                self._blame([name], "it is masked, or is not normal in every branch")
            if place.site.scale is not None:
                self._blame([name], "it is scaled or subsampled")
        exits = loop.masks, loop.outputs.code, loop.outputs.returns
        self._blame(self.read_by(exits), "it decides an exit")
        effects = [node.inputs for node in loop.program.effects]
        self._blame(self.read_by(effects), "the step prints or checks it")
        for _, site, _ in [*self._latents.values(), *readers]:
            self._blame(
                self.read_by(site.live), f"it decides whether '{site.info.name}' is reached"
            )
        for _, site, _ in readers:
            name = site.info.name
            self._blame(self.read_by(site.support), f"the support of '{name}' depends on it")
            self._blame(self.read_by(site.value), f"'{name}' has no data, or is computed from it")
        for leaf in self._state:
            if not is_float(leaf.old) or is_complex(leaf.old):
                self._blame(self.read_by(leaf.new), f"it feeds {leaf.path}, which is not a float")
        return self.reasons

    def for_marginalizing(self, readers: Sequence[Place]) -> dict[str, str]:
        self.for_either_method(readers)
        normal = [x for x in [*self._latents.values(), *readers] if x.term.normal is not None]
        for _, site, term in readers:
            name, read = site.info.name, self.read_by(term.whole)
            if site.info.is_pooled:
                self._blame(read, f"it enters '{name}', of which an inner loop integrates part out")
            elif term.normal is None:
                self._blame(
                    read,
                    f"it enters the density of '{name}', which is {site.info.family}, not normal",
                )
            elif site.scale is not None:
                self._blame(read, f"it enters '{name}', which is scaled or subsampled")
        for place in normal:
            self._blame(
                self.read_by(place.form.scale), f"it enters the scale of '{place.site.info.name}'"
            )
            self._blame(
                self.read_by(place.form.counts),
                f"it decides whether '{place.site.info.name}' counts",
            )
        proof = Affinity()
        facts = proof.settle(self._loop.graph, self._sources, self._updates)
        proof.run(self._loop.graph, facts, leaves_of([place.form.loc for place in normal], Var))
        for name, node in proof.culprits.items():
            self._blame(
                [name], f"it passes through `{node.name}`{node.place}, which is not affine in it"
            )
        for _, site, term in readers:
            # It is whitened together with the site that it feeds.
            is_latent = site.info.is_latent or site.info.method is not None
            if is_latent and site.message["infer"].get("accelerate") is not False:
                self._blame(
                    self.read_by(term.whole),
                    f"it feeds '{site.info.name}', which is not integrated out",
                )
        return self.reasons


class Split(NamedTuple):
    """How an array is divided among the independent members of a chain."""

    shape: Shape
    places: np.ndarray  # (elements of a member, members): flat indices

    @classmethod
    def of(cls, owners: Owners | None, count: int) -> "Split | None":
        if (
            owners is None
            or (owners < 0).any()
            or len(set(np.bincount(owners.ravel(), minlength=count))) > 1
        ):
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
        leading, flat = (
            x.shape[:-2],
            jnp.swapaxes(x, -1, -2).reshape(*x.shape[:-2], self.places.size),
        )
        flat = flat if self._is_by_member() else flat[..., np.argsort(self.places.T.ravel())]
        return flat.reshape((*leading, *self.shape))


class Members(NamedTuple):
    number: int
    leaves: list[Split]
    latents: list[Split]
    readers: list[Split]

    @property
    def size(self) -> int:
        return max(sum(x.size for x in self.leaves), sum(x.size for x in self.latents))


def find_members(
    loop: Loop,
    latents: Mapping[str, Place],
    state: Sequence[Leaf],
    readers: Sequence[tuple[Var, bool]],
) -> Members:
    """The finest division of the chain into members that provably do not read each other.

    `readers` are the other values that read it, each with whether its last axis must stay whole.
    """
    cuts = [loop.cuts[name].value for name in latents]
    forms = [place.form for place in latents.values()]
    for candidate in _divisions(list(latents.values())):
        count, proof = int(candidate[0].max()) + 1, Independence()
        facts = proof.settle(
            loop.graph, dict(zip(cuts, candidate, strict=True)), [(x.old, x.new) for x in state]
        )
        laws = proof.run(loop.graph, facts, [v for x in forms for v in (x.loc, x.scale)])
        read = proof.run(loop.graph, facts, [var for var, _ in readers])
        is_own = all(
            agrees(loc, own) and agrees(scale, own[..., None] if form.is_joint else own)
            for own, form, loc, scale in zip(candidate, forms, laws[::2], laws[1::2], strict=True)
        )
        joint = [x for x, form in zip(candidate, forms, strict=True) if form.is_joint]
        joint += [
            x for x, (_, is_joint) in zip(read, readers, strict=True) if is_joint and x is not None
        ]
        groups: list[list] = [[facts.get(leaf.old) for leaf in state], candidate, read]
        splits = [[Split.of(owners, count) for owners in group] for group in groups]
        if is_own and all((along(x, [-1]) >= 0).all() for x in joint) and all(map(all, splits)):
            return Members(count, *splits)  # type: ignore[arg-type]
    variables = [leaf.old for leaf in state], cuts, [var for var, _ in readers]
    return Members(1, *([Split(v.shape, np.arange(v.size)[:, None]) for v in x] for x in variables))


def _divisions(latents: Sequence[Place]) -> Iterator[list[Owners]]:
    """Ways to assign the sites' coordinates to members: each alone, by batch, by plate, by row."""
    shapes = [place.form.loc.shape for place in latents]
    ends = [
        len(shape) - place.site.fn.event_dim for shape, place in zip(shapes, latents, strict=True)
    ]
    plates = frozenset.intersection(*(place.site.info.plate_dims for place in latents))
    choices: list[list[Sequence[int]]] = [
        [range(len(shape)) for shape in shapes],
        [range(end) for end in ends],
        [sorted(end + dim for dim in plates) for end in ends],
        [range(min(len(shape), 1)) for shape in shapes],
    ]
    tried = []
    for axes in choices:
        kept = [
            [size if i in own else 1 for i, size in enumerate(shape)]
            for shape, own in zip(shapes, axes, strict=True)
        ]
        counts = {math.prod(sizes) for sizes in kept}
        if len(counts) == 1 and counts != {1} and kept not in tried:
            tried.append(kept)
            yield [
                np.broadcast_to(members(tuple(x)), shape)
                for x, shape in zip(kept, shapes, strict=True)
            ]


def too_large(found: Members, latents: Mapping[str, Place]) -> dict[str, str]:
    if found.size <= MOST_COORDINATES:
        return {}
    # Members that are tied only by a site that they share come apart once that is given.
    sizes = {name: math.prod(place.form.loc.shape) for name, place in latents.items()}
    reason = (
        f"its chain has {found.size} coupled coordinates, and a state of more than "
        f"{MOST_COORDINATES} is too large to be worth it"
    )
    return {name: reason for name, size in sizes.items() if size == min(sizes.values())}
