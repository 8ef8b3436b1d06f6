"""Reads the JSON of `xpu-smi discovery` and `xpu-smi stats`, as versions 1 and 2 write it."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from gpuyard.domain.gpu import MIB
from gpuyard.domain.pci import pci_id
from gpuyard.domain.telemetry import Measure
from gpuyard.vendors.selftest.inspector import ToolReading

# For each measure: its metric's name in version 1, and its two keys in version 2. Both versions use °C, watts
# and MiB.
_SENSORS = {
    Measure.CORE_TEMPERATURE: ("XPUM_STATS_GPU_CORE_TEMPERATURE", "temperature", "gpu_core_celsius"),
    Measure.MEMORY_TEMPERATURE: ("XPUM_STATS_MEMORY_TEMPERATURE", "temperature", "memory_celsius"),
    Measure.POWER: ("XPUM_STATS_POWER", "power", "gpu_power_w"),
    Measure.MEMORY_USED: ("XPUM_STATS_MEMORY_USED", "memory", "used_mib"),
}
_ADDED_OVER_TILES = {Measure.POWER: 1, Measure.MEMORY_USED: MIB}
# These keys describe the hardware, and name no user's process.
_SHAREABLE = re.compile(
    r"device_(list|id|name|function_type|level)|pci_(bdf_address|device_id)|drm_device|driver_version"
    r"|memory_physical_size_byte|gfx_firmware_version|tile_level|tile_id|data_list|metrics_type|value"
    r"|temperature|gpu_core_celsius|memory_celsius|power|gpu_power_w|memory|used_mib|tile_?[0-9]+|current"
)


def shareable(answer: Any) -> Any:
    """Return the answer with only the keys that are known to say nothing about the node's workloads."""
    if isinstance(answer, dict):
        return {key: shareable(value) for key, value in answer.items() if _SHAREABLE.fullmatch(key)}
    return list(map(shareable, answer)) if isinstance(answer, list) else answer


def objects(value: object) -> list[Mapping[str, Any]]:
    """Return the JSON objects in a list. With no device, the tool writes null or a sentence in its place."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def tool_reading(device: Mapping[str, Any], stats: Mapping[str, Any]) -> ToolReading:
    device_id = str(device.get("pci_device_id"))
    node = str(device.get("drm_device"))
    facts = {
        "PCI device ID": pci_id(int(device_id, 16))
        if re.fullmatch("(?i)(0x)?[0-9a-f]{1,4}", device_id)
        else None,
        "card node": node if node.startswith("/dev/dri/card") else None,
        "virtual function": {"physical": False, "virtual": True}.get(str(device.get("device_function_type"))),
    }
    mib = int(_number(device.get("memory_physical_size_byte")) or 0) // MIB
    return ToolReading(facts, mib or None, dict(_sensors(stats)))


def _sensors(stats: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    of_gpu = objects(stats.get("device_level"))
    of_tiles = [
        metric for tile in objects(stats.get("tile_level")) for metric in objects(tile.get("data_list"))
    ]
    for name, (metric, section, key) in _SENSORS.items():
        found = [entry.get("value") for entry in of_gpu if entry.get("metrics_type") == metric]
        found = found or [entry.get("value") for entry in of_tiles if entry.get("metrics_type") == metric]
        found = found or [_member(tile, "current") for tile in _members(_member(stats.get(section), key))]
        if numbers := [number for value in found if (number := _number(value))]:
            yield name, sum(numbers) * _ADDED_OVER_TILES[name] if name in _ADDED_OVER_TILES else max(numbers)


def _member(container: object, key: str) -> object:
    return container.get(key) if isinstance(container, dict) else None


def _members(container: object) -> list[object]:
    return list(container.values()) if isinstance(container, dict) else []


def _number(value: object) -> float | None:
    """Return a finite number, or None. Version 1 writes some numbers as strings."""
    with suppress(ValueError):
        if math.isfinite(number := float(str(value))):
            return number
    return None
