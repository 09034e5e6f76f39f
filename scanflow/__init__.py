"""Control flow for NumPyro models: write the loop you mean, and keep a static trace."""

from scanflow._accelerate import accelerate
from scanflow._buffer import Buffer
from scanflow._control.cond import cond, switch
from scanflow._control.early_return import Result, early_return
from scanflow._control.exits import break_if, continue_if, return_if
from scanflow._control.loop import Status
from scanflow._control.observe import observe
from scanflow._control.scan import TRUNCATED, map, scan, while_loop
from scanflow._divide import safe_divide
from scanflow._explain import explain
from scanflow._posterior import Posterior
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
    "live",
    "map",
    "observe",
    "return_if",
    "safe_divide",
    "sample_states",
    "scan",
    "smooth",
    "switch",
    "viterbi",
    "while_loop",
]
