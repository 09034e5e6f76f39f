"""Two ways to run one program: by scanflow, and by Python's own statements, which is the oracle.

A program takes either as its `flow` argument. Python runs a site once per step, so it tells the
runs apart by their position: `x[2,0]` is entry `[2, 0]` of scanflow's site `x`.
"""

from collections import namedtuple
from contextlib import contextmanager, nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

import scanflow

Status = namedtuple("Status", "active steps code")
Result = namedtuple("Result", "value code")
TRUNCATED = -1


class ScanflowFlow:
    np = jnp
    plate = numpyro.plate

    def __getattr__(self, primitive):
        return getattr(scanflow, primitive)

    def name(self, site):
        return site

    def read(self, datum):
        return datum

    def buffer(self, capacity):
        return scanflow.Buffer.empty(capacity, 0.0)

    def append(self, buffer, item, when):
        return buffer.append(item, when)

    def items(self, buffer, capacity):
        return buffer.data

    def broadcast(self, f, xs):
        """Run `f` once on all rows of `xs`, which it finds along the last axis."""
        return f(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), xs))


class Break(Exception):
    pass


class Continue(Exception):
    pass


class Return(Exception):
    pass


class PythonFlow:
    """Every predicate and every output of a step is a scalar here."""

    def __init__(self, array_module=jnp):
        self.np = array_module
        self.steps, self.elements = [], []
        self.data_read = set()

    @property
    def position(self):
        return (*self.steps, *self.elements)

    def name(self, site):
        return f"{site}[{','.join(map(str, self.position))}]" if self.position else site

    def read(self, datum):
        self.data_read.add(float(datum))
        return datum

    def plate(self, name, size):
        # `broadcast` hands over one element at a time, so there is no axis to declare.
        return nullcontext()

    def buffer(self, capacity):
        return []

    def append(self, buffer, item, when):
        return [*buffer, item] if when else buffer

    def items(self, buffer, capacity):
        return self.np.array([*buffer, *[0.0] * capacity][:capacity])

    def holds(self, pred):
        return bool(pred)

    def break_if(self, pred, code=1):
        if self.holds(pred):
            raise Break(code)

    def continue_if(self, pred):
        if self.holds(pred):
            raise Continue

    def return_if(self, pred, value, code=1):
        if self.holds(pred):
            raise Return(value, code)

    def early_return(self, f):
        def call(*args):
            try:
                return Result(f(*args), 0)
            except Return as returned:
                return Result(*returned.args)

        return call

    def cond(self, pred, true_fun, false_fun, *operands):
        return self.switch(bool(pred), [false_fun, true_fun], *operands)

    def switch(self, index, branches, *operands):
        return branches[min(max(int(index), 0), len(branches) - 1)](*operands)

    def scan(
        self, f, init, xs, length=None, reverse=False, *, until=None, with_status=False, **tuning
    ):
        length = _length(xs) if length is None else length
        carry, code, ys, active = init, 0, [0.0] * length, np.zeros(length, bool)
        for t in reversed(range(length)) if reverse else range(length):
            try:
                with _at(self.steps, t):
                    carry, y = f(carry, _row(xs, t))
            except Continue:
                continue
            except Break as stop:
                (code,) = stop.args
                break
            ys[t], active[t] = 0.0 if y is None else y, True
            if until and self.holds(verdict := until(carry)):
                code = int(verdict)
                break
        results = carry, self.np.array(ys), Status(active, active.sum(), code)
        return results if with_status else results[:2]

    def while_loop(self, cond_fun, body_fun, init, *, max_steps, with_status=False):
        def step(carry, _):
            self.break_if(not cond_fun(carry), code=None)
            return body_fun(carry), None

        carry, _, status = self.scan(step, init, None, max_steps, with_status=True)
        if status.code == 0 and cond_fun(carry):
            status = status._replace(code=TRUNCATED)
        status = status._replace(code=status.code or 0)
        return (carry, status) if with_status else carry

    def map(self, f, xs):
        return self._each(self.steps, f, xs)

    def broadcast(self, f, xs):
        return self._each(self.elements, f, xs)

    def _each(self, axes, f, xs):
        results = []
        for index in range(_length(xs)):
            with _at(axes, index):
                results.append(f(_row(xs, index)))
        return None if results[0] is None else self.np.array(results)


class SurveyFlow(PythonFlow):
    """Takes no exit and every branch, so that it meets each entry of each site."""

    def holds(self, pred):
        return False

    def switch(self, index, branches, *operands):
        return [branch(*operands) for branch in branches][0]


@contextmanager
def _at(axes, index):
    axes.append(index)
    try:
        yield
    finally:
        axes.pop()


def _length(xs):
    return len(jax.tree.leaves(xs)[0])


def _row(xs, index):
    return jax.tree.map(lambda leaf: leaf[index], xs)
