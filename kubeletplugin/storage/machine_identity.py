"""Tells the state files of a node that was renamed from those that came with a disk image."""

from collections.abc import Collection, Mapping
from typing import Any

from gpuyard.domain.serials import none_if_placeholder
from gpuyard.kubeletplugin.storage.versioned_json import typed
from gpuyard.vendors.hardware.host import Host, read_text

# Many boards leave their firmware's sample value in place.
_SAMPLE_UUID = "03000200-0400-0500-0006-000700080009"


def boot_id(host: Host) -> str | None:
    return read_text(host.path("/proc/sys/kernel/random/boot_id"))


def machine_ids(host: Host) -> list[str]:
    """The IDs that stay when a node is renamed. Unlike /etc/machine-id, no disk image carries them."""
    product = (none_if_placeholder(read_text(host.path("/sys/class/dmi/id/product_uuid"))) or "").lower()
    return [id_ for id_ in (boot_id(host), product) if id_ and id_ != _SAMPLE_UUID]


def origin_fields(node: str, machine: Collection[str]) -> dict[str, object]:
    """The fields by which a file says where it was written."""
    return {"node": node, **({"machineIDs": list(machine)} if machine else {})}


def was_written_here(document: Mapping[str, Any], node: str, machine: Collection[str]) -> bool:
    stored_ids = typed(document.get("machineIDs", []), list)
    return document.get("node", node) == node or any(id_ in stored_ids for id_ in machine)
