"""Working through the draws in batches of bounded memory."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from scanflow._compat.jax_internals import QUICK_EMITTER
from scanflow._ir.staged import Staged
from scanflow._ir.trees import is_float
from scanflow._posterior.per_draw import Draw, DrawResult
from scanflow._tuning import tuning
from scanflow._types import Array, Key

_MOST_DRAWS = 512  # in a batch


def over_draws(
    one: Callable[[Key, Draw], DrawResult], key: Key, draws: Mapping[str, np.ndarray], count: int
) -> dict[str, np.ma.MaskedArray]:
    """Apply `one` to each of `count` draws, with a key for each, and raise if it sets a flag.

    The results are masked arrays with the draws first. Dead entries are masked, and in float arrays
    they also hold NaN.
    """

    def numbered(number: Array, draw: Draw) -> DrawResult:
        return one(jax.random.fold_in(key, number), draw)

    numbers = np.arange(count, dtype="uint32")
    staged = Staged(numbered, numbers[0], {name: x[0] for name, x in draws.items()})
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(staged.result))
    # It does not depend on the number of draws, so one program serves every fit.
    step = int(np.clip(tuning().batch_bytes // max(size, 1), 1, _MOST_DRAWS))
    program = staged.compiled(QUICK_EMITTER, step)

    def allocate(x: jax.ShapeDtypeStruct) -> np.ma.MaskedArray:
        shape = (count, *x.shape)
        return np.ma.MaskedArray(np.empty(shape, x.dtype), np.empty(shape, bool), shrink=False)

    results = {
        name: jax.tree.map(allocate, entries.value) for name, entries in staged.result.sites.items()
    }
    for start in range(0, count, step):
        rows = slice(start, start + step)
        sites, flags = program(numbers[rows], {name: x[rows] for name, x in draws.items()})
        flags.raise_first()
        for name, (values, live) in sites.items():
            is_dead = ~(live > 0)
            for target, value in zip(*map(jax.tree.leaves, (results[name], values)), strict=True):
                mask = is_dead.reshape(is_dead.shape + (1,) * (value.ndim - live.ndim))
                target.data[rows], target.mask[rows] = value, mask
                if is_float(value):
                    np.copyto(target.data[rows], np.nan, where=mask, casting="unsafe")
    return results
