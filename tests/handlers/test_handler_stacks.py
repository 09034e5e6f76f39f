"""Each handler acts on a step as on the unrolled loop: from outside, inside and in any order."""

from functools import partial
from itertools import permutations

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, param, plate, sample
from scipy.stats import norm
from support import unrolled
from support.agreement import assert_means_python, assert_same_simulation, series_for
from support.runs import assert_close, density, refused, simulate, trace_of
from support.toy_models import (
    NOISE,
    PANEL,
    XS,
    YS,
    T,
    ar1,
    ar1_joint,
    ar1_prior,
    ar1_step,
    chain,
    non_centre_x,
)

import scanflow as sf

pytestmark = pytest.mark.slow_after(2)

HANDLERS = {
    "scope": partial(handlers.scope, prefix="unit"),
    "scale": partial(handlers.scale, scale=2.5),
    "mask": partial(handlers.mask, mask=False),
    "uncondition": handlers.uncondition,
    "reparam": partial(handlers.reparam, config=non_centre_x),
}


@pytest.mark.parametrize("handler", HANDLERS.values(), ids=HANDLERS)
@pytest.mark.parametrize("side", ["outside", "inside"])
def test_one_handler(handler, side):
    def program(loops):
        if side == "inside":
            return loops.scan(handler(ar1_step), 0.0, YS)
        return handler(loops.scan)(ar1_step, 0.0, YS)

    assert_means_python(program)


@pytest.mark.parametrize("give", [handlers.condition, handlers.substitute, handlers.do])
def test_a_giver_inside_the_step_takes_one_steps_value(give):
    def program(loops):
        def step(previous, row):
            with give(data={"x": row}):
                return ar1_step(previous, None)

        return loops.scan(step, jnp.zeros(T), PANEL)

    run = assert_same_simulation(partial(program, sf), partial(program, unrolled))
    assert_close(run.output[1], PANEL)


@pytest.mark.parametrize("order", [*permutations(["scope", "reparam", "condition"])], ids="-".join)
def test_three_handlers_in_every_order(order):
    def program(loops):
        data = series_for(loops, {"y": YS, "unit/y": -YS})
        stack = HANDLERS | {"condition": partial(handlers.condition, data=data)}
        model = partial(ar1, loops, None, length=T, stop_at=3)
        for name in order:
            model = stack[name](model)
        return model()

    assert_means_python(program)


def test_a_scoped_status_and_plate():
    def step(previous, row):
        with plate("series", T):
            return ar1_step(previous, row)

    trace = trace_of(handlers.scope(lambda: sf.scan(step, 0.0, PANEL, name="life"), "unit"))
    names = {"series", "x", "y", "life_active", "life_steps", "life_code"}
    assert {f"unit/{name}" for name in names} <= set(trace)
    assert all(name.count("unit/") == 1 for name in trace)
    assert "unit/series" in [frame.name for frame in trace["unit/x"]["cond_indep_stack"]]


def test_mask_and_scale_that_vary_inside_the_step():
    def program(loops):
        def step(previous, y):
            with handlers.mask(mask=y > -1), handlers.scale(scale=1 + y**2):
                return ar1_step(previous, y)

        return loops.scan(step, 0.0, YS)

    assert_means_python(program)


def standard_normal_rows(ys):
    sf.scan(lambda _, y: (None, sample("level", dist.Normal(0 * y), obs=y)), None, ys)


each_weighting = pytest.mark.parametrize(
    ("weigh", "as_weight"),
    [(handlers.mask, lambda w: w > 0), (handlers.scale, np.exp)],
    ids=["mask", "scale"],
)


@each_weighting
@pytest.mark.parametrize(
    ("ys", "weights"),
    [
        pytest.param(YS, XS, id="time"),
        pytest.param(PANEL, PANEL.T, id="time and batch"),
        pytest.param(PANEL, XS[:, None], id="time of a square panel"),
        pytest.param(PANEL, XS, id="batch of a square panel"),
    ],
)
def test_an_outer_weight_with_an_extra_axis_runs_along_time(weigh, as_weight, ys, weights):
    model = weigh(partial(standard_normal_rows, ys), as_weight(weights))
    assert_close(density(model), np.sum(as_weight(weights) * norm.logpdf(ys)))


