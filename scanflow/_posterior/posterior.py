"""`Posterior`: everything after the fit."""

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, Self, get_args

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.infer import MCMC

from scanflow._accelerate.accelerated import Accelerated, Coordinates
from scanflow._accelerate.arguments import Arguments, Data, data_in, first_difference
from scanflow._chains.particle.noise import Unfilterable
from scanflow._compat import numpyro_internals
from scanflow._compat.tracebacks import warn
from scanflow._data import snapshot
from scanflow._filtering import Filtering
from scanflow._ir.trees import map_leaves
from scanflow._posterior import arviz, convergence, per_draw, pointwise, stored_fit
from scanflow._posterior.backtest import backtest
from scanflow._posterior.backtest_result import Backtest
from scanflow._posterior.batches import PerDraw, Sites, over_draws
from scanflow._posterior.contents import Contents
from scanflow._posterior.dataflow import Dataflow
from scanflow._posterior.diagnostics import Diagnostics, Summary
from scanflow._posterior.draws import check_params, checked_draws
from scanflow._posterior.forecast import forecast as forecast_one
from scanflow._posterior.subsampling import on_whole_data
from scanflow._posterior.units import terms_by_unit
from scanflow._posterior.update import reweighted
from scanflow._posterior.what_if import responsive_latents
from scanflow._posterior.what_if import what_if as what_if_one
from scanflow._primitives.decoding import Hidden
from scanflow._sites.layers import NoSampler
from scanflow._trace.frame import real_handlers
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._types import Key

