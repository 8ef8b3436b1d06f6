"""Who has which GPU."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuyard.domain.device_config import VfioNodes
from gpuyard.domain.partitions.names import base_name, overlap

ClaimKey = tuple[str, str]
"""Driver and claim UID. The kubelet calls each driver on its own for a claim that mixes them."""


@dataclass(frozen=True)
class PreparedDevice:
    name: str
    admin: bool = False
    uuid: str | None = None
    """The card that was in the slot when the claim was prepared."""
    shared: bool = False
    """Whether the scheduler gave the claim a part of its capacity, and may give the rest to others."""
    mps: int | None = None
    """Which of the claim's daemons serves it."""
    vfio: VfioNodes = VfioNodes.NONE
    extra: Mapping[str, object] = field(default_factory=dict, compare=False)
    portion: float | None = field(default=None, compare=False)
    """How large that part is, where it is shared."""
    request: str | None = None
    """The request that it was allocated for, as `request/subrequest` in a `firstAvailable`."""

    @property
    def is_replica(self) -> bool:
        return "-share-" in self.name

    def conflicts_with(self, other: "PreparedDevice") -> bool:
        exempt = self.admin or other.admin or self._shares_with(other) or other._shares_with(self)
        return not exempt and overlap(self.name, other.name)

    def _shares_with(self, other: "PreparedDevice") -> bool:
        """An amount and a replica of one device meet when the node changes from one form to the other."""
        return self.shared and (other.shared or other.is_replica) and self.name == base_name(other.name)


@dataclass(frozen=True)
class PreparedClaim:
    """A claim that we have prepared and the kubelet has not yet unprepared."""

    driver: str
    uid: str
    namespace: str | None
    name: str | None
    devices: tuple[PreparedDevice, ...]
    extra: Mapping[str, object] = field(default_factory=dict, compare=False)
    """Fields that a later release stored, kept so that a rollback loses nothing."""
    pods: tuple[str, ...] = field(default=(), compare=False)
    """The names of those that it was reserved for when this process prepared it. They are not stored."""
    pod_claim_name: str | None = None
    """What its pod calls the claim, if it was made from a template."""

    @property
    def key(self) -> ClaimKey:
        return self.driver, self.uid

    @property
    def occupied(self) -> set[str]:
        return {device.name for device in self.devices if not device.admin}

    def __str__(self) -> str:
        return f"claim {self.namespace}/{self.name}" if self.name else f"the claim with UID {self.uid}"


@dataclass(frozen=True)
class ExternalAllocation:
    """A device that another DRA driver, or any device plugin, ours too, gave to a pod that is still there."""

    pod: str
    resource: str
    """A DRA driver's name, or a device plugin's resource name."""
    device: str
    claim: tuple[str, str] | None = None

    def __str__(self) -> str:
        giver = "another driver" if self.claim else "a device plugin"
        return f"pod {self.pod}, which got {self.device} of {self.resource} from {giver}"


@dataclass(frozen=True)
class PodDevice:
    """A device that a pod occupies, whoever gave it."""

    pod: str
    """As `namespace/name`."""
    resource: str
    """A DRA driver's name, or a device plugin's resource name."""
    device: str


@dataclass(frozen=True)
class KubeletUsage:
    """As the kubelet lists it."""

    pod_devices: frozenset[PodDevice] = frozenset()
    claims: frozenset[ClaimKey] = frozenset()
    """Those of ours among them."""
    pod_uids: frozenset[str] = frozenset()
    """Of all its pods. Nothing else shows that one was made anew under the same name."""
    containers: frozenset[tuple[PodDevice, str, str]] = frozenset()
    """With the name of each container that has the device, and of its claim if it has one."""


@dataclass(frozen=True)
class PodInfo:
    uid: str | None = None
    workload: str | None = None
    """As `Kind/name`."""
    devices: str | None = field(default=None, compare=False)
    """Its annotation."""


def find_conflict(wanted: PreparedClaim, holds: Iterable[PreparedClaim]) -> str | None:
    """A force-deleted pod frees its claim while its container still runs, so the scheduler can be wrong."""
    for other in holds:
        if other.driver == wanted.driver and other.uid != wanted.uid:  # noqa: SIM102
            if shared := {
                device.name for device in wanted.devices if any(map(device.conflicts_with, other.devices))
            }:
                # Whoever reads this owns the waiting pod, so it does not name another tenant's claim.
                return (
                    f"{min(shared)} is still held by the claim with UID {other.uid}, until its pod has ended"
                )
    return None
