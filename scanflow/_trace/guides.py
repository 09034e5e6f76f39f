"""Checks, made once as SVI starts, for two kinds of model that it would silently get wrong.

An autoguide keeps the supports of its first trace, so none may depend on a latent. And if a
continuous latent decides an exit or a branch, the gradients miss any jump in the density there.
"""

from weakref import WeakSet

from scanflow._compat.numpyro_internals import Handler
from scanflow._compat.tracebacks import warn
from scanflow._goal import Goal
from scanflow._ir.trees import leaves_of
from scanflow._sites.record import Site
from scanflow._trace.frame import Context
from scanflow._trace.model_info import ModelInfo

_studied: WeakSet[Handler] = WeakSet()  # a handler of each run that has been checked


def check_guide(context: Context, sites: list[Site]) -> None:
    """Run the checks for an outermost primitive, given the sites that it is about to publish."""
    callers = context.mode.callers
    if callers.autoguide is not None and any(map(_has_array_bounds, sites)):
        _check_supports(ModelInfo(callers.autoguide))
    if callers.svi is not None and context.has_decisions and context.handlers[0] not in _studied:
        _studied.add(context.handlers[0])
        _warn_of_jumps(ModelInfo(callers.svi, Goal(marks_decisions=True)))


def _has_array_bounds(site: Site) -> bool:
    is_latent = site.spec.is_latent and site.spec.method is None
    return is_latent and bool(leaves_of(site.support))


def _check_supports(info: ModelInfo) -> None:
    for name, sources in info.supports_read().items():
        if sources:
            raise ValueError(
                f"site '{name}': an autoguide keeps the support of its first trace, but this one "
                f"changes with the latent '{min(sources)}'. Draw on a fixed support and transform "
                "the value, or use MCMC or a hand-written guide."
            )


def _warn_of_jumps(info: ModelInfo) -> None:
    continuous = {name for name, x in info.latents.items() if x.unconstrained_shape is not None}
    if deciders := continuous & info.decisions_read():
        warn(
            f"site '{min(deciders)}' is continuous and decides an exit or a branch. If the density "
            "jumps there, SVI's gradients cannot see the jump, and its answer is biased. Draw the "
            "decision as a discrete latent and sum it out, or use MCMC."
        )
