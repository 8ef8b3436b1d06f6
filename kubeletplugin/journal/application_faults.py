"""Counts the errors that applications cause, so that a program that keeps failing cannot fill the journal."""

import json
import secrets
from collections.abc import Callable

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import HOUR, MAX_PODS_PER_FAULT, EntryKind
from gpuyard.kubeletplugin.journal.store import EndedEntry

_MAX_ENTRIES = 1000


class ApplicationFaults:
    """One entry counts the repeats of one error on one GPU, for an hour or until the GPU's pods change."""

    def __init__(self) -> None:
        self._recent: dict[str, EndedEntry] = {}
        self._unwritten: dict[str, EndedEntry] = {}

    def add(self, fault: Json, pod_uids: dict[str, str | None], now: float, count: int = 1) -> None:
        """`pod_uids` has the UID, by `namespace/name`, of each pod that may have caused the fault."""
        self._recent = {key: entry for key, entry in self._recent.items() if now - entry.started < HOUR}
        identity = _identity(fault, pod_uids)
        entry = self._recent.get(identity) or _new_entry(fault, pod_uids, now)
        self._keep(identity, entry._replace(data=fault | entry.data | {"count": entry.data["count"] + count}))

    def add_details(
        self, fault: Json, suspects: dict[str, str | None], guilty: dict[str, str | None]
    ) -> None:
        """Complete the entry of a fault that was added, with `suspects`, before its process was known."""
        identity = _identity(fault, suspects)
        entry = self._recent.get(identity)
        if not entry or "evidence" in entry.data:
            return
        data = fault | entry.data
        # The earlier repeats in an entry may have been other pods'.
        if data["count"] == 1 and guilty != suspects:
            del self._recent[identity]
            identity = _identity(fault, guilty)
            data |= _pod_fields(guilty)
        self._keep(identity, entry._replace(data=data))

    def _keep(self, identity: str, entry: EndedEntry) -> None:
        self._recent[identity] = entry
        self._unwritten[entry.key] = entry
        for entries in (self._recent, self._unwritten):
            if len(entries) > _MAX_ENTRIES:
                oldest = next(iter(entries))
                del entries[oldest]

    def unwritten(self) -> list[EndedEntry]:
        return list(self._unwritten.values())

    def mark_written(self, entries: list[EndedEntry]) -> None:
        """An entry whose count has risen in the meantime stays unwritten."""
        self._unwritten = {key: entry for key, entry in self._unwritten.items() if entry not in entries}

    def correct_times(self, corrected: Callable[[float], float]) -> None:
        for entries in (self._recent, self._unwritten):
            for key, entry in entries.items():
                entries[key] = entry._replace(started=corrected(entry.started), ended=corrected(entry.ended))


def _identity(fault: Json, pod_uids: dict[str, str | None]) -> str:
    """The process is left out, so that a pod cannot make more entries by starting more processes."""
    fields = [fault[name] for name in ("slot", "uuid", "device", "fault", "xid")]
    return json.dumps([*fields, pod_uids], sort_keys=True)


def _new_entry(fault: Json, pod_uids: dict[str, str | None], now: float) -> EndedEntry:
    return EndedEntry(
        EntryKind.FAULT, secrets.token_hex(8), now, now, fault | _pod_fields(pod_uids) | {"count": 0}
    )


def _pod_fields(pod_uids: dict[str, str | None]) -> Json:
    pods = sorted(pod_uids)
    fields: Json = {"pods": pods[:MAX_PODS_PER_FAULT]}
    return fields | {"pod": pods[0], "podUID": pod_uids[pods[0]]} if len(pods) == 1 else fields
