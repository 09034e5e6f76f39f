"""The unconstrained coordinates of a model's sites, as one flat vector."""

import itertools
import math
from collections.abc import Container, Mapping

import numpy as np

from scanflow._types import Shape, Tensor


class Layout:
    """Where each site's unconstrained coordinates lie in the flat vector.

    Attributes:
        outer: How many coordinates, at the front, belong to sites outside loops.
        dense: How many of those belong to the smallest sites, up to `most`.
    """

    def __init__(self, shapes: Mapping[str, Shape], outer: Container[str], most: int) -> None:
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        order = sorted(shapes, key=lambda name: (name not in outer, sizes[name]))
        ends = list(itertools.accumulate(sizes[name] for name in order))
        self.shapes: dict[str, Shape] = {name: shapes[name] for name in order}
        self.slices = {n: slice(end - sizes[n], end) for n, end in zip(order, ends, strict=True)}
        # If every latent is summed or integrated out, the sampler gets one idle coordinate.
        self.used = sum(sizes.values())
        self.size = max(self.used, 1)
        stops = [0, *(x.stop for name, x in self.slices.items() if name in outer)]
        self.outer, self.dense = stops[-1], max(x for x in stops if x <= most)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: flat[x].reshape(self.shapes[name]) for name, x in self.slices.items()}

    def join(self, parts: Mapping[str, np.ndarray], default: float) -> np.ndarray:
        flat = np.full(self.size, default, float)
        for name in parts.keys() & self.slices:
            flat[self.slices[name]] = np.broadcast_to(parts[name], self.shapes[name]).ravel()
        return flat
