"""Handling an initial state that funsor enumerates outside the loop.

Such a value has an extra axis for its K values. If that axis stayed in the carry, every step would
do K times the work. So the step is traced with a single value in its place, and the chain
introduces the K values when it sums.
"""

import jax
import numpy as np

from scanflow._ir.flat import Flat, flatten
from scanflow._trace.frame import Context, in_loop
from scanflow._types import Array


def enumerated_start(context: Context, init: Flat) -> tuple[Flat, list[int], Array | None]:
    """Replace an enumerated value in `init` by zeros that lack the enumeration axis.

    Returns:
        The new `init`, the positions of the replaced leaves, and the enumerated value. If `init`
        holds no such value, these are `init`, an empty list and None.
    """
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
