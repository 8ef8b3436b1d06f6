"""Remembers which card was in which PCI slot, because a dead card cannot report its own identity."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuyard.domain.gpu import OFF_BUS, Gpu, PowerLimits
from gpuyard.domain.pci import PciDevice, pci_order
from gpuyard.domain.serials import none_if_placeholder
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.machine_identity import origin_fields, was_written_here
from gpuyard.kubeletplugin.storage.versioned_json import optional, typed

VERSION = 1
FILE_NAME = "cards.json"

_IDENTITY_FIELDS = ("uuid", "serial", "chassis_serial", "product_name")
_NODE_WIDE_FIELDS = ("driver_version", "compute_api_version", "fabric_clique")
_ALL_FIELDS = (
    *_IDENTITY_FIELDS,
    *_NODE_WIDE_FIELDS,
    "architecture",
    "memory_mib",
    "compute_capability",
    "firmware",
    "power",
    "partitioning",
    "virtual",
    "link_group",
)
_UNKNOWN_VALUES: tuple[object, ...] = (None, {}, PowerLimits())


class IdentityCache:
    """The file of identities in the state folder. Its methods block."""

    def __init__(self, state_dir: Path, node: str, machine: Collection[str]) -> None:
        self._path = state_dir / FILE_NAME
        self._node = node
        self._machine = machine
        self._has_saved = False

    def load(self) -> list[Gpu]:
        return load(self._path, self._node, self._machine)

    def update(self, gpus_by_vendor: Mapping[str, Sequence[Gpu]]) -> list[tuple[Gpu, Gpu]]:
        """Save the scanned vendors' GPUs, and return the old and the new card of each replacement."""
        saved = {gpu.address: gpu for gpu in self.load()}
        current = {address: gpu for address, gpu in saved.items() if gpu.vendor not in gpus_by_vendor}
        for gpus in gpus_by_vendor.values():
            current |= {gpu.address: identity(gpu) for gpu in gpus if gpu.type == "gpu"}
        # Each agent saves once even with no change, so that the file has the machine's current IDs.
        if current != saved or (current and not self._has_saved):
            save(self._path, self._node, current.values(), self._machine)
            self._has_saved = True
        pairs = [(saved[address], current[address]) for address in saved.keys() & current.keys()]
        return [(old, new) for old, new in pairs if is_replacement(old, new)]


def merge_with_scan(remembered: Iterable[Gpu], scanned: Sequence[Gpu]) -> list[Gpu]:
    """Give an unresponsive GPU its last known identity, and keep one that has vanished as lost."""
    unseen = {gpu.address: gpu for gpu in remembered if gpu.type == "gpu"}
    gpus = [with_last_known(gpu, unseen.pop(gpu.address, None), _IDENTITY_FIELDS) for gpu in scanned]
    # A card whose UUID is in the scan has only moved to another slot.
    scanned_uuids = {gpu.uuid for gpu in scanned if gpu.uuid}
    gpus += [
        replace(identity(gpu), problem=OFF_BUS) for gpu in unseen.values() if gpu.uuid not in scanned_uuids
    ]
    return sorted(gpus, key=lambda gpu: pci_order(gpu.address))


def with_last_known(gpu: Gpu, old: Gpu | None, fields: Sequence[str] = _ALL_FIELDS) -> Gpu:
    """Fill in from `old` the fields that a GPU no longer reports.

    A responsive GPU gets only its identity filled in, and only if its UUID shows that it is the same card.
    """
    if not old or is_replacement(old, gpu):
        return gpu
    if gpu.responsive:
        if not gpu.uuid or gpu.uuid != old.uuid:
            return gpu
        fields = _IDENTITY_FIELDS
    missing = {name: getattr(old, name) for name in fields if getattr(gpu, name) in _UNKNOWN_VALUES}
    if gpu.on_bus and not missing:
        return gpu
    return replace(gpu, **missing, pci=gpu.pci if gpu.on_bus else replace(old.pci, driver=None))


def without_outdated(gpu: Gpu, neighbours: Iterable[Gpu]) -> Gpu:
    """Drop a dead GPU's remembered driver version, and the like, once no responsive GPU has that value."""
    responsive = [other for other in neighbours if other.responsive and other.vendor == gpu.vendor]
    if not responsive:
        return gpu
    outdated: dict[str, Any] = {
        name: None
        for name in _NODE_WIDE_FIELDS
        if all(getattr(gpu, name) != getattr(other, name) for other in responsive)
    }
    return replace(gpu, **outdated)


def is_replacement(old: Gpu, new: Gpu) -> bool:
    pairs = ((old.uuid, new.uuid), (old.serial, new.serial), (old.pci.device_id, new.pci.device_id))
    return any(before and after and before != after for before, after in pairs)


def identity(gpu: Gpu) -> Gpu:
    """Return the GPU with only the fields that the file stores."""
    return Gpu(
        gpu.vendor,
        PciDevice(gpu.address, gpu.pci.vendor_id, gpu.pci.device_id),
        uuid=gpu.uuid,
        serial=gpu.serial,
        chassis_serial=gpu.chassis_serial,
        product_name=gpu.product_name,
    )


def load(path: Path, node: str, machine: Collection[str] = ()) -> list[Gpu]:
    def decode(document: dict[str, Any]) -> list[Gpu]:
        if not was_written_here(document, node, machine):  # The file came with a disk image.
            return []
        return [_decode_card(typed(card, dict)) for card in typed(document.get("cards"), list)]

    return versioned_json.load(path, VERSION, decode) or []


def save(path: Path, node: str, gpus: Iterable[Gpu], machine: Collection[str] = ()) -> None:
    document = {**origin_fields(node, machine), "cards": list(map(_encode_card, gpus))}
    versioned_json.write(path, VERSION, document, reserve=True)


def _encode_card(gpu: Gpu) -> dict[str, object]:
    return {
        "vendor": gpu.vendor,
        "pciAddress": gpu.address,
        "pciVendorID": gpu.pci.vendor_id,
        "pciDeviceID": gpu.pci.device_id,
        "uuid": gpu.uuid,
        "serial": gpu.serial,
        "chassisSerial": gpu.chassis_serial,
        "productName": gpu.product_name,
    }


def _decode_card(card: dict[str, object]) -> Gpu:
    return Gpu(
        typed(card.get("vendor"), str),
        PciDevice(
            typed(card.get("pciAddress"), str),
            typed(card.get("pciVendorID"), int),
            optional(card.get("pciDeviceID"), int),
        ),
        # An earlier release also stored placeholders, such as a serial of all zeros.
        uuid=none_if_placeholder(optional(card.get("uuid"), str)),
        serial=none_if_placeholder(optional(card.get("serial"), str)),
        chassis_serial=none_if_placeholder(optional(card.get("chassisSerial"), str)),
        product_name=optional(card.get("productName"), str),
    )
