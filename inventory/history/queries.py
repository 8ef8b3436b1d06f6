"""Answers from the history, of every cluster in the store."""

from collections.abc import Iterable, Sequence

from sqlalchemy import ColumnElement, Connection, and_, or_, select

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.journal import MAX_PODS_PER_FAULT, SILENCE_SECONDS, EntryKind
from gpuyard.domain.pci import pci_address
from gpuyard.inventory.history import timeline
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.tables import RETIRED, clusters, sources, spans
from gpuyard.inventory.history.timeline import HistoryEntry
from gpuyard.inventory.serial_records import rfc3339

Where = ColumnElement[bool]

MAX_ENTRIES = 10_000

_LAST_CHARACTER = "\U0010ffff"
_NAMED = 5
_MAX_NAMELESS_PERIODS = 100
_EVENTS = (EntryKind.HOLD, EntryKind.FAULT, EntryKind.CORDON)
# Nothing that a tenant chose, and no reason that a person typed.
_REPORTED = (
    "kind",
    "start",
    "end",
    "slot",
    "uuid",
    "serial",
    "chassis",
    "model",
    "deviceID",
    "node",
    "machine",
)
_REPORTED_TOO = ("fault", "xid", "count", "message", "replaced", "firmware", "driver", "counters")


class NoMatch(GpuyardError):
    pass


class Ambiguous(GpuyardError):
    pass


def find(database: Database, gpu: str, now: float) -> Json:
    """Where each GPU that answers to the name is, or was last."""
    with database.transaction(write=False) as db:
        reader = _Reader(db, now)
        placements = reader.settled(reader.spans(EntryKind.PLACEMENT, where := reader.gpu(gpu)))
        faults = reader.settled(reader.spans(EntryKind.FAULT, where & spans.c.ended.is_(None)))
        named_later = {(old.location, old.started) for old, _ in timeline.before_their_serial(placements)}
        placements = [span for span in placements if (span.location, span.started) not in named_later]
        found = []
        for last in {
            span.gpu_identity: span for span in sorted(placements, key=lambda s: s.started)
        }.values():
            until = last.ended or next((gap.started for gap in reader.silences([last])), None)
            fault = [f.data.get("fault") for f in faults if f.location == last.location and f.ended is None]
            seen = {
                "present": until is None,
                "lastSeen": rfc3339(until or now),
                "fault": next(iter(fault), None),
            }
            found.append(reader.entry(last, "since") | seen)
        return {"gpus": [{k: v for k, v in entry.items() if k not in ("kind", "end")} for entry in found]}


def history(
    database: Database, by: str, name: str, since: float, now: float, kinds: Sequence[EntryKind] = _EVENTS
) -> Json:
    """`by` is gpu, chassis or pod."""
    with database.transaction(write=False) as db:
        reader, recent = _Reader(db, now), spans.c.ended.is_(None) | (spans.c.ended >= since)
        if by == "pod":
            anchors = reader.settled(reader.spans(EntryKind.HOLD, reader.pod(name) & recent))
            faults = reader.settled(reader.spans(EntryKind.FAULT, _on_nodes(anchors) & recent))
            others = [f for f in faults if any(f.touches(hold) and _concerns(f, hold) for hold in anchors)]
        else:
            where = recent & (reader.gpu(name) if by == "gpu" else reader.chassis(name))
            anchors = reader.settled(reader.spans(EntryKind.PLACEMENT, where))
            others = reader.settled([span for kind in kinds for span in reader.spans(kind, where)])
            ours = {(span.location, span.started) for span in anchors}
            others += [
                timeline.replacement(*pair)
                for pair in timeline.replacements(reader.spans(EntryKind.PLACEMENT, _on_nodes(anchors)))
                if pair[1].started >= since and any((span.location, span.started) in ours for span in pair)
            ]
        gaps = [*reader.spans(EntryKind.GAP, _on_nodes(anchors) & recent), *reader.silences(anchors)]
        others += [gap for gap in gaps if any(gap.touches(anchor) for anchor in anchors)]
        entries = sorted(
            (*anchors, *others), key=lambda s: (s.started, s.location, s.kind != timeline.REPLACEMENT)
        )
        return {
            "entries": list(map(reader.entry, entries[-MAX_ENTRIES:])),
            "truncated": len(entries) > MAX_ENTRIES,
        }


def report(database: Database, gpu: str, now: float) -> Json:
    """For its maker."""

    def clean(entry: Json) -> Json:
        return {
            key: entry[key] for key in (*_REPORTED, *_REPORTED_TOO, "present", "lastSeen") if key in entry
        }

    told = history(database, "gpu", gpu, 0, now, [EntryKind.FAULT])
    with database.transaction(write=False) as db:
        reader = _Reader(db, now)
        read = sorted(reader.spans(EntryKind.WEAR, reader.gpu(gpu)), key=lambda span: span.ended or 0)
    wear = {span.gpu_identity: clean(span.data) | {"readAt": rfc3339(span.ended or 0)} for span in read}
    gpus = [
        wear.get(own.get("uuid") or own.get("serial"), {}) | clean(own)
        for own in sorted(find(database, gpu, now)["gpus"], key=lambda own: own["slot"])
    ]
    # Release 0.1.0 recorded the wait for the driver, at each boot, as a fault of every card.
    entries = [clean(entry) for entry in told["entries"] if entry.get("fault") != UnavailableReason.NO_DRIVER]
    return {
        "version": 1,
        "made": rfc3339(now),
        "gpus": gpus,
        "history": entries,
        "truncated": told["truncated"],
    }


