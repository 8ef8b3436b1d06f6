"""A GPU's faults and warnings, and the driver events and findings that cause them."""

from dataclasses import dataclass

from gpuyard.api.health import Action, FaultKind, Severity, XidClass
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import names


@dataclass(frozen=True)
class Finding:
    """Something that a periodic check has found wrong with a GPU."""

    severity: Severity
    action: Action
    message: str
    """A clause about the GPU, such as `its PCIe link is narrower than it was`."""
    evidence: str = ""
    """The readings that show it."""


@dataclass(frozen=True)
class GpuProcess:
    """The process that a driver blames for an error."""

    pid: int | None
    """Its ID on the host."""
    name: str
    """A workload chooses this name, so it is a tenant's text."""


@dataclass(frozen=True)
class DriverEvent:
    """Something that a driver reports once, such as an Xid error. No later query can find it again."""

    address: str
    kind: FaultKind
    message: str
    xid: int | None = None
    xid_class: XidClass | None = XidClass.HARDWARE
    """Who is to blame, by the vendor's table. None means that this is uncertain, so the event only warns."""
    partition_ids: tuple[int, ...] = ()
    """If the event is about one partition, the driver's IDs for it: a prefix of `Partition.ids`."""
    device: str | None = None
    """That partition's device name, once the agent has found it. None means the whole GPU."""
    action: Action = Action.RESET
    evidence: str = ""
    """The kernel's line, without the process, because a PhysicalGPU shows it and must name no tenant."""
    process: GpuProcess | None = None
    occurred: float | None = None
    """The wall-clock time of an event that is read later than it happened, while no agent was listening."""
    is_duplicate: bool = False
    """Whether another source has reported the event already. It then only adds its details."""
    count: int = 1
    """How often it has occurred. The repeats in a flood are delivered as one event."""


@dataclass(frozen=True)
class HealthFault:
    """A fault or a warning that a GPU has now. `health.json` stores these fields under their names."""

    id: str
    kind: FaultKind
    message: str
    since: float
    epoch: str
    """The boot, and the binding of the driver, in which the fault was last seen."""
    xid: int | None = None
    device: str | None = None
    """The name of the one partition that has the fault. None means the whole GPU."""
    action: Action = Action.RESET
    evidence: str = ""
    origin: str | None = None
    """For a fault that has followed its card here, the `node/slot` in which it began."""
    expires: float = 0
    """When a warning that an event has raised ends. It is 0 for everything else."""

    @property
    def key(self) -> tuple[FaultKind, int | None, str | None]:
        """Two faults with the same key are one fault."""
        return self.kind, self.xid, self.device


@dataclass(frozen=True)
class CardFault:
    """A fault that the card's record holds against it, wherever the card is."""

    fault: HealthFault
    node: str | None = None
    slot: str | None = None
    """In this slot of `node` the fault began. There, the agent's own state says whether it has ended."""


def affects_device(faulty_device: str | None, gpu: Gpu, allocated: str) -> bool:
    """Return whether a fault of `faulty_device` affects `allocated`, which is a part of the same GPU.

    `allocated` is a DRA device's name or a device plugin's ID. One that names no partition is the whole GPU.
    """
    if faulty_device is None:
        return True
    gpu_name = names.gpu_name_of(faulty_device)
    name = allocated
    if not names.mig_placement(allocated):
        # A device plugin's ID for a partition contains the partition's UUID.
        partition = next((part for part in gpu.partitions if part.uuid and part.uuid in allocated), None)
        name = names.device_name(gpu_name, partition) if partition else gpu_name
    return names.gpu_name_of(name) != gpu_name or names.overlap(faulty_device, name)


@dataclass(frozen=True)
class DeviceTaint:
    key: str
    value: str
    since: str
