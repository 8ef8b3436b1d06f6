"""Readings of a GPU's PCIe link and of the RDMA ports next to it. They come from sysfs, for any vendor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class AerCounters:
    """The errors that one PCIe device has reported since the kernel found it."""

    address: str
    fatal: int
    nonfatal: int
    correctable: int
    names: str = ""
    """The uncorrectable errors by the kernel's names, such as `CmpltTO 2`."""


@dataclass(frozen=True)
class PcieReading:
    time: float
    """When it was read, on the monotonic clock."""
    card: Sequence[AerCounters] = ()
    """The counters of the GPU, and of a bridge inside its card. A device without AER has none."""
    port: AerCounters | None = None
    """The counters of the port at the other end of the link."""
    width: int | None = None
    """The link's lanes. None while the GPU sleeps, and in a virtual machine."""
    generation: int | None = None
    """The highest that the card supports. The present one falls whenever the GPU is idle."""


@dataclass(frozen=True)
class RdmaPort:
    """An InfiniBand or RoCE port."""

    address: str
    """The NIC's PCI address, which unlike its name is the same after a reboot."""
    device: str
    number: int
    state: str
    physical_state: str = ""
    gigabits: float | None = None
    counters: Mapping[str, int] = field(default_factory=dict)
    """The error counters, by the kernel's names."""

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


@dataclass(frozen=True)
class RdmaReading:
    time: float
    """When it was read, on the monotonic clock."""
    ports: Sequence[RdmaPort] = ()
    pci_addresses: Collection[str] = ()
    """Every device on the PCI bus, which tells a NIC that has vanished from one that a guest or pod has."""
