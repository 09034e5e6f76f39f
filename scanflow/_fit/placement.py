"""Compiling a function of one chain, and running it for all chains on the hardware at hand.

    sharded data       the chains take turns, each on all the data's devices
    several devices    one program, with an equal share of the chains on each device
    one accelerator    one program, vectorised over the chains
    one CPU device     one program, which a thread for each chain calls

Compiling and running both happen in worker threads. The caller's thread only waits for them, so
Ctrl-C reaches it at once.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from scanflow._ir.staged import Staged
from scanflow._tuning import tuning
from scanflow._types import Array, PyTree
from scanflow._workers import Workers


class Placement:
    """Where the chains of one fit run, and the data on those devices."""

    def __init__(self, staged: Staged, chains: int, workers: Workers) -> None:
        self._staged, self.chains, self._workers = staged, chains, workers
        placed = [x.sharding for x in staged.arguments if isinstance(x, jax.Array) and x.committed]
        spread = [x for x in placed if len(x.device_set) > 1]
        data_mesh = spread[0].mesh if spread else jax.sharding.get_mesh()  # type: ignore[attr-defined]
        self._home: Any  # where the arguments that are not sharded go
        self._takes_turns, self._mesh = not data_mesh.empty, None  # the mesh is over chains
        if self._takes_turns:
            self._home = jax.NamedSharding(data_mesh, jax.P())
            shardings = [getattr(x, "sharding", None) for x in staged.arguments]
            targets = [x if x in spread else self._home for x in shardings]
        else:
            devices = list(placed[0].device_set) if placed else _default_devices()
            count = max(n for n in range(1, len(devices) + 1) if chains % n == 0)
            self._home = jax.device_put(np.zeros(()), devices[0]).sharding
            if count > 1:
                self._mesh = jax.sharding.Mesh(devices[:count], "chain")
                self._home = jax.NamedSharding(self._mesh, jax.P())
            targets = [self._home] * len(staged.arguments)
        self._arguments = jax.device_put(staged.arguments, targets)
        self._is_vectorised = tuning().prefers_depth and not self._takes_turns
        self._is_one_call = self._is_vectorised or self._mesh is not None

    def compile(
        self, use: Hashable, one: Callable[..., PyTree], examples: tuple, options: dict
    ) -> Callable[..., Any]:
        """Compile `one(target, *arguments)`, where `target` is the staged function.

        The result takes arguments like `examples`, and both they and its results have a leading
        axis of chains. It returns NumPy arrays.
        """

        def run(arguments: list[Array], *args: PyTree) -> PyTree:
            each = partial(one, self._staged.bind(arguments))
            if not self._is_one_call:
                return each(*args)
            return (
                jax.vmap(each)(*args) if self._is_vectorised else lax.map(lambda x: each(*x), args)
            )

        # The arguments of one call, which lack the axis of chains if each chain has its own.
        called = examples if self._is_one_call else jax.tree.map(lambda x: x[0], examples)

        def compile_() -> Any:
            whole, rows = run, jax.P("chain")
            if self._mesh is not None:
                specs = jax.P(), *[rows] * len(examples)
                whole = jax.shard_map(
                    run, mesh=self._mesh, in_specs=specs, out_specs=rows, check_vma=False
                )
            where = self._home if self._mesh is None else jax.NamedSharding(self._mesh, rows)
            kinds = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), called
            )
            with jax.set_mesh(self._home.mesh) if self._takes_turns else nullcontext():
                lowered = jax.jit(whole, out_shardings=where).lower(self._arguments, *kinds)
            return self._workers.call(lowered.compile, options)

        shapes = tuple(x.shape for x in jax.tree.leaves(called))
        shardings = tuple(x.sharding for x in self._arguments)
        key = use, shapes, self._home, shardings, self._is_vectorised
        return partial(self._call, self._staged.kept(key, compile_))

    def _call(self, program: Callable, *args: PyTree) -> PyTree:
        def run(*args: PyTree) -> PyTree:
            return jax.device_get(program(self._arguments, *args))

        if self._is_one_call:
            return self._workers.call(run, *args)
        each = [jax.tree.map(lambda x, i=i: x[i], args) for i in range(self.chains)]
        # Programs that communicate between devices could deadlock if they ran at once.
        rounds = [[x] for x in each] if self._takes_turns else [each]
        results = [x for own in rounds for x in self._workers.map(run, own)]
        return jax.tree.map(lambda *rows: np.stack(rows), *results)


def _default_devices() -> list[Any]:
    """The device that `jax.default_device` names, or else all those of this process."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
