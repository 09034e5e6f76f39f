"""The latents that a model needs draws of, and whether some draws are of them."""

from collections.abc import Container, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers

from scanflow._compat.numpyro_internals import Message
from scanflow._control.decoding import Model
from scanflow._ir.graph import Var, new_input, stage
from scanflow._ir.trees import is_float, leaves_of
from scanflow._marginal.accelerator import AsWritten
from scanflow._sites.record import choices_of, full_shape
from scanflow._tracing.frame import isolated
from scanflow._tracing.study import Marker, Study
from scanflow._types import Array, PyTree, Shape
from scanflow._warn import warn


class Survey(NamedTuple):
    shapes: dict[str, Shape]  # of the latents and the params
    optional: set[str]  # those that can be summed out, and the params
    params: dict[str, PyTree]  # those at their initial values, with a `Var` for each array
    random_params: set[str]  # those of them that the seed decides
    has_marginalised_sites: bool

    def checked(self, draws: Mapping[str, ArrayLike]) -> tuple[dict[str, np.ndarray], int]:
        """The draws of these latents, and how many there are."""
        if missing := [name for name in self.shapes if name not in {*draws, *self.optional}]:
            raise ValueError(
                f"the draws lack the latent {', '.join(map(repr, missing))}, which is neither "
                "summed nor integrated out. Pass all of `get_samples()`, and the model that was "
                "fitted. Coordinates do not stand for their site; `Predictive` turns them into it."
            )
        found = {name: np.asarray(draws[name]) for name in self.shapes if name in draws}
        for name, values in found.items():
            shape = self.shapes[name]
            if values.ndim != len(shape) + 1 or values.shape[1:] != shape or not len(values):
                if values.ndim == len(shape) + 2:
                    remedy = "Pass the MCMC itself, or `get_samples()` without `group_by_chain`."
                elif values.ndim <= len(shape):
                    remedy = "Give every array a leading axis of draws."
                else:
                    remedy = (
                        "Pass the data that these draws were fitted to, and new data to `forecast`."
                    )
                raise ValueError(
                    f"site '{name}' has shape {shape} on these data, so its draws must have one "
                    f"more axis in front, but they have shape {values.shape}. {remedy}"
                )
        counts = {name: len(values) for name, values in found.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"every site must have equally many draws, but there are {counts}.")
        others = (len(x) for x in jax.tree.leaves(dict(draws)) if np.ndim(x))
        return found, next(iter(counts.values()), None) or next(others, 1)

    def check_params(self, model: Model, drawn: Container[str], may_be_from_svi: bool) -> None:
        """Object to each param that a site reads and that may have had another value in the fit."""
        doubtful = self.params if may_be_from_svi else sorted(self.random_params)
        unset = {name: self.params[name] for name in doubtful if name not in drawn}
        read = _params_read(model, unset) if unset else []
        if random := self.random_params.intersection(read):
            raise ValueError(
                f"the param '{min(random)}' starts at a random value, so the draws do not say what "
                "it was in the fit. Pass `handlers.substitute(model, params)` as the model, with "
                "SVI's params or with values that you also gave to the fit."
            )
        if read:
            warn(
                f"the param '{read[0]}' keeps its initial value. If SVI fitted it, pass "
                "`handlers.substitute(model, svi_result.params)` as the model."
            )


def survey(model: Model) -> Survey:
    shapes: dict[str, Shape] = {}
    optional: set[str] = set()
    unset = set()

    def any_value(site: Message) -> Array | None:
        if site["type"] not in ("sample", "param") or site["value"] is not None:
            return None
        if site.get("is_observed"):
            raise ValueError(
                f"site '{site['name']}' is conditioned on a series shorter than its loop, so some "
                "of it is no data. Fit the span of the data, and give `forecast` the longer one."
            )
        unset.add(site["name"])
        if site["type"] == "param" or site["fn"].support.is_discrete:
            return None
        return site["fn"].support.feasible_like(jnp.zeros(full_shape(site)))

    def run() -> tuple[Array, dict[str, PyTree]]:
        seed, params = new_input(np.uint32(0)), {}
        with watcher, handlers.seed(rng_seed=jax.random.key(seed)), handlers.trace() as trace:
            handlers.substitute(model, substitute_fn=any_value)()
        for name, site in trace.items():
            if name in unset and site["type"] == "sample":
                shapes[name] = full_shape(site)
                optional.update([name] * (choices_of(site["fn"]) is not None))
            elif name in unset and site["type"] == "param":
                params[name] = site["value"]
                if jax.tree_util.all_leaves([site["value"]]):
                    shapes[name] = np.shape(site["value"])
                    optional.add(name)
        return seed, params

    watcher = AsWritten(only_watches=True)
    with isolated():
        graph, (seed, params) = stage(run)
    seeded = graph.descendants(leaves_of(seed, Var))
    random = {name for name, x in params.items() if not seeded.isdisjoint(leaves_of(x, Var))}
    return Survey(shapes, optional, params, random, watcher.has_hidden_sites)


def reached_by_chance(model: Model, names: list[str]) -> set[str]:
    """Those of these sites of which a latent decides what is live."""
    return set(Study(lambda _: AsWritten()(model)()).deciders(names))


def _params_read(model: Model, params: Mapping[str, PyTree]) -> list[str]:
    """Those of these params that a site reads. A module whose weights are sampled reads none."""

    def run(mark: Marker) -> None:
        def marked(name: str, leaf: Array) -> Array:
            leaf = jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, Var) else leaf
            is_fitted = isinstance(leaf, float) or (hasattr(leaf, "dtype") and is_float(leaf))
            return leaf + mark(name) if is_fitted else leaf

        # Substituted, since a module that finds no param makes one and uses its own copy.
        values = {name: jax.tree.map(partial(marked, name), x) for name, x in params.items()}
        with AsWritten(), handlers.substitute(data=values):
            model()

    try:
        study = Study(run)
    except jax.errors.JAXTypeError:  # Python or NumPy reads one
        return list(params)
    read = {name for sources in study.densities_read().values() for name in sources}
    return [name for name in params if name in read or study.deterministics_reading({name})]
