"""Hidden chains: latents of a loop that are summed out, integrated out or given new coordinates."""

from scanflow._loop import Loop
from scanflow._marginal.chain import Chain
from scanflow._marginal.discrete import DiscreteChain
from scanflow._marginal.gaussian import GaussianChain
from scanflow._marginal.gaussian.whitening import Whitening
from scanflow._tracing.frame import Context

# Each is detached from the loop that those before it have left.
KINDS: tuple[type[Chain], ...] = (Whitening, GaussianChain, DiscreteChain)


def find_chains(context: Context, loop: Loop) -> list[Chain]:
    """The loop's chains. It raises `Retrace` if the step must be traced in another way."""
    return [chain for kind in KINDS if (chain := kind.find(context, loop)) is not None]
