"""What we know about one GPU. An unknown value is None, never 0 or empty."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from gpuyard.api.limits import MAX_SHARES
from gpuyard.domain.partitioning import Partition, Partitioning
from gpuyard.domain.pci import PciDevice

MIB = 2**20


class UnavailableReason(StrEnum):
    NO_DRIVER = "NoDriver"
    DRIVER_UNUSABLE = "DriverUnusable"
    LOST = "Lost"
    HUNG = "Hung"
    DRIVER_HUNG = "DriverHung"
    """The driver as a whole does not answer, which is no card's fault."""
    PARTITIONED = "Partitioned"
    RELEASED = "Released"
    FABRIC_NOT_READY = "FabricNotReady"


@dataclass(frozen=True)
class Unavailability:
    """Why a GPU cannot be handed to a pod."""

    kind: UnavailableReason
    message: str


OFF_BUS = Unavailability(UnavailableReason.LOST, "it is no longer on the PCI bus")
RELEASED = Unavailability(UnavailableReason.RELEASED, "the agent has let go of its driver, for maintenance")


@dataclass(frozen=True)
class PowerLimits:
    """In watts."""

    least: int | None = None
    most: int | None = None
    current: int | None = None
    enforced: int | None = None


@dataclass(frozen=True)
class Sharing:
    """Among claims that know nothing of each other. One of the two is set."""

    shares: int | None = None
    memory_mib: int | None = None
    """What a claim gets that names no amount."""

    def replicas(self, total_mib: int | None) -> int:
        """0 if it goes by memory, and that is unknown."""
        if self.shares or not (total_mib and self.memory_mib):
            return self.shares or 0
        return min(max(total_mib // self.memory_mib, 1), MAX_SHARES)


@dataclass(frozen=True)
class Gpu:
    vendor: str
    pci: PciDevice
    type: Literal["gpu", "vf"] = "gpu"
    parent: str | None = None
    """The address of a virtual function's card."""
    uuid: str | None = None
    serial: str | None = None
    """The board's: two GPUs may share one."""
    chassis_serial: str | None = None
    product_name: str | None = None
    architecture: str | None = None
    memory_mib: int | None = None
    memory_source: str | None = None
    integrated: bool | None = None
    """Whether it is a part of the CPU, with no memory of its own. Only Intel's adapter tells."""
    driver_version: str | None = None
    """As the driver spells it, which is rarely SemVer."""
    compute_capability: str | None = None
    compute_api_version: str | None = None
    link_group: str | None = None
    """Set only on GPUs that are linked to another."""
    fabric_clique: str | None = None
    fabric_obstacle: str | None = None
    """Why its fabric is not up. None on a card that has no fabric."""
    firmware: Mapping[str, str] = field(default_factory=dict)
    """Versions, by the vendor's name for each part."""
    power: PowerLimits = PowerLimits()
    partitioning: Partitioning | None = None
    """None on a card that cannot be partitioned."""
    virtual: bool | None = None
    """Whether it is a guest's share of a hypervisor's card."""
    nodes: tuple[str, ...] = ()
    """Its own device nodes, as paths in a container."""
    details: Mapping[str, str | bool] = field(default_factory=dict)
    """Facts that only this vendor's dialect reads."""
    vfio_obstacle: str | None = None
    """Why it could not be rebound. Looked at only where that is allowed."""
    host_driver: bool | None = None
    """Whether the host itself has the user-space driver installed, and not a container."""
    problem: Unavailability | None = None

    # The rest is set where this stands for a device that a pod can have.
    partition: Partition | None = None
    passthrough: bool = False
    """Whether it is only for a virtual machine."""
    sharing: Sharing | None = None
    replica: int | None = None
    """Which share it is, where a share has to be a device of its own."""
    counted: bool = False
    """Whether it shares counters with the card's other forms."""
    classes: str = ""
    """The token of its GPUClasses."""

    @property
    def consumable(self) -> bool:
        """Whether several claims can have this one device."""
        return self.sharing is not None and self.replica is None

    @property
    def partitions(self) -> Sequence[Partition]:
        return self.partitioning.partitions if self.partitioning else ()

    @property
    def device_memory_mib(self) -> int | None:
        total = self.partition.profile.memory_mib if self.partition else self.memory_mib
        portion = self.sharing and self.replica is not None and self.sharing.memory_mib
        return min(total, portion) if total and portion else total

    @property
    def address(self) -> str:
        return self.pci.address

    @property
    def on_bus(self) -> bool:
        """False for a card that is only remembered."""
        return self.problem != OFF_BUS

    @property
    def responsive(self) -> bool:
        return not self.problem or self.problem.kind is UnavailableReason.PARTITIONED

    @property
    def identity(self) -> Literal["card", "slot"]:
        """Whether we would notice a like-for-like swap."""
        return "card" if self.uuid or self.serial else "slot"


@dataclass(frozen=True)
class MachineInfo:
    """The computer that the GPUs are in."""

    product_name: str | None = None
    bare_metal: bool | None = None
    os: str | None = None
    kernel: str | None = None
