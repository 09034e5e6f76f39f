import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import sample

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
