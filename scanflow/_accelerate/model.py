"""The accelerated model: the user's, with coordinates in the place of some of its sites."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to, constraints

from scanflow._accelerate.arguments import (
    Arguments,
    Data,
    are_same,
    data_in,
    first_difference,
    state_of,
)
from scanflow._compat import jax_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._ir.compiled import compiled
from scanflow._ir.trees import Template, extend_to
from scanflow._marginal.accelerator import (
    Acceleration,
    Accelerator,
    AsWritten,
    Sparse,
    WithoutCoordinates,
)
from scanflow._marginal.chain import quoted
from scanflow._mode import Decoder, innermost
from scanflow._sites.layers import is_masked_off
from scanflow._sites.publish import details_of
from scanflow._tracing.frame import current_mode, no_value, real_handlers
from scanflow._tracing.study import Marker, Study
from scanflow._types import Array, Key, Shape

SUFFIXES = {"whiten": "_white", "pack": "_packed"}
LAST = "_last"


class Coordinates(Distribution):
    """Its density is that of the site that it stands for, which is known once the model has run.

    NumPyro asks for densities only then. Until then, and if that site is not computed from these
    coordinates, they are standard normal.
    """

    support = constraints.real
    reparametrized_params = ["density"]
    pytree_data_fields = ("density", "drawn")

    def __init__(self, shape: Shape) -> None:
        self.density: Array | None = None
        self.drawn: Array | None = None
        self.support = constraints.independent(constraints.real, len(shape))
        super().__init__((), shape)

    def sample(self, key: Key, sample_shape: tuple = ()) -> Array:
        self.drawn = jax.random.normal(key, self.shape(sample_shape))
        return self.drawn

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        if self.density is not None:
            return self.density
        return dist.Normal().log_prob(value).sum(range(-self.event_dim, 0))


def coordinates_shape(plan: Acceleration, name: str) -> Shape:
    shape, live = plan.unconstrained_shapes[name], plan.live[name]
    return shape if live.all() else (int(live.sum()), *shape[live.ndim :])


def _laid_out(plan: Acceleration, name: str, coordinates: Array) -> Array:
    shape, live = plan.unconstrained_shapes[name], plan.live[name]
    if coordinates.shape != coordinates_shape(plan, name):
        raise ValueError(
            f"site '{name}' has coordinates of shape {coordinates_shape(plan, name)}, but was "
            f"given some of shape {coordinates.shape}. Pass one draw of the fit to these data."
        )
    if live.all():
        return coordinates
    entries = jnp.zeros((live.size, *shape[live.ndim :]), coordinates.dtype)
    entries = entries.at[np.flatnonzero(live)].set(
        coordinates, unique_indices=True, indices_are_sorted=True
    )
    return entries.reshape(shape)


def _places(plan: Acceleration, name: str) -> np.ndarray:
    shape = plan.unconstrained_shapes[name]
    live = np.broadcast_to(extend_to(plan.live[name], len(shape)), shape)
    return np.where(live, live.cumsum().reshape(shape) - 1, -1)


def run(
    model: Callable[[], object],
    plan: Acceleration,
    prepare: Callable[[Accelerator], None] = lambda _: None,
) -> object:
    start = current_mode().init_strategy
    laws, messages, given, sparse = {}, {}, {}, {}
    for name, method in plan.methods.items():
        if method in SUFFIXES:
            laws[name] = Coordinates(coordinates_shape(plan, name))
            messages[name] = _sample(name + SUFFIXES[method], laws[name])
            if (value := messages[name]["value"]) is not laws[name].drawn:
                given[name] = _laid_out(plan, name, jnp.asarray(value))
                sparse[id(given[name])] = Sparse(jnp.asarray(value), _places(plan, name))

    last: dict[str, Array] = {}
    accelerator = Accelerator(plan, given, last)
    accelerator.sparse = sparse
    for name, shape in plan.last_shapes.items():
        last[name], is_given = _last_state(name, shape)
        accelerator.informed.update([name] * is_given)
    unset = [name for name in given if start and messages[name]["name"] not in start.values]
    if start is not None and not start.is_uniform:
        accelerator.starting = {name for name in unset if plan.methods[name] == "pack"}
    prepare(accelerator)
    with accelerator, _Coordinated() as sites:
        result = model()

    for name, site in sites.items():
        if name in given:
            laws[name].density = _density(plan, name, site)
        if name in accelerator.starting:
            _start_at(site, plan.live[name], messages[name]["name"])
        elif start is not None and name in unset and site["name"] in start.values:
            raise ValueError(
                f"site '{site['name']}' is whitened, so inference starts from its coordinates "
                f"'{messages[name]['name']}', which are 0 near the posterior's mode. Give those to "
                "init_to_value, or leave the site out."
            )
    return result


def _sample(name: str, law: Coordinates) -> Message:
    """The site as the handlers leave it, which may be under another name."""
    with handlers.trace() as trace:
        value = numpyro.sample(name, law)
    return {**next(reversed(trace.values())), "value": value}


def _last_state(name: str, shape: Shape) -> tuple[Array, bool]:
    """The coordinates of a chain's last state, and whether they were given rather than drawn."""
    site = _sample(name + LAST, law := Coordinates(shape))
    is_given = site["value"] is not law.drawn
    if is_given and is_masked_off(site["fn"]):
        raise ValueError(
            f"site '{name}{LAST}' holds the last state of '{name}' relative to the data, which "
            "Predictive and `mask` hide. To forecast or replicate, use sf.Posterior."
        )
    return site["value"], is_given


