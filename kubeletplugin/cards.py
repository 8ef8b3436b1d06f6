"""Remembers which card was in which slot, because a dead card cannot say who it is."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from gpuyard.api.gpu import Gpu, PciDevice, Problem, Trouble, pci_order
from gpuyard.kubeletplugin import stored
from gpuyard.kubeletplugin.stored import optional, typed

log = logging.getLogger(__name__)

VERSION = 1
FILE_NAME = "cards.json"

_GONE = Problem(Trouble.LOST, "it is no longer on the PCI bus")


def recall(remembered: Iterable[Gpu], scanned: Sequence[Gpu]) -> list[Gpu]:
    """Give a card that does not answer its last known identity, and keep one that vanished as lost."""
    before = {gpu.address: gpu for gpu in remembered if gpu.type == "gpu"}
    gpus = [_with_identity(gpu, before.pop(gpu.address, None)) for gpu in scanned]
    moved = {gpu.uuid for gpu in scanned if gpu.uuid}
    gpus += [replace(identity(gpu), problem=_GONE) for gpu in before.values() if gpu.uuid not in moved]
    return sorted(gpus, key=lambda gpu: pci_order(gpu.address))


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


def load(path: Path) -> list[Gpu]:
    try:
        document = stored.read(path, VERSION) or {"cards": []}
        return [_card(typed(card, dict)) for card in typed(document.get("cards"), list)]
    except stored.Unreadable as error:
        log.warning("%s cannot be used: %s; it is kept as %s", path, error, stored.set_aside(path).name)
        return []


def save(path: Path, gpus: Iterable[Gpu]) -> None:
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
    stored.write(path, VERSION, {"cards": cards})


def _card(card: dict[str, object]) -> Gpu:
    return Gpu(
        typed(card.get("vendor"), str),
        PciDevice(
            typed(card.get("pciAddress"), str),
            typed(card.get("pciVendorID"), int),
            optional(card.get("pciDeviceID"), int),
        ),
        uuid=optional(card.get("uuid"), str),
        serial=optional(card.get("serial"), str),
        chassis_serial=optional(card.get("chassisSerial"), str),
        product_name=optional(card.get("productName"), str),
    )


def _with_identity(gpu: Gpu, old: Gpu | None) -> Gpu:
    if not (old and gpu.problem) or is_replacement(old, gpu):
        return gpu
    return replace(
        gpu,
        uuid=gpu.uuid or old.uuid,
        serial=gpu.serial or old.serial,
        chassis_serial=gpu.chassis_serial or old.chassis_serial,
        product_name=gpu.product_name or old.product_name,
    )
