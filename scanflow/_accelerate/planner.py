"""`accelerate`: choosing, for each series and each member's effect, what NUTS will find easiest.

The planner is greedy. It tries three methods in turn, each on the sites that have none yet:

1. "marginalize" integrates out a linear-Gaussian chain, unless its state is too large to gain.
2. "whiten" gives location-scale sites coordinates in which their posterior is nearly standard
   normal. Series with a scalar state get a recursion. For anything else the planner compares an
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

import numpy as np
from threadpoolctl import threadpool_limits

from scanflow._accelerate import anchor, eligibility
from scanflow._accelerate.accelerated import Accelerated, try_plan, with_valueless
from scanflow._accelerate.arguments import Arguments, data_in, state_of
from scanflow._accelerate.eligibility import FEW_EFFECTS, is_effect, is_series, size_of
from scanflow._accelerate.laplace.costs import costs, informed_directions
from scanflow._accelerate.laplace.energy import Energy, Unreached
from scanflow._accelerate.laplace.expansion import Expansion
from scanflow._accelerate.laplace.search import find_anchor
from scanflow._accelerate.verdicts import Verdicts
from scanflow._chains.accelerator import Acceleration, Anchor
from scanflow._chains.chain import quoted
from scanflow._chains.planned import absent_source
from scanflow._chains.weights import WEIGHT
from scanflow._compat import jax_internals
from scanflow._goal import Method
from scanflow._ir.trees import leaves_of
from scanflow._primitives.errors import user_facing
from scanflow._trace.model_info import Model, ModelInfo, reading
from scanflow._tuning import tuning
from scanflow._types import Shape

_WORTH_CHANGING = 1.25  # the least factor by which other coordinates must be expected to gain
_TOO_LARGE = "a Kalman filter of so large a state would take longer than sampling it"
Veto = Callable[[str, Method], str | None]  # may give a reason against a method for a site


@user_facing
def accelerate(model: Callable, *args: object, **kwargs: object) -> Callable:
    """A model with the same signature and the same posterior, that is faster to sample.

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


def _no_veto(name: str, method: Method) -> None:
    return None


def planned(model: Callable, arguments: Arguments, veto: Veto = _no_veto) -> Accelerated:
    """`accelerate`, where `veto` may give a reason against a method for a site."""
    if not callable(model):
        raise TypeError(f"sf.accelerate takes a model, but got {type(model).__name__}.")
    if jax_internals.is_staging() or any(map(jax_internals.is_tracer, leaves_of(arguments))):
        raise ValueError(
            "sf.accelerate looks at the data, so they must be concrete. Call it outside jit."
        )
    if isinstance(model, Accelerated):
        model = model.model
    bound = partial(model, *arguments[0], **arguments[1])
    planner = _Planner(bound, info := ModelInfo(bound), veto)
    planner.marginalize(may_weight=True, at_any_cost=False)
    # The search factorises small matrices. With a core busy, threads made that 30 times slower.
    with threadpool_limits(1, "blas"):
        planner.whiten()
    planner.pack()
    fast = planner.accelerated(model, arguments)
    if any(x.get("marginalize") == _TOO_LARGE for x in planner.verdicts.refusals.values()):
        # A single pass of a filter is cheap, so forecasts and scores still use an exact one.
        exact = _Planner(bound, info, veto)
        exact.marginalize(may_weight=True, at_any_cost=True)
        if exact.plan.weighted == planner.plan.weighted:
            fast.filtered = exact.accelerated(model, arguments)
    return fast


