"""Reads the width and the error counters of a GPU's PCIe link from sysfs, without waking the GPU."""

import os
import re
import time
from pathlib import Path

from gpuyard.domain.links import AerCounters, PcieReading
from gpuyard.domain.pci import pci_address
from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host, read_int, read_text

_INTEL = 0x8086
# A link that is down has the width 0, and a device that does not answer has 63 or 255.
_WIDTHS = (1, 2, 4, 8, 12, 16, 32)
_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}
_TOTAL = re.compile(r"^TOTAL_ERR_\w+ ([0-9]{1,19})\s*$", re.MULTILINE)
_NAMED_ERROR = re.compile(r"^(?!TOTAL_)\w{1,32} [1-9][0-9]{0,18}\b", re.MULTILINE)


def route(device: Path) -> tuple[str, ...]:
    """Return the host bridge, the bridges and the device itself, or nothing if it is not a PCI device."""
    match = re.search(r"/(pci[0-9a-f]{4,8}:[0-9a-f]{2}/.+)", os.path.realpath(device))
    return tuple(match[1].split("/")) if match else ()


class PcieLink:
    """The link between a card and its slot. The port can still be read after the card has left the bus."""

    def __init__(self, host: Host, address: str, *, is_virtual: bool) -> None:
        """A hypervisor makes up the width of a link, so it is not read if `is_virtual`."""
        self._is_virtual = is_virtual
        self._gpu = pci.folder(host, address)
        self._card = [self._gpu]
        self._generation: int | None = None
        bridges = [parent for parent in Path(os.path.realpath(self._gpu)).parents if pci_address(parent.name)]
        # Intel's cards have a PCIe switch inside, and the GPU's own link to it always shows as one lane.
        if len(bridges) > 2 and all(
            read_int(end / "vendor", 16) == _INTEL for end in (self._gpu, *bridges[:2])
        ):
            self._card.append(bridges[1])
            bridges = bridges[2:]
        self._port = bridges[0] if bridges else None

    def read(self) -> PcieReading:
        began = time.monotonic()
        width = None
        # Newer kernels wake a device to read its link's registers. The error counters are the kernel's own.
        is_asleep = read_text(self._gpu / "power/runtime_status") in ("suspended", "suspending", "resuming")
        if not (is_asleep or self._is_virtual):
            width = read_int(self._card[-1] / "current_link_width")
            self._generation = self._generation or _generation(self._card[-1])
        return PcieReading(
            began,
            card=tuple(filter(None, map(_errors, self._card))),
            port=_errors(self._port) if self._port else None,
            width=width if width in _WIDTHS else None,
            generation=self._generation,
        )


def _generation(device: Path) -> int | None:
    gigatransfers = (read_text(device / "max_link_speed") or "").partition(" ")[0]
    return _GENERATIONS.get(gigatransfers.removesuffix(".0"))


def _errors(device: Path) -> AerCounters | None:
    totals = []
    names: list[str] = []
    for severity in ("fatal", "nonfatal", "correctable"):
        text = read_text(device / f"aer_dev_{severity}") or ""
        total = _TOTAL.search(text)
        if not total:
            return None
        totals.append(int(total[1]))
        if totals[-1] and severity != "correctable":
            names += _NAMED_ERROR.findall(text)
    fatal, nonfatal, correctable = totals
    return AerCounters(device.name, fatal, nonfatal, correctable, ", ".join(names))
