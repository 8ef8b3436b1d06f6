"""What follows from spans, whichever order they arrived in."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.journal import NO_USABLE_DRIVER, EntryKind

REPLACEMENT = "replacement"

_IDENTITY = ("uuid", "serial", "deviceID")


@dataclass(frozen=True)
class HistoryEntry:
    cluster: str
    node: str
    kind: str
    started: float
    ended: float | None
    data: dict[str, Any]

    @property
    def location(self) -> tuple[str, str, str]:
        return self.cluster, self.node, self.data.get("slot", "")

    @property
    def gpu_identity(self) -> object:
        """With neither UUID nor serial, it is known only by its slot."""
        return self.data.get("uuid") or self.data.get("serial") or self.location

    def touches(self, other: "HistoryEntry") -> bool:
        """On one node, and at one time or back to back."""
        ends = [span.ended for span in (self, other) if span.ended is not None]
        together = all(end >= max(self.started, other.started) for end in ends)
        return together and self.location[:2] == other.location[:2]


def corrected_for_moves(
    spans: Iterable[HistoryEntry], placements: Sequence[HistoryEntry]
) -> Iterator[HistoryEntry]:
    """A node that is off cannot say that its card was taken out. Its turning up elsewhere does."""
    moves: dict[object, list[HistoryEntry]] = {}
    for placement in placements:
        moves.setdefault(placement.gpu_identity, []).append(placement)
    for span in spans:
        known = moves.get(span.gpu_identity, ()) if "uuid" in span.data else ()
        last = max((p for p in known if p.started <= span.started), key=lambda p: p.started, default=span)
        doubtful = span.kind == EntryKind.FAULT or span.data.get("reason") == NO_USABLE_DRIVER
        if doubtful and not _was_there(span, last, known):
            continue  # Its old slot still took it to be there.
        left = min(
            (p.started for p in known if p.started > span.started and p.location != span.location),
            default=None,
        )
        yield replace(span, ended=left) if left and (span.ended is None or span.ended > left) else span


def _was_there(fault: HistoryEntry, last: HistoryEntry, known: Sequence[HistoryEntry]) -> bool:
    if fault.data.get("fault") == UnavailableReason.LOST or last.ended is None or last.ended >= fault.started:
        return last.location == fault.location
    # With no driver a card cannot be told. Where it showed itself next says whether it was this one.
    following = min((p for p in known if p.started > fault.started), key=lambda p: p.started, default=None)
    return following is not None and following.location == fault.location


def before_their_serial(placements: Iterable[HistoryEntry]) -> Iterator[tuple[HistoryEntry, HistoryEntry]]:
    """Each placement from before a card told its serial, with the first one in which it did.

    A newer kernel can give a serial to a card that was known only by its slot. The same model in the same
    slot of the same machine was taken for the same card until then, and so it still is.
    """
    ordered = sorted(placements, key=lambda span: (span.location, span.started), reverse=True)
    for _, in_slot in groupby(ordered, key=lambda span: span.location):
        identified = None
        for span in in_slot:
            if span.gpu_identity != span.location:
                # A card that has a UUID is nameless only while it has no driver, which `settled` deals with.
                identified = None if "uuid" in span.data else span
            elif identified and not _differ(span, identified, ("deviceID", "machine")):
                yield span, identified
            else:
                identified = None


def replacements(placements: Iterable[HistoryEntry]) -> Iterator[tuple[HistoryEntry, HistoryEntry]]:
    """Each card that a slot had, with the different one that it had next."""
    ordered = sorted(placements, key=lambda span: (span.location, span.started))
    for _, in_slot in groupby(ordered, key=lambda span: span.location):
        for old, new in pairwise(in_slot):
            # A new cloud machine under an old name has had no card changed.
            if _differ(old, new, _IDENTITY) and not _differ(old, new, ("machine",)):
                yield old, new


def _differ(old: HistoryEntry, new: HistoryEntry, keys: Iterable[str]) -> bool:
    return any(old.data[key] != new.data[key] for key in keys if key in old.data and key in new.data)


def replacement(old: HistoryEntry, new: HistoryEntry) -> HistoryEntry:
    before = {key: old.data[key] for key in ("uuid", "serial", "model") if key in old.data}
    return replace(new, kind=REPLACEMENT, ended=new.started, data=new.data | {"replaced": before})
