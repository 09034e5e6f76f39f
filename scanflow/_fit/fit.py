"""`fit`: accelerate, find a start, warm up, and draw until the chains have converged."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

from jax.typing import ArrayLike

from scanflow._accelerate import planner
from scanflow._accelerate.accelerated import Accelerated
from scanflow._compat.tracebacks import warn
from scanflow._data import snapshot
from scanflow._fit import options, start
from scanflow._fit.advice import advice
from scanflow._fit.placement import Placement
from scanflow._fit.sampler import Sampler
from scanflow._fit.stopping import FIRST_DRAWS, Rule, until_converged
from scanflow._fit.target import Target
from scanflow._fit.warmup import SHORTEST, Warmup
from scanflow._posterior import convergence
from scanflow._posterior.contents import Contents
from scanflow._posterior.diagnostics import Diagnostics
from scanflow._posterior.draws import check_params
from scanflow._posterior.per_draw import MARGINALISED
from scanflow._posterior.posterior import Posterior, require_no_handlers
from scanflow._posterior.subsampling import on_whole_data
from scanflow._primitives.errors import user_facing
from scanflow._progress import Progress
from scanflow._trace.model_info import ModelInfo
from scanflow._types import Key
from scanflow._workers import Workers


@user_facing
def fit(
    key: Key | int,
    model: Callable,
    *args: object,
    chains: int = 4,
    ess: float = convergence.ESS,
    max_draws: int = 20_000,
    init: Mapping[str, ArrayLike] | Posterior | None = None,
    accelerate: bool = True,
    progress: bool = True,
    **kwargs: object,
) -> Posterior:
    """Sample the posterior of `model(*args, **kwargs)` with NUTS, until it has converged.

    It stops when every latent outside loops has a bulk effective size of `ess` and an R-hat of at
    most 1.01, and every entry inside loops an R-hat of at most 1.05. After divergences it starts
    again with a smaller step. If that fails, it warns and returns what it has. Discrete latents are
    summed out.

    >>> import numpy as np, numpyro, numpyro.distributions as dist, scanflow as sf
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 0.1), obs=y)
    >>> posterior = sf.fit(0, model, np.full(100, 3.0), progress=False)
    >>> posterior.diagnostics.converged, round(posterior.summary()["mean"].mean, 1)
    (True, 3.0)

    Args:
        key: A JAX key or an integer. The draws depend on it alone.
        model: A NumPyro model. If one of its keywords clashes with an option of `fit`, bind that
            keyword with `functools.partial`.
        chains: How many chains to run at once.
        ess: The effective sample size to reach.
        max_draws: The most draws to keep, over all chains.
        init: Where the chains start: values for some latents, or an earlier `Posterior`.
        accelerate: Whether to apply `sf.accelerate` first.
        progress: Whether to show a progress bar.
    """
    random = options.generator(key)
    options.check(model, chains, ess, max_draws)
    require_no_handlers("sf.fit")
    args, kwargs = snapshot((args, kwargs))
    with (
        closing(Progress(SHORTEST + FIRST_DRAWS, progress)) as bar,
        closing(Workers()) as workers,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Out-of-support values")  # an error will name the site
        if accelerate:
            model = planner.planned(model, (args, kwargs), partial(options.veto, init))
        target = _target(model, args, kwargs)
        survey = start.survey(target, options.starting_values(init, target, chains))
        sampler = Sampler(target, Placement(target.staged, chains, workers), random, bar)
        sampler.state = start.usable_state(sampler, survey, random)
        rule = Rule(ess, max_draws // chains, survey.masked)
        sampled = until_converged(sampler, Warmup(sampler, survey.widths), rule)

    statistics = sampled.statistics.by_chain()
    divergences = int(statistics["diverging"].sum())
    has_converged = not (divergences or sampled.shortfalls)
    if not has_converged:
        warn(advice(sampled))
    diagnostics = Diagnostics(has_converged, divergences, sampler.gradients, False)._asdict()
    draws, size = sampled.draws.arrays, statistics["diverging"].size
    contents = Contents(model, args, kwargs, draws, size, chains, statistics, diagnostics)
    return Posterior._of(contents, target.info)


def _target(model: Callable, args: tuple, kwargs: dict) -> Target:
    whole = partial(on_whole_data, model, *args, **kwargs)
    info = ModelInfo(whole, MARGINALISED)
    if not info.latents and not info.has_marginalised_sites:
        raise ValueError(
            "sf.fit found no latent in the model: every sample site is observed. Draw the unknowns "
            "with numpyro.sample and no `obs`. A numpyro.param is fitted by SVI, not by NUTS."
        )
    for name, site in info.latents.items():
        if site.choices is None and site.unconstrained_shape is None:
            raise ValueError(
                f"site '{name}' is latent, but NUTS cannot sample it and it cannot be summed out: "
                f"its {' or '.join(sorted(site.families))} distribution has neither unconstrained "
                "coordinates nor a few known values. Pass its data as `obs`, write a count as a "
                "Categorical over the values that matter, or apply a reparameteriser of NumPyro's."
            )
    check_params(whole, info, (), may_be_svi=False)
    return Target(whole, info, model.plan if isinstance(model, Accelerated) else None)
