"""Plates inside the step and around the loop, subsampled ones included."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, param, plate, sample, subsample
from scipy.stats import norm
from support import unrolled
from support.agreement import assert_means_python, assert_same_simulation
from support.runs import assert_close, density, simulate, trace_of
from support.toy_models import PANEL, XS, T, ar1, ar1_step

import scanflow as sf


def plate_around_loop(loops, width, **options):
    with plate("series", width):
        return loops.scan(ar1_step, jnp.zeros(width), PANEL[:, :width], **options)


def plate_inside_step(loops, width, **options):
    def step(previous, row):
        with plate("series", width):
            return ar1_step(previous, row)

    return loops.scan(step, jnp.zeros(width), PANEL[:, :width], **options)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("width", "strategy"), [(3, "auto"), (T, "auto"), (T, "sequential")])
@pytest.mark.parametrize("program", [plate_around_loop, plate_inside_step])
def test_panel(program, width, strategy):
    run = assert_means_python(partial(program, width=width, strategy=strategy))
    assert run.values["x"].shape == (T, width)


def test_a_plate_gives_each_member_its_own_draws_from_a_scalar_init():
    def model():
        with plate("series", T):
            ar1(sf, None, length=T)

    assert len(np.unique(simulate(model).values["x"])) == T * T


def test_plates_on_both_sides_take_separate_dimensions():
    def program(loops):
        def step(_, x):
            shared = sample("shared", dist.Normal(x))
            with plate("members", 2):
                return None, sample("own", dist.LogNormal(shared))

        with plate("groups", 3):
            return loops.scan(step, None, XS)

    assert assert_means_python(program).values["own"].shape == (T, 2, 3)
    frames = trace_of(partial(program, sf))["own"]["cond_indep_stack"]
    assert {("members", -2, 2), ("groups", -1, 3)} <= {tuple(frame) for frame in frames}


def test_a_plate_with_an_explicit_dimension():
    def program(loops):
        with plate("rows", T, dim=-2):
            return loops.scan(lambda _, x: (None, sample("x", dist.Normal(x))), None, XS)

    assert assert_means_python(program).values["x"].shape == (T, T, 1)


def test_a_plate_object_made_before_the_loop():
    def program(loops):
        series = plate("series", 3)

        def step(previous, row):
            with series:
                return ar1_step(previous, row)

        return loops.scan(step, jnp.zeros(3), PANEL[:, :3])

    assert_means_python(program)


def test_members_of_an_outer_plate_exit_one_by_one():
    stops = np.array([2, 0, 4])

    def step(_, row):
        sf.break_if(row[0] == stops)
        sample("y", dist.Normal(), obs=row[1])
        return None, None

    def model():
        with plate("series", 3):
            sf.scan(step, None, (np.arange(T), PANEL[:, :3]))

    assert_close(density(model), norm.logpdf(PANEL[:, :3])[np.arange(T)[:, None] < stops].sum())


def minibatch_step(_, row):
    offset = param("offset", jnp.linspace(0, 1, T), event_dim=0)
    x = sample("x", dist.Normal(offset))
    sample("y", dist.Normal(x), obs=subsample(row, event_dim=0))


def subsample_inside_step(loops):
    def step(carry, row):
        with plate("series", T, subsample_size=2) as members:
            return minibatch_step(carry, row), members

    return loops.scan(step, None, PANEL)


def subsample_around_loop(loops):
    with plate("series", T, subsample_size=2) as members:
        return loops.scan(lambda *args: (minibatch_step(*args), members), None, PANEL)


each_subsampling = pytest.mark.parametrize(
    "program", [subsample_inside_step, subsample_around_loop]
)


@each_subsampling
def test_a_subsample_is_drawn_once_and_scaled(program):
    run = assert_same_simulation(partial(program, sf), partial(program, unrolled))
    assert_close(run.output[1], np.tile(run.values["series"], (T, 1)))


@each_subsampling
def test_a_subsample_can_be_given(program):
    members, xs = np.array([3, 1]), PANEL[:, :2]
    model = handlers.substitute(partial(program, sf), {"series": jnp.asarray(members)})
    terms = norm.logpdf(xs, members / (T - 1)) + norm.logpdf(PANEL[:, members], xs)
    assert_close(density(model, x=xs), T / 2 * terms.sum())
