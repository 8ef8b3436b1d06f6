from dataclasses import dataclass

from gpuyard.api.health import FaultKind, XidClass
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import names


@dataclass(frozen=True)
class DriverEvent:
    """Something that a driver announces once."""

    address: str
    kind: FaultKind
    message: str
    xid: int | None = None
    xid_class: XidClass | None = XidClass.HARDWARE
    """None if the vendor's table does not say."""
    partition_ids: tuple[int, ...] = ()
    """The driver's IDs of the one partition that it concerns, as `Partition.ids` begins."""
    device: str | None = None
    """That partition's device name, once the agent has found it. None means the whole card."""


@dataclass(frozen=True)
class HealthFault:
    id: str
    kind: FaultKind
    message: str
    since: float
    epoch: str
    """The boot, and the binding of the driver, in which it was last seen."""
    xid: int | None = None
    device: str | None = None
    """The name of the one partition that it concerns. None means the whole card."""


def affects_device(device: str | None, card: Gpu, held: str) -> bool:
    """Whether a fault or an incident of `device` touches `held`, a part of the same card.

    `held` is a DRA device's name or a device plugin's ID. One that names no partition is the whole card.
    """
    if device is None:
        return True
    card_name = names.gpu_name_of(device)
    by_uuid = (names.device_name(card_name, p) for p in card.partitions if p.uuid and p.uuid in held)
    name = held if names.mig_placement(held) else next(by_uuid, card_name)
    return names.gpu_name_of(name) != card_name or names.overlap(device, name)


@dataclass(frozen=True)
class DeviceTaint:
    key: str
    value: str
    since: str
