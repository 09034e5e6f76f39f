"""The model that `accelerate` returns, which runs the user's model under a plan.

A whitened or packed site `x` is no longer sampled itself. Its *coordinates* are sampled first, as
the site `x_white` or `x_packed`, and its loop computes `x` from them. The density that the loop
finds for `x`, Jacobian included, is then assigned to the coordinates.

A marginalised site has no coordinates. But if later sites read the last state of its chain, that
state is sampled through the site `x_last`.
"""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.primitives import Messenger

from scanflow._accelerate.arguments import (
    Arguments,
    Data,
    are_same,
    data_in,
    first_difference,
    state_of,
)
from scanflow._chains.accelerator import Acceleration, Accelerator, Findings, coordinates_shape
from scanflow._chains.chain import quoted
from scanflow._chains.eigenbasis import NO_BASIS
from scanflow._chains.planned import absent_source
from scanflow._chains.weights import WEIGHT, Weighted
from scanflow._compat import jax_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import Goal, Run, innermost
from scanflow._ir.trees import Template
from scanflow._sites.layers import is_masked_off
from scanflow._sites.publish import record_of
from scanflow._sites.record import Site
from scanflow._trace.flags import Flag, emit
from scanflow._trace.frame import current_mode, placeholder, real_handlers
from scanflow._trace.model_info import Model, ModelInfo, reading
from scanflow._types import Array, Key, Shape

SUFFIXES = {"whiten": "_white", "pack": "_packed"}
LAST = "_last"


class Coordinates(Distribution):
    """The distribution of a site's coordinates, whose log density is filled in afterwards.

    `run` sets `density` once the model has run, which is before NumPyro asks for any density. Until
    then, or if the site is not computed from these coordinates, they are standard normal. `drawn`
    holds the last draw, so that `run` can tell it from a value that a handler gave.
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

    @property
    def as_standard_normal(self) -> Distribution:
        """What the particle filter draws a last state's coordinates from."""
        return dist.Normal().expand(self.event_shape).to_event()

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        if self.density is not None:
            return self.density
        return dist.Normal().log_prob(value).sum(range(-self.event_dim, 0))


def run(
    model: Model,
    plan: Acceleration,
    findings: Findings | None = None,
    live: Callable[[], Mapping[str, np.ndarray]] = dict,
) -> object:
    """Run the user's model under a plan, after sampling the coordinates as sites of their own.

    `live()` gives the masks that concrete data decide, in case the sites' own are traced.
    """
    start = current_mode().init_strategy
    given, distributions, names = {}, {}, {}
    for name, method in plan.methods.items():
        if method in SUFFIXES:
            distributions[name] = fn = Coordinates(coordinates_shape(plan, name))
            site = _sample(name + SUFFIXES[method], fn)
            names[name] = site["name"]
            if site["value"] is fn.drawn:
                continue
            if method == "whiten" and (site["scale"] is not None or site["fn"].batch_shape):
                raise ValueError(
                    f"site '{name}' is whitened, and here it is scaled or masked, which would "
                    "change its Jacobian too. Apply the handler to the model, and accelerate that."
                )
            given[name] = jnp.asarray(site["value"])
            if given[name].shape != fn.shape():
                raise ValueError(
                    f"site '{name}' has coordinates of shape {fn.shape()}, but was given some of "
                    f"shape {given[name].shape}. Pass one draw of the fit to these data."
                )
    accelerator = Accelerator(plan, findings or Findings(), given)
    for name, shape in plan.last_shapes.items():
        accelerator.last[name], is_given = _last_state(name, shape)
        if is_given:
            accelerator.informed.add(name)
    unset = [name for name in given if start and names[name] not in start.values]
    if start is not None and not start.is_uniform:
        accelerator.starting = {name for name in unset if plan.methods[name] == "pack"}
    with _Coordinated() as sites, accelerator, Weighted(plan.weighted):
        result = model()
    for name, site in sites.items():
        if name in given:
            log_det = accelerator.transport.log_dets.get(name, 0)
            distributions[name].density = _density(plan, name, record_of(site), live) + log_det
        if name in accelerator.starting:
            _start_at(site, plan.live[name], names[name])
        elif start is not None and name in unset and site["name"] in start.values:
            raise ValueError(
                f"site '{site['name']}' is whitened, so inference starts from its coordinates "
                f"'{names[name]}', which are 0 near the posterior's mode. Give those to "
                "init_to_value, or leave the site out."
            )
    return result


