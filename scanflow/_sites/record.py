"""The record of one site on its way out of steps and branches, towards a trace."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from scanflow._compat.jax_internals import now_if_possible
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._goal import InferenceMode, Method
from scanflow._ir.graph import Var
from scanflow._ir.trees import Template, map_leaves, with_rank
from scanflow._predication.guards import PathCondition
from scanflow._sites import supports
from scanflow._sites.gaps import family_of
from scanflow._sites.layers import Stacked, Total, is_masked_off, log_prob_at_live, unwrapped
from scanflow._types import Array, Key, Mask, Traced

NOTES = "_scanflow_notes"
# Marks the site that stands for a summed-out loop's last state.
LAST_STATE = "_scanflow_last_state"
# The answer that holds a site's density as an accelerated model sees it, whatever masks it outside.
UNMASKED = "unmasked"
_NUMBERS = (np.ndarray, np.generic, int, float, complex)
_COUNTING_FROM_ZERO = (
    dist.BernoulliLogits,
    dist.BernoulliProbs,
    dist.CategoricalLogits,
    dist.CategoricalProbs,
)
_OWN_FIELDS = frozenset(
    {NOTES, "_original", "fn", "value", "scale", "intermediates", "stop", "done"}
)


@dataclass
class Notes:
    """What the handlers did to a message that the message itself does not show."""

    given: Array | None = None  # a value from outside, which dead entries keep too
    prefixes: list[tuple[Any, Any]] = field(default_factory=list)  # (applies, value), short series
    is_given: Any = None  # where `given` applies, if not everywhere
    is_scored: Any = None  # where a short observation adds to the density
    unconstrained: Array | None = None
    is_gibbs_state: bool = False
    is_summed_out: bool = False
    guide: Distribution | None = None  # the replayed site's distribution
    dead_key: Any = None
    plain_rank: int | None = None  # of the value, less any enumerated axes
    present: Mask | None = None  # the entries that are no gaps, for the sites of `observe`
    data: Any = None  # of `observe`, as the user passed them
    stays_gap: Mask | None = None  # where it is drawn, but the step is to see a gap
    is_gappy: bool = False  # a handler gave it data with masked or missing entries
    is_supplied: bool = False  # whether a handler outside the loop gave it a value
    is_start: bool = False  # whether that handler is an init strategy
    method: Method | None = None
    label: str = ""  # its name in an accelerated model, whatever a `scope` outside makes of it
    unmasked_fn: Distribution | None = None  # before the handlers outside an accelerated model
    results: dict[str, Array] = field(default_factory=dict)  # as those of a `Site`


def notes_of(message: Message) -> Notes:
    return message.setdefault(NOTES, Notes())


class Axis(NamedTuple):
    """The axis that a loop gives its sites."""

    name: str | None
    is_map: bool
    reverse: bool = False
    first_site: str | None = None  # of its sample sites; it tells the loops of one step apart

    @property
    def order(self) -> tuple[bool, str | None]:
        return self.reverse, self.first_site


@dataclass(frozen=True, eq=False)
class Outside:
    """What ties a site to the handlers outside its step. It may hold tracers of theirs."""

    observers: tuple[Handler, ...] = ()  # the `trace` handlers, or their proxies, that wait for it
    guide: Distribution | None = None  # the distribution of the site that `replay` took it from
    dead_key: Key | None = None  # from which its dead entries are drawn


@dataclass(frozen=True)
class SiteSpec:
    """The part of a site that is the same at every step."""

    name: str
    plate_dims: frozenset[int] = frozenset()
    traces: frozenset[int] = frozenset()  # the `id` of each real `trace` handler that sees it

    time_rank: int = 0
    enumerated_rank: int = 0  # batch axes, next to time, of variables enumerated outside
    is_sample: bool = False
    is_latent: bool = False
    is_summed_out: bool = False
    family: str = ""
    has_rsample: bool = False
    choices: np.ndarray | None = None
    depth: int = 0  # how many exits precede it in the innermost body that it has left
    axes: tuple[Axis, ...] = ()  # of the loops around it, outermost first
    is_pooled: bool = False  # a chain was integrated out of its density, which `fn` no longer gives
    is_misplaced: bool = False  # branches differ on which entries come before its own
    is_data: bool = False  # an observed site whose data may have gaps
    method: Method | None = None
    label: str = ""
    # For a hidden chain's answers: the plates whose members have not yet taken each other's
    # evidence, and the sites whose evidence is in them already.
    open_plates: frozenset[int] | None = None
    covers: frozenset[str] = frozenset()
    output: Hashable = None  # the key of a side output, which travels like a site but is none

    @property
    def identity(self) -> Hashable:
        """Equal for the records of one site in several branches."""
        return self.name, self.output, self.traces

    def require_one_past(self) -> None:
        if self.is_misplaced:
            raise ValueError(
                f"site '{self.name}' has another past in each branch, since they reach their sites "
                "in different orders or by different loops. Make those agree, or give each "
                "branch's sites their own names."
            )


class Site(NamedTuple):
    """A site's arrays, in one step or stacked over the loops that it has left so far."""

    spec: SiteSpec
    message: Message  # the fields that have no entry below
    value: Traced
    # None if certainly live. Lines up with a sample's batch, and a deterministic's leading axes.
    live: Traced = None
    fn: Distribution = None
    log_prob: Traced = None  # of `value`, and 0 where dead
    support: Constraint = None
    scale: Traced = None
    given: Traced = None
    is_given: Traced = None
    unconstrained: Traced = None
    gaps: Traced = None  # the entries that were reached and had no data
    # What hidden chains have found for each entry, along one more axis; zeros where dead.
    results: dict[str, Traced] = {}  # noqa: RUF012  (never changed in place)
    # For a chain's last state: the density if nothing reads that state, which costs less.
    unread_log_prob: Traced = None
    live_total: Traced = None  # the sum of `log_prob`, if there is a faster way to it
    summed_over_time: Traced = None  # `log_prob`, for those of NumPyro's tools that know no time
    outside: Outside = Outside()

    @property
    def batch_rank(self) -> int:
        return len(self.fn.batch_shape)

    def with_spec(self, **changes: Any) -> "Site":
        return self._replace(spec=replace(self.spec, **changes))


