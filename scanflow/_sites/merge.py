"""Merging the records of a site that appears in several branches."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from scanflow._ir.trees import extend_to, leaves_of
from scanflow._sites import supports
from scanflow._sites.layers import Branched, first_where, with_event_axes
from scanflow._sites.record import Site
from scanflow._types import Array


def merge_sites(
    branches: Mapping[str, Sequence[Site]], primitive: str, broadcast: bool
) -> list[Site]:
    """Return one record per site, given the sites of each branch by its label.

    With `broadcast`, a site's shape may differ between branches, as it does when some have
    enumerated axes.
    """
    groups: dict[Hashable, dict[str, Site]] = {}
    for label, sites in branches.items():
        for site in sites:
            groups.setdefault(site.spec.identity, {})[label] = site
    sequences = [
        [x.spec.identity for x in sites if x.spec.is_sample] for sites in branches.values()
    ]
    order, misplaced = _common_order(list(groups), sequences)
    merged = []
    for key in order:
        group = groups[key]
        first, *others = group.values()
        if others:
            _check_alike(group, primitive, broadcast)
            merge = _merge_samples if first.spec.is_sample else _merge_deterministic
            first = merge([first, *others])
        merged.append(first.with_spec(is_misplaced=True) if key in misplaced else first)
    return merged


def _common_order(keys: list, sequences: list[list]) -> tuple[list, set]:
    """Sort `keys` topologically, so that the order within each sequence is kept.

    If the sequences contradict each other, an order is forced. The second result holds the keys
    that this puts out of order in some sequence.
    """
    order, misplaced = [], set()
    while keys:
        waiting = {key for sequence in sequences for key in sequence[1:]}
        key = next((key for key in keys if key not in waiting), keys[0])
        if key in waiting:
            misplaced |= {x for own in sequences if key in own for x in own[: own.index(key) + 1]}
        order.append(key)
        keys, *sequences = ([x for x in own if x != key] for own in (keys, *sequences))
    return order, misplaced


def _unconstrained_shape(site: Site) -> Any:
    try:
        return biject_to(site.support).inverse_shape(site.value.shape)[site.batch_rank :]
    except NotImplementedError:
        return ()


def _check_alike(group: dict[str, Site], primitive: str, broadcast: bool) -> None:
    """Raise unless the branches agree on a site's kind, shape and kind of support."""
    first = next(iter(group.values()))
    rules: dict[str, Callable[[Site], Any]] = {
        "kind": lambda s: (
            ("observed", "latent")[s.spec.is_latent] if s.spec.is_sample else "deterministic"
        ),
        "number of loops around it": lambda s: s.spec.time_rank,
        "structure": lambda s: jax.tree.structure(s.value),
    }
    if not broadcast:
        rules["shape"] = lambda s: ", ".join(str(x.shape) for x in leaves_of(s.value))
    if first.spec.is_sample:
        rules["event shape"] = lambda s: s.fn.event_shape
        rules["kind of support"] = lambda s: ("continuous", "discrete")[
            bool(s.support and s.support.is_discrete)
        ]
    if first.spec.is_latent:
        rules["unconstrained event shape"] = _unconstrained_shape
    for quality, read in rules.items():
        found = {label: str(read(site)) for label, site in group.items()}
        if len(set(found.values())) > 1:
            listing = " and ".join(f"{text} in {label}" for label, text in found.items())
            raise ValueError(
                f"{primitive}: a site that several branches hold must have one {quality}, but "
                f"'{first.spec.name}' has {listing}. Make them agree, or give the sites different "
                "names."
            )


def _merge_deterministic(sites: list[Site]) -> Site:
    def choose(*values: Any) -> Array:
        if not isinstance(values[0], jax.Array):
            return values[0]
        return first_where(
            [extend_to(s.live, x.ndim) for s, x in zip(sites, values, strict=True)], values
        )

    rank = max(site.live.ndim for site in sites)
    live = reduce(jnp.logical_or, (extend_to(site.live, rank) for site in sites))
    return sites[0]._replace(value=jax.tree.map(choose, *(s.value for s in sites)), live=live)


def _merge_samples(sites: list[Site]) -> Site:
    """Merge a sample site's records. The branches are disjoint, so their log densities add up."""
    # Dead entries take the support of the first branch, so put the one with most values first.
    sizes = [0 if site.spec.choices is None else len(site.spec.choices) for site in sites]
    sites = [sites[i] for i in np.argsort(np.negative(sizes), kind="stable")]
    first, fn = sites[0], Branched([site.fn for site in sites])
    masks = [option.live for option in fn.options]

    def agreed(field: str, merge: Callable[[list[Any]], Any]) -> Any:
        values = [getattr(site, field) for site in sites]
        return None if any(value is None for value in values) else merge(values)

    scales = [1.0 if site.scale is None else site.scale for site in sites]
    same_scale = all(isinstance(s, (int, float)) and s == scales[0] for s in scales)
    value_masks = [with_event_axes(mask, fn.event_dim) for mask in masks]
    choices: list[Any] = [site.spec.choices for site in sites]
    gaps = [site.gaps for site in sites if site.gaps is not None]
    merged = first._replace(
        fn=fn,
        value=fn.choose([site.value for site in sites]),
        live=reduce(jnp.logical_or, (site.live for site in sites)),
        log_prob=agreed("log_prob", sum),
        support=agreed("support", lambda all_: supports.either(masks, all_, fn.event_dim)),
        scale=first.scale if same_scale else first_where(masks, scales),
        given=agreed("given", lambda values: first_where(value_masks, values)),
        unconstrained=agreed("unconstrained", lambda values: values[0]),
        gaps=reduce(jnp.logical_or, gaps) if gaps else None,
        results={
            key: sum(site.results[key] for site in sites if key in site.results)
            for key in sorted({key for site in sites for key in site.results})
        },
    )
    loops = {tuple(axis.order for axis in site.spec.axes) for site in sites}
    return merged.with_spec(
        is_misplaced=len(loops) > 1 or any(site.spec.is_misplaced for site in sites),
        is_pooled=any(site.spec.is_pooled for site in sites),
        is_data=any(site.spec.is_data for site in sites),
        covers=frozenset().union(*(site.spec.covers for site in sites)),
        has_rsample=all(site.spec.has_rsample for site in sites),
        choices=None if any(x is None for x in choices) else reduce(np.union1d, choices),
    )