def _sample(name: str, fn: Coordinates) -> Message:
    """Sample a site, and return its message. A handler such as `scope` may have renamed it."""
    with handlers.trace() as trace:
        value = numpyro.sample(name, fn)
    return {**next(reversed(trace.values())), "value": value}


def _last_state(name: str, shape: Shape) -> tuple[Array, bool]:
    """The coordinates of a chain's last state, and whether they were given rather than drawn."""
    site = _sample(name + LAST, fn := Coordinates(shape))
    is_given = site["value"] is not fn.drawn
    if is_given and is_masked_off(site["fn"]):
        raise ValueError(
            f"site '{name}{LAST}' holds the last state of '{name}' relative to the data, which "
            "Predictive and `mask` hide. To forecast or replicate, use sf.Posterior."
        )
    return site["value"], is_given


def _start_at(site: Message, live: np.ndarray, name: str) -> None:
    """Overwrite the coordinates `name`, in the enclosing traces, with the packed site's value.

    An init strategy thus chooses a value for the site as written, and the coordinates follow it.
    """
    entries = biject_to(record_of(site).support).inv(site["value"])
    for handler in real_handlers():
        if isinstance(handler, handlers.trace) and name in handler.trace:
            handler.trace[name]["value"] = entries if live.all() else entries[live]


def try_plan(model: Model, plan: Acceleration) -> tuple[ModelInfo, Findings]:
    """Trace the model symbolically under `plan`, and return its sites and its loops' findings."""
    findings = Findings()
    return ModelInfo(partial(run, model, plan, findings)), findings


class _Coordinated(handlers.trace):
    """Collects the sites that have coordinates, by the names under which they were planned."""

    def postprocess_message(self, msg: Message) -> None:
        if record_of(msg).spec.method in SUFFIXES:
            self.trace[record_of(msg).spec.label] = msg


def _density(plan: Acceleration, name: str, site: Site, known_live: Callable[[], Mapping]) -> Array:
    """The total log density of a site's coordinates.

    They are valid only if the live entries are those of the plan. If others are live, this raises,
    or returns NaN when that is known only at run time.
    """
    total = site.log_prob.sum() if site.live_total is None else site.live_total
    live, planned = True if site.live is None else site.live, plan.live[name]
    known = known_live().get(name) if jax_internals.is_tracer(live) else np.asarray(live)
    if known is not None and (known != planned).any():
        raise ValueError(_other_entries_are_live(name))
    if not jax_internals.is_tracer(live):
        return total
    has_changed = jnp.any(live != planned)
    if current_mode().run is not None:
        emit(Flag(_other_entries_are_live(name)), has_changed)
    # NumPyro's tools take no flags, but refuse to start from a NaN.
    return jnp.where(has_changed, jnp.nan, total)


def _other_entries_are_live(name: str) -> str:
    return (
        f"site '{name}' has one coordinate for each entry that was live on the data that "
        "sf.accelerate saw, but other entries are live on these. Call sf.accelerate on them."
    )


def with_valueless(plan: Acceleration, info: ModelInfo, absent: set[str]) -> Acceleration:
    """Record in `plan` which deterministic sites and returned leaves read an `absent` source.

    Such a source is an output or a final carry that has no value, as its chain is integrated out.
    """
    sites, results = info.deterministics_read(), info.results_read()
    return replace(
        plan, valueless=reading(sites, absent), valueless_results=reading(results, absent)
    )


class _AsWritten(Messenger):
    """Turns off every accelerated model inside it."""


def as_written(model: Callable, /, *args: object, **kwargs: object) -> object:
    """Run a model without acceleration, even if it only wraps an accelerated one."""
    with _AsWritten():
        return model(*args, **kwargs)