def _start_at(site: Message, live: np.ndarray, name: str) -> None:
    """Give the coordinates `name`, in the traces that hold them, the value of their packed site."""
    entries = biject_to(details_of(site).support).inv(site["value"])
    for handler in real_handlers():
        if isinstance(handler, handlers.trace) and name in handler.trace:
            handler.trace[name]["value"] = entries if live.all() else entries[live]


def absent(chain: str, is_last: bool) -> str:
    """The name of results that have no value, since that chain is integrated out."""
    return f"the {'final carry' if is_last else 'outputs'} of the loop of '{chain}'"


class Trial(NamedTuple):
    """A run under a plan, and what its loops have told the `Accelerator`."""

    study: Study
    refusals: dict[str, str]
    chains: dict[str, tuple[list[str], Shape]]


def study_plan(
    model: Callable[[], object], plan: Acceleration, damping: float | None = None
) -> Trial:
    """Trace the model under a plan, with each `absent` result marked."""
    refusals: dict[str, str] = {}
    chains: dict[str, tuple[list[str], Shape]] = {}

    def marked(marker: Marker) -> object:
        def prepare(accelerator: Accelerator) -> None:
            accelerator.marker, accelerator.damping = lambda *what: marker(absent(*what)), damping
            accelerator.refusals, accelerator.chains = refusals, chains

        return run(model, plan, prepare)

    return Trial(Study(marked), refusals, chains)


class _Coordinated(handlers.trace):
    """Collects the sites that have coordinates, by the names under which they were planned."""

    def postprocess_message(self, msg: Message) -> None:
        if details_of(msg).method in SUFFIXES:
            self.trace[details_of(msg).label] = msg


def _density(plan: Acceleration, name: str, site: Message) -> Array:
    details, planned = details_of(site), plan.live[name]
    log_prob = jnp.asarray(details.log_prob)
    live = True if details.live is None else details.live
    if jax_internals.is_tracer(live):
        # Compiled code cannot raise, and NumPyro refuses to start from a NaN.
        return compiled(lambda: jnp.where(jnp.all(live == planned), log_prob.sum(), jnp.nan))
    if (np.asarray(live) != planned).any():
        raise ValueError(
            f"site '{name}' has one coordinate for each entry that was live on the data that "
            "sf.accelerate saw, but other entries are live on these. Call sf.accelerate on them."
        )
    return log_prob.sum()


