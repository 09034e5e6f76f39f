"""The stopping rule: draw in rounds until the chains converge, and start again if they diverge."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from scanflow._fit.draws import Draws
from scanflow._fit.sampler import Sampler
from scanflow._fit.warmup import Warmup
from scanflow._posterior import convergence
from scanflow._posterior.convergence import Shortfall

# The step size of each attempt, as a share of the tuned one.
_STEP_FACTORS = (1.0, 0.5, 0.2)
FIRST_DRAWS = 100  # the fewest draws of each chain before the first check
# Divergences are checked after every `_LEG` draws. The sampler's own blocks depend on timing, so
# checking after each of those would make a fit irreproducible.
_LEG = 50


class Rule(NamedTuple):
    ess: float
    most: int  # the most draws of each chain
    masked: Mapping[str, np.ndarray]  # the entries that do not count


class Sampled(NamedTuple):
    draws: Draws
    statistics: Draws
    shortfalls: list[Shortfall]  # the worst first


def until_converged(sampler: Sampler, warmup: Warmup, rule: Rule) -> Sampled:
    """Warm up, and draw until the rule is met or there are as many draws as it allows."""
    sampler.progress.begin("warming up")
    warmup.find_posterior()
    for factor in _STEP_FACTORS:
        warmup.learn_metric()
        warmup.tune_step(factor)
        if sampled := _attempt(sampler, rule, is_last=factor == _STEP_FACTORS[-1]):
            return sampled
        sampler.progress.begin("warming up again")
    raise AssertionError("the last attempt never gives up")


def _attempt(sampler: Sampler, rule: Rule, is_last: bool) -> Sampled | None:
    """Draw until convergence, or until each chain has the most draws allowed.

    Unless this is the last attempt, it gives up soon after a divergence and returns None.
    """
    draws, statistics = Draws(sampler.chains), Draws(sampler.chains)
    ess, most, masked = rule
    count, wanted = 0, max(FIRST_DRAWS, ess / sampler.chains)
    while True:
        more = min(math.ceil(wanted), most) - count
        count += more
        sampler.progress.begin("sampling", more)
        draws.reserve(count)
        statistics.reserve(count)
        for done in range(0, more, _LEG):
            if _draw(sampler, min(_LEG, more - done), draws, statistics) and not is_last:
                return None
        check = partial(convergence.shortfalls, sampler.target.info, draws.by_chain(), masked, ess)
        shortfalls = list(check(inside_loops=False))
        if not shortfalls or count == most:  # the entries inside loops are many, and cost more
            shortfalls += check(inside_loops=True)
        if not shortfalls or count == most:
            return Sampled(draws, statistics, sorted(shortfalls, reverse=True))
        # R-hat is noisy, and a check costs less than overshooting does.
        wanted = count * np.clip(max(shortfalls).factor ** 0.25, 1.1, 2)


def _draw(sampler: Sampler, count: int, draws: Draws, statistics: Draws) -> bool:
    """Append `count` draws of each chain, and return whether any transition diverged."""
    has_diverged = False
    for rows in sampler.run(np.zeros(count)):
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
        has_diverged |= rows.diverging.any()
    return has_diverged
