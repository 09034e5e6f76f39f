"""Threads that compile and run programs, while the caller's thread stays free for Ctrl-C."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import jax
from threadpoolctl import threadpool_limits

T = TypeVar("T")


class Workers:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(thread_name_prefix="scanflow")
        self._is_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        # BLAS's threads spin while they wait for each other, which is ruinous once cores are busy.
        self._blas = threadpool_limits(1, "blas")

    def map(self, fn: Callable[..., T], arguments: Iterable[tuple]) -> list[T]:
        """Call `fn` on each tuple of arguments, all at once."""
        futures = [self._pool.submit(self._with_precision, fn, *x) for x in arguments]
        while wait(futures, 0.2).not_done:  # not every platform lets Ctrl-C end a long wait
            pass
        return [future.result() for future in futures]

    def call(self, fn: Callable[..., T], *args: object) -> T:
        return self.map(fn, [args])[0]

    def _with_precision(self, fn: Callable[..., T], *args: object) -> T:
        """Call `fn` at the caller's precision, since `jax.enable_x64` holds for one thread only."""
        with jax.enable_x64(self._is_x64):
            return fn(*args)

    def close(self) -> None:
        """Shut down without waiting for running programs, so that an exception is not held up."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blas.restore_original_limits()
