"""The one immutable picture of the node, and what it puts on offer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpuyard.api.gpu import Gpu
from gpuyard.kubeletplugin.holds import ForeignHold
from gpuyard.vendors.dialect import Dialect


@dataclass(frozen=True)
class NodeState:
    """What has not been found out yet is absent or None, and nothing is published on a guess."""

    gpus: Mapping[str, Sequence[Gpu]] = field(default_factory=dict)
    """By vendor."""
    foreign: Sequence[ForeignHold] | None = None
    serving: frozenset[str] = frozenset()
    """The driver names that no other plugin has."""
    leading: bool = False
    """Whether this is the one agent on the node that publishes."""


def offer(state: NodeState, dialect: Dialect) -> Sequence[Gpu] | None:
    """The GPUs that the scheduler may allocate; None while that cannot be told."""
    if dialect.vendor not in state.gpus or state.foreign is None:
        return None
    withheld = withheld_gpus(state, dialect)
    return [gpu for gpu in state.gpus[dialect.vendor] if not gpu.problem and gpu.address not in withheld]


def withheld_gpus(state: NodeState, dialect: Dialect) -> dict[str, ForeignHold]:
    """GPUs in use that the scheduler would take for free, as their holders know them by another name."""
    return {
        gpu.address: hold
        for gpu, hold in foreign_holders(state, dialect)
        if (hold.resource, hold.device) != (dialect.driver, dialect.device_name(gpu))
    }


def foreign_holders(state: NodeState, dialect: Dialect) -> list[tuple[Gpu, ForeignHold]]:
    gpus = state.gpus.get(dialect.vendor, ())
    return [
        (gpu, hold)
        for hold in state.foreign or ()
        for gpu in dialect.held_by(hold.resource, hold.device, gpus)
    ]


class Node:
    """Holds the current state, and tells its listeners when that changes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.state = NodeState()
        self.listeners: list[Callable[[], None]] = []

    def update(self, **changes: Any) -> None:
        state = replace(self.state, **changes)
        if state != self.state:
            self.state = state
            for listener in self.listeners:
                listener()
