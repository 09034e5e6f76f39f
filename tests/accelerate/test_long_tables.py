"""Ragged panels whose live entries run as one long loop."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, handlers, plate, sample
from numpyro.contrib import funsor
from numpyro.infer import NUTS
from numpyro.infer.util import log_density, potential_energy
from scipy import special, stats
from support.posteriors import assert_moments
from support.runs import fit

import scanflow as sf
from scanflow._compaction import compact
from scanflow._tuning import tuned

pytestmark = pytest.mark.slow_after(1)

T, N = 7, 5
RANDOM = np.random.default_rng(0)
TIMES = np.arange(T)[:, None]
FIRST, LAST = np.array([0, 2, 0, 4, 3]), np.array([7, 5, 1, 4, 6])
LIVE = (TIMES >= FIRST) & (TIMES < LAST)
Y = np.where(LIVE, RANDOM.normal(size=(T, N)), np.nan).astype("float32")
X = RANDOM.normal(size=(N, 2)).astype("float32")
GROUP = np.array([1, 0, 0, 1, 1])
POINT = {"w": np.array([0.4, -0.7], "float32"), "own": RANDOM.normal(size=N).astype("float32")}
LAYOUTS = [(layout, reverse) for layout in ("plate", "map") for reverse in (False, True)]


def panel(layout, reverse, step, init, y=Y):
    """`step(w, member, carry, t, y)` serves one member or all. Results have the members last."""
    w = sample("w", dist.Normal().expand([2]).to_event(1))
    member = sample("own", dist.Normal().expand([N]).to_event(1)), X, GROUP, FIRST, LAST

    def series(member, y):
        def entry(carry, row):
            sf.break_if(row[0] < member[3] if reverse else row[0] >= member[4])
            sf.continue_if(row[0] >= member[4] if reverse else row[0] < member[3])
            return step(w, member, carry, *row)

        return sf.scan(entry, init(member[0]), (jnp.arange(T), y), reverse=reverse)

    if layout == "plate":
        with plate("members", N):
            return series(member, y)
    carry, ys = sf.map(lambda row: series(*row), (member, jnp.asarray(y).T))
    return carry, None if ys is None else ys.T


def entries(reverse):
    """For each member, its live steps in the order in which they run."""
    return [(n, np.flatnonzero(LIVE[:, n])[:: -1 if reverse else 1]) for n in range(N)]


def prior(point):
    return sum(dist.Normal().log_prob(point[name]).sum() for name in POINT)


def long_loops():
    """Counts the long loops that are run, under any of NumPyro's tools."""
    return mock.patch.object(compact, "run_around", wraps=compact.run_around)


def compiled_density(model, point, is_packed=True, density=log_density):
    with long_loops() as runs:
        found = jax.jit(jax.value_and_grad(lambda x: density(model, (), {}, x)[0]))(point)
    assert runs.called == is_packed
    return found


def assert_same(found, expected):
    jax.tree.map(partial(assert_allclose, rtol=2e-4, atol=2e-5), found, expected)


