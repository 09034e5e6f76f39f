"""scanflow's loops written as ordinary Python, to serve as an oracle.

A program takes its loops as an argument, so it runs on `scanflow` and on this module alike.
Here each pass through a site is a site of its own, named `x[2]` or, when nested, `x[2,0]`.
"""

import re
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

_INDEX = re.compile(r"\[([\d,]+)\]")
_enclosing = []  # (is a batch axis, index) of each loop being run, outermost first


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


class _AppendIndex(Messenger):
    def process_message(self, msg):
        if msg["type"] in ("sample", "deterministic") and not _INDEX.search(msg["name"]):
            time_first = sorted(_enclosing, key=lambda loop: loop[0])
            msg["name"] += f"[{','.join(str(index) for _, index in time_first)}]"


@contextmanager
def _at(index, is_batch_axis=False):
    _enclosing.append((is_batch_axis, index))
    try:
        with _AppendIndex():
            yield
    finally:
        _enclosing.pop()


def split_name(name):
    """`"x[2,0]_base"` gives `("x_base", (2, 0))`."""
    found = _INDEX.search(name)
    return _INDEX.sub("", name), tuple(int(i) for i in found[1].split(",")) if found else ()


class Entries:
    """Whole series, looked up by the names of their entries. Remembers which were read."""

    def __init__(self, series):
        self.series = series
        self.read = {name: np.zeros(np.shape(value), bool) for name, value in series.items()}

    def __contains__(self, entry):
        name, index = split_name(entry)
        if name not in self.series:
            return False
        return all(i < size for i, size in zip(index, np.shape(self.series[name]), strict=False))

    def __getitem__(self, entry):
        name, index = split_name(entry)
        self.read[name][index] = True
        return jnp.asarray(self.series[name])[index]

    def get(self, entry):
        return self[entry] if entry in self else None


def _row(xs, index):
    return jax.tree.map(lambda x: jnp.asarray(x)[index], xs)


def _length(xs):
    return len(jax.tree.leaves(xs)[0])


def _stack(rows):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *rows)


def break_if(pred, code=1):
    if pred:
        raise _Break(code)


def continue_if(pred):
    if pred:
        raise _Continue


def scan(f, init, xs=None, length=None, reverse=False, *, until=None, with_status=False, **_):
    length = _length(xs) if length is None else length
    carry, outputs, code = init, {}, 0
    for t in reversed(range(length)) if reverse else range(length):
        try:
            with _at(t):
                carry, outputs[t] = f(carry, _row(xs, t))
        except _Continue:
            continue
        except _Break as stop:
            (code,) = stop.args
            break
        if until and (code := int(until(carry))):
            break
    zeros = jax.tree.map(jnp.zeros_like, next(iter(outputs.values()), None))
    ys = _stack([outputs.get(t, zeros) for t in range(length)]) if outputs else None
    active = np.isin(np.arange(length), list(outputs))
    return (carry, ys, (active, active.sum(), code)) if with_status else (carry, ys)


def _each(f, xs, is_batch_axis):
    rows = []
    for i in range(_length(xs)):
        with _at(i, is_batch_axis):
            rows.append(f(_row(xs, i)))
    return _stack(rows)


def map(f, xs):
    return _each(f, xs, is_batch_axis=False)


def one_element_at_a_time(f, xs):
    """Like `map`, but the new axis of each site follows its time axes, as a batch axis does."""
    return _each(f, xs, is_batch_axis=True)
