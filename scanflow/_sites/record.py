"""The record of a site, as it passes out of steps and branches towards a trace.

A NumPyro message becomes a `Site` when the body that holds it has been traced
(`site_from_message`). Each enclosing branch then masks the record, and each loop gives it a leading
time axis (`stack_site`), until `publish` turns it back into a message.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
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
# The key that marks the message of a final-state site, which stands for the last state of a chain
# that was summed out.
LAST_STATE = "_scanflow_last_state"
# The key in `Site.results` of the site's log density before any mask outside an accelerated model.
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
    """What the handlers did to a message that the message itself does not show.

    A *short series* is a supplied value that covers only the first steps of its loop.

    Attributes:
        given: A value supplied from outside, which dead entries keep too.
        prefixes: The short series still to be laid over the drawn value, as `(applies, value)`.
        is_given: Where `given` applies, or None if it does everywhere.
        is_scored: Where a short series of observations adds to the density.
        unconstrained: The unconstrained coordinates from which the value was computed.
        is_gibbs_state: The site looks observed, but is a latent that a Gibbs kernel conditions on.
        is_summed_out: The site is discrete, and its loop will sum it out.
        guide: The distribution of the site from which `replay` took the value.
        dead_key: The key from which dead entries are drawn.
        plain_rank: The rank of the value, not counting enumerated axes.
        present: For a site of `observe`, the entries that count, as opposed to gaps.
        data: For a site of `observe`, the data as the user passed them.
        stays_gap: Where the site is drawn, but the step must still see a gap.
        is_gappy: A handler supplied data with masked or missing entries.
        is_supplied: A handler outside the loop supplied the value.
        is_start: That handler is an init strategy.
        method: How an accelerated model treats the site.
        label: Its name in the accelerated model, before any outer `scope` adds a prefix.
        unmasked_fn: Its distribution before the handlers outside the accelerated model acted.
        results: The initial value of `Site.results`.
    """

    given: Array | None = None
    prefixes: list[tuple[Any, Any]] = field(default_factory=list)
    is_given: Any = None
    is_scored: Any = None
    unconstrained: Array | None = None
    is_gibbs_state: bool = False
    is_summed_out: bool = False
    guide: Distribution | None = None
    dead_key: Any = None
    plain_rank: int | None = None
    present: Mask | None = None
    data: Any = None
    stays_gap: Mask | None = None
    is_gappy: bool = False
    is_supplied: bool = False
    is_start: bool = False
    method: Method | None = None
    label: str = ""
    unmasked_fn: Distribution | None = None
    results: dict[str, Array] = field(default_factory=dict)


def notes_of(message: Message) -> Notes:
    return message.setdefault(NOTES, Notes())


class Axis(NamedTuple):
    """The axis that a loop gives its sites."""

    name: str | None
    is_map: bool
    reverse: bool = False
    # The name of the loop's first sample site, which tells apart the loops within one step.
    first_site: str | None = None

    @property
    def order(self) -> tuple[bool, str | None]:
        """The loop's direction and identity, which fix the order of a site's entries."""
        return self.reverse, self.first_site


def times_among(axes: Sequence[Axis]) -> list[int]:
    return [i for i, axis in enumerate(axes) if not axis.is_map]


def outer_loop(axes: Sequence[Axis]) -> Hashable:
    """What identifies the outermost loop over time among these, or None if there is none."""
    times = times_among(axes)
    return tuple(axis.order for axis in axes[: times[0] + 1]) if times else None


@dataclass(frozen=True, eq=False)
class Outside:
    """What ties a site to the handlers outside its step. It may hold tracers of theirs."""

    observers: tuple[Handler, ...] = ()  # the `trace` handlers, or their proxies, that wait for it
    guide: Distribution | None = None  # the distribution of the site that `replay` took it from
    dead_key: Key | None = None  # from which its dead entries are drawn


@dataclass(frozen=True)
class SiteSpec:
    """The static part of a site, which is the same at every step.

    Attributes:
        plate_dims: The batch axes that plates declare, counted from the right.
        traces: The `id` of each real `trace` handler that sees the site.
        time_rank: How many leading axes are time: one for each loop that it has left so far.
        enumerated_rank: How many batch axes, just after time, belong to variables that are
            enumerated outside.
        family: The name of the user's class of distribution.
        choices: The values of a latent with a finite support, if they are known while tracing.
        depth: How many exits precede the site in the body that it left last.
        axes: The axes of the loops that it has left, outermost first.
        is_pooled: A chain was integrated out of its density, so `log_prob` no longer matches `fn`.
        is_misplaced: Branches disagree about which sites and entries come before it.
        is_data: It is an observed site whose data may have gaps.
        method: How an accelerated model treats it.
        label: Its name in the accelerated model.
        open_plates: For the results of a query, the plates whose members have not yet been
            conditioned on each other's evidence.
        covers: The sites whose evidence those results already include.
        output: The key of a side output, which travels like a site but appears in no trace.
    """

    name: str
    plate_dims: frozenset[int] = frozenset()
    traces: frozenset[int] = frozenset()

    time_rank: int = 0
    enumerated_rank: int = 0
    is_sample: bool = False
    is_latent: bool = False
    is_summed_out: bool = False
    family: str = ""
    has_rsample: bool = False
    choices: np.ndarray | None = None
    depth: int = 0
    axes: tuple[Axis, ...] = ()
    is_pooled: bool = False
    is_misplaced: bool = False
    is_data: bool = False
    method: Method | None = None
    label: str = ""
    open_plates: frozenset[int] | None = None
    covers: frozenset[str] = frozenset()
    output: Hashable = None

    @property
    def times(self) -> list[int]:
        """The axes that belong to loops over time, and not to `sf.map`."""
        return times_among(self.axes)

    @property
    def identity(self) -> Hashable:
        """Equal for the records of one site in several branches."""
        return self.name, self.output, self.traces

    def require_one_past(self) -> None:
        """Raise if what precedes the site differs by branch, so "given the past" is ambiguous."""
        if self.is_misplaced:
            raise ValueError(
                f"site '{self.name}' has another past in each branch, since they reach their sites "
                "in different orders or by different loops. Make those agree, or give each "
                "branch's sites their own names."
            )


class Site(NamedTuple):
    """A site's arrays, for one step or stacked over the loops that it has left so far.

    In the result of a traced body, a `Var` stands in the place of each array.

    Attributes:
        message: The fields of NumPyro's message that have no attribute here.
        live: The mask of the live entries, or None if all certainly are. It lines up with the batch
            axes of a sample site, and with the leading axes of a deterministic one.
        log_prob: The log density of `value`. It is 0 at dead entries until the site is finished.
        given: The value that a handler supplied for a latent, which dead entries keep.
        is_given: Where `given` applies, or None if it does everywhere.
        unconstrained: The unconstrained coordinates from which `value` was computed.
        gaps: The entries that were reached but had no data.
        results: What the chains computed for each entry, by name. Each array has one axis after the
            batch axes, and is zero at dead entries.
        unread_log_prob: For a final-state site, a cheaper density to use if nothing depends on it.
        live_total: The sum of `log_prob`, if compaction found it more cheaply.
        summed_over_time: `log_prob` summed over time, for NumPyro's tools that allow no time axis.
    """

    spec: SiteSpec
    message: Message
    value: Traced
    live: Traced = None
    fn: Distribution = None
    log_prob: Traced = None
    support: Constraint = None
    scale: Traced = None
    given: Traced = None
    is_given: Traced = None
    unconstrained: Traced = None
    gaps: Traced = None
    results: dict[str, Traced] = {}  # noqa: RUF012  (never changed in place)
    unread_log_prob: Traced = None
    live_total: Traced = None
    summed_over_time: Traced = None
    outside: Outside = Outside()

    @property
    def batch_rank(self) -> int:
        return len(self.fn.batch_shape)

    def with_spec(self, **changes: Any) -> "Site":
        return self._replace(spec=replace(self.spec, **changes))


def side_output(key: Hashable, value: Traced) -> Site:
    """Wrap a value in a record, so that it is masked and stacked like a deterministic site."""
    return Site(SiteSpec("", output=key), {"type": "deterministic"}, value)


def is_factor(site: Message) -> bool:
    return site["is_observed"] and site["infer"].get("is_auxiliary", False)


def clear_sample_shape(message: Message) -> None:
    """Drop the `sample_shape` of a site whose distribution has been expanded to include it."""
    if message["kwargs"].get("sample_shape"):  # copied only if needed: `do` shares this dict
        message["kwargs"] = {**message["kwargs"], "sample_shape": ()}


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
    """Build the record of a site that ran under `condition`.

    `live` is the mask of `condition`, lined up with the site's batch axes. The log density is
    computed only if a trace waits for the site (`is_traced`), or if it is summed out or
    accelerated. The caller still has to mask the record.
    """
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
        fn = notes.unmasked_fn  # the mask applies instead to the site that holds its coordinates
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
            # `enumerate_support` would compile.
            if type(unwrapped(fn)) in _COUNTING_FROM_ZERO:
                return np.arange(getattr(fn.support, "upper_bound", 1) + 1)
            return np.ravel(unwrapped(fn).enumerate_support(expand=False))
    return None


def stackable(site: Site) -> Site:
    """Pad the site's masks, scale and bounds to full rank, so that they broadcast once stacked."""
    if not site.spec.is_sample:
        return site
    live, is_given, gaps, scale = map_leaves(
        lambda x: with_rank(x, site.batch_rank), (site.live, site.is_given, site.gaps, site.scale)
    )
    support = site.support and supports.stackable(site.support, site.value.ndim)
    return site._replace(live=live, is_given=is_given, gaps=gaps, scale=scale, support=support)


