"""A step as a function of a chain's state and sites, and its coefficients, by differentiation."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._ir.graph import Node, Var, ancestry
from scanflow._ir.trees import Template, is_explicitly_sharded
from scanflow._ir.unrolled import unrolled
from scanflow._marginal.accelerator import current_accelerator
from scanflow._marginal.chain import Inputs, LongTable
from scanflow._marginal.gaussian import algebra
from scanflow._marginal.gaussian.structure import (
    Members,
    Obstacles,
    Split,
    find_members,
    too_large,
)
from scanflow._marginal.planned import Place, PlannedChain
from scanflow._predication.evaluate import Bind, Evaluation
from scanflow._sites.layers import with_event_axes
from scanflow._sites.normal import NormalForm
from scanflow._tracing.frame import Context
from scanflow._tuning import tuning
from scanflow._types import Array, Mask, Shape, Tensor

T = TypeVar("T")
Row = Mapping[Var, Tensor]


def joined(splits: Sequence[Split], arrays: Sequence[Array], members: int) -> Array:
    """Arrays as one table of `(..., coordinates, members)`. With none, one coordinate of zeros."""
    parts = [split.gather(jnp.asarray(x)) for split, x in zip(splits, arrays, strict=True)]
    return jnp.concatenate(parts, -2) if parts else jnp.zeros((1, members))


def parted(splits: Sequence[Split], table: Array) -> list[Array]:
    ends = np.cumsum([split.size for split in splits])
    return [
        x.scatter(table[..., end - x.size : end, :]) for x, end in zip(splits, ends, strict=True)
    ]


def without_dead(form: NormalForm) -> NormalForm:
    """A form that is standard normal wherever it does not count."""
    if not form.is_joint:
        return form._replace(scale=jnp.where(form.counts, form.scale, 1))
    is_live = with_event_axes(form.counts.any(-1), 2)
    return form._replace(scale=jnp.where(is_live, form.scale, jnp.eye(form.loc.shape[-1])))


def scaled(form: NormalForm, noise: Array) -> Array:
    return (form.scale * noise[..., None, :]).sum(-1) if form.is_joint else form.scale * noise


class _FlatRoots(Evaluation):
    """A root of zero has no derivative here, where JAX would give it an infinite one.

    Such a root is the scale of a step that takes no time. Its variance is then at its least, so
    the derivative of a density that reads only the variance is zero.
    """

    def apply(self, bind: Bind, node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
        if node.name not in ("sqrt", "pow"):
            return bind(node, inputs)
        base, *exponent = inputs
        is_zero = (base == 0) & ((0 < exponent[0]) & (exponent[0] < 1) if exponent else True)
        (root,) = bind(node, [jnp.where(is_zero, 1, base), *exponent])
        return [jnp.where(is_zero, 0, root)]


class Linear(NamedTuple):
    """One step. Each is affine rows over `(shocks, state, 1)`, with the members last."""

    inputs: Array  # the state and then the sites' values
    transition: Array
    signals: Array  # of whatever else was asked for


class NormalChain(PlannedChain):
    """What integrating out and whitening share."""

    families, law = frozenset({"Normal", "MultivariateNormal"}), "normal"
    members: Members

    def prove(self) -> dict[str, str]:
        if any(is_explicitly_sharded(var.aval) for var in self.dependent):
            raise ValueError(
                f"site '{self.names[0]}' cannot be accelerated in a plate that is sharded on an "
                "explicit mesh axis. Write the model for one subject and use sf.map, or make the "
                "mesh with axis_types=(jax.sharding.AxisType.Auto,)."
            )
        if reasons := self.obstacles(Obstacles(self.loop, self.latents, self.state)):
            return reasons
        self.members = find_members(self.loop, self.latents, self.state, self.read_values())
        return too_large(self.members, self.latents)

    @classmethod
    def in_table(cls, context: Context, table: LongTable) -> Self | None:
        accelerator = current_accelerator()
        assert accelerator is not None
        chain = cls(context, table.loop, accelerator)
        chain.members = find_members(table.loop, chain.latents, chain.state, chain.read_values())
        return chain

    @abstractmethod
    def obstacles(self, obstacles: Obstacles) -> dict[str, str]: ...

    @abstractmethod
    def read_values(self) -> list[tuple[Var, bool]]:
        """The values through which other sites read the chain, and whether each is one event."""

    @property
    def state_shape(self) -> Shape:
        return self.state_size, self.members.number

    @property
    def laws(self) -> list[Var]:
        return [var for x in self.latents.values() for var in (x.form.loc, x.form.scale)]

    @property
    def state_size(self) -> int:
        return max(sum(split.size for split in self.members.leaves), 1)

    @property
    def shock_size(self) -> int:
        return sum(split.size for split in self.members.latents)

    @property
    def origin(self) -> Array:
        """The point at which the state and the sites' values are all zero."""
        return jnp.zeros((self.state_size + self.shock_size, self.members.number))

    @property
    def cuts(self) -> list[Var]:
        return [self.loop.cuts[name].value for name in self.names]

    @property
    def rounds(self) -> int:
        """How often to substitute the sites into each other's laws, until none is left to do."""
        return 1 if set(self.cuts).isdisjoint(ancestry(self.laws)[1]) else len(self.names)

    def start(self, inputs: Inputs) -> Array:
        return self.of_state([inputs.fixed[leaf.old] for leaf in self.state])  # type: ignore[misc]

    def of_state(self, leaves: Sequence[Array]) -> Array:
        return joined(self.members.leaves, leaves, self.members.number).astype(float)

    def of_latents(self, arrays: Sequence[Array]) -> Array:
        return joined(self.members.latents, arrays, self.members.number)

    def evaluate(self, row: Row, point: Array, tree: T) -> T:
        """`tree` at one step, where `point` holds the state and then the sites' values."""
        variables = [*(leaf.old for leaf in self.state), *self.cuts]
        state, values = point[: self.state_size], point[self.state_size :]
        arrays = [*parted(self.members.leaves, state), *parted(self.members.latents, values)]
        known = {var: x.astype(var.dtype) for var, x in zip(variables, arrays, strict=True)}
        template, targets = Template.split(tree, Var)
        return template.fill(
            _FlatRoots(self.loop.graph, {**row, **known}, targets, in_loop=True)(targets)
        )

    def counts(self, forms: Sequence[NormalForm]) -> Mask:
        return self.of_latents([form.counts for form in forms])

    def slopes(
        self, fn: Callable[[Array], T], point: Array, columns: Iterable[int] | None = None
    ) -> tuple[T, T]:
        """`fn(point)`, and its derivatives along axis 1. One direction moves all members."""
        directions = np.eye(len(point), dtype=point.dtype)[
            slice(None) if columns is None else list(columns)
        ]
        directions = np.broadcast_to(directions[..., None], (len(directions), *point.shape))
        return jax.vmap(lambda x: jax.jvp(fn, (point,), (x,)), out_axes=(None, 1))(directions)

    def linearise(self, row: Row, point: Array, signals: Sequence[Var] = ()) -> Linear:
        """The step around `point`. For an affine step, any point gives the same."""
        d, m, members = self.state_size, self.shock_size, self.members
        forms = [place.form for place in self.latents.values()]
        wanted = [leaf.new for leaf in self.state], [form.loc for form in forms], list(signals)

        def step(point: Array) -> tuple[Array, Array, Array]:
            news, means, read = self.evaluate(row, point, wanted)
            splits = members.readers if read else []
            return self.of_state(news), self.of_latents(means), joined(splits, read, members.number)  # type: ignore[arg-type]

        values, slopes = self.slopes(step, point)
        live = [without_dead(form) for form in self.evaluate(row, point, forms)]
        counts = self.counts(live)

        def spread(shocks: Array) -> Array:
            pairs = zip(live, parted(members.latents, shocks), strict=True)
            return self.of_latents([scaled(form, x) for form, x in pairs])

        _, scales = self.slopes(spread, jnp.zeros((m, members.number)))
        # A dead site's coefficients may be NaN, so they go before they meet any other number.
        means, laws = jnp.where(counts, values[1], 0), jnp.where(counts[:, None], slopes[1], 0)
        state = algebra.identity(d, m + d + 1, laws, m)

        def through(value: Array, slope: Array, inputs: Array) -> Array:
            return algebra.shifted(algebra.product(slope, algebra.shifted(inputs, -point)), value)

        noise = jnp.pad(jnp.where(counts[:, None], scales, 0), [(0, 0), (0, d + 1), (0, 0)])
        inputs = jnp.concatenate([state, algebra.shifted(jnp.zeros_like(noise), point[d:])])
        for _ in range(self.rounds):
            inputs = jnp.concatenate([state, through(means, laws, inputs) + noise])
        read, read_slopes = values[2], slopes[2]
        if signals:
            masks = self.evaluate(row, point, [place.form.counts for place in self.readers])
            there = joined(members.readers, masks, members.number)
            read, read_slopes = jnp.where(there, read, 0), jnp.where(there[:, None], read_slopes, 0)
        return Linear(
            inputs, through(values[0], slopes[0], inputs), through(read, read_slopes, inputs)
        )

    def written_out(self, fn: Callable[[], T]) -> T:
        """`fn()`, with its matrices unrolled if they are small, and steps and members are many."""
        columns, count = self.state_size + self.shock_size + 1, self.members.number
        is_worth_it = columns <= tuning().most_written_out and not tuning().prefers_depth
        is_long = self.loop.length > columns + 1 and (count == 1 or count > columns)
        return unrolled(fn, columns) if is_worth_it and is_long else fn()

    def over_steps(
        self, inputs: Inputs, fn: Callable[..., T], *series: object, axis: int = -2
    ) -> T:
        """`fn(row, *rows of series)` at every step. Time is `axis` of the results."""
        variables = list(inputs.rows)

        def at_step(row: list[Array], *rest: object) -> T:
            return fn({**inputs.fixed, **dict(zip(variables, row, strict=True))}, *rest)

        mapped = jax.vmap(at_step, out_axes=axis, axis_size=self.loop.length)
        return mapped(list(inputs.rows.values()), *series)


def per_entry(place: Place, coordinates: Array) -> Array:
    """Terms for each coordinate of a site, summed over its event."""
    return coordinates.sum(range(coordinates.ndim - place.site.fn.event_dim, coordinates.ndim))
