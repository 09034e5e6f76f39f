"""Working through the draws in batches of bounded memory, on all cores."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cache

import jax
import numpy as np

from scanflow._compat.jax_internals import QUICK_EMITTER
from scanflow._ir.staged import Staged
from scanflow._ir.trees import is_float
from scanflow._posterior.per_draw import Draw, DrawResult
from scanflow._progress import Progress
from scanflow._tuning import platform, tuning
from scanflow._types import Array, Key
from scanflow._workers import Workers

_MOST_DRAWS = 512  # in a batch
_MOST_THREADS = 4  # each holds the intermediate values of one draw
_SECONDS = 0.5  # a round of batches aims to end in this time, so that Ctrl-C and the bar respond

Sites = dict[str, np.ma.MaskedArray]
PerDraw = Callable[[Key, Draw], DrawResult]


def over_draws(
    attempts: Sequence[PerDraw],
    key: Key,
    draws: Mapping[str, np.ndarray],
    count: int,
    label: str = "",
    options: dict = QUICK_EMITTER,
) -> Sites:
    """Apply a function to each of `count` draws, with a key for each, and raise if it sets a flag.

    `attempts` holds versions of that function with more and more particles. A draw moves on to the
    next one for as long as its accuracy falls short. The results are masked arrays with the draws
    first. Dead entries are masked, and in float arrays they also hold NaN. If the work takes long,
    a progress bar shows the `label`. `options` are passed to XLA's compiler.
    """
    numbers = np.arange(count, dtype="uint32")

    @cache
    def staged(level: int) -> Staged:
        def numbered(number: Array, draw: Draw) -> DrawResult:
            return attempts[level](jax.random.fold_in(key, number), draw)

        return Staged(numbered, numbers[0], {name: x[0] for name, x in draws.items()})

    def allocate(x: jax.ShapeDtypeStruct) -> np.ma.MaskedArray:
        shape = (count, *x.shape)
        return np.ma.MaskedArray(np.empty(shape, x.dtype), np.empty(shape, bool), shrink=False)

    like = staged(0).result
    results = {name: jax.tree.map(allocate, entries.value) for name, entries in like.sites.items()}
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like))
    # The batch size does not depend on the number of draws, so one program serves every fit.
    batch = int(np.clip(tuning().batch_bytes // max(size, 1), 1, _MOST_DRAWS))
    program = cache(lambda level: staged(level).compiled(options, batch))
    # Programs that communicate between devices could deadlock if they ran at once.
    is_local = platform() == "cpu" and jax.device_count("cpu") == 1
    threads = min(os.cpu_count() or 1, _MOST_THREADS) if is_local else 1

    def finish(rows: np.ndarray, level: int) -> np.ndarray:
        """Store the results of these draws, and return those of them that fell short."""
        run = program(level)
        inputs = [
            (part, {name: x[part] for name, x in draws.items()})
            for part in np.array_split(rows, min(threads, len(rows)))
        ]
        again = []
        for (part, _), result in zip(inputs, workers.map(run, inputs), strict=True):
            is_final = np.ones(len(part), bool)
            if result.accuracy is not None and level + 1 < len(attempts):
                is_final = ~result.accuracy.falls_short
                result = jax.tree.map(lambda x, kept=is_final: x[kept], result)
            _store(results, part[is_final], result)
            again.append(part[~is_final])
        return np.concatenate(again)

    done, pace = 0, threads
    with closing(Workers()) as workers, closing(Progress.if_slow(label, count)) as bar:
        while done < count:
            start, compiled = time.perf_counter(), program.cache_info().currsize
            rows = left = numbers[done : done + pace]
            for level in range(len(attempts)):
                left = finish(left, level) if len(left) else left
            done += len(rows)
            bar.advance(len(rows))
            wanted = len(rows) * _SECONDS / (time.perf_counter() - start)
            wanted = pace if program.cache_info().currsize > compiled else wanted
            pace = int(np.clip(wanted, threads, min(16 * pace, threads * batch)))
    return results


def _store(results: Sites, rows: np.ndarray, result: DrawResult) -> None:
    result.flags.raise_first()
    if result.accuracy is not None:
        result.accuracy.require()
    for name, (values, live) in result.sites.items():
        is_dead = ~(live > 0)
        for target, value in zip(*map(jax.tree.leaves, (results[name], values)), strict=True):
            mask = is_dead.reshape(is_dead.shape + (1,) * (value.ndim - live.ndim))
            target.mask[rows] = mask
            target.data[rows] = np.where(mask, np.nan, value) if is_float(value) else value
