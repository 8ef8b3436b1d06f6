"""Counts whether pods that have no node are sure to find room, in whatever order they are scheduled."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from gpuyard.cli.kubectl.commands.migrate.planning.cluster_view import Nodes


@dataclass(frozen=True, eq=False)
class Supply:
    """A resource, or the devices that some claims can choose from."""

    counts: Mapping[str, int] = field(repr=False)
    """By node."""
    is_gpu: bool = False
    is_claimed: bool = False

    def overlaps(self, other: "Supply") -> bool:
        """A claim may take any GPU, whichever resource or other claim could have had it."""
        return self is other or (self.is_gpu and other.is_gpu and (self.is_claimed or other.is_claimed))


class Demand(NamedTuple):
    """What one pod takes, and where it fits."""

    amounts: tuple[tuple[Supply, int], ...]
    nodes: Nodes

    def on(self, nodes: Nodes) -> "Demand":
        return self._replace(nodes=nodes)


class Capacity:
    """Add all pods before asking anything."""

    def __init__(self) -> None:
        self._used: dict[str, Counter[Supply]] = defaultdict(Counter)
        self._unplaced = Counter[Demand]()
        self.shortfall = cache(self._shortfall)
        self._free = cache(self._free_on)
        self._spoiled = cache(self._spoiled_places)

    def add(self, demand: Demand, nodes: Iterable[str], unplaced: int) -> None:
        """Count a pod on each of `nodes`, and `unplaced` pods that need a node."""
        for node in nodes:
            self._used[node].update(dict(demand.amounts))
        if unplaced:
            self._unplaced[_gpus_only(demand)] += unplaced

    def is_overcommitted(self, demand: Demand, node: str) -> bool:
        """Return whether the node's pods have more of these GPUs than the node offers."""
        used = self._used[node]
        return any(
            supply.is_gpu and used[supply] > supply.counts.get(node, 0) for supply, _ in demand.amounts
        )

    def _shortfall(self, demand: Demand, more: int) -> int:
        """Return how many places may be lacking for the unplaced pods, and for `more` pods of this kind."""
        lacking = self._spoiled(_gpus_only(demand)) + more
        for node in demand.nodes:
            if lacking <= 0:
                break
            places = (self._free(supply, node) // amount for supply, amount in demand.amounts)
            lacking -= min(places, default=lacking)
        return max(lacking, 0)

    def _spoiled_places(self, demand: Demand) -> int:
        """Every unplaced pod that could go to these nodes is taken to do so, and to spoil all it can."""
        spoiled = 0
        for rival, pods in self._unplaced.items():
            if not rival.nodes.isdisjoint(demand.nodes):
                places = (
                    -(-taken // amount)
                    for supply, amount in demand.amounts
                    for other, taken in rival.amounts
                    if other.overlaps(supply)
                )
                spoiled += pods * max(places, default=0)
        return spoiled

    def _free_on(self, supply: Supply, node: str) -> int:
        used = sum(amount for other, amount in self._used[node].items() if other.overlaps(supply))
        return max(supply.counts.get(node, 0) - used, 0)


def _gpus_only(demand: Demand) -> Demand:
    return Demand(tuple(entry for entry in demand.amounts if entry[0].is_gpu), demand.nodes)
