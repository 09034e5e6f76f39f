"""Bad input gets an error that names its cause, and leaves nothing behind."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from support.runs import assert_close, density, refused, trace_of
from support.toy_models import XS, YS, T, ar1, ar1_joint

import scanflow as sf


def idle(carry, _):
    return carry, None


def loop_over(body, **options):
    return lambda: sf.scan(lambda carry, x: (carry, body(x)), 0.0, XS, **options)


def two_shapes_of_predicate(x):
    sf.break_if(x > jnp.zeros(2))
    sf.continue_if(x > jnp.zeros(3))


def given(handler, level):
    return handler(loop_over(lambda x: sample("level", dist.Normal(x))), {"level": level})


def exit_after_the_loop():
    loop_over(lambda x: sf.break_if(x > 0))()
    sf.break_if(True)


def exit_directly_in_map(_):
    sf.map(lambda x: sf.break_if(x > 0), XS)


MISTAKES = {
    "unequal xs": (lambda: sf.scan(idle, 0.0, (XS, YS[:3])), "xs"),
    "length contradicts xs": (lambda: sf.scan(idle, 0.0, XS, length=3), "length"),
    "no length": (lambda: sf.scan(idle, 0.0), "length"),
    "negative length": (lambda: sf.scan(idle, 0.0, length=-1), "length"),
    "scalar xs": (lambda: sf.scan(idle, 0.0, 3.0), "xs"),
    "unknown strategy": (lambda: sf.scan(idle, 0.0, XS, strategy="fast"), "strategy"),
    "step returns no pair": (lambda: sf.scan(lambda c, x: c + x, 0.0, XS), "scan"),
    "float break": (loop_over(sf.break_if), "break_if"),
    "float continue": (loop_over(sf.continue_if), "continue_if"),
    "float until": (loop_over(jnp.sin, until=lambda carry: carry + 0.5), "until"),
    "code zero": (loop_over(lambda x: sf.break_if(x > 0, code=0)), "code"),
    "negative code": (loop_over(lambda x: sf.break_if(x > 0, code=-1)), "code"),
    "predicates of two shapes": (loop_over(two_shapes_of_predicate), "break_if|continue_if"),
    "break with no loop": (lambda: sf.break_if(True), "break_if"),
    "continue with no loop": (lambda: sf.continue_if(False), "continue_if"),
    "break after the loop": (exit_after_the_loop, "break_if"),
    "break in map": (partial(exit_directly_in_map, None), "break_if"),
    "break in map in a loop": (loop_over(exit_directly_in_map), "break_if"),
    "unequal xs in map": (lambda: sf.map(sum, (XS, YS[:3])), "xs"),
    "substitute too long": (given(handlers.substitute, np.zeros(T + 1)), "level"),
    "condition too long": (given(handlers.condition, np.zeros(T + 1)), "level"),
    "do too long": (given(handlers.do, np.zeros(T + 1)), "level"),
}


def assert_the_next_model_runs():
    assert_close(density(partial(ar1, sf, YS[:2]), x=XS[:2]), ar1_joint(XS[:2], YS[:2]))
    with refused("break_if"):
        sf.break_if(True)


@pytest.mark.parametrize(("model", "culprit"), MISTAKES.values(), ids=MISTAKES)
def test_the_error_names_the_cause(model, culprit):
    with refused(culprit):
        trace_of(model)
    assert_the_next_model_runs()


def test_a_site_name_used_twice_in_a_step_is_an_error():
    model = loop_over(lambda x: sample("level", dist.Normal()) + sample("level", dist.Normal()))
    with pytest.raises((AssertionError, ValueError), match="level"):  # NumPyro's trace asserts
        trace_of(model)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_in_a_nested_step_passes_through(error):
    def fail(x):
        sample("level", dist.Normal())
        sf.break_if(x > 0)
        raise error("from the step")

    with pytest.raises(error, match="from the step"):
        trace_of(loop_over(lambda _: loop_over(fail)()))
    assert_the_next_model_runs()
