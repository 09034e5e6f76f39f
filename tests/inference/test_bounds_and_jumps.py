"""What stock inference would get wrong in silence: bounds that run out, jumps, moving supports."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import NUTS, SVI, Predictive, Trace_ELBO, autoguide
from support.runs import fit

import scanflow as sf

KEY = jax.random.key(0)


def counted(goal, bound, **options):
    return sf.while_loop(lambda n: n < goal, lambda n: n + 1, 0.0, max_steps=bound, **options)


def filled(goal, bound):
    def step(kept, t):
        return kept.append(t, when=t < goal), None

    return sf.scan(step, sf.Buffer.empty(bound, 0.0), jnp.arange(30.0))[0]


def collected(goal, bound):
    return filled(goal, bound).length


PLACES = {
    "alone": lambda count, goal: count(goal),
    "in a map": lambda count, goal: sf.map(count, jnp.stack([goal, 1.0])).sum(),
    "in a branch": lambda count, goal: sf.cond(goal > 0, count, jnp.zeros_like, goal),
}
each_bound = pytest.mark.parametrize(
    ("count", "message"), [(counted, "max_steps=10"), (collected, "capacity of 10")]
)


def model_of(count, bound, place=PLACES["alone"]):
    def model():
        goal = sample("goal", dist.Uniform(15, 20))
        sample("y", dist.Normal(place(lambda goal: count(goal, bound), goal), 10), obs=15.0)

    return model


def draws_of(model):
    draws = jax.block_until_ready(fit(NUTS(model), warmup=2, draws=3).get_samples())
    jax.effects_barrier()
    return draws


@pytest.mark.slow_after(1)
@each_bound
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_bound_that_runs_out_under_mcmc_warns(count, message, place):
    with pytest.warns(UserWarning, match=message):
        assert set(draws_of(model_of(count, 10, place))) == {"goal"}


@each_bound
def test_a_bound_that_runs_out_in_posterior_raises(count, message):
    with pytest.raises(ValueError, match=message):
        sf.Posterior(model_of(count, 10), {"goal": np.array([9.5, 10.5])}).replicate(KEY)
    enough = sf.Posterior(model_of(count, 10), {"goal": np.array([9.5, 10])})
    assert enough.replicate(KEY)["y"].count() == 2


@each_bound
def test_a_bound_that_runs_out_in_one_prediction_warns(count, message):
    with pytest.warns(UserWarning, match=message):
        jax.block_until_ready(Predictive(model_of(count, 10), {"goal": jnp.array([9.0, 11])})(KEY))
        jax.effects_barrier()


def with_status(goal, bound):
    return counted(goal, bound, with_status=True)[0]


def asked(goal, bound):
    return 1.0 * filled(goal, bound).overflowed


def not_taken(count, goal):
    return sf.cond(goal < 0, count, jnp.zeros_like, goal)


@pytest.mark.parametrize(
    "model",
    [
        model_of(counted, 20),
        model_of(counted, 10, not_taken),
        model_of(collected, 10, not_taken),
        model_of(with_status, 10),
        model_of(asked, 10),
    ],
    ids=["enough", "dead loop", "dead buffer", "status", "overflowed"],
)
def test_no_warning_if_nothing_live_ran_out_or_the_model_asks(model, recwarn):
    jax.block_until_ready(Predictive(model, {"goal": jnp.array([16.0, 20])})(KEY))
    jax.effects_barrier()
    assert not recwarn


def start_svi(model, guide=autoguide.AutoNormal):
    return SVI(model, guide(model), numpyro.optim.Adam(0.1), Trace_ELBO()).init(KEY)


def seen(x):
    sample("y", dist.Normal(x), obs=1.0)


def left_at(x):
    sf.scan(lambda _, __: (sf.break_if(x > 0), seen(x)), None, length=2)


@sf.early_return
def returned_at(x):
    sf.return_if(x > 0)
    seen(x)


DECISIONS = {
    "exit": left_at,
    "until": lambda x: sf.scan(lambda c, _: (c + x, seen(c)), 0.0, length=3, until=lambda c: c > 0),
    "branch": lambda x: sf.cond(x > 0, lambda: seen(1.0), lambda: seen(5.0)),
    "branch without sites": lambda x: seen(sf.cond(x > 0, lambda: 1.0, lambda: 5.0)),
    "return": returned_at,
}


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("decide", DECISIONS.values(), ids=DECISIONS)
def test_svi_warns_of_a_jump_in_a_latent_and_of_none_in_data(decide):
    with pytest.warns(UserWarning, match="'x' is continuous and decides"):
        start_svi(lambda: decide(sample("x", dist.Normal())))
    start_svi(lambda: (sample("x", dist.Normal()), decide(jnp.array(-1.0))))


def bounded(low):
    return sample("x", dist.Uniform(low, low + 1))


def by_branch(x):
    sf.cond(x > 0, lambda: bounded(0.0), lambda: sample("x", dist.Exponential()))


SUPPORTS = {
    "carry": lambda x: sf.scan(lambda last, _: (bounded(last), None), 0.0, length=2),
    "outer latent": lambda x: sf.scan(lambda _, __: (None, bounded(x)), None, length=2),
    "map": lambda x: sf.map(bounded, x * jnp.ones(2)),
    "branch": by_branch,
}


@pytest.mark.parametrize("guide", [autoguide.AutoNormal, autoguide.AutoDiagonalNormal])
@pytest.mark.parametrize("draw", SUPPORTS.values(), ids=SUPPORTS)
def test_an_autoguide_refuses_a_support_that_follows_a_latent(draw, guide):
    with pytest.raises(ValueError, match="'x': an autoguide keeps the support"):
        start_svi(lambda: draw(sample("low", dist.Normal())), guide)


def test_an_autoguide_accepts_a_support_that_follows_the_data():
    def model():
        sf.scan(lambda _, low: (None, bounded(low)), None, np.array([0.0, 10]))

    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
    assert np.floor(guide.median(svi.get_params(svi.init(KEY)))["x"]).tolist() == [0, 10]
