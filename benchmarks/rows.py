"""A row of the benchmark: one measure, taken for scanflow and for its peers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Measure(NamedTuple):
    """`costs` maps contenders to one figure each, lower being better. `show` adds the unit."""

    costs: Callable[[Sequence[Any]], Sequence[float]]
    show: Callable[[float], str]


class Peer(NamedTuple):
    """`target` is the largest acceptable ratio of scanflow's cost to this peer's."""

    contender: Any
    target: float | None = None


class Comparison(NamedTuple):
    peer: str
    our_cost: float
    peer_cost: float
    target: float | None

    @property
    def advantage(self):
        if self.our_cost == 0:
            return math.inf if self.peer_cost else 1.0
        return self.peer_cost / self.our_cost

    @property
    def met(self):
        return None if self.target is None else self.our_cost <= self.target * self.peer_cost


@dataclass(frozen=True)
class Row:
    """Nothing is compiled or timed until `run`, so rows are cheap to list and filter."""

    name: str
    measure: Measure
    ours: Any
    peers: Mapping[str, Peer]

    def run(self) -> list[Comparison]:
        contenders = [self.ours, *(peer.contender for peer in self.peers.values())]
        our_cost, *peer_costs = self.measure.costs(contenders)
        return [
            Comparison(name, our_cost, cost, peer.target)
            for (name, peer), cost in zip(self.peers.items(), peer_costs, strict=True)
        ]
