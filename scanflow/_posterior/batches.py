"""Working through the draws in batches of bounded memory."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import numpy as np
from jax import lax

from scanflow._compat import jax_internals
from scanflow._ir.compiled import kept_program
from scanflow._ir.trees import is_float
from scanflow._posterior.per_draw import Draw, DrawResult
from scanflow._tuning import tuning
from scanflow._types import Key, PyTree


def over_draws(
    one: Callable[[Key, Draw], DrawResult], key: Key, draws: Mapping[str, np.ndarray], count: int
) -> dict[str, np.ma.MaskedArray]:
    """Apply `one` to each of `count` draws, with a key for each, and raise if it sets a flag.

    The results are masked arrays with the draws first. Dead entries are masked, and in float arrays
    they also hold NaN.
    """
    keys = jax.random.split(key, count)
    first = keys[0], {name: x[0] for name, x in draws.items()}
    jaxpr, like = jax.make_jaxpr(one, return_shape=True)(*first)
    constants = jax.device_put(jax_internals.open_jaxpr(jaxpr)[1])
    each_draw = partial(_each_draw, jax_internals.as_function(jaxpr))
    program = kept_program(jax.jit(each_draw), jaxpr, "over draws")

    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like))
    batches = -(-count * size // tuning().batch_bytes) or 1
    step = -(-count // batches)

    def allocate(x: jax.ShapeDtypeStruct) -> np.ma.MaskedArray:
        shape = (count, *x.shape)
        return np.ma.MaskedArray(np.empty(shape, x.dtype), np.empty(shape, bool), shrink=False)

    results = {name: jax.tree.map(allocate, entries.value) for name, entries in like.sites.items()}
    for start in range(0, count, step):
        # The last batch overlaps the one before, so that all have one shape.
        rows = slice(min(start, count - step), min(start + step, count))
        batch = jax.tree.leaves((keys[rows], {name: x[rows] for name, x in draws.items()}))
        arrays = jax.device_get(program(constants, batch))
        sites, flags = jax.tree.unflatten(jax.tree.structure(like), arrays)
        flags.raise_first()
        for name, (values, live) in sites.items():
            is_dead = ~(live > 0)
            for target, value in zip(*map(jax.tree.leaves, (results[name], values)), strict=True):
                mask = is_dead.reshape(is_dead.shape + (1,) * (value.ndim - live.ndim))
                target.data[rows], target.mask[rows] = value, mask
                if is_float(value):
                    np.copyto(target.data[rows], np.nan, where=mask, casting="unsafe")
    return results


def _each_draw(one: Callable, constants: list, batch: list) -> PyTree:
    """Loop over a batch of draws with `lax.map`.

    `vmap` would hold every draw's intermediate values at once, and run both sides of each branch.
    """
    return lax.map(lambda draw: one(*constants, *draw), batch)
