"""Turns a capture into the readings that NVML would give. Any element may be missing, empty or `N/A`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Gpu, PowerLimits, Unavailability, UnavailableReason
from gpuyard.domain.pci import PciDevice, pci_address, pci_order
from gpuyard.domain.serials import none_if_placeholder
from gpuyard.vendors.nvidia.hardware.capture import mig_instances, sensors
from gpuyard.vendors.nvidia.hardware.capture.document import (
    MAX_BYTES,
    Document,
    mib_at,
    parse_document,
    says,
    text_at,
    word_at,
)
from gpuyard.vendors.nvidia.profile.nvml_enums import ADDRESSING_MODES, ARCHITECTURES, BRANDS
from gpuyard.vendors.nvidia.profile.readings import (
    VENDOR_ID,
    DriverReading,
    FabricRegistration,
    GpuReading,
    NvLink,
    describe,
)

# A capture has no compute capability. All PCI GPUs of each of these architectures have the same one.
_COMPUTE_CAPABILITIES = {"Volta": "7.0", "Turing": "7.5", "Ada Lovelace": "8.9", "Hopper": "9.0"}
# nvidia-smi spells out the brands of a vGPU guest.
_GUEST_BRANDS = {
    "nvidia virtual applications": "NvidiaVApps",
    "nvidia virtual pc": "NvidiaVPC",
    "nvidia virtual compute server": "NvidiaVCS",
    "nvidia rtx virtual workstation": "NvidiaVWS",
}
_WINDOWS = "This capture is from Windows or WSL, which is not supported."
_FABRIC_SETBACKS = {
    "not started": FabricRegistration.NOT_STARTED,
    "in progress": FabricRegistration.IN_PROGRESS,
    "completed": FabricRegistration.FAILED,
}
_MIG_MODES = {"enabled": True, "disabled": False}
_FIRMWARE = {
    "vbios": "vbios_version",
    "inforom": "inforom_version/img_version",
    "gsp": "gsp_firmware_version",
}


@dataclass(frozen=True)
class Capture:
    document: Document
    driver: DriverReading
    devices: tuple[PciDevice, ...]
    cards: Mapping[str, GpuReading | Unavailability]
    values: Mapping[str, Mapping[str, float]]
    """Each GPU's measures, by PCI address."""

    @property
    def unsupported(self) -> str | None:
        """A sentence that names the platform, if it is one whose GPUs gpuyard cannot serve."""
        models = {word_at(gpu, "driver_model/current_dm") for gpu in self.document.root.iterfind("gpu")}
        return _WINDOWS if models & {"wddm", "tcc", "mcdm"} else None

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
    document = parse_document(data)
    devices: dict[str, PciDevice] = {}
    readings: dict[str, GpuReading | Unavailability] = {}
    values = {}
    for position, element in enumerate(_gpu_elements(document), 1):
        device = _device(element, position)
        if device.address in devices:
            raise GpuyardError(f"two GPUs have the PCI address {device.address}")
        devices[device.address] = device
        readings[device.address] = _reading(element)
        if isinstance(readings[device.address], GpuReading):
            values[device.address] = sensors.measures(element)
    for address, reason in document.unreachable.items():
        devices.setdefault(address, PciDevice(address, VENDOR_ID, driver="nvidia"))
        is_lost = reason.lower() in ("gpu is lost", "gpu requires reset")
        readings[address] = Unavailability(
            UnavailableReason.LOST if is_lost else UnavailableReason.DRIVER_UNUSABLE,
            f"the driver says: {reason}",
        )
    driver = DriverReading(
        text_at(document.root, "kmd_version", "driver_version"), _cuda_version(document.root)
    )
    return Capture(
        document,
        driver,
        tuple(devices[address] for address in sorted(devices, key=pci_order)),
        readings,
        values,
    )


def raw_serials(data: bytes) -> list[tuple[str, str]]:
    """Return each GPU's chassis serial and its own, with `N/A` for a placeholder. Nothing else is read."""

    def serial(gpu: Element, path: str) -> str:
        written = gpu.findtext(path, "").strip()
        return written if not written or none_if_placeholder(text_at(gpu, path)) else "N/A"

    gpus = _gpu_elements(parse_document(data))
    return [(serial(gpu, "platforminfo/chassis_serial_number"), serial(gpu, "serial")) for gpu in gpus]


def _gpu_elements(document: Document) -> list[Element]:
    # Newer drivers list a neural processor too, which CUDA does not see.
    return [gpu for gpu in document.root.iterfind("gpu") if not word_at(gpu, "uuid").startswith("dla-")]


