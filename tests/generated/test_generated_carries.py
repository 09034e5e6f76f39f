"""Random carries of the leaves that have closed forms, or that run on past an exit."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.runs import assert_trees_close

import scanflow as sf

LEAVES = {
    "count": (0, lambda old, x: old + 1),
    "total": (0.0, lambda old, x: old + x),
    "decay": (1.0, lambda old, x: 0.9 * old + x),
    "latest": (0.0, lambda old, x: 3 * x),
    "lags": (np.zeros(3), lambda old, x: jnp.concatenate([x[None], old[:-1]])),
    "squashed": (0.0, lambda old, x: 4 * jnp.tanh(old / 4 + x)),
}


@pytest.mark.slow_after(12)
@pytest.mark.parametrize("seed", range(40 + int(os.environ.get("SCANFLOW_EXTRA_SEEDS", 0))))
def test_last_carry_and_outputs(seed, some_tuning, float64):
    rng = random.Random(seed)
    names = rng.sample(list(LEAVES), rng.randint(1, 3))
    init = {name: LEAVES[name][0] for name in names}
    xs = np.array([rng.random() for _ in range(9)])
    limit, skip_above = rng.uniform(0.5, 3), rng.choice([0.7, None])
    leaves_by, reverse = rng.choice(["break", "until"]), rng.random() < 0.3

    def is_over(carry):
        return jnp.sum(carry[names[0]]) > limit

    def update(carry, x):
        return {name: LEAVES[name][1](old, x) for name, old in carry.items()}

    def step(carry, x):
        if leaves_by == "break":
            sf.break_if(is_over(carry))
        if skip_above:
            sf.continue_if(x > skip_above)
        return update(carry, x), jnp.sum(carry[names[-1]]) + x

    carry, ys = init, np.zeros(len(xs))
    for t in range(len(xs))[:: -1 if reverse else 1]:
        if leaves_by == "break" and is_over(carry):
            break
        if skip_above and xs[t] > skip_above:
            continue
        carry, ys[t] = update(carry, xs[t]), np.sum(carry[names[-1]]) + xs[t]
        if leaves_by == "until" and is_over(carry):
            break

    def loop(xs):
        until = is_over if leaves_by == "until" else None
        return sf.scan(step, init, xs, reverse=reverse, until=until)

    run = rng.choice([loop, jax.jit(loop), lambda _: jax.jit(lambda: loop(xs))()])
    assert_trees_close(run(xs), (carry, ys))
