"""`accelerate`: choosing, for each latent in a loop, the coordinates that NUTS finds easiest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from scanflow import _marginal
from scanflow._accelerate import anchor
from scanflow._accelerate.model import Accelerated, Trial, absent, study_plan, with_valueless
from scanflow._compat import jax_internals
from scanflow._control.errors import user_facing
from scanflow._ir.trees import leaves_of
from scanflow._marginal.accelerator import Acceleration, Anchor
from scanflow._marginal.gaussian import DEPENDS_ON_SUM
from scanflow._marginal.gaussian.whitening import SEARCH
from scanflow._marginal.planned import PlannedChain
from scanflow._mode import Method
from scanflow._tracing.study import Study

METHODS: tuple[Method, ...] = get_args(Method)


@user_facing
def accelerate(model: Callable, *args: object, **kwargs: object) -> Callable:
    """A model with the same signature and exactly the same posterior, that is faster to sample.

    Each continuous latent in a loop gets the first method that provably applies on these data:
    "marginalize" integrates a linear-Gaussian chain out, "whiten" gives a normal series coordinates
    in which its posterior is nearly standard normal, and "pack" drops the coordinates of dead
    entries. `explain` says what was done and why, and `Posterior` recovers every site.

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
    if not callable(model):
        raise TypeError(f"sf.accelerate takes a model, but got {type(model).__name__}.")
    if jax_internals.is_staging() or any(map(jax_internals.is_tracer, leaves_of((args, kwargs)))):
        raise ValueError(
            "sf.accelerate looks at the data, so they must be concrete. Call it outside jit."
        )
    if isinstance(model, Accelerated):
        model = model.model
    planner = _Planner(partial(model, *args, **kwargs))
    planner.marginalize()
    planner.whiten()
    planner.pack()
    return Accelerated(model, planner.plan, planner.verdicts(), (args, kwargs))


def _kinds(method: Method) -> list[type[PlannedChain]]:
    return [x for x in _marginal.KINDS if issubclass(x, PlannedChain) and x.method == method]


def _kind_for(method: Method, family: str) -> type[PlannedChain] | None:
    return next((x for x in _kinds(method) if x.families.issuperset(family.split(" or "))), None)


class _NoDerivatives(Exception):
    """Whitening takes a step's derivatives in both modes, and up to the third. NUTS needs one."""


