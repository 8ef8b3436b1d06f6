"""Reads the output of `nvidia-smi -q -x`. Any element may be missing, empty or `N/A`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu, PciDevice, PowerLimits, Problem, Trouble, pci_address, pci_order
from gpuyard.api.text import decode
from gpuyard.vendors.nvidia.names import ADDRESSING_MODES, ARCHITECTURES, BRANDS
from gpuyard.vendors.nvidia.readings import VENDOR_ID, CardReading, DriverReading, Link, describe, known

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
MAX_ELEMENTS = 500_000
MAX_GPUS = 128

# A capture has no compute capability. These architectures have only one in PCI cards.
_COMPUTE_CAPABILITIES = {"Volta": "7.0", "Turing": "7.5", "Ada Lovelace": "8.9", "Hopper": "9.0"}
_MIG_MODES = {"enabled": True, "disabled": False}
_FIRMWARE = {
    "vbios": "vbios_version",
    "inforom": "inforom_version/img_version",
    "gsp": "gsp_firmware_version",
}


@dataclass(frozen=True)
class Capture:
    xml: str
    driver: DriverReading
    devices: tuple[PciDevice, ...]
    cards: Mapping[str, CardReading | Problem]

    def gpus(self) -> list[Gpu]:
        return describe(self.devices, self.driver, self.cards)


def read_capture(path: Path) -> Capture:
    try:
        with path.open("rb") as file:
            return parse_capture(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise GpuyardError(f"cannot read {path}: {error.strerror}") from None
    except GpuyardError as error:
        raise GpuyardError(f"{path}: {error}") from None


def parse_capture(data: bytes) -> Capture:
    xml, root = _document(data)
    elements = root.findall("gpu")
    devices, cards = [], dict[str, CardReading | Problem]()
    for position, element in enumerate(elements, 1):
        device = _device(element, position)
        if device.address in cards:
            raise GpuyardError(f"two GPUs have the PCI address {device.address}")
        devices.append(device)
        cards[device.address] = _card(element)
    driver = DriverReading(_text(root, "driver_version"), _cuda_version(root))
    return Capture(xml, driver, tuple(sorted(devices, key=lambda pci: pci_order(pci.address))), cards)


def raw_serials(data: bytes) -> list[tuple[str, str]]:
    """Each GPU's chassis serial and its own, as they are written. Nothing else need be there."""
    paths = ("platforminfo/chassis_serial_number", "serial")
    found = ([gpu.findtext(path, "").strip() for path in paths] for gpu in _document(data)[1].findall("gpu"))
    return [(chassis, serial) for chassis, serial in found]


class _BoundedTree(TreeBuilder):
    """Stops at a limit instead of finishing the parse, and ignores the case of names."""

    depth = elements = 0

    def start(self, tag: str, attrs: dict[str, str], /) -> Element:
        self.depth, self.elements = self.depth + 1, self.elements + 1
        if self.depth > MAX_DEPTH:
            raise GpuyardError(f"its elements nest more than {MAX_DEPTH} deep")
        if self.elements > MAX_ELEMENTS:
            raise GpuyardError(f"it has more than {MAX_ELEMENTS} elements")
        return super().start(tag.lower(), {name.lower(): value for name, value in attrs.items()})

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag.lower())


def _document(data: bytes) -> tuple[str, Element]:
    if len(data) > MAX_BYTES:
        raise GpuyardError(f"a capture may be {MAX_BYTES // 2**20} MiB at most")
    xml, root = _parse(decode(data))
    if (count := len(root.findall("gpu"))) > MAX_GPUS:
        raise GpuyardError(f"it lists {count} GPUs; the limit is {MAX_GPUS}")
    return xml, root


def _parse(text: str) -> tuple[str, Element]:
    # A terminal's prompt or a warning may surround the document.
    root = re.search(r"<nvidia_smi_log\b", text, re.IGNORECASE)
    if not root:
        raise GpuyardError("it has no nvidia_smi_log element; make a capture with `nvidia-smi -q -x`")
    if re.search(r"<nvidia_smi_log\b", text[root.end() :], re.IGNORECASE):
        raise GpuyardError("it holds more than one capture; keep one in each file")
    end = re.search(r"</nvidia_smi_log\s*>", text, re.IGNORECASE)
    xml = text[root.start() : end.end() if end else None]
    parser = DefusedXMLParser(target=_BoundedTree())
    try:
        parser.feed("\n" * text.count("\n", 0, root.start()) + xml)  # Keeps the line numbers true.
        return xml, parser.close()
    except (ParseError, DefusedXmlException) as error:
        raise GpuyardError(f"it is {'not valid XML' if end else 'cut short'} ({error})") from None


