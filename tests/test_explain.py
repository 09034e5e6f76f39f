from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample

import scanflow as sf

Y = jnp.array([0.5, -1.0, 2.0, jnp.nan])


def smoothing(y, name="y"):
    weight = sample("weight", dist.Beta(2, 2))

    def step(carry, y_t):
        sf.break_if(jnp.isnan(y_t))
        sample(name, dist.Normal(carry["level"] + carry["last"]), obs=y_t)
        return {"level": jnp.tanh(weight * carry["level"] + y_t), "last": y_t}, None

    sf.scan(step, {"level": 0, "last": 0.0}, y)


def test_names_the_leaf_that_forces_a_loop_and_counts_live_entries():
    _, path, *_, promotion, _, row = str(sf.explain(smoothing, Y)).splitlines()
    assert "sequential over carry['level'] (" in path
    assert "carry['level'] from int32[] to float32[]" in promotion
    assert row.split() == ["y", "observed", "(4,)", "3", "of", "4"]


def test_lists_a_loop_once_and_before_its_branch():
    def model():
        def step(state, y_t):
            state = sample("state", dist.Bernoulli(0.2 + 0.5 * state))
            sf.cond(state == 1, lambda: sample("y", dist.Normal(), obs=y_t), lambda: 0.0)
            return state, None

        sf.scan(step, 0.0, Y[:3])

    text = str(sf.explain(model))
    assert [text.count("sf.scan"), text.count("sf.cond")] == [1, 1]
    assert text.index("'state' summed out over 2 states") < text.index("sf.cond")


def test_says_all_at_once_when_no_leaf_recurs():
    def model():
        sf.scan(lambda x, _: (sample("x", dist.Normal(x)), None), 0.0, length=5)

    assert "path: all at once" in str(sf.explain(model))


def test_html_escapes_site_names():
    html = sf.explain(smoothing, Y, name="<b>y</b>")._repr_html_()
    assert "&lt;b&gt;y&lt;/b&gt;" in html and "<b>" not in html


LENGTHS = 1 + np.arange(128) % 5


def panel(lengths=LENGTHS, steps=64, update=lambda x: x, drift=0, through="plate"):
    weight = sample("weight", dist.Normal())

    def series(length):
        def step(state, t):
            sf.break_if(t >= (length + drift * weight if drift else length))
            sample("y", dist.Normal(weight * state), obs=1.0)
            return update(weight * state), None

        sf.scan(step, jnp.ones(np.shape(length)), np.arange(steps))

    return sf.map(series, lengths) if through == "map" else series(lengths)


def scanning(step, init=0.0, xs=Y[:3], **options):
    return lambda: sf.scan(partial(step, sample("a", dist.Normal())), init, xs, **options)


def hidden(a, state, y):
    state = sample("state", dist.Bernoulli(0.2 + 0.5 * state))
    sf.break_if(state > y)
    return state, None


def until_high(a, state, y):
    sf.break_if(state > a)
    return jnp.tanh(state + 1), state


def wide_level(a, state, y):
    state = sample("x", dist.Normal(state[::-1]).to_event(1))
    return state, sample("y", dist.Normal(state.sum()), obs=y)


COMPACT = "cannot evaluate only the live entries: "
DECLINES = [
    (partial(panel, steps=8), COMPACT + "the padded panel has fewer than 100000 operations"),
    (
        partial(panel, steps=8, through="map"),
        COMPACT + "the padded panel has fewer than 100000 operations",
    ),
    (partial(panel, LENGTHS + 45), COMPACT + "75% of the entries are live"),
    (partial(panel, LENGTHS + 45, through="map"), COMPACT + "75% of the entries are live"),
    (partial(panel, update=lambda x: x - x.mean()), COMPACT + "the members may read each other"),
    (handlers.scale(panel, 2.0), COMPACT + "'y' is scaled"),
    (
        partial(panel, drift=1),
        COMPACT + "the exits depend on a latent",
    ),
    (lambda: sf.cond(jnp.array(True), panel, lambda: None), COMPACT + "it is inside another"),
    (scanning(until_high), "cannot find the exits while tracing: they depend on a latent"),
    (scanning(until_high), "cannot skip the steps after the exit: the loop has no more than"),
    (
        scanning(until_high, xs=None, length=999),
        "independent of the bound: every step has a site or an output",
    ),
    (
        scanning(lambda a, x, y: (jnp.tanh(a * x), x)),
        "cannot solve carry in closed form: it passes through `tanh`",
    ),
    (
        scanning(lambda a, x, y: ((a * x[1], x[0]), x), (0.0, 1.0)),
        "it and another leaf read each other",
    ),
    (
        scanning(
            lambda a, kept, y: (kept.append(a + kept.data.sum()), None), sf.Buffer.empty(3, 0.0)
        ),
        "cannot write the rows of carry.data after the loop: the step reads it",
    ),
    (scanning(hidden), "out of the sum over states: the hidden states decide an exit"),
]


@pytest.mark.slow_after(6)
@pytest.mark.parametrize(("model", "sentence"), DECLINES, ids=[x[1] for x in DECLINES])
def test_an_optimisation_that_declines_says_why(model, sentence, processor):
    assert sentence in str(sf.explain(model))


def test_says_why_a_kalman_filter_is_not_unrolled(processor):
    fast = sf.accelerate(scanning(wide_level, np.zeros(3)))
    assert "cannot unroll the matrices of 'x': they have more than" in str(sf.explain(fast))


@pytest.mark.parametrize("through", ["plate", "map"])
def test_says_that_a_panel_is_compacted(through, processor):
    text = str(sf.explain(panel, through=through))
    assert "only the 381 live entries of 8192 are evaluated" in text and COMPACT not in text


def test_describes_a_model_whose_discrete_latents_need_gibbs_sampling():
    def model():
        z = sample("z", dist.Bernoulli(0.5))
        mean = jax.lax.cond(z == 1, lambda: 1.0, lambda: 0.0)
        sf.scan(lambda _, y: (None, sample("y", dist.Normal(mean), obs=y)), None, Y[:3])

    text = str(sf.explain(model))
    assert "path: all at once" in text and "cannot be summed out" in text
