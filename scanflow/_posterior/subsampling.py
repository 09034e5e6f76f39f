"""Turning subsampling off, so that an entry is the same observation in every draw."""

from collections.abc import Callable

import numpy as np
from numpyro.primitives import Messenger

from scanflow._compat.numpyro_internals import Message
from scanflow._sites.record import is_factor
from scanflow._trace.boundary import all_members


def on_whole_data(model: Callable, /, *args: object, **kwargs: object) -> None:
    """Run the model with every subsampled plate at its full size."""
    handler = _WholeData()
    try:
        with handler:
            model(*args, **kwargs)
    except (TypeError, ValueError) as error:
        for name in handler.batch_sizes:
            error.add_note(
                f"sf.Posterior runs the plate '{name}' without subsampling. Give it the whole "
                "data, and take sizes from the plate's indices."
            )
        raise


class _WholeData(Messenger):
    """Gives each plate all its indices, and rejects data that have the size of a minibatch."""

    def __init__(self) -> None:
        super().__init__()
        self.batch_sizes: dict[str, int] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            size, self.batch_sizes[msg["name"]] = msg["args"]
            msg["args"], msg["value"] = (size, None), all_members(size)
        elif msg["type"] == "sample" and msg["is_observed"] and not is_factor(msg):
            shape = np.shape(msg["value"])
            for plate in (x for x in msg["cond_indep_stack"] if x.name in self.batch_sizes):
                axis = len(shape) - msg["fn"].event_dim + plate.dim
                # A minibatch of one would broadcast over all members.
                if axis >= 0 and shape[axis] == self.batch_sizes[plate.name]:
                    raise ValueError(f"site '{msg['name']}' has the data of one minibatch only.")