def with_valueless(plan: Acceleration, study: Study, lost: set[str]) -> Acceleration:
    """`plan`, knowing the sites and the results that read what is `lost` in a study of it."""
    results = frozenset(i for i, read in study.results_read().items() if read & lost)
    return replace(plan, valueless=study.deterministics_reading(lost), valueless_results=results)


class Accelerated:
    """A model with the signature and the posterior of `model`."""

    def __init__(
        self, model: Callable, plan: Acceleration, verdicts: Mapping[str, str], arguments: Arguments
    ) -> None:
        functools.update_wrapper(self, model, updated=())
        self.model, self.plan, self.verdicts = model, plan, verdicts
        self._proved_on: list[object] | None = state_of(model, arguments)
        self._data: Data = data_in(model, arguments) if plan.last_shapes else {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_proved_on": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_data"], list):  # format 2, which has no names and reads no text
            self._data = {"": [part for part in state["_data"] if part[1]]}

    def _marginal_plan(self) -> Acceleration:
        rest = {name: x for name, x in self.plan.methods.items() if x not in SUFFIXES}
        return replace(self.plan, methods=rest)

    def _prove(self, model: Callable[[], object], arguments: Arguments) -> None:
        """On other arguments, other sites may read the results that have no value."""
        plan = replace(self._marginal_plan(), valueless=frozenset())
        if not plan.methods or are_same(new := state_of(self.model, arguments), self._proved_on):
            return
        study = study_plan(model, plan).study
        for name, read in study.densities_read().items():
            if read & study.marks:
                raise ValueError(
                    f"site '{name}' reads {min(read & study.marks)}, which no site did on the "
                    "arguments that sf.accelerate saw, so it is integrated out. Call sf.accelerate "
                    "on these arguments."
                )
        self.plan, self._proved_on = with_valueless(self.plan, study, study.marks), new

    def _require_same_data(self, arguments: Arguments) -> None:
        """The coordinates of a last state are relative to its filter, and so to the data."""

        def check(arrays: list) -> None:
            if first_difference(data_in(self.model, template.fill(arrays)), self._data):
                name = next(iter(self.plan.last_shapes))
                raise ValueError(
                    f"a site reads the last state of '{name}', so the draws hold that state, as "
                    f"'{name}{LAST}', and belong to the data that sf.accelerate saw. These differ. "
                    "Accelerate and fit the model on them, or give them to `Posterior.forecast`."
                )

        template, arrays = Template.split(arguments)
        check(arrays)
        if any(map(jax_internals.is_tracer, arrays)):  # whose values are known only at run time
            jax.debug.callback(check, arrays)

    def _without_absent_values(self, result: object) -> object:
        """What the model returns, with a `NoValue` for each array that is a mere placeholder."""
        if not self.plan.valueless_results:
            return result
        names = quoted([name for name, x in self.plan.methods.items() if x == "marginalize"])
        leaves, structure = jax.tree.flatten(result)
        for i in self.plan.valueless_results:
            if isinstance(leaves[i], jax.Array):
                leaves[i] = no_value("what the accelerated model returns", names, leaves[i])
        return jax.tree.unflatten(structure, leaves)

    def __call__(self, *args: object, **kwargs: object) -> object:
        stack, model = real_handlers(), functools.partial(self.model, *args, **kwargs)
        watcher, is_plain = innermost(AsWritten, stack), innermost(WithoutCoordinates, stack)
        methods = (self._marginal_plan() if is_plain else self.plan).methods
        if watcher is not None:
            watcher.was_asked, watcher.verdicts = True, self.verdicts
            watcher.has_hidden_sites |= bool(methods)
        if (watcher is not None and not watcher.only_watches) or not methods or not stack:
            return model()
        self._prove(model, (args, kwargs))
        if self.plan.last_shapes and innermost(Decoder, stack) is not None:
            self._require_same_data((args, kwargs))
        return self._without_absent_values(run(model, replace(self.plan, methods=methods)))
