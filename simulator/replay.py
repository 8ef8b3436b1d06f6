"""Turns a real `nvidia-smi -q -x` capture into a host. What the capture lacks, the host does not know."""

import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from gpuyard.api.gpu import MIB, PciDevice, Problem
from gpuyard.simulator.machine import NVIDIA, Card, Machine
from gpuyard.vendors.nvidia.capture import read_capture
from gpuyard.vendors.nvidia.names import ADDRESSING_MODES, ARCHITECTURES, BRANDS
from gpuyard.vendors.nvidia.readings import CardReading

_FABRIC_COMPLETED = 3
_VGPU = 2
_MAX_MINOR = 253


def machine(path: Path) -> Machine:
    capture = read_capture(path)
    readings = [capture.cards[device.address] for device in capture.devices]
    cards = [_card(device, reading) for device, reading in zip(capture.devices, readings, strict=True)]
    _give_minors(cards)
    result = Machine(cards, capture=capture.xml)
    if version := capture.driver.version:
        result.nvml["driver_version"] = version
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){1,3}", version):  # It goes into file names.
            result.driver_version = version
    if cuda := capture.driver.cuda_version:
        major, minor = map(int, cuda.split("."))
        result.nvml["cuda_version"] = major * 1000 + minor * 10
    return result


def _card(device: PciDevice, reading: CardReading | Problem) -> Card:
    card = Card(device.address, NVIDIA, device.device_id, device.class_code or 0x0302, "nvidia")
    if device.subsystem_vendor_id is not None and device.subsystem_device_id is not None:
        card.subsystem = device.subsystem_vendor_id, device.subsystem_device_id
    if isinstance(reading, Problem):
        card.faults = ["lost"]
        return card
    major, _, minor = (reading.compute_capability or "").partition(".")
    cluster, _, clique = (reading.fabric_clique or "").partition(".")
    answers: dict[str, str | int | None] = {
        "name": reading.name,
        "uuid": reading.uuid,
        "serial": reading.serial,
        "chassis_serial": reading.chassis_serial,
        "brand": _number(BRANDS, reading.brand),
        "architecture": _number(ARCHITECTURES, reading.architecture),
        "addressing_mode": _number(ADDRESSING_MODES, reading.addressing_mode),
        "major": major,
        "minor": minor,
        "memory": reading.memory_mib and reading.memory_mib * MIB,
        "mig": None if reading.mig_enabled is None else int(reading.mig_enabled),
        "mig_pending": None if reading.mig_pending is None else int(reading.mig_pending),
        "virtualization": _VGPU if reading.virtual else None,
        **reading.firmware,
        **{f"power_{name}": watts and watts * 1000 for name, watts in vars(reading.power).items()},
        "switch_links": len(reading.links) or None,
        "fabric_state": _FABRIC_COMPLETED if reading.links else None,
        "cluster_uuid": cluster.replace("-", ""),
        "clique_id": clique,
    }
    card.minor = reading.minor
    card.nvml = {key: value for key, value in answers.items() if value not in (None, "")}
    return card


def _give_minors(cards: list[Card]) -> None:
    """A capture from Windows has none, and an edited one may repeat them."""
    taken: set[int | None] = set()
    for card in cards:
        if card.minor in taken or (card.minor or 0) > _MAX_MINOR:
            card.minor = None
        taken.add(card.minor)
    free = (number for number in count() if number not in taken)
    for card in cards:
        card.minor = next(free) if card.minor is None else card.minor


def _number(names: Mapping[int, str], name: str | None) -> int | None:
    return next((number for number, candidate in names.items() if candidate == name), None)
