"""`break_if`, `continue_if` and `until` with scalar predicates, and the status they leave."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, factor, sample
from support import unrolled
from support.agreement import assert_means_python
from support.runs import (
    assert_close,
    assert_trees_close,
    each_direction,
    each_strategy,
    simulate,
    trace_of,
)
from support.toy_models import XS, YS, T, ar1, chain

import scanflow as sf

COUNTS = np.arange(1, 7)


def running_total(loops, before_adding=lambda loops, x: None, **options):
    def step(total, x):
        before_adding(loops, x)
        return total + x, total + x

    return loops.scan(step, 0, COUNTS, with_status=True, **options)


def skip_two_and_stop_at_five(loops, x):
    loops.continue_if(x == 2)
    loops.break_if(x == 5, code=7)


def test_status_of_a_loop_that_skips_and_breaks():
    total, totals, status = running_total(sf, skip_two_and_stop_at_five)
    assert isinstance(status, sf.Status)
    assert status._fields == ("active", "steps", "code")
    assert (total, status.steps, status.code) == (8, 3, 7)
    assert totals.tolist() == [1, 0, 4, 8, 0, 0]
    assert status.active.tolist() == [True, False, True, True, False, False]
    assert (status.active.dtype, status.code.dtype) == (bool, jnp.int32)


def test_name_records_the_status():
    run = simulate(partial(running_total, sf, skip_two_and_stop_at_five, name="life"))
    assert run.kinds == dict.fromkeys(["life_active", "life_steps", "life_code"], "deterministic")
    assert run.values["life_active"].tolist() == [True, False, True, True, False, False]
    assert (run.values["life_steps"], run.values["life_code"]) == (3, 7)


def two_breaks(loops, x):
    loops.break_if(x == 3, code=2)
    loops.break_if(x * x == 9, code=9)


def skip_hides_break(loops, x):
    loops.continue_if(x == 3)
    loops.break_if(x == 3)


def break_precedes_skip(loops, x):
    loops.break_if(x == 3)
    loops.continue_if(x % 3 == 0)


EXITS = {
    "no exit": {},
    "exit that never fires": {"before_adding": lambda loops, x: loops.break_if(x > 99)},
    "python false": {"before_adding": lambda loops, x: loops.break_if(False)},
    "first break gives the code": {"before_adding": two_breaks},
    "computed code": {"before_adding": lambda loops, x: loops.break_if(x == 4, code=10 * x)},
    "skip hides a later break": {"before_adding": skip_hides_break},
    "break precedes a skip": {"before_adding": break_precedes_skip},
    "until keeps its step": {"until": lambda total: total > 8},
    "until gives a code": {"until": lambda total: jnp.where(total > 8, 4, 0)},
    "until fires in the last step": {"until": lambda total: total == 21},
    "until ignores init": {"until": lambda total: total < 7},
    "until ignores a skipped step": {
        "before_adding": skip_hides_break,
        "until": lambda total: (total == 6) | (total == 18),
    },
    "break precedes until": {"before_adding": two_breaks, "until": lambda total: 5 * (total > 16)},
}


@pytest.mark.slow_after(12)
@each_direction
@pytest.mark.parametrize("options", EXITS.values(), ids=EXITS)
def test_exits_follow_python(options, reverse):
    program = partial(running_total, reverse=reverse, **options)
    assert_trees_close(program(sf), program(unrolled))


@pytest.mark.parametrize(("leave", "code"), [("break_if", 1), ("continue_if", 0)])
def test_a_loop_that_finishes_no_step_returns_init_and_zeros(leave, code):
    result = running_total(sf, lambda loops, x: getattr(loops, leave)(True))
    assert_trees_close(result, (0, np.zeros(6), (np.zeros(6), 0, code)))


def test_status_of_an_empty_loop():
    _, _, status = sf.scan(
        lambda c, x: (c + x, None), 0.0, XS[:0], until=lambda c: c > 0, with_status=True
    )
    assert_trees_close(status, (np.zeros(0), 0, 0))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("reverse", "strategy"), [(False, "auto"), (True, "auto"), (True, "sequential")]
)
@pytest.mark.parametrize("leave", ["break_if", "continue_if"])
def test_sites_before_an_exit_count_and_later_ones_do_not(leave, reverse, strategy):
    def program(loops):
        def step(previous, row):
            t, y = row
            x = deterministic("shifted", sample("x", dist.Normal(previous)) + 1)
            factor("before", -(x**2))
            getattr(loops, leave)(t == 2)
            spread = deterministic("spread", 1 + sample("excess", dist.Exponential()))
            sample("y", dist.Normal(x, spread), obs=y)
            return x, spread

        options = {"reverse": reverse, "strategy": strategy, "with_status": True}
        return loops.scan(step, 0.0, (np.arange(T), YS), **options)

    run = assert_means_python(program)
    assert run.live["x"][2] and not run.live["y"][2]


@each_strategy
def test_a_latent_decides_the_exit(strategy):
    def program(loops):
        def drift(x):
            return dist.Gamma(4.0, 4.0 / (1 + x))

        return chain(loops, drift, 12, until=lambda x: x > 1.1, strategy=strategy)

    assert not assert_means_python(program).live["x"][-1]


def test_one_static_trace_serves_every_exit():
    def live_entries(stop_at):
        return sf.live(trace_of(partial(ar1, sf, stop_at=stop_at))["y"])

    stops = np.arange(T + 1)
    assert_close(jax.jit(jax.vmap(live_entries))(stops), np.arange(T) < stops[:, None])


@pytest.mark.parametrize("batched", [False, True], ids=["one at a time", "vmap"])
@each_direction
def test_long_loops_stop_at_exactly_the_right_step(reverse, batched):
    length = 700
    xs = np.sin(np.arange(length))
    stops = np.array([0, 1, 31, 32, 63, 64, 65, 127, 128, 129, 256, 511, 512, 699, 700])

    def total(weight, stop):
        def step(carry, x):
            sf.break_if(carry[0] == stop)
            return (carry[0] + 1, carry[1] + weight * x), weight * x

        (_, total), terms = sf.scan(step, (0, 0.0), xs, reverse=reverse)
        return total, terms

    evaluate = partial(jax.value_and_grad(total, has_aux=True), 2.0)
    (totals, terms), slopes = jax.vmap(evaluate)(stops) if batched else jax.lax.map(evaluate, stops)
    turn = np.arange(length)[:: -1 if reverse else 1]
    expected = xs * (turn < stops[:, None])
    assert_close(terms, 2 * expected)
    assert_close(totals, 2 * expected.sum(1))
    assert_close(slopes, expected.sum(1))


@jax.jit
def break_inside_jit(pred):
    sf.break_if(pred)


HIDDEN_EXITS = {
    "jit": break_inside_jit,
    "checkpoint": jax.checkpoint(lambda pred: sf.break_if(pred)),
    "lax loop": lambda pred: jax.lax.fori_loop(0, 1, lambda *_: sf.break_if(pred), None),
    "lax cond": lambda pred: jax.lax.cond(pred, lambda: sf.break_if(True), lambda: None),
}


@pytest.mark.parametrize("leave", HIDDEN_EXITS.values(), ids=HIDDEN_EXITS)
def test_an_exit_under_a_jax_transformation_is_honoured_or_refused(leave):
    for _ in range(2):  # the second loop meets whatever JAX has cached
        try:
            total, _, _ = running_total(sf, lambda _, x: leave(x == 4))
        except (ValueError, TypeError) as error:
            assert "break_if" in str(error)
        else:
            assert total == 1 + 2 + 3
