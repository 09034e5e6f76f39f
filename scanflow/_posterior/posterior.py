"""`Posterior`: everything after the fit."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.infer import MCMC

from scanflow._accelerate.accelerated import Accelerated, Coordinates
from scanflow._accelerate.arguments import Arguments, Data, data_in, first_difference
from scanflow._compat import numpyro_internals
from scanflow._compat.tracebacks import warn
from scanflow._posterior import arviz, convergence, per_draw, stored_fit
from scanflow._posterior.batches import over_draws
from scanflow._posterior.diagnostics import Diagnostics, Summary
from scanflow._posterior.draws import check_params, checked_draws
from scanflow._posterior.forecast import forecast as forecast_one
from scanflow._posterior.subsampling import on_whole_data
from scanflow._primitives.decoding import Hidden
from scanflow._sites.layers import NoSampler
from scanflow._trace.frame import real_handlers
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._types import Key

Sites = dict[str, np.ma.MaskedArray]


class Contents(NamedTuple):
    """The state of a `Posterior`. Everything else can be recomputed from the model."""

    model: Callable
    args: tuple
    kwargs: dict
    draws: dict[str, np.ndarray]
    size: int  # the number of draws, over all chains
    chains: int
    statistics: dict[str, Any]  # the sampler's, by chain
    diagnostics: dict[str, Any] | None = None  # the fields that `fit` recorded


class Posterior:
    """A model, its draws, and the arguments that it was fitted to.

    The methods give dicts of NumPy masked arrays, with the draws first and dead entries masked, so
    that `.mean(0)`, `.sum()` and plots leave those out.

    >>> import jax, jax.numpy as jnp, numpyro, numpyro.distributions as dist, scanflow as sf
    >>> def model(y, length):
    ...     drift = numpyro.sample("drift", dist.Normal())
    ...     def step(last, y_t):
    ...         return sf.observe("y", dist.Normal(last + drift, 1e-6), y_t), None
    ...     sf.scan(step, 0.0, y, length=length)
    >>> posterior = sf.Posterior(model, {"drift": jnp.ones(1)}, jnp.array([1.0, 2.0]), 2)
    >>> posterior.forecast(jax.random.key(0), None, 4)["y"].round(2).tolist()
    [[1.0, 2.0, 3.0, 4.0]]

    Args:
        model: A NumPyro model, or one from `accelerate`.
        draws: A finished `MCMC`, what `to_arviz` gave, or a dict of arrays with one leading axis.
            It must hold every latent that is neither summed nor integrated out.
    """

    def __init__(
        self,
        model: Callable,
        draws: Mapping[str, ArrayLike] | MCMC | Any,
        *args: object,
        **kwargs: object,
    ) -> None:
        require_no_handlers()
        mcmc = draws if isinstance(draws, MCMC) else None
        is_stored = stored_fit.is_stored_fit(draws)
        if not callable(model) or not (mcmc or is_stored or isinstance(draws, Mapping)):
            raise TypeError(
                "sf.Posterior takes a model and then an MCMC or a dict of draws, or what "
                f"`to_arviz` gave, but got {type(model).__name__} and {type(draws).__name__}."
            )
        chains, size, statistics, diagnostics = 1, None, {}, None
        if mcmc is not None:
            _check_run(mcmc, model, (args, kwargs))
            chains, statistics = mcmc.num_chains, mcmc.get_extra_fields(group_by_chain=True)
            draws = mcmc.get_samples()
        elif is_stored:
            (chains, size), statistics = stored_fit.counts(draws), stored_fit.statistics(draws)
            if record := stored_fit.Record.of(draws):
                _require_same_data(data_in(model, (args, kwargs)), record.data)
                diagnostics = record.diagnostics
            model, draws = stored_fit.model_and_draws(draws, model, (args, kwargs))
        whole = partial(on_whole_data, model, *args, **kwargs)
        self._info = ModelInfo(whole, per_draw.MARGINALISED)
        sampled = (name for name, site in self._info.latents.items() if site.choices is None)
        if isinstance(model, Accelerated) and not set(sampled) <= set(draws):
            # Draws of the model as written hold a series itself, and not its weights or last state.
            model = model.given(draws)
            whole = partial(on_whole_data, model, *args, **kwargs)
            self._info = ModelInfo(whole, per_draw.MARGINALISED)
        draws, count = checked_draws(self._info, draws)
        check_params(whole, self._info, draws, may_be_svi=mcmc is None and not statistics)
        self._contents = Contents(
            model, args, kwargs, draws, size or count, chains, statistics, diagnostics
        )

    @classmethod
    def _of(cls, contents: Contents, info: ModelInfo) -> Self:
        """Wrap draws that are known to belong to the model."""
        posterior = object.__new__(cls)
        posterior._contents, posterior._info = contents, info
        return posterior

    @cached_property
    def _info(self) -> ModelInfo:
        """An unpickled posterior traces its model again when it is first used."""
        return ModelInfo(self._bound_model, per_draw.MARGINALISED)

    @property
    def _bound_model(self) -> Model:
        model, args, kwargs, *_ = self._contents
        return partial(on_whole_data, model, *args, **kwargs)

    @property
    def _fit(self) -> per_draw.Fit:
        model, args, kwargs, draws, *_ = self._contents
        return per_draw.Fit(
            partial(on_whole_data, model), args, kwargs, Hidden.of(self._info, draws)
        )

    def _run(self, one: Callable[..., per_draw.DrawResult], key: Key, *options: object) -> Sites:
        require_no_handlers()
        return over_draws(
            partial(one, self._fit, *options), key, self._contents.draws, self._contents.size
        )

    @property
    def _by_chain(self) -> dict[str, np.ndarray] | None:
        """The draws with the chains first, or None unless they are known to be Markov chains."""
        draws, size, chains = self._contents.draws, self._contents.size, self._contents.chains
        if chains == 1 and not self._contents.statistics:
            return None
        return {n: x.reshape(chains, size // chains, *x.shape[1:]) for n, x in draws.items()}

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """`converged`, `divergences`, `gradients` and `refitted`, or None where unknown."""
        if self._contents.diagnostics or (draws := self._by_chain) is None:
            return Diagnostics(**self._contents.diagnostics or {})
        diverging = self._contents.statistics.get("diverging")
        divergences = None if diverging is None else int(np.sum(diverging))
        check = partial(
            convergence.shortfalls, self._info, draws, self._always_masked(), convergence.ESS
        )
        return Diagnostics(not (divergences or any(check(False)) or any(check(True))), divergences)

    def _always_masked(self) -> dict[str, np.ndarray]:
        names = [name for name, site in self._info.latents.items() if site.has_mask]
        sampled = self.sample(jax.random.key(0)) if names else {}
        return {name: np.asarray(sampled[name].mask.all(0)) for name in names}

    def summary(self) -> Summary:
        """The mean, sd, 5% and 95% points, effective size and R-hat of each latent outside loops.

        It is a dict of named tuples that prints as a table. An entry counts only where it is live.
        """
        draws, table = self._contents.draws, Summary()
        sites = {
            name: site
            for name, site in self._info.latents.items()
            if name in draws and not site.axes and site.families != {Coordinates.__name__}
        }
        sampled = (
            self.sample(jax.random.key(0))
            if any(x.may_be_dead or x.has_mask for x in sites.values())
            else {}
        )
        for name in sites:
            is_dead = np.ma.getmaskarray(sampled.get(name, draws[name]))
            table.add(name, draws[name], is_dead, self._contents.chains if self._by_chain else None)
        return table

    def sample(self, key: Key) -> Sites:
        """Every latent and deterministic site, with hidden states drawn from their posterior."""
        return self._run(per_draw.sample, key)

    def replicate(self, key: Key, *, one_step: bool = False) -> Sites:
        """Every observed site but factors, drawn afresh. Gaps in the data stay masked.

        Live latents are kept. New observations are fed forward, so exits move with them. With
        `one_step`, the model goes on with the real data, and each entry is drawn given the past.
        """
        return (
            self._run(per_draw.pointwise, key, "one_step")
            if one_step
            else self._run(per_draw.replicate, key)
        )

    def forecast(self, key: Key, *args: object, **kwargs: object) -> Sites:
        """Every sample and deterministic site of a run on new arguments, which extend the old.

        Each entry that was live in the fit keeps its value. Every other that the run reaches is
        drawn: the future, gaps, new subjects and steps after an old exit. The observations must
        be those of the fit, extended by gaps; or None; or all gaps.
        """
        return self._run(forecast_one, key, (args, kwargs))

    def log_likelihood(self, *, given: Literal["past", "others"] = "past") -> Sites:
        """Every observed entry's log density, with hidden states summed or integrated out.

        Args:
            given: "past" conditions each entry on those before it, so that the terms add up to the
                marginal likelihood. "others" conditions it on all the rest, as leave-one-out needs.
        """
        if given not in ("past", "others"):
            raise ValueError(f'`given` must be "past" or "others", but got {given!r}.')
        return self._run(per_draw.pointwise, jax.random.key(0), given)

    def to_arviz(
        self,
        key: Key,
        *,
        coords: Mapping[str, Sequence] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        unit: str | None = None,
    ) -> Any:
        """ArviZ's container, with the posterior, the data, replicates and the log-likelihood.

        `Posterior` takes it back, also after `to_netcdf`, so this is the way to keep a fit.

        Args:
            coords: Labels, by the name of an axis: a plate's or a loop's, else `time` or `unit`.
            dims: Other names for the axes of a site.
            unit: The axis to leave out in cross-validation, one index at a time. By default single
                live entries are left out.
        """
        backend = arviz.load()
        draws, chains = self._contents.draws, self._contents.chains
        as_written = ModelInfo(self._bound_model, per_draw.AS_WRITTEN)
        observed = as_written.of_kind("observed", "factor")
        axes = arviz.Axes(as_written, coords or {}, dims or {})
        axes.check_unit(unit, observed)
        uncertain = observed.keys() & as_written.deciders
        if unit is None and uncertain:
            raise ValueError(
                f"a latent decides which entries of '{min(uncertain)}' are live, so no single "
                'entry can be left out. Name the axis of whole subjects, as in `unit="person"`.'
            )
        # Laid out at once, so that the padded terms are freed before the replicates are drawn.
        given = "others" if unit is None else "past"
        terms = self._run(per_draw.pointwise, key, given)
        unscored = {name: x.mask.all(0) for name, x in terms.items() if name not in uncertain}
        likelihood = axes.likelihood(terms, chains, unit)
        del terms
        sample_key, replicate_key = jax.random.split(key)
        data = over_draws(
            partial(per_draw.observed, self._fit), key, {k: x[:1] for k, x in draws.items()}, 1
        )
        try:
            replicates = self.replicate(replicate_key)
        except NoSampler as error:
            warn(f"to_arviz leaves the replicates out: {error}")
            replicates = {}
        model, args, kwargs, *_ = self._contents
        hidden = [name for name in as_written.latents if name not in draws]
        record = stored_fit.Record(
            hidden, data_in(model, (args, kwargs)), self._contents.size, self._contents.diagnostics
        )
        posterior = axes.dataset(self.sample(sample_key), chains)
        sampled = {
            name: draws[name]
            for name, site in self._info.latents.items()
            if name in draws
            and (name not in as_written.sites or name in as_written.deciders or site.has_mask)
        }
        groups = {
            "posterior": posterior.assign_attrs({stored_fit.ATTRIBUTE: record.as_json()}),
            stored_fit.SAMPLED: arviz.unlabelled(sampled, chains),
            "posterior_predictive": axes.dataset(replicates, chains),
            "observed_data": axes.data(data, unscored),
            "log_likelihood": likelihood,
            "sample_stats": arviz.statistics(self._contents.statistics),
        }
        return backend({name: group for name, group in groups.items() if group.data_vars})


def require_no_handlers(tool: str = "sf.Posterior") -> None:
    for handler in real_handlers():
        if not isinstance(handler, (handlers.seed, handlers.trace)):
            raise ValueError(
                f"{tool} runs its model by itself, so the {type(handler).__name__} handler "
                "around this call would have no effect. Apply it to the model that you give to "
                f"{tool}, or inside that model."
            )


def _check_run(mcmc: MCMC, model: Callable, arguments: Arguments) -> None:
    """Raise unless `mcmc` has finished sampling, and was run on these arguments."""
    if mcmc.last_state is None or numpyro_internals.has_only_warmed_up(mcmc):
        raise ValueError("sf.Posterior needs a finished MCMC. Call `mcmc.run` first.")
    fitted = data_in(
        getattr(mcmc.sampler, "model", None) or model, numpyro_internals.arguments_of(mcmc)
    )
    _require_same_data(data_in(model, arguments), fitted)


def _require_same_data(given: Data, fitted: Data) -> None:
    if name := first_difference(given, fitted):
        raise ValueError(
            f"sf.Posterior takes the arguments that the MCMC was run on, but `{name}` differs from "
            "those, and the draws are no posterior for other data. Pass the same arguments, and a "
            "longer span to `forecast`. To hold the parameters at their draws on purpose, pass "
            "them as a dict, such as `mcmc.get_samples()`."
        )
