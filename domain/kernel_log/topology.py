"""Learns from a log itself which PCI devices are GPUs, and which ports they are under."""

import re

from gpuyard.domain.kernel_log.pcie import DEVICE_LINE
from gpuyard.domain.pci import same_pci_device

# The kernel prints these for every device and bridge as it scans the bus.
_DEVICE_CLASS = re.compile(r"\[[0-9a-f]{4}:[0-9a-f]{4}\] type [0-9a-f]{2} class 0x([0-9a-f]{2})")
_BUS_RANGE = re.compile(r"PCI bridge to \[bus ([0-9a-f]{2})(?:-([0-9a-f]{2}))?\]")
_GPU_CLASSES = ("03", "12")
_BRIDGE_CLASS = "06"
_BUS_DRIVERS = ("pci", "pcieport", "pciehp", "dpc", "vfio-pci")


class LoggedTopology:
    def __init__(self, gpu_drivers: tuple[str, ...]) -> None:
        self._gpu_drivers = gpu_drivers
        self._gpus: set[str] = set()
        self._others: set[str] = set()
        """The devices that are known to be neither a GPU nor a port."""
        self._buses: dict[str, range] = {}

    def add_gpu(self, address: str) -> None:
        self._gpus.add(address)

    def read(self, text: str) -> None:
        line = DEVICE_LINE.match(text)
        if not line:
            return
        address = line["address"]
        if line["driver"] in self._gpu_drivers:
            self._gpus.add(address)
        elif line["driver"] not in _BUS_DRIVERS:
            self._others.add(address)
        elif device := _DEVICE_CLASS.match(text, line.end()):
            if device[1] != _BRIDGE_CLASS:
                (self._gpus if device[1] in _GPU_CLASSES else self._others).add(address)
        elif buses := _BUS_RANGE.match(text, line.end()):
            self._buses[address] = range(int(buses[1], 16), int(buses[2] or buses[1], 16) + 1)

    def gpus_at(self, address: str) -> list[str] | None:
        """Return the GPUs that are at the address or under it, or None if the log does not tell."""
        if address in self._buses:
            domain = address.split(":")[0]
            return sorted(
                gpu
                for gpu in self._gpus
                if gpu.split(":")[0] == domain and int(gpu.split(":")[1], 16) in self._buses[address]
            )
        gpus = sorted(gpu for gpu in self._gpus if same_pci_device(gpu, address))
        return gpus[:1] if gpus or address in self._others else None
