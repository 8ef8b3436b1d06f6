"""Turns the node label `nvidia.com/mig.config` into layouts, as NVIDIA's tool mig-parted would.

The label's value is one of mig-parted's stock names, or a name from a file in its format.
"""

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
# For `all-balanced`: how many instances of 1, 2 and 3 compute slices to create, by the GPU's slices.
_BALANCED = {7: (2, 1, 1), 4: (2, 1)}

Entry = Mapping[str, Any]


def desired_layouts(
    name: str, file: str | bytes | GpuyardError | None, gpus: Sequence[Gpu]
) -> dict[str, DesiredLayout]:
    """Return each GPU's layout by PCI address.

    A name in the file takes precedence over a stock name. While the file cannot be read, every layout has an
    error, so nothing is changed.
    """
    blank = DesiredLayout(f"{LAYOUT_LABEL}={name}")
    configs = _configs(file) if isinstance(file, str | bytes) else file or {}

    def layout_of(index: int, gpu: Gpu) -> DesiredLayout:
        if isinstance(configs, GpuyardError):
            return replace(
                blank, error=str(configs), source_pending=configs is file and name != "all-disabled"
            )
        if name not in configs:
            return _stock(blank, name, gpu)
        entry = next((entry for entry in reversed(configs[name]) if _selects(entry, index, gpu)), None)
        if not entry:
            return replace(blank, keeps_partitions=True)
        counts = entry.get("mig-devices") or {}
        return replace(blank, technology=MIG, profiles=counts) if entry["mig-enabled"] else blank

    return {gpu.address: layout_of(index, gpu) for index, gpu in enumerate(gpus) if gpu.partitioning}


def file_error(text: str) -> GpuyardError | None:
    """Return why a file in mig-parted's format cannot be used, if it cannot."""
    configs = _configs(text)
    return configs if isinstance(configs, GpuyardError) else None


def _stock(blank: DesiredLayout, name: str, gpu: Gpu) -> DesiredLayout:
    assert gpu.partitioning
    profiles = gpu.partitioning.profiles
    enabled = replace(blank, technology=MIG)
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
    has_index = isinstance(entry["devices"], str) or index in entry["devices"]  # The string is `all`.
    filters = _filters(entry)
    pci_ids = (gpu.pci.device_id or 0) << 16 | gpu.pci.vendor_id
    return has_index and (not filters or pci_ids in filters)


def _filters(entry: Entry) -> list[int]:
    """Return the entry's device filters. YAML has already turned an unquoted one into a number."""
    given = entry.get("device-filter") or []
    values = given if isinstance(given, list) else [given]
    return [value if isinstance(value, int) else int(value, 16) for value in values]


@lru_cache(maxsize=1)
def _configs(text: str | bytes) -> Mapping[str, Sequence[Entry]] | GpuyardError:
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


def _expect(condition: object, what: object, should: str) -> None:
    if not condition:
        raise GpuyardError(f"in {_SOURCE}, {what!s:.100} must be {should}")
