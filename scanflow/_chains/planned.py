"""The chains that `accelerate` plans. Each proves its method again whenever its loop is traced.

For one member, a step is a function of a *point*: a vector that holds the d coordinates of the
state before the step, and then the m values of the chain's sites. `evaluate` runs the step's graph
at a table of points, of shape `(d + m, N)` for N members.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from scanflow._chains.accelerator import Accelerator, Size
from scanflow._chains.chain import Chain, Inputs, Row
from scanflow._chains.members import Members, joined, parted
from scanflow._chains.obstacles import Obstacles
from scanflow._chains.terms import scored_sites
from scanflow._goal import Method
from scanflow._ir.graph import Var
from scanflow._ir.trees import is_complex, is_float, map_leaves
from scanflow._ir.unrolled import is_unrolling
from scanflow._loop.loop import Loop
from scanflow._predication.evaluate import Evaluation
from scanflow._sites.record import UNMASKED
from scanflow._trace.frame import Context
from scanflow._types import Array, Shape, Shaped

T = TypeVar("T")


def absent_source(chain: str, is_last: bool) -> str:
    """The name by which a `ModelInfo` knows the results that a chain leaves without a value."""
    return f"the {'final carry' if is_last else 'outputs'} of the loop of '{chain}'"


class _Squeezed(NamedTuple):
    array: Array


class PlannedChain(Chain):
    """The sites of a loop that were planned for `method`, and whose classes are among `families`.

    Attributes:
        latents: The chain's own sites, in the order of `names`.
        dependents: The other sites whose densities depend on them.
    """

    method: ClassVar[Method]
    families: ClassVar[frozenset[str]]  # the names of classes of distribution
    family_name: ClassVar[str]  # one word for those, as in "it is Gamma, not normal"
    evaluation: ClassVar[type[Evaluation]] = Evaluation

    def __init__(self, loop: Loop) -> None:
        sites = scored_sites(loop)
        self.latents = [
            x
            for x in sites
            if x.site.spec.method == self.method and x.site.spec.family in self.families
            if x.site.spec.label in loop.latent_inputs and not x.site.spec.time_rank
        ]
        super().__init__(loop, [x.site.spec.label for x in self.latents])
        own = {x.position for x in self.latents}
        self.dependents = [
            x
            for x in sites
            if x.position not in own
            if self.depends((x.term.whole, x.site.results.get(UNMASKED), x.site.fn, x.site.value))
        ]

    @classmethod
    def find(cls, context: Context, loop: Loop) -> Self | None:
        accelerator = context.find(Accelerator)
        if accelerator is None or not (chain := cls(loop)).names:
            return None
        if not loop.length:
            accelerator.refuse(context, dict.fromkeys(chain.names, "its loop has no steps"))
        # Until the proof finds its members, the chain counts as a single one.
        state = sum(leaf.old.size for leaf in chain.state)
        shocks = sum(var.size for var in chain.latent_inputs)
        accelerator.findings.sizes |= dict.fromkeys(chain.names, Size(state, shocks, 1))
        chain.prove(context, obstacles := Obstacles(chain))
        if obstacles.reasons:
            chain.refuse(accelerator, context, obstacles.reasons)
        size = Size(chain.state_size, chain.latent_size, chain.members.number)
        accelerator.findings.sizes |= dict.fromkeys(chain.names, size)
        outer = [frame.context.length or 0 for frame in context.loops_under(accelerator)]
        shape = chain.last_state_shape and (*outer, *chain.last_state_shape)
        accelerator.findings.chains[chain.names[0]] = chain.names, shape
        return chain

    def refuse(self, accelerator: Accelerator, context: Context, reasons: dict[str, str]) -> None:
        accelerator.refuse(context, reasons)

    @abstractmethod
    def prove(self, context: Context, obstacles: Obstacles) -> None:
        """Add any reason why the method would not be exact. Those here apply to every method."""
        loop = self.loop
        scaled = (x.site.spec.label for x in self.latents if x.site.scale is not None)
        obstacles.add(scaled, "it is scaled or subsampled")
        exits = loop.exits.masks, loop.outputs.code, loop.outputs.returns
        obstacles.forbid(exits, "it decides an exit")
        effects = [node.inputs for node in loop.program.effects]
        obstacles.forbid(effects, "the step prints or checks it")
        for _, site, _ in [*self.latents, *self.dependents]:
            obstacles.forbid(site.live, f"it decides whether '{site.spec.name}' is reached")
        for _, site, _ in self.dependents:
            obstacles.forbid(site.support, f"the support of '{site.spec.name}' depends on it")
            obstacles.forbid(site.value, f"'{site.spec.name}' has no data, or is computed from it")
        for leaf in self.state:
            if not is_float(leaf.old) or is_complex(leaf.old):
                obstacles.forbid(leaf.new, f"it feeds {leaf.path}, which is not a float")

    @property
    def last_state_shape(self) -> Shape | None:
        """The shape of coordinates for the last state, if the chain can offer it to later sites."""
        return None

    def absent(self, context: Context, what: str, like: Shaped, is_last: bool) -> Array:
        """NaN, since `accelerate` has made sure that no site reads it.

        It checks that in a symbolic run, a `ModelInfo`, where this returns a named input instead.
        """
        if (source := context.mode.goal.source) is not None:
            value = source(absent_source(self.names[0], is_last))
            return jnp.full(like.shape, value).astype(like.dtype)
        return jnp.full(like.shape, jnp.nan if is_float(like) else 0, like.dtype)

    @cached_property
    def members(self) -> Members:
        values = [x.site.value for x in self.dependents]
        return Members.one([leaf.old for leaf in self.state], self.latent_inputs, values)

    @property
    def state_size(self) -> int:
        """The size d of one member's state. Without a state, one coordinate is always zero."""
        return max(sum(split.size for split in self.members.leaves), 1)

    @property
    def latent_size(self) -> int:
        """The number m of values that the chain's sites give one member in one step."""
        return sum(split.size for split in self.members.latents)

    @property
    def origin(self) -> Array:
        return jnp.zeros((self.state_size + self.latent_size, self.members.number))

    def start(self, inputs: Inputs) -> Array:
        """The state before the first step, of shape `(d, N)`."""
        return self.of_state([inputs.fixed[leaf.old] for leaf in self.state])  # type: ignore[misc]

    def of_state(self, leaves: Sequence[Array]) -> Array:
        return joined(self.members.leaves, leaves, self.members.number).astype(float)

    def of_latents(self, arrays: Sequence[Array]) -> Array:
        return joined(self.members.latents, arrays, self.members.number)

    def of_dependents(self, arrays: Sequence[Array]) -> Array:
        return joined(self.members.dependents, arrays, self.members.number)

    def evaluate(self, row: Row, point: Array, tree: T) -> T:
        """`tree`, with the value that each of its `Var`s has in one step at `point`."""
        variables = [*(leaf.old for leaf in self.state), *self.latent_inputs]
        state, values = point[: self.state_size], point[self.state_size :]
        arrays = [*parted(self.members.leaves, state), *parted(self.members.latents, values)]
        known = {var: x.astype(var.dtype) for var, x in zip(variables, arrays, strict=True)}
        return self.evaluation.of(self.loop.graph, {**row, **known}, tree)

    def over_steps(
        self, inputs: Inputs, fn: Callable[..., T], *series: object, axis: int = -2
    ) -> T:
        """`fn(row, *rows of series)` at every step. Time is `axis` of the results."""
        # A last axis of size 1 is put back after the broadcast over time, and behind a barrier.
        # With that axis, XLA sums the broadcast's gradient ten times slower.

        def squeezed(x: Array) -> Array | _Squeezed:
            is_slow = x.ndim > 2 and x.shape[-1] == 1 and not is_unrolling()
            return _Squeezed(x[..., 0]) if is_slow else x

        def at_step(row: dict[Var, Array], *rest: object) -> T:
            return jax.tree.map(squeezed, fn(inputs.fixed | row, *rest))

        found = jax.vmap(at_step, axis_size=self.loop.length)(inputs.rows, *series)
        found = map_leaves(lambda x: lax.optimization_barrier(x.array)[..., None], found, _Squeezed)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, axis), found)
