"""`fit`: accelerate, find a start, warm up, and draw until the chains have converged."""

import math
import warnings
from collections.abc import Callable, Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from numbers import Integral, Real

import jax
import numpy as np
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from scanflow._accelerate import planner
from scanflow._accelerate.accelerated import Accelerated
from scanflow._compat import jax_internals
from scanflow._compat.tracebacks import warn
from scanflow._fit import start, warmup
from scanflow._fit.draws import Draws
from scanflow._fit.placement import Placement
from scanflow._fit.sampler import Sampler
from scanflow._fit.target import Target
from scanflow._posterior import convergence
from scanflow._posterior.convergence import Shortfall
from scanflow._posterior.diagnostics import Diagnostics
from scanflow._posterior.draws import check_params
from scanflow._posterior.per_draw import MARGINALISED
from scanflow._posterior.posterior import Contents, Posterior, require_no_handlers
from scanflow._posterior.subsampling import on_whole_data
from scanflow._primitives.errors import user_facing
from scanflow._trace.model_info import ModelInfo
from scanflow._types import Key

# The step size of each attempt, as a share of the tuned one.
_STEP_FACTORS = (1.0, 0.5, 0.2)
_FIRST_DRAWS = 100  # of each chain, at least, before the first check


@user_facing
def fit(
    key: Key | int,
    model: Callable,
    /,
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
        model: A NumPyro model. Bind any keyword of its own that clashes with `functools.partial`.
        chains: How many chains to run at once.
        ess: The effective sample size to reach.
        max_draws: The most draws to keep, over all chains.
        init: Where the chains start: values for some latents, or an earlier `Posterior`.
        accelerate: Whether to apply `sf.accelerate` first.
        progress: Whether to show a progress bar.
    """
    random = _generator(key)
    _check_options(model, chains, ess, max_draws)
    require_no_handlers("sf.fit")
    with ExitStack() as stack:
        bar = stack.enter_context(
            tqdm(desc="compiling", total=warmup.SHORTEST, unit="step", disable=not progress)
        )
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Out-of-support values")  # an error will name the site
        workers = ThreadPoolExecutor(thread_name_prefix="scanflow")
        stack.callback(workers.shutdown, wait=False, cancel_futures=True)

        model = planner.accelerate(model, *args, **kwargs) if accelerate else model
        target = _target(model, args, kwargs)
        given = _given(
            init, target.info, model.plan.methods if isinstance(model, Accelerated) else (), chains
        )
        centres = start.survey(target, given)

        def on_progress(steps: int) -> None:
            bar.total = max(bar.total, bar.n + steps)
            bar.update(steps)

        sampler = Sampler(
            target, Placement(target.staged, chains, workers), chains, random, on_progress
        )
        state = start.dispersed(sampler, centres, random)
        sampler.state = state or start.refuse(target, centres, given[0])
        first, _ = sampler.values(sampler.state.position[:, None])
        start.check_hidden_nans(target, {name: x[0, 0] for name, x in first.items()})
        adaptation = warmup.Warmup(sampler, centres.widths)
        bar.set_description("warming up")
        adaptation.find_posterior()
        for factor in _STEP_FACTORS:
            adaptation.learn_metric()
            adaptation.tune_step(factor)
            is_last = factor == _STEP_FACTORS[-1]
            if found := _sample(sampler, bar, ess, max_draws // chains, is_last):
                break
            bar.set_description("warming up again")
            sampler.state = sampler.state._replace(step=sampler.state.step / factor)
    assert found is not None
    draws, statistics, shortfalls = found
    divergences = int(statistics.arrays["diverging"].sum())
    diagnostics = Diagnostics(
        not (divergences or shortfalls), divergences, sampler.gradients, False
    )
    size = chains * statistics.count
    if not diagnostics.converged:
        warn(_advice(target.info, draws, statistics, shortfalls))
    contents = Contents(
        model,
        args,
        kwargs,
        draws.arrays,
        size,
        chains,
        statistics.by_chain(),
        diagnostics._asdict(),
    )
    return Posterior._of(contents, target.info)


def _generator(key: Key | int) -> np.random.Generator:
    """The source of all the fit's random numbers. An integer stands for `jax.random.key` of it."""
    if jax_internals.is_staging() or jax_internals.is_tracer(key):
        raise ValueError(
            "sf.fit decides when to stop from its draws. Call it outside jit and vmap."
        )
    if isinstance(key, Integral):
        key = jax.random.key(int(key))
    try:
        words = np.asarray(jax.random.key_data(key))
    except TypeError:
        words = np.zeros(())
    if words.ndim != 1:
        raise TypeError(
            f"sf.fit takes one JAX key or an integer first, but got {type(key).__name__}. Write "
            "sf.fit(0, model, ...)."
        )
    return np.random.default_rng(words)


def _check_options(model: Callable, chains: int, ess: float, max_draws: int) -> None:
    if not callable(model):
        raise TypeError(f"sf.fit takes a key and then a model, but got {type(model).__name__}.")
    rules = {
        "`chains` must be a positive integer": isinstance(chains, Integral) and chains > 0,
        "`ess` must be a positive number": isinstance(ess, Real) and 0 < ess < math.inf,
        f"`max_draws` must be an integer of at least {convergence.FEWEST_DRAWS} for each chain": (
            isinstance(max_draws, Integral)
            and isinstance(chains, Integral)
            and max_draws >= convergence.FEWEST_DRAWS * chains
        ),
    }
    for rule in (rule for rule, holds in rules.items() if not holds):
        raise ValueError(
            f"sf.fit: {rule}. If the model has a keyword of that name, bind it with "
            "functools.partial."
        )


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
                f"its {' or '.join(sorted(site.families))} distribution is neither continuous nor "
                "has a few values that are known while tracing. Pass its data as `obs`, or write "
                "it as a Categorical over the values that matter."
            )
    check_params(whole, info, (), may_be_svi=False)
    return Target(whole, info, model.plan if isinstance(model, Accelerated) else None)


