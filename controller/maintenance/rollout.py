"""What the engine is given to do."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.eviction import EvictionRules
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.config import Installation
from gpuyard.controller.disruption.drainer import EvictionPermission
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceState

EMPTY_STATE = MaintenanceState()

NodeAction = Callable[[str, ActiveMaintenance], Awaitable[str | None]]
"""Called for a node until it returns no blocker, also after a restart. It may raise Failure."""
WaitReasons = Mapping[tuple[str, str], str]
"""By owner and node, why work has not started."""


class MaintenanceFailed(Exception):
    """Of a node's maintenance, where a GpuyardError is only tried again."""


class MaintenancePostponed(Exception):
    """A pod that must not be evicted has turned up, so the node is given back until that pod has gone."""


@dataclass(frozen=True)
class DrainOptions:
    """Which pods may be evicted, and how long they have. 0 is for ever."""

    timeout_seconds: int = 0
    evicts: bool = True
    force: bool = False
    delete_empty_dir: bool = False
    selector: str = ""
    skipped_namespaces: Collection[str] = ()
    skip_label: str | None = None
    section: str = ""
    """The path of the section that has `force` and `deleteEmptyDir`."""

    def allowing(self, rules: EvictionRules, section: str) -> "DrainOptions":
        return replace(self, force=rules.force, delete_empty_dir=rules.delete_empty_dir, section=section)

    @property
    def permission(self) -> EvictionPermission:
        return EvictionPermission(self.force, self.delete_empty_dir, self.section)


@dataclass(frozen=True)
class RolloutStrategy:
    canaries: int = 0
    hold_after_canaries: bool = False
    paused: str | None = None
    """Why no further node starts."""
    max_parallel: int | None = None
    max_unavailable: int | None = None
    """Among `Rollout.nodes`, whatever made them so."""
    job_selector: str = ""
    job_timeout: int = 0
    gpu_drain: DrainOptions = DrainOptions()
    node_drain: DrainOptions | None = None
    """Of the node's other pods too, if `removal` runs out of time."""
    action_timeout: int = 0
    return_timeout: int = 300
    keeps_failed: bool = False
    """A failed node stays cordoned, and keeps its place. Otherwise it is given back."""
    stops_at_failure: bool = False
    taint: str | None = None
    steps: Sequence[MaintenanceStep] = tuple(MaintenanceStep)
    """The steps that a node goes through, in their usual order."""
    cordons: bool = True
    """Off, the node stays schedulable and its agent goes on offering its GPUs."""
    needs_idle: bool = False
    """A node starts only while no pod has the task's GPUs."""


@dataclass(frozen=True)
class NodeTask:
    slots: Sequence[str]
    """The GPUs whose pods have to go."""
    subject: str = ""
    heals: Sequence[str] = ()
    """The GPUs that must work afterwards, though they did not before."""
    needs_ready_node: bool = True
    """Off, the task only clears an earlier failure from the record, so its node may be down."""


@dataclass(frozen=True)
class Rollout:
    owner: str
    revision: str
    vendor: str
    strategy: RolloutStrategy
    tasks: Mapping[str, NodeTask]
    """By node. One that is under way and has no task any longer is given back."""
    action: NodeAction
    nodes: Collection[str] = ()
    """All that it concerns, done or not."""
    retry: str = ""
    verify_gpu: Callable[[PhysicalGpuView, ActiveMaintenance], str | None] = lambda *_: None
    """Why a GPU that has come back is still not as it should be."""
    held: str | None = None
    """Why a node that is under way neither goes on nor is given back."""


@dataclass(frozen=True)
class FleetSnapshot:
    """The cluster at the start of a pass."""

    spec: PolicySpec
    installation: Installation
    nodes: Mapping[str, NodeView]
    gpus_by_node: Mapping[str, Sequence[PhysicalGpuView]]
    states: Mapping[str, MaintenanceState]
    """It follows the engine's own writes."""
    gpus_in_use: Collection[str] = field(default_factory=set)
    """The names of the slots that pods or claims have."""

    def vendor_gpus(self, node: str, vendor: str) -> list[PhysicalGpuView]:
        return [
            s for s in self.gpus_by_node.get(node, ()) if s.gpu and s.gpu.vendor == vendor and s.gpu.on_bus
        ]

    def state(self, node: str) -> MaintenanceState:
        return self.states.get(node, EMPTY_STATE)

    def active(self, node: str, owner: str) -> ActiveMaintenance | None:
        return found if (found := self.state(node).current) and found.owner == owner else None


def pci_addresses(slots: Collection[PhysicalGpuView]) -> list[str]:
    return sorted(slot.gpu.address for slot in slots if slot.gpu)
