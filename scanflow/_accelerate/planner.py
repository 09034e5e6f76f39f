"""`accelerate`: choosing, for each latent in a loop, the coordinates that NUTS finds easiest.

The planner is greedy. It tries three methods in turn, each on the continuous latents in loops that
have no method yet:

1. "marginalize" integrates out a linear-Gaussian chain, so that NUTS does not see it.
2. "whiten" reparameterises a normal chain by a Gaussian approximation of its posterior.
3. "pack" keeps the site's usual unconstrained coordinates, but only at its live entries.

For each method, cheap checks on the `ModelInfo` rule some sites out. For the first two, the model
is then traced with the method applied to the rest, and each loop either proves that it applies or
refuses. The reasons for refusals are kept for `explain`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import get_args

import numpy as np

from scanflow._accelerate import anchor
from scanflow._accelerate.accelerated import Accelerated, try_plan, with_valueless
from scanflow._accelerate.arguments import Arguments, data_in, state_of
from scanflow._chains import kinds
from scanflow._chains.accelerator import Acceleration, Anchor, Findings
from scanflow._chains.integrated import DEPENDS_ON_SUM
from scanflow._chains.planned import PlannedChain, absent_source
from scanflow._compat import jax_internals
from scanflow._goal import Method
from scanflow._ir.trees import leaves_of
from scanflow._primitives.errors import user_facing
from scanflow._trace.model_info import Model, ModelInfo, reading

METHODS: tuple[Method, ...] = get_args(Method)


@user_facing
def accelerate(model: Callable, *args: object, **kwargs: object) -> Callable:
    """A model with the same signature and exactly the same posterior, that is faster to sample.

    Each continuous latent in a loop gets the first method that provably applies on these data:
    "marginalize" integrates a linear-Gaussian latent series out, "whiten" gives a normal series
    coordinates in which its posterior is nearly standard normal, and "pack" drops the coordinates
    of dead entries. `explain` says what was done and why, and `Posterior` recovers every site.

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
    """Tries the methods in turn, each on the continuous latents in loops that have none yet."""

    def __init__(self, model: Model, veto: Callable[[str, Method], str | None]) -> None:
        self._veto = veto
        self._model, self.plan, self._info = model, Acceleration(), ModelInfo(model)
        self._requests = {n: x.infer.get("accelerate") for n, x in self._info.latents.items()}
        self._reasons: dict[str, dict[str, str]] = {}  # for each site, why each method was refused
        for name, latent in self._info.latents.items():
            request = self._requests[name]
            if request is not None and request is not False and request not in METHODS:
                raise ValueError(
                    f"site '{name}': infer[\"accelerate\"] must be False or one of "
                    f"{', '.join(map(repr, METHODS))}, but got {request!r}."
                )
            if latent.axes and latent.unconstrained_shape is not None:
                self._reasons[name] = {}
            elif request:
                self._refuse(name, str(request), "it is not a continuous latent in a loop")

    @cached_property
    def _live(self) -> dict[str, np.ndarray]:
        return self._info.live_entries(x for x in self._reasons if x not in self.plan.methods)

    def _refuse(self, name: str, method: str, reason: str) -> None:
        """Record why `method` cannot apply to a site, or raise if its annotation demands it."""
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
        for name in names:
            if reason := self._veto(name, method) or self._obvious_obstacle(name, method):
                self._refuse(name, method, reason)
        return [name for name in names if method not in self._reasons[name]]

    def _obvious_obstacle(self, name: str, method: Method) -> str | None:
        """A reason against `method` that can be found without tracing the model again, if any."""
        info, latent = self._info, self._info.sites[name]
        discrete = [other for other, x in info.latents.items() if x.choices is not None]
        summed = reading(info.densities_read, discrete)
        if method != "pack":
            if not any(kind.families >= latent.families for kind in _kinds(method)):
                known = " or ".join(kind.family_name for kind in _kinds(method))
                return f"it is {' or '.join(sorted(latent.families))}, not {known}"
            if latent.axes[-1].is_map:
                return "it is a parameter of one member of sf.map, not a series"
            if not summed.isdisjoint(reading(info.densities_read, [name])):
                return DEPENDS_ON_SUM
        if latent.is_scaled:
            return "it is scaled or subsampled"
        if method == "marginalize":
            return None
        if name in info.deciders:
            return f"the latent '{min(info.deciders[name])}' decides which entries are live"
        if method == "pack" and name in summed:
            return "its distribution depends on a discrete latent that is summed out"
        if not self._live[name].any():
            return "no entry is live"
        if method == "pack" and self._live[name].all() and self._requests[name] is None:
            return "every entry is live"
        return None

    def _with(self, names: Iterable[str], method: Method) -> Acceleration:
        """Return the current plan, with `method` added for these sites."""
        methods, sites = {**self.plan.methods, **dict.fromkeys(names, method)}, self._info.sites
        moved = [name for name, own in methods.items() if own != "marginalize"]
        return replace(
            self.plan,
            methods=methods,
            shapes={name: sites[name].shape or () for name in moved},
            unconstrained_shapes={name: sites[name].unconstrained_shape or () for name in moved},
            live={name: self._live[name] for name in moved},
        )

    def _try(self, names: list[str], method: Method) -> tuple[ModelInfo, Findings]:
        """Trace the model with a method for these sites, and note what its loops refuse."""
        plan = replace(self._with(names, method), damping=1.0 if method == "whiten" else None)
        with _differentiating() if method == "whiten" else nullcontext():
            info, findings = try_plan(self._model, plan)
        for name, reason in findings.refusals.items():
            self._refuse(name, method, reason)
        return info, findings

    def marginalize(self) -> None:
        names = self._candidates("marginalize")
        # Ruling one site out changes the chains of the others, so repeat until all are whole.
        while names:
            info, findings = self._try(names, "marginalize")
            chains = {n: x for n, x in findings.chains.items() if n not in findings.refusals}
            last_shapes = {}
            for first, (members, shape) in chains.items():
                of_outputs = reading(info.densities_read, [absent_source(first, False)])
                of_carry = reading(info.densities_read, [absent_source(first, True)])
                if of_outputs or (of_carry and shape is None):
                    what = "outputs" if of_outputs else "final carry"
                    site = min(of_outputs or of_carry)
                    reason = f"'{site}' reads the loop's {what} after it has ended"
                    for name in members:
                        self._refuse(name, "marginalize", reason)
                elif of_carry and shape is not None:
                    last_shapes[first] = shape
            kept = [name for name in names if "marginalize" not in self._reasons[name]]
            if all(set(members) <= set(kept) for members, _ in chains.values()):
                absent = {absent_source(n, False) for n in chains}
                absent |= {absent_source(n, True) for n in chains if n not in last_shapes}
                plan = replace(self._with(kept, "marginalize"), last_shapes=last_shapes)
                self.plan = with_valueless(plan, info, absent)
                return
            names = kept

    def whiten(self) -> None:
        names = self._candidates("whiten")
        try:
            self._whiten(names)
        except _NoDerivatives as error:
            for name in names:
                if "whiten" not in self._reasons[name]:
                    self._refuse(name, "whiten", f"it needs derivatives that JAX lacks ({error})")

    def _whiten(self, names: list[str]) -> None:
        """Drop the sites that loops refuse, find anchors, and whiten the chains that would gain."""
        if not names:
            return
        info, findings = self._try(names, "whiten")
        if (kept := [name for name in names if name not in findings.refusals]) != names:
            return self._whiten(kept)
        chains = {first: own for first, (own, _) in findings.chains.items() if first in names}
        with _differentiating():
            found = anchor.find_anchors(self._model, self._with(names, "whiten"), info, chains)
        if found is None:
            for name in itertools.chain(*chains.values()):
                self._refuse(name, "whiten", anchor.NOT_FOUND)
            return
        anchors: dict[str, Anchor] = {}
        for first, members in chains.items():
            is_demanded = any(self._requests[name] for name in members)
            if not is_demanded and (reason := anchor.reason_not_to_whiten(found[first])):
                for name in members:
                    self._refuse(name, "whiten", reason)
            else:
                anchors[first] = found[first].path
        whitened = [name for first in anchors for name in chains[first]]
        self.plan = replace(self._with(whitened, "whiten"), anchors=anchors)

    def pack(self) -> None:
        self.plan = self._with(self._candidates("pack"), "pack")

    def verdicts(self) -> dict[str, str]:
        """For each continuous latent in a loop, its method and why it got no earlier one."""
        verdicts = {}
        for name, reasons in self._reasons.items():
            by_reason: dict[str, list[str]] = {}
            for method, reason in reasons.items():
                by_reason.setdefault(reason, []).append(method)
            parts = [
                f"cannot {' or '.join(methods)}: {reason}" for reason, methods in by_reason.items()
            ]
            if self._requests[name] is False:
                parts = ["its annotation asks for that"]
            because = f" ({'; '.join(parts)})" * bool(parts)
            verdicts[name] = f"{self.plan.methods.get(name, 'left alone')}{because}"
        return verdicts
