"""The facts about a card that its driver has to answer, and so may take for ever to read."""

import errno
from dataclasses import dataclass
from pathlib import Path

from gpuyard.api.gpu import MIB, PciDevice, PowerLimits
from gpuyard.vendors import pci
from gpuyard.vendors.host import Host, read_int, read_text
from gpuyard.vendors.intel.hardware.drm import device_memory
from gpuyard.vendors.intel.models import MODELS


@dataclass(frozen=True)
class Probe:
    serial: str | None
    memory_mib: int | None
    memory_source: str | None
    firmware: dict[str, str]
    power: PowerLimits
    wedged: bool


def probe(host: Host, device: PciDevice) -> Probe:
    asked, wedged = _ask_driver(host, device)
    mib, source = (asked, "driver") if asked is not None else _memory(host, device)
    folder, serial = pci.folder(host, device.address), pci.device_serial(host, device.address)
    return Probe(serial, mib or None, source if mib else None, _firmware(folder), _power(folder), wedged)


def _firmware(folder: Path) -> dict[str, str]:
    """The first line is the running code's, as `<platform>:<version>`."""
    lines = [
        line for file in sorted(folder.glob("*/mei/mei*/fw_ver")) for line in (read_text(file) or "").split()
    ]
    return {"gsc": lines[0].rpartition(":")[2]} if lines else {}


def _power(folder: Path) -> PowerLimits:
    microwatts = next((read_int(file) for file in folder.glob("hwmon/hwmon*/power1_max")), None)
    return PowerLimits(current=(microwatts or 0) // 10**6 or None)


def _ask_driver(host: Host, device: PciDevice) -> tuple[int | None, bool]:
    """Its memory in MiB, and whether it is wedged. After the kernel's one event, this is the only sign."""
    # The render node first: opening the card node can make us the display's master.
    for node in reversed(pci.drm_paths(host, device.address)):
        try:
            return device_memory(host.path(node), device.driver or "") // MIB, False
        except OSError as error:
            if error.errno == errno.ECANCELED:
                return None, True
    return None, False


def _memory(host: Host, device: PciDevice) -> tuple[int, str]:
    folder = pci.folder(host, device.address)
    files = [*folder.glob("drm/card*/lmem_total_bytes"), *folder.glob("tile*/physical_vram_size_bytes")]
    if (mib := sum(read_int(file, 0) or 0 for file in files) // MIB) > 0:
        return mib, "sysfs"
    # A virtual function has its parent's ID and only a part of its memory.
    model = None if (folder / "physfn").exists() else MODELS.get(device.device_id)
    return (model.memory_gib or 0) * 1024 if model else 0, "model"
