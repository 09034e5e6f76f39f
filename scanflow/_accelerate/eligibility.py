"""What one trace of a model says about the methods that `accelerate` could give a site."""

import math

from scanflow._accelerate.accelerated import SUFFIXES
from scanflow._chains import kinds
from scanflow._chains.integrated import DEPENDS_ON_SUM
from scanflow._chains.planned import PlannedChain
from scanflow._goal import Method
from scanflow._trace.model_info import ModelInfo, SiteInfo, reading

FEW_EFFECTS = 12  # coordinates that NUTS can take as parameters, beside a series


def size_of(site: SiteInfo) -> int:
    return math.prod(site.shape or ())


def is_series(site: SiteInfo) -> bool:
    return bool(site.axes) and not site.axes[-1].is_map


def is_effect(info: ModelInfo, name: str) -> bool:
    """Whether a site outside loops holds several values that a hierarchy ties to other latents.

    That is so if their prior depends on another latent, or if they are many and a series depends on
    them.
    """
    site, read = info.sites[name], info.densities_read
    children = (info.sites[x] for x in reading(read, [name]) & info.latents.keys())
    has_parents = bool(read.get(name, frozenset()) - {name})
    is_tied = has_parents or (size_of(site) > FEW_EFFECTS and any(map(is_series, children)))
    return site.is_location_scale and size_of(site) > 1 and is_tied


def _reading_a_sum(info: ModelInfo) -> frozenset[str]:
    """The sites whose densities read a discrete latent that is summed out."""
    discrete = [name for name, x in info.latents.items() if x.choices is not None]
    return reading(info.densities_read, discrete)


def obstacle_to_a_chain(
    info: ModelInfo, name: str, method: Method, is_weighted: bool = False
) -> str | None:
    """A reason why no kind of chain can apply `method` to a site, if there is one."""
    site = info.sites[name]
    chains = [x for x in kinds.KINDS if issubclass(x, PlannedChain) and x.method == method]
    if not any(x.families >= ({"Normal"} if is_weighted else site.families) for x in chains):
        known = " or ".join(x.family_name for x in chains)
        return f"it is {' or '.join(sorted(site.families))}, not {known}"
    if not is_series(site):
        return "it is a parameter of one member of sf.map, not a series"
    if _reading_a_sum(info) & reading(info.densities_read, [name]):
        return DEPENDS_ON_SUM
    return None


def obstacle(info: ModelInfo, name: str, method: Method, is_weighted: bool = False) -> str | None:
    """A reason against `method` that can be found without tracing the model again, if any."""
    site = info.sites[name]
    if 0 in (site.shape or ())[len(site.axes) :]:
        return "each of its values is an empty array"
    if method == "marginalize" and (reason := obstacle_to_a_chain(info, name, method, is_weighted)):
        return reason
    if method == "whiten" and not site.is_location_scale:
        return f"it is {' or '.join(sorted(site.families))}, which is not location-scale"
    if site.is_scaled:
        return "it is scaled or subsampled"
    if method == "marginalize":
        return None
    if taken := info.sites.keys() & {name + SUFFIXES[method], name + SUFFIXES["pack"]}:
        return f"the model has a site '{min(taken)}' of its own"
    if method == "whiten" and site.has_mask:
        return "it is masked, or fills in parts of events"
    if name in info.deciders:
        return f"the latent '{min(info.deciders[name])}' decides which entries are live"
    if name in _reading_a_sum(info):
        return "its distribution depends on a discrete latent that is summed out"
    return None
