"""The facts about a card that its driver has to answer, and so may take for ever to read."""

from contextlib import suppress
from dataclasses import dataclass

from gpuyard.api.gpu import MIB, PciDevice
from gpuyard.vendors import pci
from gpuyard.vendors.host import Host, read_int
from gpuyard.vendors.intel.hardware.drm import device_memory
from gpuyard.vendors.intel.models import MODELS


@dataclass(frozen=True)
class Probe:
    serial: str | None = None
    memory_mib: int | None = None
    memory_source: str | None = None


def probe(host: Host, device: PciDevice) -> Probe:
    mib, source = _memory(host, device)
    return Probe(pci.device_serial(host, device.address), mib or None, source if mib else None)


def _memory(host: Host, device: PciDevice) -> tuple[int, str]:
    # The render node first: opening the card node can make us the display's master.
    for node in reversed(pci.drm_paths(host, device.address)):
        with suppress(OSError):
            return device_memory(host.path(node), device.driver or "") // MIB, "driver"
    folder = pci.folder(host, device.address)
    files = [*folder.glob("drm/card*/lmem_total_bytes"), *folder.glob("tile*/physical_vram_size_bytes")]
    if (mib := sum(read_int(file, 0) or 0 for file in files) // MIB) > 0:
        return mib, "sysfs"
    # A virtual function has its parent's ID and only a part of its memory.
    model = None if (folder / "physfn").exists() else MODELS.get(device.device_id)
    return (model.memory_gib or 0) * 1024 if model else 0, "model"
