"""The vendor-neutral model of one GPU. An unknown value is None, and never 0 or an empty string."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from gpuyard.api.limits import MAX_SHARES
from gpuyard.domain.partitioning import Partition, Partitioning
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.plugin_config import PluginConfig

MIB = 2**20


class UnavailableReason(StrEnum):
    """Why a GPU cannot be given to a pod. The values appear in conditions and Events."""

    NO_DRIVER = "NoDriver"
    DRIVER_UNUSABLE = "DriverUnusable"
    LOST = "Lost"
    HUNG = "Hung"
    DRIVER_HUNG = "DriverHung"
    """The driver as a whole does not answer, which is not the fault of any one GPU."""
    PARTITIONED = "Partitioned"
    RELEASED = "Released"
    FABRIC_NOT_READY = "FabricNotReady"


@dataclass(frozen=True)
class Unavailability:
    """Why a GPU cannot be given to a pod."""

    kind: UnavailableReason
    message: str


OFF_BUS = Unavailability(UnavailableReason.LOST, "it is no longer on the PCI bus")
RELEASED = Unavailability(UnavailableReason.RELEASED, "the agent has released its driver, for maintenance")


@dataclass(frozen=True)
class PowerLimits:
    """A GPU's power limits, in watts."""

    least: int | None = None
    most: int | None = None
    current: int | None = None
    enforced: int | None = None


@dataclass(frozen=True)
class Sharing:
    """How a device is shared among unrelated claims. Exactly one of `shares` and `memory_mib` is set."""

    shares: int | None = None
    memory_mib: int | None = None
    """The memory that a claim gets if it asks for no amount."""
    by_plugin_config: bool = False
    """Whether the node's device plugin config asks for it, and not a GPUPartitionLayout."""

    def replicas(self, total_mib: int | None) -> int:
        """Return how many claims can share the device. That is 0 if it depends on an unknown memory size."""
        if self.shares or not (total_mib and self.memory_mib):
            return self.shares or 0
        return min(max(total_mib // self.memory_mib, 1), MAX_SHARES)


@dataclass(frozen=True)
class Gpu:
    """A GPU as a scan found it.

    A copy with the last group of fields set describes one device that is advertised for the GPU.
    """

    vendor: str
    pci: PciDevice
    type: Literal["gpu", "vf"] = "gpu"
    parent: str | None = None
    """For a virtual function, the PCI address of its physical GPU."""
    uuid: str | None = None
    serial: str | None = None
    """The serial number of the board, which two GPUs may share."""
    chassis_serial: str | None = None
    product_name: str | None = None
    architecture: str | None = None
    memory_mib: int | None = None
    memory_source: str | None = None
    integrated: bool | None = None
    """Whether the GPU is part of the CPU, with no memory of its own. Only Intel's backend reports this."""
    driver_version: str | None = None
    """The version as the driver spells it, which is rarely a semantic version."""
    compute_capability: str | None = None
    compute_api_version: str | None = None
    link_group: str | None = None
    """The name that directly linked GPUs share. None if this GPU is linked to no other."""
    fabric_clique: str | None = None
    fabric_obstacle: str | None = None
    """Why the GPU's NVLink fabric is not up. None if it is up, or if the GPU has no fabric."""
    firmware: Mapping[str, str] = field(default_factory=dict)
    """The firmware versions, by the vendor's name for each component."""
    power: PowerLimits = PowerLimits()
    partitioning: Partitioning | None = None
    """None if the GPU cannot be partitioned."""
    virtual: bool | None = None
    """Whether this is a virtual machine's share of a hypervisor's GPU (a vGPU)."""
    nodes: tuple[str, ...] = ()
    """The GPU's own device nodes, as paths in a container."""
    details: Mapping[str, str | bool] = field(default_factory=dict)
    """Facts that only this vendor's profile reads."""
    vfio_obstacle: str | None = None
    """Why the GPU could not be bound to VFIO. It is checked only where rebinding is allowed."""
    host_driver: bool | None = None
    """Whether the user-space driver is installed on the host itself, and not in a driver container."""
    problem: Unavailability | None = None
    plugin_config: PluginConfig | None = None
    """The device plugin config that the node follows. Only a GPU as its PhysicalGPU describes it has one."""

    # The remaining fields are set only on a copy that stands for a device which a pod can be allocated.
    partition: Partition | None = None
    passthrough: bool = False
    """Whether the device is only for passthrough to a virtual machine."""
    sharing: Sharing | None = None
    replica: int | None = None
    """The number of the share, where each share has to be advertised as a device of its own."""
    counted: bool = False
    """Whether the device consumes counters that it shares with the GPU's other devices."""
    classes: str = ""
    """The token that says which GPUClasses the device is in."""
    extended_resource: str | None = None
    """The resource that reaches the device under DRA, if its vendor's class for whole GPUs does not say."""

    @property
    def consumable(self) -> bool:
        """Whether several claims can be allocated this one device."""
        return self.sharing is not None and self.replica is None

    @property
    def layout_sharing(self) -> Sharing | None:
        """The sharing, unless it is the device plugin config that asks for it."""
        return None if self.sharing and self.sharing.by_plugin_config else self.sharing

    @property
    def partitions(self) -> Sequence[Partition]:
        return self.partitioning.partitions if self.partitioning else ()

    @property
    def device_memory_mib(self) -> int | None:
        """The memory of the device: that of the GPU, the partition or the share."""
        total = self.partition.profile.memory_mib if self.partition else self.memory_mib
        if total and self.replica is not None and self.sharing and self.sharing.memory_mib:
            return min(total, self.sharing.memory_mib)
        return total

    @property
    def address(self) -> str:
        return self.pci.address

    @property
    def on_bus(self) -> bool:
        """False for a GPU that has gone and is only remembered."""
        return self.problem != OFF_BUS

    @property
    def responsive(self) -> bool:
        """Whether the driver answers for the GPU, which may be unavailable only because it is partitioned."""
        return not self.problem or self.problem.kind is UnavailableReason.PARTITIONED

    @property
    def identity(self) -> Literal["card", "slot"]:
        """`card` if we would notice a swap for another board of the same model, and otherwise `slot`."""
        return "card" if self.uuid or self.serial else "slot"


@dataclass(frozen=True)
class MachineInfo:
    """The computer that the GPUs are in."""

    product_name: str | None = None
    bare_metal: bool | None = None
    os: str | None = None
    kernel: str | None = None
