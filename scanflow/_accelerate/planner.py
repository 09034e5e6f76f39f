"""`accelerate`: choosing, for each series and each member's effect, what NUTS will find easiest.

The planner is greedy. It tries three methods in turn, each on the sites that have none yet:

1. "marginalize" integrates out a linear-Gaussian chain, unless its state is too large to gain.
2. "whiten" gives location-scale sites coordinates in which their posterior is nearly standard
   normal. Series with a small state get a recursion. For anything else the planner compares an
   eigenbasis, standard shocks and the sites as written.
3. "pack" keeps the site's usual unconstrained coordinates, but only at its live entries.

For each method, cheap checks on the `ModelInfo` rule some sites out. The model is then traced with
the method applied to the rest, and each loop either proves that it applies or refuses.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import get_args

import numpy as np
from threadpoolctl import threadpool_limits

from scanflow._accelerate import anchor
from scanflow._accelerate.accelerated import Accelerated, try_plan, with_valueless
from scanflow._accelerate.arguments import Arguments, data_in, state_of
from scanflow._accelerate.laplace.costs import costs, informed_directions
from scanflow._accelerate.laplace.energy import Energy
from scanflow._accelerate.laplace.expansion import Expansion
from scanflow._accelerate.laplace.search import find_anchor
from scanflow._chains import kinds
from scanflow._chains.accelerator import Acceleration, Anchor, Size
from scanflow._chains.chain import quoted
from scanflow._chains.integrated import DEPENDS_ON_SUM
from scanflow._chains.planned import PlannedChain, absent_source
from scanflow._chains.weights import WEIGHT
from scanflow._compat import jax_internals
from scanflow._goal import Method
from scanflow._ir.trees import leaves_of
from scanflow._primitives.errors import user_facing
from scanflow._trace.model_info import Model, ModelInfo, SiteInfo, reading
from scanflow._tuning import tuning
from scanflow._types import Shape

METHODS: tuple[Method, ...] = get_args(Method)
_FEW_EFFECTS = 12  # coordinates that NUTS can take as parameters, beside a series
_WORTH_CHANGING = 1.25  # the least factor by which other coordinates must be expected to gain


@user_facing
def accelerate(model: Callable, *args: object, **kwargs: object) -> Callable:
    """A model with the same signature and exactly the same posterior, that is faster to sample.

    Each latent series, and each member's effect in a plate or map, gets the method that should give
    effective samples soonest on these data, or none. "marginalize" integrates a linear-Gaussian
    series out, "whiten" gives a location-scale site coordinates in which its posterior is nearly
    standard normal, and "pack" drops the coordinates of dead entries. `explain` says what was done
    and why, and `Posterior` recovers every site.

    `infer={"accelerate": "whiten"}` on a site demands one method, and `False` forbids all.

    >>> import jax.numpy as jnp, numpyro, numpyro.distributions as dist, scanflow as sf
    >>> def model(y):
    ...     def step(level, y_t):
    ...         level = numpyro.sample("level", dist.Normal(level))
    ...         sf.observe("y", dist.Normal(level), y_t)
    ...         return level, None
    ...     sf.scan(step, 0.0, y)
    >>> y = jnp.array([3.0, jnp.nan])
    >>> round(sf.smooth(sf.accelerate(model, y), {}, y)["level"].mean[1].item(), 3)
    1.5
    """
    return planned(model, (args, kwargs))


def planned(
    model: Callable,
    arguments: Arguments,
    veto: Callable[[str, Method], str | None] = lambda name, method: None,
) -> Accelerated:
    """`accelerate`, where `veto` may give a reason against a method for a site."""
    if not callable(model):
        raise TypeError(f"sf.accelerate takes a model, but got {type(model).__name__}.")
    if jax_internals.is_staging() or any(map(jax_internals.is_tracer, leaves_of(arguments))):
        raise ValueError(
            "sf.accelerate looks at the data, so they must be concrete. Call it outside jit."
        )
    if isinstance(model, Accelerated):
        model = model.model
    planner = _Planner(partial(model, *arguments[0], **arguments[1]), veto)
    planner.marginalize()
    # The search factorises small matrices. With a core busy, threads made that 30 times slower.
    with threadpool_limits(1, "blas"):
        planner.whiten()
    planner.pack()
    data = data_in(model, arguments) if planner.plan.last_shapes else {}
    fast = Accelerated(model, planner.plan, planner.verdicts(), data)
    fast.proved_on = fast.live_on = state_of(model, arguments)
    return fast


def _kinds(method: Method) -> list[type[PlannedChain]]:
    """The classes of chain that implement `method`."""
    return [x for x in kinds.KINDS if issubclass(x, PlannedChain) and x.method == method]


class _NoDerivatives(Exception):
    """JAX lacks a derivative that whitening needs.

    Whitening differentiates a step in both modes and up to third order, whereas NUTS needs only a
    gradient. So a model can be valid and yet impossible to whiten.
    """


@contextmanager
def _differentiating() -> Iterator[None]:
    """Turn the errors by which JAX reports a missing derivative rule into `_NoDerivatives`.

    The model has already run as written, so an error of these types is taken to mean that.
    """
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        raise _NoDerivatives(str(error).partition("\n")[0]) from error


class _Planner:
    """Tries the methods in turn, each on the eligible sites that have none yet."""

    def __init__(self, model: Model, veto: Callable[[str, Method], str | None]) -> None:
        self._veto = veto
        self._model, self.plan, self._info = model, Acceleration(), ModelInfo(model)
        self._marginal_info = self._info  # of the model without its marginalised sites
        self._requests = {n: x.infer.get("accelerate") for n, x in self._info.latents.items()}
        self._reasons: dict[str, dict[str, str]] = {}  # for each site, why each method was refused
        self._gains: dict[str, str] = {}  # and why its own was chosen
        self._sizes: dict[str, Size] = {}
        for name, latent in self._info.latents.items():
            request = self._requests[name]
            if request is not None and request is not False and request not in METHODS:
                raise ValueError(
                    f"site '{name}': infer[\"accelerate\"] must be False or one of "
                    f"{', '.join(map(repr, METHODS))}, but got {request!r}."
                )
            is_wanted = latent.axes or request == "whiten" or _is_effect(self._info, name)
            if is_wanted and latent.unconstrained_shape is not None:
                self._reasons[name] = {}
            if request and (name not in self._reasons or not (latent.axes or request == "whiten")):
                self._refuse(name, str(request), "it is not a continuous latent in a loop")

    @cached_property
    def _live(self) -> dict[str, np.ndarray]:
        return self._marginal_info.live_entries(self._marginal_info.latents)

    @cached_property
    def _summed(self) -> frozenset[str]:
        """The sites whose densities read a discrete latent that is summed out."""
        discrete = [name for name, x in self._info.latents.items() if x.choices is not None]
        return reading(self._info.densities_read, discrete)

    def _refuse(self, name: str, method: str, reason: str) -> None:
        """Record why a site does not get `method`, or raise if its annotation demands it."""
        if self._requests[name] == method:
            raise ValueError(
                f"site '{name}' asks for \"{method}\", which cannot apply: {reason}. Change the "
                "step, or drop the annotation."
            )
        self._reasons[name][method] = reason

    def _candidates(self, method: Method) -> list[str]:
        """The sites that have no method yet, allow this one, and pass `_obvious_obstacle`."""
        names = [n for n in self._reasons if n not in self.plan.methods]
        names = [name for name in names if self._requests[name] in (None, method)]
        names = [name for name in names if method == "whiten" or self._info.sites[name].axes]
        for name in names:
            if reason := self._veto(name, method) or self._obvious_obstacle(name, method):
                self._refuse(name, method, reason)
        return [name for name in names if method not in self._reasons[name]]

    def _obstacle_to_a_chain(self, name: str, method: Method) -> str | None:
        latent = self._info.sites[name]
        families = {"Normal"} if name in self.plan.weighted else latent.families
        if not any(kind.families >= families for kind in _kinds(method)):
            known = " or ".join(kind.family_name for kind in _kinds(method))
            return f"it is {' or '.join(sorted(latent.families))}, not {known}"
        if not _is_series(latent):
            return "it is a parameter of one member of sf.map, not a series"
        if not self._summed.isdisjoint(reading(self._info.densities_read, [name])):
            return DEPENDS_ON_SUM
        return None

    def _obvious_obstacle(self, name: str, method: Method) -> str | None:
        """A reason against `method` that can be found without tracing the model again, if any."""
        info, latent = self._info, self._info.sites[name]
        if method == "marginalize" and (reason := self._obstacle_to_a_chain(name, method)):
            return reason
        if method == "whiten" and not latent.is_location_scale:
            return f"it is {' or '.join(sorted(latent.families))}, which is not location-scale"
        if latent.is_scaled:
            return "it is scaled or subsampled"
        if method == "marginalize":
            return None
        if method == "whiten" and latent.has_mask:
            return "it is masked, or fills in parts of events"
        if name in info.deciders:
            return f"the latent '{min(info.deciders[name])}' decides which entries are live"
        if name in self._summed:
            return "its distribution depends on a discrete latent that is summed out"
        if not self._live[name].any() or 0 in (latent.shape or ()):
            return "no entry is live"
        if method == "pack" and latent.axes and self._live[name].all() and not self._requests[name]:
            return "every entry is live"
        return None

    def _with(self, names: Iterable[str], method: Method) -> Acceleration:
        """Return the current plan, with `method` added for these sites."""
        methods = {**self.plan.methods, **dict.fromkeys(names, method)}
        sites = self._marginal_info.sites
        moved = [name for name, own in methods.items() if own != "marginalize"]
        return replace(
            self.plan,
            methods=methods,
            shapes={name: sites[name].shape or () for name in moved},
            unconstrained_shapes={name: sites[name].unconstrained_shape or () for name in moved},
            live={name: self._live[name] for name in moved},
        )

    def marginalize(self) -> None:
        self.plan = replace(self.plan, weighted=self._worth_weighting())
        names = self._candidates("marginalize")
        # Ruling one site out changes the chains of the others, so repeat until all are whole.
        while names:
            info, findings = try_plan(self._model, self._with(names, "marginalize"))
            self._sizes |= findings.sizes
            for name, reason in findings.refusals.items():
                self._refuse(name, "marginalize", reason)
            chains = {n: x for n, x in findings.chains.items() if n not in findings.refusals}
            last_shapes: dict[str, Shape] = {}
            for first, (members, shape) in chains.items():
                of_outputs = reading(info.densities_read, [absent_source(first, False)])
                of_carry = reading(info.densities_read, [absent_source(first, True)])
                if of_outputs or (of_carry and shape is None):
                    what = "outputs" if of_outputs else "final carry"
                    site = min(of_outputs or of_carry)
                    reason = f"'{site}' reads the loop's {what} after it has ended"
                elif not (reason := self._cost_of_filtering(members)):
                    last_shapes |= {first: shape} if of_carry and shape is not None else {}
                    continue
                for name in members:
                    self._refuse(name, "marginalize", reason)
            kept = [name for name in names if "marginalize" not in self._reasons[name]]
            weighted = self.plan.weighted & reading(self._info.densities_read, kept)
            is_settled = weighted == self.plan.weighted or not kept
            self.plan = replace(self.plan, weighted=weighted)
            if is_settled and all(set(members) <= set(kept) for members, _ in chains.values()):
                absent = {absent_source(n, False) for n in chains}
                absent |= {absent_source(n, True) for n in chains if n not in last_shapes}
                plan = replace(self._with(kept, "marginalize"), last_shapes=last_shapes)
                self.plan = with_valueless(plan, info, absent)
                self._marginal_info = info if kept else self._info
                break
            names = kept
        self.plan = replace(self.plan, weighted=self.plan.weighted if names else frozenset())
        for name in self.plan.methods:
            given = sorted(self.plan.weighted & reading(self._info.densities_read, [name]))
            weights = f", given the weights of {quoted(given)}" * bool(given)
            self._gains[name] = f"a Kalman filter integrates it out{weights}"

    def _worth_weighting(self) -> frozenset[str]:
        """The Student t sites to write as normal ones.

        Where only the noise is Student t, whitening needs fewer gradients than sampling weights.
        """
        sites = self._info.sites
        students = {
            name
            for name, x in sites.items()
            if x.families == {"StudentT"} and _is_series(x) and not (x.has_mask or x.is_scaled)
            if x.kind == "observed" or self._requests.get(name) in (None, "marginalize")
        }
        is_asked = "marginalize" in self._requests.values()
        return frozenset(students if is_asked or students & self._reasons.keys() else ())

    def _cost_of_filtering(self, names: list[str]) -> str:
        """Why sampling this chain should be sooner than integrating it out, if it should."""
        size, sites = self._sizes[names[0]], self._info.sites
        can_whiten = all(sites[x].is_location_scale and self._requests[x] is None for x in names)
        steps = math.prod(sites[names[0]].batch_shape[: len(sites[names[0]].axes)])
        columns = size.state + size.shocks
        is_costly = steps * size.members * columns**2 > tuning().most_filtering_work
        if can_whiten and is_costly and columns >= tuning().large_state:
            return "a Kalman filter of so large a state would take longer than sampling it"
        return ""

    def whiten(self) -> None:
        names = self._candidates("whiten")
        series = [name for name in names if _is_series(self._info.sites[name])]
        effects = [name for name in names if name not in series]
        size = sum(math.prod(self._info.sites[name].shape or ()) for name in effects)
        are_minor = size <= _FEW_EFFECTS and not any(map(self._requests.get, effects))
        if series and are_minor and self._whiten_by_recursion(series):
            for name in effects:
                self._refuse(name, "whiten", "it is too small to be worth a search of its own")
        elif names:
            self._whiten_jointly(names)

    def _whiten_by_recursion(self, names: list[str]) -> bool:
        """Whiten the chains that would gain, and return True; or False unless all of them can."""
        if any(self._obstacle_to_a_chain(name, "whiten") for name in names):
            return False
        plan = self._with(names, "whiten")
        try:
            with _differentiating():
                info, findings = try_plan(self._model, replace(plan, damping=1.0))
                chains = {n: own for n, (own, _) in findings.chains.items() if n in names}
                if findings.refusals:
                    return False
                found = anchor.find_anchors(self._model, plan, info, chains)
        except _NoDerivatives:
            return False
        if found is None:
            return False
        self._sizes |= findings.sizes
        anchors: dict[str, Anchor] = {}
        for first, members in chains.items():
            is_demanded = any(self._requests[name] for name in members)
            if not is_demanded and (reason := anchor.reason_not_to_whiten(found[first])):
                for name in members:
                    self._refuse(name, "whiten", reason)
            else:
                anchors[first] = found[first].path
        whitened = [name for first in anchors for name in chains[first]]
        self._gains |= dict.fromkeys(
            whitened, "by a recursion, which is cheap for so small a state"
        )
        self.plan = replace(self._with(whitened, "whiten"), anchors=anchors)
        return True

    def _whiten_jointly(self, names: list[str]) -> None:
        """Compare an eigenbasis of all these sites with their shocks and with their own values."""
        names = _in_order_of_stages(self._info, names)
        trial = replace(self._with(names, "pack"), as_normal=frozenset(names))
        try:
            with _differentiating():
                energy = Energy(self._model, trial, self._marginal_info, names)
            expansion, reason = find_anchor(energy), anchor.NOT_FOUND
        except _NoDerivatives as error:
            expansion, reason = None, f"the search needs derivatives that JAX lacks ({error})"
        if expansion is not None:
            cost, reason = costs(expansion), "it mixes well as written"
            if any(map(self._requests.get, names)) or min(cost) < cost.as_written / _WORTH_CHANGING:
                self._adopt(expansion, cost.non_centred <= cost.eigenbasis)
                return
        for name in names:
            self._refuse(name, "whiten", reason)

    def _adopt(self, expansion: Expansion, by_shocks: bool) -> None:
        energy, order = expansion.energy, list(self._info.sites)
        self.plan = self._with(energy.names, "whiten")
        for name in energy.names:
            way = "by its standard shocks" if by_shocks else "in an eigenbasis"
            count = energy.slices[name].stop - energy.slices[name].start
            informed = f"{informed_directions(expansion, name):.0f} of its {count} directions"
            self._gains[name] = f"{way}, as the data inform about {informed}"
        if by_shocks:
            self.plan = replace(self.plan, non_centred=frozenset(energy.names))
            return
        # A last state is not among the model's own sites, and is sampled before them.
        places = {name: order.index(name) if name in order else -1 for name in energy.parameters}
        # The coordinates of a packed site are sampled first, so the map can read a later parameter.
        last = max(map(order.index, energy.names))
        late = [n for n, x in places.items() if x > last and expansion.is_moved_by(n)]
        late = [
            n for n in late if self._requests[n] is None and not self._obvious_obstacle(n, "pack")
        ]
        for name in late:
            self._reasons[name], places[name] = {}, -1
            self._gains[name] = "so that the whitened sites, which come before it, can follow it"
        positions = energy.layout.join({n: np.array(x) for n, x in places.items()}, 0)
        is_known = {name: positions[: energy.followed] < order.index(name) for name in energy.names}
        self.plan = replace(self._with(late, "pack"), eigenbasis=expansion.eigenbasis(is_known))

    def pack(self) -> None:
        weights = (name + WEIGHT for name in sorted(self.plan.weighted))
        ragged = [x for x in weights if x in self._live and 0 < self._live[x].mean() < 1]
        self.plan = self._with(self._candidates("pack") + ragged, "pack")

    def verdicts(self) -> dict[str, str]:
        """For each eligible site, its method, its state's size, and why it got no earlier one."""
        verdicts = {}
        for name, reasons in self._reasons.items():
            by_reason: dict[str, list[str]] = {}
            for method, reason in reasons.items():
                by_reason.setdefault(reason, []).append(method)
            parts = [self._gains[name]] if name in self._gains else []
            if size := self._sizes.get(name):
                members = f" for each of {size.members} members" * (size.members > 1)
                parts.append(f"its state has size {size.state}{members}")
            parts += [
                f"cannot {' or '.join(methods)}: {reason}" for reason, methods in by_reason.items()
            ]
            if self._requests[name] is False:
                parts = ["its annotation asks for that"]
            because = f" ({'; '.join(parts)})" * bool(parts)
            verdicts[name] = f"{self.plan.methods.get(name, 'left alone')}{because}"
        return verdicts


