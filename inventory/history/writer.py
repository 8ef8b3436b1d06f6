"""Writes one cluster's part of the history."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    TableClause,
    bindparam,
    case,
    delete,
    func,
    select,
    update,
)

from gpuyard.api.json_types import Json
from gpuyard.domain.journal import SILENCE_SECONDS, UNKNOWN_MACHINE, EntryKind
from gpuyard.inventory.history.database import Database, upsert
from gpuyard.inventory.history.journal_page import JournalPage
from gpuyard.inventory.history.outbox import enqueue
from gpuyard.inventory.history.tables import (
    LOST_JOURNAL,
    OVERFLOW,
    RECORDING,
    RETIRED,
    SEARCH_COLUMNS,
    clusters,
    exported,
    outbox,
    sources,
    spans,
)
from gpuyard.inventory.serial_records import SerialBatch

Cursor = tuple[str, int]
"""A journal's ID, and the place in it."""

_PRUNED_AT_ONCE = 5000
_SOURCE = select(sources).filter_by(cluster=bindparam("cluster"), node=bindparam("node"))


@dataclass(frozen=True)
class HistoryWriter:
    database: Database
    cluster: str
    name: str
    exporters: Collection[str] = ()

    def register_cluster(self) -> None:
        with self.database.transaction() as db:
            upsert(db, clusters, ("id",), [{"id": self.cluster, "name": self.name}])

    def note_recording(self, began: float, now: float) -> None:
        """Note that a controller has kept the record from `began` until now."""
        with self.database.transaction() as db:
            self._note_earlier_recording(db, 0)
            row = self._recording(began, now)
            # Pruning may have moved its start.
            if not db.execute(update(spans).where(spans.c.id == row["id"]).values(ended=now)).rowcount:
                upsert(db, spans, ("id",), [row])

    def note_earlier_recording(self, not_before: float) -> None:
        with self.database.transaction() as db:
            self._note_earlier_recording(db, not_before)

    def note_unread(self, node: str, since: float, now: float) -> None:
        """Leave a gap for a node that has gone, if its journal was never read."""
        with self.database.transaction() as db:
            if not self._source(db, node):
                reason = {"reason": f"{LOST_JOURNAL} was not read before the node was deleted"}
                upsert(db, spans, ("id",), [self._row(node, f"{since}", EntryKind.GAP, since, now, reason)])

    def nodes(self) -> set[str]:
        """Those that have been read, and have not gone."""
        query = select(sources.c.node).where(sources.c.cluster == self.cluster, sources.c.cursor != RETIRED)
        with self.database.transaction(write=False) as db:
            return set(db.scalars(query))

    def cursor(self, node: str) -> Cursor:
        with self.database.transaction(write=False) as db:
            return _cursor(self._source(db, node))

    def ingest(self, node: str, asked: Cursor, page: JournalPage, now: float) -> tuple[Cursor, bool]:
        """Where to read on, and whether there is something new to export.

        A page that another writer has overtaken is dropped.
        """
        rows = {
            row["id"]: row
            for span in page.spans
            for data in [span.data.model_dump(mode="json", by_alias=True, exclude_none=True)]
            for row in [self._row(node, f"{page.id} {span.id}", span.kind, span.started, span.ended, data)]
        }
        with self.database.transaction() as db:
            source = self._source(db, node)
            if (stored := _cursor(source)) != asked:
                return stored, False
            if page.restarted:
                self._start_over(db, node, page)
            fresh = self._export(db, node, [r for r in rows.values() if r["kind"] == EntryKind.CENSUS], now)
            upsert(db, spans, ("id",), list(rows.values()))
            # A node counts as heard only when its journal has been read to the end.
            heard = now if page.is_last else min(max(source.heard if source else 0, page.began), now)
            place = {"journal": page.id, "cursor": page.cursor, "heard": heard}
            upsert(db, sources, ("cluster", "node"), [{"cluster": self.cluster, "node": node, **place}])
        return (page.id, page.cursor), fresh

    def retire_node(self, node: str, now: float) -> None:
        """For a node that has gone. If it comes back with its journal, that undoes this."""
        with self.database.transaction() as db:
            if source := self._source(db, node):
                self._end_all(db, node, source.heard)
                reason = {"reason": "the node was not heard from again before it was deleted"}
                gap = self._row(node, f"{source.journal} retired", EntryKind.GAP, source.heard, now, reason)
                upsert(db, spans, ("id",), [gap])
                db.execute(update(sources).where(self._at(sources, node)).values(cursor=RETIRED))
                db.execute(delete(exported).where(self._at(exported, node)))

    def enqueue_due_exports(self, seconds: float | None, now: float) -> None:
        """Export each living node that an exporter has not had, or not for that long."""
        living = (sources.c.cluster == self.cluster) & (sources.c.heard > now - SILENCE_SECONDS)
        current = (
            (spans.c.kind == EntryKind.CENSUS.value)
            & spans.c.ended.is_(None)
            & self._at(spans, sources.c.node)
        )
        with self.database.transaction() as db:
            for exporter in self.exporters:
                recent = select(exported.c.node).where(
                    exported.c.cluster == self.cluster,
                    exported.c.exporter == exporter,
                    exported.c.at > (now - seconds if seconds else 0),
                )
                due = select(sources.c.node, spans.c.data).where(
                    living, current, sources.c.node.not_in(recent)
                )
                # A millisecond apart, since that is all that an S3 key names.
                batches = [self._batch(*row, time=now + n / 1000) for n, row in enumerate(db.execute(due))]
                enqueue(db, self.cluster, exporter, batches, now)

    def prune(self, before: float) -> bool:
        """Some of what ended before then. True if there may be more."""
        old = select(spans.c.id).where(spans.c.cluster == self.cluster, spans.c.ended < before)
        gone = (sources.c.cursor == RETIRED) & (sources.c.heard < before)
        unwanted = outbox.c.exporter.not_in(self.exporters) & (outbox.c.queued < before)
        with self.database.transaction() as db:
            cut = self._is_recording() & (spans.c.started < before) & (spans.c.ended >= before)
            db.execute(update(spans).where(cut).values(started=before))
            db.execute(delete(sources).where(sources.c.cluster == self.cluster, gone))
            db.execute(delete(outbox).where(outbox.c.cluster == self.cluster, unwanted))
            deleted = db.execute(delete(spans).where(spans.c.id.in_(old.limit(_PRUNED_AT_ONCE))))
            return deleted.rowcount == _PRUNED_AT_ONCE

    def _note_earlier_recording(self, db: Connection, not_before: float) -> None:
        """Release 0.1.0 noted no recordings, so its store is taken to cover the time of its entries."""
        if db.scalar(select(spans.c.id).where(self._is_recording()).limit(1)):
            return
        placed = (spans.c.kind == EntryKind.PLACEMENT.value) & (spans.c.cluster == self.cluster)
        first = db.scalar(select(func.min(spans.c.started)).where(placed))
        last = db.scalar(select(func.max(sources.c.heard)).where(sources.c.cluster == self.cluster))
        if first is not None and last is not None:
            upsert(db, spans, ("id",), [self._recording(min(max(first, not_before), last), last)])

    def _recording(self, began: float, ended: float) -> Json:
        return self._row("", f"{RECORDING} {began}", RECORDING, began, ended, {})

    def _is_recording(self) -> ColumnElement[bool]:
        return (spans.c.kind == RECORDING) & self._at(spans, "")

    def _source(self, db: Connection, node: str) -> Row[Any] | None:
        return db.execute(_SOURCE, {"cluster": self.cluster, "node": node}).first()

    def _start_over(self, db: Connection, node: str, page: JournalPage) -> None:
        """The ends of open spans may be among what was lost. Those that go on are in the page."""
        source = self._source(db, node)
        # A new node that has the name of one that went was not missed in between.
        heard = source.heard if source and (source.cursor != RETIRED or source.journal == page.id) else None
        if heard is not None:
            self._end_all(db, node, heard)
            db.execute(delete(spans).where(spans.c.id == self._id(node, f"{page.id} retired")))
        if page.complete_since > (since := page.began if heard is None else heard):
            overflowed = page.complete_since > page.began
            reason = {"reason": OVERFLOW if overflowed else f"{LOST_JOURNAL} was begun anew"}
            gap = self._row(node, f"{page.id} {since}", EntryKind.GAP, since, page.complete_since, reason)
            upsert(db, spans, ("id",), [gap])

    def _export(self, db: Connection, node: str, censuses: list[Json], now: float) -> bool:
        if not censuses:
            return False
        known = set(db.scalars(select(spans.c.id).where(spans.c.id.in_([row["id"] for row in censuses]))))
        fresh = sorted((row for row in censuses if row["id"] not in known), key=lambda row: row["started"])
        if batches := [self._batch(node, row["data"], time=row["started"]) for row in fresh]:
            db.execute(delete(exported).where(self._at(exported, node)))
            for exporter in self.exporters:
                enqueue(db, self.cluster, exporter, batches, now)
        return bool(batches)

    def _end_all(self, db: Connection, node: str, at: float) -> None:
        ended = case((spans.c.started > at, spans.c.started), else_=at)
        db.execute(update(spans).where(self._at(spans, node), spans.c.ended.is_(None)).values(ended=ended))

    def _batch(self, node: str, data: Json, *, time: float) -> SerialBatch:
        machine, source = data.get("machine", UNKNOWN_MACHINE), data.get("source", "")
        return SerialBatch(self.name, node, machine, source, data.get("serials", []), time)

    def _row(self, node: str, name: str, kind: str, started: float, ended: float | None, data: Json) -> Json:
        sought = {key: data[key].lower() if key in data else None for key in SEARCH_COLUMNS}
        where = {"id": self._id(node, name), "cluster": self.cluster, "node": node}
        return where | {"kind": str(kind), "started": started, "ended": ended, **sought, "data": data}

    def _id(self, node: str, name: str) -> str:
        """With the node in it, so that no agent can rewrite another's spans."""
        return hashlib.sha256(f"{self.cluster} {node} {name}".encode()).hexdigest()[:32]

    def _at(self, table: TableClause, node: object) -> ColumnElement[bool]:
        return (table.c.cluster == self.cluster) & (table.c.node == node)


def _cursor(source: Row[Any] | None) -> Cursor:
    return (source.journal, source.cursor) if source else ("", 0)
