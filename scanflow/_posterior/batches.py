"""Working through the draws in batches of bounded memory."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import lax

from scanflow._posterior.runs import Draw, Result
from scanflow._tuning import tuning
from scanflow._types import Key


def over_draws(
    one: Callable[[Key, Draw], Result], key: Key, draws: Mapping[str, np.ndarray], count: int
) -> dict[str, np.ma.MaskedArray]:
    """Masked arrays with the draws first."""
    one = jax.jit(one)
    keys = jax.random.split(key, count)
    like = jax.eval_shape(one, keys[0], {name: x[0] for name, x in draws.items()})
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like))
    batches = -(-count * size // tuning().batch_bytes) or 1
    step = -(-count // batches)
    # One draw at a time, so that only results accumulate, and branches stay branches.
    run = jax.jit(lambda *batch: lax.map(lambda each: one(*each), batch))

    def allocate(x: jax.ShapeDtypeStruct) -> np.ma.MaskedArray:
        shape = (count, *x.shape)
        return np.ma.MaskedArray(np.empty(shape, x.dtype), np.empty(shape, bool), shrink=False)

    results = {name: jax.tree.map(allocate, entries.value) for name, entries in like.sites.items()}
    for start in range(0, count, step):
        # The last batch overlaps the one before, so that all have one shape.
        rows = slice(min(start, count - step), min(start + step, count))
        sites, faults = jax.device_get(
            run(keys[rows], {name: x[rows] for name, x in draws.items()})
        )
        for message, has_happened in faults.items():
            if has_happened.any():
                raise ValueError(message)
        for name, (values, live) in sites.items():
            is_live = live > 0
            for target, value in zip(*map(jax.tree.leaves, (results[name], values)), strict=True):
                target.data[rows] = value
                target.mask[rows] = ~is_live.reshape(
                    is_live.shape + (1,) * (value.ndim - live.ndim)
                )
    return results
