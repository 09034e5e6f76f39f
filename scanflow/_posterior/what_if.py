"""A counterfactual for one draw: the same shocks, under other inputs.

The baseline is the run of `replicate`. Each location-scale latent that inputs can move is turned
back into its shocks there, and the model is run on the new arguments with those shocks and with the
same keys. On the fit's own arguments the two runs are the same. Source: Pearl, Causality (2009),
section 7.1.
"""

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from scanflow._accelerate.arguments import Arguments
from scanflow._posterior import per_draw
from scanflow._posterior.forecast import Past, has_same_distribution
from scanflow._posterior.keeping import Keep
from scanflow._posterior.per_draw import Draw, DrawResult, Fit
from scanflow._sites.distribution import entries_of
from scanflow._sites.layers import each_entry, each_number
from scanflow._sites.location_scale import location_scale
from scanflow._sites.publish import live
from scanflow._trace.model_info import ModelInfo
from scanflow._types import Array, Key


def responsive_latents(info: ModelInfo) -> set[str]:
    """The latents in loops, and those whose distribution depends on another latent.

    A subject's effect that is drawn around `slope * dose` has to follow the dose, as it does when
    it is written non-centred. A parameter keeps its value, even if the data scale its prior.
    """
    latents, read = info.latents, info.densities_read
    return {n for n, x in latents.items() if x.times or (read.get(n, set()) - {n}) & latents.keys()}


def what_if(
    fit: Fit, responsive: set[str], arguments: Arguments, key: Key, draw: Draw
) -> DrawResult:
    fitted, baseline, (_, flags, _) = per_draw.replicated(fit, key, draw)
    kept = per_draw.kept_latents(baseline)
    moved = [name for name in kept if name in responsive]
    for name in moved:
        shocks = each_entry(entries_of(baseline[name]["fn"]), _shocks, kept[name].value)
        kept[name] = kept[name]._replace(shocks=shocks)

    keep = Keep(kept, is_forecast=False)
    trace, later = per_draw.rerun(fit, arguments, keep, jax.random.split(key)[1], draw)
    for name in (name for name in moved if name in trace):
        site, past = trace[name], Past.of(baseline[name])
        old = tuple(map(slice, past.is_scored.shape))
        had_shocks, has_shocks = (
            each_number(entries_of(x["fn"]), _has_shocks) for x in (past.site, site)
        )
        is_kept = past.is_scored & live(site)[old]
        flags.add(
            f"site '{name}': the new arguments change the distribution of {{entry}}, and it is not "
            "location-scale, so it has no shock to keep. Write it as a function of a site whose "
            "distribution stays the same, such as a uniform or a standard normal draw.",
            is_kept & ~(had_shocks & has_shocks[old]) & ~has_same_distribution(site, past),
        )
    sites = per_draw.new_entries(fitted, trace, flags)
    flags.update(later)
    return DrawResult(sites, flags)


def _shocks(fn: Distribution, value: Array) -> Array:
    form = location_scale(fn)
    return form.to_shocks(value)[0] if form else jnp.full(value.shape, jnp.nan)


def _has_shocks(fn: Distribution) -> Array:
    return jnp.full(fn.batch_shape, location_scale(fn) is not None)
