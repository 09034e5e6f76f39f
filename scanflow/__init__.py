"""Control flow for NumPyro models: write the loop you mean, and keep a static trace."""

from scanflow import _stored  # noqa: F401  (it says how objects are pickled)
from scanflow._accelerate.planner import accelerate
from scanflow._explain import explain
from scanflow._fit.fit import fit
from scanflow._plot import plot
from scanflow._posterior.posterior import Posterior
from scanflow._primitives.buffer import Buffer
from scanflow._primitives.cond import cond, switch
from scanflow._primitives.divide import safe_divide
from scanflow._primitives.early_return import Result, early_return
from scanflow._primitives.exits import break_if, continue_if, return_if
from scanflow._primitives.loop import Status
from scanflow._primitives.observe import observe
from scanflow._primitives.scan import TRUNCATED, map, scan, while_loop
from scanflow._sites.publish import live
from scanflow._states import filter, sample_states, smooth, viterbi

__all__ = [
    "TRUNCATED",
    "Buffer",
    "Posterior",
    "Result",
    "Status",
    "accelerate",
    "break_if",
    "cond",
    "continue_if",
    "early_return",
    "explain",
    "filter",
    "fit",
    "live",
    "map",
    "observe",
    "plot",
    "return_if",
    "safe_divide",
    "sample_states",
    "scan",
    "smooth",
    "switch",
    "viterbi",
    "while_loop",
]
