"""The accelerated model: the user's, with coordinates in the place of some of its sites."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution, constraints

from scanflow._accelerate.arguments import Arguments, are_same, data_in, differ, identities
from scanflow._accelerate.study import Marker, Study
from scanflow._compat import jax_internals, numpyro_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._ir.compiled import compiled
from scanflow._ir.trees import extend_to
from scanflow._marginal.accelerator import Acceleration, Accelerator, AsWritten, Sparse
from scanflow._mode import Decoder, innermost
from scanflow._sites.publish import details_of
from scanflow._tracing.frame import real_handlers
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
    laws, given, sparse = {}, {}, {}
    for name, method in plan.methods.items():
        if method in SUFFIXES:
            laws[name] = Coordinates(coordinates_shape(plan, name))
            value = numpyro.sample(name + SUFFIXES[method], laws[name])
            if value is not laws[name].drawn:
                given[name] = _laid_out(plan, name, jnp.asarray(value))
                sparse[id(given[name])] = Sparse(jnp.asarray(value), _places(plan, name))
    last = {
        name: numpyro.sample(name + LAST, dist.Normal().expand(shape).to_event())
        for name, shape in plan.last_shapes.items()
    }
    accelerator = Accelerator(plan, given, last)
    accelerator.sparse = sparse
    prepare(accelerator)
    with accelerator, _Coordinated() as sites:
        result = model()
    for name, site in sites.items():
        if name in given:
            laws[name].density = _density(plan, name, site)
    return result


def absent(chain: str, is_last: bool) -> str:
    """The name of results that have no value, since that chain is integrated out."""
    return f"the {'final carry' if is_last else 'outputs'} of the loop of '{chain}'"


def study_plan(
    model: Callable[[], object], plan: Acceleration, damping: float | None = None
) -> tuple[Study, Accelerator]:
    """Trace the model under a plan, with each `absent` result marked."""
    found: list[Accelerator] = []

    def marked(marker: Marker) -> None:
        def prepare(accelerator: Accelerator) -> None:
            accelerator.marker, accelerator.damping = lambda *what: marker(absent(*what)), damping
            found.append(accelerator)

        run(model, plan, prepare)

    return Study(marked), found[0]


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


class Accelerated:
    """A model with the signature and the posterior of `model`."""

    def __init__(
        self, model: Callable, plan: Acceleration, verdicts: Mapping[str, str], arguments: Arguments
    ) -> None:
        functools.update_wrapper(self, model, updated=())
        self.model, self.plan, self.verdicts = model, plan, verdicts
        self._proved_on: list[object] | None = identities(arguments)
        self._data = data_in(model, arguments) if plan.last_shapes else []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_proved_on": None}

    def given(self, names: Collection[str]) -> Callable:
        """The model for draws that hold these sites, which then need no coordinates."""
        methods = self.plan.methods.items()
        if any(name not in names for name, method in methods if method in SUFFIXES):
            return self
        reduced = copy.copy(self)
        reduced.plan, reduced._proved_on = self._marginal_plan(), self._proved_on
        return reduced if reduced.plan.methods else self.model

    def _marginal_plan(self) -> Acceleration:
        rest = {name: x for name, x in self.plan.methods.items() if x not in SUFFIXES}
        return replace(self.plan, methods=rest)

    def _prove(self, model: Callable[[], object], arguments: Arguments) -> None:
        """On other arguments, other sites may read the results that have no value."""
        plan = replace(self._marginal_plan(), valueless=frozenset())
        if not plan.methods or are_same(new := identities(arguments), self._proved_on):
            return
        study, _ = study_plan(model, plan)
        for name, read in study.densities_read().items():
            if read & study.marks:
                raise ValueError(
                    f"site '{name}' reads {min(read & study.marks)}, which no site did on the "
                    "arguments that sf.accelerate saw, so it is integrated out. Call sf.accelerate "
                    "on these arguments."
                )
        valueless = study.deterministics_reading(study.marks)
        self.plan, self._proved_on = replace(self.plan, valueless=valueless), new

    def _require_same_data(self, arguments: Arguments) -> None:
        """The coordinates of a last state are relative to its filter, and so to the data."""
        if differ(data_in(self.model, arguments), self._data):
            name = next(iter(self.plan.last_shapes))
            raise ValueError(
                f"a site reads the last state of '{name}', so the draws hold that state, as "
                f"'{name}{LAST}', and belong to the data that sf.accelerate saw. These differ. "
                "Accelerate and fit the model on them, or give them to `Posterior.forecast`."
            )

    def __call__(self, *args: object, **kwargs: object) -> object:
        watcher = innermost(AsWritten, real_handlers())
        if watcher is not None:
            watcher.was_asked, watcher.verdicts = True, self.verdicts
        model = functools.partial(self.model, *args, **kwargs)
        is_as_written = watcher is not None and not watcher.only_watches
        if is_as_written or not self.plan.methods or not numpyro_internals.STACK:
            return model()
        self._prove(model, (args, kwargs))
        if self.plan.last_shapes and innermost(Decoder, real_handlers()) is not None:
            self._require_same_data((args, kwargs))
        return run(model, self.plan)
