"""The handler through which an accelerated model tells its loops what to do with each site.

`accelerate` chooses a method for each latent site. A site to "marginalize" is integrated
out. The other two methods replace the site by *coordinates*, which the sampler sees instead: for
"whiten" they are roughly standard normal under the posterior, and for "pack" they are the
unconstrained values of the live entries only.

A site is whitened in one of three ways: by a recursion in its loop (`gaussian/whitening.py`), in an
`Eigenbasis`, or by its standard shocks. The last two give the step the site's value, as packing
does, so a loop knows them as "pack" too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to

from scanflow._chains.eigenbasis import NO_BASIS, Eigenbasis, Transport
from scanflow._compat.numpyro_internals import STACK, Message, apply_stack, using_stack
from scanflow._goal import Method
from scanflow._ir.trees import extend_to
from scanflow._sites.layers import Wrapper
from scanflow._sites.location_scale import location_scale
from scanflow._sites.masked import has_mask
from scanflow._sites.record import NOTES, Site, clear_sample_shape, notes_of
from scanflow._trace import given
from scanflow._trace.assumptions import Retrace
from scanflow._trace.frame import FRAMES, Context, Frame, StepHandler, current_mode
from scanflow._trace.proxies import planned_shape
from scanflow._trace.region import Closing, Outcome, conclude, stage_body
from scanflow._types import Array, Key, Shape, Tensor

_PARAMETER = "_scanflow_parameter"  # the key of a message's name before any outer `scope`


class Anchor(NamedTuple):
    """The path around which a whitened chain is approximated.

    Each array has the shape `(T, coordinates, members)`.
    """

    before: Array  # the state before each step
    after: Array
    values: Array  # of the chain's sites
    shocks: Array  # the standard normal noise that gives those values


class Sparse(NamedTuple):
    """An array as `values.ravel()[places]`, with 0 where the place is -1."""

    values: Array
    places: np.ndarray


@dataclass(frozen=True)
class Acceleration:
    """The plan that `accelerate` made. A chain is identified by the name of its first site."""

    methods: Mapping[str, Method] = field(default_factory=dict)

    # For each whitened or packed site: its shape, its unconstrained shape, and its live entries.
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    unconstrained_shapes: Mapping[str, Shape] = field(default_factory=dict)
    live: Mapping[str, np.ndarray] = field(default_factory=dict)
    anchors: Mapping[str, Anchor] = field(default_factory=dict)
    eigenbasis: Eigenbasis = NO_BASIS
    non_centred: frozenset[str] = frozenset()  # the whitened sites whose coordinates are shocks
    weighted: frozenset[str] = frozenset()  # the Student t sites that are normal given weights
    last_shapes: Mapping[str, Shape] = field(default_factory=dict)  # of last states that are read
    valueless: frozenset[str] = frozenset()  # deterministic sites that read a marginalised one
    valueless_results: frozenset[int] = frozenset()  # likewise, leaves of the model's return value
    # Set only while searching for the anchors: the fraction of a Newton step that whitening takes.
    damping: Array | float | None = None
    # Set only while searching for the eigenbasis: packed sites whose shocks are taken as normal.
    as_normal: frozenset[str] = frozenset()


def coordinates_shape(plan: Acceleration, name: str) -> Shape:
    """The site's unconstrained shape, or `(live entries, *event)` if some entries are dead."""
    shape, live = plan.unconstrained_shapes[name], plan.live[name]
    return shape if live.all() else (int(live.sum()), *shape[live.ndim :])


@dataclass
class Findings:
    """What the loops of one run have found out about a plan."""

    refusals: dict[str, str] = field(default_factory=dict)  # why a site's method cannot apply
    # For each chain: its sites, and the shape of its last state if it can offer one to later sites.
    chains: dict[str, tuple[list[str], Shape | None]] = field(default_factory=dict)
    sizes: dict[str, "Size"] = field(default_factory=dict)  # of the chain of each site


class Size(NamedTuple):
    """The dimensions of a chain."""

    state: int  # of one member
    shocks: int  # of one member in one step
    members: int


