"""What NVIDIA's driver reports, through NVML or in a capture, and its conversion to the neutral `Gpu`.

The readings are sent between processes and stored in selftest bundles, so their field names are fixed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from gpuyard.domain.gpu import Gpu, PowerLimits, Unavailability, UnavailableReason
from gpuyard.domain.partitioning import Partition, Partitioning, PartitionProfile
from gpuyard.domain.partitions.layouts import MIG
from gpuyard.domain.pci import PciDevice, pci_order
from gpuyard.domain.serials import none_if_placeholder

VENDOR = "nvidia"
VENDOR_ID = 0x10DE

_HOPPER = 9.0
# What the driver writes where it has no value, in lower case.
_NO_VALUE = (
    *("", "n/a", "not supported", "unknown", "redacted", "requested functionality has been deprecated"),
    *("unknown error", "insufficient permissions", "invalid argument", "not found", "function not found"),
    *("uninitialized", "timeout", "corrupted inforom", "gpu is lost", "gpu requires reset"),
    "gpu access blocked by the operating system",
)


class FabricRegistration(StrEnum):
    """The state of a GPU's registration with its NVSwitch fabric, unless that has succeeded."""

    NOT_STARTED = "has not started"
    IN_PROGRESS = "is in progress"
    FAILED = "has failed"


@dataclass(frozen=True)
class DriverReading:
    version: str | None = None
    cuda_version: str | None = None


@dataclass(frozen=True)
class NvLink:
    """An NVLink that is up."""

    number: int
    to_switch: bool
    address: str | None
    """The PCI address of the link's far end."""


@dataclass(frozen=True)
class MigInstance:
    """A MIG device, or a GPU instance that has no compute instance and so no MIG device."""

    profile_id: int
    start: int
    id: int
    compute_id: int | None
    uuid: str | None
    slices: int
    """The compute instance's slices, or 0 if they are not known."""


@dataclass(frozen=True)
class GpuReading:
    index: int | None = None
    name: str | None = None
    uuid: str | None = None
    serial: str | None = None
    chassis_serial: str | None = None
    minor: int | None = None
    brand: str | None = None
    architecture: str | None = None
    compute_capability: str | None = None
    addressing_mode: str | None = None
    memory_mib: int | None = None
    mig_enabled: bool | None = None
    """None if the GPU does not support MIG."""
    mig_pending: bool | None = None
    profiles: Sequence[PartitionProfile] = ()
    instances: Sequence[MigInstance] = ()
    virtual: bool | None = None
    firmware: Mapping[str, str] = field(default_factory=dict)
    power: PowerLimits = field(default_factory=PowerLimits)
    slowdown_margin: int | None = None
    """The margin to the GPU's T.Limit temperature at which it slows down, in °C."""
    fabric_clique: str | None = None
    fabric_setback: FabricRegistration | None = None
    links: Sequence[NvLink] = ()
    links_answering: int | None = None
    """How many NVLinks reported a state, whether up or down."""
    links_present: int | None = None

    def __post_init__(self) -> None:
        # Every GPU of a cloud may have the same all-zero serial, and they must not be taken for one GPU.
        for name in ("uuid", "serial", "chassis_serial"):
            object.__setattr__(self, name, none_if_placeholder(getattr(self, name)))
        if not none_if_placeholder((self.fabric_clique or "").partition(".")[0]):
            object.__setattr__(self, "fabric_clique", None)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        registration = fields["fabric_setback"]
        nested: dict[str, Any] = {
            "profiles": tuple(
                PartitionProfile(**profile | {"starts": tuple(profile["starts"])})
                for profile in fields["profiles"]
            ),
            "instances": tuple(MigInstance(**instance) for instance in fields["instances"]),
            "power": PowerLimits(**fields["power"]),
            "fabric_setback": registration and FabricRegistration(registration),
            "links": tuple(NvLink(**link) for link in fields["links"]),
        }
        return cls(**{**fields, **nested})


