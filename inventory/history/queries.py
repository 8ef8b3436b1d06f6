"""Answers `kubectl gpu find`, `history` and `report`, across every cluster in the database."""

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
_MAX_MATCHES_NAMED = 5
_MAX_PERIODS_WITHOUT_SERIAL = 100
_DEFAULT_KINDS = (EntryKind.HOLD, EntryKind.FAULT, EntryKind.CORDON)
# A report goes to the GPU's vendor, so it has no name that a user chose and no reason that a person typed.
_REPORT_FIELDS = (
    *("kind", "start", "end"),
    *("slot", "uuid", "serial", "chassis", "model", "deviceID", "node", "machine"),
    *("fault", "xid", "count", "message", "evidence", "replaced", "firmware", "driver", "counters"),
    *("present", "lastSeen"),
)


class NoMatch(GpuyardError):
    """The history has no GPU, chassis or pod of the given name."""


class Ambiguous(GpuyardError):
    """The given prefix matches several GPUs or chassis."""


def find(database: Database, gpu: str, now: float) -> Json:
    """Return where each GPU that has this name is, or was last seen. Two GPUs may share a serial."""
    with database.transaction(write=False) as db:
        reader = _Reader(db, now)
        of_gpu = reader.where_gpu(gpu)
        placements = reader.corrected_entries(EntryKind.PLACEMENT, of_gpu)
        faults = reader.corrected_entries(EntryKind.FAULT, of_gpu & spans.c.ended.is_(None))
        before_serial = {(old.location, old.started) for old, _ in timeline.before_their_serial(placements)}
        last_placements = {
            placement.gpu_identity: placement
            for placement in sorted(placements, key=lambda entry: entry.started)
            if (placement.location, placement.started) not in before_serial
        }
        gpus = []
        for placement in last_placements.values():
            last_seen = placement.ended or next(
                (gap.started for gap in reader.silent_nodes([placement])), None
            )
            open_faults = (
                fault.data.get("fault")
                for fault in faults
                if fault.location == placement.location and fault.ended is None
            )
            answer = reader.to_json(placement, start_key="since")
            del answer["kind"], answer["end"]
            answer["present"] = last_seen is None
            answer["lastSeen"] = rfc3339(last_seen or now)
            answer["fault"] = next(open_faults, None)
            gpus.append(answer)
        return {"gpus": gpus}


def history(
    database: Database,
    by: str,
    name: str,
    since: float,
    now: float,
    kinds: Sequence[EntryKind] = _DEFAULT_KINDS,
) -> Json:
    """Return the timeline of one GPU, chassis or pod. `by` is "gpu", "chassis" or "pod"."""
    with database.transaction(write=False) as db:
        reader = _Reader(db, now)
        recent = spans.c.ended.is_(None) | (spans.c.ended >= since)
        # The anchors say where the subject was and when. The other entries are those that concern them.
        if by == "pod":
            anchors = reader.corrected_entries(EntryKind.HOLD, reader.where_pod(name) & recent)
            faults = reader.corrected_entries(EntryKind.FAULT, _on_nodes(anchors) & recent)
            others = [fault for fault in faults if any(_affects(fault, anchor) for anchor in anchors)]
        else:
            where = recent & (reader.where_gpu(name) if by == "gpu" else reader.where_chassis(name))
            anchors = reader.corrected_entries(EntryKind.PLACEMENT, where)
            others = reader.corrected([entry for kind in kinds for entry in reader.entries(kind, where)])
            others += reader.replacements(anchors, since)
        gaps = [*reader.entries(EntryKind.GAP, _on_nodes(anchors) & recent), *reader.silent_nodes(anchors)]
        others += [gap for gap in gaps if any(gap.touches(anchor) for anchor in anchors)]
        # A replacement comes before the placement of the new GPU, which starts at the same time.
        entries = sorted(
            (*anchors, *others),
            key=lambda entry: (entry.started, entry.location, entry.kind != timeline.REPLACEMENT),
        )
        return {
            "entries": list(map(reader.to_json, entries[-MAX_ENTRIES:])),
            "truncated": len(entries) > MAX_ENTRIES,
        }


