"""The one immutable picture of the node."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL, BindingMode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.cordon import Cordon, cordon_targets
from gpuyard.domain.gpu import RELEASED, Gpu
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.domain.health import HealthFault, affects_device
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.domain.partitions.names import device_name, gpu_name_of
from gpuyard.domain.physicalgpu_status import binding_mode
from gpuyard.kubeletplugin.allocations import (
    ClaimKey,
    ExternalAllocation,
    KubeletUsage,
    PodDevice,
    PodInfo,
    PreparedClaim,
)
from gpuyard.vendors.registry import VENDORS


class PublishedDevice(NamedTuple):
    device: str
    gpu_address: str
    """Its PCI address."""
    tainted: bool


class PhysicalGpuLabels(NamedTuple):
    """What others have written on a card's PhysicalGPU."""

    labels: Mapping[str, str]
    orphaned: bool = False


@dataclass(frozen=True)
class NodeState:
    """What has not been found out yet is absent or None, and nothing is published on a guess."""

    config: AgentConfig
    mode: Mode | None = None
    gpus: Mapping[str, Sequence[Gpu]] = field(default_factory=dict)
    """By vendor."""
    faults: Mapping[str, Sequence[HealthFault]] = field(default_factory=dict)
    """By PCI address."""
    cordons: Sequence[Cordon] | None = None
    """All of the cluster's."""
    layouts: Sequence[Layout] | None = None
    classes: Sequence[GpuClass] | None = None
    physical_gpus: Mapping[str, PhysicalGpuLabels] | None = None
    """By PCI address. Only the leading agent reads them."""
    custom_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By PCI address, those that people last had on its PhysicalGPU. They hold while that is missing."""
    on_demand_partitions: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By vendor, the names of the partitions that were made for claims."""
    mig_config: str | GpuyardError | None = None
    """The text of the vendor's own, or why it cannot be read."""
    partition_failures: Mapping[str, str] = field(default_factory=dict)
    """By PCI address, why the last try at a layout failed."""
    reset_failures: Mapping[str, str] = field(default_factory=dict)
    """By PCI address, why the last reset for a layout failed."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The Node's."""
    runtime: str | None = None
    """As the Node has it: `containerd://1.7.24`."""
    capability_warnings: Mapping[str, str] = field(default_factory=dict)
    """What the node or the cluster lacks, by reason."""
    claims: Sequence[PreparedClaim] = ()
    """The prepared ones, as of the last look at the checkpoint. Only the checkpoint itself may refuse."""
    stale_claims: frozenset[ClaimKey] | None = frozenset()
    """Those of them that are no longer allocated to their devices."""
    external_allocations: Sequence[ExternalAllocation] | None = None
    uncontested_drivers: frozenset[str] = frozenset()
    """The driver names that no other plugin has."""
    served_drivers: frozenset[str] = frozenset()
    """Those of them under which the kubelet can reach us."""
    drivers_with_slices: Collection[str] | None = None
    """The drivers that have slices for this node, whoever made them."""
    published: Mapping[str, frozenset[PublishedDevice]] = field(default_factory=dict)
    """By vendor, what our slices were last known to have."""
    allocatable_resources: frozenset[str] = frozenset()
    """The device plugin resources of which the Node shows any as allocatable."""
    is_leader: bool = False
    """Whether this is the one agent on the node that publishes."""
    name: str = ""
    uid: str | None = None
    """The Node's."""
    machine: str | None = None
    """The cloud's ID for it."""
    host_port: int | None = None
    """Ours, if we run on the host and not in a pod."""
    usage: KubeletUsage | None = None
    unlisted_devices: frozenset[PodDevice] = frozenset()
    """The uses of our claims that the kubelet does not list."""
    pods: Mapping[str, PodInfo] = field(default_factory=dict)
    """Those that have GPUs, as far as they have been looked up since `usage` last changed."""

    @property
    def scanned(self) -> bool:
        return len(self.gpus) == len(VENDORS)

    @property
    def whole_gpus(self) -> list[Gpu]:
        """Without virtual functions."""
        return [gpu for _, own in sorted(self.gpus.items()) for gpu in own if gpu.type == "gpu"]

    @property
    def observing(self) -> bool:
        """Whether another stack has the GPUs. Until the Node has been read, the agent's flag tells."""
        return (self.mode or self.config.mode) is Mode.NONE

    @property
    def has_synced(self) -> bool:
        """Whether all has been read that could keep a GPU from a pod."""
        read = (
            self.external_allocations,
            self.cordons,
            self.layouts,
            self.classes,
            self.physical_gpus,
            self.stale_claims,
        )
        return None not in read

    def physical_gpu(self, gpu: Gpu) -> PhysicalGpuLabels:
        address = gpu.parent or gpu.address
        return (self.physical_gpus or {}).get(address) or PhysicalGpuLabels(
            self.custom_labels.get(address, {})
        )

    def allows(self, gpu: Gpu) -> bool:
        return (
            self.config.allows(gpu) and self.physical_gpu(gpu).labels.get(EXCLUDE_LABEL, "").lower() != "true"
        )

    def mode_of(self, vendor: str) -> Mode | None:
        return self.mode if vendor in self.config.vendors else Mode.NONE

    def faults_of(self, gpu: Gpu) -> list[HealthFault]:
        """A virtual function has its card's too, and a partition has none of its neighbours'."""
        faults = [*self.faults.get(gpu.address, ()), *self.faults.get(gpu.parent or "", ())]
        if not (part := gpu.partition):
            return faults
        return [
            f for f in faults if affects_device(f.device, gpu, device_name(gpu_name_of(f.device or ""), part))
        ]

    def cordons_on(self, gpu: Gpu) -> list[Cordon]:
        if not self.cordons:
            return []
        parts = [gpu, *(card for card in self.gpus.get(gpu.vendor, ()) if card.address == gpu.parent)]
        names = {target for part in parts for target in cordon_targets(self.name, part)}
        return [cordon for cordon in self.cordons if cordon.target in names]

    def health_problems(self, gpu: Gpu, device: str = "") -> dict[str, str]:
        """All that is wrong with it, or with one of its devices, by kind.

        To be partitioned, passed through or let go of is not.
        """
        found: dict[str, str] = {}
        for fault in (fault for fault in self.faults_of(gpu) if affects_device(fault.device, gpu, device)):
            found[fault.kind] = "; ".join(filter(None, (found.get(fault.kind), fault.message)))
        if (
            gpu.problem
            and gpu.problem != RELEASED
            and not gpu.responsive
            and binding_mode(gpu) is not BindingMode.PASSTHROUGH
        ):
            found |= {} if gpu.problem.message in found.values() else {gpu.problem.kind: gpu.problem.message}
        return found


View = Callable[[NodeState], object]


class StateStore:
    """Holds the current state, and tells its listeners when that changes."""

    def __init__(self, name: str, rules: AgentConfig) -> None:
        self.name = name
        self.state = NodeState(rules, name=name)
        self._listeners: list[tuple[Callable[[], None], View]] = []
        self._seen: dict[int, object] = {}
        """By listener, its view of the current state."""

    def subscribe(self, wake: Callable[[], None], view: View = lambda state: state) -> None:
        self._listeners.append((wake, view))

    def update(self, **changes: Any) -> None:
        before, self.state = self.state, replace(self.state, **changes)
        if before != self.state:
            for number, (wake, view) in enumerate(self._listeners):
                last = self._seen[number] if number in self._seen else view(before)
                self._seen[number] = view(self.state)
                if self._seen[number] != last:
                    wake()