def known(text: str | None) -> str | None:
    """Return the text, or None if it is one of the driver's ways of saying that it has no value."""
    text = " ".join((text or "").split())
    return None if text.strip("[]").lower() in _NO_VALUE else text


def describe(
    devices: Sequence[PciDevice], driver: DriverReading, readings: Mapping[str, GpuReading | Unavailability]
) -> list[Gpu]:
    """Return a `Gpu` for each PCI device, given the reading or the problem of each by PCI address."""
    groups = _link_groups(
        {address: reading for address, reading in readings.items() if isinstance(reading, GpuReading)}
    )
    return [_gpu(pci, driver, readings[pci.address], groups.get(pci.address)) for pci in devices]


def _gpu(
    pci: PciDevice, driver: DriverReading, reading: GpuReading | Unavailability, group: str | None
) -> Gpu:
    if isinstance(reading, Unavailability):
        return Gpu(VENDOR, pci, problem=reading)
    details = {"brand": reading.brand, "addressingMode": reading.addressing_mode}
    partitioned = Unavailability(
        UnavailableReason.PARTITIONED, "MIG mode is on, so its instances are advertised in its place"
    )
    return Gpu(
        VENDOR,
        pci,
        uuid=reading.uuid,
        serial=reading.serial,
        chassis_serial=reading.chassis_serial,
        product_name=reading.name,
        architecture=reading.architecture,
        memory_mib=reading.memory_mib,
        memory_source="driver" if reading.memory_mib else None,
        driver_version=driver.version,
        compute_capability=reading.compute_capability,
        compute_api_version=driver.cuda_version,
        link_group=group,
        fabric_clique=reading.fabric_clique,
        fabric_obstacle=reading.fabric_setback and f"its registration {reading.fabric_setback}",
        firmware=reading.firmware,
        power=reading.power,
        partitioning=_partitioning(reading),
        virtual=reading.virtual,
        nodes=() if reading.minor is None else (f"/dev/nvidia{reading.minor}",),
        details={name: value for name, value in details.items() if value is not None},
        problem=partitioned if reading.mig_enabled else None,
    )


def _partitioning(reading: GpuReading) -> Partitioning | None:
    if reading.mig_enabled is None:
        return None
    profiles = {profile.id: profile for profile in reading.profiles}
    return Partitioning(
        MIG,
        enabled=reading.mig_enabled,
        changing=reading.mig_pending not in (None, reading.mig_enabled),
        total_slices=max((profile.slices for profile in reading.profiles), default=None),
        profiles=reading.profiles,
        partitions=tuple(
            _partition(instance, profiles[instance.profile_id])
            for instance in reading.instances
            if instance.profile_id in profiles
        ),
        switchable=float(reading.compute_capability or 0) >= _HOPPER and not reading.virtual,
    )


def _partition(instance: MigInstance, profile: PartitionProfile) -> Partition:
    return Partition(
        profile,
        instance.start,
        instance.uuid,
        ids=(instance.id,) if instance.compute_id is None else (instance.id, instance.compute_id),
        slices_used=instance.slices if 0 < instance.slices < profile.slices else None,
    )


def _link_groups(readings: Mapping[str, GpuReading]) -> dict[str, str]:
    """Return the name of each linked GPU's NVLink group, by address. A group is named for its first GPU."""
    connected: list[set[str]] = []
    for address, reading in readings.items():
        # A guest sees no address for a switch, so all switches of one clique count as one.
        switch = f"switch {reading.fabric_clique}"
        ends = {switch if link.to_switch else link.address or address for link in reading.links} | {address}
        touching = [group for group in connected if group & ends]
        connected = [group for group in connected if group not in touching] + [ends.union(*touching)]
    members = [sorted(group & readings.keys(), key=pci_order) for group in connected]
    return {address: f"nvlink-{group[0]}" for group in members if len(group) > 1 for address in group}
