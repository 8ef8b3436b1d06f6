"""Parses the XML of `nvidia-smi -q -x`, and reads single values from it."""

import json
import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, indent, tostring

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.pci import pci_address
from gpuyard.domain.text import printable
from gpuyard.vendors.nvidia.profile.readings import known

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
MAX_ELEMENTS = 500_000
MAX_GPUS = 128

# We read none of these sections, and drivers have written process names and clocks that are not valid XML.
_UNREAD_SECTION = re.compile(
    r"<((?:accounted_|compute_)?processes|supported_clocks)>.*?(?:</\1>|\Z)", re.IGNORECASE | re.DOTALL
)
# Drivers write "GPU 0000:0B:00.0", "GPU0000:0B:00.0" or "GPU1: 0000:0B:00.0".
_NO_HANDLE = re.compile(
    r"Unable to determine the device handle for GPU ?(?:[0-9]{1,3}: )?"
    r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]):\s{0,9}([a-z ]{0,80})",
    re.IGNORECASE,
)
_COMPLAINT = re.compile(
    r"(NVIDIA-SMI has failed|Failed to initialize NVML|No devices were found|Unable to determine the device)"
    r"[^\r\n<]{0,200}",
    re.IGNORECASE,
)
# These describe the driver and the hardware. Anything else may name a process or a virtual machine.
_SHAREABLE_AT_TOP = ("driver_version", "kmd_version", "cuda_version", "cuda_umd_version", "attached_gpus")
_SHAREABLE_OF_GPU = (
    *("product_name", "product_brand", "product_architecture", "addressing_mode", "persistence_mode"),
    *("serial", "uuid", "minor_number", "platforminfo", "pci", "fabric", "driver_model", "compute_mode"),
    *("vbios_version", "inforom_version", "gsp_firmware_version", "gpu_virtualization_mode"),
    *("mig_mode", "mig_devices", "fb_memory_usage", "utilization", "temperature", "clocks", "fan_speed"),
    *("power_readings", "gpu_power_readings", "clocks_event_reasons", "clocks_throttle_reasons"),
    *("ecc_mode", "ecc_errors", "retired_pages", "remapped_rows", "gpu_reset_status", "gpu_recovery_action"),
)


@dataclass(frozen=True)
class Document:
    root: Element
    """The root element. The names of all elements and attributes are in lower case."""
    xml: str
    """The document's text, without what surrounded it and without its lists of processes."""
    unreachable: dict[str, str]
    """The tool's reason for each GPU that it has left out, by PCI address."""

    def shareable_text(self) -> str:
        """Return a capture with only the elements that are known to say nothing about the workloads."""
        root = Element(self.root.tag)
        root.extend(element for element in self.root if element.tag in _SHAREABLE_AT_TOP)
        for gpu in self.root.iterfind("gpu"):
            copy = Element("gpu", id=gpu.get("id", ""))
            root.append(copy)
            copy.extend(element for element in gpu if element.tag in _SHAREABLE_OF_GPU)
        indent(root, "\t")
        return _complaints(self.unreachable) + tostring(root, "unicode")


def parse_document(data: bytes) -> Document:
    if len(data) > MAX_BYTES:
        raise GpuyardError(f"a capture may be {MAX_BYTES // 2**20} MiB at most")
    # PowerShell's `>` writes UTF-16. The XML parser cannot be given the bytes, because it would refuse a
    # prompt or a complaint around the document. The function from `json` works for any text.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Blank lines take a section's place, so that an error has the right line number.
    text = _UNREAD_SECTION.sub(lambda section: "\n" * section[0].count("\n"), text)
    xml, root = _parse(text)
    unreachable = {
        address: match[2].strip() or "Unknown Error"
        for match in _NO_HANDLE.finditer(text)
        if (address := pci_address(match[1]))
    }
    count = len(root.findall("gpu")) + len(unreachable)
    if count > MAX_GPUS:
        raise GpuyardError(f"it lists {count} GPUs; the limit is {MAX_GPUS}")
    return Document(root, _complaints(unreachable) + xml, unreachable)


def text_at(element: Element, *paths: str) -> str | None:
    """Return the first known value at any of `paths`. Several paths stand for several drivers' schemas."""
    return next(filter(None, (known(element.findtext(path)) for path in paths)), None)


def word_at(element: Element, *paths: str) -> str:
    """Return `text_at` in lower case, or an empty string if the value is unknown."""
    return (text_at(element, *paths) or "").lower()


def number_at(element: Element, *paths: str) -> float | None:
    """Return `text_at` as a number, without its unit."""
    match = re.fullmatch(r"(-?[0-9][0-9,]{0,17}(?:\.[0-9]{1,6})?) ?[a-z%/]*", word_at(element, *paths))
    return float(match[1].replace(",", "")) if match else None


def count_at(element: Element, *paths: str) -> int | None:
    number = number_at(element, *paths)
    return None if number is None or number < 0 else int(number)


def mib_at(element: Element, path: str) -> int | None:
    match = re.fullmatch(r"([0-9][0-9,]{0,11}) ?(mib|mb)?", word_at(element, path))
    return int(match[1].replace(",", "")) if match else None


def says(element: Element, error: str) -> bool:
    """Return whether the driver has written `error`, which is given in lower case, in place of any value."""
    return any(error in text.lower() for leaf in element.iter() if (text := leaf.text) and not len(leaf))


def _complaints(unreachable: dict[str, str]) -> str:
    lines = (
        f"Unable to determine the device handle for GPU {address}: {reason}\n"
        for address, reason in unreachable.items()
    )
    return "".join(lines)


class _BoundedTree(TreeBuilder):
    """Stops at a limit instead of finishing the parse, and ignores the case of names."""

    depth = elements = 0

    def start(self, tag: str, attrs: dict[str, str], /) -> Element:
        self.depth += 1
        self.elements += 1
        if self.depth > MAX_DEPTH:
            raise GpuyardError(f"its elements nest more than {MAX_DEPTH} deep")
        if self.elements > MAX_ELEMENTS:
            raise GpuyardError(f"it has more than {MAX_ELEMENTS} elements")
        return super().start(tag.lower(), {name.lower(): value for name, value in attrs.items()})

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag.lower())


def _parse(text: str) -> tuple[str, Element]:
    # A terminal's prompt or a warning may surround the document.
    root = re.search(r"<nvidia_smi_log\b", text, re.IGNORECASE)
    if not root:
        complaint = _COMPLAINT.search(text)
        advice = f"nvidia-smi said: {printable(complaint[0])}" if complaint else None
        raise GpuyardError(
            f"it has no nvidia_smi_log element; {advice or 'make a capture with `nvidia-smi -q -x`'}"
        )
    if re.search(r"<nvidia_smi_log\b", text[root.end() :], re.IGNORECASE):
        raise GpuyardError("it holds more than one capture; keep one in each file")
    end = re.search(r"</nvidia_smi_log\s*>", text, re.IGNORECASE)
    xml = text[root.start() : end.end() if end else None]
    parser = DefusedXMLParser(target=_BoundedTree())
    try:
        parser.feed("\n" * text.count("\n", 0, root.start()) + xml)  # The padding keeps line numbers right.
        return xml, parser.close()
    except (ParseError, DefusedXmlException) as error:
        if not end and (complaint := _COMPLAINT.search(xml)):
            raise GpuyardError(f"it is cut short, where nvidia-smi said: {printable(complaint[0])}") from None
        raise GpuyardError(f"it is {'not valid XML' if end else 'cut short'} ({error})") from None
