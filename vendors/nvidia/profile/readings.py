"""What NVIDIA's driver says, whether through NVML or in a capture, and the GPUs that follow from it."""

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
    """How a card that has a fabric stands with its registration, unless that has succeeded."""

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
    """Of its far end."""


@dataclass(frozen=True)
class MigInstance:
    """A MIG device, or a GPU instance that has none."""

    profile_id: int
    start: int
    id: int
    compute_id: int | None
    uuid: str | None
    slices: int
    """The compute instance's; 0 if that is not known."""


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
    """None on a card that has no MIG."""
    mig_pending: bool | None = None
    profiles: Sequence[PartitionProfile] = ()
    instances: Sequence[MigInstance] = ()
    virtual: bool | None = None
    firmware: Mapping[str, str] = field(default_factory=dict)
    power: PowerLimits = field(default_factory=PowerLimits)
    slowdown_margin: int | None = None
    """In °C."""
    fabric_clique: str | None = None
    fabric_setback: FabricRegistration | None = None
    links: Sequence[NvLink] = ()
    links_answering: int | None = None
    """Up or down."""
    links_present: int | None = None

    def __post_init__(self) -> None:
        # Every card of a cloud may have the same all-zero serial, and they must not be taken for one card.
        for name in ("uuid", "serial", "chassis_serial"):
            object.__setattr__(self, name, none_if_placeholder(getattr(self, name)))
        if not none_if_placeholder((self.fabric_clique or "").partition(".")[0]):
            object.__setattr__(self, "fabric_clique", None)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "profiles": tuple(
                PartitionProfile(**own | {"starts": tuple(own["starts"])}) for own in fields["profiles"]
            ),
            "instances": tuple(MigInstance(**instance) for instance in fields["instances"]),
            "power": PowerLimits(**fields["power"]),
            "fabric_setback": (setback := fields["fabric_setback"]) and FabricRegistration(setback),
            "links": tuple(NvLink(**link) for link in fields["links"]),
        }
        return cls(**{**fields, **nested})


def known(text: str | None) -> str | None:
    """None for the ways in which the driver says that it has no value."""
    text = " ".join((text or "").split())
    return None if text.strip("[]").lower() in _NO_VALUE else text


def describe(
    devices: Sequence[PciDevice], driver: DriverReading, cards: Mapping[str, GpuReading | Unavailability]
) -> list[Gpu]:
    groups = _link_groups({at: card for at, card in cards.items() if isinstance(card, GpuReading)})
    return [_gpu(pci, driver, cards[pci.address], groups.get(pci.address)) for pci in devices]


def _gpu(pci: PciDevice, driver: DriverReading, card: GpuReading | Unavailability, group: str | None) -> Gpu:
    if isinstance(card, Unavailability):
        return Gpu(VENDOR, pci, problem=card)
    details = {"brand": card.brand, "addressingMode": card.addressing_mode}
    partitioned = Unavailability(
        UnavailableReason.PARTITIONED, "MIG mode is on, so its instances are offered in its place"
    )
    return Gpu(
        VENDOR,
        pci,
        uuid=card.uuid,
        serial=card.serial,
        chassis_serial=card.chassis_serial,
        product_name=card.name,
        architecture=card.architecture,
        memory_mib=card.memory_mib,
        memory_source="driver" if card.memory_mib else None,
        driver_version=driver.version,
        compute_capability=card.compute_capability,
        compute_api_version=driver.cuda_version,
        link_group=group,
        fabric_clique=card.fabric_clique,
        fabric_obstacle=card.fabric_setback and f"its registration {card.fabric_setback}",
        firmware=card.firmware,
        power=card.power,
        partitioning=_partitioning(card),
        virtual=card.virtual,
        nodes=() if card.minor is None else (f"/dev/nvidia{card.minor}",),
        details={name: value for name, value in details.items() if value is not None},
        problem=partitioned if card.mig_enabled else None,
    )


def _partitioning(card: GpuReading) -> Partitioning | None:
    if card.mig_enabled is None:
        return None
    total = max((profile.slices for profile in card.profiles), default=None)
    changing = card.mig_pending not in (None, card.mig_enabled)
    profiles = {profile.id: profile for profile in card.profiles}
    partitions = tuple(
        Partition(
            profile := profiles[own.profile_id],
            own.start,
            own.uuid,
            (own.id,) if own.compute_id is None else (own.id, own.compute_id),
            own.slices if 0 < own.slices < profile.slices else None,
        )
        for own in card.instances
        if own.profile_id in profiles
    )
    switchable = float(card.compute_capability or 0) >= _HOPPER and not card.virtual
    return Partitioning(MIG, card.mig_enabled, changing, total, card.profiles, partitions, switchable)


def _link_groups(cards: Mapping[str, GpuReading]) -> dict[str, str]:
    """Name each set of GPUs that NVLink connects after its first member."""
    connected: list[set[str]] = []
    for address, card in cards.items():
        # A guest sees no address for a switch, so all switches of one clique count as one.
        switch = f"switch {card.fabric_clique}"
        ends = {switch if link.to_switch else link.address or address for link in card.links} | {address}
        touching = [group for group in connected if group & ends]
        connected = [group for group in connected if group not in touching] + [ends.union(*touching)]
    members = [sorted(group & cards.keys(), key=pci_order) for group in connected]
    return {address: f"nvlink-{group[0]}" for group in members if len(group) > 1 for address in group}