def side_output(key: Hashable, value: Traced) -> Site:
    return Site(SiteSpec("", output=key), {"type": "deterministic"}, value)


def is_factor(site: Message) -> bool:
    return site["is_observed"] and site["infer"].get("is_auxiliary", False)


def full_shape(message: Message) -> tuple[int, ...]:
    """The shape of a sample site: that of its distribution and its value, broadcast."""
    shape = message["fn"].shape(message["kwargs"].get("sample_shape", ()))
    try:
        return jnp.broadcast_shapes(
            shape, () if message["value"] is None else np.shape(message["value"])
        )
    except ValueError:
        raise ValueError(
            f"site '{message['name']}': a value must broadcast with its distribution, but in one "
            f"step or branch the value has shape {np.shape(message['value'])} and the distribution "
            f"{shape}. Pass one step's data as `obs`, through `xs`."
        ) from None


def site_from_message(
    message: Message,
    is_traced: bool,
    live: Mask | None,
    condition: PathCondition,
    mode: InferenceMode,
) -> Site:
    """The record of a site that ran under `condition`, whose mask lines up with it as `live`."""
    notes = notes_of(message)
    plate_dims = frozenset(frame.dim for frame in message.get("cond_indep_stack", ()))
    spec = SiteSpec(message["name"], plate_dims)
    rest = {key: value for key, value in message.items() if key not in _OWN_FIELDS}
    if "plate_to_scale" in rest:  # its keys, None among them, cannot be sorted
        rest["plate_to_scale"] = OrderedDict(rest["plate_to_scale"])
    if message["type"] == "deterministic":
        return Site(spec, rest, map_leaves(jnp.asarray, message["value"], _NUMBERS))

    shape, fn = full_shape(message), message["fn"]
    batch_shape = shape[: len(shape) - fn.event_dim]
    value = jnp.broadcast_to(jnp.asarray(message["value"]), shape)
    if notes.method is not None and notes.unmasked_fn is not None and is_masked_off(fn):
        fn = notes.unmasked_fn  # its coordinates, which carry its density, are masked instead
    if notes.is_summed_out and mode.callers.is_enum_elbo:
        fn = unwrapped(fn)
    fn = fn if fn.batch_shape == batch_shape else fn.expand(batch_shape)
    log_prob = support = None
    with suppress(NotImplementedError):  # a distribution may offer draws alone
        if is_traced or notes.is_summed_out or notes.method:
            log_prob = log_prob_at_live(fn, value, live, condition, message["intermediates"])
            log_prob = jnp.broadcast_to(log_prob, batch_shape)
    with suppress(NotImplementedError):
        support = fn.support

    is_latent = not message["is_observed"] or notes.is_gibbs_state
    is_data = notes.data is not None or notes.is_gappy
    was_drawn = message["kwargs"].get("rng_key") is not None
    given = notes.given if notes.given is not None or was_drawn else value
    rest["kwargs"] = {**message["kwargs"], "rng_key": None, "sample_shape": ()}
    spec = replace(
        spec,
        is_sample=True,
        enumerated_rank=0 if notes.plain_rank is None else len(shape) - notes.plain_rank,
        is_latent=is_latent,
        is_summed_out=notes.is_summed_out,
        family=family_of(fn),
        has_rsample=fn.has_rsample,
        choices=choices_of(fn) if is_latent else None,
        is_data=is_data and message["is_observed"] and notes.method is None,
        method=notes.method,
        label=notes.label,
    )
    site = Site(spec, rest, value, None, fn, log_prob, support, message["scale"])
    site = site._replace(results=notes.results, outside=Outside((), notes.guide, notes.dead_key))
    if notes.unmasked_fn is not None and log_prob is not None and notes.method in (None, "pack"):
        unmasked = notes.unmasked_fn.expand(batch_shape)
        if is_masked_off(fn):
            log_prob = log_prob_at_live(unmasked, value, live, condition)
        site = site._replace(results={UNMASKED: jnp.broadcast_to(log_prob, batch_shape)[..., None]})
    if is_latent and given is not None:
        given = jnp.broadcast_to(given, shape)
        site = site._replace(
            given=given, is_given=notes.is_given, unconstrained=notes.unconstrained
        )
    return site


