"""How `sf.fit` runs: its programs, its keys, its memory, its progress bar and its devices."""

import _thread
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from fit_models import (
    COUNTS,
    REGIMES,
    WALK,
    counts,
    draws_of,
    fit,
    level,
    mean_only,
    rates,
    regimes,
    walled,
)
from numpy.testing import assert_array_equal
from numpyro import sample
from scipy import linalg
from support.compilations import counting
from support.jaxprs import program
from support.posteriors import assert_moments

import scanflow as sf
from scanflow._compat.jax_internals import LEAST_SHARED_WORK
from scanflow._fit import sampler
from scanflow._ir import compiled
from scanflow._ir.staged import Staged

GAPPY = np.where(np.arange(30) == 5, np.nan, WALK)


@pytest.mark.every_version
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        (level, GAPPY, 1.3 * GAPPY + 0.1),
        (counts, COUNTS, COUNTS[::-1] + 1),
        (regimes, REGIMES, REGIMES[::-1]),
        (rates, np.array([3, 0, np.nan]), np.array([1, 4, np.nan])),
    ],
)
def test_few_programs_and_none_for_other_data(model, first, second):
    jax.clear_caches()
    compiled._programs.clear()
    with counting() as programs:
        posterior = fit(0, model, first)
    assert len(programs) <= 10
    posterior.sample(key := jax.random.key(0))
    with counting() as programs:
        other = fit(1, model, second, ess=900)
        other.sample(key)
    assert not programs

    compiled._programs.clear()
    for name, draws in draws_of(fit(1, model, second, ess=900)).items():
        assert_array_equal(draws, draws_of(other)[name])


@pytest.mark.every_version
@pytest.mark.slow
def test_the_draws_depend_on_the_key_alone(monkeypatch, float64):
    def run(key):
        posterior = fit(key, walled)
        assert posterior._contents.statistics["accept_prob"].mean() > 0.93  # after a restart
        return draws_of(posterior)["w"]

    draws = run(3)
    monkeypatch.setattr(sampler, "_SECONDS", 0)  # as on a very slow machine
    for key in np.int64(3), jax.random.key(3), jax.random.PRNGKey(3):
        assert_array_equal(run(key), draws)
    assert not np.array_equal(run(4)[:10], draws[:10])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("chains", [1, 3])
def test_vectorised_chains_as_on_a_gpu(chains, accelerator):
    draws = draws_of(fit(0, mean_only, WALK, chains=chains))["mean"]
    assert len(draws) % chains == 0
    assert_moments(draws, WALK.sum() / 30.01, 30.01**-0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:sf.fit did not converge")
def test_memory_beyond_the_draws_does_not_grow(optimised):
    def model():
        sf.map(lambda _: sample("x", dist.Normal()), np.zeros(500))
        sample("outer", dist.Normal())

    def beyond(count):
        tracemalloc.start()
        draws = draws_of(fit(0, model, ess=1e6, max_draws=count))["x"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(draws) == count
        return peak - draws.nbytes

    beyond(400)
    assert beyond(20_000) < beyond(2000) + 0.1 * 18_000 * 500 * 4


def test_the_progress_bar(capsys):
    sf.fit(0, mean_only, WALK)
    shown = capsys.readouterr().err
    assert "warming up" in shown and "100%" in shown.split("\r")[-1]
    fit(0, mean_only, WALK)
    assert not any(capsys.readouterr())


def test_ctrl_c_does_not_wait_for_the_running_program(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    is_released, calls = threading.Event(), []

    def hold():
        calls.append(None)
        if len(calls) == 50:
            _thread.interrupt_main()
            assert is_released.wait(60)
            calls.append("ended")

    def model():
        jax.debug.callback(hold)
        sample("x", dist.Normal())

    with pytest.raises(KeyboardInterrupt):
        fit(0, model)
    assert "ended" not in calls
    is_released.set()


def test_no_setting_of_jax_or_numpyro_changes():
    def settings():
        return dict(jax.config.values), dict(os.environ), dist.Distribution._validate_args

    before = settings()
    fit(0, mean_only, WALK)
    assert settings() == before


def script(*arguments):
    command = [sys.executable, Path(__file__).with_name("in_a_process.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_persistent_cache_serves_a_new_process_and_new_data(tmp_path):
    assert int(script("cached", tmp_path, "1.1")) > 0
    assert int(script("cached", tmp_path, "1.2")) == 0


@pytest.mark.slow
def test_several_devices_and_sharded_data():
    assert script("devices").split() == ["spread", "Auto", "Explicit"]


def test_a_model_with_effects_compiles_each_program_once():
    def model():
        jax.debug.callback(lambda: None)
        sample("x", dist.Normal())

    posterior, key = sf.Posterior(model, {"x": np.zeros(2000)}), jax.random.key(0)
    with counting() as programs:
        posterior.sample(key)  # in several batches
    assert len(programs) == 1


def test_a_large_batch_of_matrices_is_factorised_in_small_calls(processor):
    """Parallel chains that each gave jaxlib a large batch would wait for each other for ever."""
    gaps = np.random.default_rng(0).random(5000, "float32")
    generator = np.array([[-1, 1, 0], [1, -3, 2], [0, 1, -1]], "float32")

    def total(speed):
        return sf.map(lambda gap: jax.scipy.linalg.expm(speed * gap * generator)[0, 1], gaps).sum()

    staged = Staged(jax.value_and_grad(total), np.float32(1))
    found = program(staged.bind(staged.arguments), np.float32(1))
    calls = [x for x, _ in found if x.primitive.name in ("lu", "triangular_solve")]
    assert calls and all(x.invars[0].aval.size * 3 < LEAST_SHARED_WORK / 2 for x in calls)
    moves = linalg.expm(gaps[:, None, None] * generator.astype(float))
    expected = moves[:, 0, 1].sum(), gaps @ (generator @ moves)[:, 0, 1]
    np.testing.assert_allclose(staged.compiled({})(np.float32(1)), expected, rtol=1e-4)
