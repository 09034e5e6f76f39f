"""The model's potential energy as a black box, with its derivatives and the labels of its inputs.

The energy is a sum of *terms*: the prior of each site that is to be whitened, and last the rest. A
*point* is one flat vector of all the continuous latents, unconstrained.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from scanflow._accelerate import accelerated
from scanflow._accelerate.layout import Layout
from scanflow._chains.accelerator import Acceleration, coordinates_shape
from scanflow._compat.jax_internals import QUICK_TO_COMPILE
from scanflow._ir.staged import Staged
from scanflow._ir.trees import extend_to
from scanflow._trace import density
from scanflow._trace.centre import trace_at_centre, unconstrained
from scanflow._trace.model_info import Model, ModelInfo, SiteInfo
from scanflow._types import Array

MOST_FOLLOWED = 48  # coordinates of parameters; each adds a little to the cost of every gradient
MOST_PARTS = 4  # an event of up to this size has a stage for each element


class Unreached(Exception):
    """The sites in `args` did not take their values from their coordinates."""


class Part(NamedTuple):
    """The coordinates of one stage. Those of the same step belong to different *members*."""

    term: int
    indices: np.ndarray  # in a point
    times: np.ndarray
    members: np.ndarray  # numbered from 0


class Energy:
    """The potential of `model` under a plan in which the sites `names` are packed.

    Attributes:
        parameters: The sites that the map follows. They have the first `followed` coordinates.
        slices: Where each of `names` lies in a point.
        total: The weights of the terms that give the whole energy.
    """

    def __init__(
        self, model: Model, plan: Acceleration, info: ModelInfo, names: Sequence[str]
    ) -> None:
        """`info` describes the model without its marginalised sites."""
        self.names, self._packed = names, [x + accelerated.SUFFIXES["pack"] for x in names]
        shapes = {
            name: site.unconstrained_shape
            for name, site in info.latents.items()
            if site.unconstrained_shape is not None and name not in names
        }
        outer = {name for name in shapes if not info.sites[name].axes}
        shapes |= {x: coordinates_shape(plan, n) for x, n in zip(self._packed, names, strict=True)}
        self.layout = layout = Layout(shapes, outer, MOST_FOLLOWED)
        self.size, self.followed = layout.size, layout.dense
        slices = layout.slices
        self.parameters = [n for n in slices if n in outer and slices[n].stop <= layout.dense]
        self.slices = {n: slices[x] for x, n in zip(self._packed, names, strict=True)}
        self.parts = [
            part
            for term, name in enumerate(names)
            for part in _parts(term, info.sites[name], plan.live[name], self.slices[name].start)
        ]
        self._written, self._live = model, plan.live
        self.total = np.ones(len(names) + 1)
        self._model = density.with_discrete_held(partial(accelerated.run, model, plan), False)
        self.is_summed = any(site.choices is not None for site in info.latents.values())
        self._plate_rank = info.plate_rank if self.is_summed else None
        self.dtype = np.dtype(jnp.result_type(float))
        point = np.zeros(self.size, self.dtype)
        staged = Staged(self._derivatives, point, point, self.total.astype(self.dtype))
        self._program = staged.compiled(QUICK_TO_COMPILE)
        self.gradient(point, self.total)  # JAX reports some missing derivatives only on compiling

    def centre(self) -> np.ndarray:
        """The point with each latent at a typical value of its prior."""

        def values() -> dict[str, Array]:
            trace = trace_at_centre(handlers.seed(self._written, 0), {}, {})
            names = [*self.names, *self.parameters]
            return {name: unconstrained(trace[name]) for name in names if name in trace}

        found = Staged(values).compiled(QUICK_TO_COMPILE)()
        for name, packed in zip(self.names, self._packed, strict=True):
            found[packed] = found[name][self._live[name]].reshape(self.layout.shapes[packed])
        return self.layout.join(found, 0)

    def _derivatives(self, point: Array, tangent: Array, weights: Array) -> Array:
        def energy(point: Array) -> Array:
            values = self.layout.split(point)
            whole, _, trace = density.potential(self._model, values, self._plate_rank)
            densities = [trace[name]["fn"].density for name in self._packed]
            if unreached := [n for n, x in zip(self.names, densities, strict=True) if x is None]:
                raise Unreached(*unreached)
            priors = -jnp.stack(densities)
            return weights[-1] * whole + ((weights[:-1] - weights[-1]) * priors).sum()

        (value, slope), (_, product) = jax.jvp(jax.value_and_grad(energy), (point,), (tangent,))
        return jnp.concatenate([value[None], slope, product])

    def _run(self, *arrays: np.ndarray) -> np.ndarray:
        return self._program(*(x.astype(self.dtype) for x in arrays)).astype(float)

    def only(self, term: int) -> np.ndarray:
        """The weights that give one term."""
        return np.eye(len(self.total))[term]

    def gradient(self, point: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted energy and its gradient. The energy is infinite unless both are finite."""
        found = self._run(point, np.zeros_like(point), weights)[: 1 + self.size]
        return (found[0] if np.isfinite(found).all() else np.inf), found[1:]

    def products(self, point: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The Hessian times each column, with zeros where it has no finite value."""
        found = np.zeros(columns.shape)
        for i, column in enumerate(columns.T):
            found[:, i] = self._run(point, column, weights)[1 + self.size :]
        return np.where(np.isfinite(found), found, 0)


def _parts(term: int, site: SiteInfo, live: np.ndarray, start: int) -> list[Part]:
    """Divide a site into parts. Its loops' axes are time, and all other axes index members."""
    shape = site.unconstrained_shape or ()
    is_live = np.broadcast_to(extend_to(live, len(shape)), shape)
    is_time = [i < len(site.axes) and not site.axes[i].is_map for i in range(len(shape))]

    def numbered(axes: Sequence[bool]) -> np.ndarray:
        sizes = [size if is_kept else 1 for size, is_kept in zip(shape, axes, strict=True)]
        return np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), shape)[is_live]

    times, members = numbered(is_time), numbered([not x for x in is_time])
    event = math.prod(shape[live.ndim :])
    count = event if event <= MOST_PARTS else 1
    indices = start + np.arange(len(times))
    return [
        Part(term, indices[i::count], times[i::count], members[i::count] // count)
        for i in range(count)
    ]
