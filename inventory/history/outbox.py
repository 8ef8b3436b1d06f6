"""The batches that wait for each exporter."""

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


def enqueue(db: Connection, cluster: str, exporter: str, batches: Sequence[SerialBatch], now: float) -> None:
    """Inside the transaction that moves the cursor, so a reading is either in both or in neither."""
    queue = {"cluster": cluster, "exporter": exporter}
    if batches:
        rows = [queue | {"queued": now, "records": len(b.records()), "batch": vars(b)} for b in batches]
        db.execute(insert(outbox), rows)
    nodes = [queue | {"node": node, "at": now} for node in {batch.node for batch in batches}]
    upsert(db, exported, ("cluster", "node", "exporter"), nodes)


class Outbox:
    def __init__(self, database: Database, cluster: str, exporter: str) -> None:
        self._database = database
        self._own = (outbox.c.cluster == cluster) & (outbox.c.exporter == exporter)

    def oldest(self, count: int) -> dict[int, SerialBatch]:
        query = select(outbox.c.id, outbox.c.batch).where(self._own).order_by(outbox.c.id).limit(count)
        with self._database.transaction(write=False) as db:
            return {id_: SerialBatch(**batch) for id_, batch in db.execute(query)}

    def remove(self, ids: Collection[int]) -> None:
        with self._database.transaction() as db:
            db.execute(delete(outbox).where(outbox.c.id.in_(ids)))

    def trim(self, limit: int) -> tuple[Backlog, int]:
        """What is left, and how many records had to go. The newest batch always stays."""
        with self._database.transaction(write=False) as db:
            if (before := self._backlog(db)).records <= limit:
                return before, 0
            # No batch is empty, so this many include all that must go, and one that stays.
            oldest = select(outbox.c.id, outbox.c.records).where(self._own).order_by(outbox.c.id)
            rows = db.execute(oldest.limit(before.records - limit + 1)).all()
        dropped, last = 0, None
        for id_, records in rows[:-1]:
            if before.records - dropped > limit:
                dropped, last = dropped + records, id_
        with self._database.transaction() as db:
            if last is not None:
                db.execute(delete(outbox).where(self._own, outbox.c.id <= last))
            return self._backlog(db), dropped

    def _backlog(self, db: Connection) -> Backlog:
        first = select(outbox.c.queued).where(self._own).order_by(outbox.c.id).limit(1)
        return Backlog(
            int(db.scalar(select(func.sum(outbox.c.records)).where(self._own)) or 0), db.scalar(first)
        )
