"""What a user waits for: from a fresh process to enough effective samples."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import factor, sample

from benchmarks import cold_start
from benchmarks.cases import NUMPYRO
from benchmarks.cold_start import Recipe
from benchmarks.rows import Peer, Row
from benchmarks.suites import first_draws, gaussian, whitened
from benchmarks.suites.gaussian import DYNAMAX


def nile_with_dynamax():
    y = whitened.real("datasets", "Nile", "value")

    def model():
        start = sample("mean", dist.Normal(1000, 200))
        sd, noise = sample("sd", dist.HalfNormal(100)), sample("noise", dist.HalfNormal(300))
        one = jnp.eye(1)
        factor("y", gaussian.kalman(y[:, None] - start, one, sd[None], one, noise[None]))

    return lambda: model


def _row(case, ours, peers):
    peers = {label: Peer(recipe) for label, recipe in peers.items()}
    return Row(f"whole-fit {case}", cold_start.SECONDS_ONCE, ours, peers)


def _latent_series(case, others):
    ours, *written = (
        Recipe(whitened.__name__, "model", (case, form), True)
        for form in ["ours", *whitened.FORMS.values()]
    )
    return _row(case, ours, dict(zip(whitened.FORMS, written, strict=True)) | others)


def _as_written(case, *labels):
    ours, *peers = (
        Recipe(first_draws.__name__, "model", (case, side), True) for side in range(1 + len(labels))
    )
    return _row(case, ours, dict(zip(labels, peers, strict=True)))


def rows(full):
    if full:
        yield _latent_series("nile", {DYNAMAX: Recipe(__name__, "nile_with_dynamax", (), True)})
        yield from (_latent_series(case, {}) for case in ("walk-counts-1000", "sp500"))
        yield _as_written("hmm", NUMPYRO, DYNAMAX)
        yield _as_written("rossi", NUMPYRO)
