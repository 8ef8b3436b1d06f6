"""Identifies the machine, to tell a renamed node's state files from those that came with a disk image."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gpuyard.domain.serials import none_if_placeholder
from gpuyard.kubeletplugin.storage.versioned_json import typed
from gpuyard.vendors.hardware.host import Host, read_text

# Many boards leave their firmware's sample value in place.
_SAMPLE_UUID = "03000200-0400-0500-0006-000700080009"


def boot_id(host: Host | None = None) -> str | None:
    """Return the host's boot ID or, with no host, that of the kernel that this process runs on."""
    path = "/proc/sys/kernel/random/boot_id"
    return read_text(host.path(path) if host else Path(path))


def machine_ids(host: Host) -> list[str]:
    """Return the IDs that survive a rename of the node. Unlike /etc/machine-id, no disk image has them."""
    product_uuid = none_if_placeholder(read_text(host.path("/sys/class/dmi/id/product_uuid"))) or ""
    return [id_ for id_ in (boot_id(host), product_uuid.lower()) if id_ and id_ != _SAMPLE_UUID]


def origin_fields(node: str, machine: Collection[str]) -> dict[str, object]:
    """Return the fields with which a file records where it was written."""
    return {"node": node, "machineIDs": list(machine)} if machine else {"node": node}


def was_written_here(document: Mapping[str, Any], node: str, machine: Collection[str]) -> bool:
    stored_ids = typed(document.get("machineIDs", []), list)
    return document.get("node", node) == node or any(id_ in stored_ids for id_ in machine)
