"""Reads the facts about a GPU that its driver has to answer for. Any of these reads may block for ever."""

import errno
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpuyard.domain.gpu import MIB
from gpuyard.domain.pci import PciDevice
from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host, read_int, read_text
from gpuyard.vendors.intel.hardware import drm
from gpuyard.vendors.intel.hardware.hwmon import Hwmon
from gpuyard.vendors.intel.profile.models import MODELS, looks_integrated


@dataclass(frozen=True)
class Probe:
    serial: str | None
    memory_mib: int | None
    memory_source: str | None
    integrated: bool
    firmware: dict[str, str]
    power_limit: float | None
    wedged: bool


def probe(host: Host, device: PciDevice) -> Probe:
    asked, wedged = _ask_driver(host, device)
    mib, source = (asked, "driver") if asked is not None else _memory(host, device)
    folder = pci.folder(host, device.address)
    return Probe(
        serial=pci.device_serial(host, device.address),
        memory_mib=mib or None,
        memory_source=source if mib else None,
        # A GPU is integrated if it has no memory of its own, which only its driver can say for certain.
        integrated=not mib and (asked is not None or looks_integrated(device)),
        firmware=_firmware(folder),
        power_limit=(Hwmon.of(folder) or Hwmon()).power_limit(),
        wedged=wedged,
    )


def _firmware(folder: Path) -> dict[str, str]:
    """Return the firmware's version. The file's first line has the running one, as `<platform>:<version>`."""
    lines = [
        line for file in sorted(folder.glob("*/mei/mei*/fw_ver")) for line in (read_text(file) or "").split()
    ]
    return {"gsc": lines[0].rpartition(":")[2]} if lines else {}


def _ask_driver(host: Host, device: PciDevice) -> tuple[int | None, bool]:
    """Return the GPU's memory in MiB, and whether it is wedged.

    The kernel announces a wedged GPU only once. After that, a refused query is the only sign.
    """
    nodes = [host.path(node) for node in pci.drm_paths(host, device.address)]
    try:
        return drm.ask_any(nodes, partial(drm.device_memory, driver=device.driver or "")).total // MIB, False
    except OSError as error:
        return None, error.errno == errno.ECANCELED


def _memory(host: Host, device: PciDevice) -> tuple[int, str]:
    """Return the memory in MiB and the figure's source, for when the driver cannot be queried."""
    folder = pci.folder(host, device.address)
    files = [*folder.glob("drm/card*/lmem_total_bytes"), *folder.glob("tile*/physical_vram_size_bytes")]
    mib = sum(read_int(file, 0) or 0 for file in files) // MIB
    if mib > 0:
        return mib, "sysfs"
    # A virtual function has its parent's ID and only a part of its memory.
    model = None if (folder / "physfn").exists() else MODELS.get(device.device_id)
    return (model.memory_gib or 0) * 1024 if model else 0, "model"
