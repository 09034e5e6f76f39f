"""Who is enumerating discrete latents: NumPyro's `enum` handler, or scanflow's decoder."""

from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
from numpyro.primitives import Messenger

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Handler, Message
from scanflow._regions.frame import real_handlers
from scanflow._sites.record import choices_of

# Under `infer_discrete`, the paths that loops take as given, by the `enum` handler of that call.
DECODED: WeakKeyDictionary[Handler, dict[str, Any]] = WeakKeyDictionary()


class Enumerator(Messenger):
    """Gives each site in `tilts` all its values, along a batch axis of its own.

    Args:
        tilts: For each site, a term to add to the log density of every live entry and value.
        plate_rank: How many batch axes to leave to plates.
        reducer: How loops are to combine the values of a site.
    """

    def __init__(self, tilts: dict[str, Any], plate_rank: int, reducer: Any) -> None:
        super().__init__()
        self.tilts, self.reducer = tilts, reducer
        self.first_available_dim = -plate_rank - 1
        self.dims: dict[str, int] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and wants(self, msg):
            dim = self.dims.setdefault(msg["name"], self.first_available_dim - len(self.dims))
            msg["value"] = jnp.asarray(choices_of(msg["fn"])).reshape((-1,) + (1,) * (-dim - 1))
            msg["done"] = True


def is_enum(handler: Handler) -> bool:
    return isinstance(handler, Enumerator) or numpyro_internals.is_enum(handler)


def enum_handler() -> Handler | None:
    return next(filter(is_enum, reversed(real_handlers())), None)


def wants(enum: Handler, site: Message) -> bool:
    if isinstance(enum, Enumerator):
        return site["name"] in enum.tilts
    return numpyro_internals.wants_enumeration(site)


def plate_rank(enum: Handler) -> int:
    """How many batch axes are left to plates; those further left enumerate variables."""
    return -(enum.first_available_dim or -1) - 1


def axis_name(enum: Handler, dim: int) -> str | None:
    """The site that is enumerated along a batch axis."""
    if isinstance(enum, Enumerator):
        return next((name for name, own in enum.dims.items() if own == dim), None)
    return numpyro_internals.funsor_axis_name(dim)


def support_depends_on_sum(name: str) -> ValueError:
    return ValueError(
        f"site '{name}': the support of a continuous latent may not depend on a variable that is "
        "summed out, since one unconstrained value would then stand for several. Use one site for "
        "each support, or sample the discrete variable with DiscreteHMCGibbs."
    )