Given = Literal["past", "others"]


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
        args, kwargs = snapshot((args, kwargs))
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
            # These draws come from the unaccelerated model. They hold a series itself, and not the
            # mixing weights or the last state that the accelerated one samples.
            model = model.given(draws)
            whole = partial(on_whole_data, model, *args, **kwargs)
            self._info = ModelInfo(whole, per_draw.MARGINALISED)
        draws, count = checked_draws(self._info, draws)
        check_params(whole, self._info, draws, may_be_svi=mcmc is None and not statistics)
        self._contents = Contents(
            model, args, kwargs, draws, size or count, chains, statistics, diagnostics
        )

    def __repr__(self) -> str:
        return f"<Posterior with {self._contents.size} draws of {list(self._contents.draws)}>"

    @classmethod
    def _of(cls, contents: Contents, info: ModelInfo | None = None) -> Self:
        """Wrap draws that are known to belong to the model."""
        posterior = object.__new__(cls)
        posterior._contents = contents
        if info is not None:
            posterior._info = info
        return posterior

    @cached_property
    def _info(self) -> ModelInfo:
        """The model's sites. An unpickled posterior has none yet, and traces them on first use."""
        return ModelInfo(self._bound_model, per_draw.MARGINALISED)

    @property
    def _bound_model(self) -> Model:
        model, args, kwargs, *_ = self._contents
        return partial(on_whole_data, model, *args, **kwargs)

    @property
    def _fit(self) -> per_draw.Fit:
        model, args, kwargs, draws, *_ = self._contents
        hidden = Hidden.of(self._info, draws)
        return per_draw.Fit(partial(on_whole_data, model), (args, kwargs), hidden)

    def _plan_filtering(self, people: Mapping[str, np.ndarray] | None = None) -> Filtering:
        model, args, kwargs, draws, *_ = self._contents
        return Filtering(partial(on_whole_data, model), (args, kwargs), draws, people)

    @cached_property
    def _filtering(self) -> Filtering:
        return self._plan_filtering()

    @cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self._bound_model, self._filtering.info)

    @cached_property
    def _responsive_latents(self) -> set[str]:
        return responsive_latents(ModelInfo(self._bound_model, per_draw.AS_WRITTEN))

    def _run(self, label: str, key: Key | int, *attempts: PerDraw) -> Sites:
        require_no_handlers()
        return over_draws(attempts, _as_key(key), self._contents.draws, self._contents.size, label)

    def _data(self, whole: Container[str] = ()) -> Sites:
        """Each observed site's value, masked where it is not scored unless it is in `whole`."""
        first = {name: x[:1] for name, x in self._contents.draws.items()}
        data = over_draws([partial(per_draw.observed, self._fit, whole)], _as_key(0), first, 1)
        return {name: x[0, ...] for name, x in data.items()}

    def _pointwise(self, given: Given, key: Key | int | None = None) -> Sites:
        """Return each observed entry's log density or, if there is a `key`, a new draw of it."""
        if given not in get_args(Given):
            raise ValueError(f'`given` must be "past" or "others", but got {given!r}.')
        require_no_handlers()
        label, is_draw = "log_likelihood" if key is None else "replicate", key is not None
        if given == "past":
            attempts = pointwise.given_the_past(self._filtering, is_draw)
        else:
            self._dataflow.require_no_feedback()
            attempts = [partial(pointwise.given_the_others, self._fit, is_draw)]
        return self._run(label, 0 if key is None else key, *attempts)

    def _terms_of_entries(self, given: Given | None, key: Key) -> tuple[Sites, Sites | None]:
        """Return the terms for ArviZ, and replicates if a particle filter can draw them too."""
        try:
            if given == "past" and self._filtering.by_particles:
                with suppress(NoSampler):
                    both: Any = self._run(
                        "to_arviz", key, *pointwise.terms_and_draws(self._filtering)
                    )
                    terms, draws = ({n: x for (i, n), x in both.items() if i == j} for j in (0, 1))
                    return terms, draws
            return {} if given is None else self._pointwise(given), None
        except Unfilterable as error:  # ArviZ's container is also the way to keep a fit
            warn(f"to_arviz leaves the log-likelihood out: {error}")
            return {}, None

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
        needs_masks = any(x.may_be_dead or x.has_mask for x in sites.values())
        sampled = self.sample(jax.random.key(0)) if needs_masks else {}
        for name in sites:
            is_dead = np.ma.getmaskarray(sampled.get(name, draws[name]))
            table.add(name, draws[name], is_dead, self._contents.chains if self._by_chain else None)
        return table

    def sample(self, key: Key) -> Sites:
        """Every latent and deterministic site, with hidden states drawn from their posterior."""
        return self._run("sample", key, partial(per_draw.sample, self._fit))

    def replicate(self, key: Key, *, one_step: bool = False) -> Sites:
        """Fresh draws of every observed site, except factors. Gaps in the data stay masked.

        Live latents are kept. New observations are fed forward, so exits move with them. With
        `one_step`, the model goes on with the real data, and each entry is drawn given the past.
        """
        if one_step:
            return self._pointwise("past", key)
        return self._run("replicate", key, partial(per_draw.replicate, self._fit))

    def forecast(self, key: Key, *args: object, **kwargs: object) -> Sites:
        """Every sample and deterministic site of a run on new arguments, which extend the old.

        Each entry that was live in the fit keeps its value. Every other that the run reaches is
        drawn: the future, gaps, new subjects and steps after an old exit. The observations must
        be those of the fit, extended by gaps; or None; or all gaps.
        """
        return self._run("forecast", key, partial(forecast_one, self._fit, (args, kwargs)))

    def what_if(self, key: Key, *args: object, **kwargs: object) -> Sites:
        """Every sample and deterministic site, as they would have been under these arguments.

        Parameters keep their values. Location-scale series and random effects keep their shocks, so
        a changed input flows on through them. Observed sites are drawn as by `replicate`. With one
        key, the difference between two calls is the effect, draw by draw.
        """
        # Copy the arrays, so that the program is the same whether or not they are the fit's own.
        arguments = map_leaves(lambda x: x.copy(), (args, kwargs), (np.ndarray, jax.Array))
        rerun = partial(what_if_one, self._fit, self._responsive_latents, arguments)
        return self._run("what_if", key, rerun)

    def update(self, key: Key, *args: object, **kwargs: object) -> "Posterior":
        """The posterior given other data, as `sf.fit` would find it on these arguments.

        If they extend the old data and the weights allow it, the draws are reweighted and no MCMC
        is run. Otherwise the model is fitted again, from these draws. `diagnostics.refitted` says
        which.
        """
        require_no_handlers()
        key, arguments = _as_key(key), snapshot((args, kwargs))
        if (contents := reweighted(self, key, arguments)) is None:
            contents = self._refit(arguments, key, self._contents.model)
        return Posterior._of(contents)

    def backtest(self, key: Key, *, start: int, horizon: int = 1) -> Backtest:
        """Forecast `horizon` steps from each step since `start`, given only the data before it.

        The parameters, too, have seen only those data: the draws are reweighted, and where that
        fails the model is fitted again. Covariates count as known.
        """
        require_no_handlers()
        refit = partial(self._refit, self._contents[1:3])
        return backtest(self, _as_key(key), start, horizon, refit)

    def _refit(self, arguments: Arguments, key: Key, model: Callable) -> Contents:
        from scanflow._fit.fit import fit  # it makes a `Posterior`, so it imports this module

        (args, kwargs), options = arguments, inspect.signature(fit).parameters
        if clashing := {name: x for name, x in kwargs.items() if name in options}:
            model = partial(model.model if isinstance(model, Accelerated) else model, **clashing)
        rest = {name: x for name, x in kwargs.items() if name not in options}
        contents = fit(key, model, *args, init=self, **rest)._contents
        return contents._replace(diagnostics={**(contents.diagnostics or {}), "refitted": True})

    def log_likelihood(self, *, given: Given = "past") -> Sites:
        """Every observed entry's log density.

        Args:
            given: "past" conditions each entry on those before it and on the latents outside loops.
                Every latent inside a loop is integrated over, so the terms add up to the marginal
                likelihood. "others" conditions it on all other entries and on the latents that have
                draws, and is refused if the data are fed forward.
        """
        return self._pointwise(given)

    def to_arviz(
        self,
        key: Key,
        *,
        coords: Mapping[str, Sequence] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        unit: str | None = None,
        given: Given | None = "past",
    ) -> Any:
        """ArviZ's container, with the posterior, the data, replicates and the log-likelihood.

        `Posterior` takes it back, also after `to_netcdf`, so this is the way to keep a fit.

        Args:
            coords: Labels, by the name of an axis: a plate's or a loop's, else `time` or `unit`.
            dims: Other names for the axes of a site.
            unit: The axis to leave out in cross-validation, one index at a time, with the latents
                that belong to that index alone. By default single live entries are scored.
            given: What those entries and their replicates are conditioned on, as in
                `log_likelihood`. None leaves the log-likelihood out, which is quicker.
        """
        backend = arviz.load()
        draws, chains = self._contents.draws, self._contents.chains
        as_written = self._filtering.info
        observed = as_written.of_kind("observed", "factor")
        axes = arviz.Axes(as_written, coords or {}, dims or {})
        uncertain = observed.keys() & as_written.deciders
        if unit is None and given is not None and uncertain:
            raise ValueError(
                f"a latent decides which entries of '{min(uncertain)}' are live, so no single "
                'entry can be left out. Name the axis of whole subjects, as in `unit="person"`.'
            )
        sample_key, replicate_key = jax.random.split(_as_key(key))
        replicates, scored = None, dict[str, np.ndarray]()
        if unit is not None:
            likelihood = axes.by_unit(*terms_by_unit(self, axes, unit), chains, unit)
        else:
            terms, replicates = self._terms_of_entries(given, replicate_key)
            # Laid out at once, so that the padded terms are freed before the replicates are drawn.
            likelihood, scored = axes.by_entry(terms, chains)
            del terms
        try:
            if replicates is None and given and scored:
                replicates = self._pointwise(given, replicate_key)
            replicates = self.replicate(replicate_key) if replicates is None else replicates
        except NoSampler as error:
            warn(f"to_arviz leaves the replicates out: {error}")
            replicates = {}
        data = self._data(uncertain)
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
            "posterior_predictive": axes.dataset(replicates, chains, scored),
            "observed_data": axes.dataset(data, None, scored),
            "log_likelihood": likelihood,
            "sample_stats": arviz.statistics(self._contents.statistics),
        }
        return backend({name: group for name, group in groups.items() if group.data_vars})


def _as_key(key: Key | int) -> Key:
    return jax.random.key(key) if isinstance(key, (int, np.integer)) else key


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
            "those, and the draws are not a posterior for other data. Pass the same arguments "
            "here, and give a longer span to `forecast`. To hold the parameters at their draws on "
            "purpose, pass them as a dict, such as `mcmc.get_samples()`."
        )
