"""The label `nvidia.com/mig.config`: mig-parted's stock names, and its file format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_yaml
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import geometry
from gpuyard.domain.partitions.layouts import MIG, DesiredLayout
from gpuyard.vendors.nvidia.profile.upstream import LAYOUT_LABEL

_SOURCE = "the MIG configuration"
# How many of the smallest profile with 1, 2 and 3 slices, by the card's slices.
_BALANCED = {7: (2, 1, 1), 4: (2, 1)}

Entry = Mapping[str, Any]


def shapes(name: str, file: str | GpuyardError | None, cards: Sequence[Gpu]) -> dict[str, DesiredLayout]:
    """The file's names come before the stock ones. While it cannot be read, nothing is changed."""
    blank = DesiredLayout(f"{LAYOUT_LABEL}={name}")
    configs = _configs(file) if isinstance(file, str) else file or {}

    def shape(index: int, gpu: Gpu) -> DesiredLayout:
        if isinstance(configs, GpuyardError):
            return replace(
                blank, error=str(configs), source_pending=configs is file and name != "all-disabled"
            )
        if name not in configs:
            return _stock(blank, name, gpu)
        if not (entry := next((e for e in reversed(configs[name]) if _selects(e, index, gpu)), None)):
            return replace(blank, keeps_partitions=True)
        counts = entry.get("mig-devices") or {}
        return replace(blank, technology=MIG, profiles=counts) if entry["mig-enabled"] else blank

    return {gpu.address: shape(index, gpu) for index, gpu in enumerate(cards) if gpu.partitioning}


def _stock(blank: DesiredLayout, name: str, gpu: Gpu) -> DesiredLayout:
    assert gpu.partitioning
    profiles, enabled = gpu.partitioning.profiles, replace(blank, technology=MIG)
    if name == "all-disabled":
        return blank
    if not re.fullmatch(r"all-(enabled|balanced|[0-9]+g\.[0-9]+gb[a-z.-]*)", name):
        return replace(blank, error=f"{name} is neither a stock name nor in {_SOURCE}")
    if name == "all-enabled" or not (profiles or gpu.partitioning.enabled):
        return enabled
    if name == "all-balanced" and (counts := _BALANCED.get(gpu.partitioning.total_slices or 0)):
        plain = sorted((p for p in profiles if p.name.endswith("gb")), key=lambda p: -p.memory_mib)
        smallest = {profile.slices: profile.name for profile in plain}
        return replace(
            enabled, profiles={smallest.get(n, f"{n}g"): count for n, count in enumerate(counts, 1)}
        )
    wanted = name.removeprefix("all-")
    found = next((profile for profile in profiles if profile.name.replace("+", ".") == wanted), None)
    return replace(
        enabled, profiles={found.name: geometry.max_count(profiles, found)} if found else {wanted: 1}
    )


def _selects(entry: Entry, index: int, gpu: Gpu) -> bool:
    own, filters = (gpu.pci.device_id or 0) << 16 | gpu.pci.vendor_id, _filters(entry)
    return (isinstance(entry["devices"], str) or index in entry["devices"]) and (
        not filters or own in filters
    )


def _filters(entry: Entry) -> list[int]:
    """YAML reads one that is not quoted as a number."""
    given = entry.get("device-filter") or []
    return [
        own if isinstance(own, int) else int(own, 16)
        for own in (given if isinstance(given, list) else [given])
    ]


@lru_cache(maxsize=1)
def _configs(text: str) -> Mapping[str, Sequence[Entry]] | GpuyardError:
    try:
        document = _mapping(load_yaml(text, _SOURCE), "it", "version", "mig-configs")
        _expect(document.get("version") == "v1", "version", "v1")
        configs = _mapping(document.get("mig-configs"), "mig-configs")
        for name, entries in configs.items():
            _expect(isinstance(entries, list) and 0 < len(entries) <= 128, name, "a list of 1 to 128 entries")
            for entry in entries:
                _check(entry, f"an entry of {name}")
    except GpuyardError as error:
        return error
    return {str(name): entries for name, entries in configs.items()}


def _check(given: object, where: str) -> None:
    entry = _mapping(given, where, "devices", "device-filter", "mig-enabled", "mig-devices")
    devices, enabled, counts = (entry.get(key) for key in ("devices", "mig-enabled", "mig-devices"))
    indexes = isinstance(devices, list) and all(type(index) is int for index in devices)
    _expect(str(devices).lower() == "all" or indexes, f"devices in {where}", "all, or a list of indexes")
    _expect(isinstance(enabled, bool), f"mig-enabled in {where}", "true or false")
    _expect(enabled or not counts, f"mig-devices in {where}", "empty, as mig-enabled is false")
    for profile, count in _mapping(counts, f"mig-devices in {where}").items() if enabled else ():
        _expect(
            isinstance(profile, str) and type(count) is int and count >= 0, f"{profile} in {where}", "a count"
        )
    try:
        _filters(entry)
    except (TypeError, ValueError):
        _expect(False, f"device-filter in {where}", "like 0x233010DE")


def _mapping(value: object, where: str, *keys: str) -> Mapping[str, Any]:
    _expect(isinstance(value, dict), where, "a mapping")
    assert isinstance(value, dict)
    if keys and (unknown := [key for key in value if key not in keys]):
        raise GpuyardError(f"in {_SOURCE}, {where:.100} has the unknown key {unknown[0]!r:.60}")
    return value


def _expect(holds: object, what: object, should: str) -> None:
    if not holds:
        raise GpuyardError(f"in {_SOURCE}, {what!s:.100} must be {should}")
