"""Divides one slot's time among pods and states, so that the parts add up to the whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from gpuyard.domain.journal import EntryKind
from gpuyard.inventory.history.timeline import HistoryEntry

# An agent may hand over to the next for this long with no gap.
SLACK_SECONDS = 2


class UsageState(StrEnum):
    ALLOCATED = "allocated"
    FREE = "free"
    OUT_OF_SERVICE = "out-of-service"
    UNKNOWN = "unknown"


class TimeShare(NamedTuple):
    state: UsageState
    span: HistoryEntry
    """The hold, or else one that describes the card."""
    seconds: float
    portion: float
    """Of the card."""


def divide_slot_time(
    spans: Sequence[HistoryEntry], gaps: Sequence[HistoryEntry], since: float, until: float
) -> Iterator[TimeShare]:
    """`gaps` are the node's. A slot counts while it has a card, a fault, or a gap that began with one."""
    every = [*spans, *(gap for gap in gaps if any(_was_open(span, gap.started) for span in spans))]
    changes: dict[float, list[int]] = {}
    for number, span in enumerate(every):
        start, end = max(span.started, since), min(until if span.ended is None else span.ended, until)
        for moment in (start, end) if start < end else ():
            changes.setdefault(moment, []).append(number)
    cards = sorted((s for s in spans if s.kind == EntryKind.PLACEMENT), key=lambda s: s.started) or spans
    open_: set[int] = set()
    for start, end in pairwise(sorted(changes)):
        open_.symmetric_difference_update(changes[start])
        if current := [every[number] for number in open_]:
            card = next((span for span in reversed(cards) if span.started <= start), cards[0])
            yield from _parts(current, card, end - start)


def _was_open(span: HistoryEntry, moment: float) -> bool:
    return span.started <= moment and (span.ended is None or span.ended >= moment - SLACK_SECONDS)


def _parts(current: Sequence[HistoryEntry], card: HistoryEntry, seconds: float) -> Iterator[TimeShare]:
    holds = [span for span in current if span.kind == EntryKind.HOLD]
    users = Counter(map(_grant, holds))
    portions = [hold.data.get("portion", 1) / users[_grant(hold)] for hold in holds]
    total = sum(portions)
    for hold, portion in zip(holds, portions, strict=True):  # Another stack may share in ways we cannot see.
        yield TimeShare(UsageState.ALLOCATED, hold, seconds, portion / max(total, 1))
    if (rest := 1 - total) > 1e-5:
        kinds = {span.kind for span in current}
        withheld = not kinds.isdisjoint((EntryKind.FAULT, EntryKind.CORDON))
        state = (
            UsageState.UNKNOWN
            if EntryKind.GAP in kinds
            else UsageState.OUT_OF_SERVICE
            if withheld
            else UsageState.FREE
        )
        yield TimeShare(state, card, seconds, rest)


def _grant(hold: HistoryEntry) -> object:
    """The pods of one claim have its devices together."""
    if "claim" not in hold.data:
        return id(hold)
    return hold.data.get("device"), hold.data.get("pod", "").partition("/")[0], hold.data["claim"]
