"""The queue of batches that wait for each exporter. It is in the history's database."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, insert, select

from gpuyard.inventory.history.database import Database, upsert
from gpuyard.inventory.history.tables import exported, outbox
from gpuyard.inventory.serial_records import SerialBatch


@dataclass(frozen=True)
class Backlog:
    records: int = 0
    since: float | None = None
    """When the oldest batch was queued."""


def enqueue(db: Connection, cluster: str, exporter: str, batches: Sequence[SerialBatch], now: float) -> None:
    """Queue batches inside the transaction that moves a journal's cursor, so that a crash loses none."""
    if not batches:
        return
    queue = {"cluster": cluster, "exporter": exporter}
    rows = [queue | {"queued": now, "records": batch.record_count, "batch": vars(batch)} for batch in batches]
    db.execute(insert(outbox), rows)
    nodes = [queue | {"node": node, "at": now} for node in {batch.node for batch in batches}]
    upsert(db, exported, ("cluster", "node", "exporter"), nodes)


class Outbox:
    def __init__(self, database: Database, cluster: str, exporter: str) -> None:
        self._database = database
        self._in_queue = (outbox.c.cluster == cluster) & (outbox.c.exporter == exporter)

    def oldest(self, count: int) -> dict[int, SerialBatch]:
        """Return the oldest batches, by ID."""
        query = select(outbox.c.id, outbox.c.batch).where(self._in_queue).order_by(outbox.c.id).limit(count)
        with self._database.transaction(write=False) as db:
            return {id_: SerialBatch(**batch) for id_, batch in db.execute(query)}

    def remove(self, ids: Collection[int]) -> None:
        with self._database.transaction() as db:
            db.execute(delete(outbox).where(outbox.c.id.in_(ids)))

    def trim(self, limit: int) -> tuple[Backlog, int]:
        """Drop the oldest batches beyond `limit` records, though never the newest one.

        Return the backlog that is left, and the number of records that were dropped.
        """
        with self._database.transaction(write=False) as db:
            before = self._backlog(db)
            if before.records <= limit:
                return before, 0
            # No batch is empty, so this many include all that must go, and one that stays.
            oldest = select(outbox.c.id, outbox.c.records).where(self._in_queue).order_by(outbox.c.id)
            rows = db.execute(oldest.limit(before.records - limit + 1)).all()
        dropped = 0
        last_dropped_id = None
        for batch_id, records in rows[:-1]:
            if before.records - dropped > limit:
                dropped += records
                last_dropped_id = batch_id
        with self._database.transaction() as db:
            if last_dropped_id is not None:
                db.execute(delete(outbox).where(self._in_queue, outbox.c.id <= last_dropped_id))
            return self._backlog(db), dropped

    def _backlog(self, db: Connection) -> Backlog:
        first = select(outbox.c.queued).where(self._in_queue).order_by(outbox.c.id).limit(1)
        records = db.scalar(select(func.sum(outbox.c.records)).where(self._in_queue))
        return Backlog(int(records or 0), db.scalar(first))
