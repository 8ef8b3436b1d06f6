"""What we know about one GPU. An unknown value is None, never 0 or empty."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

MIB = 2**20

_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def pci_address(text: str) -> str | None:
    """Spell an address as the kernel does: `00000000:3B:00.0` is `0000:3b:00.0`."""
    match = _PCI_ADDRESS.fullmatch(text.strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def pci_order(address: str) -> tuple[int, str]:
    """Sort key for addresses; a domain may have more than four digits."""
    return len(address), address


def pci_id(number: int | None) -> str | None:
    return None if number is None else f"0x{number:04x}"


@dataclass(frozen=True)
class PciDevice:
    address: str
    vendor_id: int
    device_id: int | None = None
    subsystem_vendor_id: int | None = None
    subsystem_device_id: int | None = None
    class_code: int | None = None
    """Base class and subclass, such as 0x0302."""
    root: str | None = None
    numa_node: int | None = None
    driver: str | None = None
    binding: int | None = None
    """Changes when the driver is bound again, which may renumber the device nodes."""


class Trouble(StrEnum):
    NO_DRIVER = "NoDriver"
    DRIVER_UNUSABLE = "DriverUnusable"
    LOST = "Lost"
    HUNG = "Hung"
    PARTITIONED = "Partitioned"


@dataclass(frozen=True)
class Problem:
    """Why a GPU cannot be handed to a pod."""

    kind: Trouble
    message: str


GONE = Problem(Trouble.LOST, "it is no longer on the PCI bus")


@dataclass(frozen=True)
class PowerLimits:
    """In watts."""

    least: int | None = None
    most: int | None = None
    current: int | None = None
    enforced: int | None = None


@dataclass(frozen=True)
class Profile:
    """A size of partition."""

    name: str
    id: int
    memory_mib: int
    slices: int
    max_instances: int
    resources: Mapping[str, int]


@dataclass(frozen=True)
class Partitioning:
    technology: str
    enabled: bool
    changing: bool = False
    """The other mode was asked for, and waits for a reset."""
    total_slices: int | None = None
    profiles: Sequence[Profile] = ()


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
    driver_version: str | None = None
    """As the driver spells it, which is rarely SemVer."""
    compute_capability: str | None = None
    compute_api_version: str | None = None
    link_group: str | None = None
    """Set only on GPUs that are linked to another."""
    fabric_clique: str | None = None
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
    problem: Problem | None = None

    @property
    def address(self) -> str:
        return self.pci.address

    @property
    def on_bus(self) -> bool:
        """False for a card that is only remembered."""
        return self.problem != GONE

    @property
    def answers(self) -> bool:
        return not self.problem or self.problem.kind is Trouble.PARTITIONED

    @property
    def identity(self) -> Literal["card", "slot"]:
        """Whether we would notice a like-for-like swap."""
        return "card" if self.uuid or self.serial else "slot"


@dataclass(frozen=True)
class Machine:
    """The computer that the GPUs are in."""

    product_name: str | None = None
    bare_metal: bool | None = None