class Accelerator(StepHandler):
    """Makes latent inputs of the sites of planned chains, and gives packed sites their values.

    Attributes:
        coordinates: The given coordinates of each whitened or packed site, in the site's
            unconstrained shape, with zeros at dead entries. Those in the eigenbasis are replaced by
            unconstrained values when their site is reached.
        sparse: Each array of `coordinates` in terms of its live entries alone, by the array's `id`.
        last: The coordinates of each last state in `plan.last_shapes`.
        starting: The packed sites whose initial values an init strategy chooses from the original
            site, rather than from its coordinates.
        informed: The marginalised sites for which a draw from the prior would be a mistake, because
            the caller expects them to be conditioned on data.
    """

    def __init__(self, plan: Acceleration, findings: Findings, given: Mapping[str, Array]) -> None:
        """`given` holds the coordinates of the live entries."""
        super().__init__()
        self.plan, self.findings = plan, findings
        self.coordinates: dict[str, Array] = {}
        self.sparse: dict[int, Sparse] = {}
        self.last: dict[str, Array] = {}
        self.starting: set[str] = set()
        self.informed: set[str] = set()
        self._whitens = bool(plan.anchors) or plan.damping is not None
        self.transport = Transport(plan.eigenbasis, given)
        self._unmapped = given.keys() & plan.eigenbasis.paths
        self._laid_out: list[Array] = []  # kept, so that no `id` in `sparse` is used again
        for name, values in given.items():
            self._lay_out(name, values)

    def _lay_out(self, name: str, values: Array) -> None:
        """Scatter the live entries into the site's unconstrained shape."""
        shape, live = self.plan.unconstrained_shapes[name], self.plan.live[name]
        whole = values = values.reshape(coordinates_shape(self.plan, name))
        if not live.all():
            whole = jnp.zeros((live.size, *shape[live.ndim :]), values.dtype)
            whole = whole.at[np.flatnonzero(live)].set(
                values, unique_indices=True, indices_are_sorted=True
            )
        live = np.broadcast_to(extend_to(live, len(shape)), shape)
        self.coordinates[name] = whole = whole.reshape(shape)
        places = np.where(live, live.cumsum().reshape(shape) - 1, -1)
        self.sparse[id(whole)] = Sparse(values, places)
        self._laid_out.append(whole)

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        """Apply a site's planned method, or record in `findings` why it does not apply."""
        name = msg.get("name")
        if msg["type"] == "deterministic" and name in self.plan.valueless:
            msg["stop"] = True
        if msg["type"] != "sample":
            return
        if not FRAMES:
            self._outside_frames(msg)
            return
        notes, method = notes_of(msg), self.plan.methods.get(msg["name"])
        notes.unmasked_fn = msg["fn"] if self._whitens else None
        if method is None or msg["value"] is not None or (method == "marginalize" and not loops):
            return
        label = notes.label = msg["name"]
        plan, shape = self.plan, planned_shape(msg)
        whole = (*(loop.context.length for loop in loops), *shape)
        if label in FRAMES[0].context.assumptions.not_accelerated:
            return
        if method != "marginalize" and whole != plan.shapes[label]:
            self.findings.refusals[label] = f"its shape is {whole}, not {plan.shapes[label]}"
            return
        if msg["scale"] is not None:
            self.findings.refusals[label] = "it is scaled or subsampled"
            if method == "marginalize":
                self.informed.add(label)
            self._require_no_coordinates(label)
            return
        if label in plan.non_centred and (has_mask(msg["fn"]) or not location_scale(msg["fn"])):
            self.findings.refusals[label] = "it is masked, or not location-scale"
            self._require_no_coordinates(label)
            return
        method = "pack" if label in plan.eigenbasis.paths or label in plan.non_centred else method
        notes.method, notes.unmasked_fn = method, msg["fn"]
        if method != "marginalize" and (label not in self.coordinates or label in self.starting):
            notes.method = "pack"  # the model is being simulated, so the site is drawn as written
            return
        # Mark it as observed, so that outer handlers do not treat it as a latent site.
        msg["is_observed"] = True
        if method == "pack":
            self._unpack(msg, loops, shape)
        else:
            like = jax.ShapeDtypeStruct(shape, jnp.result_type(float))
            msg["value"] = loops[-1].latent_input(label, like)

    def _outside_frames(self, msg: Message) -> None:
        """Handle a site outside all loops, which may be a parameter of the eigenbasis or planned.

        A planned site is sent to the outer handlers from a frame of its own, so that they treat it
        as they do a planned site in a loop.
        """
        name = msg["name"]
        if self.transport.follows(name):
            msg[_PARAMETER] = name
        if name not in self.plan.methods or msg["value"] is not None:
            return

        def body(frame: Frame) -> tuple[Array, list[Site]]:
            sent = apply_stack({**msg, "kwargs": {**msg["kwargs"]}})
            return sent["value"], Closing(frame).sites()

        with using_stack(STACK[: STACK.index(self) + 1]):
            context = Context("sf.accelerate", "branch")
            staged = stage_body(context, body)
            value = conclude(context, lambda: Outcome(*staged.program.run({}, staged.result), []))
        msg["value"], msg["stop"] = value, True

    def _unpack(self, msg: Message, loops: list[Frame], shape: Shape) -> None:
        """Compute a site's value from this step's coordinates, and score those in its place."""
        fn, name = msg["fn"], msg["name"]
        if name in self._unmapped:
            self._unmapped.remove(name)
            with FRAMES[0].context.outside():
                self.transport.reach(name)
                self._lay_out(name, self.transport.values[name])
        transform, form = biject_to(fn.support), location_scale(fn)
        unconstrained_shape = transform.inverse_shape(shape)
        row = given.step_value(self.coordinates[name], unconstrained_shape, loops, name).value

        def by_entry(terms: Array) -> Array:
            return jnp.sum(terms, range(len(shape) - fn.event_dim, jnp.ndim(terms)))

        if form and name in self.plan.non_centred:
            msg["value"], terms = form.from_shocks(jnp.asarray(row))
            msg["fn"] = _Replaced(fn, by_entry(terms))
        else:
            msg["value"] = value = transform(row)
            log_det = by_entry(transform.log_abs_det_jacobian(row, value))
            msg["fn"] = _Unconstrained(fn, log_det)
            if form and name in self.plan.as_normal:
                msg["fn"] = _Replaced(fn, by_entry(form.as_normal().log_prob(value)) + log_det)
        notes_of(msg).unmasked_fn = msg["fn"]
        clear_sample_shape(msg)

    def postprocess_message(self, msg: Message) -> None:
        """Raise if a site ran without its planned method, and the result would be misleading."""
        if _PARAMETER in msg:
            self.transport.note(msg[_PARAMETER], msg["value"], msg["fn"].support)
        notes = msg.get(NOTES)
        if notes is None or notes.method or (notes.is_supplied and not notes.is_start):
            return
        self._require_no_coordinates(notes.label)
        if notes.label in self.informed and not notes.is_supplied:
            raise ValueError(
                f"site '{notes.label}' is integrated out, so a fit holds no draws of it, and here "
                f"it would be drawn from its prior as if there were no data: "
                f"{self.findings.refusals.get(notes.label)}. To forecast or replicate, use "
                "sf.Posterior; to simulate, use the model as it was written."
            )

    def _require_no_coordinates(self, name: str) -> None:
        """Raise if coordinates were given for a site that cannot use them in this run."""
        if name in self.coordinates and current_mode().goal.source is None:
            reason = self.findings.refusals.get(name, "a handler has changed it")
            raise ValueError(
                f"site '{name}' cannot be recovered from its coordinates, which belong to "
                f"the data that sf.accelerate saw: here {reason}. To forecast or replicate, use "
                "sf.Posterior; to fit other data, call sf.accelerate on them."
            )

    def refuse(self, context: Context, reasons: Mapping[str, str]) -> NoReturn:
        """Record why these sites cannot be accelerated, and trace again without their methods."""
        self.findings.refusals.update(reasons)
        context.outermost.assumptions.not_accelerated.update(reasons)
        raise Retrace

    def at_this_step(self, context: Context, array: Tensor, shape: Shape, name: str) -> Array:
        """Index `array` by the current step of each enclosing loop, which leaves `shape`."""
        loops = context.loops_under(self)
        whole = (*(loop.context.length for loop in loops), *shape)
        if np.shape(array) != whole:
            raise ValueError(
                f"the state of '{name}' has shape {whole}, but had shape {np.shape(array)} on the "
                "data that sf.accelerate saw. Call sf.accelerate on these data."
            )
        return jnp.asarray(given.step_value(array, shape, loops, name).value)


class _Unconstrained(Wrapper):
    """The density of a value's unconstrained coordinates."""

    pytree_data_fields = ("base_dist", "log_det")

    def __init__(self, base_dist: Distribution, log_det: Array) -> None:
        self.base_dist, self.log_det = base_dist, log_det
        batch_shape = jnp.broadcast_shapes(base_dist.batch_shape, log_det.shape)
        super().__init__(batch_shape, base_dist.event_shape)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return self.base_dist.log_prob(value) + self.log_det

    def sample(self, key: Key, sample_shape: tuple = ()) -> Array:
        return self.base_dist.expand(self.batch_shape).sample(key, sample_shape)


class _Replaced(_Unconstrained):
    """A density that has been computed already, and is held in `log_det`."""

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return jnp.broadcast_to(self.log_det, self.batch_shape)
