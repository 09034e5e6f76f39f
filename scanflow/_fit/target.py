"""The density that the sampler explores, as a function of one flat vector of coordinates."""

from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from scanflow._accelerate.accelerated import SUFFIXES
from scanflow._accelerate.layout import Layout
from scanflow._chains.accelerator import Acceleration, coordinates_shape
from scanflow._ir.staged import Staged
from scanflow._posterior.per_draw import seeded_if_needed
from scanflow._trace import density
from scanflow._trace.flags import Flags
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._types import Array

MOST_DENSE = 128  # coordinates whose correlations the metric follows


class Target:
    """A model's potential energy, traced once.

    Attributes:
        info: The model's sites, with each latent under its own name.
        methods: How each accelerated site is treated.
        packed: The live entries of each packed site.
        anchor: The unconstrained parameters around which an eigenbasis was found.
        resolution: The energy beyond which rounding hides whether a step was accurate.
    """

    def __init__(self, model: Model, info: ModelInfo, plan: Acceleration | None) -> None:
        """`plan` is the model's acceleration, if any. It gives the shapes without another trace."""
        self.seeded, self.info = partial(seeded_if_needed, model, 0), info
        if plan is None or info.accelerated_models > 1:  # a wrapper may rename the sites
            plan = Acceleration()
            info = ModelInfo(model) if info.accelerated_models else info
        shapes = {
            n: x.unconstrained_shape or () for n, x in info.latents.items() if x.choices is None
        }
        for name, method in plan.methods.items():
            if method in SUFFIXES:
                shapes.pop(name, None)  # `info` lacks a site that is filtered after the fit
                shapes[name + SUFFIXES[method]] = coordinates_shape(plan, name)
        self.methods = plan.methods
        self.packed = {n: plan.live[n] for n, x in plan.methods.items() if x == "pack"}
        outer = {name for name, x in self.info.latents.items() if not x.axes}
        outer |= {name + SUFFIXES["pack"] for name in outer & self.packed.keys()}
        self.anchor = plan.eigenbasis.parameters
        self.layout = Layout(shapes, outer, MOST_DENSE)
        self.dtype = np.dtype(jnp.result_type(float))
        self.resolution = 0.1 / np.finfo(self.dtype).eps
        self.is_summed = any(x.choices is not None for x in info.latents.values())

    @cached_property
    def staged(self) -> Staged:
        """Maps a position to `((energy, (values of the latents, flags)), gradient)`.

        A program that reads only some of these computes only those.
        """
        example = np.zeros(self.layout.size, self.dtype)
        return Staged(jax.value_and_grad(self._energy, has_aux=True), example)

    def _energy(self, position: Array) -> tuple[Array, tuple[dict[str, Array], Flags]]:
        with numpyro.validation_enabled():  # data outside their support then have no density
            total, run, trace = density.potential(
                self.seeded,
                self.layout.split(position),
                self.info.plate_rank if self.is_summed else None,
            )
        values = {
            name: jnp.broadcast_to(trace[name]["value"], site.shape)
            for name, site in self.info.latents.items()
            if site.choices is None
        }
        idle = (position[self.layout.used :] ** 2).sum() / 2
        return (total + idle).astype(self.dtype), (values, Flags.of(run))
