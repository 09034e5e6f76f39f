"""Each observed entry's log density, or a new draw of it, given the past or the other entries."""

from functools import partial

import jax
import jax.numpy as jnp
from numpyro import handlers

from scanflow._chains.particle.noise import Effort
from scanflow._chains.terms import DRAW, LOG_DENSITY, PATHS, PROBABILITY
from scanflow._chains.weights import WEIGHT
from scanflow._compat.numpyro_internals import Message
from scanflow._filtering import Filtering, Setting
from scanflow._goal import QueryKind
from scanflow._ir.trees import extend_to
from scanflow._posterior.batches import PerDraw
from scanflow._posterior.per_draw import (
    AS_WRITTEN,
    MARGINALISED,
    Draw,
    DrawResult,
    Entries,
    Fit,
    add_nan_densities,
    is_data,
)
from scanflow._primitives.decoding import DATA, Results, run_query
from scanflow._sites.layers import require_sampler
from scanflow._trace.flags import Flags
from scanflow._trace.model_info import Model, ModelInfo
from scanflow._types import Key


def given_the_past(
    filtering: Filtering,
    is_draw: bool = False,
    setting: Setting = Setting(),  # noqa: B008  (a tuple)
) -> list[PerDraw]:
    """Return the attempts for `over_draws` that give each entry's term, or draw, given the past.

    There is one for each effort that a particle filter may need. If the setting has one origin, the
    results also hold the paths that the filter draws for it.
    """
    if is_draw:
        setting = setting._replace(around=_with_samplers)

    def one(effort: Effort, key: Key, draw: Draw) -> DrawResult:
        kind: QueryKind = "one_step" if is_draw else "past"
        results, flags, accuracy = filtering.run(kind, draw, key, setting._replace(effort=effort))
        sites = _of_observations(filtering.info, results, flags, is_draw)
        for name, own in results.items():
            if PATHS in own:
                sites[name] = Entries(own[PATHS].reshape(filtering.shape_of(name)), jnp.array(True))
        return DrawResult(sites, flags, accuracy)

    return [partial(one, effort) for effort in filtering.efforts(setting.origins is not None)]


def terms_and_draws(filtering: Filtering) -> list[PerDraw]:
    """Like `given_the_past`, but with both terms and draws from one run of each particle filter.

    The results are keyed by `(is_draw, site)`.
    """

    def one(effort: Effort, key: Key, draw: Draw) -> DrawResult:
        setting = Setting(effort, around=_with_samplers)
        results, flags, accuracy = filtering.run("one_step", draw, key, setting)
        draws = _of_observations(filtering.info, results, flags, is_draw=True)
        for part in [filtering.exact, *(x for x in filtering.by_particles if x.marginalised)]:
            results |= filtering.run_part(part, "past", draw, key, setting)[0]
        terms = _of_observations(filtering.info, results, flags, is_draw=False)
        sites = {(i, name): x for i, own in enumerate([terms, draws]) for name, x in own.items()}
        return DrawResult(sites, flags, accuracy)

    return [partial(one, effort) for effort in filtering.efforts()]


def given_the_others(fit: Fit, is_draw: bool, key: Key, draw: Draw) -> DrawResult:
    """Return each entry's term, or a draw of it, given all the other entries.

    The latents that have draws are held at them. The caller must have checked that no density reads
    another entry's data.
    """
    goal, info = MARGINALISED, fit.hidden.info
    if info.has_marginalised_sites and any(x + WEIGHT in draw for x in info.of_kind("observed")):
        # A Student t site's mixing weight was inferred from the very entry that is left out, and
        # would give an outlier away. So condition on a draw of the states instead.
        states_key, key = jax.random.split(key)
        paths = fit.hidden_paths(states_key, fit.given(draw, key))
        goal, draw = AS_WRITTEN, draw | {n: x for n, x in paths.items() if n not in info.latents}
    model = _with_samplers(fit.given(draw, key)) if is_draw else fit.given(draw, key)
    results, flags = run_query(model, fit.hidden, "others_draw" if is_draw else "others", key, goal)
    return DrawResult(_of_observations(info, results, flags, is_draw), flags)


def _with_samplers(model: Model) -> Model:
    def check(site: Message) -> None:
        if is_data(site):
            require_sampler(site["name"], site["fn"])

    return handlers.substitute(model, substitute_fn=check)


def _of_observations(
    info: ModelInfo, results: Results, flags: Flags, is_draw: bool
) -> dict[str, Entries]:
    sites = {}
    for name, site in info.of_kind(*["observed"] if is_draw else ["observed", "factor"]).items():
        own, shape = results[name], site.shape or ()
        reached = own[PROBABILITY].reshape(site.batch_shape)
        if is_draw:
            reached = extend_to(reached, len(shape)) * ~jnp.isnan(own[DATA]).reshape(shape)
            sites[name] = Entries(own[DRAW].reshape(shape), reached)
        else:
            sites[name] = Entries(own[LOG_DENSITY].reshape(reached.shape), reached)
        add_nan_densities(flags, name, jnp.isnan(sites[name].value) & ~(reached <= 0))
    return sites
