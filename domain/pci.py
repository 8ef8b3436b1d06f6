"""PCI addresses, and what the PCI bus tells about a device."""

import re
from dataclasses import dataclass

_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def pci_address(text: str) -> str | None:
    """Normalize an address to the kernel's spelling, or return None if the text is not an address.

    For example, `00000000:3B:00.0` becomes `0000:3b:00.0`.
    """
    match = _PCI_ADDRESS.fullmatch(text.strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def pci_order(address: str) -> tuple[int, str]:
    """Return the sort key of an address. Plain string order fails when a domain has over four digits."""
    return len(address), address


def same_pci_device(address: str, other: str) -> bool:
    """Return whether two addresses are functions of one device, such as a GPU and its audio controller."""
    return address.rpartition(".")[0] == other.rpartition(".")[0]


def pci_id(number: int | None) -> str | None:
    return None if number is None else f"0x{number:04x}"


@dataclass(frozen=True)
class Iommu:
    """The IOMMU group of a device, which passthrough needs."""

    group: int
    has_iommufd: bool
    addressable_mib: int | None = None
    """How much of a guest's address space the device's memory windows (BARs) take."""


@dataclass(frozen=True)
class PciDevice:
    address: str
    vendor_id: int
    device_id: int | None = None
    subsystem_vendor_id: int | None = None
    subsystem_device_id: int | None = None
    class_code: int | None = None
    """The base class and subclass, such as 0x0302."""
    root: str | None = None
    numa_node: int | None = None
    driver: str | None = None
    binding: int | None = None
    """A number that changes whenever a driver is bound anew, which may renumber the device nodes."""
    iommu: Iommu | None = None
    """None unless the device is the only GPU in an IOMMU group."""

    @property
    def on_vfio(self) -> bool:
        return (self.driver or "").replace("_", "-").endswith("vfio-pci")