class _Reader:
    def __init__(self, db: Connection, now: float) -> None:
        self._db = db
        self._now = now
        self._names = {row.id: row.name for row in db.execute(select(clusters))}

    def gpu(self, name: str) -> Where:
        """A serial or a UUID, the start of just one of those, or `NODE/PCI_ADDRESS`."""
        node, _, slot = (term := name.strip().lower()).rpartition("/")
        if node and (address := pci_address(slot)):
            return self._existing(
                EntryKind.PLACEMENT, (spans.c.node == node) & (spans.c.slot == address), "GPU at", name
            )
        where = self._unique("GPU", name, [("serial", term), ("uuid", term), ("uuid", f"gpu-{term}")])
        return or_(where, *self._before_its_serial(where))

    def chassis(self, name: str) -> Where:
        return self._unique("chassis", name, [("chassis", name.strip().lower())])

    def pod(self, name: str) -> Where:
        return self._existing(EntryKind.HOLD, spans.c.pod == name.strip().lower(), "GPU use by the pod", name)

    def spans(self, kind: EntryKind, where: Where) -> list[HistoryEntry]:
        """The newest, with one more than is shown."""
        columns = (spans.c[name] for name in ("cluster", "node", "kind", "started", "ended", "data"))
        query = select(*columns).where(spans.c.kind == kind.value, where).order_by(spans.c.started.desc())
        return [HistoryEntry(*row) for row in self._db.execute(query.limit(MAX_ENTRIES + 1))]

    def settled(self, found: Sequence[HistoryEntry]) -> list[HistoryEntry]:
        uuids = {span.data["uuid"].lower() for span in found if "uuid" in span.data}
        return list(
            timeline.corrected_for_moves(found, self.spans(EntryKind.PLACEMENT, spans.c.uuid.in_(uuids)))
        )

    def silences(self, around: Iterable[HistoryEntry]) -> list[HistoryEntry]:
        """A gap that is still going on, for each of their nodes that has not been heard from."""
        nodes = {span.location[:2] for span in around}
        query = select(sources).where(
            sources.c.node.in_({node for _, node in nodes}),
            sources.c.cursor != RETIRED,
            sources.c.heard < self._now - SILENCE_SECONDS,
        )
        reason = {"reason": "the node's journal has not been read since"}
        found = (
            HistoryEntry(row.cluster, row.node, EntryKind.GAP, row.heard, None, reason)
            for row in self._db.execute(query)
        )
        return [gap for gap in found if gap.location[:2] in nodes]

    def entry(self, span: HistoryEntry, start: str = "start") -> Json:
        times = {start: rfc3339(span.started), "end": None if span.ended is None else rfc3339(span.ended)}
        where = {"cluster": self._names.get(span.cluster, span.cluster), "node": span.node}
        return {"kind": span.kind, **times, **where, **span.data}

    def _before_its_serial(self, gpu: Where) -> list[Where]:
        """Select the spans of its slots from the time in which the card told no serial."""
        placed = [span for span in self.spans(EntryKind.PLACEMENT, gpu) if "uuid" not in span.data]
        if not placed:
            return []
        starts = {(span.location, span.started) for span in placed}
        in_slots = _on_nodes(placed) & spans.c.slot.in_({span.location[2] for span in placed})
        # The oldest placement comes last, and so gives each period its start.
        periods = {
            (new.location, new.started): old.started
            for old, new in timeline.before_their_serial(self.spans(EntryKind.PLACEMENT, in_slots))
            if (new.location, new.started) in starts
        }
        return [
            and_(
                (spans.c.cluster == cluster) & (spans.c.node == node) & (spans.c.slot == slot),
                (spans.c.started >= start) & (spans.c.started < end),
            )
            for ((cluster, node, slot), end), start in list(periods.items())[:_MAX_NAMELESS_PERIODS]
        ]

    def _unique(self, what: str, name: str, readings: Sequence[tuple[str, str]]) -> Where:
        matches: list[tuple[str, str]] = []
        for key, term in readings if name.strip() else ():
            column = spans.c[key]
            starting = (column >= term) & (column < term + _LAST_CHARACTER)
            query = select(column).distinct().where(spans.c.kind == EntryKind.PLACEMENT.value, starting)
            values = self._db.scalars(query.order_by(column).limit(_NAMED + 1)).all()
            if term in values:
                return column == term
            matches += [(key, value) for value in values]
        if len(matches) > 1:
            some = ", ".join(value for _, value in matches[:_NAMED]) + ", ..." * (len(matches) > _NAMED)
            raise Ambiguous(f"{name} is the start of more than one {what}: {some}")
        if not matches:
            raise NoMatch(f"the history has no {what} {name}")
        return spans.c[matches[0][0]] == matches[0][1]

    def _existing(self, kind: EntryKind, where: Where, what: str, name: str) -> Where:
        if not self._db.scalar(select(spans.c.id).where(spans.c.kind == kind.value, where).limit(1)):
            raise NoMatch(f"the history has no {what} {name}")
        return where


def _concerns(fault: HistoryEntry, hold: HistoryEntry) -> bool:
    """An application's fault names its pods, unless they are more than it has room for."""
    pods = fault.data.get("pods")
    blamed = pods is None or hold.data.get("pod") in pods or len(pods) == MAX_PODS_PER_FAULT
    return blamed and fault.location == hold.location


def _on_nodes(found: Iterable[HistoryEntry]) -> Where:
    return spans.c.node.in_({span.node for span in found})
