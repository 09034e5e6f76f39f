"""Early return, `Buffer` and `safe_divide`, with no sample sites."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import scanflow as sf
from benchmarks import measures
from benchmarks.cases import noise
from benchmarks.program import Program
from benchmarks.rows import Peer, Row

RETURN_VERSUS_RUNNING_ON = 1 / 10
PIPELINE_VERSUS_NESTED_COND = 1.1
BUFFER_VERSUS_SCATTER = 2
SAFE_DIVIDE_VERSUS_DIVIDE = 1.1

APPENDS, CAPACITY = 1000, 16_000
TRANSFORMS = {
    "value": lambda function: function,
    "gradient": partial(jax.value_and_grad, has_aux=True),
}


def _stage(number, matrix, failing_stage):
    """An error code and a payload. The first stage is a cheap check; the others are heavy."""
    for _ in range(0 if number == 1 else 4):
        matrix = jnp.tanh(matrix @ matrix / 8)
    # The code reads the payload, so a stage that fails has still done its work.
    failed = (failing_stage == number) | jnp.isnan(matrix).any()
    return jnp.where(failed, number, 0), matrix


@sf.early_return
def _with_returns(payload, failing_stage):
    for number in 1, 2, 3:
        code, payload = _stage(number, payload, failing_stage)
        sf.return_if(code != 0, code=code)
    return jnp.sum(payload**2)


def _with_nested_conds(payload, failing_stage, number=1):
    if number > 3:
        return jnp.sum(payload**2), jnp.int32(0)
    code, payload = _stage(number, payload, failing_stage)
    rest = partial(_with_nested_conds, payload, failing_stage, number + 1)
    return lax.cond(code != 0, lambda: (jnp.zeros(()), jnp.int32(code)), rest)


def _pipeline_rows(kind, transform):
    def program(pipeline):
        function = transform(lambda *inputs: tuple(pipeline(*inputs)))
        return Program(lambda inputs: function(*inputs), (matrix, 0))

    matrix = noise(256, 256) / 2
    ours, nested = program(_with_returns), program(_with_nested_conds)
    for label, failing_stage in {"return-at-1": 1, "return-at-2": 2, "no-return": 0}.items():
        inputs = matrix, failing_stage
        peers = {"nested lax.cond": Peer(nested.at(inputs), PIPELINE_VERSUS_NESTED_COND)}
        yield Row(f"{kind} early_return {label}", measures.TIME, ours.at(inputs), peers)
    peers = {"scanflow with no return": Peer(ours, RETURN_VERSUS_RUNNING_ON)}
    name = f"{kind} early_return skips-work"
    yield Row(name, measures.UNCHECKED_TIME, ours.at((matrix, 1)), peers)


def _next_item(previous, x):
    return jnp.tanh(0.5 * previous + x)


def _append_recurrence(xs):
    def step(carry, x):
        item = _next_item(carry[0], x)
        return (item, carry[1].append(item, when=x > -1)), None

    return sf.scan(step, (0.0, sf.Buffer.empty(CAPACITY, 0.0)), xs)[0][1].data


def _append_given(xs):
    def step(buffer, x):
        return buffer.append(x, when=x > -1), None

    return sf.scan(step, sf.Buffer.empty(CAPACITY, 0.0), xs)[0].data


def _scatter(items, keep):
    slots = jnp.where(keep, jnp.cumsum(keep) - 1, CAPACITY)
    return jnp.zeros(CAPACITY).at[slots].set(items, mode="drop")


def _scatter_recurrence(xs):
    return _scatter(lax.scan(lambda item, x: (_next_item(item, x),) * 2, 0.0, xs)[1], xs > -1)


def _buffer_rows(kind, transform):
    def program(fill):
        def loss_and_data(xs):
            data = fill(xs)
            return jnp.sum(weights * data**2), data

        return Program(transform(loss_and_data), noise(APPENDS))

    weights = np.linspace(1, 2, CAPACITY, dtype=np.float32)
    for items, append, scatter in [
        ("given-items", _append_given, lambda xs: _scatter(xs, xs > -1)),
        ("recurrent-items", _append_recurrence, _scatter_recurrence),
    ]:
        peers = {"one scatter": Peer(program(scatter), BUFFER_VERSUS_SCATTER)}
        yield Row(f"{kind} buffer {items}", measures.TIME, program(append), peers)


def _safe_divide_row():
    # No zeros, so that the two agree. The cost does not depend on the values.
    operands = noise(1000, 1000), 1 + np.abs(noise(1000, 1000, seed=1))
    ours = Program(lambda pair: sf.safe_divide(*pair), operands)
    plain = Program(lambda pair: pair[0] / pair[1], operands)
    peers = {"a / b": Peer(plain, SAFE_DIVIDE_VERSUS_DIVIDE)}
    return Row("value safe_divide 1000x1000", measures.TIME, ours, peers)


def rows(full):
    for family in _pipeline_rows, _buffer_rows:
        for kind, transform in TRANSFORMS.items():
            yield from family(kind, transform)
    yield _safe_divide_row()
