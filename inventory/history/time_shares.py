"""Divides one PCI slot's time among pods and states, so that the shares add up to the whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from gpuyard.domain.journal import EntryKind
from gpuyard.inventory.history.timeline import HistoryEntry

SLACK_SECONDS = 2
"""One agent may hand over to the next for this long without leaving a gap."""
_ROUNDING_ERROR = 1e-5


class UsageState(StrEnum):
    ALLOCATED = "allocated"
    FREE = "free"
    OUT_OF_SERVICE = "out-of-service"
    UNKNOWN = "unknown"


class TimeShare(NamedTuple):
    state: UsageState
    entry: HistoryEntry
    """The pod's allocation if the state is `ALLOCATED`, or else an entry that describes the GPU."""
    seconds: float
    portion: float
    """The fraction of the GPU that was in this state for those seconds."""


def divide_slot_time(
    entries: Sequence[HistoryEntry], gaps: Sequence[HistoryEntry], since: float, until: float
) -> Iterator[TimeShare]:
    """Cut the period wherever an entry starts or ends, and yield the shares of each piece.

    `entries` are the slot's, and `gaps` are its node's. A slot's time counts while it has a GPU or a fault,
    and during a gap that began while it had one.
    """
    relevant_gaps = [gap for gap in gaps if any(_was_open(entry, gap.started) for entry in entries)]
    counted = [*entries, *relevant_gaps]
    toggled_at: dict[float, list[int]] = {}
    for index, entry in enumerate(counted):
        start = max(entry.started, since)
        end = entry.ended_by(until)
        if start < end:
            toggled_at.setdefault(start, []).append(index)
            toggled_at.setdefault(end, []).append(index)
    placements = [entry for entry in entries if entry.kind == EntryKind.PLACEMENT]
    gpus = sorted(placements, key=lambda entry: entry.started) or entries
    open_indexes: set[int] = set()
    for start, end in pairwise(sorted(toggled_at)):
        open_indexes.symmetric_difference_update(toggled_at[start])
        if open_indexes:
            gpu = next((entry for entry in reversed(gpus) if entry.started <= start), gpus[0])
            yield from _shares([counted[index] for index in open_indexes], gpu, end - start)


def _was_open(entry: HistoryEntry, moment: float) -> bool:
    return entry.started <= moment and (entry.ended is None or entry.ended >= moment - SLACK_SECONDS)


def _shares(open_entries: Sequence[HistoryEntry], gpu: HistoryEntry, seconds: float) -> Iterator[TimeShare]:
    allocations = [entry for entry in open_entries if entry.kind == EntryKind.HOLD]
    pod_counts = Counter(map(_allocated_device, allocations))
    portions = [entry.data.get("portion", 1) / pod_counts[_allocated_device(entry)] for entry in allocations]
    total = sum(portions)
    for allocation, portion in zip(allocations, portions, strict=True):
        # The total may exceed 1, because another stack can share a GPU in ways that we cannot see.
        yield TimeShare(UsageState.ALLOCATED, allocation, seconds, portion / max(total, 1))
    if 1 - total > _ROUNDING_ERROR:
        yield TimeShare(_unallocated_state(open_entries), gpu, seconds, 1 - total)


def _unallocated_state(open_entries: Sequence[HistoryEntry]) -> UsageState:
    kinds = {entry.kind for entry in open_entries}
    if EntryKind.GAP in kinds:
        return UsageState.UNKNOWN
    if EntryKind.FAULT in kinds or EntryKind.CORDON in kinds:
        return UsageState.OUT_OF_SERVICE
    return UsageState.FREE


def _allocated_device(allocation: HistoryEntry) -> object:
    """Return a key that is equal for the pods that have one device through one claim, and so split it."""
    data = allocation.data
    if "claim" not in data:
        return id(allocation)
    namespace = data.get("pod", "").partition("/")[0]
    return data.get("device"), namespace, data["claim"]
