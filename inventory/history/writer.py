"""Writes one cluster's part of the history, from the pages of its nodes' journals."""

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
from gpuyard.inventory.history.coverage import first_placement_times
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
"""A journal's ID, and the sequence number up to which it has been read."""

_PRUNE_BATCH_SIZE = 5000
_SOURCE_QUERY = select(sources).filter_by(cluster=bindparam("cluster"), node=bindparam("node"))


@dataclass(frozen=True)
class HistoryWriter:
    database: Database
    cluster: str
    """The cluster's ID, which is the UID of its kube-system namespace."""
    name: str
    """The cluster's name, as answers and exports show it."""
    exporters: Collection[str] = ()

    def register_cluster(self) -> None:
        with self.database.transaction() as db:
            upsert(db, clusters, ("id",), [{"id": self.cluster, "name": self.name}])

    def note_recording(self, began: float, now: float) -> None:
        """Note that a controller has kept the record from `began` until now."""
        with self.database.transaction() as db:
            self._note_earlier_recording(db, 0)
            row = self._recording(began, now)
            # Only the end of an existing row is updated, because pruning may have moved its start.
            if not db.execute(update(spans).where(spans.c.id == row["id"]).values(ended=now)).rowcount:
                upsert(db, spans, ("id",), [row])

    def note_earlier_recording(self, not_before: float) -> None:
        with self.database.transaction() as db:
            self._note_earlier_recording(db, not_before)

    def note_unread(self, node: str, since: float, now: float) -> None:
        """Record a gap for a deleted node, if its journal was never read."""
        with self.database.transaction() as db:
            if not self._source(db, node):
                reason = {"reason": f"{LOST_JOURNAL} was not read before the node was deleted"}
                upsert(db, spans, ("id",), [self._row(node, f"{since}", EntryKind.GAP, since, now, reason)])

    def nodes(self) -> set[str]:
        """Return the nodes whose journals have been read, and that have not been deleted."""
        query = select(sources.c.node).where(sources.c.cluster == self.cluster, sources.c.cursor != RETIRED)
        with self.database.transaction(write=False) as db:
            return set(db.scalars(query))

    def cursor(self, node: str) -> Cursor:
        with self.database.transaction(write=False) as db:
            return _cursor(self._source(db, node))

    def ingest(self, node: str, asked: Cursor, page: JournalPage, now: float) -> tuple[Cursor, bool]:
        """Store a page that was read from `asked`. Return the next cursor, and whether an export was queued.

        The page is dropped if another writer has moved the cursor in the meantime.
        """
        rows = {}
        for entry in page.spans:
            data = entry.data.model_dump(mode="json", by_alias=True, exclude_none=True)
            row = self._row(node, f"{page.id} {entry.id}", entry.kind, entry.started, entry.ended, data)
            rows[row["id"]] = row
        with self.database.transaction() as db:
            source = self._source(db, node)
            if _cursor(source) != asked:
                return _cursor(source), False
            if page.restarted:
                self._start_over(db, node, page)
            censuses = [row for row in rows.values() if row["kind"] == EntryKind.CENSUS]
            queued_export = self._enqueue_new_censuses(db, node, censuses, now)
            upsert(db, spans, ("id",), list(rows.values()))
            # A node counts as heard from only once its journal has been read to the end.
            last_heard = source.heard if source else 0
            heard = now if page.is_last else min(max(last_heard, page.began), now)
            progress = {"journal": page.id, "cursor": page.cursor, "heard": heard}
            upsert(db, sources, ("cluster", "node"), [{"cluster": self.cluster, "node": node, **progress}])
        return (page.id, page.cursor), queued_export

    def retire_node(self, node: str, now: float) -> None:
        """End a deleted node's open entries. If the node comes back with its journal, that is undone."""
        with self.database.transaction() as db:
            source = self._source(db, node)
            if not source:
                return
            self._end_open_entries(db, node, source.heard)
            reason = {"reason": "the node was not heard from again before it was deleted"}
            gap = self._row(node, f"{source.journal} retired", EntryKind.GAP, source.heard, now, reason)
            upsert(db, spans, ("id",), [gap])
            db.execute(update(sources).where(self._of_node(sources, node)).values(cursor=RETIRED))
            db.execute(delete(exported).where(self._of_node(exported, node)))

    def enqueue_due_exports(self, seconds: float | None, now: float) -> None:
        """Queue each reachable node's serials for exporters that have not had them in `seconds`, or ever."""
        reachable = (sources.c.cluster == self.cluster) & (sources.c.heard > now - SILENCE_SECONDS)
        current_census = (
            (spans.c.kind == EntryKind.CENSUS.value)
            & spans.c.ended.is_(None)
            & self._of_node(spans, sources.c.node)
        )
        with self.database.transaction() as db:
            for exporter in self.exporters:
                recent = select(exported.c.node).where(
                    exported.c.cluster == self.cluster,
                    exported.c.exporter == exporter,
                    exported.c.at > (now - seconds if seconds else 0),
                )
                due = select(sources.c.node, spans.c.data).where(
                    reachable, current_census, sources.c.node.not_in(recent)
                )
                # The times are a millisecond apart, because S3 keys tell batches apart only by time.
                batches = [
                    self._batch(node, data, time=now + index / 1000)
                    for index, (node, data) in enumerate(db.execute(due))
                ]
                enqueue(db, self.cluster, exporter, batches, now)

    def prune(self, before: float) -> bool:
        """Delete one batch of what ended before that time, and return whether there may be more."""
        old = select(spans.c.id).where(spans.c.cluster == self.cluster, spans.c.ended < before)
        deleted_nodes = (sources.c.cursor == RETIRED) & (sources.c.heard < before)
        of_removed_exporters = outbox.c.exporter.not_in(self.exporters) & (outbox.c.queued < before)
        with self.database.transaction() as db:
            spans_the_cutoff = self._is_recording() & (spans.c.started < before) & (spans.c.ended >= before)
            db.execute(update(spans).where(spans_the_cutoff).values(started=before))
            db.execute(delete(sources).where(sources.c.cluster == self.cluster, deleted_nodes))
            db.execute(delete(outbox).where(outbox.c.cluster == self.cluster, of_removed_exporters))
            deleted = db.execute(delete(spans).where(spans.c.id.in_(old.limit(_PRUNE_BATCH_SIZE))))
            return deleted.rowcount == _PRUNE_BATCH_SIZE

    def _note_earlier_recording(self, db: Connection, not_before: float) -> None:
        """Release 0.1.0 noted no recordings, so its store is taken to cover the time of its entries."""
        if db.scalar(select(spans.c.id).where(self._is_recording()).limit(1)):
            return
        first = first_placement_times(db).get(self.cluster)
        last = db.scalar(select(func.max(sources.c.heard)).where(sources.c.cluster == self.cluster))
        if first is not None and last is not None:
            upsert(db, spans, ("id",), [self._recording(min(max(first, not_before), last), last)])

    def _recording(self, began: float, ended: float) -> Json:
        return self._row("", f"{RECORDING} {began}", RECORDING, began, ended, {})

    def _is_recording(self) -> ColumnElement[bool]:
        return (spans.c.kind == RECORDING) & self._of_node(spans, "")

    def _source(self, db: Connection, node: str) -> Row[Any] | None:
        return db.execute(_SOURCE_QUERY, {"cluster": self.cluster, "node": node}).first()

    def _start_over(self, db: Connection, node: str, page: JournalPage) -> None:
        """Handle a journal that is read from its start again, because it is new or has overflowed.

        The ends of the open entries may be among what was lost, so all are ended. Those that are still open
        are in the page, which reopens them.
        """
        source = self._source(db, node)
        # A new node that has the name of a deleted one does not continue that node's history.
        continues = source and (source.cursor != RETIRED or source.journal == page.id)
        since = page.began
        if source and continues:
            since = source.heard
            self._end_open_entries(db, node, since)
            db.execute(delete(spans).where(spans.c.id == self._id(node, f"{page.id} retired")))
        if page.complete_since > since:
            overflowed = page.complete_since > page.began
            reason = {"reason": OVERFLOW if overflowed else f"{LOST_JOURNAL} was begun anew"}
            gap = self._row(node, f"{page.id} {since}", EntryKind.GAP, since, page.complete_since, reason)
            upsert(db, spans, ("id",), [gap])

    def _enqueue_new_censuses(self, db: Connection, node: str, censuses: list[Json], now: float) -> bool:
        """Queue the serials of each census that is not stored yet, and return whether there was one."""
        if not censuses:
            return False
        stored = set(db.scalars(select(spans.c.id).where(spans.c.id.in_([row["id"] for row in censuses]))))
        new = sorted((row for row in censuses if row["id"] not in stored), key=lambda row: row["started"])
        if not new:
            return False
        batches = [self._batch(node, row["data"], time=row["started"]) for row in new]
        db.execute(delete(exported).where(self._of_node(exported, node)))
        for exporter in self.exporters:
            enqueue(db, self.cluster, exporter, batches, now)
        return True

    def _end_open_entries(self, db: Connection, node: str, at: float) -> None:
        ended = case((spans.c.started > at, spans.c.started), else_=at)
        db.execute(
            update(spans).where(self._of_node(spans, node), spans.c.ended.is_(None)).values(ended=ended)
        )

    def _batch(self, node: str, data: Json, *, time: float) -> SerialBatch:
        machine = data.get("machine", UNKNOWN_MACHINE)
        source = data.get("source", "")
        return SerialBatch(self.name, node, machine, source, data.get("serials", []), time)

    def _row(self, node: str, name: str, kind: str, started: float, ended: float | None, data: Json) -> Json:
        search_values = {key: data[key].lower() if key in data else None for key in SEARCH_COLUMNS}
        keys = {"id": self._id(node, name), "cluster": self.cluster, "node": node}
        return keys | {"kind": str(kind), "started": started, "ended": ended, **search_values, "data": data}

    def _id(self, node: str, name: str) -> str:
        """The ID includes the node, so that no agent can overwrite another node's entries."""
        return hashlib.sha256(f"{self.cluster} {node} {name}".encode()).hexdigest()[:32]

    def _of_node(self, table: TableClause, node: object) -> ColumnElement[bool]:
        return (table.c.cluster == self.cluster) & (table.c.node == node)


def _cursor(source: Row[Any] | None) -> Cursor:
    return (source.journal, source.cursor) if source else ("", 0)