def _device(gpu: Element, position: int) -> PciDevice:
    parts = [text_at(gpu, f"pci/pci_{part}") for part in ("domain", "bus", "device")]
    spellings = (text_at(gpu, "pci/pci_bus_id"), gpu.get("id"), "{}:{}:{}.0".format(*parts))
    address = next(filter(None, (pci_address(text or "") for text in spellings)), None)
    if not address:
        raise GpuyardError(f"GPU number {position} has no PCI address, in pci_bus_id or in its id")
    ids = _hex(gpu, "pci/pci_device_id", 8)
    subsystem = _hex(gpu, "pci/pci_sub_system_id", 8)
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


def _reading(gpu: Element) -> GpuReading | Unavailability:
    if says(gpu, "gpu is lost"):
        return Unavailability(UnavailableReason.LOST, "the driver says: GPU is lost")
    architecture = _one_of(ARCHITECTURES, text_at(gpu, "product_architecture"))
    minor = re.fullmatch(r"[0-9]{1,3}", text_at(gpu, "minor_number") or "")
    memory_mib = mib_at(gpu, "fb_memory_usage/total") or None
    mig_enabled = _MIG_MODES.get(word_at(gpu, "mig_mode/current_mig"))
    profiles, instances = mig_instances.instances(gpu, memory_mib) if mig_enabled else ((), ())
    on_fabric = word_at(gpu, "fabric/state") == "completed" and word_at(gpu, "fabric/status") in (
        "success",
        "",
    )
    return GpuReading(
        name=text_at(gpu, "product_name"),
        uuid=text_at(gpu, "uuid"),
        serial=text_at(gpu, "serial"),
        chassis_serial=text_at(gpu, "platforminfo/chassis_serial_number"),
        minor=int(minor[0]) if minor else None,
        brand=_GUEST_BRANDS.get(word_at(gpu, "product_brand"))
        or _one_of(BRANDS, text_at(gpu, "product_brand")),
        architecture=architecture,
        compute_capability=_COMPUTE_CAPABILITIES.get(architecture or ""),
        addressing_mode=_one_of(ADDRESSING_MODES, text_at(gpu, "addressing_mode")),
        memory_mib=memory_mib,
        mig_enabled=mig_enabled,
        profiles=profiles,
        instances=instances,
        mig_pending=_MIG_MODES.get(word_at(gpu, "mig_mode/pending_mig")),
        virtual=word_at(gpu, "gpu_virtualization_mode/virtualization_mode") == "vgpu",
        firmware={part: version for part, path in _FIRMWARE.items() if (version := text_at(gpu, path))},
        power=_power(gpu),
        fabric_clique=_clique(gpu) if on_fabric else None,
        fabric_setback=None if on_fabric else _FABRIC_SETBACKS.get(word_at(gpu, "fabric/state")),
        # A capture lists no links, but only a GPU behind an NVSwitch joins a fabric.
        links=(NvLink(0, True, None),) if on_fabric else (),
    )


def _power(gpu: Element) -> PowerLimits:
    def watts(name: str, before_535: str | None = None) -> int | None:
        text = word_at(gpu, f"gpu_power_readings/{name}") or word_at(
            gpu, f"power_readings/{before_535 or name}"
        )
        match = re.match("[0-9]{1,6}", text)
        return (int(match[0]) or None) if match else None

    return PowerLimits(
        least=watts("min_power_limit"),
        most=watts("max_power_limit"),
        current=watts("requested_power_limit", "power_limit"),
        enforced=watts("current_power_limit", "enforced_power_limit"),
    )


def _clique(gpu: Element) -> str | None:
    cluster = word_at(gpu, "fabric/clusteruuid")
    clique = word_at(gpu, "fabric/cliqueid")
    valid = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12} [0-9]{1,10}", f"{cluster} {clique}")
    return f"{cluster}.{int(clique)}" if valid else None


def _cuda_version(root: Element) -> str | None:
    match = re.match(r"[0-9]{1,3}\.[0-9]{1,2}", word_at(root, "cuda_umd_version", "cuda_version"))
    return match[0] if match else None


def _one_of(names: Mapping[int, str], text: str | None) -> str | None:
    """Return NVML's spelling of `text`, ignoring case and spaces."""
    wanted = (text or "").replace(" ", "").lower()
    return next((name for name in names.values() if name.replace(" ", "").lower() == wanted), None)


def _hex(element: Element, path: str, digits: int) -> int | None:
    match = re.fullmatch(rf"(?:0x)?([0-9a-f]{{1,{digits}}})", word_at(element, path))
    return int(match[1], 16) if match else None