def integrating(model: Callable, arguments: Arguments, info: ModelInfo) -> Accelerated:
    """The model with every linear-Gaussian series integrated out, whatever its cost or annotation.

    `info` is that of the model as written.
    """
    planner = _Planner(partial(model, *arguments[0], **arguments[1]), info, _no_veto)
    planner.verdicts.requests = dict.fromkeys(planner.verdicts.requests)
    planner.marginalize(may_weight=False, at_any_cost=True)
    return planner.accelerated(model, arguments)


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

    def __init__(self, model: Model, info: ModelInfo, veto: Veto) -> None:
        self._model, self._info, self._veto = model, info, veto
        self.plan = Acceleration()
        self._marginal_info = self._info  # of the model without its marginalised sites
        self.verdicts = verdicts = Verdicts(self._info)
        for name, latent in self._info.latents.items():
            request, is_continuous = verdicts.requests[name], latent.unconstrained_shape is not None
            is_in_reach = is_continuous and (bool(latent.axes) or request == "whiten")
            if request and not is_in_reach:
                verdicts.refuse([name], str(request), "it is not a continuous latent in a loop")
            if is_in_reach or (is_continuous and is_effect(self._info, name)):
                verdicts.refusals[name] = {}

    def accelerated(self, model: Callable, arguments: Arguments) -> Accelerated:
        data = data_in(model, arguments) if self.plan.last_shapes else {}
        fast = Accelerated(model, self.plan, self.verdicts.in_words(self.plan.methods), data)
        fast.proved_on = fast.live_on = state_of(model, arguments)
        return fast

    @cached_property
    def _live(self) -> dict[str, np.ndarray]:
        return self._marginal_info.live_entries(self._marginal_info.latents)

    def _candidates(self, method: Method) -> list[str]:
        """The sites that have no method yet, allow this one, and have no obstacle to it."""
        names = [n for n in self.verdicts.refusals if n not in self.plan.methods]
        names = [name for name in names if self.verdicts.requests[name] in (None, method)]
        names = [name for name in names if method == "whiten" or self._info.sites[name].axes]
        for name in names:
            if reason := self._veto(name, method) or self._obstacle(name, method):
                self.verdicts.refuse([name], method, reason)
        return [name for name in names if method not in self.verdicts.refusals[name]]

    def _obstacle(self, name: str, method: Method) -> str | None:
        site = self._info.sites[name]
        reason = eligibility.obstacle(self._info, name, method, name in self.plan.weighted)
        if reason or method == "marginalize":
            return reason
        if not self._live[name].any() or not size_of(site):
            return "no entry is live"
        is_pointless = method == "pack" and site.axes and self._live[name].all()
        return "every entry is live" if is_pointless and not self.verdicts.requests[name] else None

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

    def marginalize(self, may_weight: bool, at_any_cost: bool) -> None:
        """Integrate out the linear-Gaussian chains.

        Args:
            may_weight: Whether Student t sites may be written as normal ones, given weights.
            at_any_cost: Whether to include the chains that would be faster to fit if whitened.
        """
        if may_weight:
            self.plan = replace(self.plan, weighted=self._worth_weighting())
        names = self._candidates("marginalize")
        # Ruling one site out changes the chains of the others, so repeat until all are whole.
        while names:
            info, findings = try_plan(self._model, self._with(names, "marginalize"))
            self.verdicts.sizes |= findings.sizes
            for name, reason in findings.refusals.items():
                self.verdicts.refuse([name], "marginalize", reason)
            chains = {n: x for n, x in findings.chains.items() if n not in findings.refusals}
            last_shapes: dict[str, Shape] = {}
            for first, (members, shape) in chains.items():
                of_outputs = reading(info.densities_read, [absent_source(first, False)])
                of_carry = reading(info.densities_read, [absent_source(first, True)])
                if of_outputs or (of_carry and shape is None):
                    what = "outputs" if of_outputs else "final carry"
                    site = min(of_outputs or of_carry)
                    reason = f"'{site}' reads the loop's {what} after it has ended"
                    self.verdicts.refuse(members, "marginalize", reason)
                elif of_carry and shape is not None:
                    last_shapes[first] = shape
                elif not at_any_cost and self._is_costly_to_filter(members):
                    self.verdicts.refuse(members, "marginalize", _TOO_LARGE)
            kept = [name for name in names if "marginalize" not in self.verdicts.refusals[name]]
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
            self.verdicts.gains[name] = f"a Kalman filter integrates it out{weights}"

    def _worth_weighting(self) -> frozenset[str]:
        """The Student t sites to write as normal ones.

        Where only the noise is Student t, whitening needs fewer gradients than sampling weights.
        """
        sites = self._info.sites
        students = {
            name
            for name, x in sites.items()
            if x.families == {"StudentT"} and is_series(x) and not (x.has_mask or x.is_scaled)
            if name + WEIGHT not in sites
            if x.kind == "observed" or self.verdicts.requests.get(name) in (None, "marginalize")
        }
        is_asked = "marginalize" in self.verdicts.requests.values()
        return frozenset(students if is_asked or students & self.verdicts.refusals.keys() else ())

    def _is_costly_to_filter(self, names: list[str]) -> bool:
        """Whether this chain could be whitened, and is expected to fit faster that way."""
        size, first = self.verdicts.sizes[names[0]], self._info.sites[names[0]]
        steps, columns = math.prod(first.batch_shape[: len(first.axes)]), size.state + size.shocks
        return (
            columns >= tuning().large_state
            and steps * size.members * columns**2 > tuning().most_filtering_work
            and not self.verdicts.any_demands(names)
            and not any(
                self._veto(x, "whiten") or eligibility.obstacle(self._info, x, "whiten")
                for x in names
            )
        )

    def whiten(self) -> None:
        names = self._candidates("whiten")
        series = [name for name in names if is_series(self._info.sites[name])]
        effects = [name for name in names if name not in series]
        size = sum(size_of(self._info.sites[name]) for name in effects)
        are_minor = size <= FEW_EFFECTS and not self.verdicts.any_demands(effects)
        if series and are_minor and self._whiten_by_recursion(series):
            reason = "it is too small to be worth a search of its own"
            self.verdicts.refuse(effects, "whiten", reason)
        elif names:
            self._whiten_jointly(names)

    def _whiten_by_recursion(self, names: list[str]) -> bool:
        """Whiten by recursion the chains that would gain. Return False unless all chains can be."""
        if any(eligibility.obstacle_to_a_chain(self._info, name, "whiten") for name in names):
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
        self.verdicts.sizes |= findings.sizes
        anchors: dict[str, Anchor] = {}
        for first, members in chains.items():
            is_demanded = self.verdicts.any_demands(members)
            if not is_demanded and (reason := anchor.reason_not_to_whiten(found[first])):
                self.verdicts.refuse(members, "whiten", reason)
            else:
                anchors[first] = found[first].path
        whitened = [name for first in anchors for name in chains[first]]
        gain = "by a recursion, which is cheap for so small a state"
        self.verdicts.gains |= dict.fromkeys(whitened, gain)
        self.plan = replace(self._with(whitened, "whiten"), anchors=anchors)
        return True

    def _whiten_jointly(self, names: list[str]) -> None:
        """Compare an eigenbasis of all these sites with their shocks and with their own values."""
        names = _in_order_of_stages(self._info, names)
        trial = replace(self._with(names, "pack"), as_normal=frozenset(names))
        reason = "no anchor was found: the density is not finite along any path that was tried"
        try:
            with _differentiating():
                energy = Energy(self._model, trial, self._marginal_info, names)
            if (expansion := find_anchor(energy)) is not None:
                cost, reason = costs(expansion), "it mixes well as written"
                is_worth_it = min(cost) < cost.as_written / _WORTH_CHANGING
                if is_worth_it or self.verdicts.any_demands(names):
                    return self._adopt(expansion, cost.non_centred <= cost.eigenbasis)
        except Unreached as error:
            self.verdicts.refuse(error.args, "whiten", "it is inside NumPyro's own control flow")
            rest = [name for name in names if name not in error.args]
            return self._whiten_jointly(rest) if rest else None
        except _NoDerivatives as error:
            reason = f"the search needs derivatives that JAX lacks ({error})"
        except np.linalg.LinAlgError:
            reason = "the density's curvature is not finite where the search ended"
        self.verdicts.refuse(names, "whiten", reason)

    def _adopt(self, expansion: Expansion, by_shocks: bool) -> None:
        energy = expansion.energy
        if by_shocks:
            self.plan = replace(self.plan, non_centred=frozenset(energy.names))
        else:
            self._follow_parameters(expansion)
        self.plan = self._with(energy.names, "whiten")
        for name, where in energy.slices.items():
            self.verdicts.gains[name] = (
                f"{'by its standard shocks' if by_shocks else 'in an eigenbasis'}, as the data "
                f"inform about {informed_directions(expansion, name):.0f} of its "
                f"{where.stop - where.start} directions"
            )

    def _follow_parameters(self, expansion: Expansion) -> None:
        """Plan an eigenbasis in which each site reads the parameters that are known before it."""
        energy, order = expansion.energy, list(self._info.sites)
        # A last state is not among the model's own sites, and is sampled before them.
        places = {name: order.index(name) if name in order else -1 for name in energy.parameters}
        # The coordinates of packed sites are sampled first too, so packing a later parameter lets
        # the map read it.
        last = max(map(order.index, energy.names))
        late = [
            name
            for name, place in places.items()
            if place > last and expansion.is_moved_by(name)
            if self.verdicts.requests[name] is None and not self._obstacle(name, "pack")
        ]
        places |= dict.fromkeys(late, -1)
        positions = energy.layout.join({n: np.array(x) for n, x in places.items()}, 0)
        is_known = {name: positions[: energy.followed] < order.index(name) for name in energy.names}
        basis = expansion.eigenbasis(is_known)
        self.plan = replace(self._with(late, "pack"), eigenbasis=basis)
        for name in late:
            self.verdicts.refusals[name] = {}
            self.verdicts.gains[name] = "so that the whitened sites before it can follow it"

    def pack(self) -> None:
        weights = (name + WEIGHT for name in sorted(self.plan.weighted))
        ragged = [x for x in weights if x in self._live and 0 < self._live[x].mean() < 1]
        self.plan = self._with(self._candidates("pack") + ragged, "pack")


def _in_order_of_stages(info: ModelInfo, names: list[str]) -> list[str]:
    """Order the sites by the parameters before them, then with parents first, then by size."""
    order, read = list(info.sites), info.densities_read
    parameters = [order.index(n) for n, x in info.latents.items() if not x.axes and n not in names]

    def key(name: str) -> tuple[int, int, int]:
        ancestors = {name}
        for _ in names:
            ancestors |= {parent for x in ancestors for parent in read[x] if parent in names}
        known = sum(place < order.index(name) for place in parameters)
        return known, len(ancestors), size_of(info.sites[name])

    return sorted(names, key=key)
