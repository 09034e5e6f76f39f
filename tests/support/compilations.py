"""Counts the programs that XLA compiles."""

from contextlib import contextmanager

import jax

_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **details: _compiled.extend(
        [details] * event.endswith("backend_compile_duration")
    )
)


@contextmanager
def counting():
    _compiled.clear()
    yield _compiled
