"""Steps that hold solvers, references, buffers or None, and JAX's debugging modes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpy.testing import assert_allclose
from numpyro import handlers, infer, plate, sample
from scipy import stats
from support.runs import density, each_strategy, fit, trace_of

import scanflow as sf
from scanflow._tuning import tuned

NAN = np.nan


@pytest.fixture
def short_blocks():
    with tuned(first_block=2, block_growth=2, worth_blocks=0):
        yield


@pytest.mark.parametrize("bound", [4, 40])
def test_a_skipped_block_writes_nothing(bound, short_blocks):
    def collect(start):
        def body(carry):
            return 2 * carry[0] + 1, carry[1].append(carry[0])

        return sf.while_loop(
            lambda c: c[0] < 9, body, (start, sf.Buffer.empty(4, 0.0)), max_steps=bound
        )[1].data

    assert collect(1.0).tolist() == [1, 3, 7, 0]
    assert jax.jacrev(collect)(1.0).tolist() == [1, 2, 4, 0]


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_that_runs_until_its_exit_has_a_status_and_derivatives(
    reverse, short_blocks, checking_leaks
):
    def run(x):
        return sf.scan(
            lambda x, _: (x * x, None),
            x,
            length=7,
            reverse=reverse,
            until=lambda x: 3 * (x > 10),
            with_status=True,
        )

    last, _, status = run(jnp.array([2.0, 4.0, 1.0]))
    assert (last.tolist(), status.steps.tolist(), status.code.tolist()) == (
        [16, 16, 1],
        [2, 1, 7],
        [3, 3, 0],
    )
    assert status.active[:: -1 if reverse else 1, 0].tolist() == [True] * 2 + [False] * 5
    assert jax.jit(jax.hessian(lambda x: run(x)[0]))(2.0) == 48


@pytest.mark.parametrize("update", [jnp.tanh, lambda x: x + 1])
def test_dead_draws_are_those_of_every_strategy(update, short_blocks):
    def draws(strategy):
        def step(low, y):
            sf.break_if(jnp.isnan(y))
            sample("u", dist.Uniform(low, low + 1))
            return update(low), None

        return trace_of(lambda: sf.scan(step, 5.0, np.r_[1, 1, [NAN] * 9], strategy=strategy))["u"][
            "value"
        ]

    assert_allclose(draws("auto"), draws("sequential"), rtol=1e-6)


def test_one_plate_name_with_several_sizes():
    def step(_, __):
        for name, size in ("a", 2), ("b", 5), ("c", 2):
            with plate("data", size) as index:
                sample(name, dist.Normal(), obs=1.0 * index)
        return None, None

    assert_allclose(
        density(lambda: sf.scan(step, None, length=1)),
        stats.norm.logpdf([0, 1, 0, 1, *range(5)]).sum(),
        rtol=1e-6,
    )


def rounds_to_reach_one(x):
    """Bounded, so that a run on padding shows as a count and not as a hang."""
    return lax.while_loop(
        lambda c: ~(c[0] >= 1) & (c[1] < 10**6), lambda c: (2 * c[0], c[1] + 1), (x, 0)
    )[1]


def test_a_users_branch_guards_their_loop():
    def step(_, x):
        return None, lax.cond(x > 0, rounds_to_reach_one, lambda _: 0, x)

    assert "sequential" in str(sf.explain(lambda: sf.scan(step, None, np.array([0.3, 0.0]))))
    assert sf.map(lambda x: step(None, x)[1], np.array([0.3, 0.0])).tolist() == [2, 0]


def test_a_solver_does_not_run_on_a_stopped_elements_padding():
    def step(_, x):
        sf.break_if(jnp.isnan(x))
        return None, jax.vmap(rounds_to_reach_one)(x).max()

    assert sf.scan(step, None, np.array([[0.3, 0.1], [0.3, NAN]]))[1].tolist() == [4, 2]


@pytest.mark.parametrize(
    "size",
    [
        lambda m: jnp.linalg.eigh(m + m.mT)[1][..., 0, 0] * m[..., 0, 1],
        lambda m: jnp.linalg.solve(m, m[..., :1] ** 2).sum((-2, -1)),
        lambda m: jnp.linalg.pinv(m).sum((-2, -1)),
        lambda m: jnp.linalg.cholesky(m @ m.mT)[..., 1, 1],
    ],
)
def test_padding_through_factorisations(size):
    xs = np.random.default_rng(0).normal(size=(2, 3, 2, 2)).astype("float32")
    xs[1, 0], xs[1, 1, 0, 0] = NAN, NAN

    def ours(w):
        def step(total, m):
            sf.break_if(jnp.isnan(m[:, 0, 0]))
            return total + size(w * m) ** 2, None

        return sf.scan(step, jnp.zeros(3), xs)[0].sum()

    live = xs[np.isfinite(xs).all((2, 3))]
    expected = jax.jit(jax.grad(lambda w: (size(w * live) ** 2).sum()))(1.5)
    assert_allclose(jax.jit(jax.grad(ours))(1.5), expected, rtol=1e-3)


@each_strategy
def test_references_inside_a_step_and_from_outside(strategy):
    def run(xs):
        seen = jax.new_ref(jnp.zeros(()))

        def step(total, x):
            sf.break_if(x < 0)
            scratch = jax.new_ref(x)
            scratch[...] *= 2
            seen[...] += 1
            return total + scratch[...], None

        return sf.scan(step, 0.0, xs, strategy=strategy)[0], seen[...]

    xs = jnp.array([1.0, 2.0, -1.0, 5.0])
    assert run(xs) == jax.jit(run)(xs) == (6, 2)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "mode",
    [
        jax.debug_infs(True),
        jax.debug_nans(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ],
)
def test_debugging_modes_find_no_fault_of_scanflows(mode):
    def step(state, x):
        sf.break_if(x > 5)
        state = sf.cond(
            x > 1, lambda: sample("z", dist.Categorical(jnp.ones(2) / 2)), lambda: state
        )
        sample("y", dist.Normal(state.astype(float)), obs=x)
        return state, None

    def model():
        sf.scan(step, jnp.int32(0), np.float32([1, 2, 7]))

    with mode:
        assert sf.live(trace_of(model)["y"]).tolist() == [True, True, False]
        assert sf.viterbi(model, {})["z"][1] == 1


def test_strict_promotion_still_holds_for_the_users_own_code():
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        sf.scan(lambda c, x: (c, x * np.float32(2)), None, np.arange(3))


def test_a_site_in_until_is_refused_for_what_it_is():
    with pytest.raises(ValueError, match="site 'stop' is inside `until`"):
        trace_of(
            lambda: sf.scan(
                lambda c, _: (c, None),
                0,
                length=2,
                until=lambda _: sample("stop", dist.Bernoulli(0.5)),
            )
        )


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: sf.scan(lambda c, _: (c, None), 0, length=2**30 + 1), "length"),
        (lambda: sf.while_loop(jnp.isnan, jnp.sin, 0.0, max_steps=10**10), "max_steps"),
        (lambda: sf.Buffer.empty(2**20, np.zeros(2**11)), "capacity"),
    ],
)
def test_sizes_beyond_the_limits(make, name):
    with pytest.raises(ValueError, match=name):
        make()


@pytest.mark.parametrize("xs", [[1.0, 2.0, 4.0, 8.0], [-1.0, 1.0, -1.0, 2.0, 4.0, 8.0]])
def test_parts_of_the_carry_that_start_as_none(xs):
    def step(carry, x):
        if min(xs) < 0:
            sf.continue_if(x < 0)
        older, old = carry
        return (old, x), x + (0 if old is None else 10 * old) + (
            0 if older is None else 100 * older
        )

    last, ys = sf.scan(step, (None, None), np.array(xs))
    assert last == (4, 8) and ys[ys > 0].tolist() == [1, 12, 124, 248]


def test_a_traced_distribution_has_the_users_methods_in_plates_and_branches():
    xs = np.array([0.2, 0.5, 0.9], "float32")

    def step(_, x):
        with plate("members", 2):
            sf.cond(
                x > 0.3,
                lambda: sample("y", dist.Uniform(0.0, x)),
                lambda: sample("y", dist.Uniform(0.0, 2.0)),
            )
        return None, None

    fn, high = trace_of(lambda: sf.scan(step, None, xs))["y"]["fn"], np.array([[2], [0.5], [0.9]])
    assert_allclose(fn.cdf(0.1), np.tile(0.1 / high, 2), rtol=1e-6)
    assert_allclose(fn.support.upper_bound, high, rtol=1e-6)


def test_a_dict_that_is_both_conditioned_and_substituted_is_data():
    def step(_, t):
        sf.break_if(t == 1)
        return None, sample("x", dist.Normal())

    data = {"x": jnp.array([0.0, 3.0])}
    model = handlers.substitute(
        handlers.condition(lambda: sf.scan(step, None, np.arange(2)), data), data
    )
    assert_allclose(density(model), stats.norm.logpdf(0), rtol=1e-6)


@pytest.mark.slow
def test_a_constant_bound_suits_gibbs():
    def model():
        k = sample("k", dist.Bernoulli(0.5))
        sf.scan(
            lambda c, _: (c, sample("x", dist.TruncatedNormal(1.0 * k, high=jnp.array(2.0)))),
            None,
            length=2,
        )

    assert (
        fit(infer.DiscreteHMCGibbs(infer.NUTS(model)), warmup=20, draws=20).get_samples()["x"] < 2
    ).all()


@pytest.mark.slow
def test_a_handler_of_numpyros_that_stores_values_is_refused():
    def model():
        mean = sample("mean", dist.Normal())
        with plate("unit", 20, subsample_size=5) as chosen:
            sf.scan(
                lambda _, y: (None, sample("y", dist.Normal(mean), obs=y[chosen])),
                None,
                np.ones((3, 20)),
            )

    with pytest.raises(ValueError, match="'y'.*HMCECS"):
        fit(
            infer.HMCECS(infer.NUTS(model), proxy=infer.HMCECS.taylor_proxy({"mean": 1.0})),
            warmup=1,
            draws=1,
        )
