"""Reads and writes `kernel-log.json`, which says how much of the kernel's log `health.json` accounts for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.versioned_json import number, optional, typed

VERSION = 1
FILE_NAME = "kernel-log.json"

XidCounts = Mapping[tuple[str, int], int]
"""How often each Xid has occurred, by PCI address and Xid."""


@dataclass(frozen=True)
class Cursor:
    boot_id: str | None = None
    next_sequence: int = 0
    """The records of that boot before this one have been dealt with."""
    xids: XidCounts = field(default_factory=dict)
    """The counts in `health.json` at that point. What it has beyond them was counted from later records.

    The two files cannot be written in one step, and an agent may have heard an Xid only from its driver.
    """


def load(path: Path) -> Cursor:
    return versioned_json.load(path, VERSION, _decode) or Cursor()


def save(path: Path, cursor: Cursor) -> None:
    xids: dict[str, dict[int, int]] = {}
    for (address, xid), count in cursor.xids.items():
        xids.setdefault(address, {})[xid] = count
    document = {"bootID": cursor.boot_id, "nextSequence": cursor.next_sequence, "xids": xids}
    versioned_json.write(path, VERSION, document)


def _decode(document: dict[str, Any]) -> Cursor:
    xids = {
        (address, int(xid)): int(number(count))
        for address, counts in typed(document.get("xids", {}), dict).items()
        for xid, count in typed(counts, dict).items()
    }
    return Cursor(optional(document.get("bootID"), str), int(number(document.get("nextSequence"))), xids)
