"""The handlers that a step or a branch is traced under: a proxy for each real one.

Every handler acts on each site inside the step, as it would in the unrolled program. Only three
things need care. A key must differ between steps, a value from outside may be a whole series, and
a trace must see the site once, after the loop.
"""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.reparam import NeuTraReparam

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._data import as_data
from scanflow._ir.trees import leaves_of, where, zeros_of
from scanflow._sites.gaps import as_support_type
from scanflow._sites.record import NOTES, Notes, choices_of, full_shape, notes_of
from scanflow._trace import given
from scanflow._trace.assumptions import Retrace
from scanflow._trace.frame import (
    Frame,
    HandlerProxy,
    Recorded,
    StepHandler,
    current_mode,
    real_handler,
    real_handlers,
)
from scanflow._types import Array, Key, Tensor

_SITES = ("sample", "deterministic")
# For each `infer_discrete` call, keyed by its `enum` handler: the decoded values of the discrete
# sites. Loops use these values rather than summing the sites out.
DECODED: WeakKeyDictionary[Handler, dict[str, Array]] = WeakKeyDictionary()
SITE_REMEDY = "Remove that transformation, or use sf.scan, sf.map or sf.cond in its place."


def proxy_for(handler: Handler, frame: Frame) -> HandlerProxy:
    real = real_handler(handler)
    if isinstance(real, handlers.trace) and not isinstance(real, handlers.collapse):
        return Collector(handler, frame)
    return (_Seeder if isinstance(real, handlers.seed) else _StepProxy)(handler, frame)


def planned_shape(message: Message) -> tuple[int, ...]:
    """Predict a site's shape in one step once all plates have expanded it, less enumerated axes."""
    if message["type"] != "sample":
        return np.shape(message["value"])
    shape = full_shape(message)
    split = len(shape) - message["fn"].event_dim
    plates = [h for h in real_handlers() if numpyro_internals.is_plate(h)]
    plate_shapes = [(p.subsample_size,) + (1,) * (-p.dim - 1) for p in plates]
    batch_shape = jnp.broadcast_shapes(shape[:split], *plate_shapes)
    mode = current_mode()
    if mode.enum is not None and len(batch_shape) > mode.plate_rank:
        batch_shape = batch_shape[len(batch_shape) - mode.plate_rank :]
        declared = max(map(len, plate_shapes), default=0)
        while len(batch_shape) > declared and batch_shape[0] == 1:
            batch_shape = batch_shape[1:]
    return batch_shape + shape[split:]


class Collector(HandlerProxy):
    """The proxy of a `trace` handler. It holds the sites back until the primitive has finished."""

    def process_message(self, msg: Message) -> None:
        self.real.process_message(msg)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] not in _SITES:
            return
        _settle(msg)
        self.frame.require_current(f"site '{msg['name']}'", SITE_REMEDY)
        if msg.get(numpyro_internals.LOOP_DONE):
            raise ValueError(
                f"site '{msg['name']}' comes from numpyro.contrib.control_flow inside "
                f"{self.frame.context.primitive}, where handlers would not reach it correctly. "
                "Use scanflow's scan and cond at every level."
            )
        recorded(self.frame, msg).observers.append(self.handler)


def recorded(frame: Frame, msg: Message) -> Recorded:
    """Return the frame's record of a finished message, creating it for the first handler to ask."""
    last = frame.sites[-1].source if frame.sites else None
    if isinstance(last, dict) and last.get("_original") is msg:
        return frame.sites[-1]
    if msg["type"] == "sample" and frame.context.mode.enum and not msg.get("done"):
        notes_of(msg).plain_rank = len(planned_shape(msg))
    return frame.record({**msg, "_original": msg}, [])