def report(database: Database, gpu: str, now: float) -> Json:
    """Return a GPU's faults and last error counts, to send to its vendor with a request for a repair."""
    faults = history(database, "gpu", gpu, 0, now, [EntryKind.FAULT])
    with database.transaction(write=False) as db:
        reader = _Reader(db, now)
        readings = reader.entries(EntryKind.WEAR, reader.where_gpu(gpu))
    last_readings = {
        entry.gpu_identity: _reportable(entry.data) | {"readAt": rfc3339(entry.ended or 0)}
        for entry in sorted(readings, key=lambda entry: entry.ended or 0)
    }
    gpus = [
        last_readings.get(found.get("uuid") or found.get("serial"), {}) | _reportable(found)
        for found in sorted(find(database, gpu, now)["gpus"], key=lambda found: found["slot"])
    ]
    # Release 0.1.0 recorded the wait for the driver, at each boot, as a fault of every GPU.
    entries = [
        _reportable(entry) for entry in faults["entries"] if entry.get("fault") != UnavailableReason.NO_DRIVER
    ]
    return {
        "version": 1,
        "made": rfc3339(now),
        "gpus": gpus,
        "history": entries,
        "truncated": faults["truncated"],
    }


class _Reader:
    """The reads of one transaction. Each `where_*` method raises NoMatch or Ambiguous for a bad name."""

    def __init__(self, db: Connection, now: float) -> None:
        self._db = db
        self._now = now
        self._cluster_names = {row.id: row.name for row in db.execute(select(clusters))}

    def where_gpu(self, name: str) -> Where:
        """`name` is a serial, a UUID, a unique prefix of one of those, or `NODE/PCI_ADDRESS`."""
        term = name.strip().lower()
        node, _, slot = term.rpartition("/")
        address = pci_address(slot) if node else None
        if address:
            in_slot = (spans.c.node == node) & (spans.c.slot == address)
            return self._require_match(EntryKind.PLACEMENT, in_slot, "GPU at", name)
        where = self._match_prefix("GPU", name, [("serial", term), ("uuid", term), ("uuid", f"gpu-{term}")])
        return or_(where, *self._periods_before_serial(where))

    def where_chassis(self, name: str) -> Where:
        return self._match_prefix("chassis", name, [("chassis", name.strip().lower())])

    def where_pod(self, name: str) -> Where:
        return self._require_match(
            EntryKind.HOLD, spans.c.pod == name.strip().lower(), "GPU use by the pod", name
        )

    def entries(self, kind: EntryKind, where: Where) -> list[HistoryEntry]:
        """Return the newest entries, with one more than an answer shows so that truncation is noticed."""
        columns = (spans.c[name] for name in ("cluster", "node", "kind", "started", "ended", "data"))
        query = select(*columns).where(spans.c.kind == kind.value, where).order_by(spans.c.started.desc())
        return [HistoryEntry(*row) for row in self._db.execute(query.limit(MAX_ENTRIES + 1))]

    def corrected_entries(self, kind: EntryKind, where: Where) -> list[HistoryEntry]:
        return self.corrected(self.entries(kind, where))

    def corrected(self, entries: Sequence[HistoryEntry]) -> list[HistoryEntry]:
        """Correct the entries for the moves of their GPUs to other slots."""
        uuids = {entry.data["uuid"].lower() for entry in entries if "uuid" in entry.data}
        placements = self.entries(EntryKind.PLACEMENT, spans.c.uuid.in_(uuids))
        return list(timeline.corrected_for_moves(entries, placements))

    def replacements(self, placements: Sequence[HistoryEntry], since: float) -> list[HistoryEntry]:
        """Return the replacements in which one of these placements is the old or the new one."""
        starts = {(placement.location, placement.started) for placement in placements}
        return [
            timeline.replacement(old, new)
            for old, new in timeline.replacements(self.entries(EntryKind.PLACEMENT, _on_nodes(placements)))
            if new.started >= since
            and not starts.isdisjoint([(old.location, old.started), (new.location, new.started)])
        ]

    def silent_nodes(self, entries: Iterable[HistoryEntry]) -> list[HistoryEntry]:
        """Return an open gap for each of the entries' nodes whose journal has not been read lately."""
        nodes = {(entry.cluster, entry.node) for entry in entries}
        query = select(sources).where(
            sources.c.node.in_({node for _, node in nodes}),
            sources.c.cursor != RETIRED,
            sources.c.heard < self._now - SILENCE_SECONDS,
        )
        reason = {"reason": "the node's journal has not been read since"}
        return [
            HistoryEntry(row.cluster, row.node, EntryKind.GAP, row.heard, None, reason)
            for row in self._db.execute(query)
            if (row.cluster, row.node) in nodes
        ]

    def to_json(self, entry: HistoryEntry, start_key: str = "start") -> Json:
        return {
            "kind": entry.kind,
            start_key: rfc3339(entry.started),
            "end": None if entry.ended is None else rfc3339(entry.ended),
            "cluster": self._cluster_names.get(entry.cluster, entry.cluster),
            "node": entry.node,
            **entry.data,
        }

    def _periods_before_serial(self, gpu: Where) -> list[Where]:
        """Select the entries of the GPU's slots from the time in which it reported no serial."""
        placements = [entry for entry in self.entries(EntryKind.PLACEMENT, gpu) if "uuid" not in entry.data]
        if not placements:
            return []
        starts = {(placement.location, placement.started) for placement in placements}
        in_slots = _on_nodes(placements) & spans.c.slot.in_({placement.slot for placement in placements})
        # The oldest placement comes last, and so gives each period its start.
        periods = {
            (new.location, new.started): old.started
            for old, new in timeline.before_their_serial(self.entries(EntryKind.PLACEMENT, in_slots))
            if (new.location, new.started) in starts
        }
        return [
            and_(
                (spans.c.cluster == cluster) & (spans.c.node == node) & (spans.c.slot == slot),
                (spans.c.started >= start) & (spans.c.started < end),
            )
            for ((cluster, node, slot), end), start in list(periods.items())[:_MAX_PERIODS_WITHOUT_SERIAL]
        ]

    def _match_prefix(self, noun: str, name: str, candidates: Sequence[tuple[str, str]]) -> Where:
        """Each candidate is a column, and what its value would equal or start with. An exact match wins."""
        if not name.strip():
            raise NoMatch(f"the history has no {noun} {name}")
        matches: list[tuple[str, str]] = []
        for column_name, term in candidates:
            column = spans.c[column_name]
            has_prefix = (column >= term) & (column < term + _LAST_CHARACTER)
            query = select(column).distinct().where(spans.c.kind == EntryKind.PLACEMENT.value, has_prefix)
            values = self._db.scalars(query.order_by(column).limit(_MAX_MATCHES_NAMED + 1)).all()
            if term in values:
                return column == term
            matches += [(column_name, value) for value in values]
        if not matches:
            raise NoMatch(f"the history has no {noun} {name}")
        if len(matches) > 1:
            named = [value for _, value in matches[:_MAX_MATCHES_NAMED]]
            if len(matches) > _MAX_MATCHES_NAMED:
                named.append("...")
            raise Ambiguous(f"{name} is the start of more than one {noun}: {', '.join(named)}")
        column_name, value = matches[0]
        return spans.c[column_name] == value

    def _require_match(self, kind: EntryKind, where: Where, noun: str, name: str) -> Where:
        if not self._db.scalar(select(spans.c.id).where(spans.c.kind == kind.value, where).limit(1)):
            raise NoMatch(f"the history has no {noun} {name}")
        return where


def _affects(fault: HistoryEntry, allocation: HistoryEntry) -> bool:
    if fault.location != allocation.location or not fault.touches(allocation):
        return False
    # An application's fault names its pods. If the list is full, it may have left this pod out.
    pods = fault.data.get("pods")
    return pods is None or allocation.data.get("pod") in pods or len(pods) == MAX_PODS_PER_FAULT


def _reportable(fields: Json) -> Json:
    return {key: fields[key] for key in _REPORT_FIELDS if key in fields}


def _on_nodes(entries: Iterable[HistoryEntry]) -> Where:
    return spans.c.node.in_({entry.node for entry in entries})