def _is_series(site: SiteInfo) -> bool:
    return bool(site.axes) and not site.axes[-1].is_map


def _is_effect(info: ModelInfo, name: str) -> bool:
    """Whether a site outside loops holds several values that a hierarchy ties to other latents.

    That is so if another latent sets their law, or if they are many and start a series.
    """
    site, read = info.sites[name], info.densities_read
    size = math.prod(site.shape or ())
    children = (info.sites[x] for x in reading(read, [name]) & info.latents.keys())
    has_parents = bool(read.get(name, frozenset()) - {name})
    is_tied = has_parents or (size > _FEW_EFFECTS and any(map(_is_series, children)))
    return site.is_location_scale and size > 1 and is_tied


def _in_order_of_stages(info: ModelInfo, names: list[str]) -> list[str]:
    """Sites go in the order of the model, but between two parameters parents and small ones lead."""
    order, read = list(info.sites), info.densities_read
    parameters = [order.index(n) for n, x in info.latents.items() if not x.axes and n not in names]

    def key(name: str) -> tuple[int, int, int]:
        ancestors = {name}
        for _ in names:
            ancestors |= {parent for x in ancestors for parent in read[x] if parent in names}
        known = sum(place < order.index(name) for place in parameters)
        return known, len(ancestors), math.prod(info.sites[name].shape or ())

    return sorted(names, key=key)
