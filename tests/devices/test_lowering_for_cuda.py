"""What a GPU would be given lowers for CUDA, never calls the host, and keeps its precision."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import sample
from numpyro.infer.util import log_density
from support.jaxprs import loop_lengths, program
from threadpoolctl import threadpool_info, threadpool_limits

import scanflow as sf
from benchmarks import everyday
from benchmarks.program import Program
from benchmarks.suites import all_rows
from scanflow._fit.placement import Placement
from scanflow._ir.staged import Staged
from scanflow._tuning import tuned

Y = np.random.default_rng(0).poisson(5, 40)


def for_cuda(fn, *args):
    text = jax.export.export(jax.jit(fn), platforms=["cuda"])(*args).mlir_module()
    targets = " ".join(re.findall(r"custom_call @(\w+)", text))
    assert not re.search("callback|lapack|python", targets), targets
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)", text)
    return text


def rounded_products(text):
    return [x for x in text.splitlines() if "stablehlo.dot_general" in x and "HIGHEST" not in x]


def counts():
    scale = sample("scale", dist.HalfNormal())

    def step(level, y):
        level = sample("level", dist.Normal(level, scale))
        sample("y", dist.Poisson(jnp.exp(level)), obs=y)
        return level, None

    sf.scan(step, 1.0, Y)


class Lowered(Exception):
    """Ends a call before it compiles its program."""


def lower_the_sampler(model, monkeypatch, **options):
    def compile_(self, use, one, examples, _):
        def run(arguments, *args):
            return jax.vmap(partial(one, self._staged.bind(arguments)))(*args)

        assert use == "advance" and self._is_vectorised
        raise Lowered(for_cuda(run, self._arguments, *examples))

    monkeypatch.setattr(Placement, "compile", compile_)
    with pytest.raises(Lowered, match="stablehlo.while"):
        sf.fit(0, model, progress=False, **options)


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("job", everyday.JOBS)
def test_the_sampler_of_an_everyday_job(job, accelerator, monkeypatch):
    loop = everyday.JOBS[job]().loop
    lower_the_sampler(loop, monkeypatch, accelerate=job in ("jumps", "learners"))


def test_the_particle_filter(accelerator, monkeypatch):
    def compiled(self, *_):
        examples = np.uint32(0), {"scale": np.float32(0.3), "level": np.zeros(len(Y), "float32")}
        raise Lowered(for_cuda(lambda x: self.bind(x)(*examples), self.arguments))

    posterior = sf.Posterior(counts, {"scale": np.ones(2), "level": np.zeros((2, len(Y)))})
    monkeypatch.setattr(Staged, "compiled", compiled)
    with pytest.raises(Lowered, match="stablehlo.while") as lowered:
        posterior.log_likelihood()
    assert not rounded_products(str(lowered.value))


@pytest.mark.slow
def test_one_size_of_every_benchmark_model(accelerator, monkeypatch):
    # Planning runs programs, and a CPU compiles its own far sooner.
    monkeypatch.setattr(sf, "accelerate", tuned(favour_depth=False)(sf.accelerate))
    rows = [x for x in all_rows(False) if x.name.startswith("gradient")]
    models = {re.sub(r"-at-\d+|-never| [\dxk=]+", "", row.name): row.ours for row in rows[::-1]}
    assert len(models) > 30
    for ours in models.values():
        assert isinstance(ours, Program)
        for_cuda(ours.function, jax.tree.map(jnp.asarray, ours.inputs))


def matrix_chain(weights):
    def step(state, y):
        mean = lax.cond(y > 4, lambda: weights @ state, lambda: state @ weights)
        state = sample("x", dist.Normal(mean).to_event(1))
        sample("y", dist.MultivariateNormal(weights @ state, jnp.eye(6)), obs=y * np.ones(6))
        return state, None

    sf.scan(step, np.zeros(6), Y[:4])


@pytest.mark.parametrize("is_integrated", [False, True])
def test_a_product_with_a_vector_is_not_rounded_to_tf32(is_integrated, accelerator):
    model = sf.accelerate(matrix_chain, np.eye(6)) if is_integrated else matrix_chain
    values = {} if is_integrated else {"x": jnp.ones((4, 6))}
    text = for_cuda(jax.grad(lambda x: log_density(model, (x,), {}, values)[0]), jnp.eye(6))
    assert "stablehlo.dot_general" in text and not rounded_products(text)


def test_a_precision_that_the_user_chose_is_kept():
    with jax.default_matmul_precision("tensorfloat32"):
        assert rounded_products(for_cuda(lambda x: sf.map(lambda row: x @ row, x), jnp.eye(6)))


@pytest.mark.parametrize("device", ["cpu", jax.devices("cpu")[0], None], ids=str)
def test_the_default_device_decides_the_program(device, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(device):
        found = program(lambda a: sf.scan(lambda x, y: (a * x + y, x), 0.0, Y), 0.5)
    assert loop_lengths(found, outside="cond") == ([] if device is None else [len(Y)])


def test_a_fit_runs_blas_in_one_thread_and_restores_it():
    def threads():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    def model():
        raise Lowered(threads())

    with threadpool_limits(2, "blas"):
        before = threads()
        with pytest.raises(Lowered, match=r"\{1\}"):
            sf.fit(0, model, accelerate=False)
        assert threads() == before
