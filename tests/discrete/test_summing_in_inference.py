"""Stock NUTS, SVI and handlers around a chain whose states are summed out."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.funsor import config_enumerate, enum
from numpyro.infer import NUTS, TraceEnum_ELBO
from numpyro.infer.util import initialize_model
from scipy import stats
from support import runs
from support.brute_force import BruteForce, on_scanflow, summed_log_density
from support.small_chains import PANEL, PARAMS, SERIES, Chain, hmm

import scanflow as sf

pytestmark = pytest.mark.usefixtures("float64")


def log_density_of(program, params=PARAMS):
    return jax.jit(lambda params: summed_log_density(program, params))(params)


def panel_with_shared_start(m):
    chain = Chain(m)
    start = m.sample("start", m.Bernoulli(0.3))

    def subject(series):
        chain.emit(m.scan(chain.step, start, series)[0], 0.2, "end")

    with m.plate("subjects", 2):
        m.broadcast(subject, PANEL[:2])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model", [hmm, panel_with_shared_start])
def test_trace_enum_elbo_with_a_point_guide_is_the_summed_density(model):
    def elbo(params):
        def guide():
            for name, value in params.items():
                numpyro.sample(name, dist.Delta(value))

        return -TraceEnum_ELBO().loss(jax.random.key(0), {}, on_scanflow(model), guide)

    value, gradient = jax.jit(jax.value_and_grad(elbo))(PARAMS)

    truth = BruteForce(model, PARAMS)
    assert_allclose(value, truth.log_density)
    assert_allclose(gradient["tilt"], truth.gradient("tilt"), rtol=1e-6)


def test_nuts_potential_has_only_the_continuous_coordinates():
    def model(m):
        chain = Chain(m)

        def step(carry, y):
            state = chain.move(carry[0])
            drift = m.sample("drift", m.Normal(0.6 * carry[1], 1.2))
            chain.emit(state + drift, y)
            return (state, drift), None

        m.scan(step, (0, 0.0), SERIES)

    start = jax.jit(lambda key: initialize_model(key, on_scanflow(model)).param_info)(
        jax.random.key(0)
    )

    assert jax.tree.map(jnp.shape, start.z) == {"tilt": (), "gap": (), "drift": (4,)}
    truth = BruteForce(model, jax.device_get(start.z))
    assert_allclose(-start.potential_energy, truth.log_density)
    assert_allclose(-start.z_grad["drift"], truth.gradient("drift"), rtol=1e-6)


def test_continuous_latent_after_an_exit_on_the_state_is_a_standard_normal():
    def model():
        def step(_, y):
            sf.break_if(numpyro.sample("stop", dist.Bernoulli(0.3)) == 1)
            numpyro.sample("x", dist.Normal(y, 0.5))
            return None, None

        sf.scan(step, None, SERIES)

    x = np.array([0.5, -1.0, 0.7, 0.1])
    live, dead = stats.norm.pdf(x, SERIES, 0.5), stats.norm.pdf(x)
    by_length = [0.7**n * 0.3 ** (n < 4) * live[:n].prod() * dead[n:].prod() for n in range(5)]
    assert_allclose(log_density_of(model, {"x": x}), np.log(sum(by_length)))


@pytest.mark.slow
def test_get_samples_leaves_out_what_depends_on_a_summed_state():
    def model():
        gap = numpyro.sample("gap", dist.HalfNormal())

        def step(previous, y):
            marks = {"enumerate": "parallel"}
            state = numpyro.sample("z", dist.Bernoulli(0.2 + 0.5 * previous), infer=marks)
            numpyro.deterministic("scaled", gap * y)
            numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", gap * state)), obs=y)
            return state, None

        sf.scan(step, 0, SERIES, until=lambda state: state == 1, name="life")
        numpyro.deterministic("double", 2 * gap)

    samples = runs.fit(NUTS(model, max_tree_depth=2), warmup=3, draws=3).get_samples()

    # `scaled` reads no state, but whether its step runs at all does.
    assert set(samples) == {"gap", "double"}
    assert_allclose(samples["double"], 2 * samples["gap"])


def test_the_step_sees_plain_values_and_the_trace_has_no_helper_sites():
    shapes = set()

    def model(m):
        chain = Chain(m)

        def step(previous, y):
            state, _ = chain.step(previous, y)
            shapes.update([jnp.shape(previous), jnp.shape(state)])
            return state, None

        m.scan(step, 0, SERIES)

    enumerated = enum(config_enumerate(on_scanflow(model)), -1)
    traced = handlers.trace(handlers.substitute(enumerated, PARAMS))
    jax.eval_shape(lambda: traced())

    assert shapes == {()}
    assert not [name for name in traced.trace if "_PREV_" in name]


def test_scope_renames_the_chain():
    params = {f"a/{name}": value for name, value in PARAMS.items()}
    scoped = handlers.scope(on_scanflow(hmm), "a")

    truth = BruteForce(hmm, PARAMS)
    assert_allclose(log_density_of(scoped, params), truth.log_density)
    truth.assert_best({"z": np.asarray(jax.jit(lambda p: sf.viterbi(scoped, p))(params)["a/z"])})


@pytest.mark.parametrize("observed", [4, 2])
def test_condition_observes_the_steps_that_it_covers(observed):
    unobserved = on_scanflow(lambda m: hmm(m, None, length=4))
    program = handlers.seed(handlers.condition(unobserved, {"y": SERIES[:observed]}), 0)
    truth = BruteForce(lambda m: hmm(m, SERIES[:observed]), PARAMS)
    assert_allclose(log_density_of(program), truth.log_density)


def test_conditioned_states_are_not_summed():
    path = {"z": np.array([1, 0, 0, 1])}
    truth = BruteForce(hmm, PARAMS)
    got = log_density_of(handlers.condition(on_scanflow(hmm), path))
    assert_allclose(got, truth.log_joints[truth.index_of(path)])


def unrolled_scan(step, carry, series):
    for t, y in enumerate(series):
        with handlers.scope(prefix=f"step{t}", hide_types=["plate"]):
            carry, _ = step(carry, y)


def scaled_chain(scan):
    with handlers.scale(scale=2.5):
        scan(tempered_step, 0, SERIES)


def tempered_step(previous, y, temper=1.0):
    state = numpyro.sample("z", dist.Bernoulli(0.2 + 0.5 * previous))
    with handlers.scale(scale=temper):
        numpyro.sample("y", dist.Normal(state), obs=y)
    return state, None


def scaled_emissions(scan):
    scan(lambda previous, y: tempered_step(previous, y, temper=0.4), 0, SERIES)


def subsampled_subjects(scan):
    with handlers.substitute(data={"subjects": jnp.array([2, 0])}):
        with numpyro.plate("subjects", 3, subsample_size=2) as rows:
            scan(tempered_step, 0, jnp.asarray(PANEL)[:, rows])


@pytest.mark.parametrize("model", [scaled_chain, scaled_emissions, subsampled_subjects])
def test_scale_and_subsampling_match_the_unrolled_program_or_are_refused(model):
    expected = log_density_of(lambda: model(unrolled_scan), {})
    try:
        got = log_density_of(lambda: model(sf.scan), {})
    except (ValueError, NotImplementedError) as refusal:
        assert "scale" in str(refusal) or "subsampl" in str(refusal)
    else:
        assert_allclose(got, expected)