UPDATES = {
    "a lag": lambda w, member, x, t, y: y,
    "a recurrence": lambda w, member, x, t, y: jnp.tanh(w[0] * x + y) + member[0],
    "a product": lambda w, member, x, t, y: x / 2 + member[1] @ w * t,
    "a lookup": lambda w, member, x, t, y: x * w[member[2]],
    "a custom derivative": lambda w, member, x, t, y: jax.nn.softplus(x - y) * w[1],
    "a small vector": lambda w, member, x, t, y: jnp.stack([x, y], -1).at[..., 0].add(1.0).max(-1),
    "a branch on data": lambda w, member, x, t, y: sf.cond(y > 0, jnp.sin, lambda x: w[0] * x, x),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize(("layout", "reverse"), [("plate", False), ("map", True)])
def test_density_outputs_and_last_carry(packing, name, layout, reverse):
    def step(w, member, x, t, y):
        sample("y", dist.StudentT(4, w[1] * x, jnp.exp(member[0])), obs=y)
        return UPDATES[name](w, member, x, t, y), x * w[0]

    def model():
        last, ys = panel(layout, reverse, step, jnp.cos)
        factor("after", last @ np.arange(N) + (ys * (TIMES + np.arange(N))).sum())

    def python(point):
        total, w = prior(point), point["w"]
        for n, steps in entries(reverse):
            member = point["own"][n], X[n], GROUP[n]
            x = jnp.cos(member[0])
            for t in steps:
                total += dist.StudentT(4, w[1] * x, jnp.exp(member[0])).log_prob(Y[t, n])
                total += x * w[0] * (t + n)
                x = UPDATES[name](w, member, x, t, Y[t, n])
            total += n * x
        return total

    assert_same(compiled_density(model, POINT), jax.jit(jax.value_and_grad(python))(POINT))


def test_second_derivatives_through_a_custom_rule(packing):
    def step(w, member, x, t, y):
        sample("y", dist.Normal(x), obs=y)
        return jnp.logaddexp(w[0] * x, y), None

    def python(w):
        total = prior(POINT | {"w": w})
        for n, steps in entries(False):
            x = POINT["own"][n]
            for t in steps:
                total, x = (
                    total + dist.Normal(x).log_prob(Y[t, n]),
                    jnp.logaddexp(w[0] * x, Y[t, n]),
                )
        return total

    def density(w):
        return log_density(panel, ("plate", False, step, jnp.asarray), {}, POINT | {"w": w})[0]

    assert_same(*(jax.jit(jax.hessian(f))(POINT["w"]) for f in (density, python)))


@pytest.mark.parametrize("mix", [jnp.mean, jnp.flip, jnp.cumsum, lambda x: x[GROUP]])
def test_members_that_read_each_other_are_not_packed(packing, mix):
    def step(w, member, x, t, y):
        sample("y", dist.Normal(mix(x)), obs=y)
        return w[0] * x + y, None

    x, expected = POINT["own"], prior(POINT)
    for t in range(T):
        expected += stats.norm.logpdf(Y[t], mix(x))[LIVE[t]].sum()
        x = np.where(LIVE[t], POINT["w"][0] * x + Y[t], x)
    model = partial(panel, "plate", False, step, jnp.asarray)
    assert_same(compiled_density(model, POINT, is_packed=False)[0], expected)


def walk(w, member, x, t, y, law=dist.Normal, method=None, gain=lambda x: x):
    x = sample("x", dist.Normal(w[0] * gain(x), jnp.exp(member[0])), infer={"accelerate": method})
    sf.observe("y", law(w[1] * x), jnp.where(t == 3, jnp.nan, y))
    return x, None


def python_walk(point, path, reverse, law=stats.norm, gain=lambda x: x):
    total, w = prior(point), point["w"]
    for n, steps in entries(reverse):
        x = np.cos(point["own"][n])
        for t in steps:
            total += stats.norm.logpdf(path[t, n], w[0] * gain(x), np.exp(point["own"][n]))
            x = path[t, n]
            total += 0 if t == 3 else law.logpdf(Y[t, n], w[1] * x)
    return total


@pytest.mark.parametrize(("layout", "reverse"), LAYOUTS[1:3])
def test_dead_latents_keep_their_pseudo_prior_and_a_trace_its_entries(packing, layout, reverse):
    model, path = partial(panel, layout, reverse, walk, jnp.cos), RANDOM.normal(size=(T, N))
    turned = np.transpose if layout == "map" else np.asarray
    point = POINT | {"x": turned(path).astype("float32")}
    expected = python_walk(POINT, path, reverse) + stats.norm.logpdf(path[~LIVE]).sum()
    assert_same(compiled_density(model, point)[0], expected)

    def terms(point):
        site = log_density(model, (), {}, point)[1]["y"]
        return site["fn"].log_prob(site["value"])

    expected = np.where(LIVE & (TIMES != 3), stats.norm.logpdf(Y, POINT["w"][1] * path), 0)
    assert_same(jax.jit(terms)(point), turned(expected))


@pytest.mark.parametrize(("layout", "reverse"), LAYOUTS[::3])
def test_packed_coordinates(packing, layout, reverse):
    fast = sf.accelerate(panel, layout, reverse, partial(walk, method="pack"), jnp.cos)
    model = partial(fast, layout, reverse, partial(walk, method="pack"), jnp.cos)
    point = POINT | {"x_packed": RANDOM.normal(size=LIVE.sum()).astype("float32")}
    path = handlers.trace(handlers.substitute(model, point)).get_trace()["x"]["value"]
    expected = python_walk(POINT, path.T if layout == "map" else path, reverse)
    assert_same(compiled_density(model, point)[0], expected)


@pytest.mark.parametrize(("layout", "reverse"), LAYOUTS[1:3])
def test_a_chain_that_is_integrated_out(packing, layout, reverse):
    expected, (a, b) = prior(POINT), POINT["w"]
    for n, steps in entries(reverse):
        ages, seen = np.arange(len(steps)), steps != 3
        shocks = np.tril(a ** (ages[:, None] - ages)) * np.exp(POINT["own"][n]) * b
        mean = b * a ** (ages + 1) * np.cos(POINT["own"][n])
        covariance = shocks[seen] @ shocks[seen].T + np.eye(seen.sum())
        if seen.any():
            expected += stats.multivariate_normal.logpdf(Y[steps[seen], n], mean[seen], covariance)
    fast = sf.accelerate(partial(panel, layout, reverse, walk, jnp.cos))
    assert_same(compiled_density(fast, POINT)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "reverse"), LAYOUTS[1:3])
