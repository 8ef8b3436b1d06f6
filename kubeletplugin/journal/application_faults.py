"""Counts the Xids that applications cause, so that a program that keeps failing cannot fill the journal."""

import json
import secrets
from collections.abc import Callable

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import HOUR, MAX_PODS_PER_FAULT, EntryKind
from gpuyard.kubeletplugin.journal.store import EndedEntry

_MAX_ENTRIES = 1000


class ApplicationFaults:
    """One entry counts the repeats of one Xid on one GPU, for an hour or until the GPU's pods change."""

    def __init__(self) -> None:
        self._recent: dict[str, EndedEntry] = {}
        self._unwritten: dict[str, EndedEntry] = {}

    def add(self, fault: Json, pod_uids: dict[str, str | None], now: float) -> None:
        """`pod_uids` has the UID, by `namespace/name`, of each pod that may have caused the fault."""
        self._recent = {key: entry for key, entry in self._recent.items() if now - entry.started < HOUR}
        identity = json.dumps(
            [fault["slot"], fault["uuid"], fault["device"], fault["xid"], pod_uids], sort_keys=True
        )
        entry = self._recent.get(identity) or _new_entry(fault, pod_uids, now)
        entry = entry._replace(data=entry.data | {"count": entry.data["count"] + 1})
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


def _new_entry(fault: Json, pod_uids: dict[str, str | None], now: float) -> EndedEntry:
    pods = sorted(pod_uids)
    data = fault | {"pods": pods[:MAX_PODS_PER_FAULT]}
    if len(pods) == 1:
        data |= {"pod": pods[0], "podUID": pod_uids[pods[0]]}
    return EndedEntry(EntryKind.FAULT, secrets.token_hex(8), now, now, data | {"count": 0})
