"""Random programs mean what the plain Python program means: in values, density and gradient.

A spine names the constructs that nest, outermost first; the seed decides everything else. Set
SCANFLOW_EXTRA_SEEDS to a number to run that many more programs on each spine.
"""

import os
import random

import jax
import numpy as np
import pytest
from support.program_generator import generate
from support.program_oracle import Case

pytestmark = [pytest.mark.usefixtures("float64", "some_tuning"), pytest.mark.slow_after(1)]


def seeds(count):
    return range(count + int(os.environ.get("SCANFLOW_EXTRA_SEEDS", 0)))


def check(spine, seed, stack=(), **choices):
    Case(generate(spine, seed, **choices), stack, seed).check_potential()


@pytest.mark.parametrize("strategy", ["auto", "sequential"])
@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("spine", ["scan", "elementwise scan"])
def test_single_loop(spine, seed, strategy):
    check(spine, seed, strategy=strategy)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    "spine",
    [
        "plate_around scan",
        "plate_inside scan",
        "map scan",
        "scan scan",
        "scan scan scan",
        "scan map scan",
        "scan plate_around scan",
        "plate_inside scan scan",
    ],
)
def test_plates_and_nesting(spine, seed):
    check(spine, seed)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    "spine", ["scan scale", "scan scope", "scan mask", "mask scan", "elementwise scan mask"]
)
def test_handlers_in_the_program(spine, seed):
    check(spine, seed)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("handler", ["condition", "do", "reparam", "block", "substitute"])
def test_stack_of_outer_handlers(handler, seed):
    rng = random.Random(f"{handler} {seed}")
    stack = [handler, *rng.sample(["scale", "scope", "mask", "condition", "reparam"], 2)]
    rng.shuffle(stack)
    spine = rng.choice(["scan", "plate_inside scan", "map scan", "scan cond", "while_loop"])
    check(spine, seed, stack, families=["normal"])


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    "spine",
    [
        "switch cond",
        "scan cond",
        "scan switch",
        "cond scan",
        "map cond",
        "elementwise scan cond",
        "plate_around scan switch",
    ],
)
def test_branches(spine, seed):
    check(spine, seed)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    "spine",
    [
        "while_loop",
        "while_loop cond",
        "scan while_loop",
        "map while_loop",
        "plate_inside while_loop",
    ],
)
def test_while_loops(spine, seed):
    check(spine, seed)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    "spine",
    [
        "function function",
        "function scan cond",
        "function while_loop",
        "scan function",
        "map function scan",
    ],
)
@pytest.mark.slow
def test_early_returns(spine, seed):
    check(spine, seed)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    "spine",
    ["scan scan", "plate_around scan cond", "map while_loop", "scan function", "scan switch"],
)
def test_simulation(spine, seed):
    Case(generate(spine, seed)).check_simulation()


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    "spine",
    [
        "scan buffer",
        "map buffer",
        "scan cond buffer",
        "scan lax",
        "map scan lax",
        "elementwise scan lax",
    ],
)
def test_buffers_and_the_users_own_control_flow(spine, seed):
    check(spine, seed)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("spine", ["scan", "plate_inside scan"])
def test_strategies_agree_at_dead_entries_too(spine, seed, each_tuning):
    cases = [
        Case(generate(spine, seed + 1, strategy=x, families=["window"]))
        for x in ("auto", "sequential")
    ]
    for case in cases:
        case.check_simulation()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12),
        *(x.simulated for x in cases),
    )
