"""Reading the coefficients of a chain of normal sites off the step's graph, by differentiation.

The user's step is a function of the point (state, values of the sites). Each site's value is its
mean plus its scale times a shock, and the mean may read the state and other sites of the step.
`linearise` differentiates all of that, and substitutes until everything is an affine row over
(shocks, state, 1), as `system` defines them. That is exact for an affine step, and otherwise is the
tangent at a point, with each scale held at its value there.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._chains.chain import Row, quoted
from scanflow._chains.gaussian.system import identity, product, shifted
from scanflow._chains.members import Members, find_members, joined, parted
from scanflow._chains.obstacles import Obstacles
from scanflow._chains.planned import PlannedChain
from scanflow._ir.graph import Node, Var, ancestry
from scanflow._ir.trees import is_explicitly_sharded
from scanflow._ir.unrolled import unrolled
from scanflow._predication.evaluate import Bind, Evaluation
from scanflow._sites.layers import with_event_axes
from scanflow._sites.normal import NormalForm
from scanflow._trace.frame import Context
from scanflow._tuning import tuning
from scanflow._types import Array, Mask

T = TypeVar("T")


def without_dead(form: NormalForm) -> NormalForm:
    """`form` with a unit scale wherever it is not scored."""
    if not form.is_joint:
        return form._replace(scale=jnp.where(form.is_scored, form.scale, 1))
    is_live = with_event_axes(form.is_scored.any(-1), 2)
    return form._replace(scale=jnp.where(is_live, form.scale, jnp.eye(form.loc.shape[-1])))


def scaled(form: NormalForm, noise: Array) -> Array:
    return (form.scale * noise[..., None, :]).sum(-1) if form.is_joint else form.scale * noise


def with_slopes(
    fn: Callable[[Array], T], point: Array, columns: Iterable[int] | None = None
) -> tuple[T, T]:
    """`fn(point)`, and along axis 1 its derivatives by some coordinates of `point`, or by all.

    The members do not read each other, so one tangent can move a coordinate of all of them.
    """
    directions = np.eye(len(point), dtype=point.dtype)
    directions = directions if columns is None else directions[list(columns)]
    directions = np.broadcast_to(directions[..., None], (len(directions), *point.shape))
    return jax.vmap(lambda x: jax.jvp(fn, (point,), (x,)), out_axes=(None, 1))(directions)


class _FlatRoots(Evaluation):
    """Evaluates a step with the derivative of a root at zero taken as 0, and not as infinite.

    Such a root is the scale of a step whose time interval is zero. The variance is then at its
    minimum, so a density that reads only the variance has a derivative of zero.
    """

    def apply(self, bind: Bind, node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
        if node.name not in ("sqrt", "pow"):
            return bind(node, inputs)
        base, *exponent = inputs
        is_zero = (base == 0) & ((0 < exponent[0]) & (exponent[0] < 1) if exponent else True)
        (root,) = bind(node, [jnp.where(is_zero, 1, base), *exponent])
        return [jnp.where(is_zero, 0, root)]


class Linear(NamedTuple):
    """One step as affine rows, each of shape `(rows, m + d + 1, N)`."""

    point: Array  # the state and then the sites' values
    transition: Array
    signals: Array  # the means of the dependents, if they were asked for


class NormalChain(PlannedChain):
    """A chain of normal sites. It is the base class for both integrating out and whitening."""

    families, family_name = frozenset({"Normal", "MultivariateNormal"}), "normal"
    evaluation = _FlatRoots

    @abstractmethod
    def read_values(self) -> list[tuple[Var, bool]]:
        """The value through which each dependent reads the chain, and whether it is one event."""

    @cached_property
    def members(self) -> Members:
        return find_members(self, self.latents, self.read_values())

    def prove(self, context: Context, obstacles: Obstacles) -> None:
        if any(is_explicitly_sharded(var.aval) for var in self.dependent):
            raise ValueError(
                f"site '{self.names[0]}' cannot be accelerated in a plate that is sharded on an "
                "explicit mesh axis. Write the model for one subject and use sf.map, or make the "
                "mesh with axis_types=(jax.sharding.AxisType.Auto,)."
            )
        others = (x.site.spec.label for x in self.latents if x.term.normal is None)
        obstacles.add(others, "it is masked, or is not normal in every branch")
        super().prove(context, obstacles)

    @property
    def forms(self) -> list[NormalForm]:
        return [x.form for x in self.latents]

    @property
    def parameters(self) -> list[Var]:
        return [var for form in self.forms for var in (form.loc, form.scale)]

    @property
    def rounds(self) -> int:
        """How many rounds of substitution resolve the sites that read each other in one step."""
        read = ancestry(self.parameters)[1]
        return 1 if set(self.latent_inputs).isdisjoint(read) else len(self.names)

    def is_scored(self, forms: Sequence[NormalForm]) -> Mask:
        return self.of_latents([form.is_scored for form in forms])

    def linearise(self, row: Row, point: Array, observed: Sequence[NormalForm] = ()) -> Linear:
        """The step around `point`, with the means of the `observed` dependents."""
        d, m, members = self.state_size, self.latent_size, self.members
        wanted = [x.new for x in self.state], [x.loc for x in self.forms], [x.loc for x in observed]

        def step(point: Array) -> tuple[Array, Array, Array]:
            news, means, signals = self.evaluate(row, point, wanted)
            table = joined(members.dependents if observed else [], signals, members.number)
            return self.of_state(news), self.of_latents(means), table

        (new, mean, signal), (of_new, of_mean, of_signal) = with_slopes(step, point)
        forms = [without_dead(form) for form in self.evaluate(row, point, self.forms)]

        def noise_of(shocks: Array) -> Array:
            return self.of_latents(list(map(scaled, forms, parted(members.latents, shocks))))

        def only_where(mask: Mask, value: Array, slopes: Array) -> tuple[Array, Array]:
            """Zero a dead site's coefficients, which may be NaN, before they enter a product."""
            return jnp.where(mask, value, 0), jnp.where(mask[:, None], slopes, 0)

        def composed(value: Array, slopes: Array, rows: Array) -> Array:
            """The tangent of a function at `point`, for the point that `rows` give."""
            return shifted(product(slopes, shifted(rows, -point)), value)

        is_scored = self.is_scored(forms)
        mean, of_mean = only_where(is_scored, mean, of_mean)
        _, scales = only_where(is_scored, *with_slopes(noise_of, jnp.zeros((m, members.number))))
        noise = jnp.pad(scales, [(0, 0), (0, d + 1), (0, 0)])
        # The sites' values start as constants, and each round settles at least one more site.
        state = identity(d, m + d + 1, of_mean, m)
        rows = jnp.concatenate([state, shifted(jnp.zeros_like(noise), point[d:])])
        for _ in range(self.rounds):
            rows = jnp.concatenate([state, composed(mean, of_mean, rows) + noise])
        if observed:
            masks = self.evaluate(row, point, [form.is_scored for form in observed])
            signal, of_signal = only_where(self.of_dependents(masks), signal, of_signal)
        return Linear(rows, composed(new, of_new, rows), composed(signal, of_signal, rows))

    def unrolled_if_small(self, context: Context, fn: Callable[[], T]) -> T:
        """`fn()`, with its matrices unrolled if they are small, and steps and members are many."""
        columns, count = self.state_size + self.latent_size + 1, self.members.number
        if tuning().prefers_depth:
            reason = "that pays only on a CPU"
        elif columns > tuning().most_unrolled_columns:
            reason = f"they have more than {tuning().most_unrolled_columns} columns"
        elif self.loop.length <= columns + 1 or 1 < count <= columns:
            reason = "there are too few steps or members"
        else:
            return unrolled(fn, columns)
        context.log.declined[f"unroll the matrices of {quoted(self.names)}"] = reason
        return fn()
