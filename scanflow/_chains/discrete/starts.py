"""A first state that funsor enumerates outside the loop.

Left in the carry, its axis would make every step K times the work. So the step is traced on one
value of it, and the chain takes all the values in its first step alone.
"""

import jax
import numpy as np

from scanflow._ir.flat import Flat, flatten
from scanflow._trace.frame import Context, in_loop
from scanflow._types import Array


def enumerated_start(context: Context, init: Flat) -> tuple[Flat, list[int], Array | None]:
    """`init` with one value of such a variable, the leaves that held it, and all its values."""
    trace = context.mode.summing_trace
    if trace is None or in_loop() or not context.assumptions.start_is_state:
        return init, [], None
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
            return flatten(init._replace(leaves=leaves).tree(), "carry"), places, value
    return init, [], None
