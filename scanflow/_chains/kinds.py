"""The kinds of chain. A new kind is a subclass of `Chain` and an entry in `KINDS`."""

from scanflow._chains.accelerator import Accelerator
from scanflow._chains.chain import Chain
from scanflow._chains.discrete.chain import DiscreteChain
from scanflow._chains.gaussian.chain import GaussianChain
from scanflow._chains.gaussian.whitening import Whitening
from scanflow._chains.particle.chain import ParticleChain
from scanflow._loop.loop import Loop
from scanflow._trace.frame import Context

# Each is detached from the loop that those before it have left.
KINDS: tuple[type[Chain], ...] = (ParticleChain, Whitening, GaussianChain, DiscreteChain)


def find_chains(context: Context, loop: Loop) -> list[Chain]:
    """The loop's chains. This raises `Retrace` if the step must be traced in another way."""
    chains = [chain for kind in KINDS if (chain := kind.find(context, loop)) is not None]
    taken = {name for chain in chains for name in chain.names}
    left = {
        spec.label: f"it is {spec.family} on these arguments"
        for spec in (site.spec for site in loop.outputs.sites)
        if spec.method and not spec.time_rank and spec.label in loop.latent_inputs.keys() - taken
    }
    if left:
        context.require(Accelerator).refuse(context, left)
    return chains
