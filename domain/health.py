"""A GPU's faults, and the driver events that cause them."""

from dataclasses import dataclass

from gpuyard.api.health import FaultKind, XidClass
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import names


@dataclass(frozen=True)
class DriverEvent:
    """Something that a driver reports once, such as an Xid error. No later query can find it again."""

    address: str
    kind: FaultKind
    message: str
    xid: int | None = None
    xid_class: XidClass | None = XidClass.HARDWARE
    """The class in the vendor's table, or None if the table does not have the Xid."""
    partition_ids: tuple[int, ...] = ()
    """If the event is about one partition, the driver's IDs for it: a prefix of `Partition.ids`."""
    device: str | None = None
    """That partition's device name, once the agent has found it. None means the whole GPU."""


@dataclass(frozen=True)
class HealthFault:
    """A reason for a GPU to be out of service. `health.json` stores these fields under their names."""

    id: str
    kind: FaultKind
    message: str
    since: float
    epoch: str
    """The boot, and the binding of the driver, in which the fault was last seen."""
    xid: int | None = None
    device: str | None = None
    """The name of the one partition that has the fault. None means the whole GPU."""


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
