"""A user's own handlers: stateless ones, and subclasses of `trace`."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers
from numpyro.primitives import Messenger
from support import unrolled
from support.agreement import assert_means_python, assert_same_simulation
from support.runs import assert_close, trace_of
from support.toy_models import XS, YS, T, ar1, ar1_joint

import scanflow as sf


class HeavierTails(Messenger):
    """Reads the step's own distribution, and doubles its scale each time it is applied."""

    def process_message(self, msg):
        if msg["type"] == "sample":
            msg["fn"] = dist.Laplace(msg["fn"].loc, 2 * msg["fn"].scale)


class TemperedLikelihood(Messenger):
    def process_message(self, msg):
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["scale"] = 0.5 * (1.0 if msg["scale"] is None else msg["scale"])


class Shouting(Messenger):
    def process_message(self, msg):
        if msg["type"] == "sample":
            msg["name"] = msg["name"].upper() + "!"


class PenalisedLatents(Messenger):
    def postprocess_message(self, msg):
        if msg["type"] == "sample" and not msg["is_observed"]:
            factor(msg["name"] + "_penalty", -jnp.abs(msg["value"]))


class RoundedDraws(Messenger):
    def postprocess_message(self, msg):
        if msg["type"] == "sample" and not msg["is_observed"]:
            msg["value"] = jnp.round(msg["value"])


class AtTheMean(Messenger):
    def process_message(self, msg):
        if msg["type"] == "sample" and msg["value"] is None:
            msg["value"] = msg["fn"].mean


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("handler", [HeavierTails, TemperedLikelihood, Shouting, PenalisedLatents])
def test_a_stateless_handler_acts_once_on_each_step(handler):
    assert_means_python(lambda loops: handler(ar1)(loops, stop_at=3))


@pytest.mark.parametrize("handler", [RoundedDraws, AtTheMean])
def test_a_value_that_a_handler_writes_reaches_the_carry(handler):
    models = [handler(partial(ar1, loops, init=4.0)) for loops in (sf, unrolled)]
    run = assert_same_simulation(*models)
    assert np.any(run.values["x"])


def test_a_subclass_of_trace_sees_each_series_once():
    class Tally(handlers.trace):
        def __enter__(self):
            self.terms = []
            return super().__enter__()

        def postprocess_message(self, msg):
            super().postprocess_message(msg)
            if msg["type"] == "sample":
                self.terms.append(msg["fn"].log_prob(msg["value"]))

    tally = Tally(partial(ar1, sf))
    trace_of(handlers.substitute(tally, {"x": XS}))
    assert np.shape(tally.terms) == (2, T)
    assert_close(np.sum(tally.terms), ar1_joint(XS, YS))
