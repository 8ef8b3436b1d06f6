"""What follows from spans, whichever order they arrived in."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from gpuyard.api.gpu import Trouble
from gpuyard.api.journal import SpanKind

REPLACEMENT = "replacement"

_IDENTITY = ("uuid", "serial", "deviceID")


@dataclass(frozen=True)
class Span:
    cluster: str
    node: str
    kind: str
    started: float
    ended: float | None
    data: dict[str, Any]

    @property
    def place(self) -> tuple[str, str, str]:
        return self.cluster, self.node, self.data.get("slot", "")

    @property
    def card(self) -> object:
        """With neither UUID nor serial, it is known only by its slot."""
        return self.data.get("uuid") or self.data.get("serial") or self.place

    def meets(self, other: "Span") -> bool:
        """On one node, and at one time or back to back."""
        ends = [span.ended for span in (self, other) if span.ended is not None]
        together = all(end >= max(self.started, other.started) for end in ends)
        return together and self.place[:2] == other.place[:2]


def settled(spans: Iterable[Span], placements: Sequence[Span]) -> Iterator[Span]:
    """A node that is off cannot say that its card was taken out. Its turning up elsewhere does."""
    moves: dict[object, list[Span]] = {}
    for placement in placements:
        moves.setdefault(placement.card, []).append(placement)
    for span in spans:
        known = moves.get(span.card, ()) if "uuid" in span.data else ()
        last = max((p for p in known if p.started <= span.started), key=lambda p: p.started, default=span)
        gone = last.ended is not None and last.ended < span.started and span.data.get("fault") != Trouble.LOST
        if span.kind == SpanKind.FAULT and (last.place != span.place or gone):
            continue  # Its old slot still took it to be there.
        left = min(
            (p.started for p in known if p.started > span.started and p.place != span.place), default=None
        )
        yield replace(span, ended=left) if left and (span.ended is None or span.ended > left) else span


def replacements(placements: Iterable[Span]) -> Iterator[tuple[Span, Span]]:
    """Each card that a slot had, with the different one that it had next."""
    ordered = sorted(placements, key=lambda span: (span.place, span.started))
    for _, in_slot in groupby(ordered, key=lambda span: span.place):
        for old, new in pairwise(in_slot):
            if any(
                old.data[key] != new.data[key] for key in _IDENTITY if key in old.data and key in new.data
            ):
                yield old, new


def replacement(old: Span, new: Span) -> Span:
    before = {key: old.data[key] for key in ("uuid", "serial", "model") if key in old.data}
    return replace(new, kind=REPLACEMENT, ended=new.started, data=new.data | {"replaced": before})
