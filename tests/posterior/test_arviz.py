"""`to_arviz`, on whichever ArviZ is installed."""

import sys

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, infer, plate, sample
from scipy import stats
from support.runs import fit

import scanflow as sf

KEY = jax.random.key(0)
LIVE = np.arange(6)[:, None] < [6, 4, 2, 5]
Y = np.where(LIVE, np.random.default_rng(0).normal(size=LIVE.shape), np.nan).astype("float32")


def by_plate(y):
    mean = sample("mean", dist.Normal())

    def step(_, y_t):
        sf.break_if(jnp.isnan(y_t))
        with plate("person", 4):
            sample("wobble", dist.Normal())
            sample("y", dist.Normal(mean), obs=y_t)
        return None, None

    sf.scan(step, None, y, name="week")


def by_map(y):
    gap = sample("gap", dist.LogNormal())

    def step(state, y_t):
        sf.break_if(jnp.isnan(y_t))
        state = sample("state", dist.Bernoulli(0.3 + 0.4 * state), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(gap * state), obs=y_t)
        return state, None

    sf.map(lambda y: sf.scan(step, 0, y), y.T, name="person")
    sf.scan(lambda _, x: (None, sample("other", dist.Normal(), obs=x)), None, np.zeros(3))


@pytest.fixture(scope="module")
def posterior():
    return sf.Posterior(
        by_plate,
        fit(
            infer.NUTS(by_plate), Y, warmup=100, draws=200, num_chains=2, chain_method="sequential"
        ),
        Y,
    )


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # ArviZ warns of the NaN at dead entries
def test_axes_entries_and_every_tool(posterior):
    data = posterior.to_arviz(KEY, coords={"person": list("abcd")})
    assert (
        data.posterior["wobble"].dims
        == data.posterior["week_active"].dims
        == ("chain", "draw", "week", "person")
    )
    assert (np.isnan(data.posterior["wobble"].values) == ~LIVE).all()
    assert data.sample_stats["diverging"].shape == (2, 200)
    terms = data.log_likelihood["y"]
    expected = stats.norm.logpdf(Y[LIVE], data.posterior["mean"].values[..., None])
    assert_allclose(terms, expected, rtol=1e-5)
    assert terms["y_entry"].values[-1] == "5, a" and terms["y_person"].values[-1] == "a"

    loo = az.loo(data, pointwise=True)
    assert loo.n_data_points == LIVE.sum() and (loo.pareto_k < 0.7).all()
    assert "mean" in az.summary(data).index and len(az.compare({"a": data, "b": data})) == 2
    plt.switch_backend("agg")
    az.plot_trace(data, var_names=["mean"])
    az.plot_ppc(data, num_pp_samples=5) if az.__version__[0] == "0" else az.plot_ppc_dist(
        data, num_samples=5
    )
    plt.close("all")

    by_person = posterior.to_arviz(KEY, unit="person")
    assert az.loo(by_person).n_data_points == 4
    assert_allclose(by_person.log_likelihood["y"].sum("person"), expected.sum(-1), rtol=1e-5)


@pytest.mark.slow
def test_states_are_recovered_and_unnamed_loops_of_other_lengths_stay_apart():
    data = sf.Posterior(by_map, {"gap": np.ones(3)}, Y).to_arviz(KEY, unit="person")
    assert data.posterior["state"].dims == ("chain", "draw", "person", "time")
    assert (np.isnan(data.posterior["state"].values) == ~LIVE.T).all()
    assert data.observed_data["other"].dims == ("time_2",)
    with pytest.raises(ValueError, match="'state'.*sf.Posterior"):
        infer.log_likelihood(by_map, {"gap": np.ones(3)}, Y)


@pytest.mark.slow
def test_entries_that_a_latent_decides_need_a_unit():
    def model():
        def step(_, y):
            sf.break_if(sample("gone", dist.Bernoulli(0.2)) == 1)
            return None, sample("y", dist.Normal(), obs=y)

        sf.map(lambda y: sf.scan(step, None, y), np.zeros((2, 3)))

    with pytest.raises(ValueError, match="'y'.*unit="):
        sf.Posterior(model, {}).to_arviz(KEY)
    assert sf.Posterior(model, {}).to_arviz(KEY, unit="unit").log_likelihood["y"].shape == (1, 1, 2)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "persons"}, "'persons' is none of"),
        ({"coords": {"person": "abc"}}, "3 labels for 'person'"),
        ({"dims": {"mean": ["x"]}}, "'mean'"),
    ],
)
def test_names_that_do_not_fit(posterior, options, message):
    with pytest.raises(ValueError, match=message):
        posterior.to_arviz(KEY, **options)


def test_without_arviz(posterior, monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ImportError, match="pip install arviz"):
        posterior.to_arviz(KEY)


