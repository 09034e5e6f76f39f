"""What SVI would get wrong in silence, found once, when it starts."""

from weakref import WeakSet

from scanflow._compat.numpyro_internals import Handler
from scanflow._ir.trees import leaves_of
from scanflow._sites.publish import Finished
from scanflow._tracing.frame import Context
from scanflow._tracing.study import Study
from scanflow._warn import warn

_studied: WeakSet[Handler] = WeakSet()  # a handler of each run that has been checked


def check_guide(context: Context, sites: list[Finished]) -> None:
    """For a primitive that stands in no other, with the sites that it is about to publish."""
    callers = context.mode.callers
    if callers.autoguide is not None and any(map(_has_array_bounds, sites)):
        _check_supports(Study(lambda _: callers.autoguide()))  # type: ignore[misc]
    if callers.svi is not None and context.has_decisions and context.handlers[0] not in _studied:
        _studied.add(context.handlers[0])
        _warn_of_jumps(Study(lambda _: callers.svi(), marks_decisions=True))  # type: ignore[misc]


def _has_array_bounds(site: Finished) -> bool:
    is_latent = site.info.is_latent and site.info.method is None
    return is_latent and bool(leaves_of(site.message["fn"].support))


def _check_supports(study: Study) -> None:
    for name, sources in study.supports_read().items():
        if sources:
            raise ValueError(
                f"site '{name}': an autoguide keeps the support of its first trace, but this one "
                f"changes with the latent '{min(sources)}'. Draw on a fixed support and transform "
                "the value, or use MCMC or a hand-written guide."
            )


def _warn_of_jumps(study: Study) -> None:
    latents = study.latents
    deciders = [x for x in study.deciding() if latents[x].unconstrained_shape is not None]
    if deciders:
        warn(
            f"site '{min(deciders)}' is continuous and decides an exit or a branch. If the density "
            "jumps there, SVI's gradients cannot see the jump, and its answer is biased. Draw the "
            "decision as a discrete latent and sum it out, or use MCMC."
        )