def _device(gpu: Element, position: int) -> PciDevice:
    parts = [_text(gpu, f"pci/pci_{part}") for part in ("domain", "bus", "device")]
    spellings = (_text(gpu, "pci/pci_bus_id"), gpu.get("id"), "{}:{}:{}.0".format(*parts))
    address = next(filter(None, (pci_address(text or "") for text in spellings)), None)
    if not address:
        raise GpuyardError(f"GPU number {position} has no PCI address, in pci_bus_id or in its id")
    ids, subsystem = _hex(gpu, "pci/pci_device_id", 8), _hex(gpu, "pci/pci_sub_system_id", 8)
    subclass = _hex(gpu, "pci/pci_sub_class", 2)
    return PciDevice(
        address=address,
        vendor_id=VENDOR_ID,
        device_id=(ids or 0) >> 16 or None,
        subsystem_vendor_id=subsystem & 0xFFFF if subsystem else None,
        subsystem_device_id=subsystem >> 16 if subsystem else None,
        class_code=0x0300 + subclass if subclass in (0, 2) else None,
        driver="nvidia",
    )


def _card(gpu: Element) -> CardReading | Problem:
    if "gpu is lost" in gpu.findtext("uuid", "").lower():
        return Problem(Trouble.LOST, "the driver says: GPU is lost")
    architecture = _one_of(ARCHITECTURES, _text(gpu, "product_architecture"))
    minor = re.fullmatch(r"[0-9]{1,3}", _text(gpu, "minor_number") or "")
    memory = re.fullmatch(r"([0-9][0-9,]{0,11}) ?(mib|mb)?", _word(gpu, "fb_memory_usage/total"))
    on_fabric = _word(gpu, "fabric/state") == "completed" and _word(gpu, "fabric/status") in ("success", "")
    return CardReading(
        name=_text(gpu, "product_name"),
        uuid=_text(gpu, "uuid"),
        serial=_text(gpu, "serial"),
        chassis_serial=_text(gpu, "platforminfo/chassis_serial_number"),
        minor=int(minor[0]) if minor else None,
        brand=_one_of(BRANDS, _text(gpu, "product_brand")),
        architecture=architecture,
        compute_capability=_COMPUTE_CAPABILITIES.get(architecture or ""),
        addressing_mode=_one_of(ADDRESSING_MODES, _text(gpu, "addressing_mode")),
        memory_mib=int(memory[1].replace(",", "")) or None if memory else None,
        mig_enabled=_MIG_MODES.get(_word(gpu, "mig_mode/current_mig")),
        mig_pending=_MIG_MODES.get(_word(gpu, "mig_mode/pending_mig")),
        virtual=_word(gpu, "gpu_virtualization_mode/virtualization_mode") == "vgpu",
        firmware={part: version for part, path in _FIRMWARE.items() if (version := _text(gpu, path))},
        power=_power(gpu),
        fabric_clique=_clique(gpu) if on_fabric else None,
        # A capture lists no links, but only a GPU behind an NVSwitch joins a fabric.
        links=(Link(0, True, None),) if on_fabric else (),
    )


def _power(gpu: Element) -> PowerLimits:
    def watts(name: str, before_535: str | None = None) -> int | None:
        text = _word(gpu, f"gpu_power_readings/{name}") or _word(gpu, f"power_readings/{before_535 or name}")
        return int(match[0]) or None if (match := re.match("[0-9]{1,6}", text)) else None

    return PowerLimits(
        least=watts("min_power_limit"),
        most=watts("max_power_limit"),
        current=watts("requested_power_limit", "power_limit"),
        enforced=watts("current_power_limit", "enforced_power_limit"),
    )


def _clique(gpu: Element) -> str | None:
    cluster, clique = _word(gpu, "fabric/clusteruuid"), _word(gpu, "fabric/cliqueid")
    valid = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12} [0-9]{1,10}", f"{cluster} {clique}")
    return f"{cluster}.{int(clique)}" if valid and cluster.strip("0-") else None


def _cuda_version(root: Element) -> str | None:
    match = re.match(r"[0-9]{1,3}\.[0-9]{1,2}", _word(root, "cuda_version"))
    return match[0] if match else None


def _one_of(names: Mapping[int, str], text: str | None) -> str | None:
    wanted = (text or "").replace(" ", "").lower()
    return next((name for name in names.values() if name.replace(" ", "").lower() == wanted), None)


def _hex(element: Element, path: str, digits: int) -> int | None:
    match = re.fullmatch(rf"(?:0x)?([0-9a-f]{{1,{digits}}})", _word(element, path))
    return int(match[1], 16) if match else None


def _word(element: Element, path: str) -> str:
    return (_text(element, path) or "").lower()


def _text(element: Element, path: str) -> str | None:
    return known(element.findtext(path))
