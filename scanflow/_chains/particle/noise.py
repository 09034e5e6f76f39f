"""The handler that makes a step a function of standard normal noise, for the particle filter.

Each latent that the filter integrates over gets its value from inputs of the *host*, the loop whose
steps the filter takes. A latent in an inner loop gets its row of those inputs.

    normal, perhaps after a bijection    loc + scale * noise
    any other location-scale family      loc + scale * g(noise), with a `CORRECTION` of the weight
    few discrete values                  the quantile at Phi(noise)
    anything else                        its own sampler, unless a value is `HELD`

The filter can spread noise evenly and steer it towards the data, which it cannot do for a sampler.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from numpyro import distributions as dist
from numpyro.distributions import Distribution

from scanflow._compat.numpyro_internals import Message
from scanflow._ir.trees import where
from scanflow._predication.gates import reuse
from scanflow._sites.layers import is_masked_off, unwrapped, with_event_axes
from scanflow._sites.location_scale import LocationScale, location_scale
from scanflow._sites.record import choices_of, notes_of
from scanflow._trace import given
from scanflow._trace.frame import Frame, StepHandler
from scanflow._trace.proxies import key_for, planned_shape
from scanflow._types import Array, Key, Shape

# The kinds of latent input. `KEY` is shared by all sites.
NOISE, HELD, IS_HELD, KEY = "noise", "held value", "held mask", "key"
CORRECTION = "correction"  # a key of `Site.results`: a log weight for each coordinate
MOST_CHOICES = 32


def input_name(kind: str, site: str = "") -> str:
    return f"particle {kind} {site}"


class Effort(NamedTuple):
    """How hard one run of the filter works.

    Attributes:
        particles: In each of its two halves. It is a power of two.
        spread: The factor by which a scalar state's particles are wider than its distribution.
        is_guided: Whether the proposal adapts to a step's observations.
    """

    particles: int
    spread: float
    is_guided: bool


class Request(NamedTuple):
    """What the particle filter is to do in one run of a model.

    Attributes:
        latents: The sites to integrate over.
        is_whole: The host is the loop of one step around the whole model. Otherwise it is the
            outermost loop over time.
        seed: The filter's only source of randomness. New draws use the key of the query.
        people: If the members are known to be independent, the member of each entry of each site.
            Only the total of a member's terms then has to be accurate.
        first: The step at which the filter starts. Before it, the latents have the values `before`.
    """

    latents: frozenset[str]
    is_whole: bool
    effort: Effort
    seed: Key
    people: Mapping[str, np.ndarray] | None = None
    first: int = 0
    before: Mapping[str, Array] = {}  # noqa: RUF012  (never changed in place)


class Particles(StepHandler):
    """Computes the values of the requested latents from latent inputs of their host."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request = request

    def process_step(self, msg: Message, loops: list[Frame]) -> None:
        name = msg.get("name")
        if msg["type"] != "sample" or name not in self.request.latents or msg["value"] is not None:
            return
        fn, shape = msg["fn"], planned_shape(msg)
        _require_proper(name, msg)
        kinds = [loop.context.kind for loop in loops]
        host, *inner = loops[0 if self.request.is_whole else kinds.index("loop") :]

        def row(kind: str, dtype: np.dtype) -> Array:
            whole = (*(loop.context.length for loop in inner), *shape)
            series = host.latent_input(input_name(kind, name), jax.ShapeDtypeStruct(whole, dtype))
            return given.step_value(series, shape, inner, name).value

        real, core = np.dtype(jnp.result_type(float)), unwrapped(fn)
        if form := location_scale(getattr(core, "as_standard_normal", fn)):
            value, correction = _from_noise(form, row(NOISE, real))
            if correction is not None:
                batch_shape = shape[: len(shape) - fn.event_dim]
                notes_of(msg).results = {CORRECTION: correction.reshape(*batch_shape, -1)}
        elif (choices := choices_of(core)) is not None and len(choices) <= MOST_CHOICES:
            value = _quantile(core, choices, ndtr(row(NOISE, real)))
        else:
            bits = host.latent_input(input_name(KEY), jax.ShapeDtypeStruct((2,), "uint32"))
            key = key_for(jax.random.wrap_key_data(bits, impl="threefry2x32"), name, inner)
            value = _drawn(core, shape, key, row)
        if self.request.first:
            old, applies = given.step_value(self.request.before[name], shape, loops, name)
            value = where(applies, old, value)
        msg["value"] = value


def _require_proper(name: str, msg: Message) -> None:
    core = unwrapped(msg["fn"])
    is_flat = is_masked_off(msg["fn"]) or isinstance(core, dist.ImproperUniform)
    if is_flat or type(core).sample is Distribution.sample or msg["scale"] is not None:
        raise Unfilterable(
            f"site '{name}' must be integrated over, which needs draws from its prior, but it is "
            "flat, scaled, or has no `sample` method. Give it a proper distribution, or hold it at "
            'its draws with given="others".'
        )


class Unfilterable(ValueError):
    """The particle filter cannot give an accurate answer."""


def _from_noise(form: LocationScale, noise: Array) -> tuple[Array, Array | None]:
    """The site's value, and the log ratio of its prior to the distribution that it has here.

    g(e) = sign(e) sqrt(df (exp(e^2 / df) - 1)) is close to the quantile function of Student's t
    (Wallace, Bounds on Normal Approximations to Student's and the Chi-Square Distributions, 1959).
    """
    core = form.core
    if isinstance(core, (dist.Normal, dist.MultivariateNormal)):
        return form.from_shocks(noise)[0], None
    df = getattr(core, "df", 1.0 if isinstance(core, dist.Cauchy) else 4.0)
    power = jnp.maximum(noise**2 / df, 1e-12)
    stretch = jnp.expm1(power) / power
    value, log_density = form.from_shocks(noise * jnp.sqrt(stretch))
    log_slope = power - jnp.log(stretch) / 2
    return value, log_density + log_slope + (noise**2 + math.log(2 * math.pi)) / 2


def _quantile(core: Distribution, choices: np.ndarray, level: Array) -> Array:
    masses = jnp.exp(core.log_prob(choices.reshape(-1, *[1] * level.ndim)))
    below = masses.cumsum(0)
    # A value of mass zero is never chosen, even if `level` has been rounded to 0 or 1.
    index = ((below <= level * below[-1]) & (below < below[-1])).sum(0)
    return jnp.asarray(choices)[index]


def _drawn(
    core: Distribution, shape: Shape, key: Key, row: Callable[[str, np.dtype], Array]
) -> Array:
    drawn = core.expand(shape[: len(shape) - core.event_dim]).sample(key)
    held = row(HELD, drawn.dtype)
    # A sampler is opaque to the proof that members are independent. That proof follows the second
    # argument of `reuse`, and an entry's density reads all that its distribution depends on.
    reads = jnp.broadcast_to(with_event_axes(core.log_prob(held), core.event_dim), shape)
    return jnp.where(row(IS_HELD, np.dtype(bool)), held, reuse(drawn, reads.astype(drawn.dtype)))
