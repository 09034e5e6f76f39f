"""Leaving out one person at a time, with the latents that are that person's alone.

People are independent given the latents that they share. So a person's density given all the others
is the sum of their terms given the past, once their own latents are integrated over as well.
"""

from typing import TYPE_CHECKING

import numpy as np

from scanflow._posterior import pointwise
from scanflow._posterior.arviz import Axes
from scanflow._posterior.dataflow import indices_along

if TYPE_CHECKING:
    from scanflow._posterior.posterior import Posterior


def terms_by_unit(posterior: "Posterior", axes: Axes, unit: str) -> tuple[str, np.ndarray]:
    """Return a joint name for the observed sites, and their log density as `(draws, people)`."""
    filtering = posterior._filtering
    info, places = filtering.info, axes.places_of(unit, filtering.info)
    sites = {name: info.sites[name] for name in places}
    if any(site.kind == "latent" for site in sites.values()):
        latents = {name: indices_along(x.shape or (), places[name]) for name, x in sites.items()}
        people = posterior._dataflow.people_through(latents, unit)
    else:
        people = {name: indices_along(x.batch_shape, places[name]) for name, x in sites.items()}

    # The steps of a loop have an order, and each is given those before it.
    if not any(places[name] in x.times for name, x in sites.items() if name in people):
        own = posterior._dataflow.personal_latents(people, axes.sizes[unit], unit)
        read = frozenset().union(*(info.densities_read[name] for name in [*people, *own]))
        if shared := (read & filtering.hidden) - own.keys():
            raise ValueError(
                f"every {unit} reads the hidden site '{min(shared)}', so one {unit} cannot be left "
                "out exactly. Compare models by their terms given the past, without `unit`."
            )
        if own.keys() - filtering.hidden:
            filtering = posterior._plan_filtering(people | own)

    terms = posterior._run("log_likelihood", 0, *pointwise.given_the_past(filtering))
    totals = np.zeros(
        (posterior._contents.size, axes.sizes[unit]), np.result_type(*(terms[x] for x in people))
    )
    for name, owners in people.items():
        for total, own_terms in zip(totals, terms[name], strict=True):
            total += np.bincount(owners.ravel(), own_terms.filled(0).ravel(), len(total))
    return "_and_".join(people), totals