def _given(
    init: object, info: ModelInfo, integrated: Container[str], chains: int
) -> list[dict[str, np.ndarray]]:
    """The starting values that the user gives, for each chain."""
    shapes = {n: x.shape or () for n, x in info.latents.items() if x.choices is None}
    dtype = jax.numpy.result_type(float)
    if isinstance(init, Posterior):
        draws, size = init._contents.draws, init._contents.size
        usable = {n: x for n, x in draws.items() if shapes.get(n) == x.shape[1:]}
        rows = ((np.arange(chains) + 0.5) * size / chains).astype(int)
        return [{n: np.asarray(x[row], dtype) for n, x in usable.items()} for row in rows]
    if not isinstance(init, (Mapping, type(None))):
        raise TypeError(
            f"`init` must be a dict of values or a Posterior, but is {type(init).__name__}."
        )
    values = {}
    for name, value in (init or {}).items():
        if name not in info.sites and name not in integrated:
            raise ValueError(
                f"`init` has a value for '{name}', which is no latent of the model. Those that "
                f"NUTS samples are {', '.join(map(repr, shapes))}."
            )
        if name in shapes:
            try:
                values[name] = np.broadcast_to(np.asarray(value, dtype), shapes[name])
            except ValueError:
                raise ValueError(
                    f"`init` has shape {np.shape(value)} for site '{name}', which has shape "
                    f"{shapes[name]}. Give one value, without an axis of chains or draws."
                ) from None
    return [values] * chains


def _sample(
    sampler: Sampler, bar: tqdm, ess: float, most: int, is_last: bool
) -> tuple[Draws, Draws, list[Shortfall]] | None:
    """Draw until convergence, or until each chain has `most` draws.

    Unless this is the last attempt, it gives up at the first divergence and returns None.
    """
    draws, statistics = Draws(sampler.chains), Draws(sampler.chains)
    count, wanted = 0, max(_FIRST_DRAWS, ess / sampler.chains)
    while True:
        more = min(math.ceil(wanted), most) - count
        count += more
        bar.total = bar.n + more
        bar.set_description("sampling")
        draws.reserve(count)
        statistics.reserve(count)
        for rows in sampler.run(np.zeros(more)):
            if rows.diverging.any() and not is_last:
                return None
            values, flags = sampler.values(rows.position)
            flags.raise_first()
            draws.append(values)
            statistics.append(
                {
                    "diverging": rows.diverging,
                    "potential_energy": rows.energy,
                    "energy": rows.total_energy,
                    "accept_prob": rows.acceptance,
                    "num_steps": rows.leapfrogs,
                    "adapt_state.step_size": rows.step,
                }
            )
        check = partial(convergence.shortfalls, sampler.target.info, draws.by_chain(), ess)
        shortfalls = list(check(inside_loops=False))
        if not shortfalls or count == most:  # the entries inside loops are many, and cost more
            shortfalls += check(inside_loops=True)
        if not shortfalls or count == most:
            return draws, statistics, sorted(shortfalls, reverse=True)
        # R-hat is noisy, and a check costs less than overshooting does.
        wanted = count * np.clip(max(shortfalls).factor ** 0.25, 1.1, 2)


def _advice(info: ModelInfo, draws: Draws, statistics: Draws, shortfalls: list[Shortfall]) -> str:
    diverging, parts = statistics.arrays["diverging"], []
    if diverging.any():
        where = _most_unusual(draws.arrays, diverging)
        parts.append(
            f"{diverging.sum()} of {len(diverging)} transitions diverged even with a smaller "
            f"step{where}. Try a non-centred form for what a small scale governs, a more "
            "informative prior, or a density without jumps."
        )
    if shortfalls:
        remedy = "Try a larger `max_draws`, more informative priors, or another parameterisation."
        if not shortfalls[0].r_hat < 1.1:
            remedy = (
                "The chains disagree, so there may be several modes. Order or identify the "
                "parameters, or start in one mode with `init`; otherwise try a larger `max_draws`."
            )
        parts.append(
            f"After {len(diverging)} draws the worst sites are "
            f"{', '.join(map(str, shortfalls[:3]))}. {remedy}"
        )
    return f"sf.fit did not converge. {' '.join(parts)}"


def _most_unusual(draws: Mapping[str, np.ndarray], diverging: np.ndarray) -> str:
    """Name the entry in whose tail the divergences lie, as a clause."""
    found = []
    for name, values in draws.items():
        if values.size:
            middle = np.median(values[diverging], 0)
            share = ((values < middle).mean(0) + (values <= middle).mean(0)) / 2
            index = np.unravel_index(np.abs(share - 0.5).argmax(), share.shape)
            found.append((abs(share[index] - 0.5), convergence.label(name, index), middle[index]))
    return ", mostly where '{1}' is near {2:.3g}".format(*max(found)) if found else ""
