"""Divides one slot's time among pods and states, so that the parts add up to the whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from gpuyard.api.journal import SpanKind
from gpuyard.inventory.history.timeline import Span

# An agent may hand over to the next for this long with no gap.
SLACK_SECONDS = 2


class State(StrEnum):
    ALLOCATED = "allocated"
    FREE = "free"
    OUT_OF_SERVICE = "out-of-service"
    UNKNOWN = "unknown"


class Part(NamedTuple):
    state: State
    span: Span
    """The hold, or else one that describes the card."""
    seconds: float
    portion: float
    """Of the card."""


def divide(spans: Sequence[Span], gaps: Sequence[Span], since: float, until: float) -> Iterator[Part]:
    """`gaps` are the node's. A slot counts while it has a card, a fault, or a gap that began with one."""
    every = [*spans, *(gap for gap in gaps if any(_was_open(span, gap.started) for span in spans))]
    changes: dict[float, list[int]] = {}
    for number, span in enumerate(every):
        start, end = max(span.started, since), min(until if span.ended is None else span.ended, until)
        for moment in (start, end) if start < end else ():
            changes.setdefault(moment, []).append(number)
    cards = sorted((s for s in spans if s.kind == SpanKind.PLACEMENT), key=lambda s: s.started) or spans
    open_: set[int] = set()
    for start, end in pairwise(sorted(changes)):
        open_.symmetric_difference_update(changes[start])
        if current := [every[number] for number in open_]:
            card = next((span for span in reversed(cards) if span.started <= start), cards[0])
            yield from _parts(current, card, end - start)


def _was_open(span: Span, moment: float) -> bool:
    return span.started <= moment and (span.ended is None or span.ended >= moment - SLACK_SECONDS)


def _parts(current: Sequence[Span], card: Span, seconds: float) -> Iterator[Part]:
    holds = [span for span in current if span.kind == SpanKind.HOLD]
    users = Counter(map(_grant, holds))
    portions = [hold.data.get("portion", 1) / users[_grant(hold)] for hold in holds]
    total = sum(portions)
    for hold, portion in zip(holds, portions, strict=True):  # Another stack may share in ways we cannot see.
        yield Part(State.ALLOCATED, hold, seconds, portion / max(total, 1))
    if (rest := 1 - total) > 1e-5:
        kinds = {span.kind for span in current}
        withheld = not kinds.isdisjoint((SpanKind.FAULT, SpanKind.CORDON))
        state = State.UNKNOWN if SpanKind.GAP in kinds else State.OUT_OF_SERVICE if withheld else State.FREE
        yield Part(state, card, seconds, rest)


def _grant(hold: Span) -> object:
    """The pods of one claim have its devices together."""
    if "claim" not in hold.data:
        return id(hold)
    return hold.data.get("device"), hold.data.get("pod", "").partition("/")[0], hold.data["claim"]