def stack_site(
    site: Site, axis: Axis, length: int, series: Callable[[Var], Any], fixed: Callable[[Var], Any]
) -> Site:
    """Give one step's site a leading time axis.

    `series(var)` returns a value stacked over all steps. `fixed(var)` returns the value if it is
    the same at every step, and otherwise None. Such a parameter, bound or scale is stored only
    once.
    """

    def once_if_fixed(var: Var) -> Array:
        value = fixed(var)
        return series(var) if value is None else value

    stacked = map_leaves(series, site._replace(message={}, fn=None, support=None, scale=None), Var)
    if site.spec.is_sample:
        template, leaves = Template.split(site.fn, Var)
        axes = tuple(0 if fixed(var) is None else None for var in leaves)
        stacked = stacked._replace(
            fn=Stacked(template, list(map(once_if_fixed, leaves)), axes, length)
        )
    message, support, scale = map_leaves(
        once_if_fixed, (site.message, site.support, site.scale), Var
    )
    stacked = stacked._replace(message=message, support=support, scale=scale)
    return stacked.with_spec(time_rank=site.spec.time_rank + 1, axes=(axis, *site.spec.axes))


def with_enumerated_axes(site: Site, mask_shape: tuple[int, ...]) -> Site:
    """Insert axes after the site's time axes, so that it broadcasts with an enumerated predicate.

    The site's `fn` becomes a `Total`, which keeps only its log density.
    """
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
