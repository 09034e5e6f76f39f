"""The chains that `accelerate` plans. Each proves its method again whenever its loop is traced."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp

from scanflow._ir.trees import is_float
from scanflow._loop import Loop, Term
from scanflow._marginal.accelerator import Accelerator, current_accelerator
from scanflow._marginal.chain import Chain
from scanflow._mode import Method
from scanflow._sites.normal import NormalForm
from scanflow._sites.record import BARE, Site
from scanflow._tracing.frame import Context
from scanflow._types import Array, Shape, Shaped


class Place(NamedTuple):
    """A sample site of the step."""

    position: int
    site: Site
    term: Term

    @property
    def form(self) -> NormalForm:
        assert self.term.normal is not None
        return self.term.normal


class PlannedChain(Chain):
    """
    Attributes:
        latents: The chain's own sites, by name.
        readers: The other sites whose densities depend on them.
    """

    method: ClassVar[Method]
    # The classes that its sites' distributions may have, and one word for those.
    families: ClassVar[frozenset[str]]
    law: ClassVar[str]

    def __init__(self, context: Context, loop: Loop, accelerator: Accelerator) -> None:
        pairs = enumerate(zip(loop.outputs.sites, loop.terms, strict=True))
        sites = [Place(i, site, term) for i, (site, term) in pairs if term is not None]
        self.accelerator = accelerator
        self.latents = {
            x.site.info.label: x
            for x in sites
            if x.site.info.method == self.method
            and accelerator.plan.kinds.get(x.site.info.label) is type(self)
            and x.site.info.label in loop.cuts
            and not x.site.info.time_rank
        }
        super().__init__(context, loop, list(self.latents))
        own = {place.position for place in self.latents.values()}
        self.readers = [
            x
            for x in sites
            if x.position not in own
            if self.depends((x.term.whole, x.site.answers.get(BARE), x.site.fn, x.site.value))
        ]

    @classmethod
    def find(cls, context: Context, loop: Loop) -> Self | None:
        accelerator = current_accelerator()
        if accelerator is None or all(cut.choices is not None for cut in loop.cuts.values()):
            return None
        chain = cls(context, loop, accelerator)
        if not chain.names:
            return None
        if not loop.length:
            accelerator.refuse(context, dict.fromkeys(chain.names, "its loop has no steps"))
        if reasons := chain.prove():
            chain.refuse(context, reasons)
        outer = (frame.context.length or 0 for frame in context.loops_under(accelerator))
        accelerator.chains[chain.names[0]] = chain.names, (*outer, *chain.state_shape)
        return chain

    def refuse(self, context: Context, reasons: Mapping[str, str]) -> None:
        sites = (place.site for place in self.readers)
        has_data = any(x.message["is_observed"] and x.info.method is None for x in sites)
        if has_data and self.method == "marginalize":
            self.accelerator.informed.update(reasons)
        self.accelerator.refuse(context, reasons)

    @abstractmethod
    def prove(self) -> dict[str, str]:
        """For each site to which the method cannot apply, the reason."""

    @property
    def state_shape(self) -> Shape:
        return ()

    def absent(self, what: str, like: Shaped, is_last: bool = False) -> Array:
        """`accelerate` has checked that no site reads it, and marks it to find out."""
        marker = self.accelerator.marker
        if marker is not None:
            return jnp.full(like.shape, marker(self.names[0], is_last)).astype(like.dtype)
        return jnp.full(like.shape, jnp.nan if is_float(like) else 0, like.dtype)