@each_weighting
@pytest.mark.parametrize("shape", [(3,), (2, T)], ids=str)
def test_an_outer_weight_that_would_enlarge_a_site_is_refused(weigh, as_weight, shape):
    with refused("level"):
        density(weigh(partial(standard_normal_rows, YS), as_weight(np.ones(shape))))


def test_infer_config_sees_each_site():
    model = handlers.infer_config(partial(ar1, sf), lambda site: {"label": site["name"].upper()})
    assert [site["infer"]["label"] for site in trace_of(model).values()] == ["X", "Y"]


def test_uncondition_remembers_the_whole_series():
    site = trace_of(handlers.uncondition(partial(ar1, sf)))["y"]
    assert site["infer"]["was_observed"] and not site["is_observed"]
    assert_close(site["infer"]["obs"], YS)


def test_block_hides_a_site_from_the_trace_and_the_density():
    model = handlers.block(handlers.substitute(partial(ar1, sf), {"x": XS}), hide=["x"])
    assert set(simulate(model).values) == {"y"}
    assert_close(density(model), norm.logpdf(YS, XS, NOISE).sum())


@pytest.mark.parametrize("hidden", [{"hide": ["x"]}, {"expose": ["y"]}, {}], ids=str)
def test_block_shields_a_site_from_outer_values(hidden):
    model = handlers.block(partial(ar1, sf), **hidden)
    free, given = (simulate(m).output[1] for m in (model, handlers.substitute(model, {"x": XS})))
    assert len(np.unique(free)) == T
    assert_close(given, free)


def test_block_inside_the_step():
    model = partial(sf.scan, handlers.block(ar1_step, hide=["y"]), 0.0, YS)
    assert_close(density(model, x=XS), ar1_prior(XS))


def test_lift_turns_a_param_into_one_latent():
    def program(loops):
        def step(total, y):
            total = deterministic("total", total + param("drift", 0.5))
            return total, sample("y", dist.Normal(total), obs=y)

        with handlers.lift(prior={"drift": dist.HalfNormal(2.0)}):
            return loops.scan(step, 0.0, YS)

    run = simulate(partial(program, sf))
    assert run.kinds["drift"] == "latent"
    assert_close(run.values["total"], run.values["drift"] * np.arange(1, T + 1))
    expected = np.log(2) + norm.logpdf(0.7, 0, 2) + norm.logpdf(YS, 0.7 * np.arange(1, T + 1)).sum()
    assert_close(density(partial(program, sf), drift=0.7), expected)


def test_the_innermost_seed_decides_the_draws():
    model = handlers.seed(partial(chain, sf, dist.Normal), 7)
    assert_close(simulate(model, seed=0).output[1], simulate(model, seed=1).output[1])


def test_a_seed_inside_the_step_repeats_its_draw():
    step = handlers.seed(lambda *_: (None, sample("x", dist.Normal())), 7)
    assert_close(simulate(lambda: sf.scan(step, None, XS)).output[1], np.full(T, step()[1]))


def test_a_trace_inside_the_step_sees_one_step():
    def step(previous, y):
        with handlers.trace() as trace:
            x, _ = ar1_step(previous, y)
        return x, sum(site["fn"].log_prob(site["value"]) for site in trace.values())

    run = simulate(handlers.substitute(lambda: sf.scan(step, 0.0, YS), {"x": XS}))
    assert_close(run.output[1].sum(), ar1_joint(XS, YS))


def test_two_outer_traces_record_the_same_series():
    inner = handlers.trace(partial(ar1, sf))
    outer = trace_of(inner)
    assert inner.trace["x"]["value"].shape == (T,)
    assert_close(inner.trace["x"]["value"], outer["x"]["value"])


def test_collapse_is_refused():
    def model():
        with handlers.collapse():
            standard_normal_rows(YS)

    with refused("collapse"):
        trace_of(model)
