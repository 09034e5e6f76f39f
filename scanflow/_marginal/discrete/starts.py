"""A first state that funsor enumerates outside the loop.

Left in the carry, its axis would make every step K times the work. So the step is traced on one
value of it, and the chain takes all the values in its first step alone.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from scanflow._ir.flat import Flat, flatten
from scanflow._loop import Leaf, Starts
from scanflow._tracing.frame import Context, in_loop

ASSUMPTION = "the first state is in the chain"


def enumerated_start(
    context: Context, init: Flat
) -> tuple[Flat, Callable[[Sequence[Leaf]], Starts] | None]:
    """`init` with one value of such a variable, and a maker of the record of where it was."""
    trace = context.mode.summing_trace
    if trace is None or in_loop() or ASSUMPTION in context.disproved:
        return init, None
    for site in trace.trace.values():
        places = [i for i, leaf in enumerate(init.leaves) if leaf is site["value"]]
        if places and site["type"] == "sample" and site.get("done"):
            value, batch_shape = site["value"], site["fn"].batch_shape
            plates = [(frame.size,) + (1,) * (-frame.dim - 1) for frame in site["cond_indep_stack"]]
            shape = np.broadcast_shapes(*plates)
            if shape and batch_shape[-len(shape) :] != shape:  # a subsampled plate
                shape = batch_shape[-len(shape) :]
            first = jax.device_put(np.zeros(shape, value.dtype))
            leaves = [first if i in places else leaf for i, leaf in enumerate(init.leaves)]
            one = flatten(init._replace(leaves=leaves).tree(), "carry")
            return one, lambda carry: Starts(tuple(carry[i].old for i in places), value)  # noqa: B023
    return init, None
