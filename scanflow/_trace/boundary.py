"""The two handlers at the ends of a frame's handler stack.

`Boundary` is the innermost. Params, mutables and plates have no time axis, so it sends each of them
to the handlers outside the frame just once, and reuses the reply. `Backstop` is the outermost, and
reports a site that has been given neither a value nor a key.
"""

from collections.abc import Hashable

import jax
import numpy as np
from numpyro.distributions import Delta, ImproperUniform
from numpyro.primitives import Messenger

from scanflow._compat import jax_internals
from scanflow._compat.numpyro_internals import Message, apply_stack, is_plate
from scanflow._ir.trees import leaves_of
from scanflow._sites.layers import unwrapped
from scanflow._trace.frame import FRAMES, Context, Frame, real_handler
from scanflow._trace.proxies import planned_shape, recorded


class Boundary(Messenger):
    """Sends params, mutables and plates outside the frame, and records its sample sites.

    It is the innermost handler when a frame begins. The replies are cached in the `Context`, so the
    outer handlers see each request once, however often the body is traced.
    """

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self.frame = frame

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("param", "mutable", "plate"):
            return
        msg["stop"] = True
        context = self.frame.context
        # A plate's name may come again with another size.
        request_id = (msg["type"], msg["name"], *(msg["args"] if msg["type"] == "plate" else ()))
        if request_id not in context.replies:
            request = self._request(msg)
            if any(map(self.frame.owns, leaves_of(request))):
                # The initial value is known only once this trace is over; until then, use it as is.
                self.frame.postponed.append((request_id, request))
                return
            ask_outside(context, request_id, request)
        reply = context.replies.get(request_id)
        if reply is None:  # a lookup of a param that does not exist yet
            msg["fn"] = lambda *args, **kwargs: None
            return
        msg["value"] = reply["value"]
        if msg["type"] == "plate":
            msg["args"] = reply["args"]
            msg["cond_indep_stack"] = msg["cond_indep_stack"] + reply["cond_indep_stack"]
        elif msg["type"] == "mutable":
            self._lend(msg)

    def _request(self, msg: Message) -> Message:
        """Copy `msg` for the handlers outside, without the parts that belong to one step."""
        request = {key: value for key, value in msg.items() if key != "stop"}
        request["kwargs"] = dict(msg["kwargs"])
        if "cond_indep_stack" in msg:
            plates = [] if msg["type"] == "plate" else list(msg["cond_indep_stack"])
            request["cond_indep_stack"] = plates
        if leaves_of(msg.get("scale")):  # it may vary by step, and nothing reads it here
            request["scale"] = None
            request.pop("plate_to_scale", None)
        if msg["type"] == "plate" and msg["args"][1] in (None, msg["args"][0]):
            request["value"] = all_members(msg["args"][0])
        return request

    def _lend(self, msg: Message) -> None:
        """Give the body a copy of a mutable's state, and check afterwards that it is unchanged."""
        name, state = msg["name"], jax.tree.map(lambda leaf: leaf, msg["value"])
        before = jax.tree.leaves(state)
        msg["value"] = state

        def check_unchanged() -> None:
            if list(map(id, jax.tree.leaves(state))) != list(map(id, before)):
                raise ValueError(
                    f"mutable site '{name}' was changed inside {self.frame.context.primitive}, "
                    "where it can only be read. Return the new state in the carry or as an "
                    "output, and store it afterwards."
                )

        self.frame.checks.append(check_unchanged)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "param" and ("param", msg["name"]) not in self.frame.context.replies:
            # A postponed param must already have the shape that subsampled plates will give it.
            outer = map(real_handler, self.frame.context.handlers)
            for plate in filter(is_plate, outer if msg["value"] is not None else ()):
                plate.postprocess_message(msg)
        if msg["type"] == "sample":
            shape = planned_shape(msg)
            for frame in FRAMES:
                frame.site_shapes[msg["name"]] = shape
            # Even if no trace waits for the site, an ambiguous one must be refused.
            if jax_internals.current_trace() is self.frame.trace:
                recorded(self.frame, msg)
            elif self.frame.closed_by is not None:
                self.frame.require_current(f"site '{msg['name']}'", "")


class Backstop(Messenger):
    """The outermost handler of a frame. It raises an error for a site with no value and no key."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or msg["value"] is not None:
            return
        needs_no_key = (Delta, ImproperUniform)
        if msg["kwargs"]["rng_key"] is None and not isinstance(unwrapped(msg["fn"]), needs_no_key):
            raise ValueError(
                f"site '{msg['name']}' has no value, and there is no key to draw one. Run the "
                "model under numpyro.handlers.seed, MCMC, SVI or Predictive, or give the site a "
                "value. If the fit summed it out, use sf.Posterior for likelihoods and ArviZ."
            )


def all_members(size: int) -> jax.Array:
    """Return a plate's indices as a concrete array, even while tracing.

    The analyses can then prove that indexing by them gives each member its own element.
    """
    with jax_internals.right_now():
        return jax.device_put(np.arange(size))


def ask_outside(context: Context, request_id: Hashable, request: Message) -> None:
    """Send `request` to the handlers outside the primitive, and cache a reply that has a value."""
    with context.outside():
        reply = apply_stack(request)
    if reply["value"] is not None:
        context.replies[request_id] = reply