def choices_of(fn: Distribution) -> np.ndarray | None:
    """The values of an enumerable distribution, if they are known while tracing."""
    unknown = (NotImplementedError, jax.errors.JAXTypeError)
    with suppress(*unknown), now_if_possible():
        if fn.has_enumerate_support and not fn.event_shape:
            if type(unwrapped(fn)) in _COUNTING_FROM_ZERO:  # asking them would compile
                return np.arange(getattr(fn.support, "upper_bound", 1) + 1)
            return np.ravel(unwrapped(fn).enumerate_support(expand=False))
    return None


def stackable(site: Site) -> Site:
    """`site` with every array at full rank, so that a new leading axis keeps them lined up."""
    if not site.spec.is_sample:
        return site
    rank = site.batch_rank
    return site._replace(
        live=map_leaves(lambda mask: with_rank(mask, rank), site.live),
        is_given=map_leaves(lambda mask: with_rank(mask, rank), site.is_given),
        gaps=map_leaves(lambda mask: with_rank(mask, rank), site.gaps),
        scale=map_leaves(lambda scale: with_rank(scale, rank), site.scale),
        support=site.support and supports.stackable(site.support, site.value.ndim),
    )


def stack_site(
    site: Site, axis: Axis, length: int, series: Callable[[Var], Any], fixed: Callable[[Var], Any]
) -> Site:
    """A step's site over all steps. `fixed` gives a value that never varies, and else None."""

    def compact(var: Var) -> Array:
        value = fixed(var)
        return series(var) if value is None else value

    stacked = map_leaves(series, site._replace(message={}, fn=None, support=None, scale=None), Var)
    if site.spec.is_sample:
        template, leaves = Template.split(site.fn, Var)
        axes = tuple(0 if fixed(var) is None else None for var in leaves)
        stacked = stacked._replace(fn=Stacked(template, list(map(compact, leaves)), axes, length))
    message, support, scale = map_leaves(compact, (site.message, site.support, site.scale), Var)
    stacked = stacked._replace(message=message, support=support, scale=scale)
    return stacked.with_spec(time_rank=site.spec.time_rank + 1, axes=(axis, *site.spec.axes))


def with_enumerated_axes(site: Site, mask_shape: tuple[int, ...]) -> Site:
    """`site`, with room after its time axes for the axes of an enumerated predicate."""
    time_rank = site.spec.time_rank
    missing = max(len(mask_shape) - site.batch_rank + time_rank, 0)
    axes = tuple(range(time_rank, time_rank + missing))

    def widen(tree: Any, rank: int) -> Any:
        return map_leaves(
            lambda x: jnp.expand_dims(x, axes) if x.ndim > rank - time_rank or not time_rank else x,
            tree,
        )

    like_batch = {
        name: getattr(site, name) for name in ("live", "log_prob", "scale", "is_given", "gaps")
    }
    like_value = {name: getattr(site, name) for name in ("value", "given")}
    wide = site._replace(
        **widen(like_batch, site.batch_rank),
        **widen(like_value, site.value.ndim),
        support=widen(
            site.support, site.value.ndim - (site.support.event_dim if site.support else 0)
        ),
        unconstrained=widen(site.unconstrained, 0),
    )
    log_prob = jnp.broadcast_to(
        wide.log_prob, jnp.broadcast_shapes(wide.log_prob.shape, mask_shape)
    )
    wide = wide._replace(log_prob=log_prob, fn=Total(log_prob, site.fn.event_shape))
    is_enumerated = LAST_STATE in site.message  # then its value is meant to have those axes
    return wide.with_spec(enumerated_rank=site.spec.enumerated_rank + missing * (not is_enumerated))