def test_a_latent_exit_needs_a_unit_even_if_every_draw_agrees():
    def model():
        limit = numpyro.sample("limit", dist.Normal())

        def step(_, y):
            sf.break_if(y > limit)
            return None, numpyro.sample("y", dist.Normal(), obs=y)

        sf.scan(step, None, np.array([0.0, 1.0, 9.0]))

    with pytest.raises(ValueError, match="a latent decides which entries of 'y'"):
        sf.Posterior(model, {"limit": np.array([2.0, 3.0])}).to_arviz(jax.random.key(0))


def regimes(y, chooser, second):
    limit = sample("limit", dist.Normal())

    def step(last, y_t):
        is_high = last > limit if chooser == "latent" else sample("high", dist.Bernoulli(0.5)) == 1
        low = {
            "alike": lambda: sf.observe("y", dist.Normal(-1), y_t),
            "absent": lambda: y_t,
            "with other gaps": lambda: sf.observe("y", dist.Normal(-1), y_t, missing=y_t > 1),
        }[second]
        sf.cond(is_high, lambda: sf.observe("y", dist.Normal(1), y_t), low)
        return jnp.nan_to_num(y_t), None

    sf.scan(step, 0.0, y)


@pytest.mark.slow
@pytest.mark.parametrize("chooser", ["latent", "state"])
@pytest.mark.parametrize("y", [[1.0, 0.3, 2.0], [1.0, np.nan, 2.0]], ids=["whole", "with a gap"])
def test_a_site_needs_no_unit_if_every_branch_reaches_it_alike(chooser, y):
    y, draws = np.array(y, "float32"), {"limit": np.array([0.5])}
    terms = sf.Posterior(regimes, draws, y, chooser, "alike").to_arviz(KEY).log_likelihood["y"]
    high = np.array([0, 1, 0]) if chooser == "latent" else 0.5
    expected = np.log(high * stats.norm.pdf(y, 1) + (1 - high) * stats.norm.pdf(y, -1))
    assert_allclose(terms[0, 0], expected[~np.isnan(y)], rtol=1e-5)
    for second in ("absent", "with other gaps"):
        with pytest.raises(ValueError, match="a latent decides which entries of 'y'"):
            sf.Posterior(regimes, draws, y, chooser, second).to_arviz(KEY)


def test_a_unit_that_names_axes_of_two_lengths_is_refused():
    def model():
        sf.map(lambda y: sample("treated", dist.Normal(), obs=y), np.zeros(3), name="person")
        sf.map(lambda y: sample("control", dist.Normal(), obs=y), np.zeros(2), name="person")

    with pytest.raises(ValueError, match="'control' has a 'person' of another length"):
        sf.Posterior(model, {}).to_arviz(KEY, unit="person")


def test_a_law_that_cannot_be_drawn_has_a_likelihood_and_no_replicates():
    class Squares(dist.Distribution):
        support = dist.constraints.real

        def log_prob(self, value):
            return -(value**2)

    def model():
        sf.scan(lambda _, y: (None, sample("y", Squares(), obs=y)), None, np.arange(3.0))

    posterior = sf.Posterior(model, {})
    for one_step in (False, True):
        with pytest.raises(NotImplementedError, match="'y'.*Squares has no `sample`"):
            posterior.replicate(KEY, one_step=one_step)
    with pytest.warns(UserWarning, match="leaves the replicates out: site 'y'"):
        assert_allclose(posterior.to_arviz(KEY).log_likelihood["y"], [[[0, -1, -4]]])


def test_large_integers_beside_a_gap_stay_exact():
    y, missing = 2**24 + np.array([1, 0, 3]), np.array([False, True, False])

    def model():
        law = dist.Poisson(sample("rate", dist.LogNormal()))
        sf.scan(
            lambda _, row: (None, sf.observe("y", law, row[0], missing=row[1])), None, (y, missing)
        )

    found = sf.Posterior(model, {"rate": np.full(2, 2.0**24)}).to_arviz(KEY)
    np.testing.assert_array_equal(found["observed_data"]["y"], y[~missing])


def test_entries_under_a_mask_are_not_scored():
    def model():
        mean = sample("mean", dist.Normal())
        with plate("person", 4), handlers.mask(mask=LIVE[3]):
            sample("y", dist.Normal(mean), obs=np.nan_to_num(Y[3]))

    found = sf.Posterior(model, {"mean": np.full(2, 0.5)}).to_arviz(KEY)
    assert_allclose(found["log_likelihood"]["y"][0, 0], stats.norm(0.5).logpdf(Y[3, LIVE[3]]), 1e-5)


def test_scoped_names():
    model = handlers.scope(
        lambda: sample("y", dist.Normal(sample("mu", dist.Normal())), obs=1.0), "a"
    )
    found = sf.Posterior(model, {"a/mu": np.arange(3.0)}).to_arviz(KEY)
    name = "a.mu"
    assert_allclose(found["posterior"][name], [[0, 1, 2]])