def test_a_whitened_chain_is_the_same_map_packed_and_padded(packing, layout, reverse):
    step = partial(walk, law=dist.Logistic, method="whiten", gain=jnp.sin)
    fast = sf.accelerate(partial(panel, layout, reverse, step, jnp.cos))
    z = RANDOM.normal(size=LIVE.sum()).astype("float32")

    def path(z):
        trace = handlers.trace(handlers.substitute(fast, POINT | {"x_white": z})).get_trace()
        return trace["x"]["value"].T if layout == "map" else trace["x"]["value"]

    with tuned(worth_compacting=2**30):
        values, jacobian = jax.jit(lambda z: (path(z), jax.jacfwd(path)(z)))(z)
    expected = python_walk(POINT, values, reverse, stats.logistic, np.sin)
    expected += np.linalg.slogdet(jacobian[LIVE])[1]
    assert_same(compiled_density(fast, POINT | {"x_white": z})[0], expected)


@pytest.mark.parametrize(
    ("layout", "reverse", "is_read"),
    [("plate", True, False), ("plate", False, True), ("map", False, False)],
)
def test_a_chain_that_is_summed_out(packing, layout, reverse, is_read):
    def step(w, member, state, t, y):
        state = sample("state", dist.Bernoulli(logits=w[state] + member[0]))
        wild = sample("wild", dist.Bernoulli(0.2))
        sample("y", dist.Normal(state, 1 + wild), obs=y)
        return state, None

    def model():
        last, _ = panel(layout, reverse, step, lambda own: np.zeros(own.shape, int))
        if is_read:
            with plate("members", N):
                sample("end", dist.Normal(last), obs=2.0)

    expected = prior(POINT)
    for n, steps in entries(reverse):
        up, weights = special.expit(POINT["w"] + POINT["own"][n]), np.array([1.0, 0])
        for t in steps:
            emissions = stats.norm.pdf(Y[t, n], [[0], [1]], [1, 2]) @ [0.8, 0.2]
            weights = weights @ np.stack([1 - up, up], 1) * emissions
        expected += np.log(weights @ (stats.norm.pdf(2, [0, 1]) if is_read else [1, 1]))
    summed = funsor.enum(funsor.config_enumerate(model), -2)
    assert_same(compiled_density(summed, POINT, density=funsor.log_density)[0], expected)


@pytest.mark.parametrize("layout", ["plate", "map"])
def test_work_follows_the_live_entries_and_a_full_panel_stays_as_it_is(
    processor, optimised, layout
):
    def model(lengths):
        w = sample("w", dist.Normal())

        def series(length):
            def step(_, t):
                sf.break_if(t >= length)
                return None, sample("y", dist.Normal(jnp.sin(w * t * length)), obs=0.0)

            sf.scan(step, None, jnp.arange(100))

        with plate("members", len(lengths) if layout == "plate" else 1):
            series(lengths) if layout == "plate" else sf.map(series, lengths)

    def work(lengths):
        gradient = jax.grad(partial(potential_energy, model, (lengths,), {}))
        with long_loops() as runs:
            cost = jax.jit(gradient).lower({"w": 1.0}).compile().cost_analysis()
        return cost["transcendentals"], runs.called

    sparse, full = work(np.r_[100, np.arange(99) % 10]), work(np.arange(100) % 10 + 90)
    assert sparse[1] and not full[1]
    assert sparse[0] < full[0] / 10


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "fewest"), [("plate", 61), ("map", 48)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_nuts_on_both_sides_of_the_least_work(processor, optimised, layout, fewest, is_packed):
    members = fewest if is_packed else fewest - 1
    lengths = np.r_[64, np.arange(members - 1) % 12]
    doses, y = np.random.default_rng(0).normal(size=(2, 64, members)).astype("float32")
    y[np.arange(64)[:, None] >= lengths] = np.nan

    def model():
        w = sample("w", dist.Normal())

        def series(length, doses, y):
            def step(x, row):
                sf.break_if(row[0] >= length)
                x = x / 2 + w * row[1]
                sample("y", dist.Normal(x), obs=row[2])
                return x, None

            sf.scan(step, 0.0, (np.arange(64), doses, y))

        if layout == "plate":
            with plate("members", members):
                series(lengths, doses, y)
        else:
            sf.map(lambda own: series(*own), (lengths, doses.T, y.T))

    # The state is `w` times a known slope, so the posterior is normal.
    precision, shift = 1.0, 0.0
    for n, length in enumerate(lengths):
        slope = 0.0
        for t in range(length):
            slope = slope / 2 + doses[t, n]
            precision, shift = precision + slope**2, shift + slope * y[t, n]

    with long_loops() as runs:
        draws = fit(NUTS(model), draws=2000).get_samples()["w"]
    assert runs.called == is_packed
    assert_moments(draws, shift / precision, precision**-0.5)