@contextmanager
def _differentiating() -> Iterator[None]:
    """The model has run as written, so these errors are JAX's ways to say that it has no rule."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        raise _NoDerivatives(str(error).partition("\n")[0]) from error


class _Planner:
    def __init__(self, model: Callable[[], object]) -> None:
        self._model, self.plan = model, Acceleration()
        self._study = Study(lambda _: model())
        self._reasons: dict[str, dict[str, str]] = {}
        for name, latent in self._study.latents.items():
            request = latent.request
            if request is not None and request is not False and request not in METHODS:
                raise ValueError(
                    f"site '{name}': infer[\"accelerate\"] must be False or one of "
                    f"{', '.join(map(repr, METHODS))}, but got {request!r}."
                )
            if latent.in_loop and latent.unconstrained_shape is not None:
                self._reasons[name] = {}
            elif request:
                self._refuse(name, str(request), "it is not a continuous latent in a loop")
        self._live: dict[str, np.ndarray] = {}
        self._deciders: dict[str, frozenset[str]] = {}

    def _refuse(self, name: str, method: str, reason: str) -> None:
        if self._study.latents[name].request == method:
            raise ValueError(
                f"site '{name}' asks for \"{method}\", which cannot apply: {reason}. Change the "
                "step, or drop the annotation."
            )
        self._reasons[name][method] = reason

    def _candidates(self, method: Method) -> list[str]:
        """The sites that have no method yet, less those that are ruled out at a glance."""
        latents = self._study.latents
        names = [
            n
            for n in self._reasons
            if n not in self.plan.methods and latents[n].request in (None, method)
        ]
        discrete = {name for name, latent in latents.items() if latent.is_enumerable}
        entangled = {
            n for read in self._study.densities_read().values() if read & discrete for n in read
        }
        if method != "marginalize" and names and not self._live and not self._deciders:
            left = [name for name in self._reasons if name not in self.plan.methods]
            self._deciders = self._study.deciders(left)
            self._live = self._study.live_entries([x for x in left if x not in self._deciders])
        for name in names:
            latent = latents[name]
            if method != "pack" and _kind_for(method, latent.family) is None:
                laws = " or ".join(kind.law for kind in _kinds(method))
                self._refuse(name, method, f"it is {latent.family}, not {laws}")
            elif method != "pack" and latent.is_in_map:
                self._refuse(
                    name, method, "it is a parameter of one member of sf.map, not a series"
                )
            elif method != "pack" and name in entangled:
                self._refuse(name, method, DEPENDS_ON_SUM)
            elif latent.is_scaled:
                self._refuse(name, method, "it is scaled or subsampled")
            elif name in self._deciders and method != "marginalize":
                self._refuse(
                    name,
                    method,
                    f"the latent '{min(self._deciders[name])}' decides which entries are live",
                )
            elif method == "pack" and name in self._study.densities_reading(discrete):
                self._refuse(
                    name, method, "its law depends on a discrete latent that is summed out"
                )
            elif method != "marginalize" and not self._live[name].any():
                self._refuse(name, method, "no entry is live")
            elif method == "pack" and self._live[name].all() and latent.request is None:
                self._refuse(name, method, "every entry is live")
        return [name for name in names if method not in self._reasons[name]]

    def _with(self, names: Iterable[str], method: Method) -> Acceleration:
        plan, latents = self.plan, self._study.latents
        plan = replace(plan, methods={**plan.methods, **dict.fromkeys(names, method)})
        moved = [name for name, own in plan.methods.items() if own != "marginalize"]
        return replace(
            plan,
            kinds={
                n: x for n, own in plan.methods.items() if (x := _kind_for(own, latents[n].family))
            },
            shapes={name: latents[name].shape for name in moved},
            unconstrained_shapes={name: latents[name].unconstrained_shape or () for name in moved},
            live={name: self._live[name] for name in moved},
        )

    def _try(self, plan: Acceleration, method: Method) -> Trial:
        """Trace the model under a plan, and note what its loops refuse."""
        with _differentiating() if method == "whiten" else nullcontext():
            trial = study_plan(self._model, plan, 1.0 if method == "whiten" else None)
        for name, reason in trial.refusals.items():
            self._refuse(name, method, reason)
        return trial

    def marginalize(self) -> None:
        names = self._candidates("marginalize")
        # Each pass but the last rules out some sites, since one that is given changes the others.
        while names:
            plan = self._with(names, "marginalize")
            trial = self._try(plan, "marginalize")
            readers = trial.study.densities_read()
            chains = {n: x for n, x in trial.chains.items() if n not in trial.refusals}
            last_shapes = {}
            for first, (members, shape) in chains.items():
                if reader := next(
                    (n for n, read in readers.items() if absent(first, False) in read), None
                ):
                    for name in members:
                        self._refuse(
                            name,
                            "marginalize",
                            f"'{reader}' reads the loop's outputs after it has ended",
                        )
                elif any(absent(first, True) in read for read in readers.values()):
                    last_shapes[first] = shape
            kept = [name for name in names if "marginalize" not in self._reasons[name]]
            if all(set(members) <= set(kept) for members, _ in chains.values()):
                lost = {absent(n, False) for n in chains}
                lost |= {absent(n, True) for n in chains if n not in last_shapes}
                plan = replace(self._with(kept, "marginalize"), last_shapes=last_shapes)
                self.plan = with_valueless(plan, trial.study, lost)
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
        if names:
            trial = self._try(self._with(names, "whiten"), "whiten")
            if kept := [name for name in names if name not in trial.refusals]:
                if kept != names:
                    trial = self._try(self._with(kept, "whiten"), "whiten")
                self._anchor(kept, trial)

    def _anchor(self, names: list[str], trial: Trial) -> None:
        chains = {first: own for first, (own, _) in trial.chains.items() if first in names}
        shapes = {first: trial.study.value_of(first + SEARCH).path for first in chains}
        with _differentiating():
            plan = self._with(names, "whiten")
            found = anchor.find_anchors(self._model, plan, trial.study.latents, shapes)
        anchors: dict[str, Anchor] = {}
        for first, members in chains.items():
            is_demanded = any(self._study.latents[name].request for name in members)
            reason: str | None = (
                "no anchor was found: the density is not finite along any path that was tried"
            )
            if found is not None:
                reason = None if is_demanded else anchor.reason_to_leave(found[first])
            if found is not None and reason is None:
                anchors[first] = found[first].path
            for name in members if reason else ():
                self._refuse(name, "whiten", str(reason))
        self.plan = replace(
            self._with([n for first in anchors for n in chains[first]], "whiten"), anchors=anchors
        )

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
            if self._study.latents[name].request is False:
                parts = ["its annotation asks for that"]
            because = f" ({'; '.join(parts)})" * bool(parts)
            verdicts[name] = f"{self.plan.methods.get(name, 'left alone')}{because}"
        return verdicts
