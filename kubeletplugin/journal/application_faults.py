"""Counts the Xids that programs cause, so that a program that keeps failing cannot fill the journal."""

import json
import secrets
from collections.abc import Callable

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import HOUR, MAX_PODS_PER_FAULT, EntryKind
from gpuyard.kubeletplugin.journal.store import EndedEntry

_MAX_ENTRIES = 1000


class ApplicationFaults:
    """One entry has an Xid of one GPU, with its repeats for an hour while the GPU has the same pods."""

    def __init__(self) -> None:
        self._entries: dict[str, EndedEntry] = {}
        self._unwritten: dict[str, EndedEntry] = {}

    def add(self, fault: Json, pods: dict[str, str | None], now: float) -> None:
        """`pods` has the UID of each pod that may have caused the fault."""
        names = sorted(pods)
        holders: Json = {"pods": names[:MAX_PODS_PER_FAULT]}
        if len(names) == 1:
            holders |= {"pod": names[0], "podUID": pods[names[0]]}
        same = json.dumps([*(fault[key] for key in ("slot", "uuid", "device", "xid")), pods], sort_keys=True)
        self._entries = {key: entry for key, entry in self._entries.items() if now - entry.started < HOUR}
        first = EndedEntry(EntryKind.FAULT, secrets.token_hex(8), now, now, fault | holders | {"count": 0})
        entry = self._entries.get(same, first)
        entry = entry._replace(data=entry.data | {"count": entry.data["count"] + 1})
        self._entries[same] = self._unwritten[entry.key] = entry
        for entries in (self._entries, self._unwritten):
            if len(entries) > _MAX_ENTRIES:
                del entries[next(iter(entries))]

    def unwritten(self) -> list[EndedEntry]:
        return list(self._unwritten.values())

    def mark_written(self, entries: list[EndedEntry]) -> None:
        self._unwritten = {key: entry for key, entry in self._unwritten.items() if entry not in entries}

    def correct_times(self, corrected: Callable[[float], float]) -> None:
        for entries in (self._entries, self._unwritten):
            for key, entry in entries.items():
                entries[key] = entry._replace(started=corrected(entry.started), ended=corrected(entry.ended))
