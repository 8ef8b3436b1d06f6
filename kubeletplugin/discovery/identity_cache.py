"""Remembers which card was in which slot, because a dead card cannot say who it is."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuyard.domain.gpu import OFF_BUS, Gpu, PowerLimits
from gpuyard.domain.pci import PciDevice, pci_order
from gpuyard.domain.serials import none_if_placeholder
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.machine_identity import origin_fields, was_written_here
from gpuyard.kubeletplugin.storage.versioned_json import optional, typed

log = logging.getLogger(__name__)

VERSION = 1
FILE_NAME = "cards.json"

_IDENTITY = ("uuid", "serial", "chassis_serial", "product_name")
_NODE_WIDE = ("driver_version", "compute_api_version", "fabric_clique")
_FACTS = (
    *_IDENTITY,
    *_NODE_WIDE,
    *("architecture", "memory_mib", "compute_capability", "firmware", "power", "partitioning", "virtual"),
    "link_group",
)


def merge_with_scan(remembered: Iterable[Gpu], scanned: Sequence[Gpu]) -> list[Gpu]:
    """Give a card that does not answer its last known identity, and keep one that vanished as lost."""
    before = {gpu.address: gpu for gpu in remembered if gpu.type == "gpu"}
    gpus = [with_last_known(gpu, before.pop(gpu.address, None), _IDENTITY) for gpu in scanned]
    moved = {gpu.uuid for gpu in scanned if gpu.uuid}
    gpus += [replace(identity(gpu), problem=OFF_BUS) for gpu in before.values() if gpu.uuid not in moved]
    return sorted(gpus, key=lambda gpu: pci_order(gpu.address))


def with_last_known(gpu: Gpu, old: Gpu | None, names: Sequence[str] = _FACTS) -> Gpu:
    """Fill in from `old` what a card no longer says. One that answers keeps only who it is."""
    if not old or is_replacement(old, gpu) or (gpu.responsive and not (gpu.uuid and gpu.uuid == old.uuid)):
        return gpu
    names = _IDENTITY if gpu.responsive else names
    lacking = {name: getattr(old, name) for name in names if getattr(gpu, name) in (None, {}, PowerLimits())}
    if gpu.on_bus and not lacking:
        return gpu
    return replace(gpu, **lacking, pci=gpu.pci if gpu.on_bus else replace(old.pci, driver=None))


def without_outdated(gpu: Gpu, neighbours: Iterable[Gpu]) -> Gpu:
    """A dead card must not speak for the node's driver once the others have a new one."""
    living = [other for other in neighbours if other.responsive and other.vendor == gpu.vendor]
    outdated: dict[str, Any] = {
        name: None for name in _NODE_WIDE if all(getattr(gpu, name) != getattr(g, name) for g in living)
    }
    return replace(gpu, **outdated) if living else gpu


def is_replacement(old: Gpu, new: Gpu) -> bool:
    pairs = ((old.uuid, new.uuid), (old.serial, new.serial), (old.pci.device_id, new.pci.device_id))
    return any(before and after and before != after for before, after in pairs)


def identity(gpu: Gpu) -> Gpu:
    return Gpu(
        gpu.vendor,
        PciDevice(gpu.address, gpu.pci.vendor_id, gpu.pci.device_id),
        uuid=gpu.uuid,
        serial=gpu.serial,
        chassis_serial=gpu.chassis_serial,
        product_name=gpu.product_name,
    )


def load(path: Path, node: str, machine: Collection[str] = ()) -> list[Gpu]:
    try:
        document = versioned_json.read(path, VERSION) or {"cards": []}
        if not was_written_here(document, node, machine):  # It came with a disk image.
            return []
        return [_card(typed(card, dict)) for card in typed(document.get("cards"), list)]
    except versioned_json.UnreadableFileError as error:
        log.warning(
            "%s cannot be used: %s; it is kept as %s", path, error, versioned_json.set_aside(path).name
        )
        return []


def save(path: Path, node: str, gpus: Iterable[Gpu], machine: Collection[str] = ()) -> None:
    cards = [
        {
            "vendor": gpu.vendor,
            "pciAddress": gpu.address,
            "pciVendorID": gpu.pci.vendor_id,
            "pciDeviceID": gpu.pci.device_id,
            "uuid": gpu.uuid,
            "serial": gpu.serial,
            "chassisSerial": gpu.chassis_serial,
            "productName": gpu.product_name,
        }
        for gpu in gpus
    ]
    versioned_json.write(path, VERSION, {**origin_fields(node, machine), "cards": cards}, reserve=True)


def _card(card: dict[str, object]) -> Gpu:
    return Gpu(
        typed(card.get("vendor"), str),
        PciDevice(
            typed(card.get("pciAddress"), str),
            typed(card.get("pciVendorID"), int),
            optional(card.get("pciDeviceID"), int),
        ),
        # An earlier release stored placeholders too.
        uuid=none_if_placeholder(optional(card.get("uuid"), str)),
        serial=none_if_placeholder(optional(card.get("serial"), str)),
        chassis_serial=none_if_placeholder(optional(card.get("chassisSerial"), str)),
        product_name=optional(card.get("productName"), str),
    )
