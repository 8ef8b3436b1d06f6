"""The records of which claim or pod has which device on this node."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuyard.domain.device_config import VfioNodes
from gpuyard.domain.partitions.names import base_name, is_replica_name, overlap

ClaimKey = tuple[str, str]
"""A driver name and a claim UID. For a claim that mixes drivers, the kubelet calls each one separately."""


@dataclass(frozen=True)
class PreparedDevice:
    name: str
    admin: bool = False
    uuid: str | None = None
    """The UUID of the GPU that was in the PCI slot when the claim was prepared."""
    shared: bool = False
    """Whether the scheduler gave the claim a part of the device's capacity, and may give others the rest."""
    mps: int | None = None
    """Which of the claim's MPS daemons serves the device."""
    vfio: VfioNodes = VfioNodes.NONE
    extra: Mapping[str, object] = field(default_factory=dict, compare=False)
    """Fields that a later release stored. They are kept, so that a rollback loses nothing."""
    portion: float | None = field(default=None, compare=False)
    """The fraction of a shared device that the claim has."""
    request: str | None = None
    """The request that the device was allocated for. In a `firstAvailable` it is `request/subrequest`."""

    @property
    def is_replica(self) -> bool:
        return is_replica_name(self.name)

    def conflicts_with(self, other: "PreparedDevice") -> bool:
        exempt = self.admin or other.admin or self._shares_with(other) or other._shares_with(self)
        return not exempt and overlap(self.name, other.name)

    def _shares_with(self, other: "PreparedDevice") -> bool:
        """An amount and a replica of one device coexist while a node changes between those two forms."""
        return self.shared and (other.shared or other.is_replica) and self.name == base_name(other.name)


@dataclass(frozen=True)
class PreparedClaim:
    """A claim that the agent has prepared and the kubelet has not yet unprepared."""

    driver: str
    uid: str
    namespace: str | None
    name: str | None
    devices: tuple[PreparedDevice, ...]
    extra: Mapping[str, object] = field(default_factory=dict, compare=False)
    """Fields that a later release stored. They are kept, so that a rollback loses nothing."""
    pods: tuple[str, ...] = field(default=(), compare=False)
    """The pods that the claim was reserved for when this process prepared it. They are not stored."""
    pod_claim_name: str | None = None
    """The pod's own name for the claim, if the claim was made from a template."""

    @property
    def key(self) -> ClaimKey:
        return self.driver, self.uid

    @property
    def occupied(self) -> set[str]:
        """The names of the devices that the claim has without admin access."""
        return {device.name for device in self.devices if not device.admin}

    def __str__(self) -> str:
        return f"claim {self.namespace}/{self.name}" if self.name else f"the claim with UID {self.uid}"


@dataclass(frozen=True)
class ExternalAllocation:
    """A device that a pod got from another DRA driver, or from any device plugin, including ours."""

    pod: str
    resource: str
    """A DRA driver's name, or a device plugin's resource name."""
    device: str
    claim: tuple[str, str] | None = None
    """The claim's namespace and name, if the device came from a DRA driver."""

    def __str__(self) -> str:
        source = "another driver" if self.claim else "a device plugin"
        return f"pod {self.pod}, which got {self.device} of {self.resource} from {source}"


@dataclass(frozen=True)
class PodDevice:
    """A device that a pod occupies, whichever plugin allocated it."""

    pod: str
    """The pod's `namespace/name`."""
    resource: str
    """A DRA driver's name, or a device plugin's resource name."""
    device: str


@dataclass(frozen=True)
class KubeletUsage:
    """The devices that are in use, according to the kubelet's pod resources API."""

    pod_devices: frozenset[PodDevice] = frozenset()
    claims: frozenset[ClaimKey] = frozenset()
    """The claims among them that this agent prepared."""
    pod_uids: frozenset[str] = frozenset()
    """The UIDs of all of the node's pods. Nothing else shows that a pod was recreated under the same name."""
    containers: frozenset[tuple[PodDevice, str, str]] = frozenset()
    """Each device with the name of a container that has it, and the name of its claim if there is one."""


@dataclass(frozen=True)
class PodInfo:
    uid: str | None = None
    workload: str | None = None
    """The pod's workload, as `Kind/name`."""
    devices: str | None = field(default=None, compare=False)
    """The value of the pod's devices annotation."""
    static_uid: str | None = None
    """The kubelet's own UID for a static pod, which has no `uid`."""

    @property
    def kubelet_uid(self) -> str | None:
        """The UID that the pod's cgroup has, and under which `kubectl describe` looks for its Events."""
        return self.uid or self.static_uid


def find_conflict(wanted: PreparedClaim, prepared: Iterable[PreparedClaim]) -> str | None:
    """Return why `wanted` cannot have its devices, if another prepared claim has any of them.

    The scheduler can be wrong: a force-deleted pod frees its claim while its containers still run.
    """
    for other in prepared:
        if other.driver != wanted.driver or other.uid == wanted.uid:
            continue
        taken = [device.name for device in wanted.devices if any(map(device.conflicts_with, other.devices))]
        if taken:
            # The owner of the waiting pod reads this, so it does not name another tenant's claim.
            return f"{min(taken)} is still held by the claim with UID {other.uid}, until its pod has ended"
    return None
