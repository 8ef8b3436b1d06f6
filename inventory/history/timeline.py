"""Infers from history entries where a GPU really was, and when it was replaced, in any order of arrival."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.journal import NO_USABLE_DRIVER, EntryKind

REPLACEMENT = "replacement"
"""The kind of entry that is derived from two placements. It is never stored."""

_IDENTITY_FIELDS = ("uuid", "serial", "deviceID")
_start_time = attrgetter("started")


@dataclass(frozen=True)
class HistoryEntry:
    cluster: str
    node: str
    kind: str
    started: float
    ended: float | None
    data: dict[str, Any]

    @property
    def slot(self) -> str:
        """The GPU's PCI address. It is empty for an entry about the whole node."""
        return str(self.data.get("slot", ""))

    @property
    def location(self) -> tuple[str, str, str]:
        return self.cluster, self.node, self.slot

    @property
    def gpu_identity(self) -> object:
        """A GPU with neither a UUID nor a serial is known only by its location."""
        return self.data.get("uuid") or self.data.get("serial") or self.location

    def ended_by(self, limit: float) -> float:
        """Return the entry's end, or `limit` if the entry lasts beyond that."""
        return limit if self.ended is None else min(self.ended, limit)

    def touches(self, other: "HistoryEntry") -> bool:
        """Return whether the two are on one node, and overlap in time or follow each other directly."""
        later_start = max(self.started, other.started)
        meet = all(entry.ended is None or entry.ended >= later_start for entry in (self, other))
        return meet and self.cluster == other.cluster and self.node == other.node


def corrected_for_moves(
    entries: Iterable[HistoryEntry], placements: Sequence[HistoryEntry]
) -> Iterator[HistoryEntry]:
    """End each entry when its GPU shows up elsewhere, and drop those made after the GPU had left.

    A node that is powered off cannot report that its GPU was taken out.
    """
    placements_by_gpu: dict[object, list[HistoryEntry]] = {}
    for placement in placements:
        placements_by_gpu.setdefault(placement.gpu_identity, []).append(placement)
    for entry in entries:
        # Only a UUID is sure to mean one GPU. Two GPUs on a board share a serial.
        of_gpu = placements_by_gpu.get(entry.gpu_identity, []) if "uuid" in entry.data else []
        may_be_remembered = entry.kind == EntryKind.FAULT or entry.data.get("reason") == NO_USABLE_DRIVER
        if may_be_remembered and not _gpu_was_there(entry, of_gpu):
            continue
        moves = [
            placement.started
            for placement in of_gpu
            if placement.started > entry.started and placement.location != entry.location
        ]
        yield replace(entry, ended=entry.ended_by(min(moves))) if moves else entry


def _gpu_was_there(entry: HistoryEntry, placements: Sequence[HistoryEntry]) -> bool:
    """An agent that cannot reach a GPU makes entries under the identity that it remembers for the slot."""
    earlier = (placement for placement in placements if placement.started <= entry.started)
    last = max(earlier, key=_start_time, default=entry)
    if entry.data.get("fault") == UnavailableReason.LOST or last.ended is None or last.ended >= entry.started:
        return last.location == entry.location
    # Without a driver no GPU can be identified. Where this one showed up next tells whether it was here.
    later = (placement for placement in placements if placement.started > entry.started)
    following = min(later, key=_start_time, default=None)
    return following is not None and following.location == entry.location


def before_their_serial(placements: Iterable[HistoryEntry]) -> Iterator[tuple[HistoryEntry, HistoryEntry]]:
    """Pair each placement from before a GPU reported its serial with the first one in which it did.

    A newer kernel can give a serial to a GPU that was known only by its slot. The same model in the same
    slot of the same machine was taken for the same GPU until then, and so it still is.
    """
    newest_first = sorted(placements, key=lambda entry: (entry.location, entry.started), reverse=True)
    for _, in_slot in groupby(newest_first, key=lambda entry: entry.location):
        identified = None
        for entry in in_slot:
            if entry.gpu_identity != entry.location:
                # A GPU with a UUID lacks it only while it has no driver, which `corrected_for_moves` handles.
                identified = None if "uuid" in entry.data else entry
            elif identified and not _differ(entry, identified, ("deviceID", "machine")):
                yield entry, identified
            else:
                identified = None


def replacements(placements: Iterable[HistoryEntry]) -> Iterator[tuple[HistoryEntry, HistoryEntry]]:
    """Pair each GPU that a slot had with the different one that it had next."""
    oldest_first = sorted(placements, key=lambda entry: (entry.location, entry.started))
    for _, in_slot in groupby(oldest_first, key=lambda entry: entry.location):
        for old, new in pairwise(in_slot):
            # A new cloud machine under an old node name is not a replacement of a GPU.
            if _differ(old, new, _IDENTITY_FIELDS) and not _differ(old, new, ("machine",)):
                yield old, new


def replacement(old: HistoryEntry, new: HistoryEntry) -> HistoryEntry:
    replaced = {key: old.data[key] for key in ("uuid", "serial", "model") if key in old.data}
    return replace(new, kind=REPLACEMENT, ended=new.started, data=new.data | {"replaced": replaced})


def _differ(old: HistoryEntry, new: HistoryEntry, keys: Iterable[str]) -> bool:
    """Return whether any of the fields that both entries have is different."""
    return any(old.data[key] != new.data[key] for key in keys if key in old.data and key in new.data)