class _Seeder(HandlerProxy):
    """The proxy of `seed`. It takes one key per site from outside, and folds in the step number."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "prng_key", "plate", "control_flow"):
            return
        if msg["value"] is not None or msg["kwargs"]["rng_key"] is not None:
            return
        frame, context = self.frame, self.frame.context
        request_id = ("key", frame.label, frame.keys_drawn, msg["type"])
        frame.keys_drawn += 1
        if request_id not in context.replies:
            probe = {"type": msg["type"], "name": msg.get("name"), "value": None}
            probe["kwargs"] = {"rng_key": None}
            with context.outside():
                self.handler.process_message(probe)
            context.replies[request_id] = probe
        probe = context.replies[request_id]
        key = probe["kwargs"]["rng_key"]
        if key is not None:
            notes_of(msg).dead_key = notes_of(probe).dead_key if NOTES in probe else key
            msg["kwargs"]["rng_key"] = (
                jax.random.fold_in(key, frame.count) if frame.is_loop else key
            )


class _StepProxy(HandlerProxy):
    """The proxy of any other handler. It takes this step's row of any series supplied."""

    def process_message(self, msg: Message) -> None:
        handler = self.real
        if isinstance(handler, StepHandler):
            handler.process_step(msg, self.loops)
            return
        if msg["type"] not in _SITES:
            handler.process_message(msg)
            return
        if msg["type"] == "sample":
            reparameteriser = self._reparameteriser(msg)
            self._refuse_what_cannot_work(msg, reparameteriser)
            if self._sums_out(msg) or self._constrains(msg):
                return
            if reparameteriser is not None:
                self._note_supplied(msg)
            handler = self._at_this_step(msg)
        before = {**msg}
        handler.process_message(msg)
        self._check_stateless(msg)
        if msg["type"] == "sample" and handler in self.frame.context.mode.callers.gibbs_states:
            notes_of(msg).is_gibbs_state |= msg["name"] in handler.data
        if isinstance(handler, handlers.reparam):
            return
        if msg["value"] is not before["value"]:
            self._note_supplied(msg)
        if before.get("is_observed") and not msg.get("is_observed"):
            msg.pop(NOTES, None)  # unconditioned, so any short series is forgotten too
        elif msg["value"] is not before["value"] and msg["value"] is not None:
            self._take_step(msg, before)

    def postprocess_message(self, msg: Message) -> None:
        _settle(msg)
        self.real.postprocess_message(msg)
        self._check_stateless(msg)

    def _note_supplied(self, msg: Message) -> None:
        """Note that the handler supplies this site's value, which rules out accelerating the site.

        If it was being accelerated, the body is traced again without that. An init strategy is
        exempt, since it only chooses a starting point.
        """
        notes = notes_of(msg)
        notes.is_start = numpyro_internals.init_strategy_of(self.real) is not None
        if notes.method is not None and not notes.is_start:
            self.frame.context.outermost.assumptions.not_accelerated.add(notes.label)
            raise Retrace
        notes.is_supplied = True

    def _reparameteriser(self, msg: Message) -> object:
        if not isinstance(self.real, handlers.reparam):
            return None
        config: Any = self.real.config
        return config.get(msg["name"]) if isinstance(config, dict) else config(msg)

    def _refuse_what_cannot_work(self, msg: Message, reparameteriser: object) -> None:
        culprit = None
        if isinstance(self.real, handlers.collapse):
            culprit = "handlers.collapse"
        elif isinstance(reparameteriser, NeuTraReparam):
            culprit = "NeuTraReparam"
        if culprit:
            raise ValueError(
                f"site '{msg['name']}': {culprit} treats all its sites jointly, so it cannot act "
                f"on one step or branch of {self.frame.context.primitive}. Apply it only to sites "
                "outside, or sample the whole series before the loop and pass it as `xs`."
            )

    def _check_stateless(self, msg: Message) -> None:
        """Raise if a user's handler has stored a tracer of this body, which would leak."""
        if type(self.real).__module__.startswith((handlers.__name__, "scanflow.")):
            return
        if any(map(self.frame.owns, leaves_of(dict(vars(self.real))))):
            raise ValueError(
                f"handler {type(self.real).__name__} stored a value of site '{msg.get('name')}' "
                f"from inside {self.frame.context.primitive}, whose body is traced once and not "
                "run step by step. Make the handler stateless, or a subclass of "
                "numpyro.handlers.trace, which gets each site whole in `postprocess_message`. "
                "For HMCECS, drop the proxy or move the site out of the loop."
            )

    def _sums_out(self, msg: Message) -> bool:
        """Act for the enumerating handler at a discrete site in a loop, and return whether it did.

        The site's value becomes a latent input, which the loop's chain will sum out. Under
        `infer_discrete` it is instead this step of the decoded values, once those are known.
        """
        mode = self.frame.context.mode
        if not (self.loops and self.real is mode.enumerator and mode.sums_out(msg)):
            return False
        loop, name = self.loops[-1], msg["name"]
        shape = planned_shape({**msg, "value": None})
        if self.real in DECODED:
            row = given.step_value(DECODED[self.real][name], shape, self.loops, name)
            msg["value"] = notes_of(msg).given = row.value
            msg["infer"] = {key: value for key, value in msg["infer"].items() if key != "enumerate"}
            return True

        if loop.context.decode_model is not None:
            loop.context.decode_model()
            raise Retrace(loop.context.assumptions)
        values = choices_of(msg["fn"])
        if values is None or mode.is_guide:
            raise ValueError(
                f"site '{name}': {loop.context.primitive} sums out a model's sites whose values "
                "are known while tracing, but this one is in a guide or has traced bounds. "
                "Enumerate it in the model alone, with Python numbers as its bounds."
            )
        msg[NOTES] = Notes(is_summed_out=True, present=notes_of(msg).present)
        msg["value"], msg["kwargs"]["rng_key"] = loop.choose(name, values, shape), None
        return True

    def _constrains(self, msg: Message) -> bool:
        """Act for a handler that holds unconstrained values, and return whether it did.

        Only this step's row is transformed, using this step's support.
        """
        source = numpyro_internals.unconstrained_source(self.real)
        if source is None or msg["name"] not in source[0]:
            return False
        self._note_supplied(msg)
        (values, constrain), name = source, msg["name"]
        shape = biject_to(msg["fn"].support).inverse_shape(planned_shape(msg))
        coordinates, applies = given.step_value(values[name], shape, self.loops, name)
        if applies is not None:
            raise ValueError(
                f"site '{name}': unconstrained values must cover every step, but these have shape "
                f"{np.shape(values[name])}. To forecast, give constrained draws to Predictive."
            )
        msg["value"] = constrain(coordinates, msg)
        whole = jnp.broadcast_to(coordinates, jnp.broadcast_shapes(np.shape(coordinates), shape))
        msg[NOTES] = replace(notes_of(msg), unconstrained=whole, given=None, prefixes=[])
        return True

    def _at_this_step(self, msg: Message) -> Handler:
        """Return the handler, or for an array `mask` or `scale`, a copy with this step's row."""
        for kind in (handlers.mask, handlers.scale):
            what = kind.__name__
            if self.loops and isinstance(self.real, kind) and np.ndim(getattr(self.real, what)):
                shape = planned_shape(msg)
                batch_shape = shape[: len(shape) - msg["fn"].event_dim]
                handler = copy.copy(self.real)
                weight = getattr(handler, what)
                row = given.step_weight(weight, batch_shape, self.loops, msg["name"], what)
                setattr(handler, what, row)
                return handler
        return self.real

    def _take_step(self, msg: Message, before: Message) -> None:
        """Replace the value that the handler has just supplied with this step's row of it.

        A series shorter than the loop goes into `Notes.prefixes` instead. The site is then drawn as
        usual, and `_settle` lays the series over the draw.
        """
        name, supplied = before["name"], msg["value"]
        if msg["type"] == "deterministic":
            msg["value"] = jax.tree.map(
                lambda old, new: self._merged(old, new, name), before["value"], supplied
            )
            return
        notes = msg[NOTES] = copy.copy(notes_of(msg))  # `do` shares it with a copy of the message
        if not isinstance(supplied, (jax.Array, int, float)):
            supplied, notes.is_gappy = self._as_data(msg)
        value, applies = given.step_value(supplied, planned_shape(before), self.loops, name)
        value = as_support_type(msg["fn"], jnp.asarray(value)) if notes.is_gappy else value
        notes.unconstrained, notes.is_summed_out = None, False
        if isinstance(self.real, handlers.replay):
            notes.guide = self.real.trace[name]["fn"]
        if applies is None:
            msg["value"], notes.prefixes = value, []
            # A value that the handler computed within the step counts as a draw, so dead entries do
            # not keep it.
            notes.given = None if value is supplied and self.frame.owns(value) else value
            return
        # The rest of the stack must go on as if there were no value, so that the tail is drawn.
        msg["value"], notes.prefixes = before["value"], [*notes.prefixes, (applies, value)]
        if msg["is_observed"] and not before["is_observed"]:
            notes.is_scored = applies
        mode = self.frame.context.mode
        if msg["value"] is not None or msg["kwargs"]["rng_key"] is not None or mode.is_seeded:
            return
        request = mode.callers.request
        if request is not None and request.key is not None and mode.enum in DECODED:
            msg["kwargs"]["rng_key"] = key_for(request.key, name, self.loops)
        else:
            msg["value"] = self._undrawn_tail(name, value, msg["is_observed"])

    def _as_data(self, msg: Message) -> tuple[Tensor, bool]:
        """Convert a supplied value to an array, and say whether it is observed data with gaps."""
        value, what = msg["value"], f"the value given to site '{msg['name']}'"
        if isinstance(value, np.ma.MaskedArray) and not msg["is_observed"]:
            # `Posterior` masks dead draws, and a discrete latent must stay an integer.
            value = value if value.dtype.kind == "f" else value.data
        data = as_data(value, what)
        has_gaps = msg["is_observed"] and data is not value and bool(np.isnan(data).any())
        self.frame.context.note_data([(what, data)] * has_gaps)
        return data, has_gaps

    def _merged(self, old: Array, supplied: Any, name: str) -> Array:
        """Return a deterministic site's supplied value at this step, or `old` beyond its end."""
        value, applies = given.step_value(supplied, np.shape(old), self.loops, name)
        return value if applies is None else where(applies, value, old)

    def _undrawn_tail(self, name: str, like: Any, is_observed: bool) -> Array:
        """Return a filler for the steps beyond a short observed series, when there is no key.

        Those steps add nothing to the density. The filler is an input of the graph, so that the
        loop can check that nothing reads it.
        """
        if not is_observed:
            raise tail_needs_key(name)
        loop = self.loops[0]
        with loop.context.outside():
            filler = zeros_of(like) + (np.nan if jnp.issubdtype(like.dtype, jnp.floating) else 0)
        loop.undrawn.append((name, loop.new_input(like, filler.astype(like.dtype))))
        return loop.undrawn[-1][1]


def key_for(key: Key, name: str, loops: Sequence[Frame]) -> Key:
    """Derive a key for one site at one step, for when there is no `seed` handler to supply one."""
    key = jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))
    return reduce(jax.random.fold_in, (loop.count for loop in loops), key)


def tail_needs_key(name: str) -> ValueError:
    return ValueError(
        f"site '{name}': the given series is shorter than the loop, so the rest must be drawn, but "
        "there is no key. Run the model under numpyro.handlers.seed or Predictive, or give a value "
        "for every step."
    )


def _settle(msg: Message) -> None:
    """Overwrite the drawn value with any short series, at the steps that the series covers.

    A site that is observed through such a series is scored only at those steps.
    """
    notes = msg.get(NOTES)
    if notes is None or not notes.prefixes:
        return
    for applies, value in notes.prefixes:
        msg["value"] = where(applies, value, msg["value"])
        if notes.given is None:
            notes.given, notes.is_given = value, applies
        else:
            notes.given = where(applies, value, notes.given)
            notes.is_given = None if notes.is_given is None else notes.is_given | applies
    notes.prefixes, msg["intermediates"] = [], []
    if notes.is_scored is not None:
        msg["fn"] = msg["fn"].mask(notes.is_scored)