class Accelerated:
    """A model with the signature and the posterior of `model`.

    Attributes:
        filtered: If a chain could be integrated out but is faster to sample, the model that does
            integrate it out. That one answers every question after the fit.
    """

    filtered: "Accelerated | None" = None

    def __init__(
        self, model: Callable, plan: Acceleration, verdicts: Mapping[str, str], data: Data
    ) -> None:
        """`data` holds the arguments' checksums, needed only if a last state is sampled."""
        functools.update_wrapper(self, model, updated=())
        self.model, self.plan, self.verdicts, self.data = model, plan, verdicts, data
        # The arguments on which the plan was last proved, and on which live entries were found.
        self.proved_on: list[object] | None = None
        self.live_on: list[object] | None = None
        self._live: Mapping[str, np.ndarray] = {}

    def _marginal_plan(self) -> Acceleration:
        """The plan without its whitened and packed sites."""
        rest = {name: x for name, x in self.plan.methods.items() if x not in SUFFIXES}
        return replace(self.plan, methods=rest, eigenbasis=NO_BASIS)

    def given(self, drawn: Container[str]) -> "Accelerated":
        """The model that integrates out only the sites that have no draws."""
        plan = (self.filtered or self)._marginal_plan()
        plan = replace(
            plan,
            methods={name: x for name, x in plan.methods.items() if name not in drawn},
            weighted=frozenset(name for name in plan.weighted if name + WEIGHT in drawn),
            last_shapes={name: x for name, x in plan.last_shapes.items() if name not in drawn},
        )
        return Accelerated(self.model, plan, self.verdicts, self.data)

    def _prove(self, model: Model, arguments: Arguments) -> None:
        """Check the plan again if the arguments have changed since it was last checked.

        On new arguments, other sites may read a value that is integrated out, and other entries may
        be live.
        """
        plan = replace(self._marginal_plan(), valueless=frozenset())
        if not plan.methods or are_same(new := state_of(self.model, arguments), self.proved_on):
            return
        info, findings = try_plan(model, plan)
        absent = {absent_source(x, is_last) for x in findings.chains for is_last in (False, True)}
        for name, read in info.densities_read.items():
            if read & absent:
                raise ValueError(
                    f"site '{name}' reads {min(read & absent)}, which no site did on the "
                    "arguments that sf.accelerate saw, so it is integrated out. Call sf.accelerate "
                    "on these arguments."
                )

        self.plan, self.proved_on = with_valueless(self.plan, info, absent), new

    def _live_entries(self, model: Model, arguments: Arguments) -> Mapping[str, np.ndarray]:
        """The masks of the sites with coordinates, on other arguments than `accelerate` saw."""
        if not are_same(new := state_of(self.model, arguments), self.live_on):
            info = ModelInfo(model)
            self._live, self.live_on = info.live_entries(info.latents.keys() & self.plan.live), new
        return self._live

    def _require_same_data(self, arguments: Arguments) -> None:
        """Raise unless the data are those that `accelerate` saw.

        The coordinates of a last state are relative to its filtering distribution, so they stand
        for another state on other data.
        """

        def check(arrays: list) -> None:
            if first_difference(data_in(self.model, template.fill(arrays)), self.data):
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
        """Put a `Placeholder` in place of each returned array that reads a marginalised site."""
        if not self.plan.valueless_results:
            return result
        names = quoted([name for name, x in self.plan.methods.items() if x == "marginalize"])
        leaves, structure = jax.tree.flatten(result)
        for i in self.plan.valueless_results:
            if isinstance(leaves[i], jax.Array):
                leaves[i] = placeholder("what the accelerated model returns", names, leaves[i])
        return jax.tree.unflatten(structure, leaves)

    def __call__(self, *args: object, **kwargs: object) -> object:
        model = partial(self.model, *args, **kwargs)
        stated = innermost(Run, stack := real_handlers())
        if innermost(_AsWritten, stack):
            return model()
        goal = stated.goal if stated else Goal()
        if self.filtered and goal.acceleration == "marginalize":
            return self.filtered(*args, **kwargs)
        current = (lambda: self.plan) if goal.acceleration == "all" else self._marginal_plan
        methods = current().methods
        if stated is not None:
            stated.verdicts = self.verdicts
            stated.accelerated_models += 1
            stated.has_marginalised_sites |= "marginalize" in methods.values()
        if goal.acceleration == "none" or not methods or not stack:
            return model()
        self._prove(model, (args, kwargs))
        if self.plan.last_shapes and goal.query is not None:
            self._require_same_data((args, kwargs))
        live = cache(partial(self._live_entries, model, (args, kwargs)))
        result = run(model, current(), live=live)
        return self._without_absent_values(result)
